"""What happens before the loop: prepare the data, pick the objective, and put the model on its devices."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from chat.objective import ChatObjective
from common.cli import ROOT
from common.errors import AlreadyReported, UserError, require_extra
from common.storage import expand
from config import Config, warn_about_unused_flags
from lora import store_frozen_as
from model import Llama
from objective import Objective
from pretrained.forks import fingerprint
from pretrained.weights import materialize
from runtime.device import DTYPES, choose_precision
from runtime.distributed import world_size
from runtime.xla import shard_activations
from tokenizer import load_tokenizer
from tokens.data_folder import holds_conversations
from training.estimates import fit_in_memory


def objective_for(cfg: Config, vocab_size: int | None = None) -> Objective:
    """The only place in training that asks which objective this is."""
    if cfg.objective != "causal":
        from denoise.objectives import DENOISERS

        return DENOISERS[cfg.objective](cfg, vocab_size)
    return (ChatObjective if holds_conversations(cfg.data_dirs) else Objective)(cfg, vocab_size)


def vocab_size_without_download(cfg: Config) -> int:
    """The size of the tokenizer if it is on this disk, and otherwise the vocab_size key."""
    for name in (cfg.tokenizer, str(Path(next(iter(cfg.data_dirs))) / "tokenizer.json")):
        if name and expand(name).exists():
            return load_tokenizer(name, cfg.eos_token).vocab_size
    return cfg.vocab_size


def prepare_data(cfg: Config, argv: list[str], device: torch.device) -> Config:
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
    if not (cfg.plans and cfg.plans_model) and not cfg.show:
        sized = objective_for(cfg, vocab_size_without_download(cfg))
        fit_in_memory(sized, device, choose_precision(cfg, device, dim=0), world_size())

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
