"""What a LoRA run writes: checkpoints without the base, a merged model, and an adapter that peft loads."""

import os
from pathlib import Path

import torch
from torch import Tensor

from config import Config
from lora import merged, merged_shape, trainable, with_new_rows
from model import Llama
from model_folder import LORA_RECORD, WEIGHT_FILES, find_model, weights_digest
from pretrained import save_model, stored_weights, write_configs
from storage import write_json
from tokenizer import Tokenizer
from weights import write_tensors


def planned_merge(model: Llama) -> Llama:
    """The plain model that merging gives, with no memory."""
    with torch.device("meta"):
        return Llama(merged_shape(model.shape, trainable(model)))


def trained_on_host(model: Llama) -> dict[str, Tensor]:
    return {name: parameter.detach().cpu() for name, parameter in trainable(model).items()}


def describe_merge(model: Llama, tokenizer: Tokenizer, cfg: Config, checkpoint: Path) -> None:
    """What `stored_weights` needs, beside the trained tensors, to open a checkpoint as the merged model."""
    base = find_model(cfg.init_from, WEIGHT_FILES)
    # The base is found again if it moved together with the run, or if the run moved alone.
    places = [os.path.relpath(base.resolve(), checkpoint.resolve()), cfg.init_from]
    write_json(checkpoint / LORA_RECORD, {"base": places, "base_digest": weights_digest(base), "scale": cfg.lora_scale})
    write_configs(checkpoint, planned_merge(model), tokenizer)


def save_merged(model: Llama, tokenizer: Tokenizer, cfg: Config, folder: Path) -> None:
    """From the base as it is stored, since the copy on the device may be rounded to 16 bits."""
    base = stored_weights(find_model(cfg.init_from, WEIGHT_FILES), model.shape)
    weights = merged(base, model.shape, trained_on_host(model), cfg.lora_scale)
    save_model(planned_merge(model), tokenizer, folder, weights=weights)


def save_peft_adapter(model: Llama, tokenizer: Tokenizer, cfg: Config, folder: Path) -> None:
    trained, base = trained_on_host(model), find_model(cfg.init_from, WEIGHT_FILES)
    tensors = {}
    for name, tensor in trained.items():
        module, _, part = name.rpartition(".")
        if module == "embed_tokens" and part != "new_rows":  # peft takes an embedding for a (D, V) matrix
            tensors[f"{module}.lora_embedding_{'B' if part == 'lora_A' else 'A'}"] = tensor.T
        elif part != "new_rows":
            tensors[f"{name}.weight"] = tensor
    # peft can't train single rows of a matrix that has LoRA too, but it loads a whole matrix from an adapter.
    for name, weight in stored_weights(base, model.shape):
        module = name.removesuffix(".weight")
        if f"{module}.new_rows" in trained:
            key = f"{module}.base_layer.weight" if module in cfg.lora_targets else name
            tensors[key] = with_new_rows(weight, trained[f"{module}.new_rows"])
    prefixed = {f"base_model.model.{'' if k.startswith('lm_head.') else 'model.'}{k}": v for k, v in tensors.items()}
    write_tensors(folder / "adapter_model.safetensors", prefixed)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base) if Path(cfg.init_from).expanduser().exists() else cfg.init_from,
        "r": cfg.lora_rank,
        "lora_alpha": cfg.lora_alpha or 2 * cfg.lora_rank,
        "lora_dropout": cfg.lora_dropout,
        "target_modules": sorted(set(cfg.lora_targets)),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", settings)
    tokenizer.for_generation().save(folder)
