"""Time the real train.py loop on synthetic tokens. It takes train.py's keys.

    python bench.py configs/spark_v4.py --batch_size=16
    python bench.py configs/spark_v4.py --batch_size=16 --profile
    torchrun --nproc_per_node=gpu bench.py configs/gpt2_small.py

The last line of stdout is JSON.
"""

from dataclasses import dataclass, replace

from common.errors import UserError, run_script, say
from common.settings import parse_with_file, setting
from config import Config


@dataclass
class BenchSettings(Config):
    steps: int = setting(10, "steps to time; a --max_steps flag means the same", 1)
    profile: bool = setting(False, "run as many steps again under torch's profiler, and print where they go")


if __name__ == "__main__":  # --help and a mistyped key answer before torch's slow import
    run_script(lambda argv: parse_with_file(BenchSettings, argv, __doc__), exit_after=False)

import json
import shutil
import statistics
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from common.storage import read_metrics
from data import Dataset
from runtime.device import device_name
from runtime.ranks import Runtime
from runtime.step_profile import peak_of_best_route, profiled
from tokenizer import model_tokenizer
from tokens.synthetic import write_synthetic_data
from train import join_ranks, train
from training.run_folder import RunFolder
from training.summary import vocabulary_without_download

WARM_UP_STEPS = 3  # compilation, the allocator's growth, and the recording of CUDA graphs


def main(argv: list[str]) -> None:
    cfg = parse_with_file(BenchSettings, argv, __doc__)
    if cfg.dry_run or cfg.show:
        raise UserError("bench.py always runs. Use train.py for --dry_run and --show.")
    if cfg.plans:
        raise UserError("bench.py times one shape, and plans none. Give it the plan.py of a run.")
    with join_ranks(cfg) as runtime:
        # Several nodes need a folder that all of them see.
        parent = cfg.out_dir if "out_dir" in cfg.flags else None
        if parent:
            Path(parent).mkdir(parents=True, exist_ok=True)
        scratch = Path(runtime.on_rank0(lambda: tempfile.mkdtemp(prefix="nanospark-bench-", dir=parent)))
        try:
            result = time_the_loop(cfg, scratch, runtime)
        finally:
            if runtime.rank == 0:
                shutil.rmtree(scratch)
    if runtime.rank == 0:
        mfu = "unknown" if result["mfu"] is None else f"{result['mfu']:.1%}"
        say(
            f"{result['tokens_per_s']:,.0f} tokens/s, MFU {mfu}, peak {result['peak_memory_mb']:,.0f} MB, "
            f"compiled in {result['compile_s']:.1f} s"
        )
        print(json.dumps(result))


def time_the_loop(cfg: BenchSettings, scratch: Path, runtime: Runtime) -> dict[str, Any]:
    steps = cfg.max_steps if "max_steps" in cfg.flags else cfg.steps
    # A log line waits for the GPU, so it comes only as often as in a real run. A CPU has nothing to wait for.
    interval = 1 if runtime.device.type == "cpu" else max(1, min(cfg.log_every, steps // 4))
    warm_up = -(-WARM_UP_STEPS // interval) * interval
    size = cfg.vocab_size if "vocab_size" in cfg.flags else vocabulary_without_download(cfg)
    tokenizer = model_tokenizer(cfg.init_from) if cfg.init_from else size
    specials = cfg.special_tokens if cfg.denoises else ()
    runtime.on_rank0(
        lambda: write_synthetic_data(scratch / "data", tokenizer, 2**22 + cfg.seq_len, cfg.seq_len + 1, specials)
    )

    quiet: dict[str, Any] = {"eval_every": 0, "save_every": 0, "save_every_minutes": 0, "sample_tokens": 0}
    quiet |= {"stop_at_step": None, "max_minutes": None, "tensorboard": False, "wandb": False}
    quiet |= {"epochs": None, "branch_from": "", "keep_every": 0, "keep_corpus": ""}
    cfg = replace(cfg, data_dir=str(scratch / "data"), out_dir=str(scratch / "run"), log_every=interval, **quiet)
    cfg.max_steps = warm_up + steps * (1 + cfg.profile)
    if runtime.device.type == "cpu" and not cfg.peak_tflops:
        cfg.peak_tflops = peak_of_best_route() / 1e12
    data = Dataset(cfg)
    with (
        profiled(warm_up + steps, steps, runtime) if cfg.profile else nullcontext() as shares,
        RunFolder(cfg, data, runtime) as run,
    ):
        if train(cfg, data, run, runtime):
            raise UserError("the benchmark was stopped before its end.")

    rows = [row for row in runtime.on_rank0(lambda: read_metrics(scratch / "run/metrics.jsonl")) if "loss" in row]
    warm = next(row for row in rows if row["step"] == warm_up)
    timed = [row for row in rows if warm_up < row["step"] <= warm_up + steps]
    speed = statistics.median(row["tokens_per_s"] for row in timed)
    return {
        "tokens_per_s": speed,
        "mfu": statistics.median(row["mfu"] for row in timed) if "mfu" in warm else None,
        "peak_memory_mb": timed[-1]["peak_memory_mb"],
        "compile_s": max(0.0, warm["seconds"] - warm["tokens"] / speed),
        "peak_tflops": cfg.peak_tflops,
        "device": device_name(runtime.device),
        "precision": runtime.precision,
        "route": str(runtime.route),
        "ranks": runtime.world_size,
    } | ({"profile": shares} if shares else {})


if __name__ == "__main__":
    run_script(main)
