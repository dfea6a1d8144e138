"""--device=xla: one process drives every chip of a TPU, through PyTorch/XLA's SPMD.

XLA records operations into a graph, and runs none until `launch`. Compiling a new graph takes seconds to minutes.
So shapes must be static, numbers that change between steps must be tensors, and everything else runs on the host.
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

from nanospark.common.errors import UserError, first_line

Model = TypeVar("Model", bound=nn.Module)


@cache
def import_xla() -> Any:
    """Import torch_xla in SPMD mode, in which all chips appear as one device."""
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


def set_precision(precision: str) -> None:
    warnings.filterwarnings("ignore", "In XLA autocast")  # about fp32, where autocast is off anyway
    # By default a TPU rounds the inputs of fp32 matmuls to bf16. The router and Muon need at least "high".
    logging.getLogger("torch_xla.backends").setLevel(logging.ERROR)  # it warns of changing this twice in a process
    import_xla().backends.set_mat_mul_precision("highest" if precision == "fp32" else "high")


def count_chips() -> int:
    return import_xla().runtime.global_runtime_device_count()


@cache
def chip_name() -> str:
    """Such as "TPU v6e", or "CPU"."""
    kind = import_xla().runtime.device_type()
    return f"TPU {import_xla().tpu.get_tpu_type()}" if kind == "TPU" else kind


def launch() -> None:
    """Start what has been recorded, and do not wait for it."""
    import_xla().sync()


def wait() -> None:
    import_xla().core.xla_model.wait_device_ops()


def sharding(tensor: Tensor, split: bool) -> tuple[Any, tuple[str | None, ...]]:
    """With `split`, shard along the first axis that divides evenly by the number of chips. Otherwise replicate."""
    count = count_chips()
    axis = next((axis for axis, size in enumerate(tensor.shape) if split and size % count == 0), None)
    mesh = import_xla().distributed.spmd.Mesh(list(range(count)), (count,), ("chips",))
    return mesh, tuple("chips" if each == axis else None for each in range(tensor.ndim))


def shard_weights(tensors: Iterable[Tensor], split: bool) -> None:
    """Move weights and optimizer state to the chips. Until this call their values are on the host."""
    for tensor in tensors:
        import_xla().distributed.spmd.mark_sharding(tensor, *sharding(tensor, split and tensor.ndim > 1))
    launch()


def shard_batch(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Send each chip its own rows. The compiler propagates that sharding, and all-reduces the gradients."""
    spmd, send = import_xla().distributed.spmd, import_xla().core.xla_model.send_cpu_data_to_device
    return {
        name: send(tensor, torch.device("xla"), spmd.ShardingSpec(*sharding(tensor, True)))[0]
        for name, tensor in batch.items()
    }


def shard_activations(blocks: Iterable[nn.Module]) -> None:
    """Keep each block's input and its gradient split by rows. Next to sharded weights, XLA may replicate them."""

    def mark(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        x, *rest = inputs
        return import_xla().distributed.spmd.mark_sharding_with_gradients(x, *sharding(x, True)), *rest

    for block in blocks:
        block.register_forward_pre_hook(mark)


@torch.no_grad()
def fetch(tensor: Tensor) -> Tensor:
    """Copy to the host. We join the shards there, because XLA would compile a new program to join them each time."""
    if "devices=" not in import_xla()._XLAC._get_xla_sharding_spec(tensor):
        return tensor.cpu()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    for part in import_xla().distributed.spmd.XLAShardedTensor(tensor).local_shards:
        whole[tuple(part.indices)] = part.data  # `sharding` splits evenly, so none is padded
    return whole


def to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    launch()
    return {name: fetch(value) for name, value in tensors.items()}


def on_host(model: Model) -> Model:
    """A host copy of an XLA model for saving, since every op on the chips is compiled."""
    copies: dict[int, Tensor] = {id(buffer): buffer.cpu() for buffer in model.buffers()}
    copies |= {id(weight): nn.Parameter(fetch(weight)) for weight in model.parameters()}
    return copy.deepcopy(model, copies)
