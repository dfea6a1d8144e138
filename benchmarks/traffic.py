"""The bytes that a compiled bf16 pass reads and writes for each token, with and without the fast paths.

    python -m benchmarks.traffic configs/spark_v4.py

They are the compiler's own count of each kernel's inputs and outputs, so no GPU is needed. Attention is the fused
kernel, as on a GPU, but the fusions around it are those for a CPU. The pass is run at two sizes, and what does not
grow with the tokens, such as the weights, is left out.
"""

import logging
import sys
from unittest.mock import patch

import numpy as np
import torch
from torch._inductor import metrics

from benchmarks.common import print_table
from config import Config, load_config
from data import Rows
from pretrained.weights import materialize
from training.assemble import plan_objective


def bytes_moved(cfg: Config, n_rows: int) -> int:
    objective = plan_objective(cfg, cfg.vocab_size)
    materialize(objective, torch.device("cpu"))
    batch = objective.make_batch(Rows(np.zeros((n_rows, cfg.seq_len + 1), int), np.full(n_rows, cfg.seq_len + 1)))
    torch.compiler.reset()
    metrics.reset()
    with (
        patch("runtime.attention.BLOCKWISE_LENGTHS", ()),
        patch("runtime.loss.chunk_tokens", lambda *_: n_rows * cfg.seq_len),
        patch("runtime.fast_paths.enabled", cfg.fast_paths),
        patch("torch.compiler.config.force_disable_caches", True),
    ):
        with torch.autocast("cpu", torch.bfloat16):
            loss = torch.compile(objective, dynamic=False, fullgraph=True)(batch)["loss"]
        loss.backward()
    return metrics.num_bytes_accessed


def main(argv: list[str]) -> None:
    cfg, moved = load_config(argv, __doc__), {}
    torch._logging.set_logs(inductor_metrics=True)  # it counts only while it logs
    logging.getLogger("torch._inductor").handlers.clear()
    for name, on in (("Without the fast paths", False), ("With them", True)):
        fewer, more = (bytes_moved(cfg, n_rows) for n_rows in (2, 4))
        moved[name] = (more - fewer) / (2 * cfg.seq_len)
    rows = ([name, f"{size / 1e3:,.0f}", f"{size / max(moved.values()):.2f}"] for name, size in moved.items())
    print_table(["Pass", "KB a token", "Ratio"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
