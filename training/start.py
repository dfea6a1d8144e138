"""Where a run may start: in a folder that is its own, and from another run's checkpoint."""

from pathlib import Path
from typing import Any

from common.errors import UserError
from common.model_folder import checkpoints_in, find_model, read_checkpoint_state
from common.ownership import files_in, is_our_model, is_run_record, not_ours, record_in
from common.storage import check_version, differences, expand, read_metrics
from config import Config


def check_ours(out_dir: Path) -> None:
    """Refuse a folder in which this run would write over another program's files."""
    record, metrics = out_dir / "run.json", out_dir / "metrics.jsonl"
    is_ours = is_run_record(record_in(record))
    if record.exists() and not is_ours:
        raise not_ours(record, "out_dir")
    check_version(record_in(record), "run", record)
    for path in checkpoints_in(out_dir):
        state = record_in(path / "state.json")
        is_damaged = is_ours and not state and ((path / "state.json").exists() or not files_in(path))
        if not (is_run_record(state) or is_our_model(path) or is_damaged):
            raise not_ours(path, "out_dir")
    if metrics.exists() and not all(isinstance(row, dict) and "step" in row for row in read_metrics(metrics)):
        raise not_ours(metrics, "out_dir")


def run_differences(recorded: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    return differences({"lora_rank": 0, "qk_norm": False} | recorded, identity)  # older runs lack these keys


def branch_point(cfg: Config, identity: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """branch_from's checkpoint, or of a whole run its newest, with that one's state.json."""
    named = expand(cfg.branch_from)
    named = find_model(named, []) if named.name == "best" else named
    for path in [named] if (named / "state.json").exists() else checkpoints_in(named):
        if record := read_checkpoint_state(path):
            if differing := run_differences(record["identity"], identity):
                raise UserError(
                    f"a branch goes on with the run of {path}, but {'; '.join(differing)}. Undo the change."
                )
            if record["progress"]["step"] >= cfg.max_steps:
                raise UserError(f"max_steps counts from the start of the first run, so it must lie past {path}.")
            return path, record | {"progress": record["progress"] | {"best_val_loss": None}}
    raise UserError(f"branch_from={cfg.branch_from} is no whole checkpoint, and holds none.")
