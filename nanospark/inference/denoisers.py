"""Use a denoising model: fill the masks of a prompt, and score a corpus or a task.

Tasks are scored by pseudo-log-likelihood (Salazar et al., 2020): the sum of each token's log-probability when masked.
Shapes: B rows, T tokens, D dim.
"""

import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from config import Config
from model import IGNORE, KVCache
from nanospark.common.errors import UserError, say
from nanospark.devices.device import fastest_backends, rows_per_batch, without_cudnn_attention
from nanospark.inference.decoding import pick
from nanospark.inference.tasks.likelihood import loss_scores, n_validation_tokens, split_choices
from nanospark.inference.tasks.questions import Task
from nanospark.model_files.weights import check_outputs
from nanospark.objectives.denoise.batches import BATCH_MAKERS, Arrays, PassageWindows
from nanospark.objectives.denoise.corruptions import frame
from nanospark.objectives.denoise.models import Caches, Encoder, Seq2Seq
from nanospark.objectives.denoise.objectives import Predictions, at_positions, predict, token_losses
from nanospark.objectives.denoise.vocabulary import MODES, SENTINEL, Vocabulary
from nanospark.token_files.data_folder import DataFolder
from tokenizer import Tokenizer

Model = Encoder | Seq2Seq
WITHIN_DOCUMENTS = ("bert", "albert", "bart")  # these reorder sentences, so their configs set pack=False


@without_cudnn_attention()
def print_filled(
    model: Model,
    tokenizer: Tokenizer,
    objective: str,
    prompts: list[str],
    max_new_tokens: int,
    seed: int = 0,
    cuda_graphs: bool = True,  # only causal models decode with a graph
    **sampling: Any,
) -> None:
    choose = partial(pick, generator=torch.Generator().manual_seed(seed), **sampling)
    rows = [encode(prompt, tokenizer, objective, model.config.seq_len) for prompt in prompts]
    if isinstance(model, Encoder):
        texts = [tokenizer.decode(fill_masks(model, tokenizer, row, choose)) for row in rows]
    else:
        answers = zip(prompts, decode_answers(model, tokenizer, rows, max_new_tokens, choose), strict=True)
        texts = [f"{prompt}\n{tokenizer.pipeline.decode(ids, skip_special_tokens=False)}" for prompt, ids in answers]
    print("\n---\n".join(texts), flush=True)


def encode(prompt: str, tokenizer: Tokenizer, objective: str, limit: int) -> list[int]:
    """[MASK], <mask> and sentinels all mark a gap to fill. A prompt without one gets one at its end."""
    mask = tokenizer.roles.get("mask_token", "<mask>")
    first, *rest = re.split(rf"\[MASK\]|<mask>|{re.escape(mask)}|{SENTINEL.format('[0-9]+')}", prompt)
    is_open_ended, rest = not rest, rest or [""]
    gaps = map(SENTINEL.format, itertools.count()) if objective in ("t5", "ul2") else itertools.repeat(mask)
    text = first + "".join(gap + part for gap, part in zip(gaps, rest, strict=False))
    if objective == "ul2" and not text.startswith(MODES):
        text = f"{'[S]' if is_open_ended else '[R]'} {text}"
    ids = tokenizer.pipeline.encode(text).ids
    if len(ids) > limit:
        raise UserError(f"a prompt has {len(ids)} tokens, and this model reads {limit} at most. Shorten it.")
    return ids


@torch.inference_mode()
def fill_masks(model: Encoder, tokenizer: Tokenizer, ids: list[int], choose: Callable[..., Tensor]) -> list[int]:
    """Fill the masks from left to right, so that each prediction sees the earlier ones."""
    device, mask_id = model.frequencies.device, tokenizer.vocab[tokenizer.roles["mask_token"]]
    tokens, specials = torch.tensor([ids], device=device), [tokenizer.vocab[name] for name in tokenizer.special_tokens]
    for position in (position for position, token in enumerate(ids) if token == mask_id):
        hidden = model.encode(tokens, torch.tensor([len(ids)], device=device))[:, position]
        logits = F.linear(hidden, model.head.weight[: tokenizer.vocab_size]).float()
        check_outputs(logits)
        logits[:, specials] = -torch.inf
        tokens[0, position] = int(choose(logits))
        best = zip(*(part.tolist() for part in logits[0].softmax(dim=0).topk(5)), strict=True)
        say("likeliest: " + ", ".join(f"{tokenizer.decode([token]).strip()!r} {share:.0%}" for share, token in best))
    return tokens[0].tolist()


@torch.inference_mode()
def decode_answers(
    model: Seq2Seq, tokenizer: Tokenizer, rows: list[list[int]], max_new_tokens: int, choose: Callable[..., Tensor]
) -> list[list[int]]:
    """The decoder's ids for each row, up to its EOS."""
    device, width, eos_id = model.frequencies.device, max(map(len, rows)), tokenizer.eos_id
    lengths = torch.tensor(list(map(len, rows)), device=device)
    memory = model.encode(torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device), lengths)
    n_steps = min(max_new_tokens, model.config.seq_len)
    caches: list[Caches] = [(KVCache(n_steps), KVCache(width)) for _ in model.decoder.layers]
    generated = torch.full((len(rows), 1), eos_id, device=device)
    while generated.size(1) <= n_steps and not (generated[:, 1:] == eos_id).any(dim=1).all():
        hidden = model.decode(generated[:, -1:], memory, lengths, caches)[:, 0]
        logits = F.linear(hidden, model.head.weight[: tokenizer.vocab_size])
        # No target is empty, but an undertrained tied model tends to repeat the EOS that it starts from.
        if generated.size(1) == 1:
            logits[:, eos_id] = -torch.inf
        ids = choose(logits)
        generated = torch.cat([generated, ids[:, None].to(device)], dim=1)
    return [ids[: [*ids, eos_id].index(eos_id)] for ids in generated[:, 1:].tolist()]


@torch.inference_mode()
def score_corrupted(
    model: Model, objective: Any, folder: DataFolder, limit: int | None, seq_len: int
) -> dict[str, float]:
    """Score a folder's validation split, corrupted as in validation, at the objective's default rates."""
    cfg = Config(objective=objective, seq_len=seq_len, pack=objective not in WITHIN_DOCUMENTS)
    vocabulary, device = Vocabulary(folder.tokenizer, cfg), model.frequencies.device
    windows = PassageWindows(folder, "val", cfg, vocabulary)
    chosen = np.flatnonzero(windows.locate(np.arange(windows.count))[0] < n_validation_tokens(folder, limit))
    total, n_hits, n_targets, size = 0.0, 0, 0, rows_per_batch(seq_len, device)
    with fastest_backends(device, model.config.dim):
        for start in tqdm(range(0, len(chosen), size), leave=False, delay=2):
            batch = BATCH_MAKERS[objective](windows.read(chosen[start : start + size]), vocabulary, cfg)
            predicted = predict_batch(model, batch)
            total, n_hits = total + float(predicted.total), n_hits + int(predicted.hits.sum())
            n_targets += int((batch["targets"] != IGNORE).sum())
    if not n_targets:
        raise UserError("the corpus has no token that this model knows, so there is nothing to mask and predict.")
    return loss_scores(total, n_targets) | {"accuracy": n_hits / n_targets}


def predict_batch(model: Model, arrays: Arrays) -> Predictions:
    """If the batch has `places`, its targets are predicted at those positions, and otherwise at every position."""
    batch = {name: torch.tensor(array, device=model.frequencies.device) for name, array in arrays.items()}
    hidden = model.encode(batch["inputs"], batch["lengths"])
    if isinstance(model, Seq2Seq):
        hidden = model.decode(batch["decoder_inputs"], hidden, batch["lengths"])
    hidden = at_positions(hidden, batch["places"]) if "places" in batch else hidden
    return predict(token_losses, hidden, model.head.weight, batch["targets"])


def texts_of(task: Task, index: int, tokenizer: Tokenizer) -> list[tuple[list[int], int]]:
    """For each choice of a question: the ids of context and choice, and how many at their end are scored."""
    question, prompts = task.questions[index], task.prompts(index)
    pairs = zip(prompts, question.choices, strict=True)
    texts = [f"{prompt} {choice}" if prompt.strip() else choice for prompt, choice in pairs]
    return [(context + ids, len(ids)) for context, ids in split_choices(question, prompts, texts, tokenizer)]


@torch.inference_mode()
def pseudo_log_likelihoods(model: Model, tokenizer: Tokenizer, cfg: Config, task: Task) -> list[np.ndarray]:
    """For each question, (choices,). The context is not scored. A long text is cut to a window around the mask."""
    vocabulary, device = Vocabulary(tokenizer, cfg), model.frequencies.device
    texts = [text for index in range(len(task.questions)) for text in texts_of(task, index, tokenizer)]
    totals, by_length = np.zeros(len(texts)), sorted(range(len(texts)), key=lambda number: len(texts[number][0]))
    with fastest_backends(device, model.config.dim):
        # Batch texts of equal length, so that nothing is padded.
        for length, group in itertools.groupby(tqdm(by_length, leave=False, delay=2), lambda n: len(texts[n][0])):
            gaps = ((number, position) for number in group for position in range(length - texts[number][1], length))
            width = min(length, cfg.window)
            while some := list(itertools.islice(gaps, rows_per_batch(width, device))):
                numbers, positions = np.array(some).T
                starts = (positions - width // 2).clip(0, length - width)
                rows = [texts[number][0][start : start + width] for number, start in zip(numbers, starts, strict=True)]
                batch = with_one_mask(np.array(rows), (positions - starts)[:, None], vocabulary, cfg)
                np.subtract.at(totals, numbers, predict_batch(model, batch).losses[:, 0].cpu().numpy())
    check_outputs(torch.from_numpy(totals))
    return np.split(totals, np.cumsum([len(question.choices) for question in task.questions])[:-1])


def with_one_mask(tokens: np.ndarray, positions: np.ndarray, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    """A batch whose only targets are the tokens at the (B, 1) positions, which are masked as the objective does it."""
    (n_rows, width), eos_id = tokens.shape, vocabulary.tokenizer.eos_id
    has_sentinels = cfg.objective in ("t5", "ul2")
    gap = vocabulary.sentinels[0] if has_sentinels else vocabulary.ids["mask"]
    first, last = (None, eos_id) if cfg.has_decoder else (vocabulary.ids["cls"], vocabulary.ids["sep"])
    first = vocabulary.tokenizer.vocab[MODES[0]] if cfg.objective == "ul2" else first
    inputs, lengths = frame(np.where(np.arange(width) == positions, gap, tokens), np.full(n_rows, width), first, last)
    batch = {"inputs": inputs, "lengths": lengths, "targets": np.take_along_axis(tokens, positions, axis=1)}
    if not cfg.has_decoder:
        return batch | {"places": positions + 1}
    if has_sentinels:  # the token follows its sentinel
        return batch | {"decoder_inputs": np.tile([eos_id, gap], (n_rows, 1)), "places": np.ones_like(positions)}
    # BART generates the whole text.
    return batch | {"decoder_inputs": np.insert(tokens[:, :-1], 0, eos_id, axis=1), "places": positions}
