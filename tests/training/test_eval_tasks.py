"""Tasks and samples during a run."""

import json
import time

import pytest
from denoisers import pretrain
from helpers import OBJECTS, SUBJECTS, assert_same_run, column, rows, run, tiny_flags, train_tiny

import plot
import score
import sweep
import train
from nanospark.common.errors import UserError


@pytest.fixture
def task(tmp_path):
    items = [{"query": f"{s} follows", "choices": [o, o[::-1]], "gold": 0} for s in SUBJECTS for o in OBJECTS[:2]]
    (tmp_path / "things.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    return tmp_path / "things.jsonl"


def scored(capsys, model, task):
    score.main([str(model), f"--task={task}"])
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize("settings", [{"dropout": 0.1, "sampled_softmax": 32}, {"fsdp": True}])
def test_they_are_logged_and_drawn_and_change_no_loss(data_dir, tmp_path, task, capsys, settings):
    settings = settings | {"eval_every": 3, "lr": 0.01, "final": "last"}
    out = train_tiny(data_dir, tmp_path / "with", eval_tasks=task, sample_tokens=5, sample_prompt="No", **settings)
    printed = capsys.readouterr()
    assert (printed.err.count("sample: No"), printed.out[:2]) == (3, "No")
    assert_same_run(out, train_tiny(data_dir, tmp_path / "without", **settings))
    assert [row["step"] for row in rows(out, "tasks")] == [0, 3, 6, 8]
    final = scored(capsys, out, task)
    assert column(out, "tasks")[-1] == {"things": final["acc"], "centered_mean": final["centered"]}
    panels = {panel.get_title(): panel for panel in plot.draw(plot.open_runs([str(out)]), "steps").axes}
    assert list(panels["tasks/things"].lines[0].get_ydata()) == [each["things"] for each in column(out, "tasks")]
    assert not list(out.glob(".scored*"))


def test_a_denoiser_and_two_ranks_score_too(folders, data_dir, tmp_path, task, capsys):
    albert = pretrain(folders, "albert", tmp_path / "albert", eval_tasks=task, final="last")
    run("train.py", *tiny_flags(data_dir, tmp_path / "two", eval_tasks=task, sample_tokens=3), ranks=2)
    for out in (albert, tmp_path / "two"):
        assert column(out, "tasks")[-1]["things"] == scored(capsys, out, task)["acc"]


def test_a_missing_task_is_refused_before_the_data_is_prepared(corpus, tmp_path):
    with pytest.raises(UserError, match="there is no task"):
        train_tiny(tmp_path / "data", tmp_path / "run", corpus=corpus, eval_tasks=tmp_path / "missing.jsonl")
    assert not (tmp_path / "data").exists()


def test_a_budget_keeps_time_back_for_the_last_scoring(data_dir, tmp_path, task, monkeypatch):
    now = [0.0]  # a clock on which a step takes a second, and scoring twenty

    def taking(seconds, work):
        return lambda *args, **options: now.__setitem__(0, now[0] + seconds) or work(*args, **options)

    monkeypatch.setattr(time, "monotonic", lambda: now.__setitem__(0, now[0] + 1e-4) or now[0])
    monkeypatch.setattr(train, "train_step", taking(1, train.train_step))
    monkeypatch.setattr(train, "score_and_sample", taking(20, train.score_and_sample))
    train_tiny(data_dir, tmp_path / "run", max_steps=None, budget_minutes=1, eval_every=0, eval_tasks=task)
    assert 57 < now[0] < 61


def test_a_sweep_judges_by_a_task(data_dir, tmp_path, task, capsys):
    flags = [*tiny_flags(data_dir, tmp_path / "sweep", eval_tasks=task), "--seeds=1", "--vary", "lr=0,0.01"]
    with pytest.raises(UserError, match="judge_by=piqa is not among --eval_tasks, which gives things"):
        sweep.main([*flags, "--judge_by=piqa"])
    assert sweep.main([*flags, "--judge_by=things"]) == 0
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    runs = sorted((tmp_path / "sweep").glob("lr=*/seed0"), key=lambda path: "0.01" in path.parent.name)
    assert [each["mean"] for each in result["variants"]] == [column(out, "tasks")[-1]["things"] for out in runs]
    assert sweep.compare([0.6, 0.7, 0.8], [0.1, 0.21, 0.3], 1, higher_is_better=True)["verdict"] == "better"


def test_a_sample_of_the_validation_split_has_its_own_name(finished_run, data_dir, tmp_path, capsys):
    out = train_tiny(data_dir, tmp_path, init_from=finished_run, n_kv_heads=2, eval_tokens=32, final="last")
    said, (first, last) = capsys.readouterr().err, rows(out, "val_loss")
    assert f"step 0: validation sample: loss {first['val_loss']:.4f}" in said
    assert f"step 8: validation loss {last['val_loss']:.4f}" in said
    assert f"loss on the validation sample went from {first['val_loss']:.3f} to {last['val_sample_loss']:.3f}" in said
