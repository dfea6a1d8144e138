"""A run's progress (steps, tokens, seconds, validation losses), shown in a progress bar and in metrics.jsonl."""

import json
import math
import sys
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from tqdm import tqdm

from common.errors import first_line, say
from common.storage import read_metrics, write_file
from config import Config
from data import Counts
from moe import capacity_factor
from objective import Objective
from optim import Optimizer, whole
from runtime.device import memory_use, peak_flops, synchronize
from runtime.distributed import means_over_ranks, rank, world_size
from training.diagnostics import diverged, warn_about_rising_loss


class Logger:
    def __init__(self, objective: Objective, model: Any, progress: dict[str, Any], precision: str) -> None:
        """`progress` comes from a checkpoint, and is empty for a new run."""
        self.cfg, self.model, self.device = objective.cfg, model, model.frequencies.device
        self.step, self.tokens = progress.get("step", 0), progress.get("tokens", 0)
        self.seconds = progress.get("seconds", 0.0)  # of training, without evaluating and saving
        self.val_loss = progress.get("val_loss")  # None unless this very step was evaluated
        self.best_val_loss = progress.get("best_val_loss")
        self.logged_tokens, self.logged_seconds = self.tokens, self.seconds
        peak = (self.cfg.peak_tflops or 0) * 1e12 or peak_flops(self.device, precision)
        self.peak_tokens_per_s = peak and peak * world_size() / objective.flops_per_token()

        # Drop the rows after the checkpoint, since those steps are about to run again.
        self.path = Path(self.cfg.out_dir) / "metrics.jsonl"
        rows = read_metrics(self.path) if self.step and rank() == 0 and self.path.exists() else []
        rows = [row for row in rows if row["step"] <= self.step]
        if rank() == 0:
            write_file(self.path, "".join(json.dumps(row) + "\n" for row in rows).encode())
        self.val_losses = [row.get("val_sample_loss", row["val_loss"]) for row in rows if "val_loss" in row]
        self.recent_rows: deque[dict[str, Any]] = deque(maxlen=3)

    def __enter__(self) -> Self:
        self.bar = tqdm(
            total=self.cfg.max_steps,
            initial=self.step,
            bar_format="{percentage:3.0f}%|{bar:20}| {n}/{total} [{elapsed}, {remaining} left{postfix}]",
            mininterval=0.2 if sys.stderr.isatty() else 30,
            disable=rank() != 0,
        )
        self.trackers = Trackers(self.cfg, self.step)
        self.clock = time.perf_counter()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.bar.close()
        self.trackers.close()

    def progress(self) -> dict[str, Any]:
        """What a checkpoint stores."""
        progress = {key: getattr(self, key) for key in ("step", "tokens", "seconds", "val_loss", "best_val_loss")}
        return progress | {"capacity_factor": capacity_factor(self.model)}

    def is_best(self) -> bool:
        return self.val_loss is not None and self.val_loss == self.best_val_loss

    def update_clock(self) -> None:
        if self.device.type != "cpu":
            synchronize(self.device)
        now = time.perf_counter()
        self.seconds, self.clock = self.seconds + now - self.clock, now

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluating and saving don't count as training time."""
        self.update_clock()
        yield
        self.clock = time.perf_counter()

    def count_step(self, counts: Counts) -> None:
        self.step, self.tokens, self.val_loss = self.step + 1, self.tokens + int(counts["tokens"]), None
        self.bar.update()

    @torch.profiler.record_function("logging")
    def read_losses(self, sums: dict[str, Tensor], counts: Counts, scaler: torch.amp.GradScaler) -> dict[str, Any]:
        """This step's mean losses over all ranks, and the speed. Raises an error if the run has diverged."""
        means = means_over_ranks(sums, counts)
        for name, mean in means.items():
            if name.endswith("loss") and not math.isfinite(mean or 0):
                raise diverged(f"the {name}", self.step)
        if scaler.get_scale() < 1:  # fp16's scaler halves the scale at each overflow, and that did not help
            raise diverged("the gradient, at any loss scale,", self.step)
        self.update_clock()
        speed = (self.tokens - self.logged_tokens) / (self.seconds - self.logged_seconds)
        name = "sampled loss" if self.model.candidates else "loss"
        self.bar.set_postfix_str(f"{name} {means['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
        return means | {"tokens_per_s": speed}

    def log_training(self, losses: dict[str, Any], grad_norm: Tensor, optimizer: Optimizer, lr_factor: float) -> None:
        row = {"step": self.step, "tokens": self.tokens, **losses, "lr": self.cfg.lr * optimizer.lr_scale * lr_factor}
        row["lrs"] = {group["kind"]: group["lr"] for group in optimizer.param_groups}
        norm = whole(grad_norm).cpu().item()
        row["grad_norm"] = norm if math.isfinite(norm) else None  # None for a step that fp16's scaler skipped
        row |= {"seconds": self.seconds, **memory_use(self.device)}
        if self.model.candidates:  # the loss is then over these few tokens, and is lower than the full softmax's
            row["sampled_softmax"] = self.cfg.sampled_softmax
        if self.cfg.capacity_factor:
            row["capacity_factor"] = capacity_factor(self.model)
        if self.peak_tokens_per_s:
            row["mfu"] = row["tokens_per_s"] / self.peak_tokens_per_s
        self.write(row)
        self.recent_rows.append(row)
        self.logged_tokens, self.logged_seconds = self.tokens, self.seconds

    def log_validation(self, row: dict[str, Any]) -> None:
        if not math.isfinite(row["val_loss"]):
            raise diverged("the validation loss", self.step)
        self.val_losses.append(loss := row.get("val_sample_loss", row["val_loss"]))
        if self.step:  # step 0 is the pretrained model, which is not a checkpoint of this run
            self.val_loss, self.best_val_loss = loss, min(loss, self.best_val_loss or math.inf)
        self.write({"step": self.step, **row})
        say(f"step {self.step}: validation {describe(row, 'val_')}")
        for source, scores in row.get("val_sources", {}).items():
            say(f"  {source}: {describe(scores, '')}")
        warn_about_rising_loss(self.val_losses)

    def write(self, row: dict[str, Any]) -> None:
        if rank() == 0:
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
            self.trackers.log(row)


def describe(scores: dict[str, Any], prefix: str) -> str:
    def phrase(name: str, value: float) -> str:
        count = f" of {scores[name.replace('accuracy', 'count')]:,}" if name.endswith("accuracy") else ""
        return f"{name.removeprefix(prefix).replace('_', ' ')} {value:{'.4f' if value < 100 else '.4g'}}{count}"

    return ", ".join(phrase(name, value) for name, value in scores.items() if isinstance(value, float))


def scalars(value: Any, name: str = "") -> dict[str, float]:
    """Flatten the lists and dicts in a row.

    >>> scalars({"loss": 2.0, "grad_norm": None, "drop_rate": [0.1, 0.2]})
    {'loss': 2.0, 'drop_rate/0': 0.1, 'drop_rate/1': 0.2}
    """
    if not isinstance(value, dict | list):
        return {} if value is None else {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in parts for k, v in scalars(part, f"{name}/{key}" if name else str(key)).items()}


class TensorBoard:
    def __init__(self, cfg: Config, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(Path(cfg.out_dir) / "tensorboard"), purge_step=first_step + 1, flush_secs=10)
        self.close = self.writer.close

    def log(self, row: dict[str, float]) -> None:
        for name in row.keys() - {"step"}:
            self.writer.add_scalar(name, row[name], row["step"])


class WeightsAndBiases:
    def __init__(self, cfg: Config, first_step: int) -> None:
        import wandb

        out_dir = Path(cfg.out_dir).resolve()
        if not (id_file := out_dir / "wandb_id").exists():  # so that a resumed run continues the same W&B run
            write_file(id_file, uuid.uuid4().hex[:12].encode())
        run = wandb.init(
            project=cfg.wandb_project,
            name=out_dir.name,
            id=id_file.read_text(),
            resume="allow",
            dir=out_dir,
            config=cfg.as_dict(),
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        run.define_metric("*", step_metric="step")  # W&B's own step counter can't go back to a checkpoint
        self.log, self.close = run.log, run.finish


class Trackers:
    """Copies the rows of metrics.jsonl to TensorBoard and Weights & Biases. One that fails never stops the run."""

    def __init__(self, cfg: Config, first_step: int) -> None:
        self.active: dict[str, Any] = {}
        for name, tracker_class in (("tensorboard", TensorBoard), ("wandb", WeightsAndBiases)):
            if getattr(cfg, name) and rank() == 0:
                with self.drop_on_error(name):
                    self.active[name] = tracker_class(cfg, first_step)

    @contextmanager
    def drop_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"warning: {name} failed, and the run goes on without it ({first_line(error)})")
            self.active.pop(name, None)

    def log(self, row: dict[str, Any]) -> None:
        for name, tracker in list(self.active.items()):
            with self.drop_on_error(name):
                tracker.log(scalars(row))

    def close(self) -> None:
        for name, tracker in list(self.active.items()):
            with self.drop_on_error(name):
                tracker.close()
