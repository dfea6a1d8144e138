"""A LLaMA: pre-norm blocks of rotary, grouped-query attention and a SwiGLU feed-forward.

The modules have transformers' names, so saved weights need no conversion.
Shapes: B batch, T time, D dim, H heads, K head_dim, V vocabulary.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attention import attention
from config import Config
from fast_paths import as_residual, project
from moe import MoE, RouterSums, Routing
from shape import Shape

Rotation = tuple[Tensor, Tensor]  # cos and sin, each (T, 1, K/2)


def rotation_at(positions: Tensor, frequencies: Tensor) -> Rotation:
    angles = positions[..., None, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """RoPE on (B, T, H, K): channels i and i + K/2 turn together, by an angle that grows with position."""
    cos, sin = rotation
    halves = x.unflatten(-1, (2, -1))  # (B, T, H, 2, K/2). With no cat, the compiler makes this one pass.
    return (halves * cos[..., None, :] + halves.flip(-2) * torch.stack((-sin, sin), dim=-2)).flatten(-2).type_as(x)


class KVCache:
    """One layer's keys and values so far, in buffers that are allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads, new, head_dim = keys.shape
        if self.length == 0:
            self.keys, self.values = keys.new_empty(2, batch, heads, self.capacity, head_dim)
        start, self.length = self.length, self.length + new
        self.keys[:, :, start : self.length] = keys
        self.values[:, :, start : self.length] = values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.type_as(self.weight))  # the residual stream may be narrower than the weight


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj = nn.Linear(shape.dim, shape.n_heads * shape.head_dim, bias=False)
        self.k_proj = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.n_heads * shape.head_dim, shape.dim, bias=False)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        by_head = (*x.shape[:2], -1, self.head_dim)
        queries, keys, values = project(x, self.q_proj, self.k_proj, self.v_proj)
        queries = rotate(queries.view(by_head), rotation).transpose(1, 2)  # (B, H, T, K)
        keys = rotate(keys.view(by_head), rotation).transpose(1, 2)  # a group of queries shares each head
        values = values.view(by_head).transpose(1, 2)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        mixed = attention(queries, keys, values, mask)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, dim: int, ffn_dim: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(dim, ffn_dim, bias=False)
        self.up_proj = nn.Linear(dim, ffn_dim, bias=False)
        self.down_proj = nn.Linear(ffn_dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.gate_proj, self.up_proj)
        return self.down_proj(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, shape: Shape, routed: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.dim, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.dim, shape.norm_eps)
        self.mlp = MoE(shape, FeedForward) if routed else FeedForward(shape.dim, shape.ffn_dim)

    def forward(
        self, x: Tensor, rotation: Rotation, mask: Tensor | None, cache: KVCache | None, is_real: Tensor | None
    ) -> tuple[Tensor, RouterSums | None]:
        x = x + self.self_attn(self.input_layernorm(x), rotation, mask, cache)
        normed = self.post_attention_layernorm(x)
        update, router_sums = self.mlp(normed, is_real) if isinstance(self.mlp, MoE) else (self.mlp(normed), None)
        return x + update.type_as(x), router_sums


class Llama(nn.Module):
    frequencies: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.recompute = False  # activation checkpointing
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleList(Block(shape, shape.is_routed(layer)) for layer in range(shape.n_layers))
        self.norm = RMSNorm(shape.dim, shape.norm_eps)
        self.lm_head = None if shape.tie_embeddings else nn.Linear(shape.dim, shape.vocab_size, bias=False)
        self.register_buffer("frequencies", torch.tensor(shape.rope_frequencies(), device="cpu"), persistent=False)

    @property
    def head(self) -> nn.Embedding | nn.Linear:
        """The module whose (V, D) weight turns hidden states into logits."""
        return self.lm_head or self.embed_tokens

    def hidden_states(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        caches: list[KVCache] | None = None,
        routing: Routing | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """(B, T) ids to (B, T, D). Attention is causal, unless `mask` says which keys each query sees."""
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device) + (caches[0].length if caches else 0)
        rotation = rotation_at(positions, self.frequencies)
        x = as_residual(self.embed_tokens(tokens))
        for index, block in enumerate(self.layers):
            run = partial(checkpoint, block, use_reentrant=False) if self.recompute and self.training else block
            x, router_sums = run(x, rotation, mask, caches[index] if caches else None, routing and routing.is_real)
            if routing and router_sums:
                routing.layers.append(router_sums)
        return self.norm(x)

    def forward(self, tokens: Tensor, mask: Tensor | None = None, caches: list[KVCache] | None = None) -> Tensor:
        """(B, T, V) logits. Training never builds these whole: see loss.py."""
        hidden = self.hidden_states(tokens, mask, caches)
        return self.lm_head(hidden) if self.lm_head else F.linear(hidden, self.embed_tokens.weight)


def initial_weights(model: nn.Module, cfg: Config) -> Iterator[tuple[str, Tensor]]:
    """Each parameter's first value, drawn on the CPU so that it is the same on any devices."""
    generator = torch.Generator().manual_seed(cfg.seed)
    for name, parameter in model.named_parameters():
        if name == "norm.weight" and cfg.alternate_signs:  # or a tied head starts by predicting its own input
            yield name, torch.tensor([-1.0, 1.0]).repeat(cfg.dim // 2)
        elif parameter.ndim == 1:
            yield name, torch.ones(parameter.shape)
        elif cfg.zero_init_outputs and ("o_proj" in name or "down_proj" in name):
            yield name, torch.zeros(parameter.shape)  # the block starts as the identity
        else:
            yield name, torch.empty(parameter.shape).normal_(std=cfg.init_std, generator=generator)
