"""How far a run has come, and the clock that says what is due after a step. Every rank calls every method here."""

import itertools
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from config import Config
from nanospark.common.errors import STARTED, STOP_SIGNALS, catching_stop_signals, say
from nanospark.devices.device import synchronize
from nanospark.devices.distributed import sum_over_ranks, world_size

POLL_SECONDS, MOST_STEPS_PER_POLL = 1, 100  # how often several ranks tell each other about signals and the time
CATCH_UP = 10  # after a stall, the schedule moves at most this many times as fast, so that it still cools down


class Times(NamedTuple):
    seconds: float = 0.0  # of training, without evaluating and saving
    seconds_left: float | None = None  # of the budget, if the clock ends this run
    task_seconds: float = 0.0  # what eval_tasks and the sample last took, which a budget keeps back for the end


@dataclass
class Progress:
    """All that changes during a run, besides the tensors. Only the loop in train.py changes it."""

    step: int = 0
    tokens: int = 0
    done: float = 0.0  # the share of the run that is over, which sets the learning rate
    extended_at: int = 0  # the step at which this run was finished, before a larger max_steps extended it
    val_loss: float | None = None  # None unless this very step was evaluated
    best_val_loss: float | None = None
    times: Times = Times()  # the clock's, as of the last checkpoint

    @property
    def is_best(self) -> bool:
        return self.val_loss is not None and self.val_loss == self.best_val_loss

    def as_stored(self) -> dict[str, Any]:
        stored = asdict(self)
        return stored | stored.pop("times")._asdict()

    @classmethod
    def from_stored(cls, stored: dict[str, Any], cfg: Config, finished_at: int | None) -> Self:
        """A checkpoint's progress, of any release, for the run's present length. `finished_at` is final/'s step."""
        if stored.get("plan") and cfg.budget_minutes:  # older checkpoints store a length and the time used
            seconds_left = 60 * cfg.budget_minutes - stored["plan"]["seconds"]
            stored = stored | {"done": stored["step"] / stored["plan"]["max_steps"], "seconds_left": seconds_left}
        progress = cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})
        progress.times = Times(**{name: stored[name] for name in Times._fields if name in stored})
        was_finished = progress.done == 1 or progress.step == finished_at  # older checkpoints lack `done`
        if was_finished and not cfg.budget:
            progress.extended_at = progress.step
        if not cfg.budget or progress.times.seconds_left is None:
            progress.done = progress.step / cfg.max_steps
            progress.times = progress.times._replace(seconds_left=None)
        return progress


class Due(NamedTuple):
    """What to do after a step."""

    read_losses: bool
    log: bool
    evaluate: bool
    save: bool
    tasks: bool
    stop: str  # the reason, if the run stops before its end
    exit_status: int


def command_start() -> float:
    """time.monotonic() when this command started. Under torchrun, on Linux, that is when torchrun did."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(OSError):
            stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2] for pid in (os.getpid(), os.getppid()))
            ours, torchruns = (int(stat.split()[19]) for stat in stats)  # start times, in ticks
            return STARTED - (ours - torchruns) / os.sysconf("SC_CLK_TCK")
    return STARTED


class Clock:
    """Measures the training time. It also catches Ctrl-C, so that a step can finish and be saved."""

    def __init__(self, cfg: Config, start: Progress, device: torch.device, started: float) -> None:
        self.cfg, self.device, self.started = cfg, device, started
        self.seconds = start.times.seconds
        self.last_speed_at = start.tokens, self.seconds
        self.signal = 0  # what this rank has received
        self.stop_reason, self.exit_status, self.save_is_due = "", 0, False  # what the ranks have agreed on
        self.steps_per_poll = self.steps_until_poll = 1
        self.torchrun_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self.pauses: dict[str, list[float]] = {"evaluation": [], "save": [], "tasks": [start.times.task_seconds]}
        follows_budget = cfg.budget and (start.step == 0 or start.times.seconds_left is not None)
        self.countdown = Countdown(cfg, start, started) if follows_budget else None

    def __enter__(self) -> Self:
        self.counted_until = self.saved_at = self.polled_at = time.monotonic()
        self.handlers = ExitStack()
        self.handlers.enter_context(catching_stop_signals(self.on_signal))
        return self

    def __exit__(self, *exception: Any) -> None:
        self.handlers.close()

    def on_signal(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT and not self.torchrun_pid:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = number

    def share_done(self, step: int) -> float:
        """Of max_steps, or of the time budget. Call this once after every step."""
        self.steps_until_poll -= 1
        self.save_is_due = False
        time_share = self.poll() if self.steps_until_poll == 0 else None
        return self.countdown.share_done(step, time_share) if self.countdown else step / self.cfg.max_steps

    def whats_due(self, progress: Progress) -> Due:
        """The same on every rank."""
        cfg, is_last = self.cfg, progress.done == 1

        def is_due(every: int) -> bool:
            return is_last or (every > 0 and progress.step % every == 0)

        stop = self.stop_reason or ("stop_at_step" if progress.step == cfg.stop_at_step else "")
        log, evaluate = is_due(cfg.log_every), is_due(cfg.eval_every)
        save = bool(stop) or self.save_is_due or is_due(cfg.save_every) or is_due(cfg.keep_every)
        reading_is_free = self.device.type == "cpu" and world_size() == 1
        tasks = evaluate and not (is_last or stop)  # the last ones come after the loop
        read_losses = log or evaluate or save or reading_is_free
        return Due(read_losses, log, evaluate, save, tasks, "" if is_last else stop, self.exit_status)

    def speed(self, tokens: int) -> dict[str, float]:
        """Since the last call."""
        self.count_seconds()
        tokens_before, seconds_before = self.last_speed_at
        self.last_speed_at = tokens, self.seconds
        return {"tokens_per_s": (tokens - tokens_before) / (self.seconds - seconds_before), "seconds": self.seconds}

    def times(self) -> Times:
        if not self.countdown:
            return Times(self.seconds)
        return Times(self.seconds, self.countdown.seconds_left, self.pauses["tasks"][-1])

    @contextmanager
    def paused(self, reason: str) -> Iterator[None]:
        """What happens inside does not count as training time."""
        self.count_seconds()
        yield
        now = time.monotonic()
        self.pauses[reason].append(now - self.counted_until)
        self.counted_until = now
        if reason == "save":
            self.saved_at = now

    def count_seconds(self) -> None:
        """Add the time since the last call to the training time. This waits for the GPU."""
        if self.device.type != "cpu":
            synchronize(self.device)
        now = time.monotonic()
        self.seconds += now - self.counted_until
        self.counted_until = now

    def poll(self) -> float:
        """Agree with the other ranks on whether to stop or to save. Returns the share of the time that is used."""
        cfg, now = self.cfg, time.monotonic()
        if self.torchrun_pid and os.getppid() != self.torchrun_pid:
            self.signal = signal.SIGTERM  # torchrun was killed, and its orphans would keep out_dir locked
        mine = [
            now - self.polled_at,
            self.countdown.time_share(now, self.pauses) if self.countdown else 0,
            0 < cfg.save_every_minutes * 60 < now - self.saved_at,
            cfg.max_minutes is not None and now - self.started > cfg.max_minutes * 60,
            *(self.signal == number for number in STOP_SIGNALS),
        ]
        seconds, time_share, save_is_due, out_of_time, *signalled = sum_over_ranks(list(map(float, mine)))
        received = list(itertools.compress(STOP_SIGNALS, signalled))
        if received:
            self.stop_reason, self.exit_status = received[0].name, 128 + received[0]
        elif out_of_time:
            self.stop_reason = "max_minutes"
        self.save_is_due = bool(save_is_due)
        if world_size() > 1:  # that all-reduce makes every host wait for the slowest, so short steps mostly skip it
            fitting = int(self.steps_per_poll * POLL_SECONDS / (seconds / world_size()))
            self.steps_per_poll = max(1, min(fitting, 2 * self.steps_per_poll, MOST_STEPS_PER_POLL))
        self.polled_at, self.steps_until_poll = now, self.steps_per_poll
        return time_share / world_size()


class Countdown:
    """For budget_minutes: the share done is that of the time for training, or of the epoch limit if that is larger."""

    def __init__(self, cfg: Config, start: Progress, started: float) -> None:
        self.cfg = cfg
        self.deadline = started + cfg.budget.seconds
        self.seconds_left = start.times.seconds_left
        self.done = self.share = start.done
        self.first: tuple[float, float] | None = None  # the time and the share after this command's first step

    def time_share(self, now: float, pauses: dict[str, list[float]]) -> float:
        """On this rank's clock. It starts after the first step, which compiles."""
        if not self.first:
            if self.seconds_left is not None:  # starting again is free, or it could use up the cool-down
                self.deadline = now + self.seconds_left
            self.first = now, self.done + 1 / self.cfg.max_steps
        self.seconds_left = self.deadline - now
        start, share = self.first
        training_ends = self.deadline - self.cfg.budget.seconds_to_finish(pauses)
        return share + (1 - share) * (now - start) / max(training_ends - start, 1e-3)

    def share_done(self, step: int, time_share: float | None) -> float:
        """Between two polls there is no `time_share`, and the schedule goes on at its mean pace."""
        budget = self.cfg.budget
        pace = self.done / max(step - 1, 1) or 1
        self.share = self.share + pace if time_share is None else time_share
        if step == budget.most_steps > self.cfg.max_steps:
            say(budget.why_it_ends_early)
        by_time = min(self.share, self.done + CATCH_UP * pace)
        self.done = min(1, max(self.done, by_time, step / budget.most_steps))
        return self.done
