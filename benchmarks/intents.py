"""Measure what pretraining gains: transformers fine-tunes an encoder, and one with random weights, on a few examples.

    python -m benchmarks.intents out/bert_laptop/final train.jsonl val.jsonl

Each line has a `text` and a `label`. Each seed draws its own examples, and both models get the same ones. Each model
uses the learning rate that does best at the first seed, on training lines that were not drawn. Nothing is tuned on the
validation lines.
"""

import argparse
import json
import math
import random
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common import print_table

Example = tuple[list[int], int]  # its ids and its class
BATCH, N_TO_CHOOSE_ON = 32, 1500


def draw(examples: list[Example], per_class: int, seed: int) -> tuple[list[Example], list[Example]]:
    """Split into `per_class` training examples of each class, and the rest."""
    few: list[Example] = []
    rest: list[Example] = []
    n_taken = dict.fromkeys((label for _, label in examples), 0)
    for ids, label in random.Random(seed).sample(examples, len(examples)):
        n_taken[label] += 1
        (few if n_taken[label] <= per_class else rest).append((ids, label))
    return few, rest


def as_batch(examples: list[Example], tokenizer: Any) -> dict[str, Any]:
    ids, labels = zip(*examples, strict=True)
    return {**tokenizer.pad({"input_ids": list(ids)}, return_tensors="pt"), "labels": torch.tensor(labels)}


def fine_tune(model: Any, few: list[Example], tokenizer: Any, lr: float, epochs: int) -> Any:
    n_steps = epochs * math.ceil(len(few) / BATCH)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr, weight_decay=0.01, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, n_steps // 10, n_steps)
    for _ in range(epochs):
        for chosen in torch.randperm(len(few)).split(BATCH):
            model(**as_batch([few[index] for index in chosen], tokenizer)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def accuracy(model: Any, examples: list[Example], tokenizer: Any) -> float:
    batches = [as_batch(examples[start : start + BATCH], tokenizer) for start in range(0, len(examples), BATCH)]
    return sum(int((model(**batch).logits.argmax(1) == batch["labels"]).sum()) for batch in batches) / len(examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "train", "val"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--per_class", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3, 1e-2])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    lines = [list(map(json.loads, path.read_bytes().splitlines())) for path in (options.train, options.val)]
    classes = sorted({line["label"] for line in lines[0]})
    train, val = (
        [(tokenizer(line["text"], truncation=True).input_ids, classes.index(line["label"])) for line in part]
        for part in lines
    )
    config = transformers.AutoConfig.from_pretrained(options.model, num_labels=len(classes))
    classifier = transformers.AutoModelForSequenceClassification

    def tuned(pretrained: bool, lr: float, seed: int) -> Any:
        torch.manual_seed(seed)
        model = (
            classifier.from_pretrained(options.model, config=config) if pretrained else classifier.from_config(config)
        )
        return fine_tune(model, draw(train, options.per_class, seed)[0], tokenizer, lr, options.epochs)

    rows, undrawn = [], draw(train, options.per_class, 0)[1][:N_TO_CHOOSE_ON]
    for name, pretrained in (("Pretrained", True), ("Random", False)):
        first = {lr: tuned(pretrained, lr, 0) for lr in options.rates}
        tried = {lr: accuracy(model, undrawn, tokenizer) for lr, model in first.items()}
        best = max(tried, key=tried.__getitem__)
        models = [first[best], *(tuned(pretrained, best, seed) for seed in range(1, options.seeds))]
        scores = [accuracy(model, val, tokenizer) for model in models]
        each, rates = ", ".join(f"{s:.1%}" for s in scores), ", ".join(f"{lr:g}: {s:.1%}" for lr, s in tried.items())
        rows.append([name, f"{statistics.mean(scores):.1%}", each, f"{best:g}", rates])
    print_table(
        ["Weights", f"Accuracy on {len(val):,} lines", "Each seed", "Learning rate", "Learning rates tried"], rows
    )


if __name__ == "__main__":
    main()
