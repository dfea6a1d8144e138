"""Put a model on its devices for training: built, sharded if FSDP is asked for, and filled with its first weights."""

import itertools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from chat.objective import ChatObjective
from chat.template import for_chat
from common.errors import UserError
from config import Config
from lora import add_adapters, initial_adapters, store_frozen_as
from model import Block, Llama, Objective, initial_weights
from pretrained.blank_rows import guard_blank_rows
from pretrained.forks import fingerprint
from pretrained.models import check_rows, open_model, stored_weights
from pretrained.run_shape import shape_for
from pretrained.weights import fill, materialize, upcycled
from runtime.device import DTYPES, total_memory
from runtime.ranks import Runtime
from runtime.xla import n_chips
from tokenizer import Tokenizer, model_tokenizer
from tokens.data_folder import holds_conversations


def plan_objective(cfg: Config, n_tokens: int) -> Objective:
    """The model inside its objective, on the meta device: every shape, and no memory."""
    if cfg.denoises:
        from denoise.objectives import plan_denoiser

        return plan_denoiser(shape_for(cfg, n_tokens), cfg)
    with torch.device("meta"):
        model = Llama(shape_for(cfg, n_tokens))
        if cfg.lora_rank:
            add_adapters(model, model.shape, cfg)
    model.recompute = cfg.activation_checkpointing
    return (ChatObjective if holds_conversations(cfg.data_dirs) else Objective)(model, cfg)


def build_objective(cfg: Config, tokenizer: Tokenizer, runtime: Runtime) -> Objective:
    """Sharded before it has memory, and filled a tensor at a time, so FSDP never holds the whole model."""
    objective = plan_objective(cfg, tokenizer.vocab_size)
    fingerprint(type(objective.model), objective.model.shape)  # refuses a fork's edit that no command would run
    n_bytes = sum(p.numel() * (4 if p.requires_grad else 2) for p in objective.parameters()) / (
        runtime.world_size * n_chips(runtime.device) if cfg.fsdp else 1
    )
    if n_bytes > (room := total_memory(runtime.device)):
        raise UserError(
            f"this model's weights alone take {n_bytes / 1e9:,.0f} GB a rank, and the device has {room / 1e9:,.0f}. "
            "Choose a smaller shape, or more ranks with --fsdp."
        )
    if runtime.fsdp:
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
    weights = cast(Any, objective).start(tokenizer) if cfg.denoises else first_weights(objective.model, cfg, tokenizer)
    fill(dict(objective.model.named_parameters()), weights)
    if cfg.init_from and not cfg.denoises:
        guard_blank_rows(objective.model, tokenizer.vocab_size)
    return objective


def tokenizer_of_run(cfg: Config, of_data: Tokenizer) -> Tokenizer:
    """The one that is saved. With a base it is the base's, since the data's may lack its templates and stop tokens."""
    if not cfg.init_from:
        return of_data
    own = model_tokenizer(cfg.init_from, cfg.eos_token).as_read_for(of_data)
    own = for_chat(own) if holds_conversations(cfg.data_dirs) else own
    if not own.has_ids_of(of_data):
        raise UserError(
            f"the data was encoded with another tokenizer than {cfg.init_from}'s. Prepare it again in a new --data_dir."
        )
    roles = own.roles | {"eos_token": of_data.roles["eos_token"]}
    own = Tokenizer(own.pipeline, roles, own.recipe, own.chat_template or of_data.chat_template, own.settings)
    check_rows(own, shape_for(cfg, own.vocab_size), cfg.init_from)
    return own


def first_weights(model: Llama, cfg: Config, tokenizer: Tokenizer) -> Iterator[tuple[str, Tensor]]:
    fresh = initial_weights(model, cfg)
    if not cfg.init_from:
        return fresh
    folder, base, _ = open_model(cfg.init_from, tokenizer.roles["eos_token"])
    stored = stored_weights(folder, base)
    if cfg.lora_rank:
        return itertools.chain(stored, initial_adapters(model, cfg.seed))
    return upcycled(stored, fresh, model.shape) if model.shape.n_experts > base.n_experts else stored


def modules_of(root: nn.Module, *kinds: type[nn.Module]) -> list[nn.Module]:
    return [module for module in root.modules() if isinstance(module, kinds)]
