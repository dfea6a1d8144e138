"""Keep a planned run within budget_minutes, by changing max_steps to suit the speed that it really has.

The learning rate schedule follows max_steps, so the cool-down still ends with the last step.
"""

import itertools
import statistics
import time
from collections import deque
from typing import Any

import torch

from common.errors import say, say_once
from objective import Objective
from runtime.distributed import on_rank0
from training.estimates import estimate_timing
from training.logger import Logger
from training.plan import TOLERANCE, finishes_early, most_epochs, update_planned_steps

N_CHECKS = 200  # how often a run checks the clock
MEASURED_SHARE, MIN_CHECKS = 0.05, 6  # the speed is measured over this share of the budget, and this many checks
COOLDOWN_SHARE = 0.05  # however late a run is, it keeps this share of its budget for the cool-down
# Speeds are noisy, so we plan again only if the end is off by this share of the budget plus this share of what is left.
BUDGET_SLACK, REMAINING_SLACK = 0.01, 0.1


class Pacer:
    def __init__(self, objective: Objective, progress: dict[str, Any], device: torch.device) -> None:
        """`progress` comes from a checkpoint, and is empty for a new run. Every rank calls every method."""
        self.objective, self.cfg, self.device = objective, objective.cfg, device
        self.budget = 60 * (self.cfg.budget_minutes or 0)
        self.start, self.resumed = self.cfg.budget_start, progress.get("plan")  # only rank 0's clock counts
        if progress and not self.resumed:  # that checkpoint's run had a fixed length
            self.start = None
        self.checks: deque[tuple[int, float]] = deque()  # steps, and seconds of training
        if self.start is not None and self.resumed:
            self.set_steps(self.resumed["max_steps"])
        self.announced = self.cfg.max_steps

    def set_steps(self, max_steps: int) -> None:
        self.cfg.max_steps = max_steps
        on_rank0(lambda: update_planned_steps(self.cfg))

    def progress(self) -> dict[str, Any]:
        """What a checkpoint stores: the current length, and how much of the budget is used."""
        if self.start is None:
            return {}
        return {"plan": self.resumed or {"max_steps": self.cfg.max_steps, "seconds": time.monotonic() - self.start}}

    def update(self, logger: Logger) -> None:
        """Call this after every step."""
        if self.start is None:
            return
        if self.resumed:  # starting and compiling again don't count, or they could use up the cool-down
            self.start, self.resumed = time.monotonic() - self.resumed["seconds"], None
        if logger.step % max(1, self.cfg.max_steps // N_CHECKS) or logger.step < 3:  # the first steps compile
            return
        logger.update_clock()
        self.checks.append((logger.step, logger.seconds))
        while len(self.checks) > MIN_CHECKS and logger.seconds - self.checks[1][1] > MEASURED_SHARE * self.budget:
            self.checks.popleft()
        used = time.monotonic() - self.start
        if len(self.checks) > 3 and (max_steps := on_rank0(lambda: self.steps_that_fit(used))) != self.cfg.max_steps:
            if abs(max_steps / self.announced - 1) > TOLERANCE:  # the progress bar shows smaller changes
                say(f"step {logger.step}: at this speed, the budget allows {max_steps:,} steps, not {self.announced:,}")
                self.announced = max_steps
            self.set_steps(max_steps)
            logger.bar.total = max_steps

    def steps_that_fit(self, seconds_used: float) -> int:
        cfg, data, step = self.cfg, self.objective.data, self.checks[-1][0]
        # The median, so that one stall does not pass for a slow machine and end the run early.
        step_seconds = statistics.median((b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(self.checks))
        # Scale the plan's estimates by the measured speed.
        timing, val_tokens = estimate_timing(self.objective, self.device, 1), [each.n_tokens for each in data.val]
        token = step_seconds / (cfg.batch_size * cfg.window)
        timing = timing._replace(start=0, token=token, evaluated_token=timing.evaluated_token * token / timing.token)
        left, needed = self.budget - seconds_used, timing.of_run(cfg, max(1, cfg.max_steps - step), val_tokens)
        left = max(left, min(needed, COOLDOWN_SHARE * self.budget))
        if step == cfg.max_steps or abs(needed - left) <= BUDGET_SLACK * self.budget + REMAINING_SLACK * left:
            return cfg.max_steps
        most = max(cfg.max_steps, data.steps_for(most_epochs(cfg)))
        n_steps = step + timing.steps_within(left, cfg, most - step, val_tokens)
        if cfg.max_steps < n_steps == most:
            say_once(finishes_early(most_epochs(cfg)))
        return n_steps
