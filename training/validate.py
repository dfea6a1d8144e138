"""Loss, perplexity and bits per byte on the validation split."""

import math
import operator
from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from data import Dataset
from model import Objective, Sums
from runtime.ranks import Runtime
from runtime.xla import to_host
from tokens.windows import Windows
from training.checkpoint import Progress
from training.feed import add_sums, feed


def validate(
    objective: Objective, data: Dataset, batch_size: int, runtime: Runtime, max_tokens: int | None
) -> dict[str, Any]:
    """An evaluation row of metrics.jsonl. A mixture's figures are weighted as its training is."""
    sources = {
        str(windows.folder.path): score(objective, windows, batch_size, runtime, max_tokens) for windows in data.val
    }
    row: dict[str, Any] = {}
    for name in next(iter(sources.values())):
        values = [scores.get(name) for scores in sources.values()]
        weights = [1] * len(values) if name.endswith("count") else data.shares
        row[f"val_{name}"] = None if None in values else sum(map(operator.mul, weights, values))
    row.setdefault("val_bits_per_byte", None)
    row["val_perplexity"] = math.exp(min(row["val_loss"], 700))
    return row | ({"val_sources": sources} if len(sources) > 1 else {})


def evaluation_at(
    progress: Progress, objective: Objective, data: Dataset, batch_size: int, runtime: Runtime
) -> dict[str, Any]:
    """The last step is scored on everything, and also on the sample of the earlier ones, to be compared with them."""
    cfg, scored = objective.cfg, partial(validate, objective, data, batch_size, runtime)
    if progress.step < cfg.max_steps or not cfg.eval_tokens:
        return scored(cfg.eval_tokens)
    row = scored(None)
    if progress.best_val_loss or cfg.init_from:
        sample = row if all(windows.n_tokens <= cfg.eval_tokens for windows in data.val) else scored(cfg.eval_tokens)
        row |= {f"val_sample_{key}": sample[f"val_{key}"] for key in ("loss", "sources") if f"val_{key}" in sample}
    return row


@torch.no_grad()
def score(
    objective: Objective, windows: Windows, batch_size: int, runtime: Runtime, max_tokens: int | None
) -> dict[str, float]:
    """Mean losses over every window, or over evenly spaced ones that hold about `max_tokens`."""
    n_chosen = min(windows.count, math.ceil(max_tokens / windows.seq_len)) if max_tokens else windows.count
    chosen = np.arange(n_chosen) * windows.count // n_chosen
    stride = 16 * batch_size * runtime.world_size
    groups = (chosen[start : start + stride] for start in range(0, n_chosen, stride))
    totals: Sums = {}
    counts: Counter[str] = Counter()
    objective.eval()
    # Only on a GPU does a second compilation save more than it costs.
    with (
        runtime.autocast(),
        nullcontext() if runtime.device.type == "cuda" else torch.compiler.set_stance("force_eager"),
    ):
        for batches, group_counts in feed(windows.read, groups, batch_size, objective, runtime):
            counts.update(group_counts)
            for batch in batches:
                add_sums(totals, to_host(objective(batch)))
    objective.train()
    scores = runtime.means(totals, dict(counts))
    if objective.cfg.denoises or windows.folder.is_chat:  # its loss is no code length of the text
        return scores | {name.replace("accuracy", "count"): int(counts[name]) for name in scores if "accuracy" in name}
    split = windows.folder.meta["val"]
    return scores | {"bits_per_byte": scores["loss"] / math.log(2) * (split["tokens"] - 1) / max(split["bytes"], 1)}
