"""Read one file as a sequence of documents.

A reader for each format yields records: a line, a table cell, a JSON value or a whole text file.
`make_document` then checks each record and turns it into a Document.
"""

import bz2
import io
import itertools
import json
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow
import pyarrow.parquet

from common.errors import UserError, first_line, say
from corpus.conversations import (
    CHAT_ONLY,
    ChatRecord,
    Conversation,
    as_chat_record,
    chat_columns,
    no_conversation,
    plain_text,
    read_conversation,
)
from corpus.tables import check_column, table_rows

MAX_RECORD_CHARS = 16 * 2**20  # a line, a cell or a document
MAX_JSON_CHARS = 256 * 2**20  # a JSON array, which has to be parsed whole
WHOLE_FILE_CHARS = 4 * 2**20  # a longer text file is read in pieces
PIECE_CHARS = 2**16
NOT_TEXT = "If it is text in another encoding, save it as UTF-8; if it is an archive, unpack it."

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
KINDS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
}

# Each record's position (such as "line 7"), and its text or its list of sentences.
Records = Iterator[tuple[str, Any]]


class Document(NamedTuple):
    text: str  # "" for an empty record, which is counted and left out
    n_bytes: int
    key: int  # a hash of the text, so that copies of a document share a split
    sentence_starts: tuple[int, ...]  # offsets into `text`, where the corpus marks sentences
    n_replaced: int = 0  # unpaired surrogates that were replaced with U+FFFD
    chat: Conversation | None = None  # then `text` is that of its messages


def kind_of(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return KINDS.get(name.suffix.lower())


def read_documents(
    path: Path, layout: str, field: str, needs_pieces: bool = False, separator: str = "", quoting: str = "auto"
) -> Iterator[Document]:
    """With `needs_pieces` even a small text file is cut into pieces, so that some can be held out."""
    with naming(path):
        for where, value in read_records(path, layout, field, needs_pieces, separator, quoting):
            for document in divided(value, where, separator):
                chat = document.chat
                yield document._replace(chat=chat._replace(where=f"{path}: {where}")) if chat else document


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn any error in reading `path` into a message that names the file."""
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise UserError(f"{path}: not valid UTF-8 at {near!r}. {NOT_TEXT}") from None
    except (UserError, OSError, EOFError, lzma.LZMAError, pyarrow.ArrowException) as error:
        if "too much memory for decoding" in str(error):
            error = UserError("it was compressed with zstd --long. Unpack it with zstd -d --long=31.")
        raise UserError(f"{path}: {first_line(error)}") from None


def divided(value: Any, where: str, separator: str) -> Iterator[Document]:
    """The documents in one record, which is split at each `separator`."""
    if separator and isinstance(value, str) and separator in value:
        yield from (make_document(part.strip("\n"), where) for part in value.split(separator))
    elif separator and isinstance(value, list):
        runs = itertools.groupby(value, lambda sentence: str(sentence).strip() == separator)
        yield from (make_document(list(sentences), where) for is_separator, sentences in runs if not is_separator)
    else:
        yield make_document(value, where)


def read_records(path: Path, layout: str, field: str, needs_pieces: bool, separator: str, quoting: str) -> Records:
    kind = kind_of(path) or ("json" if layout.endswith(("_json", "chat")) else "text")
    field = CHAT_ONLY if layout == "chat" else field
    if kind == "text" and layout == "chat":
        raise no_conversation("a text file")
    if kind == "parquet":
        yield from parquet_records(path, field)
        return
    with open_text(path) as file:
        if kind in ("csv", "tsv"):
            yield from table_rows(
                numbered_lines(file), field, "\t" if kind == "tsv" else ",;\t", quoting, MAX_RECORD_CHARS
            )
        elif kind == "json":
            yield from ((where, field_of(row, field, where)) for where, row in json_rows(file))
        elif layout == "docu_text":
            yield from ((f"line {number}", line.removesuffix("\n")) for number, line in numbered_lines(file))
        elif layout == "sent_text":
            yield from sentence_records(file)
        elif separator:
            yield from separated_records(file, separator)
        else:
            yield from text_records(file, needs_pieces)


def open_text(path: Path) -> TextIO:
    compression = COMPRESSIONS.get(path.suffix.lower())
    opener: Any = {"xz": lzma.open, "bz2": bz2.open}.get(compression or "")
    raw = opener(path) if opener else pyarrow.input_stream(path.open("rb"), compression)
    return io.TextIOWrapper(io.BufferedReader(raw, 2**20), encoding="utf-8-sig")


def check_text(text: str, first_line_number: int) -> None:
    if (at := text.find("\0")) >= 0:
        line = first_line_number + text.count("\n", 0, at)
        raise UserError(f"line {line} has a NUL byte, so this is not UTF-8 text. {NOT_TEXT}")


def without_halves(text: str) -> tuple[str, int]:
    """Replace unpaired surrogates with U+FFFD, and count them. JSON has them where a text was cut inside an emoji."""
    return re.subn("[\ud800-\udfff]", "\ufffd", text)


def too_long(where: str) -> UserError:
    return UserError(f"{where} is longer than the limit of {MAX_RECORD_CHARS:,} characters. Split it.")


def make_document(value: Any, where: str) -> Document:
    starts: tuple[int, ...] = ()
    if (record := as_chat_record(value)) is not None:
        return chat_document(record, where)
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
    try:
        content, n_replaced = value.encode(), 0
    except UnicodeEncodeError:
        value, n_replaced = without_halves(value)
        content = value.encode()
    return Document(value, len(content), len(content) << 32 | zlib.crc32(content), starts, n_replaced)


def chat_document(record: ChatRecord, where: str) -> Document:
    if not (chat := read_conversation(record, where)):
        return make_document(None, where)
    return make_document("\n\n".join(filter(None, map(plain_text, chat.messages))), where)._replace(chat=chat)


def field_of(row: Any, field: str, where: str) -> Any:
    """The text or the conversation in a JSON value or a data set's row."""
    if columns := chat_columns(field, row if isinstance(row, dict) else (), where):
        return ChatRecord({column: row[column] for column in columns})
    if isinstance(row, str):
        return row
    if not isinstance(row, dict):
        raise UserError(f"{where} is a JSON {type(row).__name__}, not an object with the key {field!r}.")
    return row[field if field in row else check_column(field, row, where)]


def numbered_lines(file: TextIO, first: int = 1) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 2), ""), first):
        if len(line) > MAX_RECORD_CHARS + 1:
            raise too_long(f"line {number}")
        check_text(line, number)
        yield number, line


def text_records(file: TextIO, needs_pieces: bool) -> Records:
    """A text file is one document, unless it is too long or is needed for both splits."""
    rest = file.read(WHOLE_FILE_CHARS + 1)
    if len(rest) <= WHOLE_FILE_CHARS and not needs_pieces:
        size = WHOLE_FILE_CHARS
    else:
        size = min(max(len(rest) // 64, 1024), PIECE_CHARS)
    line = 1
    while True:
        rest += file.read(max(0, size + 1 - len(rest)))
        end = piece_end(rest, size)
        piece, rest = rest[:end], rest[end:]
        check_text(piece, line)
        yield f"line {line}", piece
        line += piece.count("\n")
        if not rest:
            return


def separated_records(file: TextIO, separator: str) -> Records:
    """The text between separators, without the line breaks around it. A text that is too long is cut into pieces."""
    rest, line = "", 1
    while True:
        block = file.read(2**20)
        *whole, rest = (rest + block).split(separator)
        for text in whole if block else [*whole, rest]:
            check_text(text, line)
            yield f"line {line}", text.strip("\n")
            line += text.count("\n") + separator.count("\n")
        if not block:
            return
        while len(rest) > WHOLE_FILE_CHARS + len(separator):
            end = piece_end(rest, WHOLE_FILE_CHARS)
            check_text(rest[:end], line)
            yield f"line {line}", rest[:end]
            rest, line = rest[end:], line + rest.count("\n", 0, end)


def piece_end(text: str, size: int) -> int:
    """Where to end a piece of at most `size` characters: after a paragraph if possible, else a line, else a word.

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
    """One sentence per line, with a blank line between documents."""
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


def json_rows(file: TextIO) -> Records:
    """The values in a JSON Lines file, or the items of a file that is one JSON array or one indented object."""
    blank_lines, start = 0, file.read(1)
    while start.isspace():
        blank_lines, start = blank_lines + (start == "\n"), file.read(1)
    head = start + file.readline(MAX_RECORD_CHARS + 1)
    check_text(head, blank_lines + 1)
    if start == "[" or head.strip() == "{":
        text = head + file.read(MAX_JSON_CHARS)
        if file.read(1):
            raise UserError(f"one JSON value is limited to {MAX_JSON_CHARS:,} characters. Save it as JSON Lines.")
        check_text(text, blank_lines + 1)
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
    except RecursionError:
        raise UserError(f"line {line} is nested too deep: the limit for JSON is about 900 levels.") from None
    except ValueError:
        raise UserError(f"line {line} has a number that is longer than the limit of 4,300 digits.") from None


def parquet_records(path: Path, field: str) -> Records:
    # A buffered read keeps memory flat even when one row group holds the whole file.
    with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
        of_chat = chat_columns(field, names := file.schema_arrow.names, "the file")
        columns = of_chat or [check_column(field, names, "the file")]
        batches = file.iter_batches(batch_size=256, columns=columns, use_threads=False)
        parts = (map(ChatRecord, batch.to_pylist()) if of_chat else batch.column(0).to_pylist() for batch in batches)
        values = itertools.chain.from_iterable(parts)
        yield from ((f"row {number}", value) for number, value in enumerate(values, 1))


def marker_warnings(texts: list[str], special_tokens: Iterable[str]) -> list[str]:
    """Warn if a special token, such as <|endoftext|>, occurs at least 3 times and once per 50,000 characters."""
    names = [r"<\|\w+\|>", *(re.escape(token) for token in sorted(special_tokens) if len(token) > 3)]
    sample = "\n".join(text[: 2**18] for text in texts[:: len(texts) // 256 + 1])
    return [
        f"the text often contains {token}, which is encoded as ordinary text and not as that special token. "
        f"If it separates documents, give --separator='{token}'."
        for token, count in Counter(re.findall("|".join(names), sample)).most_common(1)
        if count >= max(3, len(sample) / 50_000)
    ]


def warn_of_markers(texts: list[str], special_tokens: Iterable[str]) -> None:
    for warning in marker_warnings(texts, special_tokens):
        say(f"warning: {warning}")
