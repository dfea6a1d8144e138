"""On the second day the text has changed. Nothing stale is reused, and held-out text stays held out."""

import json
import os
import random
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, flags, make_documents, meta_of, prepared, write_jsonl
from test_split import fresh, texts_of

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
    prepare.main(["--corpus=notes"])
    assert "may have changed" in capsys.readouterr().err
    prepare.main(["--corpus=notes", "--exclude=*"])  # as if today's listing had none of its files


def words_runs(folder, split):
    """The runs of 20 words, and whole documents that are shorter."""
    documents = map(str.split, texts_of(folder, split))
    return {tuple(words[n : n + 20]) for words in documents for n in range(max(len(words) - 19, 1))}


def book(seed, n_paragraphs=12):
    return "\n\n".join(fresh(n_paragraphs, seed, 100))


BOOKS, LINES = [book(n) for n in range(25)], fresh(900, 0, 8)
CHANGES = {
    "added": (BOOKS, [*BOOKS, book(99, 60)], {}),
    "removed": (BOOKS, BOOKS[:18], {}),
    "edited": (BOOKS, [f"{book(50 + n, 1)}\n{text.replace('the', 'The')}" for n, text in enumerate(BOOKS)], {}),
    "one file": ([book(0, 300)], [f"A new first line.\n{book(0, 300)}\n\n{book(1, 30)}"], {}),
    "short lines": (["\n".join(LINES[:800])], ["\n".join(LINES)], {"corpus_format": "docu_text", "split_seed": 1}),
    "sentences": (BOOKS, [*BOOKS, book(99)], {"corpus_format": "sent_text", "split_seed": 1}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_continued_run_validates_on_no_text_that_an_earlier_run_trained_on(change, data_dir, capsys):
    before, after, settings = CHANGES[change]
    write_notes(before)
    first = prepared("notes", Path("first"), tokenizer=data_dir, **settings | {"split_seed": 0})
    write_notes(after)
    drawn = prepared("notes", Path("drawn"), tokenizer=data_dir, **settings)
    second = DataFolder(prepared("notes", Path("second"), init_from=run_on(first, "run") + "/final", **settings)).path
    val, trained = words_runs(second, "val"), words_runs(first, "train")
    assert len(val & trained) <= 0.02 * len(val) and not val & words_runs(second, "train")
    assert meta_of(second)["val"]["tokens"] > 0.5 * meta_of(drawn)["val"]["tokens"]
    assert "has trained on" not in capsys.readouterr().err
    letters = [sorted("".join(texts_of(data, "train") + texts_of(data, "val"))) for data in (drawn, second)]
    assert letters[0] == letters[1]  # text is moved, and none is lost
    assert len({sum(meta_of(data)[split]["sentences"] for split in ("train", "val")) for data in (drawn, second)}) == 1


def test_conversations_move_whole_with_their_answers_and_the_runs_before_the_last_count_too():
    def chats(numbers):
        turns = [[{"role": "user", "content": f"Q{n}?"}, {"role": "assistant", "content": f"A{n}."}] for n in numbers]
        return write_jsonl(Path("chats.jsonl"), turns)

    def answers(folder, split):
        ids, edges = np.fromfile(folder / f"{split}.bin", "<u2"), np.fromfile(folder / f"{split}.answers", "<i8")
        return {load_tokenizer(folder).decode(ids[start:end].tolist()) for start, end in edges.reshape(-1, 2)}

    settings = {"val_fraction": 0.2, "seq_len": 32}
    first = prepared(chats(range(60)), Path("first"), vocab_size=300, **settings)
    second = prepared(chats(range(60, 80)), Path("second"), init_from=run_on(first, "one"), **settings)
    last = prepared(chats(range(100)), Path("last"), init_from=run_on(second, "two", "one"), split_seed=1, **settings)
    assert answers(DataFolder(last).path, "val") >= answers(first, "val") | answers(second, "val")
    assert not answers(last, "val") & (answers(first, "train") | answers(second, "train"))
    assert answers(last, "train") | answers(last, "val") == {f"A{n}." for n in range(100)}


def test_validation_text_that_cannot_be_moved_or_checked_gets_a_warning(data_dir, capsys):
    write_notes(BOOKS[:8])
    run = run_on(prepared("notes", Path("first"), tokenizer=data_dir), "run")
    write_jsonl(Path("other.jsonl"), make_documents(20))
    prepared("other.jsonl", "given", init_from=run, val_corpus="notes")
    assert re.search(r"has trained on (8|9)\d% of the validation text", capsys.readouterr().err)
    shutil.rmtree("first")
    prepared("notes", "unchecked", init_from=run)
    assert "first no longer holds the data of run" in capsys.readouterr().err


def test_a_plan_does_not_follow_an_interrupted_preparation_of_other_text(monkeypatch):
    write_notes(fresh(20, 0))
    interrupt(monkeypatch, "--corpus=notes", "--vocab_size=259")
    write_notes(KOREAN)
    prepare.main(["--corpus=notes", "--params=100000", "--device=cpu"])
    assert len(load_tokenizer("data/notes").encode(KOREAN[0])) <= 32
