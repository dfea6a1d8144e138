import json
import math
import random
import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_run, column, flags, make_documents, meta_of, rows, run, snapshot, write_jsonl
from safetensors.torch import load_file

import train
from config import Config, load_config, read_given
from nanospark.common.errors import UserError
from nanospark.training import clock as timekeeping
from nanospark.training import estimates, plan, plan_rules, resolve, validate
from nanospark.training.base_model import INHERITED_KEYS

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    """A simulated clock that only training and evaluating advance, so that no test depends on the machine's speed."""
    clock, real_step = SimpleNamespace(now=0.0, step_seconds=lambda: 0.3), train.train_step
    clock.monotonic = clock.perf_counter = lambda: clock.now

    def step(*arguments):
        clock.now += clock.step_seconds()
        return real_step(*arguments)

    def evaluate(model, data, max_tokens):
        n_steps = min(max_tokens or math.inf, data.val[0].n_tokens) / (data.cfg.batch_size * data.cfg.seq_len)
        clock.now += n_steps * clock.step_seconds() / 3  # a forward pass is a third of a step
        return real_evaluate(model, data, max_tokens)

    real_evaluate = validate.validate
    monkeypatch.setattr(validate, "validate", evaluate)
    monkeypatch.setattr(train, "train_step", step)
    for module in (plan, resolve):
        monkeypatch.setattr(module, "matmul_flops", lambda cfg, device: 1e10)
    for module in (train, timekeeping):
        monkeypatch.setattr(module, "time", clock)
    return clock


def planner(monkeypatch, rate=3e11, n_tokens=1e12, n_ranks=1, device=CPU, **keys):
    monkeypatch.setattr(plan, "matmul_flops", lambda cfg, device: rate)
    for module in (plan, estimates):
        monkeypatch.setattr(module, "total_memory", lambda cfg, device: 80 * 10**9)
    monkeypatch.setattr(plan, "choose_precision", lambda cfg, device, dim: "bf16")
    vocab_size = plan_rules.data_keys(20 * keys.get("budget_minutes", 10) * rate * n_ranks, n_tokens, device.type)[
        "vocab_size"
    ]
    given = read_given(flags(**keys))
    cfg = Config(**given, data_size=estimates.DataSize(vocab_size, n_tokens, [20_000]))
    return plan.Planner(cfg, given, device, n_ranks)


def tokens_of(cfg):
    return cfg.max_steps * cfg.batch_size * cfg.seq_len


def test_plans_are_sane_from_a_minute_on_a_laptop_to_a_day_on_eight_h100s(monkeypatch):
    gpu, sizes = torch.device("cuda"), []
    for minutes, rate, n_ranks, device in [
        (1, 2e11, 1, CPU),
        (60, 3e11, 1, CPU),
        (60, 65e12, 2, gpu),
        (60, 989e12, 8, gpu),
        (1440, 989e12, 8, gpu),
    ]:
        made = planner(monkeypatch, rate, n_ranks=n_ranks, device=device, budget_minutes=minutes)
        cfg = made.config(keys := made.draft())
        sizes.append(estimates.count_parameters(made.model(keys))[0])
        # By the textbook's 6 FLOPs per matmul weight and token, the plan must assume an MFU that such hardware reaches.
        weights = cfg.n_layers * (4 * cfg.dim**2 + 3 * cfg.dim * cfg.ffn_dim)
        weights += (cfg.sampled_softmax or made.vocab_size) * cfg.dim
        assert bool(cfg.sampled_softmax) == (device == CPU)
        assert 0.15 < 6 * weights * tokens_of(cfg) / (60 * minutes * rate * n_ranks) < 0.6
        assert 3 < tokens_of(cfg) / weights < 40
        assert 300 < cfg.max_steps < 50_000
        assert cfg.batch_size % n_ranks == 0
    assert sizes == sorted(sizes)
    assert sizes[0] < 2e6
    assert 1e9 < sizes[-1] < 4e9


def test_given_keys_stay_and_the_rest_fits_around_them(monkeypatch):
    chance = random.Random(0)
    choices = dict(dim=[72, 512], n_heads=[2, 6], n_kv_heads=[1, 2], n_layers=[1, 9], seq_len=[50], batch_size=[3])
    choices |= dict(optimizer=["adamw"], tie_embeddings=[True], n_experts=[4], muon_lr=[0.0], max_steps=[77])
    for _ in range(12):
        given = {key: chance.choice(values) for key, values in chance.sample(sorted(choices.items()), 3)}
        if given.get("dim", 12) % (2 * given.get("n_heads", 1)):
            continue
        cfg = planner(monkeypatch, budget_minutes=chance.choice([1, 30]), **given).plan()
        assert {key: getattr(cfg, key) for key in given} == given
        assert cfg.dim % (2 * cfg.n_heads) == 0
        assert cfg.n_heads % (cfg.n_kv_heads or 1) == 0


@pytest.mark.parametrize("params", [2e6, 50e6, 1e9])
def test_a_plan_by_size(monkeypatch, params):
    made = planner(monkeypatch, params=params)
    keys = made.draft()
    assert estimates.count_parameters(made.model(keys))[0] == pytest.approx(params, rel=0.1)
    assert tokens_of(made.config(keys)) == pytest.approx(12 * params, rel=0.01)


def test_little_text_gets_the_same_regularised_epochs_however_long_the_budget(monkeypatch, capsys):
    short, long = (planner(monkeypatch, n_tokens=40_000, budget_minutes=minutes).plan() for minutes in (5, 600))
    assert short.as_dict() | {"budget_minutes": 600} == long.as_dict()
    assert tokens_of(long) / 40_000 == pytest.approx(32, rel=0.01)
    assert long.dropout > 0 < long.input_noise
    assert long.muon_weight_decay > 0 < long.weight_decay
    assert "will finish early: after" in capsys.readouterr().err


def test_a_budget_overrules_a_config_files_length_and_one_too_small_is_refused(monkeypatch, tmp_path):
    (config := tmp_path / "config.py").write_text("max_steps = 5\ndim = 64\n")
    assert read_given([str(config), "--budget_minutes=1"]) == {"dim": 64, "budget_minutes": 1}
    assert tokens_of(planner(monkeypatch, n_tokens=1e6, budget_minutes=9, epochs=2).plan()) == pytest.approx(2e6, 0.01)
    with pytest.raises(UserError, match="leaves no time to train"):
        planner(monkeypatch, budget_minutes=0.01).plan()


SMALL = dict(dim=32, n_heads=2, n_layers=1, seq_len=16, batch_size=8, device="cpu", log_every=1)


def test_a_plan_is_saved_repeats_its_run_and_is_followed_by_a_resume(tmp_path, data_dir, clock, monkeypatch):
    request = flags(data_dir=data_dir, budget_minutes=0.4, device="cpu", epochs=2)
    train.main([*request, f"--out_dir={tmp_path / 'whole'}"])
    saved = runpy.run_path(str(tmp_path / "whole/plan.py"))
    assert not load_config([str(tmp_path / "whole/plan.py")]).plans
    assert column(tmp_path / "whole", "step")[-1] == saved["max_steps"] > 10
    train.main([str(tmp_path / "whole/plan.py"), f"--out_dir={tmp_path / 'again'}"])
    assert_same_run(tmp_path / "whole", tmp_path / "again")

    train.main([*request, f"--out_dir={tmp_path / 'parts'}", "--stop_at_step=6"])
    monkeypatch.setattr(plan, "matmul_flops", None)  # another machine would plan another run
    train.main([*request, f"--out_dir={tmp_path / 'parts'}"])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(UserError, match=r"was planned for --budget_minutes=0\.4"):
        train.main([f"--data_dir={data_dir}", "--budget_minutes=2", f"--out_dir={tmp_path / 'parts'}"])


@pytest.mark.parametrize(("before", "after"), [(0.5, 0.5), (0.3, 1.2), (2.0, 0.4)])
def test_a_run_keeps_its_budget_and_cools_down_when_the_speed_changes(tmp_path, data_dir, clock, capsys, before, after):
    clock.step_seconds = lambda: before if clock.now < 30 else after
    request = flags(**SMALL, data_dir=data_dir, budget_minutes=1, out_dir=tmp_path)
    train.main(request)
    assert clock.now == pytest.approx(60, rel=0.05)
    rates = column(tmp_path, "lr")
    assert rates[-1] < 0.05 * max(rates)
    assert runpy.run_path(str(tmp_path / "plan.py"))["max_steps"] == len(rates)
    train.main(request)
    assert "already finished" in capsys.readouterr().err


@pytest.mark.parametrize(("at_step", "stall", "seconds"), [(100, 5, 60), (100, 60, 120), (260, 5, 65), (0, 117, 171)])
def test_a_stall_neither_ends_a_run_early_nor_skips_its_cool_down(
    tmp_path, data_dir, clock, capsys, at_step, stall, seconds
):
    steps = iter([0.2] * at_step + [stall])
    clock.step_seconds = lambda: next(steps, 0.2)
    train.main(flags(**SMALL, data_dir=data_dir, budget_minutes=1, out_dir=tmp_path, eval_every=0))
    assert clock.now == pytest.approx(seconds, rel=0.05)
    assert column(tmp_path, "step")[-1] > 250
    assert column(tmp_path, "lr")[-1] < 0.02 * max(column(tmp_path, "lr"))
    assert (f"took {stall} s, and not" in capsys.readouterr().err) == (seconds > 60)


def test_one_slow_evaluation_costs_no_more_than_itself(tmp_path, data_dir, clock, monkeypatch):
    delays, real = iter([8]), train.evaluate

    def evaluate(*arguments):
        clock.now += next(delays, 0)
        return real(*arguments)

    clock.step_seconds = lambda: 0.2
    monkeypatch.setattr(train, "evaluate", evaluate)
    train.main(flags(**SMALL, data_dir=data_dir, budget_minutes=1, out_dir=tmp_path, eval_every=30, eval_tokens=128))
    assert clock.now == pytest.approx(60, rel=0.05)
    assert column(tmp_path, "step")[-1] * 0.2 > 60 - 8 - 3


def test_a_run_that_gets_few_of_its_steps_says_why(tmp_path, data_dir, clock, capsys):
    for step_seconds, is_few in ((0.5, True), (0.001, False)):
        clock.step_seconds = lambda seconds=step_seconds: seconds
        keys = SMALL | {"batch_size": 64, "out_dir": tmp_path / str(is_few)}
        train.main(flags(**keys, data_dir=data_dir, budget_minutes=0.3))
        assert bool(re.search(r"got only \d+ of its .* a step took [\d.]+ times", capsys.readouterr().err)) == is_few


def test_a_plan_compiles_only_for_enough_steps_however_long_it_evaluates(monkeypatch):
    for max_steps, compiles in ((5, False), (5000, True)):
        made = planner(monkeypatch, budget_minutes=60, max_steps=max_steps, dim=256, batch_size=16)
        made.val_tokens = [10**7]
        assert made.config(made.draft()).compile == compiles


@pytest.mark.parametrize("from_older_release", [False, True])
def test_a_resume_goes_on_with_what_is_left_of_the_budget(tmp_path, data_dir, clock, from_older_release):
    request = flags(**SMALL, data_dir=data_dir, budget_minutes=1, out_dir=tmp_path)
    clock.step_seconds = lambda: 0.5
    train.main([*request, "--stop_at_step=60"])
    state = json.loads((file := tmp_path / "checkpoints/step_00000060/state.json").read_text())
    assert state["progress"]["seconds_left"] == pytest.approx(60 - clock.now)
    if from_older_release:
        del state["progress"]["seconds_left"], state["progress"]["done"]
        state["progress"]["plan"] = {"max_steps": 115, "seconds": clock.now}
        file.write_text(json.dumps(state))
    clock.now += 10_000  # the time between the two commands does not count
    train.main(request)
    before, after = column(tmp_path, "lr")[59:61]
    assert after == pytest.approx(before, rel=0.1)
    assert clock.now - 10_000 == pytest.approx(60, rel=0.05)


def test_ranks_that_seldom_compare_clocks_keep_the_budget_and_a_smooth_schedule(tmp_path, data_dir, clock, monkeypatch):
    clock.step_seconds = lambda: 0.15
    monkeypatch.setattr(timekeeping, "world_size", lambda: 2)
    polls = []
    monkeypatch.setattr(timekeeping, "sum_over_ranks", lambda numbers: polls.append(1) or [2 * n for n in numbers])
    train.main(flags(**SMALL, data_dir=data_dir, budget_minutes=1, out_dir=tmp_path, eval_every=0))
    rates = torch.tensor(column(tmp_path, "lr"))
    assert clock.now == pytest.approx(60, rel=0.05)
    assert len(polls) < len(rates) / 5
    assert rates[-200:].diff().abs().max() < 0.02 * rates.max()


def test_a_planned_run_delivers_its_best(tmp_path, data_dir, clock, monkeypatch):
    monkeypatch.setattr(train, "lr_factor", lambda done, cfg: 1 if done * cfg.max_steps < cfg.max_steps - 2.5 else 300)
    train.main(flags(data_dir=data_dir, budget_minutes=0.4, device="cpu", out_dir=tmp_path, epochs=2))
    best = min(rows(tmp_path, "val_loss"), key=lambda row: row["val_loss"])["step"]
    assert json.loads((tmp_path / "final/run.json").read_text())["final_step"] == best < column(tmp_path, "step")[-1]
    final, kept = (
        load_file(tmp_path / f"{name}/model.safetensors") for name in ("final", f"checkpoints/step_{best:08}")
    )
    assert all(final[name].equal(kept[name]) for name in kept)


def test_with_a_base_only_the_steps_are_planned(tmp_path, data_dir, finished_run, clock):
    keys = dict(data_dir=data_dir, init_from=finished_run, seq_len=32, batch_size=4, compile=False, device="cpu")
    train.main(flags(**keys, budget_minutes=0.15, out_dir=tmp_path))
    assert read_given([str(tmp_path / "plan.py")]).keys() == {*keys, "out_dir", "max_steps", *INHERITED_KEYS}


def test_someone_elses_plan_py_is_left_alone(tmp_path, data_dir):
    (tmp_path / "plan.py").write_text("raise SystemExit('mine')\n")
    with pytest.raises(UserError, match="nanospark did not write it"):
        train.main(flags(data_dir=data_dir, params=50_000, out_dir=tmp_path))
    assert (tmp_path / "plan.py").read_text() == "raise SystemExit('mine')\n"


def test_a_dry_run_counts_the_epochs_of_the_corpus_that_was_given(tmp_path, capsys):
    corpus = write_jsonl(tmp_path / "own.jsonl", make_documents(600))
    paths, before = flags(corpus=corpus, data_dir=tmp_path / "data", out_dir=tmp_path / "out"), snapshot(tmp_path)
    train.main(["configs/spark_v4_fast.py", *paths, "--dry_run"])
    printed = capsys.readouterr()
    assert "may memorise it" in printed.err
    assert "693,000,000" not in printed.out
    assert "\ntime " in printed.out
    train.main([*paths, "--budget_minutes=5", "--dry_run"])
    assert "plan, for about" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_two_ranks_plan_raw_text_alike(tmp_path, corpus):
    paths = flags(corpus=corpus, data_dir=tmp_path / "data", out_dir=tmp_path / "out")
    done = run("train.py", *paths, "--budget_minutes=0.2", "--device=cpu", ranks=2)
    assert done.stderr.count("plan, for about") == 1
    assert (tmp_path / "out/final/model.safetensors").exists()
    cfg = load_config([str(tmp_path / "out/plan.py")])
    assert cfg.batch_size % 2 == 0
    assert cfg.vocab_size == meta_of(tmp_path / "data")["settings"]["vocab_size"] < 4096


def test_a_dry_run_for_other_hardware(capsys):
    hours = []
    for hardware in ("1xA100", "8xH100"):
        train.main(["configs/llama_1b.py", "--dry_run", f"--hardware={hardware}"])
        lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
        assert "an estimate, which assumes an MFU of" in lines["time"]
        hours.append(float(lines["time"].split()[1]))
    assert lines["device"] == "8 x H100, bf16, 80,000 MB"
    assert hours[0] / hours[1] == pytest.approx(8 * 989 / 312, rel=0.15)
    for command, message in ((["--dry_run", "--hardware=8xH9"], "one of T4"), (["--hardware=T4"], "leave it out")):
        with pytest.raises(UserError, match=message):
            train.main(command)


def test_a_stream_is_prepared_for_the_named_hardware_and_little_further(tmp_path, capsys):
    request = flags(corpus="owner/set", data_dir=tmp_path / "data", budget_minutes=60, hardware="8xH100")
    prepared = plan.with_data_plan(load_config(request), read_given(request)).max_tokens
    train.main([*request, "--dry_run"])
    read = int(capsys.readouterr().out.partition("\ntokens")[2].split()[0].replace(",", ""))
    assert 1e9 < read < prepared < 1.3 * read


def test_a_row_that_does_not_fit_turns_on_checkpointing_or_is_refused_before_preparing(tmp_path, monkeypatch, capsys):
    train.main(["configs/llama_1b.py", "--dry_run", "--hardware=4090"])
    assert "turning on activation_checkpointing" in capsys.readouterr().err
    monkeypatch.setattr("nanospark.training.estimates.total_memory", lambda *_: 16e9)
    with pytest.raises(UserError, match="per device for a single row"):
        train.main(["configs/llama_1b.py", *flags(corpus=__file__, data_dir=tmp_path / "data", out_dir=tmp_path)])
    assert not list(tmp_path.iterdir())
