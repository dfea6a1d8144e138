"""Two ways for a block to move fewer bytes in 16 bits. Both are off until a run's route switches them on."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.device import product_dtype

enabled = False


def project(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
    """Each layer's output. As one product, x is read once, and its gradient needs no sum of parts.

    In fp32 a step waits for arithmetic, not for memory, and this gains nothing.
    """
    stackable = all(type(layer) is nn.Linear and layer.bias is None for layer in layers)
    if not (enabled and stackable and torch.compiler.is_compiling() and product_dtype(x) != torch.float32):
        return [layer(x) for layer in layers]
    weight = torch.cat([layer.weight.to(product_dtype(x)) for layer in layers])
    return F.linear(x, weight).split([layer.out_features for layer in layers], dim=-1)


def as_residual(x: Tensor) -> Tensor:
    """x itself, or in bf16 where the products are. Never in fp16, whose range a residual stream can outgrow."""
    return x.bfloat16() if enabled and product_dtype(x) == torch.bfloat16 else x
