"""Write a checkpoint atomically, and resume from it exactly.

A checkpoint is an ordinary model folder, plus the optimizer's tensors and a state.json. It needs no position in the
data and no RNG state, because both follow from the step. Every rank calls every method here.
"""

import shutil
import time
import warnings
from collections import deque
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch

from lora import trainable
from moe import capacity_factor, set_capacity_factor
from nanospark.common.errors import UserError, first_line, say
from nanospark.common.model_folder import TRAINED, checkpoint_path
from nanospark.common.ownership import record_in
from nanospark.common.storage import draft_of, start_draft
from nanospark.devices import xla
from nanospark.devices.distributed import on_rank0, rank, sum_over_ranks
from nanospark.model_files.forks import check_same_code
from nanospark.model_files.hf_config import read_model_config
from nanospark.model_files.models import stored_weights
from nanospark.model_files.tensor_files import read_tensors, write_tensors
from nanospark.model_files.weights import fill, loading_buffers, persistent_buffers
from nanospark.objectives.causal import Objective
from nanospark.training.diagnostics import diverged
from nanospark.training.progress import Progress
from nanospark.training.run_folder import RunFolder
from optim import Optimizer, local, whole


class Checkpointer:
    def __init__(self, objective: Objective) -> None:
        self.objective, self.cfg, self.run = objective, objective.cfg, RunFolder(objective)

    def __enter__(self) -> Self:
        with ExitStack() as lock:
            self.is_finished = on_rank0(lambda: self.run.open(lock))
            self.lock = lock.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.lock.close()

    def resume(self, model: Any, optimizer: Optimizer, scaler: torch.amp.GradScaler, precision: str) -> Progress:
        """Load the newest intact checkpoint, if there is one, and return its progress. `save` uses these objects."""
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        self.device, progress = model.frequencies.device, Progress()
        if found := on_rank0(lambda: self.run.start(self.device.type, precision)):
            progress = self.load(*found)
            finished_at = (
                record_in(self.run.final / "run.json").get("progress", {}).get("step")
            )  # older runs lack `done`
            if (progress.done == 1 or progress.step == finished_at) and not self.cfg.time_limit:
                progress.extended_at = progress.step
            say(f"resuming from step {progress.step}, in {found[0]}")
        if self.device.type == "xla":
            xla.shard_weights([*model.parameters(), *optimizer.state_tensors().values()], self.cfg.fsdp)
        return progress

    def load(self, path: Path, state: dict[str, Any]) -> Progress:
        """Works on any number of ranks, with or without FSDP, however the checkpoint was saved."""
        config = read_model_config(path) if self.cfg.lora_rank else self.model.config  # merging may untie the head
        check_same_code(path, self.objective.saved_class, config)
        # With LoRA or denoising, the model files differ from the tensors that are trained, which get their own file.
        weights = read_tensors(path / TRAINED) if (path / TRAINED).exists() else stored_weights(path, self.model.config)
        fill(trainable(self.model), loading_buffers(self.model, weights))
        if (path / "optimizer").is_dir():
            distributed_checkpoint("load", self.optimizer.state_tensors(), path / "optimizer")
        else:
            fill(self.optimizer.state_tensors(), read_tensors(path / "optimizer.safetensors"))
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.cfg.adaptive_capacity:
            set_capacity_factor(self.model, state["progress"].get("capacity_factor") or self.cfg.capacity_factor)
        return Progress.load(state["progress"], self.cfg)

    def save(self, progress: Progress) -> None:
        """Everything goes into a hidden folder, which is renamed last, so a resume never sees half a checkpoint."""
        started, path = time.perf_counter(), checkpoint_path(self.run.path, progress.step)
        model, draft = xla.on_host(self.model), draft_of(path)
        is_finite = torch.stack([local(weight).isfinite().all() for weight in trainable(model).values()]).all().item()
        if sum_over_ranks([float(not is_finite)])[0]:
            raise diverged("a weight", progress.step)
        try:
            self.write_model(model, path, is_final=False)
            moments = xla.to_host(self.optimizer.state_tensors())
            if self.cfg.fsdp and self.device.type != "xla":
                distributed_checkpoint("save", moments, draft / "optimizer")
            else:
                on_rank0(lambda: write_tensors(draft / "optimizer.safetensors", moments))
            stored = asdict(progress) | {"capacity_factor": capacity_factor(self.model)}
            on_rank0(lambda: self.run.publish_checkpoint(path, stored, self.scaler.state_dict()))
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(
                f"could not save {path}: {error.strerror or error}.\n"
                "The earlier checkpoints are intact. Free some disk space, and run the same command again."
            ) from None
        say(f"saved {path} in {time.perf_counter() - started:.2f} s")

    def write_model(self, model: Any, folder: Path, is_final: bool) -> None:
        # Under FSDP each item is an all-gather, so every rank must go through all of them, even if rank 0 fails.
        tensors = dict(model.named_parameters()) | persistent_buffers(model)
        weights = ((name, whole(tensor.detach())) for name, tensor in tensors.items())

        def write() -> None:
            try:
                start_draft(folder)
                self.objective.save(model, weights, draft_of(folder), is_final)
            finally:
                deque(weights, maxlen=0)

        if rank() != 0:
            deque(weights, maxlen=0)
        on_rank0(write)

    def write_final(self, progress: Progress) -> None:
        best = on_rank0(lambda: self.run.better_checkpoint(progress))
        saved_progress = self.load(*best) if best else progress
        self.write_model(xla.on_host(self.model), self.run.final, is_final=True)
        on_rank0(lambda: self.run.publish_final(self.model, progress, saved_progress))


def distributed_checkpoint(action: str, tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Save or load with torch.distributed.checkpoint, where each rank handles its own shards."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it warns when there is only one process
            getattr(dcp, action)(tensors, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        raise OSError(first_line(next(iter(error.failures.values()))[0])) from None
