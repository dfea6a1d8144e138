"""Helpers for the peers, the other trainers that we compare with: our token files as a Dataset, and a log like ours."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from config import Config
from nanospark.devices.device import (
    BF16_MARGIN,
    cached_matmul_speeds,
    choose_device,
    choose_precision,
    peak_resident_bytes,
)


def read_tokens(cfg: Config, split: str) -> np.ndarray:
    folder = Path(str(cfg.data_dir))
    return np.memmap(folder / f"{split}.bin", dtype=json.loads((folder / "meta.json").read_text())["dtype"], mode="r")


def peer_precision(cfg: Config) -> str:
    return cfg.precision if cfg.precision != "auto" else peer_precisions(cfg)[0]


def peer_precisions(cfg: Config) -> list[str]:
    """The precisions in which a peer may be fastest, the likeliest first. On a CPU, its fp32 does not use oneDNN."""
    device = choose_device(cfg.device)
    if device.type != "cpu" or cfg.precision != "auto":
        return [choose_precision(cfg, device, cfg.dim)]
    speeds = cached_matmul_speeds(512)
    gain = speeds.get("bf16", 0) / speeds["fp32"]
    return ["fp32"] if gain < 0.7 else ["bf16", "fp32"] if gain > BF16_MARGIN else ["fp32", "bf16"]


class Blocks(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, tokens: np.ndarray, length: int) -> None:
        self.tokens, self.length = tokens, length

    def __len__(self) -> int:
        return len(self.tokens) // self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.tokens[index * self.length : (index + 1) * self.length].astype(np.int64))


class PeerLog:
    """Logs the seconds of training at each log step. As in train.py, they exclude evaluation."""

    def __init__(self, cfg: Config) -> None:
        self.cfg, self.path = cfg, Path(cfg.out_dir) / "metrics.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("")
        self.start()

    def start(self) -> None:
        self.began = time.perf_counter()

    def leave_out(self, seconds: float) -> None:
        self.began += seconds

    def step_done(self, step: int, n_rows: int | None = None) -> None:
        """`n_rows` is the step's real batch size, in case that differs from the config's."""
        if step % self.cfg.log_every and step != self.cfg.max_steps:
            return
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = peak_resident_bytes()
        tokens = step * (n_rows or self.cfg.batch_size) * self.cfg.seq_len
        seconds = time.perf_counter() - self.began
        self.write({"step": step, "tokens": tokens, "seconds": seconds, "peak_memory_mb": peak / 1e6})

    def write(self, row: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
