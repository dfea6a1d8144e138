"""When to save and when to stop; and a checkpoint itself, written atomically and resumed exactly.

A checkpoint is an ordinary model folder, plus the optimizer's tensors and a state.json. It needs no position in the
data and no RNG state, because both follow from the step. Every rank calls every method here.
"""

import os
import shutil
import signal
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import torch

from common.errors import STARTED, UserError, first_line, say
from common.model_folder import TRAINED, checkpoint_path
from common.storage import draft_of, start_draft
from lora import trainable
from moe import set_capacity_factor
from objective import Objective
from optim import Optimizer, local, whole
from pretrained.models import stored_weights
from pretrained.weights import fill, read_tensors, write_tensors
from runtime import xla
from runtime.distributed import on_rank0, rank, sum_over_ranks, world_size
from training.diagnostics import diverged
from training.run_folder import RunFolder

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
POLL_SECONDS, MOST_STEPS_PER_POLL = 1, 100  # how often several ranks tell each other about signals and the clock


class Checkpointer:
    def __init__(self, objective: Objective) -> None:
        self.objective, self.cfg, self.run = objective, objective.cfg, RunFolder(objective)
        self.lock, self.signal = ExitStack(), 0
        self.stop_reason, self.exit_status = "", 0
        self.torchrun_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def __enter__(self) -> Self:
        with ExitStack() as lock:
            self.is_finished = on_rank0(lambda: self.run.open(lock))
            self.lock = lock.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.lock.close()

    def resume(self, model: Any, optimizer: Optimizer, scaler: torch.amp.GradScaler, precision: str) -> dict[str, Any]:
        """Load the newest intact checkpoint, if there is one, and return its progress. `save` uses these objects."""
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        self.device, progress = model.frequencies.device, {}
        if found := on_rank0(lambda: self.run.start(self.device.type, precision)):
            progress = self.load(*found)
            say(f"resuming from step {progress['step']}, in {found[0]}")
        if self.device.type == "xla":
            xla.shard_weights([*model.parameters(), *optimizer.state_tensors().values()], self.cfg.fsdp)
        return progress

    def load(self, path: Path, state: dict[str, Any]) -> dict[str, Any]:
        """Works on any number of ranks, with or without FSDP, however the checkpoint was saved."""
        self.objective.check_checkpoint_code(path)
        # With LoRA or denoising, the model files differ from the tensors that are trained, which get their own file.
        weights = read_tensors(path / TRAINED) if (path / TRAINED).exists() else stored_weights(path, self.model.config)
        fill(trainable(self.model), weights)
        if (path / "optimizer").is_dir():
            distributed_checkpoint("load", self.optimizer.state_tensors(), path / "optimizer")
        else:
            fill(self.optimizer.state_tensors(), read_tensors(path / "optimizer.safetensors"))
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.cfg.adaptive_capacity:
            set_capacity_factor(self.model, state["progress"].get("capacity_factor") or self.cfg.capacity_factor)
        return state["progress"]

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Let Ctrl-C or a scheduler's SIGTERM finish the current step and save it."""

        def on_signal(number: int, frame: Any) -> None:
            if self.signal == number == signal.SIGINT and not self.torchrun_pid:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
            self.signal = number

        self.saved_at = self.polled_at = time.monotonic()
        self.steps_per_poll = self.steps_until_poll = 1
        with ExitStack() as restore:
            for number in STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                    restore.callback(signal.signal, number, signal.signal(number, on_signal))
            yield

    def poll(self, step: int) -> tuple[bool, bool]:
        """Whether to save after this step, and whether to stop. All ranks get the same answer."""
        cfg = self.cfg
        if step == cfg.max_steps:
            return True, False
        self.steps_until_poll -= 1
        save_by_clock = self.steps_until_poll == 0 and self.check_clock_and_signals()
        if step == cfg.stop_at_step:
            self.stop_reason = self.stop_reason or "stop_at_step"
        save_by_step = any(every > 0 and step % every == 0 for every in (cfg.save_every, cfg.keep_every))
        return bool(save_by_step or save_by_clock or self.stop_reason), bool(self.stop_reason)

    def check_clock_and_signals(self) -> bool:
        """Set stop_reason if any rank has to stop, and return whether the clock asks for a checkpoint."""
        cfg, now = self.cfg, time.monotonic()
        if self.torchrun_pid and os.getppid() != self.torchrun_pid:
            self.signal = signal.SIGTERM  # torchrun was killed, and its orphans would keep out_dir locked
        mine = [now - self.polled_at, 0 < cfg.save_every_minutes * 60 < now - self.saved_at]
        mine += [cfg.max_minutes is not None and now - STARTED > cfg.max_minutes * 60]
        mine += [self.signal == number for number in STOP_SIGNALS]
        seconds, save_by_clock, out_of_time, *signalled = sum_over_ranks(list(map(float, mine)))
        if received := [number for number, count in zip(STOP_SIGNALS, signalled, strict=True) if count]:
            self.stop_reason, self.exit_status = received[0].name, 128 + received[0]
        elif out_of_time:
            self.stop_reason = "max_minutes"
        if world_size() > 1:  # that all-reduce makes every host wait for the slowest, so short steps mostly skip it
            fitting = int(self.steps_per_poll * POLL_SECONDS / (seconds / world_size()))
            self.steps_per_poll = max(1, min(fitting, 2 * self.steps_per_poll, MOST_STEPS_PER_POLL))
        self.polled_at, self.steps_until_poll = now, self.steps_per_poll
        return bool(save_by_clock)

    def report_stop(self, step: int) -> int:
        say(f"stopped by {self.stop_reason} and saved at step {step} of {self.cfg.max_steps}.")
        say("Run the same command again to resume.")
        return self.exit_status

    def save(self, progress: dict[str, Any]) -> None:
        """Everything goes into a hidden folder, which is renamed last, so a resume never sees half a checkpoint."""
        started, path = time.perf_counter(), checkpoint_path(self.run.path, progress["step"])
        model, draft = xla.on_host(self.model), draft_of(path)
        is_finite = torch.stack([local(weight).isfinite().all() for weight in trainable(model).values()]).all().item()
        if sum_over_ranks([float(not is_finite)])[0]:
            raise diverged("a weight", progress["step"])
        try:
            self.write_model(model, path, is_final=False)
            moments = xla.to_host(self.optimizer.state_tensors())
            if self.cfg.fsdp and self.device.type != "xla":
                distributed_checkpoint("save", moments, draft / "optimizer")
            else:
                on_rank0(lambda: write_tensors(draft / "optimizer.safetensors", moments))
            on_rank0(lambda: self.run.publish_checkpoint(path, progress, self.scaler.state_dict()))
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(
                f"could not save {path}: {error.strerror or error}.\n"
                "The earlier checkpoints are intact. Free some disk space, and run the same command again."
            ) from None
        say(f"saved {path} in {time.perf_counter() - started:.2f} s")
        self.saved_at = time.monotonic()

    def write_model(self, model: Any, folder: Path, is_final: bool) -> None:
        # Under FSDP each item is an all-gather, so every rank must go through all of them, even if rank 0 fails.
        weights = ((name, whole(parameter.detach())) for name, parameter in model.named_parameters())

        def write() -> None:
            try:
                start_draft(folder)
                self.objective.save(model, weights, draft_of(folder), is_final)
            finally:
                deque(weights, maxlen=0)

        if rank() != 0:
            deque(weights, maxlen=0)
        on_rank0(write)

    def write_final(self, progress: dict[str, Any]) -> None:
        best = on_rank0(lambda: self.run.better_checkpoint(progress))
        saved_progress = self.load(*best) if best else progress
        self.write_model(xla.on_host(self.model), self.run.final, is_final=True)
        on_rank0(lambda: self.run.publish_final(self.model, progress, saved_progress))


def distributed_checkpoint(action: str, tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Save or load with torch.distributed.checkpoint, where each rank handles its own shards."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it warns when there is only one process
            getattr(dcp, action)(tensors, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        raise OSError(first_line(next(iter(error.failures.values()))[0])) from None
