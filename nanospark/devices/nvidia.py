"""Refuse to use the CPU beside an NVIDIA GPU that this build of torch can't use, and say which build can."""

import os
import re
import shutil
import subprocess
import sys
import warnings

import torch

from nanospark.common.errors import UserError

QUERY = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]


def check_nvidia_gpus(wanted: str) -> None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if wanted not in ("auto", "cuda") or is_hidden or not shutil.which(QUERY[0]) or torch_has_kernels():
        return
    done = subprocess.run(QUERY, capture_output=True, text=True, check=False)
    if "No devices" in done.stdout or (done.returncode and not os.path.exists("/dev/nvidia0")):
        return  # the driver's tools are installed, but there is no GPU
    on_cpu = "To use the CPU instead, pass --device=cpu, or set CUDA_VISIBLE_DEVICES=-1."
    try:
        gpus = [line.rsplit(", ", 2) for line in done.stdout.splitlines()]
        capability, driver, name = min(
            (float(capability), int(version.split(".")[0]), name) for name, version, capability in gpus
        )
    except ValueError:
        raise UserError(
            f"torch can't use this machine's GPU, and nvidia-smi fails: repair the driver. {on_cpu}"
        ) from None
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    raise UserError(
        f"torch {torch.__version__}, {build}, can't use this {name} with driver {driver}. {on_cpu}\n"
        + remedy(capability, driver)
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


def remedy(capability: float, driver: int) -> str:
    """CUDA 13 needs driver 580, and CUDA 12 needs 525. torch's CUDA 12.6 build covers compute capability 5 to 9."""
    if driver < 525 or capability < 5:
        return "torch needs driver 525 or later, and a GPU of compute capability 5.0 or more."
    cuda = "130" if driver >= 580 and capability >= 7.5 else "126" if capability < 10 else "129"
    if cuda == "130" and (torch.version.cuda or "").startswith("13"):
        return "This build should fit. Check CUDA_VISIBLE_DEVICES, and that a container was started with its GPUs."
    install = f"{sys.executable} -m pip install --force-reinstall torch=={torch.__version__.partition('+')[0]}"
    return f"To get a build that can, run: {install} --index-url https://download.pytorch.org/whl/cu{cuda}"
