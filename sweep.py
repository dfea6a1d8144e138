"""Find out whether a change helps: train each variant on several seeds, and compare it with the baseline.

python sweep.py configs/quickstart.py --seeds=3 --vary muon_lr=0.01,0.02,0.04 --vary qk_norm=False,True
python sweep.py muon.py lion.py --seeds=3                           whole configs; the first is the baseline
python sweep.py configs/quickstart.py --seeds=3 --against=HEAD      your uncommitted edit against the last commit
python sweep.py --corpus=books/ --vary params=1e5,3e5,1e6           a scaling law, for plot.py --x=flops

Every other key goes to train.py. The same command resumes a sweep. The last line of stdout is JSON.
"""

import hashlib
import io
import json
import os
import queue
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from config import DATA_KEYS, TOKENIZER_KEYS, Config, load_config, read_given
from nanospark.common.cli import ROOT
from nanospark.common.errors import (
    AlreadyReported,
    Diverged,
    UserError,
    aligned,
    catching_stop_signals,
    run_script,
    say,
    say_once,
)
from nanospark.common.model_folder import WEIGHT_FILES, find_model, weights_digest
from nanospark.common.settings import repeatable, setting
from nanospark.common.storage import (
    locked,
    not_ours,
    read_metrics,
    record_in,
    scalars,
    write_json,
)
from nanospark.text_readers.default_folders import with_folders
from nanospark.token_files.data_check import is_made_from
from nanospark.token_files.data_folder import DataFolder
from nanospark.training.variants import (
    AGAINST_HELP,
    UNDECIDED,
    VARY_HELP,
    command_in,
    compare,
    freeze_code,
    named_variants,
    read_with_configs,
    without,
)

OWN_KEYS = ("seeds", "vary", "against", "judge_by", "seed", "out_dir", "dry_run")  # these are not passed on to train.py
SIZES = ("parameters", "flops")
FORMATS = {"parameters": "{:,.0f}", "flops": "{:.3g}", "mean": "{:.4f}", "difference": "{:+.4f}"}
FORMATS |= {"interval": "{0[0]:+.4f} to {0[1]:+.4f}", "tokens_per_s": "{:,.0f}"}


@dataclass(frozen=True)
class SweepSettings(Config):
    MAIN_KEYS = ("seeds", "vary", "against", "budget_minutes", "dry_run")

    seeds: int = setting(3, "number of runs of each variant; their seeds count up from --seed", 1, 1000)
    vary: tuple[str, ...] = repeatable(VARY_HELP)
    against: str = setting("", AGAINST_HELP)
    judge_by: str = setting("", "compare the accuracy on this one of eval_tasks, or their centered_mean, not the loss")


def resolve_variants(commands: dict[str, list[str]], out_dir: Path, is_dry_run: bool) -> dict[str, Config]:
    """Each variant's settings, including those that a plan would choose. This writes nothing."""
    settings: dict[str, Config] = {name: load_config(command) for name, command in commands.items()}
    if not (is_dry_run or any(cfg.plans for cfg in settings.values())):
        return settings
    from nanospark.training.resolve import resolve

    vocabulary: list[str] = []  # the first variant prepares the data that the others use
    for name, command in commands.items():
        shared = [] if "vocab_size" in read_given(command) else vocabulary
        # With RANK set we plan for one GPU, which is what each run gets.
        with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()), patch.dict(os.environ, RANK="0"):
            settings[name] = resolve(read_given([*command, *shared, f"--out_dir={out_dir}", "--dry_run"]))
        vocabulary = vocabulary or [f"--vocab_size={settings[name].vocab_size}"]
    return settings


def check_variants_differ(settings: dict[str, Config]) -> None:
    first_with: dict[str, str] = {}
    for name, cfg in settings.items():
        first = first_with.setdefault(repr(cfg.as_dict() | {"params": None, "budget_minutes": None}), name)
        if first != name:
            size = f", with {cfg.size['parameters']:,} parameters" if cfg.size else ""
            raise UserError(f"{first} and {name} resolve to the same settings{size}. Choose values further apart.")


def print_variants(settings: dict[str, Config], sweep: SweepSettings) -> None:
    table = [["variant", "parameters", "steps", "tokens", "FLOPs", "minutes a run"]]
    for name, cfg in settings.items():
        tokens = cfg.max_steps * cfg.batch_size * cfg.window
        minutes = cfg.timing.of_run(cfg, cfg.max_steps, cfg.data_size.val_tokens) / 60
        counts = [f"{count:,}" for count in (cfg.size["parameters"], cfg.max_steps, tokens)]
        table.append([name, *counts, f"{tokens * cfg.size['flops_per_token']:.3g}", f"{minutes:,.1f}"])
    print(aligned(table))
    baseline = f", and so would the code of {sweep.against}" if sweep.against else ""
    print(f"each would run on {sweep.seeds} seed(s){baseline}; nothing was written")


def plan_variant(name: str, code: Path, argv: list[str], out_dir: Path, done: set[str]) -> dict[str, Any]:
    """Prepare the variant's data, unless `done` has its settings, and return its command and its folder."""
    cfg, given = with_folders(read_given(argv))
    tokenizer = [flag for flag in name.split() if flag.partition("=")[0] in ("tokenizer", *TOKENIZER_KEYS)]
    if tokenizer:
        argv = [*without(argv, ["data_dir"]), f"--data_dir={out_dir / 'data' / as_file_name(' '.join(tokenizer))}"]
    command = [*argv, f"--out_dir={out_dir}"]
    prepared, _ = with_folders(read_given(command), is_made_from)
    keys = (*DATA_KEYS, "data_dirs", "init_from", "objective")
    settings = repr([getattr(prepared, key) for key in keys])
    if settings not in done:
        if subprocess.run([sys.executable, ROOT / "prepare.py", *command]).returncode:
            raise AlreadyReported()
        done.add(settings)
    argv = [*without(argv, ["data_dir", *DATA_KEYS]), f"--data_dir={prepared.data_dir}"]
    # Other code, settings, text or base weights get other folders, so an old result is never mistaken for a new one.
    folders = list(map(DataFolder, prepared.data_dirs))
    origin: list[Any] = [code.name, sorted(cfg.values_of(given).items())]
    origin += [(folder.identity(), folder.tokenizer.fingerprint) for folder in folders]
    origin += [weights_digest(find_model(cfg.init_from, WEIGHT_FILES))] if cfg.init_from else []
    digest = hashlib.sha256(repr(origin).encode()).hexdigest()[:8]
    text = repr([(each.meta["sources"], each.meta["settings"].get("val_fraction")) for each in folders])
    return {"name": name, "folder": f"{as_file_name(name)}-{digest}", "code": code, "argv": argv, "text": text}


def check_is_scored(task: str, cfg: Config) -> None:
    from nanospark.training.validate import open_tasks

    names = [each.name for each in open_tasks(cfg)]
    if not names or task not in (*names, "centered_mean"):
        raise UserError(f"judge_by={task} is not among --eval_tasks, which gives {', '.join(names) or 'no task'}.")


def as_file_name(name: str) -> str:
    return re.sub(r"[^\w=.+-]+", "_", name)[:100].lstrip(".")


class Launcher:
    """Starts train.py, one process on each GPU. A signal to the sweep stops them all, and each saves first."""

    def __init__(self) -> None:
        self.gpus, self.signal = visible_gpus(), 0
        self.processes: list[subprocess.Popen[bytes]] = []

    def stop(self, number: int, frame: Any) -> None:
        self.signal = number
        for process in self.processes:
            process.terminate()

    def run(self, code: Path, argv: list[str], log: Path) -> int:
        gpu = self.gpus.get()
        command, env = command_in(code, "train.py", argv)
        env |= {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        with log.open("a") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, env=env)
        self.processes.append(process)
        if self.signal:  # it arrived while the process was starting
            process.terminate()
        process.wait()
        self.gpus.put(gpu)
        return process.returncode


def train_one(launcher: Launcher, task: str, variant: dict[str, Any], folder: Path, seed: int) -> dict[str, Any]:
    """Run or resume train.py, unless this run has already finished or diverged."""
    log, diverged = folder.with_suffix(".log"), folder.with_suffix(".diverged")
    if not ((folder / "final").exists() or diverged.exists() or launcher.signal):
        say(f"training {folder}")
        folder.parent.mkdir(exist_ok=True)
        argv = [*variant["argv"], f"--seed={seed}", f"--out_dir={folder}"]
        if launcher.run(variant["code"], argv, log) == Diverged.status:
            diverged.touch()
    for warning in re.findall(r"warning: (.*)", log.read_text(errors="replace") if log.exists() else ""):
        say_once(f"warning: {variant['name']}: {warning}")
    if not (folder / "final").exists():
        if not launcher.signal:
            say(f"{folder} did not finish: see {log}")
        return {"failure": "diverged" if diverged.exists() else "did not finish"}
    rows = read_metrics(folder / "metrics.jsonl")
    last = [row for row in rows if "val_loss" in row][-1]
    speed = statistics.median(row["tokens_per_s"] for row in rows if "loss" in row)
    metric = "val_bits_per_byte" if last["val_bits_per_byte"] else "val_loss"  # chat and denoising have only a loss
    if task:
        metric, last = f"tasks/{task}", scalars([row for row in rows if "tasks" in row][-1])
    record = record_in(folder / "final/run.json")  # an older revision's has no sizes
    return {"metric": metric, "loss": last[metric], "tokens_per_s": speed} | {key: record.get(key) for key in SIZES}


def visible_gpus() -> queue.Queue[str]:
    """One entry for each GPU, or a single empty one if there is none."""
    import torch

    count, gpus = torch.cuda.device_count(), queue.Queue[str]()
    for name in (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")[:count] or [""]:
        gpus.put(name)
    return gpus


def summarise(
    names: list[str], results: list[list[dict[str, Any]]], higher_is_better: bool = False
) -> list[dict[str, Any]]:
    """A row for each variant, from each of its seeds' results."""
    rows: list[dict[str, Any]] = []
    for name, runs in zip(names, results, strict=True):
        row: dict[str, Any] = {"name": name} | dict.fromkeys(FORMATS)
        failure = next((run["failure"] for run in runs if "failure" in run), None)
        if failure:
            rows.append(row | {"verdict": failure})
            continue
        row["losses"] = [run["loss"] for run in runs]
        row["mean"] = statistics.mean(row["losses"])
        for key in ("tokens_per_s", *SIZES):
            row[key] = statistics.mean(run[key] for run in runs) if runs[0].get(key) else None
        if rows and "losses" in rows[0]:
            row |= compare(row["losses"], rows[0]["losses"], len(names) - 1, higher_is_better)
        rows.append({"verdict": "no baseline" if rows else "baseline"} | row)
    return rows


def print_results(rows: list[dict[str, Any]], metric: str, n_seeds: int) -> None:
    sizes = [key for key in SIZES if len({f"{row[key]:.3g}" for row in rows if row[key]}) > 1]
    columns = {key: {"flops": "FLOPs"}.get(key, key) for key in sizes}
    columns |= {"mean": metric, "difference": "difference", "interval": "95% interval", "tokens_per_s": "tokens/s"}
    table = [["variant", *columns.values(), "verdict"]]
    for row in rows:
        verdict = f"{UNDECIDED} with {n_seeds} seed(s)" if row["verdict"] == UNDECIDED else row["verdict"]
        cells = ("" if row[key] is None else FORMATS[key].format(row[key]) for key in columns)
        table.append([row["name"], *cells, verdict])
    print(aligned(table))


def main(argv: list[str]) -> int:
    files, argv, given = read_with_configs(argv, __doc__, SweepSettings)
    cfg = SweepSettings(**given)
    if cfg.show or not (cfg.vary or cfg.against or len(files) > 1):
        raise UserError("give several configs, --vary KEY=A,B or --against=REVISION. For --show, use train.py.")
    argv = without(argv, OWN_KEYS, SweepSettings)
    out_dir = Path(given.flags.get("out_dir", f"{cfg.out_dir}_sweep")).absolute()
    commands = named_variants(files, cfg.vary, argv)
    settings = resolve_variants(commands, out_dir, cfg.dry_run)
    if cfg.dry_run:
        print_variants(settings, cfg)
    check_variants_differ(settings)
    if cfg.dry_run:
        return 0
    for command in commands.values() if cfg.judge_by else ():
        check_is_scored(cfg.judge_by, load_config(command))
    record = out_dir / "sweep.json"
    if record.exists() and "sweep_of" not in record_in(record):
        raise not_ours(record, "out_dir")
    with locked(out_dir, wait=False):
        code, seeds, done = freeze_code(out_dir, ""), range(cfg.seed, cfg.seed + cfg.seeds), set[str]()
        planned = [(cfg.against, freeze_code(out_dir, cfg.against), files[:1] + argv)] if cfg.against else []
        planned += [(name, code, command) for name, command in commands.items()]
        variants = [plan_variant(*each, out_dir, done) for each in planned]
        if len({each["text"] for each in variants}) > 1 and len(files) > 1:
            raise UserError(
                "these configs validate on different text, so their losses can't be compared. Give one --corpus."
            )
        runs = {each["name"]: [f"{each['folder']}/seed{seed}" for seed in seeds] for each in variants}
        write_json(record, {"sweep_of": files + argv, "runs": runs})  # for plot.py

        # Go seed by seed, so that a machine that slows down affects all variants alike.
        jobs = [(each, out_dir / runs[each["name"]][n], seed) for n, seed in enumerate(seeds) for each in variants]
        launcher = Launcher()
        with catching_stop_signals(launcher.stop), ThreadPoolExecutor(launcher.gpus.qsize()) as pool:
            results = list(pool.map(lambda job: train_one(launcher, cfg.judge_by, *job), jobs))
    if launcher.signal:
        say("the sweep was stopped. Run the same command again to resume.")
        return 128 + launcher.signal
    rows = summarise(list(runs), [results[n :: len(variants)] for n in range(len(variants))], bool(cfg.judge_by))

    metric = next((result["metric"] for result in results if "metric" in result), "val_loss")
    print_results(rows, metric, cfg.seeds)
    print(json.dumps({"metric": metric, "variants": rows}))
    return int(any(row["verdict"] == "did not finish" for row in rows))


if __name__ == "__main__":
    run_script(main)
