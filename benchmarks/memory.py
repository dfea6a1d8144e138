"""Compare the memory that --dry_run predicts with the peak that bench.py measures, for three models.

python -m benchmarks.memory [FLAGS FOR ALL THREE]
"""

import json
import re
import sys

from benchmarks.common import answer_help, print_table, python

SHAPES = {
    "Spark v4, micro-batch 16": "configs/spark_v4.py --batch_size=16 --micro_batch_size=16",
    "124M, micro-batch 1": "configs/gpt2_small.py --batch_size=1",
    "28M, GQA, Muon, activation checkpointing": "--dim=512 --ffn_dim=1536 --n_layers=8 --n_kv_heads=2 "
    "--vocab_size=8192 --batch_size=2 --micro_batch_size=2 --seq_len=1024 "
    "--optimizer=muon --activation_checkpointing=True",
}


def predicted_and_measured(flags: list[str]) -> tuple[float, float]:
    predicted = float(re.findall(r"memory +([\d,]+)", python("train.py", *flags, "--dry_run"))[0].replace(",", ""))
    return predicted, json.loads(python("bench.py", *flags, "--steps=1").splitlines()[-1])["peak_memory_mb"]


def compare(flags: list[str]) -> list[str]:
    predicted, measured = predicted_and_measured(flags)
    return [f"{predicted:,.0f}", f"{measured:,.0f}", f"{predicted / measured - 1:+.0%}"]


if __name__ == "__main__":
    answer_help(__doc__)
    rows = [[name, *compare([*flags.split(), *sys.argv[1:]])] for name, flags in SHAPES.items()]
    print_table(["Shape", "Predicted MB", "Measured MB", "Error"], rows)
