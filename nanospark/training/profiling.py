"""For bench.py --profile: where a step's time goes, and a trace of it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch.optim.optimizer import register_optimizer_step_post_hook

from nanospark.common.errors import say

# The first pattern that matches an operation, or one that encloses it, says which part of the step it is.
# A compiled kernel is named after the operations that it fuses.
PARTS = {
    "data and logging": "^(data|logging)$",
    "optimizer": "Optimizer",
    "communication": "gloo|nccl|c10d",
    "loss": "(?i)log_?softmax|nll_?loss|cross_entropy",
    "attention": "(?i)attention|bmm|softmax|masked_fill",
    "matmuls": r"aten::\w*mm",
    "activations": "(?i)silu",
    "norms": "(?i)rms_?norm|rsqrt|pow",
    "RoPE": "(?i)flip",
    "embeddings": "(?i)embedding",
    "other elementwise kernels and copies": "aten::|_fused_",
}
OVERHEAD = "Python and waiting"


@contextmanager
def profiled(first_step: int, n_steps: int) -> Iterator[Any]:
    """Profile `n_steps` optimizer steps after `first_step`."""
    schedule = torch.profiler.schedule(wait=first_step - 1, warmup=1, active=n_steps, repeat=1)
    with (
        inductor_config.patch({"cpp.enable_kernel_profile": True}),  # or compiled CPU kernels have no names
        torch.profiler.profile(schedule=schedule) as profiler,
        register_optimizer_step_post_hook(lambda *_: profiler.step()),
    ):
        yield profiler


def report_profile(profiler: Any, seconds: float, device: torch.device, trace: Path) -> dict[str, float]:
    """Each part's share of the time. `seconds` is what as many steps took without the profiler.

    Outside the kernels the profiler mostly sees itself, so that row is what the kernels leave of `seconds`.
    """
    own_time = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    times: dict[str, float] = defaultdict(float)
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CPU:  # a kernel counts under the operation that launched it
            times[part_of(event)] += getattr(event, own_time) / 1e6
    times.pop(OVERHEAD, None)
    times[OVERHEAD] = max(0, seconds - sum(times.values()))
    total = sum(times.values())
    shares = {part: round(times[part] / total, 4) for part in sorted(times, key=lambda part: -times[part])}
    say(profiler.key_averages().table(sort_by=own_time, row_limit=15, max_name_column_width=50))
    say("\n".join(f"{share:6.1%}  {part}" for part, share in shares.items()))
    trace.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(trace))
    say(f"wrote {trace}, which https://ui.perfetto.dev opens")
    return shares


def part_of(event: Any) -> str:
    names = []
    while event is not None:
        names.append(event.name)
        event = event.cpu_parent
    return next((part for part, pattern in PARTS.items() if any(re.search(pattern, name) for name in names)), OVERHEAD)
