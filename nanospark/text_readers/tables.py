"""Read the text column of a CSV or TSV file."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from nanospark.common.errors import UserError
from nanospark.text_readers.conversations import ChatRecord, chat_columns

Lines = Iterator[tuple[int, str]]  # each line with its number
Rows = Iterator[tuple[int, list[str]]]  # each row's cells, with the number of its first line
MAX_TITLE_LINES = 10  # above the header, not counting empty ones
INSIDE_QUOTES = r'(?:[^"]|"")*+'  # a CSV writer doubles every quote within a cell


class NoTextColumn(UserError):
    """The file may be intact, but we don't know where its text is."""


def find_column(field: str, columns: list[str]) -> str | None:
    """The column named `field`. Case and surrounding spaces may differ, if only one column matches."""
    alike = {column for column in columns if column.strip().casefold() == field.casefold()}
    return field if field in columns else alike.pop() if len(alike) == 1 else None


def check_column(field: str, columns: Iterable[str], where: str) -> str:
    columns = list(columns)
    found = find_column(field, columns)
    if found is None:
        names = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
        raise NoTextColumn(f"{where} has no column {field!r}; it has {names}. Name one with --text_field.")
    return found


def split_header(header: str, field: str, delimiters: str) -> tuple[str, list[str]]:
    """The delimiter and the column names. The delimiter that yields a column `field` wins, then the most columns."""
    rows = {mark: next(csv.reader([header], delimiter=mark, skipinitialspace=True), []) for mark in delimiters}
    names = {mark: [name.strip() for name in row] for mark, row in rows.items()}
    return max(names.items(), key=lambda item: (find_column(field, item[1]) is not None, len(item[1])))


def find_header(lines: list[tuple[int, str]], field: str, delimiters: str) -> tuple[int, str]:
    """The first line that names the text's column, if those above it are titles, which fill fewer cells."""
    for index, (number, line) in enumerate(lines):
        delimiter, columns = split_header(line, field, delimiters)
        titles = (next(csv.reader([title], delimiter=delimiter)) for _, title in lines[:index])
        if all(sum(map(bool, cells)) < len(columns) for cells in titles):
            with suppress(UserError):
                if find_column(field, columns) or chat_columns(field, columns, ""):
                    return number, line
    return lines[0]


def table_rows(
    open_lines: Callable[[], Lines], field: str, delimiters: str, quoting: str, max_chars: int
) -> Iterator[tuple[str, str | ChatRecord | None]]:
    """For each row, its line number and its text or conversation."""
    csv.field_size_limit(max(max_chars, csv.field_size_limit()))
    filled: list[tuple[int, str]] = []
    for number, line in open_lines():
        if line.lower().startswith("sep=") and len(line) == 6 and not filled:  # Excel names the delimiter like this
            delimiters = line[4]
        elif line.strip(",;\t \n"):
            filled.append((number, line))
        if len(filled) > MAX_TITLE_LINES:
            break
    if not filled:
        return
    first, header = find_header(filled, field, delimiters)
    lines = itertools.islice(open_lines(), first, None)
    delimiter, columns = split_header(header, field, delimiters)
    of_chat = chat_columns(field, columns, f"line {first}")
    names = of_chat or [check_column(field, columns, f"the header in line {first}")]
    twice = [name for name in names if columns.count(name) > 1]
    if twice:
        raise UserError(f"line {first} has two columns named {twice[0]!r}. Rename one.")
    if quoting == "none":
        rows = unquoted_rows(lines, delimiter, len(columns))
    elif quoting == "auto" and delimiter == "\t" and not header.startswith('"'):
        rows = tsv_rows(lines, open_lines, len(columns))
    else:
        spaced = any(name[:1] == " " for name in next(csv.reader([header], delimiter=delimiter))[1:])  # `id, text`
        rows = quoted_rows(lines, delimiter, spaced)
    column = max(map(columns.index, names))
    for number, row in rows:
        if any(row[len(columns) :]) or (len(row) <= column and "".join(row).strip()):
            remedy = f"Put quotes around a cell that holds {delimiter!r} or a line break"
            remedy = "If each whole line is the text, give --quoting=none" if len(columns) == 1 else remedy
            raise UserError(f"line {number} has {len(row)} cells, but the header has {len(columns)}. {remedy}.")
        if of_chat and "".join(row).strip():
            yield f"line {number}", ChatRecord({name: row[columns.index(name)] for name in names})
        else:
            yield f"line {number}", row[column] if column < len(row) else None


def unquoted_rows(lines: Lines, delimiter: str, n_columns: int) -> Rows:
    """Quotation marks are ordinary text. In a table with one column, so is the delimiter."""
    for number, line in lines:
        yield number, line.removesuffix("\n").split(delimiter, 0 if n_columns == 1 else -1)


def tsv_rows(lines: Lines, open_lines: Callable[[], Lines], n_columns: int) -> Rows:
    """Some programs quote the cells of a TSV and others don't. At the first quote, read ahead to find out."""
    for number, line in lines:
        if '"' in line:
            is_quoted = quotes_cells(itertools.islice(open_lines(), number - 1, None), n_columns)
            rest = itertools.chain([(number, line)], lines)
            yield from quoted_rows(rest, "\t", False) if is_quoted else unquoted_rows(rest, "\t", n_columns)
            return
        yield from unquoted_rows(iter([(number, line)]), "\t", n_columns)


def quotes_cells(lines: Lines, n_columns: int) -> bool:
    """Decide by the first line that makes sense in only one way. If there is none, the user has to say."""
    doubtful_line, is_open = 0, False  # is_open: a cell has started with a quote that is not closed yet
    for number, line in lines:
        cells = line.removesuffix("\n").split("\t")
        if is_open and line.strip() and (len(cells) != n_columns or not cells[0]):
            return True  # this is not a row, so it continues the quoted cell
        for cell in cells:
            cell = '"' * is_open + cell
            if re.fullmatch(f'"{INSIDE_QUOTES}"', cell):
                if '""' in cell[1:-1] or len(cells) != n_columns:
                    return True
                doubtful_line, is_open = doubtful_line or number, False
            elif re.fullmatch(f'"{INSIDE_QUOTES}', cell):
                is_open = True
            elif '"' in cell:
                return False  # a CSV writer would not write this cell
    if doubtful_line and not is_open:
        raise UserError(
            f"the quotes that close in line {doubtful_line} could be part of the text, or could delimit a cell. "
            "If they are text, give --quoting=none; if not, --quoting=csv."
        )
    return False


def quoted_rows(lines: Lines, delimiter: str, spaced: bool) -> Rows:
    numbers: list[int] = []  # of the lines of the current row

    def take() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line

    try:
        for row in csv.reader(take(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
            yield numbers[0], row
            numbers.clear()
    except csv.Error as error:
        raise UserError(
            f"line {numbers[0]} has a stray quote ({error}). If quotes are just text here, give --quoting=none; "
            "if not, quote the cell and double the quotes in it."
        ) from None
