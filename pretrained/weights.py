"""Move tensors into and out of a model, one at a time, whether or not FSDP has sharded it."""

import errno
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from common.errors import UserError, first_line
from model import ModelConfig
from optim import local, own_shard
from pretrained.hf_config import model_type_of

NamedTensors = Iterable[tuple[str, Tensor]]


def materialize(model: nn.Module, device: torch.device) -> None:
    """Give memory to a model that was built on the meta device. Its buffers are real already."""
    buffers = dict(model.named_buffers())
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    ties = {name: first_names[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    if device.type == "xla":  # to_empty gives views there, behind each of which a whole copy would stay on every chip
        model.to_empty(device="cpu").to(device)
    else:
        model.to_empty(device=device)
    for name, first in ties.items():
        if name != first:  # to_empty gives a shared parameter a separate copy in each module
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, model.get_parameter(first))
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])


def checked(targets: dict[str, Tensor], values: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The values, whose names and shapes must match the targets' exactly."""
    missing = dict(targets)
    for name, value in values:
        target = missing.pop(name, None)
        if target is None or target.shape != value.shape:
            raise UserError(
                f"the stored tensor {name} {tuple(value.shape)} has no place in the model that config.json describes."
            )
        yield name, value
    if missing:
        raise UserError(
            f"the stored weights lack {len(missing)} of the model's tensors, such as {next(iter(missing))}."
        )


@torch.no_grad()
def fill(targets: dict[str, Tensor], values: Iterable[tuple[str, Tensor]]) -> None:
    """Copy each value into the tensor of its name."""
    for name, value in checked(targets, values):
        local(targets[name]).copy_(own_shard(value, targets[name]))


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
        for name in names:
            # Mapped anew each time, so that the file never becomes a second resident copy of the model.
            with safe_open(path, "pt") as file:
                yield name, file.get_tensor(name)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {first_line(error)}") from None


def read_headers(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The same tensors on the meta device, for their names and shapes. No value is read."""
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if (header := file.get_slice(name)).get_dtype() not in ("F64", "F32", "F16", "BF16"):
                    raise UserError(
                        f"{path} stores {name} as {header.get_dtype()}. Quantised weights are not supported: "
                        "use the model's original, in 16 or 32 bits."
                    )
                yield name, torch.empty(header.get_shape(), device="meta")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {first_line(error)}") from None


def finite(tensors: NamedTensors, source: object) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        # The extremes show any NaN too, and need no copy of the tensor.
        if tensor.numel() and not tensor.is_meta and not torch.stack(tensor.aminmax()).float().isfinite().all():
            raise UserError(f"{name} of {source} holds a value that is not finite, so that model is broken.")
        yield name, tensor


def check_outputs(outputs: Tensor) -> None:
    """Finite weights can still overflow."""
    if not outputs.isfinite().all():
        raise UserError("this model's outputs are not finite: its weights are broken, or overflow in this precision.")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file readable by its owner alone
    try:
        save_file(
            {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"}
        )
    except SafetensorError as error:
        raise OSError(errno.ENOSPC if "No space" in str(error) else errno.EIO, first_line(error), str(path)) from None
    path.chmod(mode)


# Stacked experts to and from the names of Mixtral and Qwen2Moe, and a dense model's weights as experts.

MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def to_stored(tensors: NamedTensors, shape: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """On disk each expert has tensors of its own. A dense model's pass through unchanged."""
    is_mixtral = model_type_of(shape) == "mixtral"
    for name, tensor in tensors:
        layer, _, rest = name.partition(".mlp.")
        block = f"{layer}.{'block_sparse_moe' if is_mixtral else 'mlp'}"
        if rest.startswith("experts."):
            projection = rest.removeprefix("experts.")
            stored = MIXTRAL_PROJECTIONS[projection] if is_mixtral else projection
            yield from ((f"{block}.experts.{number}.{stored}.weight", one.clone()) for number, one in enumerate(tensor))
        elif rest == "router.weight":
            yield f"{block}.gate.weight", tensor
            if not is_mixtral and not shape.shared_dim:  # Qwen2Moe always has a shared expert, here of no width
                for projection, size in (("gate", (0, shape.dim)), ("up", (0, shape.dim)), ("down", (shape.dim, 0))):
                    yield f"{block}.shared_expert.{projection}_proj.weight", tensor.new_zeros(size)
                yield f"{block}.shared_expert_gate.weight", tensor.new_zeros(1, shape.dim)
        else:
            yield name, tensor


def from_stored(tensors: NamedTensors, shape: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    ours = {theirs: name for name, theirs in MIXTRAL_PROJECTIONS.items()}
    gathered: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        name = name.replace(".block_sparse_moe.", ".mlp.").replace(".mlp.gate.", ".mlp.router.")
        if expert := re.fullmatch(r"(.+\.experts)\.(\d+)\.(\w+)\.weight", name):
            stack = f"{expert[1]}.{ours.get(expert[3], expert[3])}"
            gathered[stack][int(expert[2])] = tensor
            if len(gathered[stack]) == shape.n_experts:
                yield stack, torch.stack([one for _, one in sorted(gathered.pop(stack).items())])
        elif shape.shared_dim or ".shared_expert" not in name:
            yield name, tensor


def upcycled(dense: NamedTensors, fresh: NamedTensors, shape: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """Every expert starts as the dense feed-forward. Routers come from `fresh`, and shared experts start silent."""
    for name, tensor in dense:
        found = re.fullmatch(r"layers\.(\d+)\.mlp\.(\w+)\.weight", name)
        if found and shape.has_experts(int(found[1])):
            yield f"layers.{found[1]}.mlp.experts.{found[2]}", tensor.expand(shape.n_experts, -1, -1)
        else:
            yield name, tensor
    for name, tensor in fresh:
        if ".router." in name or ".shared_expert" in name:
            yield name, torch.zeros_like(tensor) if "down_proj" in name else tensor
