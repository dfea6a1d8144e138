"""Give nanochat's CPU recipe and our plan the same text, cores and minutes, and score both in bits per byte.

    pip install psutil rustbpe tiktoken wandb
    python -m benchmarks.nanochat_race train.parquet val.parquet --minutes=3 --out_dir=out/nanochat_race

nanochat is cloned into out_dir. It spends all the minutes on steps, while ours also cover starting, compiling and
evaluating. Its "published" entrants are runs/runcpu.sh at each depth. That recipe is meant for half an hour, so the
"scaled" entrants get a smaller vocabulary, context and batch. Finished entrants in out_dir are kept.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.parquet

from benchmarks.common import ROOT, print_table, python, rows_of
from nanospark.text_readers.sources import Corpus

COMMIT = "92d63d4e8bb4df75c3b71618f31ddde2378b2bcd"
RECIPES = {"published": (32768, 512, 32), "scaled": (8192, 256, 8)}  # vocabulary, context, sequences per step
PIECE = re.compile(r".{1,1000}(?=\s|$)|\S+", re.DOTALL)
TIMED_STEPS = 8
Result = tuple[int, float, float]  # tokens trained on, seconds, bits per byte


def write_shards(train: str, val: str, folder: Path) -> None:
    """nanochat reads rows in order and crops each to its context, so we cut and shuffle the training text for it."""
    pieces = [piece for document in Corpus(train).documents() for piece in PIECE.findall(document.text)]
    random.Random(0).shuffle(pieces)
    folder.mkdir(parents=True, exist_ok=True)
    for name, texts in (("0_train", pieces), ("1_val", [document.text for document in Corpus(val).documents()])):
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), folder / f"{name}.parquet", row_group_size=1024)


def run_nanochat(args: argparse.Namespace, recipe: str, depth: int) -> Result:
    clone, home, (vocab_size, context, rows) = args.out_dir / "nanochat", args.out_dir / recipe, RECIPES[recipe]
    path = os.pathsep.join(filter(None, (str(clone), os.environ.get("PYTHONPATH"))))
    run = partial(python, env=os.environ | {"NANOCHAT_BASE_DIR": str(home), "PYTHONPATH": path})
    if not clone.exists():
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", args.source, clone], check=True)
    subprocess.run(["git", "-C", clone, "checkout", "--quiet", COMMIT], check=True)
    if not (home / "tokenizer/token_bytes.pt").exists():
        write_shards(args.train, args.val, home / "base_data_climbmix")
        run("-P", "-m", "scripts.tok_train", f"--vocab-size={vocab_size}")

    def step_seconds(n_steps: int) -> list[float]:
        flags = [f"--depth={depth}", f"--max-seq-len={context}", f"--device-batch-size={rows}", "--head-dim=64"]
        flags += [f"--total-batch-size={rows * context}", "--window-pattern=L", "--device-type=cpu"]
        flags += ["--eval-every=-1", "--core-metric-every=-1", "--sample-every=-1", f"--model-tag={depth}_{n_steps}"]
        log = run("-P", "-m", "scripts.base_train", *flags, f"--num-iterations={n_steps}")
        return [float(ms) / 1000 for ms in re.findall(r"dt: ([\d.]+)ms", log)][1:]  # the first step compiles

    n_steps = round(60 * args.minutes / statistics.median(step_seconds(TIMED_STEPS * 32 // rows)))
    seconds = sum(step_seconds(n_steps))
    score = run("-P", ROOT / "benchmarks/peer_nanochat.py", f"{depth}_{n_steps}")
    return n_steps * rows * context, seconds, float(score.splitlines()[-1])


def run_plan(args: argparse.Namespace) -> Result:
    run, flags = args.out_dir / "plan", [f"--corpus={args.train}", f"--val_corpus={args.val}", "--device=cpu"]
    flags += [f"--budget_minutes={args.minutes}", f"--data_dir={args.out_dir / 'data'}", f"--out_dir={run}"]
    python("prepare.py", *flags)
    started = time.perf_counter()
    python("train.py", *flags)
    seconds = time.perf_counter() - started
    return rows_of(run, "tokens")[-1]["tokens"], seconds, rows_of(run, "val_loss")[-1]["val_bits_per_byte"]


def row(name: str, measure: Callable[[], Result], out_dir: Path) -> list[str]:
    if not (file := out_dir / f"{name}.json").exists():
        file.write_text(json.dumps(measure()))
    tokens, seconds, bits = json.loads(file.read_text())
    print(f"{name}: {bits:.3f}", file=sys.stderr)
    return [name, f"{tokens:,}", f"{seconds:.0f}", f"{bits:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=os.path.abspath)
    parser.add_argument("val", type=os.path.abspath)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--out_dir", type=Path, required=True)
    parser.add_argument("--published", type=int, nargs="*", default=[1, 2], help="depths to try")
    parser.add_argument("--scaled", type=int, nargs="*", default=[1, 2, 3], help="depths to try")
    parser.add_argument("--source", default="https://github.com/karpathy/nanochat", help="where to clone from")
    args = parser.parse_args()
    args.out_dir = args.out_dir.resolve() / f"{args.minutes:g}_minutes"
    args.out_dir.mkdir(parents=True, exist_ok=True)
    rows = [
        row(f"nanochat, {recipe}, depth {depth}", partial(run_nanochat, args, recipe, depth), args.out_dir)
        for recipe in RECIPES
        for depth in getattr(args, recipe)
    ]
    rows.append(row("nanospark", partial(run_plan, args), args.out_dir))
    print_table(["Run", "Tokens", "Seconds", "Bits per byte"], rows)


if __name__ == "__main__":
    main()
