"""A model's figures on a corpus and on a task."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from tqdm import tqdm

from corpus.records import Document
from model import Llama
from runtime.loss import IGNORE, chunk_tokens, softmax_losses
from runtime.route import scoring_route
from runtime.weights import check_outputs
from scoring.likelihood import grow_trees, log_likelihoods, rows_in_a_pass
from scoring.tasks import Task
from tokenizer import Tokenizer
from tokens.data_folder import OFFSET, DataFolder
from tokens.engines import choose_engine


def score_corpus(
    model: Llama, tokenizer: Tokenizer, batches: Iterable[list[Document]], seq_len: int
) -> dict[str, float]:
    """As training validates: documents end to end, each closed by its EOS, in consecutive windows."""
    encode = choose_engine(tokenizer)[1]

    def encoded(documents: list[Document]) -> tuple[np.ndarray, int]:
        ids, lengths = encode([document.text for document in documents])
        return np.insert(ids.astype(np.int64), *tokenizer.document_marks(lengths)), sum(d.n_bytes for d in documents)

    return score_tokens(model, map(encoded, batches), seq_len)


def n_validation_tokens(folder: DataFolder, limit: int | None) -> int:
    """In the split's first `limit` documents."""
    n_documents = min(limit or 2**62, folder.meta["val"]["documents"])
    return int(np.fromfile(folder.path / "val.docs", OFFSET, count=n_documents)[-1])


def score_data_folder(model: Llama, folder: DataFolder, limit: int | None, seq_len: int) -> dict[str, float]:
    """Its validation split, or that split's first `limit` documents."""
    split, size = folder.meta["val"], 2**20
    n_tokens = n_validation_tokens(folder, limit)

    def pieces() -> Iterator[tuple[np.ndarray, int]]:
        with (folder.path / "val.bin").open("rb") as file:
            for start in range(0, n_tokens, size):
                ids = np.fromfile(file, folder.dtype, min(size, n_tokens - start)).astype(np.int64)
                is_whole = n_tokens == split["tokens"]
                yield ids, split["bytes"] * (not start) if is_whole else int(folder.tokenizer.token_bytes[ids].sum())

    return score_tokens(model, pieces(), seq_len)


@torch.inference_mode()
def score_tokens(model: Llama, pieces: Iterable[tuple[np.ndarray, int]], seq_len: int) -> dict[str, float]:
    """Each piece is some ids, and the bytes of text that they add."""
    device = model.frequencies.device
    n_rows, size = rows_in_a_pass(seq_len, device), chunk_tokens(model.shape.vocab_size, device.type)
    total, n_targets, n_bytes = 0.0, 0, 0

    def passes() -> Iterator[np.ndarray]:
        nonlocal n_bytes
        pending = np.zeros(0, dtype=np.int64)
        for ids, more_bytes in pieces:
            pending, n_bytes = np.concatenate([pending, ids]), n_bytes + more_bytes
            while len(pending) > n_rows * seq_len:
                yield pending[: n_rows * seq_len + 1]
                pending = pending[n_rows * seq_len :]
        if len(pending) > 1:
            yield pending

    with tqdm(unit=" tokens", leave=False, delay=2) as bar, scoring_route(device, model.shape.dim):
        for ids in passes():
            width = min(seq_len, len(ids) - 1)
            padded = torch.tensor(np.pad(ids, (0, -(len(ids) - 1) % width), constant_values=IGNORE), device=device)
            hidden = model.hidden_states(padded[:-1].clamp(min=0).view(-1, width))
            chunks = zip(hidden.flatten(0, 1).split(size), padded[1:].split(size), strict=True)
            total += float(sum(softmax_losses(model.logits(x), targets, False)[0].sum() for x, targets in chunks))
            n_targets += len(ids) - 1
            bar.update(len(ids) - 1)
    check_outputs(torch.tensor(total))
    loss = total / max(n_targets, 1)
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": total / math.log(2) / n_bytes,
        "tokens": n_targets,
        "bytes": n_bytes,
    }


def score_tasks(model: Llama, tokenizer: Tokenizer, tasks: list[Task], seq_len: int) -> dict[str, dict[str, float]]:
    # All are tokenized first, so that a bad item is found now, not after the tasks before it.
    grown = [(task, grow_trees(task.questions, tokenizer, seq_len)) for task in tasks]
    return {task.name: summarise(task, *log_likelihoods(model, task, trees)) for task, trees in grown}


def summarise(task: Task, likelihoods: list[np.ndarray], is_greedy: list[np.ndarray]) -> dict[str, float]:
    scores: dict[str, float] = {"items": len(task.questions)}
    if task.layout == "last word":
        perplexity = math.exp(min(-float(np.mean(likelihoods)), 700))  # of the word, not of its tokens
        return scores | accuracy("acc", [row[0] for row in is_greedy]) | {"chance": 0.0, "perplexity": perplexity}
    answered = list(zip(task.questions, likelihoods, strict=True))
    scores |= accuracy("acc", [row.argmax() == question.gold for question, row in answered])
    if task.layout == "multiple choice":  # for each character, which removes the lead of short choices
        scores |= accuracy("acc_norm", [(row / list(map(len, q.choices))).argmax() == q.gold for q, row in answered])
    return scores | {"chance": float(np.mean([1 / len(question.choices) for question in task.questions]))}


def accuracy(name: str, hits: list[bool]) -> dict[str, float]:
    share = float(np.mean(hits))
    return {name: share, f"{name}_stderr": math.sqrt(share * (1 - share) / max(len(hits) - 1, 1))}


def mean_of(tasks: list[dict[str, float]]) -> dict[str, float]:
    """Each task counts the same. A figure that some task lacks has no mean."""
    mean = {"items": sum(task["items"] for task in tasks)}
    for name in ("acc", "acc_stderr", "acc_norm", "acc_norm_stderr", "chance"):
        if all(name in task for task in tasks):
            values = [task[name] for task in tasks]
            mean[name] = (math.hypot(*values) if name.endswith("stderr") else sum(values)) / len(tasks)
    return mean
