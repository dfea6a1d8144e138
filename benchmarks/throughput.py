"""Tokens a second beside the peers that are installed: in turns, on the same shape, batch, precision and threads.

    python -m benchmarks.throughput configs/spark_v4.py --batch_size=16 --micro_batches 2 16

Every entrant tries each micro-batch once, and runs the later rounds at its best. Other flags go to all entrants.
"""

import argparse
import importlib.util
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import print_table, python, rows_of, spread
from config import load_config
from synthetic import write_synthetic_data

REFERENCE = "Trainer, eager"
# The package that each needs, and its command.
ENTRANTS = {
    REFERENCE: ("accelerate", ["-m", "benchmarks.peer_trainer"], ["--compile=False"]),
    "Trainer, compiled": ("accelerate", ["-m", "benchmarks.peer_trainer"], ["--compile=True"]),
    "litgpt": ("litgpt", ["-m", "benchmarks.peer_litgpt"], []),
    "nanospark, eager": ("torch", ["train.py"], ["--compile=False"]),
    "nanospark": ("torch", ["train.py"], []),
}


class Timing(NamedTuple):
    tokens_per_s: float
    peak_memory_mb: float


def time_one(name: str, flags: list[str], scratch: Path) -> Timing:
    _, command, own_flags = ENTRANTS[name]
    run = Path(tempfile.mkdtemp(dir=scratch))
    python(*command, *flags, *own_flags, f"--out_dir={run}")
    rows = rows_of(run, "seconds")[1:]  # the first two intervals are the warm-up
    speeds = [(b["tokens"] - a["tokens"]) / (b["seconds"] - a["seconds"]) for a, b in itertools.pairwise(rows)]
    return Timing(statistics.median(speeds), rows[-1]["peak_memory_mb"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("config")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--intervals", type=int, default=4, help="timed intervals in a round")
    parser.add_argument("--interval", type=int, default=1, help="steps in an interval; use 10 or more on a GPU")
    parser.add_argument("--micro_batches", type=int, nargs="+")
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    args, flags = parser.parse_known_args()
    cfg = load_config([args.config, *flags])
    names = [name for name in args.entrants if importlib.util.find_spec(ENTRANTS[name][0])]
    sizes = args.micro_batches or [cfg.micro_batch_size or cfg.batch_size]
    timings: dict[str, dict[int, list[Timing]]] = {name: {size: [] for size in sizes} for name in names}
    best = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch, steps = Path(folder), (args.intervals + 2) * args.interval
        write_synthetic_data(scratch / "data", cfg.vocab_size, 2**23, cfg.seq_len + 1)
        flags = [
            args.config,
            *(flag for flag in flags if not flag.startswith("--vocab_size")),
            f"--data_dir={scratch / 'data'}",
        ]
        flags += [f"--max_steps={steps}", f"--log_every={args.interval}", "--eval_every=0", "--save_every=0"]
        for _, name in itertools.product(range(args.rounds), names):
            for size in [best[name]] if name in best else sizes:
                timings[name][size].append(time_one(name, [*flags, f"--micro_batch_size={size}"], scratch))
            best.setdefault(name, max((runs[0], size) for size, runs in timings[name].items())[1])

    speeds = {name: [timing.tokens_per_s for timing in timings[name][best[name]]] for name in names}
    base = statistics.median(speeds[names[0]])
    print_table(
        [
            "Entrant",
            "Best micro-batch",
            "Tokens a second",
            "Ratio",
            *(f"Peak MB at micro-batch {size}" for size in sizes),
        ],
        (
            [name, best[name], spread(speeds[name]), f"{statistics.median(speeds[name]) / base:.2f}"]
            + [f"{timings[name][size][-1].peak_memory_mb:,.0f}" for size in sizes]
            for name in names
        ),
    )


if __name__ == "__main__":
    main()
