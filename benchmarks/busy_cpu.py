"""Time training on a quiet CPU and beside one busy process, with and without runtime/busy_cpu.py.

    python -m benchmarks.busy_cpu out/books/plan.py

It takes train.py's keys, and needs prepared data. Two trainers take turns, so that both see the same drift in speed.
"""

import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Connection

from benchmarks.common import print_table

# A setting of the user's turns busy_cpu.py off, and this one is libgomp's default.
SETTINGS = {"always spinning": {"GOMP_SPINCOUNT": "300000"}, "nanospark": {}}


def trainer(pipe: Connection, argv: list[str], env: dict[str, str]) -> None:
    """Receive a number of steps, run them, and send back the seconds per step."""
    os.environ.update(env)  # before torch is imported
    import torch

    import train
    from config import load_config
    from nanospark.devices.device import training_backends
    from nanospark.objectives.causal import batches_from
    from nanospark.training.resolve import resolved_objective
    from optim import Optimizer

    objective = resolved_objective(load_config(argv), argv, device := torch.device("cpu"))
    with training_backends(device, "fp32", objective.model_config.dim, objective.lengths_vary):
        model, batches = train.build_model(objective, device, "fp32"), batches_from(0, objective, device)
        optimizer, scaler = (
            Optimizer(model, objective.cfg, model.config.dim),
            torch.amp.GradScaler("cpu", enabled=False),
        )
        if objective.cfg.compile:
            train.compile_model(model, objective, device)
        while n_steps := pipe.recv():
            started = time.perf_counter()
            for _ in range(n_steps):
                train.train_step(model, optimizer, scaler, "fp32", *next(batches))
            pipe.send((time.perf_counter() - started) / n_steps)


def main() -> None:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, env in SETTINGS.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=trainer, args=(theirs, sys.argv[1:], env), daemon=True).start()
        theirs.close()

    def take_turns(n_rounds: int, n_steps: int) -> dict[str, list[float]]:
        seconds: dict[str, list[float]] = {name: [] for name in pipes}
        for _, name in itertools.product(range(n_rounds), pipes):
            pipes[name].send(n_steps)
            seconds[name].append(pipes[name].recv())
            time.sleep(0.02)  # until its threads have stopped spinning
        return seconds

    take_turns(2, 5)  # compiles
    quiet = take_turns(40, 2)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            busy = take_turns(2, 25)
        finally:
            other.kill()
    for pipe in pipes.values():
        pipe.send(0)
    for process in context.active_children():
        process.join()
    base, rows = quiet["always spinning"], []
    for name in pipes:
        when_quiet = statistics.median(a / b for a, b in zip(base, quiet[name], strict=True))
        rows.append([name, f"{when_quiet:.3f}", f"{statistics.mean(base) / statistics.mean(busy[name]):.3f}"])
    print_table(["Threads", "Speed when quiet", "Speed when busy"], rows)


if __name__ == "__main__":
    main()
