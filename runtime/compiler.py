"""When to use torch.compile and CUDA graphs, and what happens if compiling fails."""

from collections.abc import Callable
from typing import Any

import torch

from common.errors import UserError, first_line, say
from config import Config
from runtime.distributed import world_size

# Below this many tokens x dim in a forward pass, a GPU finishes its kernels faster than Python launches them.
LAUNCH_BOUND_ELEMENTS = 2**25
# A CUDA graph needs all blocks compiled as one function, and the time to compile that grows with the depth.
MOST_GRAPHED_LAYERS = 12


def should_compile(cfg: Config, device: torch.device) -> bool:
    """XLA has its own compiler. The one for MPS is a prototype that can be silently wrong, so it is opt-in."""
    return cfg.compile and device.type != "xla" and (device.type != "mps" or "compile" in cfg.given)


def should_use_cuda_graphs(cfg: Config, model_config: Any, micro_batch_size: int, device: torch.device) -> bool:
    # A CUDA graph reuses its buffers, which would overwrite gradients that are still being accumulated.
    accumulates = micro_batch_size * world_size() < cfg.batch_size
    is_possible = device.type == "cuda" and cfg.pack and not (cfg.fsdp or accumulates or model_config.n_experts)
    if cfg.cuda_graphs and not is_possible:
        raise UserError(
            "cuda_graphs needs a GPU, a dense model, packed rows, no fsdp and no accumulation. Leave it out."
        )
    is_launch_bound = micro_batch_size * cfg.seq_len * model_config.dim <= LAUNCH_BOUND_ELEMENTS
    pays_off = is_launch_bound and model_config.n_layers <= MOST_GRAPHED_LAYERS
    return is_possible and (pays_off if cfg.cuda_graphs is None else cfg.cuda_graphs)


def compile_or_eager(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """torch.compile(function). If compiling fails, now or for a later shape, we warn and continue in eager mode."""
    from torch._dynamo.exc import TorchDynamoException

    compiled = torch.compile(function, **options)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return compiled(*args, **kwargs)
        except TorchDynamoException as error:
            reason = first_line(getattr(error, "inner_exception", error))[:120]
        say(f"warning: torch.compile does not work here, so this run is eager and slower ({reason})")
        torch.compiler.set_stance("force_eager")
        return compiled(*args, **kwargs)

    return call
