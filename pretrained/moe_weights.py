"""Stacked experts to and from the names of Mixtral and Qwen2Moe, and a dense model's weights as experts."""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from common.shape import Shape
from runtime.weights import NamedTensors

MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def to_stored(tensors: NamedTensors, shape: Shape) -> Iterator[tuple[str, Tensor]]:
    """On disk each expert has tensors of its own. A dense model's pass through unchanged."""
    is_mixtral = shape.model_type == "mixtral"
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


def from_stored(tensors: NamedTensors, shape: Shape) -> Iterator[tuple[str, Tensor]]:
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


def upcycled(dense: NamedTensors, fresh: NamedTensors, shape: Shape) -> Iterator[tuple[str, Tensor]]:
    """Every expert starts as the dense feed-forward. Routers come from `fresh`, and shared experts start silent."""
    for name, tensor in dense:
        found = re.fullmatch(r"layers\.(\d+)\.mlp\.(\w+)\.weight", name)
        if found and shape.is_routed(int(found[1])):
            yield f"layers.{found[1]}.mlp.experts.{found[2]}", tensor.expand(shape.n_experts, -1, -1)
        else:
            yield name, tensor
    for name, tensor in fresh:
        if ".router." in name or ".shared_expert" in name:
            yield name, torch.zeros_like(tensor) if "down_proj" in name else tensor
