"""Encoders as EuroBert folders, and encoder-decoders as T5Gemma folders: written, and read back."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from common.model_folder import WEIGHT_FILES, find_model
from common.shape import Shape
from common.storage import FORMAT_VERSIONS, write_json
from config import Config
from denoise.encoder import Encoder
from denoise.seq2seq import Seq2Seq
from pretrained.forks import check_same_code, marked_if_forked
from pretrained.hf_config import HF_NAMES, read_config, read_denoiser_shape
from pretrained.models import (
    check_headers,
    check_rows,
    load_into,
    named_as_ours,
    stored_name,
    stored_weights,
    write_weights,
)
from runtime.weights import NamedTensors, read_headers, write_tensors
from tokenizer import TOKENIZER_FILES, Tokenizer, load_tokenizer
from tokens.vocabulary import Vocabulary

GENERATOR = "generator"  # ELECTRA's, a model folder inside the discriminator's
CLASSIFIER = "classifier.safetensors"  # of the sentence order, or of replaced tokens


def shape_fields(shape: Shape) -> dict[str, Any]:
    fields = {theirs: getattr(shape, ours) for ours, theirs in HF_NAMES.items()}
    return fields | {"rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta}}


def eurobert_config(shape: Shape, vocabulary: Vocabulary, has_head: bool) -> dict[str, Any]:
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


def t5gemma_config(shape: Shape, vocabulary: Vocabulary) -> dict[str, Any]:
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


def from_t5gemma(weights: NamedTensors, shape: Shape) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if not (shape.tie_embeddings and name.startswith("lm_head.")):
            yield name.replace("lm_head.out_proj.", "lm_head."), weight.float() + 1 if weight.ndim == 1 else weight


def save_denoiser(model: Any, tokenizer: Tokenizer, cfg: Config, folder: Path) -> None:
    """A head that only pretraining uses goes into a file of its own, which transformers does not read."""
    vocabulary, weights = Vocabulary(tokenizer, cfg), model.plain_weights()
    if isinstance(model, Seq2Seq):
        config, weights = t5gemma_config(model.shape, vocabulary), to_t5gemma(weights)
        padding = list(range(tokenizer.vocab_size, model.shape.vocab_size))
        never = {"suppress_tokens": padding or None, "begin_suppress_tokens": [tokenizer.eos_id]}
        write_json(folder / "generation_config.json", decoding_ids(vocabulary) | never)
    else:
        config = eurobert_config(model.shape, vocabulary, has_head=not hasattr(model, GENERATOR))
    if hasattr(model, GENERATOR):
        (folder / GENERATOR).mkdir()
        save_denoiser(model.generator, tokenizer, cfg, folder / GENERATOR)
    if hasattr(model, "classifier"):
        write_tensors(folder / CLASSIFIER, dict(model.classifier.named_parameters("classifier")))
    write_weights(((stored_name(name), weight) for name, weight in weights), folder)
    ours = {"format_version": FORMAT_VERSIONS["model folder"], "objective": cfg.objective}
    write_json(
        folder / "config.json",
        marked_if_forked(config | {"dtype": "float32", "nanospark": ours}, type(model), model.shape),
    )
    vocabulary.framed_tokenizer().save(folder, model.shape.seq_len)


def find_denoiser(name: str | Path) -> Path:
    return find_model(name, [*WEIGHT_FILES, *TOKENIZER_FILES, CLASSIFIER, f"{GENERATOR}/*"])


def open_denoiser(folder: Path) -> tuple[Encoder | Seq2Seq, NamedTensors]:
    """The model as it is stored, on the meta device, and its weights. Their names and shapes are checked first."""
    config, shape = read_config(folder)[0], read_denoiser_shape(folder)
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
    check_rows(tokenizer := load_tokenizer(folder), model.shape, name)
    load_into(model, weights, device, dtype)
    return model, tokenizer
