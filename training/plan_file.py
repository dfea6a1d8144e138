"""plan.py in a run's out_dir: a plain config that repeats a planned run, and that its resume follows."""

import ast
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.errors import UserError, say
from common.model_folder import checkpoints_in
from common.ownership import not_ours
from common.settings import build, known_keys
from common.storage import write_file
from config import Config

MARK = "# nanospark's plan for "
PLANNED_DATA_KEYS = ("vocab_size", "val_fraction", "max_tokens")
OF_ONE_COMMAND = ("budget_minutes", "params", "dry_run", "show", "stop_at_step", "max_minutes")


def given_keys(cfg: Config) -> dict[str, Any]:
    """A budget on the command line overrules the length in a config file, and nothing else."""
    overruled = {"max_steps", "epochs"} - cfg.flags if "budget_minutes" in cfg.flags else set()
    return {key: value for key, value in cfg.as_dict().items() if key in cfg.given - overruled}


def request_of(cfg: Config) -> str:
    return " ".join(f"--{key}={getattr(cfg, key):g}" for key in ("budget_minutes", "params") if getattr(cfg, key))


def save_plan(cfg: Config) -> None:
    """Until the first save. From there on, a key that a resume changes is that command's alone."""
    if checkpoints_in(out_dir := Path(cfg.out_dir)):
        return
    keys = (cfg.given | set(PLANNED_DATA_KEYS if cfg.corpus else ())) - {*OF_ONE_COMMAND, "epochs"}
    lines = [f"{key} = {value!r}" for key, value in cfg.as_dict().items() if key in keys]
    usage = "# To repeat the run: python train.py THIS_FILE --out_dir=ANOTHER"
    write_file(out_dir / "plan.py", "\n".join([MARK + request_of(cfg), usage, "", *lines, ""]).encode())
    say(f"the plan is in {out_dir / 'plan.py'}")


def read_plan(file: Path) -> tuple[str, Config]:
    """The request and its plan. The file is read as data, not run as code: the folder may be a stranger's."""
    heading, _, text = file.read_text(encoding="utf-8-sig", errors="replace").partition("\n")
    if not heading.startswith(MARK):
        raise not_ours(file, "out_dir")
    lines = [line.partition(" = ") for line in text.split("\n") if line.strip() and not line.startswith("#")]
    try:
        values = known_keys(Config, {key: ast.literal_eval(value) for key, _, value in lines}, str(file))
    except (ValueError, SyntaxError):
        raise UserError(f"{file} no longer holds plain assignments. Give that file as the config instead.") from None
    return heading.removeprefix(MARK), build(Config, values, {})


def earlier_plan(cfg: Config) -> Config | None:
    """None for a run that has saved nothing yet, which is planned anew."""
    out_dir = Path(cfg.out_dir)
    has_saved = checkpoints_in(out_dir) or (out_dir / "final").exists()
    if not (file := out_dir / "plan.py").exists():
        if has_saved:
            raise UserError(f"{out_dir} holds a run that has no plan.py. Choose another --out_dir.")
        return None
    request, plan = read_plan(file)
    if not has_saved:
        return None
    if request != request_of(cfg):
        raise UserError(f"{out_dir} holds a run that was planned for {request}. Give that again, or another --out_dir.")
    say(f"following {file}")
    keys: dict[str, Any] = {"epochs": None} | {key: getattr(plan, key) for key in plan.given} | given_keys(cfg)
    return replace(cfg, **keys, given=frozenset(keys))
