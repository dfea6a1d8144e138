"""Compare a plan with fixed model sizes that use spark_v4_fast.py's recipe, given the same minutes and data.

    python -m benchmarks.planning --out_dir=out/planning --minutes=2 --corpus=books/ --val_corpus=held_out.txt

Every run starts with an empty compiler cache, and its time is that of the whole command once the data is prepared.
Finished runs in out_dir are kept. Other flags are passed to all runs.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks.common import print_table, python
from config import load_config

# spark_v4_fast.py leaves these at their defaults, where a plan would choose them.
UNPLANNED = ["--tie_embeddings=True", "--embedding_std=None", "--qk_norm=False", "--rope_theta=10000"]
UNPLANNED += ["--muon_weight_decay=0", "--vocab_multiple=1", "--seq_len=256", "--batch_size=8"]
UNPLANNED += ["--eval_every=250", "--eval_tokens=16384", "--sampled_softmax=0", "--dropout=0"]


def fixed_shape(shape: str) -> list[str]:
    """The plan then chooses only the number of steps, and whether to compile."""
    dim, n_layers = map(int, shape.split("x"))
    keys = [f"--dim={dim}", f"--n_layers={n_layers}", f"--n_heads={dim // 32}", f"--ffn_dim={2 * dim}"]
    return ["configs/spark_v4_fast.py", *UNPLANNED, *keys]


def measure(name: str, command: list[str], data: Path, folder: Path) -> list[object]:
    command, timing = [*command, f"--data_dir={data}", f"--out_dir={folder}"], folder.with_suffix(".seconds")
    if not timing.exists():
        python("prepare.py", *command)
        with tempfile.TemporaryDirectory() as cache:
            started = time.perf_counter()
            python("train.py", *command, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache})
            timing.write_text(f"{time.perf_counter() - started:.0f}")
    cfg, scores = load_config([str(folder / "plan.py")]), python("score.py", folder, f"--corpus={data}")
    tokens, bits = cfg.max_steps * cfg.batch_size * cfg.seq_len, json.loads(scores.splitlines()[-1])["bits_per_byte"]
    size = [f"{cfg.dim} x {cfg.n_layers}", cfg.vocab_size, cfg.seq_len, f"{tokens:,}"]
    return [name, *size, timing.read_text(), f"{bits:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--out_dir", type=Path, required=True)
    parser.add_argument("--minutes", type=float, required=True)
    shapes = ["64x2", "128x2", "128x4", "192x3", "256x4", "256x6"]
    parser.add_argument("--shapes", nargs="*", default=shapes, help="width x layers")
    args, flags = parser.parse_known_args()
    out_dir, flags = args.out_dir.resolve(), ["--val_fraction=0.0625", *flags, f"--budget_minutes={args.minutes}"]
    rows = [measure("plan", flags, out_dir / "plan_data", out_dir / "plan")]
    rows += [
        measure("fixed size", fixed_shape(shape) + flags, out_dir / "data", out_dir / shape) for shape in args.shapes
    ]
    print_table(["Run", "Width x layers", "Vocabulary", "Context", "Tokens", "Seconds", "Bits per byte"], rows)


if __name__ == "__main__":
    main()
