"""Compare finished denoising runs with baselines that ignore the context, on the same validation targets.

    python -m benchmarks.denoising out/bert_small out/t5_small

The baseline for the loss knows each token's frequency in train.bin and, for an encoder, the input token at the
target's position. Only tokens of the text count, because sentinels and EOS are too easy.
The baseline for ELECTRA's detection knows how often each token was a replacement in training batches.
The baseline for sentence order knows each segment's first and last token, and how often those occur in swapped rows.
A second one ("by overlap") shows how much there is to learn: it picks the order in which neighbouring sentences
share more rare tokens.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.common import print_table, rows_of
from config import Config
from data import Batch, Dataset, split_over_ranks
from lora import trainable
from nanospark.common.model_folder import TRAINED, checkpoints_in
from nanospark.common.storage import read_json
from nanospark.model_files.tensor_files import read_tensors
from nanospark.model_files.weights import fill
from nanospark.objectives.causal import Objective
from nanospark.objectives.choose import objective_for
from nanospark.training.estimates import choose_micro_batch
from train import build_model

CPU, BATCH_SIZE = torch.device("cpu"), 32
BASELINE_ROWS = 16_384  # the baselines for detection and sentence order are fitted to this many training rows
COMMON_NATS = 5  # a token that is less surprising than this is too common for its repetition to mean anything
PRIOR = 20  # smoothing: each token's count starts with this many occurrences at the overall rate


def batches(data: Dataset, read: Any, count: int) -> Iterator[Batch]:
    for start in range(0, count, BATCH_SIZE):
        yield data.make_batch(read(np.arange(start, min(start + BATCH_SIZE, count))))


def baseline_probabilities(batch: Batch, is_text: np.ndarray, frequency: np.ndarray, data: Any) -> np.ndarray:
    targets = batch["targets"].numpy()[is_text]
    if data.cfg.has_decoder:
        return frequency[targets]
    # An unmasked input is the target itself or, with equal probability, a uniformly random token.
    shown, even = batch["inputs"].gather(1, batch["places"]).numpy()[is_text], 1 / len(data.vocabulary.ordinary)
    given_shown = frequency[targets] * ((shown == targets) + even) / (frequency[shown] + even)
    return np.where(shown == data.vocabulary.ids["mask"], frequency[targets], given_shown)


def token_counts(data: Dataset) -> np.ndarray:
    """(V,) each token's count in train.bin, plus one so that none is zero."""
    folder = data.folders[0]
    return np.bincount(np.fromfile(folder.path / "train.bin", folder.dtype), minlength=data.tokenizer.vocab_size) + 1


def token_losses(model: Any, data: Any) -> tuple[float, float]:
    """The mean validation loss of the model and of the baseline, on the targets that are ordinary text."""
    ordinary = data.vocabulary.is_ordinary
    counts = token_counts(data) * ordinary
    chunks, loss_fn = [], model.loss

    def recording_loss(*arguments: Any) -> Any:
        """The model returns only sums, so we record each token's loss here, one chunk of tokens at a time."""
        losses, *rest = loss_fn(*arguments)
        chunks.append(losses.numpy())
        return losses, *rest

    ours, baseline = [], []
    with patch.object(model, "loss", recording_loss):
        for batch in batches(data, data.val[0].read, data.val[0].count):
            chunks.clear()
            model(**batch)
            is_text = (batch["targets"].numpy() >= 0) & ordinary[batch["targets"].numpy().clip(min=0)]
            ours.append(np.concatenate(chunks)[is_text.ravel()])
            baseline.append(-np.log(baseline_probabilities(batch, is_text, counts / counts.sum(), data)))
    return float(np.concatenate(ours).mean()), float(np.concatenate(baseline).mean())


def baseline_detection_loss(model: Any, data: Dataset) -> float:
    def tally(read: Any, count: int) -> np.ndarray:
        """(V, 2) how often each token was shown as an original, and as a replacement."""
        table = np.zeros((data.tokenizer.vocab_size, 2))
        for batch in batches(data, read, count):
            shown, judged = model.corrupt(batch)[0], batch["judged"]
            np.add.at(table, (shown[judged].numpy(), (shown != batch["originals"])[judged].int().numpy()), 1)
        return table

    learned, held_out = tally(data.read, BASELINE_ROWS), tally(data.val[0].read, data.val[0].count)
    learned += PRIOR * learned.sum(axis=0) / learned.sum()
    return -(held_out * np.log(learned / learned.sum(axis=1, keepdims=True))).sum() / held_out.sum()


def baseline_order_accuracy(data: Any) -> tuple[float, int]:
    """The accuracy of naive Bayes, and the number of validation rows that have a sentence order label."""

    def edges(read: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        tokens, labels = [], []
        for batch in batches(data, read, count):
            inputs, asked = batch["inputs"], batch["swapped"] >= 0
            middle = (inputs == data.vocabulary.ids["sep"]).int().argmax(dim=1)
            places = torch.stack([torch.ones_like(middle), middle - 1, middle + 1, batch["lengths"] - 2], dim=1)
            tokens.append(inputs[asked].gather(1, places[asked]).numpy())
            labels.append(batch["swapped"][asked].numpy())
        return np.concatenate(tokens), np.concatenate(labels)  # (rows, 4) and (rows,)

    tokens, labels = edges(data.read, BASELINE_ROWS)
    table = np.full((2, 4, data.tokenizer.vocab_size), PRIOR / 2)
    np.add.at(table, (labels[:, None], np.arange(4), tokens), 1)
    tokens, labels = edges(data.val[0].read, data.val[0].count)
    guesses = np.log(table[:, np.arange(4), tokens]).sum(axis=2).argmax(axis=0)
    return float(np.mean(guesses == labels)), len(labels)


def overlap_order_accuracy(data: Dataset) -> float:
    """Measured on the validation rows that have two whole sentences, without masking. A tie counts half."""
    counts, chance = token_counts(data), np.random.default_rng(0)
    rarity = (np.log(counts.sum() / counts) - COMMON_NATS).clip(min=0)

    def cohesion(parts: list[np.ndarray]) -> float:
        pairs = itertools.pairwise(parts)
        return sum(rarity[np.intersect1d(a, b)].sum() / (len(a) * len(b) + 1) ** 0.5 for a, b in pairs)

    rows, leads = data.val[0].read(np.arange(data.val[0].count)), []
    for tokens, length, marks in zip(rows.tokens, rows.lengths, cast(Any, rows).marks, strict=True):
        if marks.sum() >= 3:
            head, *whole, tail = np.split(tokens[:length], np.flatnonzero(marks))
            cut = chance.integers(1, len(whole))
            leads.append(cohesion([head, *whole, tail]) - cohesion([head, *whole[cut:], *whole[:cut], tail]))
    return float(1 + np.sign(np.round(leads, 9)).mean()) / 2


def batch_share(objective: Objective, run: Path) -> float:
    """The time to read and corrupt a step's batches, as a share of the time that a step took in the run."""
    cfg, data, times = objective.cfg, objective.data, []
    micro_batch_size = choose_micro_batch(cfg, objective.meta_model, CPU, "fp32", world_size=1)
    for step in range(50):
        started = time.perf_counter()
        samples = split_over_ranks(step * cfg.batch_size + np.arange(cfg.batch_size), 0, 1, micro_batch_size)
        rows = data.read(samples)
        for part in zip(*(np.split(field, len(samples) // micro_batch_size) for field in rows), strict=True):
            data.count(data.make_batch(type(rows)(*part)))
        times.append(time.perf_counter() - started)
    first, *_, last = rows_of(run, "seconds")
    return statistics.median(times) * (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


@torch.no_grad()
def measure(run: Path) -> list[str]:
    cfg = Config(**read_json(run / "run.json")["config"] | {"device": "cpu", "precision": "fp32"})
    objective = objective_for(cfg)
    data, model = objective.data, build_model(objective, CPU, "fp32").eval()
    fill(trainable(model), read_tensors(checkpoints_in(run)[0] / TRAINED))
    last, other = rows_of(run, "val_loss")[-1], ""
    if cfg.objective == "electra":
        other = f"detection loss {last['val_detection_loss']:.4f}, baseline {baseline_detection_loss(model, data):.4f}"
    elif "val_sop_accuracy" in last:
        baseline, n_rows = baseline_order_accuracy(data)
        other = f"sentence order {last['val_sop_accuracy']:.1%} of {n_rows:,} rows, baseline {baseline:.1%}"
        other += f", by overlap {overlap_order_accuracy(data):.1%}, chance 50% ± {50 / n_rows**0.5:.1f}"
    losses = [f"{loss:.3f}" for loss in token_losses(model, data)]
    seconds = rows_of(run, "seconds")[-1]["seconds"]
    return [run.name, *losses, other, f"{seconds:.0f}", f"{batch_share(objective, run):.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    header = ["Run", "Loss", "Baseline loss", "Second task", "Seconds", "Share of a step spent on batches"]
    print_table(header, [measure(run) for run in parser.parse_args().runs])


if __name__ == "__main__":
    main()
