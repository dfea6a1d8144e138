"""Time whole prepare.py commands, with the tokenizer given, against the `datasets` pipeline of peer_datasets.py.

    python -m benchmarks.preparation corpus.parquet --copies 4 40

The reference runs once, on the first number of copies.
"""

import argparse
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import ROOT, median_and_range, print_table, python


def timed(arguments: list[str], out: Path) -> tuple[float, float]:
    """Seconds, and the peak resident MB of its largest process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"{' '.join(arguments)} failed")
    shutil.rmtree(out)
    return seconds, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parquet", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--rounds", type=int, default=3, help="at the first number of copies")
    args = parser.parse_args()
    engines = [engine for engine in ("tiktoken", "gigatoken") if importlib.util.find_spec(engine)]
    rows: list[list[object]] = []
    with tempfile.TemporaryDirectory() as scratch:
        corpus, tokenizer, out = (Path(scratch) / name for name in ("corpus", "tokenizer", "out"))
        corpus.mkdir()
        python("tokenizer.py", f"--corpus={args.parquet.resolve()}", f"--data_dir={tokenizer}")
        for copies in sorted(args.copies):
            for copy in range(copies):
                shutil.copyfile(args.parquet, corpus / f"{copy}.parquet")
            first = not rows
            if first:
                reference, memory = timed(
                    ["-m", "benchmarks.peer_datasets", str(corpus), str(tokenizer), str(out)], out
                )
                rows.append(
                    ["Reference", copies, f"{reference:.1f}", f"{reference / copies:.2f}", "1.0", f"{memory:,.0f}"]
                )
            for engine in engines:
                command = [
                    "prepare.py",
                    f"--corpus={corpus}",
                    f"--tokenizer={tokenizer}",
                    f"--data_dir={out}",
                    f"--engine={engine}",
                ]
                seconds, peaks = zip(*(timed(command, out) for _ in range(args.rounds if first else 1)), strict=True)
                middle = statistics.median(seconds)
                ratio = f"{reference / middle:.1f}" if first else ""
                rows.append(
                    [
                        engine,
                        copies,
                        median_and_range(seconds, ".1f"),
                        f"{middle / copies:.2f}",
                        ratio,
                        f"{max(peaks):,.0f}",
                    ]
                )
    print_table(["Pipeline", "Copies", "Seconds", "Seconds per copy", "Times faster", "Peak MB"], rows)


if __name__ == "__main__":
    main()
