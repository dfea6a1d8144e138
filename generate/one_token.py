"""Faster ways, on a CPU, for what decoding one text consists of: a matrix times one vector, and one vector's norm.

torch hands such a product to one thread. Cut into blocks of rows, it is a batch that all threads share.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Llama, RMSNorm
from runtime.loss import has_plain_loss


def product_with(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """F.linear(x, weight), with no copy of the weight."""
    n_out, n_in = weight.shape
    n_blocks = math.gcd(n_out, 2 ** math.ceil(math.log2(max(2, torch.get_num_threads()))))
    blocks, column = weight.detach().view(n_blocks, -1, n_in), ((n_blocks, n_in, 1), (0, 1, n_in))

    def product(x: Tensor) -> Tensor:
        if x.numel() != n_in or not x.is_cpu:
            return F.linear(x, weight)
        return torch.bmm(blocks, x.contiguous().as_strided(*column)).view(*x.shape[:-1], n_out)

    return product


def norm_of(norm: nn.RMSNorm) -> Callable[[Tensor], Tensor]:
    weight, size, eps = norm.weight.detach(), len(norm.weight), norm.eps or 0.0

    def normed(x: Tensor) -> Tensor:
        if x.numel() != size:
            return type(norm).forward(norm, x)
        return x * weight * (torch.linalg.vector_norm(x).item() ** 2 / size + eps) ** -0.5

    return normed


@contextmanager
def one_token_kernels(model: Llama) -> Iterator[None]:
    """The model still runs its own code, so a fork of model.py needs no change here."""
    modules: list[Any] = [
        m for m in model.modules() if type(m) in (nn.Linear, RMSNorm) and getattr(m, "bias", None) is None
    ]
    for module in modules:
        if not module.weight.is_cpu or module.weight.dtype != torch.float32:
            continue
        if isinstance(module, nn.Linear):
            vars(module)["forward"] = product_with(module.weight)
        elif torch.allclose(norm_of(module)(x := torch.linspace(-1, 3, len(module.weight))), module(x), atol=1e-6):
            vars(module)["forward"] = norm_of(module)  # unless a fork has changed the norm
    embedding = model.head.weight
    if model.lm_head is None and embedding.is_cpu and has_plain_loss(model):  # a tied head is no module to patch
        vars(model)["logits"] = product_with(embedding)
    try:
        yield
    finally:
        vars(model).pop("logits", None)
        for module in modules:
            vars(module).pop("forward", None)
