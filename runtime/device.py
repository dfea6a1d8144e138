"""What the device can do: its precision, its memory and its peak arithmetic."""

import ctypes
import hashlib
import os
import platform
import re
import resource
import sys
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
from runtime.xla import chip_name, library, n_chips

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Dense 16-bit TFLOP/s from the makers' data sheets. The first entry whose words are all in the name wins.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "T4": 65,
    "V100 SXM2": 125,
}
# By XLA's name for a chip: its bf16 TFLOP/s and its GB, from the maker's data sheets. A v3 counts as two chips.
TPUS = {
    "TPU v3": (61.5, 16),
    "TPU v4": (275, 32),
    "TPU v5litepod": (197, 16),
    "TPU v5p": (459, 95),
    "TPU v6e": (918, 32),
}


def choose_device(wanted: str, index: int = 0) -> torch.device:
    if wanted == "xla":
        return library().device()
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = next(name for name in available if available[name]) if wanted == "auto" else wanted
    if not available[kind]:
        raise UserError(f"torch finds no {kind} device here. Leave out --device, or install a build of torch for it.")
    if kind != "cuda":
        return torch.device(kind)
    if index >= torch.cuda.device_count():
        raise UserError(
            f"more processes were launched than the {torch.cuda.device_count()} GPUs here. Use --nproc_per_node=gpu."
        )
    torch.cuda.set_device(index)
    return torch.device(kind, index)


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)  # a T4 emulates it, slowly
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    return device.type == "xla" or bool(torch.cpu._is_avx512_bf16_supported())


def choose_precision(wanted: str, device: torch.device, frozen_base: bool = False) -> str:
    """By the device's flags alone."""
    if wanted != "auto":
        return wanted
    if device.type == "cpu":
        return "bf16" if frozen_base and has_native_bf16(device) else "fp32"
    return "bf16" if has_native_bf16(device) else "fp16"


def product_dtype(x: torch.Tensor) -> torch.dtype:
    """What autocast would multiply `x` in, for code that has to cast by itself."""
    autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def inference_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type != "cpu" and has_native_bf16(device) else torch.float32


def cpu_name() -> str:
    """With its flags, since a virtual machine may give several generations one name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    wanted = ("model", "flags", "Features", "CPU part")
    return " ".join(line.partition(":")[2].strip() for line in lines if line.startswith(wanted)) or platform.machine()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "xla":
        return f"XLA, {n_chips(device)} x {chip_name()}"
    return "MPS" if device.type == "mps" else f"CPU, {torch.get_num_threads()} threads"


def peak_flops(device: torch.device, precision: str) -> float | None:
    """None where we don't know it: no MFU is better than a wrong one."""
    words = set(device_name(device).replace("-", " ").split())
    known: list[float] = [tflops for name, tflops in PEAK_TFLOPS.items() if words >= set(name.split())]
    if device.type == "xla" and chip_name() in TPUS:
        known = [TPUS[chip_name()][0] * n_chips(device)]
    return known[0] * 1e12 if known and precision != "fp32" and "MIG" not in words else None


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type == "xla" and chip_name() != "CPU":  # under SPMD, XLA does not say
        return TPUS.get(chip_name(), (0, 16))[1] * 10**9
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // n_chips(device)


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage starts from the peak of the process that launched this one.
    found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return 1024 * (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def memory_use(device: torch.device) -> dict[str, float]:
    """In MB. On a CPU or a TPU it is the most that the whole process has had resident."""
    if device.type == "cuda":
        used = {
            "memory_allocated_mb": torch.cuda.memory_allocated(),
            "memory_reserved_mb": torch.cuda.memory_reserved(),
            "peak_memory_mb": torch.cuda.max_memory_allocated(),
        }
    elif device.type == "mps":
        reserved = torch.mps.driver_allocated_memory()
        used = {
            "memory_allocated_mb": torch.mps.current_allocated_memory(),
            "memory_reserved_mb": reserved,
            "peak_memory_mb": reserved,
        }
    else:
        used = {"peak_memory_mb": peak_resident_bytes()}
    return {name: round(size / 1e6, 1) for name, size in used.items()}


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and the next step then faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)  # never
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the most that it accepts


# A run's route: the precision and the library of its matrix products.
#
# A GPU's route follows from its kind. A CPU's flags don't tell: one with bf16 instructions may multiply twice as fast in
# fp32, and MKL may run at a third of oneDNN's speed. So a CPU is timed, once, and its rates are remembered.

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
    fastest = replace(by_flags, fast_paths=True)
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
        kept = replace(kept, fast_paths=True)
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
