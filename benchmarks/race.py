"""Measure the time to a target loss, which is the mean final loss of Spark v4's recipe in the Hugging Face Trainer.

    python -m benchmarks.race --data_dir=data/books --out_dir=out/race --reference_micro_batch=2

Our time is that of the first run length whose mean final loss over the seeds reaches the target, on the whole
validation split. Times exclude evaluation. Finished runs in out_dir are reused, so you can stop and continue later.
Other flags are passed only to the runs of --config.
"""

import argparse
import importlib.util
import itertools
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import print_table, python, rows_of

# AdamW's best settings from a search, in which it had the same choice of schedule and initialisation as Muon.
TUNED_ADAMW = ["--optimizer=adamw", "--lr=0.001", "--betas=(0.8,0.99)", "--warmup_fraction=0.1"]
LOG_EVERY = 5


class Result(NamedTuple):
    steps: int
    val_loss: float
    seconds: float  # compilation included
    compile_seconds: float
    curve: list[tuple[float, float]]  # seconds without compilation, and validation loss


def run(command: list[str], folder: Path, steps: int, n_points: int) -> Result:
    if not any(row["step"] == steps for row in rows_of(folder, "val_loss")):
        every = max(1, steps // n_points // LOG_EVERY) * LOG_EVERY
        step_flags = [
            f"--max_steps={steps}",
            f"--log_every={LOG_EVERY}",
            f"--eval_every={every}",
            "--eval_tokens=16384",
        ]
        python(*command, f"--out_dir={folder}", *step_flags)
    seconds = {row["step"]: row["seconds"] for row in rows_of(folder, "seconds")}
    usual = statistics.median(after - before for before, after in itertools.pairwise([0, *seconds.values()]))
    start_up = max(0, seconds[min(seconds)] - usual)
    curve = [(seconds[row["step"]] - start_up, row["val_loss"]) for row in rows_of(folder, "val_loss")]
    return Result(steps, curve[-1][1], seconds[steps], start_up, curve)


def mean_loss(results: list[Result]) -> float:
    return statistics.mean(result.val_loss for result in results)


def draw(results: dict[str, Result], target: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.subplots()
    for name, result in results.items():
        axes.plot(*zip(*result.curve, strict=True), marker=".", label=name)
    axes.axhline(target, color="grey", linestyle=":", label=f"target, {target:.3f}")
    axes.set(xlabel="seconds of training, without compilation", ylabel="validation loss", xlim=0)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--out_dir", type=Path, required=True)
    parser.add_argument("--config", default="configs/speedrun.py", help="the recipe to compare with the reference")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each recipe")
    parser.add_argument("--reference_steps", type=int, default=1000)
    parser.add_argument("--batch_size", type=int, default=8, help="batch size of the reference")
    parser.add_argument("--reference_micro_batch", type=int, help="the size at which the Trainer is fastest")
    parser.add_argument("--fast_steps", type=int, nargs="+", default=[350, 375, 420], help="run lengths to try")
    parser.add_argument("--fast_batch_size", type=int, default=4, help="batch size of --config")
    parser.add_argument("--adamw_steps", type=int, nargs="+", default=[], help="run lengths to try with a tuned AdamW")
    args, flags = parser.parse_known_args()

    def runs(name: str, command: list[str], steps: int, n_points: int) -> list[Result]:
        command = [*command, f"--data_dir={args.data_dir.resolve()}"]
        folders = [args.out_dir.resolve() / f"{name}_{steps}_seed_{seed}" for seed in range(args.seeds)]
        return [run([*command, f"--seed={seed}"], folder, steps, n_points) for seed, folder in enumerate(folders)]

    recipe = ["-m", "benchmarks.peer_trainer", "configs/spark_v4.py", f"--batch_size={args.batch_size}"]
    recipe += [f"--warmup_steps={round(args.reference_steps / 15)}", "--compile=False"]
    recipe += [f"--micro_batch_size={args.reference_micro_batch}"]
    reference = runs("reference", recipe, args.reference_steps, 10)
    sides, target = {f"Reference (Trainer, eager), {args.reference_steps:,} steps": reference}, mean_loss(reference)

    adamw = ["configs/spark_v4_fast.py", *TUNED_ADAMW, f"--batch_size={args.batch_size}"]
    entrant = [args.config, f"--batch_size={args.fast_batch_size}", *flags]
    for name, command, lengths in (
        ("adamw", adamw, args.adamw_steps),
        (Path(args.config).stem, entrant, args.fast_steps),
    ):
        for steps in lengths:
            sides[f"{name}, {steps:,} steps"] = results = runs(name, ["train.py", *command], steps, 4)
            if mean_loss(results) <= target:
                break

    def seconds(results: list[Result]) -> list[float]:
        return [
            statistics.mean(r.seconds - r.compile_seconds * left_out for r in results) for left_out in (True, False)
        ]

    def cells(results: list[Result]) -> list[str]:
        losses = f"{mean_loss(results):.3f} ({', '.join(f'{result.val_loss:.3f}' for result in results)})"
        return [losses] + [
            f"{own:,.0f} ({base / own:.1f}x)" if mean_loss(results) <= target else f"{own:,.0f}, target not reached"
            for own, base in zip(seconds(results), seconds(reference), strict=True)
        ]

    print_table(
        ["Run", "Validation loss", "Seconds without compilation", "Seconds with compilation"],
        ([name, *cells(results)] for name, results in sides.items()),
    )
    if importlib.util.find_spec("matplotlib"):
        curves = {f"{name}, seed {seed}": each for name, side in sides.items() for seed, each in enumerate(side)}
        draw(curves, target, args.out_dir / "race.png")


if __name__ == "__main__":
    main()
