"""A run's out_dir: one writer at a time, the checkpoint to resume from, and final/ at the end."""

import shutil
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

from chat.base import base_for_chat
from common.cli import ROOT, commit
from common.errors import AlreadyReported, UserError, say
from common.model_folder import (
    best_checkpoint,
    checkpoint_path,
    checkpoints_in,
    read_checkpoint_state,
)
from common.ownership import (
    carry_over,
    is_our_output,
    is_run_record,
    publish_keeping_theirs,
)
from common.storage import (
    FORMAT_VERSIONS,
    check_version,
    differences,
    draft_of,
    locked,
    read_json,
    start_draft,
    write_file,
    write_json,
)
from config import Config, warn_about_unused_flags
from data import Dataset
from model import Llama
from pretrained.forks import fingerprint
from pretrained.lora_folders import Base, save_peft_adapter
from pretrained.models import Inheritance, open_model
from pretrained.run_shape import shape_for
from runtime.ranks import Runtime
from tokenizer import model_tokenizer
from tokens.data_folder import holds_conversations
from training.assemble import plan_objective, tokenizer_of_run
from training.checkpoint import (
    TrainingState,
    load_checkpoint,
    newest_state,
    remove_old_checkpoints,
    save_checkpoint,
    save_weights,
)
from training.gains import say_gains
from training.model_card import write_model_card
from training.overfitting import name_the_best
from training.plan_file import save_plan
from training.start import branch_point, check_ours, run_differences
from training.trackers import check_trackers

# With any of these changed, a checkpoint belongs to another run. Other keys may change on a resume.
IDENTITY_KEYS = ("objective", "optimizer", "seed", "batch_size", "seq_len", "pack", "lora_rank")


def prepare_data(cfg: Config, argv: list[str], runtime: Runtime) -> None:
    """Run prepare.py on rank 0. It makes a missing data folder, and checks one that exists.

    For conversations, `cfg.init_from` may then name a copy of the base that has their tokens.
    """

    def run() -> None:
        check_trackers(cfg)
        warn_about_unused_flags(cfg)
        if cfg.init_from or not cfg.plans:
            shape_for(cfg, cfg.vocab_size)  # an impossible shape is refused before hours of encoding
        if cfg.init_from and cfg.denoises:  # and so is a broken base
            denoiser = cast(Any, plan_objective(cfg, cfg.vocab_size))
            deque(denoiser.start(model_tokenizer(cfg.init_from, cfg.eos_token)), maxlen=0)
        elif cfg.init_from and not cfg.show:
            open_model(cfg.init_from, cfg.eos_token)
        status = subprocess.run([sys.executable, ROOT / "prepare.py", *argv], check=False).returncode
        if status:
            raise (
                AlreadyReported()
                if status > 0
                else UserError(f"prepare.py was killed by signal {-status}. Run again to go on.")
            )

    runtime.on_rank0(run)
    if runtime.on_rank0(lambda: holds_conversations(cfg.data_dirs)):
        if runtime.on_xla:
            raise UserError("conversations do not work with device=xla: no two batches have the same shape.")
        cfg.cuda_graphs = bool(cfg.cuda_graphs)  # each batch has another number of scored tokens
        cfg.init_from = cfg.init_from and runtime.on_rank0(lambda: base_for_chat(cfg))


class RunFolder:
    def __init__(self, cfg: Config, data: Dataset, runtime: Runtime) -> None:
        self.cfg, self.data, self.runtime = cfg, data, runtime
        self.path = Path(cfg.out_dir)
        self.final, self.adapter = self.path / "final", self.path / "adapter"
        self.shape = shape_for(cfg, data.tokenizer.vocab_size)
        self.tokenizer = tokenizer_of_run(cfg, data.tokenizer)
        self.identity = {
            "tokenizer": data.tokenizer.fingerprint,
            "data": data.identity(),
            **asdict(self.shape),
            **{key: getattr(cfg, key) for key in IDENTITY_KEYS},
        }
        if cfg.denoises:
            self.identity |= {"embedding_dim": cfg.embedding_dim, "generator_fraction": cfg.generator_fraction}
        self.inheritance = (
            runtime.on_rank0(lambda: Inheritance(cfg.init_from, cfg.eos_token)) if cfg.init_from else None
        )
        self.base = runtime.on_rank0(lambda: Base(cfg.init_from)) if cfg.lora_rank else None
        if self.base:  # its checkpoints are worthless on any other base
            self.identity |= {
                "init_from": self.base.digest,
                "lora_scale": cfg.lora_scale,
                "lora_targets": sorted(cfg.lora_targets),
            }
        self.lock = ExitStack()

    def __enter__(self) -> Self:
        self.runtime.on_rank0(lambda: self.lock.enter_context(locked(self.path, wait=False)))
        return self

    def __exit__(self, *exception: Any) -> None:
        self.lock.close()

    def record(self) -> dict[str, Any]:
        record = {"identity": self.identity, "route": asdict(self.runtime.route), "config": self.cfg.as_dict()}
        return {"format_version": FORMAT_VERSIONS["run"], "commit": commit(), **record}

    def read_record(self, path: Path) -> dict[str, Any]:
        record = read_json(path) if path.exists() else {}
        check_version(record, "run", path)
        return record

    def check_same_run(self, identity: dict[str, Any]) -> None:
        if differing := run_differences(identity, self.identity):
            raise UserError(
                f"{self.path} holds another run: {'; '.join(differing)}.\nChoose another --out_dir, or undo the change."
            )

    def is_finished(self) -> bool:
        return self.runtime.on_rank0(self.check_finished)

    def check_finished(self) -> bool:
        check_ours(self.path)
        for folder in (self.adapter, self.final):
            carry_over(folder)
        if not self.final.exists():
            return False
        if not is_run_record(done := self.read_record(self.final / "run.json")):
            raise UserError(f"{self.final} holds a model that this run did not write. Choose another --out_dir.")
        self.check_same_run(done["identity"])
        if finished := done["progress"]["step"] >= self.cfg.max_steps:
            say(
                f"this run is already finished, at step {done['progress']['step']}: see {self.final}. "
                "A larger --max_steps extends it."
            )
            if changed := differences(done["config"], self.cfg.as_dict()):
                say(f"warning: its settings were others: {'; '.join(changed)}. Choose another --out_dir for these.")
        elif moved := [path for path in (self.final, self.adapter) if path.is_symlink() or path.is_mount()]:
            raise UserError(f"{moved[0]} is a link or a mount point, which extending the run would replace. Rename it.")
        return finished

    def newest_state(self) -> dict[str, Any] | None:
        """Of the checkpoint that the run will start from, if there is one."""
        return self.runtime.on_rank0(lambda: newest_state(self.path) or (self.branch and self.branch[1]))

    @cached_property
    def branch(self) -> tuple[Path, dict[str, Any]] | None:
        return branch_point(self.cfg, self.identity) if self.cfg.branch_from else None

    def resume(self, state: TrainingState) -> None:
        """Load the newest whole checkpoint, if there is one. On XLA, the state then goes to the chips."""
        state.base = self.base
        if found := self.runtime.on_rank0(self.choose_checkpoint):
            load_checkpoint(state, *found)
            say(f"resuming from step {state.progress.step}, in {found[0]}")
        self.runtime.spread([*state.model.parameters(), *state.optimizer.state_tensors().values()])

    def choose_checkpoint(self) -> tuple[Path, dict[str, Any]] | None:
        found, damaged = None, []
        for path in checkpoints_in(self.path):
            if record := read_checkpoint_state(path):
                found = path, record
                self.check_same_run(record["identity"])
                if record["progress"]["step"] > self.cfg.max_steps:
                    raise UserError(
                        f"{path} is past max_steps={self.cfg.max_steps}. Raise it, or choose another --out_dir."
                    )
                break
            damaged.append(path)
        before = self.read_record(self.path / "run.json")
        if not found and self.final.exists():
            raise UserError(
                f"{self.path} has no checkpoint to extend. "
                "Start from its weights with --init_from and another --out_dir."
            )
        if not found and not before and (self.path / "metrics.jsonl").exists():
            raise UserError(
                f"{self.path} holds a metrics.jsonl that nanospark did not write. Choose another --out_dir."
            )
        if self.cfg.lora_rank and self.adapter.exists() and not (before and is_our_output(self.adapter)):
            raise UserError(f"{self.adapter} holds an adapter that this run did not write. Choose another --out_dir.")
        if found and self.cfg.branch_from and before.get("config", {}).get("branch_from") != self.cfg.branch_from:
            raise UserError(
                f"{self.path} holds a run that did not branch from there. Choose another --out_dir for this one."
            )
        branch = None if found else self.branch

        # Nothing has been refused, so from here on the folder may change.
        if found and (changed := differences(before.get("config", {}), self.cfg.as_dict())):
            say(f"settings changed since the last start: {'; '.join(changed)}")
        for path in damaged:
            path.rename(path.with_name(f"damaged_{path.name}_{time.time_ns()}"))
        for leftover in [
            *self.path.glob("checkpoints/.step_*.partial"),
            *self.path.glob("checkpoints/.step_*.removed"),
        ]:
            shutil.rmtree(leftover)
        write_json(self.path / "run.json", self.record())
        if self.cfg.plans:
            save_plan(self.cfg)
        if branch and (history := branch[0].parent.parent / "metrics.jsonl").exists():
            write_file(self.path / "metrics.jsonl", history.read_bytes())  # the rows past its step are dropped later
        return found or branch

    def save(self, state: TrainingState) -> None:
        started, path = time.perf_counter(), checkpoint_path(self.path, state.progress.step)
        save_checkpoint(state, path, self.identity, self.runtime)
        self.runtime.on_rank0(lambda: remove_old_checkpoints(self.path, self.cfg.keep_checkpoints))
        say(f"saved {path} in {time.perf_counter() - started:.2f} s")

    def write_final(self, state: TrainingState) -> None:
        draft, reached = draft_of(self.final), replace(state.progress)
        if self.cfg.final == "best" and not reached.is_best and (best := self.runtime.on_rank0(self.whole_best)):
            load_checkpoint(state, *best)
        self.runtime.on_rank0(lambda: start_draft(self.final))
        if base := self.base:  # the adapter goes first, since final/ marks the run as finished
            self.runtime.on_rank0(lambda: self.write_adapter(state, base))
        save_weights(state, draft, self.runtime, final=True)
        if inheritance := self.inheritance:
            self.runtime.on_rank0(lambda: inheritance.pass_on(draft))
        self.runtime.on_rank0(
            lambda: write_json(
                draft / "run.json", self.record() | {"progress": asdict(reached), "final_step": state.progress.step}
            )
        )
        self.runtime.on_rank0(lambda: write_model_card(draft, self.cfg, self.data, state.model.shape, state.progress))
        self.runtime.on_rank0(lambda: publish_keeping_theirs(self.final))
        say(f"the model is in {self.final}")
        if state.progress.step < reached.step:
            say(f"it is that of step {state.progress.step}, whose validation loss was the lowest")
        self.runtime.on_rank0(lambda: name_the_best(self.cfg, state.progress, self.shape.vocab_size))
        if self.cfg.init_from:
            self.runtime.on_rank0(lambda: say_gains(self.data, state.progress.step))

    def whole_best(self) -> tuple[Path, dict[str, Any]] | None:
        record = (best := best_checkpoint(self.path)) and read_checkpoint_state(best)
        return (best, record) if best and record else None

    def write_adapter(self, state: TrainingState, base: Base) -> None:
        if fingerprint(Llama, state.model.shape):  # peft would put a fork's adapter on the stock model
            return
        start_draft(self.adapter)
        save_peft_adapter(state.model, state.tokenizer, self.cfg, base, draft_of(self.adapter))
        publish_keeping_theirs(self.adapter)
        say(f"the adapter is in {self.adapter}")
