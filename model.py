"""A LLaMA and its next-token loss: pre-norm blocks of rotary, grouped-query attention and a SwiGLU feed-forward.

The modules have transformers' names, so saved weights need no conversion. Edit any line: a kernel from runtime/ stands
in only for what it is known to equal.
Shapes: B batch, T time, D dim, H heads, K head_dim, V vocabulary.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common.shape import Shape
from config import Config
from moe import ROUTER_SUMS, MoE, RouterSums, Routing
from runtime.attention import cpu_attention
from runtime.fast_paths import as_residual, project
from runtime.loss import IGNORE, ChunkLoss, HeadLoss, has_plain_loss, loss_in_chunks
from runtime.xla import varying
from tokens.windows import Rows

Batch = dict[str, Tensor]
Sums = dict[str, Tensor]
Counts = dict[str, float]
Rotation = tuple[Tensor, Tensor]  # cos and sin, each (T, 1, K/2)


def rotation_at(positions: Tensor, frequencies: Tensor) -> Rotation:
    angles = positions[..., None, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """RoPE on (B, T, H, K): channels i and i + K/2 turn together, by an angle that grows with position."""
    cos, sin = rotation
    halves = x.unflatten(-1, (2, -1))  # (B, T, H, 2, K/2). With no cat, the compiler makes this one pass.
    return (halves * cos[..., None, :] + halves.flip(-2) * torch.stack((-sin, sin), dim=-2)).flatten(-2).type_as(x)


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """softmax(Q K' / sqrt(K)) V on (B, H, T, K), fused. Causal unless `mask` says which keys each query sees."""
    n_queries, n_keys, group = queries.size(2), keys.size(2), queries.size(1) // keys.size(1)
    if mask is None and 1 < n_queries < n_keys:  # after cached keys, the queries are the last positions
        mask = torch.ones(n_queries, n_keys, dtype=torch.bool, device=queries.device).tril(n_keys - n_queries)
    if group > 1 and queries.is_cuda and (mask is not None or queries.dtype != torch.bfloat16):
        # Of CUDA's fused kernels only flash attention takes groups, and it takes no mask, no fp32 and no T4.
        keys, values, group = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1), 1
    # Where lengths vary, the compiler keeps bool(n > 1) symbolic, which the kernel refuses. A branch settles it.
    causal, grouped = True if mask is None and n_queries > 1 else False, True if group > 1 else False  # noqa: SIM210
    fused = cpu_attention if queries.is_cpu else F.scaled_dot_product_attention
    return fused(queries, keys, values, mask, is_causal=causal, enable_gqa=grouped)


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
        self.q_proj = nn.Linear(shape.dim, shape.n_heads * shape.head_dim, bias=shape.qkv_bias)
        self.k_proj = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=shape.qkv_bias)
        self.v_proj = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=shape.qkv_bias)
        self.o_proj = nn.Linear(shape.n_heads * shape.head_dim, shape.dim, bias=False)
        head_norm = partial(RMSNorm, shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity
        self.q_norm, self.k_norm = head_norm(), head_norm()

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        by_head = (*x.shape[:2], -1, self.head_dim)
        queries, keys, values = project(x, self.q_proj, self.k_proj, self.v_proj)  # each of them applied to x
        queries, keys = self.q_norm(queries.view(by_head)), self.k_norm(keys.view(by_head))
        queries = rotate(queries, rotation).type_as(values).transpose(1, 2)  # (B, H, T, K)
        keys = rotate(keys, rotation).type_as(values).transpose(1, 2)  # a group of queries shares each head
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
            turn = rotation_at(0 * positions, self.frequencies) if index in self.shape.no_rope_layers else rotation
            x, router_sums = run(x, turn, mask, caches[index] if caches else None, routing and routing.is_real)
            if routing and router_sums:
                routing.layers.append(router_sums)
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., D) to (..., V). Training, sampling and scoring all get theirs here, a few tokens at a time."""
        return self.lm_head(hidden) if self.lm_head else F.linear(hidden, self.embed_tokens.weight)

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of (N, D) hidden states against their (N,) next tokens, summed."""
        return F.cross_entropy(self.logits(hidden).float(), targets, ignore_index=IGNORE, reduction="sum")

    def forward(self, tokens: Tensor, mask: Tensor | None = None, caches: list[KVCache] | None = None) -> Tensor:
        """(B, T, V) logits, whole. These would fill a GPU, so the commands call the two halves: edit those."""
        return self.logits(self.hidden_states(tokens, mask, caches))


def initial_weights(model: nn.Module, cfg: Config) -> Iterator[tuple[str, Tensor]]:
    """Each parameter's first value, drawn on the CPU so that it is the same on any devices."""
    generator = torch.Generator().manual_seed(cfg.seed)
    for name, parameter in model.named_parameters():
        if name == "norm.weight" and cfg.alternate_signs:  # or a tied head starts by predicting its own input
            yield name, torch.tensor([-1.0, 1.0]).repeat(cfg.dim // 2)
        elif parameter.ndim <= 1:
            yield name, torch.zeros(parameter.shape) if name.endswith("bias") else torch.ones(parameter.shape)
        elif cfg.zero_init_outputs and ("o_proj" in name or "down_proj" in name):
            yield name, torch.zeros(parameter.shape)  # the block starts as the identity
        else:
            std = (name == "embed_tokens.weight" and cfg.embedding_std) or cfg.init_std
            yield name, torch.empty(parameter.shape).normal_(std=std, generator=generator)


class Objective(nn.Module):
    """Next-token prediction: token windows to a batch, and a batch to summed losses.

    Sums and counts, never means: the loop divides by the count of the whole step, over all micro-batches and ranks,
    so neither of those changes the gradient.
    """

    compiled_modules: tuple[type[nn.Module], ...] = (Block, ChunkLoss)

    def __init__(self, model: Llama, cfg: Config) -> None:
        super().__init__()
        self.model, self.cfg = model, cfg
        self.head_loss, self.loss_is_plain = HeadLoss(), not cfg.denoises and has_plain_loss(model)
        self.weights = {"loss": 1.0}  # the sums that are trained; any others are only logged
        self.depth: float = model.shape.n_layers  # in LLaMA blocks of activations, for the memory estimate
        if model.shape.n_experts:
            self.weights |= {"balance_loss": cfg.balance_coef, "z_loss": cfg.z_coef}

    def make_batch(self, rows: Rows) -> Batch:
        """On the host, in the prefetch thread. A token's target is the next one; padding's is IGNORE."""
        width = rows.tokens.shape[1] - 1
        if not self.cfg.pack:
            width = min(width, -(-max(rows.lengths.max() - 1, 1) // self.cfg.pad_multiple) * self.cfg.pad_multiple)
        is_real = np.arange(1, width + 1) < rows.lengths[:, None]
        inputs, targets = rows.tokens[:, :width].copy(), np.where(is_real, rows.tokens[:, 1 : width + 1], IGNORE)
        return {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}

    def count(self, batch: Batch) -> Counts:
        """What each of the batch's sums is a sum over, and its real `tokens`. Also on the host."""
        n_targets = int(np.count_nonzero(batch["targets"].numpy() != IGNORE))
        return dict.fromkeys(("tokens", "loss", *ROUTER_SUMS), n_targets)

    def forward(self, batch: Batch) -> Sums:
        routing = Routing(batch["targets"] != IGNORE) if self.training and self.model.shape.n_experts else None
        hidden = self.model.hidden_states(batch["inputs"], routing=routing)
        sums = {"loss": self.summed_loss(hidden, batch["targets"])}
        return sums | routing.sums() if routing else sums

    def summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """`Llama.loss`, a chunk of tokens at a time. While that and `logits` are stock, a faster kernel gives it."""
        if not self.loss_is_plain:
            return loss_in_chunks(self.model, hidden, targets)
        head: Any = self.model.head
        if hasattr(head, "corrected_loss"):  # LoRA
            return head.corrected_loss(hidden, targets, self.head_loss.chunk_loss)
        return self.head_loss(hidden, head.weight, targets)

    def weighted_mean(self, sums: Sums, counts: Counts) -> Tensor:
        """A micro-batch's share of the step's loss, given the counts of the whole step."""
        scales = {name: weight / max(counts[name], 1) for name, weight in self.weights.items()}
        return torch.stack([sums[name] * varying(scale, sums[name]) for name, scale in scales.items()]).sum()
