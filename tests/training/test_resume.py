"""A run survives stops, kills, damage and mistakes."""

import errno
import json
import resource
import shutil
import signal
import subprocess

import pytest
import torch
from helpers import (
    ROOT,
    assert_same_run,
    column,
    command,
    make_documents,
    prepared,
    rows,
    run,
    snapshot,
    tiny_flags,
    train_tiny,
    wait_until,
    write_jsonl,
)

import model
from nanospark.common.errors import UserError
from nanospark.common.model_folder import checkpoints_in, find_model
from nanospark.common.storage import locked
from nanospark.model_files.models import load_model


def saved_steps(out_dir):
    return sorted(int(path.name.removeprefix("step_")) for path in checkpoints_in(out_dir))


@pytest.mark.parametrize("changes", [{}, {"optimizer": "muon"}, {"precision": "fp16", "lr": 0.02}, {"pack": False}])
def test_ten_and_ten_steps_equal_twenty_across_an_epoch(tmp_path, data_dir, changes, capsys):
    settings = {"max_steps": 20, "batch_size": 24, "eval_every": 4, **changes}
    whole = train_tiny(data_dir, tmp_path / "whole", **settings)
    assert float(capsys.readouterr().err.split(" epochs")[0].split()[-1]) > 1
    parts = train_tiny(data_dir, tmp_path / "parts", stop_at_step=10, **settings)
    assert "same command" in capsys.readouterr().err
    assert not (parts / "final").exists()
    assert_same_run(whole, train_tiny(data_dir, parts, stop_at_step=10, **settings))
    states = [json.loads((checkpoints_in(folder)[0] / "state.json").read_text()) for folder in (whole, parts)]
    assert states[0]["scaler"] == states[1]["scaler"]
    assert states[0]["crc32"] == states[1]["crc32"]


def test_sigkill_at_random_moments():
    done = subprocess.run(
        [command("")[0], "-m", "benchmarks.faults", "--kills=3", "--ranks=1"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 of 3" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_says_how_to_go_on(tmp_path, data_dir, number):
    process = subprocess.Popen(
        command("train.py", *tiny_flags(data_dir, tmp_path, max_steps=10**6)), stderr=subprocess.PIPE, text=True
    )
    wait_until(lambda: (tmp_path / "metrics.jsonl").exists() and (tmp_path / "metrics.jsonl").stat().st_size, process)
    process.send_signal(number)
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert "same command" in said
    assert "Traceback" not in said
    assert saved_steps(tmp_path)[-1] == rows(tmp_path)[-1]["step"]


def test_the_clock_saves_and_stops(tmp_path, data_dir):
    assert saved_steps(train_tiny(data_dir, tmp_path / "budget", max_minutes=0)) == [1]
    assert saved_steps(train_tiny(data_dir, tmp_path / "clock", save_every_minutes=1e-9, keep_checkpoints=2)) == [7, 8]


def test_the_best_checkpoint_is_kept_and_each_is_a_model(tmp_path, data_dir, monkeypatch):
    losses = iter([3.0, 1.0, 2.0, 2.5])
    monkeypatch.setattr("nanospark.training.validate.validate", lambda *_: {"val_loss": next(losses)})
    train_tiny(data_dir, tmp_path, eval_every=2, save_every=1, keep_checkpoints=2, max_steps=20, stop_at_step=9)
    assert saved_steps(tmp_path) == [4, 8, 9]
    assert find_model(tmp_path, []).name == "step_00000009"
    assert all(load_model(path)[0].config.dim == 32 for path in checkpoints_in(tmp_path))


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "missing file", "broken state"])
def test_a_damaged_checkpoint_is_passed_over(tmp_path, data_dir, damage, capsys):
    parts = train_tiny(data_dir, tmp_path / "parts", save_every=2, stop_at_step=6)
    victim = checkpoints_in(parts)[0] / ("state.json" if damage == "broken state" else "optimizer.safetensors")
    content = victim.read_bytes()
    victim.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "flipped bit" else content[:100])
    if damage == "missing file":
        victim.unlink()
    with (parts / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    train_tiny(data_dir, parts, save_every=2)
    said = capsys.readouterr().err
    assert "damaged checkpoint" in said
    assert "resuming from step 4" in said
    assert_same_run(parts, train_tiny(data_dir, tmp_path / "whole"))


def test_a_failed_write_leaves_the_last_checkpoint(tmp_path, data_dir, monkeypatch):
    before = snapshot(train_tiny(data_dir, tmp_path, stop_at_step=3) / "checkpoints")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # noqa: E731
    done = run("train.py", *tiny_flags(data_dir, tmp_path), status=1, cold=True, preexec_fn=limit)
    assert "could not save" in done.stderr
    assert "Traceback" not in done.stderr

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("nanospark.training.run_folder.checksum", full)
    with pytest.raises(UserError, match="No space left"):
        train_tiny(data_dir, tmp_path)
    assert snapshot(tmp_path / "checkpoints") == before


@pytest.mark.parametrize("poisoned", ["loss", "weight"])
def test_nothing_that_is_not_finite_is_saved(tmp_path, data_dir, monkeypatch, poisoned):
    before = snapshot(train_tiny(data_dir, tmp_path, stop_at_step=3) / "checkpoints")
    if poisoned == "loss":
        monkeypatch.setattr(model.Llama, "loss", lambda self, hidden, *_: hidden.sum() * torch.nan)
    else:  # the loss is finite and its gradient is not
        monkeypatch.setattr(model.Llama, "loss", lambda self, hidden, *_: (hidden.sum() * 0).sqrt())
    with pytest.raises(UserError, match=f"{poisoned} is not finite at step 4"):
        train_tiny(data_dir, tmp_path, save_every=1, log_every=100)
    assert snapshot(tmp_path / "checkpoints") == before


def test_a_step_that_the_scaler_skips_is_no_failure(tmp_path, data_dir, monkeypatch):
    real = torch.amp.GradScaler
    monkeypatch.setattr("train.GradScaler", lambda *args, **options: real(*args, init_scale=2.0**26, **options))
    norms = column(train_tiny(data_dir, tmp_path, precision="fp16", max_steps=14, save_every=1), "grad_norm")
    assert norms[0] is None
    assert norms[-1] > 0


def test_out_of_memory_names_the_key(tmp_path, data_dir, monkeypatch):
    monkeypatch.setattr(model.Llama, "summed_losses", lambda *_: torch.empty(2**50))
    with pytest.raises(UserError, match="micro_batch_size"):
        train_tiny(data_dir, tmp_path)


def test_two_runs_cannot_share_a_folder(tmp_path, data_dir):
    with locked(tmp_path, wait=False), pytest.raises(UserError, match="another run is writing"):
        train_tiny(data_dir, tmp_path)


def test_another_run_is_refused_with_what_differs(tmp_path, data_dir, corpus):
    out = train_tiny(data_dir, tmp_path / "run", stop_at_step=2)
    before = snapshot(out)
    other_text = prepared(
        write_jsonl(tmp_path / "b.jsonl", make_documents(90, seed=1)), tmp_path / "b", tokenizer=data_dir
    )
    other_tokenizer = prepared(corpus, tmp_path / "c", vocab_size=300)
    for folder, changes, named in [
        (data_dir, {"dim": 64}, "dim was 32, now 64"),
        (data_dir, {"seed": 1}, "seed was 0, now 1"),
        (other_text, {}, "data was"),
        (other_tokenizer, {}, "tokenizer was"),
    ]:
        with pytest.raises(UserError, match=named):
            train_tiny(folder, out, **changes)
    assert snapshot(out) == before
    assert (train_tiny(shutil.copytree(data_dir, tmp_path / "moved"), out) / "final").exists()


def test_a_finished_run_stays_as_it_is_until_it_is_extended(tmp_path, data_dir, capsys):
    before = snapshot(train_tiny(data_dir, tmp_path))
    assert snapshot(train_tiny(data_dir, tmp_path)) == before
    assert "already finished" in capsys.readouterr().err
    assert [row["step"] for row in rows(train_tiny(data_dir, tmp_path, max_steps=11))] == list(range(1, 12))
    assert (
        snapshot(tmp_path)[tmp_path / "final/model.safetensors"][0] != before[tmp_path / "final/model.safetensors"][0]
    )
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint to extend"):
        train_tiny(data_dir, tmp_path, max_steps=20)


def test_a_full_fine_tune_outlives_its_base(tmp_path, data_dir, finished_run):
    base = shutil.copytree(finished_run / "final", tmp_path / "base")
    whole = train_tiny(data_dir, tmp_path / "whole", init_from=base)
    parts = train_tiny(data_dir, tmp_path / "parts", init_from=base, stop_at_step=2)
    shutil.rmtree(base)
    before = snapshot(parts)
    with pytest.raises(UserError, match="base"):
        train_tiny(data_dir, parts, init_from=base)
    assert snapshot(parts) == before
    assert not (parts / "final").exists()
    assert_same_run(whole, train_tiny(data_dir, parts, init_from=parts))
