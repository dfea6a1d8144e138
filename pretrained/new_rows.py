"""Copy a model into a new folder, with a row in its embedding and its head for each new token."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from model import Llama
from pretrained.models import open_model, save_model, stored_weights
from runtime.weights import NamedTensors
from tokenizer import Tokenizer
from tokens.bpe_extension import old_pieces


def save_extended_model(name: str, base: Tokenizer, extended: Tokenizer, folder: Path, random_seed: int | None) -> None:
    """A shard at a time, in the precision that the model is stored in. With a seed, the new rows are random."""
    source, old, _ = open_model(name)
    shape = replace(
        old,
        vocab_size=max(old.vocab_size, extended.vocab_size),  # new tokens take the place of any padding
        first_new_token=old.first_new_token or base.vocab_size,
    )
    with torch.device("meta"):
        model = Llama(shape)
    model.norm.to(next(stored_weights(source, old))[1].dtype)  # which config.json reports
    save_model(model, extended, folder, weights=with_new_rows(stored_weights(source, old), base, extended, random_seed))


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
