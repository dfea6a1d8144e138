"""A CPU uses the precision and the matmul library that it measures as fastest, and a run keeps its precision."""

import json

import pytest
import torch
from helpers import assert_same_run, column, train_tiny

from config import Config
from nanospark.common.model_folder import checkpoints_in
from nanospark.devices import device

CPU = torch.device("cpu")
ZEN_5 = {"fp32": 120e9, "onednn": 375e9, "bf16": 750e9}
XEON_WITH_SLOW_BF16 = {"fp32": 280e9, "onednn": 260e9, "bf16": 170e9}
WIDE = {"dim": 128, "n_layers": 1, "optimizer": "muon", "muon_bf16": True, "max_steps": 4}


@pytest.fixture
def machine(monkeypatch, tmp_path_factory):
    """Call it with a CPU's speeds to move there."""

    def move_to(speeds):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setattr(device, "measure_matmul_speeds", lambda dim: speeds)

    return move_to


def precision_of(out_dir):
    return json.loads((checkpoints_in(out_dir)[0] / "state.json").read_text())["route"]["precision"]


@pytest.mark.parametrize(
    ("speeds", "settings", "expected"),
    [
        (ZEN_5, {}, ("bf16", True)),
        (ZEN_5, {"precision": "fp32"}, ("fp32", True)),
        (ZEN_5 | {"bf16": 500e9}, {}, ("fp32", True)),
        (XEON_WITH_SLOW_BF16, {"lora_rank": 4, "init_from": "base"}, ("fp32", False)),
        (XEON_WITH_SLOW_BF16, {"precision": "bf16"}, ("bf16", False)),
        ({"fp32": 100e9, "onednn": 125e9, "bf16": 145e9}, {}, ("fp32", False)),
        ({"fp32": 100e9}, {}, ("fp32", False)),
    ],
)
def test_only_a_wide_margin_decides_and_never_the_flag(machine, monkeypatch, speeds, settings, expected):
    machine(speeds)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    precision = device.choose_precision(Config(**settings), CPU, 256)
    with device.fastest_backends(CPU, 256):
        uses_onednn = torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    assert (precision, uses_onednn) == expected
    assert device.choose_precision(Config(), CPU, 32) == "fp32"


def test_the_first_measurement_stands_and_a_dry_run_stores_none(machine, monkeypatch):
    machine(XEON_WITH_SLOW_BF16)
    device.choose_precision(Config(dry_run=True), CPU, 256)
    monkeypatch.setattr(device, "measure_matmul_speeds", lambda dim: ZEN_5)
    assert device.choose_precision(Config(), CPU, 256) == "bf16"
    monkeypatch.setattr(device, "measure_matmul_speeds", lambda dim: XEON_WITH_SLOW_BF16)
    assert device.choose_precision(Config(), CPU, 256) == "bf16"


def test_onednn_is_a_candidate_only_where_it_keeps_fp32(monkeypatch):
    # fp32 holds 1 + 2**-12 exactly, and bf16 or TF32 would round it to 1.
    x = torch.full((256, 256), 1 + 2**-12)
    with device.onednn_matmuls():
        is_exact = torch.equal(x @ torch.eye(256), x)
    speeds = device.measure_matmul_speeds(128, rounds=1)
    assert speeds["fp32"] > 0
    assert ("onednn" in speeds) == (is_exact and "bf16" in speeds)
    real = torch.Tensor.__matmul__
    rounding = lambda a, b: real(a, b) if a.dtype != torch.float32 else real(a.bfloat16(), b.bfloat16()).float()  # noqa: E731
    monkeypatch.setattr(torch.Tensor, "__matmul__", rounding)
    assert "onednn" not in device.measure_matmul_speeds(128, rounds=1)


@pytest.mark.parametrize("speeds", [ZEN_5, ZEN_5 | {"bf16": 0}])
def test_a_run_says_its_precision_and_keeps_it_on_another_cpu(machine, tmp_path, data_dir, capsys, speeds):
    if not speeds["bf16"] and not device.onednn_keeps_fp32():
        pytest.skip("oneDNN rounds on this CPU")
    machine(speeds | {"onednn": speeds["onednn"] * device.onednn_keeps_fp32()})
    whole = train_tiny(data_dir, tmp_path / "whole", **WIDE)
    assert f"threads, {'bf16' if speeds['bf16'] else 'fp32 through oneDNN'}\n" in capsys.readouterr().err
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"
    parts = train_tiny(data_dir, tmp_path / "parts", stop_at_step=2, **WIDE)
    machine(XEON_WITH_SLOW_BF16)
    # The matmul library follows the new CPU, so the result agrees only up to rounding.
    assert_same_run(whole, train_tiny(data_dir, parts, **WIDE), 1e-4)
    assert precision_of(parts) == ("bf16" if speeds["bf16"] else "fp32")
    assert column(whole) == pytest.approx(column(train_tiny(data_dir, tmp_path / "plain", **WIDE)), abs=0.02)
    assert precision_of(train_tiny(data_dir, parts, **WIDE | {"precision": "fp32", "max_steps": 5})) == "fp32"


def test_a_checkpoint_that_records_no_precision_stays_in_fp32(machine, tmp_path, data_dir):
    machine(XEON_WITH_SLOW_BF16)
    state_file = checkpoints_in(train_tiny(data_dir, tmp_path, stop_at_step=1, **WIDE))[0] / "state.json"
    state_file.write_text(json.dumps({k: v for k, v in json.loads(state_file.read_text()).items() if k != "route"}))
    machine(ZEN_5)
    for stop in (2, 3):
        assert precision_of(train_tiny(data_dir, tmp_path, stop_at_step=stop, **WIDE)) == "fp32"
