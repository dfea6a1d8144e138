"""On the second day the text has changed. Nothing stale is reused."""

import json
import os
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, flags, meta_of, prepared
from test_split import fresh

import prepare
import tokenizer as tokenizer_script
from config import read_given
from nanospark.common.errors import UserError
from nanospark.common.storage import digest_of
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.text_readers.default_folders import with_folders
from nanospark.token_files.data_check import is_made_from
from nanospark.token_files.data_folder import DataFolder
from nanospark.token_files.writer import BinWriter

KOREAN = [" ".join(random.Random(n).choices(["학생은", "공부한다", "책을", "읽는다"], k=30)) for n in range(60)]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_notes(texts, folder="notes"):
    shutil.rmtree(folder, ignore_errors=True)
    Path(folder).mkdir(parents=True)
    for number, text in enumerate(texts):
        Path(folder, f"{number}.txt").write_text(text, encoding="utf-8")


def interrupt(monkeypatch, *argv):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BinWriter, "batch_done", die)
        prepare.main(list(argv))


def run_on(data, out_dir, init_from=""):
    """What preparing reads of a run: its record and its tokenizer."""
    shutil.copytree(ROOT / "tests/fixtures/v1/dense/final", Path(out_dir, "final"))
    load_tokenizer(data).save(Path(out_dir, "final"))
    config = {"data_dir": str(data), "init_from": init_from, "corpus": meta_of(Path(data))["corpus"]}
    record = {"format_version": 1, "identity": {"data": [f"{DataFolder(data).identity()} x1"]}, "config": config}
    Path(out_dir, "run.json").write_text(json.dumps(record))
    return out_dir


@pytest.mark.parametrize("second", ["A/text", "B/text"])
def test_an_interrupted_preparation_does_not_pass_on_its_tokenizer(monkeypatch, second):
    write_notes(fresh(20, 0), "A/text")
    interrupt(monkeypatch, "--corpus=A/text", "--vocab_size=300")
    write_notes(KOREAN, second)
    prepare.main([f"--corpus={second}", "--vocab_size=300"])
    assert len(load_tokenizer("data/text").encode(KOREAN[0])) <= 32


def test_after_an_interruption_a_configs_new_vocab_size_applies_but_the_users_tokenizer_stays(monkeypatch):
    write_notes(fresh(20, 0))
    tokenizer_script.main(flags(corpus="notes", data_dir="mine", vocab_size=290))
    for folder, expected in (("data", 310), ("mine", 290)):
        Path("c.py").write_text(f"corpus, data_dir, vocab_size = 'notes', '{folder}', 300")
        interrupt(monkeypatch, "c.py")
        Path("c.py").write_text(f"corpus, data_dir, vocab_size = 'notes', '{folder}', 310")
        prepare.main(["c.py"])
        assert meta_of(Path(folder))["vocab_size"] == expected
    write_notes(KOREAN)
    with pytest.raises(UserError, match="already has a tokenizer: text was"):
        tokenizer_script.main(flags(corpus="notes", data_dir="mine", vocab_size=290))


def test_a_data_dir_of_the_configs_own_corpus_is_refused_once_that_has_changed(data_dir):
    write_notes(fresh(20, 0))
    Path("c.py").write_text("corpus, vocab_size = 'notes', 300")
    prepare.main(["c.py"])
    assert is_made_from("data/notes", *with_folders(read_given(["c.py"])))
    assert not is_made_from("data/notes", *with_folders(read_given(["c.py", "--dedup"])))
    prepare.main(["c.py", "--data_dir=fewer", "--exclude=1*", "--val_corpus=notes/2.txt"])
    prepare.main(["c.py", "--data_dir=fewer"])  # other flags chose its files, and none has changed
    write_notes(fresh(21, 0))
    assert not is_made_from("data/notes", *with_folders(read_given(["c.py"])))
    with pytest.raises(UserError, match=r"20\.txt is new\.\n.*--data_dir=data/notes_2"):
        prepare.main(["c.py", "--data_dir=data/notes"])
    prepare.main(["c.py", f"--data_dir={data_dir}"])  # other text
    shutil.rmtree("notes")
    prepare.main(["c.py", "--data_dir=data/notes"])  # as on a machine that has only the tokens


def test_a_change_in_the_middle_of_a_huge_file_is_noticed():
    with Path("huge").open("wb") as file:
        file.truncate(400 * 10**6)
        before = digest_of(Path("huge"))
        os.pwrite(file.fileno(), b"x", 200 * 10**6 + 1_200_000)  # between two of the samples that were once compared
    assert digest_of(Path("huge")) != before


def test_a_large_file_is_hashed_again_only_if_its_size_or_time_has_changed(monkeypatch, corpus, data_dir):
    monkeypatch.setattr("nanospark.text_readers.sources.LARGE_FILE_BYTES", 100)
    prepared(file := Path(shutil.copy(corpus, ".")), "data", tokenizer=data_dir)
    with monkeypatch.context() as patch:
        patch.setattr("nanospark.text_readers.sources.digest_of", None)
        prepared(file, "data", tokenizer=data_dir)
    file.write_bytes(file.read_bytes().replace(b"No 60", b"No 99"))
    os.utime(file, (1, 1))
    with pytest.raises(UserError, match=r"corpus\.jsonl has changed"):
        prepared(file, "data", tokenizer=data_dir)


@pytest.mark.parametrize("given", [[], ["--data_dir", "data/notes", "--out-dir=out/notes"]])
def test_changed_text_is_named_with_a_command_to_train_on_and_one_to_start_over(given):
    write_notes(fresh(20, 0))
    prepare.main(command := ["--corpus=notes/", "--vocab_size=300", *given])
    run_on("data/notes", "out/notes")
    write_notes(["edited", *fresh(20, 0)[1:], "new"])
    with pytest.raises(UserError, match=r"20\.txt is new, 0\.txt has changed") as error:
        prepare.main(command)
    train_on, start_over = map(shlex.split, re.findall(r"python train\.py (.*)", str(error.value)))
    free = ["--data_dir=data/notes_2", "--out_dir=out/notes_2"]
    assert (train_on, start_over) == (command[:2] + free * bool(given) + ["--init_from=out/notes"], command[:2] + free)


def test_an_older_release_may_have_left_out_files_so_its_run_resumes_but_a_finished_one_hears_of_them(capsys):
    write_notes(fresh(20, 0))
    data = prepared("notes", Path("data/notes"), vocab_size=300, split_pattern="gpt2")
    meta = meta_of(data) | {"reader_version": 2}
    del meta["settings"]["split_pattern"]
    (data / "meta.json").write_text(json.dumps(meta))
    run_on(data, "out/notes")
    Path("notes/The Turing Test.txt").write_text("A book.")
    with pytest.raises(UserError, match=r"The Turing Test\.txt is new"):
        prepare.main(["--corpus=notes"])
    shutil.rmtree("out/notes/final")
    Path("out/notes/checkpoints/step_00000001").mkdir(parents=True)
    prepare.main(["--corpus=notes"])
    assert "The Turing Test.txt is new" in capsys.readouterr().err
    write_notes([])  # as if today's listing had none of its files
    prepare.main(["--corpus=notes"])


@pytest.mark.parametrize("version", [None, 3])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("prod.env", "PASSWORD=hunter2", r"prod\.env is now left out"), ("a.md", f"Use hf_{'aB3' * 12}.", "access token")],
)
def test_an_older_folder_with_a_secret_serves_only_an_unfinished_run(monkeypatch, version, name, content, message):
    write_notes(fresh(20, 0))
    Path("notes", name).write_text(content)
    with monkeypatch.context() as patch:
        patch.setattr("nanospark.text_readers.files.holds_secrets", lambda *_: False)
        meta = meta_of(prepared("notes", Path("data/notes"), vocab_size=300)) | {"reader_version": version}
    Path("data/notes/meta.json").write_text(
        json.dumps({key: value for key, value in meta.items() if value is not None})
    )
    with pytest.raises(UserError, match=message):
        prepare.main(["--corpus=notes"])
    Path("out/notes/checkpoints/step_00000001").mkdir(parents=True)
    prepare.main(["--corpus=notes", "--out_dir=out/notes"])


def test_a_plan_does_not_follow_an_interrupted_preparation_of_other_text(monkeypatch):
    write_notes(fresh(20, 0))
    interrupt(monkeypatch, "--corpus=notes", "--vocab_size=259")
    write_notes(KOREAN)
    prepare.main(["--corpus=notes", "--params=100000", "--device=cpu"])
    assert len(load_tokenizer("data/notes").encode(KOREAN[0])) <= 32
