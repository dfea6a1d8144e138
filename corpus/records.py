"""One file to its documents, for every file format and layout."""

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
from corpus.conversations import CHAT_ONLY, ChatRecord, Conversation, chat_columns, messages_of, no_conversation
from corpus.tables import check_column, table_rows

MAX_RECORD_CHARS = 16 * 2**20  # a line, a cell or a document
MAX_JSON_CHARS = 256 * 2**20  # a JSON array, which has to be parsed whole
WHOLE_FILE_CHARS = 4 * 2**20  # a longer text file is read in pieces
PIECE_CHARS = 2**16

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
# How other files begin, once each of their bytes is a character.
SIGNATURES = {
    r"\xff\xfe|\xfe\xff|(.\0){2}|(\0.){2}": "UTF-16 text, not UTF-8. Save it as UTF-8, or convert it with iconv",
    r".{257}ustar *\0": "a tar archive. Unpack it, and name the folder",
    r"PK\x03\x04": "a zip archive, or an Office file. Unpack it, or save its text as .txt or .csv",
    r"%PDF-": "a PDF. Extract its text first, with pdftotext for one",
    r"PAR1.*\0": "a parquet file. End its name in .parquet",
    r"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY": "compressed. End its name in .gz, .zst, .xz or .bz2, to match",
}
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
    n_replaced: int = 0  # halves of a surrogate pair, which became U+FFFD
    chat: Conversation | None = None  # then `text` is that of its messages


def kind_of(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return KINDS.get(name.suffix.lower())


def read_documents(
    path: Path, layout: str, field: str, needs_pieces: bool = False, separator: str = "", quoting: str = "auto"
) -> Iterator[Document]:
    """`needs_pieces` cuts even a small text file, for a corpus that has no other document to hold out."""
    with naming(path):
        for where, value in read_records(path, layout, field, needs_pieces, separator, quoting):
            for document in divided(value, where, separator):
                chat = document.chat
                yield document._replace(chat=chat._replace(where=f"{path}: {where}")) if chat else document


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Whatever goes wrong in reading becomes a message with the file's name."""
    try:
        yield
    except (UserError, OSError, EOFError, lzma.LZMAError, pyarrow.ArrowException) as error:
        if "too much memory for decoding" in str(error):
            error = UserError("it was compressed with zstd --long. Unpack it with zstd -d --long=31.")
        raise UserError(f"{path}: {first_line(error)}") from None


def divided(value: Any, where: str, separator: str) -> Iterator[Document]:
    if separator and isinstance(value, str) and separator in value:
        yield from (make_document(part.strip("\n"), where) for part in value.split(separator))
    elif separator and isinstance(value, list):
        runs = itertools.groupby(value, lambda sentence: str(sentence).strip() == separator)
        yield from (make_document(list(sentences), where) for is_separator, sentences in runs if not is_separator)
    else:
        yield make_document(value, where)


def read_records(
    path: Path, layout: str, field: str, needs_pieces: bool, separator: str = "", quoting: str = "auto"
) -> Records:
    kind = kind_of(path) or ("json" if layout.endswith(("_json", "chat")) else "text")
    field = CHAT_ONLY if layout == "chat" else field
    if kind == "text" and layout == "chat":
        raise no_conversation("a text file")
    if kind == "parquet":
        yield from parquet_records(path, field)
        return
    with open_text(path) as file:
        if kind in ("csv", "tsv"):
            yield from table_records(file, field, "\t" if kind == "tsv" else ",;\t", quoting)
        elif kind == "json":
            yield from json_records(file, field)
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
    raw = io.BufferedReader(opener(path) if opener else pyarrow.input_stream(path.open("rb"), compression), 2**20)
    check_not_utf16(raw.peek(512)[:512].decode("latin-1"))
    # Bad bytes become lone surrogates here, so that `check_text` can report them with their line.
    return io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape")


def as_utf8(text: str, where: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{where} is not valid UTF-8. Save the file as UTF-8, or convert it with iconv.") from None


def check_not_utf16(start: str) -> None:
    """Nor any other known kind of file that is not UTF-8 text."""
    for pattern, what in SIGNATURES.items():
        if re.match(pattern, start, re.DOTALL):
            raise UserError(f"this is {what}.")


def check_text(text: str, first_line_number: int) -> None:
    """As it was read from a file, with its bad bytes."""
    if (at := text.find("\0")) >= 0:
        line = first_line_number + text.count("\n", 0, at)
        raise UserError(
            f"line {line} has a NUL byte, so this is binary and not text. Leave the file out, or remove them."
        )
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            as_utf8(text, f"line {first_line_number + text.count(chr(10), 0, error.start)}")


def without_halves(text: str) -> tuple[str, int]:
    """JSON can spell half of a surrogate pair, as where a text was cut inside an emoji. Each becomes U+FFFD."""
    return re.subn("[\ud800-\udfff]", "\ufffd", text)


def too_long(where: str) -> UserError:
    return UserError(f"{where} is longer than the limit of {MAX_RECORD_CHARS:,} characters a record. Split it.")


def make_document(value: Any, where: str) -> Document:
    starts: tuple[int, ...] = ()
    if (
        isinstance(value, list)
        and value
        and all(isinstance(turn, dict) and {"role", "from"} & set(turn) for turn in value)
    ):
        value = ChatRecord(messages=value)  # in a column that text_field names
    if isinstance(value, ChatRecord):
        return chat_document(value, where)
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
    messages = messages_of(record, where)
    document = make_document("\n\n".join(message["content"] for message in messages), where)
    messages = [message | {"content": without_halves(message["content"])[0]} for message in messages]
    question = next(message["content"] for message in messages if message["role"] == "user")
    return document._replace(chat=Conversation(messages, where, make_document(question.strip(), where).key))


def field_of(row: Any, field: str, where: str) -> Any:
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
    """A file is one document, unless it is too long or has to supply both splits."""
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
    """The text between separators, without the line ends around it. What is too long for one document is cut."""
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


def table_records(file: TextIO, field: str, delimiters: str, quoting: str = "auto") -> Records:
    return table_rows(numbered_lines(file), field, delimiters, quoting, MAX_RECORD_CHARS)


def parquet_records(path: Path, field: str) -> Records:
    # A buffered read keeps memory flat even when one row group holds the whole file.
    with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
        of_chat = chat_columns(field, names := file.schema_arrow.names, "the file")
        columns = of_chat or [check_column(field, names, "the file")]
        batches = file.iter_batches(batch_size=256, columns=columns, use_threads=False)
        parts = (map(ChatRecord, batch.to_pylist()) if of_chat else batch.column(0).to_pylist() for batch in batches)
        values = itertools.chain.from_iterable(parts)
        yield from ((f"row {number}", value) for number, value in enumerate(values, 1))


# Notice text that often spells a control token, as a file does that has <|endoftext|> between its documents.

GENERIC = r"<\|\w+\|>"
SAMPLE_CHARS, HEAD_CHARS = 2**18, 2**14  # of each batch, and of each document in it if there are many
OFTEN = 3, 50_000  # at least so many, and one in so many characters


class Markers:
    def __init__(self, special_tokens: Iterable[str]) -> None:
        others = sorted(token for token in special_tokens if len(token) > 3 and not re.fullmatch(GENERIC, token))
        self.pattern = re.compile("|".join([GENERIC, *map(re.escape, others)]))
        self.counts: Counter[str] = Counter()
        self.n_chars = 0

    def see(self, texts: list[str]) -> None:
        head = max(HEAD_CHARS, SAMPLE_CHARS // max(len(texts), 1))
        stride = sum(min(len(text), head) for text in texts) // (SAMPLE_CHARS + 1) + 1
        sample = "\n".join(text[:head] for text in texts[::stride])
        self.counts.update(self.pattern.findall(sample))
        self.n_chars += len(sample)

    def warnings(self) -> list[str]:
        return [
            f"the text often spells {token}, which stays ordinary text and is not that token. "
            f"If it divides documents, give --separator='{token}'."
            for token, count in self.counts.most_common(1)
            if count >= OFTEN[0] and count * OFTEN[1] >= self.n_chars
        ]


def warn_of_markers(texts: list[str], special_tokens: Iterable[str]) -> None:
    markers = Markers(special_tokens)
    markers.see(texts)
    for warning in markers.warnings():
        say(f"warning: {warning}")
