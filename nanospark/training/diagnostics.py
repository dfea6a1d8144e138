"""What the logged numbers say about a run: divergence, overfitting, collapsing routers, and what fine-tuning gained."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from config import Config
from data import Dataset
from model import ModelConfig
from nanospark.common.errors import Diverged, say
from nanospark.common.model_folder import best_checkpoint, checkpoint_path
from nanospark.common.storage import read_metrics
from nanospark.training.plan_rules import MANY_EPOCHS
from nanospark.training.progress import Progress


def diverged(what: str, step: int) -> Diverged:
    return Diverged(
        f"{what} is not finite at step {step}, so the run stops. Its checkpoints are intact.\n"
        "Run again with a lower --lr (or --muon_lr) to continue from the last one."
    )


def warn_about_epochs(cfg: Config, source: object, epochs: float) -> None:
    if round(epochs, 1) > MANY_EPOCHS and not (cfg.plans and cfg.plans_model):  # a plan adds weight decay to match
        say(
            f"warning: this run reads {source} {epochs:,.1f} times, and may memorise it. "
            f"Give more text or --epochs={MANY_EPOCHS}, or watch the validation loss."
        )


def val_loss_name(data: Dataset) -> str:
    """What to call the loss by which a run's steps are compared."""
    return "loss on the validation sample" if data.samples_validation else "validation loss"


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


def report_last_loss(out_dir: Path, progress: Progress, vocab_size: int, name: str) -> None:
    if (loss := progress.val_loss) is None:  # a stopped run whose max_steps was lowered to its current step
        return
    if loss > 1.05 * math.log(vocab_size):
        say(f"warning: the last {name} is worse than guessing, which scores {math.log(vocab_size):.3f}")
    best = best_checkpoint(out_dir)
    if loss != progress.best_val_loss and best not in (None, checkpoint_path(out_dir, progress.step)):
        say(
            f"warning: the last step is not the best. {best} has a {name} of {progress.best_val_loss:.3f}, "
            f"against {loss:.3f}. It opens as {out_dir / 'best'}."
        )


def report_gains(data: Dataset, step: int) -> None:
    """Compare each data folder's validation loss before and after fine-tuning, on the same windows."""
    rows = {row["step"]: row for row in read_metrics(Path(data.cfg.out_dir) / "metrics.jsonl") if "val_loss" in row}
    if 0 not in rows or step not in rows:
        return

    def losses(row: dict[str, Any]) -> list[float]:
        prefix = "val_sample_" if "val_sample_loss" in row else "val_"
        return [scores["loss"] for scores in row.get(f"{prefix}sources", {}).values()] or [row[f"{prefix}loss"]]

    for folder, before, after in zip(data.folders, losses(rows[0]), losses(rows[step]), strict=True):
        change = f"{'gained' if after <= before else 'lost'} {abs(after - before) / max(before, 1e-9):.1%}"
        say(f"{change} on {folder.meta['corpus']}: the {val_loss_name(data)} went from {before:.3f} to {after:.3f}")
    if len(data.folders) == 1:
        say("other text was not measured, and may be forgotten. --keep_corpus mixes some in, and measures it.")
