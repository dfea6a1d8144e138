"""Replay a whole training or decoding step as one CUDA graph.

Python launches a kernel in tens of microseconds, and in a small step the GPU runs it in a few. A graph records the
kernels once, and launches them all together. It runs no Python, so whatever changes between steps must reach it
through fixed tensors. If anything else changes, the step runs as usual until it is steady again.
"""

import itertools
import operator
import pickle
import random
import re
import sys
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from config import Config
from nanospark.common.errors import UserError, first_line, say_once
from nanospark.devices.distributed import world_size

WARM_UP_CALLS = 2  # before a capture; these compile, tune kernels and allocate what lasts
DDP_WARM_UP_CALLS = 11  # torch's manual asks for this many


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def uses_graphs(cfg: Config, device: torch.device) -> bool:
    if cfg.cuda_graphs and not has_graphs(device):
        raise UserError("cuda_graphs needs a CUDA GPU. Leave it out.")
    return has_graphs(device) and not cfg.fsdp and (world_size() == 1 if cfg.cuda_graphs is None else cfg.cuda_graphs)


def own_stream(device: torch.device, enabled: bool) -> AbstractContextManager[Any]:
    """The default stream can't be captured, so all the work moves to one other stream. That selects its GPU too."""
    if not enabled:
        return nullcontext()
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(stream)


class Graphed:
    """function(*inputs), with a graph for each shape of the inputs. The outputs are valid until the next call.

    The inputs are tensors and numbers, also within lists and dicts. Call it under `own_stream`.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function, self.device, self.n_warm_up, self.has_failed = function, device, WARM_UP_CALLS, False
        self.graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}  # with fixed inputs and outputs
        self.n_calls: Counter[Any] = Counter()  # without a graph, for each shape
        self.running: deque[torch.cuda.Event] = deque()

    def __call__(self, *inputs: Any) -> Any:
        values = tree_leaves(inputs)
        shape = tuple(getattr(value, "shape", None) for value in values)
        if shape not in self.graphs and self.n_calls[shape] >= self.n_warm_up and not self.has_failed:
            self.capture(shape, inputs)
        if shape not in self.graphs:
            self.n_calls[shape] += 1
            return self.warm_up(inputs, self.n_calls[shape] == self.n_warm_up)
        graph, fixed, outputs = self.graphs[shape]
        for tensor, value in zip(fixed, values, strict=True):
            _ = tensor.copy_(value) if isinstance(value, Tensor) else tensor.fill_(value)
        graph.replay()
        # Stay at most two steps ahead of the GPU, or the clock and Ctrl-C would be late by all the queued steps.
        self.running.append(torch.cuda.current_stream().record_event())
        if len(self.running) > 2:
            self.running.popleft().synchronize()
        return outputs

    def warm_up(self, inputs: tuple[Any, ...], is_last: bool) -> Any:
        self.make_room()
        return self.function(*inputs)

    def capture(self, shape: Any, inputs: tuple[Any, ...]) -> None:
        fixed = tree_map(lambda value: torch.as_tensor(value, device=self.device).clone(), inputs)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        pool = next((other.pool() for other, _, _ in self.graphs.values()), None)  # they run one at a time
        try:
            # thread_local, because the data loader's thread pins memory meanwhile.
            with warnings.catch_warnings(action="ignore"), torch.cuda.graph(graph, pool, stream, "thread_local"):
                torch.cuda.set_sync_debug_mode("error")  # torch then refuses a read before it breaks the capture
                try:
                    outputs = self.function(*fixed)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
        except Exception as error:
            return self.give_up(f"a step can't be captured ({first_line(error)[:120]})")
        self.graphs[shape] = graph, tree_leaves(fixed), outputs

    def give_up(self, reason: str) -> None:
        say_once(f"going on without a CUDA graph, because {reason}")
        self.graphs, self.has_failed = {}, True

    def make_room(self) -> None:
        """Call this before other work on the GPU, which can't use the graphs' memory. They are then captured again."""
        if self.graphs and torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 2:
            self.graphs = {}


class GraphedStep(Graphed):
    """train_step(micro_batches, counts). It also feeds in the learning rates, and watches the step's Python values.

    Unless it is `enabled`, it only calls the step.
    """

    def __init__(self, step: Any, model: Any, optimizer: Any, scaler: Any, enabled: bool = True) -> None:
        super().__init__(self.step_with_rates, model.frequencies.device)
        self.step, self.optimizer, self.scaler, self.enabled = step, optimizer, scaler, enabled
        self.n_warm_up = DDP_WARM_UP_CALLS if world_size() > 1 else WARM_UP_CALLS
        classes = {kind for owner in (*model.modules(), optimizer) for kind in type(owner).__mro__}
        classes = {kind for kind in classes if kind.__module__.partition(".")[0] not in ("torch", "builtins")}
        self.roots: dict[str, Any] = {"model": model, "optimizer": optimizer}
        self.roots |= {kind.__name__: vars(kind) for kind in classes}
        self.roots |= {f"{kind.__module__}.py": vars(sys.modules[kind.__module__]) for kind in classes}
        self.roots["train.py"] = getattr(step, "func", step).__globals__
        self.values: PythonValues | None = None

    def __call__(self, micro_batches: list[dict[str, Tensor]], counts: dict[str, float]) -> Any:  # type: ignore[override]
        if not self.enabled:
            return self.step(micro_batches, counts)
        rates = [group["lr"] for group in self.optimizer.param_groups]
        if self.n_calls and not self.has_failed:  # the first step may set things up
            self.set_rates([None] * len(rates))  # they may change
            self.watch_values()
            self.set_rates(rates)
        return super().__call__(micro_batches, counts, rates)

    def close(self) -> None:
        """Free the graphs now. NCCL can't shut down while a graph still holds its kernels."""
        if self.enabled:
            torch.cuda.current_stream().synchronize()
        self.graphs = {}

    def set_rates(self, rates: list[Any]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def step_with_rates(self, micro_batches: Any, counts: Any, rates: list[Any]) -> Any:
        numbers = [group["lr"] for group in self.optimizer.param_groups]
        self.set_rates(rates)
        try:
            return self.step(micro_batches, counts)
        finally:
            self.set_rates(numbers)

    def watch_values(self) -> None:
        if self.values and self.values.are_untouched():
            return
        before, self.values = self.values, PythonValues(self.roots, self.device)
        changed = before and before.first_difference(self.values)
        if changed:
            say_once(f"{changed} changes between steps, so they run without a CUDA graph until it is steady")
            self.n_warm_up *= 2 if self.graphs else 1  # capturing is slow, so don't do it after every few steps
            self.graphs, self.n_calls = {}, Counter(dict.fromkeys(self.n_calls, 0))

    def warm_up(self, inputs: tuple[Any, ...], is_last: bool) -> Any:
        before = is_last and self.rng_states()
        outputs = super().warm_up(inputs, is_last)
        if before and before != self.rng_states():
            self.give_up("a step draws random numbers on the host, or has both dropout and activation_checkpointing")
        return outputs

    def rng_states(self) -> bytes:
        """Of the generators that a graph can't use: the host's, and the GPU's where a block is run twice."""
        states: list[Any] = [random.getstate(), np.random.get_state()]
        states += [torch.get_rng_state().numpy()] if self.device.type != "cpu" else []
        if self.optimizer.cfg.activation_checkpointing:
            states += [(torch.cuda if self.device.type == "cuda" else torch).get_rng_state().numpy()]
        return pickle.dumps(states)

    def give_up(self, reason: str) -> None:
        super().give_up(reason)
        self.optimizer.zero_grad()  # a failed capture ran no kernel, but may have left half a step's Python state
        getattr(self.scaler, "_per_optimizer_states", {}).clear()


class PythonValues:
    """A snapshot of the numbers, strings and tensors that can be reached from `roots`, which a graph would freeze."""

    def __init__(self, roots: dict[str, Any], device: torch.device) -> None:
        self.containers: dict[int, Any] = {}  # live views of every dict and list on the way, by its id
        self.by_name = dict(item for name, root in roots.items() for item in self.walk(name, root))
        tensors = [value for value in self.by_name.values() if isinstance(value, Tensor)]
        self.on_host = [tensor for tensor in tensors if tensor.device.type != device.type]  # kernels get their values
        self.tensors, self.contents = tensors, self.read_contents()
        self.by_name["requires_grad, or a tensor on the host,"] = self.tensor_states = self.read_tensor_states()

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
        return [tensor.requires_grad for tensor in self.tensors] + [tensor._version for tensor in self.on_host]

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
