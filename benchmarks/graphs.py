"""Check and time CUDA graphs on real train.py commands, for benchmarks.gpu. Without a GPU it uses the stand-in.

    python -m benchmarks.graphs weights FORK FLAGS...    how far a graphed run's weights end from the plain run's
    python -m benchmarks.graphs speed FORK FLAGS...      tokens/s and the GPU's busy share, with and without a graph

FORK is none, or a fork that changes something on a schedule: momentum, attribute, storage, or hidden, which only a
comparison with a plain step can find. With no_replay, a replay does nothing. It prints one line of JSON.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import train
from benchmarks.common import answer_help, overridden
from benchmarks.stand_in import Graph, cuda_graphs_on_the_cpu
from model import RMSNorm
from nanospark.common.errors import UserError
from nanospark.common.model_folder import checkpoints_in
from nanospark.devices.graphs import GraphedStep
from nanospark.model_files.weights import read_tensors
from nanospark.training.clock import Progress
from nanospark.training.logger import Logger

ON_GPU = torch.cuda.is_available()
WARM_UP, TIMED, PROFILED = (40, 30, 5) if ON_GPU else (12, 1, 1)  # steps; chat meets its shapes in the warm-up


@contextmanager
def running(fork: str, after_step: Callable[[Progress], None] = lambda progress: None) -> Iterator[list[int]]:
    """Applies the fork, whose number changes after steps 4 and 5. Yields each graphed run's number of graphs."""
    n_graphs: list[int] = []
    models: list[Any] = []
    optimizers: list[Any] = []
    factor, real_norm = np.ones(1), RMSNorm.forward
    graph_class = torch.cuda.CUDAGraph if ON_GPU else Graph
    faults: dict[str, Any] = {
        "hidden": patch.object(RMSNorm, "forward", lambda norm, x: real_norm(norm, x) * float(factor[0])),
        "no_replay": patch.object(graph_class, "replay", lambda graph: None),
    }
    real_optimizer, real_show, real_close = train.Optimizer, Logger.show_progress, GraphedStep.close

    def change(model: Any, step: int) -> None:
        if fork == "momentum":
            optimizers[-1].cfg = replace(optimizers[-1].cfg, muon_momentum=0.5 + 0.2 * min(max(step - 3, 0), 2))
        elif fork == "attribute":
            model.norm.eps = 0.1 ** (5 - 2 * min(max(step - 3, 0), 2))
        elif fork == "storage" and step == 4:
            model.norm.weight.data = model.norm.weight.data.clamp(max=0.9)
        elif fork == "hidden":
            factor[0] = 1.0 if step < 4 else 2.0

    def new_optimizer(model: Any, *arguments: Any) -> Any:
        models[:] = [model]
        optimizers[:] = [real_optimizer(model, *arguments)]
        change(model, 5 if checkpoints_in(Path(optimizers[-1].cfg.out_dir)) else 0)
        return optimizers[-1]

    def close(step: GraphedStep) -> None:
        n_graphs.append(len(step.graphs))
        real_close(step)

    def show_progress(logger: Logger, progress: Progress) -> None:
        change(models[-1], progress.step)
        real_show(logger, progress)
        after_step(progress)

    with (
        patch.object(train, "Optimizer", new_optimizer),
        patch.object(GraphedStep, "close", close),
        patch.object(Logger, "show_progress", show_progress),
        faults.get(fork, nullcontext()),
        nullcontext() if ON_GPU else cuda_graphs_on_the_cpu(),
    ):
        yield n_graphs


def weights(fork: str, flags: list[str], scratch: Path) -> dict[str, Any]:
    """The graphed run also evaluates and resumes. `error` is relative to how far training moved the weights."""

    def run(name: str, *more: str) -> torch.Tensor:
        train.main(overridden([*flags, "--max_steps=24", "--eval_every=10", f"--out_dir={scratch / name}", *more]))
        newest = checkpoints_in(scratch / name)[0]
        file = next(filter(Path.exists, (newest / "trained.safetensors", newest / "model.safetensors")))
        return torch.cat([tensor.flatten() for _, tensor in read_tensors(file)])

    with running(fork) as n_graphs:
        start, plain = run("start", "--cuda_graphs=False", "--stop_at_step=1"), run("plain", "--cuda_graphs=False")
        advised = []
        try:
            run("graphed", "--stop_at_step=13")
        except UserError as error:
            if fork != "hidden" or "--cuda_graphs=False" not in str(error):
                raise
            advised = ["--cuda_graphs=False"]
        distance = (run("graphed", *advised) - plain).norm() / (plain - start).norm()
    return {"error": distance.item(), "graphs": n_graphs[-1], "was_stopped": bool(advised)}


def timed(fork: str, flags: list[str]) -> dict[str, Any]:
    """`busy` is the kernels' time in profiled steps, over the wall time of steps that are not profiled."""
    marks: list[tuple[float, int]] = []
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if ON_GPU else None
    last = WARM_UP + TIMED + PROFILED

    def after_step(progress: Progress) -> None:
        if progress.step in (WARM_UP, WARM_UP + TIMED, last):
            if ON_GPU:
                torch.cuda.synchronize()
            marks.append((time.perf_counter(), progress.tokens))
            if profiler and progress.step > WARM_UP:
                (profiler.stop if progress.step == last else profiler.start)()

    quiet = ["--eval_every=0", "--save_every=0", "--log_every=10", "--max_steps=1000", f"--stop_at_step={last}"]
    real_check, check_seconds = GraphedStep.run_both_ways, [0.0]

    def timed_check(*arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        outputs = real_check(*arguments, **options)
        check_seconds.append(time.perf_counter() - started)
        return outputs

    with running(fork, after_step) as n_graphs, patch.object(GraphedStep, "run_both_ways", timed_check):
        train.main(overridden([*flags, *quiet]))
    (start, before), (end, after), busy = marks[0], marks[1], None
    if profiler:
        kernels = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
        busy = sum(event.device_time_total for event in kernels) / 1e6 / PROFILED * TIMED / (end - start)
    speeds = {"tokens_per_s": (after - before) / (end - start), "busy": busy, "graphs": sum(n_graphs)}
    return speeds | {"steps_per_check": check_seconds[-1] / (end - start) * TIMED}


def speed(fork: str, flags: list[str], scratch: Path) -> dict[str, Any]:
    runs = {"graph": True, "plain": False}
    return {
        name: timed(fork, [*flags, f"--cuda_graphs={on}", f"--out_dir={scratch / name}"]) for name, on in runs.items()
    }


if __name__ == "__main__":
    answer_help(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({"weights": weights, "speed": speed}[sys.argv[1]](sys.argv[2], sys.argv[3:], Path(folder))))
