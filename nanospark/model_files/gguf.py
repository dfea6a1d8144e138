"""Write a model's config, weights and tokenizer as GGUF, or refuse a model that llama.cpp would run differently."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers import models
from torch import Tensor

from model import Llama, ModelConfig, rope_frequencies
from nanospark.common.byte_level_bpe import FAST_GPT2_PATTERN
from nanospark.common.errors import UserError, say
from nanospark.common.foreign_tokenizers import named_templates
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.model_files.forks import is_forked
from nanospark.model_files.meta_init import weights_on_meta
from nanospark.model_files.weights import NamedTensors, checked
from nanospark.token_files.engines import LLAMA3_PATTERN, QWEN2_PATTERN, split_pattern
from tokenizer import MARKS_PATTERN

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
MAX_VALUE = {"f32": math.inf, "f16": 65504, "q8_0": 127 * 65504}  # q8_0 stores an int8 and each block's scale in f16
# llama.cpp has its pre-tokenizers built in, and a GGUF names one. These are the names, by their regex.
PRE_TOKENIZERS = {FAST_GPT2_PATTERN: "gpt-2", LLAMA3_PATTERN: "llama-bpe", QWEN2_PATTERN: "qwen2"}
PRE_TOKENIZERS |= {MARKS_PATTERN: "qwen35"}
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
PREPEND, REPLACE = {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def architecture_of(config: ModelConfig) -> str:
    if config.qk_norm:
        return "qwen3"
    return "qwen2" if config.qkv_bias else "smollm3" if config.no_rope_layers else "llama"


def check_exportable(folder: Path, config: ModelConfig) -> None:
    architecture = architecture_of(config)
    unsupported = {
        "shared experts": config.n_experts and config.shared_dim,
        "dense layers in a mixture of experts": config.n_experts and config.dense_layers,
        "expert weights that are not renormalised": config.n_experts and not config.renormalize,
        "experts together with QKV biases": config.n_experts and config.qkv_bias,
        "these no_rope_layers": config.no_rope_layers not in ((), tuple(range(3, config.n_layers, 4))),
        "a head_dim other than dim / n_heads": config.qkv_bias and config.n_heads * config.head_dim != config.dim,
        "Llama 3's RoPE scaling": config.rope_scaling and architecture != "llama",
    }
    found = [name for name, present in unsupported.items() if present]
    if found:
        raise UserError(f"can't export: llama.cpp's {architecture} architecture does not support {' or '.join(found)}.")
    with weights_on_meta():
        for name, _ in Llama(config).state_dict().items():
            gguf_name(name)  # refuses a tensor that a fork has added
    if is_forked(folder):
        raise UserError(f"{folder} was trained by a fork of model.py, whose changes llama.cpp would ignore.")


def add_config(writer: gguf.GGUFWriter, config: ModelConfig, n_tokens: int) -> None:
    writer.add_vocab_size(n_tokens)
    writer.add_context_length(config.seq_len)
    writer.add_embedding_length(config.dim)
    writer.add_block_count(config.n_layers)
    writer.add_feed_forward_length(config.expert_dim or config.ffn_dim)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.n_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.n_experts:
        writer.add_expert_count(config.n_experts)
        writer.add_expert_used_count(config.experts_per_token)


def gguf_name(name: str) -> str:
    """
    >>> gguf_name("layers.3.self_attn.q_proj.weight"), gguf_name("norm.weight")
    ('blk.3.attn_q.weight', 'output_norm.weight')
    """
    module, part = name.rsplit(".", 1) if name.endswith((".weight", ".bias")) else (name, "weight")
    _, layer, rest = module.split(".", 2) if module.startswith("layers.") else ("", "", module)
    if rest not in GGUF_NAMES:
        raise UserError(f"GGUF has no name for this fork's parameter {name}.")
    return f"{f'blk.{layer}.' if layer else ''}{GGUF_NAMES[rest]}.{part}"


def interleaved(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder the rows of Q or K: our RoPE pairs channels i and i + head_dim / 2, and llama.cpp's 2i and 2i + 1."""
    return weight.view(-1, 2, head_dim // 2, weight.size(1)).transpose(1, 2).reshape(weight.shape)


def add_tensors(writer: gguf.GGUFWriter, weights: NamedTensors, config: ModelConfig, n_tokens: int, dtype: str) -> None:
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if config.rope_scaling:  # llama.cpp divides each unscaled RoPE frequency by one of these factors
        plain = rope_frequencies(replace(config, rope_scaling=None))
        writer.add_tensor("rope_freqs.weight", np.divide(plain, rope_frequencies(config)).astype(np.float32))
    with weights_on_meta():
        expected: dict[str, Tensor] = dict(Llama(config).named_parameters())
    n_unquantised = 0
    for name, weight in checked(expected, weights):
        if name in ("embed_tokens.weight", "lm_head.weight"):
            weight = weight[:n_tokens]  # drop the vocabulary's padding, which must never be sampled
        elif name.endswith(("q_proj.weight", "k_proj.weight")) and not architecture_of(config).startswith("qwen"):
            weight = interleaved(weight, config.head_dim)
        kind = "f32" if weight.ndim == 1 or ".router." in name else dtype
        if kind == "q8_0" and weight.size(-1) % Q8_BLOCK:
            kind, n_unquantised = "f16", n_unquantised + 1
        if weight.abs().max() > MAX_VALUE[kind]:
            raise UserError(f"{name} has a value that is too large for {kind}. Export with --dtype=f32.")
        ggml_type = gguf.GGMLQuantizationType[kind.upper()]
        writer.add_tensor(gguf_name(name), gguf.quantize(weight.float().numpy(), ggml_type), raw_dtype=ggml_type)
    if n_unquantised:
        say(
            f"warning: {n_unquantised} matrices stay in f16, because q8_0 needs a row length that divides by {Q8_BLOCK}"
        )


def cannot_express(what: str) -> UserError:
    return UserError(f"can't export this tokenizer: GGUF can't express {what}, so llama.cpp would give other ids.")


def normalizer_steps(spec: dict[str, Any]) -> list[dict[str, Any]]:
    normalizer = spec["normalizer"]
    return list(normalizer.get("normalizers", [normalizer])) if normalizer else []


def pre_tokenizer_name(spec: dict[str, Any]) -> str:
    """llama.cpp's name for the way that a byte-level BPE splits text into words. `spec` is its tokenizer.json."""
    model, pre = spec["model"], spec["pre_tokenizer"] or {}
    steps = pre.get("pretokenizers", [pre])
    if model["type"] != "BPE" or not any(step.get("type") == "ByteLevel" for step in steps):
        kind = "a character BPE without byte fallback" if model["type"] == "BPE" else model["type"]
        raise UserError(f"this model's tokenizer is {kind}, and only a BPE that covers every byte exports to GGUF.")
    names = " and ".join(step["type"] for step in normalizer_steps(spec))
    if names == "NFC":
        say("warning: llama.cpp does not normalise text, so it gives the same ids only for text that is already NFC")
    elif names:
        raise cannot_express(f"the {names} normalizer")
    splits_digits = steps[0] == {"type": "Digits", "individual_digits": True}
    bare: dict[str, Any] = spec | {"added_tokens": [], "normalizer": None}
    bare["pre_tokenizer"] = {"pretokenizers": steps[splits_digits:]}
    names_by_regex = {FAST_GPT2_PATTERN: "smollm"} if splits_digits else PRE_TOKENIZERS
    pattern = split_pattern(bare)
    if pattern not in names_by_regex:
        raise cannot_express("a pre-tokenizer other than GPT-2's, SmolLM's, Llama 3's or Qwen's")
    return names_by_regex[pattern]


def adds_prefix_space(spec: dict[str, Any]) -> bool:
    """Whether a BPE with byte fallback, such as Llama 2's, puts a space before each text."""
    steps, pre = normalizer_steps(spec), spec["pre_tokenizer"]
    if not pre and steps in ([PREPEND, REPLACE], [REPLACE]):
        return len(steps) == 2
    if not steps and pre and (pre["type"], pre.get("replacement"), pre.get("split")) == ("Metaspace", "▁", False):
        return bool(pre["prepend_scheme"] != "never")
    raise cannot_express("a normalizer or pre-tokenizer other than Llama 2's or Mistral's")


def check_merges(model: dict[str, Any], tokens: list[str]) -> None:
    """llama.cpp and tokenizers reach these tokens by different rules, so the merges alone must build each one."""
    by_merges = models.BPE(model["vocab"], list(map(tuple, model["merges"])))
    token = next((token for token in tokens if len(by_merges.tokenize(token)) != 1), None)
    if token:
        raise cannot_express(f"how the merges and ignore_merges treat {token!r}")


def sentencepiece_scores(model: dict[str, Any], ordinary: list[str]) -> dict[str, float]:
    """SentencePiece merges any two neighbours that spell a token, best score first. BPE merges only listed pairs."""
    listed, known = set(map(tuple, model["merges"])), set(ordinary)

    def has_unlisted_pair(token: str) -> bool:
        pairs = {(token[:cut], token[cut:]) for cut in range(1, len(token))}
        return any(known.issuperset(pair) for pair in pairs - listed)

    check_merges(model, [token for token in ordinary if model.get("ignore_merges") or has_unlisted_pair(token)])
    return {left + right: -rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}


def check_added_tokens(spec: dict[str, Any], special: set[str], adds_space: bool) -> None:
    """llama.cpp matches an added token anywhere in the raw text, and never strips the spaces around it."""
    for token in spec["added_tokens"]:
        content, flags = token["content"], [flag for flag in ("lstrip", "rstrip", "single_word") if token[flag]]
        if content in special:
            if flags:  # only a chat template produces special tokens, so plain text is not affected
                say(f"warning: llama.cpp ignores the {flags[0]} of the special token {content}")
        elif flags or (adds_space and (token["normalized"] or spec["pre_tokenizer"])):
            what = f"the {flags[0]} of" if flags else "the spaces around"
            raise cannot_express(f"{what} the added token {content!r}")


def add_tokenizer(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, n_tokens: int, prompt: list[int] | None, template_prefix: str
) -> None:
    """A byte-level BPE stays one, and a BPE with byte fallback becomes SentencePiece. Ids from n_tokens on are dropped.

    `prompt` is any prompt from the chat template. llama.cpp must add no BOS and no space that it lacks.
    """
    spec = json.loads(tokenizer.pipeline.to_str())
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
            say(f"warning: the special token {token} has no row in the embedding, so it is left out")
    ordinary = [token for token in tokenizer.vocab if token not in kinds]
    adds_space = has_bytes and adds_prefix_space(spec)
    if prompt and adds_space and (spec["pre_tokenizer"] or {}).get("prepend_scheme") == "first":
        # llama.cpp would add the space after every special token, and tokenizers adds it only at the very start.
        adds_space = False
        if tokens[prompt[0]] not in added:
            template_prefix = "{{ ' ' }}" + template_prefix
    elif adds_space and spec["pre_tokenizer"]:
        say("warning: unlike tokenizer.json, llama.cpp adds a space even before a text that starts with one")
    writer.add_tokenizer_model("llama" if has_bytes else "gpt2")
    if has_bytes:
        scores = sentencepiece_scores(model, ordinary)
        writer.add_token_scores([float(scores.get(token, 0)) for token in tokens])
        writer.add_add_space_prefix(adds_space)
    else:
        name = pre_tokenizer_name(spec)
        writer.add_tokenizer_pre(name)
        if bool(model.get("ignore_merges")) != (name == "llama-bpe"):  # only llama-bpe looks up whole words first
            check_merges(model, ordinary)
        if not model["merges"]:
            raise UserError("llama.cpp can't load a BPE that has no merges. Train one with a larger vocab_size.")
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    check_added_tokens(spec, tokenizer.special_tokens, adds_space)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    add_special_ids(writer, tokenizer, n_tokens)
    writer.add_add_bos_token(prompt[0] == tokenizer.bos_id if prompt else tokenizer.bos_id is not None)
    writer.add_add_eos_token(False)
    templates = named_templates(tokenizer.chat_template).items()
    if templates:
        writer.add_chat_template([{"name": name, "template": template_prefix + text} for name, text in templates])


def needs_new_ollama(writer: gguf.GGUFWriter) -> bool:
    """Before 0.30, Ollama does not know the qwen35 pre-tokenizer, and gives every Qwen3 that of Qwen2."""
    field = writer.kv_data[0].get(gguf.Keys.Tokenizer.PRE)
    name = field.value if field else None
    return name == "qwen35" or (writer.arch == "qwen3" and name != "qwen2")


def add_special_ids(writer: gguf.GGUFWriter, tokenizer: Tokenizer, n_tokens: int) -> None:
    ids = {role: tokenizer.vocab[token] for role, token in tokenizer.roles.items() if tokenizer.vocab[token] < n_tokens}
    # llama.cpp starts an empty prompt with the BOS, and gives it to a chat template.
    writer.add_bos_token_id(ids.get("bos_token", tokenizer.eos_id) if tokenizer.bos_id is None else tokenizer.bos_id)
    for role in ("eos", "unk", "sep", "pad", "mask"):
        if f"{role}_token" in ids:
            getattr(writer, f"add_{role}_token_id")(ids[f"{role}_token"])
    stops = [token_id for token_id in tokenizer.stop_ids if token_id != tokenizer.eos_id and token_id < n_tokens]
    if len(stops) > 2:
        raise UserError(f"GGUF holds at most three stop tokens, but this model's eos_token_id is {tokenizer.stop_ids}.")
    for add, token_id in zip((writer.add_eot_token_id, writer.add_eom_token_id), reversed(stops), strict=False):
        add(token_id)
