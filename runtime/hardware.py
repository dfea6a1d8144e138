"""What the device can do: its precision, its memory and its peak arithmetic."""

import ctypes
import os
import platform
import re
import resource
import sys
from pathlib import Path

import torch

from common.errors import UserError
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
    """By the device's flags alone. A new run on a CPU measures instead: see route.py."""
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
