"""Turn a command's keys into the run's Config, once. Nothing after this asks where a key came from."""

import subprocess
import sys
import time
from dataclasses import replace
from typing import Any

import torch

from config import TEXT_KEYS, TOKENIZER_KEYS, Config, Given
from nanospark.common.cli import ROOT
from nanospark.common.errors import AlreadyReported, UserError, require_extra, say
from nanospark.common.settings import checked
from nanospark.common.storage import expand
from nanospark.devices.device import (
    choose_device,
    choose_precision,
    has_native_bf16,
    matmul_flops,
    peak_flops,
    total_memory,
)
from nanospark.devices.distributed import from_all_ranks, on_rank0, planned_devices, world_size
from nanospark.devices.graphs import uses_graphs
from nanospark.objectives.choose import objective_for
from nanospark.text_readers.default_folders import is_same_corpus, with_folders
from nanospark.token_files.data_check import check_exclude_flags, check_folders, is_made_from, is_prepared
from nanospark.token_files.data_folder import DataFolder, holds_conversations
from nanospark.training.estimates import (
    DataSize,
    check_memory,
    compiling_validation_pays,
    count_parameters,
    estimate_timing,
    flops_per_token,
    rough_flops_per_token,
    vocab_size_without_download,
    with_micro_batch,
)
from nanospark.training.run_folder import starting_state
from nanospark.training.validate import open_tasks


def resolve(given: Given) -> Config:
    """Choose the folders, prepare the data, plan the run, and fit it to the device. Every rank calls this.

    With dry_run, the size of data that is not prepared is estimated instead, and nothing is written.
    """
    cfg = Config(**given)
    if cfg.dry_run:
        return settle(given, *planned_devices(cfg), {})
    device = choose_device(cfg.device)
    limits = limits_of_all_devices(cfg, device)
    return on_rank0(lambda: settle(given, device, world_size(), limits))


def settle(given: Given, device: torch.device, n_ranks: int, limits: dict[str, Any]) -> Config:
    # The folders, and what the pretrained model decides.
    cfg, given = with_folders(given, is_made_from)
    check_exclude_flags(cfg, given)
    cfg = replace(cfg, compile=should_compile(cfg, given, device), **limits)
    if cfg.dry_run and cfg.new_tokens and "init_from" not in given.flags and not expand(cfg.init_from).exists():
        say(f"{cfg.init_from} does not exist yet, so this estimate uses the model keys of the config")
        cfg = replace(cfg, init_from="")
    if cfg.init_from:
        from nanospark.training.base_model import with_base

        cfg, given = with_base(cfg, given)
    warn_about_unused_flags(cfg, given)
    may_recompute = "activation_checkpointing" not in given and device.type != "xla"

    # The data. Preparing can take hours, so we check the model first, unless a plan has yet to choose it.
    checks_model_first = not (is_prepared(cfg) or cfg.is_model_planned or cfg.dry_run)
    seconds_preparing = 0.0
    if cfg.dry_run:
        from nanospark.training.dry_run import with_estimated_data

        cfg = with_estimated_data(cfg, given)
    else:
        check_inputs(cfg)
        if checks_model_first:
            check_model(cfg, meta_model(cfg, vocab_size_without_download(cfg)), device, n_ranks, may_recompute)
        seconds_preparing = prepare_data(cfg, given)
        cfg = with_recorded_data(cfg, given)
        if cfg.init_from:  # chat may need a copy of the base
            cfg = replace(cfg, init_from=objective_for(cfg).prepare_base(cfg))

    # The model and the length of the run.
    if cfg.plans:  # budget_minutes or params was given, so the planner chooses the keys that were left out
        from nanospark.training.plan import budget_for, with_plan

        cfg = with_plan(cfg, given, device, n_ranks)
        may_recompute &= "activation_checkpointing" not in cfg.plan_keys
    if cfg.epochs:
        cfg = replace(cfg, max_steps=steps_for_epochs(cfg, cfg.epochs))
    model = meta_model(cfg, cfg.data_size.vocab_size)
    if not checks_model_first:
        check_model(cfg, model, device, n_ranks, may_recompute)

    # How it runs on this device.
    cfg = with_micro_batch(cfg, model, device, n_ranks, may_recompute)
    cfg = with_timing(cfg, model, device, n_ranks)
    if cfg.plans and not cfg.dry_run:
        cfg = replace(cfg, budget=budget_for(cfg, given, device, seconds_preparing))
    precision: Any = choose_precision(cfg, device, model.config.dim, starting_state(cfg))
    return replace(
        cfg,
        model_config=objective_for(cfg).model_config(cfg, cfg.data_size.vocab_size),
        size={"parameters": count_parameters(model)[0], "flops_per_token": rough_flops_per_token(cfg, model)},
        precision=precision,
        cuda_graphs=uses_graphs(cfg, device, holds_conversations(cfg.data_dirs)),
        asked=cfg.values_of(("precision", "cuda_graphs")),
        peak_tokens_per_s=None if cfg.dry_run else peak_tokens_per_s(cfg, model, device, precision),
    )


def limits_of_all_devices(cfg: Config, device: torch.device) -> dict[str, Any]:
    """Ranks may have different GPUs, and the run must suit all of them."""
    mine = device.type, total_memory(cfg, device), device.type == "cuda" and not has_native_bf16(device)
    kinds, memories, lack_bf16 = zip(*from_all_ranks(mine), strict=True)
    if len(set(kinds)) > 1:
        raise UserError(f"the ranks have different kinds of device: {', '.join(kinds)}. Give one --device.")
    limits = {"device_memory": min(memories), "lacks_bf16": any(lack_bf16)}
    if cfg.fsdp and choose_precision(replace(cfg, **limits), device, dim=0) == "fp16":
        raise UserError("fsdp does not work with fp16's loss scaler. Use --precision=fp32, or leave out --fsdp.")
    return limits


def should_compile(cfg: Config, given: Given, device: torch.device) -> bool:
    """XLA has its own compiler. The one for MPS is a prototype that can be silently wrong, so it is opt-in."""
    return cfg.compile and device.type != "xla" and (device.type != "mps" or "compile" in given)


def warn_about_unused_flags(cfg: Config, given: Given) -> None:
    """Unused keys in a config file are normal, but someone who types a flag expects it to have an effect."""
    for keys, is_unused, reason in (
        (("lora_alpha", "lora_dropout", "lora_targets"), not cfg.lora_rank, "without lora_rank, every weight trains"),
        (("tokenizer", *TOKENIZER_KEYS), cfg.init_from, "the init_from model has its own tokenizer"),
        (("keep_share",), not cfg.keep_corpus, "there is no keep_corpus"),
        (objective_for(cfg).unused_keys(cfg), True, f"objective={cfg.objective} has no such setting"),
    ):
        unused = [f"--{key}" for key in keys if key in given.flags]
        if is_unused and unused:
            say(f"warning: ignoring {', '.join(unused)}: {reason}")


def check_inputs(cfg: Config) -> None:
    """Refuse now what would fail only after the data is prepared."""
    for tracker in ("tensorboard", "wandb"):
        if getattr(cfg, tracker):
            require_extra(tracker, tracker)
    open_tasks(cfg)
    if cfg.init_from and not cfg.show:
        objective_for(cfg).check_base(cfg)


def meta_model(cfg: Config, vocab_size: int) -> Any:
    objective = objective_for(cfg)
    return objective.model(cfg, objective.model_config(cfg, vocab_size))


def check_model(cfg: Config, model: Any, device: torch.device, n_ranks: int, may_recompute: bool) -> None:
    """Refuse a broken fork, and a model of which even one row does not fit in memory."""
    if not cfg.show:
        objective_for(cfg).check_model_code(cfg, model.config)
        check_memory(replace(cfg, activation_checkpointing=True) if may_recompute else cfg, model, device, n_ranks)


def prepare_data(cfg: Config, given: Given) -> float:
    """Check the data folders, or run prepare.py to write them. Returns the seconds that the writing took."""
    if is_prepared(cfg):
        check_folders(cfg, given)
        return 0
    # A separate process, so that the tokenizer's threads and memory are gone when training starts.
    started = time.monotonic()
    status = subprocess.run([sys.executable, ROOT / "prepare.py", *given.argv], check=False).returncode
    if status < 0:
        raise UserError(f"prepare.py was killed by signal {-status}. Run the same command again to continue.")
    if status:
        raise AlreadyReported()
    return time.monotonic() - started


def with_recorded_data(cfg: Config, given: Given) -> Config:
    """A --data_dir may come from other text than the config names. The run's records then describe the real data."""
    cfg = replace(cfg, data_size=DataSize.of_folders(cfg))
    if not isinstance(cfg.data_dir, str):
        return cfg
    folder = DataFolder(cfg.data_dir)
    recorded = folder.meta["settings"] | (folder.tokenizer.recipe or {"vocab_size": folder.tokenizer.vocab_size})
    keys = checked(Config, {key: value for key, value in recorded.items() if key in (*TOKENIZER_KEYS, *TEXT_KEYS)})
    names_only_the_folder = "data_dir" in given.flags and "corpus" not in given.flags
    if names_only_the_folder and not is_same_corpus(folder.meta["corpus"], cfg.corpus):
        keys |= {"corpus": "", "val_corpus": "", "tokenizer": ""}  # "data" in run.json names the folder's own corpus
    return replace(cfg, **keys)


def steps_for_epochs(cfg: Config, epochs: float) -> int:
    if cfg.data_size.is_prepared:
        return objective_for(cfg).dataset(cfg).steps_for(epochs)
    return max(1, round(epochs * cfg.data_size.train_tokens / cfg.window / cfg.batch_size))


def with_timing(cfg: Config, model: Any, device: torch.device, n_ranks: int) -> Config:
    """Only a run that needs the estimate gets one, since it may have to time a matmul."""
    may_compile_validation = device.type == "cuda" and cfg.compile
    if cfg.budget_minutes or cfg.dry_run or may_compile_validation:
        cfg = replace(cfg, timing=estimate_timing(cfg, model, device, n_ranks * matmul_flops(cfg, device)))
    return replace(cfg, compile_validation=may_compile_validation and compiling_validation_pays(cfg))


def peak_tokens_per_s(cfg: Config, model: Any, device: torch.device, precision: str) -> float | None:
    peak = cfg.peak_tflops * 1e12 if cfg.peak_tflops else peak_flops(device, precision)
    return peak and peak * world_size() / flops_per_token(cfg, model)
