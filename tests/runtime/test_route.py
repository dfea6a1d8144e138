"""A CPU takes the route that it is measured to be fastest on, and a run keeps its route."""

import json

import pytest
import torch
from helpers import assert_same_run, column, train_tiny

from common.model_folder import checkpoints_in
from config import Config
from runtime import device as route

CPU = torch.device("cpu")
ZEN_5 = {"fp32": 120e9, "onednn": 375e9, "bf16": 750e9}
XEON_WITH_SLOW_BF16 = {"fp32": 280e9, "onednn": 260e9, "bf16": 170e9}
WIDE = {"dim": 128, "n_layers": 1, "optimizer": "muon", "muon_bf16": True, "max_steps": 4}


@pytest.fixture
def machine(monkeypatch, tmp_path_factory):
    """Call it with a CPU's rates to move there."""

    def move_to(rates):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setattr(route, "measure_matmul_speeds", lambda width: rates)

    return move_to


def route_of(out_dir):
    return route.Route(**json.loads((checkpoints_in(out_dir)[0] / "state.json").read_text())["route"])


@pytest.mark.parametrize(
    ("rates", "settings", "expected"),
    [
        (ZEN_5, {}, ("bf16", True, True)),
        (ZEN_5, {"precision": "fp32"}, ("fp32", False, True)),
        (ZEN_5 | {"bf16": 500e9}, {}, ("fp32", False, True)),
        (XEON_WITH_SLOW_BF16, {"lora_rank": 4, "init_from": "base"}, ("fp32", False, False)),
        (XEON_WITH_SLOW_BF16, {"precision": "bf16"}, ("bf16", False, False)),
        ({"fp32": 100e9, "onednn": 125e9, "bf16": 145e9}, {}, ("fp32", False, False)),
        ({"fp32": 100e9}, {}, ("fp32", False, False)),
    ],
)
def test_only_a_wide_margin_decides_and_never_the_flag(machine, monkeypatch, rates, settings, expected):
    machine(rates)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    chosen = route.choose_route(Config(**settings), CPU, 256)
    assert (chosen.precision, chosen.fast_bf16, chosen.onednn) == expected
    assert route.choose_route(Config(), CPU, 32).precision == "fp32"


def test_the_first_measurement_stands_and_a_dry_run_stores_none(machine, monkeypatch):
    machine(XEON_WITH_SLOW_BF16)
    route.choose_route(Config(dry_run=True), CPU, 256)
    monkeypatch.setattr(route, "measure_matmul_speeds", lambda width: ZEN_5)
    assert route.choose_route(Config(), CPU, 256).precision == "bf16"
    monkeypatch.setattr(route, "measure_matmul_speeds", lambda width: XEON_WITH_SLOW_BF16)
    assert route.choose_route(Config(), CPU, 256).precision == "bf16"


def test_onednn_is_a_route_only_where_it_keeps_fp32(monkeypatch):
    rates = route.measure_matmul_speeds(128, rounds=1)
    assert rates["fp32"] > 0 and ("onednn" not in rates or route.onednn_keeps_fp32())
    real = torch.Tensor.__matmul__
    rounding = lambda a, b: real(a, b) if a.dtype != torch.float32 else real(a.bfloat16(), b.bfloat16()).float()  # noqa: E731
    monkeypatch.setattr(torch.Tensor, "__matmul__", rounding)
    assert "onednn" not in route.measure_matmul_speeds(128, rounds=1)


@pytest.mark.parametrize("rates", [ZEN_5, ZEN_5 | {"bf16": 0}])
def test_a_run_says_its_route_and_keeps_it_on_another_cpu(machine, tmp_path, data_dir, capsys, rates):
    if not rates["bf16"] and not route.onednn_keeps_fp32():
        pytest.skip("oneDNN rounds on this CPU")
    machine(rates | {"onednn": rates["onednn"] * route.onednn_keeps_fp32()})
    whole = train_tiny(data_dir, tmp_path / "whole", **WIDE)
    assert f"threads, {'bf16' if rates['bf16'] else 'fp32 through oneDNN'}\n" in capsys.readouterr().err
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"
    parts = train_tiny(data_dir, tmp_path / "parts", stop_at_step=2, **WIDE)
    machine(XEON_WITH_SLOW_BF16)
    assert_same_run(whole, train_tiny(data_dir, parts, **WIDE))
    assert column(whole) == pytest.approx(column(train_tiny(data_dir, tmp_path / "plain", **WIDE)), abs=0.02)
    asked = route_of(train_tiny(data_dir, parts, **WIDE | {"precision": "fp32", "max_steps": 5}))
    assert (asked.precision, asked.fast_bf16) == ("fp32", False)


def test_a_checkpoint_without_a_route_goes_by_the_flags_for_good(machine, tmp_path, data_dir):
    machine(XEON_WITH_SLOW_BF16)
    state_file = checkpoints_in(train_tiny(data_dir, tmp_path, stop_at_step=1, **WIDE))[0] / "state.json"
    state_file.write_text(json.dumps({k: v for k, v in json.loads(state_file.read_text()).items() if k != "route"}))
    machine(ZEN_5)
    for stop in (2, 3):
        resumed = route_of(train_tiny(data_dir, tmp_path, stop_at_step=stop, **WIDE))
        assert resumed == route.Route("cpu", "auto", "fp32", torch.cpu._is_avx512_bf16_supported(), False, False)
