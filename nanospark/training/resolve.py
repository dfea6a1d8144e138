"""Turn what the command asked for into the run's Config, once. Nothing after this asks where a key came from."""

import subprocess
import sys
import time
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from config import MODEL_OPTIONS, TOKENIZER_KEYS, Config, Request
from model import ModelConfig
from nanospark.common.cli import ROOT
from nanospark.common.errors import AlreadyReported, UserError, require_extra, say
from nanospark.common.model_folder import checkpoints_in, find_model
from nanospark.common.ownership import record_in
from nanospark.common.settings import checked
from nanospark.common.storage import differences
from nanospark.devices.device import choose_precision, has_native_bf16, matmul_flops, total_memory
from nanospark.devices.distributed import from_all_ranks, on_rank0, world_size
from nanospark.model_files.forks import check_is_causal, fingerprint
from nanospark.objectives.causal import MODEL_KEYS, MOE_KEYS, Objective, recorded_identity
from nanospark.objectives.choose import objective_for, vocab_size_without_download
from nanospark.text_readers.default_folders import is_same_corpus, run_config_in, with_folders
from nanospark.text_readers.origin import TEXT_KEYS
from nanospark.token_files.data_check import check_folders, is_made_from, is_prepared
from nanospark.token_files.data_folder import DataFolder, holds_conversations
from nanospark.training.estimates import count_evaluated, estimate_timing, with_enough_memory
from nanospark.training.eval_tasks import open_tasks
from nanospark.training.plan import given_keys, with_plan
from nanospark.training.plan_rules import eager_speed, shapes

VALIDATION_COMPILE_SECONDS = 12  # on an H200
AnyRequest = TypeVar("AnyRequest", bound=Request)
OPTIMIZER_KEYS = {"optimizer", "lr", "lr_scale", "lr_width", "embedding_lr", "betas", "weight_decay", "grad_clip"}
OPTIMIZER_KEYS |= {"muon_lr", "muon_momentum", "muon_weight_decay", "muon_bf16"}
INHERITED_KEYS = OPTIMIZER_KEYS | {"seq_len", "batch_size", "pack", "shift_windows", "dropout", "sampled_softmax"}
INHERITED_KEYS |= {"schedule", "warmup_fraction", "cooldown_fraction", "log_every", "eval_every", "eval_tokens"}


def resolve(request: Request, argv: list[str], device: torch.device) -> Config:
    """`request` has the config file and the flags. Call this on rank 0."""
    request = for_device(with_folders(request, is_made_from), device)
    refuse_early(with_base(request), device)
    seconds_preparing = prepare_data(request, argv)
    request = with_base(with_recorded_data(request), announce=True)  # only now do we know if it is a chat run
    request = replace(request, init_from=objective_for(request).prepare_base())  # chat may need a copy of the base
    if request.plans:  # budget_minutes or params was given, so the planner chooses the keys that were left out
        request = with_plan(request, device, seconds_preparing)
    objective = objective_for(request)
    if not request.show:
        request = with_enough_memory(request, objective.meta_model, device, world_size())
    if request.epochs:
        request = replace(request, max_steps=objective.data.steps_for(request.epochs))
    check_model_code(objective)
    if device.type == "cuda" and request.compile:  # evaluating needs its own compilation, which must pay for itself
        timing = estimate_timing(request, objective.meta_model, device, world_size() * matmul_flops(request, device))
        n_tokens = count_evaluated(request, request.max_steps, [windows.n_tokens for windows in objective.data.val])
        seconds_saved = n_tokens * timing.evaluated_token * (1 / eager_speed(device.type) - 1)
        request = replace(request, compile_validation=seconds_saved > VALIDATION_COMPILE_SECONDS)
    return as_config(request)


def resolved_objective(request: Request, argv: list[str], device: torch.device) -> Objective:
    request = for_all_devices(request, device)
    return objective_for(on_rank0(lambda: resolve(request, argv, device)))


def as_config(request: Request) -> Config:
    return Config(**{field.name: getattr(request, field.name) for field in fields(Config)})


def for_device(cfg: Request, device: torch.device) -> Request:
    """XLA has its own compiler. The one for MPS is a prototype that can be silently wrong, so it is opt-in."""
    can_compile = device.type != "xla" and (device.type != "mps" or "compile" in cfg.given)
    return replace(cfg, compile=cfg.compile and can_compile)


def for_all_devices(cfg: AnyRequest, device: torch.device) -> AnyRequest:
    """Ranks may have different GPUs, and the run must suit all of them. Every rank calls this."""
    mine = device.type, total_memory(cfg, device), device.type == "cuda" and not has_native_bf16(device)
    kinds, memories, lack_bf16 = zip(*from_all_ranks(mine), strict=True)
    if len(set(kinds)) > 1:
        raise UserError(f"the ranks have different kinds of device: {', '.join(kinds)}. Give one --device.")
    cfg = replace(cfg, device_memory=min(memories), lacks_bf16=any(lack_bf16))
    if cfg.fsdp and choose_precision(cfg, device, dim=0) == "fp16":
        raise UserError("fsdp does not work with fp16's loss scaler. Use --precision=fp32, or leave out --fsdp.")
    return cfg


def with_base(cfg: Request, announce: bool = False) -> Request:
    """The init_from model decides the shape, and gives defaults for the recipe and for a fork's options."""
    if not cfg.init_from:
        return cfg
    folder = find_model(cfg.init_from, [])
    cfg = replace(cfg, inherited=(inherited := earlier_recipe(cfg, folder)))
    recipe = checked(Config, {key: value for key, value in inherited.items() if key not in cfg.given})
    cfg = replace(cfg, **recipe, given=cfg.given | set(recipe))
    base = (objective := objective_for(cfg)).read_base_config(folder)
    shape = vars(objective.model_config) | {"dense_layers": list(objective.model_config.dense_layers)}
    flagged = [key for key in MODEL_KEYS + MOE_KEYS if key in cfg.flags and key != "rope_theta"]
    if differing := differences(shape, {key: getattr(cfg, key) for key in flagged}):
        raise UserError(f"init_from decides the shape, but {'; '.join(differing)}. Leave out that flag.")
    theta = recorded_identity(cfg).get("rope_theta") or rope_theta_for(cfg.seq_len, base)
    theta = cfg.rope_theta if "rope_theta" in cfg.flags else theta
    if announce and recipe:
        say(f"keeping the context length and the recipe of {cfg.init_from}, except for the keys that you gave")
    if announce and theta != base.rope_theta:
        context = f"{cfg.init_from} has a context of {base.seq_len:,} tokens, and this run has {cfg.seq_len:,}"
        say(f"rope_theta goes from {base.rope_theta:,.0f} to {theta:,.0f}: {context}")
    return replace(
        cfg, new_rope_theta=theta, **{key: getattr(base, key) for key in MODEL_OPTIONS if key not in cfg.given}
    )


def rope_theta_for(seq_len: int, base: ModelConfig) -> float:
    """Past its context a model meets RoPE angles that it has never seen, unless a larger base slows the rotations.

    The exponent is measured: see benchmarks/long_context.py.
    """
    growth = seq_len / base.seq_len
    return round(base.rope_theta * growth**1.5, 0) if growth > 1 else base.rope_theta


def with_recorded_data(cfg: Request) -> Request:
    """A --data_dir may come from other text than the config names. The run's records then describe the real data."""
    if not isinstance(cfg.data_dir, str):
        return cfg
    folder = DataFolder(cfg.data_dir)
    recorded = folder.meta["settings"] | (folder.tokenizer.recipe or {"vocab_size": folder.tokenizer.vocab_size})
    keys = checked(Config, {key: value for key, value in recorded.items() if key in (*TOKENIZER_KEYS, *TEXT_KEYS)})
    if "data_dir" in cfg.flags and "corpus" not in cfg.flags and not is_same_corpus(folder.meta["corpus"], cfg.corpus):
        keys |= {"corpus": "", "val_corpus": "", "tokenizer": ""}  # "data" in run.json names the folder's own corpus
    return replace(cfg, **keys)


def earlier_recipe(cfg: Request, folder: Path) -> dict[str, Any]:
    """Training on from one of our runs keeps its context length and recipe, except for the keys that were given."""
    if checkpoints_in(Path(cfg.out_dir)):  # a resume keeps what it started with
        return record_in(Path(cfg.out_dir) / "run.json").get("inherited", {})
    earlier = run_config_in(folder / "../.." if (folder / "state.json").exists() else folder)
    has_own_recipe = cfg.lora_rank or (cfg.given - cfg.flags) & OPTIMIZER_KEYS or holds_conversations(cfg.data_dirs)
    if has_own_recipe or earlier.get("lora_rank"):
        return {}
    unsupported = {"dropout", "sampled_softmax"} if cfg.device == "xla" else set()
    return {key: earlier[key] for key in sorted(INHERITED_KEYS & earlier.keys() - cfg.given - unsupported)}


def refuse_early(cfg: Request, device: torch.device) -> None:
    """Preparing can take hours, so first refuse whatever would fail afterwards."""
    for tracker in ("tensorboard", "wandb"):
        if getattr(cfg, tracker):
            require_extra(tracker, tracker)
    warn_about_unused_flags(cfg)
    open_tasks(cfg.eval_tasks, cfg.eval_task_items, cfg.objective)
    if cfg.show:
        return
    if cfg.init_from:
        objective_for(cfg).check_base()
    if not is_prepared(cfg):
        if cfg.plans and cfg.plans_model:  # the plan will choose a model that fits, so any shape will do here
            cfg = replace(cfg, **shapes(given_keys(cfg))[0] | given_keys(cfg))
        check_model_code(objective := objective_for(cfg, vocab_size_without_download(cfg)))
        with_enough_memory(cfg, objective.meta_model, device, world_size(), announce=False)


def check_model_code(objective: Objective) -> None:
    """Refuse a fork whose edit sampling would skip, or that lets a token see later ones."""
    fingerprint(objective.saved_class, objective.meta_model.config)
    if objective.cfg.objective == "causal":
        check_is_causal(objective.model_config)


def warn_about_unused_flags(cfg: Request) -> None:
    """Unused keys in a config file are normal, but someone who types a flag expects it to have an effect."""
    for keys, is_unused, reason in (
        (("lora_alpha", "lora_dropout", "lora_targets"), not cfg.lora_rank, "without lora_rank, every weight trains"),
        (("tokenizer", *TOKENIZER_KEYS), cfg.init_from, "the init_from model has its own tokenizer"),
        (("keep_share",), not cfg.keep_corpus, "there is no keep_corpus"),
        (("noise_rate",), cfg.objective == "causal", "objective=causal corrupts nothing"),
        (("mean_span",), cfg.objective not in ("bart", "t5"), "it is for bart and t5"),
        (("embedding_dim",), cfg.objective != "albert", "it is for albert"),
        (("generator_fraction", "detection_weight"), cfg.objective != "electra", "it is for electra"),
    ):
        if is_unused and (unused := [f"--{key}" for key in keys if key in cfg.flags]):
            say(f"warning: ignoring {', '.join(unused)}: {reason}")


def prepare_data(cfg: Request, argv: list[str]) -> float:
    """Check the data folders, or run prepare.py to write them. Returns the seconds that the writing took."""
    if is_prepared(cfg):
        check_folders(cfg, argv)
        return 0
    # A separate process, so that the tokenizer's threads and memory are gone when training starts.
    started, command = time.monotonic(), [sys.executable, str(ROOT / "prepare.py"), *argv]
    status = subprocess.run(command, check=False).returncode
    if status < 0:
        raise UserError(f"prepare.py was killed by signal {-status}. Run the same command again to continue.")
    if status:
        raise AlreadyReported()
    return time.monotonic() - started
