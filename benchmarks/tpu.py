"""Check a TPU in one command: losses against the CPU's, XLA's own counters, and then the speed of two configs.

    python -m benchmarks.tpu
    PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 python -m benchmarks.tpu      the same graphs without a TPU, and no speeds

It needs no network and no corpus. A case that fails gets its row, and the rest go on.
"""

import contextlib
import io
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import bench
import train
from benchmarks.common import ROOT, answer_help, overridden, print_table, rows_of
from benchmarks.gpu import TEXT, TOY, cause_of
from config import FRAMING_TOKENS
from nanospark.devices import xla
from nanospark.devices.device import choose_device, device_name
from nanospark.training.logger import Logger
from nanospark.training.run_folder import RunFolder

# Each of these could cause a late compilation: the last evaluation is larger than the others, the first learning rate
# is zero, and the first save and the first log line come after the first evaluation.
STEPS = ["--batch_size=8", "--max_steps=30", "--log_every=6", "--eval_every=5", "--eval_tokens=64", "--save_every=20"]
CASES = {
    "dense": [],
    "Muon, accumulated": ["--optimizer=muon", "--batch_size=21", "--micro_batch_size=1", "--n_kv_heads=1"],
    "Muon, FSDP": ["--optimizer=muon", "--fsdp=True", "--qk_norm=True", "--tie_embeddings=False"],
    "experts": ["--n_experts=4", "--n_shared_experts=1"],
    "experts with a capacity": ["--n_experts=4", "--capacity_factor=1.25", "--optimizer=muon"],
    **{name: [str(ROOT / f"configs/{name}_small.py"), "--max_docs=None"] for name in FRAMING_TOKENS},
}
LIMITS = {"fp32": 1e-3, "bf16": 0.1}  # rounding can flip a router's choice or a generator's sample


class Report(NamedTuple):
    error: float  # the most that a logged loss differs from the CPU's in fp32
    compilations: int
    late_compilations: int  # after the first evaluation
    fallbacks: list[str]  # operations that XLA handed to the host
    waits: int  # for the device, in steps that neither log, evaluate nor save

    def passes(self, precision: str) -> bool:
        return self.error <= LIMITS[precision] and not (self.late_compilations or self.fallbacks or self.waits)


def compare(flags: list[str], precision: str, scratch: Path) -> Report:
    """Train with these flags on the CPU, into scratch/cpu, and on XLA, into scratch/xla."""
    xla.import_xla()  # before the CPU's run, since autograd lists its devices at the first backward pass
    from torch_xla.debug import metrics

    def count(metric: str) -> int:
        return (metrics.metric_data(metric) or [0])[0]

    # XLA's counters after each optimizer step, evaluation and save.
    events: list[tuple[str, int, int]] = []

    def noted(kind: str, method: Any) -> Any:
        def call(*arguments: Any) -> Any:
            result = method(*arguments)
            events.append((kind, count("CompileTime"), count("TransferFromDeviceTime") + wait.call_count))
            return result

        return call

    flags = [*flags, "--sample_tokens=0"]
    train.main(overridden([*flags, "--device=cpu", "--precision=fp32", "--fsdp=False", f"--out_dir={scratch / 'cpu'}"]))
    metrics.clear_all()
    with (
        patch.object(xla, "wait", wraps=xla.wait) as wait,
        patch.object(Logger, "show_progress", noted("step", Logger.show_progress)),
        patch.object(Logger, "validation", noted("evaluation", Logger.validation)),
        patch.object(RunFolder, "save", noted("save", RunFolder.save)),
    ):
        train.main(overridden([*flags, "--device=xla", f"--precision={precision}", f"--out_dir={scratch / 'xla'}"]))

    # We count the waits from one step to the next, unless the first of them logs, evaluates or saves.
    logged = {row["step"] for row in rows_of(scratch / "xla", "loss")}
    step, waits = 0, 0
    for event, after in itertools.pairwise(events):
        step += event[0] == "step"
        waits += (after[2] - event[2]) * (event[0] == after[0] == "step" and step not in logged)
    first_evaluation = next(event for event in events if event[0] == "evaluation")
    cpu, chips = (
        [row[key] for key in ("loss", "val_loss") for row in rows_of(scratch / run, key)] for run in ("cpu", "xla")
    )
    error, compiled = float(np.abs(np.subtract(cpu, chips)).max()), count("CompileTime")
    fallbacks = [name for name in metrics.counter_names() if name.startswith("aten::")]
    return Report(error, compiled, compiled - first_evaluation[1], fallbacks, waits)


def case_row(name: str, precision: str, scratch: Path) -> list[object]:
    data = f"--data_dir={scratch / (name if name in FRAMING_TOKENS else 'data')}"
    try:
        report = compare([*TOY, *TEXT, *STEPS, data, *CASES[name]], precision, scratch / f"{name} in {precision}")
    except (Exception, SystemExit) as failure:
        return [name, precision, cause_of(failure), "", "", "", "", "FAILED"]
    counts = report.compilations, report.late_compilations, ", ".join(report.fallbacks) or "none", report.waits
    return [name, precision, f"{report.error:.1g}", *counts, "passed" if report.passes(precision) else "FAILED"]


def speed_row(config: str) -> list[str]:
    """In this process, since a TPU serves one at a time."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            bench.main([str(ROOT / f"configs/{config}.py"), "--device=xla", "--steps=40"])
    except (Exception, SystemExit) as failure:
        return [config, "FAILED", "", cause_of(failure)]
    result = json.loads(printed.getvalue().splitlines()[-1])
    mfu = "unknown" if result["mfu"] is None else f"{result['mfu']:.1%}"
    return [config, f"{result['tokens_per_s']:,.0f}", mfu, f"{result['compile_s']:.0f}"]


def main() -> int:
    device = choose_device("xla")
    with tempfile.TemporaryDirectory() as scratch:
        rows = [case_row(name, precision, Path(scratch)) for name in CASES for precision in LIMITS]
    print(f"{device_name(device)}, torch_xla {xla.import_xla().__version__}\n")
    header = ["Case", "Precision", "Loss error", "Compilations", "Late ones", "Fallbacks", "Waits", "Result"]
    print_table(header, rows)
    speeds = [speed_row(config) for config in ("spark_v4", "gpt2_small") if xla.chip_name() != "CPU"]
    if speeds:
        print()
        print_table(["Config", "Tokens a second", "MFU", "Seconds to compile"], speeds)
    return int(any("FAILED" in row for table in (rows, speeds) for row in table))


if __name__ == "__main__":
    answer_help(__doc__)
    raise SystemExit(main())
