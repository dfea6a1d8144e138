"""What a run prints and logs: the progress bar, and metrics.jsonl."""

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from tqdm import tqdm

from common.errors import say
from common.storage import read_metrics, sync, write_file
from config import Config
from model import Counts, Sums
from pretrained.weights import whole
from runtime.device import memory_use, peak_flops
from runtime.ranks import Runtime
from training.checkpoint import Progress, diverged
from training.overfitting import warn_of_rising_loss
from training.trackers import Trackers


class Monitor:
    def __init__(self, cfg: Config, progress: Progress, flops_per_token: float, runtime: Runtime) -> None:
        self.cfg, self.progress, self.runtime = cfg, progress, runtime
        self.path = Path(cfg.out_dir) / "metrics.jsonl"
        peak = cfg.peak_tflops * 1e12 if cfg.peak_tflops else peak_flops(runtime.device, runtime.precision)
        self.peak_tokens_per_s = peak and peak * runtime.world_size / flops_per_token
        self.val_losses: list[float] = []
        if runtime.rank == 0:  # steps after the checkpoint are about to be done again
            rows = read_metrics(self.path) if progress.step and self.path.exists() else []
            rows = [row for row in rows if row["step"] <= progress.step]
            write_file(self.path, "".join(json.dumps(row) + "\n" for row in rows).encode())
            self.val_losses = [row.get("val_sample_loss", row["val_loss"]) for row in rows if "val_loss" in row]
        self.logged_tokens, self.logged_seconds = progress.tokens, progress.seconds

    def __enter__(self) -> Self:
        self.bar = tqdm(
            total=self.cfg.max_steps,
            initial=self.progress.step,
            bar_format="{percentage:3.0f}%|{bar:20}| {n}/{total} [{elapsed}, {remaining} left{postfix}]",
            mininterval=0.2 if sys.stderr.isatty() else 30,
            disable=self.runtime.rank != 0,
        )
        self.trackers = Trackers(self.cfg, self.progress.step, self.runtime.rank == 0)
        self.clock = time.perf_counter()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.bar.close()
        self.trackers.close()

    def tick(self) -> None:
        self.runtime.synchronize()
        now = time.perf_counter()
        self.progress.seconds, self.clock = self.progress.seconds + now - self.clock, now

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluating and saving don't count as training time."""
        self.tick()
        yield
        self.clock = time.perf_counter()

    @torch.profiler.record_function("logging")
    def step_done(
        self,
        sums: Sums,
        counts: Counts,
        lr: float,
        grad_norm: Tensor,
        log: bool,
        check: bool,
        lrs: dict[str, float] | None = None,
    ) -> dict[str, Any] | None:
        """The row, if it logs one. It waits for a GPU only to `log`, or to `check` the loss before a save."""
        progress, row = self.progress, None
        if log or check or self.runtime.device.type == "cpu":
            means = self.runtime.means(sums, counts)
            for name, mean in means.items():
                if name.endswith("loss") and not math.isfinite(mean or 0):
                    raise diverged(f"the {name}", progress.step)
            self.tick()
            speed = (progress.tokens - self.logged_tokens) / (progress.seconds - self.logged_seconds)
            self.bar.set_postfix_str(f"loss {means['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
        if log:
            norm = whole(grad_norm).cpu().item()
            row = {"step": progress.step, "tokens": progress.tokens, **means, "lr": lr} | ({"lrs": lrs} if lrs else {})
            row["grad_norm"] = norm if math.isfinite(norm) else None  # a step that fp16's scaler skipped
            row |= {"tokens_per_s": speed, "seconds": progress.seconds, **memory_use(self.runtime.device)}
            row |= {"capacity_factor": progress.capacity_factor} if progress.capacity_factor else {}
            self.write(row | ({"mfu": speed / self.peak_tokens_per_s} if self.peak_tokens_per_s else {}))
            self.logged_tokens, self.logged_seconds = progress.tokens, progress.seconds
        self.bar.update()
        return row

    def evaluated(self, row: dict[str, Any]) -> None:
        step = self.progress.step
        if not math.isfinite(row["val_loss"]):
            raise diverged("the validation loss", step)
        self.val_losses.append(row.get("val_sample_loss", row["val_loss"]))
        if step:  # the base is no checkpoint of this run
            self.progress.record_val_loss(self.val_losses[-1])
        self.write({"step": step, **row})
        say(f"step {step}: validation {describe(row, 'val_')}")
        for source, scores in row.get("val_sources", {}).items():
            say(f"  {source}: {describe(scores, '')}")
        warn_of_rising_loss(self.val_losses)

    def write(self, row: dict[str, Any]) -> None:
        if self.runtime.rank == 0:
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
            self.trackers.log(row)

    def flush(self) -> None:
        """Before a save, so that no checkpoint outlives the rows that lead up to it."""
        if self.runtime.rank == 0:
            sync(self.path)


def describe(scores: dict[str, Any], prefix: str) -> str:
    def phrase(name: str, value: float) -> str:
        count = f" of {scores[name.replace('accuracy', 'count')]:,}" if name.endswith("accuracy") else ""
        return f"{name.removeprefix(prefix).replace('_', ' ')} {value:{'.4f' if value < 100 else '.4g'}}{count}"

    return ", ".join(phrase(name, value) for name, value in scores.items() if isinstance(value, float))
