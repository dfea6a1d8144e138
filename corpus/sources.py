"""Files or a hub data set to a stream of documents, split into training and validation."""

import glob
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import UserError
from common.hub import could_be_hub_id, stream_rows
from common.shuffle import hash64
from common.storage import quick_digest
from config import Config
from corpus.records import KINDS, Document, field_of, kind_of, make_document, read_documents

BATCH_DOCS, BATCH_BYTES = 4096, 4 * 2**20
HUB_SOURCE = re.compile(r"(?P<name>[^:@]+)(:(?P<subset>[^:@]*))?(:(?P<split>[^:@]+))?(@(?P<revision>.+))?")


class Batch(NamedTuple):
    documents: list[Document]
    held_out: np.ndarray  # (documents,) True for validation
    n_empty: int  # records left out for having no text


class Corpus:
    """A file, a folder, a glob, or a hub data set as `owner/name[:subset[:split]][@revision]`.

    The prefix `hf:` hands a name to the datasets library even where it is a local folder.
    """

    def __init__(self, source: str, layout: str = "auto", field: str = "text", leave_out: Sequence[Path] = ()) -> None:
        self.source, self.layout, self.field = source, layout, field
        self.files = find_files(source, leave_out)  # none for a hub data set

    def documents(self, needs_split: bool = False) -> Iterator[Document]:
        if not self.files:
            yield from stream_from_hub(self.source.removeprefix("hf:"), self.field)
        for path in self.files:
            yield from read_documents(path, self.layout, self.field, needs_split and len(self.files) == 1)

    def identity(self) -> str:
        """Names the content, not the path, so that a moved corpus is still the same corpus."""
        if not self.files:
            return self.source
        return "sha256:" + hashlib.sha256(b"".join(map(quick_digest, self.files))).hexdigest()[:16]


def find_files(source: str, leave_out: Sequence[Path]) -> list[Path]:
    path = Path(source).expanduser()
    if source.startswith("hf:"):
        return []
    if path.is_file():
        found = [path]
    elif path.is_dir():
        visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
        found = [file for file in visible if kind_of(file) and file.is_file()]
        if not found:
            raise UserError(f"{source} holds no {', '.join(KINDS)} file. Name other files with a quoted glob.")
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True) if Path(name).is_file()]
    if not found:
        parts = HUB_SOURCE.fullmatch(source)
        if parts and could_be_hub_id(parts["name"]) and not kind_of(path):
            return []
        raise UserError(f"no file matches {source}. Give a file, a folder, a quoted glob or a hub data set.")
    excluded = {other.resolve() for other in leave_out}
    found = [file for file in found if excluded.isdisjoint([file.resolve(), *file.resolve().parents])]
    if not found:
        raise UserError(f"corpus and val_corpus name the same files, {source}. Leave out val_corpus to split them.")
    return sorted(found, key=lambda file: file.parts)


def stream_from_hub(source: str, field: str) -> Iterator[Document]:
    parts = HUB_SOURCE.fullmatch(source)
    if not parts:
        raise UserError(f"{source} does not read as owner/name[:subset[:split]][@revision].")
    rows = stream_rows(parts["name"], parts["subset"], parts["split"] or "train", parts["revision"], field)
    for number, row in enumerate(rows, 1):
        where = f"{source}: row {number}"
        yield make_document(field_of(row, field, where), where)


def batched(documents: Iterable[Document], max_docs: int | None = None) -> Iterator[tuple[list[Document], int]]:
    """Batches of documents that have text, each with the count of empty ones among them."""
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


def draw(documents: list[Document], *seeds: int) -> np.ndarray:
    """A number in [0, 1] for each document, which depends on its text and the seeds alone."""
    return hash64(*seeds, np.array([document.key for document in documents], dtype=np.uint64)) / 2.0**64


class SplitCorpus:
    """The training and the validation documents that a config names."""

    def __init__(self, cfg: Config) -> None:
        if not cfg.corpus:
            raise UserError(f"there is no prepared data in {cfg.data_dir}. Name some text with --corpus.")
        self.cfg = cfg
        # Our own output may lie inside the corpus's folder, and must not become part of it.
        own = [Path(folder) for folder in (*cfg.data_dirs, cfg.out_dir)]
        own = [folder for folder in own if not Path(cfg.corpus).resolve().is_relative_to(folder.resolve())]
        self.val = Corpus(cfg.val_corpus, cfg.corpus_format, cfg.text_field) if cfg.val_corpus else None
        self.train = Corpus(cfg.corpus, cfg.corpus_format, cfg.text_field, own + (self.val.files if self.val else []))

    def training_batches(self) -> Iterator[Batch]:
        """The corpus, with its held-out documents marked if there is no val_corpus."""
        always_held_out = None
        for documents, n_empty in batched(self.train.documents(needs_split=not self.val), self.cfg.max_docs):
            held_out = np.zeros(len(documents), dtype=bool)
            if documents and not self.val:
                draws = draw(documents, self.cfg.split_seed)
                if always_held_out is None:  # so that a small corpus has a validation split too
                    always_held_out = draws.min()
                held_out = (draws < self.cfg.val_fraction) | (draws == always_held_out)
            yield Batch(documents, held_out, n_empty)

    def val_batches(self) -> Iterator[Batch]:
        for documents, n_empty in batched(self.val.documents() if self.val else ()):
            yield Batch(documents, np.ones(len(documents), dtype=bool), n_empty)

    def empty_split_error(self, split: str, n_other: int) -> UserError:
        if split == "val" and self.val:
            return UserError(f"the validation corpus {self.cfg.val_corpus} is empty: it has no document with text.")
        if n_other == 0 or self.val:
            return UserError(f"the corpus {self.cfg.corpus} is empty: it has no document with text.")
        return UserError(
            f"{self.cfg.corpus} is too small to split: its {n_other} document(s) leave no training tokens beside the "
            "validation tokens needed. Add text, give --val_corpus, "
            "or read a document a line with --corpus_format=docu_text."
        )
