"""Open a LoRA adapter in peft's format as its base model with the adapter merged in."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, tensor

from model import ModelConfig
from nanospark.common.errors import UserError
from nanospark.common.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from nanospark.common.storage import read_json
from nanospark.model_files.weights import NamedTensors, read_headers, read_tensors

TABLES = ("embed_tokens", "lm_head")
# With these an adapter is not a fixed update of its base's weights. Other variants have tensors that we then refuse.
UNMERGEABLE = ("alora_invocation_tokens", "layer_replication", "target_parameters", "use_bdlora", "arrow_config")
TRAINED_ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it holds their final values
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # others, such as PiSSA, also change the base


def renamed(tensors: NamedTensors) -> dict[str, Tensor]:
    return {re.sub(r"^base_model\.model\.(model\.)?|\.modules_to_save", "", name): value for name, value in tensors}


def config_with_adapter(base: ModelConfig, folder: Path) -> ModelConfig:
    """An adapter may hold a resized embedding. If it has tensors for a tied embedding or head, we untie the two."""
    settings = read_json(folder / ADAPTER_CONFIG)
    unsupported = [key for key in UNMERGEABLE if settings.get(key)]
    if settings["peft_type"] != "LORA":
        unsupported.append("peft_type")
    if settings.get("init_lora_weights", True) not in PLAIN_INITS:
        unsupported.append("init_lora_weights")
    if unsupported:
        raise cannot_merge(folder, f"{unsupported[0]}={settings[unsupported[0]]!r:.40}")
    shapes = renamed(read_headers(folder / ADAPTER_WEIGHTS))
    whole = (shapes.get(f"{table}{layer}.weight") for table in TABLES for layer in ("", ".base_layer"))
    vocab_size = next((len(table) for table in whole if table is not None), base.vocab_size)
    is_tied = base.tie_embeddings and not any(name.startswith(TABLES) for name in shapes)
    return replace(base, vocab_size=vocab_size, tie_embeddings=is_tied)


def cannot_merge(folder: Path, what: str) -> UserError:
    return UserError(f"{folder} is a peft adapter with {what}, which nanospark can't merge. Use merge_and_unload.")


def with_adapter(weights: NamedTensors, base: ModelConfig, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """The merged weights, in fp32, one at a time."""
    settings, unused = read_json(folder / ADAPTER_CONFIG), renamed(read_tensors(folder / ADAPTER_WEIGHTS))
    unties = base.tie_embeddings and any(name.startswith(TABLES) for name in unused)
    for name, weight in weights:
        module, _, part = name.rpartition(".")
        modules = TABLES if unties and module == TABLES[0] else (module,)  # all that read this stored tensor
        try:
            for each in modules:
                weight = with_trained_values(weight.float(), each, part, unused)
            # peft shares the embedding's trained rows with a tied head, unless the head is given other rows.
            if len(modules) == 2 and token_ids(TABLES[1], settings) in (None, token_ids(TABLES[0], settings)):
                weight = with_trained_rows(weight, TABLES[0], unused, settings)
                unused.pop(f"{TABLES[1]}.{TRAINED_ROWS}", None)
            for each in modules:
                own = unused.pop(f"{each}.{part}", weight).float()  # from modules_to_save
                own = with_trained_rows(own, each, unused, settings)
                yield f"{each}.{part}", with_update(own, each, unused, settings) if part == "weight" else own
        except (KeyError, TypeError, IndexError, RuntimeError):
            raise UserError(f"the adapter {folder} does not fit its base model or its config, at {name}.") from None
    if unused:
        raise cannot_merge(folder, f"the tensor {next(iter(unused))}")


def with_trained_values(weight: Tensor, module: str, part: str, unused: dict[str, Tensor]) -> Tensor:
    """An adapter may replace a whole tensor of the base."""
    for layer in ("base_layer", "token_adapter.base_layer", "original_module"):
        weight = unused.pop(f"{module}.{layer}.{part}", weight).float()
    return weight


def token_ids(module: str, settings: Any) -> list[int] | None:
    """The tokens whose rows the adapter trains in this module. A plain list is for the embedding."""
    tokens = settings.get("trainable_token_indices")
    by_module = tokens if isinstance(tokens, dict) else {TABLES[0]: tokens}
    return next((ids for key, ids in by_module.items() if key.endswith(module)), None)


def with_trained_rows(weight: Tensor, module: str, unused: dict[str, Tensor], settings: Any) -> Tensor:
    rows = unused.pop(f"{module}.{TRAINED_ROWS}", None)
    if rows is None:
        return weight
    return weight.index_copy(0, tensor(token_ids(module, settings)), rows.float())


def with_update(weight: Tensor, module: str, unused: dict[str, Tensor], settings: Any) -> Tensor:
    is_embedding = f"{module}.lora_embedding_A" in unused  # which peft takes for a (D, V) matrix
    names = [f"{module}.lora_embedding_{side}" if is_embedding else f"{module}.lora_{side}.weight" for side in "AB"]
    if names[0] not in unused:
        return weight.clone() if module == TABLES[1] else weight
    a, b = (unused.pop(name).float() for name in names)
    path, patterns = module if module == TABLES[1] else f"model.{module}", settings.get("alpha_pattern") or {}
    alpha = next((patterns[key] for key in patterns if re.match(rf"(.*\.)?({key})$", path)), settings["lora_alpha"])
    scale = alpha / len(a) ** (0.5 if settings.get("use_rslora") else 1)
    weight = (weight.T if is_embedding else weight).addmm(b, a, alpha=scale)
    magnitudes = unused.pop(f"{module}.lora_magnitude_vector", None)
    if magnitudes is not None:  # DoRA learns each row's norm
        weight = weight * (magnitudes.float() / weight.norm(dim=1))[:, None]
    return weight.T.contiguous() if is_embedding else weight
