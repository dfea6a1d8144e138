"""Compare tokens/s with the other trainers that are installed, on the same model, batch and threads.

    python -m benchmarks.throughput configs/spark_v4.py --batch_size=16 --micro_batches 2 16

The trainers alternate. In the first round each tries every micro-batch size, and the other trainers also every
precision that might be their fastest. Later rounds use the fastest setting. A micro-batch that runs out of memory is
halved until it fits. Other flags are passed to all trainers.
"""

import argparse
import importlib.util
import itertools
import statistics
import tempfile
from pathlib import Path

from bench import write_synthetic_data
from benchmarks.common import Timing, median_and_range, print_table, timed_run
from benchmarks.peer_common import peer_precisions
from config import load_config

REFERENCE = "Trainer, eager"
# For each trainer: the package that it needs, its command, and its own flags.
ENTRANTS = {
    REFERENCE: ("accelerate", ["-m", "benchmarks.peer_trainer"], ["--compile=False"]),
    "Trainer, compiled": ("accelerate", ["-m", "benchmarks.peer_trainer"], ["--compile=True"]),
    "litgpt": ("litgpt", ["-m", "benchmarks.peer_litgpt"], []),
    "nanospark": ("torch", ["train.py"], []),
}


def timed_fitting(command: list[str], size: int, scratch: Path, n_intervals: int, interval: int) -> tuple[int, Timing]:
    while True:
        try:
            return size, timed_run([*command, f"--micro_batch_size={size}"], scratch, n_intervals, interval)
        except SystemExit as failure:
            if size == 1 or "out of memory" not in str(failure):
                raise
            size = max(smaller for smaller in range(1, size // 2 + 1) if size % smaller == 0)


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
    timings: dict[str, dict[tuple[str, int], list[Timing]]] = {name: {} for name in names}  # by precision and size
    best: dict[str, tuple[str, int]] = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_synthetic_data(scratch / "data", cfg.vocab_size, 2**23, cfg.seq_len + 1)
        flags = [args.config, *(flag for flag in flags if not flag.startswith("--vocab_size"))]
        for _, name in itertools.product(range(args.rounds), names):
            _, script, own_flags = ENTRANTS[name]
            precisions = [cfg.precision] if name == "nanospark" else peer_precisions(cfg)
            for precision, wanted in [best[name]] if name in best else itertools.product(precisions, sizes):
                command = [*script, *flags, *own_flags, f"--precision={precision}"]
                size, timing = timed_fitting(command, wanted, scratch, args.intervals, args.interval)
                timings[name].setdefault((precision, size), []).append(timing)
            best.setdefault(name, max((runs[0], setting) for setting, runs in timings[name].items())[1])

    speeds = {name: [timing.tokens_per_s for timing in timings[name][best[name]]] for name in names}
    base = statistics.median(speeds[names[0]])

    def peaks(name: str) -> str:
        tried = ((size, runs[-1]) for (precision, size), runs in timings[name].items() if precision == best[name][0])
        return "; ".join(f"{timing.peak_memory_mb:,.0f} at {size}" for size, timing in tried)

    print_table(
        ["Run", "Precision", "Best micro-batch", "Tokens/s", "Ratio", "Peak MB, by micro-batch"],
        (
            [
                name,
                *best[name],
                median_and_range(speeds[name]),
                f"{statistics.median(speeds[name]) / base:.2f}",
                peaks(name),
            ]
            for name in names
        ),
    )


if __name__ == "__main__":
    main()
