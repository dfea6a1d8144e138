"""Kill a run with SIGKILL at seeded random moments, and check that it ends exactly like an uninterrupted run.

    python -m benchmarks.faults --kills=50

Each kill comes a random time after the run has saved a new checkpoint. The run saves every other step, so many kills
interrupt a save. Every checkpoint that is left must equal the uninterrupted run's for that step, byte for byte, and so
must final/ and the losses in metrics.jsonl.
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import write_synthetic_data
from benchmarks.common import ROOT, print_table, rows_of
from nanospark.common.model_folder import checkpoints_in

MODEL = [
    "--dim=64",
    "--ffn_dim=128",
    "--n_layers=2",
    "--n_heads=4",
    "--seq_len=32",
    "--batch_size=4",
    "--compile=False",
]
STEP_FLAGS = ["--log_every=1", "--eval_every=7", "--save_every=2", "--device=cpu"]
STEPS_PER_KILL = 10


def launch(flags: list[str], n_ranks: int) -> list[subprocess.Popen[bytes]]:
    """Start the ranks ourselves, with torchrun's environment variables, so that we can kill them directly."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    env = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(n_ranks),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "train.py", *flags]
    return [
        subprocess.Popen(command, cwd=ROOT, env=env | {"RANK": str(rank)}, stderr=subprocess.DEVNULL)
        for rank in range(n_ranks)
    ]


def finish(flags: list[str], n_ranks: int) -> None:
    if any(rank.wait() for rank in launch(flags, n_ranks)):
        sys.exit(f"train.py {' '.join(flags)} failed")


def same_tensors(folder: Path, other: Path) -> bool:
    return all((folder / file.name).read_bytes() == file.read_bytes() for file in other.glob("*.safetensors"))


def trial(scratch: Path, n_ranks: int, optimizer: str, n_kills: int, seed: int) -> tuple[int, int, bool]:
    """How many kills left an identical checkpoint, how many came during a save, and if the result is identical."""
    flags = [
        *MODEL,
        *STEP_FLAGS,
        f"--optimizer={optimizer}",
        f"--data_dir={scratch / 'data'}",
        f"--max_steps={STEPS_PER_KILL * (n_kills + 2)}",
    ]
    uninterrupted, killed = scratch / f"uninterrupted_{n_ranks}_{optimizer}", scratch / f"killed_{n_ranks}_{optimizer}"
    finish([*flags, f"--out_dir={uninterrupted}", "--keep_checkpoints=100000"], n_ranks)
    step_seconds = rows_of(uninterrupted, "loss")[-1]["seconds"] / len(rows_of(uninterrupted, "loss"))
    rng, identical, in_save = random.Random(seed), 0, 0
    for _ in range(n_kills):
        last = checkpoints_in(killed)[:1]
        ranks = launch([*flags, f"--out_dir={killed}"], n_ranks)
        while checkpoints_in(killed)[:1] == last and all(rank.poll() is None for rank in ranks):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 6 * step_seconds))
        for rank in rng.sample(ranks, n_ranks):
            rank.kill()
        if -signal.SIGKILL not in [rank.wait() for rank in ranks]:
            sys.exit("the run ended before it could be killed")
        in_save += any(killed.glob("checkpoints/.step_*"))
        identical += all(
            same_tensors(left, uninterrupted / "checkpoints" / left.name) for left in checkpoints_in(killed)
        )
    finish([*flags, f"--out_dir={killed}"], n_ranks)
    logs = [
        [(row["step"], row.get("loss"), row.get("val_loss")) for row in rows_of(run, "step")]
        for run in (killed, uninterrupted)
    ]
    return identical, in_save, same_tensors(killed / "final", uninterrupted / "final") and logs[0] == logs[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50, help="for each number of ranks")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--optimizer", default="muon", help="muon also trains embeddings and norms with AdamW")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic_data(Path(folder) / "data", 512, 3000, 200)  # an epoch is 23 steps
        results = {n: trial(Path(folder), n, args.optimizer, args.kills, args.seed) for n in args.ranks}
    print_table(
        ["Ranks", "Kills with identical checkpoints", "Kills during a save", "Identical final model and losses"],
        (
            [n, f"{identical} of {args.kills}", in_save, same_end]
            for n, (identical, in_save, same_end) in results.items()
        ),
    )
    return 0 if all(identical == args.kills and same_end for identical, _, same_end in results.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
