"""What happens before the loop: prepare the data, pick the objective, and put the model on its devices."""

import subprocess
import sys
from typing import Any

import torch

from chat.objective import ChatObjective
from common.cli import ROOT
from common.errors import AlreadyReported, UserError, require_extra
from config import Config, warn_about_unused_flags
from lora import store_frozen_as
from model import Llama
from objective import Objective
from pretrained.forks import fingerprint
from pretrained.weights import materialize
from runtime.device import DTYPES, total_memory
from runtime.distributed import world_size
from runtime.xla import n_chips, shard_activations
from tokens.data_folder import holds_conversations


def objective_for(cfg: Config, vocab_size: int | None = None) -> Objective:
    """The only place in training that asks which objective this is."""
    if cfg.objective != "causal":
        from denoise.objectives import DENOISERS

        return DENOISERS[cfg.objective](cfg, vocab_size)
    return (ChatObjective if holds_conversations(cfg.data_dirs) else Objective)(cfg, vocab_size)


def prepare_data(cfg: Config, argv: list[str]) -> Config:
    """Run prepare.py, which writes the data folder if it is missing and otherwise checks it. Call this on rank 0."""
    # Preparing can take hours, so first refuse whatever would fail afterwards.
    for tracker in ("tensorboard", "wandb"):
        if getattr(cfg, tracker):
            require_extra(tracker, tracker)
    warn_about_unused_flags(cfg)
    objective = objective_for(cfg, cfg.vocab_size)
    if cfg.init_from or not cfg.plans:
        _ = objective.model_config  # raises if the keys describe no model
    if cfg.init_from and not cfg.show:
        objective.check_base()

    # A separate process, so that the tokenizer's threads and memory are gone when training starts.
    status = subprocess.run([sys.executable, ROOT / "prepare.py", *argv], check=False).returncode
    if status < 0:
        raise UserError(f"prepare.py was killed by signal {-status}. Run the same command again to continue.")
    if status:
        raise AlreadyReported()
    cfg.init_from = objective_for(cfg).prepare_base()  # only now do we know whether the data is conversations
    return cfg


def build_model(objective: Objective, device: torch.device, precision: str) -> Any:
    """We build on the meta device, then shard, then allocate, so that under FSDP no GPU holds the whole model."""
    cfg, model = objective.cfg, objective.new_model()
    fingerprint(Llama, objective.model_config)  # refuses an edit of Llama.forward that sampling would skip
    n_shards = world_size() * n_chips(device) if cfg.fsdp else 1
    n_bytes = sum(p.numel() * (4 if p.requires_grad else 2) for p in model.parameters()) / n_shards
    if n_bytes > (memory := total_memory(device)):
        raise UserError(
            f"this model's weights alone take {n_bytes / 1e9:,.0f} GB per rank, of {memory / 1e9:,.0f} GB. "
            "Choose a smaller model, or use more GPUs with --fsdp."
        )
    if cfg.fsdp and device.type == "xla":  # there the compiler shards the weights, once they are loaded
        shard_activations(objective.blocks(model))
    elif cfg.fsdp:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(device.type, (world_size(),))
        # Gather the weights in the matmuls' dtype, or autocast would save a cast copy of every block for the backward
        # pass. The inputs are not cast, so the residual stream and RoPE's angles stay in fp32.
        policy = MixedPrecisionPolicy(DTYPES[precision], reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*objective.blocks(model), model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    store_frozen_as(model, DTYPES[precision])
    materialize(model, device)
    objective.init_weights(model)
    return model
