"""Measure the model during a run: its loss on the validation split, its accuracy on eval_tasks, and a sample.

Every rank calls these functions.
"""

import io
import math
import operator
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import Config
from data import Batch, Dataset, Windows, load_batches
from nanospark.common.errors import diverged, say
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.devices.device import autocast, inference_dtype, to_host
from nanospark.devices.distributed import means_over_ranks, on_rank0, rank, world_size
from nanospark.training.clock import Progress
from nanospark.training.run_folder import RunFolder


def evaluate(model: Any, data: Dataset, progress: Progress) -> dict[str, Any]:
    """A row of metrics.jsonl. Earlier steps are scored on a sample of eval_tokens, and the last step on everything."""
    cfg, is_last = data.cfg, progress.done == 1
    with nullcontext() if cfg.compile_validation else torch.compiler.set_stance("force_eager"):
        if data.samples_validation and not is_last:
            row = validate(model, data, cfg.eval_tokens) | {"is_sample": True}
        else:
            row = validate(model, data, None)
        if is_last and cfg.eval_tokens and (progress.best_val_loss or cfg.init_from):  # to compare with earlier steps
            sample = validate(model, data, cfg.eval_tokens) if data.samples_validation else row
            row |= {f"val_sample_{key}": sample[f"val_{key}"] for key in ("loss", "sources") if f"val_{key}" in sample}
    if not math.isfinite(row["val_loss"]):
        raise diverged("the validation loss", progress.step)
    return row


def comparable_loss(row: dict[str, Any]) -> float:
    """The loss by which a run's evaluations are compared."""
    return row.get("val_sample_loss", row["val_loss"])


def validate(model: Any, data: Dataset, max_tokens: int | None) -> dict[str, Any]:
    """The folders of a mixture are weighted as they are in training."""
    cfg, device = data.cfg, model.frequencies.device

    def losses_of(batch: Batch) -> dict[str, Tensor]:
        with autocast(device, cfg.precision):
            return model(**batch)

    sources = {}
    model.eval()
    for windows in data.val:
        scores, _ = mean_losses(losses_of, data, windows, cfg.micro_batch, device, max_tokens)
        if windows.scores_all_text:
            split = windows.folder.meta["val"]
            scores["bits_per_byte"] = scores["loss"] / math.log(2) * (split["tokens"] - 1) / max(split["bytes"], 1)
        sources[str(windows.folder.path)] = scores
    model.train()

    row: dict[str, Any] = {}
    for name in next(iter(sources.values())):
        values: list[Any] = [scores.get(name) for scores in sources.values()]
        weights = [1] * len(values) if name.endswith("count") else data.shares
        row[f"val_{name}"] = None if None in values else sum(map(operator.mul, weights, values))
    row.setdefault("val_bits_per_byte", None)
    row["val_perplexity"] = math.exp(min(row["val_loss"], 700))
    return row | ({"val_sources": sources} if len(sources) > 1 else {})


@torch.no_grad()
def mean_losses(
    losses_of: Callable[[Batch], dict[str, Tensor]],
    data: Dataset,
    windows: Windows,
    batch_size: int,
    device: torch.device,
    max_tokens: int | None = None,
) -> tuple[dict[str, Any], int]:
    """Over all windows, or evenly spaced ones that add up to about `max_tokens`. Also returns the number of targets.

    score.py calls this too.
    """
    n_chosen = min(windows.count, math.ceil(max_tokens / windows.seq_len)) if max_tokens else windows.count
    chosen = np.arange(n_chosen) * windows.count // n_chosen
    stride = 16 * batch_size * world_size()
    groups = (chosen[start : start + stride] for start in range(0, n_chosen, stride))
    totals: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for batches, group_counts in load_batches(data, windows.read, groups, batch_size, device):
        counts.update(group_counts)
        for batch in batches:
            totals = {name: totals.get(name, 0) + value for name, value in to_host(losses_of(batch)).items()}
    scores = means_over_ranks(totals, dict(counts))
    scores |= {name.replace("accuracy", "count"): int(counts[name]) for name in scores if "accuracy" in name}
    return scores, int(counts.get("loss", counts["tokens"]))


def open_tasks(cfg: Config) -> list[Any]:
    if not cfg.eval_tasks:
        return []
    from nanospark.inference.tasks.scores import tasks_of_run

    return tasks_of_run(cfg.eval_tasks, cfg.eval_task_items, cfg.objective)


def score_and_sample(model: Any, run: RunFolder, should_sample: bool = True) -> dict[str, float]:
    """Each of eval_tasks' accuracy, and their centered mean. Rank 0 does the work."""
    cfg, device = run.cfg, model.frequencies.device
    should_sample = should_sample and cfg.sample_tokens > 0
    if not (cfg.eval_tasks or should_sample):
        return {}
    from generate import load, print_samples

    def measure(model: Any, tokenizer: Tokenizer) -> dict[str, float]:
        if should_sample:
            options: dict[str, Any] = {"temperature": 0.7, "cuda_graphs": False}
            with redirect_stdout(io.StringIO()) as sample:  # stdout gets only the finished model's sample
                print_samples(model, tokenizer, [cfg.sample_prompt], cfg.sample_tokens, **options)
            say(f"sample: {sample.getvalue()}")
        if not cfg.eval_tasks:
            return {}
        from nanospark.inference.tasks.scores import accuracies

        return accuracies(model, tokenizer, open_tasks(cfg))

    if run.objective.trains_as_saved and not cfg.fsdp and device.type != "xla":
        # Compiled code is for the training batch's shape, and the other ranks take no part, so we run eagerly.
        with torch.compiler.set_stance("force_eager"), autocast(device, cfg.precision):
            scores = on_rank0(lambda: measure(model.eval(), run.tokenizer))
        model.train()
        return scores

    # A sharded model can't run on one rank, XLA would recompile for every length, and a denoiser trains in another
    # form than it is used in. So we save these, and open them as sample.py would.
    folder = run.write_model(model, run.path / "scored", is_final=True)
    device = sampling_device(device)

    def measure_saved() -> dict[str, float]:
        try:
            return measure(*load(folder, device, inference_dtype(device)))
        except torch.OutOfMemoryError:
            say("warning: skipping the tasks and the sample, because a whole copy of the model does not fit in memory")
            return {}
        finally:
            shutil.rmtree(folder)

    return on_rank0(measure_saved)


def print_final_sample(cfg: Config, device: torch.device) -> None:
    if cfg.sample_tokens and rank() == 0:
        from generate import load, print_samples

        model, tokenizer = load(Path(cfg.out_dir) / "final", sampling_device(device))
        print_samples(model, tokenizer, [cfg.sample_prompt], cfg.sample_tokens, temperature=0.7)


def sampling_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "xla" else device  # XLA would recompile for every length
