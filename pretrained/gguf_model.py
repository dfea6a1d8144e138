"""A shape and its weights in GGUF, whose `llama` architecture also covers Mistral and Mixtral."""

import math
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from common.errors import UserError, say
from common.shape import Shape
from model import Llama
from pretrained.forks import is_forked
from runtime.weights import NamedTensors, checked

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


def architecture_of(shape: Shape) -> str:
    return "qwen3" if shape.qk_norm else "qwen2" if shape.qkv_bias else "smollm3" if shape.no_rope_layers else "llama"


def check_expressible(shape: Shape) -> None:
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


def check_stock(folder: Path, shape: Shape) -> None:
    with torch.device("meta"):
        for name, _ in Llama(shape).named_parameters():
            gguf_name(name)
    if is_forked(folder):
        raise UserError(
            f"{folder} was trained by a fork, and llama.cpp would run it as the stock model that it is not."
        )


def add_shape(writer: gguf.GGUFWriter, shape: Shape, n_tokens: int) -> None:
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


def add_tensors(writer: gguf.GGUFWriter, weights: NamedTensors, shape: Shape, n_tokens: int, dtype: str) -> None:
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if shape.rope_scaling:  # llama.cpp divides each plain frequency by one of these
        plain = replace(shape, rope_scaling=None).rope_frequencies()
        writer.add_tensor("rope_freqs.weight", np.divide(plain, shape.rope_frequencies()).astype(np.float32))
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
