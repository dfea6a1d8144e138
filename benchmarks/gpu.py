"""The GPU tests and benchmarks in one command, which prints the tables for docs/performance.md.

    python -m benchmarks.gpu

It needs no network, no corpus and no test runner, and passes over peers that are not installed.
Without a GPU it runs on the CPU at toy size, and leaves out LoRA and denoising unless given --all.
"""

import json
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

from benchmarks.common import print_table, python, rows_of
from hardware import choose_device, device_name, has_native_bf16
from synthetic import write_synthetic_data

ON_GPU = torch.cuda.is_available()
TOY = ["--dim=32", "--ffn_dim=64", "--n_layers=2", "--n_heads=2", "--seq_len=32", "--batch_size=4", "--compile=False"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone"]


def check_training(scratch: Path) -> bool:
    """Each way to train a toy model must end where plain fp32 ends."""
    write_synthetic_data(scratch / "data", 256, 256, 64)  # few tokens, so that the loss falls by learning them
    base = ["train.py", *TOY, f"--data_dir={scratch / 'data'}", "--max_steps=12", "--optimizer=muon", "--lr=0.01"]
    ranks = [*TORCHRUN, f"--nproc_per_node={min(2, torch.cuda.device_count()) or 2}"]

    def final_loss(name: str, *commands: list[str]) -> float:
        for command in commands:
            python(*command, f"--out_dir={scratch / name}")
        return rows_of(scratch / name, "loss")[-1]["loss"]

    fp16 = [*base, "--precision=fp16"]
    # With one GPU, FSDP is what makes NCCL run.
    checks = {
        "fp16 with the scaler, resumed": [[*fp16, "--stop_at_step=5"], fp16],
        "FSDP over NCCL" if ON_GPU else "FSDP over gloo": [[*ranks, *base, "--precision=fp32", "--fsdp=True"]],
    }
    if has_native_bf16(choose_device("auto")):
        checks["bf16"] = [[*base, "--precision=bf16"]]
    if ON_GPU:
        checks["compiled, with CUDA graphs"] = [[*base, "--compile=True", "--cuda_graphs=True"]]
    if torch.cuda.device_count() > 1:
        checks["DDP over NCCL, with accumulation"] = [[*ranks, *base, "--micro_batch_size=1"]]
    plain = final_loss("fp32", [*base, "--precision=fp32"])
    pairs = {name: (final_loss(f"check{n}", *commands), plain) for n, (name, commands) in enumerate(checks.items())}
    if ON_GPU:
        moe = [*base, "--n_experts=4"]
        pairs["experts, compiled"] = (
            final_loss("moe", [*moe, "--compile=True"]),
            final_loss("moe_fp32", [*moe, "--precision=fp32"]),
        )
    if ON_GPU or "--all" in sys.argv:
        text = [f"--corpus={sysconfig.get_path('stdlib')}/*.py", "--max_docs=20", "--vocab_size=512"]
        others = {"LoRA": [*base, f"--init_from={scratch / 'fp32'}", "--lora_rank=4", "--optimizer=adamw"]}
        for objective in ("albert", "electra", "ul2"):
            data = [*text, f"--data_dir={scratch / f'{objective}_data'}"]
            others[objective] = ["train.py", f"configs/{objective}_small.py", *TOY, *data, "--max_steps=12"]
        for name, command in others.items():
            fast = final_loss(name, [*command, f"--compile={ON_GPU}", f"--precision={'auto' if ON_GPU else 'bf16'}"])
            pairs[f"{name}, in 16 bits"] = fast, final_loss(f"{name}_fp32", [*command, "--precision=fp32"])
    passed = {name: abs(loss - expected) < 0.05 for name, (loss, expected) in pairs.items()}
    print_table(
        ["Test", "Final loss", "In plain fp32", "Passed"],
        ([name, *(f"{loss:.3f}" for loss in pairs[name]), passed[name]] for name in pairs),
    )
    return all(passed.values())


def main() -> int:
    print(f"{device_name(choose_device('auto'))}, torch {torch.__version__}\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        passed = check_training(Path(scratch))

    sizes = ["--interval=10", "--intervals=5"] if ON_GPU else [*TOY, "--entrants", "Trainer, eager", "nanospark"]
    print("\n" + python("-m", "benchmarks.throughput", "configs/spark_v4.py", "--rounds=1", *sizes), flush=True)

    sizes = ["--batch_size=64", "--steps=20"] if ON_GPU else [*TOY, "--vocab_size=256", "--steps=2"]
    result = json.loads(python("bench.py", "configs/gpt2_small.py", *sizes).splitlines()[-1])
    mfu = "unknown" if result["mfu"] is None else f"{result['mfu']:.1%}"
    row = [
        "gpt2_small",
        f"{result['tokens_per_s']:,.0f}",
        mfu,
        f"{result['peak_memory_mb']:,.0f}",
        f"{result['compile_s']:.0f}",
    ]
    print_table(["Config", "Tokens a second", "MFU", "Peak MB", "Seconds to compile"], [row])
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
