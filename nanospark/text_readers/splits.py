"""Split a corpus into training and validation documents."""

import hashlib
import itertools
from collections import deque
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Config
from nanospark.common.errors import UserError
from nanospark.common.shuffle import hash64
from nanospark.common.storage import expand
from nanospark.text_readers.conversations import first_question, stock_phrases
from nanospark.text_readers.records import Document, make_document, piece_bounds
from nanospark.text_readers.sources import batched, corpus_for

SMALL_CORPUS_BYTES = 16 * 2**20  # a corpus up to this size is read whole before it is split
LONG_DOCUMENT_CHARS = 2**15  # in a larger corpus, a document above this size is held out in pieces
MIN_VAL_BYTES = 40_000  # about 10,000 tokens, which is enough to compare checkpoints
Bookmark = dict[
    str, Any
]  # JSON from which `training_batches` can go on after a batch, without reading what came before


class Batch(NamedTuple):
    documents: list[Document]
    held_out: np.ndarray  # (documents,) True for validation
    n_empty: int  # records that were skipped because they have no text
    bookmark: Bookmark | None = None

    def only(self, chosen: np.ndarray) -> "Batch":
        return self._replace(documents=list(itertools.compress(self.documents, chosen)), held_out=self.held_out[chosen])


def own_folders(cfg: Config) -> list[Path]:
    """Our output may lie inside the corpus's folder, and must not become part of the corpus."""
    folders = [Path(folder).resolve() for folder in (*cfg.data_dirs, cfg.out_dir)]
    return [own for own in folders if not any(expand(name).resolve().is_relative_to(own) for name in cfg.corpora)]


def draw(documents: list[Document], *seeds: int, stock: Collection[str] = ()) -> np.ndarray:
    """A number in [0, 1] for each document, which depends on its text, or its first question, and the seeds alone."""
    keys = [(each.chat and make_document(first_question(each.chat, stock), "").key) or each.key for each in documents]
    return hash64(*seeds, np.array(keys, dtype=np.uint64)) / 2.0**64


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


def keys_of(documents: list[Document]) -> np.ndarray:
    return np.array([document.key for document in documents], dtype=np.uint64)


def part_of(document: Document, start: int, end: int) -> Document:
    sentences = tuple(at - start for at in document.sentence_starts if start <= at < end)
    part = make_document(document.text[start:end], "")
    return part._replace(sentence_starts=sentences, n_replaced=document.n_replaced * (start == 0))


class Splitter(NamedTuple):
    """Holds out the documents whose `draw` is at most a threshold, so that copies end up in the same split.

    A long document is drawn piece by piece, and is cut only around the pieces that are held out.
    """

    seed: int
    piece_chars: int
    stock: list[str]  # questions that many conversations share
    threshold: float = 0.0
    lowest: float = 0.0  # this draw is always held out, so that even a tiny val_fraction leaves a validation split

    @classmethod
    def fit(cls, cfg: Config, first_documents: list[Document]) -> "Splitter":
        n_bytes = sum(document.n_bytes for document in first_documents)
        wanted, is_whole_corpus = cfg.val_fraction * n_bytes, n_bytes <= SMALL_CORPUS_BYTES
        if cfg.val_fraction == Config.val_fraction:  # by default, a small corpus gives up to twice that share
            wanted = min(max(wanted, MIN_VAL_BYTES), 2 * wanted)
        piece_chars = min(max(int(wanted / 4), 1024), LONG_DOCUMENT_CHARS) if is_whole_corpus else LONG_DOCUMENT_CHARS
        new = cls(
            cfg.split_seed, piece_chars, sorted(stock_phrases([each.chat for each in first_documents if each.chat]))
        )
        pieces = [piece for document in first_documents for _, piece in new.pieces(document) if piece.text]
        draws, which = np.unique(draw(pieces, new.seed, stock=new.stock), return_inverse=True)
        threshold = cfg.val_fraction
        if is_whole_corpus:  # in a small corpus, don't leave the size of the split to chance
            sizes = np.cumsum(np.bincount(which, [piece.n_bytes for piece in pieces]))
            threshold = draws[np.abs(sizes[:-1] - wanted).argmin()] if len(draws) > 1 else draws[0]
        return new._replace(threshold=float(threshold), lowest=float(draws[0]))

    def pieces(self, document: Document) -> list[tuple[int, Document]]:
        """Each piece with its start."""
        if len(document.text) <= self.piece_chars or document.chat:
            return [(0, document)]
        bounds = piece_bounds(document.text, self.piece_chars)
        return [(start, make_document(document.text[start:end], "")) for start, end in bounds]

    def is_held_out(self, documents: list[Document]) -> np.ndarray:
        draws = draw(documents, self.seed, stock=self.stock)
        return (draws <= self.threshold) | (draws == self.lowest)

    def split(self, documents: list[Document], n_empty: int) -> Batch:
        parts, held_out = [], []
        for document, is_val in zip(documents, self.is_held_out(documents), strict=True):
            pieces = self.pieces(document)
            if len(pieces) == 1:
                parts.append(document)
                held_out.append(is_val)
                continue
            flags = self.is_held_out([piece for _, piece in pieces])
            firsts = [0, *np.flatnonzero(np.diff(flags)) + 1]  # the pieces at which the split changes
            cuts = [*(pieces[first][0] for first in firsts), len(document.text)]
            parts += [part_of(document, start, end) for start, end in itertools.pairwise(cuts)]
            held_out += list(flags[firsts])
        return Batch(parts, np.array(held_out, dtype=bool), n_empty).only(np.array([bool(p.text) for p in parts], bool))


class SplitCorpus:
    """The training and validation documents of a config."""

    def __init__(self, cfg: Config) -> None:
        if not cfg.corpus:
            raise UserError(f"there is no prepared data in {cfg.data_dir}. Name some text with --corpus.")
        self.cfg = cfg
        self.val = corpus_for(cfg.val_corpus, cfg) if cfg.val_corpus else None
        if self.val and "validation" in self.val.splits.values():
            self.val = self.val.only("validation")
        self.whole = corpus_for(cfg.corpus, cfg, own_folders(cfg) + (self.val.files if self.val else []))
        self.train = self.whole.only("train", None)
        if not self.val and "validation" in self.whole.splits.values():
            self.val = self.whole.only("validation")
        self.sources = {"corpus": self.train} | ({"val_corpus": self.val} if self.val else {})
        self.cap = ""  # "max_docs" or "max_tokens", if that limit was reached before the end of the corpus
        self.dropped: dict[str, int] = {}  # what was left out, and how much of it

    @cached_property
    def is_chat(self) -> bool:
        return bool(next((document.chat for document in self.train.documents() if document.text), None))

    def training_batches(self, start: Bookmark | None = None, seen: SeenSet | None = None) -> Iterator[Batch]:
        """The corpus without copies of validation documents. If we draw the split, held-out documents are marked.

        To go on after a batch, pass its bookmark and, for dedup, the digests of the documents so far.
        """
        validation, seen = SeenSet(), seen or SeenSet()
        for batch in self.val_batches():
            validation.add(keys_of(batch.documents))
        self.dropped |= start["dropped"] if start else {"copies_of_validation_documents": 0, "repeated_documents": 0}
        for batch, bookmark in self.every_training_batch(
            start or {"position": (0, 0, 0), "n_docs": 0, "splitter": None}
        ):
            is_copy = validation.holds(keys_of(batch.documents))
            keep = ~is_copy & (seen.add(digests(batch.documents)) if self.cfg.dedup else True)
            self.dropped["copies_of_validation_documents"] += int(is_copy.sum())
            self.dropped["repeated_documents"] += int((~keep & ~is_copy).sum())
            yield batch.only(keep)._replace(bookmark=bookmark | {"dropped": dict(self.dropped)})

    def every_training_batch(self, start: Bookmark) -> Iterator[tuple[Batch, Bookmark]]:
        position, n_docs, splitter = tuple(start["position"]), start["n_docs"], start["splitter"]
        splitter, n_left = splitter and Splitter(*splitter), self.cfg.max_docs and self.cfg.max_docs - n_docs

        def read() -> Iterator[Document]:
            nonlocal position
            for position, document in self.train.documents_after(position):  # noqa: B007, B020
                yield document

        source = read()
        batches: Iterator[Any] = ((*batch, position) for batch in (batched(source, n_left) if n_left != 0 else ()))
        if not (self.val or splitter):
            first, n_bytes = deque[Any](), 0
            while n_bytes <= SMALL_CORPUS_BYTES and (batch := next(batches, None)):
                first.append(batch)
                n_bytes += sum(document.n_bytes for document in batch[0])
            splitter = Splitter.fit(self.cfg, [each for batch in first for each in batch[0]]) if n_bytes else None
            batches = itertools.chain((first.popleft() for _ in range(len(first))), batches)  # frees them as it goes
        for documents, n_empty, end in batches:
            n_docs, none_held_out = n_docs + len(documents), np.zeros(len(documents), dtype=bool)
            batch = splitter.split(documents, n_empty) if splitter else Batch(documents, none_held_out, n_empty)
            yield batch, {"position": end, "n_docs": n_docs, "splitter": splitter}
        try:
            if any(document.text for document in source):
                self.cap = "max_docs"
        except UserError:  # text past the limit doesn't have to be readable
            self.cap = "max_docs"

    def val_batches(self) -> Iterator[Batch]:
        seen, self.dropped["repeated_validation_documents"] = SeenSet(), 0
        for documents, n_empty in batched(self.val.documents() if self.val else ()):
            batch = Batch(documents, np.ones(len(documents), dtype=bool), n_empty)
            if self.cfg.dedup:
                batch = batch.only(seen.add(digests(documents)))
                self.dropped["repeated_validation_documents"] += len(documents) - len(batch.documents)
            yield batch

    def empty_split_error(self, split: str, n_other: int) -> UserError:
        if split == "train" and any(count for what, count in self.dropped.items() if "repeated" not in what):
            return UserError(
                f"all of {self.train.source} is also validation text, which leaves nothing to train on. "
                "Give different text for validation."
            )
        if split == "val" and self.val:
            return UserError(f"the validation corpus {self.val.source} is empty: it has no document with text.")
        if n_other == 0 or self.val:
            return UserError(f"the corpus {self.train.source} is empty: it has no document with text.")
        return UserError(
            f"{self.train.source} is too small to split: its {n_other} document(s) are needed for validation. "
            "Add text, give --val_corpus, or read one document per line with --corpus_format=docu_text."
        )
