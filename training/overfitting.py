"""Warnings of a run that reads its text too often: before it starts, as it goes, and at its end."""

import math
from pathlib import Path

from common.errors import say
from common.model_folder import best_checkpoint, checkpoint_path
from config import Config
from data import Dataset
from training.checkpoint import Progress

MANY_EPOCHS = 4  # up to about here, a repeated token is worth nearly a fresh one


def warn_of_many_epochs(data: Dataset) -> None:
    for folder, epochs in zip(data.folders, data.epochs(), strict=True):
        warn_of_epochs(data.cfg, folder.path, epochs)


def warn_of_epochs(cfg: Config, source: object, epochs: float) -> None:
    is_planned = cfg.plans and not cfg.flags & {"epochs", "max_steps"}  # and then regularised to match
    if round(epochs, 1) > MANY_EPOCHS and not is_planned:
        say(
            f"warning: this run reads {source} {epochs:,.1f} times, and may learn it by heart. "
            f"Give more text or --epochs={MANY_EPOCHS}, or watch the validation loss."
        )


def warn_of_rising_loss(losses: list[float]) -> None:
    """At the second rise in a row, and not again until it has fallen."""
    rises = [before < after for before, after in zip(losses[-4:], losses[-4:][1:], strict=False)]
    if rises[-2:] == [True, True] and rises != [True] * 3:
        say(
            f"warning: the validation loss keeps rising, from {losses[-3]:.3f} to {losses[-1]:.3f}. "
            "The model is overfitting, or its rate is too high."
        )


def name_the_best(cfg: Config, progress: Progress, vocab_size: int) -> None:
    out_dir = Path(cfg.out_dir)
    if progress.val_loss is None:  # a stopped run whose max_steps was lowered to where it stood
        return
    if progress.val_loss > 1.05 * math.log(vocab_size):
        say(f"warning: the last validation loss is worse than guessing, which scores {math.log(vocab_size):.3f}")
    if not progress.is_best and (best := best_checkpoint(out_dir)) not in (
        None,
        checkpoint_path(out_dir, progress.step),
    ):
        say(
            f"warning: the last step is not the best. {best} has a validation loss of {progress.best_val_loss:.3f}, "
            f"against {progress.val_loss:.3f}. It opens as {out_dir / 'best'}."
        )
