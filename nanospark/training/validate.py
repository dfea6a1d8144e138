"""Loss, perplexity and bits per byte on the validation split. Every rank takes part."""

import math
import operator
from collections import Counter
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from data import Dataset, Windows, load_batches
from nanospark.devices import xla
from nanospark.devices.device import DTYPES
from nanospark.devices.distributed import means_over_ranks, world_size
from nanospark.objectives.causal import Objective
from nanospark.training.progress import Progress


def validation_row(objective: Objective, model: Any, progress: Progress, precision: str) -> Any:
    """A row of metrics.jsonl."""
    with nullcontext() if objective.cfg.compile_validation else torch.compiler.set_stance("force_eager"):
        return validate_at(progress, model, objective.data, objective.cfg.micro_batch, precision)


def validate_at(progress: Progress, model: Any, data: Dataset, batch_size: int, precision: str) -> dict[str, Any]:
    """Earlier steps are scored on a sample of eval_tokens, and the last step on everything."""
    cfg = data.cfg
    if progress.done < 1 and data.samples_validation:
        return validate(model, data, batch_size, precision, cfg.eval_tokens) | {"is_sample": True}
    row = validate(model, data, batch_size, precision, None)
    # To compare with earlier steps, also score their sample.
    if progress.done == 1 and cfg.eval_tokens and (progress.best_val_loss or cfg.init_from):
        sample = validate(model, data, batch_size, precision, cfg.eval_tokens) if data.samples_validation else row
        row |= {f"val_sample_{key}": sample[f"val_{key}"] for key in ("loss", "sources") if f"val_{key}" in sample}
    return row


def validate(model: Any, data: Dataset, batch_size: int, precision: str, max_tokens: int | None) -> dict[str, Any]:
    """The folders of a mixture are weighted as they are in training."""
    sources = {str(each.folder.path): score(model, data, each, batch_size, precision, max_tokens) for each in data.val}
    row: dict[str, Any] = {}
    for name in next(iter(sources.values())):
        values = [scores.get(name) for scores in sources.values()]
        weights = [1] * len(values) if name.endswith("count") else data.shares
        row[f"val_{name}"] = None if None in values else sum(map(operator.mul, weights, values))
    row.setdefault("val_bits_per_byte", None)
    row["val_perplexity"] = math.exp(min(row["val_loss"], 700))
    return row | ({"val_sources": sources} if len(sources) > 1 else {})


@torch.no_grad()
def score(
    model: Any, data: Dataset, windows: Windows, batch_size: int, precision: str, max_tokens: int | None
) -> dict[str, float]:
    """Mean losses over all windows, or over evenly spaced windows that add up to about `max_tokens`."""
    n_chosen = min(windows.count, math.ceil(max_tokens / windows.seq_len)) if max_tokens else windows.count
    chosen, device = np.arange(n_chosen) * windows.count // n_chosen, model.frequencies.device
    stride = 16 * batch_size * world_size()
    groups = (chosen[start : start + stride] for start in range(0, n_chosen, stride))
    totals: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    model.eval()
    for batches, group_counts in load_batches(data, windows.read, groups, batch_size, device):
        counts.update(group_counts)
        for batch in batches:
            with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
                sums = xla.to_host(model(**batch))
            totals = {name: totals.get(name, 0) + value for name, value in sums.items()}
    model.train()
    scores = means_over_ranks(totals, dict(counts))
    scores |= {name.replace("accuracy", "count"): int(counts[name]) for name in scores if "accuracy" in name}
    if windows.scores_all_text:
        split = windows.folder.meta["val"]
        scores["bits_per_byte"] = scores["loss"] / math.log(2) * (split["tokens"] - 1) / max(split["bytes"], 1)
    return scores
