"""A stand-in for CUDA graphs on a CPU, so that devices/graphs.py runs there too. It is slow, and only for checks.

Like a real capture, it records each operation with its Python numbers, changes no tensor, and refuses a read to the
host. A replay runs no Python of the step, and writes into the same memory each time.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def refuse(*_: Any, **__: Any) -> None:
    raise RuntimeError("called a synchronizing CUDA operation")


def shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


class Graph(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[tuple[Any, Any, Any, Any]] = []
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self.n_replays, self.pool = 0, lambda: None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, operation._schema
        has_mask = "index" in schema.name and any(getattr(x, "dtype", None) == torch.bool for x in tree_leaves(args[1]))
        varies = torch.Tag.dynamic_output_shape in operation.tags and (has_mask or schema.name != "aten::index")
        if varies or torch.Tag.data_dependent_output in operation.tags:
            refuse()
        for number, argument in enumerate(schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written = tree_leaves(args[number] if number < len(args) else kwargs.get(argument.name, ()))
                self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = operation(*args, **kwargs)
        # reshape and contiguous count as views, but may copy.
        is_view = operation.is_view and all(shares_memory(args[0], each) for each in tree_leaves(result))
        if operation.namespace != "profiler" and torch.Tag.inplace_view not in operation.tags and not is_view:
            # A real graph holds addresses. Aliases, too, stay with the old memory after `weight.data = ...`.
            self.operations.append((operation, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))))
        return result

    def replay(self) -> None:
        self.n_replays += 1
        with torch.inference_mode():
            for operation, args, kwargs, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor) and not shares_memory(old, new):
                        old.copy_(new)


@contextmanager
def capture(graph: Graph, *options: Any) -> Iterator[None]:
    try:
        with torch.random.fork_rng(devices=[]), patch.object(Tensor, "tolist", refuse), graph:
            yield
    finally:
        with torch.inference_mode():
            for tensor, before in reversed(graph.overwritten):
                tensor.copy_(before)


@contextmanager
def cuda_graphs_on_the_cpu() -> Iterator[list[Graph]]:
    """Yields a list that collects every graph."""
    graphs: list[Graph] = []

    def new_graph() -> Graph:
        graphs.append(Graph())
        return graphs[-1]

    cuda = {name: MagicMock() for name in ("Stream", "current_stream", "set_sync_debug_mode")}
    cuda["mem_get_info"] = MagicMock(return_value=(2**40, 2**40))
    with ExitStack() as patches:
        patches.enter_context(patch("nanospark.devices.graphs.has_graphs", lambda device: True))
        patches.enter_context(
            patch.multiple(torch.cuda, CUDAGraph=new_graph, graph=capture, stream=nullcontext, **cuda)
        )
        yield graphs


# How a replay could go wrong, by the operations that it then leaves out.
FAULTS = {"no update": "adamw|_foreach_add", "stale gradients": "backward", "stale outputs": "."}


@contextmanager
def replaying_wrongly(fault: str) -> Iterator[None]:
    """The operations that a replay leaves out keep no result from the capture, since a real one computes nothing."""
    replay = Graph.replay

    def replay_some(graph: Graph) -> None:
        skipped = [each for each in graph.operations if re.search(FAULTS[fault], str(each[0]))]
        graph.operations = [each for each in graph.operations if not re.search(FAULTS[fault], str(each[0]))]
        with torch.inference_mode():
            for operation, _, _, result in skipped:
                for tensor in tree_leaves(result) if not operation._schema.is_mutable else ():
                    _ = tensor.zero_() if isinstance(tensor, Tensor) else None
        replay(graph)

    with patch.object(Graph, "replay", replay_some):
        yield
