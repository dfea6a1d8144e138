"""GPUs that torch can't use, or that we might take for another. A script stands in for nvidia-smi."""

import os
from types import SimpleNamespace

import pytest
import torch

from fused import has_grouped_kernel
from nanospark.common.errors import UserError
from nanospark.devices.device import choose_device, peak_flops

CUDA_13 = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def with_gpu(line, cuda="13.0", is_available=False, built=CUDA_13):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        for name, value in (
            ("is_available", is_available),
            ("get_arch_list", built),
            ("device_count", 1),
            ("set_device", None),
        ):
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: tuple(map(int, line.split()[-1].split("."))))

    return with_gpu


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("NVIDIA H100, 550.54.15, 9.0", {}),
        ("Tesla V100-SXM2-16GB, 580.65.06, 7.0", {"is_available": True}),
        ("NVIDIA B200, 580.65, 10.0", {"cuda": "12.6", "is_available": True, "built": ["sm_50", "sm_90"]}),
        ("NVIDIA L4, 580.65.06, 8.9", {"cuda": None}),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_command(machine, line, options):
    machine(line, **options)
    with pytest.raises(UserError, match=f"(?s){line}.*pytorch.org/get-started.*--device=cpu"):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"


def test_a_usable_a_hidden_and_an_absent_gpu_do_not(machine, monkeypatch):
    machine("NVIDIA L4, 580.65.06, 8.9", is_available=True)
    assert choose_device("auto").type == "cuda"
    machine("No devices were found")
    assert choose_device("auto").type == "cpu"
    machine("NVIDIA H100, 550.54.15, 9.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize("hip", [None, "6.4"])
def test_an_amd_gpu_with_capability_9_is_not_a_hopper(monkeypatch, hip):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    x = SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16, element_size=lambda: 2)
    assert has_grouped_kernel(x, 8, 64, 64) == (hip is None)


def test_a_peak_is_that_of_the_very_chip(monkeypatch):
    peaks = {
        "NVIDIA GeForce RTX 4090": 165e12,
        "NVIDIA GeForce RTX 4090 Laptop GPU": None,
        "NVIDIA GeForce RTX 5090 Laptop GPU": None,
        "NVIDIA GeForce RTX 3090": 71e12,
        "NVIDIA GeForce RTX 5090": 209.5e12,
        "NVIDIA A10G": 70e12,
        "NVIDIA GH200 480GB": 989e12,
        "AMD Instinct MI300X": 1307e12,
    }
    for name, peak in peaks.items():
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _, name=name: name)
        assert peak_flops(torch.device("cuda"), "bf16") == peak
