"""Replay a whole training or decoding step as one CUDA graph.

Python launches a kernel in tens of microseconds, and in a small step the GPU runs it in a few. A graph records the
kernels once, and launches them all together. It runs no Python, so whatever changes between steps must reach it
through fixed tensors. If we see anything else change, the step runs as usual until it is steady again.

We can't see everything, so now and then a step runs both ways, and we compare the results.
"""

import math
import pickle
import random
import sys
import warnings
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from config import Config
from nanospark.common.errors import UserError, first_line, say_once
from nanospark.devices.distributed import sum_over_ranks, world_size

WARM_UP_CALLS = 2  # before a capture; these compile, tune kernels and allocate what lasts
DDP_WARM_UP_CALLS = 11  # torch's manual asks for this many
CHECK_GROWTH = 16  # besides each shape's first replay, we check replays 16, 256, 4,096 and so on
# Relative limits on rounding, in fp32 and in 16 bits. Both ways run the same forward kernels, so losses agree closely.
LOSS_TOLERANCE = (1e-4, 2e-3)
NORM_TOLERANCE = (1e-3, 2e-2)
NEW_SHAPE_GROWTH = 4  # a new shape may need this many times the memory of those so far: see N_SHAPES in data.py


class BrokenCapture(UserError):
    """CUDA has invalidated a capture. No tensor has changed, but the RNG and the allocator can't be trusted."""


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def wants_graphs(asked: bool | None, device: torch.device) -> bool:
    """ROCm is reported to replay wrong results, so on an AMD GPU the user has to ask."""
    return has_graphs(device) and (not torch.version.hip if asked is None else asked)


def uses_graphs(cfg: Config, device: torch.device, is_chat: bool = False) -> bool:
    lengths_vary = not cfg.pack and cfg.objective == "causal"  # a graph would pad every row to the step's longest
    if cfg.cuda_graphs and not has_graphs(device):
        raise UserError("cuda_graphs needs a CUDA GPU. Leave it out.")
    if cfg.cuda_graphs and world_size() > 1 and (is_chat or lengths_vary):
        raise UserError(
            "on several GPUs, cuda_graphs does not work with conversations or pack=False, whose shapes differ between "
            "the ranks. Leave it out."
        )
    suits = bool(cfg.cuda_graphs) or (world_size() == 1 and not lengths_vary and not cfg.fsdp)
    return suits and wants_graphs(cfg.cuda_graphs, device)


def own_stream(device: torch.device, enabled: bool) -> AbstractContextManager[Any]:
    """The default stream can't be captured, so all the work moves to one other stream. That selects its GPU too."""
    if not enabled:
        return nullcontext()
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(stream)


def shape_of(inputs: tuple[Any, ...]) -> Any:
    return tuple(getattr(value, "shape", None) for value in tree_leaves(inputs))


class Graphed:
    """function(*inputs), with a graph for each shape of the inputs. The outputs are valid until the next call.

    The inputs are tensors and numbers, also within lists and dicts. Call it under `own_stream`. A shape's first replay
    is checked against a plain call, so running the function twice must do no harm.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function, self.device, self.n_warm_up, self.has_failed = function, device, WARM_UP_CALLS, False
        self.graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}  # with fixed inputs and outputs
        self.n_calls: Counter[Any] = Counter()  # without a graph, for each shape
        self.checked_shapes: set[Any] = set()
        self.running: deque[torch.cuda.Event] = deque()

    def __call__(self, *inputs: Any) -> Any:
        shape = shape_of(inputs)
        if shape not in self.graphs and self.n_calls[shape] >= self.n_warm_up and not self.has_failed:
            self.capture(shape, inputs)
        if shape not in self.graphs:
            self.n_calls[shape] += 1
            return self.warm_up(inputs, self.n_calls[shape] == self.n_warm_up)
        if shape not in self.checked_shapes:
            self.checked_shapes.add(shape)
            return self.run_both_ways(inputs)
        return self.replay(inputs)

    def warm_up(self, inputs: tuple[Any, ...], is_last: bool) -> Any:
        return self.function(*inputs)

    def capture(self, shape: Any, inputs: tuple[Any, ...]) -> None:
        fixed = tree_map(lambda value: torch.as_tensor(value, device=self.device).clone(), inputs)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        pool = next((other.pool() for other, _, _ in self.graphs.values()), None)  # they run one at a time
        refusal = breakage = ""
        try:
            # thread_local, because the data loader's thread pins memory meanwhile. Freeing a pinned batch now would
            # break the capture. Only this thread frees them, when it takes the next batch.
            with warnings.catch_warnings(action="ignore"), torch.cuda.graph(graph, pool, stream, "thread_local"):
                torch.cuda.set_sync_debug_mode("error")  # torch then refuses a read before it breaks the capture
                try:
                    outputs = self.function(*fixed)
                except Exception as error:
                    refusal = first_line(error)[:120]
                finally:
                    torch.cuda.set_sync_debug_mode("default")
        except Exception as error:  # from the start or the end of the capture
            breakage = refusal or first_line(error)[:120]
        if self.on_any_rank(bool(breakage)):
            raise BrokenCapture(
                f"CUDA could not capture a step ({breakage or 'on another rank'}), and this process can't go on.\n"
                "No work is lost. Run the same command with --cuda_graphs=False."
            )
        if self.on_any_rank(bool(refusal)):
            return self.give_up(f"a step can't be captured ({refusal or 'on another rank'})")
        self.graphs[shape] = graph, tree_leaves(fixed), outputs

    def replay(self, inputs: tuple[Any, ...]) -> Any:
        graph, fixed, outputs = self.graphs[shape_of(inputs)]
        for tensor, value in zip(fixed, tree_leaves(inputs), strict=True):
            _ = tensor.copy_(value) if isinstance(value, Tensor) else tensor.fill_(value)
        graph.replay()
        # Stay at most two steps ahead of the GPU, or the clock and Ctrl-C would be late by all the queued steps.
        self.running.append(torch.cuda.current_stream().record_event())
        if len(self.running) > 2:
            self.running.popleft().synchronize()
        return outputs

    def run_both_ways(self, inputs: tuple[Any, ...]) -> Any:
        """The plain call comes last, so its result is the one that stays."""
        replayed, plain = self.replay(inputs), self.function(*inputs)
        pairs = zip(tree_leaves(replayed), tree_leaves(plain), strict=True)
        if not all(torch.allclose(one, other, rtol=0.02, atol=0.01) for one, other in pairs if one.is_floating_point()):
            self.give_up("its result differs from that of a plain step")
        return plain

    def on_any_rank(self, condition: bool) -> bool:
        return condition

    def give_up(self, reason: str) -> None:
        say_once(f"going on without a CUDA graph, because {reason}")
        self.has_failed = True
        self.free_graphs()

    def free_graphs(self) -> None:
        """Always all of them. In torch 2.13, destroying one frees the cuBLAS workspace that the others still use."""
        if self.graphs:
            torch.cuda.current_stream().synchronize()
            self.graphs = {}
            torch.cuda.empty_cache()


class GraphedStep(Graphed):
    """train_step(micro_batches, counts). It also feeds in the learning rates, and watches the step's Python values.

    Unless it is `enabled`, it only calls the step. `first_step` is the number of steps that the run has done.
    """

    def __init__(self, step: Any, model: Any, optimizer: Any, scaler: Any, first_step: int, enabled: bool) -> None:
        super().__init__(self.step_with_rates, model.frequencies.device)
        self.step, self.optimizer, self.scaler, self.enabled = step, optimizer, scaler, enabled
        self.n_warm_up = DDP_WARM_UP_CALLS if world_size() > 1 else WARM_UP_CALLS
        files = {kind.__module__ for owner in (*model.modules(), optimizer) for kind in type(owner).__mro__}
        files = {name for name in files if name.partition(".")[0] not in ("torch", "builtins")}
        self.roots: dict[str, Any] = {"model": model, "optimizer": optimizer}
        self.roots |= {f"{name}.py": vars(sys.modules[name]) for name in files}
        self.roots["train.py"] = getattr(step, "func", step).__globals__
        self.values: Any = None  # a PythonValues
        self.n_steps = self.last_right_step = first_step
        self.unchecked: tuple[Any, ...] | None = None  # the inputs of the last replay, if no check has followed it
        self.n_replays, self.next_check = 0, CHECK_GROWTH

    def is_on(self) -> bool:
        return self.enabled and not self.has_failed

    def __call__(self, micro_batches: list[dict[str, Tensor]], counts: dict[str, float]) -> Any:  # type: ignore[override]
        if not self.is_on():
            return self.step(micro_batches, counts)
        if self.n_calls:  # the first step may set things up
            self.watch_values()
        inputs = micro_batches, counts, self.rates()
        shape = shape_of(inputs)
        if shape not in self.graphs and shape not in self.checked_shapes:
            self.make_room(NEW_SHAPE_GROWTH)
        elif shape in self.graphs and self.n_replays >= self.next_check:
            self.checked_shapes.discard(shape)
            self.next_check *= CHECK_GROWTH
        outputs = super().__call__(*inputs)
        self.n_steps += 1
        if not self.unchecked:
            self.last_right_step = self.n_steps
        return outputs

    def check_and_make_room(self) -> None:
        """Call this before evaluating or saving. It stops the run if the steps since the last check were wrong.

        The last step's outputs are not valid after this.
        """
        self.check_last_replay()
        self.make_room()

    def close(self) -> None:
        """NCCL can't shut down while a graph still holds its kernels."""
        self.free_graphs()

    # Running the step

    def rates(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def set_rates(self, rates: list[Any]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def step_with_rates(self, micro_batches: Any, counts: Any, rates: list[Any]) -> Any:
        numbers = self.rates()
        self.set_rates(rates)
        try:
            return self.step(micro_batches, counts)
        finally:
            self.set_rates(numbers)

    def warm_up(self, inputs: tuple[Any, ...], is_last: bool) -> Any:
        before = is_last and self.rng_states()
        outputs = self.function(*inputs)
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

    def capture(self, shape: Any, inputs: tuple[Any, ...]) -> None:
        self.check_last_replay()  # since a broken capture ends in a save
        if not self.has_failed:
            super().capture(shape, inputs)

    def replay(self, inputs: tuple[Any, ...]) -> Any:
        self.unchecked, self.n_replays = inputs, self.n_replays + 1
        return super().replay(inputs)

    def on_any_rank(self, condition: bool) -> bool:
        """NCCL needs all ranks to replay, or none."""
        return sum_over_ranks([float(condition)])[0] > 0

    def give_up(self, reason: str) -> None:
        self.unchecked = None
        super().give_up(reason)
        self.optimizer.zero_grad()  # a failed capture ran no kernel, but may have left half a step's Python state
        getattr(self.scaler, "_per_optimizer_states", {}).clear()

    def make_room(self, growth: int = 1) -> None:
        """Other work can't use the graphs' memory. So free them if the GPU has less left than `growth` times ours."""
        if self.graphs and self.on_any_rank(torch.cuda.mem_get_info()[0] < growth * torch.cuda.memory_reserved()):
            self.check_last_replay()
            self.free_graphs()  # they are captured again when they are needed

    # Checking it

    def watch_values(self) -> None:
        from nanospark.devices.step_state import PythonValues

        rates = self.rates()
        self.set_rates([None] * len(rates))  # they may change
        before = self.values
        if not (before and before.are_untouched()):
            self.values = PythonValues(self.roots, self.device)
        self.set_rates(rates)
        changed = before and before is not self.values and before.first_difference(self.values)
        if changed:
            say_once(f"{changed} changes between steps, so they run without a CUDA graph until it is steady")
            self.n_warm_up *= 2 if self.graphs else 1  # capturing is slow, so don't do it after every few steps
            self.n_calls, self.checked_shapes, self.unchecked = Counter(dict.fromkeys(self.n_calls, 0)), set(), None
            self.free_graphs()

    def check_last_replay(self) -> None:
        """Run its batch both ways, and undo both."""
        if self.unchecked:
            self.watch_values()
        if self.unchecked:
            self.run_both_ways(self.unchecked, undo=True)
            self.last_right_step = self.n_steps

    def run_both_ways(self, inputs: tuple[Any, ...], undo: bool = False) -> Any:
        """Replay the step, undo it, and run it without the graph. So the weights that stay are the plain step's."""
        from nanospark.devices.step_state import Backup

        has_unchecked_steps, self.unchecked = bool(self.unchecked), None
        of_scaler = [value for value in vars(self.scaler).values() if isinstance(value, Tensor)]
        backup = Backup(self.values.writable_tensors() + of_scaler, free=torch.cuda.mem_get_info()[0])
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):  # so that both get the same dropout
            replayed = self.figures(super().replay(inputs), backup)
        backup.restore()
        self.make_room()
        with torch.random.fork_rng(gpus, enabled=undo):
            outputs = self.function(*inputs)
        difference = self.first_difference(replayed, self.figures(outputs, backup))
        if undo:
            backup.restore()
        if not self.on_any_rank(bool(difference)):
            return outputs
        difference = difference or "another rank's result differs"
        if has_unchecked_steps:
            raise UserError(
                f"the CUDA graph's steps have gone wrong: {difference}. The last step known to be right is "
                f"{self.last_right_step}, and nothing later was saved.\n"
                "Run the same command with --cuda_graphs=False. It resumes from the last checkpoint."
            )
        self.give_up(difference)
        return outputs

    def figures(self, outputs: Any, backup: Any) -> dict[str, tuple[float, float]]:
        """What a step did, each with the absolute error that it may have. This waits for the GPU."""
        sums, grad_norm = outputs
        losses = {name: (value.sum().item(), 1e-6) for name, value in sums.items() if name.endswith("loss")}
        return losses | {"gradient norm": (grad_norm.item(), 1e-9)} | backup.changes()

    def first_difference(self, replayed: dict[str, Any], plain: dict[str, Any]) -> str:
        is_rounded = self.optimizer.cfg.precision != "fp32"
        for name, (expected, slack) in plain.items():
            if not math.isfinite(expected):  # an overflow in fp16, or a divergence that the loop will report
                break
            found, tolerance = replayed[name][0], (LOSS_TOLERANCE if name == "loss" else NORM_TOLERANCE)[is_rounded]
            if not math.isclose(found, expected, rel_tol=tolerance, abs_tol=slack):
                return f"a step's {name} is {found:.6g} with the graph, and {expected:.6g} without"
        return ""
