"""Cross-entropy straight from hidden states, a chunk of tokens at a time, so that logits never exist whole.

The gradient of a chunk's logits is softmax minus one-hot, which is known as soon as the loss is.
Taking it there and then lets the chunk be freed, and costs no second pass over the vocabulary.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hardware import product_dtype

IGNORE = -100  # a target that is not scored
# Logits a chunk: a CPU wants them in its cache, a GPU wants few and large launches.
CHUNK_LOGITS = {"cpu": 2**22, "gpu": 2**27}
MIN_CHUNK_TOKENS = 256  # each chunk reads the whole head, so a thinner one would be bound by memory


def chunk_tokens(vocab_size: int, device_type: str) -> int:
    return max(MIN_CHUNK_TOKENS, CHUNK_LOGITS["cpu" if device_type == "cpu" else "gpu"] // vocab_size // 64 * 64)


class ChunkLoss(nn.Module):
    """A module only so that it can be compiled by itself."""

    def forward(self, logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        scored, targets = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]  # (tokens, 1)
        shifted = logits.float() - logits.amax(dim=-1, keepdim=True)
        of_target, weights = shifted.gather(1, targets), shifted.exp()
        total = weights.sum(dim=-1, keepdim=True)
        loss = ((total.log() - of_target) * scored).sum()
        if not with_gradient:
            return loss, None
        is_target = torch.arange(logits.size(1), dtype=torch.int32, device=logits.device) == targets.int()
        probabilities = weights * (scored / total)
        return loss, torch.where(is_target & scored, probabilities - 1, probabilities).to(logits.dtype)


class HeadLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.chunk_loss = ChunkLoss()

    def forward(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """The summed loss of (..., D) hidden states under a (V, D) head."""
        wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (hidden, weight)]
        return ChunkedLoss.apply(hidden.flatten(0, -2), weight, targets.flatten(), self.chunk_loss, *wanted)


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        chunk_loss: ChunkLoss,
        for_hidden: bool,
        for_weight: bool,
    ) -> Tensor:
        size = chunk_tokens(len(weight), hidden.device.type)
        total, hidden_grads, weight_grad = hidden.new_zeros((), dtype=torch.float32), [], None
        inputs, head = (tensor.detach().to(product_dtype(hidden)) for tensor in (hidden, weight))  # cast once
        for states, chunk_targets in zip(inputs.split(size), targets.split(size), strict=True):
            loss, logit_grad = chunk_loss(states @ head.T, chunk_targets, for_hidden or for_weight)
            total = total + loss
            if for_hidden:
                hidden_grads.append((logit_grad @ head).to(hidden.dtype))
            if for_weight:
                part = logit_grad.T @ states
                weight_grad = part.to(weight.dtype) if weight_grad is None else weight_grad.add_(part)
        ctx.save_for_backward(torch.cat(hidden_grads) if for_hidden else None, weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None, None, None
