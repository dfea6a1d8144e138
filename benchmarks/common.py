"""Helpers for the benchmarks: run a command, read its log, and print a Markdown table."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nanospark.common.storage import read_metrics

ROOT = Path(__file__).resolve().parent.parent


def answer_help(usage: str | None) -> None:
    """For a benchmark that has no argparse."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(usage)
        sys.exit(0)


def overridden(arguments: Iterable[object]) -> list[str]:
    """Of several --key=value with one key, keep the last. Our commands refuse a key that is given twice."""
    texts = list(map(str, arguments))
    keys = [text.partition("=")[0] if text.startswith("--") and "=" in text else None for text in texts]
    return [text for n, text in enumerate(texts) if keys[n] in (None, "--task") or keys[n] not in keys[n + 1 :]]


def python(*arguments: object, env: dict[str, str] | None = None) -> str:
    """Run Python in the checkout, and return its stdout. It gets one GPU, unless it is torchrun."""
    if "torch.distributed.run" not in arguments:
        env = dict(env or os.environ)
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    done = subprocess.run(
        [sys.executable, *overridden(arguments)], cwd=ROOT, env=env, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def rows_of(run: Path, key: str) -> list[dict[str, Any]]:
    """The rows of a run's metrics.jsonl that have `key`."""
    path = run / "metrics.jsonl"
    return [row for row in (read_metrics(path) if path.exists() else []) if key in row]


class Timing(NamedTuple):
    tokens_per_s: float
    peak_memory_mb: float


def timed_run(
    command: list[str],
    scratch: Path,
    n_intervals: int,
    interval: int,
    env: dict[str, str] | None = None,
    stop_early: bool = False,
) -> Timing:
    """Run train.py or another trainer on scratch/data. The speed is the median over intervals of `interval` steps.

    The first two intervals are warm-up. With `stop_early`, train.py runs the same steps but writes no final/.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as run:
        n_steps = (n_intervals + 2) * interval
        step_flags = [
            f"--max_steps={n_steps + stop_early}",
            f"--log_every={interval}",
            "--eval_every=0",
            "--save_every=0",
        ]
        step_flags += [f"--stop_at_step={n_steps}"] if stop_early else []
        python(*command, *step_flags, f"--data_dir={scratch / 'data'}", f"--out_dir={run}", env=env)
        rows = rows_of(Path(run), "seconds")[1:]
    speeds = [(b["tokens"] - a["tokens"]) / (b["seconds"] - a["seconds"]) for a, b in itertools.pairwise(rows)]
    return Timing(statistics.median(speeds), rows[-1]["peak_memory_mb"])


def median_and_range(values: Sequence[float], style: str = ",.0f") -> str:
    middle = format(statistics.median(values), style)
    return f"{middle} ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else middle


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
