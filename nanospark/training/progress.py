"""How far a run has come, and the clock that says when it saves and ends. Every rank calls every method here."""

import os
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import torch

from config import Config
from nanospark.common.errors import STARTED, say
from nanospark.devices.device import matmul_flops, synchronize
from nanospark.devices.distributed import sum_over_ranks, world_size
from nanospark.objectives.causal import Objective
from nanospark.training.estimates import estimate_timing
from nanospark.training.plan import finishes_early, most_epochs

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
POLL_SECONDS, MOST_STEPS_PER_POLL = 1, 100  # how often several ranks tell each other about signals and the clock
CATCH_UP = 10  # after a stall, the schedule moves at most this many times as fast, so that it still cools down
EXIT_SECONDS = {"cpu": 1, "cuda": 3}  # for Python and torch to shut down


@dataclass
class Progress:
    """All that changes during a run, besides the tensors. A checkpoint stores it."""

    step: int = 0
    tokens: int = 0
    done: float = 0.0  # the share of the run that is over, which sets the learning rate
    seconds: float = 0.0  # of training, without evaluating and saving
    seconds_left: float | None = None  # of the budget, if the clock ends this run
    task_seconds: float = 0.0  # what eval_tasks and the sample last took, which a budget keeps back for the end
    extended_at: int = 0  # the step at which this run was finished, before a larger max_steps extended it
    val_loss: float | None = None  # None unless this very step was evaluated
    best_val_loss: float | None = None

    @classmethod
    def load(cls, stored: dict[str, Any], cfg: Config) -> Self:
        if (plan := stored.get("plan")) and cfg.budget_minutes:  # older checkpoints store a length and the time used
            seconds_left = 60 * cfg.budget_minutes - plan["seconds"]
            stored = stored | {"done": stored["step"] / plan["max_steps"], "seconds_left": seconds_left}
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    @property
    def is_best(self) -> bool:
        return self.val_loss is not None and self.val_loss == self.best_val_loss


def command_start() -> float:
    """time.monotonic() when this command started. Under torchrun, on Linux, that is when torchrun did."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(OSError):
            stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2] for pid in (os.getpid(), os.getppid()))
            ours, torchruns = (int(stat.split()[19]) for stat in stats)  # start times, in ticks
            return STARTED - (ours - torchruns) / os.sysconf("SC_CLK_TCK")
    return STARTED


class Clock:
    """Keeps `done` and the seconds of a Progress up to date. It also catches Ctrl-C, so that a step can finish."""

    def __init__(self, objective: Objective, progress: Progress, device: torch.device, started: float) -> None:
        self.cfg, self.progress, self.device, self.started = (cfg := objective.cfg), progress, device, started
        self.signal, self.stop_reason, self.exit_status, self.save_is_due = 0, "", 0, False
        self.steps_per_poll = self.steps_until_poll = 1
        self.torchrun_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self.pauses: dict[str, list[float]] = {"evaluation": [], "save": [], "tasks": []}  # how long each took
        self.budget = None
        if cfg.time_limit and (progress.step == 0 or progress.seconds_left is not None):
            self.budget = Budget(objective, progress, device, started + cfg.time_limit)
        else:
            progress.done, progress.seconds_left = progress.step / cfg.max_steps, None

    def __enter__(self) -> Self:
        def on_signal(number: int, frame: Any) -> None:
            if self.signal == number == signal.SIGINT and not self.torchrun_pid:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
            self.signal = number

        self.counted_until = self.saved_at = self.polled_at = time.monotonic()
        self.handlers = ExitStack()
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                self.handlers.callback(signal.signal, number, signal.signal(number, on_signal))
        return self

    def __exit__(self, *exception: Any) -> None:
        self.handlers.close()

    def count_seconds(self) -> None:
        """Add the time since the last call to the training time. This waits for the GPU."""
        if self.device.type != "cpu":
            synchronize(self.device)
        now = time.monotonic()
        self.progress.seconds, self.counted_until = self.progress.seconds + now - self.counted_until, now

    @contextmanager
    def paused(self, reason: str) -> Iterator[None]:
        self.count_seconds()
        yield
        self.pauses[reason].append((now := time.monotonic()) - self.counted_until)
        if reason == "tasks" and self.budget:
            self.progress.task_seconds = now - self.counted_until
        self.counted_until, self.saved_at = now, now if reason == "save" else self.saved_at

    def tick(self) -> None:
        """Call this after every step."""
        self.steps_until_poll, self.save_is_due = self.steps_until_poll - 1, False
        time_share = self.poll() if self.steps_until_poll == 0 else None
        self.progress.done = (
            self.budget.share_done(time_share) if self.budget else self.progress.step / self.cfg.max_steps
        )

    def poll(self) -> float:
        """Agree with the other ranks on whether to stop or to save. Returns the share of the time that is used."""
        cfg, now = self.cfg, time.monotonic()
        if self.torchrun_pid and os.getppid() != self.torchrun_pid:
            self.signal = signal.SIGTERM  # torchrun was killed, and its orphans would keep out_dir locked
        mine = [now - self.polled_at, self.budget.time_share(now, self.pauses) if self.budget else 0]
        mine += [0 < cfg.save_every_minutes * 60 < now - self.saved_at]
        mine += [cfg.max_minutes is not None and now - self.started > cfg.max_minutes * 60]
        mine += [self.signal == number for number in STOP_SIGNALS]
        seconds, time_share, save_is_due, out_of_time, *signalled = sum_over_ranks(list(map(float, mine)))
        if received := [number for number, count in zip(STOP_SIGNALS, signalled, strict=True) if count]:
            self.stop_reason, self.exit_status = received[0].name, 128 + received[0]
        elif out_of_time:
            self.stop_reason = "max_minutes"
        if world_size() > 1:  # that all-reduce makes every host wait for the slowest, so short steps mostly skip it
            fitting = int(self.steps_per_poll * POLL_SECONDS / (seconds / world_size()))
            self.steps_per_poll = max(1, min(fitting, 2 * self.steps_per_poll, MOST_STEPS_PER_POLL))
        self.polled_at, self.steps_until_poll, self.save_is_due = now, self.steps_per_poll, bool(save_is_due)
        return time_share / world_size()


class Budget:
    """For budget_minutes: the share done is that of the time for training, or of the epoch limit if that is larger."""

    def __init__(self, objective: Objective, progress: Progress, device: torch.device, deadline: float) -> None:
        self.cfg, self.progress, self.deadline = (cfg := objective.cfg), progress, deadline
        self.most_steps = max(cfg.max_steps, objective.data.steps_for(most_epochs(cfg)))
        self.first: tuple[float, float] | None = None  # the time and the share after this command's first step
        self.share, self.exit_seconds = progress.done, EXIT_SECONDS.get(device.type, 1)
        # The last evaluation scores the whole validation split, and the sample that the earlier ones score.
        whole = sum(windows.n_tokens for windows in objective.data.val)
        sample = sum(min(windows.n_tokens, cfg.eval_tokens or whole) for windows in objective.data.val)
        timing = estimate_timing(cfg, objective.meta_model, device, world_size() * matmul_flops(cfg, device))
        self.expected = {"evaluation": sample * timing.evaluated_token, "save": timing.save}
        self.n_at_end = {"evaluation": whole / sample + (sample < whole), "save": 2}

    def time_share(self, now: float, pauses: dict[str, list[float]]) -> float:
        """On this rank's clock. It starts after the first step, which compiles."""
        if not self.first:
            if self.progress.seconds_left is not None:  # starting again is free, or it could use up the cool-down
                self.deadline = now + self.progress.seconds_left
            self.first = now, self.progress.done + 1 / self.cfg.max_steps
        (start, share), self.progress.seconds_left = self.first, self.deadline - now
        ending = sum(n * statistics.median(pauses[part] or [self.expected[part]]) for part, n in self.n_at_end.items())
        ending += self.progress.task_seconds + self.exit_seconds
        return share + (1 - share) * (now - start) / max(self.deadline - ending - start, 1e-3)

    def share_done(self, time_share: float | None) -> float:
        """Between two polls there is no `time_share`, and the schedule goes on at its mean pace."""
        step, done = self.progress.step, self.progress.done
        pace = done / max(step - 1, 1) or 1
        self.share = self.share + pace if time_share is None else time_share
        if step == self.most_steps > self.cfg.max_steps:
            say(finishes_early(most_epochs(self.cfg)))
        return min(1, max(done, min(self.share, done + CATCH_UP * pace), step / self.most_steps))
