"""A shape and its weights in GGUF, whose `llama` architecture also covers Mistral and Mixtral."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from tokenizers import models
from torch import Tensor

from common.errors import UserError, say
from corpus.foreign_tokenizers import FAST_GPT2_PATTERN
from model import Llama, ModelConfig, rope_frequencies
from pretrained.forks import is_forked
from pretrained.weights import NamedTensors, checked
from tokenizer import Tokenizer
from tokens.engines import LLAMA3_PATTERN, QWEN2_PATTERN, split_pattern

GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.router": "ffn_gate_inp",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
}
FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}
Q8_BLOCK = 32
F16_MAX = 65504  # q8_0 keeps the scale of each block in f16 too


def architecture_of(shape: ModelConfig) -> str:
    return "qwen3" if shape.qk_norm else "qwen2" if shape.qkv_bias else "smollm3" if shape.no_rope_layers else "llama"


def check_expressible(shape: ModelConfig) -> None:
    features = {
        "shared experts": shape.shared_dim,
        "dense layers among routed ones": shape.dense_layers,
        "expert weights that are not renormalised": not shape.renormalize,
        "experts beside biases": shape.qkv_bias,
    }
    if shape.n_experts and (found := [name for name, present in features.items() if present]):
        raise UserError(f"GGUF's llama architecture can't express {' or '.join(found)}. Only Mixtral's shape exports.")
    for is_lost, what in (
        (shape.no_rope_layers not in ((), tuple(range(3, shape.n_layers, 4))), "no_rope_layers but every fourth"),
        (shape.qkv_bias and shape.n_heads * shape.head_dim != shape.dim, "a head_dim of its own"),
        (shape.rope_scaling and architecture_of(shape) != "llama", "Llama 3's RoPE"),
    ):
        if is_lost:
            raise UserError(f"llama.cpp's {architecture_of(shape)} architecture can't express {what}.")


def check_stock(folder: Path, shape: ModelConfig) -> None:
    with torch.device("meta"):
        for name, _ in Llama(shape).named_parameters():
            gguf_name(name)
    if is_forked(folder):
        raise UserError(
            f"{folder} was trained by a fork, and llama.cpp would run it as the stock model that it is not."
        )


def add_shape(writer: gguf.GGUFWriter, shape: ModelConfig, n_tokens: int) -> None:
    writer.add_vocab_size(n_tokens)
    writer.add_context_length(shape.seq_len)
    writer.add_embedding_length(shape.dim)
    writer.add_block_count(shape.n_layers)
    writer.add_feed_forward_length(shape.expert_dim or shape.ffn_dim)
    writer.add_head_count(shape.n_heads)
    writer.add_head_count_kv(shape.n_kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    if shape.n_experts:
        writer.add_expert_count(shape.n_experts)
        writer.add_expert_used_count(shape.experts_per_token)


def gguf_name(name: str) -> str:
    """
    >>> gguf_name("layers.3.self_attn.q_proj.weight"), gguf_name("norm.weight")
    ('blk.3.attn_q.weight', 'output_norm.weight')
    """
    module, part = name.rsplit(".", 1) if name.endswith((".weight", ".bias")) else (name, "weight")
    _, layer, rest = module.split(".", 2) if module.startswith("layers.") else ("", "", module)
    if rest not in GGUF_NAMES:
        raise UserError(f"GGUF has no place for this fork's parameter {name}.")
    return f"{f'blk.{layer}.' if layer else ''}{GGUF_NAMES[rest]}.{part}"


def interleaved(weight: Tensor, head_dim: int) -> Tensor:
    """Our RoPE turns channels i and i + K/2 together, and llama.cpp's turns 2i and 2i + 1."""
    return weight.view(-1, 2, head_dim // 2, weight.size(1)).transpose(1, 2).reshape(weight.shape)


def add_tensors(writer: gguf.GGUFWriter, weights: NamedTensors, shape: ModelConfig, n_tokens: int, dtype: str) -> None:
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if shape.rope_scaling:  # llama.cpp divides each plain frequency by one of these
        plain = rope_frequencies(replace(shape, rope_scaling=None))
        writer.add_tensor("rope_freqs.weight", np.divide(plain, rope_frequencies(shape)).astype(np.float32))
    with torch.device("meta"):
        expected: dict[str, Tensor] = dict(Llama(shape).named_parameters())
    n_unquantised = 0
    for name, weight in checked(expected, weights):
        if name in ("embed_tokens.weight", "lm_head.weight"):
            weight = weight[:n_tokens]  # without the padding, which must never be sampled
        elif name.endswith(("q_proj.weight", "k_proj.weight")) and not architecture_of(shape).startswith("qwen"):
            weight = interleaved(weight, shape.head_dim)
        kind = "f32" if weight.ndim == 1 or ".router." in name else dtype
        if kind == "q8_0" and weight.size(-1) % Q8_BLOCK:
            kind, n_unquantised = "f16", n_unquantised + 1
        if weight.abs().max() > F16_MAX * {"f32": math.inf, "f16": 1, "q8_0": 127}[kind]:
            raise UserError(f"{name} holds a value that {kind} can't. Export with --dtype=f32.")
        ggml_type = gguf.GGMLQuantizationType[kind.upper()]
        writer.add_tensor(gguf_name(name), gguf.quantize(weight.float().numpy(), ggml_type), raw_dtype=ggml_type)
    if n_unquantised:
        say(f"warning: {n_unquantised} matrices stay in f16, since q8_0 needs rows in multiples of {Q8_BLOCK}")


# A BPE in GGUF. A byte-level one names a split that llama.cpp has built in; Llama 2's kind becomes SentencePiece.

SPLITS = {FAST_GPT2_PATTERN: "gpt-2", LLAMA3_PATTERN: "llama-bpe", QWEN2_PATTERN: "qwen2"}
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
PREPEND, REPLACE = {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def normalizer_steps(spec: dict[str, Any]) -> list[dict[str, Any]]:
    return list(normalizer.get("normalizers", [normalizer])) if (normalizer := spec["normalizer"]) else []


def split_name(spec: dict[str, Any]) -> str:
    model, pre = spec["model"], spec["pre_tokenizer"] or {}
    steps = pre.get("pretokenizers", [pre])
    if model["type"] != "BPE" or not any(step.get("type") == "ByteLevel" for step in steps):
        kind = "a BPE of characters without byte fallback" if model["type"] == "BPE" else model["type"]
        raise UserError(f"this model's tokenizer is {kind}, and only a BPE that covers every byte exports to GGUF.")
    if (names := " and ".join(step["type"] for step in normalizer_steps(spec))) == "NFC":
        say("warning: llama.cpp does not normalise, so it gives the same ids only for text that is in NFC already")
    elif names:
        raise UserError(f"GGUF can't express this tokenizer's normaliser, {names}: llama.cpp would give other ids.")
    splits_digits = steps[0] == {"type": "Digits", "individual_digits": True}
    pattern = split_pattern(
        spec | {"added_tokens": [], "normalizer": None, "pre_tokenizer": {"pretokenizers": steps[splits_digits:]}}
    )
    if splits_digits and pattern == FAST_GPT2_PATTERN:
        return "smollm"
    if splits_digits or pattern not in SPLITS:
        raise UserError(
            "GGUF can't express this pre-tokenizer. The splits of GPT-2, SmolLM, Llama 3 and Qwen 2 export."
        )
    return SPLITS[pattern]


def check_whole_words(model: dict[str, Any], ordinary: list[str], split: str) -> None:
    """With ignore_merges, a word that is a token is taken whole. In llama.cpp only llama-bpe does that."""
    if bool(model.get("ignore_merges")) != (split == "llama-bpe"):
        by_merges = models.BPE(model["vocab"], [(left, right) for left, right in model["merges"]])
        if token := next((token for token in ordinary if len(by_merges.tokenize(token)) != 1), None):
            raise UserError(f"GGUF can't express this tokenizer's ignore_merges, which changes the ids of {token!r}.")


def adds_a_space(spec: dict[str, Any]) -> bool:
    """Whether a BPE of Llama 2's kind puts a space before each text."""
    steps, pre = normalizer_steps(spec), spec["pre_tokenizer"]
    if not pre and steps in ([PREPEND, REPLACE], [REPLACE]):
        return len(steps) == 2
    if not steps and pre and (pre["type"], pre.get("replacement"), pre.get("split")) == ("Metaspace", "▁", False):
        if adds := pre["prepend_scheme"] != "never":
            say(
                "warning: llama.cpp puts a space even before a text that starts with one, where tokenizer.json does not"
            )
        return bool(adds)
    raise UserError(
        "GGUF can't express this tokenizer's normaliser or pre-tokenizer: only those of Llama 2 and Mistral."
    )


def sentencepiece_scores(model: dict[str, Any], ordinary: list[str]) -> dict[str, float]:
    """SentencePiece joins any neighbours that spell a token, the best-scored first. BPE joins only the listed pairs."""
    merges = [(left, right) for left, right in model["merges"]]
    by_merges, listed, known = models.BPE(model["vocab"], merges), set(merges), set(ordinary)
    for token in ordinary:
        pairs = {(token[:cut], token[cut:]) for cut in range(1, len(token)) if {token[:cut], token[cut:]} <= known}
        if (model.get("ignore_merges") or not pairs <= listed) and len(by_merges.tokenize(token)) != 1:
            raise UserError(f"GGUF can't express this tokenizer's merges: llama.cpp would give {token!r} other ids.")
    return {left + right: -rank for rank, (left, right) in reversed(list(enumerate(merges)))}


def check_added_tokens(spec: dict[str, Any], controls: set[str], adds_space: bool) -> None:
    """llama.cpp finds an added token in the raw text, wherever it stands, and takes nothing beside it."""
    for token in spec["added_tokens"]:
        content, flags = token["content"], [flag for flag in ("lstrip", "rstrip", "single_word") if token[flag]]
        if content in controls:
            if flags:  # which matters only in a chat template, since no text gives a control token
                say(f"warning: llama.cpp ignores the {flags[0]} of the control token {content}")
        elif flags or (adds_space and (token["normalized"] or spec["pre_tokenizer"])):
            what = f"the {flags[0]} of" if flags else "the spaces around"
            raise UserError(f"GGUF can't express {what} the added token {content!r}: llama.cpp would give other ids.")


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, n_tokens: int | None = None) -> None:
    """Tokens from `n_tokens` on, which have no row, are left out."""
    spec, n_tokens = json.loads(tokenizer.pipeline.to_str()), n_tokens or tokenizer.vocab_size
    model, added = spec["model"], {token["content"] for token in spec["added_tokens"]}
    has_bytes = model["type"] == "BPE" and model["byte_fallback"] and tokenizer.vocab.keys() >= BYTE_TOKENS
    kinds = dict.fromkeys(added, "USER_DEFINED") | dict.fromkeys(tokenizer.special_tokens, "CONTROL")
    if has_bytes:
        kinds |= dict.fromkeys(BYTE_TOKENS, "BYTE") | {model["unk_token"]: "UNKNOWN"}
    tokens, types = [f"[unused {number}]" for number in range(n_tokens)], [gguf.TokenType.UNUSED] * n_tokens
    for token, token_id in tokenizer.vocab.items():
        if token_id < n_tokens:
            tokens[token_id], types[token_id] = token, gguf.TokenType[kinds.get(token, "NORMAL")]
        else:
            say(f"warning: the control token {token} has no row in the model, and is left out")
    ordinary, adds_space = [token for token in tokenizer.vocab if token not in kinds], has_bytes and adds_a_space(spec)
    writer.add_tokenizer_model("llama" if has_bytes else "gpt2")
    if has_bytes:
        scores = sentencepiece_scores(model, ordinary)
        writer.add_token_scores([float(scores.get(token, 0)) for token in tokens])
        writer.add_add_space_prefix(adds_space)
    else:
        writer.add_tokenizer_pre(split := split_name(spec))
        check_whole_words(model, ordinary, split)
        if not model["merges"]:
            raise UserError("llama.cpp can't load a BPE that has no merges. Train one with a larger vocab_size.")
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    check_added_tokens(spec, tokenizer.special_tokens, adds_space)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    add_roles(writer, tokenizer, n_tokens)


def add_roles(writer: gguf.GGUFWriter, tokenizer: Tokenizer, n_tokens: int) -> None:
    ids = {role: tokenizer.vocab[token] for role, token in tokenizer.roles.items() if tokenizer.vocab[token] < n_tokens}
    # llama.cpp starts an empty prompt with the BOS, and gives it to a chat template.
    writer.add_bos_token_id(ids.get("bos_token", tokenizer.eos_id) if tokenizer.bos_id is None else tokenizer.bos_id)
    for role in ("eos", "unk", "sep", "pad", "mask"):
        if f"{role}_token" in ids:
            getattr(writer, f"add_{role}_token_id")(ids[f"{role}_token"])
    stops = [token_id for token_id in tokenizer.stop_ids if token_id != tokenizer.eos_id and token_id < n_tokens]
    if len(stops) > 2:
        raise UserError(
            f"GGUF has room for three stop tokens, and this model's eos_token_id lists {tokenizer.stop_ids}."
        )
    for add, token_id in zip((writer.add_eot_token_id, writer.add_eom_token_id), reversed(stops), strict=False):
        add(token_id)
    writer.add_add_bos_token(tokenizer.bos_id is not None)
    writer.add_add_eos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
