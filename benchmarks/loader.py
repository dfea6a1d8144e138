"""Measure the data loader's start-up time and resident memory, on small and large token files.

python -m benchmarks.loader --gigabytes 1 10
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import print_table, python
from config import Config
from data import Dataset
from nanospark.devices.device import peak_resident_bytes

BATCHES, BATCH_SIZE = 2000, 256


def grow(folder: Path, n_bytes: int) -> None:
    """Repeat train.bin until it has `n_bytes`. A sparse file would be unrealistically fast to read."""
    block = np.fromfile(folder / "train.bin", np.uint16, count=2**20).tobytes()
    with (folder / "train.bin").open("ab") as file:
        while file.tell() < n_bytes:
            file.write(block)
        meta = json.loads((folder / "meta.json").read_text())
        meta["train"]["tokens"] = file.tell() // 2
    (folder / "meta.json").write_text(json.dumps(meta))


def measure(folder: str) -> list[str]:
    started = time.perf_counter()
    data = Dataset(Config(data_dir=folder))
    data.read(np.arange(BATCH_SIZE))
    ready, before = time.perf_counter(), peak_resident_bytes()
    for batch in range(1, BATCHES + 1):
        data.read(batch * BATCH_SIZE + np.arange(BATCH_SIZE))
    each, after = (time.perf_counter() - ready) / BATCHES, peak_resident_bytes()
    return [f"{1e3 * (ready - started):.0f}", f"{before / 1e6:.0f}", f"{after / 1e6:.0f}", f"{1e3 * each:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--measure", help=argparse.SUPPRESS)  # each size is measured in a fresh process
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
        return
    from bench import write_synthetic_data  # imported here, so that it adds nothing to the measured memory

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "data"
        write_synthetic_data(folder, 4096, 2**20, 1024)
        for size in sorted(args.gigabytes):
            grow(folder, int(size * 1e9))
            rows.append([f"{size:g} GB", *json.loads(python("-m", "benchmarks.loader", f"--measure={folder}"))])
    print_table(
        ["train.bin", "ms to the first batch", "Resident MB then", f"After {BATCHES:,} batches", "ms per batch"], rows
    )


if __name__ == "__main__":
    main()
