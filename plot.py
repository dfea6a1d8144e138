"""Draw the curves of one or several runs, finished or still going, and print a table that compares them.

python plot.py out/spark_v4 --out=spark_v4.png
python plot.py out/spark_v4 out/spark_v4_fast --x=time --out=race.png
python plot.py out/quickstart_sweep --out=sweep.png          each variant's mean over its seeds
python plot.py out/default_sweep --x=flops --out=law.png     a scaling law
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nanospark.common.errors import UserError, aligned, require_extra, run_script, say
from nanospark.common.settings import Settings, parse_arguments, repeatable, setting
from nanospark.common.storage import expand, read_metrics, record_in, scalars

TITLES = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm", "tokens_per_s": "tokens per second"}
MARK = "nanospark plot.py"  # goes into the image's metadata; we overwrite only images that have it
SOURCE = "validation loss on "
COLUMNS = 4
SMOOTH_FROM = 100  # a curve with this many points is drawn faint, under its running mean


@dataclass(frozen=True)
class PlotSettings(Settings):
    out: str = setting("plot.png", "the image to write: .png, .svg, .pdf or .jpg")
    x: Literal["tokens", "time", "steps", "flops", "params"] = setting(
        "tokens", "the horizontal axis; flops and params draw each run's final loss, and fit a power law"
    )
    y: tuple[str, ...] = repeatable(
        "draw only this metric of metrics.jsonl, such as val_bits_per_byte; may be repeated"
    )


class Run:
    def __init__(self, path: Path, name: str) -> None:
        self.name, self.label = name, name.replace("$", r"\$")  # matplotlib reads $...$ as a formula
        file = path if path.is_file() else path / "metrics.jsonl"
        if not file.is_file():
            raise UserError(f"{path} has no metrics.jsonl. Name the --out_dir of a run.")
        self.rows = [row for row in read_metrics(file) if isinstance(row, dict) and "step" in row]
        record = record_in(file.with_name("run.json"))
        identity, self.config = record.get("identity", {}), record.get("config", {})
        final = record_in(file.with_name("final") / "run.json")  # empty until the run is finished
        self.size: dict[str, Any] = {"flops": final.get("flops"), "params": final.get("parameters")}
        self.dense_layers, self.uses_muon = identity.get("dense_layers", []), identity.get("optimizer") == "muon"
        for row in self.rows:  # each source of a mixture gets a panel
            sources = row.get("val_sample_sources", row.get("val_sources", {}))
            row |= {SOURCE + source: scores["loss"] for source, scores in sources.items()} | scalars(row)
        self.training = [row for row in self.rows if "loss" in row]

    def curve(self, key: str, axis: str) -> tuple[np.ndarray, np.ndarray]:
        rows = [row for row in self.rows if row.get(key) is not None]
        steps, values = np.array([row["step"] for row in rows]), np.array([row[key] for row in rows])
        if axis == "steps":
            return steps, values
        # An evaluation row has only a step, so we interpolate its x value from the training rows.
        field, unit = ("seconds", 60) if axis == "time" else ("tokens", 1)
        known = np.array([(0, 0)] + [(row["step"], row[field]) for row in self.training if field in row])
        beyond = np.maximum(steps - known[-1, 0], 0) * known[-1, 1] / max(known[-1, 0], 1)
        return (np.interp(steps, *known.T) + beyond) / unit, values

    def routed_layers(self) -> list[int]:
        n_routed = len(self.training[-1].get("expert_load", []))
        return [layer for layer in range(n_routed + len(self.dense_layers)) if layer not in self.dense_layers]


def open_runs(names: list[str]) -> list[Run]:
    paths = [Path(os.path.abspath(expand(name))) for name in dict.fromkeys(names)]
    folders = [path.parent if path.is_file() else path for path in paths]
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    runs = [Run(path, str(folder.relative_to(shared))) for path, folder in zip(paths, folders, strict=True)]
    if not any(run.training for run in runs):
        raise UserError(f"{names[0]} has logged no training step yet. Try again after its first log_every steps.")
    for run in runs:
        if not run.training:
            say(f"warning: {run.name} has logged no training step yet, and is left out")
    return [run for run in runs if run.training]


def comparison(runs: list[Run]) -> str:
    """A table with one row per run: the keys that differ, the validation losses, and the time."""
    shared = [key for key in runs[0].config if key != "out_dir" and all(key in run.config for run in runs)]
    keys = [key for key in shared if len({str(run.config[key]) for run in runs}) > 1]
    sampled = "_sample" * any(row.get("is_sample", False) for run in runs for row in run.rows)
    rows = [["run", *keys, "steps", f"best_val{sampled}_loss", "last_val_loss", "last_loss", "minutes"]]
    for run in runs:
        validated, last = [row for row in run.rows if "val_loss" in row], run.training[-1]
        best = min((row.get("val_sample_loss", row["val_loss"]) for row in validated), default=None)
        losses = [f"{loss:.4f}" for loss in (best, validated[-1]["val_loss"])] if validated else ["-", "-"]
        figures = [f"{last['step']:,}", *losses, f"{last['loss']:.4f}", f"{last.get('seconds', 0) / 60:.1f}"]
        rows.append([run.name, *(str(run.config[key]) for key in keys), *figures])
    return aligned(rows)


def style_of(number: int) -> dict[str, Any]:
    """matplotlib has only ten colours, so further runs get another line style."""
    return {"color": f"C{number}", "ls": ("-", "--", ":", "-.")[number // 10 % 4], "lw": 1.2}


def draw_metric(panel: Any, runs: list[Run], key: str, axis: str) -> None:
    drawn = []
    for number, run in enumerate(runs):
        (x, y), style = run.curve(key, axis), style_of(number)
        window = len(y) // 50 if len(y) >= SMOOTH_FROM and key != "lr" else 1
        panel.plot(x, y, **style, alpha=0.25 if window > 1 else 1, marker="." if len(y) < 9 else "")
        if window > 1:
            panel.plot(*(np.convolve(v, np.ones(window) / window, "valid") for v in (x, y)), **style)
        panel.plot(*run.curve(f"val_{key}", axis), "o", color=style["color"], ms=5, mec="black", mew=0.7, zorder=3)
        drawn += y.tolist()
    note = " (AdamW's, not Muon's)" if key == "lr" and any(run.uses_muon for run in runs) else ""
    title = SOURCE + key.removeprefix(SOURCE)[-28:] if SOURCE in key else key.replace("_", " ")
    panel.set_title(TITLES.get(key, title).replace("$", r"\$") + note)
    if key == "grad_norm" and drawn and 0 < 30 * min(drawn) < max(drawn):  # or one spike would flatten the rest
        panel.set_yscale("log")
    elif key in ("lr", "tokens_per_s"):
        panel.set_ylim(0, 1.1 * panel.get_ylim()[1])


def draw_load(panel: Any, run: Run, index: int, axis: str) -> None:
    from matplotlib import colormaps

    x, load = run.curve("expert_load", axis)  # (rows, routed layers, experts)
    last = load.shape[2] - 1
    panel.set_prop_cycle(color=colormaps["viridis"](np.linspace(0, 0.95, last + 1)))  # distinct from the runs' colours
    lines = panel.plot(x, 100 * load[:, index], lw=0.9, marker="." if len(x) == 1 else "")
    even = panel.axhline(100 / load.shape[2], color="black", lw=0.8, ls="--")
    labels = ["expert 0", f"expert {last}", "even"]
    panel.legend([lines[0], lines[-1], even], labels, loc="upper center", ncols=3, fontsize=8, frameon=False)
    panel.set_ylim(0, 120 * load.max())
    panel.set_title(f"{run.label}, layer {run.routed_layers()[index]}: % to each expert", fontsize=10)


def label_axis(panel: Any, axis: str) -> None:
    from matplotlib.ticker import EngFormatter

    panel.set_xlabel("minutes of training" if axis == "time" else axis)
    panel.grid(alpha=0.25)
    if axis != "time":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw(runs: list[Run], axis: str, chosen: tuple[str, ...] = ()) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    parts = [key for run in runs for key in run.training[-1] if key.endswith(("_loss", "accuracy"))]
    sources = [key for run in runs for row in run.rows for key in row if key.startswith((SOURCE, "tasks/"))]
    keys = list(dict.fromkeys(chosen or [*TITLES, *parts, *sources]))
    loads = [(run, index) for run in runs for index in range(len(run.routed_layers())) if not chosen]
    n_panels = len(keys) + len(loads)
    columns = min(2, n_panels) if n_panels <= len(TITLES) else COLUMNS
    rows = math.ceil(n_panels / columns)
    figure = Figure(figsize=(10 if columns <= 2 else 16, 3 * rows + 0.5), dpi=100, layout="constrained")
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(n_panels)]
    for panel, key in zip(panels, keys, strict=False):
        draw_metric(panel, runs, key, axis)
    for panel, (run, index) in zip(panels[len(keys) :], loads, strict=True):
        draw_load(panel, run, index, axis)
    for panel in panels:
        label_axis(panel, axis)
    marks = [Line2D([], [], **style_of(number)) for number in range(len(runs))]
    marks.append(Line2D([], [], color="grey", marker="o", mec="black", ls=""))
    labels = [*(run.label for run in runs), "validation"]
    figure.legend(marks, labels, loc="outside upper center", ncols=4, frameon=False)
    return figure


def draw_sweep(variants: dict[str, list[Run]], axis: str, chosen: tuple[str, ...] = ()) -> Any:
    """Each variant's mean curve, in a band from its lowest seed to its highest."""
    from matplotlib.figure import Figure

    tasks = [key for runs in variants.values() for run in runs for row in run.rows for key in row if "tasks/" in key]
    titles = {key: key.replace("val_", "validation ") for key in chosen or ("loss", "val_loss", *tasks)}
    figure = Figure(figsize=(max(10, 4 * len(titles)), 4), dpi=100, layout="constrained")
    for place, (key, title) in enumerate(titles.items(), 1):
        panel = figure.add_subplot(1, len(titles), place)
        for number, runs in enumerate(variants.values()):
            curves = [curve for run in runs if len((curve := run.curve(key, axis))[0])]
            if curves:
                x = min((x for x, _ in curves), key=max)  # as far as every seed has come
                losses, style = np.array([np.interp(x, *curve) for curve in curves]), style_of(number)
                panel.plot(x, losses.mean(axis=0), **style, marker="." if len(x) < 9 else "", label=runs[0].label)
                panel.fill_between(x, losses.min(axis=0), losses.max(axis=0), color=style["color"], alpha=0.2)
        panel.set_title(title)
        label_axis(panel, axis)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def draw_scaling_law(variants: dict[str, list[Run]], axis: str, chosen: tuple[str, ...] = ()) -> Any:
    """Each run's last score against its size, and the least-squares line through them on log axes."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import ScalarFormatter

    finished = {name: [run for run in runs if run.size[axis]] for name, runs in variants.items()}
    runs = [run for seeds in finished.values() for run in seeds]
    if len({run.size[axis] for run in runs}) < 2:
        raise UserError(f"--x={axis} needs finished runs that recorded at least two sizes. Try --vary params=A,B,C.")
    for name in (name for name in variants if len(finished[name]) < len(variants[name])):
        say(f"warning: leaving out a run of {name}, which is unfinished or has not recorded its size")
    # Bits per byte can be compared across tokenizers. Chat and denoising have only a loss.
    has_bits = all(len(run.curve("val_bits_per_byte", "steps")[1]) for run in runs)
    keys = chosen or ("val_bits_per_byte" if has_bits else "val_loss",)
    figure = Figure(figsize=(7 * len(keys), 5), dpi=100, layout="constrained")
    for place, key in enumerate(keys, 1):
        panel, points = figure.add_subplot(1, len(keys), place, xscale="log", yscale="log"), []
        for seeds in filter(None, finished.values()):
            own = [(run.size[axis], last) for run in seeds for last in run.curve(key, "steps")[1][-1:] if last > 0]
            panel.plot(*np.reshape(own, (-1, 2)).T, "o", label=seeds[0].label)
            points += own
        x, y = np.reshape(points, (-1, 2)).T
        if len(set(x)) < 2:
            raise UserError(f"a power law needs a {key} above 0 for at least two sizes.")
        exponent, log_factor = np.polyfit(np.log(x), np.log(y), 1)
        law = f"{key} = {math.exp(log_factor):.4g} x {axis}^{exponent:.4f}"
        print(law)
        ends = np.array([x.min(), x.max()])
        panel.plot(ends, math.exp(log_factor) * ends**exponent, "k--", lw=1, label=law, zorder=1)
        panel.set(xlabel={"flops": "training FLOPs", "params": "parameters"}[axis], title=f"final {key}")
        panel.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=ScalarFormatter())
        panel.grid(alpha=0.25, which="both")
        panel.legend(frameon=False)
    return figure


def main(argv: list[str]) -> None:
    names, cfg = parse_arguments(PlotSettings, argv, __doc__)
    if not names:
        raise UserError("name the out_dir of one or more runs: python plot.py RUN --out=FILE.png.")
    out = expand(cfg.out)
    if out.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise UserError(f"--out must end in .png, .svg, .pdf or .jpg, and {cfg.out} does not.")
    if out.exists() and (out.is_dir() or MARK.encode() not in out.read_bytes()):
        raise UserError(f"{out} exists, and is not marked as an image from plot.py. Choose another --out.")
    variants = {  # if the folder is a sweep's
        name: [Run(folder, name) for seed in seeds if ((folder := expand(names[0]) / seed) / "metrics.jsonl").exists()]
        for name, seeds in record_in(expand(names[0]) / "sweep.json").get("runs", {}).items()
    }
    if variants and len(names) > 1:
        raise UserError(f"{names[0]} is a sweep, which is drawn by itself. Leave out the other folders.")
    runs = [run for seeds in variants.values() for run in seeds] if variants else open_runs(names)
    logged = {key for run in runs for row in run.rows for key in row if isinstance(row[key], int | float)}
    missing = [key for key in cfg.y if key not in logged]
    if missing:
        raise UserError(f"no run has logged {missing[0]!r}. They have: {', '.join(sorted(logged)):.600}.")
    if not variants:
        print(comparison(runs))
    require_extra("matplotlib", "plot")
    out.parent.mkdir(parents=True, exist_ok=True)
    marked = {"pil_kwargs": {"comment": MARK}} if out.suffix.lower() == ".jpg" else {"metadata": {"Creator": MARK}}
    if cfg.x in ("flops", "params"):
        figure = draw_scaling_law(variants or {run.name: [run] for run in runs}, cfg.x, cfg.y)
    else:
        figure = draw_sweep(variants, cfg.x, cfg.y) if variants else draw(runs, cfg.x, cfg.y)
    figure.savefig(out, **marked)
    say(f"wrote {out}")


if __name__ == "__main__":
    run_script(main)
