"""Where a training step's time goes, and the arithmetic limit to compare it with."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from common.errors import say
from runtime.device import measure_rates, onednn_products
from runtime.ranks import Runtime

# The first pattern that matches an operation, or one that encloses it, names its part of the step.
PARTS = {
    "data and logging": "^(data|logging)$",
    "optimizer": "Optimizer",
    "communication": "gloo|nccl|c10d",
    "attention": "(?i)attention|aten::bmm",
    "matrix products": r"aten::\w*mm",
}
REST = "norms, activations, loss"


def measure_peak_flops(dtype: torch.dtype) -> float:
    """The best rate of a large matrix product on this CPU."""
    x, best = torch.randn(1024, 1024).to(dtype), 0.0
    for _ in range(40):
        started = time.perf_counter()
        x @ x
        best = max(best, 2 * 1024**3 / (time.perf_counter() - started))
    return best


def peak_of_best_route() -> float:
    """The same on whichever route is the fastest here, whether or not a run takes it."""
    rates = measure_rates(512)
    best = max(rates, key=rates.__getitem__)
    with onednn_products(best == "onednn"):
        return measure_peak_flops(torch.bfloat16 if best == "bf16" else torch.float32)


@contextmanager
def profiled(first_step: int, n_steps: int, runtime: Runtime) -> Iterator[dict[str, float]]:
    """Profile `n_steps` optimizer steps after `first_step`. The dict fills with each part's share of the time."""
    shares: dict[str, float] = {}
    schedule = torch.profiler.schedule(wait=first_step - 1, warmup=1, active=n_steps, repeat=1)
    with (
        torch.profiler.profile(schedule=schedule) as profiler,
        register_optimizer_step_post_hook(lambda *_: profiler.step()),
    ):
        yield shares
    own_time = "self_device_time_total" if runtime.device.type == "cuda" else "self_cpu_time_total"
    times: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CPU:  # a kernel counts under the operation that launched it
            times[part_of(event)] += getattr(event, own_time)
    shares |= {part: round(spent / max(times.total(), 1), 4) for part, spent in times.most_common()}
    say(profiler.key_averages().table(sort_by=own_time, row_limit=15, max_name_column_width=50))
    say("\n".join(f"{share:6.1%}  {part}" for part, share in shares.items()))


def part_of(event: Any) -> str:
    names = []
    while event is not None:
        names.append(event.name)
        event = event.cpu_parent
    return next((part for part, pattern in PARTS.items() if any(re.search(pattern, name) for name in names)), REST)
