"""runtime/loss.py's chunked loss, which also reports on each token while that chunk's logits exist."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from runtime.loss import ChunkedLoss, softmax_losses, wanted


class TokenScores(NamedTuple):
    total: Tensor  # the summed loss, and the only one with a gradient
    losses: Tensor  # these three have the targets' shape
    hits: Tensor
    samples: Tensor


class ChunkScores(nn.Module):
    """A module only so that it can be compiled by itself."""

    def forward(self, logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        losses, gradient = softmax_losses(logits, targets, with_gradient)
        return losses, logits.argmax(dim=-1) == targets, gradient


def sample(logits: Tensor, draws: Tensor, allowed: Tensor) -> Tensor:
    """The id at which each row's cumulative probability, over the `allowed` ids, reaches its draw.

    >>> sample(torch.zeros(3, 4), torch.tensor([0.1, 0.5, 1.0]), torch.tensor([False, True, True, True]))
    tensor([1, 2, 3])
    """
    cumulative = logits[:, : len(allowed)].float().masked_fill(~allowed, -torch.inf).softmax(dim=1).cumsum(dim=1)
    return (cumulative < draws[:, None] * cumulative[:, -1:]).sum(dim=1).clamp(max=len(allowed) - 1)


class TokenLosses(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.chunk_scores = ChunkScores()

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        draws: Tensor | None = None,
        allowed: Tensor | None = None,
    ) -> TokenScores:
        """With a draw between 0 and 1 for each target, a token is sampled there. Else `samples` is the targets."""
        chunks: list[tuple[Tensor, Tensor, Tensor]] = []

        def chunk_loss(logits: Tensor, some_targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
            losses, hits, gradient = self.chunk_scores(logits, some_targets, with_gradient)
            samples, start = some_targets, sum(len(chunk[0]) for chunk in chunks)
            if draws is not None and allowed is not None:
                samples = sample(logits, draws.flatten()[start : start + len(logits)], allowed)
            chunks.append((losses, hits, samples))
            return losses.sum(), gradient

        total = ChunkedLoss.apply(hidden.flatten(0, -2), weight, targets.flatten(), chunk_loss, *wanted(hidden, weight))
        return TokenScores(total, *(torch.cat(parts).view_as(targets) for parts in zip(*chunks, strict=True)))
