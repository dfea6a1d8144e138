"""Go on from an encoder or an encoder-decoder that was trained here: with more tokens, or with more training.

Shapes: V vocabulary, D dim, E the width of a factorised embedding.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError, say_once
from common.storage import read_json, write_json
from common.token_settings import GENERATION
from denoise.encoder import FactorisedEmbedding
from denoise.folders import CLASSIFIER, GENERATOR, find_denoiser, open_denoiser, to_t5gemma
from pretrained.hf_config import read_denoiser_shape
from pretrained.models import stored_name, write_weights
from pretrained.new_rows import with_new_rows
from runtime.weights import NamedTensors, finite, read_tensors
from tokenizer import Tokenizer


def save_extended_denoiser(name: str | Path, base: Tokenizer, extended: Tokenizer, folder: Path) -> None:
    """A new row is a mean of old ones, so a factorised table keeps its rank, and ELECTRA's two stay one."""
    source = find_denoiser(name)
    (model, weights), config = open_denoiser(source), read_json(source / "config.json")
    n_rows = max(model.shape.vocab_size, extended.vocab_size)
    weights = with_new_rows(weights, base, extended, None)
    if "decoder" in config:
        weights, padding = to_t5gemma(weights), list(range(extended.vocab_size, n_rows))
        config["encoder"]["vocab_size"] = config["decoder"]["vocab_size"] = n_rows
        write_json(folder / GENERATION, read_json(source / GENERATION) | {"suppress_tokens": padding or None})
    write_weights(((stored_name(key), weight) for key, weight in weights), folder)
    write_json(folder / "config.json", config | {"vocab_size": n_rows})
    extended.save(folder, model.shape.seq_len)
    if (source / CLASSIFIER).exists():
        shutil.copyfile(source / CLASSIFIER, folder / CLASSIFIER)
    if (source / GENERATOR).is_dir():
        (folder / GENERATOR).mkdir()
        save_extended_denoiser(source / GENERATOR, base, extended, folder / GENERATOR)


def as_trained(model: Any, name: str, fresh: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """The inverse of `plain_weights`: the values of a model whose layers are shared, or whose table is factorised."""
    folder = find_denoiser(name)
    stored = {key: weight.float() for key, weight in open_denoiser(folder)[1]}
    if isinstance(getattr(model, "embed_tokens", None), FactorisedEmbedding):
        factors = factorised(stored["embed_tokens.weight"], model.embed_tokens.weight.size(1))
        stored["embed_tokens.weight"], stored["embed_tokens.widen"] = factors
    if hasattr(model, GENERATOR):
        stored |= generator_weights(model.generator, find_denoiser(folder / GENERATOR), stored["embed_tokens.weight"])
    if hasattr(model, "classifier") and (folder / CLASSIFIER).exists():
        stored.update(finite(read_tensors(folder / CLASSIFIER), folder))
    elif hasattr(model, "classifier"):
        say_once(f"{folder} has no {CLASSIFIER}, so the head for sentence order or replaced tokens starts anew")
        stored.update(item for item in fresh if item[0].startswith("classifier."))
    first_names = {parameter: key for key, parameter in model.named_parameters()}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        if key != (first := first_names[parameter]) and not stored.pop(key).equal(stored[first]):
            raise UserError(f"pretraining shares {first} with {key}, and in {folder} they differ. Was it fine-tuned?")
    yield from stored.items()


def is_product(whole: Tensor, table: Tensor, widen: Tensor) -> bool:
    return bool((table @ widen - whole).norm() <= 1e-4 * whole.norm())


def factorised(embedding: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """(V, D) to (V, E) and (E, D). The second has rows as long as a new one's, so that the rates mean the same."""
    scale = (embedding.size(1) / width) ** 0.5
    axes = torch.linalg.svd(embedding, full_matrices=False).Vh[:width]
    if len(axes) < width or not is_product(embedding, embedding @ axes.T, axes):
        raise UserError(f"embedding_dim={width} does not fit the base's table. Give the one that it was trained with.")
    return embedding @ axes.T / scale, axes * scale


def generator_weights(generator: Any, folder: Path, table: Tensor) -> dict[str, Tensor]:
    shape = read_denoiser_shape(folder)
    if (shape.dim, shape.ffn_dim) != (generator.shape.dim, generator.shape.ffn_dim):
        raise UserError(f"{folder} has another width than this run's. Give the generator_fraction that it had.")
    stored = {key: weight.float() for key, weight in open_denoiser(folder)[1]}
    embedding = stored["embed_tokens.weight"]
    widen = (torch.linalg.pinv(table.double()) @ embedding.double()).float()
    if not is_product(embedding, table, widen):
        raise UserError(f"{folder} no longer shares the embedding table of the model around it. Was one fine-tuned?")
    stored |= {"embed_tokens.weight": table, "embed_tokens.widen": widen}
    return {f"{GENERATOR}.{key}": weight for key, weight in stored.items()}
