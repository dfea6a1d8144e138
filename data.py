"""Token files to batches: windows of tokens, their shuffled order, the split over ranks, and prefetching.

Sample i of a run depends only on the seed and on i. So a resume needs nothing but the step, and reads the same samples
on any number of GPUs.
"""

import functools
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from config import Config
from nanospark.common.errors import UserError
from nanospark.common.prefetch import ahead, prefetch
from nanospark.common.shuffle import shuffled
from nanospark.devices.distributed import pin_memory, rank, start_sum_over_ranks, to_device, world_size
from nanospark.token_files.data_folder import DataFolder

Batch = dict[str, torch.Tensor]  # the keyword arguments of the model's forward
Counts = dict[str, float]  # "tokens", and for a loss that is not summed over all tokens, the number of its terms

IGNORE = -100  # a target that the loss skips, as in model.py
NO_SAMPLE = -1  # an empty row, which fills up a batch that does not divide evenly
N_SHAPES = 4  # under CUDA graphs, a size that varies is padded to one of this many
MAX_MIXING_PERIOD = 1_000_000
GOLDEN_RATIO = (1 + 5**0.5) / 2


class Rows(NamedTuple):
    tokens: np.ndarray  # (rows, width) int64, right-padded with zeros
    lengths: np.ndarray  # (rows,) padding is recognised by its position, never by its id


class Windows:
    """One split, cut into windows of seq_len + 1 tokens. Neighbours overlap by one, so every token is a target once."""

    scores_all_text = True  # so the loss can be converted to bits per byte

    def __init__(self, folder: DataFolder, split: str, seq_len: int, keep_tail: bool, overlap: int = 1) -> None:
        self.folder, self.split, self.seq_len, self.width = folder, split, seq_len, seq_len + overlap
        self.n_tokens: int = folder.meta[split]["tokens"]
        n_whole, n_left = divmod(self.n_tokens - overlap, seq_len)
        self.count = n_whole + 1 if keep_tail and n_left else n_whole
        # We use pread, because the pages of a memmap would pile up in this process's resident memory.
        self.file = (folder.path / f"{split}.bin").open("rb", buffering=0)

    def spans(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each window starts, and the offset that it must not read past."""
        return windows * self.seq_len, np.full(len(windows), self.n_tokens)

    def locate(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's start and length. Both are 0 for an empty row."""
        is_real = windows != NO_SAMPLE
        starts, ends = self.spans(windows * is_real)
        return starts * is_real, np.minimum(ends - starts, self.width) * is_real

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

    def n_scored_bytes(self) -> int | None:
        """The size of the text that the targets encode."""
        return self.folder.meta[self.split]["bytes"] if self.scores_all_text else None


class ShiftedWindows(Windows):
    """For shift_windows: each epoch cuts the text at other places, so a token gets a different context each time."""

    def spans(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epochs, windows = np.divmod(windows, self.count)
        offsets = (epochs * GOLDEN_RATIO % 1 * self.seq_len).astype(np.int64)  # spread evenly for any number of epochs
        starts, ends = super().spans(windows)
        return np.minimum(starts + offsets, ends - self.width), ends


class DocumentWindows(Windows):
    """For pack=False: one document per row. A document longer than the context takes several rows."""

    def __init__(self, folder: DataFolder, split: str, seq_len: int, overlap: int = 1) -> None:
        super().__init__(folder, split, seq_len, True, overlap)
        self.bounds = np.concatenate([[0], folder.document_ends(split)])
        # A document's last token is only a target, so it never needs a row of its own.
        self.first_window = np.concatenate([[0], np.cumsum((np.diff(self.bounds) + seq_len - 2) // seq_len)])
        self.count = int(self.first_window[-1])

    def spans(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        documents = np.searchsorted(self.first_window, windows, side="right") - 1
        starts = self.bounds[documents] + (windows - self.first_window[documents]) * self.seq_len
        return starts, self.bounds[documents + 1]


class Mixture:
    """Assigns samples to data folders in a repeating, evenly spread pattern that matches their weights exactly.

    >>> Mixture([2, 1]).locate(np.arange(6))
    (array([0, 1, 0, 0, 1, 0]), array([0, 0, 1, 2, 1, 3]))
    """

    def __init__(self, weights: list[float]) -> None:
        shares = [Fraction(weight / sum(weights)).limit_denominator(MAX_MIXING_PERIOD) for weight in weights]
        period = min(math.lcm(*(share.denominator for share in shares)), MAX_MIXING_PERIOD)
        self.quotas = np.array([max(1, round(share * period)) for share in shares])  # each folder's samples per period
        numbers = np.concatenate([np.arange(quota) for quota in self.quotas])
        sources = np.repeat(np.arange(len(weights)), self.quotas)
        order = np.argsort((numbers + 0.5) / self.quotas[sources], kind="stable")
        self.sources, self.numbers = sources[order], numbers[order]

    def locate(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's folder, and its number among that folder's samples."""
        periods, offsets = np.divmod(samples, len(self.sources))
        return self.sources[offsets], periods * self.quotas[self.sources[offsets]] + self.numbers[offsets]


class Dataset:
    """The data folders of a run, read for next-token prediction. Chat and denoising have subclasses."""

    scores_every_token = True  # so with pack=True, all training rows have the same counts
    rows_are_padded = False  # if True, the data's size does not tell how many rows an epoch has

    def __init__(self, cfg: Config, to_score: DataFolder | None = None) -> None:
        """score.py gives one folder `to_score`, of which only the validation split is read."""
        self.cfg = cfg
        self.folders = [to_score] if to_score else [DataFolder(path) for path in cfg.data_dirs]
        first = max(self.folders, key=lambda folder: folder.is_chat)  # its tokenizer has the chat template, if any
        self.tokenizer = first.tokenizer
        to_train_on = [] if to_score else self.folders
        for folder in to_train_on:
            check_trainable(folder, first, cfg.seq_len)
        self.mixture = Mixture(list(cfg.data_dirs.values()))
        self.shares: list[float] = (self.mixture.quotas / self.mixture.quotas.sum()).tolist()
        self.train = [self.windows(folder, "train") for folder in to_train_on]
        self.val = [self.windows(folder, "val") for folder in self.folders]

    @property
    def lengths_vary(self) -> bool:
        """This and the next tell the compiler which shapes are dynamic."""
        return not self.cfg.pack

    @property
    def n_targets_vary(self) -> bool:
        return self.lengths_vary

    def windows(self, folder: DataFolder, split: str) -> Windows:
        if split == "train" and not self.cfg.pack:
            return DocumentWindows(folder, split, self.cfg.seq_len)
        if split == "train" and self.cfg.shift_windows:
            return ShiftedWindows(folder, split, self.cfg.seq_len, keep_tail=False)
        return Windows(folder, split, self.cfg.seq_len, keep_tail=split == "val")

    def read(self, samples: np.ndarray) -> Any:
        """The rows of these training samples. Each epoch visits every window once, in a new order."""
        sources, numbers = self.mixture.locate(samples)
        parts = []
        for source, windows in enumerate(self.train):
            mine = (sources == source) & (samples != NO_SAMPLE)
            chosen = np.full(len(samples), NO_SAMPLE)
            chosen[mine] = shuffled(numbers[mine], windows.count, self.cfg.seed + (source << 32))
            if isinstance(windows, ShiftedWindows):  # which numbers its windows on through the epochs
                chosen[mine] += numbers[mine] // windows.count * windows.count
            parts.append(windows.read(chosen))
        # Each row is all zeros in every part but one, so adding the parts merges them.
        return type(parts[0])(*(functools.reduce(np.add, field) for field in zip(*parts, strict=True)))

    def make_batch(self, rows: Any, like: Sequence[Any] = ()) -> Batch:
        """(B, T) inputs and targets. A token's target is the next token, and the target of padding is IGNORE.

        For CUDA graphs, `like` has the rows of all the step's micro-batches, which then share one of a few shapes.
        """
        width, multiple = rows.tokens.shape[1] - 1, self.cfg.pad_multiple
        if not self.cfg.pack:
            longest = max(part.lengths.max() - 1 for part in like or [rows])
            multiple *= math.ceil(width / N_SHAPES / multiple) if like else 1
            width = min(width, math.ceil(max(longest, 1) / multiple) * multiple)
        is_real = np.arange(1, width + 1) < rows.lengths[:, None]
        inputs, targets = rows.tokens[:, :width].copy(), np.where(is_real, rows.tokens[:, 1 : width + 1], IGNORE)
        return {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}

    def count(self, batch: Batch) -> Counts:
        return {"tokens": int(np.count_nonzero(batch["targets"].numpy() != IGNORE))}

    def describe(self) -> list[str]:
        """Anything more to print before training."""
        return []

    def describe_row(self, row: dict[str, np.ndarray], length: int, as_text: Callable[..., str]) -> dict[str, str]:
        """What --show prints for one row of a batch, which has `length` tokens before its padding."""
        return {"input": as_text(row["inputs"], length), "scored": as_text(row["targets"])}

    @property
    def samples_validation(self) -> bool:
        """Whether eval_tokens leaves out any of the validation text."""
        return any((self.cfg.eval_tokens or math.inf) <= (each.count - 1) * each.seq_len for each in self.val)

    def steps_for(self, epochs: float) -> int:
        """An epoch of a mixture has as many rows as all its folders together."""
        return max(1, round(epochs * sum(windows.count for windows in self.train) / self.cfg.batch_size))

    def epochs(self, n_steps: int) -> list[float]:
        """How many times these steps read each folder."""
        samples = n_steps * self.cfg.batch_size
        return [samples * share / windows.count for share, windows in zip(self.shares, self.train, strict=True)]


def check_trainable(folder: DataFolder, first: DataFolder, seq_len: int) -> None:
    if folder.tokenizer.fingerprint != first.tokenizer.fingerprint:
        raise UserError(
            f"{folder.path} and {first.path} have different tokenizers, so they can't be mixed. "
            f"Prepare one again with --tokenizer={first.path}."
        )
    for split, name in (("val", "validation"), ("train", "training")):
        found = folder.meta[split]["tokens"]
        if found <= seq_len and not folder.is_chat:
            raise UserError(
                f"the {name} split of {folder.path} has {found} tokens, and seq_len={seq_len} needs {seq_len + 1}. "
                "Lower seq_len, or prepare more text (or another val_fraction) in a new --data_dir."
            )


def split_over_ranks(samples: np.ndarray, rank: int, world_size: int, micro_batch_size: int) -> np.ndarray:
    """Rank r gets samples r, r + world_size, and so on. Every rank gets equally many, so none is left waiting.

    >>> split_over_ranks(np.arange(5), rank=1, world_size=2, micro_batch_size=3)
    array([ 1,  3, -1])
    """
    padded = np.pad(samples, (0, -len(samples) % (world_size * micro_batch_size)), constant_values=NO_SAMPLE)
    return padded[rank::world_size]


def load_batches(
    data: Dataset,
    read: Callable[..., Any],
    steps: Iterable[np.ndarray],
    micro_batch_size: int,
    device: torch.device,
    same_counts: bool = False,
    few_shapes: Callable[[], bool] = lambda: False,
) -> Iterator[tuple[list[Batch], Counts]]:
    """For each array of sample numbers in `steps`: this rank's micro-batches, and the counts over all ranks."""

    def load(samples: np.ndarray) -> tuple[list[Batch], Counter[str]]:
        mine = split_over_ranks(samples, rank(), world_size(), micro_batch_size)
        rows, counts = read(mine), Counter[str]()
        fields = (np.split(field, len(mine) // micro_batch_size) for field in rows)
        parts = [type(rows)(*part) for part in zip(*fields, strict=True)]
        like = parts if few_shapes() else ()
        batches = [data.make_batch(part, like) for part in parts]
        for batch in batches:
            counts.update(data.count(batch))
        return [pin_memory(batch, device) for batch in batches], counts

    def start_counting(batches: list[Batch], counts: Counter[str]) -> tuple[Any, Any, Callable[[], list[float]]]:
        if same_counts:
            return batches, counts, lambda: [count * world_size() for count in counts.values()]
        return batches, counts, start_sum_over_ranks(list(counts.values()))

    # A thread loads up to three steps ahead. The ranks add up their counts one step ahead, so no step waits for that.
    loaded = prefetch(map(load, steps), n_ahead=2)
    counting = ahead(itertools.starmap(start_counting, loaded), n_ahead=1)
    while True:
        with torch.profiler.record_function("data"):  # for bench.py --profile
            step = next(counting, None)
            if step is None:
                return
            batches, counts, wait_for_totals = step
            batches = [to_device(batch, device) for batch in batches]
            totals = dict(zip(counts, wait_for_totals(), strict=True))
        yield batches, totals


def with_noise(batch: Batch, rate: float, vocab_size: int) -> Batch:
    """Replace some inputs with random tokens, and leave the targets alone. This helps a run that repeats its text."""
    inputs = batch["inputs"]
    is_replaced = torch.rand(inputs.shape, device=inputs.device) < rate
    return batch | {"inputs": torch.where(is_replaced, torch.randint_like(inputs, vocab_size), inputs)}


def training_batches(
    data: Dataset, first_step: int, device: torch.device, few_shapes: Callable[[], bool] = lambda: False
) -> Iterator[tuple[list[Batch], Counts]]:
    """Step s reads the batch_size samples that start at s x batch_size, however many ranks there are.

    `few_shapes` says whether CUDA graphs are still in use, since only they are worth the extra padding.
    """
    cfg = data.cfg
    samples = (step * cfg.batch_size + np.arange(cfg.batch_size) for step in itertools.count(first_step))
    # If every rank has the same counts, a step needs no all-reduce for them.
    same_counts = data.scores_every_token and cfg.pack and cfg.batch_size % world_size() == 0
    return load_batches(data, data.read, samples, cfg.micro_batch, device, same_counts, few_shapes)
