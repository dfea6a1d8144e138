"""Check and time CUDA graphs on real train.py commands, for benchmarks.gpu. Without a GPU it uses the stand-in.

    python -m benchmarks.graphs weights FORK FLAGS...    how far a graphed run's weights end from the plain run's
    python -m benchmarks.graphs speed FORK FLAGS...      tokens/s and the GPU's busy share, with and without a graph

FORK is none, or a fork that changes a Python number on a schedule: momentum or attribute. It prints one line of JSON.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import train
from benchmarks.common import overridden
from benchmarks.stand_in import cuda_graphs_on_the_cpu
from common.model_folder import checkpoints_in
from pretrained.weights import read_tensors
from runtime.graphs import GraphedStep
from training.logger import Logger

ON_GPU = torch.cuda.is_available()
WARM_UP, TIMED, PROFILED = (40, 30, 5) if ON_GPU else (12, 1, 1)  # steps; chat meets its shapes in the warm-up


@contextmanager
def running(fork: str) -> Iterator[list[Any]]:
    """Applies the fork, whose number changes after steps 4 and 5. Yields a list that collects each GraphedStep."""
    steps: list[Any] = []
    optimizers: list[Any] = []
    real_optimizer, real_show = train.Optimizer, Logger.show_step

    def change(model: Any, step: int) -> None:
        if fork == "momentum":
            optimizers[-1].cfg = replace(optimizers[-1].cfg, muon_momentum=0.5 + 0.2 * min(max(step - 3, 0), 2))
        elif fork == "attribute":
            model.norm.eps = 0.1 ** (5 - 2 * min(max(step - 3, 0), 2))

    def new_optimizer(model: Any, *arguments: Any) -> Any:
        optimizers.append(real_optimizer(model, *arguments))
        change(model, 5 if checkpoints_in(Path(optimizers[-1].cfg.out_dir)) else 0)
        return optimizers[-1]

    def new_step(*arguments: Any) -> Any:
        steps.append(GraphedStep(*arguments))
        return steps[-1]

    def show_step(logger: Logger) -> None:
        change(logger.model, logger.progress.step)
        real_show(logger)

    with ExitStack() as patches:
        patches.enter_context(patch.multiple(train, Optimizer=new_optimizer, GraphedStep=new_step))
        patches.enter_context(patch.object(Logger, "show_step", show_step))
        if not ON_GPU:
            patches.enter_context(cuda_graphs_on_the_cpu())
        yield steps


def weights(fork: str, flags: list[str], scratch: Path) -> dict[str, Any]:
    """The graphed run also evaluates and resumes. `error` is relative to how far training moved the weights."""

    def run(name: str, *more: str) -> torch.Tensor:
        train.main(overridden([*flags, "--max_steps=24", "--eval_every=10", f"--out_dir={scratch / name}", *more]))
        newest = checkpoints_in(scratch / name)[0]
        file = next(filter(Path.exists, (newest / "trained.safetensors", newest / "model.safetensors")))
        return torch.cat([tensor.flatten() for _, tensor in read_tensors(file)])

    with running(fork) as steps:
        start, plain = run("start", "--cuda_graphs=False", "--stop_at_step=1"), run("plain", "--cuda_graphs=False")
        run("graphed", "--stop_at_step=13")
        error = ((run("graphed") - plain).norm() / (plain - start).norm()).item()
    return {"error": error, "graphs": len(steps[-1].graphs)}


def speed(fork: str, flags: list[str], scratch: Path) -> dict[str, Any]:
    """One run, which drops its graphs half way. "Busy" is the kernels' time over the time of unprofiled steps."""
    marks: list[tuple[float, int]] = []
    busy_seconds: list[float] = []
    profiler, period = None, WARM_UP + TIMED + PROFILED

    def show_step(logger: Logger) -> None:
        nonlocal profiler
        real_show(logger)
        if (at := (logger.progress.step - 1) % period + 1) not in (WARM_UP, WARM_UP + TIMED, period):
            return
        if ON_GPU:
            torch.cuda.synchronize()
        if at != period:
            marks.append((time.perf_counter(), logger.progress.tokens))
        if at == WARM_UP + TIMED and ON_GPU:
            (profiler := torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])).start()
        if at == period:
            if profiler:
                profiler.stop()
                kernels = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
                busy_seconds.append(sum(event.device_time_total for event in kernels) / 1e6 / PROFILED)
            steps[-1].give_up("the benchmark now times the plain step")

    quiet = ["--eval_every=0", "--save_every=0", "--log_every=10", "--max_steps=1000", f"--stop_at_step={2 * period}"]
    with running(fork) as steps:
        real_show = Logger.show_step
        with patch.object(Logger, "show_step", show_step):
            train.main(overridden([*flags, *quiet, f"--out_dir={scratch / 'run'}"]))
    results = {}
    for number, name in enumerate(("graph", "plain")):
        (start, before), (end, after) = marks[2 * number : 2 * number + 2]
        busy = busy_seconds[number] * TIMED / (end - start) if ON_GPU else None
        results[name] = {"tokens_per_s": (after - before) / (end - start), "busy": busy}
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({"weights": weights, "speed": speed}[sys.argv[1]](sys.argv[2], sys.argv[3:], Path(folder))))
