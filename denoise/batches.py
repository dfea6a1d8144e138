"""For each denoising objective: passages of text to a batch, whose shapes follow from the config alone."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from common.errors import UserError
from config import Config
from data import IGNORE, Batch, Counts, Dataset, DocumentWindows, Windows
from denoise.corruptions import (
    SampleRNG,
    choose_groups,
    choose_spans,
    choose_suffix,
    choose_tokens,
    cut_long_words,
    disguise,
    frame,
    infill,
    is_real,
    ngram_starts,
    permute_sentences,
    swap_segments,
    with_sentinels,
)
from denoise.vocabulary import MODES, Vocabulary, most_spans, span_recipes
from tokens.data_folder import DataFolder

Arrays = dict[str, np.ndarray]
VALIDATION_SEED = 2**32  # outside the range of `seed`, so it differs from every run's
MODE_PREFIXES = [f"{mode[1].lower()}_" for mode in MODES]  # of UL2's logged losses
LONGEST_NGRAM = 3
SPARE_TARGETS = 4  # for the sentinels of spans that the end of a document cuts in two


class Passages(NamedTuple):
    """Rows for a denoising objective."""

    tokens: np.ndarray
    lengths: np.ndarray
    marks: np.ndarray  # (rows, width + 1) True where a sentence starts or ends
    seeds: np.ndarray  # (rows,) with `samples`, all that a row's corruption depends on
    samples: np.ndarray


class PassageWindows(Windows):
    """Windows with their sentence boundaries. Read directly, as in validation, every run corrupts them alike."""

    scores_all_text = False

    def __init__(self, folder: DataFolder, split: str, cfg: Config, vocabulary: Vocabulary) -> None:
        super().__init__(folder, split, cfg.window, keep_tail=split == "val", overlap=0)
        self.vocabulary = vocabulary
        self.documents = None if cfg.pack else DocumentWindows(folder, split, cfg.window, overlap=0)
        self.count = (self.documents or self).count

    def spans(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.documents.spans(windows) if self.documents else super().spans(windows)

    def read(self, windows: np.ndarray) -> Passages:
        starts, lengths = self.locate(windows)
        # With a neighbour on each side, which shows whether the window begins and ends with a sentence.
        first = np.maximum(starts - 1, 0)
        around = self.read_tokens(first, np.minimum(starts + lengths + 1, self.n_tokens) - first, self.width + 2)
        eos_id = self.folder.tokenizer.eos_id
        around[starts == 0] = np.insert(around[starts == 0, :-1], 0, eos_id, axis=1)
        marks = self.recorded_marks(starts)
        marks = np.where(marks.any(axis=1, keepdims=True), marks, self.vocabulary.punctuation_marks(around))
        at = np.arange(self.width + 1)
        closes_row = (around[:, 1:] == eos_id) & (at >= lengths[:, None] - 1)  # other EOSs stay with their sentence
        marks = (marks | (around[:, :-1] == eos_id) | closes_row) & (at <= lengths[:, None]) & (lengths > 0)[:, None]
        tokens = around[:, 1:-1] * (at[:-1] < lengths[:, None])
        return Passages(tokens, lengths, marks, np.full(len(windows), VALIDATION_SEED), windows)

    def recorded_marks(self, starts: np.ndarray) -> np.ndarray:
        marks = np.zeros((len(starts), self.width + 1), dtype=bool)
        if self.folder.meta[self.split]["sentences"]:
            # Mapped anew each time, so that its pages don't pile up in this process.
            index = np.asarray(np.memmap(self.folder.path / f"{self.split}.sentences", "<i8", "r"))
            firsts, ends = np.searchsorted(index, [starts, starts + self.width + 1])
            for row, (first, end) in enumerate(zip(firsts, ends, strict=True)):
                marks[row, index[first:end] - starts[row]] = True
        return marks


def n_targets(cfg: Config) -> int:
    """The most targets that a row has."""
    if not cfg.has_decoder:
        return math.ceil(cfg.noise * cfg.window)
    if cfg.objective == "bart":
        return cfg.seq_len
    most = max(math.ceil(rate * cfg.window) + most_spans(cfg.window, span, rate) for _, span, rate in span_recipes(cfg))
    return -(-(most + 1 + SPARE_TARGETS) // 8) * 8


def text_of(rows: Passages, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray, SampleRNG]:
    """Without the EOS that may end a row, since every row gets a closing token anyway."""
    last = rows.tokens[np.arange(len(rows.tokens)), rows.lengths - 1]
    closed = (last == vocabulary.tokenizer.eos_id) & (rows.lengths > 0)
    return rows.tokens, rows.lengths - closed, SampleRNG(rows.seeds, rows.samples)


def free_of(tokens: np.ndarray, lengths: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    return vocabulary.is_ordinary.take(tokens) & is_real(lengths, tokens.shape[1])


def masked(tokens: np.ndarray, chosen: np.ndarray, vocabulary: Vocabulary, cfg: Config, rng: SampleRNG) -> Arrays:
    """Targets are listed with their `places`, so that the head runs on the chosen tokens alone."""
    flat = np.flatnonzero(chosen)
    listed = is_real(np.count_nonzero(chosen, axis=1), n_targets(cfg))
    places, targets = np.zeros(listed.shape, dtype=np.int64), np.full(listed.shape, IGNORE)
    places[listed], targets[listed] = flat % tokens.shape[1], tokens.take(flat)
    mask_id = vocabulary.ids["mask"]
    tokens.put(
        flat, mask_id if cfg.objective == "electra" else disguise(targets, mask_id, vocabulary.ordinary, rng)[listed]
    )
    return {"inputs": tokens, "places": places, "targets": targets}


def roberta(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    tokens, lengths, rng = text_of(rows, vocabulary)
    tokens, lengths = frame(tokens, lengths, vocabulary.ids["cls"], vocabulary.ids["sep"])
    chosen = choose_tokens(free_of(tokens, lengths, vocabulary), cfg.noise, rng)
    return masked(tokens, chosen, vocabulary, cfg, rng) | {"lengths": lengths}


def electra(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    """The generator samples on the device, with `draws` from here, so that it too depends on the sample alone."""
    tokens, lengths, rng = text_of(rows, vocabulary)
    tokens, lengths = frame(tokens, lengths, vocabulary.ids["cls"], vocabulary.ids["sep"])
    free = free_of(tokens, lengths, vocabulary)
    batch = masked(tokens.copy(), choose_tokens(free, cfg.noise, rng), vocabulary, cfg, rng)
    draws = rng.uniform("generator", n_targets(cfg)).astype(np.float32)
    return batch | {
        "lengths": lengths,
        "originals": tokens,
        "judged": free,
        "draws": draws,
        "may_draw": vocabulary.is_ordinary,
    }


def bert(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    """Also ALBERT, which masks runs of words."""
    tokens, lengths, rng = text_of(rows, vocabulary)
    tokens, lengths, swapped, may_swap = swap_segments(tokens, lengths, rows.marks, vocabulary.ids["sep"], rng)
    tokens, lengths = frame(tokens, lengths, vocabulary.ids["cls"], vocabulary.ids["sep"])
    free = free_of(tokens, lengths, vocabulary)
    starts = cut_long_words(vocabulary.starts_word.take(tokens) | ~free)
    if cfg.objective == "albert":
        starts = ngram_starts(starts, LONGEST_NGRAM, rng)
    batch = masked(tokens, choose_groups(free, starts, cfg.noise, rng), vocabulary, cfg, rng)
    return batch | {"lengths": lengths, "swapped": np.where(may_swap, swapped, IGNORE)}


def for_decoder(text: np.ndarray, lengths: np.ndarray, eos_id: int) -> Arrays:
    """The decoder starts from an EOS, and learns to end with one. A row with nothing to predict is not scored."""
    targets, n_scored = frame(text, lengths, None, eos_id)
    scored = is_real(n_scored * (lengths > 0), targets.shape[1])
    decoder_inputs = np.pad(text, ((0, 0), (1, 0)), constant_values=eos_id)
    return {"decoder_inputs": decoder_inputs, "targets": np.where(scored, targets, IGNORE)}


def bart(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    tokens, lengths, rng = text_of(rows, vocabulary)
    shuffled, eos_id = permute_sentences(tokens, lengths, rows.marks, rng), vocabulary.tokenizer.eos_id
    free = free_of(shuffled, lengths, vocabulary)
    holed = infill(shuffled, lengths, free, cfg.noise, cfg.mean_span, vocabulary.ids["mask"], rng)
    inputs, input_lengths = frame(*holed, None, eos_id)
    return {"inputs": inputs, "lengths": input_lengths} | for_decoder(tokens, lengths, eos_id)


def t5(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    """Also UL2, in which each row draws one of several denoisers, and says which by its first token."""
    tokens, lengths, rng = text_of(rows, vocabulary)
    free, recipes, eos_id = free_of(tokens, lengths, vocabulary), span_recipes(cfg), vocabulary.tokenizer.eos_id
    drawn = rng.bits("denoiser", 1)[:, 0] % len(recipes)
    modes, spans, rates = (np.array(column)[drawn] for column in zip(*recipes, strict=True))
    chosen = choose_spans(free, rates, spans, rng)
    if cfg.objective == "ul2":
        chosen = np.where((modes == "[S]")[:, None], choose_suffix(free, rates, rng), chosen)
    source, target = with_sentinels(tokens, lengths, chosen, vocabulary.sentinels, n_targets(cfg) - 1)
    batch, first = for_decoder(*target, eos_id), None
    if cfg.objective == "ul2":
        first = np.array([vocabulary.tokenizer.vocab[mode] for mode in modes])
        batch["modes"] = modes[:, None] == np.array(MODES)
    batch["inputs"], batch["lengths"] = frame(*source, first, eos_id)
    return batch


BATCH_MAKERS = {"bert": bert, "roberta": roberta, "albert": bert, "electra": electra, "bart": bart, "t5": t5, "ul2": t5}


class DenoisingDataset(Dataset):
    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.cfg)

    def windows(self, folder: DataFolder, split: str) -> Windows:
        if folder.is_chat:
            raise UserError(f"{folder.path} holds conversations, which need objective=causal.")
        return PassageWindows(folder, split, self.cfg, self.vocabulary)

    def read(self, samples: np.ndarray) -> Passages:
        return super().read(samples)._replace(seeds=np.full(len(samples), self.cfg.seed), samples=samples)

    def make_batch(self, rows: Passages) -> Batch:
        arrays = BATCH_MAKERS[self.cfg.objective](rows, self.vocabulary, self.cfg) | {"n_read": rows.lengths}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def count(self, batch: Batch) -> Counts:
        """Each part of the loss has its own prefix, and is averaged over its own targets."""
        scored = {"": batch["targets"] != IGNORE}
        if "swapped" in batch:
            scored["sop_"] = batch["swapped"] != IGNORE
        if "judged" in batch:
            scored["detection_"] = batch["judged"]
        for column, prefix in enumerate(MODE_PREFIXES if "modes" in batch else ()):
            scored[prefix] = scored[""] & batch["modes"][:, column, None]
        counts = {
            prefix + name: int(mask.numpy().sum()) for prefix, mask in scored.items() for name in ("loss", "accuracy")
        }
        counts |= {"replaced_share": counts["detection_loss"]} if "judged" in batch else {}
        return {"tokens": int(batch["n_read"].numpy().sum()), **counts}
