"""A fork's numbers are right, and sweep.py says whether a change helps."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import (
    column,
    command,
    flags,
    fork_with,
    meta_model,
    run,
    snapshot,
    tiny_flags,
    train_tiny,
    wait_until,
    worked_fork,
)

import model
import plot
import sweep
from config import Config
from generate import load
from nanospark.common.errors import UserError
from nanospark.training.estimates import flops_per_token
from nanospark.training.variants import variants_of
from optim import parameter_groups


@pytest.mark.parametrize(("n_seeds", "n_comparisons"), [(2, 1), (3, 1), (3, 5), (10, 2), (200, 1)])
def test_the_interval_and_the_verdict_are_those_of_scipys_paired_test(n_seeds, n_comparisons):
    generator, level = np.random.default_rng(n_seeds), 0.05 / n_comparisons
    for shift in (-1, -0.05, 0, 0.05, 1):
        baseline = generator.normal(3, 1, n_seeds)
        losses = baseline + generator.normal(shift, 0.05, n_seeds)
        ours, theirs = sweep.compare(losses, baseline, n_comparisons), scipy.stats.ttest_rel(losses, baseline)
        assert ours["interval"] == pytest.approx(tuple(theirs.confidence_interval(1 - level)), rel=1e-5)
        expected = sweep.UNDECIDED if theirs.pvalue >= level else "better" if theirs.statistic < 0 else "worse"
        assert ours["verdict"] == expected


@pytest.mark.parametrize("n_variants", [2, 6])
def test_about_one_sweep_in_twenty_reports_a_difference_that_is_not_there(n_variants):
    generator, n_false = np.random.default_rng(0), 0
    for _ in range(2000):
        losses = generator.normal(0, 0.01, (n_variants, 3)) + generator.normal(3, 0.1, 3)  # a seed affects all alike
        results = [[{"loss": loss, "tokens_per_s": 1} for loss in row] for row in losses.tolist()]
        verdicts = {row["verdict"] for row in sweep.summarise([""] * n_variants, results)}
        n_false += bool(verdicts & {"better", "worse"})
    assert 0.035 < n_false / 2000 < 0.065


def test_the_baseline_has_the_configs_own_values():
    def variants(*vary):
        return variants_of(vary, ["configs/quickstart.py"])

    grid = variants("muon_lr=0.01,2e-2,0.04", "betas=(0.8,0.9),(0.7,0.9)")
    assert len(grid) == 6
    assert grid[0] == ["--muon_lr=2e-2", "--betas=(0.8,0.9)"]
    for mistake, named in [("corpus=a,b", "must not change"), ("lr", "KEY=A,B"), ("lr=fast", "must be a number")]:
        with pytest.raises(UserError, match=named):
            variants(mistake)


def test_each_gpu_takes_a_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert list(sweep.visible_gpus().queue) == ["5", "3"]


def test_a_second_embedding_is_trained_as_one_and_adds_no_flops(monkeypatch):
    cfg = Config(dim=32, n_heads=2, n_layers=1, ffn_dim=48, seq_len=16, optimizer="muon")
    stock, init, forward = (
        flops_per_token(cfg, meta_model(cfg, 100)),
        model.Llama.__init__,
        model.Llama.hidden_states,
    )
    assert stock == 6 * (4 * 32 * 32 + 3 * 32 * 48 + 100 * 32 + 16 * 32)

    def with_table(self, config):
        init(self, config)
        self.layers[0].bigram_proj = torch.nn.Embedding(5000, 32)  # where it is and what it is called must not matter
        self.layers[0].mixer = torch.nn.Linear(32, 32)

    monkeypatch.setattr(model.Llama, "__init__", with_table)
    monkeypatch.setattr(model.Llama, "hidden_states", lambda self, x: forward(self, x) + self.layers[0].bigram_proj(x))
    forked = meta_model(cfg, 100)
    groups, block = parameter_groups(forked, cfg), forked.layers[0]
    assert (groups[block.bigram_proj.weight], groups[block.mixer.weight]) == ("embedding", "muon")
    assert flops_per_token(cfg, forked) == stock


@pytest.mark.slow
def test_the_manuals_idea_from_the_edit_to_the_verdict(tmp_path, data_dir, finished_run):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.run(command, cwd=fork, check=True, capture_output=True, text=True).stdout

    fork, out = fork_with([], tmp_path / "fork"), tmp_path / "sweep"
    (fork / ".gitignore").write_text("__pycache__/\n")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "stock"]):
        git(*arguments)
    fork_with(worked_fork("A model option"), fork)
    status = git("status", "--porcelain")
    command = [fork / "sweep.py", *tiny_flags(data_dir, out, lr=0.01), "--against=HEAD", "--vary", "logit_cap=0,0.01"]
    first = json.loads(run(*command, "--seeds=1").stdout.splitlines()[-1])["variants"]
    finished = snapshot(next(out.glob("HEAD-*/seed0")))
    done = run(*command, "--seeds=2")
    baseline, same, capped = json.loads(done.stdout.splitlines()[-1])["variants"]
    assert done.stderr.count("training /") == 3
    assert snapshot(next(out.glob("HEAD-*/seed0"))) == finished
    assert git("status", "--porcelain") == status
    assert first[2]["interval"] is None
    assert baseline["losses"] == [
        column(folder, "val_bits_per_byte")[-1] for folder in sorted(out.glob("HEAD-*/seed?"))
    ]
    assert (same["difference"], same["verdict"]) == (0, "not distinguishable")
    assert capped["difference"] > 0.1  # logits within 0.01 of zero can't learn

    # At its default the option leaves a stock model. Otherwise only the fork opens it, and reads the option back.
    stock, forked = (next(out.glob(f"logit_cap={value}-*/seed0/final")) for value in (0, 0.01))
    assert json.loads((stock / "config.json").read_text())["model_type"] == "llama"
    assert load(stock)
    with pytest.raises(UserError, match="Use that fork"):
        load(forked)
    names = [str(forked), str(finished_run)]
    script = f"from generate import load\nprint([load(name)[0].config.logit_cap for name in {names}])"
    (fork / "opens.py").write_text(script)
    assert run(fork / "opens.py").stdout.strip() == "[0.01, 0.0]"

    variants = {
        name: [plot.Run(out / seed, name) for seed in seeds]
        for name, seeds in json.loads((out / "sweep.json").read_text())["runs"].items()
    }
    panel = plot.draw_sweep(variants, "steps").axes[0]
    assert panel.lines[0].get_ydata() == pytest.approx(np.mean([column(f) for f in out.glob("HEAD-*/seed?")], axis=0))
    assert len(panel.collections) == 3
    plot.main([str(out), f"--out={tmp_path / 'sweep.png'}"])


def test_a_run_that_diverges_is_a_row_and_the_sweep_goes_on(tmp_path, data_dir, capsys):
    argv = [*tiny_flags(data_dir, tmp_path), "--seeds=1", "--vary=lr=1e15,0.01"]
    for n_started in (2, 0):
        assert sweep.main(argv) == 0
        printed = capsys.readouterr()
        assert [row["verdict"] for row in json.loads(printed.out.splitlines()[-1])["variants"]] == [
            "diverged",
            "no baseline",
        ]
        assert printed.err.count("training /") == n_started


def test_a_run_keeps_its_uncommitted_code_and_notices_other_code(tmp_path, data_dir, monkeypatch, capsys):
    code = fork_with([], tmp_path / "code")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "stock"]):
        subprocess.run(["git", *arguments], cwd=code, check=True, capture_output=True)
    clean = shutil.copytree(code, tmp_path / "clean")
    monkeypatch.setattr("nanospark.common.cli.ROOT", code)
    monkeypatch.setattr("nanospark.common.cli.PACKAGE", code / "nanospark")
    monkeypatch.setattr("nanospark.common.cli.commit", lambda: "0123abc-dirty")
    (code / "optim.py").write_text((code / "optim.py").read_text() + "# a secret edit\n")
    (code / "nanospark/idea.py").write_text("NEW = 1\n")
    (code / "my_text.txt").write_text("not source")
    out = train_tiny(data_dir, tmp_path / "run", stop_at_step=4)
    subprocess.run(["git", "apply", out / "uncommitted_code/from_step_00000000.diff"], cwd=clean, check=True)
    assert (clean / "optim.py").read_text() == (code / "optim.py").read_text()
    assert (clean / "nanospark/idea.py").exists()
    assert not (clean / "my_text.txt").exists()
    (code / "nanospark/idea.py").write_text("NEW = 2\n")
    train_tiny(data_dir, out)
    assert "These files differ: nanospark/idea.py\n" in capsys.readouterr().err
    assert "NEW = 2" in (out / "uncommitted_code/from_step_00000004.diff").read_text()
    assert not any(b"a secret edit" in file.read_bytes() for file in (out / "final").iterdir())


def test_whole_configs_are_compared_on_data_that_is_prepared_once_and_sigterm_stops_the_runs(tmp_path, corpus):
    for name, text in (("adamw", "lr = 0.01"), ("muon", "optimizer = 'muon'")):
        (tmp_path / f"{name}.py").write_text(text)
    keys = tiny_flags(tmp_path / "data", tmp_path / "sweep", corpus=corpus, vocab_size=300, max_steps=150)
    arguments = ["sweep.py", tmp_path / "adamw.py", tmp_path / "muon.py", *keys, "--seeds=1"]
    process = subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True)
    wait_until(lambda: any(file.stat().st_size for file in tmp_path.glob("sweep/*/seed0/metrics.jsonl")), process)
    process.terminate()
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 143
    assert (said.count("wrote "), said.count("using "), said.count("training /")) == (1, 0, 1)
    assert "stopped by SIGTERM" in next(tmp_path.glob("sweep/*/seed0.log")).read_text()

    rows = json.loads(run(*arguments).stdout.splitlines()[-1])["variants"]
    assert [row["name"] for row in rows] == [str(tmp_path / name) for name in ("adamw.py", "muon.py")]
    runs = [json.loads(file.read_text())["config"] for file in tmp_path.glob("sweep/*/seed0/run.json")]
    assert {(each["optimizer"], each["lr"]) for each in runs} == {("adamw", 0.01), ("muon", 0.001)}
    plot.main([str(tmp_path / "sweep"), "--y=grad_norm", f"--out={tmp_path / 'a.png'}"])


def test_a_scaling_law_in_two_commands(tmp_path, data_dir, capsys):
    argv = [*flags(data_dir=data_dir, out_dir=tmp_path / "sweep", max_steps=3, device="cpu"), "--seeds=1"]
    with pytest.raises(UserError, match=r"params=1000 and params=2000 resolve to the same settings, with [\d,]+ param"):
        sweep.main([*argv, "--vary=params=1000,2000"])
    sweep.main([*argv, "--vary=params=4e4,1.2e5", "--dry_run"])
    planned = [line.split() for line in capsys.readouterr().out.splitlines()[1:3]]
    assert not list(tmp_path.iterdir())

    assert sweep.main([*argv, "--vary=params=4e4,1.2e5"]) == 0
    printed = capsys.readouterr()
    assert "warning: params=4e4: " in printed.err and "validation split has only" in printed.err
    *table, last = printed.out.splitlines()
    rows = json.loads(last)["variants"]
    assert table[0].split()[:3] == ["variant", "parameters", "FLOPs"]
    for row, dry in zip(rows, planned, strict=True):
        final = next(tmp_path.glob(f"sweep/{row['name']}-*/seed0/final"))
        assert row["parameters"] == sum(weight.numel() for weight in load(final)[0].parameters())
        cfg = Config(**json.loads((final / "run.json").read_text())["config"])
        counted = flops_per_token(cfg, meta_model(cfg, 320)) * 3 * cfg.batch_size * cfg.seq_len
        assert row["flops"] == pytest.approx(counted, rel=0.01)
        assert [dry[1], dry[4]] == [f"{row['parameters']:,}", f"{row['flops']:.3g}"]

    for axis, key in (("flops", "flops"), ("params", "parameters")):
        plot.main([str(tmp_path / "sweep"), f"--x={axis}", f"--out={tmp_path / 'law.png'}"])
        fit = scipy.stats.linregress(*np.log([[row[key] for row in rows], [row["mean"] for row in rows]]))
        assert capsys.readouterr().out == f"val_bits_per_byte = {np.exp(fit.intercept):.4g} x {axis}^{fit.slope:.4f}\n"
    with pytest.raises(UserError, match="at least two sizes"):
        plot.main([str(final.parent), "--x=flops", f"--out={tmp_path / 'law.png'}"])
