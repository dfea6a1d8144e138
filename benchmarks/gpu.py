"""Run all the GPU checks and benchmarks with one command, and print their results as tables.

    python -m benchmarks.gpu

It needs no network, corpus or pytest, and skips other trainers that are not installed. A failed check is reported in
its row, and the others still run. Checks run side by side, since they mostly wait for the compiler.
Without a GPU it runs tiny models on the CPU, with a stand-in for CUDA graphs. It then compiles, and runs every case of
those graphs, only if given --all.
"""

import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks import memory
from benchmarks.common import ROOT, answer_help, overridden, print_table, python, rows_of
from benchmarks.gradients import PLAIN, train_with, worst_gradient
from nanospark.devices.device import choose_device, device_name, has_native_bf16, inference_dtype
from nanospark.inference.decoding import generate
from nanospark.model_files.models import load_model
from nanospark.text_readers.sources import Corpus
from nanospark.training.estimates import USABLE_MEMORY
from score import as_validation_split, score_folder

ON_GPU = torch.cuda.is_available()
TOY = ["--dim=32", "--ffn_dim=64", "--n_layers=2", "--n_heads=2", "--seq_len=32", "--batch_size=4", "--compile=False"]
TEXT = [f"--corpus={sysconfig.get_path('stdlib')}/a*.py", "--max_doc_tokens=300", "--vocab_size=512"]
# Limits on a gradient's relative error. A zero gradient is off by 1, and a wrong one by about as much. Rounding can
# also flip a router's choice or a generator's sample, which moves a gradient further than the rounding itself does.
EXACT, ROUNDED, WITH_CHOICES = 1e-3, 0.08, 0.35
Check = tuple[str, Callable[[], tuple[float, str]], float]  # name, function that gives (error, note), limit


def gradient_checks(scratch: Path) -> Iterator[Check]:
    toy, n_ranks = [*TOY, *TEXT, f"--data_dir={scratch / 'data'}"], min(2, torch.cuda.device_count()) or 2
    has_bf16 = not ON_GPU or has_native_bf16(choose_device("auto"))
    fast = [*toy, f"--precision={'bf16' if has_bf16 else 'fp16'}", f"--compile={ON_GPU or '--all' in sys.argv}"]
    few_tokens = ["--n_experts=8", "--experts_per_token=1", "--n_layers=1", "--seq_len=2", "--batch_size=2"]
    cases = {
        "fp32": ([*toy, "--precision=fp32"], 0, EXACT),
        "fp16 with the scaler": ([*toy, "--precision=fp16"], 0, ROUNDED),
        "16 bits, grouped queries, accumulated": ([*fast, "--n_kv_heads=1", "--micro_batch_size=2"], 0, ROUNDED),
        "16 bits, pack=False": ([*fast, "--pack=False", "--pad_multiple=8", "--seq_len=128"], 0, ROUNDED),
        "experts in fp32": ([*toy, "--precision=fp32", "--n_experts=4"], 0, EXACT),
        "experts in 16 bits": ([*fast, "--n_experts=4"], 0, WITH_CHOICES),
        "empty experts": ([*fast, *few_tokens], 0, WITH_CHOICES),
        "LoRA": ([*fast, f"--init_from={scratch / 'base'}", "--lora_rank=4"], 0, ROUNDED),
        # On a single GPU, this is the case that exercises NCCL.
        "FSDP": ([*(fast if has_bf16 else [*toy, "--precision=fp32"]), "--fsdp=True"], n_ranks, ROUNDED),
    }
    if n_ranks > 1:
        cases["DDP, accumulated"] = ([*fast, "--micro_batch_size=1"], n_ranks, ROUNDED)
    if ON_GPU:
        cases["FSDP with experts"] = ([*cases["FSDP"][0], "--n_experts=4"], n_ranks, WITH_CHOICES)
        cases["no CUDA graph, fp32 residual"] = ([*fast, "--cuda_graphs=False", "--bf16_residual=False"], 0, ROUNDED)
        cases["1,024 experts"] = ([*fast, "--n_experts=1024", "--n_layers=1", "--compile=False"], 0, WITH_CHOICES)
    if ON_GPU and n_ranks > 1:
        cases["DDP with CUDA graphs"] = ([*fast, "--cuda_graphs=True"], n_ranks, ROUNDED)
    for objective in ("albert", "electra", "ul2") if ON_GPU or "--all" in sys.argv else ():
        flags = [f"configs/{objective}_small.py", *fast, "--max_docs=None", f"--data_dir={scratch / objective}"]
        cases[objective] = (flags, 0, WITH_CHOICES if objective == "electra" else ROUNDED)
    for name, (flags, ranks, limit) in cases.items():
        yield f"Gradients: {name}", partial(worst_gradient, flags, ranks), limit


def graph_cases(scratch: Path, is_toy: bool) -> dict[str, list[str]]:
    """For each case: the fork that benchmarks.graphs applies, and a train.py command."""
    text = [*TEXT[:2], f"--vocab_size={512 if is_toy else 4096}", "--max_docs=None"]
    size, base = ("toy", scratch / "base") if is_toy else ("real", scratch / "base_135m")

    def case(config: str, *flags: str, data: str = "text", fork: str = "none") -> list[str]:
        data_flags = [*text, f"--data_dir={scratch / f'{size}_{data}'}"]
        return overridden([fork, f"configs/{config}.py", *data_flags, *flags, *(*TOY, "--warmup_steps=2") * is_toy])

    tuning, small = [f"--init_from={base}", "--lr=1e-3"], ["--batch_size=16"]
    cases = {
        "dense": case("spark_v4"),
        "Muon": case("speedrun_long", *small),
        "fp16": case("speedrun_long", *small, "--precision=fp16", "--compile=False"),
        "accumulation": case("speedrun_long", "--batch_size=32", f"--micro_batch_size={2 if is_toy else 16}"),
        "experts": case("spark_moe", *["--expert_dim=16"] * is_toy),
        "LoRA": case("smollm2_tr_lora", *tuning, data="lora"),
        "dropout": case(
            "speedrun_long", "--n_layers=4", "--seq_len=256", "--batch_size=32", "--dropout=0.15", "--compile=False"
        ),
        "chat": [
            *case("chat", *tuning, f"--corpus={scratch / 'chats.jsonl'}", "--max_doc_tokens=None", data="chat"),
            *["--seq_len=192"] * is_toy,
        ],
        "BERT": case("bert_small", "--pack=True", data="bert"),
        "T5": case("t5_small", data="t5"),
        "a momentum on a schedule": case("speedrun_long", *small, fork="momentum"),
        "an attribute on a schedule": case("speedrun_long", *small, fork="attribute"),
    }
    return cases if ON_GPU or "--all" in sys.argv else {name: cases[name] for name in ["a momentum on a schedule"]}


def graph_checks(scratch: Path) -> Iterator[Check]:
    def compare(case: list[str]) -> tuple[float, str]:
        found = json.loads(python("-m", "benchmarks.graphs", "weights", *case).splitlines()[-1])
        # Only dropless experts may lack a graph, on a GPU that has no grouped matmul.
        is_excused = "moe" in case[1] and ON_GPU and torch.cuda.get_device_capability()[0] not in (9, 10)
        as_expected = {"hidden": found["was_stopped"], "no_replay": not found["graphs"]}
        is_expected = as_expected.get(case[0], found["graphs"] or is_excused)
        return found["error"] if is_expected else math.inf, f"{found['graphs']} graph(s)"

    cases = graph_cases(scratch, is_toy=True)
    eager = overridden([*cases["a momentum on a schedule"][1:], "--compile=False"])
    cases |= {"a hidden value stops the run": ["hidden", *eager], "a wrong replay is caught": ["no_replay", *eager]}
    cases |= {"a weight whose storage moves": ["storage", *eager]} if ON_GPU or "--all" in sys.argv else {}
    for name, case in cases.items():
        limit = WITH_CHOICES if name == "experts" else ROUNDED
        yield f"Weights with a CUDA graph: {name}", partial(compare, case), limit


def time_graphs(scratch: Path) -> bool:
    if ON_GPU:  # SmolLM2-135M's shape
        shape = [
            "--dim=576",
            "--ffn_dim=1536",
            "--n_layers=30",
            "--n_heads=9",
            "--n_kv_heads=3",
            "--vocab_multiple=49152",
        ]
        flags = [*graph_cases(scratch, is_toy=False)["dense"][1:], *shape, "--batch_size=1", "--max_steps=1"]
        train_with([*flags, "--compile=False", f"--out_dir={scratch / 'base_135m'}"])
    rows = []
    for name, case in graph_cases(scratch, is_toy=not ON_GPU).items():
        try:
            found = json.loads(python("-m", "benchmarks.graphs", "speed", *case).splitlines()[-1])
        except SystemExit as failure:
            rows.append([name, "FAILED", "", "", "", cause_of(failure)])
            continue
        cells = [(f"{run['tokens_per_s']:,.0f}", f"{run['busy']:.0%}" if ON_GPU else "") for run in found.values()]
        name += " (not captured)" * (not found["graph"]["graphs"])
        rows.append([name, *cells[0], *cells[1], f"{found['graph']['steps_per_check']:.1f}"])
    model, tokenizer = load_model(
        scratch / ("base_135m" if ON_GPU else "base"), device := choose_device("auto"), inference_dtype(device)
    )
    tokenizer.stop_ids, speeds = [], {}
    for cuda_graphs in (False, True, False):  # the first round warms up
        started = time.perf_counter()
        n_tokens = len(list(generate(model, tokenizer, [[5]], 256, temperature=0, cuda_graphs=cuda_graphs)))
        speeds[cuda_graphs] = f"{n_tokens / (time.perf_counter() - started):,.0f}"
    print()
    rows.append(["generating", speeds[True], "", speeds[False], "", ""])
    print_table(["Run", "Tokens/s with a CUDA graph", "Busy", "Tokens/s without", "Busy", "One check, in steps"], rows)
    return all(row[1] != "FAILED" for row in rows)


def write_conversations(path: Path) -> None:
    """Of varied lengths, cut from this file's own lines."""
    lines = [line.strip() for line in Path(__file__).read_text().splitlines() if line.strip()]
    pairs = (
        (f"{n} {lines[n % len(lines)]}", "\n".join(lines[n % 99 :][: 1 + n % 7]))
        for n in range(3000 if ON_GPU else 300)
    )
    path.write_text("".join(json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in pairs))


def other_checks(scratch: Path) -> Iterator[Check]:
    """Checks of what gradients don't show: the optimizers, a resume, inference and the memory estimate."""
    device, base = choose_device("auto"), scratch / "base"

    def final_loss(name: str, flags: list[str], n_ranks: int = 0) -> tuple[float, str]:
        for stop in (5, None):
            train_with([*training_flags(scratch, name), *flags, f"--stop_at_step={stop}"], n_ranks)
        found, expected = (rows_of(run, "loss")[-1]["loss"] for run in (scratch / name, base))
        return abs(found - expected), f"{found:.3f} against {expected:.3f}"

    @torch.no_grad()
    def sampling() -> tuple[float, str]:
        """Decode greedily on the device. The error is how far a chosen token's fp32 logit is below the best one."""
        plain, (model, tokenizer) = load_model(base)[0], load_model(base, device, inference_dtype(device))
        prompts = [tokenizer.encode_prompt(text) for text in ("import", "def __init__(self")]
        steps, gaps = list(generate(model, tokenizer, prompts, 12, temperature=0)), []
        for prompt, ids in zip(prompts, zip(*steps, strict=True), strict=True):
            written = [token for token in ids if token is not None]
            logits = plain(torch.tensor([prompt + written]))[0, len(prompt) - 1 : -1]
            gaps += (logits.amax(dim=1) - logits[range(len(written)), written]).tolist()
        return max(gaps), f"{len(gaps)} tokens"

    def scoring() -> tuple[float, str]:
        with tempfile.TemporaryDirectory() as temporary:
            plain, tokenizer = load_model(base)
            text = as_validation_split(iter([list(Corpus(__file__).documents())]), "", tokenizer, Path(temporary))
            found = score_folder(load_model(base, device, inference_dtype(device))[0], "causal", text, 32)["loss"]
            expected = score_folder(plain, "causal", text, 32)["loss"]
        return abs(found - expected), f"{found:.3f} against {expected:.3f}"

    def estimate(flags: list[str]) -> tuple[float, str]:
        predicted, measured = memory.predicted_and_measured(flags)
        return measured / predicted, f"{measured:,.0f} MB measured, {predicted:,.0f} predicted"

    def budget() -> tuple[float, str]:
        """With so little text a plan may end early, so only running late is an error."""
        flags = [TEXT[0].replace("a*.py", "*.py"), "--budget_minutes=1.5", f"--data_dir={scratch / 'planned_data'}"]
        python("prepare.py", *flags)
        started = time.perf_counter()
        python("train.py", *flags, f"--out_dir={scratch / 'planned'}")
        return (seconds := time.perf_counter() - started) / 90 - 1, f"{seconds:.0f} of 90 seconds"

    def all_gpus() -> tuple[float, str]:
        command = [sys.executable, str(ROOT / "train.py"), *training_flags(scratch, "all_gpus")]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        n_ranks = int(re.findall(r"device: (\d+) x", said)[0])
        return torch.cuda.device_count() - n_ranks, f"{n_ranks} ranks"

    yield "Loss: Muon in fp16, resumed", partial(final_loss, "fp16", ["--precision=fp16"]), 0.02
    if ON_GPU:
        yield "Budget: share by which a plan is late", budget, 0.1
        yield "Plain python: idle GPUs", all_gpus, 0
        sharded = ["--precision=fp32", "--fsdp=True"]
        yield (
            "Loss: Muon with FSDP, resumed",
            partial(final_loss, "fsdp", sharded, min(2, torch.cuda.device_count())),
            0.02,
        )
    limit = 1 / USABLE_MEMORY if ON_GPU else 2  # on a CPU, a toy run's memory is mostly torch itself
    for name, flags in memory.SHAPES.items() if ON_GPU else [("toy", " ".join(TOY))]:
        yield f"Memory against its estimate: {name}", partial(estimate, flags.split()), limit
    yield "Sampling: logits below the best", sampling, 0.1
    yield "Scoring: loss", scoring, 0.02


def training_flags(scratch: Path, name: str) -> list[str]:
    folders = [f"--data_dir={scratch / 'data'}", f"--out_dir={scratch / name}"]
    return [*TOY, *TEXT, *folders, "--max_steps=12", "--optimizer=muon", "--lr=0.01"]


def cause_of(failure: BaseException) -> str:
    return (str(failure).strip().splitlines() or [repr(failure)])[-1][:200].replace("|", "/")


def outcome(name: str, measure: Callable[[], tuple[float, str]], limit: float) -> list[str]:
    try:
        error, note = measure()
    except (Exception, SystemExit) as failure:
        print(f"{name}: {failure}", file=sys.stderr)
        return [name, "", f"{limit:.3g}", "FAILED", cause_of(failure)]
    return [name, f"{error:.2g}", f"{limit:.3g}", "passed" if error <= limit else "FAILED", note]


def all_checks(scratch: Path) -> list[Check]:
    return [*other_checks(scratch), *gradient_checks(scratch), *graph_checks(scratch)]


def run_check(scratch: Path, number: int) -> list[str]:
    return outcome(*all_checks(scratch)[number])


def check_training(scratch: Path) -> bool:
    train_with([*training_flags(scratch, "base"), *PLAIN])
    n_workers = min(8, max(1, (os.cpu_count() or 1) // 2))
    with ProcessPoolExecutor(n_workers, multiprocessing.get_context("spawn")) as workers:  # CUDA can't be forked
        rows = list(workers.map(partial(run_check, scratch), range(len(all_checks(scratch)))))
    print_table(["Test", "Error", "Limit", "Result", "Note"], rows)
    return all(row[3] == "passed" for row in rows)


def bench_row(config: str, flags: list[str]) -> list[str]:
    try:
        result = json.loads(python("bench.py", f"configs/{config}.py", *flags).splitlines()[-1])
    except SystemExit as failure:
        return [config, "FAILED", "", "", cause_of(failure)]
    mfu = "unknown" if result["mfu"] is None else f"{result['mfu']:.1%}"
    return [
        config,
        f"{result['tokens_per_s']:,.0f}",
        mfu,
        f"{result['peak_memory_mb']:,.0f}",
        f"{result['compile_s']:.0f}",
    ]


def compare_with_trainer(config: str, flags: list[str]) -> bool:
    entrants = ["--entrants", "Trainer, eager", "nanospark"]
    try:
        table = python("-m", "benchmarks.throughput", f"configs/{config}.py", "--rounds=1", *flags, *entrants)
    except SystemExit as failure:
        print(f"\n{config}: throughput FAILED: {cause_of(failure)}", flush=True)
        return False
    print(f"\n{config}\n\n{table}", flush=True)
    return True


def main() -> int:
    started = time.perf_counter()
    print(f"{device_name(choose_device('auto'))}, torch {torch.__version__}\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_conversations(Path(scratch) / "chats.jsonl")
        passed = check_training(Path(scratch)) & time_graphs(Path(scratch))

    # The timed runs have the GPU to themselves.
    sizes = {"spark_v4": [], "gpt2_small": ["--batch_size=32"]}
    sizes = sizes if ON_GPU else {"gpt2_small": [*TOY, "--vocab_size=256", "--precision=fp32"]}
    rows = [bench_row(name, [*flags, f"--steps={40 if ON_GPU else 2}"]) for name, flags in sizes.items()]
    print()
    print_table(["Config", "Tokens/s", "MFU", "Peak MB", "Seconds to compile"], rows)
    for name, flags in sizes.items():
        passed &= compare_with_trainer(name, [*flags, *["--interval=10"] * ON_GPU])
    print(f"All of this took {(time.perf_counter() - started) / 60:.1f} minutes.")
    return 0 if passed and all(row[1] != "FAILED" for row in rows) else 1


if __name__ == "__main__":
    answer_help(__doc__)
    raise SystemExit(main())
