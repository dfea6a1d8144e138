"""Read the text column of a CSV or TSV file."""

import csv
from collections.abc import Iterable, Iterator

from common.errors import UserError, say_once
from corpus.conversations import ChatRecord, chat_columns

Lines = Iterator[tuple[int, str]]  # each line with its number
Rows = Iterator[tuple[int, list[str]]]  # each row's cells, with the number of its first line


def find_column(field: str, columns: list[str]) -> str | None:
    """The column named `field`. Case and surrounding spaces may differ, if only one column matches."""
    alike = {column for column in columns if column.strip().casefold() == field.casefold()}
    return field if field in columns else alike.pop() if len(alike) == 1 else None


def check_column(field: str, columns: Iterable[str], where: str) -> str:
    if (found := find_column(field, columns := list(columns))) is None:
        names = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
        raise UserError(f"{where} has no column {field!r}; it has {names}. Name one with --text_field.")
    return found


def split_header(header: str, field: str, delimiters: str) -> tuple[str, list[str]]:
    """The delimiter and the column names. The delimiter that yields a column `field` wins, then the most columns."""
    rows = {mark: next(csv.reader([header], delimiter=mark, skipinitialspace=True), []) for mark in delimiters}
    names = {mark: [name.strip() for name in row] for mark, row in rows.items()}
    return max(names.items(), key=lambda item: (find_column(field, item[1]) is not None, len(item[1])))


def table_rows(
    lines: Lines, field: str, delimiters: str, quoting: str, max_chars: int
) -> Iterator[tuple[str, str | ChatRecord | None]]:
    """For each row, its line number and its text or conversation."""
    csv.field_size_limit(max(max_chars, csv.field_size_limit()))
    for first, header in lines:  # noqa: B007
        if header.lower().startswith("sep=") and len(header) == 6:  # Excel names the delimiter like this
            delimiters = header[4]
        elif header.strip(",;\t \n"):
            break
    else:
        return
    delimiter, columns = split_header(header, field, delimiters)
    of_chat = chat_columns(field, columns, f"line {first}")
    names = of_chat or [check_column(field, columns, f"the header in line {first}")]
    if twice := [name for name in names if columns.count(name) > 1]:
        raise UserError(f"line {first} has two columns named {twice[0]!r}. Rename one.")
    if quoting == "none":
        rows = unquoted_rows(lines, delimiter, len(columns))
    else:
        spaced = any(name[:1] == " " for name in next(csv.reader([header], delimiter=delimiter))[1:])  # `id, text`
        rows = quoted_rows(lines, delimiter, spaced, len(columns) * (quoting == "auto"))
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


def quoted_rows(lines: Lines, delimiter: str, spaced: bool, n_columns: int) -> Rows:
    """Many TSV files don't quote. Given `n_columns`, refuse a quoted cell whose lines each look like a whole row."""
    taken: list[tuple[int, str]] = []  # the lines of the current row

    def take() -> Iterator[str]:
        for item in lines:
            taken.append(item)
            yield item[1]

    try:
        for row in csv.reader(take(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
            if len(taken) > 1 and delimiter == "\t" and n_columns > 1:
                whole = [line.count("\t") == n_columns - 1 and line[0] != "\t" for _, line in taken[1:] if line.strip()]
                if all(whole) and taken[0][1].count("\t") == n_columns - 1:
                    raise UserError(
                        f"a quote in line {taken[0][0]} joins {len(taken)} lines that each look like a row. "
                        "If quotes are just text here, give --quoting=none; if not, --quoting=csv."
                    )
            elif len(taken) > 1 and delimiter == "\t" and n_columns == 1:  # counting cells can't tell
                say_once(
                    "warning: quotes join several lines of a TSV. If each line is a document, give --quoting=none."
                )
            yield taken[0][0], row
            taken.clear()
    except csv.Error as error:
        raise UserError(
            f"line {taken[0][0]} has a stray quote ({error}). If quotes are just text here, give --quoting=none; "
            "if not, quote the cell and double the quotes in it."
        ) from None
