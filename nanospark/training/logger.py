"""Show a run's progress and losses in a progress bar, in metrics.jsonl, and in TensorBoard or Weights & Biases."""

import json
import math
import sys
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from tqdm import tqdm

from config import Config
from data import Counts
from moe import capacity_factor
from nanospark.common.errors import first_line, say
from nanospark.common.storage import read_metrics, scalars, write_file
from nanospark.devices.device import memory_use, peak_flops
from nanospark.devices.distributed import means_over_ranks, rank, world_size
from nanospark.objectives.causal import Objective, n_skipped_logits
from nanospark.training.diagnostics import diverged, val_loss_name, warn_about_rising_loss, warn_about_routers
from nanospark.training.estimates import flops_per_token
from nanospark.training.progress import Progress
from optim import Optimizer, whole


class Logger:
    def __init__(self, objective: Objective, model: Any, progress: Progress, precision: str) -> None:
        """It reads `progress`, which the training loop changes."""
        self.cfg, self.model, self.device, self.progress = objective.cfg, model, model.frequencies.device, progress
        self.is_sampled = n_skipped_logits(self.cfg, model.config) > 0
        self.val_loss_name = val_loss_name(objective.data)
        self.logged_tokens, self.logged_seconds = progress.tokens, progress.seconds
        peak = (self.cfg.peak_tflops or 0) * 1e12 or peak_flops(self.device, precision)
        self.peak_tokens_per_s = peak and peak * world_size() / flops_per_token(self.cfg, objective.meta_model)

        # Drop the rows after the checkpoint, since those steps are about to run again.
        self.path = Path(self.cfg.out_dir) / "metrics.jsonl"
        rows = read_metrics(self.path) if progress.step and rank() == 0 and self.path.exists() else []
        rows = [row for row in rows if row["step"] <= progress.step]
        if rank() == 0:
            write_file(self.path, "".join(json.dumps(row) + "\n" for row in rows).encode())
        self.val_losses = [row.get("val_sample_loss", row["val_loss"]) for row in rows if "val_loss" in row]
        self.recent_rows: deque[dict[str, Any]] = deque(maxlen=3)

    def __enter__(self) -> Self:
        self.bar = tqdm(
            total=self.cfg.max_steps,
            initial=self.progress.step,
            bar_format="{percentage:3.0f}%|{bar:20}| {n}/{total} [{elapsed}, {remaining} left{postfix}]",
            mininterval=0.2 if sys.stderr.isatty() else 30,
            disable=rank() != 0,
        )
        self.trackers = Trackers(self.cfg, self.progress.step)
        return self

    def __exit__(self, *exception: Any) -> None:
        self.bar.close()
        self.trackers.close()

    def show_step(self) -> None:
        self.bar.total = round(self.progress.step / self.progress.done)  # with a time budget, this is an estimate
        self.bar.update()

    @torch.profiler.record_function("logging")
    def read_losses(self, sums: dict[str, Tensor], counts: Counts, scaler: torch.amp.GradScaler) -> dict[str, Any]:
        """This step's mean losses over all ranks. Raises an error if the run has diverged."""
        means = means_over_ranks(sums, counts)
        for name, mean in means.items():
            if name.endswith("loss") and not math.isfinite(mean or 0):
                raise diverged(f"the {name}", self.progress.step)
        if scaler.get_scale() < 1:  # fp16's scaler halves the scale at each overflow, and that did not help
            raise diverged("the gradient, at any loss scale,", self.progress.step)
        return means

    def log_training(self, losses: dict[str, Any], grad_norm: Tensor, optimizer: Optimizer, lr_factor: float) -> None:
        step, tokens, seconds = self.progress.step, self.progress.tokens, self.progress.seconds
        speed = (tokens - self.logged_tokens) / (seconds - self.logged_seconds)
        self.bar.set_postfix_str(
            f"{'sampled ' * self.is_sampled}loss {losses['loss']:.3f}, {speed:,.0f} tokens/s", False
        )
        row = {"step": step, "tokens": tokens, **losses, "tokens_per_s": speed}
        row["lr"] = self.cfg.lr * optimizer.lr_scale * lr_factor
        row["lrs"] = {group["kind"]: group["lr"] for group in optimizer.param_groups}
        norm = whole(grad_norm).cpu().item()
        row["grad_norm"] = norm if math.isfinite(norm) else None  # None for a step that fp16's scaler skipped
        row |= {"seconds": seconds, **memory_use(self.device)}
        if self.is_sampled:  # the loss is then over these few tokens, and is lower than the full softmax's
            row["sampled_softmax"] = self.cfg.sampled_softmax
        if self.cfg.capacity_factor:
            row["capacity_factor"] = capacity_factor(self.model)
        if self.peak_tokens_per_s:
            row["mfu"] = row["tokens_per_s"] / self.peak_tokens_per_s
        self.write(row)
        self.recent_rows.append(row)
        self.logged_tokens, self.logged_seconds = tokens, seconds
        warn_about_routers(self.model.config, self.recent_rows)

    def log_validation(self, row: dict[str, Any]) -> float:
        """Returns the loss that can be compared with the run's earlier ones."""
        if not math.isfinite(row["val_loss"]):
            raise diverged("the validation loss", self.progress.step)
        self.val_losses.append(row.get("val_sample_loss", row["val_loss"]))
        self.write({"step": self.progress.step, **row})
        say(f"step {self.progress.step}: validation {'sample: ' * row.get('is_sample', False)}{describe(row, 'val_')}")
        for source, scores in row.get("val_sources", {}).items():
            say(f"  {source}: {describe(scores, '')}")
        warn_about_rising_loss(self.val_losses, self.val_loss_name)
        return self.val_losses[-1]

    def log_tasks(self, scores: dict[str, float]) -> None:
        if scores:
            self.write({"step": self.progress.step, "tasks": scores})
            say(f"step {self.progress.step}: " + ", ".join(f"{name} {score:.3f}" for name, score in scores.items()))

    def report_stop(self, reason: str) -> None:
        self.bar.close()
        say(f"stopped by {reason} and saved at step {self.progress.step} of {self.bar.total}.")
        say("Run the same command again to resume.")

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
