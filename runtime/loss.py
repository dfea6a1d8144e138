"""Cross-entropy straight from hidden states, a chunk of tokens at a time, so that logits never exist whole.

The gradient of a chunk's logits is softmax minus one-hot, which is known as soon as the loss is.
Taking it there and then lets the chunk be freed, and costs no second pass over the vocabulary.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from runtime.device import product_dtype, total_memory

ChunkFunction = Callable[[Tensor, Tensor, bool], Any]  # logits, targets and a wish for the gradient, to a loss and it
IGNORE = -100  # a target that is not scored
# Logits a chunk: a CPU wants them in its cache, a GPU wants few and large launches, this many to 16 GiB.
CHUNK_LOGITS = {"cpu": 2**22, "gpu": 2**27}
MIN_CHUNK_TOKENS = 256  # each chunk reads the whole head, so a thinner one would be bound by memory


def chunk_tokens(vocab_size: int, device_type: str) -> int:
    if device_type == "xla":  # the rows are split over the chips, and a chunk would lie on one of them
        return 2**31
    n_logits = CHUNK_LOGITS["cpu" if device_type == "cpu" else "gpu"]
    if device_type == "cuda" and torch.cuda.is_available():  # each chunk also adds into the head's whole gradient
        n_logits *= min(max(total_memory(torch.device("cuda")) // 2**34, 1), 8)
    return max(MIN_CHUNK_TOKENS, n_logits // vocab_size // 64 * 64)


def plain_logits(model: Any, hidden: Tensor) -> Tensor:
    return model.lm_head(hidden) if model.lm_head else F.linear(hidden, model.embed_tokens.weight)


def plain_loss(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    """What the kernel below must equal, with autograd's gradients."""
    return F.cross_entropy(plain_logits(model, hidden).float(), targets, ignore_index=IGNORE, reduction="sum")


class Calls(TorchFunctionMode):
    """Lists the torch functions that are called, with their parameters and their plain arguments."""

    def __init__(self) -> None:
        self.seen: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        self.seen.append(
            (func, [id(x) if isinstance(x, nn.Parameter) else None if torch.is_tensor(x) else x for x in given])
        )
        return func(*args, **kwargs or {})


def has_plain_loss(model: Any) -> bool:
    """Whether `model.loss` makes the very calls of `plain_loss`. Values can't tell: a learned scale may start at 1."""
    weight, was_training, calls = model.head.weight, model.training, []
    hidden, targets = torch.zeros_like(weight[:1]), torch.zeros(1, dtype=torch.long, device=weight.device)
    for loss in (model.loss, partial(plain_loss, model)):
        with Calls() as made, torch.no_grad():
            for training in (not was_training, was_training):
                model.train(training)
                with suppress(RuntimeError):  # a fork's may not run on the meta device; its calls differ all the same
                    loss(hidden, targets)
        calls.append(made.seen)
    head = model.head  # both sides call it, so it has to be known by its class
    is_product = type(head) in (nn.Linear, nn.Embedding) and getattr(head, "bias", None) is None
    return calls[0] == calls[1] and (is_product or hasattr(head, "corrected_loss"))


def loss_in_chunks(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    """Any `model.loss`, by autograd. It costs a second product, since the backward pass computes the logits again."""
    size = chunk_tokens(model.shape.vocab_size, hidden.device.type)
    loss = partial(checkpoint, model.loss, use_reentrant=False) if torch.is_grad_enabled() else model.loss
    return torch.stack(list(map(loss, hidden.flatten(0, -2).split(size), targets.flatten().split(size)))).sum()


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

    def forward(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """The summed loss of (..., D) hidden states under a (V, D) head."""
        return ChunkedLoss.apply(
            hidden.flatten(0, -2), weight, targets.flatten(), self.chunk_loss, *wanted(hidden, weight)
        )


def wanted(*tensors: Tensor) -> list[bool]:
    return [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]


def loss_and_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, chunk_loss: ChunkFunction, for_hidden: bool, for_weight: bool
) -> tuple[Tensor, Any, Any]:
    size, dtype = chunk_tokens(len(weight), hidden.device.type), product_dtype(hidden)
    inputs, matrix = hidden.detach().to(dtype), weight.detach().to(dtype)  # cast once
    hidden_grad = torch.zeros_like(hidden) if for_hidden else None
    # A sum over the chunks, and so fp32 even where FSDP has gathered the weight in bf16.
    weight_grad = torch.zeros_like(weight, dtype=torch.float32) if for_weight else None
    total = hidden.new_zeros((), dtype=torch.float32)
    for start in range(0, len(targets), size):
        rows = slice(start, start + size)
        loss, logit_grad = chunk_loss(inputs[rows] @ matrix.T, targets[rows], for_hidden or for_weight)
        total = total + loss
        if hidden_grad is not None:
            hidden_grad[rows] = logit_grad @ matrix
        if weight_grad is not None:
            weight_grad += logit_grad.T @ inputs[rows]
    return total, hidden_grad, weight_grad


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        """Those of `loss_and_gradients`."""
        total, *grads = loss_and_gradients(*arguments)
        ctx.save_for_backward(*grads)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad * scale for grad in ctx.saved_tensors]
        return *grads[:2], None, None, None, None, *grads[2:]
