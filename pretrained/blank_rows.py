"""Train a base whose embedding has rows of zeros, as Llama 3's has for the tokens that it never saw.

Where a row of a batch starts with such a token, the residual stream is zero there in every layer. Each norm then
multiplies its gradient by 1 / sqrt(eps), which overflows within a dozen layers. No gradient is passed on from there.
"""

import torch
from torch import Tensor, nn

from model import Llama
from pretrained.weights import whole

BLANK = 1e-5  # a root mean square below this is no trained value


def is_blank(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True) < BLANK * x.size(-1) ** 0.5


def without_gradient_if_blank(norm: nn.Module, inputs: tuple[Tensor], normed: Tensor) -> Tensor:
    return torch.where(is_blank(inputs[0].detach()), normed.detach(), normed)


def guard_blank_rows(model: Llama, n_tokens: int) -> None:
    if is_blank(whole(model.embed_tokens.weight.detach())[:n_tokens]).any():
        for module in model.layers.modules():
            if isinstance(module, nn.RMSNorm):
                module.register_forward_hook(without_gradient_if_blank)
