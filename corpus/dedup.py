"""For --dedup: find repeated documents, and training documents that copy validation text.

A copy may have another header or footer, so texts are compared by spans of 64 bytes. A span is taken wherever its first
8 bytes hash to one value in 16. That depends on the text alone, so a copy yields the same spans wherever it stands.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from common.shuffle import hash64
from corpus.records import Document

SPAN_WORDS = 8  # of 8 bytes
MULTIPLIERS = hash64(np.arange(SPAN_WORDS)) | np.uint64(1)
BOILERPLATE = 4  # a span that this many validation documents hold is no sign of a copy


class SeenSet:
    """A set of 64-bit integers that takes 8 bytes for each. It is a few sorted arrays, merged as they grow."""

    def __init__(self) -> None:
        self.runs: list[np.ndarray] = []

    def holds(self, numbers: np.ndarray) -> np.ndarray:
        found = np.zeros(len(numbers), dtype=bool)
        for run in self.runs:
            found |= run[np.searchsorted(run, numbers).clip(max=len(run) - 1)] == numbers
        return found

    def add(self, numbers: np.ndarray) -> np.ndarray:
        """Add the numbers, and return True for each one that was not in the set.

        >>> seen = SeenSet()
        >>> seen.add(np.array([5, 3, 5])), seen.add(np.array([3, 4]))
        (array([ True,  True, False]), array([False,  True]))
        """
        distinct, firsts = np.unique(numbers, return_index=True)
        unseen = ~self.holds(distinct)
        distinct, firsts = distinct[unseen], firsts[unseen]
        while self.runs and len(self.runs[-1]) <= len(distinct):
            distinct = np.concatenate([self.runs.pop(), distinct])
            distinct.sort()
        self.runs += [distinct] if len(distinct) else []
        return np.isin(np.arange(len(numbers)), firsts)


def digests(documents: list[Document]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(each.text.encode()).digest()[:8] for each in documents), np.uint64)


def spans_of(documents: list[Document]) -> tuple[np.ndarray, np.ndarray]:
    """Each span's hash, and the number of its document."""
    content = b"".join(document.text.encode() for document in documents)
    ends, length = np.cumsum([document.n_bytes for document in documents]), 8 * SPAN_WORDS
    if len(content) < length:
        return np.zeros(0, np.uint64), np.zeros(0, np.int64)
    words = np.ndarray(len(content) - 7, "<u8", content, strides=(1,))  # the 8 bytes at every place
    starts = np.flatnonzero(words[: len(content) - length + 1] * MULTIPLIERS[0] < np.uint64(2**60))
    owners = np.searchsorted(ends, starts, side="right")
    inside = starts + length <= ends[owners]
    parts = (words[starts[inside] + 8 * place] for place in range(SPAN_WORDS))
    return hash64(*parts), owners[inside]


class ValidationText:
    def __init__(self, batches: Iterable[list[Document]]) -> None:
        hashes, owners, n_documents = [np.zeros(0, np.uint64)], [np.zeros(0, np.uint32)], 0
        self.seen = SeenSet()
        for documents in batches:
            documents = [each for each, new in zip(documents, self.seen.add(digests(documents)), strict=True) if new]
            some_hashes, some_owners = spans_of(documents)
            hashes.append(some_hashes)
            owners.append((n_documents + some_owners).astype(np.uint32))
            n_documents += len(documents)
        self.hashes, firsts, counts = np.unique(np.concatenate(hashes), return_index=True, return_counts=True)
        self.owners, self.is_common = np.concatenate(owners)[firsts], counts >= BOILERPLATE
        self.n_spans = np.bincount(self.owners[~self.is_common], minlength=n_documents)

    def copies_among(self, documents: list[Document]) -> np.ndarray:
        """True for each that is half validation text, or holds half of a validation document."""
        hashes, owners = spans_of(documents)
        if not len(self.hashes):
            return np.zeros(len(documents), dtype=bool)
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        found = self.hashes[places] == hashes
        counted = ~(found & self.is_common[places])
        n_found, n_own = (np.bincount(owners[these], minlength=len(documents)) for these in (found & counted, counted))
        is_copy = (n_found > 0) & (2 * n_found >= n_own)
        distinct = np.unique(owners[found & counted] << 40 | places[found & counted])  # a document, and a span in it
        pairs, shared = np.unique(distinct >> 40 << 32 | self.owners[distinct % 2**40], return_counts=True)
        is_copy[pairs[(shared > 2) & (2 * shared >= self.n_spans[pairs % 2**32])] >> 32] = True
        return is_copy
