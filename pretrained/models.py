"""Hugging Face model folders, read and written. There is no other model format, and so no convert step."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.model_folder import LORA_RECORD, TRAINED, WEIGHT_FILES, find_lora_base, find_model, weight_files
from common.storage import read_json, write_json
from corpus.foreign_tokenizers import GENERATION, TEMPLATES, as_list  # noqa: F401
from lora import merged
from model import Llama, ModelConfig
from pretrained.forks import check_same_code, marked_if_forked
from pretrained.hf_config import read_model_config, to_hf_config
from pretrained.weights import (
    NamedTensors,
    checked,
    fill,
    finite,
    from_stored,
    materialize,
    read_headers,
    read_tensors,
    to_stored,
    write_tensors,
)
from tokenizer import TOKENIZER_FILES, Tokenizer, load_tokenizer
from tokens.extension import old_pieces

MAX_SHARD_BYTES = 2 * 10**9
INDEX = "model.safetensors.index.json"


def load_model(
    name: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Llama, Tokenizer]:
    """Open a model folder, a hub id, a checkpoint or a run's out_dir."""
    folder, shape, tokenizer = open_model(name)
    check_rows(tokenizer, shape, name)
    with torch.device("meta"):
        model = Llama(shape)
    load_into(model, stored_weights(folder, shape), device, dtype)
    return model, tokenizer


def open_model(name: str | Path, eos_token: str = "") -> tuple[Path, ModelConfig, Tokenizer]:
    """The door: a folder is checked before any memory is given to it. Values are checked later, as they are read."""
    shape = read_model_config(find_model(name, []))  # refuses another architecture before its weights are downloaded
    folder = find_model(name, WEIGHT_FILES + TOKENIZER_FILES)
    check_same_code(folder, Llama, shape)
    if not (folder / LORA_RECORD).is_file():
        with torch.device("meta"):
            check_headers(Llama(shape), named_as_ours(read_headers, folder, shape), folder)
    return folder, shape, load_tokenizer(folder, eos_token)


def check_headers(model: nn.Module, headers: NamedTensors, folder: Path) -> None:
    try:
        deque(checked(dict(model.named_parameters()), headers), maxlen=0)
    except RuntimeError:  # from stacking them
        raise UserError(f"the experts that {folder} stores differ in their shapes.") from None


def check_rows(tokenizer: Tokenizer, shape: ModelConfig, name: str | Path) -> None:
    """A control token that no text gives, such as one for padding, needs no row."""
    for token, token_id in tokenizer.vocab.items():
        is_used = token not in tokenizer.special_tokens or token_id in (tokenizer.eos_id, tokenizer.bos_id)
        if token_id >= shape.vocab_size and is_used:
            raise UserError(
                f"{name} has {shape.vocab_size:,} rows in its embedding, and none for its token {token!r}, "
                f"id {token_id}. extend.py gives it one, and so does transformers' resize_token_embeddings."
            )


def load_into(model: nn.Module, weights: NamedTensors, device: str | torch.device, dtype: torch.dtype) -> None:
    """Make a model that was built on the meta device ready for inference."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    materialize(model, torch.device(device))
    fill(dict(model.named_parameters()), weights)
    model.eval()


def stored_name(name: str) -> str:
    """transformers keeps everything but the head under `model`."""
    return name if name.startswith("lm_head.") else f"model.{name}"


def stored_weights(folder: Path, shape: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """A folder's tensors, under the names that model.py gives them."""
    if (folder / LORA_RECORD).is_file():
        base_shape = read_model_config(base := find_lora_base(folder))
        trained, scale = dict(read_tensors(folder / TRAINED)), read_json(folder / LORA_RECORD)["scale"]
        yield from finite(merged(stored_weights(base, base_shape), base_shape, trained, scale), folder)
        return
    yield from finite(named_as_ours(read_tensors, folder, shape), folder)


def named_as_ours(
    read: Callable[[Path], NamedTensors], folder: Path, shape: ModelConfig
) -> Iterator[tuple[str, Tensor]]:
    stored = ((name.removeprefix("model."), tensor) for file in weight_files(folder) for name, tensor in read(file))
    weights = (item for item in from_stored(stored, shape) if not item[0].endswith("rotary_emb.inv_freq"))
    yield from tied_once(weights, folder) if shape.tie_embeddings else weights


def tied_once(weights: NamedTensors, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """A tied matrix may be stored as the embedding, as the head, or as both."""
    row_sums = None  # which stand in for the first copy, so that it need not be held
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


def save_model(shape: ModelConfig, weights: NamedTensors, tokenizer: Tokenizer, folder: Path) -> None:
    """`weights` have the names of model.py. They are consumed one at a time, so they need not all be in memory."""
    dtype = write_weights(((stored_name(name), tensor) for name, tensor in to_stored(weights, shape)), folder)
    write_configs(folder, shape, tokenizer, dtype)


def write_weights(weights: NamedTensors, folder: Path) -> torch.dtype:
    """Write safetensors files of at most MAX_SHARD_BYTES each. Returns the dtype of the first tensor."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    dtypes, total_bytes, pending_bytes = [], 0, 0

    def flush() -> None:
        write_tensors(folder / f"shard{len(shards)}", pending)
        shards.append(list(pending))
        pending.clear()

    for name, tensor in finite(weights, "the model to save"):
        if pending and pending_bytes + tensor.nbytes > MAX_SHARD_BYTES:
            flush()
            pending_bytes = 0
        pending[name] = tensor.detach().cpu()
        dtypes.append(tensor.dtype)
        total_bytes, pending_bytes = total_bytes + tensor.nbytes, pending_bytes + tensor.nbytes
    flush()
    name_shards(folder, shards, total_bytes)
    return dtypes[0]


def name_shards(folder: Path, shards: list[list[str]], total_bytes: int) -> None:
    names = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    for number, name in enumerate(names):
        (folder / f"shard{number}").rename(folder / (name if len(shards) > 1 else "model.safetensors"))
    if len(shards) > 1:
        weight_map = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


def write_configs(folder: Path, shape: ModelConfig, tokenizer: Tokenizer, dtype: torch.dtype = torch.float32) -> None:
    stops = tokenizer.stop_ids
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": stops if len(stops) > 1 else stops[0]}
    dtype_name = str(dtype).removeprefix("torch.")
    config = to_hf_config(shape) | ids | {"dtype": dtype_name, "torch_dtype": dtype_name}
    write_json(folder / "config.json", marked_if_forked(config, Llama, shape))
    padding = list(range(tokenizer.vocab_size, shape.vocab_size))
    generation = ids | {"pad_token_id": tokenizer.eos_id} | ({"suppress_tokens": padding} if padding else {})
    write_json(folder / "generation_config.json", generation)
    tokenizer.for_generation().save(folder, shape.seq_len)


# Copy a model into a new folder, with a row in its embedding and its head for each new token.


def save_extended_model(name: str, base: Tokenizer, extended: Tokenizer, folder: Path, random_seed: int | None) -> None:
    """A shard at a time, in the precision that the model is stored in. With a seed, the new rows are random."""
    source, old, _ = open_model(name)
    shape = replace(
        old,
        vocab_size=max(old.vocab_size, extended.vocab_size),  # new tokens take the place of any padding
        first_new_token=old.first_new_token or base.vocab_size,
    )
    save_model(shape, with_new_rows(stored_weights(source, old), base, extended, random_seed), extended, folder)


def with_new_rows(weights: NamedTensors, base: Tokenizer, extended: Tokenizer, random_seed: int | None) -> NamedTensors:
    pieces = old_pieces(base, extended)
    generator = None if random_seed is None else torch.Generator().manual_seed(random_seed)

    def grown(table: Tensor) -> Tensor:
        if (n_missing := base.vocab_size - len(table)) > 0:  # tokens that were added and never given a row
            table = torch.cat([table, table.mean(dim=0).expand(n_missing, -1)])
        if generator:
            rows = torch.randn(len(pieces), table.size(1), generator=generator) * table[: base.vocab_size].std()
        else:
            rows = torch.stack([table[ids].float().mean(dim=0) for ids in pieces])
        return torch.cat([table[: base.vocab_size], rows.to(table.dtype), table[extended.vocab_size :]])

    tables = ("embed_tokens.weight", "lm_head.weight")
    return ((key, grown(tensor) if key.endswith(tables) else tensor) for key, tensor in weights)


# What an adapted model keeps of its base beside weights and tokenizer: how it stops, pads and samples.

KEPT = {"config.json": ("bos_token_id", "eos_token_id", "pad_token_id")}
OUTDATED = ("transformers_version", "_from_model_config")  # of the generation config


class Inheritance:
    """Read at the start, so that the end of a long run does not depend on the base."""

    def __init__(self, name: str, eos_token: str = "") -> None:
        base = find_model(name, TOKENIZER_FILES)
        n_tokens = load_tokenizer(base, eos_token).vocab_size
        self.settings: dict[str, dict[str, Any]] = {}
        for file in (base / name for name in (*KEPT, GENERATION) if (base / name).is_file()):
            stored = {key: value for key, value in read_json(file).items() if value is not None and key not in OUTDATED}
            self.settings[file.name] = {key: stored[key] for key in KEPT.get(file.name, stored) if key in stored}
        # The rest of that list is the base's padding, whose rows new tokens may have taken.
        banned = as_list(self.settings.get(GENERATION, {}).pop("suppress_tokens", []))
        self.banned = [token_id for token_id in banned if token_id in range(n_tokens)]

    def pass_on(self, folder: Path) -> None:
        for name, inherited in self.settings.items():
            own = read_json(folder / name)
            if name == GENERATION and self.banned:
                own["suppress_tokens"] = self.banned + own.get("suppress_tokens", [])
            # It stops where the base did, and at the EOS that it was trained with. Its BOS is the one that it saw.
            stops = list(dict.fromkeys(as_list(inherited.get("eos_token_id", [])) + as_list(own["eos_token_id"])))
            settled = {"eos_token_id": stops if len(stops) > 1 else stops[0]}
            settled |= {} if own["bos_token_id"] is None else {"bos_token_id": own["bos_token_id"]}
            write_json(folder / name, own | inherited | settled)
