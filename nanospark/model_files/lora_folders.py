"""What a LoRA run writes: checkpoints without the base, a merged model, and an adapter that peft loads."""

import os
from pathlib import Path

from torch import Tensor

from config import Config
from lora import merged, merged_config, token_rows, with_trained_rows
from model import Llama, ModelConfig
from nanospark.common.errors import UserError
from nanospark.common.model_folder import LORA_RECORD, WEIGHT_FILES, find_model, needs_merging, weights_digest
from nanospark.common.storage import draft_of, expand, write_json
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.model_files.hf_config import read_model_config
from nanospark.model_files.models import save_model, stored_name, stored_weights, write_configs
from nanospark.model_files.weights import NamedTensors, persistent_buffers, write_tensors
from optim import trainable


class Base:
    """The frozen base model. We resolve its name once, since a hub id or an unfinished run can change later."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, find_model(name, WEIGHT_FILES)
        self.digest = weights_digest(self.folder)

    def weights(self, config: ModelConfig) -> NamedTensors:
        """Read from disk, since the copy on the device may be rounded to 16 bits."""
        if weights_digest(self.folder) != self.digest:
            raise UserError(
                f"{self.folder} has changed since this run began, so the adapters can't be merged into it.\n"
                "The checkpoints are intact. Put that model back, and run the same command again."
            )
        return stored_weights(self.folder, config)


def trained_on_host(model: Llama) -> dict[str, Tensor]:
    return {
        name: parameter.detach().cpu() for name, parameter in (trainable(model) | persistent_buffers(model)).items()
    }


def describe_merge(model: Llama, tokenizer: Tokenizer, cfg: Config, base: Base, checkpoint: Path) -> None:
    """Write lora.json and the configs, which `stored_weights` needs to open a checkpoint as the merged model."""
    # The relative path finds a base that moved with the run, and the name finds it if the run moved alone.
    places = [os.path.relpath(base.folder.resolve(), checkpoint.resolve()), base.name]
    write_json(checkpoint / LORA_RECORD, {"base": places, "base_digest": base.digest, "scale": cfg.lora_scale})
    write_configs(checkpoint, merged_config(model.config, trainable(model)), tokenizer)


def save_merged(model: Llama, tokenizer: Tokenizer, cfg: Config, base: Base, folder: Path) -> None:
    weights = merged(base.weights(model.config), model.config, trained_on_host(model), cfg.lora_scale)
    save_model(merged_config(model.config, trainable(model)), weights, tokenizer, folder)


def save_peft_adapter(model: Llama, tokenizer: Tokenizer, cfg: Config, base: Base, destination: Path) -> None:
    """Write the draft of `destination`."""
    folder, trained = draft_of(destination), trained_on_host(model)
    base_name = str(base.folder) if expand(base.name).exists() else base.name
    # peft needs a whole model as the base, with the RoPE that the adapter was trained with. Otherwise we include one.
    if needs_merging(base.folder) or read_model_config(base.folder).rope_theta != model.config.rope_theta:
        (folder / "base").mkdir()
        save_model(model.config, base.weights(model.config), tokenizer, folder / "base")
        base_name = str(destination.resolve() / "base")
    tensors = {}
    for name, tensor in trained.items():
        module, _, part = name.rpartition(".")
        if module == "embed_tokens" and part.startswith("lora_"):  # peft takes an embedding for a (D, V) matrix
            tensors[f"{module}.lora_embedding_{'B' if part == 'lora_A' else 'A'}"] = tensor.T
        elif part.startswith("lora_"):
            tensors[f"{name}.weight"] = tensor
    # peft can't train single rows of a matrix that has LoRA too, but it loads a whole matrix from an adapter.
    # A tied one goes in twice, since loading it may undo the tie.
    tokens, token_indices = list(token_rows("embed_tokens", trained)), {}
    is_whole = model.config.n_new_tokens or (tokens and "embed_tokens" in cfg.lora_targets)
    tables = ["embed_tokens", "lm_head"] if is_whole else []
    for name, weight in base.weights(model.config) if tables or tokens else ():  # this reads all of the base
        stored = name.removesuffix(".weight")
        if stored in tables:
            for module in tables if model.config.tie_embeddings else [stored]:
                key = f"{module}.base_layer.weight" if module in cfg.lora_targets else f"{module}.weight"
                tensors[key] = with_trained_rows(stored, weight, trained)
        elif token_rows(stored, trained):  # despite its name, peft's delta holds the rows' final values
            rows, token_indices[stored] = with_trained_rows(stored, weight, trained)[tokens], tokens
            tensors[f"{stored}.token_adapter.trainable_tokens_delta"] = rows
    prefixed = {f"base_model.model.{stored_name(name)}": tensor for name, tensor in tensors.items()}
    write_tensors(folder / "adapter_model.safetensors", prefixed)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": cfg.lora_rank,
        "lora_alpha": cfg.lora_alpha or 2 * cfg.lora_rank,
        "lora_dropout": cfg.lora_dropout,
        "target_modules": sorted(set(cfg.lora_targets)),
        "modules_to_save": [module for module in tables if module not in cfg.lora_targets] or None,
        "bias": "none",
        "inference_mode": True,
    }
    settings |= {"trainable_token_indices": token_indices} if token_indices else {}
    write_json(folder / "adapter_config.json", settings)
    tokenizer.for_generation().save(folder, model.config.seq_len)
