"""Masking, sentence reordering and span corruption. Each row's result depends only on its tokens and its `SampleRNG`.

Shapes: B rows, T tokens. `free` is a (B, T) mask of the tokens that may be corrupted: no padding and no special token.
`marks` is a (B, T + 1) mask of sentence boundaries, where entry t is the boundary before token t.
"""

import math
import zlib

import numpy as np

from nanospark.common.shuffle import hash64

PerRow = np.ndarray | float  # (B,) values, or one for all rows
Rows = tuple[np.ndarray, np.ndarray]  # (B, T) tokens, and their (B,) lengths before the padding

MAX_WORD_TOKENS = 16  # in a longer word, as in a language without spaces, each token counts as a word


class SampleRNG:
    """Random numbers that depend only on the seed, the sample's index and a `purpose` string."""

    def __init__(self, seed: int | np.ndarray, samples: np.ndarray) -> None:
        self.keys = hash64(seed, samples)

    def bits(self, purpose: str, n: int) -> np.ndarray:
        """(B, n) uint32"""
        pairs = hash64(self.keys[:, None] ^ np.uint64(zlib.crc32(purpose.encode())), np.arange((n + 1) // 2))
        return pairs.view(np.uint32)[:, :n]

    def uniform(self, purpose: str, n: int) -> np.ndarray:
        """(B, n) floats, strictly between 0 and 1."""
        return (self.bits(purpose, n) + 0.5) / 2**32

    def round(self, purpose: str, values: np.ndarray) -> np.ndarray:
        """Stochastic rounding of (B,) values, which keeps their mean."""
        return (values + self.uniform(purpose, 1)[:, 0]).astype(np.int64)


def is_real(lengths: np.ndarray, width: int) -> np.ndarray:
    return np.arange(width) < lengths[:, None]


def run_starts(mask: np.ndarray) -> np.ndarray:
    starts = mask.copy()
    starts[:, 1:] &= ~mask[:, :-1]
    return starts


def pack_left(values: np.ndarray, keep: np.ndarray, width: int, fill: int = 0) -> Rows:
    """Move the kept values to the start of each row. Also returns how many each row has.

    >>> pack_left(np.array([[5, 6, 7]]), np.array([[False, True, True]]), width=4)
    (array([[6, 7, 0, 0]]), array([2]))
    """
    lengths, packed = np.count_nonzero(keep, axis=1), np.full((len(keep), width), fill)
    packed[is_real(lengths, width)] = np.broadcast_to(values, keep.shape)[keep]
    return packed, lengths


def splice(tokens: np.ndarray, keep: np.ndarray, extra: np.ndarray | int, insert: np.ndarray, width: int) -> Rows:
    """Keep the tokens where `keep` is true, and insert `extra` before each position where `insert` is.

    >>> splice(np.array([[5, 6, 7]]), np.array([[True, False, True]]), 9, np.array([[True, True, False]]), width=4)
    (array([[9, 5, 9, 7]]), array([4]))
    """
    values = np.stack([np.broadcast_to(extra, tokens.shape), tokens], axis=2).reshape(len(tokens), -1)
    return pack_left(values, np.stack([insert, keep], axis=2).reshape(len(tokens), -1), width)


def frame(tokens: np.ndarray, lengths: np.ndarray, first: np.ndarray | int | None, last: int) -> Rows:
    """Put a token before each row (unless `first` is None) and one after it, such as [CLS] and [SEP].

    >>> frame(np.array([[5, 6, 0]]), np.array([2]), first=1, last=2)
    (array([[1, 5, 6, 2, 0]]), array([4]))
    """
    offset = int(first is not None)
    framed = np.zeros((len(tokens), tokens.shape[1] + offset + 1), dtype=np.int64)
    framed[:, offset:-1] = tokens
    if first is not None:
        framed[:, 0] = first
    framed[np.arange(len(tokens)), lengths + offset] = last
    return framed, lengths + offset + 1


# Masking, for encoders


def noise_budget(free: np.ndarray, rate: PerRow, rng: SampleRNG) -> np.ndarray:
    """(B,) how many tokens to corrupt: at least one, but not all, unless the row has only one."""
    n_free = np.count_nonzero(free, axis=1)
    return np.minimum(rng.round("budget", rate * n_free).clip(1, np.maximum(n_free - 1, 1)), n_free)


def choose_tokens(free: np.ndarray, rate: float, rng: SampleRNG) -> np.ndarray:
    """RoBERTa masks single tokens.

    >>> choose_tokens(np.ones((1, 8), bool), 0.25, SampleRNG(0, np.array([0]))).astype(int)
    array([[0, 0, 1, 0, 0, 1, 0, 0]])
    """
    return choose_among(free, noise_budget(free, rate, rng), rng, "tokens")


def choose_among(allowed: np.ndarray, counts: np.ndarray, rng: SampleRNG, purpose: str) -> np.ndarray:
    """Choose `counts` of each row's allowed positions, uniformly at random."""
    width = allowed.shape[1]
    # A key's low bits hold its position, so there are no ties, and a threshold selects exactly `counts` keys.
    keys = rng.bits(purpose, width) << np.uint32(width.bit_length()) | np.arange(width, dtype=np.uint32)
    keys |= allowed.astype(np.uint32) - np.uint32(1)  # all ones where it is not allowed
    last = np.sort(keys, axis=1)[np.arange(len(keys)), counts - 1]
    return (keys <= last[:, None]) & allowed & (counts > 0)[:, None]


def group_sizes(starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat index and the size of each group. A row's first token starts one."""
    firsts = np.flatnonzero(starts | (np.arange(starts.shape[1]) == 0))
    return firsts, np.diff(firsts, append=starts.size)


def cut_long_words(starts: np.ndarray) -> np.ndarray:
    _, sizes = group_sizes(starts)
    return starts | np.repeat(sizes > MAX_WORD_TOKENS, sizes).reshape(starts.shape)


def ngram_starts(word_starts: np.ndarray, longest: int, rng: SampleRNG) -> np.ndarray:
    """ALBERT's groups: runs of n words, with a probability in proportion to 1/n.

    >>> ngram_starts(np.ones((1, 10), bool), 3, SampleRNG(0, np.array([0]))).astype(int)
    array([[1, 0, 0, 1, 1, 1, 1, 0, 1, 1]])
    """
    n_rows, width = word_starts.shape
    weights = np.cumsum(1 / np.arange(1, longest + 1))
    sizes = 1 + np.searchsorted(weights / weights[-1], rng.uniform("ngrams", width))
    opens_group = np.zeros((n_rows, longest * width + 2), dtype=bool)  # by the word's number, from 1
    np.put_along_axis(opens_group, 1 + sizes.cumsum(axis=1) - sizes, True, axis=1)
    return word_starts & np.take_along_axis(opens_group, word_starts.cumsum(axis=1), axis=1)


def choose_groups(free: np.ndarray, starts: np.ndarray, rate: float, rng: SampleRNG) -> np.ndarray:
    """BERT masks whole words: take the groups that `starts` marks in random order, until the budget is used.

    >>> starts = np.array([[1, 0, 1, 0, 1, 0, 1, 0]], bool)
    >>> choose_groups(np.ones((1, 8), bool), starts, 0.25, SampleRNG(0, np.array([0]))).astype(int)
    array([[0, 0, 0, 0, 0, 0, 1, 1]])
    """
    n_rows, width = free.shape
    starts = starts & free | run_starts(free)
    firsts, all_sizes = group_sizes(starts | ~free)
    size_at = np.zeros(free.size, dtype=np.int32)
    size_at[firsts] = all_sizes
    low = np.uint32(2 ** width.bit_length() - 1)
    keys = rng.bits("groups", width) & ~low | np.arange(width, dtype=np.uint32)  # as in choose_among
    keys |= starts.astype(np.uint32) - np.uint32(1)
    positions = (np.sort(keys, axis=1)[:, : 2 * math.ceil(rate * width) + 8] & low).astype(np.int64)  # (B, n)
    is_open = positions < width
    positions = np.minimum(positions, width - 1) + width * np.arange(n_rows)[:, None]
    sizes, room, taken = size_at[positions], noise_budget(free, rate, rng)[:, None], np.zeros_like(is_open)
    for _ in range(3):  # a group that is too large is skipped, and later, smaller ones fill the budget
        is_open &= ~taken & (sizes <= room)
        more = is_open & ((sizes * is_open).cumsum(axis=1) <= room)
        taken, room = taken | more, room - (sizes * more).sum(axis=1, keepdims=True)
    return runs_to_mask(positions[taken], sizes[taken], free.shape)


def runs_to_mask(firsts: np.ndarray, sizes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A mask of the runs that begin at the flat indices `firsts`."""
    covered = np.zeros(math.prod(shape), dtype=bool)
    covered[np.repeat(firsts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())] = True
    return covered.reshape(shape)


def mask_80_10_10(targets: np.ndarray, mask_id: int, ordinary: np.ndarray, rng: SampleRNG) -> np.ndarray:
    """The input for each chosen token: 80% the mask, 10% a random ordinary token, and 10% unchanged.

    >>> mask_80_10_10(np.full((1, 12), 5), 0, np.array([7]), SampleRNG(0, np.array([4])))
    array([[0, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 5]])
    """
    which, fate = np.divmod(rng.bits("disguise", targets.shape[1]), np.uint32(10))  # this name seeds it, so keep it
    return np.where(fate < 8, mask_id, np.where(fate == 8, ordinary[which % np.uint32(len(ordinary))], targets))


# Sentences


def random_cut(inner: np.ndarray, lengths: np.ndarray, rng: SampleRNG) -> np.ndarray:
    """(B,) one of the `inner` boundaries, or in a row that has none, a position in its middle third."""
    thrice = 3 * np.arange(inner.shape[1])
    middle = (thrice >= lengths[:, None]) & (thrice <= 2 * lengths[:, None])
    allowed = np.where(inner.any(axis=1, keepdims=True), inner, middle)
    return (allowed * rng.uniform("cut", inner.shape[1])).argmax(axis=1)


def swap_segments(
    tokens: np.ndarray, lengths: np.ndarray, marks: np.ndarray, sep_id: int, rng: SampleRNG
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Split each row into two segments with a separator between them, and swap them in half of the rows.

    Returns the tokens, their lengths, which rows were swapped, and which rows could have been.
    A partial sentence at either end of the window stays where it is, since it would give the order away.
    So a row that has a boundary, but not two whole sentences, is never swapped.

    >>> marks = np.array([[0, 1, 0, 1, 1, 0]], bool)
    >>> swap_segments(np.array([[1, 2, 2, 3, 4]]), np.array([5]), marks, 9, SampleRNG(0, np.array([1])))
    (array([[1, 3, 9, 2, 2, 4]]), array([6]), array([ True]), array([ True]))
    """
    width = tokens.shape[1]
    at = np.arange(width + 1)
    marks = marks & (at <= lengths[:, None])
    has_two = np.count_nonzero(marks, axis=1) >= 3
    first = np.where(has_two, marks.argmax(axis=1), 0)[:, None]
    last = np.where(has_two, width - marks[:, ::-1].argmax(axis=1), lengths)[:, None]
    inner = marks & (first < at) & (at < last)
    cut = random_cut(inner, lengths, rng)[:, None]
    may_swap = (has_two | ~inner.any(axis=1)) & (lengths > 1)
    swapped = (rng.uniform("swap", 1) < 0.5) & may_swap[:, None]
    middle = np.where(swapped, first + last - cut, cut)
    source = at - (at > middle)  # the separator takes one position
    rotated = first + (source + cut - 2 * first) % np.maximum(last - first, 1)
    source = np.where(swapped & (first <= source) & (source < last), rotated, source)
    ordered = np.take_along_axis(tokens, source.clip(max=width - 1), axis=1)
    return np.where(at == middle, sep_id, ordered), lengths + 1, swapped[:, 0], may_swap


def permute_sentences(tokens: np.ndarray, lengths: np.ndarray, marks: np.ndarray, rng: SampleRNG) -> np.ndarray:
    """BART's sentence permutation.

    >>> marks = np.array([[1, 0, 1, 1, 0, 1]], bool)
    >>> permute_sentences(np.array([[1, 1, 2, 3, 3]]), np.array([5]), marks, SampleRNG(0, np.array([1])))
    array([[2, 3, 3, 1, 1]])
    """
    width = tokens.shape[1]
    real = is_real(lengths, width)
    inner = marks[:, :width] & real & (np.arange(width) > 0)
    inner[np.arange(len(tokens)), random_cut(inner, lengths, rng)] = True
    ranks = np.take_along_axis(rng.uniform("order", width + 1), inner.cumsum(axis=1), axis=1)
    return np.take_along_axis(tokens, np.where(real, ranks, 1).argsort(axis=1, kind="stable"), axis=1)


# Spans, for encoder-decoders


def place_spans(
    free: np.ndarray, sizes: np.ndarray, counts: np.ndarray, rng: SampleRNG
) -> tuple[np.ndarray, np.ndarray]:
    """Scatter the first `counts` spans of `sizes` over the free tokens, in order and never touching.

    Returns the tokens in a span, and (B, T + 1) the positions of the empty spans. A special token cuts a span in two.
    """
    n_rows, width = free.shape
    used = is_real(counts, sizes.shape[1])
    sizes = sizes * used
    n_free = np.count_nonzero(free, axis=1)
    # Each span takes its own gap between the tokens that stay.
    gaps = choose_among(is_real(n_free - sizes.sum(axis=1) + 1, width + 1), counts, rng, "gaps")
    firsts = (pack_left(np.arange(width + 1), gaps, sizes.shape[1])[0] + sizes.cumsum(axis=1) - sizes)[used]
    rows, sizes = np.nonzero(used)[0], sizes[used]
    chosen, empty = np.zeros_like(free), np.zeros((n_rows, width + 1), dtype=bool)
    chosen[free] = runs_to_mask(rows * width + firsts, sizes, free.shape)[is_real(n_free, width)]
    after_free = pack_left(np.arange(1, width + 1), free, width)[0]
    rows, firsts = rows[sizes == 0], firsts[sizes == 0]
    empty[rows, np.where(firsts > 0, after_free[rows, firsts - 1], 0)] = True
    return chosen, empty


def choose_spans(free: np.ndarray, rate: PerRow, mean_span: PerRow, rng: SampleRNG) -> np.ndarray:
    """T5's span corruption: divide the budget at random into spans that average `mean_span` tokens.

    >>> choose_spans(np.ones((1, 12), bool), 0.5, 3, SampleRNG(0, np.array([0]))).astype(int)
    array([[0, 0, 0, 1, 1, 1, 1, 0, 0, 1, 1, 0]])
    """
    width, budget = free.shape[1], noise_budget(free, rate, rng)
    most = np.minimum(budget, np.count_nonzero(free, axis=1) - budget + 1)
    counts = np.minimum(rng.round("spans", budget / mean_span).clip(min=1), most)
    cuts = choose_among(is_real(budget - 1, width), (counts - 1).clip(min=0), rng, "sizes")
    ends = np.minimum(pack_left(np.arange(1, width + 1), cuts, width, fill=width)[0], budget[:, None])
    return place_spans(free, np.diff(ends, prepend=0), counts, rng)[0]


def choose_suffix(free: np.ndarray, rate: PerRow, rng: SampleRNG) -> np.ndarray:
    """UL2's sequential denoiser.

    >>> choose_suffix(np.ones((1, 8), bool), 0.25, SampleRNG(0, np.array([0]))).astype(int)
    array([[0, 0, 0, 0, 0, 0, 1, 1]])
    """
    return free & (free[:, ::-1].cumsum(axis=1)[:, ::-1] <= noise_budget(free, rate, rng)[:, None])


def with_sentinels(
    tokens: np.ndarray, lengths: np.ndarray, chosen: np.ndarray, sentinels: np.ndarray, target_width: int
) -> tuple[Rows, Rows]:
    """The input has a sentinel for each span, and the target has each sentinel and then its span.

    What would not fit the target, or has no sentinel left, stays in the input.

    >>> chosen = np.array([[0, 1, 1, 0, 1]], bool)
    >>> with_sentinels(np.array([[1, 2, 3, 4, 5]]), np.array([5]), chosen, np.array([8, 9]), 5)
    ((array([[1, 8, 4, 9, 0]]), array([4])), (array([[8, 2, 3, 9, 5]]), array([5])))
    """
    width, starts = tokens.shape[1], run_starts(chosen)
    number = starts.cumsum(axis=1)
    fits = (number <= len(sentinels)) & (number + chosen.cumsum(axis=1) <= target_width)
    chosen, starts, labels = chosen & fits, starts & fits, sentinels[(number - 1).clip(0, len(sentinels) - 1)]
    stays = is_real(lengths, width) & ~chosen
    return splice(tokens, stays, labels, starts, width), splice(tokens, chosen, labels, starts, target_width)


def infill(
    tokens: np.ndarray,
    lengths: np.ndarray,
    free: np.ndarray,
    rate: float,
    mean_span: float,
    mask_id: int,
    rng: SampleRNG,
) -> Rows:
    """BART's text infilling: each span, whose length is Poisson and may be 0, becomes one mask.

    >>> infill(np.arange(1, 13)[None], np.array([12]), np.ones((1, 12), bool), 0.3, 2, 0, SampleRNG(0, np.array([0])))
    (array([[ 1,  2,  3,  0,  6,  7,  0,  9, 10, 11, 12,  0]]), array([11]))
    """
    width, budget = tokens.shape[1], noise_budget(free, rate, rng)[:, None]
    sizes = np.arange(width + 1)
    log_poisson = sizes * math.log(mean_span) - mean_span - np.log(sizes.clip(min=1)).cumsum()
    drawn = np.searchsorted(np.exp(log_poisson).cumsum(), rng.uniform("sizes", width))
    ends = drawn.cumsum(axis=1)
    n_gaps = np.count_nonzero(free, axis=1) - budget[:, 0] + 1
    counts = np.minimum(np.count_nonzero(ends - drawn < budget, axis=1), n_gaps)
    chosen, empty = place_spans(free, np.diff(np.minimum(ends, budget), prepend=0), counts, rng)

    tokens, chosen = (np.pad(array, ((0, 0), (0, 1))) for array in (tokens, chosen))  # a mask may follow the last token
    stays, starts = is_real(lengths, width + 1) & ~chosen, run_starts(chosen)
    room = width - np.count_nonzero(stays | starts, axis=1, keepdims=True)
    return splice(tokens, stays, mask_id, starts | empty & (empty.cumsum(axis=1) <= room), width)
