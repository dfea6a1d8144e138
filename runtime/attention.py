"""Attention on a CPU, which at a few lengths has a faster way than torch's fused kernel."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

QUERY_BLOCK, MIN_PARTED_ROW = 64, 256
PLAIN_OPTIONS = ("is_causal", "enable_gqa")
BLOCKWISE_LENGTHS = (256, 384, 512)  # shorter rows gain little, and longer ones would keep too many weights


def blocks_pay(length: int, compiled: bool, trains_bf16: bool) -> bool:
    """In bf16 the fused kernel's backward pass is so slow that blocks win on short rows too, and uncompiled."""
    if trains_bf16:
        return length % QUERY_BLOCK == 0 and length <= max(BLOCKWISE_LENGTHS, default=0)
    return compiled and length in BLOCKWISE_LENGTHS


def cpu_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """F.scaled_dot_product_attention, to which it leaves every call that it does not know to be plain and causal."""
    n_keys, group = keys.size(2), queries.size(1) // keys.size(1)
    plain = mask is None and options.get("is_causal") and all(key in PLAIN_OPTIONS for key in options)
    trains_bf16 = queries.dtype == torch.bfloat16 and queries.requires_grad
    compiled = torch.compiler.is_compiling() and queries.dtype != torch.float16
    if plain and has_static_value(n_keys) and queries.size(2) == n_keys and blocks_pay(n_keys, compiled, trains_bf16):
        return BlockwiseAttention.apply(queries, keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1))
    may_have_parts = mask is not None and mask.shape == (len(queries), 1, n_keys, n_keys) and n_keys >= MIN_PARTED_ROW
    if may_have_parts and all(key in PLAIN_OPTIONS for key in options):
        return attention_in_parts(queries, keys, values, mask, **options)
    return F.scaled_dot_product_attention(queries, keys, values, mask, **options)


def own_part_mask(firsts: Tensor) -> Tensor:
    """(B, 1, T, T): causal, and blind to earlier parts of a row. `firsts` is (B, T), True where a part begins."""
    parts = firsts.cumsum(dim=1)
    return (parts[:, None, :, None] == parts[:, None, None, :]).tril()


@torch.compiler.disable
def attention_in_parts(queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **options: Any) -> Tensor:
    """Under an own_part_mask each part goes by itself, since the fused kernel computes all that a mask hides."""
    firsts = F.pad(mask[:, 0].diagonal(-1, 1, 2) == 0, (1, 0), value=True)
    if mask.dtype != torch.bool or not np.array_equal(mask.numpy(), own_part_mask(firsts).numpy()):
        return F.scaled_dot_product_attention(queries, keys, values, mask, **options)
    lengths = np.diff(np.flatnonzero(firsts.numpy()), append=firsts.numel()).tolist()
    parts = (x.transpose(1, 2).flatten(0, 1).float().split(lengths) for x in (queries, keys, values))  # (length, H, K)
    with torch.autocast("cpu", enabled=False):  # the kernel is faster in fp32
        rows = ([x.transpose(0, 1)[None] for x in part] for part in zip(*parts, strict=True))
        mixed = [F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in rows]
    joined = torch.cat([part[0].transpose(0, 1) for part in mixed])  # (B T, H, K)
    return joined.unflatten(0, (len(queries), -1)).transpose(1, 2).type_as(queries)


def plain_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """What every kernel must equal."""
    n_queries, n_keys, group = queries.size(2), keys.size(2), queries.size(1) // keys.size(1)
    seen = queries.new_ones(n_queries, n_keys, dtype=torch.bool).tril(n_keys - n_queries) if mask is None else mask
    scores = queries @ keys.repeat_interleave(group, 1).mT * queries.size(3) ** -0.5
    return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ values.repeat_interleave(group, 1)


class BlockwiseAttention(torch.autograd.Function):
    """Causal attention in which a block of queries meets only the keys up to its own end.

    The fused CPU kernel skips hidden keys 512 at a time, so up to that length it computes the whole
    square, and computes it again in the backward pass. This does about half of it, once.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        shape = queries.shape
        queries, keys, values = (x.flatten(0, 1) for x in (queries * shape[3] ** -0.5, keys, values))  # (B H, T, K)
        positions, weights = torch.arange(shape[2], dtype=torch.int32), []
        for start in range(0, shape[2], QUERY_BLOCK):
            end = start + QUERY_BLOCK
            scores = queries[:, start:end] @ keys[:, :end].mT  # (B H, block, end)
            weights.append(scores.masked_fill(positions[:end] > positions[start:end, None], -torch.inf).softmax(-1))
        mixed = torch.cat([block @ values[:, : block.size(2)] for block in weights], dim=1)
        ctx.save_for_backward(queries, keys, values, mixed, *weights)
        return mixed.view(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values, mixed, *weights = ctx.saved_tensors
        shape, grad = grad.shape, grad.flatten(0, 1)
        expected = (grad * mixed).sum(-1, keepdim=True)  # what softmax's gradient subtracts from each row
        query_grads, key_grad, value_grad = [], torch.zeros_like(keys), torch.zeros_like(values)
        for block in weights:
            end = block.size(2)
            rows, later_keys = slice(end - QUERY_BLOCK, end), (0, 0, 0, shape[2] - end)
            score_grad = block * (grad[:, rows] @ values[:, :end].mT - expected[:, rows])
            query_grads.append(score_grad @ keys[:, :end])
            key_grad = key_grad + F.pad(score_grad.mT @ queries[:, rows], later_keys)
            value_grad = value_grad + F.pad(block.mT @ grad[:, rows], later_keys)
        query_grad = torch.cat(query_grads, dim=1) * shape[3] ** -0.5
        return query_grad.view(shape), key_grad.view(shape), value_grad.view(shape)
