"""Stream tensors between safetensors files and a model, one at a time, whether or not FSDP has sharded it.

Our experts are stacked into one tensor, and transformers stores each separately, so this file also converts those.
"""

import errno
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from model import ModelConfig
from nanospark.common.errors import UserError, first_line
from nanospark.model_files.hf_config import model_type_of
from optim import local, own_shard

NamedTensors = Iterable[tuple[str, Tensor]]
STORED_DTYPES = ("F64", "F32", "F16", "BF16", "BOOL", "I64")
MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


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
            header = file.get_slice(name)
            dtype = header.get_dtype()
            if dtype not in STORED_DTYPES:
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


def tied_names(model: nn.Module) -> dict[str, str]:
    """For each further name of a shared parameter, its first name, which is the one that named_parameters gives."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    return {name: first[each] for name, each in model.named_parameters(remove_duplicate=False) if name != first[each]}


def materialize(model: nn.Module, device: torch.device) -> None:
    """Allocate the parameters of a model that was built on the meta device. Keep its ties and its buffers' values."""
    buffers, ties = dict(model.named_buffers()), tied_names(model)
    if device.type == "xla":  # there to_empty returns views, which would keep a full copy on every chip
        model.to_empty(device="cpu").to(device)
    else:
        model.to_empty(device=device)
    for name, first in ties.items():  # to_empty gives a shared parameter a separate copy in each module
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, model.get_parameter(first))
    for name, buffer in model.named_buffers():
        if buffers[name].is_meta:
            raise UserError(f"the buffer {name} has no values. Make it with torch.zeros or the like, not torch.empty.")
        buffer.copy_(buffers[name])


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """A stock model has none."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def loading_buffers(model: nn.Module, values: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Copy the stored buffers into the model, and yield the other values.

    A buffer keeps its constructor's value if none is stored, or if its shape has changed, as with a longer seq_len.
    """
    buffers = persistent_buffers(model)
    for name, value in values:
        if name not in buffers:
            yield name, value
        elif value.shape == buffers[name].shape and not value.is_meta:
            buffers[name].copy_(value)


def checked(targets: dict[str, Tensor], values: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Yield the values, and raise unless their names and shapes match the targets' exactly."""
    missing = dict(targets)
    for name, value in values:
        target = missing.pop(name, None)
        if target is None or target.shape != value.shape:
            raise UserError(f"the stored tensor {name} {tuple(value.shape)} does not match the model's config.json.")
        yield name, value
    if missing:
        raise UserError(f"the stored weights lack {len(missing)} tensors, such as {next(iter(missing))}.")


@torch.no_grad()
def fill(targets: dict[str, Tensor], values: NamedTensors) -> None:
    """Copy each value into the tensor of its name."""
    for name, value in checked(targets, values):
        local(targets[name]).copy_(own_shard(value, targets[name]))


def finite(tensors: NamedTensors, source: object) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        # min and max propagate NaN, and unlike isfinite they allocate nothing.
        if tensor.numel() and not tensor.is_meta and not torch.stack(tensor.aminmax()).float().isfinite().all():
            raise UserError(f"{name} of {source} holds a value that is not finite, so that model is broken.")
        yield name, tensor


def check_outputs(outputs: Tensor) -> None:
    """Finite weights can still overflow."""
    if not outputs.isfinite().all():
        raise UserError("this model's outputs are not finite: its weights are broken, or overflow in this precision.")


def to_stored(tensors: NamedTensors, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """Unstack the experts, and name them as Mixtral or Qwen2Moe does. Dense weights pass through unchanged."""
    is_mixtral = model_type_of(config) == "mixtral"
    for name, tensor in tensors:
        layer, _, rest = name.partition(".mlp.")
        block = f"{layer}.{'block_sparse_moe' if is_mixtral else 'mlp'}"
        if rest.startswith("experts."):
            projection = rest.removeprefix("experts.")
            stored = MIXTRAL_PROJECTIONS[projection] if is_mixtral else projection
            yield from ((f"{block}.experts.{number}.{stored}.weight", one.clone()) for number, one in enumerate(tensor))
        elif rest == "router.weight":
            yield f"{block}.gate.weight", tensor
            if not is_mixtral and not config.shared_dim:  # Qwen2Moe always has a shared expert: store one of width 0
                for projection, size in (("gate", (0, config.dim)), ("up", (0, config.dim)), ("down", (config.dim, 0))):
                    yield f"{block}.shared_expert.{projection}_proj.weight", tensor.new_zeros(size)
                yield f"{block}.shared_expert_gate.weight", tensor.new_zeros(1, config.dim)
        else:
            yield name, tensor


def from_stored(tensors: NamedTensors, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    ours = {theirs: name for name, theirs in MIXTRAL_PROJECTIONS.items()}
    gathered: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        name = name.replace(".block_sparse_moe.", ".mlp.").replace(".mlp.gate.", ".mlp.router.")
        expert = re.fullmatch(r"(.+\.experts)\.(\d+)\.(\w+)\.weight", name)
        if expert:
            stack = f"{expert[1]}.{ours.get(expert[3], expert[3])}"
            gathered[stack][int(expert[2])] = tensor
            if len(gathered[stack]) == config.n_experts:
                yield stack, torch.stack([one for _, one in sorted(gathered.pop(stack).items())])
        elif name.endswith(".experts.gate_up_proj"):  # transformers 5 can also save them stacked, with these two joined
            yield from zip((name.replace("gate_up", part) for part in ("gate", "up")), tensor.chunk(2, 1), strict=True)
        elif config.shared_dim or ".shared_expert" not in name:
            yield name, tensor


def upcycled(dense: NamedTensors, fresh: NamedTensors, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """Copy the dense feed-forward into every expert. Routers come from `fresh`, and shared experts output zero."""
    for name, tensor in dense:
        found = re.fullmatch(r"layers\.(\d+)\.mlp\.(\w+)\.weight", name)
        if found and config.has_experts(int(found[1])):
            yield f"layers.{found[1]}.mlp.experts.{found[2]}", tensor.expand(config.n_experts, -1, -1)
        else:
            yield name, tensor
    for name, tensor in fresh:
        if ".router." in name or ".shared_expert" in name:
            yield name, torch.zeros_like(tensor) if "down_proj" in name else tensor
