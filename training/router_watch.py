"""Act on an MoE's log lines: warn of a collapsing router, and adjust the capacity factor."""

import math
from collections import Counter
from typing import Any

from common.errors import say
from config import Config
from model import Llama
from moe import MoE
from training.checkpoint import Progress

CAPACITY_STEPS = (1.0, 1.25, 1.5, 2.0, 3.0, 4.0)  # few, because each one is compiled
HEADROOM = 0.8  # step down only if the busiest expert would then fill no more than this of its slots


class RouterWatch:
    """It sees only what is logged, so it adds no host sync. For a dense model it does nothing."""

    def __init__(self, model: Llama, cfg: Config, progress: Progress) -> None:
        self.cfg, self.progress, self.shape = cfg, progress, model.shape
        self.layers = {
            index: module for index, block in enumerate(model.layers) if isinstance(module := block.mlp, MoE)
        }
        self.lines_collapsed: Counter[int] = Counter()
        self.set_capacity((cfg.adaptive_capacity and progress.capacity_factor) or cfg.capacity_factor)

    def set_capacity(self, factor: float | None) -> None:
        self.progress.capacity_factor = factor
        for layer in self.layers.values():
            layer.capacity_percent = round(100 * (factor or 0))

    def see(self, row: dict[str, Any] | None) -> None:
        if not row or not self.layers:
            return
        n_experts, k = self.shape.n_experts, self.shape.experts_per_token
        for index, load in zip(self.layers, row["expert_load"], strict=True):
            in_use = math.exp(-sum(share * math.log(share) for share in load if share))  # from k to n_experts
            collapsed = k < n_experts and in_use < k + (n_experts - k) / 4
            self.lines_collapsed[index] = self.lines_collapsed[index] + 1 if collapsed else 0
            if self.lines_collapsed[index] == 2:
                say(
                    f"warning: the router of layer {index} is collapsing: "
                    f"it uses {in_use:.1f} of {n_experts} experts. Raise --balance_coef."
                )
        if self.cfg.adaptive_capacity and (factor := self.progress.capacity_factor):
            drop_rate = sum(row["drop_rate"]) / len(self.layers)
            busiest = n_experts * max(map(max, row["expert_load"]))
            if (better := next_capacity(factor, drop_rate, busiest, self.cfg.max_drop_rate)) != factor:
                say(f"step {row['step']}: {drop_rate:.1%} of choices were dropped, so capacity_factor is now {better}")
                self.set_capacity(better)


def next_capacity(factor: float, drop_rate: float, busiest: float, max_drop_rate: float) -> float:
    """`busiest` is the largest load, as a multiple of an even share.

    >>> next_capacity(1.25, 0.05, 2.0, 0.01), next_capacity(2.0, 0.0, 1.1, 0.01), next_capacity(2.0, 0.0, 1.4, 0.01)
    (1.5, 1.5, 2.0)
    """
    if drop_rate > max_drop_rate:
        return min((step for step in CAPACITY_STEPS if step > factor), default=factor)
    lower = max((step for step in CAPACITY_STEPS if step < factor), default=factor)
    return lower if drop_rate == 0 and busiest <= HEADROOM * lower else factor
