"""How likely a model finds each of a question's continuations, computing no shared token twice.

A question's token sequences form a tree, which is laid out in one row. Each token sees only its
ancestors, at the positions that it would have alone:

    tokens      The  sky  is  blue  very  green       for "The sky is blue" and "The sky is very green"
    positions    0    1    2    3     3     4
    ends         6    6    6    4     6     6         a token is seen from itself up to its end
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from tqdm import tqdm

from common.errors import UserError
from model import Llama
from runtime.loss import chunk_tokens
from runtime.route import scoring_route
from runtime.weights import check_outputs
from scoring.tasks import Question, Task
from tokenizer import Tokenizer

PASS_TOKENS = {"cpu": 1024, "gpu": 16_384}
FULL_TREE = 1024  # attention is quadratic in a row, so past this a sequence that shares little starts another


def rows_in_a_pass(width: int, device: torch.device) -> int:
    return max(1, PASS_TOKENS["cpu" if device.type == "cpu" else "gpu"] // width)


@dataclass
class Tree:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    scored: list[tuple[int, int, int]] = field(default_factory=list)  # a node, its target, and whose target that is
    path: list[int] = field(default_factory=list)  # the nodes of the last sequence

    def n_shared(self, ids: list[int]) -> int:
        pairs = zip(self.path, ids[:-1], strict=False)
        return next(
            (n for n, (node, token) in enumerate(pairs) if self.tokens[node] != token),
            min(len(self.path), len(ids) - 1),
        )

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


def shared_context(context: list[int], wholes: list[list[int]]) -> list[int]:
    """Where a token spans the join, the context ends before it, for every choice alike."""
    while any(whole[: len(context)] != context for whole in wholes):
        context = context[:-1]
    return context


def sequences_of(question: Question, tokenizer: Tokenizer, seq_len: int) -> Iterator[tuple[list[int], int, int]]:
    """The ids of context and continuation, cut from the left; how many of them are scored; and for which choice."""
    # As in lm-eval, the text is encoded whole, and the continuation is what follows the context's share of ids.
    context, texts = (
        tokenizer.encode_prompt(question.context.rstrip()),
        [f"{question.context} {c}" for c in question.choices],
    )
    if question.context.strip():
        wholes = list(map(tokenizer.encode_prompt, texts))
        context = shared_context(context, wholes)
        context, continuations = context or tokenizer.encode_prompt(""), [whole[len(context) :] for whole in wholes]
    else:
        continuations = list(map(tokenizer.encode, texts))
    for number, (choice, targets) in enumerate(zip(question.choices, continuations, strict=True)):
        if not targets:
            raise UserError(f"{question.where}: the continuation {choice!r:.40} adds no token to its context.")
        # One that the model can't hold, where lm-eval stops, is scored in parts that each keep half a context.
        stride = seq_len if len(targets) <= seq_len else max(1, seq_len // 2)
        for start in range(0, len(targets), stride):
            yield (context + targets[: start + stride])[-seq_len - 1 :], min(stride, len(targets) - start), number


def grow_trees(questions: list[Question], tokenizer: Tokenizer, seq_len: int) -> list[Tree]:
    trees, first = [], 0
    for question in questions:
        trees.append(Tree())
        sequences = sequences_of(question, tokenizer, seq_len)
        for ids, n_targets, number in sorted(sequences, key=lambda sequence: sequence[0][:-1]):
            if len(trees[-1].tokens) > FULL_TREE and trees[-1].n_shared(ids) < len(ids) // 2:
                trees.append(Tree())
            trees[-1].add(ids, n_targets, first + number)
        first += len(question.choices)
    return trees


@torch.inference_mode()
def log_likelihoods(model: Llama, task: Task, trees: list[Tree]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each question, (choices,): the summed log-probability, and whether greedy decoding gives that choice."""
    device, sizes = model.frequencies.device, [len(question.choices) for question in task.questions]
    trees = sorted(trees, key=lambda tree: -len(tree.tokens))
    n_tokens = sum(len(tree.tokens) for tree in trees)
    totals, misses = np.zeros(sum(sizes)), np.zeros(sum(sizes))
    bar = tqdm(total=n_tokens, desc=task.name, unit=" tokens", leave=False, delay=2)
    with bar, scoring_route(device, model.shape.dim):
        start = 0
        while start < len(trees):
            width = len(trees[start].tokens)
            batch = trees[start : start + rows_in_a_pass(width, device)]
            numbers, log_probabilities, is_greedy = score_batch(model, batch, width)
            np.add.at(totals, numbers, log_probabilities)
            np.add.at(misses, numbers, ~is_greedy)
            start += len(batch)
            bar.update(sum(len(tree.tokens) for tree in batch))
    check_outputs(torch.from_numpy(totals))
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
    size = chunk_tokens(model.shape.vocab_size, device.type)
    for start in range(0, len(nodes), size):
        log_shares = model.logits(hidden[nodes[start : start + size]]).float().log_softmax(dim=-1)
        mine = np.flatnonzero((start <= which) & (which < start + size))
        rows, targets = which[mine] - start, scored[mine, 1]
        log_probabilities[mine] = log_shares[rows, targets].cpu().numpy()
        is_greedy[mine] = log_shares.argmax(dim=-1).cpu().numpy()[rows] == targets
    return scored[:, 2], log_probabilities, is_greedy
