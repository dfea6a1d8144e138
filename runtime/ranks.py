"""This process's place in a run: its device and precision, and how it talks to the other ranks."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from common.errors import UserError, first_line, say
from config import Config
from runtime import fast_paths, xla
from runtime.compiler import compiler_settings
from runtime.device import (
    DTYPES,
    Route,
    choose_route,
    keep_freed_memory,
    onednn_products,
    route_by_flags,
    switched,
    varying_lengths,
)

T = TypeVar("T")


class Runtime:
    def __init__(self, cfg: Config, rank: int, world_size: int, device: torch.device, owns_group: bool = False) -> None:
        self.rank, self.world_size, self.device, self.owns_group = rank, world_size, device, owns_group
        self.route = route_by_flags(cfg, self.device)  # until `take_route`
        self.switches = ExitStack()  # undoes what this run sets for the whole process
        self.on_xla, self.splits_weights = device.type == "xla", cfg.fsdp
        self.fsdp = cfg.fsdp and not self.on_xla  # there the compiler does what FSDP does
        if self.on_xla:
            xla.start(self.precision)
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
        if world_size > 1:
            # Small agreements go between the hosts, and so never wait for the device.
            self.host_group = dist.new_group(backend="gloo", timeout=timedelta(minutes=cfg.timeout_minutes))
            # Preparing data may take days. If rank 0 dies, its sockets close, which ends this wait too.
            self.long_wait_group = dist.new_group(backend="gloo", timeout=timedelta(days=14))

    @property
    def precision(self) -> str:
        return self.route.precision

    def take_route(self, cfg: Config, width: int, checkpoint: dict[str, Any] | None) -> Route:
        self.route = route = self.on_rank0(lambda: choose_route(cfg, self.device, width, checkpoint))
        self.switches.enter_context(onednn_products(route.onednn))
        self.switches.enter_context(switched(fast_paths, "enabled", route.fast_paths))
        self.switches.enter_context(varying_lengths(cfg.lengths_vary))
        self.switches.enter_context(compiler_settings())
        return route

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.switches.close()
        if self.owns_group and (error is None or self.world_size == 1):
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

    def autocast(self) -> AbstractContextManager[Any]:
        cached = not self.on_xla  # a later batch, which finds the weights cast, would be another graph
        return torch.autocast(self.device.type, DTYPES[self.precision], self.precision != "fp32", cached)

    def pinned(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Only pinned memory is copied to a GPU while it computes."""
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):  # a new thread would otherwise open a context on GPU 0
            return {name: tensor.pin_memory() for name, tensor in batch.items()}

    def to_device(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Only CUDA keeps the source alive while it copies. On MPS a batch could be freed before it has arrived."""
        if self.on_xla:
            return xla.to_chips(batch)
        return {name: tensor.to(self.device, non_blocking=self.device.type == "cuda") for name, tensor in batch.items()}

    def spread(self, tensors: Iterable[Tensor]) -> None:
        if self.on_xla:
            xla.spread(tensors, self.splits_weights)

    def launch(self) -> None:
        """XLA only records, until this. Any other device has started already."""
        if self.on_xla:
            xla.launch()

    def synchronize(self) -> None:
        if self.on_xla:
            xla.wait()
        elif self.device.type != "cpu":
            torch.accelerator.synchronize()

    def sum_on_host(self, numbers: list[float]) -> list[float]:
        if self.world_size == 1:
            return numbers
        total = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(total, group=self.host_group)
        return total.tolist()

    def means(self, sums: dict[str, Tensor], counts: dict[str, float]) -> dict[str, Any]:
        """Each sum over all ranks, divided by its count, or None for a part without any. This waits for the device."""
        flat = torch.cat([value.flatten().float() for value in xla.to_host(sums).values()]).tolist()
        totals = torch.tensor(self.sum_on_host(flat), dtype=torch.float64).split(
            [value.numel() for value in sums.values()]
        )
        return {
            name: (total.view(sums[name].shape) / max(counts[name], 1)).tolist()
            if counts[name] or name == "loss"
            else None
            for name, total in zip(sums, totals, strict=True)
        }

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work` while the others wait. All get its result, or its error."""
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (UserError, OSError) as error:
                outcome[1] = error
        if self.world_size > 1:
            dist.broadcast_object_list(outcome, src=0, group=self.long_wait_group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]
