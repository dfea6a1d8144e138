"""Rates, epochs, branches and comparisons; and overfitting, which is never silent."""

import json
import shutil

import pytest
from helpers import assert_same_run, column, rows, train_tiny

import plot
from config import load_config
from generate import load
from nanospark.common.errors import UserError
from nanospark.common.model_folder import checkpoint_path, checkpoints_in, find_model


def test_lr_scale_moves_every_rate_and_each_is_printed_and_logged(tmp_path, data_dir, capsys):
    muon = {"optimizer": "muon", "schedule": "wsd", "warmup_steps": 0}
    scaled = train_tiny(data_dir, tmp_path / "scaled", lr_scale=2, lr=0.01, embedding_lr=0.02, muon_lr=0.03, **muon)
    assert "rates: embedding 0.04, norms 0.02, muon 0.06" in capsys.readouterr().err
    assert rows(scaled)[0]["lrs"] == {"embedding": 0.04, "norms": 0.02, "muon": 0.06}
    assert column(scaled, "lr")[0] == 0.02
    assert_same_run(
        scaled, train_tiny(data_dir, tmp_path / "by_hand", lr=0.02, embedding_lr=0.04, muon_lr=0.06, **muon)
    )


def test_epochs_set_the_steps_and_many_get_a_warning(tmp_path, data_dir, capsys):
    n_windows = (json.loads((data_dir / "meta.json").read_text())["train"]["tokens"] - 1) // 32
    for epochs in (4, 6):
        out = train_tiny(data_dir, tmp_path / str(epochs), epochs=epochs, max_steps=None, batch_size=n_windows)
        assert column(out, "step")[-1] == epochs
        assert ("may memorise it" in capsys.readouterr().err) == (epochs == 6)
    (tmp_path / "c.py").write_text("epochs = 3")
    assert load_config([str(tmp_path / "c.py"), "--max_steps=5"]).epochs is None
    with pytest.raises(UserError, match="both"):
        load_config(["--epochs=1", "--max_steps=5"])


def test_a_branch_off_a_kept_point_equals_a_run_that_was_planned_so(tmp_path, data_dir):
    recipe = {"schedule": "wsd", "optimizer": "muon", "keep_checkpoints": 1, "save_every": 1}
    trunk = train_tiny(data_dir, tmp_path / "trunk", max_steps=40, stop_at_step=7, keep_every=3, **recipe)
    train_tiny(data_dir, trunk, max_steps=40, stop_at_step=8, **recipe)
    assert checkpoints_in(trunk) == [checkpoint_path(trunk, step) for step in (8, 6, 3)]
    cooled = recipe | {"max_steps": 10, "cooldown_fraction": 0.4}
    point = cooled | {"branch_from": checkpoint_path(trunk, 6)}
    for changes, message in (
        ({"seed": 1}, "seed was 0"),
        ({"max_steps": 6}, "max_steps"),
        ({"branch_from": data_dir}, "not an intact checkpoint"),
    ):
        with pytest.raises(UserError, match=message):
            train_tiny(data_dir, tmp_path / "refused", **point | changes)
    with pytest.raises(UserError, match="another --out_dir"):
        train_tiny(data_dir, trunk, **point)
    branch = train_tiny(data_dir, tmp_path / "branch", stop_at_step=8, **point)
    shutil.rmtree(trunk)
    assert_same_run(train_tiny(data_dir, branch, **point), train_tiny(data_dir, tmp_path / "planned", **cooled))


def test_a_rising_loss_is_warned_of_and_the_best_checkpoint_opens(tmp_path, data_dir, monkeypatch, capsys):
    losses = iter([5.0, 3.0, 4.0, 4.5, 6.0, 9.0])
    monkeypatch.setattr("nanospark.training.validate.validate", lambda *_: {"val_loss": next(losses)})
    for stop in (3, None):
        train_tiny(data_dir, tmp_path, max_steps=6, eval_every=1, keep_checkpoints=1, stop_at_step=stop, final="last")
    said = capsys.readouterr().err
    assert said.count("keeps rising, from 3.000 to 4.500") == said.count("keeps rising") == 1
    assert "worse than guessing" in said
    assert "step_00000002 has a validation loss of 3.000, against 9.000" in said
    assert find_model(tmp_path / "best", []) == checkpoint_path(tmp_path, 2)
    assert load(tmp_path / "best")


def test_final_has_the_best_evaluated_weights_by_default(tmp_path, data_dir, monkeypatch):
    losses = iter([5.0, 3.0, 4.0])
    monkeypatch.setattr("nanospark.training.validate.validate", lambda *_: {"val_loss": next(losses)})
    train_tiny(data_dir, tmp_path, max_steps=3, eval_every=1)
    final, best, last = (
        (folder / "model.safetensors").read_bytes()
        for folder in (tmp_path / "final", checkpoint_path(tmp_path, 2), checkpoint_path(tmp_path, 3))
    )
    assert final == best != last


def test_the_last_step_is_compared_with_earlier_ones_on_their_own_sample(tmp_path, data_dir, monkeypatch, capsys):
    losses = iter([3.0, 2.0])
    monkeypatch.setattr(
        "nanospark.training.validate.validate", lambda *given: {"val_loss": next(losses) if given[-1] else 4.0}
    )
    train_tiny(data_dir, tmp_path, eval_every=4, eval_tokens=64)
    assert "not the best" not in capsys.readouterr().err
    assert column(tmp_path, "val_loss") == [3.0, 4.0]
    assert find_model(tmp_path / "best", []) == checkpoint_path(tmp_path, 8)


def test_a_stopped_run_can_be_finished_where_it_stands(tmp_path, data_dir):
    train_tiny(data_dir, tmp_path, eval_every=2, stop_at_step=3)
    assert (train_tiny(data_dir, tmp_path, eval_every=2, max_steps=3) / "final").exists()


def test_runs_are_compared_and_a_finished_one_says_what_differs(tmp_path, data_dir, capsys):
    runs = [train_tiny(data_dir, tmp_path / name, lr=lr) for name, lr in (("slow", 0.001), ("fast", 0.01))]
    train_tiny(data_dir, runs[0], lr=0.5)
    assert "lr was 0.001, now 0.5" in capsys.readouterr().err
    plot.main([*map(str, runs), f"--out={tmp_path / 'a.png'}"])
    header, *table = map(str.split, capsys.readouterr().out.splitlines())
    assert header[:3] == ["run", "lr", "steps"]
    for row, run, lr in zip(table, runs, ("0.001", "0.01"), strict=True):
        assert row[:5] == [run.name, lr, "8", *[f"{column(run, 'val_loss')[-1]:.4f}"] * 2]


def test_a_key_is_guessed_only_when_it_is_close():
    with pytest.raises(UserError, match=r"'depth' in the flags\. --help"):
        load_config(["--depth=4"])


def test_the_printed_peak_is_the_highest_rate_of_the_run(tmp_path, data_dir, capsys):
    keys = dict(lr=0.1, warmup_steps=8, max_steps=10, schedule="wsd", cooldown_fraction=0.8)
    assert max(column(train_tiny(data_dir, tmp_path, **keys), "lr")) == pytest.approx(0.0625)
    assert "adamw 0.0625" in capsys.readouterr().err


def test_any_logged_metric_is_drawn(tmp_path, finished_run):
    panels = plot.draw(plot.open_runs([str(finished_run)]), "steps", ("val_bits_per_byte", "lrs/norms")).axes
    assert panels[0].lines[0].get_ydata().tolist() == column(finished_run, "val_bits_per_byte")
    assert panels[1].lines[0].get_ydata().tolist() == [rates["norms"] for rates in column(finished_run, "lrs")]
    with pytest.raises(UserError, match=r"no run has logged 'los'.*grad_norm"):
        plot.main([str(finished_run), "--y=los", f"--out={tmp_path / 'a.png'}"])
