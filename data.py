"""The order in which tokens are read. Sample i is a pure function of (seed, i), so a resume needs one integer."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from common.errors import UserError
from common.shuffle import shuffled
from config import Config
from tokens.conversation_windows import chat_windows
from tokens.data_folder import SPLITS, DataFolder
from tokens.windows import NO_SAMPLE, DocumentWindows, Rows, Windows

MAX_MIXING_PERIOD = 1_000_000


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
        first = max(self.folders, key=lambda folder: folder.is_chat)  # whose tokenizer has the template
        self.tokenizer, self.is_chat = first.tokenizer, first.is_chat
        for folder in self.folders:
            check_usable(folder, first, cfg.seq_len)
        self.mixture = Mixture(list(cfg.data_dirs.values()))
        self.shares: list[float] = (self.mixture.quotas / self.mixture.quotas.sum()).tolist()
        self.val: Sequence[Windows]
        self.train: Sequence[Windows]
        if self.is_chat:
            if cfg.denoises or cfg.cuda_graphs:
                raise UserError(f"{first.path} holds conversations, which need objective=causal and no cuda_graphs.")
            self.train, self.val = ([chat_windows(folder, split, cfg) for folder in self.folders] for split in SPLITS)
            return
        if cfg.denoises:
            from denoise.vocabulary import Vocabulary
            from tokens.passages import PassageWindows

            vocabulary = Vocabulary(self.tokenizer, cfg)
            self.train, self.val = (
                [PassageWindows(f, split, cfg, vocabulary) for f in self.folders] for split in SPLITS
            )
            return
        self.val = [Windows(folder, "val", cfg.seq_len, keep_tail=True) for folder in self.folders]
        self.train = [
            Windows(folder, "train", cfg.seq_len, keep_tail=False)
            if cfg.pack
            else DocumentWindows(folder, "train", cfg.seq_len)
            for folder in self.folders
        ]

    def read(self, samples: np.ndarray) -> Rows | Any:
        """Rows, or for a denoising objective Passages."""
        sources, turns = self.mixture.locate(samples)
        parts = []
        for source, windows in enumerate(self.train):
            mine = (sources == source) & (samples != NO_SAMPLE)
            chosen = np.full(len(samples), NO_SAMPLE)
            chosen[mine] = shuffled(turns[mine], windows.count, self.cfg.seed + (source << 32))
            parts.append(windows.read(chosen))
        # Each row is zero in all parts but one.
        rows = type(parts[0])(*(functools.reduce(np.add, field) for field in zip(*parts, strict=True)))
        return rows._replace(seeds=np.full(len(samples), self.cfg.seed), samples=samples) if self.cfg.denoises else rows

    def steps_for(self, epochs: float) -> int:
        """Of a mixture, an epoch is as many rows as all its sources hold."""
        return max(1, round(epochs * sum(windows.count for windows in self.train) / self.cfg.batch_size))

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
    if folder.is_chat and folder.tokenizer.chat_template != first.tokenizer.chat_template:
        raise UserError(f"{folder.path} and {first.path} have different chat templates, so they can't be mixed.")
    for split, name in (("val", "validation"), ("train", "training")) if not folder.is_chat else ():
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
