"""Finished denoising runs beside a model that is blind to context, on the same validation targets.

    python -m benchmarks.denoising out/bert_small out/t5_small

The blind model knows each token's frequency in train.bin, and for an encoder also the one token that stands in the
target's place. Only tokens of the text count: sentinels and EOS are too easy. A blind detector of replaced tokens
knows how often each token was a replacement in training batches. A blind judge of sentence order knows the first and
the last token of each segment, and how often each stood there in swapped rows. A second judge shows how much there is
to learn: it picks the order in which neighbouring sentences share more rare tokens.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from benchmarks.common import print_table, rows_of
from common.model_folder import TRAINED, checkpoints_in
from common.storage import read_json
from config import Config
from data import Dataset
from lora import trainable
from model import Batch
from pretrained.weights import fill, read_tensors
from runtime.ranks import Runtime
from train import join_ranks
from training.assemble import build_objective
from training.budget import choose_micro_batch
from training.feed import make_micro_batches

ROWS = 32
BLIND_ROWS = 16_384  # of training text, from which the blind detector and the blind judge learn
COMMON_NATS = 5  # a token that is less surprising than this says nothing by recurring
PRIOR = 20  # occurrences at the overall rate that each token's own rate starts from


def batches(objective: Any, read: Any, count: int) -> Iterator[Batch]:
    for start in range(0, count, ROWS):
        yield objective.make_batch(read(np.arange(start, min(start + ROWS, count))))


def blind_probabilities(batch: Batch, is_text: np.ndarray, frequency: np.ndarray, objective: Any) -> np.ndarray:
    targets = batch["targets"].numpy()[is_text]
    if objective.cfg.has_decoder:
        return frequency[targets]
    # A token that is shown unmasked is the target itself, or with equal odds one drawn evenly from the vocabulary.
    shown, even = batch["inputs"].gather(1, batch["places"]).numpy()[is_text], 1 / len(objective.vocabulary.ordinary)
    given_shown = frequency[targets] * ((shown == targets) + even) / (frequency[shown] + even)
    return np.where(shown == objective.vocabulary.ids["mask"], frequency[targets], given_shown)


def token_counts(data: Dataset) -> np.ndarray:
    """(V,) in train.bin, and one more each, so that none is zero."""
    folder = data.folders[0]
    return np.bincount(np.fromfile(folder.path / "train.bin", folder.dtype), minlength=data.tokenizer.vocab_size) + 1


def token_losses(objective: Any, data: Dataset) -> tuple[float, float]:
    ordinary = objective.vocabulary.is_ordinary
    counts = token_counts(data) * ordinary
    seen: list[Any] = []
    objective.token_losses.register_forward_hook(lambda module, inputs, scores: seen.append(scores.losses.numpy()))
    ours, blind = [], []
    for batch in batches(objective, data.val[0].read, data.val[0].count):
        objective(batch)
        is_text = (batch["targets"].numpy() >= 0) & ordinary[batch["targets"].numpy().clip(min=0)]
        ours.append(seen.pop()[is_text])
        blind.append(-np.log(blind_probabilities(batch, is_text, counts / counts.sum(), objective)))
    return float(np.concatenate(ours).mean()), float(np.concatenate(blind).mean())


def blind_detection_loss(objective: Any, data: Dataset) -> float:
    def tally(read: Any, count: int) -> np.ndarray:
        """(V, 2) how often each token was shown as an original, and as a replacement."""
        table = np.zeros((data.tokenizer.vocab_size, 2))
        for batch in batches(objective, read, count):
            shown, judged = objective.corrupt(batch)[0], batch["judged"]
            np.add.at(table, (shown[judged].numpy(), (shown != batch["originals"])[judged].int().numpy()), 1)
        return table

    learned, held_out = tally(data.read, BLIND_ROWS), tally(data.val[0].read, data.val[0].count)
    learned += PRIOR * learned.sum(axis=0) / learned.sum()
    return -(held_out * np.log(learned / learned.sum(axis=1, keepdims=True))).sum() / held_out.sum()


def blind_order_accuracy(objective: Any, data: Dataset) -> tuple[float, int]:
    """By naive Bayes, and the number of validation rows that are asked for their order."""

    def edges(read: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        tokens, labels = [], []
        for batch in batches(objective, read, count):
            inputs, asked = batch["inputs"], batch["swapped"] >= 0
            middle = (inputs == objective.vocabulary.ids["sep"]).int().argmax(dim=1)
            places = torch.stack([torch.ones_like(middle), middle - 1, middle + 1, batch["lengths"] - 2], dim=1)
            tokens.append(inputs[asked].gather(1, places[asked]).numpy())
            labels.append(batch["swapped"][asked].numpy())
        return np.concatenate(tokens), np.concatenate(labels)  # (rows, 4) and (rows,)

    tokens, labels = edges(data.read, BLIND_ROWS)
    table = np.full((2, 4, data.tokenizer.vocab_size), PRIOR / 2)
    np.add.at(table, (labels[:, None], np.arange(4), tokens), 1)
    tokens, labels = edges(data.val[0].read, data.val[0].count)
    guesses = np.log(table[:, np.arange(4), tokens]).sum(axis=2).argmax(axis=0)
    return float(np.mean(guesses == labels)), len(labels)


def overlap_order_accuracy(data: Dataset) -> float:
    """On the validation rows that have two whole sentences, with no token hidden. A tie counts half."""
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


def batch_share(objective: Any, data: Dataset, run: Path, runtime: Runtime) -> float:
    """The time to read and corrupt a step's batches, against the run's own step."""
    cfg, times = objective.cfg, []
    size = choose_micro_batch(objective, runtime.device, runtime.precision, 1)
    for step in range(50):
        started = time.perf_counter()
        make_micro_batches(data.read, step * cfg.batch_size + np.arange(cfg.batch_size), size, objective, runtime)
        times.append(time.perf_counter() - started)
    first, *_, last = rows_of(run, "seconds")
    return statistics.median(times) * (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


@torch.no_grad()
def measure(run: Path) -> list[str]:
    cfg = Config(**read_json(run / "run.json")["config"] | {"device": "cpu", "precision": "fp32"})
    data, runtime = Dataset(cfg), join_ranks(cfg)
    objective = build_objective(cfg, data.tokenizer, runtime).eval()
    fill(trainable(objective.model), read_tensors(checkpoints_in(run)[0] / TRAINED))
    last, other = rows_of(run, "val_loss")[-1], ""
    if cfg.objective == "electra":
        other = f"detection loss {last['val_detection_loss']:.4f}, blind {blind_detection_loss(objective, data):.4f}"
    elif "val_sop_accuracy" in last:
        blind, n_rows = blind_order_accuracy(objective, data)
        other = f"sentence order {last['val_sop_accuracy']:.1%} of {n_rows:,} rows, blind {blind:.1%}"
        other += f", by overlap {overlap_order_accuracy(data):.1%}, chance 50% ± {50 / n_rows**0.5:.1f}"
    losses = [f"{loss:.3f}" for loss in token_losses(objective, data)]
    seconds = rows_of(run, "seconds")[-1]["seconds"]
    return [run.name, *losses, other, f"{seconds:.0f}", f"{batch_share(objective, data, run, runtime):.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    header = ["Run", "Loss", "Blind", "Other part", "Seconds", "Making batches"]
    print_table(header, [measure(run) for run in parser.parse_args().runs])


if __name__ == "__main__":
    main()
