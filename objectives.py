"""What a model learns: token windows to a batch, and a batch to summed losses.

An objective returns sums and counts, never means. The loop divides by the count of the whole step,
over all micro-batches and ranks, so neither of those changes the gradient.
"""

import numpy as np
import torch
from torch import Tensor, nn

from config import Config
from data import Rows
from lora import corrections
from loss import IGNORE, HeadLoss
from model import Llama
from moe import ROUTER_SUMS, Routing

Batch = dict[str, Tensor]
Sums = dict[str, Tensor]
Counts = dict[str, float]


class Objective(nn.Module):
    """Next-token prediction."""

    def __init__(self, model: Llama, cfg: Config) -> None:
        super().__init__()
        self.model, self.cfg = model, cfg
        self.head_loss = HeadLoss()
        self.weights = {"loss": 1.0}  # the sums that are trained; any others are only logged
        self.depth: float = model.shape.n_layers  # in LLaMA blocks of activations, for the memory estimate
        if model.shape.n_experts:
            self.weights |= {"balance_loss": cfg.balance_coef, "z_loss": cfg.z_coef}

    def make_batch(self, rows: Rows) -> Batch:
        """On the host, in the prefetch thread."""
        width = rows.tokens.shape[1] - 1
        if not self.cfg.pack:
            width = min(width, -(-max(rows.lengths.max() - 1, 1) // self.cfg.pad_multiple) * self.cfg.pad_multiple)
        is_real = np.arange(1, width + 1) < rows.lengths[:, None]
        inputs, targets = rows.tokens[:, :width].copy(), np.where(is_real, rows.tokens[:, 1 : width + 1], IGNORE)
        return {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}

    def count(self, batch: Batch) -> Counts:
        """What each of the batch's sums is a sum over, and its real `tokens`. Also on the host."""
        n_targets = int(np.count_nonzero(batch["targets"].numpy() != IGNORE))
        return dict.fromkeys(("tokens", "loss", *ROUTER_SUMS), n_targets)

    def forward(self, batch: Batch) -> Sums:
        routing = Routing(batch["targets"] != IGNORE) if self.training and self.model.shape.n_experts else None
        hidden = self.model.hidden_states(batch["inputs"], routing=routing)
        head = self.model.head
        sums = {"loss": self.head_loss(hidden, head.weight, batch["targets"], corrections(head, hidden))}
        return sums | routing.sums() if routing else sums

    def weighted_mean(self, sums: Sums, counts: Counts) -> Tensor:
        """A micro-batch's share of the step's loss, given the counts of the whole step."""
        return torch.stack(
            [sums[name] * (weight / max(counts[name], 1)) for name, weight in self.weights.items()]
        ).sum()
