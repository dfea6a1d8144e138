"""Read and write safetensors files."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nanospark.common.errors import UserError, first_line

NamedTensors = Iterable[tuple[str, Tensor]]
DTYPES = ("F64", "F32", "F16", "BF16", "BOOL", "I64")


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {first_line(error)}") from None


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    with open_tensors(path) as file:
        names = file.keys()
    for name in names:
        with open_tensors(path) as file:  # mmap it again each time, or its pages would pile up in resident memory
            yield name, file.get_tensor(name)


def read_headers(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Like `read_tensors`, but only names and shapes, as tensors on the meta device."""
    with open_tensors(path) as file:
        for name in file.keys():  # noqa: SIM118
            if (dtype := (header := file.get_slice(name)).get_dtype()) not in DTYPES:
                raise UserError(f"{path} stores {name} as {dtype}. Use the unquantised model, in 16 or 32 bits.")
            yield name, torch.empty(header.get_shape(), device="meta")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file readable only by its owner
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(on_cpu, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(errno.ENOSPC if "No space" in str(error) else errno.EIO, first_line(error), str(path)) from None
    path.chmod(mode)
