"""Read a corpus as a stream of documents, and split it into training and validation."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError
from common.hub import commit_of, could_be_hub_id, stream_rows
from common.shuffle import hash64
from common.storage import expand, quick_digest
from config import Config
from corpus.conversations import CHAT_ONLY, Conversation, first_question, stock_phrases
from corpus.dedup import SeenSet, ValidationText, digests
from corpus.files import Listing, files_as_first_released, list_files
from corpus.records import KINDS, Document, divided, field_of, kind_of, make_document, read_documents

BATCH_DOCS, BATCH_BYTES = 4096, 4 * 2**20
MAX_LISTED_FILES = 10_000
HUB_SOURCE = re.compile(r"(?P<name>[^:@]+)(:(?P<subset>[^:@]*))?(:(?P<split>[^:@]+))?(@(?P<revision>.+))?")


class Batch(NamedTuple):
    documents: list[Document]
    held_out: np.ndarray  # (documents,) True for validation
    n_empty: int  # records that were skipped because they have no text

    def only(self, chosen: np.ndarray) -> "Batch":
        return Batch(list(itertools.compress(self.documents, chosen)), self.held_out[chosen], self.n_empty)


class Corpus:
    """A file, a folder, a glob, or a hub data set as `owner/name[:subset[:split]][@revision]`.

    The prefix `hf:` passes a name to the datasets library even if it is a local folder.
    """

    def __init__(
        self,
        source: str,
        layout: str = "auto",
        field: str = "text",
        leave_out: Sequence[Path] = (),
        separator: str = "",
        quoting: str = "auto",
    ) -> None:
        self.source, self.layout, self.field, self.leave_out = source, layout, field, leave_out
        self.separator, self.quoting = separator, quoting
        self.files, self.skipped = find_listing(source, leave_out)  # both empty for a hub data set
        self.commit: str | None = None  # of a hub data set, once it is pinned

    def documents(self, needs_split: bool = False) -> Iterator[Document]:
        if not self.files:
            field = CHAT_ONLY if self.layout == "chat" else self.field
            yield from stream_from_hub(self.source.removeprefix("hf:"), field, self.separator, self.commit)
        for path in self.files:
            alone = needs_split and len(self.files) == 1
            yield from read_documents(path, self.layout, self.field, alone, self.separator, self.quoting)

    def pin(self, commit: str | None = None) -> str | None:
        """From now on, read a hub data set at `commit`, or else at the commit that is newest now."""
        if not self.files and (parts := HUB_SOURCE.fullmatch(self.source.removeprefix("hf:"))):
            self.commit = commit or commit_of(parts["name"], parts["revision"])
        return self.commit

    @cached_property
    def digests(self) -> list[bytes]:
        return list(map(quick_digest, self.files))

    def identity(self) -> str:
        """A hash of the files' content, so that a corpus is still recognised after it has moved."""
        return identity_of(self.digests) if self.files else self.source

    def identity_as_first_released(self) -> str:
        if not self.files:
            return self.source
        return identity_of(list(map(quick_digest, files_as_first_released(expand(self.source), self.leave_out))))

    def contents(self) -> dict[str, str]:
        """A short hash of each file, by relative path, so that an error can say which file has changed."""
        root = os.path.commonpath([file.absolute().parent for file in self.files]) if self.files else ""
        pairs = zip(self.files[:MAX_LISTED_FILES], self.digests, strict=False)
        return {os.path.relpath(file, root): digest.hex()[:8] for file, digest in pairs}


def identity_of(digests: list[bytes]) -> str:
    return "sha256:" + hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def corpus_for(source: str, cfg: Any, leave_out: Sequence[Path] = ()) -> Corpus:
    """`cfg` is the settings of any command that reads text."""
    return Corpus(source, cfg.corpus_format, cfg.text_field, leave_out, cfg.separator, cfg.quoting)


def find_listing(source: str, leave_out: Sequence[Path]) -> Listing:
    path = expand(source)
    if source.startswith("hf:"):
        return Listing([], [])
    if (listing := list_files(path, leave_out)).files:
        return listing
    if leave_out and list_files(path).files:
        raise UserError(f"corpus and val_corpus name the same files, {source}. Leave out val_corpus to split them.")
    if path.is_dir():
        raise UserError(f"{source} holds no {', '.join(KINDS)} file. Name other files with a quoted glob.")
    parts = HUB_SOURCE.fullmatch(source)
    if parts and could_be_hub_id(parts["name"]) and not kind_of(path):
        return listing
    raise UserError(f"no file matches {source}. Give a file, a folder, a quoted glob or a hub data set.")


def stream_from_hub(source: str, field: str, separator: str = "", commit: str | None = None) -> Iterator[Document]:
    parts = HUB_SOURCE.fullmatch(source)
    if not parts:
        raise UserError(f"{source} does not read as owner/name[:subset[:split]][@revision].")
    rows = stream_rows(parts["name"], parts["subset"], parts["split"] or "train", commit or parts["revision"], field)
    for number, row in enumerate(rows, 1):
        where = f"{source}: row {number}"
        yield from divided(field_of(row, field, where), where, separator)


def batched(documents: Iterable[Document], max_docs: int | None = None) -> Iterator[tuple[list[Document], int]]:
    """Batches of non-empty documents, each with the number of empty documents that were skipped."""
    batch: list[Document] = []
    n_bytes = n_empty = n_docs = 0
    for document in documents:
        if not document.text:
            n_empty += 1
            continue
        batch.append(document)
        n_bytes, n_docs = n_bytes + document.n_bytes, n_docs + 1
        if n_docs == max_docs:
            break
        if len(batch) == BATCH_DOCS or n_bytes >= BATCH_BYTES:
            yield batch, n_empty
            batch, n_bytes, n_empty = [], 0, 0
    if batch or n_empty:
        yield batch, n_empty


def draw(documents: list[Document], *seeds: int, stock: Collection[str] = ()) -> np.ndarray:
    """A number in [0, 1] for each document, which depends on its text, or its first question, and the seeds alone."""
    keys = [(each.chat and make_document(first_question(each.chat, stock), "").key) or each.key for each in documents]
    return hash64(*seeds, np.array(keys, dtype=np.uint64)) / 2.0**64


def conversations_in(documents: list[Document], expected: bool = True) -> list[Conversation]:
    """All of them are, or none is, as the corpus's first document led one to expect."""
    found = [document.chat for document in documents if document.chat]
    if len(found) != expected * len(documents):
        raise UserError(
            f"this corpus has both plain text and conversations{f' ({found[0].where})' if found else ''}. "
            "Name its files of one kind with a glob; --keep_corpus mixes in text."
        )
    return found


class SplitCorpus:
    """The training and validation documents of a config."""

    def __init__(self, cfg: Config) -> None:
        if not cfg.corpus:
            raise UserError(f"there is no prepared data in {cfg.data_dir}. Name some text with --corpus.")
        self.cfg = cfg
        # Our own output may lie inside the corpus's folder, and must not become part of it.
        own = [Path(folder) for folder in (*cfg.data_dirs, cfg.out_dir)]
        own = [folder for folder in own if not expand(cfg.corpus).resolve().is_relative_to(folder.resolve())]
        self.val = corpus_for(cfg.val_corpus, cfg) if cfg.val_corpus else None
        self.train = corpus_for(cfg.corpus, cfg, own + (self.val.files if self.val else []))
        self.sources = {"corpus": self.train} | ({"val_corpus": self.val} if self.val else {})
        self.cap = ""  # "max_docs" or "max_tokens", if that limit was reached before the end of the corpus
        self.dropped: dict[str, int] = {}  # by dedup

    @cached_property
    def is_chat(self) -> bool:
        return bool(next((document.chat for document in self.train.documents() if document.text), None))

    def training_batches(self) -> Iterator[Batch]:
        """The corpus, with its held-out documents marked if there is no val_corpus."""
        if not self.cfg.dedup:
            yield from self.every_training_batch()
            return
        validation, seen = self.validation_text, SeenSet()
        self.dropped |= {"repeated_documents": 0, "copies_of_validation_text": 0}
        for batch in self.every_training_batch():
            is_new = seen.add(numbers := digests(batch.documents))
            is_copy = (
                is_new & ~batch.held_out & (validation.seen.holds(numbers) | validation.copies_among(batch.documents))
            )
            self.dropped["repeated_documents"] += int((~is_new).sum())
            self.dropped["copies_of_validation_text"] += int(is_copy.sum())
            yield batch.only(is_new & ~is_copy)

    def every_training_batch(self) -> Iterator[Batch]:
        always_held_out, source = None, self.train.documents(needs_split=not self.val)
        for documents, n_empty in batched(source, self.cfg.max_docs):
            held_out = np.zeros(len(documents), dtype=bool)
            if documents and not self.val:
                if always_held_out is None:
                    stock = stock_phrases([document.chat for document in documents if document.chat])
                draws = draw(documents, self.cfg.split_seed, stock=stock)
                if always_held_out is None:  # so that a small corpus has a validation split too
                    always_held_out = draws.min()
                held_out = (draws < self.cfg.val_fraction) | (draws == always_held_out)
            yield Batch(documents, held_out, n_empty)
        try:
            if any(document.text for document in source):
                self.cap = "max_docs"
        except UserError:  # text past the limit doesn't have to be readable
            self.cap = "max_docs"

    @cached_property
    def validation_text(self) -> ValidationText:
        """Without val_corpus this reads the corpus once more: under max_tokens, as far as 8 bytes for each."""

        def held_out() -> Iterator[list[Document]]:
            n_bytes = 0
            for batch in self.every_training_batch():
                yield batch.only(batch.held_out).documents
                n_bytes += sum(document.n_bytes for document in batch.documents)
                if n_bytes > 8 * (self.cfg.max_tokens or math.inf):
                    return

        return ValidationText((batch.documents for batch in self.val_batches()) if self.val else held_out())

    def val_batches(self) -> Iterator[Batch]:
        seen, n_repeated = SeenSet(), 0
        for documents, n_empty in batched(self.val.documents() if self.val else ()):
            batch = Batch(documents, np.ones(len(documents), dtype=bool), n_empty)
            if self.cfg.dedup:
                batch = batch.only(seen.add(digests(documents)))
                self.dropped["repeated_validation_documents"] = n_repeated = (
                    n_repeated + len(documents) - len(batch.documents)
                )
            yield batch

    def empty_split_error(self, split: str, n_other: int) -> UserError:
        if split == "train" and self.dropped.get("copies_of_validation_text"):
            return UserError(
                f"every document of {self.cfg.corpus} copies validation text, so --dedup leaves none to train on."
            )
        if split == "val" and self.val:
            return UserError(f"the validation corpus {self.cfg.val_corpus} is empty: it has no document with text.")
        if n_other == 0 or self.val:
            return UserError(f"the corpus {self.cfg.corpus} is empty: it has no document with text.")
        return UserError(
            f"{self.cfg.corpus} is too small to split: its {n_other} document(s) are needed for validation. "
            "Add text, give --val_corpus, or read one document per line with --corpus_format=docu_text."
        )
