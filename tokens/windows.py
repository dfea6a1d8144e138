"""One split of a data folder, cut into the windows that rows are made of."""

import os
from typing import Any, NamedTuple

import numpy as np

from tokens.data_folder import OFFSET, DataFolder

NO_SAMPLE = -1  # an empty row, which fills up a batch that doesn't divide evenly


class Rows(NamedTuple):
    tokens: np.ndarray  # (rows, width) int64, right-padded with zeros
    lengths: np.ndarray  # (rows,) padding is known by position, never by id


class Windows:
    """One split, cut into windows of seq_len + 1 tokens. Neighbours share a token, so each is a target once.

    A denoising objective predicts no next token, and reads them with no `overlap`.
    """

    def __init__(self, folder: DataFolder, split: str, seq_len: int, keep_tail: bool, overlap: int = 1) -> None:
        self.folder, self.split, self.seq_len, self.width = folder, split, seq_len, seq_len + overlap
        self.n_tokens: int = folder.meta[split]["tokens"]
        self.count = (self.n_tokens - overlap + keep_tail * (seq_len - 1)) // seq_len
        # Reads go through pread: the pages of a memory map would count against this process.
        self.file = (folder.path / f"{split}.bin").open("rb", buffering=0)

    def spans(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each window starts, and where the tokens that it may take end."""
        return windows * self.seq_len, np.full(len(windows), self.n_tokens)

    def locate(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's start and length. An empty row has zeros."""
        real = windows != NO_SAMPLE
        starts, ends = self.spans(windows * real)
        return starts * real, np.minimum(ends - starts, self.width) * real

    def read_tokens(self, starts: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
        tokens, dtype = np.zeros((len(starts), width), dtype=np.int64), self.folder.dtype
        for row, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
            if length:
                content = os.pread(self.file.fileno(), length * dtype.itemsize, start * dtype.itemsize)
                tokens[row, :length] = np.frombuffer(content, dtype)
        return tokens

    def read(self, windows: np.ndarray) -> Any:
        starts, lengths = self.locate(windows)
        return Rows(self.read_tokens(starts, lengths, self.width), lengths)


class DocumentWindows(Windows):
    """One document a row. A document longer than the context takes several rows, so no token is lost."""

    def __init__(self, folder: DataFolder, split: str, seq_len: int, overlap: int = 1) -> None:
        super().__init__(folder, split, seq_len, True, overlap)
        self.bounds = np.concatenate([[0], np.fromfile(folder.path / f"{split}.docs", OFFSET).astype(np.int64)])
        # One token is left over: a causal row's last target, or the EOS that a denoiser's row gets anyway.
        self.first_window = np.concatenate([[0], np.cumsum((np.diff(self.bounds) + seq_len - 2) // seq_len)])
        self.count = int(self.first_window[-1])

    def spans(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        documents = np.searchsorted(self.first_window, windows, side="right") - 1
        starts = self.bounds[documents] + (windows - self.first_window[documents]) * self.seq_len
        return starts, self.bounds[documents + 1]
