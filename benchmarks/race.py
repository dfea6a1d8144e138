"""A race to a loss. The reference recipe runs in the Trainer, and its final validation loss is the line.

    python -m benchmarks.race --data_dir=data/books --out_dir=out/race --batch_size=8 --reference_micro_batch=2

An entrant's time is that of a whole run which ends at or below the line, over the whole validation split.
Evaluation is left out of every time. Finished runs in out_dir are kept, so the race can be run in parts.
Other flags go to all entrants.
"""

import argparse
import importlib.util
import itertools
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import print_table, python, rows_of

# The best AdamW that a search found, with the same schedule and initialisation open to it as to Muon.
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
        python(
            *command, f"--out_dir={folder}", f"--max_steps={steps}", f"--log_every={LOG_EVERY}", f"--eval_every={every}"
        )
    seconds = {row["step"]: row["seconds"] for row in rows_of(folder, "seconds")}
    usual = statistics.median(after - before for before, after in itertools.pairwise([0, *seconds.values()]))
    start_up = max(0, seconds[min(seconds)] - usual)
    curve = [(seconds[row["step"]] - start_up, row["val_loss"]) for row in rows_of(folder, "val_loss")]
    return Result(steps, curve[-1][1], seconds[steps], start_up, curve)


def draw(results: dict[str, Result], line: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.subplots()
    for name, result in results.items():
        axes.plot(*zip(*result.curve, strict=True), marker=".", label=f"{name}, {result.steps:,} steps")
    axes.axhline(line, color="grey", linestyle=":", label=f"the line, {line:.3f}")
    axes.set(xlabel="seconds of training, without compilation", ylabel="validation loss", xlim=0)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--out_dir", type=Path, required=True)
    parser.add_argument("--reference_steps", type=int, default=1000)
    parser.add_argument(
        "--adamw_steps", type=int, nargs="+", default=[330, 400, 500], help="tried until one reaches the line"
    )
    parser.add_argument("--fast_steps", type=int, nargs="+", default=[200, 210, 250], help="likewise")
    parser.add_argument("--reference_micro_batch", type=int, help="the size at which the Trainer is fastest")
    args, flags = parser.parse_known_args()
    flags = [f"--data_dir={args.data_dir.resolve()}", "--eval_tokens=32768", *flags]
    out_dir = args.out_dir.resolve()

    recipe = ["configs/spark_v4.py", *flags, f"--warmup_steps={round(args.reference_steps / 15)}", "--compile=False"]
    recipe += [f"--micro_batch_size={args.reference_micro_batch}"]
    reference = run(["-m", "benchmarks.peer_trainer", *recipe], out_dir / "reference", args.reference_steps, 10)
    results = {"Reference (Trainer, eager)": reference}
    for name, folder, own_flags, lengths in (
        ("Tuned AdamW", "adamw", TUNED_ADAMW, args.adamw_steps),
        ("spark_v4_fast (Muon)", "fast", [], args.fast_steps),
    ):
        for steps in lengths:
            results[name] = run(
                ["train.py", "configs/spark_v4_fast.py", *own_flags, *flags], out_dir / f"{folder}_{steps}", steps, 5
            )
            if results[name].val_loss <= reference.val_loss:
                break

    def cells(result: Result) -> list[str]:
        times = (result.curve[-1][0], reference.curve[-1][0]), (result.seconds, reference.seconds)
        reached = result.val_loss <= reference.val_loss
        return [
            f"{own:,.0f} ({base / own:.1f}x)" if reached else f"{own:,.0f}, line not reached" for own, base in times
        ]

    print_table(
        ["Entrant", "Steps", "Validation loss", "Seconds without compilation", "Seconds with it"],
        ([name, f"{result.steps:,}", f"{result.val_loss:.3f}", *cells(result)] for name, result in results.items()),
    )
    if importlib.util.find_spec("matplotlib"):
        draw(results, reference.val_loss, out_dir / "race.png")


if __name__ == "__main__":
    main()
