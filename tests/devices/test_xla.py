"""`make test-xla` runs these on four of XLA's CPU devices. Anywhere else, only the refusals run."""

import json
import os
import shutil
import sys

import pytest
import torch
from denoisers import OBJECTIVES, config_of
from helpers import ROOT, TINY, assert_same_run, column, flags, tiny_flags, train_tiny

import bench
import train
from benchmarks.tpu import CASES, STEPS, TOY, compare
from nanospark.common.errors import UserError
from nanospark.common.storage import remove_folder
from nanospark.devices import xla
from optim import Optimizer

on_xla = pytest.mark.skipif(os.environ.get("PJRT_DEVICE") != "CPU", reason="see make test-xla")
if os.environ.get("PJRT_DEVICE") == "CPU":
    xla.import_xla()  # autograd lists its devices once, at the first backward pass
SMALL = [*TOY, *STEPS, "--n_layers=1"]


@on_xla
@pytest.mark.parametrize(
    ("case", "precision"),
    [*((case, "fp32") for case in CASES if case not in OBJECTIVES), ("experts with a capacity", "bf16")],
)
def test_a_decoder_equals_the_cpus_and_never_recompiles_falls_back_or_waits(data_dir, tmp_path, case, precision):
    report = compare([*SMALL, f"--data_dir={data_dir}", *CASES[case]], precision, tmp_path)
    assert report.passes(precision), report


@on_xla
@pytest.mark.parametrize(
    ("objective", "precision"), [("bert", "fp32"), ("t5", "fp32"), *((o, "bf16") for o in OBJECTIVES)]
)
def test_a_denoiser_does_too(folders, tmp_path, objective, precision):
    settings = dict(data_dir=folders / objective, fsdp=objective in ("albert", "electra", "ul2"))
    if precision == "bf16":
        settings |= dict(micro_batch_size=1, optimizer="adamw" if OBJECTIVES.index(objective) % 2 else "muon")
    report = compare([config_of(objective), *SMALL, *flags(**settings)], precision, tmp_path)
    assert report.passes(precision), report


@on_xla
def test_the_counters_notice_each_fault(data_dir, tmp_path, monkeypatch):
    step, sizes = Optimizer.step, iter(range(2, 100))

    def careless(self):
        step(self)
        (torch.ones(next(sizes), device=next(iter(self.names)).device) * 2).sum().item()

    monkeypatch.setattr(Optimizer, "step", careless)
    report = compare([*SMALL, f"--data_dir={data_dir}", "--max_steps=9"], "fp32", tmp_path)
    assert report.late_compilations
    assert report.fallbacks
    assert report.waits


@on_xla
def test_a_run_moves_between_the_cpu_and_xla_and_resumes_exactly(data_dir, tmp_path, monkeypatch):
    settings, chips = dict(optimizer="muon", precision="fp32", max_steps=9, n_layers=1), dict(device="xla", fsdp=True)
    for place, stop in (({}, 3), (chips, 6), ({}, None)):
        train_tiny(data_dir, tmp_path / "moved", **settings, **place, stop_at_step=stop)
    assert_same_run(tmp_path / "moved", train_tiny(data_dir, tmp_path / "cpu", **settings), 1e-3)

    layouts, step = [], Optimizer.step

    def watched(self):
        tensors = [tensor for tensor in (*self.names, *self.state_dict().values()) if tensor.ndim > 1]
        layouts.extend(map(xla.import_xla()._XLAC._get_xla_sharding_spec, tensors))
        step(self)

    monkeypatch.setattr(Optimizer, "step", watched)
    for stop in (4, None):
        train_tiny(data_dir, tmp_path / "halves", **settings, **chips, stop_at_step=stop)
    assert_same_run(tmp_path / "halves", train_tiny(data_dir, tmp_path / "whole", **settings, **chips))
    assert set(layouts) == {"{devices=[4,1]0,1,2,3}"}


@on_xla
def test_fsdp_keeps_each_blocks_input_split_by_rows(data_dir, tmp_path, monkeypatch):
    graphs, step = [], Optimizer.step

    def watched(self):
        graphs.append(xla.import_xla()._XLAC._get_xla_tensors_hlo([weight.grad for weight in self.names]))
        step(self)

    monkeypatch.setattr(xla, "launch", lambda: None if not graphs else xla.import_xla().sync())
    monkeypatch.setattr(Optimizer, "step", watched)
    train_tiny(data_dir, tmp_path, device="xla", fsdp=True, max_steps=1)
    marked = [line for line in graphs[0].splitlines() if "f32[4,32,32]" in line and "devices=[4,1,1]" in line]
    assert len(marked) >= 4  # the inputs of two blocks, and their gradients


@on_xla
def test_each_chip_gets_its_own_rows():
    rows = xla.shard_batch({"inputs": torch.arange(16).view(8, 2)})["inputs"]
    parts = xla.import_xla().distributed.spmd.XLAShardedTensor(rows).local_shards
    assert [part.data[:, 0].tolist() for part in parts] == [[0, 2], [4, 6], [8, 10], [12, 14]]


@on_xla
def test_a_released_checkpoint_of_fsdp_resumes(tmp_path):
    v1 = shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1")
    again = shutil.copytree(v1 / "sharded_moe", v1 / "again")
    remove_folder(again / "final")
    shape = dict(dim=8, ffn_dim=8, n_layers=1, n_heads=2, seq_len=8, n_experts=2)
    train_tiny(
        v1 / "data", again, **shape, max_steps=4, lr=0.01, optimizer="muon", device="xla", precision="fp32", fsdp=True
    )
    assert_same_run(again, v1 / "sharded_moe", 1e-3)


@on_xla
def test_fine_tuning_a_dry_run_and_bench(data_dir, finished_run, tmp_path, capsys):
    tuned = train_tiny(
        data_dir, tmp_path / "tuned", init_from=finished_run, max_steps=2, fsdp=True, device="xla", sample_tokens=2
    )
    assert column(tuned, "val_loss")[0] == pytest.approx(column(finished_run, "val_loss")[-1], abs=0.02)
    train.main(tiny_flags(data_dir, tmp_path / "dry", device="xla", dry_run=True, peak_tflops=1))
    assert "XLA, 4 x CPU, bf16" in capsys.readouterr().out
    bench.main([*TOY, "--device=xla", "--vocab_size=256", "--steps=2"])
    assert '"device": "XLA, 4 x CPU"' in capsys.readouterr().out


@on_xla
def test_the_notebook_trains_on_it(corpus, tmp_path, monkeypatch, capsys):
    code = {
        cell["id"]: "".join(cell["source"]) for cell in json.loads((ROOT / "docs/spark_v4.ipynb").read_text())["cells"]
    }
    monkeypatch.chdir(ROOT)
    exec(code["settings"], names := {})
    toy = {key: value for key, value in TINY.items() if key != "device"} | {"n_layers": 1}
    names |= dict(ON_TPU=True, HOME=tmp_path, FLAGS=flags(**toy, corpus=corpus, vocab_size=300))
    exec(code["train"], names)
    assert "XLA, 4 x CPU" in capsys.readouterr().out
    assert (tmp_path / "out/final").is_dir()


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 2, "init_from": "base"},
        {"activation_checkpointing": True},
        {"adaptive_capacity": True, "capacity_factor": 1, "n_experts": 2},
        {"budget_minutes": 1},
        {"precision": "fp16"},
        {"pack": False, "pad_multiple": 8},
    ],
)
def test_what_does_not_run_is_refused_by_name(data_dir, tmp_path, settings):
    with pytest.raises(UserError, match="device=xla") as refusal:
        train.main(tiny_flags(data_dir, tmp_path / "run", device="xla", max_steps=0, **settings))
    assert next(iter(settings)) in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_torchrun_and_a_missing_library_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(UserError, match="needs torch_xla"):
        xla.import_xla.__wrapped__()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="not torchrun"):
        xla.import_xla.__wrapped__()
