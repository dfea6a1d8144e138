"""A run's state: saved atomically, resumed exactly.

A checkpoint is an ordinary model folder, plus the optimizer's tensors and a state.json. It needs no
position in the data and no random state, because both are functions of the step. Where the model folder
is not simply the tensors that train, as under LoRA and denoising, those are stored as they are too.
"""

import math
import shutil
import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from common.errors import UserError, first_line
from common.model_folder import TRAINED, best_checkpoint, checkpoints_in, checksum
from common.ownership import record_in, remove_checkpoint, unused
from common.storage import (
    FORMAT_VERSIONS,
    draft_of,
    publish_draft,
    start_draft,
    write_json,
)
from lora import trainable
from model import Llama
from optim import Optimizer
from pretrained.forks import check_same_code
from pretrained.hf_config import read_shape
from pretrained.lora_folders import Base, describe_merge, save_merged
from pretrained.models import save_model, stored_weights
from pretrained.weights import fill, local, read_tensors, write_tensors
from runtime.ranks import Runtime
from runtime.xla import on_host, to_host
from tokenizer import Tokenizer


@dataclass
class Progress:
    step: int = 0  # optimizer steps done
    tokens: int = 0
    seconds: float = 0.0  # of training, without evaluations and saves
    val_loss: float | None = None  # of this very step, if it was evaluated
    best_val_loss: float | None = None
    capacity_factor: float | None = None  # of an MoE, which may adjust it

    def advance(self, tokens: float) -> None:
        self.step, self.tokens, self.val_loss = self.step + 1, self.tokens + int(tokens), None

    def record_val_loss(self, val_loss: float) -> None:
        self.val_loss, self.best_val_loss = val_loss, min(val_loss, self.best_val_loss or math.inf)

    @property
    def is_best(self) -> bool:
        return self.val_loss is not None and self.val_loss == self.best_val_loss


@dataclass
class TrainingState:
    model: Llama
    tokenizer: Tokenizer
    optimizer: Optimizer
    scaler: torch.amp.GradScaler
    progress: Progress
    base: Base | None = None  # under LoRA


def save_checkpoint(state: TrainingState, path: Path, identity: dict[str, Any], runtime: Runtime) -> None:
    """Every rank calls this. Until the last rename, nothing that a resume could pick has changed."""
    state = replace(state, model=on_host(state.model))
    finite = torch.stack([local(weight).isfinite().all() for weight in trainable(state.model).values()]).all().item()
    if runtime.sum_on_host([float(not finite)])[0]:
        raise diverged("a weight", state.progress.step)
    draft, keep_every = draft_of(path), state.optimizer.cfg.keep_every

    def seal() -> None:
        files = sorted(file for file in draft.rglob("*") if file.is_file())
        record = {
            "format_version": FORMAT_VERSIONS["checkpoint"],
            "progress": asdict(state.progress),
            "scaler": state.scaler.state_dict(),
            "identity": identity,
            "kept": keep_every > 0 and state.progress.step % keep_every == 0,
            "route": asdict(runtime.route),
            "crc32": {file.relative_to(draft).as_posix(): checksum(file) for file in files},
        }
        write_json(draft / "state.json", record)
        if path.exists():  # no step is saved twice, so this one is not the run's own
            path.rename(unused(path, "previous"))
        publish_draft(path)

    try:
        runtime.on_rank0(lambda: start_draft(path))
        save_weights(state, draft, runtime)
        moments = to_host(state.optimizer.state_tensors())
        if runtime.fsdp:
            sharded("save", moments, draft / "optimizer")
        else:
            runtime.on_rank0(lambda: write_tensors(draft / "optimizer.safetensors", moments))
        runtime.on_rank0(seal)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(
            f"could not save {path}: {error.strerror or error}.\n"
            "The earlier checkpoints are intact. Free some disk space, and run the same command again."
        ) from None


def save_weights(state: TrainingState, folder: Path, runtime: Runtime, final: bool = False) -> None:
    """The model folder, for any kind of model. A checkpoint also gets the tensors that train, where those differ."""
    model, tokenizer, cfg = on_host(state.model), state.tokenizer, state.optimizer.cfg
    if base := state.base:
        runtime.on_rank0(lambda: (save_merged if final else describe_merge)(model, tokenizer, cfg, base, folder))
    elif cfg.denoises:
        from denoise.folders import save_denoiser

        runtime.on_rank0(lambda: save_denoiser(model, tokenizer, cfg, folder))
    else:
        return save_model(model, tokenizer, folder, runtime)
    if not final:
        runtime.on_rank0(lambda: write_tensors(folder / TRAINED, trainable(model)))


def load_checkpoint(state: TrainingState, path: Path, record: dict[str, Any]) -> None:
    """Works on any number of ranks, with or without FSDP, however it was saved."""
    check_same_code(path, type(state.model), read_shape(path) if state.base else state.model.shape)
    weights = read_tensors(path / TRAINED) if (path / TRAINED).exists() else stored_weights(path, state.model.shape)
    fill(trainable(state.model), weights)
    if (path / "optimizer").is_dir():
        sharded("load", state.optimizer.state_tensors(), path / "optimizer")
    else:
        fill(state.optimizer.state_tensors(), read_tensors(path / "optimizer.safetensors"))
    if record["scaler"]:
        state.scaler.load_state_dict(record["scaler"])
    vars(state.progress).update(record["progress"])


def sharded(action: str, tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Save or load with torch.distributed.checkpoint, in which each rank handles its own shards."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it warns of having one process
            getattr(dcp, action)(tensors, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        raise OSError(first_line(next(iter(error.failures.values()))[0])) from None


def remove_old_checkpoints(out_dir: Path, keep: int) -> None:
    """All but the newest `keep`, the one with the best validation loss, and those of keep_every."""
    best = best_checkpoint(out_dir)
    for path in checkpoints_in(out_dir)[keep:]:
        if path != best and not record_in(path / "state.json").get("kept"):
            remove_checkpoint(path)


def newest_state(out_dir: Path) -> dict[str, Any] | None:
    """The last state.json that can be read, unchecked: enough to learn a run's route before its model is built."""
    return next(filter(None, (record_in(path / "state.json") for path in checkpoints_in(out_dir))), None)


def diverged(what: str, step: int) -> UserError:
    return UserError(
        f"{what} is not finite at step {step}, so the run stops; its checkpoints are intact.\n"
        "Run again with a lower --lr (or --muon_lr) to go on from the last one."
    )


def check_loss_scale(scaler: torch.amp.GradScaler, step: int) -> None:
    """fp16's scaler skips a step and halves its scale. Once that is below 1, the scale was never the trouble."""
    if scaler.get_scale() < 1:
        raise diverged("the gradient, at any loss scale,", step)
