"""How far a run has come, and the clock that says what is due after a step. Every rank calls every method here."""

import itertools
import os
import signal
import statistics
import time
from collections import deque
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
LONGEST_DELAY = 45  # seconds; any longer one is a stall
N_TIMINGS = 5
WAITS = {"start": "starting and compiling", "step": "a step", "evaluation": "an evaluation", "save": "saving"}
WAITS |= {"tasks": "scoring tasks and sampling"}


class Times(NamedTuple):
    seconds: float = 0.0  # of training, without evaluating and saving
    seconds_left: float | None = None  # of the budget, if the clock ends this run
    task_seconds: float = 0.0  # what eval_tasks and the sample take, which a budget keeps back for the end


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
        return Times(self.seconds, self.countdown.seconds_left, self.countdown.usual("tasks"))

    @contextmanager
    def paused(self, reason: str) -> Iterator[None]:
        """What happens inside does not count as training time."""
        self.count_seconds()
        yield
        now = time.monotonic()
        if self.countdown:
            self.countdown.charge(reason, now - self.counted_until)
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
            self.countdown.time_share(now, self.steps_per_poll) if self.countdown else 0,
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
    """For budget_minutes: the share done is that of the time for training, or of the epoch limit if that is larger.

    Everything is charged what it takes, except for a stall: a wait that is so much longer than usual that it would
    spoil the run. That is charged only its usual time, and the run ends late. "Usual" is the median of the plan's
    estimate and the last few timings, so one slow timing does not change it.
    """

    def __init__(self, cfg: Config, start: Progress, started: float) -> None:
        self.cfg, self.budget = cfg, cfg.budget
        self.is_resumed = start.times.seconds_left is not None
        self.seconds_left = self.budget.seconds if start.times.seconds_left is None else start.times.seconds_left
        self.charged_until = started + self.budget.seconds_preparing
        self.timings = {kind: deque([seconds], N_TIMINGS) for kind, seconds in self.budget.estimates.items()}
        self.timings["tasks"] = deque(filter(None, [start.times.task_seconds]), N_TIMINGS)  # the plan has no estimate
        self.done = self.share = start.done
        self.first: tuple[float, float] | None = None  # the seconds left and the share after this command's first step

    def usual(self, kind: str) -> float:
        return statistics.median_low(self.timings[kind] or [0])

    def training_seconds_left(self) -> float:
        return self.seconds_left - sum(count * self.usual(kind) for kind, count in self.budget.ending.items())

    def charge(self, kind: str, seconds: float, count: int = 1) -> None:
        usual = count * self.usual(kind) if self.timings[kind] else seconds
        # The budget absorbs a short delay. Near the end, any delay is large beside what is left, hence the twentieth.
        absorbed = min(LONGEST_DELAY, max(self.training_seconds_left() / 4, self.budget.seconds / 20))
        is_stall = seconds - usual > absorbed and self.done < 1
        if is_stall and seconds - usual > 2:
            say(
                f"warning: {WAITS[kind]} took {seconds:.0f} s, and not {usual:.0f}. Was the machine busy or asleep? "
                "The budget does not count the difference, so this run will end late."
            )
        self.timings[kind].append(seconds / count)
        self.seconds_left -= usual if is_stall else seconds
        self.charged_until += seconds

    def time_share(self, now: float, n_steps: int) -> float:
        """On this rank's clock, after `n_steps` more steps. It starts after the first step, which compiles."""
        if self.first:
            self.charge("step", now - self.charged_until, n_steps)
        else:
            if not self.is_resumed:  # starting again is free, or it could use up the cool-down
                self.charge("start", now - self.charged_until)
            self.charged_until, self.first = now, (self.seconds_left, self.done + 1 / self.cfg.max_steps)
        seconds_at_first, share = self.first
        used = seconds_at_first - self.seconds_left
        planned = (1 - share) * self.cfg.max_steps * self.budget.estimates["step"]
        # Even if the last evaluation and the tasks turn out to need all the time, we train for a while.
        return share + (1 - share) * used / max(used + self.training_seconds_left(), planned / 4, 1e-3)

    def share_done(self, step: int, time_share: float | None) -> float:
        """Between two polls there is no `time_share`, and the schedule goes on at its mean pace."""
        pace = self.done / max(step - 1, 1) or 1
        self.share = self.share + pace if time_share is None else time_share
        if step == self.budget.most_steps > self.cfg.max_steps:
            say(self.budget.why_it_ends_early)
        self.done = min(1, max(self.done, self.share, step / self.budget.most_steps))
        if self.done == 1 and step < self.cfg.max_steps / 2:
            say(f"warning: this run got only {step:,} of its {self.cfg.max_steps:,} planned steps, {self.cause()}.")
        return self.done

    def cause(self) -> str:
        slowdown = self.usual("step") / self.budget.estimates["step"]
        if slowdown > 1.5:
            return f"since a step took {slowdown:.1f} times as long as planned. The machine may be busy"
        return "since starting, evaluating and saving took much of the budget. Give it more minutes"
