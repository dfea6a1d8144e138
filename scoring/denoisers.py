"""The figures of an encoder or an encoder-decoder: its objective's loss, and pseudo-log-likelihoods on tasks.

A text's pseudo-log-likelihood (Salazar et al., 2020) sums the log-probability of each token when it alone is hidden.
Shapes: B rows, T tokens, D dim.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common.errors import UserError
from config import Config
from denoise.batches import BATCH_MAKERS
from denoise.encoder import Encoder
from denoise.objectives import at_places
from denoise.seq2seq import Seq2Seq
from denoise.token_losses import TokenLosses
from runtime.loss import IGNORE
from runtime.route import scoring_route
from runtime.weights import check_outputs
from scoring.figures import n_validation_tokens, summarise
from scoring.likelihood import rows_in_a_pass, shared_context
from scoring.tasks import Question, Task
from tokenizer import Tokenizer
from tokens.data_folder import DataFolder
from tokens.passages import PassageWindows
from tokens.vocabulary import MODES, Vocabulary

WITHIN_DOCUMENTS = ("bert", "albert", "bart")  # as their configs have it, since they reorder sentences


@torch.inference_mode()
def score_corrupted(
    model: Encoder | Seq2Seq, objective: Any, folder: DataFolder, limit: int | None, seq_len: int
) -> dict[str, float]:
    """On a folder's validation split, corrupted as any run with the objective's default rates validates."""
    cfg = Config(objective=objective, seq_len=seq_len, pack=objective not in WITHIN_DOCUMENTS)
    vocabulary, device = Vocabulary(folder.tokenizer, cfg), model.frequencies.device
    windows = PassageWindows(folder, "val", cfg, vocabulary)
    chosen = np.flatnonzero(windows.locate(np.arange(windows.count))[0] < n_validation_tokens(folder, limit))
    total, n_hits, n_targets, size = 0.0, 0, 0, rows_in_a_pass(seq_len, device)
    with scoring_route(device, model.shape.dim):
        for start in tqdm(range(0, len(chosen), size), leave=False, delay=2):
            arrays = BATCH_MAKERS[objective](windows.read(chosen[start : start + size]), vocabulary, cfg)
            batch = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
            hidden = model.encode(batch["inputs"], batch["lengths"])
            if isinstance(model, Seq2Seq):
                hidden = model.decode(batch["decoder_inputs"], hidden, batch["lengths"])
            else:
                hidden = at_places(hidden, batch["places"])
            scores = TokenLosses()(hidden, model.head.weight, batch["targets"])
            total, n_hits = total + float(scores.total), n_hits + int(scores.hits.sum())
            n_targets += int((batch["targets"] != IGNORE).sum())
    check_outputs(torch.tensor(total))
    if not n_targets:
        raise UserError("the corpus has no token that this model knows, so there is nothing to hide and to predict.")
    loss = total / n_targets
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "accuracy": n_hits / n_targets, "tokens": n_targets}


def score_tasks_by_gaps(
    model: Encoder | Seq2Seq, tokenizer: Tokenizer, objective: Any, tasks: list[Task], seq_len: int
) -> dict[str, dict[str, float]]:
    if unfit := [task.name for task in tasks if task.layout == "last word"]:
        raise UserError(f"{unfit[0]} asks for a last word, which only a causal model writes. Leave that task out.")
    cfg = Config(objective=objective, seq_len=seq_len)
    return {
        task.name: summarise(task, pseudo_log_likelihoods(model, tokenizer, cfg, task.questions), []) for task in tasks
    }


def texts_of(question: Question, tokenizer: Tokenizer) -> Iterator[tuple[list[int], int]]:
    """For each choice: the ids of context and choice, and how many at their end are scored."""
    context = question.context.rstrip()
    wholes = [tokenizer.encode(f"{question.context} {choice}" if context else choice) for choice in question.choices]
    n_shared = len(shared_context(tokenizer.encode(context), wholes))
    for choice, ids in zip(question.choices, wholes, strict=True):
        if len(ids) == n_shared:
            raise UserError(f"{question.where}: the choice {choice!r:.40} has no token to score.")
        yield ids, len(ids) - n_shared


@torch.inference_mode()
def pseudo_log_likelihoods(
    model: Encoder | Seq2Seq, tokenizer: Tokenizer, cfg: Config, questions: list[Question]
) -> list[np.ndarray]:
    """For each question, (choices,). The context is seen and not scored. A long text shows the window around a gap."""
    vocabulary, device = Vocabulary(tokenizer, cfg), model.frequencies.device
    texts = [text for question in questions for text in texts_of(question, tokenizer)]
    totals, by_length = np.zeros(len(texts)), sorted(range(len(texts)), key=lambda number: len(texts[number][0]))
    with scoring_route(device, model.shape.dim):
        # Texts of one length go together, so nothing is padded.
        for length, group in itertools.groupby(tqdm(by_length, leave=False, delay=2), lambda n: len(texts[n][0])):
            gaps = ((number, place) for number in group for place in range(length - texts[number][1], length))
            width = min(length, cfg.window)
            while some := list(itertools.islice(gaps, rows_in_a_pass(width, device))):
                numbers, places = np.array(some).T
                starts = (places - width // 2).clip(0, length - width)
                rows = [texts[number][0][start : start + width] for number, start in zip(numbers, starts, strict=True)]
                tokens, at = torch.tensor(rows, device=device), torch.tensor(places - starts, device=device)
                losses = gap_losses(model, vocabulary, cfg, tokens, at[:, None])
                np.subtract.at(totals, numbers, losses.cpu().numpy())
    check_outputs(torch.from_numpy(totals))
    return np.split(totals, np.cumsum([len(question.choices) for question in questions])[:-1])


def gap_losses(model: Encoder | Seq2Seq, vocabulary: Vocabulary, cfg: Config, tokens: Tensor, places: Tensor) -> Tensor:
    """(B,) the loss of the token at each row's place, (B, 1), which is hidden as the objective would hide it."""

    def framed(first: list[int], middle: Tensor, last: list[int]) -> Tensor:
        ends = [tokens.new_tensor(ids).expand(len(tokens), -1) for ids in (first, last)]
        return torch.cat([ends[0], middle, ends[1]], dim=1)

    has_sentinels, eos = cfg.objective in ("t5", "ul2"), [vocabulary.tokenizer.eos_id]
    gap = int(vocabulary.sentinels[0]) if has_sentinels else vocabulary.ids["mask"]
    first, last = ([], eos) if cfg.has_decoder else ([vocabulary.ids["cls"]], [vocabulary.ids["sep"]])
    first = [vocabulary.tokenizer.vocab[MODES[0]]] if cfg.objective == "ul2" else first
    inputs = framed(first, tokens.scatter(1, places, gap), last)
    lengths = tokens.new_full((len(tokens),), inputs.size(1))
    hidden = model.encode(inputs, lengths)
    if not isinstance(model, Seq2Seq):
        hidden = at_places(hidden, places + 1)
    elif has_sentinels:  # the token follows its sentinel
        hidden = model.decode(framed(eos, tokens[:, :0], [gap]), hidden, lengths)[:, 1:]
    else:  # BART writes the whole text
        hidden = at_places(model.decode(framed(eos, tokens[:, :-1], []), hidden, lengths), places)
    return TokenLosses()(hidden, model.head.weight, tokens.gather(1, places)).losses[:, 0]
