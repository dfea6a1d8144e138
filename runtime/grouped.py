"""Grouped matrix products: consecutive runs of rows, each multiplied by its own matrix.

torch._grouped_mm, which from 2.10 is also F.grouped_mm, ignores autocast and compiles in bf16 alone.
So it is wrapped in operators of our own, which the compiler calls without looking inside.
`ends` holds the row at which each group ends.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def has_grouped_kernel(x: Tensor, *widths: int) -> bool:
    """Where it doesn't, as on a T4, a loop over the groups runs, which has to read `ends` from the device."""
    aligned = all(width * x.element_size() % 16 == 0 for width in widths)
    if x.device.type == "cuda":
        return aligned and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
    return aligned and x.device.type == "cpu"


def groups(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends.tolist()])]


def plain_grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """What the kernel must equal, with autograd's gradients."""
    return torch.cat([x[rows] @ matrix for rows, matrix in zip(groups(ends), matrices, strict=True)])


@torch.library.custom_op("nanospark::grouped_matmul", mutates_args=())
def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """(rows, in) by (groups, in, out) to (rows, out)."""
    if has_grouped_kernel(x, *matrices.shape[1:]):
        return torch._grouped_mm(x.contiguous(), matrices, offs=ends).contiguous()
    return plain_grouped_matmul(x, matrices, ends)


@torch.library.custom_op("nanospark::grouped_outer", mutates_args=())
def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """(rows, a) and (rows, b) to (groups, a, b): each group's summed outer products, zero for an empty group."""
    if has_grouped_kernel(left, left.size(1), right.size(1)):
        products = torch._grouped_mm(left.contiguous().T, right.contiguous(), offs=ends).contiguous()
        is_empty = ends == F.pad(ends[:-1], (1, 0))  # some cards leave such a group's output unwritten
        return products if ends.is_cpu and not is_empty.any() else products.masked_fill_(is_empty[:, None, None], 0)
    return torch.stack([left[rows].T @ right[rows] for rows in groups(ends)])


def keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, matrices, ends = ctx.saved_tensors
    # Callers pass weight.mT, so this order gives the gradient the layout of the weight itself.
    return grouped_matmul(grad, matrices.mT, ends), grouped_outer(grad, x, ends).mT, None


grouped_matmul.register_fake(lambda x, matrices, ends: x.new_empty(x.size(0), matrices.size(2)))
grouped_outer.register_fake(lambda left, right, ends: left.new_empty(ends.size(0), left.size(1), right.size(1)))
grouped_matmul.register_autograd(gradients, setup_context=keep_inputs)
