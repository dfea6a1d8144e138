"""A run's route: the precision and the library of its matrix products.

A GPU's route follows from its kind. A CPU's flags don't tell: one with bf16 instructions may multiply twice as fast in
fp32, and MKL may run at a third of oneDNN's speed. So a CPU is timed, once, and its rates are remembered.
"""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from common.errors import UserError, say
from common.storage import read_json, write_json
from config import Config
from runtime.hardware import DTYPES, choose_precision, cpu_name, has_native_bf16

# How much faster a product must be before a route is taken. Casts and rounding make bf16 the dearer one.
ONEDNN_MARGIN, BF16_MARGIN = 1.3, 1.5
TIMED_WIDTHS = (128, 256, 512)  # a narrower model spends too little of a step in products for any route to matter


@dataclass(frozen=True)
class Route:
    device: str  # its type
    asked: str  # the `precision` key that it was chosen under
    precision: str
    fast_bf16: bool  # whether Muon may use it
    onednn: bool = False  # for a CPU's fp32 products, in place of torch's BLAS
    fast_paths: bool = False

    def __str__(self) -> str:
        return self.precision + " through oneDNN" * (self.onednn and self.precision == "fp32")


def route_by_flags(cfg: Config, device: torch.device) -> Route:
    """What the device says of itself. A checkpoint that records no route was trained on this one."""
    precision = choose_precision(cfg.precision, device, frozen_base=cfg.lora_rank > 0)
    return Route(device.type, cfg.precision, precision, device.type != "meta" and has_native_bf16(device))


def choose_route(cfg: Config, device: torch.device, width: int, checkpoint: dict[str, Any] | None = None) -> Route:
    """For a model of that width. With the state.json of a `checkpoint`, the run keeps the route that it has."""
    by_flags = route_by_flags(cfg, device)
    if checkpoint is not None and "route" not in checkpoint:
        return by_flags
    fastest = replace(by_flags, fast_paths=cfg.fast_paths)
    if device.type == "cpu":
        rates = remembered_rates(width, remember=not cfg.dry_run)
        fastest = replace(fastest, onednn=onednn_wins(rates), fast_bf16=bf16_wins(rates))
        if cfg.precision == "auto":
            fastest = replace(fastest, precision="bf16" if fastest.fast_bf16 else "fp32")
    if cfg.precision == "fp32":
        fastest = replace(fastest, fast_bf16=False)
    if checkpoint is None:
        return fastest

    kept = Route(**checkpoint["route"])
    if "fast_paths" in cfg.given:
        kept = replace(kept, fast_paths=cfg.fast_paths)
    if device.type != "cpu" or (kept.device, kept.asked) != ("cpu", cfg.precision):
        return replace(fastest, fast_paths=kept.fast_paths)
    if kept.precision != fastest.precision:
        say(f"this run keeps {kept.precision}, though --precision={fastest.precision} is faster on this CPU")
    return replace(kept, onednn=kept.onednn and onednn_keeps_fp32())


def onednn_wins(rates: dict[str, float]) -> bool:
    return rates.get("onednn", 0) > ONEDNN_MARGIN * rates.get("fp32", 0)


def bf16_wins(rates: dict[str, float]) -> bool:
    return rates.get("bf16", 0) > BF16_MARGIN * rates.get("onednn" if onednn_wins(rates) else "fp32", 0)


@contextmanager
def switched(owner: Any, name: str, value: Any, enabled: bool = True) -> Iterator[None]:
    """Change a setting of the whole process for a while."""
    before = getattr(owner, name) if enabled else None
    if enabled:
        setattr(owner, name, value)
    try:
        yield
    finally:
        if enabled:
            setattr(owner, name, before)


@contextmanager
def onednn_products(enabled: bool = True) -> Iterator[None]:
    """torch hands fp32 products to oneDNN only with leave to round them, which oneDNN uses on few CPUs."""
    with switched(torch.backends.mkldnn.matmul, "fp32_precision", "bf16", enabled):  # type: ignore[attr-defined]
        yield


def onednn_keeps_fp32() -> bool:
    """False on a CPU with AMX, for one."""
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    with onednn_products():
        return bool(torch.dist(x @ x, (x.double() @ x.double()).float()) < 1e-5 * (x @ x).norm())


@contextmanager
def varying_lengths(enabled: bool = True) -> Iterator[None]:
    """cuDNN's attention plans for tens of milliseconds at each new length, so the other fused kernels serve."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(before and not enabled)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


@contextmanager
def scoring_route(device: torch.device, width: int) -> Iterator[None]:
    """The faster library, but never another precision: a score should not depend on the CPU that gave it."""
    with varying_lengths(), onednn_products(device.type == "cpu" and onednn_wins(remembered_rates(width))):
        yield


def measure_rates(width: int, rounds: int = 12) -> dict[str, float]:
    """FLOP/s of a projection and its two gradients on each of this CPU's routes: in turns, and the best of each."""
    routes = {"fp32": "fp32"}
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():  # or it takes minutes
        routes |= {"bf16": "bf16"} | ({"onednn": "fp32"} if onednn_keeps_fp32() else {})
    rates, n_tokens = dict.fromkeys(routes, 0.0), 1024
    for name in [*routes] * rounds:
        sizes = ((n_tokens, width), (2 * width, width), (n_tokens, 2 * width))
        x, weight, grad = (torch.ones(size, dtype=DTYPES[routes[name]]) for size in sizes)
        with onednn_products(name == "onednn"):
            started = time.perf_counter()
            _ = x @ weight.T, grad @ weight, grad.T @ x
            rates[name] = max(rates[name], 6 * n_tokens * weight.numel() / (time.perf_counter() - started))
    return rates


def remembered_rates(width: int, remember: bool = True) -> dict[str, float]:
    """The first measurement stands, so that a noisy machine chooses alike each time."""
    if not (width := max((timed for timed in TIMED_WIDTHS if timed <= width), default=0)):
        return {}
    switches = sorted(item for item in os.environ.items() if item[0].startswith(("MKL_", "ONEDNN_", "DNNL_")))
    machine = f"{cpu_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}, width {width}, {switches}"
    cache = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "nanospark"
    file = cache / f"rates_{hashlib.sha256(machine.encode()).hexdigest()[:16]}.json"
    with suppress(OSError, UserError, KeyError):
        return dict(read_json(file)["rates"])
    rates = measure_rates(width)
    if remember and cache.is_absolute():  # which it is not for a user who has no home
        with suppress(OSError):  # a home that is read-only costs only the measurement
            cache.mkdir(parents=True, exist_ok=True)
            write_json(file, {"machine": machine, "rates": rates})
    return rates
