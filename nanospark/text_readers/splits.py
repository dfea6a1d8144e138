"""Split a corpus into training and validation documents."""

import hashlib
import itertools
import math
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Config
from nanospark.common.errors import UserError
from nanospark.common.storage import expand
from nanospark.text_readers import splitter as splitting
from nanospark.text_readers.records import Document
from nanospark.text_readers.secrets import without_keys
from nanospark.text_readers.sources import batched, corpus_for
from nanospark.text_readers.splitter import MIN_VAL_BYTES, Splitter, fit_splitter

# JSON from which `training_batches` can go on after a batch, without reading what came before.
Bookmark = dict[str, Any]
WITH_KEYS = "documents_with_a_key_cut_out"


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


class SplitCorpus:
    """The training and validation documents of a config."""

    def __init__(self, cfg: Config) -> None:
        if not cfg.corpus:
            raise UserError(f"there is no prepared data in {cfg.data_dir}. Name some text with --corpus.")
        self.cfg = cfg
        val = corpus_for(cfg.val_corpus, cfg) if cfg.val_corpus else None
        if val and "validation" in val.splits.values():
            val = val.only("validation")
        self.whole = corpus_for(cfg.corpus, cfg, own_folders(cfg) + (val.files if val else []))
        self.train = self.whole.only("train", None)
        if not val and "validation" in self.whole.splits.values():
            val = self.whole.only("validation")
        self.sources = {"corpus": self.train} | ({"val_corpus": val} if val else {})
        self.earlier: list[Splitter] = []  # the splits of the init_from model
        self.splitter: Splitter | None = None  # once the start of the corpus has been read
        self.cap = ""  # "max_docs" or "max_tokens", if that limit was reached before the end of the corpus
        self.dropped: dict[str, int] = {}  # what was left out, and how much of it

    @cached_property
    def val(self) -> Any:
        """The validation text, or None if we draw it. This asks the hub, so only reading the corpus calls it."""
        return self.sources.get("val_corpus") or self.train.hub_validation()

    @cached_property
    def is_chat(self) -> bool:
        return bool(next((document.chat for document in self.train.documents() if document.text), None))

    def training_batches(self, start: Bookmark | None = None, seen: SeenSet | None = None) -> Iterator[Batch]:
        """The corpus without copies of validation documents. If we draw the split, held-out documents are marked.

        To go on after a batch, pass its bookmark and, for dedup, the digests of the documents so far.
        """
        validation, seen = SeenSet(), seen or SeenSet()
        first_val: list[Document] = []
        for batch in self.val_batches():
            validation.add(keys_of(batch.documents))
            first_val = first_val or batch.documents
        counted = ("copies_of_validation_documents", "repeated_documents", WITH_KEYS)
        self.dropped |= start["dropped"] if start else dict.fromkeys(counted, 0)
        start = start or {"position": (0, 0, 0), "n_docs": 0, "splitter": None}
        for batch, bookmark in self.every_training_batch(start, first_val):
            is_copy = validation.holds(keys_of(batch.documents))
            keep = ~is_copy & (seen.add(digests(batch.documents)) if self.cfg.dedup else True)
            self.dropped["copies_of_validation_documents"] += int(is_copy.sum())
            self.dropped["repeated_documents"] += int((~keep & ~is_copy).sum())
            yield batch.only(keep)._replace(bookmark=bookmark | {"dropped": dict(self.dropped)})

    def every_training_batch(self, start: Bookmark, first_val: list[Document]) -> Iterator[tuple[Batch, Bookmark]]:
        position, n_docs = tuple(start["position"]), start["n_docs"]
        self.splitter = start["splitter"] and Splitter(**start["splitter"])
        n_left = self.cfg.max_docs and self.cfg.max_docs - n_docs

        def read() -> Iterator[Document]:
            nonlocal position
            for position, document in self.train.documents_after(position):  # noqa: B007, B020
                yield document

        source = read()
        batches: Iterator[Any] = (
            (*without_keys(documents), len(documents), n_empty, position)
            for documents, n_empty in (batched(source, n_left) if n_left != 0 else ())
        )
        if not self.splitter:
            first, n_bytes = deque[Any](), 0
            while n_bytes <= splitting.SMALL_CORPUS_BYTES and (batch := next(batches, None)):
                first.append(batch)
                n_bytes += sum(document.n_bytes for document in batch[0])
            if n_bytes:
                given_val = first_val if self.val else None
                self.splitter = fit_splitter(
                    self.cfg, [d for batch in first for d in batch[0]], self.earlier, given_val
                )
            batches = itertools.chain((first.popleft() for _ in range(len(first))), batches)  # frees them as it goes
        for documents, n_with_keys, n_read, n_empty, end in batches:
            n_docs += n_read
            self.dropped[WITH_KEYS] += n_with_keys
            batch = Batch(documents, np.zeros(len(documents), dtype=bool), n_empty)
            if self.splitter and not self.val:
                batch = Batch(*self.splitter.split(documents), n_empty)
            yield batch, {"position": end, "n_docs": n_docs, "splitter": self.splitter and vars(self.splitter)}
        try:
            if any(document.text for document in source):
                self.cap = "max_docs"
        except UserError:  # text past the limit doesn't have to be readable
            self.cap = "max_docs"

    def val_documents(self) -> Iterator[Document]:
        """With max_docs or max_tokens, a corpus's own validation split is cut to val_fraction of that limit."""
        cfg, n_bytes = self.cfg, 0
        max_docs, max_bytes = cfg.max_docs or math.inf, 4 * (cfg.max_tokens or math.inf)
        for n_docs, document in enumerate(self.val.documents() if self.val else (), 1):
            yield document
            n_bytes += document.n_bytes
            share_of_limit = max(n_docs / max_docs, n_bytes / max_bytes)
            if share_of_limit >= cfg.val_fraction and n_bytes >= MIN_VAL_BYTES and not cfg.val_corpus:
                return

    def val_batches(self) -> Iterator[Batch]:
        seen, self.dropped["repeated_validation_documents"] = SeenSet(), 0
        for documents, n_empty in batched(self.val_documents()):
            documents, _ = without_keys(documents)
            batch = Batch(documents, np.ones(len(documents), dtype=bool), n_empty)
            if self.cfg.dedup:
                batch = batch.only(seen.add(digests(documents)))
                self.dropped["repeated_validation_documents"] += len(documents) - len(batch.documents)
            yield batch

    def empty_split_error(self, split: str, n_other: int) -> UserError:
        if split == "train" and any(count for what, count in self.dropped.items() if "cop" in what):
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
