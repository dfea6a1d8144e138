"""A model's shape, and its spelling in a Hugging Face config.json."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from config import Config
from errors import UserError
from model_folder import find_model
from storage import FORMAT_VERSIONS, check_version, differences, read_json

# Our name for each number, and transformers' name.
HF_NAMES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "seq_len": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
# The fields that a config sets under the same name.
SHAPE_KEYS = ("dim", "n_layers", "n_heads", "ffn_dim", "tie_embeddings", "rope_theta", "norm_eps")
LLAMA3_ROPE_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Shape:
    vocab_size: int  # rows of the embedding, padding included
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    ffn_dim: int
    seq_len: int
    tie_embeddings: bool = True
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, float] | None = None  # Llama 3.1's
    norm_eps: float = 1e-6

    def rope_frequencies(self) -> list[float]:
        """Radians a position for each pair of channels. Llama 3.1 slows the long waves to stretch its context."""
        frequencies = [self.rope_theta ** (-pair / self.head_dim) for pair in range(0, self.head_dim, 2)]
        if not self.rope_scaling:
            return frequencies
        factor, low, high, context = (self.rope_scaling[key] for key in LLAMA3_ROPE_KEYS)
        kept = [min(max((context * frequency / math.tau - low) / (high - low), 0), 1) for frequency in frequencies]
        return [frequency * (share + (1 - share) / factor) for frequency, share in zip(frequencies, kept, strict=True)]


def shape_for(cfg: Config, n_tokens: int) -> Shape:
    """The shape that a run trains, for a tokenizer of `n_tokens`."""
    if cfg.init_from:
        shape = read_shape(find_model(cfg.init_from, ["config.json"]))
        asked = {key: getattr(cfg, key) for key in (*SHAPE_KEYS, "n_kv_heads") if key in cfg.flags}
        if differing := differences(vars(shape), asked):
            raise UserError(f"init_from decides the shape, and {'; '.join(differing)}. Leave out that flag.")
        return replace(shape, seq_len=max(shape.seq_len, cfg.seq_len))
    return Shape(
        vocab_size=math.ceil(n_tokens / cfg.vocab_multiple) * cfg.vocab_multiple,
        n_kv_heads=cfg.n_kv_heads or cfg.n_heads,
        head_dim=cfg.dim // cfg.n_heads,
        seq_len=cfg.seq_len,
        **{key: getattr(cfg, key) for key in SHAPE_KEYS},
    )


def to_hf_config(shape: Shape) -> dict[str, Any]:
    scaling = shape.rope_scaling and {"rope_type": "llama3", **shape.rope_scaling}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: getattr(shape, ours) for ours, theirs in HF_NAMES.items()},
        "hidden_act": "silu",
        # transformers 4 reads rope_theta and rope_scaling, and version 5 reads rope_parameters.
        **({"rope_scaling": scaling} if scaling else {}),
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta, **(scaling or {})},
        "nanospark": {"format_version": FORMAT_VERSIONS["model folder"]},
    }


def read_shape(folder: Path) -> Shape:
    config = read_json(folder / "config.json")
    check_version(config.get("nanospark", {}), "model folder", folder / "config.json")
    rope = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    for what, value, supported in (
        ("the architecture", config.get("model_type"), ["llama"]),
        ("the RoPE type", rope_type, ["default", "llama3"]),
        ("the activation", config.get("hidden_act", "silu"), ["silu"]),
        ("attention_bias", config.get("attention_bias", False), [False]),
        ("mlp_bias", config.get("mlp_bias", False), [False]),
        ("quantization_config", (config.get("quantization_config") or {}).get("quant_method"), [None]),
    ):
        if value not in supported:
            raise UserError(
                f"{folder} has {what} {value!r}, and nanospark implements only {' and '.join(map(repr, supported))}."
            )
    fields = {ours: config[theirs] for ours, theirs in HF_NAMES.items() if config.get(theirs) is not None}
    try:
        defaults = {
            "n_kv_heads": fields["n_heads"],
            "head_dim": fields["dim"] // fields["n_heads"],
            "tie_embeddings": False,
        }
        fields["rope_theta"] = rope.get("rope_theta", fields.get("rope_theta", 10_000.0))
        scaling = {key: rope[key] for key in LLAMA3_ROPE_KEYS} if rope_type == "llama3" else None
        return Shape(**(defaults | fields), rope_scaling=scaling)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder}/config.json does not give a whole shape: {error}") from None
