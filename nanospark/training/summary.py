"""What a run prints besides its log: a description before the first step, and a verdict after the last."""

import math
from pathlib import Path
from typing import Any

import torch

from config import Config
from data import Dataset
from nanospark.common.errors import say
from nanospark.common.model_folder import best_checkpoint, checkpoint_path
from nanospark.common.storage import read_metrics
from nanospark.devices.device import (
    describe_precision,
    device_name,
)
from nanospark.devices.distributed import world_size
from nanospark.token_files.data_folder import say_warnings
from nanospark.training.clock import Progress
from nanospark.training.estimates import MANY_EPOCHS, count_parameters
from optim import Optimizer, peak_factor


def announce(cfg: Config, model: Any, optimizer: Optimizer, data: Dataset, device: torch.device) -> None:
    say(f"model: {describe_model(cfg, model)}")
    say(f"device: {world_size()} x {device_name(device)}, {describe_precision(cfg.precision)}")
    say(f"steps: {describe_steps(cfg, world_size())}")
    say(f"data: {describe_epochs(data)}")
    peak = peak_factor(cfg)
    rates = [f"{group['kind']} {group['peak_lr'] * peak:g}" for group in optimizer.param_groups]
    say(f"peak learning rates: {', '.join(rates)}")
    warn_about_data(data)


def warn_about_data(data: Dataset) -> None:
    for folder, epochs in zip(data.folders, data.epochs(data.cfg.max_steps), strict=True):
        say_warnings(folder.meta.get("report", {}), f"{folder.path}: ")
        warn_about_epochs(data.cfg, folder.path, epochs)
    for line in data.describe():
        say(line)


def describe_model(cfg: Config, model: Any) -> str:
    config, (total, trainable, active) = model.config, count_parameters(model)
    if cfg.lora_rank:
        lora = f"LoRA of rank {cfg.lora_rank}, and {config.n_new_tokens:,} rows for new tokens"
        return f"{total:,} parameters, {trainable:,} trainable: {lora}"
    if not config.n_experts:
        return f"{total:,} parameters"
    experts = f"{config.n_experts} experts, {config.experts_per_token} per token"
    return f"{total:,} parameters, {trainable:,} trainable, {active:,} active ({active / total:.1%}); {experts}"


def describe_steps(cfg: Config, n_ranks: int) -> str:
    n_micro_batches = math.ceil(cfg.batch_size / n_ranks / cfg.micro_batch)
    batch = f"{cfg.batch_size} x {cfg.seq_len} tokens"
    return f"{cfg.max_steps:,} of {batch}, in {n_micro_batches} micro-batch(es) of {cfg.micro_batch} on each rank"


def describe_epochs(data: Dataset) -> str:
    return ", ".join(
        f"{n:.3g} epochs of {folder.path}"
        for folder, n in zip(data.folders, data.epochs(data.cfg.max_steps), strict=True)
    )


def warn_about_epochs(cfg: Config, source: object, epochs: float) -> None:
    if round(epochs, 1) > MANY_EPOCHS and not cfg.is_model_planned:  # a plan adds weight decay to match
        say(
            f"warning: this run reads {source} {epochs:,.1f} times, and may memorise it. "
            f"Give more text or --epochs={MANY_EPOCHS}, or watch the validation loss."
        )


def val_loss_name(data: Dataset) -> str:
    """What to call the loss by which a run's steps are compared."""
    return "loss on the validation sample" if data.samples_validation else "validation loss"


def report_last_loss(out_dir: Path, progress: Progress, vocab_size: int, name: str) -> None:
    loss = progress.val_loss
    if loss is None:  # a stopped run whose max_steps was lowered to its current step
        return
    if loss > 1.05 * math.log(vocab_size):
        say(f"warning: the last {name} is worse than guessing, which scores {math.log(vocab_size):.3f}")
    best = best_checkpoint(out_dir)
    if loss != progress.best_val_loss and best not in (None, checkpoint_path(out_dir, progress.step)):
        say(
            f"warning: the last step is not the best. {best} has a {name} of {progress.best_val_loss:.3f}, "
            f"against {loss:.3f}. It opens as {out_dir / 'best'}."
        )


def report_gains(data: Dataset, step: int, is_unseen: list[bool]) -> None:
    """Compare each data folder's validation loss before and after fine-tuning, on the same windows.

    `is_unseen` says for each folder whether the base has not trained on that text.
    """
    rows = {row["step"]: row for row in read_metrics(Path(data.cfg.out_dir) / "metrics.jsonl") if "val_loss" in row}
    if 0 not in rows or step not in rows:
        return

    def losses(row: dict[str, Any]) -> list[float]:
        prefix = "val_sample_" if "val_sample_loss" in row else "val_"
        return [scores["loss"] for scores in row.get(f"{prefix}sources", {}).values()] or [row[f"{prefix}loss"]]

    cfg, first, last = data.cfg, losses(rows[0]), losses(rows[step])
    for folder, before, after, is_fair in zip(data.folders, first, last, is_unseen, strict=True):
        change = f"{'gained' if after <= before else 'lost'} {abs(after - before) / max(before, 1e-9):.1%}"
        change = change if is_fair else "no fair measure"
        say(f"{change} on {folder.meta['corpus']}: the {val_loss_name(data)} went from {before:.3f} to {after:.3f}")
    if last[0] > first[0]:
        key = "muon_lr" if cfg.optimizer == "muon" else "lr"
        say(
            f"warning: this run ended worse than it began, so {cfg.init_from} is the better model on this text. "
            f"Train again in another --out_dir, with a lower rate, such as --{key}={getattr(cfg, key) / 10:.2g}."
        )
    if len(data.folders) == 1:
        say("other text was not measured, and may be forgotten. --keep_corpus mixes some in, and measures it.")
