"""Find out whether a change helps: train each variant on several seeds, and compare it with the baseline.

python sweep.py configs/quickstart.py --seeds=3 --vary muon_lr=0.01,0.02,0.04 --vary qk_norm=False,True
python sweep.py muon.py lion.py --seeds=3                           whole configs; the first is the baseline
python sweep.py configs/quickstart.py --seeds=3 --against=HEAD      your uncommitted edit against the last commit

Every other key goes to train.py. The same command resumes a sweep. The last line of stdout is JSON.
"""

import functools
import hashlib
import itertools
import json
import math
import os
import queue
import re
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from config import DATA_KEYS, TOKENIZER_KEYS, Config, load_config, read_given
from nanospark.common.cli import PACKAGE, ROOT, commit, source_digests
from nanospark.common.errors import (
    AlreadyReported,
    Diverged,
    UserError,
    aligned,
    catching_stop_signals,
    run_script,
    say,
)
from nanospark.common.model_folder import WEIGHT_FILES, find_model, weights_digest
from nanospark.common.settings import read_arguments, repeatable, setting
from nanospark.common.storage import (
    draft_of,
    locked,
    not_ours,
    publish_draft,
    read_metrics,
    record_in,
    scalars,
    start_draft,
    write_json,
)
from nanospark.text_readers.default_folders import with_folders
from nanospark.token_files.data_check import is_made_from
from nanospark.token_files.data_folder import DataFolder

OWN_KEYS = ("seeds", "vary", "against", "judge_by", "seed", "out_dir")  # these are not passed on to train.py
UNDECIDED = "not distinguishable"
SCRIPTS_IN = ROOT.relative_to(PACKAGE.parent)  # "." in a checkout, and "nanospark" in a wheel


@dataclass(frozen=True)
class SweepSettings(Config):
    MAIN_KEYS = ("seeds", "vary", "against", "budget_minutes")

    seeds: int = setting(3, "number of runs of each variant; their seeds count up from --seed", 1, 1000)
    vary: tuple[str, ...] = repeatable("KEY=A,B,C: the values to try; repeat the flag to try every combination")
    against: str = setting("", "a git revision whose code is the baseline, such as HEAD")
    judge_by: str = setting("", "compare the accuracy on this one of eval_tasks, or their centered_mean, not the loss")


@functools.cache
def t_quantile(coverage: float, degrees: int) -> float:
    """The t with P(|T| < t) = coverage. If T = sqrt(degrees) x tan(a), the density of a is cos(a)^(degrees - 1)."""
    angles = np.linspace(0, math.pi / 2, 200_001)
    density = np.cos(angles) ** (degrees - 1)
    cumulative = np.append(0, np.cumsum(density[1:] + density[:-1]))
    return math.sqrt(degrees) * math.tan(np.interp(coverage * cumulative[-1], cumulative, angles))


def compare(
    losses: list[float], baseline: list[float], n_comparisons: int, higher_is_better: bool = False
) -> dict[str, Any]:
    """A paired t-test. Bonferroni's correction widens the intervals, so that all of them together hold with 95%."""
    differences = np.subtract(losses, baseline)
    mean, n = float(differences.mean()), len(differences)
    if n == 1:
        return {"difference": mean, "interval": None, "verdict": UNDECIDED}
    margin = t_quantile(1 - 0.05 / n_comparisons, n - 1) * float(differences.std(ddof=1)) / math.sqrt(n)
    verdict = UNDECIDED if abs(mean) <= margin else "better" if (mean > 0) == higher_is_better else "worse"
    return {"difference": mean, "interval": [mean - margin, mean + margin], "verdict": verdict}


def without(argv: list[str], keys: Any) -> list[str]:
    """The command line without these keys' flags."""
    kept = [(key, text) for key, text, _ in read_arguments(SweepSettings, argv) if key not in keys]
    return [f"--{key}={text}" if key else text for key, text in kept]


def variants_of(cfg: SweepSettings, argv: list[str]) -> list[list[str]]:
    """Each variant's flags. The baseline comes first: a key has the config's own value there, if that is listed."""
    axes = []
    for text in cfg.vary:
        key, _, values = text.partition("=")
        if key in {*DATA_KEYS, *OWN_KEYS, "data_dir"} - {"tokenizer", *TOKENIZER_KEYS} or not values:
            raise UserError(f"--vary {text} must be KEY=A,B, and must not change the text, the seeds or the folders.")
        flags = [f"--{key}={value}" for value in re.split(r",(?![^(\[]*[)\]])", values)]  # not the commas in a list
        parsed = {getattr(load_config([*without(argv, [key]), flag]), key.replace("-", "_")): flag for flag in flags}
        own = parsed.get(getattr(cfg, key.replace("-", "_")))
        axes.append(sorted(parsed.values(), key=lambda flag: flag != own))
    return [list(flags) for flags in itertools.product(*axes)]


def freeze_code(out_dir: Path, revision: str) -> Path:
    """Copy a git revision, or else the code as it is now, so that editing during a sweep does not change its runs."""
    git, digests = ["git", "-C", str(ROOT)], source_digests()
    name = hashlib.sha256(json.dumps(digests).encode()).hexdigest()
    if revision:
        found = subprocess.run([*git, "rev-parse", "--verify", "-q", f"{revision}^{{commit}}"], capture_output=True)
        if found.returncode or not (ROOT / ".git").exists():
            raise UserError(f"--against={revision} is not a revision of a git checkout in {ROOT}.")
        name = found.stdout.decode().strip()
    folder = out_dir / ".code" / name[:12]
    if not folder.exists():
        start_draft(folder)
        if revision:
            archive = subprocess.run([*git, "archive", name], capture_output=True, check=True).stdout
            subprocess.run(["tar", "-x", "-C", draft_of(folder)], input=archive, check=True)
        else:
            for file in digests:
                (draft_of(folder) / SCRIPTS_IN / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(ROOT / file, draft_of(folder) / SCRIPTS_IN / file)
            (draft_of(folder) / "nanospark/common/commit.txt").write_text(commit())
        publish_draft(folder)
    return folder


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
    # A config file of the checkout is part of the code, so each version of the code gets its own copy.
    copies = {
        argument: code / SCRIPTS_IN / os.path.relpath(argument, ROOT)
        for argument in argv
        if argument.endswith(".py") and ROOT in Path(argument).resolve().parents
    }
    argv = [str(copies[a]) if a in copies and copies[a].is_file() else a for a in argv]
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
        env = os.environ | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
        # So that `import nanospark` finds the frozen copy, and not an installed one.
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(code), env.get("PYTHONPATH")]))
        command = [sys.executable, str(code / SCRIPTS_IN / "train.py"), *argv]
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
    return {"metric": metric, "loss": last[metric], "tokens_per_s": speed}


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
        row: dict[str, Any] = {"name": name} | dict.fromkeys(("mean", "difference", "interval", "tokens_per_s"))
        failure = next((run["failure"] for run in runs if "failure" in run), None)
        if failure:
            rows.append(row | {"verdict": failure})
            continue
        row["losses"] = [run["loss"] for run in runs]
        row |= {
            "mean": statistics.mean(row["losses"]),
            "tokens_per_s": statistics.mean(r["tokens_per_s"] for r in runs),
        }
        if rows and "losses" in rows[0]:
            row |= compare(row["losses"], rows[0]["losses"], len(names) - 1, higher_is_better)
        rows.append({"verdict": "no baseline" if rows else "baseline"} | row)
    return rows


def main(argv: list[str]) -> int:
    load_config([flag for flag in argv if flag in ("-h", "--help", "--version")], __doc__, SweepSettings)
    files = [text for key, text, _ in read_arguments(SweepSettings, argv) if not key]
    given = read_given(files[:1] + without(argv, [""]), __doc__, SweepSettings)
    cfg = SweepSettings(**given)
    if cfg.dry_run or cfg.show or not (cfg.vary or cfg.against or len(files) > 1):
        raise UserError("give several configs, --vary KEY=A,B or --against=REVISION. For --dry_run, use train.py.")
    argv = without(argv, ("", *OWN_KEYS))
    out_dir = Path(given.flags.get("out_dir", f"{cfg.out_dir}_sweep")).absolute()
    varied, commands = [text.partition("=")[0].replace("-", "_") for text in cfg.vary], {}
    for file in [[name] for name in files] or [[]]:
        for flags in variants_of(cfg, [*file, *argv]):
            words = [flag.removeprefix("--") for flag in flags]
            name = " ".join(file + words if len(files) > 1 else words) or "working tree"
            commands[name] = [*file, *without(argv, varied), *flags]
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
    table = [["variant", metric, "difference", "95% interval", "tokens/s", "verdict"]]
    formats = {
        "mean": "{:.4f}",
        "difference": "{:+.4f}",
        "interval": "{0[0]:+.4f} to {0[1]:+.4f}",
        "tokens_per_s": "{:,.0f}",
    }
    for row in rows:
        verdict = f"{UNDECIDED} with {cfg.seeds} seed(s)" if row["verdict"] == UNDECIDED else row["verdict"]
        table.append(
            [row["name"], *("" if row[k] is None else text.format(row[k]) for k, text in formats.items()), verdict]
        )
    print(aligned(table))
    print(json.dumps({"metric": metric, "variants": rows}))
    return int(any(row["verdict"] == "did not finish" for row in rows))


if __name__ == "__main__":
    run_script(main)
