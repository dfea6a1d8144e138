"""Windows with their sentence boundaries, for the denoising objectives."""

from typing import NamedTuple

import numpy as np

from config import Config
from denoise.vocabulary import Vocabulary
from tokens.data_folder import DataFolder
from tokens.windows import DocumentWindows, Windows

VALIDATION_SEED = 2**32  # which no run has


class Passages(NamedTuple):
    """Rows for a denoising objective."""

    tokens: np.ndarray
    lengths: np.ndarray
    marks: np.ndarray  # (rows, width + 1) True where a sentence starts or ends
    seeds: np.ndarray  # (rows,) with `samples`, all that a row's corruption depends on
    samples: np.ndarray


class PassageWindows(Windows):
    """Windows with their sentence boundaries. Read directly, as in validation, every run corrupts them alike."""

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
