"""The order in which tokens are read. Sample i is a pure function of (seed, i), so a resume needs one integer."""

import math
import os
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from config import Config
from data_folder import OFFSET, DataFolder
from errors import UserError
from shuffle import shuffled

NO_SAMPLE = -1  # an empty row, which fills up a batch that doesn't divide evenly
MAX_MIXING_PERIOD = 1_000_000


class Rows(NamedTuple):
    tokens: np.ndarray  # (rows, width) int64, right-padded with zeros
    lengths: np.ndarray  # (rows,) padding is known by position, never by id


class Windows:
    """One split, cut into windows of seq_len + 1 tokens. Neighbours share a token, so each is a target once."""

    def __init__(self, folder: DataFolder, split: str, seq_len: int, keep_tail: bool) -> None:
        self.folder, self.seq_len = folder, seq_len
        self.n_tokens: int = folder.meta[split]["tokens"]
        self.count = (self.n_tokens - 1 + keep_tail * (seq_len - 1)) // seq_len
        # Reads go through pread: the pages of a memory map would count against this process.
        self.file = (folder.path / f"{split}.bin").open("rb", buffering=0)

    def spans(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each window starts, and where the tokens that it may take end."""
        return windows * self.seq_len, np.full(len(windows), self.n_tokens)

    def read(self, windows: np.ndarray) -> Rows:
        real = np.flatnonzero(windows != NO_SAMPLE)
        rows = Rows(np.zeros((len(windows), self.seq_len + 1), dtype=np.int64), np.zeros(len(windows), dtype=np.int64))
        starts, ends = self.spans(windows[real])
        rows.lengths[real] = np.minimum(ends - starts, self.seq_len + 1)
        width = self.folder.dtype.itemsize
        for row, start, length in zip(real.tolist(), starts.tolist(), rows.lengths[real].tolist(), strict=True):
            rows.tokens[row, :length] = np.frombuffer(
                os.pread(self.file.fileno(), length * width, start * width), self.folder.dtype
            )
        return rows


class DocumentWindows(Windows):
    """One document a row. A document longer than the context takes several rows, so no token is lost."""

    def __init__(self, folder: DataFolder, split: str, seq_len: int) -> None:
        super().__init__(folder, split, seq_len, keep_tail=True)
        self.bounds = np.concatenate([[0], np.fromfile(folder.path / f"{split}.docs", OFFSET).astype(np.int64)])
        self.first_window = np.concatenate([[0], np.cumsum((np.diff(self.bounds) + seq_len - 2) // seq_len)])
        self.count = int(self.first_window[-1])

    def spans(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        documents = np.searchsorted(self.first_window, windows, side="right") - 1
        return self.bounds[documents] + (windows - self.first_window[documents]) * self.seq_len, self.bounds[
            documents + 1
        ]


class Mixture:
    """Deals samples to sources in a repeating, evenly spread pattern that holds the weights exactly.

    >>> Mixture([2, 1]).locate(np.arange(6))
    (array([0, 1, 0, 0, 1, 0]), array([0, 0, 1, 2, 1, 3]))
    """

    def __init__(self, weights: list[float]) -> None:
        shares = [Fraction(weight / sum(weights)).limit_denominator(MAX_MIXING_PERIOD) for weight in weights]
        period = min(math.lcm(*(share.denominator for share in shares)), MAX_MIXING_PERIOD)
        self.quotas = np.array([max(1, round(share * period)) for share in shares])
        turns = np.concatenate([np.arange(quota) for quota in self.quotas])
        sources = np.repeat(np.arange(len(weights)), self.quotas)
        order = np.argsort((turns + 0.5) / self.quotas[sources], kind="stable")
        self.sources, self.turns = sources[order], turns[order]

    def locate(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's source, and its number among that source's samples."""
        periods, places = np.divmod(samples, len(self.sources))
        return self.sources[places], periods * self.quotas[self.sources[places]] + self.turns[places]


class Dataset:
    """The folders that a run trains and validates on."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.folders = [DataFolder(path) for path in cfg.data_dirs]
        self.tokenizer = self.folders[0].tokenizer
        for folder in self.folders:
            check_usable(folder, self.folders[0], cfg.seq_len)
        self.mixture = Mixture(list(cfg.data_dirs.values()))
        self.shares: list[float] = (self.mixture.quotas / self.mixture.quotas.sum()).tolist()
        self.val = [Windows(folder, "val", cfg.seq_len, keep_tail=True) for folder in self.folders]
        self.train = [
            Windows(folder, "train", cfg.seq_len, keep_tail=False)
            if cfg.pack
            else DocumentWindows(folder, "train", cfg.seq_len)
            for folder in self.folders
        ]

    def read(self, samples: np.ndarray) -> Rows:
        sources, turns = self.mixture.locate(samples)
        parts = []
        for source, windows in enumerate(self.train):
            mine = (sources == source) & (samples != NO_SAMPLE)
            chosen = np.full(len(samples), NO_SAMPLE)
            chosen[mine] = shuffled(turns[mine], windows.count, self.cfg.seed + (source << 32))
            parts.append(windows.read(chosen))
        return Rows(
            *(np.sum(part, axis=0) for part in zip(*parts, strict=True))
        )  # each row is zero in all parts but one

    def epochs(self) -> list[float]:
        """How often the whole run reads each source."""
        samples = self.cfg.max_steps * self.cfg.batch_size
        return [samples * share / windows.count for share, windows in zip(self.shares, self.train, strict=True)]

    def identity(self) -> list[str]:
        return [
            f"{folder.identity()} x{quota}" for folder, quota in zip(self.folders, self.mixture.quotas, strict=True)
        ]


def check_usable(folder: DataFolder, first: DataFolder, seq_len: int) -> None:
    if folder.tokenizer.fingerprint != first.tokenizer.fingerprint:
        raise UserError(
            f"{folder.path} and {first.path} have different tokenizers, so they can't be mixed. "
            f"Prepare one again with --tokenizer={first.path}."
        )
    for split, name in (("val", "validation"), ("train", "training")):
        if (found := folder.meta[split]["tokens"]) <= seq_len:
            raise UserError(
                f"the {name} split of {folder.path} has {found} tokens, and seq_len={seq_len} needs {seq_len + 1}. "
                "Lower seq_len, or prepare more text (or another val_fraction) in a new --data_dir."
            )


def deal(samples: np.ndarray, rank: int, world_size: int, micro_batch_size: int) -> np.ndarray:
    """(micro-batches, micro_batch_size) one rank's part. Every rank gets the same shape, so none waits alone.

    >>> deal(np.arange(5), rank=1, world_size=2, micro_batch_size=3)
    array([[ 1,  3, -1]])
    """
    padded = np.pad(samples, (0, -len(samples) % (world_size * micro_batch_size)), constant_values=NO_SAMPLE)
    return padded[rank::world_size].reshape(-1, micro_batch_size)
