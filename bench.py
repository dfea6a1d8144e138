"""Time the real train.py loop on synthetic tokens, or find out which of some variants is faster.

    python bench.py configs/spark_v4.py --batch_size=16
    python bench.py configs/spark_v4.py --batch_size=16 --profile
    python bench.py configs/spark_v4.py --vary batch_size=8,16        or several configs; the first is the baseline
    python bench.py configs/spark_v4.py --against=HEAD                your uncommitted edit against the last commit
    torchrun --nproc_per_node=gpu bench.py configs/gpt2_small.py

The last line of stdout is JSON.
"""

from dataclasses import dataclass
from typing import Any

from config import DATA_KEYS, Config, Given
from nanospark.common.errors import AlreadyReported, UserError, aligned, run_script, say
from nanospark.common.settings import repeatable, setting
from nanospark.training import variants

OWN_KEYS = ("steps", "profile", "vary", "against", "rounds")
REFUSED_KEYS = ("budget_minutes", "params", "dry_run", "show", "hardware")
# A timed run does nothing but steps.
QUIET: dict[str, Any] = {"eval_every": 0, "save_every": 0, "save_every_minutes": 0, "sample_tokens": 0, "keep_every": 0}
QUIET |= {"stop_at_step": None, "max_minutes": None, "tensorboard": False, "wandb": False}
QUIET |= {"epochs": None, "branch_from": "", "keep_corpus": "", "eval_tasks": ()}


@dataclass(frozen=True)
class BenchSettings(Config):
    MAIN_KEYS = (*OWN_KEYS, "batch_size")
    UNUSED_KEYS = (*REFUSED_KEYS, *QUIET, "data_dir", *(set(DATA_KEYS) - {"vocab_size", "special_tokens"}))

    steps: int = setting(10, "steps to time; a --max_steps flag means the same", 1)
    profile: bool = setting(False, "run as many steps again under torch's profiler; print where they go, and a trace")
    vary: tuple[str, ...] = repeatable(variants.VARY_HELP)
    against: str = setting("", variants.AGAINST_HELP)
    rounds: int = setting(3, "how many times each variant is timed, in turns", 2, 1000)


if __name__ == "__main__":  # answer --help and mistyped keys before the slow import of torch
    run_script(lambda argv: variants.read_with_configs(argv, __doc__, BenchSettings), exit_after=False)

import io
import json
import math
import re
import shlex
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr
from pathlib import Path

import numpy as np
import tokenizers
import torch

from nanospark.common.cli import commit
from nanospark.common.storage import read_json, read_metrics, write_json
from nanospark.common.tokenizer_files import Tokenizer, model_tokenizer
from nanospark.devices.device import device_name, hardware_name, measure_matmul_speeds, onednn_matmuls, time_matmul
from nanospark.devices.distributed import join_ranks, on_rank0, rank, world_size
from nanospark.token_files.adopt import adopt
from nanospark.token_files.data_folder import DTYPES, dtype_name
from nanospark.training.estimates import vocab_size_without_download
from nanospark.training.profiling import profiled, report_profile
from nanospark.training.resolve import resolve
from train import start_or_resume

WARM_UP_STEPS = 3  # compilation, the allocator's growth, and the recording of CUDA graphs
# The lines of train.py's output that say something about speed. The others are about random tokens and scratch files.
WORTH_SHOWING = re.compile(
    r"(?:model|device|steps): .*|warning: (?:torch.compile|ignoring).*|(?:going on|turning on).*|.*is steady"
)


def main(argv: list[str]) -> None:
    files, flags, given = variants.read_with_configs(argv, __doc__, BenchSettings)
    cfg = BenchSettings(**given)
    refused = [key for key in REFUSED_KEYS if getattr(cfg, key)]
    if refused:
        raise UserError(f"bench.py times a given model, so {refused[0]} is for train.py. A run's plan.py works here.")
    is_comparison = cfg.vary or cfg.against or len(files) > 1
    if is_comparison and (world_size() > 1 or cfg.profile):
        raise UserError("variants are compared in one process each, and without --profile. Time one at a time instead.")
    result = compare_variants(files, flags, cfg) if is_comparison else time_one(given)
    if rank() != 0:
        return
    result |= {"torch": torch.__version__, "commit": commit(), "command": shlex.join(["bench.py", *argv])}
    print("{command}\n{ranks} x {hardware}, {precision}, torch {torch}, nanospark {commit}".format(**result))
    print(describe_variants(result["variants"]) if is_comparison else describe_one(result))
    print(json.dumps(result))


def describe_one(result: dict[str, Any]) -> str:
    compiling = f", compiled in {result['compile_s']:.1f} s" if result["compile_s"] else ""
    speed, memory = result["tokens_per_s"], result["peak_memory_mb"]
    return f"{speed:,.0f} tokens/s, MFU {mfu_of(result)}, peak {memory:,.0f} MB{compiling}"


def describe_variants(rows: list[dict[str, Any]]) -> str:
    table = [["variant", "tokens/s", "lowest to highest", "ratio", "MFU", "peak MB", "verdict"]]
    for row in rows:
        speeds = [f"{row['tokens_per_s']:,.0f}", f"{min(row['rounds']):,.0f} to {max(row['rounds']):,.0f}"]
        figures = [f"{row['ratio']:.3f}", mfu_of(row), f"{row['peak_memory_mb']:,.0f}"]
        table.append([row["name"], *speeds, *figures, row["verdict"]])
    return aligned(table)


def mfu_of(result: dict[str, Any]) -> str:
    return "unknown" if result["mfu"] is None else f"{result['mfu']:.1%}"


def compare_variants(files: list[str], flags: list[str], cfg: BenchSettings) -> dict[str, Any]:
    """Each timing is a process of its own. The variants take turns, so that a machine that slows down slows all."""
    flags = variants.without(flags, OWN_KEYS, BenchSettings)
    with tempfile.TemporaryDirectory() as scratch:
        code = variants.freeze_code(Path(scratch), "")
        commands = {name: (code, argv) for name, argv in variants.named_variants(files, cfg.vary, flags).items()}
        if cfg.against:
            commands = {cfg.against: (variants.freeze_code(Path(scratch), cfg.against), files[:1] + flags)} | commands
        results: dict[str, list[dict[str, Any]]] = {name: [] for name in commands}
        shared = [f"--steps={cfg.steps}"]
        for number in range(1, cfg.rounds + 1):
            for name in list(commands)[:: 1 if number % 2 else -1]:
                result = time_in_a_process(name, commands[name][0], [*commands[name][1], *shared])
                say(f"round {number} of {cfg.rounds}, {name}: {result['tokens_per_s']:,.0f} tokens/s")
                results[name].append(result)
                if result["peak_tflops"] and len(shared) == 1:  # a CPU's is measured, so measure it once for all
                    shared.append(f"--peak_tflops={result['peak_tflops']}")
    last = list(results.values())[-1][0]  # it ran this code, and not an older revision
    return {key: last[key] for key in ("hardware", "precision", "ranks")} | {"variants": summarise(results)}


def time_in_a_process(name: str, code: Path, argv: list[str]) -> dict[str, Any]:
    command, env = variants.command_in(code, "bench.py", argv)
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        say(f"{name} failed:\n{done.stderr[-2000:].rstrip()}")
        raise AlreadyReported()
    for warning in re.findall("warning: torch.compile.*|going on without.*", done.stderr):
        say(f"{name}: {warning}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def summarise(results: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name, runs in results.items():
        row: dict[str, Any] = {"name": name, "rounds": [run["tokens_per_s"] for run in runs], "verdict": "baseline"}
        for key in ("tokens_per_s", "mfu", "peak_memory_mb"):
            row[key] = None if runs[0][key] is None else statistics.median(run[key] for run in runs)
        if rows:
            ours, baseline = (list(map(math.log, each["rounds"])) for each in (row, rows[0]))
            verdict = variants.compare(ours, baseline, len(results) - 1, higher_is_better=True)["verdict"]
            row["verdict"] = {"better": "faster", "worse": "slower"}.get(verdict, "within the noise")
        rows.append(row)
        row["ratio"] = row["tokens_per_s"] / rows[0]["tokens_per_s"]
    return rows


def time_one(given: Given) -> dict[str, Any]:
    with join_ranks(BenchSettings(**given)) as device:
        # Several nodes need a folder that all of them see.
        parent = given.flags.get("out_dir")
        if parent:
            Path(parent).mkdir(parents=True, exist_ok=True)
        scratch = Path(on_rank0(lambda: tempfile.mkdtemp(prefix="nanospark-bench-", dir=parent)))
        try:
            return time_the_loop(given, scratch, device)
        finally:
            if rank() == 0:
                shutil.rmtree(scratch)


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

    quiet = QUIET | {"max_steps": warm_up + steps * (1 + cfg.profile), "log_every": interval}
    quiet |= {"cuda_graphs": False} if cfg.profile else {}  # a graph hides which operation a kernel belongs to
    if device.type == "cpu" and not cfg.peak_tflops:
        quiet["peak_tflops"] = cpu_peak_flops() / 1e12
    quiet |= {"data_dir": str(scratch / "data"), "out_dir": str(scratch / "run")}
    dropped = (*DATA_KEYS, *OWN_KEYS)  # the data is synthetic
    in_file = {key: value for key, value in given.in_file.items() if key not in dropped}
    flags = {key: value for key, value in given.flags.items() if key not in dropped}
    say(f"warming up, and then timing {steps} steps")
    profiling = profiled(warm_up + steps, steps) if cfg.profile else nullcontext()
    with profiling as profiler, redirect_stderr(io.StringIO()) as said:
        run = resolve(Given(in_file, flags | quiet))
        if start_or_resume(run, device, time.monotonic()):
            raise UserError("the benchmark was stopped before its end.")
    for line in filter(WORTH_SHOWING.fullmatch, said.getvalue().splitlines()):
        say(line)

    rows = [row for row in on_rank0(lambda: read_metrics(scratch / "run/metrics.jsonl")) if "loss" in row]
    warm = next(row for row in rows if row["step"] == warm_up)
    timed = [row for row in rows if warm_up < row["step"] <= warm_up + steps]
    speed = statistics.median(row["tokens_per_s"] for row in timed)
    result = {
        "tokens_per_s": speed,
        "mfu": statistics.median(row["mfu"] for row in timed) if "mfu" in warm else None,
        "peak_memory_mb": timed[-1]["peak_memory_mb"],
        "compile_s": max(0.0, warm["seconds"] - warm["tokens"] / speed) if run.compile else 0.0,
        "peak_tflops": run.peak_tflops,
        "device": device_name(device),
        "hardware": hardware_name(device),
        "precision": run.precision,
        "ranks": world_size(),
    }
    if cfg.profile and rank() == 0:
        trace = Path(given.flags.get("out_dir", "out/bench"), time.strftime("trace_%Y%m%d_%H%M%S.json"))
        seconds = steps * warm["tokens"] / warm_up / speed
        result |= {"profile": report_profile(profiler, seconds, device, trace), "trace": str(trace)}
    return result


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


if __name__ == "__main__":
    run_script(main)
