"""How long a run takes on this machine: estimated from its FLOPs, or timed on a few real steps."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from config import Config
from data import Dataset
from model import Objective
from optim import Optimizer
from pretrained.run_shape import shape_for
from runtime.compiler import compiles
from runtime.device import DTYPES, choose_precision, peak_flops, remembered_rates
from runtime.ranks import Runtime
from training.assemble import build_objective
from training.budget import choose_micro_batch, count_trainable, flops_per_token, optimizer_bytes
from training.feed import feed
from training.plan_rules import COMPILE_SECONDS, DISK_BYTES_PER_SECOND, share_of_peak
from training.validate import validate

# Compiles an objective for a micro-batch and wraps it for its ranks, as train.py does.
Readier = Callable[[Objective, Config, int, Runtime], nn.Module]


class Pace(NamedTuple):
    """In seconds."""

    start: float  # to build the model, and to compile it if that is still to come
    token: float  # in training
    evaluated_token: float
    save: float

    def of_run(self, cfg: Config, val_tokens: list[int]) -> float:
        """`val_tokens` has the size of each validation split."""
        sample = sum(min(size, cfg.eval_tokens or size) for size in val_tokens)
        n_samples = (cfg.max_steps - 1) // cfg.eval_every if cfg.eval_every else 0
        n_saves = n_samples + 2 + (cfg.max_steps // cfg.save_every if cfg.save_every else 0)
        n_samples += bool(cfg.init_from) + (sample < sum(val_tokens) and bool(n_samples or cfg.init_from))
        training = cfg.max_steps * cfg.batch_size * cfg.window * self.token
        n_saves += int(training / 60 / cfg.save_every_minutes) if cfg.save_every_minutes else 0
        evaluating = (n_samples * sample + sum(val_tokens)) * self.evaluated_token
        return self.start + training + evaluating + n_saves * self.save


def product_rate(cfg: Config, device: torch.device) -> float:
    """One rank's FLOP/s in a large product."""
    if device.type == "cpu":
        rates = remembered_rates(512, remember=not cfg.dry_run)
        return max(rates.values()) if cfg.precision == "auto" else rates.get(cfg.precision, rates["fp32"])
    precision = choose_precision(cfg.precision, device)
    if peak := (cfg.peak_tflops or 0) * 1e12 or peak_flops(device, precision):
        return peak
    x, seconds = torch.ones(4096, 4096, dtype=DTYPES[precision], device=device), []
    for _ in range(4):
        started = time.perf_counter()
        (x @ x)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * len(x) ** 3 / min(seconds)


def seconds_to_save(objective: Objective) -> float:
    return 0.1 + (4 * count_trainable(objective) + optimizer_bytes(objective)) / DISK_BYTES_PER_SECOND


def estimated_pace(objective: Objective, device: torch.device, flops_per_second: float) -> Pace:
    """`flops_per_second` is the product_rate of all ranks together."""
    compiled = compiles(objective.cfg, device)
    rate = flops_per_second * share_of_peak(objective.model.shape.dim, device.type, compiled)
    token = flops_per_token(objective) / rate
    return Pace(3 + COMPILE_SECONDS * compiled, token, 0.4 * token, seconds_to_save(objective))


def timed_pace(cfg: Config, data: Dataset, runtime: Runtime, make_ready: Readier, seconds: float) -> Pace:
    """From about `seconds` of steps on a model that is thrown away. The run itself reuses what is compiled here."""
    route = runtime.take_route(cfg, shape_for(cfg, data.tokenizer.vocab_size).dim, None)
    started = time.perf_counter()
    objective = build_objective(cfg, data.tokenizer, runtime)
    optimizer = Optimizer(objective.model, cfg, route)  # its rates are still zero
    build = time.perf_counter() - started
    micro_batch_size = choose_micro_batch(objective, runtime.device, route.precision, runtime.world_size)
    wrapped = make_ready(objective, cfg, micro_batch_size, runtime)

    def timed(work: Callable[[], object]) -> float:
        """The mean over the ranks, so that all of them decide alike."""
        started = time.perf_counter()
        work()
        runtime.synchronize()
        return runtime.sum_on_host([time.perf_counter() - started])[0] / runtime.world_size

    def steps(first: int, count: int) -> None:
        samples = (step * cfg.batch_size + np.arange(cfg.batch_size) for step in range(first, first + count))
        for micro_batches, counts in feed(data.read, samples, micro_batch_size, objective, runtime):
            for batch in micro_batches:
                with runtime.autocast():
                    sums = wrapped(batch)
                objective.weighted_mean(sums, counts).backward()
            torch.nn.utils.clip_grad_norm_(objective.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    steps(0, 3 if runtime.device.type == "cuda" else 1)  # compiling, and the recording of CUDA graphs
    count = max(1, round(seconds / timed(partial(steps, 3, 1))))
    step = timed(partial(steps, 4, count)) / count
    n_tokens = micro_batch_size * runtime.world_size * cfg.window * (1 + 3 * (count > 20))
    evaluating = min(timed(partial(validate, objective, data, micro_batch_size, runtime, n_tokens)) for _ in range(2))
    n_evaluated = sum(min(n_tokens, windows.n_tokens) for windows in data.val)
    return Pace(build, step / (cfg.batch_size * cfg.window), evaluating / n_evaluated, seconds_to_save(objective))
