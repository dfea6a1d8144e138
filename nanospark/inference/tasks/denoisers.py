"""Score a denoising model on a task.

We use the pseudo-log-likelihood (Salazar et al., 2020): the sum of each token's log-probability when it is masked.
Shapes: B rows.
"""

import itertools

import numpy as np
import torch
from tqdm import tqdm

from config import Config
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.devices.device import fastest_backends, rows_per_batch
from nanospark.inference.tasks.likelihood import split_choices
from nanospark.inference.tasks.questions import Task
from nanospark.model_files.weights import check_outputs
from nanospark.objectives.denoise.batches import Arrays
from nanospark.objectives.denoise.corruptions import frame
from nanospark.objectives.denoise.models import Encoder, Seq2Seq
from nanospark.objectives.denoise.objectives import predict_batch
from nanospark.objectives.denoise.vocabulary import MODES, Vocabulary


def texts_of(task: Task, index: int, tokenizer: Tokenizer) -> list[tuple[list[int], int]]:
    """For each choice of a question: the ids of context and choice, and how many at their end are scored."""
    question, prompts = task.questions[index], task.prompts(index)
    pairs = zip(prompts, question.choices, strict=True)
    texts = [f"{prompt} {choice}" if prompt.strip() else choice for prompt, choice in pairs]
    return [(context + ids, len(ids)) for context, ids in split_choices(question, prompts, texts, tokenizer)]


@torch.inference_mode()
def pseudo_log_likelihoods(model: Encoder | Seq2Seq, tokenizer: Tokenizer, cfg: Config, task: Task) -> list[np.ndarray]:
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
                arrays = with_one_mask(np.array(rows), (positions - starts)[:, None], vocabulary, cfg)
                batch = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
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
