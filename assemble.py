"""Put a model on its devices for training: built, sharded or replicated, and compiled."""

import inspect
import itertools
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from compiler import LAUNCH_BOUND_ELEMENTS as LAUNCH_BOUND_ELEMENTS
from compiler import compiles, or_eager, replays_cuda_graphs
from config import Config
from denoising_objectives import DENOISERS, Denoiser
from errors import UserError, first_line, say
from hardware import DTYPES
from hf_config import read_shape
from lora import add_adapters, initial_adapters, store_frozen_as
from loss import ChunkLoss
from model import Block, Llama, initial_weights
from model_folder import WEIGHT_FILES, find_model
from moe_weights import upcycled
from objectives import Objective
from pretrained import stored_weights
from run_shape import shape_for
from runtime import Runtime
from seq2seq import Seq2SeqBlock
from token_losses import ChunkScores
from tokenizer import Tokenizer, model_tokenizer
from vocabulary import Vocabulary
from weights import fill, materialize


def plan_objective(cfg: Config, n_tokens: int) -> Objective:
    """The model inside its objective, on the meta device: every shape, and no memory."""
    with torch.device("meta"):
        if cfg.denoises:
            return DENOISERS[cfg.objective](shape_for(cfg, n_tokens), cfg)
        model = Llama(shape_for(cfg, n_tokens))
        if cfg.lora_rank:
            add_adapters(model, model.shape, cfg)
    model.recompute = cfg.activation_checkpointing
    return Objective(model, cfg)


def build_objective(cfg: Config, tokenizer: Tokenizer, runtime: Runtime) -> Objective:
    """Sharded before it has memory, and filled a tensor at a time, so FSDP never holds the whole model."""
    objective = plan_objective(cfg, tokenizer.vocab_size)
    if cfg.fsdp:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(runtime.device.type, (runtime.world_size,))
        # Gathered as they are multiplied, or autocast would keep a copy of every block. RoPE's angles stay fp32.
        gathered = DTYPES[runtime.precision] if runtime.route.fast_paths else None
        policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*modules_of(objective, Block), objective]:
            fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    store_frozen_as(objective, DTYPES[runtime.precision])
    materialize(objective, runtime.device)
    if isinstance(objective, Denoiser):
        objective.vocabulary, weights = Vocabulary(tokenizer, cfg), objective.first_weights()
    else:
        weights = first_weights(objective.model, cfg, tokenizer)
    fill(dict(objective.model.named_parameters()), weights)
    return objective


def first_weights(model: Llama, cfg: Config, tokenizer: Tokenizer) -> Iterator[tuple[str, Tensor]]:
    fresh = initial_weights(model, cfg)
    if not cfg.init_from:
        return fresh
    own = model_tokenizer(cfg.init_from, cfg.eos_token)
    if (own.vocab, own.bos_id) != (tokenizer.vocab, tokenizer.bos_id):  # the data may end its documents otherwise
        raise UserError(
            f"the data was encoded with another tokenizer than {cfg.init_from}'s. Prepare it again in a new --data_dir."
        )
    folder = find_model(cfg.init_from, WEIGHT_FILES)
    base = read_shape(folder)
    stored = stored_weights(folder, base)
    if cfg.lora_rank:
        return itertools.chain(stored, initial_adapters(model, cfg.seed))
    return upcycled(stored, fresh, model.shape) if model.shape.n_experts > base.n_experts else stored


def modules_of(root: nn.Module, *kinds: type[nn.Module]) -> list[nn.Module]:
    return [module for module in root.modules() if isinstance(module, kinds)]


def compile_in_place(objective: Objective, cfg: Config, micro_batch_size: int, runtime: Runtime) -> None:
    """In place, so that no parameter's name gains a prefix."""
    if not compiles(cfg, runtime.device):
        return
    if replays_cuda_graphs(cfg, objective.model.shape, micro_batch_size, runtime.device, runtime.world_size):
        objective.forward = or_eager(torch.compile(objective.forward, mode="reduce-overhead"))  # type: ignore[method-assign]
        return
    # The blocks share one compilation, and DDP reduces a block's gradients while the next one computes.
    # The embedding stays eager: compiled, its backward adds in no fixed order, and a resume would not be exact.
    lengths_vary = not cfg.pack and not cfg.denoises  # a denoiser pads every row to seq_len
    for module in modules_of(objective, Block, Seq2SeqBlock, ChunkLoss, ChunkScores):
        module.forward = or_eager(torch.compile(module.forward, dynamic=lengths_vary))


def compiler_works(device: torch.device) -> bool:
    logging.disable(logging.WARNING)
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(64, device=device))
    except Exception as error:
        say(f"warning: torch.compile does not work here, so this run is eager and slower ({first_line(error)[:120]})")
        return False
    finally:
        logging.disable(logging.NOTSET)
    return True


def replicate(objective: Objective, runtime: Runtime) -> nn.Module:
    """The module to call in training: DDP around the objective, where there are several ranks and no FSDP."""
    if runtime.world_size == 1 or runtime.fsdp:
        return objective
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # in torch 2.13
    fixed_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(
        objective,
        **fixed_buffers,
        gradient_as_bucket_view=True,
        # DDP otherwise reorders its buckets after its first step, and with them the sums of three or more ranks.
        find_unused_parameters=runtime.device.type == "cpu" and runtime.world_size > 2,
    )


def gradient_sync(module: nn.Module, enabled: bool) -> AbstractContextManager[Any]:
    """DDP reduces once a step. FSDP reduces every micro-batch, since it keeps no whole gradient."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not enabled else nullcontext()
