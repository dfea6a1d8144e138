"""The second day: the text has changed, and nothing that was made from the old text passes for new."""

import json
import shlex
import shutil

import pytest
from helpers import TINY, assert_same_run, column, flags, make_documents, snapshot, train_tiny, write_jsonl

import prepare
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


def test_a_stopped_run_finishes_on_the_data_that_it_began_with(tmp_path, notes, capsys):
    command = ["--corpus=notes/", *SMALL]
    train.main([*command, "--out_dir=whole"])
    (notes / "desktop.ini").write_text("[.ShellClassInfo]")
    train.main([*command, "--stop_at_step=2"])
    assert "as it was prepared" not in capsys.readouterr().err
    write_jsonl(notes / "b.jsonl", make_documents(60, seed=1))
    with pytest.raises(UserError, match="doesn't match this command"):
        train.main([*command, "--exclude=a.jsonl"])
    train.main([*command, "--stop_at_step=4"])
    assert (
        "going on with data/notes as it was prepared, although corpus has changed: b.jsonl" in capsys.readouterr().err
    )
    (notes / "broken.jsonl").write_text('{"text": "cut')
    train.main(command)
    assert_same_run(tmp_path / "out/notes", tmp_path / "whole")


@pytest.mark.parametrize("start", [["--init_from=out/notes"], ["--vocab_size=300", "--out_dir=out/notes_2"]])
def test_a_stopped_run_resumes_after_its_data_was_deleted(tmp_path, notes, start, capsys):
    train.main(["--corpus=notes/", *SMALL])
    write_jsonl(notes / "b.jsonl", make_documents(60, seed=1))
    if len(start) == 2:
        shutil.rmtree("data")
    command = ["--corpus=notes/", *flags(**TINY), *start]
    train.main([*command, "--stop_at_step=2"])
    shutil.copytree("out/notes_2", "whole")
    train.main([*(flag for flag in command if "out_dir" not in flag), "--out_dir=whole"])
    shutil.copytree("out/notes_2", "stopped")
    shutil.rmtree("data")
    train.main(command)
    assert_same_run(tmp_path / "out/notes_2", tmp_path / "whole")
    assert "other tokens" not in capsys.readouterr().err

    for folder in ("data", "out/notes_2"):
        shutil.rmtree(folder)
    shutil.move("stopped", "out/notes_2")
    write_jsonl(notes / "c.jsonl", ["Quite other words. " * 99, "And some more."])
    train.main(command)
    said = capsys.readouterr().err
    assert "preparing it again gave other tokens" in said and "resuming from step 2" in said


def test_a_finished_run_from_other_weights_is_another_run_but_an_unfinished_one_resumes(tmp_path, notes, capsys):
    base = ["--corpus=notes/", *flags(**TINY | {"max_steps": 2}, vocab_size=300, final="last")]
    more = ["--corpus=notes/", "--init_from=out/notes", "--max_steps=2", "--compile=False"]
    train.main(base)
    train.main([*more, "--stop_at_step=1"])
    train.main([flag.replace("max_steps=2", "max_steps=4") for flag in base])
    train.main(more)
    assert "resuming from step 1" in capsys.readouterr().err
    with pytest.raises(UserError, match="holds a run from other weights than out/notes's"):
        train.main([*more, "--out_dir=out/notes_2"])
    for expected in ("the model is in out/notes_3/final", "already finished, at step 2: see out/notes_3/final"):
        train.main(more)
        assert expected in capsys.readouterr().err


def test_training_on_from_a_run_that_named_only_its_data_gets_new_folders(tmp_path, notes):
    prepare.main(["--corpus=notes/", "--vocab_size=300"])
    train.main(flags(**TINY, data_dir="data/notes", out_dir="out/notes"))
    write_jsonl(notes / "b.jsonl", make_documents(60, seed=1))
    train.main(["--corpus=notes/", "--init_from=out/notes", "--max_steps=1", "--compile=False"])
    assert config_of(tmp_path / "out/notes_2")["data_dir"] == "data/notes_2"


@pytest.mark.parametrize(
    ("config", "given", "rates"),
    [
        ("", [], (2.3e-4, 4.7e-3)),
        ("betas = (0.9, 0.9)", [], (2.3e-4, 4.7e-3)),
        ("dim, lr, muon_lr, embedding_lr = 64, 0.01, 0.03, 0.1", [], (2.3e-4, 4.7e-3)),
        ("dim, lr, muon_lr = 128, 0.01, 0.03", [], (0.01, 0.03)),
        ("lr = 0.002", [], (0.002, 4.7e-3)),
        ("lr_width = 64", [], (1e-3, 0.02)),
        ("", ["--lr=0.005"], (0.005, 4.7e-3)),
        ("", ["--lora_rank=2"], (1e-3, 0.02)),
    ],
)
def test_a_rate_that_nobody_gave_suits_the_pretrained_model(tmp_path, data_dir, wide_base, config, given, rates):
    (tmp_path / "c.py").write_text(config)
    command = [str(tmp_path / "c.py"), *given, *flags(data_dir=data_dir, out_dir=tmp_path / "run", init_from=wide_base)]
    for more in (["--stop_at_step=1"], []):
        train.main([*command, *more, *flags(seq_len=16, batch_size=1, max_steps=2, compile=False)])
        cfg = config_of(tmp_path / "run")
        assert (cfg["lr"], cfg["muon_lr"], cfg["embedding_lr"]) == (*rates, None)


@pytest.fixture(scope="module")
def wide_base(tmp_path_factory, data_dir):
    """Without its run.json, it is like a model from elsewhere."""
    base = train_tiny(data_dir, tmp_path_factory.mktemp("wide"), dim=128, n_layers=1, max_steps=1) / "final"
    (base / "run.json").unlink()
    return base


def test_a_run_that_ends_worse_than_it_began_names_the_key_to_change(tmp_path, data_dir, finished_run, capsys):
    for lr, is_worse in ((0.5, True), (1e-4, False)):
        train_tiny(data_dir, tmp_path / str(lr), init_from=finished_run, n_kv_heads=2, lr=lr)
        said = capsys.readouterr().err
        assert ("ended worse than it began" in said, "--lr=0.05" in said) == (is_worse, is_worse)
