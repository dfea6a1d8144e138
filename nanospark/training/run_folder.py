"""A run's out_dir: whose it is, its checkpoints, and final/ at the end.

A checkpoint is an ordinary model folder, plus the rest of train.py's `state` and a state.json. It needs no position in
the data and no RNG state, because both follow from the step.
"""

import json
import shutil
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch

from config import DATA_KEYS, MODEL_OPTIONS, Config
from data import Dataset
from moe import capacity_factor, set_capacity_factor
from nanospark.common.cli import commit, source_digests, uncommitted_diff
from nanospark.common.errors import UserError, diverged, say, some_of
from nanospark.common.model_folder import (
    TRAINED,
    best_checkpoint,
    checkpoint_path,
    checkpoints_in,
    find_model,
    is_unfinished,
    read_checkpoint_state,
    without_local_paths,
    write_splits,
)
from nanospark.common.storage import (
    FORMAT_VERSIONS,
    check_version,
    checksum,
    differences,
    draft_of,
    expand,
    files_in,
    is_our_model,
    is_our_output,
    is_run_record,
    locked,
    not_ours,
    publish_draft,
    publish_file,
    publish_with_checksums,
    read_metrics,
    record_in,
    remove_checkpoint,
    set_aside,
    start_draft,
    sync,
    write_file,
    write_json,
)
from nanospark.devices.device import hardware_name, xla
from nanospark.devices.distributed import on_rank0, rank, sum_over_ranks, world_size
from nanospark.model_files.forks import check_same_code
from nanospark.model_files.hf_config import read_model_config
from nanospark.model_files.models import stored_weights
from nanospark.model_files.weights import fill, loading_buffers, persistent_buffers, read_tensors
from nanospark.objectives.causal import Objective
from nanospark.training.clock import Progress
from nanospark.training.model_card import corpus_name, write_model_card
from nanospark.training.named_state import State, all_tensors, check_storable, load_state, save_state
from nanospark.training.summary import report_gains, report_last_loss, val_loss_name
from optim import local, trainable, whole

Checkpoint = tuple[Path, dict[str, Any]]  # its folder and its state.json
# If one of these differs, a checkpoint belongs to another run. Other keys may change on a resume.
IDENTITY_KEYS = ("objective", "optimizer", "seed", "batch_size", "seq_len", "pack", "lora_rank")


class RunFolder:
    def __init__(self, cfg: Config, objective: Objective, data: Dataset, device: torch.device) -> None:
        self.cfg, self.objective, self.data = cfg, objective, data
        self.path = Path(cfg.out_dir)
        self.final, self.adapter, self.metrics = (self.path / name for name in ("final", "adapter", "metrics.jsonl"))
        self.hardware = f"{world_size()} x {hardware_name(device)}"
        # A resume on the same kind of device keeps the precision: see choose_precision.
        self.route = {"device": device.type, "asked": cfg.as_dict()["precision"], "precision": cfg.precision}

        folders = [f"{each.identity()} x{quota}" for each, quota in zip(data.folders, data.mixture.quotas, strict=True)]
        self.identity = {"tokenizer": data.tokenizer.fingerprint, "data": folders, **asdict(cfg.model_config)}
        self.identity |= cfg.values_of(IDENTITY_KEYS) | objective.identity(cfg)

        self.tokenizer = data.tokenizer  # the one to save with the model
        self.saved_step: int | None = None
        self.base: Any = None  # what `open` has read of the init_from model
        self.base_weights: str | None = None  # a hash of that model as it was when the run began
        splits = [folder.meta.get("split") for folder in data.folders]  # older and adopted folders have none
        self.splits: Any = splits if all(splits) else None  # so that a later run holds out the same text

    # Every rank calls the methods of this part.

    def __enter__(self) -> Self:
        """Lock the folder, and find out whether the run in it `is_finished`."""
        with ExitStack() as lock:
            self.is_finished = on_rank0(lambda: self.open(lock))
            self.lock = lock.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.lock.close()

    def resume(self, state: State) -> Progress:
        """Load the newest intact checkpoint into `state`, and return its progress. A new run starts from step 0."""
        check_storable(state)
        progress, found = Progress(), on_rank0(self.start)
        if found:
            path, stored = found
            self.load_model(state["model"], path, stored)
            load_state(state, path, stored)
            finished_at = record_in(self.final / "run.json").get("progress", {}).get("step")
            progress = Progress.from_stored(stored["progress"], self.cfg, finished_at)
            say(f"resuming from step {progress.step}, in {path}")
        if self.cfg.device == "xla":
            xla().shard_weights(all_tensors(state), self.cfg.fsdp)
        return progress

    def load_model(self, model: Any, path: Path, stored: dict[str, Any]) -> None:
        """Works on any number of ranks, with or without FSDP, however the checkpoint was saved."""
        cfg = self.cfg
        config = read_model_config(path) if cfg.lora_rank else model.config  # merging may untie the head
        check_same_code(path, self.objective.saved_class(cfg), config)
        # With LoRA or denoising, the model files differ from the tensors that are trained, which get their own file.
        weights = read_tensors(path / TRAINED) if (path / TRAINED).exists() else stored_weights(path, model.config)
        fill(trainable(model), loading_buffers(model, weights))
        if cfg.adaptive_capacity:
            set_capacity_factor(model, stored["progress"].get("capacity_factor") or cfg.capacity_factor)

    def save(self, state: State, progress: Progress) -> None:
        """Everything goes into a hidden folder, which is renamed last, so a resume never sees half a checkpoint."""
        started, path = time.perf_counter(), checkpoint_path(self.path, progress.step)
        if progress.step == self.saved_step:
            return
        model, self.saved_step = self.on_host(state["model"]), progress.step
        is_finite = torch.stack([local(weight).isfinite().all() for weight in trainable(model).values()]).all().item()
        if sum_over_ranks([float(not is_finite)])[0]:
            raise diverged("a weight", progress.step)
        try:
            draft = self.write_model(model, path, is_final=False)
            stored = save_state(state, draft, is_sharded=self.cfg.fsdp and self.cfg.device != "xla")
            stored["progress"] = progress.as_stored() | {"capacity_factor": capacity_factor(model)}
            on_rank0(lambda: self.publish_checkpoint(path, stored))
        except OSError as error:
            shutil.rmtree(draft_of(path), ignore_errors=True)
            raise UserError(
                f"could not save {path}: {error.strerror or error}.\n"
                "The earlier checkpoints are intact. Free some disk space, and run the same command again."
            ) from None
        say(f"saved {path} in {time.perf_counter() - started:.2f} s")

    def on_host(self, model: Any) -> Any:
        return xla().on_host(model) if model.frequencies.device.type == "xla" else model

    def write_model(self, model: Any, folder: Path, is_final: bool) -> Path:
        """Write the draft of `folder`, and return its path."""
        model, draft = self.on_host(model), draft_of(folder)
        # Under FSDP each item is an all-gather, so every rank must go through all of them, even if rank 0 fails.
        tensors = dict(model.named_parameters()) | persistent_buffers(model)
        weights = ((name, whole(tensor.detach())) for name, tensor in tensors.items())

        def write() -> None:
            try:
                start_draft(folder)
                if self.cfg.lora_rank:
                    self.base.save_lora(model, draft, is_final)
                else:
                    self.objective.save(self.cfg, model, weights, self.tokenizer, draft, is_final)
                write_splits(draft, self.splits)
            finally:
                deque(weights, maxlen=0)

        if rank() != 0:
            deque(weights, maxlen=0)
        on_rank0(write)
        return draft

    def write_final(self, model: Any, progress: Progress) -> None:
        """Write the best weights, or with final=last the last ones, as a Hugging Face model in final/."""
        of_weights, best = progress, on_rank0(lambda: self.better_checkpoint(progress))
        if best:
            self.load_model(model, *best)
            of_weights = Progress.from_stored(best[1]["progress"], self.cfg, None)
        self.write_model(model, self.final, is_final=True)
        on_rank0(lambda: self.publish_final(model, progress, of_weights))

    # Only rank 0 calls the rest.

    def open(self, lock: ExitStack) -> bool:
        if self.cfg.init_from:
            from nanospark.training.base_model import BaseModel

            self.base = BaseModel(self.cfg, self.objective, self.data)
            self.tokenizer, self.splits = self.base.tokenizer, self.splits and self.base.all_splits()
            self.identity |= self.base.identity()
        lock.enter_context(locked(self.path, wait=False))
        self.check_is_ours()
        has_saved = checkpoints_in(self.path) or self.final.exists()
        recorded = record_in(self.path / "run.json").get("base_weights")
        self.base_weights = recorded if has_saved else self.base and self.base.weights
        for leftover in list(self.path.glob(".*.replaced")):  # an older release was killed while it replaced a model
            set_aside(leftover)
        if not self.final.exists():
            return False
        done = record_in(self.final / "run.json")
        if not is_run_record(done):
            raise UserError(f"{self.final} holds a model that this run did not write. Choose another --out_dir.")
        check_version(done, "run", self.final / "run.json")
        self.check_same_run(done["identity"], self.path)
        if self.base and not is_unfinished(self.path):
            self.base.check_is_unchanged(self.base_weights)
        step = done["progress"]["step"]
        if step >= self.cfg.max_steps:
            say(f"this run is already finished, at step {step}: see {self.final}. A larger --max_steps extends it.")
            changed = changed_keys(done["config"], self.cfg)
            if changed:
                say(f"warning: it had other settings: {'; '.join(changed)}. Choose another --out_dir to use these.")
            return True
        for path in (self.final, self.adapter):
            if path.is_symlink() or path.is_mount():
                raise UserError(f"{path} is a link or a mount point, which extending the run would replace. Rename it.")
        return False

    def check_is_ours(self) -> None:
        """Refuse a folder in which this run would overwrite another program's files."""
        file = self.path / "run.json"
        record = record_in(file)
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
        was_prepared_again = any(folder.meta.get("replaces") == identity["data"] for folder in self.data.folders)
        if was_prepared_again and identity["data"] != self.identity["data"]:
            say(
                "warning: this run's data was deleted, and preparing it again gave other tokens. The run goes on with "
                "those, and may have trained on their validation text. To ignore its losses, give --final=last."
            )
            identity = identity | {"data": self.identity["data"]}
        differing = differences(defaults | identity, self.identity)
        if differing:
            remedy = (
                "Choose another --out_dir, or undo the change" if where == self.path else "A branch can't change that"
            )
            raise UserError(f"{where} holds another run: {'; '.join(differing)}.\n{remedy}.")

    def find_branch(self) -> Checkpoint | None:
        if not self.cfg.branch_from:
            return None
        for path in branch_points(self.cfg):
            state = read_checkpoint_state(path)
            if state:
                self.check_same_run(state["identity"], path)
                if state["progress"]["step"] >= self.cfg.max_steps:
                    raise UserError(f"max_steps counts from the start of the first run, so it must lie past {path}.")
                return path, state | {"progress": state["progress"] | {"best_val_loss": None}}
        raise UserError(f"branch_from={self.cfg.branch_from} is not an intact checkpoint, and does not contain one.")

    def start(self) -> Checkpoint | None:
        """Write run.json, and return the checkpoint to resume or branch from, if there is one."""
        cfg, found, damaged = self.cfg, None, []
        for path in checkpoints_in(self.path):
            state = read_checkpoint_state(path)
            if state:
                found = path, state
                self.check_same_run(state["identity"], self.path)
                if state["progress"]["step"] > cfg.max_steps and not cfg.budget:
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
        branch = None if found else self.find_branch()

        # Every check has passed, so from here on we may change the folder.
        if cfg.budget:
            before["max_steps"] = cfg.max_steps  # there it is only an estimate
        changed = changed_keys(before, cfg)
        if found and changed:
            say(f"settings changed since the last start: {'; '.join(changed)}")
        for path in damaged:
            path.rename(path.with_name(f"damaged_{path.name}_{time.time_ns()}"))
        for suffix in ("partial", "removed"):  # left by a run that was killed while saving or deleting
            for leftover in list(self.path.glob(f"checkpoints/.step_*.{suffix}")):
                shutil.rmtree(leftover)
        self.record_code(found[1]["progress"]["step"] if found else 0)
        if cfg.plans and not found:  # so a key that is given to a resume applies to that command only
            self.save_plan()
            say(f"the whole plan is in {self.path / 'plan.py'}")
        history = branch and branch[0].parent.parent / "metrics.jsonl"
        if history and history.exists():
            write_file(self.metrics, history.read_bytes())  # the logger drops the rows past the branch's step
        return found or branch

    def save_plan(self) -> None:
        from nanospark.training.plan import save_plan

        save_plan(self.cfg)

    def record_code(self, step: int) -> None:
        """Write run.json with a hash of each source file, and keep the diff of any code that is not committed."""
        before, digests = record_in(self.path / "run.json"), source_digests()
        old = before.get("code", digests)
        changed = sorted(name for name in old | digests if old.get(name) != digests.get(name))
        if step and changed:
            say(f"warning: this run was started with other code. These files differ: {some_of(changed)}")
        is_new_code = changed or not step or "code" not in before
        diff = uncommitted_diff() if is_new_code else b""
        if diff:
            file = self.path / f"uncommitted_code/from_step_{step:08d}.diff"
            file.parent.mkdir(exist_ok=True)
            draft_of(file).write_bytes(diff)
            publish_file(file)
        write_json(self.path / "run.json", self.record() | {"code": digests, "inherited": self.cfg.inherited or {}})

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"identity": self.identity, "route": self.route, "config": self.cfg.as_dict()}
        record |= self.cfg.size | {"hardware": self.hardware, "base_weights": self.base_weights}
        record["data"] = [
            {"corpus": corpus_name(folder.meta, self.cfg), "tokens": folder.meta["train"]["tokens"]}
            for folder in self.data.folders
        ]
        return {"format_version": FORMAT_VERSIONS["run"], "commit": commit(), **record}

    def publish_checkpoint(self, path: Path, stored: dict[str, Any]) -> None:
        """Add state.json to the draft and rename it into place. Only then are old checkpoints deleted."""
        draft, keep_every = draft_of(path), self.cfg.keep_every
        sync(self.metrics)  # so that after a power cut the log still reaches this checkpoint
        state = {
            "format_version": FORMAT_VERSIONS["checkpoint"],
            **stored,
            "identity": self.identity,
            "kept": keep_every > 0 and stored["progress"]["step"] % keep_every == 0,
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
        best = best_checkpoint(self.path) if self.cfg.final == "best" and not progress.is_best else None
        state = best and read_checkpoint_state(best)
        return (best, state) if best and state else None

    def publish_final(self, model: Any, progress: Progress, of_weights: Progress) -> None:
        """`progress` is where the run ended, and `of_weights` is that of the weights in final/."""
        if self.cfg.budget:  # only now is the run's length known
            self.cfg = replace(self.cfg, max_steps=progress.step)
            self.save_plan()
        cfg, draft, step = self.cfg, draft_of(self.final), of_weights.step
        if self.base:  # the adapter goes first, since final/ marks the run as finished
            self.base.publish_adapter(model, self.adapter, self.splits)
            self.base.inheritance.pass_on(draft)
        record = self.record() | {"config": without_local_paths(cfg.as_dict())}  # people upload final/
        record["flops"] = progress.tokens * cfg.size["flops_per_token"]
        write_json(draft / "run.json", record | {"progress": progress.as_stored(), "final_step": step})
        write_model_card(draft, cfg, self.data, of_weights, self.objective.tuning_note)
        publish_with_checksums(self.final)
        say(f"the model is in {self.final}")
        if step < progress.step:
            say(f"it has the weights of step {step}, whose {val_loss_name(self.data)} was the lowest")
        report_last_loss(self.path, of_weights, cfg.model_config.vocab_size, val_loss_name(self.data))
        if cfg.init_from:
            report_gains(self.data, step, self.base.is_unseen)


def changed_keys(before: dict[str, Any], cfg: Config) -> list[str]:
    """Without the data's keys: the run's identity covers the tokens themselves."""
    now = {key: value for key, value in cfg.as_dict().items() if key not in (*DATA_KEYS, "corpus_tokens")}
    return differences(without_local_paths(before), without_local_paths(now))


def branch_points(cfg: Config) -> list[Path]:
    """The checkpoint that branch_from names or, if it names a run, that run's checkpoints, newest first."""
    named = expand(cfg.branch_from)
    if named.name == "best":
        named = find_model(named, [])
    return [named] if (named / "state.json").exists() else checkpoints_in(named)


def starting_state(cfg: Config) -> dict[str, Any] | None:
    """The state.json that the run will start from, unverified. resolve() needs its precision."""
    paths = checkpoints_in(Path(cfg.out_dir))
    if cfg.branch_from and not paths and not cfg.dry_run:
        paths = branch_points(cfg)
    return next(filter(None, (record_in(path / "state.json") for path in paths)), None)
