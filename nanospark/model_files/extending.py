"""Copy a model with embedding rows for new tokens, and pass a base's generation config on to a model made from it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model import Llama, ModelConfig
from nanospark.common.foreign_tokenizers import GENERATION, as_list
from nanospark.common.model_folder import find_model, model_file
from nanospark.common.storage import read_json, write_json
from nanospark.common.tokenizer_files import TOKENIZER_FILES, Tokenizer, model_tokenizer
from nanospark.model_files.meta_init import weights_on_meta
from nanospark.model_files.models import open_model, save_model, stored_weights
from nanospark.model_files.weights import NamedTensors
from nanospark.token_files.extension import old_pieces

INHERITED = {"config.json": ("bos_token_id", "eos_token_id", "pad_token_id")}  # plus all of the generation config,
OUTDATED = ("transformers_version", "_from_model_config")  # except for these keys


def save_extended_model(name: str, base: Tokenizer, extended: Tokenizer, folder: Path, seed: int | None) -> None:
    """Copy a model, adding a row to its embedding and head for each new token. The stored dtype is kept."""
    source, old, _ = open_model(name)
    config = replace(
        old,
        vocab_size=extended_rows(old.vocab_size, extended),
        first_new_token=old.first_new_token or base.vocab_size,
    )
    save_model(config, with_new_rows(Llama, old, stored_weights(source, old), base, extended, seed), extended, folder)


def extended_rows(n_rows: int, extended: Tokenizer) -> int:
    """New tokens take the place of any padding. A larger table is padded to a multiple of 64, for fast matmuls."""
    return n_rows if extended.vocab_size <= n_rows else math.ceil(extended.vocab_size / 64) * 64


def token_axes(model_class: type, config: ModelConfig) -> dict[str, int]:
    """Each tensor that has an entry for every token, and along which axis. A fork may have more than the stock two."""
    with weights_on_meta():
        old, new = (model_class(replace(config, vocab_size=config.vocab_size + n)).state_dict() for n in (0, 1))
    sizes = ((name, axis, size) for name in old for axis, size in enumerate(old[name].shape))
    return {name: axis for name, axis, size in sizes if size != new[name].size(axis)}


def with_new_rows(
    model_class: type,
    config: ModelConfig,
    weights: NamedTensors,
    base: Tokenizer,
    extended: Tokenizer,
    seed: int | None,
) -> NamedTensors:
    """A new token's row is the mean of the rows of its old pieces or, given a seed, random."""
    pieces = old_pieces(base, extended)
    generator = None if seed is None else torch.Generator().manual_seed(seed)

    def grown(table: Tensor) -> Tensor:
        n_missing = base.vocab_size - len(table)
        if n_missing > 0:  # tokens that were added and never given a row
            table = torch.cat([table, table.mean(dim=0).expand(n_missing, *table.shape[1:])])
        if generator:
            rows = torch.randn(len(pieces), *table.shape[1:], generator=generator) * table[: base.vocab_size].std()
        else:
            rows = torch.stack([table[ids].float().mean(dim=0) for ids in pieces])
        # A padding row is the mean row, so it is never more probable than an average token.
        n_padding = extended_rows(len(table), extended) - max(len(table), extended.vocab_size)
        padding = table.float().mean(dim=0).to(table.dtype).expand(n_padding, *table.shape[1:])
        return torch.cat([table[: base.vocab_size], rows.to(table.dtype), table[extended.vocab_size :], padding])

    axes = token_axes(model_class, config)
    for name, tensor in weights:
        yield name, grown(tensor.movedim(axes[name], 0)).movedim(0, axes[name]) if name in axes else tensor


class Inheritance:
    """The base's special token ids and generation config. Read early, in case the base is gone when a run ends."""

    def __init__(self, name: str, eos_token: str = "") -> None:
        base = find_model(name, TOKENIZER_FILES)
        n_tokens = model_tokenizer(base, eos_token).vocab_size
        self.settings: dict[str, dict[str, Any]] = {}
        for file in filter(Path.is_file, (model_file(base, name) for name in (*INHERITED, GENERATION))):
            stored = {key: value for key, value in read_json(file).items() if value is not None and key not in OUTDATED}
            self.settings[file.name] = {key: stored[key] for key in INHERITED.get(file.name, stored) if key in stored}
        # Ids past the vocabulary were the base's padding. New tokens may use them now, so they are not inherited.
        banned = as_list(self.settings.get(GENERATION, {}).pop("suppress_tokens", []))
        self.banned = [token_id for token_id in banned if token_id in range(n_tokens)]

    def pass_on(self, folder: Path) -> None:
        """Merge them into the configs in `folder`."""
        for name, inherited in self.settings.items():
            own = read_json(folder / name)
            if name == GENERATION and self.banned:
                own["suppress_tokens"] = self.banned + own.get("suppress_tokens", [])
            # Stop at the base's EOS ids and at ours. The BOS is the one used in training.
            stops = list(dict.fromkeys(as_list(inherited.get("eos_token_id", [])) + as_list(own["eos_token_id"])))
            ids = {"eos_token_id": stops if len(stops) > 1 else stops[0]}
            ids |= {} if own["bos_token_id"] is None else {"bos_token_id": own["bos_token_id"]}
            write_json(folder / name, own | inherited | ids)
