"""A run's out_dir: one writer at a time, the checkpoint to resume from, and final/ at the end."""

import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from checkpoint import TrainingState, load_checkpoint, remove_old_checkpoints, save_checkpoint
from config import Config, warn_of_idle_flags
from data import Dataset
from denoiser_folders import save_denoiser
from errors import AlreadyReported, UserError, say
from inheritance import Inheritance
from lora_folders import Base, save_merged, save_peft_adapter
from model_card import write_model_card
from model_folder import (
    checkpoint_path,
    checkpoints_in,
    read_checkpoint_state,
)
from pretrained import save_model
from run_shape import shape_for
from runtime import Runtime
from storage import (
    FORMAT_VERSIONS,
    check_version,
    differences,
    draft_of,
    locked,
    publish_draft,
    read_json,
    start_draft,
    write_json,
)
from trackers import check_trackers

# With any of these changed, a checkpoint belongs to another run. Other keys may change on a resume.
IDENTITY_KEYS = ("objective", "optimizer", "seed", "batch_size", "seq_len", "pack", "lora_rank")


def prepare_data(cfg: Config, argv: list[str], runtime: Runtime) -> None:
    """Run prepare.py on the leader. It makes a missing data folder, and checks one that exists."""

    def run() -> None:
        check_trackers(cfg)
        warn_of_idle_flags(cfg)
        shape_for(cfg, cfg.vocab_size)  # an impossible shape is refused before hours of encoding
        status = subprocess.run([sys.executable, Path(__file__).with_name("prepare.py"), *argv], check=False).returncode
        if status:
            raise (
                AlreadyReported()
                if status > 0
                else UserError(f"prepare.py was killed by signal {-status}. Run again to go on.")
            )

    runtime.on_leader(run)


class RunFolder:
    def __init__(self, cfg: Config, data: Dataset, runtime: Runtime) -> None:
        self.cfg, self.data, self.runtime = cfg, data, runtime
        self.path = Path(cfg.out_dir)
        self.final, self.adapter = self.path / "final", self.path / "adapter"
        self.identity = {
            "tokenizer": data.tokenizer.fingerprint,
            "data": data.identity(),
            **asdict(shape_for(cfg, data.tokenizer.vocab_size)),
            **{key: getattr(cfg, key) for key in IDENTITY_KEYS},
        }
        if cfg.denoises:
            self.identity |= {"embedding_dim": cfg.embedding_dim, "generator_fraction": cfg.generator_fraction}
        self.inheritance = runtime.on_leader(lambda: Inheritance(cfg.init_from)) if cfg.init_from else None
        self.base = runtime.on_leader(lambda: Base(cfg.init_from)) if cfg.lora_rank else None
        if self.base:  # its checkpoints are worthless on any other base
            self.identity |= {
                "init_from": self.base.digest,
                "lora_scale": cfg.lora_scale,
                "lora_targets": sorted(cfg.lora_targets),
            }
        self.lock = ExitStack()

    def __enter__(self) -> Self:
        self.runtime.on_leader(lambda: self.lock.enter_context(locked(self.path, wait=False)))
        return self

    def __exit__(self, *exception: Any) -> None:
        self.lock.close()

    def record(self) -> dict[str, Any]:
        record = {"identity": self.identity, "route": asdict(self.runtime.route), "config": self.cfg.as_dict()}
        return {"format_version": FORMAT_VERSIONS["run"], **record}

    def read_record(self, path: Path) -> dict[str, Any]:
        record = read_json(path) if path.exists() else {}
        check_version(record, "run", path)
        return record

    def check_same_run(self, identity: dict[str, Any]) -> None:
        if differing := differences({"lora_rank": 0} | identity, self.identity):  # older runs lack that key
            raise UserError(
                f"{self.path} holds another run: {'; '.join(differing)}.\nChoose another --out_dir, or undo the change."
            )

    def is_finished(self) -> bool:
        return self.runtime.on_leader(self.check_finished)

    def check_finished(self) -> bool:
        self.read_record(self.path / "run.json")
        if not self.final.exists():
            return False
        if not (done := self.read_record(self.final / "run.json")):
            raise UserError(f"{self.final} holds a model that this run did not write. Choose another --out_dir.")
        self.check_same_run(done["identity"])
        if finished := done["progress"]["step"] >= self.cfg.max_steps:
            say(
                f"this run is already finished, at step {done['progress']['step']}: see {self.final}. "
                "A larger --max_steps extends it."
            )
        return finished

    def resume(self, state: TrainingState) -> None:
        """Load the newest whole checkpoint, if there is one."""
        state.base = self.base
        if found := self.runtime.on_leader(self.choose_checkpoint):
            load_checkpoint(state, *found)
            say(f"resuming from step {state.progress.step}, in {found[0]}")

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
        if not before and self.cfg.lora_rank and self.adapter.exists():
            raise UserError(f"{self.adapter} holds an adapter that this run did not write. Choose another --out_dir.")

        # Nothing has been refused, so from here on the folder may change.
        if found and (changed := differences(before.get("config", {}), self.cfg.as_dict())):
            say(f"settings changed since the last start: {'; '.join(changed)}")
        for path in damaged:
            path.rename(path.with_name(f"damaged_{path.name}_{time.time_ns()}"))
        for leftover in [*self.path.glob("checkpoints/.step_*"), *self.path.glob(".final.*")]:
            shutil.rmtree(leftover)
        write_json(self.path / "run.json", self.record())
        return found

    def save(self, state: TrainingState) -> None:
        started, path = time.perf_counter(), checkpoint_path(self.path, state.progress.step)
        save_checkpoint(state, path, self.identity, self.runtime)
        self.runtime.on_leader(lambda: remove_old_checkpoints(self.path, self.cfg.keep_checkpoints))
        say(f"saved {path} in {time.perf_counter() - started:.2f} s")

    def write_final(self, state: TrainingState) -> None:
        draft = draft_of(self.final)
        self.runtime.on_leader(lambda: start_draft(self.final))
        if base := self.base:  # the adapter goes first, since final/ marks the run as finished
            self.runtime.on_leader(lambda: self.write_adapter(state, base))
            self.runtime.on_leader(lambda: save_merged(state.model, state.tokenizer, self.cfg, base, draft))
        elif self.cfg.denoises:
            self.runtime.on_leader(lambda: save_denoiser(state.model, state.tokenizer, self.cfg, draft))
        else:
            save_model(state.model, state.tokenizer, draft, self.runtime)
        if inheritance := self.inheritance:
            self.runtime.on_leader(lambda: inheritance.pass_on(draft))
        self.runtime.on_leader(
            lambda: write_json(draft / "run.json", self.record() | {"progress": asdict(state.progress)})
        )
        self.runtime.on_leader(lambda: write_model_card(draft, self.cfg, self.data, state.model.shape, state.progress))
        self.runtime.on_leader(lambda: publish_draft(self.final))
        say(f"the model is in {self.final}")

    def write_adapter(self, state: TrainingState, base: Base) -> None:
        start_draft(self.adapter)
        save_peft_adapter(state.model, state.tokenizer, self.cfg, base, draft_of(self.adapter))
        publish_draft(self.adapter)
        say(f"the adapter is in {self.adapter}")
