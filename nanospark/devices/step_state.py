"""What a training step reads and writes. graphs.py needs it to notice a change, and to run a step twice."""

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

GROUP_ELEMENTS = 2**26  # limits the temporary memory of copying and comparing


class PythonValues:
    """A snapshot of the numbers, strings and tensors that can be reached from `roots`, which a graph would freeze."""

    def __init__(self, roots: dict[str, Any], device: torch.device) -> None:
        self.containers: dict[int, Any] = {}  # live views of every dict and list on the way, by its id
        self.by_name = dict(item for name, root in roots.items() for item in self.walk(name, root))
        tensors = [value for value in self.by_name.values() if isinstance(value, Tensor)]
        self.on_host = [tensor for tensor in tensors if tensor.device.type != device.type]  # kernels get their values
        self.tensors, self.contents = tensors, self.read_contents()
        self.tensor_states = self.read_tensor_states()
        self.by_name["a tensor's storage, requires_grad, or a tensor on the host"] = self.tensor_states

    def writable_tensors(self) -> list[Tensor]:
        """Those on the device, except for frozen weights, and for views that can't be written to."""
        on_device = {id(tensor): tensor for tensor in self.tensors if not any(tensor is each for each in self.on_host)}
        others = [each for each in on_device.values() if not isinstance(each, nn.Parameter) and each.numel()]
        weights = [each for each in on_device.values() if isinstance(each, nn.Parameter) and each.requires_grad]
        return weights + [each for each in others if each.is_contiguous() and not each.is_inference()]

    def walk(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        is_opaque = isinstance(value, Tensor | ModuleType) or (callable(value) and not isinstance(value, nn.Module))
        if not (is_opaque or isinstance(value, Mapping | list | tuple)):
            value = getattr(value, "__dict__", value)
        if not isinstance(value, Mapping | list | tuple):
            yield name, value
        elif id(value) not in self.containers:
            self.containers[id(value)] = value.values() if isinstance(value, Mapping) else value
            for number, (key, part) in enumerate(value.items() if isinstance(value, Mapping) else enumerate(value)):
                if not isinstance(key, str):
                    yield from self.walk(f"{name}[{number}]", part)
                elif not re.match(r"_[_\d]", key):  # Python and torch.compile keep their own things under such names
                    yield from self.walk(name if key in ("_modules", "_buffers") else f"{name}.{key}", part)

    def read_contents(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self.containers.values()))

    def read_tensor_states(self) -> list[int]:
        """A graph holds addresses, so it would go on updating the old storage after `weight.data = ...`."""
        states = [*map(Tensor.data_ptr, self.tensors), *(tensor.requires_grad for tensor in self.tensors)]
        return states + [tensor._version for tensor in self.on_host]

    def are_untouched(self) -> bool:
        """Much quicker than a new snapshot, which it spares most steps."""
        now = self.read_contents()
        is_same = len(now) == len(self.contents) and all(map(operator.is_, now, self.contents))
        return is_same and self.read_tensor_states() == self.tensor_states

    def first_difference(self, other: "PythonValues") -> str | None:
        for name in self.by_name | other.by_name:
            old, new = self.by_name.get(name), other.by_name.get(name)
            is_plain = type(old) is type(new) and isinstance(old, int | float | str | list)
            if old != new if is_plain else old is not new:
                return name
        return None


class Backup:
    """A copy of the tensors that a step may change. It is on the host unless the device has plenty of `free` bytes."""

    def __init__(self, tensors: list[Tensor], free: int) -> None:
        groups: dict[Any, list[Tensor]] = defaultdict(list)
        n_elements = 0
        for tensor in tensors:  # a few large copies take far fewer kernels than one for each tensor
            n_elements += tensor.numel()
            kind = "weights" if tensor.requires_grad else "other state" if tensor.numel() > 1 else "counters"
            groups[kind, tensor.dtype, n_elements // GROUP_ELEMENTS].append(tensor.detach())
        fits = sum(tensor.nbytes for tensor in tensors) < free / 4
        self.groups = [(key[0], group, flat(group) if fits else flat(group).cpu()) for key, group in groups.items()]

    def restore(self) -> None:
        for _, group, saved in self.groups:
            parts = saved.to(group[0].device).split([tensor.numel() for tensor in group])
            torch._foreach_copy_(group, [part.view_as(tensor) for part, tensor in zip(parts, group, strict=True)])

    def changes(self) -> dict[str, tuple[float, float]]:
        """For each kind of tensor: the norm of its change since the backup, and how much of that may be rounding."""
        squares: dict[str, Any] = defaultdict(int)
        for kind, group, saved in self.groups:
            old = saved.to(group[0].device).float()
            squares[kind] += torch.stack([(flat(group) - old).square().sum(), old.square().sum()])
        norms = {kind: pair.sqrt().tolist() for kind, pair in squares.items() if kind != "counters"}
        return {f"change of the {kind}": (change, 1e-7 * size) for kind, (change, size) in norms.items()}


def flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
