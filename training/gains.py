"""What a run from a pretrained model gained on each source of its data, and what it lost."""

from pathlib import Path
from typing import Any

from common.errors import say
from common.storage import read_metrics
from data import Dataset


def losses_in(row: dict[str, Any], prefix: str) -> list[float]:
    return [scores["loss"] for scores in row.get(f"{prefix}sources", {}).values()] or [row[f"{prefix}loss"]]


def say_gains(data: Dataset, step: int) -> None:
    """Both ends are scored on the same windows, so a loss and its bits per byte change by the same share."""
    rows = {row["step"]: row for row in read_metrics(Path(data.cfg.out_dir) / "metrics.jsonl") if "val_loss" in row}
    if 0 not in rows or step not in rows:
        return
    ends = (
        losses_in(rows[0], "val_"),
        losses_in(rows[step], "val_sample_" if "val_sample_loss" in rows[step] else "val_"),
    )
    for folder, before, after in zip(data.folders, *ends, strict=True):
        change = f"{'gained' if after <= before else 'lost'} {abs(after - before) / max(before, 1e-9):.1%}"
        say(f"{change} on {folder.meta['corpus']}: the validation loss went from {before:.3f} to {after:.3f}")
    if len(data.folders) == 1:
        say("other text was not measured, and may be forgotten. --keep_corpus mixes some in, and measures it.")
