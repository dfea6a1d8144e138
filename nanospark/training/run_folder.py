"""A run's out_dir: whose it is, which checkpoint to resume from, and final/ at the end. Only rank 0 calls this."""

import json
import shutil
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from config import DATA_KEYS, MODEL_OPTIONS, Config
from model import Llama
from nanospark.common.cli import commit, source_digests, uncommitted_diff
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import (
    best_checkpoint,
    checkpoints_in,
    checksum,
    find_model,
    read_checkpoint_state,
    without_local_paths,
)
from nanospark.common.ownership import (
    files_in,
    is_our_model,
    is_our_output,
    is_run_record,
    not_ours,
    publish_file,
    publish_with_checksums,
    record_in,
    remove_checkpoint,
    set_aside,
)
from nanospark.common.storage import (
    FORMAT_VERSIONS,
    check_version,
    differences,
    draft_of,
    expand,
    locked,
    publish_draft,
    read_metrics,
    start_draft,
    sync,
    write_file,
    write_json,
)
from nanospark.model_files.forks import fingerprint
from nanospark.model_files.lora_folders import save_peft_adapter
from nanospark.model_files.models import Inheritance
from nanospark.objectives.causal import Objective
from nanospark.training.diagnostics import report_gains, report_last_loss, val_loss_name
from nanospark.training.model_card import corpus_name, write_model_card
from nanospark.training.plan import save_plan
from nanospark.training.progress import Progress

Checkpoint = tuple[Path, dict[str, Any]]  # its folder and its state.json


class RunFolder:
    def __init__(self, objective: Objective) -> None:
        self.objective, self.cfg, self.path = objective, objective.cfg, Path(objective.cfg.out_dir)
        self.final, self.adapter, self.metrics = (self.path / name for name in ("final", "adapter", "metrics.jsonl"))

    def open(self, lock: ExitStack) -> bool:
        """Lock the folder until `lock` is closed. Returns whether the run in it is already finished."""
        # Read everything that we need of the base model now, so that the end of a long run does not depend on it.
        self.identity, _ = self.objective.identity(), self.objective.tokenizer
        self.inheritance = Inheritance(self.cfg.init_from, self.cfg.eos_token) if self.cfg.init_from else None
        lock.enter_context(locked(self.path, wait=False))
        self.check_is_ours()
        for leftover in list(self.path.glob(".*.replaced")):  # an older release was killed while it replaced a model
            set_aside(leftover)
        if not self.final.exists():
            return False
        if not is_run_record(done := record_in(self.final / "run.json")):
            raise UserError(f"{self.final} holds a model that this run did not write. Choose another --out_dir.")
        check_version(done, "run", self.final / "run.json")
        self.check_same_run(done["identity"], self.path)
        if is_finished := (step := done["progress"]["step"]) >= self.cfg.max_steps:
            say(f"this run is already finished, at step {step}: see {self.final}. A larger --max_steps extends it.")
            if changed := changed_keys(done["config"], self.cfg):
                say(f"warning: it had other settings: {'; '.join(changed)}. Choose another --out_dir to use these.")
        elif moved := [path for path in (self.final, self.adapter) if path.is_symlink() or path.is_mount()]:
            raise UserError(f"{moved[0]} is a link or a mount point, which extending the run would replace. Rename it.")
        return is_finished

    def check_is_ours(self) -> None:
        """Refuse a folder in which this run would overwrite another program's files."""
        record = record_in(file := self.path / "run.json")
        if file.exists() and not is_run_record(record):
            raise not_ours(file, "out_dir")
        check_version(record, "run", file)
        for path in checkpoints_in(self.path):
            state = record_in(path / "state.json")
            is_damaged = record and not state and ((path / "state.json").exists() or not files_in(path))
            if not (is_run_record(state) or is_our_model(path) or is_damaged):
                raise not_ours(path, "out_dir")
        rows = read_metrics(self.metrics) if self.metrics.exists() else []
        if not all(isinstance(row, dict) and "step" in row for row in rows):
            raise not_ours(self.metrics, "out_dir")

    def check_same_run(self, identity: dict[str, Any], where: Path) -> None:
        defaults = {"lora_rank": 0, "qk_norm": False} | json.loads(json.dumps(MODEL_OPTIONS))  # older runs lack these
        if differing := differences(defaults | identity, self.identity):
            remedy = (
                "Choose another --out_dir, or undo the change" if where == self.path else "A branch can't change that"
            )
            raise UserError(f"{where} holds another run: {'; '.join(differing)}.\n{remedy}.")

    def newest_state(self) -> dict[str, Any] | None:
        """The state.json that the run will start from, unverified. We need its precision before building the model."""
        return newest_state(self.path) or (self.branch and self.branch[1])

    @cached_property
    def branch(self) -> Checkpoint | None:
        """The checkpoint that branch_from names or, if it names a run, that run's newest."""
        if not self.cfg.branch_from:
            return None
        named = expand(self.cfg.branch_from)
        named = find_model(named, []) if named.name == "best" else named
        for path in [named] if (named / "state.json").exists() else checkpoints_in(named):
            if state := read_checkpoint_state(path):
                self.check_same_run(state["identity"], path)
                if state["progress"]["step"] >= self.cfg.max_steps:
                    raise UserError(f"max_steps counts from the start of the first run, so it must lie past {path}.")
                return path, state | {"progress": state["progress"] | {"best_val_loss": None}}
        raise UserError(f"branch_from={self.cfg.branch_from} is not an intact checkpoint, and does not contain one.")

    def start(self, device_type: str, precision: str) -> Checkpoint | None:
        """Write run.json, and return the checkpoint to resume or branch from, if there is one."""
        cfg, found, damaged = self.cfg, None, []
        self.route = {"device": device_type, "asked": cfg.precision, "precision": precision}  # see choose_precision
        for path in checkpoints_in(self.path):
            if state := read_checkpoint_state(path):
                found = path, state
                self.check_same_run(state["identity"], self.path)
                if state["progress"]["step"] > cfg.max_steps and not cfg.time_limit:
                    raise UserError(f"{path} is past max_steps={cfg.max_steps}. Raise it, or choose another --out_dir.")
                break
            damaged.append(path)
        before = record_in(self.path / "run.json").get("config", {})
        if not found and self.final.exists():
            raise UserError(f"{self.path} has no checkpoint to extend. Use it as --init_from, with another --out_dir.")
        if not found and not before and self.metrics.exists():
            raise not_ours(self.metrics, "out_dir")
        if cfg.lora_rank and self.adapter.exists() and not (before and is_our_output(self.adapter)):
            raise UserError(f"{self.adapter} holds an adapter that this run did not write. Choose another --out_dir.")
        if found and cfg.branch_from and before.get("branch_from") != cfg.branch_from:
            raise UserError(f"{self.path} holds a run that did not branch from there. Choose another --out_dir.")
        branch = None if found else self.branch

        # Every check has passed, so from here on we may change the folder.
        before |= {"max_steps": cfg.max_steps} if cfg.time_limit else {}  # there it is only an estimate
        if found and (changed := changed_keys(before, cfg)):
            say(f"settings changed since the last start: {'; '.join(changed)}")
        for path in damaged:
            path.rename(path.with_name(f"damaged_{path.name}_{time.time_ns()}"))
        for suffix in ("partial", "removed"):  # left by a run that was killed while saving or deleting
            for leftover in list(self.path.glob(f"checkpoints/.step_*.{suffix}")):
                shutil.rmtree(leftover)
        self.record_code(found[1]["progress"]["step"] if found else 0)
        if cfg.plans and not found:  # so a key that is given to a resume applies to that command only
            save_plan(cfg)
            say(f"the whole plan is in {self.path / 'plan.py'}")
        if branch and (history := branch[0].parent.parent / "metrics.jsonl").exists():
            write_file(self.metrics, history.read_bytes())  # the logger drops the rows past the branch's step
        return found or branch

    def record_code(self, step: int) -> None:
        """Write run.json with a hash of each source file, and keep the diff of any code that is not committed."""
        before, digests = record_in(self.path / "run.json"), source_digests()
        old = before.get("code", digests)
        changed = sorted(name for name in old | digests if old.get(name) != digests.get(name))
        if step and changed:
            say(f"warning: this run was started with other code. These files differ: {', '.join(changed)}")
        if (changed or not step or "code" not in before) and (diff := uncommitted_diff()):
            (folder := self.path / "uncommitted_code").mkdir(exist_ok=True)
            draft_of(file := folder / f"from_step_{step:08d}.diff").write_bytes(diff)
            publish_file(file)
        write_json(self.path / "run.json", self.record() | {"code": digests, "inherited": self.cfg.inherited or {}})

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"identity": self.identity, "route": self.route, "config": self.cfg.as_dict()}
        record["data"] = [
            {"corpus": corpus_name(folder.meta, self.cfg), "tokens": folder.meta["train"]["tokens"]}
            for folder in self.objective.data.folders
        ]
        return {"format_version": FORMAT_VERSIONS["run"], "commit": commit(), **record}

    def publish_checkpoint(self, path: Path, progress: dict[str, Any], scaler: dict[str, Any]) -> None:
        """Add state.json to the draft and rename it into place. Only then are old checkpoints deleted."""
        draft, keep_every = draft_of(path), self.cfg.keep_every
        sync(self.metrics)  # so that after a power cut the log still reaches this checkpoint
        state = {
            "format_version": FORMAT_VERSIONS["checkpoint"],
            "progress": progress,
            "scaler": scaler,
            "identity": self.identity,
            "kept": keep_every > 0 and progress["step"] % keep_every == 0,
            "route": self.route,
            "crc32": {name: checksum(draft / name) for name in files_in(draft)},
        }
        write_json(draft / "state.json", state)
        if path.exists():  # we never save a step twice, so someone else put this here
            set_aside(path)
        publish_draft(path)
        best = best_checkpoint(self.path)
        for old in checkpoints_in(self.path)[self.cfg.keep_checkpoints :]:
            if old != best and not record_in(old / "state.json").get("kept"):
                remove_checkpoint(old)

    def better_checkpoint(self, progress: Progress) -> Checkpoint | None:
        """With final=best: the checkpoint whose weights go into final/, unless the last step is the best."""
        if self.cfg.final != "best" or progress.is_best or not (best := best_checkpoint(self.path)):
            return None
        return (best, state) if (state := read_checkpoint_state(best)) else None

    def publish_final(self, model: Any, progress: Progress, saved_progress: Progress) -> None:
        """`progress` is where the run ended, and `saved_progress` is that of the weights in final/."""
        objective, draft, step = self.objective, draft_of(self.final), saved_progress.step
        if self.cfg.time_limit:  # only now is the run's length known
            self.cfg = replace(self.cfg, max_steps=progress.step)
            save_plan(self.cfg)
        # The adapter goes first, since final/ marks the run as finished. peft can't load a fork's adapter correctly.
        if self.cfg.lora_rank and not fingerprint(Llama, model.config):
            start_draft(self.adapter)
            save_peft_adapter(model, objective.tokenizer, self.cfg, objective.lora_base, self.adapter)
            publish_with_checksums(self.adapter)
            say(f"the adapter is in {self.adapter}")
        if self.inheritance:
            self.inheritance.pass_on(draft)
        record = self.record() | {"config": without_local_paths(self.cfg.as_dict())}  # people upload final/
        write_json(draft / "run.json", record | {"progress": asdict(progress), "final_step": step})
        write_model_card(draft, self.cfg, objective, saved_progress)
        publish_with_checksums(self.final)
        say(f"the model is in {self.final}")
        if step < progress.step:
            say(f"it has the weights of step {step}, whose {val_loss_name(objective.data)} was the lowest")
        report_last_loss(self.path, saved_progress, objective.model_config.vocab_size, val_loss_name(objective.data))
        if self.cfg.init_from:
            report_gains(objective.data, step)


def changed_keys(before: dict[str, Any], cfg: Config) -> list[str]:
    """Without the data's keys: the run's identity covers the tokens themselves."""
    now = {key: value for key, value in cfg.as_dict().items() if key not in (*DATA_KEYS, "corpus_tokens")}
    return differences(without_local_paths(before), without_local_paths(now))


def newest_state(out_dir: Path) -> dict[str, Any] | None:
    return next(filter(None, (record_in(path / "state.json") for path in checkpoints_in(out_dir))), None)
