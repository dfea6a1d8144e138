"""Compare score.py with lm-eval: their accuracies, the largest difference in a log-likelihood, and their times.

    python -m benchmarks.scoring HuggingFaceTB/SmolLM2-135M piqa.jsonl hellaswag.jsonl --limit=200

Both run in fp32. Times cover tokenizing and scoring, without imports, loading, or lm-eval's building of its tasks.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.models.huggingface import HFLM

from benchmarks.common import print_table
from benchmarks.peer_lm_eval import run_lm_eval
from nanospark.common.model_folder import find_model
from nanospark.devices.device import choose_device, keep_freed_memory
from nanospark.inference.tasks.likelihood import grow_trees, log_likelihoods, verdicts
from nanospark.inference.tasks.loading import load_tasks
from nanospark.inference.tasks.scores import summarise
from nanospark.model_files.models import load_model


class TimedModel(HFLM):
    seconds = 0.0

    def loglikelihood(self, *arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        answers = super().loglikelihood(*arguments, **options)
        self.seconds = time.perf_counter() - started
        return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[4, 16, 64], help="to try for lm-eval")
    parser.add_argument("--trial_limit", type=int, default=20, help="items of each task in those trials")
    args = parser.parse_args()
    device = choose_device("auto")
    model, tokenizer = load_model(args.model, device)

    peer, trials = TimedModel(str(find_model(args.model, [])), dtype="float32", device=str(device)), {}
    for size in args.batch_sizes:
        peer.batch_size_per_gpu = size
        run_lm_eval(peer, args.files, args.trial_limit)
        trials[size] = peer.seconds
    peer.batch_size_per_gpu = min(trials, key=trials.__getitem__)
    theirs = run_lm_eval(peer, args.files, args.limit)

    keep_freed_memory()  # as score.py does
    started, rows = time.perf_counter(), []
    for task in load_tasks(map(str, args.files), args.limit):
        answers = log_likelihoods(model, task, grow_trees(task, tokenizer, model.config.seq_len))
        ours, other = summarise(task, verdicts(task, *answers)), theirs[task.name]
        gaps = np.abs(np.concatenate(answers[0]) - np.concatenate(other["likelihoods"]))
        pairs = [f"{ours[key]:.3f}, {other[key]:.3f}" if key in ours else "" for key in ("acc", "acc_norm")]
        rows.append([task.name, *pairs, f"{gaps.max():.1e}", np.count_nonzero(gaps > 1e-3)])
    seconds = time.perf_counter() - started
    print_table(["Task", "acc: ours, lm-eval", "acc_norm", "Largest gap", "Gaps above 1e-3"], rows)
    print("\nlm-eval's trials: " + ", ".join(f"{taken:.1f} s at batch size {size}" for size, taken in trials.items()))
    print(f"ours {seconds:.1f} s, lm-eval {peer.seconds:.1f} s: {peer.seconds / seconds:.2f}x")


if __name__ == "__main__":
    main()
