"""Score a causal model on a task, by the likelihood of each choice.

A question's choices share a prefix, which we compute only once. Their tokens form a prefix tree, flattened into one
row. Each token attends only to its ancestors, and has the position that it would have in its own sequence:

    tokens      The  sky  is  blue  very  green       for "The sky is blue" and "The sky is very green"
    positions    0    1    2    3     3     4
    ends         6    6    6    4     6     6         a token is visible from its own index up to this one
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from tqdm import tqdm

from fused import chunk_tokens
from model import Llama
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import Tokenizer, common_prefix_length
from nanospark.devices.device import fastest_backends, rows_per_batch
from nanospark.inference.tasks.core import core_split
from nanospark.inference.tasks.questions import EXACT, Question, Task
from nanospark.model_files.weights import check_outputs

MAX_TREE_TOKENS = 1024  # attention is quadratic, so past this a sequence with little in common starts a new tree


@dataclass
class Tree:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    scored: list[tuple[int, int, int]] = field(default_factory=list)  # (node, target id, choice number)
    path: list[int] = field(default_factory=list)  # the nodes of the last sequence

    def n_shared(self, ids: list[int]) -> int:
        """How many inputs of this sequence are already on the last sequence's path."""
        most = min(len(self.path), len(ids) - 1)
        return next((n for n in range(most) if self.tokens[self.path[n]] != ids[n]), most)

    def add(self, ids: list[int], n_targets: int, number: int) -> None:
        """Sequences must come sorted, so that each node's descendants follow it without a gap."""
        shared, n_inputs = self.n_shared(ids), len(ids) - 1
        self.path = self.path[:shared] + list(range(len(self.tokens), len(self.tokens) + n_inputs - shared))
        self.tokens += ids[shared:-1]
        self.positions += range(shared, n_inputs)
        self.ends += [0] * (n_inputs - shared)
        for node in self.path if n_inputs > shared else ():
            self.ends[node] = len(self.tokens)
        self.scored += [(self.path[at], ids[at + 1], number) for at in range(n_inputs - n_targets, n_inputs)]


def split_choices(
    question: Question, prompts: list[str], texts: list[str], tokenizer: Tokenizer
) -> list[tuple[list[int], list[int]]]:
    """For each choice, the ids of its prompt, and those that it adds. As in lm-eval, `texts` hold both together."""
    starts = {prompt: tokenizer.encode(prompt.rstrip()) for prompt in set(prompts)}
    pairs = list(zip(prompts, tokenizer.encode_batch(texts), strict=True))
    for prompt, ids in pairs:  # if a token spans a prompt's end and a choice, end the prompt before it, for all choices
        del starts[prompt][common_prefix_length(starts[prompt], ids) :]
    for (prompt, ids), choice in zip(pairs, question.choices, strict=True):
        if ids == starts[prompt]:
            raise UserError(f"{question.where}: the continuation {choice!r:.40} adds no token to its context.")
    return [(starts[prompt], ids[len(starts[prompt]) :]) for prompt, ids in pairs]


def lm_eval_split(task: Task, index: int, tokenizer: Tokenizer) -> list[tuple[list[int], list[int]]]:
    """Each text starts with the BOS, if there is one. Otherwise an EOS takes the place of an empty context."""
    question, prompts, first = task.questions[index], task.prompts(index), tokenizer.encode_prompt("")
    texts = [f"{prompt} {choice}" for prompt, choice in zip(prompts, question.choices, strict=True)]
    pairs, has_bos = split_choices(question, prompts, texts, tokenizer), tokenizer.bos_id is not None
    return [(first + context if has_bos or not context else context, targets) for context, targets in pairs]


def sequences_of(
    task: Task, index: int, tokenizer: Tokenizer, seq_len: int, too_long: set[int] | None = None
) -> Iterator[tuple[list[int], int, int]]:
    """Yield (ids, how many at their end are scored, choice number).

    A long context is truncated on the left, and then `index` is added to `too_long`.
    """
    # CORE counts the last target towards the context length, though it is never an input.
    split, seq_len = (lm_eval_split, seq_len) if task.core_chance is None else (core_split, max(1, seq_len - 1))
    for number, (context, targets) in enumerate(split(task, index, tokenizer)):
        if too_long is not None and len(context) + len(targets) > seq_len + 1:
            too_long.add(index)
        # lm-eval refuses a continuation longer than the context. We score it half a context at a time.
        stride = seq_len if len(targets) <= seq_len else max(1, seq_len // 2)
        for start in range(0, len(targets), stride):
            yield (context + targets[: start + stride])[-seq_len - 1 :], min(stride, len(targets) - start), number


def grow_trees(task: Task, tokenizer: Tokenizer, seq_len: int, too_long: set[int] | None = None) -> list[Tree]:
    trees, first = [], 0
    for index, question in enumerate(task.questions):
        trees.append(Tree())
        sequences = sequences_of(task, index, tokenizer, seq_len, too_long)
        for ids, n_targets, number in sorted(sequences, key=lambda sequence: sequence[0][:-1]):
            if len(trees[-1].tokens) > MAX_TREE_TOKENS and trees[-1].n_shared(ids) < len(ids) // 2:
                trees.append(Tree())
            trees[-1].add(ids, n_targets, first + number)
        first += len(question.choices)
    return [tree for tree in trees if tree.scored]


@torch.inference_mode()
def log_likelihoods(model: Llama, task: Task, trees: list[Tree]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each question, (choices,): the summed log-probability, and whether greedy decoding gives that choice.

    For CORE it is the mean log-probability, which is NaN for a choice that is the start of all others.
    """
    device, sizes = model.frequencies.device, [len(question.choices) for question in task.questions]
    trees = sorted(trees, key=lambda tree: -len(tree.tokens))
    n_tokens = sum(len(tree.tokens) for tree in trees)
    totals, misses, counts = np.zeros((3, sum(sizes)))
    bar = tqdm(total=n_tokens, desc=task.name, unit=" tokens", leave=False, delay=2)
    with bar, fastest_backends(device, model.config.dim):
        start = 0
        while start < len(trees):
            width = len(trees[start].tokens)
            batch = trees[start : start + rows_per_batch(width, device)]
            numbers, log_probabilities, is_greedy = score_batch(model, batch, width)
            np.add.at(totals, numbers, log_probabilities)
            np.add.at(misses, numbers, ~is_greedy)
            np.add.at(counts, numbers, 1)
            start += len(batch)
            bar.update(sum(len(tree.tokens) for tree in batch))
    check_outputs(torch.from_numpy(totals))
    if task.core_chance is not None:
        totals /= np.where(counts, counts, np.nan)
    bounds = np.cumsum(sizes)[:-1]
    return np.split(totals, bounds), np.split(misses == 0, bounds)


def score_batch(model: Llama, trees: list[Tree], width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each target: its sequence's number, its log-probability, and whether it is the likeliest token."""
    device = model.frequencies.device
    padded = [[part + [0] * (width - len(part)) for part in (t.tokens, t.positions, t.ends)] for t in trees]
    tokens, positions, ends = torch.tensor(padded, device=device).unbind(dim=1)  # each (B, T)
    keys = torch.arange(width, device=device)
    queries = keys[:, None]
    mask = (keys <= queries) & (queries < ends[:, None, None, :]) | (keys == queries)  # padding sees itself
    hidden = model.hidden_states(tokens, mask, positions=positions).flatten(0, 1)

    scored = np.array([(row * width + node, *rest) for row, tree in enumerate(trees) for node, *rest in tree.scored])
    nodes, which = np.unique(scored[:, 0], return_inverse=True)  # the head is applied only where something is scored
    log_probabilities, is_greedy = np.zeros(len(scored)), np.zeros(len(scored), dtype=bool)
    size = chunk_tokens(model.config.vocab_size, device.type)
    for start in range(0, len(nodes), size):
        log_softmax = model.logits(hidden[nodes[start : start + size]]).float().log_softmax(dim=-1)
        mine = np.flatnonzero((start <= which) & (which < start + size))
        rows, targets = which[mine] - start, scored[mine, 1]
        log_probabilities[mine] = log_softmax[rows, targets].cpu().numpy()
        is_greedy[mine] = log_softmax.argmax(dim=-1).cpu().numpy()[rows] == targets
    return scored[:, 2], log_probabilities, is_greedy


def verdicts(task: Task, likelihoods: list[np.ndarray], is_greedy: list[np.ndarray]) -> dict[str, list[bool]]:
    """For each metric, whether the model gets each question right."""
    if task.layout in EXACT:
        return {"acc": [row[0] for row in is_greedy]}
    answered = list(zip(task.questions, likelihoods, strict=True))
    # Python's max, and not NumPy's, treats a NaN as CORE does.
    hits = {"acc": [max(range(len(row)), key=row.__getitem__) == question.gold for question, row in answered]}
    if task.layout == "multiple choice" and task.core_chance is None:  # per character, which favours no short choice
        hits["acc_norm"] = [(row / list(map(len, q.choices))).argmax() == q.gold for q, row in answered]
    return hits
