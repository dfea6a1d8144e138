"""A cheaper training loss for a small model, whose output head would otherwise be most of its FLOPs.

Each step draws a few candidates from the vocabulary, and the softmax runs over those and the target. Every logit is
raised by the log of how many tokens it stands for, the target's too. The model then learns nearly the same
probabilities as with the full softmax (Jean et al., 2015), so the saved model needs no correction.
Shapes: N tokens, D dim, V vocabulary size, C candidates.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class SampledHead(NamedTuple):
    """The head's rows for one micro-batch. A target that was not drawn takes the place of the last candidate."""

    candidate_rows: Tensor  # (C, D)
    target_rows: Tensor  # (N, D)
    candidate_log_weights: Tensor  # (C,)
    target_log_weights: Tensor  # (N,)
    columns: Tensor  # (N,) where each target's logit is, or the negative target of padding

    def with_targets(self, of_candidates: Tensor, of_targets: Tensor) -> Tensor:
        last = len(self.candidate_rows) - 1
        is_replaced = (self.columns == last)[:, None] & (torch.arange(last + 1, device=self.columns.device) == last)
        return torch.where(is_replaced, of_targets[:, None], of_candidates)  # (N, C)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.with_targets(hidden @ self.candidate_rows.T, (hidden * self.target_rows).sum(dim=-1))

    def log_weights(self) -> Tensor:
        return self.with_targets(self.candidate_log_weights, self.target_log_weights)


class Candidates:
    def __init__(self, counts: Tensor, n_candidates: int) -> None:
        """`counts` (V,) is how often each token occurs. Common tokens are always drawn, and others in proportion."""
        self.n_candidates, self.chances = n_candidates, counts.double() + 1
        for _ in range(100):  # scale the chances until they add up to n_candidates, with none above 1
            self.chances = (self.chances * n_candidates / self.chances.sum()).clamp(max=1)

    def draw(self, seed: int, device: torch.device) -> None:
        """The candidates depend only on `seed`, so all ranks and micro-batches of a step share them."""
        noise = torch.rand(len(self.chances), dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        ids = (noise * (1 - self.chances) / ((1 - noise) * self.chances)).argsort(stable=True)[: self.n_candidates]
        columns = torch.full((len(self.chances),), len(ids) - 1).scatter(0, ids, torch.arange(len(ids)))
        self.ids, self.columns, self.log_weights = (x.to(device) for x in (ids, columns, -self.chances.log().float()))

    def head(self, weight: Tensor, targets: Tensor) -> SampledHead:
        """Gather from the (V, D) head outside the compiled loss, where the backward pass would not be deterministic."""
        tokens = targets.clamp(min=0)
        rows = F.embedding(torch.cat([self.ids, tokens]), weight).split([len(self.ids), len(tokens)])
        columns = torch.where(targets < 0, targets, self.columns[tokens])
        return SampledHead(rows[0], rows[1], self.log_weights[self.ids], self.log_weights[tokens], columns)
