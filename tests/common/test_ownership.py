"""No command deletes or overwrites a file that nanospark did not write."""

import json
import os
import shutil
from pathlib import Path

import pytest
from bases import save_base, turkish
from helpers import ROOT, flags, prepared, snapshot, train_tiny, write_jsonl

import export
import extend
import plot
import prepare
import sample
import tokenizer
from nanospark.common.errors import UserError
from nanospark.common.model_folder import checkpoints_in
from nanospark.model_files.models import load_model

THEIRS = {"LICENSE": "MIT", "model.gguf": "GGUF", ".git/objects/ab": "commit", "README.md": "# My card"}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def holds(folder, files):
    return all((folder / name).read_text() == text for name, text in files.items())


@pytest.mark.parametrize("killed_at", [None, 0, 1])
def test_extending_a_run_keeps_what_was_added_to_final_even_through_a_kill(tmp_path, data_dir, capsys, killed_at):
    final = put(train_tiny(data_dir, tmp_path / "run") / "final", THEIRS)
    renames, real = [], Path.rename

    def rename(path, target):
        if "final" in str(path):
            renames.append(path)
            if len(renames) - 1 == killed_at:
                raise KeyboardInterrupt
        return real(path, target)

    if killed_at is not None:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "rename", rename)
            train_tiny(data_dir, tmp_path / "run", max_steps=9)
    for steps in (9, 10):
        newest = checkpoints_in(train_tiny(data_dir, tmp_path / "run", max_steps=steps))[0]
        assert holds(final.with_name("final.previous"), THEIRS)
        assert f"in {steps} steps" in (final / "README.md").read_text()
        assert (final / "model.safetensors").read_bytes() == (newest / "model.safetensors").read_bytes()
    assert "kept as final.previous" in capsys.readouterr().err
    assert len(list(final.parent.glob("*final*"))) == 2


def test_an_untouched_final_is_simply_replaced_and_a_changed_one_is_set_aside_each_time(tmp_path, data_dir):
    names = set(os.listdir(train_tiny(data_dir, tmp_path)))
    assert set(os.listdir(train_tiny(data_dir, tmp_path, max_steps=9))) == names
    for steps, kept in ((10, "final.previous"), (11, "final.previous_2")):
        put(tmp_path / "final", files := {"model.safetensors": f"my merge {steps}"})
        assert holds(train_tiny(data_dir, tmp_path, max_steps=steps) / kept, files)
    assert load_model(tmp_path)[0].config.dim == 32


def test_a_released_run_keeps_the_files_in_its_final_and_its_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1"))
    folders = [put(Path("lora") / name, THEIRS) for name in ("final", "adapter")]
    train_tiny(
        "extended_data", "lora", init_from="extended", lora_rank=2, seq_len=8, dim=8, ffn_dim=8, n_layers=1, n_heads=2
    )
    assert all(holds(folder.with_suffix(".previous"), THEIRS) for folder in folders)
    assert json.loads(Path("lora/final/run.json").read_text())["progress"]["step"] == 8


def test_an_old_checkpoint_that_was_added_to_stays(tmp_path, data_dir):
    first = put(checkpoints_in(train_tiny(data_dir, tmp_path, stop_at_step=1))[0], {"notes.txt": "good"})
    assert checkpoints_in(train_tiny(data_dir, tmp_path, save_every=1, keep_checkpoints=1))[1:] == [first]


@pytest.mark.parametrize(
    "files",
    [
        {"run.json": '{"lr": 1}', "metrics.jsonl": '{"step": 1}\n'},
        {"run.json": "[1]"},
        {"metrics.jsonl": '{"step": 1}\n'},
        {"checkpoints/step_00000100/model.pt": "weights"},
        {"checkpoints/step_00000100/state.json": '{"step": 100}'},
        {"final/run.json": '{"a": 1}'},
    ],
    ids=str,
)
def test_another_programs_out_dir_is_refused(tmp_path, data_dir, files):
    before = snapshot(put(tmp_path, files))
    with pytest.raises(UserError, match="did not write"):
        train_tiny(data_dir, tmp_path)
    assert {path: content for path, content in snapshot(tmp_path).items() if path.name != ".lock"} == before


@pytest.mark.parametrize("name", ["tokenizer_config.json", "train.docs", "val.sentences"])
def test_another_programs_file_in_data_dir_is_refused(tmp_path, corpus, name):
    with pytest.raises(UserError, match=f"{name} is in the way"):
        prepared(corpus, put(tmp_path, {name: "{}"}), vocab_size=300)
    assert holds(tmp_path, {name: "{}"})


@pytest.mark.parametrize("arrives", ["notes.txt", "config.json"])
def test_extend_fills_the_folder_itself_and_keeps_a_file_that_arrives(tmp_path, monkeypatch, arrives):
    out, real = tmp_path / "mount", extend.extend_tokenizer
    out.mkdir()
    inode = out.stat().st_ino
    monkeypatch.setattr(extend, "extend_tokenizer", lambda *given: put(out, {arrives: "mine"}) and real(*given))
    text = write_jsonl(tmp_path / "tr.jsonl", turkish(30))
    arguments = [str(save_base(tmp_path / "base")), *flags(corpus=text, out_dir=out, new_tokens=5)]
    if arrives == "config.json":
        with pytest.raises(UserError, match="Our files are complete"):
            extend.main(arguments)
    else:
        extend.main(arguments)
    assert load_model(out / ".model.partial" if arrives == "config.json" else out)[1].vocab_size == 293 + 5
    assert holds(out, {arrives: "mine"})
    assert out.stat().st_ino == inode


@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.pdf", "a.jpg"])
def test_a_plot_replaces_only_its_like(tmp_path, finished_run, name):
    for _ in range(2):
        plot.main([str(finished_run), f"--out={tmp_path / name}"])
    with pytest.raises(UserError, match=r"did not write|is not marked"):
        plot.main([str(finished_run), f"--out={put(tmp_path, {name: 'mine'}) / name}"])
    assert holds(tmp_path, {name: "mine"})


def test_an_export_sets_a_different_file_aside(tmp_path, finished_run):
    put(tmp_path, {"a.gguf": "GGUF of mine"})
    for _ in range(2):
        export.main([str(finished_run), f"--gguf={tmp_path / 'a.gguf'}"])
    assert sorted(os.listdir(tmp_path)) == ["a.gguf", "a.gguf.previous"]
    assert holds(tmp_path, {"a.gguf.previous": "GGUF of mine"})


def test_a_tilde_is_the_home_folder(tmp_path, corpus, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    train_tiny("~/d", "~/o", corpus=corpus, vocab_size=300, stop_at_step=2)
    assert os.listdir(tmp_path) == ["home"]
    assert sorted(os.listdir(tmp_path / "home")) == ["d", "o"]
    train_tiny({"~/d": 1}, "~/o")
    sample.main(["~/o", "--max_new_tokens=1"])
    assert "resuming from step 2" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["home"]


@pytest.mark.parametrize("main", [prepare.main, tokenizer.main])
def test_a_dry_run_writes_nothing(tmp_path, corpus, capsys, main):
    main([*flags(corpus=corpus, data_dir=tmp_path / "data"), "--dry_run"])
    assert "nothing was written" in capsys.readouterr().out
    assert not os.listdir(tmp_path)
