"""Read windows of text with their sentence boundaries, and corrupt them into batches of fixed shapes."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from config import Config
from data import IGNORE, Batch, Counts, Dataset, DocumentWindows, Windows
from nanospark.common.errors import UserError
from nanospark.objectives.denoise import corruptions as corrupt
from nanospark.objectives.denoise.corruptions import SampleRNG, frame, is_real
from nanospark.objectives.denoise.vocabulary import MODES, Vocabulary, most_spans, span_recipes
from nanospark.token_files.data_folder import DataFolder

Arrays = dict[str, np.ndarray]
VALIDATION_SEED = 2**32  # outside the range of `seed`, so it differs from every run's
MODE_PREFIXES = [f"{mode[1].lower()}_" for mode in MODES]  # UL2 logs r_loss, x_loss and s_loss
LONGEST_NGRAM = 3
SPARE_TARGETS = 4  # room for the extra sentinels of spans that a document's EOS cuts in two


class Passages(NamedTuple):
    """Rows for a denoising objective."""

    tokens: np.ndarray
    lengths: np.ndarray
    marks: np.ndarray  # (rows, width + 1) True where a sentence starts or ends
    seeds: np.ndarray  # (rows,) a row's corruption depends only on its seed and its sample number
    samples: np.ndarray


class PassageWindows(Windows):
    """Windows with their sentence boundaries. They get VALIDATION_SEED, which training then replaces."""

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
        # Read one more token on each side, to see whether the window starts and ends at a sentence boundary.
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
            # We mmap it again each time, or its pages would pile up in resident memory.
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


def unpack(rows: Passages, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray, SampleRNG]:
    """Tokens, lengths and RNG. A row's last EOS is dropped, since every row gets a closing token anyway."""
    last = rows.tokens[np.arange(len(rows.tokens)), rows.lengths - 1]
    closed = (last == vocabulary.tokenizer.eos_id) & (rows.lengths > 0)
    return rows.tokens, rows.lengths - closed, SampleRNG(rows.seeds, rows.samples)


def corruptible(tokens: np.ndarray, lengths: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    return vocabulary.is_ordinary.take(tokens) & is_real(lengths, tokens.shape[1])


def masked(tokens: np.ndarray, chosen: np.ndarray, vocabulary: Vocabulary, cfg: Config, rng: SampleRNG) -> Arrays:
    """Mask `tokens` in place. `places` has each target's position, so that the head runs only on those."""
    flat, mask_id = np.flatnonzero(chosen), vocabulary.ids["mask"]
    listed = is_real(np.count_nonzero(chosen, axis=1), n_targets(cfg))
    places, targets = np.zeros(listed.shape, dtype=np.int64), np.full(listed.shape, IGNORE)
    places[listed], targets[listed] = flat % tokens.shape[1], tokens.take(flat)
    if cfg.objective == "electra":
        tokens.put(flat, mask_id)
    else:
        tokens.put(flat, corrupt.mask_80_10_10(targets, mask_id, vocabulary.ordinary, rng)[listed])
    return {"inputs": tokens, "places": places, "targets": targets}


def roberta(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    """Also ELECTRA, whose generator samples with `draws` from here, so that its samples are reproducible too."""
    tokens, lengths, rng = unpack(rows, vocabulary)
    tokens, lengths = frame(tokens, lengths, vocabulary.ids["cls"], vocabulary.ids["sep"])
    free, batch = corruptible(tokens, lengths, vocabulary), {"lengths": lengths}
    if cfg.objective == "electra":
        draws = rng.uniform("generator", n_targets(cfg)).astype(np.float32)
        batch |= {"originals": tokens.copy(), "judged": free, "draws": draws, "may_draw": vocabulary.is_ordinary}
    return masked(tokens, corrupt.choose_tokens(free, cfg.noise, rng), vocabulary, cfg, rng) | batch


def bert(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    """Also ALBERT, which masks n-grams of words."""
    tokens, lengths, rng = unpack(rows, vocabulary)
    tokens, lengths, swapped, may_swap = corrupt.swap_segments(tokens, lengths, rows.marks, vocabulary.ids["sep"], rng)
    tokens, lengths = frame(tokens, lengths, vocabulary.ids["cls"], vocabulary.ids["sep"])
    free = corruptible(tokens, lengths, vocabulary)
    starts = corrupt.cut_long_words(vocabulary.starts_word.take(tokens) | ~free)
    if cfg.objective == "albert":
        starts = corrupt.ngram_starts(starts, LONGEST_NGRAM, rng)
    batch = masked(tokens, corrupt.choose_groups(free, starts, cfg.noise, rng), vocabulary, cfg, rng)
    return batch | {"lengths": lengths, "swapped": np.where(may_swap, swapped, IGNORE)}


def for_decoder(text: np.ndarray, lengths: np.ndarray, eos_id: int) -> Arrays:
    """The decoder starts from an EOS, and learns to end with one. A row with nothing to predict is not scored."""
    targets, n_scored = frame(text, lengths, None, eos_id)
    scored = is_real(n_scored * (lengths > 0), targets.shape[1])
    decoder_inputs = np.pad(text, ((0, 0), (1, 0)), constant_values=eos_id)
    return {"decoder_inputs": decoder_inputs, "targets": np.where(scored, targets, IGNORE)}


def bart(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    tokens, lengths, rng = unpack(rows, vocabulary)
    shuffled, eos_id = corrupt.permute_sentences(tokens, lengths, rows.marks, rng), vocabulary.tokenizer.eos_id
    free = corruptible(shuffled, lengths, vocabulary)
    infilled = corrupt.infill(shuffled, lengths, free, cfg.noise, cfg.mean_span, vocabulary.ids["mask"], rng)
    inputs, input_lengths = frame(*infilled, None, eos_id)
    return {"inputs": inputs, "lengths": input_lengths} | for_decoder(tokens, lengths, eos_id)


def t5(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    """Also UL2, in which each row draws one of several denoisers, and says which by its first token."""
    tokens, lengths, rng = unpack(rows, vocabulary)
    free, recipes, eos_id = corruptible(tokens, lengths, vocabulary), span_recipes(cfg), vocabulary.tokenizer.eos_id
    drawn = rng.bits("denoiser", 1)[:, 0] % len(recipes)
    modes, spans, rates = (np.array(column)[drawn] for column in zip(*recipes, strict=True))
    chosen = corrupt.choose_spans(free, rates, spans, rng)
    if cfg.objective == "ul2":
        chosen = np.where((modes == "[S]")[:, None], corrupt.choose_suffix(free, rates, rng), chosen)
    source, target = corrupt.with_sentinels(tokens, lengths, chosen, vocabulary.sentinels, n_targets(cfg) - 1)
    batch, first = for_decoder(*target, eos_id), None
    if cfg.objective == "ul2":
        first = np.array([vocabulary.tokenizer.vocab[mode] for mode in modes])
        batch["modes"] = modes[:, None] == np.array(MODES)
    batch["inputs"], batch["lengths"] = frame(*source, first, eos_id)
    return batch


BATCH_MAKERS = {"bert": bert, "roberta": roberta, "albert": bert, "electra": roberta, "bart": bart, "t5": t5, "ul2": t5}


class DenoisingDataset(Dataset):
    scores_every_token = False
    lengths_vary = False  # every row is padded to seq_len

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.cfg)

    def windows(self, folder: DataFolder, split: str) -> Windows:
        if folder.is_chat:
            raise UserError(f"{folder.path} holds conversations, which need objective=causal.")
        return PassageWindows(folder, split, self.cfg, self.vocabulary)

    def read(self, samples: np.ndarray) -> Passages:
        return super().read(samples)._replace(seeds=np.full(len(samples), self.cfg.seed), samples=samples)

    def make_batch(self, rows: Passages, like: Sequence[Passages] = ()) -> Batch:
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
        counts = {part + name: int(scored[part].numpy().sum()) for part in scored for name in ("loss", "accuracy")}
        counts |= {"replaced_share": counts["detection_loss"]} if "judged" in batch else {}
        return {"tokens": int(batch["n_read"].numpy().sum()), **counts}

    def describe_row(self, row: dict[str, np.ndarray], length: int, as_text: Callable[..., str]) -> dict[str, str]:
        inputs, targets = row["inputs"], row["targets"]
        lines, n_scored = {"input": as_text(inputs, int(row["lengths"]))}, int((targets != IGNORE).sum())
        if "decoder_inputs" in row:
            lines |= {"decoder input": as_text(row["decoder_inputs"], n_scored), "scored": as_text(targets)}
        else:  # an encoder is scored only at the corrupted positions
            lines["scored"] = "; ".join(
                f"{at}: {as_text(inputs[at : at + 1])} → {as_text(targets[n : n + 1])}"
                for n, at in enumerate(row["places"][:n_scored])
            )
        if "swapped" in row:
            lines["sentence order"] = {0: "as written", 1: "swapped", IGNORE: "not scored"}[int(row["swapped"])]
        if "judged" in row:
            lines["detection"] = f"the generator fills the masks, and {row['judged'].sum()} tokens are classified"
        return lines
