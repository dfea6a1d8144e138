"""Cross-entropy straight from hidden states, a chunk of tokens at a time, so that logits never exist whole.

The gradient of a chunk's logits is softmax minus one-hot, which is known as soon as the loss is.
Taking it there and then lets the chunk be freed, and costs no second pass over the vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hardware import product_dtype, total_memory

IGNORE = -100  # a target that is not scored
# Logits a chunk: a CPU wants them in its cache, a GPU wants few and large launches, this many to 16 GiB.
CHUNK_LOGITS = {"cpu": 2**22, "gpu": 2**27}
MIN_CHUNK_TOKENS = 256  # each chunk reads the whole head, so a thinner one would be bound by memory


def chunk_tokens(vocab_size: int, device_type: str) -> int:
    n_logits = CHUNK_LOGITS["cpu" if device_type == "cpu" else "gpu"]
    if device_type == "cuda" and torch.cuda.is_available():  # each chunk also adds into the head's whole gradient
        n_logits *= min(max(total_memory(torch.device("cuda")) // 2**34, 1), 8)
    return max(MIN_CHUNK_TOKENS, n_logits // vocab_size // 64 * 64)


def plain_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """What the chunked loss must equal, with autograd's gradients."""
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORE, reduction="sum")


def softmax_losses(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
    """Each token's loss, and the gradient of its logits."""
    scored, targets = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]  # (tokens, 1)
    shifted = logits.float() - logits.amax(dim=-1, keepdim=True)
    of_target, weights = shifted.gather(1, targets), shifted.exp()
    total = weights.sum(dim=-1, keepdim=True)
    losses = (total.log() - of_target) * scored
    if not with_gradient:
        return losses, None
    is_target = torch.arange(logits.size(1), dtype=torch.int32, device=logits.device) == targets.int()
    probabilities = weights * (scored / total)
    return losses, torch.where(is_target & scored, probabilities - 1, probabilities).to(logits.dtype)


class ChunkLoss(nn.Module):
    """A module only so that it can be compiled by itself."""

    def forward(self, logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        losses, gradient = softmax_losses(logits, targets, with_gradient)
        return losses.sum(), gradient


class HeadLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.chunk_loss = ChunkLoss()

    def forward(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, corrections: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> Tensor:
        """The summed loss of (..., D) hidden states under a (V, D) head.

        Each correction is (..., n) inputs and a (rows, n) matrix, whose product adds to the last `rows` logits.
        """
        wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (hidden, weight)]
        more = [tensor for inputs, matrix in corrections for tensor in (inputs.flatten(0, -2), matrix)]
        more = more if torch.is_grad_enabled() else [tensor.detach() for tensor in more]
        return ChunkedLoss.apply(hidden.flatten(0, -2), weight, targets.flatten(), self.chunk_loss, *wanted, *more)


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        chunk_loss: Callable[[Tensor, Tensor, bool], Any],
        for_hidden: bool,
        for_weight: bool,
        *corrections: Tensor,
    ) -> Tensor:
        size, dtype = chunk_tokens(len(weight), hidden.device.type), product_dtype(hidden)
        given = [hidden, weight, *corrections]  # inputs and matrices in turn
        wanted = [for_hidden, for_weight, *(tensor.requires_grad for tensor in corrections)]
        factors = [tensor.detach().to(dtype) for tensor in given]  # cast once
        grads: list[Any] = [  # a matrix's is a sum over the chunks, and so is fp32 even where FSDP gathers bf16
            torch.zeros_like(x, dtype=torch.float32 if index % 2 else x.dtype) if wanted[index] else None
            for index, x in enumerate(given)
        ]
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(targets), size):
            rows = slice(start, start + size)
            logits = factors[0][rows] @ factors[1].T
            for inputs, matrix in zip(factors[2::2], factors[3::2], strict=True):
                logits[:, -len(matrix) :].addmm_(inputs[rows], matrix.T)
            loss, logit_grad = chunk_loss(logits, targets[rows], any(wanted))
            total = total + loss
            for index in range(0, len(factors) if any(wanted) else 0, 2):
                inputs, matrix = factors[index][rows], factors[index + 1]
                of_matrix = logit_grad[:, -len(matrix) :]
                if wanted[index]:
                    grads[index][rows] = of_matrix @ matrix
                if wanted[index + 1]:
                    grads[index + 1] += of_matrix.T @ inputs
        ctx.save_for_backward(*grads)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad * scale for grad in ctx.saved_tensors]
        return *grads[:2], None, None, None, None, *grads[2:]
