"""Count the bytes per token that a compiled bf16 forward and backward pass reads and writes.

    python -m benchmarks.traffic configs/spark_v4.py

This is the compiler's own count of each kernel's inputs and outputs, so it needs no GPU. Attention is SDPA and the
loss is one chunk, as on a GPU, but the other kernels are fused as for a CPU. We subtract the counts of two batch
sizes, which leaves out whatever does not grow with the tokens, such as the weights.
"""

import logging
import sys
from unittest.mock import patch

import torch
from torch._inductor import metrics

from benchmarks.common import print_table
from benchmarks.gradients import unchunked_loss
from config import Config, load_config
from nanospark.model_files.weights import materialize
from nanospark.objectives.causal import Objective


def bytes_moved(cfg: Config, n_rows: int) -> int:
    model = Objective(cfg, cfg.vocab_size).meta_model
    materialize(model, torch.device("cpu"))
    inputs, targets = (torch.zeros(n_rows, cfg.seq_len, dtype=torch.int64) for _ in range(2))
    torch.compiler.reset()
    metrics.reset()
    with (
        patch("fused.BLOCKWISE_LENGTHS", ()),
        patch("fused.chunked_loss", unchunked_loss),
        patch("torch.compiler.config.force_disable_caches", True),
    ):
        with torch.autocast("cpu", torch.bfloat16):
            loss = torch.compile(model, dynamic=False, fullgraph=True)(inputs, targets)["loss"]
        loss.backward()
    return metrics.num_bytes_accessed


def main(argv: list[str]) -> None:
    cfg = load_config(argv, __doc__)
    torch._logging.set_logs(inductor_metrics=True)  # inductor counts bytes only while this log is on
    logging.getLogger("torch._inductor").handlers.clear()
    fewer, more = (bytes_moved(cfg, n_rows) for n_rows in (2, 4))
    print_table(["Pass", "KB per token"], [["Compiled, bf16", f"{(more - fewer) / (2 * cfg.seq_len) / 1e3:,.0f}"]])


if __name__ == "__main__":
    main(sys.argv[1:])
