"""Seeded randomness without state: every number is a pure function of its seed and its index."""

import numpy as np


def hash64(*values: int | np.ndarray) -> np.ndarray:
    """Mix integers, broadcast against each other, into uniform uint64s (SplitMix64's finaliser)."""
    state = np.zeros(1, dtype=np.uint64)
    for value in values:
        state = (state ^ np.asarray(value).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def shuffled(samples: np.ndarray, n_items: int, seed: int) -> np.ndarray:
    """The item that each sample reads. Every epoch of `n_items` samples is a fresh permutation.

    A Feistel network permutes the range up to the next power of four. An index that lands past `n_items` is
    permuted again (cycle walking), so the result is still a permutation, and no table is needed.

    >>> [sorted(shuffled(np.arange(5) + 5 * epoch, 5, seed=0).tolist()) for epoch in (0, 1)]
    [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4]]
    """
    epochs, items = np.divmod(samples.astype(np.uint64), np.uint64(n_items))
    half_bits = np.uint64(max(1, ((n_items - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = hash64(seed, epochs, np.arange(4)[:, None])  # (rounds, samples)
    pending = np.arange(len(items))
    while len(pending):
        left, right = items[pending] >> half_bits, items[pending] & mask
        for key in keys[:, pending]:
            left, right = right, left ^ (hash64(key ^ right) & mask)
        items[pending] = left << half_bits | right
        pending = pending[items[pending] >= n_items]
    return items.astype(np.int64)
