"""Signals and the clock, which ask a run to save or to stop. All ranks get the same answer."""

import os
import signal
import time
from typing import Any, Self

from common.errors import STARTED, say
from config import Config
from runtime.ranks import Runtime

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Interruptions:
    """While it is entered, a signal to stop lets the step finish and be saved."""

    def __init__(self, cfg: Config, runtime: Runtime) -> None:
        self.cfg, self.runtime = cfg, runtime
        self.saved_at = time.monotonic()
        self.launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self.signal = 0
        self.stop_reason, self.exit_status = "", 0

    def __enter__(self) -> Self:
        heeded = [
            number for number in STOP_SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
        ]
        self.handlers = {number: signal.signal(number, self.on_signal) for number in heeded}  # nohup stays in force
        return self

    def __exit__(self, *exception: Any) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def on_signal(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT and not self.launcher:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self.signal = number

    def poll(self, step: int) -> tuple[bool, bool]:
        """Whether a save is due by the clock, and whether to stop."""
        cfg, now = self.cfg, time.monotonic()
        if self.launcher and os.getppid() != self.launcher:
            self.signal = signal.SIGTERM  # torchrun was killed, and its orphans would keep out_dir locked
        mine = [
            0 < cfg.save_every_minutes * 60 < now - self.saved_at,
            cfg.max_minutes is not None and now - STARTED > cfg.max_minutes * 60,
            *(self.signal == number for number in STOP_SIGNALS),
        ]
        save_by_clock, out_of_time, *signalled = self.runtime.sum_on_host([float(flag) for flag in mine])
        last = step == cfg.max_steps
        if any(signalled) and not last:
            number = next(number for number, count in zip(STOP_SIGNALS, signalled, strict=True) if count)
            self.stop_reason, self.exit_status = number.name, 128 + number
        elif (out_of_time or step == cfg.stop_at_step) and not last:
            self.stop_reason = "max_minutes" if out_of_time else "stop_at_step"
        return bool(save_by_clock), bool(self.stop_reason)

    def saved(self) -> None:
        self.saved_at = time.monotonic()

    def say_how_to_go_on(self, step: int) -> None:
        say(
            f"stopped by {self.stop_reason} and saved at step {step} of {self.cfg.max_steps}. "
            "Run the same command again to resume."
        )
