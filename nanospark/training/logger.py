"""Write a run's rows to metrics.jsonl and the progress bar, and warn if they look wrong. Only rank 0 writes."""

import json
import math
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from tqdm import tqdm

from config import Config
from data import Dataset
from model import ModelConfig
from moe import capacity_factor
from nanospark.common.errors import say
from nanospark.common.storage import read_metrics, write_file
from nanospark.devices.device import memory_use
from nanospark.devices.distributed import rank
from nanospark.objectives.causal import n_skipped_logits
from nanospark.training.clock import Progress
from nanospark.training.summary import val_loss_name
from nanospark.training.validate import comparable_loss
from optim import Optimizer, whole


class Logger:
    def __init__(self, cfg: Config, data: Dataset, first_step: int) -> None:
        self.cfg, self.first_step = cfg, first_step
        self.val_loss_name = val_loss_name(data)
        self.is_sampled = n_skipped_logits(cfg, cfg.model_config) > 0

        # Drop the rows after the checkpoint, since those steps are about to run again.
        self.path = Path(cfg.out_dir) / "metrics.jsonl"
        rows = read_metrics(self.path) if first_step and rank() == 0 and self.path.exists() else []
        rows = [row for row in rows if row["step"] <= first_step]
        if rank() == 0:
            write_file(self.path, "".join(json.dumps(row) + "\n" for row in rows).encode())
        self.val_losses = [comparable_loss(row) for row in rows if "val_loss" in row]
        self.recent_rows: deque[dict[str, Any]] = deque(maxlen=3)

    def __enter__(self) -> Self:
        self.bar = tqdm(
            total=self.cfg.max_steps,
            initial=self.first_step,
            bar_format="{percentage:3.0f}%|{bar:20}| {n}/{total} [{elapsed}, {remaining} left{postfix}]",
            mininterval=0.2 if sys.stderr.isatty() else 30,
            disable=rank() != 0,
        )
        self.trackers = None
        if (self.cfg.tensorboard or self.cfg.wandb) and rank() == 0:
            from nanospark.training.trackers import Trackers

            self.trackers = Trackers(self.cfg, self.first_step)
        return self

    def __exit__(self, *exception: Any) -> None:
        self.bar.close()
        if self.trackers:
            self.trackers.close()

    def show_progress(self, progress: Progress) -> None:
        self.bar.total = round(progress.step / progress.done)  # with a time budget, this is an estimate
        self.bar.update()

    def training(self, progress: Progress, measured: dict[str, Any]) -> None:
        row = {"step": progress.step, "tokens": progress.tokens, **measured}
        if self.is_sampled:  # the loss is then over these few tokens, and is lower than the full softmax's
            row["sampled_softmax"] = self.cfg.sampled_softmax
        if self.cfg.peak_tokens_per_s:
            row["mfu"] = row["tokens_per_s"] / self.cfg.peak_tokens_per_s
        self.write(row)
        name = "sampled loss" if self.is_sampled else "loss"
        self.bar.set_postfix_str(f"{name} {row['loss']:.3f}, {row['tokens_per_s']:,.0f} tokens/s", refresh=False)
        self.recent_rows.append(row)
        warn_about_routers(self.cfg.model_config, self.recent_rows)

    def validation(self, step: int, scores: dict[str, Any]) -> None:
        self.write({"step": step, **scores})
        name = "validation sample:" if scores.get("is_sample") else "validation"
        say(f"step {step}: {name} {describe_scores(scores, 'val_')}")
        for source, of_source in scores.get("val_sources", {}).items():
            say(f"  {source}: {describe_scores(of_source, '')}")
        self.val_losses.append(comparable_loss(scores))
        warn_about_rising_loss(self.val_losses, self.val_loss_name)

    def tasks(self, step: int, scores: dict[str, float]) -> None:
        if scores:
            self.write({"step": step, "tasks": scores})
            say(f"step {step}: " + ", ".join(f"{name} {score:.3f}" for name, score in scores.items()))

    def stopped(self, step: int, reason: str) -> None:
        self.bar.close()
        say(f"stopped by {reason} and saved at step {step} of {self.bar.total}.")
        say("Run the same command again to resume.")

    def write(self, row: dict[str, Any]) -> None:
        if rank() == 0:
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        if self.trackers:
            self.trackers.log(row)


def step_statistics(model: Any, optimizer: Optimizer, lr_share: float, grad_norm: Tensor) -> dict[str, Any]:
    """What a row of the log has besides the losses and the speed."""
    cfg, norm = optimizer.cfg, whole(grad_norm).cpu().item()
    row = {
        "lr": cfg.lr * optimizer.lr_scale * lr_share,
        "lrs": {group["kind"]: group["lr"] for group in optimizer.param_groups},
        "grad_norm": norm if math.isfinite(norm) else None,  # None for a step that fp16's scaler skipped
        **memory_use(model.frequencies.device),
    }
    return row | {"capacity_factor": capacity_factor(model)} if cfg.capacity_factor else row


def describe_scores(scores: dict[str, Any], prefix: str) -> str:
    def phrase(name: str, value: float) -> str:
        count = f" of {scores[name.replace('accuracy', 'count')]:,}" if name.endswith("accuracy") else ""
        return f"{name.removeprefix(prefix).replace('_', ' ')} {value:{'.4f' if value < 100 else '.4g'}}{count}"

    return ", ".join(phrase(name, value) for name, value in scores.items() if isinstance(value, float))


def warn_about_rising_loss(losses: list[float], name: str) -> None:
    """Warn at the second rise in a row, and not again until the loss has fallen."""
    rises = [before < after for before, after in zip(losses[-4:], losses[-4:][1:], strict=False)]
    if rises[-2:] == [True, True] and rises != [True] * 3:
        say(
            f"warning: the {name} keeps rising, from {losses[-3]:.3f} to {losses[-1]:.3f}. "
            "The model is overfitting, or its learning rate is too high."
        )


def warn_about_routers(config: ModelConfig, rows: Sequence[dict[str, Any]]) -> None:
    """Warn if a router collapses. This reads only the last logged rows, not the GPU."""
    n_experts, k = config.n_experts, config.experts_per_token
    for index, layer in enumerate(filter(config.has_experts, range(config.n_layers))):
        # The exponential of the load's entropy is the effective number of experts in use, from k to n_experts.
        in_use = [math.exp(-sum(p * math.log(p) for p in each["expert_load"][index] if p)) for each in rows]
        collapsed = [False] + [k < n_experts and n < k + (n_experts - k) / 4 for n in in_use]
        if collapsed[-3:] == [False, True, True]:
            say(
                f"warning: the router of layer {layer} is collapsing: "
                f"it uses {in_use[-1]:.1f} of {n_experts} experts. Raise --balance_coef."
            )
