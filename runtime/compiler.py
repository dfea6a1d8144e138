"""When torch.compile is used, and what happens if it fails."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from common.errors import UserError, first_line, say
from common.shape import Shape
from config import Config
from runtime.device import switched

# Below this many tokens x width in a pass, a GPU finishes its kernels faster than Python launches them.
LAUNCH_BOUND_ELEMENTS = 2**25


def compiles(cfg: Config, device: torch.device) -> bool:
    """The compiler for MPS is a prototype that can be wrong in silence, so there it has to be asked for.

    XLA has a compiler of its own.
    """
    return cfg.compile and device.type != "xla" and (device.type != "mps" or "compile" in cfg.given)


def replays_cuda_graphs(cfg: Config, shape: Shape, micro_batch_size: int, device: torch.device, n_ranks: int) -> bool:
    one_gpu = device.type == "cuda" and n_ranks == 1 and not cfg.fsdp
    # A replayed graph reuses its buffers, which would overwrite gradients that are still accumulating.
    can_replay = one_gpu and micro_batch_size >= cfg.batch_size and cfg.pack and not shape.n_experts
    if cfg.cuda_graphs and not can_replay:
        raise UserError("cuda_graphs needs one GPU, a dense model, packed rows and no accumulation. Leave it out.")
    launch_bound = micro_batch_size * cfg.seq_len * shape.dim <= LAUNCH_BOUND_ELEMENTS
    return can_replay and not cfg.denoises and (launch_bound if cfg.cuda_graphs is None else cfg.cuda_graphs)


@contextmanager
def compiler_settings() -> Iterator[None]:
    autograd, lower_early = torch._functorch.config, "force_non_lazy_backward_lowering"
    with (
        torch.compiler.set_stance("default"),  # which a failure to compile changes
        # The backward pass is compiled with the forward one, where a failure can still be caught. Not in torch 2.9.
        switched(autograd, lower_early, True, hasattr(autograd, lower_early)),
        # Blocks are compiled one by one, so DDP overlaps its work with them as it is. This would cut each in two.
        switched(torch._dynamo.config, "optimize_ddp", False),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # what is left in fp32 is meant to be
        yield


def or_eager(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The same function. If it fails to compile, now or at a later shape, the run warns and goes on eagerly."""
    from torch._dynamo.exc import TorchDynamoException

    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return compiled(*arguments, **options)
        except TorchDynamoException as error:
            reason = first_line(getattr(error, "inner_exception", error))[:120]
        say(f"warning: torch.compile does not work here, so this run is eager and slower ({reason})")
        torch.compiler.set_stance("force_eager")
        return compiled(*arguments, **options)

    return call
