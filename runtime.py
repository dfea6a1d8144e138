"""This process's place in a run: its device and precision, and how it talks to the other ranks."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import fast_paths
from config import Config
from errors import UserError, first_line, say
from hardware import DTYPES, choose_device, keep_freed_memory
from route import Route, choose_route, onednn_products, route_by_flags, switched, varying_lengths
from shuffle import hash64

T = TypeVar("T")


class Runtime:
    def __init__(self, cfg: Config) -> None:
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.is_leader = self.rank == 0
        self.device = choose_device(cfg.device, int(os.environ.get("LOCAL_RANK", 0)))
        self.route = route_by_flags(cfg, self.device)  # until `take_route`
        self.switches = ExitStack()  # undoes what this run sets for the whole process
        self.fsdp = cfg.fsdp
        if cfg.fsdp and self.precision == "fp16":
            raise UserError("fsdp does not work with fp16's loss scaler. Use --precision=fp32, or leave out --fsdp.")
        if self.device.type == "mps" and (self.world_size > 1 or cfg.fsdp):
            raise UserError("MPS runs one process and no fsdp. Launch one, or use --device=cpu.")
        if self.device.type == "cuda":
            if self.world_size == 1 and (n_gpus := torch.cuda.device_count()) > 1:
                say(
                    f"warning: {n_gpus - 1} of {n_gpus} GPUs sit idle. "
                    "Launch with torchrun --nproc_per_node=gpu to use them."
                )
        else:
            keep_freed_memory()
        self.owns_group = (self.world_size > 1 or cfg.fsdp) and not dist.is_initialized()
        timeout = timedelta(minutes=cfg.timeout_minutes)
        if self.owns_group:
            self.join_ranks(timeout)
        if self.world_size > 1:
            # Small agreements go between the hosts, and so never wait for the device.
            self.hosts = dist.new_group(backend="gloo", timeout=timeout)
            # Preparing data may take days. A leader that dies closes its sockets, which ends this wait too.
            self.patient_hosts = dist.new_group(backend="gloo", timeout=timedelta(days=14))

    def join_ranks(self, timeout: timedelta) -> None:
        store = dist.HashStore() if self.world_size == 1 else next(dist.rendezvous("env://", timeout=timeout))[0]
        # torchrun keeps its store across restarts, and with it the addresses of the dead ranks.
        store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.world_size, timeout=timeout)

    @property
    def precision(self) -> str:
        return self.route.precision

    def take_route(self, cfg: Config, width: int, checkpoint: dict[str, Any] | None) -> Route:
        self.route = route = self.on_leader(lambda: choose_route(cfg, self.device, width, checkpoint))
        self.switches.enter_context(onednn_products(route.onednn))
        self.switches.enter_context(switched(fast_paths, "enabled", route.fast_paths))
        self.switches.enter_context(varying_lengths(not cfg.pack and not cfg.denoises))
        self.switches.enter_context(torch.compiler.set_stance("default"))  # which a failure to compile changes
        return route

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.switches.close()
        if self.owns_group and error is None:
            dist.destroy_process_group()
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or (
            isinstance(error, RuntimeError) and re.search("out of memory|allocate memory", str(error))
        ):
            raise UserError(
                "out of memory. Lower --micro_batch_size, which does not change the result, "
                "or add --activation_checkpointing=True; --dry_run estimates the need."
            ) from None
        if isinstance(error, RuntimeError) and re.search(
            "Connection (closed|reset)|Timed out waiting|Broken pipe", str(error)
        ):
            raise UserError(
                f"rank {self.rank} lost another rank. Run the same command to resume. ({first_line(error)[:120]})"
            ) from None

    def reseed(self, seed: int, step: int) -> None:
        """Dropout then depends on the step alone, and a checkpoint needs no random state."""
        torch.manual_seed(hash64(seed, step, self.rank).item())

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32")

    def eager(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager")

    def pinned(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Only pinned memory is copied to a GPU while it computes."""
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):  # a new thread would otherwise open a context on GPU 0
            return {name: tensor.pin_memory() for name, tensor in batch.items()}

    def to_device(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Only CUDA keeps the source alive while it copies. On MPS a batch could be freed before it has arrived."""
        return {name: tensor.to(self.device, non_blocking=self.device.type == "cuda") for name, tensor in batch.items()}

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def sum_on_host(self, numbers: list[float]) -> list[float]:
        if self.world_size == 1:
            return numbers
        total = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(total, group=self.hosts)
        return total.tolist()

    def means(self, sums: dict[str, Tensor], counts: dict[str, float]) -> dict[str, Any]:
        """Each sum over all ranks, divided by its count, or None for a part without any. This waits for the device."""
        flat = torch.cat([value.flatten().float() for value in sums.values()]).tolist()
        totals = torch.tensor(self.sum_on_host(flat), dtype=torch.float64).split(
            [value.numel() for value in sums.values()]
        )
        return {
            name: (total.view(sums[name].shape) / max(counts[name], 1)).tolist()
            if counts[name] or name == "loss"
            else None
            for name, total in zip(sums, totals, strict=True)
        }

    def on_leader(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work` while the others wait. All get its result, or its error."""
        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = work()
            except (UserError, OSError) as error:
                outcome[1] = error
        if self.world_size > 1:
            dist.broadcast_object_list(outcome, src=0, group=self.patient_hosts)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]
