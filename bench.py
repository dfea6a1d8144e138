"""Time the real train.py loop on synthetic tokens. It takes train.py's keys.

    python bench.py configs/spark_v4.py --batch_size=16
    python bench.py configs/spark_v4.py --batch_size=16 --profile
    torchrun --nproc_per_node=gpu bench.py configs/gpt2_small.py

The last line of stdout is JSON.
"""

from dataclasses import dataclass

from config import Config, Given, read_command_line, read_given
from nanospark.common.errors import UserError, run_script, say
from nanospark.common.settings import setting


@dataclass(frozen=True)
class BenchSettings(Config):
    steps: int = setting(10, "steps to time; a --max_steps flag means the same", 1)
    profile: bool = setting(False, "run as many steps again under torch's profiler, and print where they go")


if __name__ == "__main__":  # answer --help and mistyped keys before the slow import of torch
    read_command_line(__doc__, BenchSettings)

import json
import re
import shutil
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from config import DATA_KEYS
from nanospark.common.storage import read_json, read_metrics, write_json
from nanospark.common.tokenizer_files import Tokenizer, model_tokenizer
from nanospark.devices.device import device_name, measure_matmul_speeds, onednn_matmuls, time_matmul
from nanospark.devices.distributed import join_ranks, on_rank0, rank, world_size
from nanospark.token_files.adopt import adopt
from nanospark.token_files.data_folder import DTYPES, dtype_name
from nanospark.training.estimates import vocab_size_without_download
from nanospark.training.resolve import resolve
from train import start_or_resume

# The first pattern that matches an operation, or one that encloses it, says which part of the step it is.
PARTS = {
    "data and logging": "^(data|logging)$",
    "optimizer": "Optimizer",
    "communication": "gloo|nccl|c10d",
    "attention": "(?i)attention|aten::bmm",
    "matmuls": r"aten::\w*mm",
}
REST = "norms, activations, loss"
WARM_UP_STEPS = 3  # compilation, the allocator's growth, and the recording of CUDA graphs


def main(argv: list[str]) -> None:
    given = read_given(argv, __doc__, BenchSettings)
    cfg = BenchSettings(**given)
    if cfg.dry_run or cfg.show:
        raise UserError("bench.py always runs. Use train.py for --dry_run and --show.")
    if cfg.plans:
        raise UserError("bench.py times a given model, and does not plan one. Give it the plan.py of a run.")
    with join_ranks(cfg) as device:
        # Several nodes need a folder that all of them see.
        parent = given.flags.get("out_dir")
        if parent:
            Path(parent).mkdir(parents=True, exist_ok=True)
        scratch = Path(on_rank0(lambda: tempfile.mkdtemp(prefix="nanospark-bench-", dir=parent)))
        try:
            result = time_the_loop(given, scratch, device)
        finally:
            if rank() == 0:
                shutil.rmtree(scratch)
    if rank() == 0:
        mfu = "unknown" if result["mfu"] is None else f"{result['mfu']:.1%}"
        say(
            f"{result['tokens_per_s']:,.0f} tokens/s, MFU {mfu}, peak {result['peak_memory_mb']:,.0f} MB, "
            f"compiled in {result['compile_s']:.1f} s"
        )
        print(json.dumps(result))


def time_the_loop(given: Given, scratch: Path, device: torch.device) -> dict[str, Any]:
    cfg = BenchSettings(**given)
    steps = given.flags.get("max_steps", cfg.steps)
    # Logging waits for the GPU, so we log only as often as a real run. A CPU has nothing to wait for.
    interval = 1 if device.type == "cpu" else max(1, min(cfg.log_every, steps // 4))
    warm_up = -(-WARM_UP_STEPS // interval) * interval
    size = given.flags.get("vocab_size") or vocab_size_without_download(cfg)
    tokenizer = model_tokenizer(cfg.init_from) if cfg.init_from else size
    on_rank0(
        lambda: write_synthetic_data(
            scratch / "data", tokenizer, 2**22 + cfg.seq_len, cfg.seq_len + 1, cfg.special_tokens
        )
    )

    quiet: dict[str, Any] = {"eval_every": 0, "save_every": 0, "save_every_minutes": 0, "sample_tokens": 0}
    quiet |= {"stop_at_step": None, "max_minutes": None, "tensorboard": False, "wandb": False}
    quiet |= {"epochs": None, "branch_from": "", "keep_every": 0, "keep_corpus": "", "eval_tasks": ()}
    quiet |= {"max_steps": warm_up + steps * (1 + cfg.profile), "log_every": interval}
    quiet |= {"cuda_graphs": False} if cfg.profile else {}  # a graph hides which operation a kernel belongs to
    if device.type == "cpu" and not cfg.peak_tflops:
        quiet["peak_tflops"] = cpu_peak_flops() / 1e12
    quiet |= {"data_dir": str(scratch / "data"), "out_dir": str(scratch / "run")}
    dropped = (*DATA_KEYS, "steps", "profile")  # the data is synthetic, and the other two are not train.py's
    in_file = {key: value for key, value in given.in_file.items() if key not in dropped}
    flags = {key: value for key, value in given.flags.items() if key not in dropped}
    run = resolve(Given(in_file, flags | quiet))
    with profiled(warm_up + steps, steps, device) if cfg.profile else nullcontext() as shares:
        if start_or_resume(run, device, time.monotonic()):
            raise UserError("the benchmark was stopped before its end.")

    rows = [row for row in on_rank0(lambda: read_metrics(scratch / "run/metrics.jsonl")) if "loss" in row]
    warm = next(row for row in rows if row["step"] == warm_up)
    timed = [row for row in rows if warm_up < row["step"] <= warm_up + steps]
    speed = statistics.median(row["tokens_per_s"] for row in timed)
    return {
        "tokens_per_s": speed,
        "mfu": statistics.median(row["mfu"] for row in timed) if "mfu" in warm else None,
        "peak_memory_mb": timed[-1]["peak_memory_mb"],
        "compile_s": max(0.0, warm["seconds"] - warm["tokens"] / speed),
        "peak_tflops": run.peak_tflops,
        "device": device_name(device),
        "precision": run.precision,
        "ranks": world_size(),
    } | ({"profile": shares} if shares else {})


def write_synthetic_data(
    folder: Path, tokenizer: Tokenizer | int, train_tokens: int, val_tokens: int, special_tokens: Sequence[str] = ()
) -> None:
    """A data folder of random tokens. `tokenizer` is a real one, or the size of one to make up."""
    if isinstance(tokenizer, int):
        names = list(dict.fromkeys([*special_tokens, "<|endoftext|>"]))
        names += [f"w{token}" for token in range(len(names), tokenizer)]
        pipeline = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, names[-1])
        )
        pipeline.add_special_tokens(list(special_tokens))
        tokenizer = Tokenizer(pipeline, {"eos_token": "<|endoftext|>"})
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    for split, n_tokens in (("train", train_tokens), ("val", val_tokens)):
        ids = generator.integers(tokenizer.vocab_size, size=n_tokens)
        ids.astype(DTYPES[dtype_name(tokenizer)]).tofile(folder / f"{split}.bin")
    adopt(folder, tokenizer)
    meta = read_json(folder / "meta.json")
    write_json(folder / "meta.json", {key: meta[key] for key in meta if key != "report"})  # its warnings would be noise


def cpu_peak_flops() -> float:
    """The FLOP/s of a large matmul in this CPU's fastest precision and library, whether or not the run uses those."""
    speeds = measure_matmul_speeds(512)
    best = max(speeds, key=speeds.__getitem__)
    with onednn_matmuls(best == "onednn"):
        return time_matmul(1024, torch.bfloat16 if best == "bf16" else torch.float32, torch.device("cpu"), rounds=40)


@contextmanager
def profiled(first_step: int, n_steps: int, device: torch.device) -> Iterator[dict[str, float]]:
    """Profile `n_steps` optimizer steps after `first_step`. The dict fills with each part's share of the time."""
    shares: dict[str, float] = {}
    schedule = torch.profiler.schedule(wait=first_step - 1, warmup=1, active=n_steps, repeat=1)
    with (
        torch.profiler.profile(schedule=schedule) as profiler,
        register_optimizer_step_post_hook(lambda *_: profiler.step()),
    ):
        yield shares
    own_time = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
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


if __name__ == "__main__":
    run_script(main)
