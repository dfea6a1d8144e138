"""A cheaper training loss for a small model, whose output head would otherwise be most of its FLOPs.

Each step draws a few candidates from the vocabulary, and the softmax runs over those and the target. Every logit is
raised by the log of how many tokens it stands for, the target's too. The model then learns nearly the same
probabilities as with the full softmax (Jean et al., 2015), so the saved model needs no correction.
Shapes: N tokens, D dim, V vocabulary size, C candidates.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import Batch, Counts, Dataset
from model import IGNORE, Llama, ModelConfig
from nanospark.common.shuffle import hash64
from nanospark.devices.distributed import pin_memory, to_device

COUNTED_TOKENS = 2**20  # from which we estimate how often each token occurs


class Candidates:
    def __init__(self, counts: Tensor, n_candidates: int) -> None:
        """`counts` (V,) is how often each token occurs. Common tokens are always drawn, and others in proportion."""
        self.n_candidates, self.chances = n_candidates, counts.double() + 1
        for _ in range(100):  # scale the chances until they add up to n_candidates, with none above 1
            self.chances = (self.chances * n_candidates / self.chances.sum()).clamp(max=1)

    def draw(self, seed: int) -> dict[str, Tensor]:
        """What to add to a batch. It depends only on `seed`, so all ranks and micro-batches of a step share it."""
        noise = torch.rand(len(self.chances), dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        ids = (noise * (1 - self.chances) / ((1 - noise) * self.chances)).argsort(stable=True)[: self.n_candidates]
        return {"candidates": ids, "log_weights": -self.chances.log().float()}  # (C,) and (V,)


class SampledHead(nn.Linear):
    """In training it gives (N, C) logits. A target that was not drawn takes the place of the last candidate."""

    candidates: Tensor
    log_weights: Tensor

    # Not compiled, because the compiled backward pass of a lookup is not deterministic.
    @torch.compiler.disable
    def look_up(self, targets: Tensor) -> Tensor:
        """Gather the rows that these (N,) targets need. Returns each target's column; padding stays negative."""
        ids, tokens, last = self.candidates, targets.clamp(min=0), len(self.candidates) - 1
        self.rows = F.embedding(torch.cat([ids, tokens]), self.weight).split([len(ids), len(tokens)])
        self.row_log_weights = self.log_weights[ids], self.log_weights[tokens]
        columns = ids.new_full((len(self.weight),), last).scatter(0, ids, torch.arange(len(ids), device=ids.device))
        self.columns = torch.where(targets < 0, targets, columns[tokens])
        return self.columns

    def is_replaced(self) -> Tensor:
        """(N,) True where the target takes the last column."""
        return self.columns == len(self.candidates) - 1

    def with_targets(self, of_candidates: Tensor, of_targets: Tensor) -> Tensor:
        last = len(self.candidates) - 1
        is_replaced = self.is_replaced()[:, None] & (torch.arange(last + 1, device=self.columns.device) == last)
        return torch.where(is_replaced, of_targets[:, None], of_candidates)  # (N, C)

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.training:
            return super().forward(hidden)
        candidates, targets = self.rows
        if torch.compiler.is_compiling():
            return self.with_targets(hidden @ candidates.T, (hidden * targets).sum(dim=-1))
        # Unless it is fused, `where` on all the logits takes a fifth of a step. So the last column is made apart.
        last_rows = torch.where(self.is_replaced()[:, None], targets, candidates[-1])
        others = hidden @ candidates[:-1].T
        return torch.cat([others, (hidden * last_rows).sum(dim=-1, keepdim=True).type_as(others)], dim=1)

    def add_log_weights(self, logits: Tensor) -> Tensor:
        of_candidates, of_targets = self.row_log_weights
        if torch.compiler.is_compiling():
            return logits + self.with_targets(of_candidates, of_targets)
        logits = logits + of_candidates
        logits.detach()[:, -1] += self.is_replaced() * (of_targets - of_candidates[-1])  # a constant needs no gradient
        return logits


class SampledLlama(Llama):
    """Wraps Llama's `logits` and `loss`, so that a fork's edits of them still apply."""

    lm_head: Any

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        weight, self.lm_head = self.lm_head.weight, SampledHead(config.dim, config.vocab_size, False, device="meta")
        self.lm_head.weight = weight

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)
        return self.lm_head.add_log_weights(logits) if self.training else logits

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return super().loss(hidden, self.lm_head.look_up(targets))

    def forward(self, *args: Any, **batch: Any) -> Any:
        if not self.training:
            return super().forward(*args, **batch)
        head, before = self.lm_head, vars(self.lm_head).copy()
        head.candidates, head.log_weights = batch.pop("candidates"), batch.pop("log_weights")
        head.out_features = len(head.candidates)
        try:
            return super().forward(*args, **batch)
        finally:  # the head keeps nothing of this batch
            vars(head).clear()
            vars(head).update(before)


@functools.cache
def with_sampled_softmax(model_class: type[Llama]) -> type[Llama]:
    """`model_class` is Llama, or a subclass such as chat's."""
    return type(f"Sampled{model_class.__name__}", (SampledLlama, model_class), {})


def with_candidates(
    batches: Iterator[tuple[list[Batch], Counts]], data: Dataset, first_step: int, device: torch.device
) -> Iterator[tuple[list[Batch], Counts]]:
    """Add each step's candidates to its micro-batches.

    This is not on the loader's thread, whose own OpenMP threads would slow a CPU's steps.
    """
    cfg = data.cfg
    # We count the targets of the run's first samples, so that a resume gets the same chances.
    targets = data.make_batch(data.read(np.arange(1 + COUNTED_TOKENS // cfg.seq_len)))["targets"]
    frequencies = targets[targets != IGNORE].bincount(minlength=cfg.model_config.vocab_size)
    candidates = Candidates(frequencies, cfg.sampled_softmax)
    for step, (micro_batches, counts) in enumerate(batches, first_step):
        drawn = candidates.draw(hash64(cfg.seed, step + 1).item())
        drawn = to_device(pin_memory(drawn, device), device)
        yield [batch | drawn for batch in micro_batches], counts
