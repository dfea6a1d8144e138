"""Files as people save them give the same documents as clean ones, or a message that names the cause."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from nanospark.common.errors import UserError
from nanospark.text_readers import records
from nanospark.text_readers.sources import Corpus

TEXTS = ["NA", 'He said "hi", twice; then left.', "Öğrenci çalışıyor", "two\nlines\u2028and more", "007", "x" * 200_000]
BOM = b"\xef\xbb\xbf"


def texts_in(path, layout="auto", field="text"):
    return [document.text for document in Corpus(str(path), layout, field).documents() if document.text]


def table(delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(
        [["id", "text"], *enumerate(TEXTS), [], ["", ""]]
    )
    return file.getvalue()


def json_lines(rows):
    return "\n" + "\n\n".join(json.dumps({"text": row}, ensure_ascii=False) for row in rows)


FILES = {
    "a.jsonl": json_lines(TEXTS),
    "lines.json": json_lines([*TEXTS, None, " "]),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "strings.json": json.dumps(TEXTS),
    "a.csv": table(","),
    "semicolons.csv": "\n" + table(";"),
    "excel.csv": "sep=|\n" + table("|"),
    "a.tsv": table("\t"),
}
SAVINGS = {
    "": lambda content: content,
    ".windows": lambda content: BOM + content.replace(b"\n", b"\r\n"),
    ".gz": lambda content: gzip.compress(content[:99]) + gzip.compress(content[99:]),
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(tmp_path, name, saving):
    path = tmp_path / f"çay [1] {name.upper() if saving == '.windows' else name + saving}"
    path.write_bytes(SAVINGS[saving](FILES[name].encode()))
    assert texts_in(path) == texts_in(tmp_path) == texts_in(tmp_path / "*") == TEXTS


def test_a_layout_applies_only_to_files_of_its_kind(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert texts_in(tmp_path / "a.parquet", "sent_text", "body") == TEXTS


@pytest.mark.parametrize(
    ("layout", "name", "content", "expected"),
    [
        ("file", "a.txt", "A.\nB.\n\nC.", ["A.\nB.\n\nC."]),
        ("docu_text", "a.txt", "A. B.\n\nC.\n", ["A. B.", "C."]),
        ("docu_json", "a.json", json_lines(["A. B.", "C."]), ["A. B.", "C."]),
        ("sent_text", "a.txt", "\nA. \nB.\n \n\nC.", ["A. B.", "C."]),
        ("sent_json", "a.json", json_lines([["A.", "", "B."], [], ["C."]]), ["A. B.", "C."]),
    ],
)
def test_layouts(tmp_path, layout, name, content, expected):
    (tmp_path / name).write_bytes(SAVINGS[".windows"](content.encode()))
    assert texts_in(tmp_path / name, layout) == expected


@pytest.mark.parametrize("unit", ["A sentence.\n\n", "word ", "字"])
def test_a_huge_text_file_is_read_in_pieces_that_lose_nothing(tmp_path, monkeypatch, unit):
    monkeypatch.setattr(records, "WHOLE_FILE_CHARS", 5000)
    monkeypatch.setattr(records, "PIECE_CHARS", 1024)
    (tmp_path / "a.txt").write_text(unit * 6000, encoding="utf-8")
    pieces = texts_in(tmp_path / "a.txt")
    assert "".join(pieces) == unit * 6000
    assert max(map(len, pieces)) <= 1024


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b\n', "line 2 is broken JSON"),
        ("a.json", b'[\n{"text": "a"},\n]', "line [23] is broken JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b", "id": 1}', "line 3 has no column 'text'; it has 'body', 'id'"),
        ("a.jsonl", b'{"text": 5}', "line 1 holds int"),
        ("a.csv", b"id;body\n1;a", "line 1 has no column 'text'; it has 'id', 'body'"),
        ("a.csv", b'text\n"a\nb"\nc, d', "line 4 has 2 cells"),
        ("a.csv", b'text\nfine\n"never closed\nmore', "line 3 has a stray quote"),
        ("a.csv", "text\nfine\ncafé\n".encode("cp1252"), "not valid UTF-8 at .*caf"),
        ("a.txt", "one\ntwo\ncafé\n".encode("cp1252"), "not valid UTF-8 at .*caf"),
        ("a.txt", "text".encode("utf-16"), "save it as UTF-8"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16-le"), "save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "' + b"x" * 2000 + b'"}', "line 2 is longer than the limit"),
        ("a.txt.gz", gzip.compress(b"some text" * 99)[:30], "truncated"),
        ("a.parquet", b"not parquet at all", "parquet"),
    ],
    ids=range(14),
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"(?i){name}: .*{message}"):
        texts_in(tmp_path / name)


@pytest.mark.parametrize("source", ["missing.txt", "tests/missing", "./missing", "missing/*.txt"])
def test_a_missing_path_is_not_taken_for_a_hub_name(source):
    with pytest.raises(UserError, match="no file matches"):
        Corpus(source)
