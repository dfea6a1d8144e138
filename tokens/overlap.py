"""How much of the validation split also occurs in training, by spans of 32 tokens.

A sample of val.bin is hashed at every place, and all of train.bin at every eighth, so any shared run of 39 is found.
"""

from pathlib import Path

import numpy as np

from common.shuffle import hash64

STRIDE, SPAN = 8, 32
PIECE, N_PIECES = 4096, 64  # the sample
MULTIPLIERS = hash64(np.arange(STRIDE)) | np.uint64(1)
FILTER_BITS = np.uint64(23)


def span_hashes(ids: np.ndarray) -> np.ndarray:
    """Of the spans that start at 0, STRIDE, 2 x STRIDE and so on."""
    if len(ids) < SPAN:
        return np.zeros(0, np.uint64)
    words = ids[: len(ids) // STRIDE * STRIDE].view(np.uint64).reshape(len(ids) // STRIDE, -1)
    strides = sum(words[:, column] * MULTIPLIERS[column] for column in range(words.shape[1]))
    strides ^= strides >> np.uint64(29)
    n_spans = len(words) - SPAN // STRIDE + 1
    return np.add.reduce([strides[k : k + n_spans] * MULTIPLIERS[4 + k] for k in range(SPAN // STRIDE)])  # type: ignore[index]


def val_overlap(folder: Path, dtype: np.dtype, ends: np.ndarray, is_copied: np.ndarray) -> float:
    """From 0 to 1. A document counts whole, however short, if it `is_copied`; `ends` is where each one ends."""
    n_pieces = -(-int(ends[-1]) // PIECE)
    firsts = np.unique(np.arange(N_PIECES) * n_pieces // N_PIECES) * PIECE
    pieces = [np.fromfile(folder / "val.bin", dtype, PIECE, offset=first * dtype.itemsize) for first in firsts.tolist()]
    sample = np.concatenate(pieces)
    places = np.concatenate([first + np.arange(len(piece)) for first, piece in zip(firsts, pieces, strict=True)])
    hashes = np.zeros(max(len(sample) - SPAN + 1, 0), np.uint64)
    for shift in range(STRIDE):
        hashes[shift::STRIDE] = span_hashes(sample[shift:])
    distinct, which = np.unique(hashes, return_inverse=True)

    found, maybe = np.zeros(len(distinct), dtype=bool), np.zeros(2 ** int(FILTER_BITS), dtype=bool)
    maybe[distinct >> (np.uint64(64) - FILTER_BITS)] = True  # which spares most spans the search
    train, size = folder / "train.bin", 2**19
    for start in range(0, train.stat().st_size // dtype.itemsize if len(distinct) else 0, size):
        spans = span_hashes(np.fromfile(train, dtype, size + SPAN - STRIDE, offset=start * dtype.itemsize))
        spans = spans[maybe.take((spans >> (np.uint64(64) - FILTER_BITS)).view(np.int64))]
        at = np.searchsorted(distinct, spans).clip(max=len(distinct) - 1)
        found[at[distinct[at] == spans]] = True
    covered = is_copied[np.searchsorted(ends, places, side="right")]
    for offset in range(SPAN):
        covered[offset : offset + len(which)] |= found[which]
    return float(covered.mean())
