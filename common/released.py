"""Released names that the product no longer needs, as thin wrappers. moved.py leads here, and nothing else does."""

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import bench
import lora
import prepare
import train
from common.moved import WRAPPED
from common.shuffle import hash64
from config import DATA_KEYS, Config
from denoise import batches, corruptions
from runtime import loss, ranks
from runtime.compiler import or_eager
from tokens.data_folder import DTYPES, DataFolder
from tokens.report import say_warnings, unknown_tokens
from training import trackers

BENCH_KEYS = ("steps", "profile", "dry_run", "stop_at_step", "max_minutes", *DATA_KEYS)


def with_old_argument(function: Callable[..., Any], old: str, new: str) -> Any:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return function(*arguments, **{new if key == old else key: value for key, value in options.items()})

    signature = inspect.signature(function)
    parameters = [each.replace(name=old) if key == new else each for key, each in signature.parameters.items()]
    vars(wrapper)["__signature__"] = signature.replace(parameters=parameters)
    return wrapper


globals().update(
    {name: with_old_argument(getattr(corruptions, name), "dice", "rng") for name in WRAPPED["denoise"].split()}
)
masked = with_old_argument(batches.masked, "dice", "rng")


class Trackers(trackers.Trackers):
    __init__ = with_old_argument(trackers.Trackers.__init__, "is_leader", "is_rank0")


class Runtime(ranks.Runtime):
    def __init__(self, cfg: Config) -> None:
        vars(self).update(vars(train.join_ranks(cfg)))
        self.is_leader, self.patient_hosts = self.rank == 0, getattr(self, "long_wait_group", None)
        self.hosts = getattr(self, "host_group", None)

    on_leader = ranks.Runtime.on_rank0

    def join_ranks(self, timeout: timedelta) -> None:
        train.start_process_group(self.rank, self.world_size, self.device, timeout)

    def reseed(self, seed: int, step: int) -> None:
        torch.manual_seed(hash64(seed, step, self.rank).item())

    def eager(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager")


class HeadLoss(loss.HeadLoss):
    def forward(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, corrections: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> Tensor:
        return lora.corrected_loss(hidden, weight, targets, corrections, self.chunk_loss)


def corrections(head: nn.Module, hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
    return head.corrections(hidden) if isinstance(head, lora.LoraHead) else []


def gradient_sync(module: nn.Module, enabled: bool) -> AbstractContextManager[Any]:
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not enabled else nullcontext()


def compiler_works(device: torch.device) -> bool:
    with torch.compiler.set_stance("default"):
        return bool(or_eager(torch.compile(lambda x: x + torch.compiler.is_compiling()))(torch.zeros(1, device=device)))


def measure(cfg: bench.BenchSettings, argv: list[str], scratch: Path, runtime: ranks.Runtime) -> dict[str, Any]:
    return bench.time_the_loop(cfg, scratch, runtime)


def warn_of_unknown_tokens(folder: DataFolder) -> None:
    say_warnings({"warnings": unknown_tokens(folder.path, folder.dtype, folder.tokenizer)})


def quiet_hub_retries() -> None:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


class Due(NamedTuple):
    log: bool
    evaluate: bool
    save: bool
    stop: bool


def after(self: Any, step: int) -> Due:
    """Of Cadence."""
    cfg, (save_by_clock, stop) = self.cfg, self.poll(step)
    intervals = (cfg.log_every, cfg.eval_every, cfg.save_every)
    log, evaluate, save = (step == cfg.max_steps or (every > 0 and step % every == 0) for every in intervals)
    return Due(log, evaluate, save or save_by_clock or stop, stop)


def follow_schedule(self: Any, step: int) -> float:
    """Of Optimizer."""
    factor = train.lr_factor(step, self.cfg)
    for group in self.param_groups:
        group["lr"] = group["peak_lr"] * factor
    return self.cfg.lr * self.cfg.lr_scale * factor


def append(self: Any, split: str, batch: Any, chosen: np.ndarray) -> None:
    """Of BinWriter."""
    prepare.append_tokens(self.draft / f"{split}.bin", batch.ids_of(chosen), DTYPES[self.dtype])
    self.index(split, batch, chosen)
