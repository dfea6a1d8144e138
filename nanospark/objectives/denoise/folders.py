"""Save, load and extend denoising models. Encoders are stored as EuroBert, and encoder-decoders as T5Gemma.

Those classes have no shared layers and no factorised embedding, so saving expands these, and init_from recovers them.
Shapes: V vocabulary, D dim, E the width of a factorised embedding.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import Config
from model import ModelConfig
from nanospark.common.errors import UserError, say_once
from nanospark.common.foreign_tokenizers import GENERATION
from nanospark.common.model_folder import WEIGHT_FILES, find_model
from nanospark.common.storage import read_json, write_json
from nanospark.common.tokenizer_files import TOKENIZER_FILES, Tokenizer, load_tokenizer
from nanospark.model_files.extending import extended_rows, with_new_rows
from nanospark.model_files.forks import check_same_code, marked_if_forked
from nanospark.model_files.hf_config import HF_NAMES, checked_value, options_in, own_section, read_config
from nanospark.model_files.meta_init import weights_on_meta
from nanospark.model_files.models import (
    check_rows,
    check_shapes,
    load_into,
    read_renamed,
    stored_weights,
    write_weights,
)
from nanospark.model_files.weights import NamedTensors, finite, read_headers, read_tensors, tied_names, write_tensors
from nanospark.objectives.denoise.models import Encoder, FactorisedEmbedding, Seq2Seq
from nanospark.objectives.denoise.vocabulary import Vocabulary

GENERATOR = "generator"  # ELECTRA's generator is a model folder inside the discriminator's
CLASSIFIER = "classifier.safetensors"  # the sentence-order or detection head, which transformers does not read


def layer_config(config: ModelConfig) -> dict[str, Any]:
    """The keys of config.json that EuroBert and each half of T5Gemma have in common."""
    fields = {theirs: getattr(config, ours) for ours, theirs in HF_NAMES.items()}
    return fields | {"rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta}}


def eurobert_config(config: ModelConfig, vocabulary: Vocabulary, has_head: bool) -> dict[str, Any]:
    roles = {"bos": "cls", "eos": "sep", "pad": "pad", "mask": "mask"}
    return {
        "architectures": ["EuroBertForMaskedLM" if has_head else "EuroBertModel"],
        "model_type": "eurobert",
        **layer_config(config),
        "hidden_act": "silu",
        **{f"{theirs}_token_id": vocabulary.ids[ours] for theirs, ours in roles.items()},
    }


def t5gemma_config(config: ModelConfig, token_ids: dict[str, int]) -> dict[str, Any]:
    stack = layer_config(config) | token_ids
    stack |= {
        "model_type": "t5_gemma_module",
        "hidden_activation": "silu",
        "query_pre_attn_scalar": config.head_dim,
        "layer_types": ["full_attention"] * config.n_layers,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    return {
        "architectures": ["T5GemmaForConditionalGeneration"],
        "model_type": "t5gemma",
        "is_encoder_decoder": True,
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tie_embeddings,
        **token_ids,
        "encoder": stack,
        "decoder": stack,
    }


def expanded_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """A copy of each shared layer and embedding, and a factorised embedding as a single (V, D) matrix."""
    for name, weight in model.state_dict().items():
        if name == "embed_tokens.weight" and isinstance(model.embed_tokens, FactorisedEmbedding):
            yield name, weight.detach() @ model.embed_tokens.widen.detach()
        elif not name.startswith(("generator.", "classifier.", "embed_tokens.widen")):
            yield name, weight.detach().clone()  # safetensors refuses tensors that share memory


def to_t5gemma(weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:  # T5Gemma stores a norm's weight minus 1
        yield name.replace("lm_head.", "lm_head.out_proj."), weight - 1 if weight.ndim == 1 else weight


def from_t5gemma(weights: NamedTensors, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if not (config.tie_embeddings and name.startswith("lm_head.")):
            yield name.replace("lm_head.out_proj.", "lm_head."), weight.float() + 1 if weight.ndim == 1 else weight


def save_denoiser(model: Any, tokenizer: Tokenizer, cfg: Config, folder: Path) -> None:
    vocabulary, weights = Vocabulary(tokenizer, cfg), expanded_weights(model)
    if cfg.has_decoder:
        # T5Gemma starts its decoder from bos_token_id. T5 starts from padding, but T5Gemma would mask that.
        ids = dict.fromkeys(("bos_token_id", "decoder_start_token_id", "eos_token_id"), tokenizer.eos_id)
        ids["pad_token_id"] = vocabulary.ids["pad"]
        hf, weights = t5gemma_config(model.config, ids), to_t5gemma(weights)
        padding = list(range(tokenizer.vocab_size, model.config.vocab_size))
        suppressed = {"suppress_tokens": padding or None, "begin_suppress_tokens": [tokenizer.eos_id]}
        write_json(folder / GENERATION, ids | suppressed)
    else:
        hf = eurobert_config(model.config, vocabulary, has_head=not hasattr(model, GENERATOR))
    if hasattr(model, GENERATOR):
        (folder / GENERATOR).mkdir()
        save_denoiser(model.generator, tokenizer, cfg, folder / GENERATOR)
    if hasattr(model, "classifier"):
        write_tensors(folder / CLASSIFIER, dict(model.classifier.named_parameters("classifier")))
    write_weights(weights, folder)
    ours = own_section(model.config) | {"objective": cfg.objective}
    hf |= {"dtype": "float32", "nanospark": ours}
    write_json(folder / "config.json", marked_if_forked(hf, Seq2Seq if cfg.has_decoder else Encoder, model.config))
    vocabulary.framed_tokenizer().save(folder, model.config.seq_len)


def read_denoiser_config(folder: Path) -> ModelConfig:
    """The config of an encoder, or of each half of an encoder-decoder."""
    hf = read_config(folder)[0]
    try:
        stack = hf.get("decoder", hf)
        stack = stack | stack["rope_parameters"] | {"tie_word_embeddings": hf.get("tie_word_embeddings", True)}
        return ModelConfig(
            **{ours: checked_value(theirs, stack[theirs]) for ours, theirs in HF_NAMES.items()} | options_in(hf)
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder}/config.json describes no model: {error}.") from None


def find_denoiser(name: str | Path) -> Path:
    return find_model(name, [*WEIGHT_FILES, *TOKENIZER_FILES, CLASSIFIER, f"{GENERATOR}/*"])


def open_denoiser(folder: Path) -> tuple[Any, NamedTensors]:
    """The stored model on the meta device, and its weights, whose names and shapes have been checked."""
    hf, config = read_config(folder)[0], read_denoiser_config(folder)
    with weights_on_meta():
        model = Seq2Seq(config, one_embedding=False) if "decoder" in hf else Encoder(config)
    check_same_code(folder, type(model), config)

    def renamed(weights: NamedTensors) -> NamedTensors:
        return from_t5gemma(weights, config) if "decoder" in hf else weights

    check_shapes(model, renamed(read_renamed(read_headers, folder, config)), folder)
    return model, renamed(stored_weights(folder, config))


def load_denoiser(
    name: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Encoder | Seq2Seq, Tokenizer]:
    """Load the model that predicts tokens, which for ELECTRA is the generator."""
    folder = find_denoiser(name)
    folder = find_denoiser(folder / GENERATOR) if (folder / GENERATOR).is_dir() else folder
    hf = read_config(folder)[0]
    if hf["architectures"][0] not in ("EuroBertForMaskedLM", "T5GemmaForConditionalGeneration"):
        raise UserError(f"{folder} is a {hf['architectures'][0]}, which has no head to predict tokens with.")
    model, weights = open_denoiser(folder)
    tokenizer = load_tokenizer(folder)
    check_rows(tokenizer, model.config, name)
    load_into(model, weights, device, dtype)
    model.objective = read_config(folder)[1]  # sampling and scoring must corrupt text as training did
    return model, tokenizer


def save_extended_denoiser(name: str, base: Tokenizer, extended: Tokenizer, folder: Path, seed: int | None) -> None:
    """If new rows are means of old ones, a factorised embedding keeps its rank, and ELECTRA's can still be shared."""
    source = find_denoiser(name)
    (model, weights), hf = open_denoiser(source), read_json(source / "config.json")
    n_rows = extended_rows(model.config.vocab_size, extended)
    weights = with_new_rows(type(model), model.config, weights, base, extended, seed)
    if "decoder" in hf:
        weights, padding = to_t5gemma(weights), list(range(extended.vocab_size, n_rows))
        hf["encoder"]["vocab_size"] = hf["decoder"]["vocab_size"] = n_rows
        write_json(folder / GENERATION, read_json(source / GENERATION) | {"suppress_tokens": padding or None})
    write_weights(weights, folder)
    write_json(folder / "config.json", hf | {"vocab_size": n_rows})
    extended.save(folder, model.config.seq_len)
    if (source / CLASSIFIER).exists():
        shutil.copyfile(source / CLASSIFIER, folder / CLASSIFIER)
    if (source / GENERATOR).is_dir():
        (folder / GENERATOR).mkdir()
        save_extended_denoiser(str(source / GENERATOR), base, extended, folder / GENERATOR, seed)


def trainable_weights(model: Any, name: str, fresh: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """The inverse of `expanded_weights`, for init_from. A missing classifier is taken from `fresh`."""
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
        say_once(
            f"{folder} has no {CLASSIFIER}, so the head for sentence order or replaced tokens is initialised at random"
        )
        stored.update(item for item in fresh if item[0].startswith("classifier."))
    for key, first in tied_names(model).items():
        if not stored.pop(key).equal(stored[first]):
            raise UserError(f"pretraining shares {first} with {key}, and in {folder} they differ. Was it fine-tuned?")
    yield from stored.items()


def is_factorisation(matrix: Tensor, table: Tensor, widen: Tensor) -> bool:
    return bool((table @ widen - matrix).norm() <= 1e-4 * matrix.norm())


def factorised(embedding: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Factor (V, D) into (V, E) @ (E, D). The second is scaled as in a new model, so the same learning rate works."""
    scale = (embedding.size(1) / width) ** 0.5
    axes = torch.linalg.svd(embedding, full_matrices=False).Vh[:width]
    if len(axes) < width or not is_factorisation(embedding, embedding @ axes.T, axes):
        raise UserError(f"embedding_dim={width} does not fit the base's embedding. Give the value it was trained with.")
    return embedding @ axes.T / scale, axes * scale


def generator_weights(generator: Any, folder: Path, table: Tensor) -> dict[str, Tensor]:
    found, weights = open_denoiser(folder)
    if (found.config.dim, found.config.ffn_dim) != (generator.config.dim, generator.config.ffn_dim):
        raise UserError(f"{folder} is not as wide as this run's generator. Give its original generator_fraction.")
    stored = {key: weight.float() for key, weight in weights}
    embedding = stored["embed_tokens.weight"]
    widen = (torch.linalg.pinv(table.double()) @ embedding.double()).float()
    if not is_factorisation(embedding, table, widen):
        raise UserError(f"{folder} no longer shares its embedding with the discriminator. Was one fine-tuned?")
    stored |= {"embed_tokens.weight": table, "embed_tokens.widen": widen}
    return {f"{GENERATOR}.{key}": weight for key, weight in stored.items()}
