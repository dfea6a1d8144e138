"""This process's rank and device, and the little that ranks tell each other besides their gradients.

torchrun starts one process per GPU, and gives each a rank. Without torchrun, this process is rank 0 of 1.
"""

import inspect
import math
import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from config import Config
from nanospark.common.errors import UserError, first_line, ignores_hang_up, run_script, say
from nanospark.devices.device import DTYPES, check_nvidia_gpus, choose_device, named_gpus, to_host, xla

T = TypeVar("T")
host_groups: dict[str, Any] = {}  # gloo process groups, whose messages never wait for the GPU


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def planned_devices(cfg: Config) -> tuple[torch.device, int]:
    """The kind of device and the number of ranks that train.py would use, here or on the named hardware."""
    if cfg.hardware:
        return torch.device("cuda"), named_gpus(cfg)[0]
    device = choose_device(cfg.device)
    return device, torch.cuda.device_count() if wants_torchrun(cfg) else world_size()


def wants_torchrun(cfg: Config) -> bool:
    return "RANK" not in os.environ and cfg.device in ("auto", "cuda") and torch.cuda.device_count() > 1


def run_on_all_gpus(main: Callable[[list[str]], int], cfg: Config, script: str) -> None:
    """Run a script's `main`. If plain `python` started it on several GPUs, this process acts as torchrun."""
    is_launcher = wants_torchrun(cfg) and not (cfg.dry_run or cfg.show)
    run_script(partial(torchrun, cfg, script) if is_launcher else main)


def torchrun(cfg: Config, script: str, argv: list[str]) -> int:
    """Returns the ranks' exit status, where the torchrun command would print a traceback and exit with 1."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import api, errors

    check_nvidia_gpus(cfg.device)
    n_gpus = torch.cuda.device_count()
    say(f"starting torchrun on {n_gpus} GPUs; set CUDA_VISIBLE_DEVICES to use fewer")
    # The address is given because this machine's own name may not resolve.
    options = run.parse_args(["--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={n_gpus}", script, *argv])
    # A signalled run gets this long to save before it is killed. Older versions of torch always allow 30 seconds.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(math.ceil(60 * cfg.timeout_minutes)))
    if ignores_hang_up():  # torchrun would override nohup, and in torch 2.9 it has no option against that
        stop = api._terminate_process_handler
        api._terminate_process_handler = lambda signum, frame: None if signum == signal.SIGHUP else stop(signum, frame)
    try:
        run.run(options)
    except api.SignalException as error:
        return 128 + error.sigval
    except errors.ChildFailedError as error:  # that rank has printed why
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    return 0


@contextmanager
def join_ranks(cfg: Config) -> Iterator[torch.device]:
    """Connect to the other ranks, and yield this rank's device."""
    if cfg.hardware:
        raise UserError("hardware is for --dry_run and prepare.py. To train on this machine, leave it out.")
    device = choose_device(cfg.device)
    if device.type == "mps" and (world_size() > 1 or cfg.fsdp):
        raise UserError("MPS supports only one process, and no fsdp. Launch one process, or use --device=cpu.")
    n_gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    if n_gpus > 1 and world_size() == 1:
        say(f"warning: {n_gpus - 1} of {n_gpus} GPUs sit idle. Launch with torchrun --nproc_per_node=gpu to use them.")
    timeout = timedelta(minutes=cfg.timeout_minutes)
    starts_group = (world_size() > 1 or cfg.fsdp) and device.type != "xla" and not dist.is_initialized()
    if starts_group:
        store = dist.HashStore() if world_size() == 1 else next(dist.rendezvous("env://", timeout=timeout))[0]
        # torchrun keeps its store across restarts, and with it the addresses of the ranks that died.
        store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank(), world_size=world_size(), timeout=timeout)
    if world_size() > 1:
        host_groups["quick"] = dist.new_group(backend="gloo", timeout=timeout)
        # Preparing data can take days. If rank 0 dies meanwhile, its sockets close, which also ends the wait.
        host_groups["slow"] = dist.new_group(backend="gloo", timeout=timedelta(days=14))
    try:
        yield device
        if starts_group and world_size() > 1:  # after an error, this could wait for a rank that is gone
            dist.destroy_process_group()
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search("(out of|allocate) memory", str(error)):
            raise UserError(
                "out of memory. Lower --micro_batch_size, which does not change the result, "
                "or add --activation_checkpointing=True. --dry_run estimates the memory needed."
            ) from None
        if re.search("Connection (closed|reset)|Timed out waiting|Broken pipe", str(error)):
            reason = first_line(error)[:120]
            raise UserError(f"rank {rank()} lost another rank. Run the same command to resume. ({reason})") from None
        raise
    finally:
        host_groups.clear()
        if starts_group and world_size() == 1:
            dist.destroy_process_group()


def shard(model: nn.Module, blocks: list[nn.Module], device: torch.device, precision: str) -> None:
    """FSDP: each rank holds a part of every weight, and gathers one block's weights at a time."""
    if device.type == "xla":  # there the compiler shards the weights, once they are loaded
        return xla().shard_activations(blocks)
    scalar = next((name for name, parameter in model.named_parameters() if not parameter.ndim), None)
    if scalar:
        raise UserError(f"FSDP can't shard the scalar {scalar}. Give it a shape of (1,), as torch.tensor([0.5]) has.")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (world_size(),))
    # Gather the weights in the matmuls' dtype, or autocast would save a cast copy of every block for the backward
    # pass. The inputs are not cast, so the residual stream keeps its dtype, and RoPE's angles stay in fp32.
    policy = MixedPrecisionPolicy(DTYPES[precision], reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)


def with_ddp(model: nn.Module, device: torch.device) -> DistributedDataParallel:
    # The stock model's only buffer never changes, so we turn off syncing. torch 2.13 renamed that option.
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    # After its first step DDP reorders its buckets. With three or more CPU ranks that changes the rounding, so a
    # resume would not be exact. Turning on find_unused_parameters has the side effect of keeping the order.
    options["find_unused_parameters"] = device.type == "cpu" and world_size() > 2
    return DistributedDataParallel(model, gradient_as_bucket_view=True, **options)


def on_rank0(work: Callable[[], T]) -> T:
    """Rank 0 calls `work` while the others wait. Every rank gets its result, or raises its error."""
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except (UserError, OSError, ModuleNotFoundError) as error:
            outcome[1] = error
    if world_size() > 1:
        dist.broadcast_object_list(outcome, src=0, group=host_groups["slow"])
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def from_all_ranks(value: T) -> list[T]:
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, group=host_groups["quick"])
    return values


def start_sum_over_ranks(numbers: list[float]) -> Callable[[], list[float]]:
    """Start an all-reduce, and return a function that waits for its result."""
    if world_size() == 1:
        return lambda: numbers
    totals = torch.tensor(numbers, dtype=torch.float64)
    work = dist.all_reduce(totals, group=host_groups["quick"], async_op=True)

    def result() -> list[float]:
        work.wait()
        return totals.tolist()

    return result


def sum_over_ranks(numbers: list[float]) -> list[float]:
    return start_sum_over_ranks(numbers)()


def means_over_ranks(sums: dict[str, Tensor], counts: dict[str, float]) -> dict[str, Any]:
    """Add each sum up over the ranks, and divide it by its count. This waits for the GPU."""
    values = [value.flatten().float() for value in to_host(sums).values()]
    totals = torch.tensor(sum_over_ranks(torch.cat(values).tolist()), dtype=torch.float64)
    means = {}
    for name, total in zip(sums, totals.split([len(value) for value in values]), strict=True):
        count = counts.get(name, counts["tokens"])
        means[name] = (total.view(sums[name].shape) / max(count, 1)).tolist() if count or name == "loss" else None
    return means


def pin_memory(batch: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Only pinned memory can be copied to a GPU while it computes."""
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):  # a new thread would otherwise create a CUDA context on GPU 0
        return {name: tensor.pin_memory() for name, tensor in batch.items()}


def to_device(batch: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """The copy is non-blocking only on CUDA. MPS could free the source before it has been copied."""
    if device.type == "xla":
        return xla().shard_batch(batch)
    return {name: tensor.to(device, non_blocking=device.type == "cuda") for name, tensor in batch.items()}
