"""Read one file as a sequence of documents.

A reader for each format yields records: a line, a table cell, a JSON value or a whole text file.
`make_document` then checks each record and turns it into a Document.
"""

import bz2
import functools
import io
import itertools
import json
import lzma
import re
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from nanospark.common.errors import UserError, first_line, require_extra, say, say_once
from nanospark.text_readers import conversations
from nanospark.text_readers.chat_exports import exported_messages
from nanospark.text_readers.conversations import (
    CHAT_ONLY,
    ChatRecord,
    Conversation,
    chat_columns,
    no_conversation,
    text_or_chat,
)
from nanospark.text_readers.tables import NoTextColumn, check_column, table_rows

MAX_RECORD_CHARS = 16 * 2**20  # a line, a cell or a document
MAX_JSON_CHARS = 256 * 2**20  # a JSON array, which has to be parsed whole
WHOLE_FILE_CHARS = 4 * 2**20  # a longer text file is read in pieces
PIECE_CHARS = 2**16
WHITE_SPACE = bytes(range(33))  # with the control characters
NOT_TEXT = "If it is text in another encoding, save it as UTF-8; if it is an archive, unpack it."

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
KINDS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".pdf", ".epub", ".docx", ".rtf", ".html", ".htm", ".ipynb"), "document"),  # for kreuzberg
    ".arrow": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
}
END_MARKER = re.compile(r"<\|end_?of_?text\|>|</s>|<eos>")

# Each record's position (such as "line 7"), and its text or its list of sentences.
Records = Iterator[tuple[str, Any]]


class Document(NamedTuple):
    text: str  # "" for an empty record, which is counted and left out
    content: bytes  # the text as UTF-8
    key: int  # a hash of the text that ignores its spacing, so that copies of a document share a split
    sentence_starts: tuple[int, ...]  # offsets into `text`, where the corpus marks sentences
    n_replaced: int = 0  # unpaired surrogates that were replaced with U+FFFD
    chat: Conversation | None = None  # then `text` is that of its messages

    @property
    def n_bytes(self) -> int:
        return len(self.content)

    def letters(self) -> bytes:
        return self.content.translate(None, WHITE_SPACE)


def key_of(content: bytes) -> int:
    return len(content) << 32 | zlib.crc32(content)


def kind_of(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    kind = KINDS.get(name.suffix.lower())
    return None if kind == "document" and name != path else kind


def read_documents(
    path: Path, layout: str, field: str, as_text: bool = False, separator: str = "", quoting: str = "auto"
) -> Iterator[Document]:
    """With `as_text`, the file is plain text whatever its extension."""
    with naming(path):
        has_columns = not as_text and (kind_of(path) not in (None, "text", "document") or layout.endswith("_json"))
        for where, value in read_records(path, layout, field, as_text, separator, quoting):
            for document in divided(text_or_chat(value) if has_columns else value, where, separator):
                chat = document.chat
                if not has_columns and 1024 <= document.n_bytes <= PIECE_CHARS:  # people rewrap and indent their files
                    document = document._replace(key=key_of(document.letters()))
                if not chat and layout == "chat" and document.text:
                    raise no_conversation(where)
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
        raise (type(error) if isinstance(error, UserError) else UserError)(f"{path}: {first_line(error)}") from None


def divided(value: Any, where: str, separator: str) -> Iterator[Document]:
    """The documents in one record, which is split at each `separator`, or else at each end marker."""

    def is_separator(sentence: Any) -> bool:
        text = sentence.strip() if isinstance(sentence, str) else ""
        return text == separator if separator else bool(END_MARKER.fullmatch(text))

    parts = split_text(value, separator) if isinstance(value, str) else []
    if len(parts) > 1:
        yield from (make_document(part, where) for part in parts if part.strip())
    elif isinstance(value, list) and any(map(is_separator, value)):
        runs = itertools.groupby(value, is_separator)
        yield from (make_document(list(sentences), where) for separates, sentences in runs if not separates)
    else:
        yield make_document(value, where)


def split_text(text: str, separator: str) -> list[str]:
    r"""Split at each `separator`, or else at each end marker, and drop the line breaks around it.

    >>> split_text("One.\n<|endoftext|>\nGPT-2 has <|endoftext|> as its EOS.<|endoftext|>Three.", "")
    ['One.', 'GPT-2 has <|endoftext|> as its EOS.', 'Three.']
    """
    if separator:
        parts = text.split(separator)
    elif "<" not in text:  # much faster than the regex
        return [text]
    else:
        cuts = [edge for marker in END_MARKER.finditer(text) if ends_document(marker) for edge in marker.span()]
        parts = [text[start:end] for start, end in zip([0, *cuts[1::2]], [*cuts[::2], None], strict=True)]
    for n in range(len(parts) - 1):
        parts[n], parts[n + 1] = parts[n].rstrip("\n"), parts[n + 1].lstrip("\n")
    return parts


def ends_document(marker: re.Match[str]) -> bool:
    """False for a marker that a sentence or a line of code only mentions."""
    text, (start, end) = marker.string, marker.span()
    before, after = text[max(start - 8, 0) : start], text[end : end + 8]
    if not marker[0].startswith("<|"):  # </s> is also an XML tag, so it has to be alone on its line and close no <s>
        is_alone = before[-1:] in ("", "\n") and after[:1] in ("", "\n")
        return is_alone and not re.search("<s[ >]", text[max(start - 4096, 0) : start].rpartition(marker[0])[2])
    if re.match(r"""[,.;:)\]`]|["'”’](?!\w)""", after):  # no document starts like this
        return False
    if re.search(r"""[.!?…。！？]["'”’)]* *$""", before):  # a sentence has just ended
        return True
    continues = after[:1].isspace() and after[1:2].islower()
    if before[-1:] in ("", "\n"):
        return not (continues and after[0] == " ")
    if not before[-1].isalnum():  # a space, an opening quote, a bracket
        return not continues and after.lstrip(" ")[:1] in ("", "\n")
    return text[start - 1].isascii() or after[:1] in ("", "\n")  # Chinese has no spaces around a mention


def read_records(path: Path, layout: str, field: str, as_text: bool, separator: str, quoting: str) -> Records:
    kind = "text" if as_text else kind_of(path) or ("json" if layout.endswith(("_json", "chat")) else "text")
    field = CHAT_ONLY if layout == "chat" and field == "text" else field
    if as_text and kind_of(path) == "json":  # a broken data set must not be trained on as raw JSON
        with open_text(path) as file:
            deque(json_rows(file), maxlen=0)
    if kind in ("text", "document") and layout == "chat":
        raise no_conversation("a text file")
    if kind == "document":
        yield from text_records(io.StringIO(extract_text(path, path.stat().st_mtime_ns), newline=None), separator)
    elif kind in ("parquet", "arrow"):
        yield from column_records(path, kind, field)
    elif kind in ("csv", "tsv"):
        yield from table_rows(
            lambda: lines_of(path), field, "\t" if kind == "tsv" else ",;\t", quoting, MAX_RECORD_CHARS
        )
    else:
        with open_text(path) as file:
            if kind == "json":
                yield from ((where, field_of(row, field, where)) for where, row in json_rows(file))
            elif layout == "docu_text":
                yield from ((f"line {number}", line.removesuffix("\n")) for number, line in numbered_lines(file))
            elif layout == "sent_text":
                yield from sentence_records(file)
            else:
                yield from text_records(file, separator)


@functools.lru_cache(maxsize=128)  # a plan, the tokenizer and the encoder each read the corpus
def extract_text(path: Path, modified: int) -> str:
    """The text of a PDF, EPUB, DOCX, RTF or HTML file, or of a notebook. `modified` is only a key of the cache."""
    require_extra("kreuzberg", "documents")
    import kreuzberg

    if path.suffix.lower() in (".html", ".htm"):
        path.read_text(encoding="utf-8")  # kreuzberg would replace bad bytes in silence
    # kreuzberg would write these tags as Markdown, with each link's address and each inline image's base64.
    html: Any = {"strip_tags": ["a", "img", "svg", "b", "strong", "i", "em"], "extract_metadata": False}
    options: dict[str, Any] = {"use_cache": False, "disable_ocr": True, "enable_quality_processing": False}
    config = kreuzberg.ExtractionConfig(html_options=html, **options)
    try:
        text = kreuzberg.extract_file_sync(path, config=config).content.replace("\0", "")
    except (kreuzberg.KreuzbergError, RuntimeError, ValueError) as error:
        raise UserError(f"can't extract its text ({first_line(error)[:120]}). Repair or move the file.") from None
    if not text.strip():
        say_once(f"warning: {path} has no text, and is left out. If it is a scan, run OCR on it first.")
    return text


def open_bytes(path: Path) -> BinaryIO:
    compression = COMPRESSIONS.get(path.suffix.lower())
    opener: Any = {"xz": lzma.open, "bz2": bz2.open}.get(compression or "")
    return io.BufferedReader(opener(path) if opener else pyarrow.input_stream(path.open("rb"), compression), 2**16)


def open_text(path: Path) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        yield from numbered_lines(file)


def check_text(text: str, first_line_number: int) -> None:
    at = text.find("\0")
    if at >= 0:
        line = first_line_number + text.count("\n", 0, at)
        raise UserError(f"line {line} has a NUL byte, so this is not UTF-8 text. {NOT_TEXT}")


def without_halves(text: str) -> tuple[str, int]:
    """Replace unpaired surrogates with U+FFFD, and count them. JSON has them where a text was cut inside an emoji."""
    return re.subn("[\ud800-\udfff]", "\ufffd", text)


def too_long(where: str) -> UserError:
    return UserError(f"{where} is longer than the limit of {MAX_RECORD_CHARS:,} characters. Split it.")


def make_document(value: Any, where: str) -> Document:
    starts: tuple[int, ...] = ()
    if isinstance(value, ChatRecord):
        chat = conversations.read_conversation(value, where)
        texts = [(each["role"], conversations.plain_text(each)) for each in (chat.messages if chat else ())]
        # With another system prompt it is still a copy, so the key leaves that out.
        key = make_document("\n\n".join(text for role, text in texts if text and role != "system"), where).key
        return make_document("\n\n".join(text for _, text in texts if text), where)._replace(key=key, chat=chat)
    if isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
        sentences = list(filter(None, map(str.strip, value)))
        starts = tuple(itertools.accumulate((len(sentence) + 1 for sentence in sentences[:-1]), initial=0))
        value = " ".join(sentences)
    if value is not None and not isinstance(value, str):
        raise NoTextColumn(
            f"{where} holds {type(value).__name__}, not text or a list of sentences. Check --text_field."
        )
    if not value or value.isspace():
        return Document("", b"", 0, ())
    if len(value) > MAX_RECORD_CHARS:
        raise too_long(where)
    try:
        content, n_replaced = value.encode(), 0
    except UnicodeEncodeError:
        value, n_replaced = without_halves(value)
        content = value.encode()
    # Removing all white space is slow. token_files/leaks.py finds the copies of long documents that this misses.
    plain = content.translate(None, WHITE_SPACE) if len(content) < 1024 else content.strip().replace(b"\n", b" ")
    return Document(value, content, key_of(plain), starts, n_replaced)


def field_of(row: Any, field: str, where: str) -> Any:
    """The text or the conversation in a JSON value or a data set's row."""
    exported = exported_messages(row, where) if field in ("text", CHAT_ONLY) else None
    if exported is not None:
        return ChatRecord(messages=exported) if exported else None
    columns = chat_columns(field, row if isinstance(row, dict) else (), where)
    if columns:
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


def text_records(file: TextIO, separator: str) -> Records:
    """A text file is one document, unless it has separators or is too long."""
    rest, line, is_long = "", 1, False
    while block := file.read(2**20) + file.readline(PIECE_CHARS):
        check_text(block, line)
        *texts, rest = split_text(rest + block, separator)
        is_long = len(rest) > WHOLE_FILE_CHARS or (is_long and not texts)
        if is_long:
            *pieces, rest = (rest[start:end] for start, end in piece_bounds(rest, PIECE_CHARS))
            texts += pieces
        yield from ((f"the text after line {line}", text) for text in texts)
        line += block.count("\n")
    yield "the end of the file", rest


def piece_bounds(text: str, size: int) -> Iterator[tuple[int, int]]:
    """The start and the end of each piece of at most `size` characters."""
    start = 0
    while start < len(text):
        end = start + piece_end(text[start : start + size + 1], size)
        yield start, end
        start = end


def piece_end(text: str, size: int) -> int:
    """Where to end a piece of at most `size` characters: after a paragraph if possible, else a line, else a word.

    >>> piece_end("one two three", 10), piece_end("one two\\nthree", 10), piece_end("one", 10)
    (7, 8, 3)
    """
    if len(text) <= size:
        return len(text)
    for separator in ("\n\n", "\n", " "):
        found = text.rfind(separator, size // 2, size)
        if found > 0:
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
            length = length + len(sentence)
            if length > MAX_RECORD_CHARS:
                raise too_long(f"the document at line {start}")
        yield f"line {start}", sentences


def json_rows(file: TextIO) -> Records:
    """The values in a JSON Lines file, or the items of a file that is one JSON array or one indented object."""
    blank_lines, start = 0, file.read(1)
    while start.isspace():
        blank_lines, start = blank_lines + (start == "\n"), file.read(1)
    head = start + file.readline(MAX_RECORD_CHARS + 1)
    check_text(head, blank_lines + 1)
    if start == "[" or head.rstrip().endswith(("{", "[", ",", ":")):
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


def column_records(path: Path, kind: str, field: str) -> Records:
    """Read a parquet or an Arrow file a batch at a time."""
    with path.open("rb") as raw:
        if kind == "parquet":  # a buffered read keeps memory flat even when one row group holds the whole file
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            names = file.schema_arrow.names
        else:  # Arrow's file format is its stream format after 8 bytes of header
            raw.seek(8 if raw.read(6) == b"ARROW1" else 0)
            file = pyarrow.ipc.open_stream(raw)
            names = file.schema.names
        of_chat = chat_columns(field, names, "the file")
        columns = of_chat or [check_column(field, names, "the file")]
        if kind == "parquet":
            batches = file.iter_batches(batch_size=256, columns=columns, use_threads=False)
        else:
            batches = (batch.select(columns) for batch in file)
        parts = (map(ChatRecord, batch.to_pylist()) if of_chat else batch.column(0).to_pylist() for batch in batches)
        values = itertools.chain.from_iterable(parts)
        yield from ((f"row {number}", value) for number, value in enumerate(values, 1))


def marker_warnings(texts: list[str], special_tokens: Iterable[str]) -> list[str]:
    """Warn if a special token, such as <|im_start|>, occurs at least 3 times and once per 50,000 characters."""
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
