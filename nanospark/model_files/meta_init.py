"""Build a model without allocating its weights, and then get the weights that its constructor means.

Layers allocate with torch.empty, so only those calls go to the meta device. Buffers and parameters that a constructor
makes in another way keep their values. To see what it does to the layers' weights, as with nn.init, we run it again
with some of them real, a group at a time. So under FSDP no rank holds the whole model.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from model import Embedding, Linear
from moe import Experts
from nanospark.common.errors import UserError
from nanospark.common.shuffle import hash64
from nanospark.devices.device import temporarily

GROUP_ELEMENTS = 2**26
LAYERS = (nn.Linear, nn.Embedding, nn.RMSNorm, Linear, Embedding, Experts)  # `initial_weights` replaces their own init


class EmptyOnMeta(TorchFunctionMode):
    """The nth call of torch.empty returns values[n] if there is one, and otherwise a meta tensor."""

    def __init__(self, values: dict[int, Tensor]) -> None:
        self.values = values
        self.made: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.empty:
            return function(*args, **kwargs or {})
        value = self.values.get(len(self.made))
        self.made.append(torch.empty(*args, **(kwargs or {}) | {"device": "meta"}) if value is None else value)
        return self.made[-1]


@contextmanager
def weights_on_meta(values: dict[int, Tensor] | None = None, seed: int = 0) -> Iterator[list[Tensor]]:
    with torch.random.fork_rng(devices=[]), EmptyOnMeta(values or {}) as mode, ExitStack() as layers:
        torch.default_generator.manual_seed(seed)
        for layer in LAYERS:
            layers.enter_context(temporarily(layer, "reset_parameters", lambda self: None))
        yield mode.made


def constructed_weights(
    build: Callable[[], nn.Module], defaults: Callable[[Any], Iterable[tuple[str, Tensor]]], seed: int
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter as `build` leaves it, if the layers start with the values of `defaults(model)`."""
    with weights_on_meta() as made:
        model = build()
    call_of = {tensor.untyped_storage(): number for number, tensor in enumerate(made)}
    for number, group in enumerate(in_groups(defaults(model))):
        calls = {name: call_of.get(model.get_parameter(name).untyped_storage()) for name in group}
        values = {call: group[name] for name, call in calls.items() if call is not None}
        with weights_on_meta(values, hash64(seed, number).item()):
            parameters = dict(build().named_parameters())
        for name in group:
            if parameters[name].is_meta:
                raise UserError(f"{name} is made from another weight, which this model is too large to hold meanwhile.")
            yield name, parameters[name].detach()


def in_groups(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    for name, tensor in tensors:
        group[name] = tensor
        if sum(map(Tensor.numel, group.values())) >= GROUP_ELEMENTS:
            yield group
            group = {}
    yield from [group] if group else []
