"""Links, odd tables, archives, separators and limits."""

import bz2
import csv
import gzip
import io
import json
import os
import random
import shutil
import struct
import tarfile

import pyarrow
import pyarrow.parquet
import pytest
from helpers import ROOT, documents_in, make_documents, meta_of, prepared, train_tiny, write_jsonl

from config import load_config
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.inference.tasks.loading import load_tasks
from nanospark.text_readers.records import warn_of_markers
from nanospark.text_readers.sources import Corpus

INPUTS = ROOT / "tests/inputs"


def texts_in(path, **options):
    return [document.text for document in Corpus(str(path), **options).documents() if document.text]


@pytest.fixture
def linked(tmp_path):
    for name in ("books/a.txt", "books/z/b.txt", "elsewhere/c.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(make_documents(20, seed=len(name) + ord(name[-5]))), encoding="utf-8")
    for link, target in {"more": "../elsewhere", "loop": ".", "z/up": "..", "again": "z", "0.txt": "a.txt"}.items():
        (tmp_path / "books" / link).symlink_to(target)
    return tmp_path / "books"


@pytest.mark.parametrize("pattern", ["", "**", "**/*.txt", "**/**/*.txt"])
def test_each_file_is_read_once_under_its_own_name(linked, pattern):
    assert [str(file.relative_to(linked)) for file in Corpus(str(linked / pattern)).files] == [
        "a.txt",
        "more/c.txt",
        "z/b.txt",
    ]


def test_a_folder_of_the_first_release_still_matches_its_corpus(linked, tmp_path):
    shutil.copy(INPUTS / "x.jsonl.xz", linked)
    then = tmp_path / "then"
    for name in ("0.txt", "a.txt", "z/b.txt"):  # all that it read
        (then / name).parent.mkdir(exist_ok=True)
        shutil.copy(linked / name, then / name)
    meta = meta_of(data := prepared(then, tmp_path / "data", vocab_size=300))
    settings = {key: value for key, value in meta["settings"].items() if key not in ("separator", "quoting", "dedup")}
    released = {key: meta[key] for key in meta if key not in ("files", "report", "commits", "reader_version")} | {
        "settings": settings,
        "corpus": str(linked),
    }
    (data / "meta.json").write_text(json.dumps(released))
    assert (train_tiny(data, tmp_path / "run", corpus=linked, vocab_size=300) / "final").exists()
    with pytest.raises(UserError, match="dedup was False"):
        prepared(linked, data, dedup=True)
    for other in (linked / "a.txt", linked / "z"):
        with pytest.raises(UserError, match="corpus has changed"):
            prepared(other, data)


@pytest.mark.parametrize("place", ["runs", "."])
def test_runs_inside_the_corpus_are_not_part_of_it_and_a_change_is_named(tmp_path, place):
    for name in "abc":
        write_jsonl(tmp_path / f"{name}.jsonl", make_documents(40, seed=ord(name)))
    for out in ("first", "second", "first"):
        train_tiny(tmp_path / place, tmp_path / out, corpus=tmp_path, vocab_size=300, max_steps=1)
    (tmp_path / "a.jsonl").rename(tmp_path / "d.jsonl")
    write_jsonl(tmp_path / "b.jsonl", ["other"])
    with pytest.raises(UserError, match=r"d.jsonl is new, a.jsonl is gone, b.jsonl has changed\.\n"):
        prepared(tmp_path, tmp_path / place)


def test_tables_and_compressions_that_are_read(tmp_path):
    assert texts_in(INPUTS / "Header.csv") == ["First row.", "Second row."]
    assert texts_in(INPUTS / "comma-space.csv") == ["First, with a comma.", "Second row."]
    assert texts_in(INPUTS / "one-column.csv", quoting="none") == ["Merhaba, nasılsın?", "İyiyim, sağ ol."]
    assert texts_in(INPUTS / "quotes.tsv", quoting="none")[::3] == ['"I came home late, he said.', 'And then I slept."']
    assert len(texts_in(INPUTS / "quotes.tsv", quoting="csv")) == 2
    (tmp_path / "x.jsonl.bz2").write_bytes(bz2.compress(b'{"Text": "one"}\n'))
    assert texts_in(tmp_path) == ["one"]
    assert texts_in(INPUTS / "x.jsonl.xz")
    code = ["def f():\n\treturn 1", 'say "hi"\n\nbye']
    with (tmp_path / "code.tsv").open("w") as file:
        csv.writer(file, delimiter="\t").writerows([["id", "text"], *enumerate(code)])
    assert texts_in(tmp_path / "code.tsv") == code


def test_text_that_only_looks_odd_is_read_as_it_is(tmp_path):
    (tmp_path / "a.txt").write_text(recipe := "x" * 256 + "mustard")
    (tmp_path / "b.csv").write_text('"Last, First",text\nDoe,  indented\n')
    (tmp_path / "c.tsv").write_text('id\ttext\n1\t"Hi," she said\n')
    assert texts_in(tmp_path) == [recipe, "  indented", '"Hi," she said']


def test_a_folder_that_may_not_be_read_is_named_and_passed_over(linked, monkeypatch, capsys):
    def scandir(path, real=os.scandir):
        if os.path.basename(path) == "more":
            raise PermissionError
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert len(Corpus(str(linked)).files) == 2
    assert "more: permission denied" in capsys.readouterr().err


def test_markers_are_noticed_in_a_few_long_documents(capsys):
    warn_of_markers([("word " * 2000 + "<|im_end|>") * 300] * 2, [])
    assert "often contains" in capsys.readouterr().err


def tar_gz():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        archive.add(INPUTS / "stories.txt", "stories.txt")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("quotes.tsv", None, "close in line 5.*--quoting=none"),
        ("one-column.csv", None, "line 2 has 2 cells.*--quoting=none"),
        ("a.tsv", b'text\n"One\ntwo."\n', "close in line 3.*--quoting=none"),
        ("a.csv", b"My export\n\nid,body\n1,a\n", "header in line 1 has no column 'text'; it has 'My export'"),
        ("a.txt.zst", b"\x28\xb5\x2f\xfd\x00\xa8" + struct.pack("<I", 1 | 2 << 3)[:3] + b"hi", "zstd -d --long=31"),
        ("a.tar.gz", tar_gz(), "unpack it"),
        ("a.txt", gzip.compress(b"text"), "unpack it"),
        ("a.txt", b"some text\n" * 999 + b"\0", "line 1000 has a NUL"),
        ("a.jsonl", b'{"text": "caf\xe9"}', "not valid UTF-8 at .*caf"),
        ("a.json", b'[\n"caf\xe9"]', "not valid UTF-8 at .*caf"),
        ("a.jsonl", b'{"text": "a", "b": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deep"),
        ("a.jsonl", b'{"text": "a", "b": ' + b"1" * 5000 + b"}", "4,300 digits"),
        ("a.txt.xz", (INPUTS / "x.jsonl.xz").read_bytes()[:50], "ended before"),
    ],
    ids=range(13),
)
def test_what_is_not_read_is_named_with_a_remedy(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content or (INPUTS / name).read_bytes())
    with pytest.raises(UserError, match=f"{name}: .*{message}"):
        texts_in(tmp_path / name)


def test_half_an_emoji_is_replaced_and_counted(tmp_path, corpus, capsys):
    assert texts_in(INPUTS / "half-emoji.jsonl") == ["fine", "cut tweet \ufffd"]
    data = prepared(corpus, tmp_path, val_corpus=INPUTS / "half-emoji.jsonl", vocab_size=300)
    assert meta_of(data)["report"]["replaced_characters"] == 1
    assert "U+FFFD" in capsys.readouterr().err


def test_end_markers_between_stories_end_documents(tmp_path, capsys):
    data = prepared(INPUTS / "stories.txt", tmp_path, vocab_size=300)
    stories = list(map(load_tokenizer(data).decode, documents_in(data, "train") + documents_in(data, "val")))
    assert sorted(map(str.strip, stories)) == sorted(
        set((INPUTS / "stories.txt").read_text().splitlines()) - {"<|endoftext|>"}
    )
    assert "often contains" not in capsys.readouterr().err


def test_a_separator_is_found_across_the_blocks_of_a_long_file_and_inside_records(tmp_path):
    chance = random.Random(0)
    texts = ["x" * chance.randint(1, 9) for _ in range(300_000)]
    (tmp_path / "a.txt").write_bytes("\r\n<sep>\r\n".join(texts).encode())
    assert texts_in(tmp_path / "a.txt", separator="<sep>") == texts
    assert texts_in(write_jsonl(tmp_path / "a.jsonl", ["a<sep>b", ["c", "<sep>", "d"]]), separator="<sep>") == list(
        "abcd"
    )


@pytest.mark.parametrize(
    "flag",
    ["--n_layers=1000000", "--max_docs=1e30", "--batch_size=1e12", f"--seed={'9' * 400}", f"--betas={'[' * 1100}"],
    ids=range(5),
)
def test_an_absurd_value_is_refused_with_its_limit(flag):
    with pytest.raises(UserError, match="must be"):
        load_config([flag])


def test_a_model_that_no_memory_holds_is_refused(tmp_path, data_dir):
    with pytest.raises(UserError, match="per device for a single row"):
        train_tiny(data_dir, tmp_path, dim=2**16, ffn_dim=2**20, n_layers=20)


def test_task_files_cost_the_same_each(tmp_path, monkeypatch):
    calls, real = [], type(tmp_path).__eq__
    for number in range(300):
        (tmp_path / f"{number}.jsonl").write_text('{"sentence_good": "a", "sentence_bad": "b"}')
    monkeypatch.setattr(type(tmp_path), "__eq__", lambda one, other: calls.append(1) or real(one, other))
    (task,) = load_tasks([str(tmp_path)])
    assert len(task.questions) == 300
    assert len(calls) < 300 * 30


def test_no_other_column_of_a_parquet_stream_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (file := tmp_path / "set/train.parquet").parent.mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["one", "two"], "other": [os.urandom(999), b""]}), file)
    with file.open("r+b") as raw:
        raw.seek(pyarrow.parquet.read_metadata(file).row_group(0).column(1).dictionary_page_offset)
        raw.write(b"\xff" * 99)
    assert texts_in(f"hf:{file.parent}") == ["one", "two"]
