"""Read a corpus as a stream of documents."""

import copy
import hashlib
import itertools
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from nanospark.common.errors import UserError, require_extra
from nanospark.common.hub import HUB_SOURCE, could_be_hub_id
from nanospark.common.storage import digest_of, expand
from nanospark.text_readers.conversations import CHAT_ONLY, Conversation, text_or_chat
from nanospark.text_readers.files import (
    SPLIT_WORDS,
    escaped,
    list_files,
    named_splits,
    not_data_sets,
    reasons_to_skip,
    root_of,
)
from nanospark.text_readers.records import Document, divided, field_of, kind_of, naming, read_documents

BATCH_DOCS, BATCH_BYTES = 4096, 4 * 2**20
CHECKED_BYTES = 2**30  # when looking for unreadable files, after this much text we try only the start of each
LARGE_FILE_BYTES = 64 * 2**20  # such a file is hashed again only if its size or modification time has changed
MAX_LISTED_FILES = 10_000
Position = tuple[int, int, int]  # the number of a source and of a file in it, and the documents read of that file


class Corpus:
    """One or more sources: a file, a folder, a glob, or a hub data set as `owner/name[:subset[:split]][@revision]`.

    The prefix `hf:` passes a name to the datasets library even if it is a local folder.
    """

    def __init__(
        self,
        source: str | Sequence[str],
        layout: str = "auto",
        field: str = "text",
        leave_out: Sequence[Path] = (),
        separator: str = "",
        quoting: str = "auto",
        exclude: Sequence[str] = (),
    ) -> None:
        names = [source] if isinstance(source, str) else source
        self.source, self.layout, self.field = ", ".join(names), layout, field
        self.separator, self.quoting, self.exclude = separator, quoting, exclude
        self.files: list[Path] = []
        self.roots: dict[Path, Path] = {}  # for each file of a folder or a glob, what --exclude is relative to
        self.known_digests: dict[str, str] = {}  # of large files, by name, size and modification time
        self.as_text: set[Path] = set()  # JSON files and tables that are read as plain text
        self.skipped: dict[Path, str] = {}  # with the reason
        self.splits: dict[Path, str] = {}  # of the files whose names give one
        self.streams: dict[str, str | None] = {}  # the hub data sets, each with its commit once that is pinned
        for name in names:
            self.add(name, leave_out)

    def add(self, name: str, leave_out: Sequence[Path]) -> None:
        path = expand(name)
        files, skipped = ([], {}) if name.startswith("hf:") else list_files(path, leave_out, self.exclude)
        if files and not path.is_file():
            skipped |= reasons_to_skip(files)
            if self.layout.endswith(("_json", "chat")):
                skipped = {file: "not JSON" for file in files if path.is_dir() and not kind_of(file)} | skipped
            else:
                plain = not_data_sets([file for file in files if file not in skipped], self.documents_in)
                skipped |= {file: "no text column" for file in plain if kind_of(file) in ("parquet", "arrow")}
                self.as_text.update(plain)
            files = [file for file in files if file not in skipped]
            self.roots |= dict.fromkeys(files, root_of(path))
        if files:
            self.splits |= named_splits([file for file in files if file not in self.as_text])
            listed = {file.resolve() for file in self.files}
            self.files += [file for file in files if not listed or file.resolve() not in listed]
            self.skipped |= skipped
        elif leave_out and set(list_files(path, (), self.exclude).files) - set(skipped):
            raise UserError(f"corpus and val_corpus name the same files, {name}. Leave out val_corpus to split them.")
        elif skipped or path.is_dir():
            reasons = ", ".join(sorted(set(skipped.values()))) or "it is empty"
            raise UserError(f"{name} has no text file to read ({reasons}). Name the files, or give a quoted glob.")
        elif is_hub_data_set(name):
            self.streams[name] = None
        else:
            raise UserError(f"no file matches {name}. Give a file, a folder, a quoted glob or a hub data set.")

    def only(self, *splits: str | None) -> "Corpus":
        """The part of the corpus that is in these named splits. None stands for everything that names no split."""
        part = copy.copy(self)
        part.files = [file for file in self.files if self.splits.get(file) in splits]
        part.streams = self.streams if None in splits else {}
        return part

    def hub_validation(self) -> "Corpus | None":
        """The validation splits of the hub data sets that are named without a split, if they have any."""
        part = self.only()
        for name, pinned in self.streams.items():
            parts = HUB_SOURCE.fullmatch(name.removeprefix("hf:"))
            if parts and not parts["split"]:
                from nanospark.text_readers.hub_data_sets import commit_of, splits_of

                commit = pinned or commit_of(parts["name"], parts["revision"])
                for split in splits_of(parts["name"], parts["subset"], commit):
                    if SPLIT_WORDS.get(split) == "validation":
                        part.streams[f"{parts['name']}:{parts['subset'] or ''}:{split}"] = commit
        part.source = ", ".join(part.streams)
        return part if part.streams else None

    def check_extras(self) -> None:
        """Fail before the first file is read, and not at a PDF an hour later."""
        file = next((file for file in self.files if kind_of(file) == "document"), None)
        if file:
            with naming(file):
                require_extra("kreuzberg", "documents")

    def documents_in(self, file: Path) -> Iterator[Document]:
        return read_documents(file, self.layout, self.field, file in self.as_text, self.separator, self.quoting)

    def read(self, file: Path) -> Iterator[Document]:
        """If the file can't be read, the error also names every other one that can't."""
        try:
            yield from self.documents_in(file)
        except UserError as error:
            raise UserError(self.unreadable({file: str(error)})) from None

    def unreadable(self, errors: dict[Path, str]) -> str:
        """Try the files that are not in `errors`. Describe all that fail, with the flags that leave them out."""
        n_bytes = 0
        for file in dict.fromkeys([*self.roots, *self.files]):
            if file in errors or self.splits.get(file) == "test":
                continue
            try:
                for document in self.documents_in(file):
                    n_bytes = n_bytes + document.n_bytes
                    if n_bytes > CHECKED_BYTES:
                        break
            except UserError as error:
                errors[file] = str(error)
        lines = list(errors.values())[:20]
        if len(errors) > 20:
            lines.append(f"{len(errors) - 20:,} more files can't be read.")
        if errors and errors.keys() < self.roots.keys():
            names = (escaped(os.path.relpath(file, self.roots[file])) for file in errors)
            lines.append(f"To leave out what can't be read, add {shlex.join(f'--exclude=/{name}' for name in names)}")
        return "\n".join(lines)

    def documents(self) -> Iterator[Document]:
        return (document for _, document in self.documents_after((0, 0, 0)))

    def documents_after(self, start: Position) -> Iterator[tuple[Position, Document]]:
        """Each document with its position. Files that lie wholly before `start` are not opened."""
        self.check_extras()
        for number, source in itertools.islice(enumerate([*self.files, *self.streams]), start[0], None):
            first = start[1] if number == start[0] else 0
            files = [(0, self.read(source))] if isinstance(source, Path) else self.hub_files(str(source), first)
            for file, documents in files:
                for count, document in enumerate(documents, 1):
                    position = (number, file, count)
                    if position > start:
                        yield position, document

    def hub_files(self, source: str, first: int) -> Iterator[tuple[int, Iterator[Document]]]:
        parts = HUB_SOURCE.fullmatch(source.removeprefix("hf:"))
        if not parts:
            raise UserError(f"{source} does not read as owner/name[:subset[:split]][@revision].")
        from nanospark.text_readers.hub_data_sets import commit_of, stream_rows

        field = CHAT_ONLY if self.layout == "chat" and self.field == "text" else self.field

        def documents(rows: Iterable[tuple[int, Any]]) -> Iterator[Document]:
            for number, (file, row) in enumerate(rows, 1):
                where = f"{source}: row {number} of file {file + 1}"
                yield from divided(text_or_chat(field_of(row, field, where)), where, self.separator)

        commit = self.streams[source] or commit_of(parts["name"], parts["revision"])
        rows = stream_rows(parts["name"], parts["subset"], parts["split"] or "train", commit, field, first)
        return ((file, documents(some)) for file, some in itertools.groupby(rows, lambda row: row[0]))

    def pin(self, commits: str | None) -> str | None:
        """From now on, read the hub data sets at `commits`, an earlier result of this, or else as they are now."""
        for name, commit in zip(self.streams, itertools.chain((commits or "").split(","), itertools.repeat(""))):  # noqa: B905
            parts = HUB_SOURCE.fullmatch(name.removeprefix("hf:"))
            if parts:
                from nanospark.text_readers.hub_data_sets import commit_of

                self.streams[name] = commit or commit_of(parts["name"], parts["revision"])
        return ",".join(commit or "" for commit in self.streams.values()) or None

    @cached_property
    def digests(self) -> list[bytes]:
        def digest(file: Path) -> bytes:
            stat = file.stat()
            if stat.st_size < LARGE_FILE_BYTES:
                return digest_of(file)
            stamp = f"{os.path.relpath(file, self.roots.get(file, file.parent))} {stat.st_size} {stat.st_mtime_ns}"
            self.known_digests[stamp] = self.known_digests.get(stamp) or digest_of(file).hex()
            return bytes.fromhex(self.known_digests[stamp])

        return list(map(digest, self.files))

    def identity(self) -> str:
        """A hash of the files' content, so that a corpus is still recognised after it has moved."""
        of_files = "sha256:" + hashlib.sha256(b"".join(self.digests)).hexdigest()[:16]
        return ", ".join([of_files, *self.streams] if self.files else self.streams)

    def contents(self) -> dict[str, str]:
        """A short hash of each file, by relative path, so that an error can say which file has changed."""
        root = os.path.commonpath([file.absolute().parent for file in self.files]) if self.files else ""
        pairs = zip(self.files[:MAX_LISTED_FILES], self.digests, strict=False)
        return {os.path.relpath(file, root): digest.hex()[:8] for file, digest in pairs}


def corpus_for(source: str | Sequence[str], cfg: Any, leave_out: Sequence[Path] = ()) -> Corpus:
    """`cfg` is the settings of any command that reads text."""
    exclude = [cfg.exclude] if isinstance(cfg.exclude, str) else cfg.exclude
    return Corpus(source, cfg.corpus_format, cfg.text_field, leave_out, cfg.separator, cfg.quoting, exclude)


def is_hub_data_set(name: str) -> bool:
    parts = HUB_SOURCE.fullmatch(name)
    return name.startswith("hf:") or bool(parts and could_be_hub_id(parts["name"]) and not kind_of(Path(name)))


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


def conversations_in(documents: list[Document], expected: bool = True) -> list[Conversation]:
    """All of them are, or none is, as the corpus's first document led one to expect."""
    found = [document.chat for document in documents if document.chat]
    if len(found) != expected * len(documents):
        raise UserError(
            f"this corpus has both plain text and conversations{f' ({found[0].where})' if found else ''}. "
            "Name its files of one kind with a glob; --keep_corpus mixes in text."
        )
    return found
