"""What the device can do, and which precision and matmul library are fastest on it.

A GPU's model tells us that. A CPU's feature flags don't: one with bf16 instructions may be twice as fast in fp32, and
MKL may run at a third of oneDNN's speed. So we time a CPU's matmuls once, and cache the result.
"""

import ctypes
import functools
import hashlib
import importlib
import os
import platform
import re
import resource
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import Config
from nanospark.common.errors import UserError, first_line, say
from nanospark.common.storage import cache_folder, read_json, write_json
from nanospark.devices.busy_cpu import share_cpu_when_busy

# How many times faster a matmul must be before we switch. bf16 needs more, because it adds casts and rounding.
ONEDNN_MARGIN, BF16_MARGIN = 1.3, 1.5
TIMED_DIMS = (64, 128, 256, 512)  # a narrower model spends too little time in matmuls for the choice to matter
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Dense 16-bit TFLOP/s with fp32 sums, from the data sheets. The first entry whose words are all in the name wins.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "B200": 2250,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "MI300X": 1307,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "A10G": 70,
    "5090": 209.5,
    "4090": 165,
    "3090 Ti": 80,
    "3090": 71,
    "T4": 65,
    "V100 SXM2": 125,
}
SLOWER_VARIANTS = {"MIG", "Laptop", "D"}  # a slice of a GPU, or another chip under the same number
GPU_GIGABYTES = {"T4": 16, "L4": 24, "A10G": 24, "3090": 24, "4090": 24, "5090": 32, "A100": 80}  # for --hardware
GPU_GIGABYTES |= {"H100": 80, "GH200": 96, "H200": 141, "B200": 180, "MI300X": 192}
# By XLA's name for a chip: its bf16 TFLOP/s and its GB, from the maker's data sheets. A v3 counts as two chips.
TPUS = {
    "TPU v3": (61.5, 16),
    "TPU v4": (275, 32),
    "TPU v5litepod": (197, 16),
    "TPU v5p": (459, 95),
    "TPU v6e": (918, 32),
}


def choose_device(wanted: str) -> torch.device:
    """Under torchrun, each rank gets a GPU of its own."""
    if wanted == "xla":
        return xla().import_xla().device()
    check_nvidia_gpus(wanted)
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = next(name for name in available if available[name]) if wanted == "auto" else wanted
    if not available[kind]:
        raise UserError(f"torch finds no {kind} device here. Leave out --device, or install a build of torch for it.")
    if kind != "cuda":
        return torch.device(kind)
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"more processes were launched than the {torch.cuda.device_count()} GPUs here. Use --nproc_per_node=gpu."
        )
    torch.cuda.set_device(index)
    return torch.device(kind, index)


def check_nvidia_gpus(wanted: str) -> None:
    """Refuse to fall back to the CPU beside an NVIDIA GPU that this build of torch can't use."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if wanted not in ("auto", "cuda") or is_hidden or not shutil.which("nvidia-smi") or torch_has_kernels():
        return
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    if "No devices" in done.stdout or (done.returncode and not os.path.exists("/dev/nvidia0")):
        return  # the driver's tools are installed, but there is no GPU
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    gpu = (done.stdout or done.stderr).strip().partition("\n")[0]  # or why nvidia-smi failed
    raise UserError(
        f"torch {torch.__version__}, {build}, can't use this GPU (name, driver, compute capability: {gpu}).\n"
        "Install a build for it from https://pytorch.org/get-started/locally, or pass --device=cpu. "
        "CUDA_VISIBLE_DEVICES=-1 also hides the GPU."
    )


def torch_has_kernels() -> bool:
    """torch counts a GPU as available even if it was not compiled for that architecture."""
    with warnings.catch_warnings(action="ignore"):  # our message replaces torch's
        if not torch.cuda.is_available():
            return False
        built = torch.cuda.get_arch_list()  # such as sm_75, or compute_90 for PTX, which any later GPU can run too
        numbers = [int(re.sub(r"\D", "", arch)) for arch in built if not torch.version.hip] or [0, 999]
        newest = 999 if "compute" in "".join(built) else max(numbers) // 10
        found = (torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count()))
        return all(min(numbers) <= 10 * major + minor and major <= newest for major, minor in found)


def xla() -> Any:
    """xla.py, which is imported only for device=xla."""
    return importlib.import_module("nanospark.devices.xla")


def n_chips(device: torch.device) -> int:
    """How many chips this process drives: 1, except on XLA."""
    return xla().count_chips() if device.type == "xla" else 1


def to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy XLA tensors to the host, where using them compiles nothing. Other tensors are returned as they are."""
    on_xla = any(tensor.device.type == "xla" for tensor in tensors.values())
    return xla().to_host(tensors) if on_xla else tensors


def named_gpus(cfg: Config) -> tuple[int, str]:
    """The number and model of the GPUs that the hardware key names."""
    found = re.fullmatch(rf"(?:([1-9]\d{{0,3}})X)?({'|'.join(GPU_GIGABYTES)})", cfg.hardware.upper())
    if not found:
        raise UserError(f"hardware must be like 8xH100, with one of {', '.join(GPU_GIGABYTES)}, not {cfg.hardware!r}.")
    if cfg.precision == "fp32" or cfg.device not in ("auto", "cuda"):
        raise UserError("hardware describes GPUs that train in 16 bits. Pass --precision=auto and --device=auto.")
    return int(found[1] or 1), found[2]


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)  # a T4 emulates it, slowly
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    return device.type == "xla" or bool(torch.cpu._is_avx512_bf16_supported())


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")


def inference_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type != "cpu" and has_native_bf16(device) else torch.float32


def rows_per_batch(width: int, device: torch.device) -> int:
    """For inference. A CPU is fastest while the activations fit its cache."""
    return max(1, (1024 if device.type == "cpu" else 16_384) // width)


def cpu_name() -> str:
    """Includes the feature flags, because a virtual machine may report one name for several generations of CPU."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    wanted = ("model", "flags", "Features", "CPU part")
    return " ".join(line.partition(":")[2].strip() for line in lines if line.startswith(wanted)) or platform.machine()


def hardware_name(device: torch.device) -> str:
    """For a report: `device_name`, and the CPU's model, which also sets the pace of a small step on a GPU."""
    if sys.platform == "darwin":
        model = subprocess.run(["sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True).stdout
    else:
        model = "".join(re.findall(r"model name\s*:(.*)", Path("/proc/cpuinfo").read_text())[:1])
    return f"{device_name(device)} ({model.strip() or platform.machine()})"


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "xla":
        return f"XLA, {n_chips(device)} x {xla().chip_name()}"
    return "MPS" if device.type == "mps" else f"CPU, {torch.get_num_threads()} threads"


def peak_flops(device: torch.device, precision: str) -> float | None:
    """None for a device that we don't know, since a wrong MFU is worse than none."""
    words = set(device_name(device).replace("-", " ").split())
    known: list[float] = [tflops for name, tflops in PEAK_TFLOPS.items() if words >= set(name.split())]
    if device.type == "xla" and xla().chip_name() in TPUS:
        known = [TPUS[xla().chip_name()][0] * n_chips(device)]
    return known[0] * 1e12 if known and precision != "fp32" and not words & SLOWER_VARIANTS else None


def total_memory(cfg: Config, device: torch.device) -> int:
    if cfg.device_memory:
        return cfg.device_memory
    if cfg.hardware:
        return GPU_GIGABYTES[named_gpus(cfg)[1]] * 10**9
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type == "xla" and xla().chip_name() != "CPU":  # under SPMD, XLA does not say
        return TPUS.get(xla().chip_name(), (0, 16))[1] * 10**9
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // n_chips(device)


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage starts from the peak of the process that launched this one.
    found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return 1024 * (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def memory_use(device: torch.device) -> dict[str, float]:
    """In MB. On a CPU or a TPU it is the peak resident memory of the whole process."""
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
    """Stop glibc from returning freed blocks to the OS, or every step pays page faults to get them back."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)  # never
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the largest value that glibc accepts


def synchronize(device: torch.device) -> None:
    if device.type == "xla":
        xla().wait()
    else:
        torch.accelerator.synchronize()


def launch_if_lazy(device: torch.device) -> None:
    """XLA records operations, and runs none until it is told to. Other devices have started them already."""
    if device.type == "xla":
        xla().launch()


def compile_or_eager(function: Callable[..., Any], **options: Any) -> Any:
    """torch.compile(function). If compiling fails, now or for a later shape, we warn and continue in eager mode."""
    from torch._dynamo.exc import TorchDynamoException

    compiled = torch.compile(function, **options)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return compiled(*args, **kwargs)
        except TorchDynamoException as error:
            reason = first_line(getattr(error, "inner_exception", error))[:120]
        say(f"warning: torch.compile does not work here, so this run is eager and slower ({reason})")
        torch.compiler.set_stance("force_eager")
        return compiled(*args, **kwargs)

    return call


def choose_precision(cfg: Config, device: torch.device, dim: int, resumed: dict[str, Any] | None = None) -> str:
    """The dtype of a run's matmuls. `resumed` is the state.json of the checkpoint that it starts from, if any."""
    if cfg.precision != "auto":
        return cfg.precision
    if cfg.hardware:
        return "fp16" if named_gpus(cfg)[1] == "T4" else "bf16"
    if device.type != "cpu":
        return "bf16" if has_native_bf16(device) and not cfg.lacks_bf16 else "fp16"
    if resumed is not None and "route" not in resumed:  # older checkpoints don't record it, and followed this rule
        return "bf16" if cfg.lora_rank and has_native_bf16(device) else "fp32"
    speeds = cached_matmul_speeds(dim, save=not cfg.dry_run)
    fp32_speed = speeds.get("onednn" if onednn_is_faster(speeds) else "fp32", 0)
    fastest = "bf16" if speeds.get("bf16", 0) > BF16_MARGIN * fp32_speed else "fp32"
    if not resumed or (resumed["route"]["device"], resumed["route"]["asked"]) != ("cpu", "auto"):
        return fastest
    kept = resumed["route"]["precision"]
    if kept != fastest:
        say(f"this run keeps {kept}, though --precision={fastest} is faster on this CPU")
    return str(kept)


def describe_precision(precision: str) -> str:
    uses_onednn = torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
    return "fp32 through oneDNN" if uses_onednn and precision == "fp32" else precision


def matmul_flops(cfg: Config, device: torch.device) -> float:
    """One rank's FLOP/s in a large matmul: from the data sheet if we know the device, and otherwise measured."""
    if cfg.hardware:
        return (cfg.peak_tflops or PEAK_TFLOPS[named_gpus(cfg)[1]]) * 1e12
    if device.type == "cpu":
        speeds = cached_matmul_speeds(512, save=not cfg.dry_run)
        return max(speeds.values()) if cfg.precision == "auto" else speeds.get(cfg.precision, speeds["fp32"])
    precision = choose_precision(cfg, device, dim=0)
    return (
        (cfg.peak_tflops or 0) * 1e12 or peak_flops(device, precision) or time_matmul(4096, DTYPES[precision], device)
    )


@functools.cache
def time_matmul(size: int, dtype: torch.dtype, device: torch.device, rounds: int = 4) -> float:
    """The best FLOP/s of a square matmul."""
    x, seconds = torch.randn(size, size).to(device, dtype), []
    for _ in range(rounds):
        started = time.perf_counter()
        (x @ x)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def onednn_is_faster(speeds: dict[str, float]) -> bool:
    return speeds.get("onednn", 0) > ONEDNN_MARGIN * speeds.get("fp32", 0)


@contextmanager
def temporarily(owner: Any, name: str, value: Any, enabled: bool = True) -> Iterator[None]:
    """Change one of torch's global settings, and restore it afterwards."""
    if not enabled:
        yield
        return
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def onednn_matmuls(enabled: bool = True) -> AbstractContextManager[None]:
    """torch gives fp32 matmuls to oneDNN only if it may round them to bf16. On most CPUs, oneDNN then doesn't."""
    return temporarily(torch.backends.mkldnn.matmul, "fp32_precision", "bf16", enabled)  # type: ignore[attr-defined]


def onednn_keeps_fp32() -> bool:
    """False on a CPU with AMX, for example."""
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    with onednn_matmuls():
        return bool(torch.dist(x @ x, (x.double() @ x.double()).float()) < 1e-5 * (x @ x).norm())


@contextmanager
def without_cudnn_attention(enabled: bool = True) -> Iterator[None]:
    """cuDNN's attention takes tens of milliseconds to plan each new length, so avoid it where lengths vary."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(before and not enabled)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


@contextmanager
def fastest_backends(device: torch.device, dim: int, lengths_vary: bool = True) -> Iterator[None]:
    """Choose the libraries for matmuls and attention. The precision stays, so a score does not depend on the CPU."""
    use_onednn = device.type == "cpu" and onednn_is_faster(cached_matmul_speeds(dim))
    with without_cudnn_attention(lengths_vary), onednn_matmuls(use_onednn):
        yield


@contextmanager
def training_backends(cfg: Config, device: torch.device, lengths_vary: bool) -> Iterator[None]:
    """All of torch's global settings that a training run changes."""
    if device.type == "xla":
        xla().set_precision(cfg.precision)
    if device.type != "cuda":
        keep_freed_memory()
    autograd, compile_early = torch._functorch.config, "force_non_lazy_backward_lowering"
    with (
        fastest_backends(device, cfg.model_config.dim, lengths_vary),
        # At such lengths, the backward pass of cuDNN's masked attention can give NaN on an H100, from torch 2.11 on.
        without_cudnn_attention(cfg.seq_len % 128 == 64),
        share_cpu_when_busy(device.type == "cpu"),
        torch.compiler.set_stance("default"),  # a failure to compile changes the stance, and this restores it
        # Compile the backward pass together with the forward pass, where we can catch a failure. Not in torch 2.9.
        temporarily(autograd, compile_early, True, hasattr(autograd, compile_early)),
        # We call backward outside autocast. The compiler assumes the opposite, and would run fp32 parts in 16 bits.
        temporarily(autograd, "backward_pass_autocast", "off"),
        # We compile block by block, so DDP already overlaps with them. This option would cut each block in two.
        temporarily(torch._dynamo.config, "optimize_ddp", False),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # what we leave in fp32 is meant to be exact
        yield


def measure_matmul_speeds(dim: int, rounds: int = 12) -> dict[str, float]:
    """This CPU's FLOP/s on a linear layer and its two gradients: in fp32, in fp32 through oneDNN, and in bf16."""
    dtypes = {"fp32": torch.float32}
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():  # or bf16 takes minutes
        dtypes |= {"bf16": torch.bfloat16} | ({"onednn": torch.float32} if onednn_keeps_fp32() else {})
    speeds, n_tokens = dict.fromkeys(dtypes, 0.0), 1024
    for name in [*dtypes] * rounds:  # in alternation, keeping the best of each
        sizes = ((n_tokens, dim), (2 * dim, dim), (n_tokens, 2 * dim))
        x, weight, grad = (torch.ones(size, dtype=dtypes[name]) for size in sizes)
        with onednn_matmuls(name == "onednn"):
            started = time.perf_counter()
            _ = x @ weight.T, grad @ weight, grad.T @ x
            speeds[name] = max(speeds[name], 6 * n_tokens * weight.numel() / (time.perf_counter() - started))
    return speeds


def cached_matmul_speeds(dim: int, save: bool = True) -> dict[str, float]:
    """The first measurement is cached on disk, so that a noisy machine makes the same choice every time."""
    dim = max((timed for timed in TIMED_DIMS if timed <= dim), default=0)
    if not dim:
        return {}
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("MKL_", "ONEDNN_", "DNNL_")))
    machine = f"{cpu_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}, width {dim}, {variables}"
    cache = cache_folder()
    file = cache / f"rates_{hashlib.sha256(machine.encode()).hexdigest()[:16]}.json"
    with suppress(OSError, UserError, KeyError):
        return dict(read_json(file)["rates"])
    speeds = measure_matmul_speeds(dim)
    if save and cache.is_absolute():  # the path stays relative for a user who has no home folder
        with suppress(OSError):  # with a read-only home, we just measure again next time
            cache.mkdir(parents=True, exist_ok=True)
            write_json(file, {"machine": machine, "rates": speeds})
    return speeds
