"""One column of a CSV or TSV file, as spreadsheets and scripts write them."""

import csv
import itertools
from collections.abc import Iterable, Iterator

from common.errors import UserError, say_once
from corpus.conversations import ChatRecord, chat_columns

Lines = Iterator[tuple[int, str]]  # with their numbers


def find_column(field: str, columns: list[str]) -> str | None:
    """Its own spelling, which may differ in case where that leaves no doubt."""
    alike = {column for column in columns if column.strip().casefold() == field.casefold()}
    return field if field in columns else alike.pop() if len(alike) == 1 else None


def check_column(field: str, columns: Iterable[str], where: str) -> str:
    if (found := find_column(field, columns := list(columns))) is None:
        names = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
        raise UserError(f"{where} has no column {field!r}; it has {names}. Name one with --text_field.")
    return found


def split_header(header: str, field: str, delimiters: str) -> tuple[str, list[str]]:
    """The delimiter, and the names of the columns."""
    rows = {
        mark: next(csv.reader([header[:100_000]], delimiter=mark, skipinitialspace=True), []) for mark in delimiters
    }
    names = {mark: [name.strip() for name in row] for mark, row in rows.items()}
    return max(names.items(), key=lambda item: (find_column(field, item[1]) is not None, len(item[1])))


def table_rows(
    lines: Lines, field: str, delimiters: str, quoting: str, max_chars: int
) -> Iterator[tuple[str, str | ChatRecord | None]]:
    for first, header in lines:  # noqa: B007
        if header.lower().startswith("sep=") and len(header) == 6:  # Excel's own way to name the delimiter
            delimiters = header[4]
        elif header.strip(",;\t \n"):
            break
    else:
        return
    delimiter, columns = split_header(header, field, delimiters)
    of_chat = chat_columns(field, columns, f"line {first}")
    if not of_chat and find_column(field, columns) is None:
        for number, line in itertools.islice(lines, 20):
            if find_column(field, split_header(line, field, delimiters)[1]):
                raise UserError(f"the header is in line {number}, under a title. Delete the lines above it.")
    names = of_chat or [check_column(field, columns, f"line {first}")]
    if twice := [name for name in names if columns.count(name) > 1]:
        raise UserError(f"line {first} has two columns named {twice[0]!r}. Rename one.")
    spaced = any(
        name[:1] == " " for name in next(csv.reader([header[:100_000]], delimiter=delimiter))[1:]
    )  # as in `id, text`
    rows: Iterator[tuple[int, list[str]]]
    if quoting == "none":  # a lone column takes its whole line
        cells = ((number, line.removesuffix("\n")) for number, line in lines)
        rows = ((number, [line] if len(columns) == 1 else line.split(delimiter)) for number, line in cells)
    else:
        rows = quoted_rows(lines, delimiter, spaced, max_chars, len(columns) * (quoting == "auto"))
    column = max(map(columns.index, names))
    for number, row in rows:
        if any(row[len(columns) :]) or (len(row) <= column and "".join(row).strip()):
            remedy = f"Put quotes around a cell that holds {delimiter!r} or a line break"
            remedy = "If each whole line is the text, give --quoting=none" if len(columns) == 1 else remedy
            raise UserError(f"line {number} has {len(row)} cells under a header of {len(columns)}. {remedy}.")
        if of_chat and "".join(row).strip():
            yield f"line {number}", ChatRecord({name: row[columns.index(name)] for name in names})
        else:
            yield f"line {number}", row[column] if column < len(row) else None


def quoted_rows(
    lines: Lines, delimiter: str, spaced: bool, max_chars: int, n_columns: int
) -> Iterator[tuple[int, list[str]]]:
    """With `n_columns`, a quote that swallows what look like rows of a TSV is refused: many quote nothing."""
    taken: list[tuple[int, str]] = []  # the lines of the row that is being read

    def take() -> Iterator[str]:
        for item in lines:
            taken.append(item)
            yield item[1]

    rows = csv.reader(take(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    limit = csv.field_size_limit(max(max_chars, csv.field_size_limit()))
    try:
        for row in rows:
            if len(taken) > 1 and delimiter == "\t" and n_columns > 1:
                whole = [line.count("\t") == n_columns - 1 and line[0] != "\t" for _, line in taken[1:] if line.strip()]
                if all(whole) and taken[0][1].count("\t") == n_columns - 1:
                    raise UserError(
                        f"a quote in line {taken[0][0]} joins {len(taken)} lines that each look like a row. "
                        "If quotes are just text here, give --quoting=none; if not, --quoting=csv."
                    )
            elif len(taken) > 1 and delimiter == "\t" and n_columns == 1:  # where no count of cells can tell
                say_once(
                    "warning: quotes join several lines of a TSV. If each line is a document, give --quoting=none."
                )
            yield taken[0][0], row
            taken.clear()
    except csv.Error as error:
        if "limit" in str(error):
            raise UserError(
                f"line {taken[0][0]} is longer than the limit of {max_chars:,} characters a record. Split it."
            ) from None
        raise UserError(
            f"line {taken[0][0]} has a stray quote ({error}). If quotes are just text here, give --quoting=none; "
            "if not, quote the cell and double the quotes in it."
        ) from None
    finally:
        csv.field_size_limit(limit)
