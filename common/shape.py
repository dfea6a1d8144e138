"""A model's shape: every number that decides its parameters and its logits."""

import math
from dataclasses import dataclass
from typing import Any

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
    # A mixture of experts
    n_experts: int = 0
    experts_per_token: int = 0
    expert_dim: int = 0
    shared_dim: int = 0  # the width of all shared experts together
    dense_layers: tuple[int, ...] = ()
    renormalize: bool = True
    first_new_token: int | None = None  # where the tokens that extend.py added begin
    # Where a relative of the LLaMA differs from it
    qk_norm: bool = False  # Qwen3
    qkv_bias: bool = False  # Qwen2
    no_rope_layers: tuple[int, ...] = ()  # SmolLM3
    window: dict[str, Any] | None = None  # config.json's keys on a sliding window, which seq_len never exceeds
    family: str = ""  # a base's model_type, where a plainer one could express it too

    def is_routed(self, layer: int) -> bool:
        return self.n_experts > 0 and layer not in self.dense_layers

    @property
    def n_new_tokens(self) -> int:
        return self.vocab_size - (self.first_new_token or self.vocab_size)

    @property
    def model_type(self) -> str:
        """The base's, or the plainest of transformers' classes that can express this shape."""
        if self.family:
            return self.family
        if not self.n_experts:
            return (
                "qwen3" if self.qk_norm else "qwen2" if self.qkv_bias else "smollm3" if self.no_rope_layers else "llama"
            )
        is_mixtral = self.renormalize and not (self.shared_dim or self.dense_layers or self.qkv_bias)
        return "mixtral" if is_mixtral else "qwen2_moe"

    def rope_frequencies(self) -> list[float]:
        """Radians a position for each pair of channels. Llama 3.1 slows the long waves to stretch its context."""
        frequencies = [self.rope_theta ** (-pair / self.head_dim) for pair in range(0, self.head_dim, 2)]
        if not self.rope_scaling:
            return frequencies
        factor, low, high, context = (self.rope_scaling[key] for key in LLAMA3_ROPE_KEYS)
        kept = [min(max((context * frequency / math.tau - low) / (high - low), 0), 1) for frequency in frequencies]
        return [frequency * (share + (1 - share) / factor) for frequency, share in zip(frequencies, kept, strict=True)]
