"""Tune a model at a longer context with several RoPE bases, and measure the loss at early and late positions.

    python -m benchmarks.long_context out/books configs/chat.py --corpus=chats.jsonl --thetas 300 10000

Other arguments go to train.py. The losses are over the scored tokens of the validation split, and over all seeds.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.common import print_table, python
from generate import load
from nanospark.inference.chat_scoring import read_val_split
from nanospark.token_files.data_folder import DataFolder


@torch.inference_mode()
def losses_by_position(run: Path, folder: DataFolder) -> np.ndarray:
    """(2, positions): the summed loss, and the number of scored tokens."""
    model, tokenizer = load(run)
    width = model.config.seq_len
    if folder.is_chat:
        rows = list(read_val_split(folder, tokenizer, None))
    else:
        ids = np.fromfile(folder.path / "val.bin", folder.dtype, 100 * width).astype(np.int64)
        rows = [(row, np.ones(len(row), bool)) for row in np.array_split(ids, len(ids) // width)]
    sums = np.zeros((2, width))
    for ids, mask in rows:
        tokens, is_scored = torch.tensor(ids[: width + 1]), mask[1 : width + 1]
        losses = F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:], reduction="none").numpy()
        sums[:, : len(losses)] += losses * is_scored, is_scored
    return sums


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base")
    parser.add_argument("--thetas", type=float, nargs="+", required=True)
    parser.add_argument("--seeds", type=int, default=2)
    args, train_flags = parser.parse_known_args()
    trained, rows = load(args.base)[0].config.seq_len, []
    with tempfile.TemporaryDirectory() as scratch:
        for theta in args.thetas:
            runs = [Path(scratch, f"{theta}_{seed}") for seed in range(args.seeds)]
            for seed, run in enumerate(runs):
                own = [f"--rope_theta={theta}", f"--seed={seed}", f"--data_dir={scratch}/data", f"--out_dir={run}"]
                python("train.py", *train_flags, f"--init_from={args.base}", *own)
            total, count = np.sum([losses_by_position(run, DataFolder(f"{scratch}/data")) for run in runs], axis=0)
            ranges = [*itertools.pairwise(sorted({0, trained, len(total) // 2, len(total)})), (0, len(total))]
            rows.append([f"{theta:,.0f}", *(f"{total[a:b].sum() / count[a:b].sum():.4f}" for a, b in ranges)])
    print_table(["rope_theta", *(f"{start} to {end}" for start, end in ranges)], rows)


if __name__ == "__main__":
    main()
