"""`python -m benchmarks.gpu` must notice a wrong kernel, and time the other trainers fairly."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import rows, tiny_flags

from benchmarks import gpu, peer_trainer, throughput
from benchmarks.common import Timing
from config import load_config
from fused import PrecomputedGradients

SDPA, GROUPED_MM, LOSS_BACKWARD = F.scaled_dot_product_attention, torch._grouped_mm, PrecomputedGradients.backward


def expert_gradients(change):
    return lambda a, b, offs: change(out) if (out := GROUPED_MM(a, b, offs=offs)).ndim == 3 else out


def halved_loss_gradient(ctx, scale):
    return LOSS_BACKWARD(ctx, scale / 2)


def first_key_head_only(queries, keys, values, *rest, **options):
    return SDPA(queries, keys[:, :1].expand_as(keys), values, *rest, **options)


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    return {
        check[0].removeprefix("Gradients: "): check for check in gpu.gradient_checks(tmp_path_factory.mktemp("gpu"))
    }


@pytest.mark.parametrize(
    ("check", "owner", "name", "broken"),
    [
        (
            "16 bits, grouped queries, accumulated",
            F,
            "scaled_dot_product_attention",
            lambda *x, is_causal, **k: SDPA(*x, **k),
        ),
        ("16 bits, pack=False", F, "scaled_dot_product_attention", first_key_head_only),
        ("experts in 16 bits", torch, "_grouped_mm", expert_gradients(torch.zeros_like)),
        ("experts in 16 bits", torch, "_grouped_mm", expert_gradients(lambda out: torch.randn_like(out) * out.std())),
        ("fp16 with the scaler", PrecomputedGradients, "backward", halved_loss_gradient),
    ],
    ids=["not causal", "wrong key head", "zero expert gradients", "random expert gradients", "loss"],
)
def test_a_broken_kernel_fails_its_check(checks, monkeypatch, check, owner, name, broken):
    monkeypatch.setattr("fused.BLOCKWISE_LENGTHS", ())  # so that a CPU calls the kernel that a GPU does
    monkeypatch.setattr(owner, name, broken)
    monkeypatch.setattr("nanospark.objectives.causal.check_is_causal", lambda config: None)  # it runs on the CPU
    _, error, limit, result, _ = gpu.outcome(*checks[check])
    assert result == "FAILED"
    assert float(error) > float(limit)


def test_a_check_that_crashes_gets_its_row():
    row = gpu.outcome("Some check", lambda: sys.exit("train.py failed:\nCUDA error: a | b"), 0.1)
    assert row == ["Some check", "", "0.1", "FAILED", "CUDA error: a / b"]


def test_the_trainer_gets_one_gpu_and_its_real_batch_is_counted(data_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    cfg = load_config(tiny_flags(data_dir, tmp_path, max_steps=2, eval_every=0, precision="fp32"))
    peer_trainer.main(cfg)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2"
    assert rows(tmp_path, "tokens")[0]["tokens"] == 4 * 32
    on_two_gpus = SimpleNamespace(train_batch_size=8, gradient_accumulation_steps=1)
    peer_trainer.Recorder(cfg, None).on_step_end(on_two_gpus, SimpleNamespace(global_step=1), None)
    assert rows(tmp_path, "tokens")[0]["tokens"] == 8 * 32


def test_a_peer_gets_a_micro_batch_that_fits(monkeypatch, tmp_path):
    def on_a_t4(command, *_):
        return Timing(1, 1) if int(command[-1].split("=")[1]) <= 64 else sys.exit("CUDA out of memory")

    monkeypatch.setattr(throughput, "timed_run", on_a_t4)
    assert throughput.timed_fitting([], 256, tmp_path, 1, 1)[0] == 64
