"""Attention: torch's fused kernel everywhere, but for one case in which a CPU has a faster way."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

QUERY_BLOCK = 64
BLOCKWISE_LENGTHS = (256, 384, 512)  # shorter rows gain little, and longer ones would keep too many weights


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Causal unless `mask` is given. The queries are the last of the keys' positions. All are (B, H, T, K)."""
    n_queries, n_keys, group = queries.size(2), keys.size(2), queries.size(1) // keys.size(1)
    compiled_for_cpu = torch.compiler.is_compiling() and queries.device.type == "cpu" and queries.dtype != torch.float16
    if compiled_for_cpu and mask is None and has_static_value(n_keys) and n_queries == n_keys in BLOCKWISE_LENGTHS:
        return BlockwiseAttention.apply(queries, keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1))
    if mask is None and 1 < n_queries < n_keys:
        mask = torch.ones(n_queries, n_keys, dtype=torch.bool, device=queries.device).tril(n_keys - n_queries)
    if group > 1 and queries.is_cuda and (mask is not None or queries.dtype != torch.bfloat16):
        # Of CUDA's fused kernels only flash attention takes groups, and it takes no mask, no fp32 and no T4.
        keys, values, group = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1), 1
    # Where lengths vary, the compiler keeps bool(n > 1) symbolic, which the kernel refuses. A branch settles it.
    causal, grouped = True if mask is None and n_queries > 1 else False, True if group > 1 else False  # noqa: SIM210
    return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal, enable_gqa=grouped)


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
