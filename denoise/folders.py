"""Encoders as EuroBert folders, and encoder-decoders as T5Gemma folders: written, and read back."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError, say_once
from common.model_folder import WEIGHT_FILES, find_model
from common.storage import FORMAT_VERSIONS, read_json, write_json
from config import Config
from corpus.foreign_tokenizers import GENERATION
from denoise.models import Encoder, FactorisedEmbedding, Seq2Seq
from denoise.vocabulary import Vocabulary
from model import ModelConfig
from pretrained.forks import check_same_code, marked_if_forked
from pretrained.hf_config import HF_NAMES, read_config, read_denoiser_config
from pretrained.models import (
    check_headers,
    check_rows,
    load_into,
    named_as_ours,
    stored_name,
    stored_weights,
    with_new_rows,
    write_weights,
)
from pretrained.weights import NamedTensors, finite, read_headers, read_tensors, write_tensors
from tokenizer import TOKENIZER_FILES, Tokenizer, load_tokenizer

GENERATOR = "generator"  # ELECTRA's, a model folder inside the discriminator's
CLASSIFIER = "classifier.safetensors"  # of the sentence order, or of replaced tokens


def shape_fields(shape: ModelConfig) -> dict[str, Any]:
    fields = {theirs: getattr(shape, ours) for ours, theirs in HF_NAMES.items()}
    return fields | {"rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta}}


def eurobert_config(shape: ModelConfig, vocabulary: Vocabulary, has_head: bool) -> dict[str, Any]:
    roles = {"bos": "cls", "eos": "sep", "pad": "pad", "mask": "mask"}
    return {
        "architectures": ["EuroBertForMaskedLM" if has_head else "EuroBertModel"],
        "model_type": "eurobert",
        **shape_fields(shape),
        "hidden_act": "silu",
        **{f"{theirs}_token_id": vocabulary.ids[ours] for theirs, ours in roles.items()},
    }


def decoding_ids(vocabulary: Vocabulary) -> dict[str, int]:
    """T5Gemma starts its decoder from bos_token_id. Padding, T5's own choice, would be masked there."""
    eos_id = vocabulary.tokenizer.eos_id
    return dict.fromkeys(("bos_token_id", "decoder_start_token_id", "eos_token_id"), eos_id) | {
        "pad_token_id": vocabulary.ids["pad"]
    }


def t5gemma_config(shape: ModelConfig, vocabulary: Vocabulary) -> dict[str, Any]:
    stack = shape_fields(shape) | decoding_ids(vocabulary)
    stack |= {
        "model_type": "t5_gemma_module",
        "hidden_activation": "silu",
        "query_pre_attn_scalar": shape.head_dim,
        "layer_types": ["full_attention"] * shape.n_layers,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    return {
        "architectures": ["T5GemmaForConditionalGeneration"],
        "model_type": "t5gemma",
        "is_encoder_decoder": True,
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.tie_embeddings,
        **decoding_ids(vocabulary),
        "encoder": stack,
        "decoder": stack,
    }


def to_t5gemma(weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:  # it stores a norm's weight less 1
        yield name.replace("lm_head.", "lm_head.out_proj."), weight - 1 if weight.ndim == 1 else weight


def from_t5gemma(weights: NamedTensors, shape: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if not (shape.tie_embeddings and name.startswith("lm_head.")):
            yield name.replace("lm_head.out_proj.", "lm_head."), weight.float() + 1 if weight.ndim == 1 else weight


def save_denoiser(model: Any, tokenizer: Tokenizer, cfg: Config, folder: Path) -> None:
    """A head that only pretraining uses goes into a file of its own, which transformers does not read."""
    vocabulary, weights = Vocabulary(tokenizer, cfg), model.plain_weights()
    if isinstance(model, Seq2Seq):
        config, weights = t5gemma_config(model.config, vocabulary), to_t5gemma(weights)
        padding = list(range(tokenizer.vocab_size, model.config.vocab_size))
        never = {"suppress_tokens": padding or None, "begin_suppress_tokens": [tokenizer.eos_id]}
        write_json(folder / "generation_config.json", decoding_ids(vocabulary) | never)
    else:
        config = eurobert_config(model.config, vocabulary, has_head=not hasattr(model, GENERATOR))
    if hasattr(model, GENERATOR):
        (folder / GENERATOR).mkdir()
        save_denoiser(model.generator, tokenizer, cfg, folder / GENERATOR)
    if hasattr(model, "classifier"):
        write_tensors(folder / CLASSIFIER, dict(model.classifier.named_parameters("classifier")))
    write_weights(((stored_name(name), weight) for name, weight in weights), folder)
    ours = {"format_version": FORMAT_VERSIONS["model folder"], "objective": cfg.objective}
    write_json(
        folder / "config.json",
        marked_if_forked(
            config | {"dtype": "float32", "nanospark": ours},
            Seq2Seq if isinstance(model, Seq2Seq) else Encoder,
            model.config,
        ),
    )
    vocabulary.framed_tokenizer().save(folder, model.config.seq_len)


def find_denoiser(name: str | Path) -> Path:
    return find_model(name, [*WEIGHT_FILES, *TOKENIZER_FILES, CLASSIFIER, f"{GENERATOR}/*"])


def open_denoiser(folder: Path) -> tuple[Encoder | Seq2Seq, NamedTensors]:
    """The model as it is stored, on the meta device, and its weights. Their names and shapes are checked first."""
    config, shape = read_config(folder)[0], read_denoiser_config(folder)
    with torch.device("meta"):
        model = Seq2Seq(shape, one_embedding=False) if "decoder" in config else Encoder(shape)
    check_same_code(folder, type(model), shape)

    def renamed(weights: NamedTensors) -> NamedTensors:
        return from_t5gemma(weights, shape) if "decoder" in config else weights

    check_headers(model, renamed(named_as_ours(read_headers, folder, shape)), folder)
    return model, renamed(stored_weights(folder, shape))


def load_denoiser(
    name: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Encoder | Seq2Seq, Tokenizer]:
    """A model that predicts tokens. For ELECTRA that is the generator."""
    folder = find_denoiser(name)
    folder = find_denoiser(folder / GENERATOR) if (folder / GENERATOR).is_dir() else folder
    config = read_config(folder)[0]
    if config["architectures"][0] not in ("EuroBertForMaskedLM", "T5GemmaForConditionalGeneration"):
        raise UserError(f"{folder} is a {config['architectures'][0]}, which has no head to predict tokens with.")
    model, weights = open_denoiser(folder)
    check_rows(tokenizer := load_tokenizer(folder), model.config, name)
    load_into(model, weights, device, dtype)
    return model, tokenizer


# Go on from an encoder or an encoder-decoder that was trained here: with more tokens, or with more training.
#
# Shapes: V vocabulary, D dim, E the width of a factorised embedding.


def save_extended_denoiser(name: str | Path, base: Tokenizer, extended: Tokenizer, folder: Path) -> None:
    """A new row is a mean of old ones, so a factorised table keeps its rank, and ELECTRA's two stay one."""
    source = find_denoiser(name)
    (model, weights), config = open_denoiser(source), read_json(source / "config.json")
    n_rows = max(model.config.vocab_size, extended.vocab_size)
    weights = with_new_rows(weights, base, extended, None)
    if "decoder" in config:
        weights, padding = to_t5gemma(weights), list(range(extended.vocab_size, n_rows))
        config["encoder"]["vocab_size"] = config["decoder"]["vocab_size"] = n_rows
        write_json(folder / GENERATION, read_json(source / GENERATION) | {"suppress_tokens": padding or None})
    write_weights(((stored_name(key), weight) for key, weight in weights), folder)
    write_json(folder / "config.json", config | {"vocab_size": n_rows})
    extended.save(folder, model.config.seq_len)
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
    shape = read_denoiser_config(folder)
    if (shape.dim, shape.ffn_dim) != (generator.config.dim, generator.config.ffn_dim):
        raise UserError(f"{folder} has another width than this run's. Give the generator_fraction that it had.")
    stored = {key: weight.float() for key, weight in open_denoiser(folder)[1]}
    embedding = stored["embed_tokens.weight"]
    widen = (torch.linalg.pinv(table.double()) @ embedding.double()).float()
    if not is_product(embedding, table, widen):
        raise UserError(f"{folder} no longer shares the embedding table of the model around it. Was one fine-tuned?")
    stored |= {"embed_tokens.weight": table, "embed_tokens.widen": widen}
    return {f"{GENERATOR}.{key}": weight for key, weight in stored.items()}
