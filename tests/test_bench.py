"""bench.py times one setting or compares several. No test here depends on how fast anything is."""

import json
import subprocess

import numpy as np
import pytest
import torch
from helpers import TINY, flags, fork_with, run

import bench
from nanospark.common.errors import UserError


def test_under_torchrun_with_a_profile(tmp_path):
    done = run("bench.py", "configs/spark_v4.py", *flags(**TINY, out_dir=tmp_path), "--profile", ranks=2)
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["ranks"] == 2
    assert min(result["tokens_per_s"], result["peak_memory_mb"], result["mfu"]) > 0
    assert sum(result["profile"].values()) == pytest.approx(1, abs=0.01)
    assert {"attention", "matmuls", "loss", "norms", "activations"} <= result["profile"].keys()
    (trace,) = tmp_path.iterdir()
    assert any(event.get("name") == "aten::mm" for event in json.loads(trace.read_text())["traceEvents"])


def test_it_says_what_a_bug_report_needs_and_nothing_about_its_scratch_run(capsys):
    bench.main(["configs/spark_v4.py", *flags(**TINY, peak_tflops=1)])
    out, err = capsys.readouterr()
    assert "bench.py configs/spark_v4.py --dim=32" in out and f"torch {torch.__version__}, nanospark " in out
    assert "1 x CPU" in out and "model: " in err
    assert not any(word in out + err for word in ("compiled in", "validation", "nanospark-bench-"))
    with pytest.raises(SystemExit):
        bench.main(["--help"])
    listed = capsys.readouterr().out
    assert "--vary=" in listed and not any(f"--{key}=" in listed for key in ("budget_minutes", "dry_run", "show"))
    with pytest.raises(UserError, match="budget_minutes is for train"):
        bench.main(["--budget_minutes=1"])


def test_variants_take_turns_so_a_drifting_machine_favours_none(monkeypatch, capsys):
    order, noise = [], np.random.default_rng(0)

    def timed(name, code, argv):
        order.append(name)
        speed = (1500 if "--dim=64" in argv else 1000) * 0.97 ** len(order) * noise.normal(1, 0.02)
        fixed = {"mfu": 0.5, "peak_memory_mb": 9, "peak_tflops": 0.1, "hardware": "", "precision": "fp32", "ranks": 1}
        assert ("--peak_tflops=0.1" in argv) == (len(order) > 1)
        return fixed | {"tokens_per_s": speed}

    monkeypatch.setattr(bench, "time_in_a_process", timed)
    bench.main(["--vary", "dim=128,256,64", "--rounds=4"])
    assert order[:6] == ["dim=256", "dim=128", "dim=64", "dim=64", "dim=128", "dim=256"]
    rows = json.loads(capsys.readouterr().out.splitlines()[-1])["variants"]
    assert [row["verdict"] for row in rows] == ["baseline", "within the noise", "faster"]
    assert rows[2]["ratio"] == np.median(rows[2]["rounds"]) / np.median(rows[0]["rounds"])


@pytest.mark.slow
def test_against_times_the_code_of_that_revision(tmp_path):
    fork = fork_with([("bench.py", '"tokens_per_s": speed,', '"tokens_per_s": 7,')], tmp_path)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-ma"]):
        subprocess.run(["git", *arguments], cwd=fork, check=True, capture_output=True)
    fork_with([], fork)
    done = run(fork / "bench.py", *flags(**TINY, peak_tflops=1), "--against=HEAD", "--rounds=2")
    old, new = json.loads(done.stdout.splitlines()[-1])["variants"]
    assert (old["name"], old["rounds"], new["name"]) == ("HEAD", [7, 7], "working tree")
    assert 7 not in new["rounds"] and "-dirty" in done.stdout
