"""A person's real folder is read and split correctly with no flag but --corpus."""

import csv
import gzip
import json
import random
import re
import shutil
from pathlib import Path

import pyarrow
import pyarrow.feather
import pytest
from helpers import ROOT, documents_in, flags, make_documents, meta_of, prepared, write_jsonl
from office_files import WRITERS, write_pdf

import config
import prepare
from config import Config
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.text_readers.default_folders import with_folders
from nanospark.text_readers.records import split_text
from nanospark.text_readers.sources import Corpus
from nanospark.text_readers.splits import SplitCorpus

END = "<|endoftext|>"


def load_config(argv):
    return with_folders(config.read_given(argv))[0]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def texts_in(path):
    return [document.text for document in Corpus(str(path)).documents() if document.text]


def texts_of(folder, split):
    return list(map(load_tokenizer(folder).decode, documents_in(folder, split)))


def test_named_splits_are_respected(tmp_path, capsys):
    source = ROOT / "tests/inputs/split-folder"
    data = prepared(source, tmp_path, vocab_size=300)
    for split, name in (("train", "train.jsonl"), ("val", "valid.jsonl")):
        for text, original in zip(texts_of(data, split), texts_in(source / name), strict=True):
            assert original.split("\n")[0] in text  # the question of that conversation
    assert "train (train.jsonl); validation (valid.jsonl); skipped: test split (test.jsonl)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("train", "val", "left_out"),
    [
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("train/a.py train/test_b.py", "dev/a.py", "eval/a.py README.md"),
        ("data/train-00000-of-00001.jsonl make_test.py", "data/validation-00000-of-00001.jsonl", "LICENSE"),
        ("Train.txt", "", "Test.txt"),
        ("corpus.jsonl", "valid.jsonl", "test.jsonl"),
        ("a.txt latest.txt test_utils.py", "", ""),
        ("model.py test.py train.py requirements-dev.txt README.md", "", ""),
        ("a.md b.md c.md d.md test_drive.md training.md", "", ""),
    ],
)
def test_which_names_are_splits(tmp_path, train, val, left_out):
    write(tmp_path, dict.fromkeys(f"{train} {val} {left_out}".split(), '{"text": "a"}'))
    corpus = SplitCorpus(Config(corpus=str(tmp_path)))
    assert set(corpus.train.files) == {tmp_path / name for name in train.split()}
    assert set(corpus.val.files if corpus.val else ()) == {tmp_path / name for name in val.split()}


def test_every_text_file_is_read_and_the_rest_is_listed(tmp_path, capsys):
    read = {
        "Makefile": "all: a",
        "a.rst": "Title\n=====",
        "film.srt": "1\n00:00:01 --> 00:00:02\nHello.",
        "numbers.csv": "x,y\n" + "1,2\n" * 500,
        "package.json": '{\n  "name": "mine"\n}',
        "src/keep.log": "kept by the inner .gitignore",
        "src/main.c": "int main() {}",
    }
    ignored = {".gitignore": "*.log\nbad\\\nbuild/\n", "src/.gitignore": "!keep.log", "a.log": "no", "build/b.c": "no"}
    binary = {"a.png": b"\x89PNG\r\n\x1a\n\0\0", "a.tar.gz": gzip.compress(bytes(99)), ".env": "hidden"}
    folder = write(tmp_path / "repo", read | ignored | binary)
    assert texts_in(folder) == list(read.values())
    prepare.main(flags(corpus=folder, data_dir=tmp_path / "data", dry_run=True))
    listing = capsys.readouterr().out
    for row in (r"train, as plain text +\.csv +1 +2\.0", r"binary +\.png +1", r"\.gitignore +folder +1 +build"):
        assert re.search(row, listing)
    assert texts_in(folder / "{*.rst,src/*.{c,h}}") == [read["a.rst"], read["src/main.c"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_text_in_another_encoding_is_not_skipped_as_binary(tmp_path, encoding):
    with pytest.raises(UserError, match=r"film\.srt: not valid UTF-8"):
        texts_in(write(tmp_path, {"a.txt": "fine", "film.srt": "café au lait".encode(encoding)}))


@pytest.mark.parametrize("beside", ["README.md", "download.py"])
def test_a_data_set_with_another_column_is_not_read_as_raw_json(tmp_path, beside):
    write(tmp_path, {"a.jsonl": '{"body": "some words of a story"}\n' * 9, beside: "a file"})
    with pytest.raises(UserError, match="--text_field"):
        texts_in(tmp_path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_documents_are_read_as_their_text(tmp_path, suffix):
    WRITERS[suffix](tmp_path / f"a{suffix}", paragraphs := ["The river carries the moon.", "A second paragraph."])
    (text,) = texts_in(tmp_path)
    assert re.split("\n+", text) == paragraphs


def test_a_scan_a_broken_document_and_a_missing_extra_are_named(tmp_path, monkeypatch, capsys):
    write_pdf(write(tmp_path, {"a.txt": "A note."}) / "scan.pdf", [])
    assert texts_in(tmp_path) == ["A note."]
    assert "scan.pdf has no text" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"b\.docx: can't extract"):
        texts_in(write(tmp_path, {"b.docx": "not a zip"}))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install kreuzberg"):
        next(Corpus(str(tmp_path)).documents())


def test_save_to_disk_and_arrow_files(tmp_path):
    from datasets import Dataset, DatasetDict

    texts = {"train": ["one", "two"], "validation": ["three"], "test": ["four"]}
    DatasetDict({name: Dataset.from_dict({"text": rows}) for name, rows in texts.items()}).save_to_disk(
        tmp_path / "set"
    )
    shutil.copy(next(tmp_path.glob("set/train/*.arrow")), tmp_path / "set/train/cache-1.arrow")
    corpus = SplitCorpus(Config(corpus=str(tmp_path / "set")))
    assert [document.text for document in corpus.train.documents()] == texts["train"]
    assert [document.text for document in corpus.val.documents()] == texts["validation"]
    pyarrow.feather.write_feather(pyarrow.table({"id": [1, 2], "text": texts["train"]}), tmp_path / "a.arrow")
    assert texts_in(tmp_path / "a.arrow") == texts["train"]


@pytest.mark.parametrize(
    "text", ["One.\n{}\nTwo", "one{}two", "One.{}\n\ntwo", "One\n{}Two", 'A "b."{}"Two"', "A. {} Two"]
)
def test_an_end_marker_ends_a_document(text):
    assert [part.strip() for part in split_text(text.format(END), "")] == [part.strip() for part in text.split("{}")]


@pytest.mark.parametrize(
    "text", ["Its EOS is {}.", "The {} token", "{} is a token", 'eos = "{}"', "Use `{}` here", "a ({}) b", "用{}结束"]
)
def test_a_mentioned_marker_stays_text(text):
    assert split_text(text.format(END), "") == [text.format(END)]


@pytest.mark.parametrize("seed", range(20))
def test_a_tsv_keeps_each_text_exactly_or_names_the_ambiguity(tmp_path, seed):
    chance, outcomes = random.Random(seed), []
    for _ in range(20):
        is_quoted = chance.random() < 0.5
        parts = ["a", "b c", '"Hi,"', ' "x', 'y"', '"z', *["\n", "\t"] * is_quoted]
        texts = [" ".join(chance.choices(parts, k=chance.randint(1, 3))) for _ in range(chance.randint(1, 5))]
        rows = [["id", "text"], *([str(n), text] for n, text in enumerate(texts))]
        with (tmp_path / "a.tsv").open("w") as file:
            if is_quoted:
                csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)
            else:
                file.writelines("\t".join(row) + "\n" for row in rows)
        try:
            outcomes.append(texts_in(tmp_path / "a.tsv"))
            assert outcomes[-1] == [text for text in texts if text.strip()]
        except UserError as error:
            assert "--quoting=none; if not, --quoting=csv" in str(error)
    assert len(outcomes) > 12


def test_repeated_keys(tmp_path):
    cfg = load_config([f"--corpus={write(tmp_path / name, {'a.txt': name})}" for name in "aba"] + ["--lr=1", "--lr=1"])
    assert [document.text for document in SplitCorpus(cfg).train.documents()] == ["a", "b"]
    with pytest.raises(UserError, match="--lr is given twice"):
        load_config(["--lr=1", "--lr=2"])


def test_a_configs_own_corpus_keys_do_not_apply_to_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own, other = (load_config(["configs/spark_v4.py", *more]) for more in ([], ["--corpus=mine/", "--max_tokens=9"]))
    assert (own.max_docs, own.data_dir, own.out_dir) == (500_000, "data/spark_v4", "out/spark_v4")
    assert (other.max_docs, other.corpus_tokens, other.max_tokens, other.dim) == (None, None, 9, 256)
    assert (other.data_dir, other.out_dir) == (own.data_dir, own.out_dir)
    write(
        tmp_path,
        {"data/spark_v4/meta.json": '{"corpus": "mine"}', "out/spark_v4/run.json": '{"config": {"corpus": "mine"}}'},
    )
    same, second = (load_config(["configs/spark_v4.py", f"--corpus={name}"]) for name in ("mine/", "notes/"))
    assert (same.data_dir, same.out_dir) == (own.data_dir, own.out_dir)
    assert (second.data_dir, second.out_dir) == ("data/spark_v4_notes", "out/spark_v4_notes")


def test_each_corpus_gets_folders_of_its_own(tmp_path, monkeypatch, data_dir):
    monkeypatch.chdir(tmp_path)
    folders = {"books": "data/books", "old/books": "data/books_2", "data/notes": "data/notes_2"}
    for name in folders:
        write(tmp_path / name, {"a.txt": "\n".join(make_documents(40, seed=len(name)))})
        prepare.main(flags(corpus=name, tokenizer=data_dir))
    assert {name: load_config([f"--corpus=./{name}/"]).data_dir for name in folders} == folders
    assert {meta_of(Path(folder))["corpus"]: folder for folder in folders.values()} == folders
    assert load_config(["--corpus=books"]).out_dir == "out/books"


def test_what_an_older_release_prepared_goes_with_its_old_command(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1_later", tmp_path / "later"))
    Path("c.py").write_text("corpus = 'a/b'\nval_fraction = 0.2\ndata_dir = 'text_data'\nout_dir = 'qk_norm'")
    prepare.main(["c.py", "--corpus=notes"])
    assert load_config(["c.py", "--corpus=notes"]).out_dir == "qk_norm"
    assert not list(Path().glob("text_data_*"))
    write_jsonl(Path("notes/train.jsonl"), ["changed"])
    with pytest.raises(UserError, match=r"train\.jsonl has changed"):
        prepare.main(["c.py", "--corpus=notes"])


def test_a_half_prepared_folder_of_an_older_release_starts_again(tmp_path, corpus, data_dir, capsys):
    counts = {"documents": 1, "tokens": 2, "bytes": 2, "sentences": 0}
    progress = {"identity": meta_of(data_dir)["settings"], "counts": {"train": counts, "val": counts}}
    write(tmp_path / ".partial", {"progress.json": json.dumps(progress), "train.bin": "stale", "train.docs": "stale"})
    prepared(corpus, tmp_path, vocab_size=320, val_fraction=0.1)
    assert "starting again" in capsys.readouterr().err
    assert meta_of(tmp_path) == meta_of(data_dir)


@pytest.mark.parametrize("title", ["Survey answers\n", "Survey answers,,\n,,\nExported in May,2024,\n\n"])
def test_title_rows_above_a_header_are_passed_over(tmp_path, title):
    table = f'{title}id,email,Text\n1,a@b.c,"Fine, thanks."\n2,d@e.f,text\n'
    write(tmp_path, {"a.csv": table, "b.csv": "name,kind\nnote,text\n", "notes.txt": "A note. " * 99})
    assert texts_in(tmp_path) == ["Fine, thanks.", "text", "name,kind\nnote,text\n", "A note. " * 99]
