"""--device=xla: one process drives every chip of a TPU, through PyTorch/XLA's SPMD.

XLA records operations and runs none until `launch`. It compiles each new recording, which takes seconds to minutes.
So shapes are fixed, a number that changes from step to step is a tensor, and all else is done on the host.
"""

import copy
import importlib
import logging
import os
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from common.errors import UserError, first_line

Model = TypeVar("Model", bound=nn.Module)


@cache
def library() -> Any:
    """torch_xla, with all chips as one device."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("device=xla drives every chip from one process. Launch it with python, not torchrun.")
    if os.environ.get("PJRT_DEVICE") == "CPU":  # no TPU, so nothing to ask a cloud's metadata server about
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    try:
        import torch_xla
    except ImportError as error:
        raise UserError(
            f"device=xla needs torch_xla, which does not load here ({first_line(error)[:120]}).\n"
            'Run pip install ".[xla]": see docs/tpu.md.'
        ) from None
    for part in ("backends", "core.xla_model", "distributed.spmd", "runtime"):
        importlib.import_module(f"torch_xla.{part}")
    torch_xla.runtime.use_spmd()
    if torch_xla.runtime.addressable_runtime_device_count() < torch_xla.runtime.global_runtime_device_count():
        raise UserError("device=xla runs on the chips of one host, and this TPU has several hosts.")
    return torch_xla


def start(precision: str) -> None:
    warnings.filterwarnings("ignore", "In XLA autocast")  # of fp32, in which it is off anyway
    # Unless it is told, a TPU rounds the inputs of fp32 products to bf16. "high" is for the router and for Muon.
    logging.getLogger("torch_xla.backends").setLevel(logging.ERROR)  # it warns of changing this twice in a process
    library().backends.set_mat_mul_precision("highest" if precision == "fp32" else "high")


def n_chips(device: torch.device) -> int:
    """How many a process drives, on any kind of device."""
    return library().runtime.global_runtime_device_count() if device.type == "xla" else 1


@cache
def chip_name() -> str:
    """Such as "TPU v6e", or "CPU"."""
    kind = library().runtime.device_type()
    return f"TPU {library().tpu.get_tpu_type()}" if kind == "TPU" else kind


def launch() -> None:
    """Start what has been recorded, and do not wait for it."""
    library().sync()


def wait() -> None:
    library().core.xla_model.wait_device_ops()


def layout(tensor: Tensor, split: bool) -> tuple[Any, tuple[str | None, ...]]:
    """A tensor that is `split` is cut along its first axis that the chips divide. Any other is whole on each."""
    count = n_chips(torch.device("xla"))
    axis = next((axis for axis, size in enumerate(tensor.shape) if split and size % count == 0), None)
    mesh = library().distributed.spmd.Mesh(list(range(count)), (count,), ("chips",))
    return mesh, tuple("chips" if each == axis else None for each in range(tensor.ndim))


def spread(tensors: Iterable[Tensor], split: bool) -> None:
    """Weights and optimizer state, which have waited on the host until now."""
    for tensor in tensors:
        library().distributed.spmd.mark_sharding(tensor, *layout(tensor, split and tensor.ndim > 1))
    launch()


def to_chips(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each chip is sent its own rows. The compiler carries that split through the pass, and sums the gradients."""
    spmd, send = library().distributed.spmd, library().core.xla_model.send_cpu_data_to_device
    return {
        name: send(tensor, torch.device("xla"), spmd.ShardingSpec(*layout(tensor, True)))[0]
        for name, tensor in batch.items()
    }


@torch.no_grad()
def fetched(tensor: Tensor) -> Tensor:
    """On the host. Parts are joined there, since XLA would compile a program to join them, each time anew."""
    if "devices=" not in library()._XLAC._get_xla_sharding_spec(tensor):
        return tensor.cpu()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    for part in library().distributed.spmd.XLAShardedTensor(tensor).local_shards:
        whole[tuple(part.indices)] = part.data  # `layout` cuts evenly, so none is padded
    return whole


def to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """On XLA this waits, and what is then done with them compiles nothing. Other tensors stay where they are."""
    if all(value.device.type != "xla" for value in tensors.values()):
        return tensors
    launch()
    return {name: fetched(value) for name, value in tensors.items()}


def on_host(model: Model) -> Model:
    """A copy to save from, since each slice or check on the chips would be compiled. Any other model is its own."""
    if next(model.parameters()).device.type != "xla":
        return model
    copies: dict[int, Tensor] = {id(buffer): buffer.cpu() for buffer in model.buffers()}
    copies |= {id(weight): nn.Parameter(fetched(weight)) for weight in model.parameters()}
    return copy.deepcopy(model, copies)


def varying(number: float, beside: Tensor) -> Any:
    """The number, or on XLA a tensor. A scalar that is 0, or 1, or equal to another one, makes a different graph."""
    return torch.tensor([number], dtype=torch.float32).to(beside.device)[0] if beside.device.type == "xla" else number


def adamw_update(weight: Any, state: dict[str, Tensor], lr: Tensor, betas: tuple[float, float], decay: float) -> None:
    """torch's fused AdamW has no XLA kernel, and its capturable one divides by the rate, which may be zero."""
    step = state["step"].add_(1)
    mean = state["exp_avg"].lerp_(weight.grad, 1 - betas[0]) / (1 - betas[0] ** step)
    square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - betas[1]) / (1 - betas[1] ** step)
    weight.sub_(lr * (mean / (square.sqrt() + 1e-8) + decay * weight))
