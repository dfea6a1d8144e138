"""Compare the tokens/s of spark_moe.py with the dense model, with 64 experts, and with transformers' Mixtral.

    python -m benchmarks.experts --batch_size=16

The runs alternate. After the first round, Mixtral runs only at its fastest setting. Other flags are passed to all runs.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from bench import write_synthetic_data
from benchmarks.common import median_and_range, print_table, timed_run

OURS = ["train.py", "configs/spark_moe.py"]
MIXTRAL = ["-m", "benchmarks.peer_trainer", "configs/spark_moe.py"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--intervals", type=int, default=4, help="timed intervals in a round")
    parser.add_argument("--interval", type=int, default=1, help="steps in an interval; use 10 or more on a GPU")
    parser.add_argument("--peer_micro_batch", type=int, default=4)
    args, flags = parser.parse_known_args()
    peer = [*MIXTRAL, f"--micro_batch_size={args.peer_micro_batch}"]
    # Each run's command and, for Mixtral, its experts_implementation.
    entrants = {
        "8 experts": (OURS, ""),
        "Dense": (["train.py", "configs/spark_v4.py"], ""),
        "64 experts": ([*OURS, "--n_experts=64"], ""),
        "Mixtral, grouped_mm": ([*peer, "--compile=False"], "grouped_mm"),
        "Mixtral, grouped_mm, compiled": ([*peer, "--compile=True"], "grouped_mm"),
        "Mixtral, a loop over experts": ([*peer, "--compile=False"], "eager"),
    }
    speeds: dict[str, list[float]] = {name: [] for name in entrants}
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic_data(Path(folder) / "data", 4096, 2**23, 4097)
        for _ in range(args.rounds):
            for name, (command, kernel) in entrants.items():
                env = os.environ | {"EXPERTS_IMPLEMENTATION": kernel}
                try:
                    timing = timed_run([*command, *flags], Path(folder), args.intervals, args.interval, env)
                except SystemExit as failure:
                    if not kernel:
                        raise
                    print(f"{name} does not run here: {str(failure).strip().splitlines()[-1]}", file=sys.stderr)
                else:
                    speeds[name].append(timing.tokens_per_s)
            best = max((name for name in entrants if entrants[name][1]), key=speeds.__getitem__)
            entrants = {name: entrant for name, entrant in entrants.items() if name == best or not entrant[1]}
    base = statistics.median(speeds["8 experts"])
    print_table(
        ["Run", "Tokens/s", "8 experts / this"],
        (
            [name, median_and_range(values), f"{base / statistics.median(values):.2f}"]
            for name, values in speeds.items()
            if values
        ),
    )


if __name__ == "__main__":
    main()
