"""What sweep.py and bench.py share: the variants that a command names, their code, and the test of a difference."""

import functools
import hashlib
import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from config import DATA_KEYS, TOKENIZER_KEYS, Config, Given, load_config, read_given
from nanospark.common.cli import PACKAGE, ROOT, commit, env_importing_from, source_digests
from nanospark.common.errors import UserError
from nanospark.common.settings import read_arguments
from nanospark.common.storage import draft_of, publish_draft, start_draft

UNDECIDED = "not distinguishable"
SCRIPTS_IN = ROOT.relative_to(PACKAGE.parent)  # "." in a checkout, and "nanospark" in a wheel
FIXED_KEYS = {*DATA_KEYS, "seed", "data_dir", "out_dir"} - {"tokenizer", *TOKENIZER_KEYS}  # these can't vary
VARY_HELP = "KEY=A,B,C: the values to try; repeat the flag to try every combination"
AGAINST_HELP = "a git revision whose code is the baseline, such as HEAD"


def read_with_configs(argv: list[str], usage: str | None, schema: Any) -> tuple[list[str], list[str], Given]:
    """For a command that takes several config files: those, its flags, and the keys of the first with the flags."""
    load_config([flag for flag in argv if flag in ("-h", "--help", "--version")], usage, schema)
    files, flags = [text for key, text, _ in read_arguments(schema, argv) if not key], without(argv, [""], schema)
    return files, flags, read_given(files[:1] + flags, usage, schema)


def without(argv: list[str], keys: Any, schema: Any = Config) -> list[str]:
    """The command line without these keys' flags."""
    kept = [(key, text) for key, text, _ in read_arguments(schema, argv) if key not in keys]
    return [f"--{key}={text}" if key else text for key, text in kept]


def variants_of(vary: tuple[str, ...], argv: list[str]) -> list[list[str]]:
    """Each variant's flags. The baseline comes first: a key has the config's own value there, if that is listed."""
    axes, cfg = [], load_config(argv)
    for text in vary:
        key, _, values = text.partition("=")
        key = key.replace("-", "_")
        if key in FIXED_KEYS or not values:
            raise UserError(f"--vary {text} must be KEY=A,B, and must not change the text, the seeds or the folders.")
        flags = [f"--{key}={value}" for value in re.split(r",(?![^(\[]*[)\]])", values)]  # not the commas in a list
        parsed = {getattr(load_config([*without(argv, [key]), flag]), key): flag for flag in flags}
        own = parsed.get(getattr(cfg, key))
        axes.append(sorted(parsed.values(), key=lambda flag: flag != own))
    return [list(flags) for flags in itertools.product(*axes)]


def named_variants(files: list[str], vary: tuple[str, ...], flags: list[str]) -> dict[str, list[str]]:
    """The train.py arguments of each combination of a config file and the varied values, by a name for tables."""
    varied, commands = [text.partition("=")[0].replace("-", "_") for text in vary], {}
    for file in [[name] for name in files] or [[]]:
        for values in variants_of(vary, [*file, *flags]):
            words = [flag.removeprefix("--") for flag in values]
            name = " ".join(file + words if len(files) > 1 else words) or "working tree"
            commands[name] = [*file, *without(flags, varied), *values]
    return commands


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


def command_in(code: Path, script: str, argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment that run a script of a frozen copy of the code."""

    def own_copy(argument: str) -> str:  # a config file of the checkout is part of the code
        is_config = argument.endswith(".py") and ROOT in Path(argument).resolve().parents
        copy = code / SCRIPTS_IN / os.path.relpath(argument, ROOT)
        return str(copy) if is_config and copy.is_file() else argument

    return [sys.executable, str(code / SCRIPTS_IN / script), *map(own_copy, argv)], env_importing_from(code)


@functools.cache
def t_quantile(coverage: float, degrees: int) -> float:
    """The t with P(|T| < t) = coverage. If T = sqrt(degrees) x tan(a), the density of a is cos(a)^(degrees - 1)."""
    angles = np.linspace(0, math.pi / 2, 200_001)
    density = np.cos(angles) ** (degrees - 1)
    cumulative = np.append(0, np.cumsum(density[1:] + density[:-1]))
    return math.sqrt(degrees) * math.tan(np.interp(coverage * cumulative[-1], cumulative, angles))


def compare(
    values: list[float], baseline: list[float], n_comparisons: int, higher_is_better: bool = False
) -> dict[str, Any]:
    """A paired t-test. Bonferroni's correction widens the intervals, so that all of them together hold with 95%."""
    differences = np.subtract(values, baseline)
    mean, n = float(differences.mean()), len(differences)
    if n == 1:
        return {"difference": mean, "interval": None, "verdict": UNDECIDED}
    margin = t_quantile(1 - 0.05 / n_comparisons, n - 1) * float(differences.std(ddof=1)) / math.sqrt(n)
    verdict = UNDECIDED if abs(mean) <= margin else "better" if (mean > 0) == higher_is_better else "worse"
    return {"difference": mean, "interval": [mean - margin, mean + margin], "verdict": verdict}
