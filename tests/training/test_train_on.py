"""The second day: the text has changed, and nothing that was made from the old text passes for new."""

import json
import shlex
import shutil

import pytest
from helpers import TINY, assert_same_run, column, flags, make_documents, snapshot, train_tiny, write_jsonl

import sweep
import train
from nanospark.common.errors import UserError

SMALL = flags(**TINY, vocab_size=300)
RECIPE = dict(optimizer="muon", muon_lr=0.03, sampled_softmax=64, schedule="wsd")


def config_of(run):
    return json.loads((run / "run.json").read_text())["config"]


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    write_jsonl(tmp_path / "notes/a.jsonl", make_documents(120))
    return tmp_path / "notes"


def test_training_on_finds_folders_keeps_the_recipe_and_leaves_the_old_model(tmp_path, notes):
    first = ["--corpus=notes/", *SMALL, *flags(**RECIPE)]
    train.main(first)
    before = snapshot(tmp_path / "out/notes")
    write_jsonl(notes / "b.jsonl", make_documents(60, seed=1))
    with pytest.raises(UserError, match=r"b\.jsonl is new") as refusal:
        train.main(first)
    assert shlex.split(str(refusal.value).splitlines()[1])[-1] == "--init_from=out/notes"

    second = ["--corpus=notes/", "--init_from=out/notes", "--max_steps=4", "--compile=False", "--lr=0.002"]
    train.main([*second, "--stop_at_step=2"])
    train.main(second)
    cfg = config_of(tmp_path / "out/notes_2")
    assert {key: cfg[key] for key in RECIPE} == RECIPE
    assert (cfg["seq_len"], cfg["lr"], cfg["data_dir"]) == (32, 0.002, "data/notes_2")
    assert column(tmp_path / "out/notes_2", "step")[-1] == 4
    assert snapshot(tmp_path / "out/notes") == before

    train.main([*second[:1], "--init_from=out/notes_2", *second[2:]])  # the same text needs no new data
    assert config_of(tmp_path / "out/notes_3")["data_dir"] == "data/notes_2"
    write_jsonl(notes / "c.jsonl", make_documents(9, seed=2))
    with pytest.raises(UserError, match=r"(?s)c\.jsonl is new.*--init_from=out/notes_2"):
        train.main(second)


def test_a_config_file_with_a_recipe_and_a_run_that_started_without_one_keep_theirs(tmp_path, data_dir):
    base = train_tiny(data_dir, tmp_path / "base", **RECIPE)
    (tmp_path / "own.py").write_text("lr = 0.002")
    keys = flags(**TINY, data_dir=data_dir, init_from=base, out_dir=tmp_path / "run")
    train.main([str(tmp_path / "own.py"), *keys, "--stop_at_step=2"])
    record = json.loads((file := tmp_path / "run/run.json").read_text())
    file.write_text(json.dumps({key: record[key] for key in record if key != "inherited"}))  # as older releases did
    train.main(keys)
    assert (config_of(tmp_path / "run")["optimizer"], column(tmp_path / "run", "step")[-1]) == ("adamw", 8)


def test_the_card_and_the_record_describe_the_data_that_was_trained_on(tmp_path, data_dir):
    (tmp_path / "c.py").write_text("corpus = 'owner/never_read'\nvocab_size = 9999\nmax_docs = 777")
    train.main([str(tmp_path / "c.py"), *flags(**TINY, data_dir=data_dir, out_dir=tmp_path / "run")])
    for name in ("run.json", "final/run.json", "final/README.md"):
        text = (tmp_path / "run" / name).read_text()
        assert "never_read" not in text
        assert "corpus.jsonl" in text
    assert [config_of(tmp_path / "run")[key] for key in ("vocab_size", "max_docs")] == [320, None]
    assert "vocab_size = 320" in (tmp_path / "run/final/README.md").read_text()


def test_an_extended_run_warms_up_again_also_across_a_resume(tmp_path, data_dir):
    whole = train_tiny(data_dir, tmp_path / "whole", max_steps=20)
    parts = shutil.copytree(whole, tmp_path / "parts")
    rates = column(train_tiny(data_dir, whole, max_steps=100), "lr")
    assert rates[20] < 0.15 * rates[27]
    assert rates[20:28] == sorted(rates[20:28])
    train_tiny(data_dir, parts, max_steps=100, stop_at_step=23)
    assert_same_run(train_tiny(data_dir, parts, max_steps=100), whole)


def test_a_sweep_on_other_text_has_other_runs(tmp_path, notes):
    def folder():
        return sweep.plan_variant("a", tmp_path, ["--corpus=notes", *SMALL], tmp_path / "sweep", set())["folder"]

    english = folder()
    assert folder() == english
    write_jsonl(notes / "a.jsonl", make_documents(120, seed=5))
    shutil.rmtree(tmp_path / "data/notes")
    assert folder() != english


def test_runs_from_different_bases_get_different_folders(tmp_path, notes):
    train.main(["--corpus=notes/", *SMALL, "--eval_every=4"])
    for base in ("out/notes/best", "out/notes/checkpoints/step_00000004", "out/notes/best"):
        train.main(["--corpus=notes/", f"--init_from={base}", "--max_steps=1", "--compile=False"])
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["notes", "notes_2", "notes_3"]
