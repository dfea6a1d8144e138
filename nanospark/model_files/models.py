"""Load and save Hugging Face model folders, which are our only model format."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from model import Llama, ModelConfig
from nanospark.common.errors import UserError
from nanospark.common.model_folder import (
    LORA_RECORD,
    TRAINED,
    WEIGHT_FILES,
    adapter_base,
    find_lora_base,
    find_model,
    is_adapter,
    needs_merging,
    newest_model,
    weight_files,
)
from nanospark.common.storage import read_json, write_json
from nanospark.common.tokenizer_files import TOKENIZER_FILES, Tokenizer, model_tokenizer
from nanospark.model_files.forks import check_same_code, marked_if_forked
from nanospark.model_files.hf_config import read_model_config, to_hf_config
from nanospark.model_files.meta_init import weights_on_meta
from nanospark.model_files.weights import (
    NamedTensors,
    checked,
    fill,
    finite,
    from_stored,
    loading_buffers,
    materialize,
    read_headers,
    read_tensors,
    to_stored,
    write_tensors,
)

MAX_SHARD_BYTES = 2 * 10**9


def load_model(
    name: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Llama, Tokenizer]:
    """Open a model folder, a hub id, a checkpoint or a run's out_dir."""
    folder, config, tokenizer = open_model(newest_model(name))
    check_rows(tokenizer, config, name)
    with weights_on_meta():
        model = Llama(config)
    load_into(model, stored_weights(folder, config), device, dtype)
    return model, tokenizer


def open_model(name: str | Path, eos_token: str = "") -> tuple[Path, ModelConfig, Tokenizer]:
    """Check a folder's config and tensor shapes before allocating anything. Values are checked as they are read."""
    config = read_model_config(find_model(name, []))  # refuses another architecture before its weights are downloaded
    folder = find_model(name, WEIGHT_FILES + TOKENIZER_FILES)
    check_same_code(folder, Llama, config)
    if not needs_merging(folder):
        with weights_on_meta():
            check_shapes(Llama(config), read_renamed(read_headers, folder, config), folder)
    return folder, config, model_tokenizer(folder, eos_token)


def check_shapes(model: nn.Module, headers: NamedTensors, folder: Path) -> None:
    try:
        deque(checked(dict(model.named_parameters()), loading_buffers(model, headers)), maxlen=0)
    except RuntimeError:  # from torch.stack
        raise UserError(f"the experts that {folder} stores differ in their shapes.") from None


def check_rows(tokenizer: Tokenizer, config: ModelConfig, name: str | Path) -> None:
    """Every token needs an embedding row, except special tokens that we never produce, such as padding."""
    for token, token_id in tokenizer.vocab.items():
        is_used = token not in tokenizer.special_tokens or token_id in (tokenizer.eos_id, tokenizer.bos_id)
        if token_id >= config.vocab_size and is_used:
            raise UserError(
                f"{name} has {config.vocab_size:,} rows in its embedding, and none for its token {token!r}, "
                f"id {token_id}. Add the row with extend.py, or with transformers' resize_token_embeddings."
            )


def load_into(model: nn.Module, weights: NamedTensors, device: str | torch.device, dtype: torch.dtype) -> None:
    """Make a model that was built on the meta device ready for inference."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    materialize(model, torch.device(device))
    fill(dict(model.named_parameters()), loading_buffers(model, weights))
    model.eval()


def stored_name(name: str) -> str:
    """transformers keeps everything but the head under `model`."""
    return name if name.startswith("lm_head.") else f"model.{name}"


def stored_weights(folder: Path, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """A folder's tensors, under the names that model.py gives them."""
    if not needs_merging(folder):
        return finite(read_renamed(read_tensors, folder, config), folder)
    base = adapter_base(folder, WEIGHT_FILES) if is_adapter(folder) else find_lora_base(folder)
    base_config = read_model_config(base)
    weights = stored_weights(base, base_config)
    if is_adapter(folder):
        from nanospark.model_files.peft_adapters import with_adapter

        return finite(with_adapter(weights, base_config, folder), folder)
    from lora import merged

    trained, scale = dict(read_tensors(folder / TRAINED)), read_json(folder / LORA_RECORD)["scale"]
    return finite(merged(weights, base_config, trained, scale), folder)


def read_renamed(
    read: Callable[[Path], NamedTensors], folder: Path, config: ModelConfig
) -> Iterator[tuple[str, Tensor]]:
    stored = ((name.removeprefix("model."), tensor) for file in weight_files(folder) for name, tensor in read(file))
    weights = (item for item in from_stored(stored, config) if not item[0].endswith("rotary_emb.inv_freq"))
    yield from tied_once(weights, folder) if config.tie_embeddings else weights


def tied_once(weights: NamedTensors, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """A tied matrix may be stored as the embedding, as the head, or as both."""
    row_sums = None  # we compare these, so that the first copy need not stay in memory
    for name, tensor in weights:
        if name not in ("embed_tokens.weight", "lm_head.weight"):
            yield name, tensor
        elif row_sums is None:
            row_sums = tensor.sum(dim=-1)
            yield "embed_tokens.weight", tensor
        elif not tensor.is_meta and not tensor.sum(dim=-1).equal(row_sums):
            raise UserError(
                f"{folder} stores a head that differs from its embedding, though its config.json says that they are "
                "tied.\nSet tie_word_embeddings to false there."
            )


def save_model(config: ModelConfig, weights: NamedTensors, tokenizer: Tokenizer, folder: Path) -> None:
    """`weights` are named as in model.py. They are consumed one at a time, so they need not all be in memory."""
    write_configs(folder, config, tokenizer, write_weights(to_stored(weights, config), folder))


def write_weights(weights: NamedTensors, folder: Path) -> torch.dtype:
    """Write safetensors shards of at most MAX_SHARD_BYTES each. Returns the dtype of the first tensor."""
    shard: dict[str, Tensor] = {}
    shard_of, dtypes, n_shards, total_bytes, shard_bytes = {}, [], 1, 0, 0
    for name, tensor in finite(weights, "the model to save"):
        if shard and shard_bytes + tensor.nbytes > MAX_SHARD_BYTES:
            write_tensors(folder / f"shard{n_shards}", shard)  # its real name includes the final number of shards
            shard, shard_bytes, n_shards = {}, 0, n_shards + 1
        shard[stored_name(name)], shard_of[stored_name(name)] = tensor.detach().cpu(), n_shards
        dtypes.append(tensor.dtype)
        total_bytes, shard_bytes = total_bytes + tensor.nbytes, shard_bytes + tensor.nbytes
    write_tensors(folder / (f"shard{n_shards}" if n_shards > 1 else "model.safetensors"), shard)
    if n_shards > 1:
        files = {n: f"model-{n:05d}-of-{n_shards:05d}.safetensors" for n in range(1, n_shards + 1)}
        for number, file in files.items():
            (folder / f"shard{number}").rename(folder / file)
        weight_map = {name: files[number] for name, number in shard_of.items()}
        write_json(folder / WEIGHT_FILES[1], {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
    return dtypes[0]


def write_configs(folder: Path, config: ModelConfig, tokenizer: Tokenizer, dtype: torch.dtype = torch.float32) -> None:
    stops = tokenizer.stop_ids
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": stops if len(stops) > 1 else stops[0]}
    dtype_name = str(dtype).removeprefix("torch.")
    hf = to_hf_config(config) | ids | {"dtype": dtype_name, "torch_dtype": dtype_name}
    write_json(folder / "config.json", marked_if_forked(hf, Llama, config))
    padding = list(range(tokenizer.vocab_size, config.vocab_size))
    generation = ids | {"pad_token_id": tokenizer.eos_id} | ({"suppress_tokens": padding} if padding else {})
    write_json(folder / "generation_config.json", generation)
    tokenizer.for_generation().save(folder, config.seq_len)
