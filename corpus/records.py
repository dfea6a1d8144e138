"""One file to its documents, for every file format and layout."""

import csv
import io
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow
import pyarrow.parquet

from common.errors import UserError, first_line

MAX_RECORD_CHARS = 16 * 2**20  # a line, a cell or a document
MAX_JSON_CHARS = 256 * 2**20  # a JSON array, which has to be parsed whole
WHOLE_FILE_CHARS = 4 * 2**20  # a longer text file is read in pieces
PIECE_CHARS = 2**16

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
KINDS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
}

# Where a record is ("line 7"), and its text or its list of sentences.
Records = Iterator[tuple[str, Any]]


class Document(NamedTuple):
    text: str  # "" for an empty record, which is counted and left out
    n_bytes: int
    key: int  # a hash of the text, so that copies of a document share a split
    sentence_starts: tuple[int, ...]  # offsets into `text`, where the corpus marks sentences


def kind_of(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return KINDS.get(name.suffix.lower())


def read_documents(path: Path, layout: str, field: str, needs_pieces: bool = False) -> Iterator[Document]:
    """`needs_pieces` cuts even a small text file, for a corpus that has no other document to hold out."""
    try:
        for where, value in read_records(path, layout, field, needs_pieces):
            yield make_document(value, where)
    except (UserError, OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{path}: {first_line(error)}") from None


def read_records(path: Path, layout: str, field: str, needs_pieces: bool) -> Records:
    kind = kind_of(path) or ("json" if layout.endswith("_json") else "text")
    if kind == "parquet":
        yield from parquet_records(path, field)
        return
    with open_text(path) as file:
        if kind in ("csv", "tsv"):
            yield from table_records(file, field, "\t" if kind == "tsv" else ",;\t")
        elif kind == "json":
            yield from json_records(file, field)
        elif layout == "docu_text":
            yield from ((f"line {number}", line.removesuffix("\n")) for number, line in numbered_lines(file))
        elif layout == "sent_text":
            yield from sentence_records(file)
        else:
            yield from text_records(file, needs_pieces)


def open_text(path: Path) -> TextIO:
    # Bad bytes become lone surrogates here, so that `as_utf8` can report them with their line.
    raw = pyarrow.input_stream(path.open("rb"), compression=COMPRESSIONS.get(path.suffix.lower()))
    return io.TextIOWrapper(io.BufferedReader(raw, 2**20), encoding="utf-8-sig", errors="surrogateescape")


def as_utf8(text: str, where: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{where} is not valid UTF-8. Save the file as UTF-8, or convert it with iconv.") from None


def check_not_utf16(start: str) -> None:
    if "\0" in start[:2] or start[:2] in ("\udcff\udcfe", "\udcfe\udcff"):
        raise UserError("line 1 is UTF-16 or binary, not UTF-8. Save the file as UTF-8, or convert it with iconv.")


def too_long(where: str) -> UserError:
    return UserError(f"{where} is longer than the limit of {MAX_RECORD_CHARS:,} characters a record. Split it.")


def make_document(value: Any, where: str) -> Document:
    starts: tuple[int, ...] = ()
    if isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
        sentences = [stripped for sentence in value if (stripped := sentence.strip())]
        starts = tuple(itertools.accumulate((len(sentence) + 1 for sentence in sentences[:-1]), initial=0))
        value = " ".join(sentences)
    if value is not None and not isinstance(value, str):
        raise UserError(f"{where} holds {type(value).__name__}, not text or a list of sentences. Check --text_field.")
    if not value or value.isspace():
        return Document("", 0, 0, ())
    if len(value) > MAX_RECORD_CHARS:
        raise too_long(where)
    content = as_utf8(value, where)
    return Document(value, len(content), len(content) << 32 | zlib.crc32(content), starts)


def check_column(field: str, columns: Iterable[str], where: str) -> None:
    if field not in columns:
        found = ", ".join(repr(column[:40]) for column in itertools.islice(columns, 20)) or "none"
        raise UserError(f"{where} has no column {field!r}; it has {found}. Name one with --text_field.")


def field_of(row: Any, field: str, where: str) -> Any:
    if isinstance(row, str):
        return row
    if not isinstance(row, dict):
        raise UserError(f"{where} is a JSON {type(row).__name__}, not an object with the key {field!r}.")
    check_column(field, row, where)
    return row[field]


def numbered_lines(file: TextIO, first: int = 1) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 2), ""), first):
        if number == 1:
            check_not_utf16(line)
        if len(line) > MAX_RECORD_CHARS + 1:
            raise too_long(f"line {number}")
        if not line.isascii():
            as_utf8(line, f"line {number}")
        yield number, line


def text_records(file: TextIO, needs_pieces: bool) -> Records:
    """A file is one document, unless it is too long or has to supply both splits."""
    rest = file.read(WHOLE_FILE_CHARS + 1)
    check_not_utf16(rest)
    if len(rest) <= WHOLE_FILE_CHARS and not needs_pieces:
        size = WHOLE_FILE_CHARS
    else:
        size = min(max(len(rest) // 64, 1024), PIECE_CHARS)
    line = 1
    while True:
        rest += file.read(max(0, size + 1 - len(rest)))
        end = piece_end(rest, size)
        piece, rest = rest[:end], rest[end:]
        try:
            piece.encode()
        except UnicodeEncodeError as error:
            as_utf8(piece, f"line {line + piece.count(chr(10), 0, error.start)}")
        yield f"line {line}", piece
        line += piece.count("\n")
        if not rest:
            return


def piece_end(text: str, size: int) -> int:
    """Where a piece of at most `size` characters ends: at a paragraph, else a line, else a word.

    >>> piece_end("one two three", 10), piece_end("one two\\nthree", 10), piece_end("one", 10)
    (7, 8, 3)
    """
    if len(text) <= size:
        return len(text)
    for separator in ("\n\n", "\n", " "):
        if (found := text.rfind(separator, size // 2, size)) > 0:
            return found + len(separator.strip(" "))  # a space belongs to the word after it
    return size


def sentence_records(file: TextIO) -> Records:
    for blank, lines in itertools.groupby(numbered_lines(file), key=lambda item: item[1].isspace()):
        if blank:
            continue
        start, sentence = next(lines)
        sentences, length = [sentence], len(sentence)
        for _, sentence in lines:  # noqa: B031
            sentences.append(sentence)
            if (length := length + len(sentence)) > MAX_RECORD_CHARS:
                raise too_long(f"the document at line {start}")
        yield f"line {start}", sentences


def json_records(file: TextIO, field: str) -> Records:
    return ((where, field_of(row, field, where)) for where, row in json_rows(file))


def json_rows(file: TextIO) -> Records:
    """JSON Lines, whatever the extension, or else one array or one indented object."""
    blank_lines, start = 0, file.read(1)
    while start.isspace():
        blank_lines, start = blank_lines + (start == "\n"), file.read(1)
    head = start + file.readline(MAX_RECORD_CHARS + 1)
    check_not_utf16(head)
    if start == "[" or head.strip() == "{":
        text = head + file.read(MAX_JSON_CHARS)
        if file.read(1):
            raise UserError(f"one JSON value is limited to {MAX_JSON_CHARS:,} characters. Save it as JSON Lines.")
        rows = parse_json(text, blank_lines + 1)
        for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
            yield f"item {number}", row
        return
    if len(head) > MAX_RECORD_CHARS + 1:
        raise too_long(f"line {blank_lines + 1}")
    for number, line in itertools.chain([(blank_lines + 1, head)], numbered_lines(file, blank_lines + 2)):
        if line and not line.isspace():
            yield f"line {number}", parse_json(line.rstrip("\n"), number)


def parse_json(text: str, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        where = f"line {line + error.lineno - 1}"
        raise UserError(f"{where} is broken JSON: {error.msg.removesuffix(' at')} at column {error.colno}.") from None


def table_records(file: TextIO, field: str, delimiters: str) -> Records:
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = numbered_lines(file)
    for header_line, header in lines:  # noqa: B007
        if header.lower().startswith("sep=") and len(header) == 6:  # Excel's own way to name the delimiter
            delimiters = header[4]
        elif header.strip(",;\t \n"):
            break
    else:
        return
    headers = {mark: [name.strip() for name in next(csv.reader([header], delimiter=mark))] for mark in delimiters}
    delimiter = max(headers, key=lambda mark: (field in headers[mark], len(headers[mark])))
    columns = headers[delimiter]
    check_column(field, columns, f"line {header_line}")
    if columns.count(field) > 1:
        raise UserError(f"line {header_line} has two columns named {field!r}. Rename one.")
    column = columns.index(field)
    rows = csv.reader((line for _, line in lines), delimiter=delimiter, strict=True)
    where = f"line {header_line + 1}"
    try:
        for row in rows:
            if any(row[len(columns) :]) or (len(row) <= column and "".join(row).strip()):
                raise UserError(
                    f"{where} has {len(row)} cells under a header of {len(columns)}. "
                    f"Put quotes around a cell that holds {delimiter!r} or a line break."
                )
            yield where, row[column] if column < len(row) else None
            where = f"line {header_line + rows.line_num + 1}"
    except csv.Error as error:
        if "limit" in str(error):
            raise too_long(where) from None
        raise UserError(f"{where} has a stray quote ({error}). Quote the cell, and double the quotes in it.") from None


def parquet_records(path: Path, field: str) -> Records:
    # A buffered read keeps memory flat even when one row group holds the whole file.
    with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
        check_column(field, file.schema_arrow.names, "the file")
        batches = file.iter_batches(batch_size=256, columns=[field], use_threads=False)
        values = itertools.chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
        yield from ((f"row {number}", value) for number, value in enumerate(values, 1))
