"""Train a language model. Missing data is prepared first, and running the same command again resumes the run.

python train.py configs/quickstart.py                          a laptop, five minutes
python train.py configs/spark_v4.py                            every GPU of a machine, through torchrun
torchrun train.py configs/spark_v4.py                          one GPU
python train.py configs/spark_v4.py --device=xla               every chip of a TPU
python train.py --corpus=books/ --budget_minutes=20            your own text; the model is sized to fit the time
"""

from common.errors import run_script
from config import load_config

if __name__ == "__main__":  # answer --help and mistyped keys before the slow import of torch
    run_script(lambda argv: load_config(argv, __doc__), exit_after=False)

import inspect
import itertools
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel as DDP

from common.shuffle import hash64
from data import Batch, Counts, training_batches
from generate import open_sampler
from objective import Objective
from optim import Optimizer, as_device_scalar, lr_factor
from runtime import xla
from runtime.compiler import compile_or_eager, should_compile, should_use_cuda_graphs
from runtime.device import DTYPES, choose_precision, training_backends
from runtime.distributed import join_ranks, on_rank0, rank, use_all_gpus, world_size
from training.checkpointer import Checkpointer
from training.diagnostics import watch_routers
from training.estimates import choose_micro_batch, fit_in_memory
from training.logger import Logger
from training.pace import Pacer
from training.plan import plan_run
from training.setup import build_model, objective_for, prepare_data
from training.summary import announce, dry_run, show_rows
from training.validate import validation_row


def compile_model(model: Any, objective: Objective, micro_batch_size: int, device: torch.device) -> None:
    """Compile in place. We compile methods, not modules, so that parameter names get no `_orig_mod.` prefix."""
    model.loss = compile_or_eager(model.loss, dynamic=objective.n_targets_vary)
    if hasattr(model, "validation_loss"):  # an encoder-decoder has none
        model.validation_loss = compile_or_eager(model.validation_loss, dynamic=objective.n_targets_vary)
    if objective.supports_cuda_graphs and should_use_cuda_graphs(objective.cfg, model.config, micro_batch_size, device):
        # With a small model, the GPU waits for Python to launch each kernel. A CUDA graph launches them all at once.
        model.hidden_states = compile_or_eager(model.hidden_states, mode="reduce-overhead")
        return
    # Otherwise compile block by block. That is quick, because all blocks share one compilation, and it lets DDP
    # all-reduce one block's gradients while the next block computes.
    # The embedding stays eager, because its compiled backward pass is not deterministic.
    for block in objective.blocks(model):
        block.forward = compile_or_eager(block.forward, dynamic=objective.lengths_vary)


def set_up(objective: Objective, device: torch.device, precision: str) -> tuple[Any, Optimizer, GradScaler, int]:
    """The model, its optimizer, the loss scaler and the micro-batch size. Every rank starts with the same weights."""
    cfg = objective.cfg
    model = build_model(objective, device, precision)  # a Llama that trains in fp32; sharded if cfg.fsdp
    model.candidates = objective.candidates()  # None, unless cfg.sampled_softmax
    optimizer = Optimizer(model, cfg, model.config.dim, precision)
    # Small gradients underflow in fp16, so the scaler scales the loss up. In other precisions it does nothing.
    scaler = GradScaler(device.type, enabled=precision == "fp16")
    micro_batch_size = choose_micro_batch(objective, device, precision, world_size())
    if should_compile(cfg, device):
        compile_model(model, objective, micro_batch_size, device)
    if world_size() > 1 and not cfg.fsdp:
        # Every rank holds the whole model, and DDP averages their gradients during the backward pass.
        # The only buffer, RoPE's frequencies, never changes, so we turn off syncing. torch 2.13 renamed that option.
        is_renamed = "forward_sync_buffers" in inspect.signature(DDP).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        # After its first step DDP reorders its buckets. With three or more CPU ranks that changes the rounding, so a
        # resume would not be exact. Turning on find_unused_parameters has the side effect of keeping the order.
        options["find_unused_parameters"] = device.type == "cpu" and world_size() > 2
        model = DDP(model, gradient_as_bucket_view=True, **options)
    return model, optimizer, scaler, micro_batch_size


def train_step(
    model: Any, optimizer: Optimizer, scaler: GradScaler, micro_batches: list[Batch], counts: Counts, precision: str
) -> tuple[dict[str, Tensor], Tensor]:
    """One optimizer step. Returns this rank's summed losses and the gradient norm, without waiting for the GPU."""
    device_type, is_ddp = micro_batches[0]["inputs"].device.type, isinstance(model, DDP)
    loss_weights = (model.module if is_ddp else model).loss_weights
    totals: dict[str, Any] = {}
    for batch in micro_batches:
        # Gradients accumulate on each rank, and DDP all-reduces them only in the last backward pass.
        with model.no_sync() if is_ddp and batch is not micro_batches[-1] else nullcontext():
            # Weights stay in fp32. Matmuls run under autocast, in bf16 where the device is fast at it.
            with torch.autocast(device_type, DTYPES[precision], enabled=precision != "fp32"):
                sums = model(**batch)
            # Divide each summed loss by the number of tokens in the whole step, over all micro-batches and ranks, so
            # the gradient does not depend on how the batch is split. (A denoiser's loss may have a count of its own.)
            # Multiply by world_size, because DDP and FSDP average the ranks' gradients and we want their sum.
            loss: Any = 0
            for name, weight in loss_weights.items():
                scale = weight * world_size() / max(counts.get(name, counts["tokens"]), 1)
                loss = loss + sums[name] * as_device_scalar(scale, sums[name])
            scaler.scale(loss).backward()
        totals = {name: totals.get(name, 0) + value.detach() for name, value in sums.items()}
        if device_type == "xla":  # XLA records operations, and runs none until it is told to
            xla.launch()

    scaler.unscale_(optimizer)
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optimizer.cfg.grad_clip or math.inf)
    scaler.step(optimizer)  # in fp16, this skips the update if the gradients overflowed
    scaler.update()
    optimizer.zero_grad()
    if device_type == "xla":
        xla.launch()
    return totals, grad_norm


def train(objective: Objective, checkpointer: Checkpointer, device: torch.device, precision: str) -> int:
    """The training loop. Every rank runs all of it, but only rank 0 prints and writes. Returns the exit status."""
    cfg = objective.cfg
    model, optimizer, scaler, micro_batch_size = set_up(objective, device, precision)
    raw_model = model.module if isinstance(model, DDP) else model
    progress = checkpointer.resume(raw_model, optimizer, scaler, precision)  # from the newest checkpoint, if any
    pacer = Pacer(objective, progress, device)  # with budget_minutes, it adjusts cfg.max_steps to the measured speed
    announce(objective, optimizer, micro_batch_size, device, precision)
    logger = Logger(objective, raw_model, progress, precision)
    batches = training_batches(objective.data, itertools.count(logger.step), micro_batch_size, device)

    def evaluate() -> None:
        with logger.paused():
            row = validation_row(raw_model, objective.data, logger.progress(), micro_batch_size, precision)
            logger.log_validation(row)

    def is_due(step: int, every: int) -> bool:
        return step == cfg.max_steps or (every > 0 and step % every == 0)

    with logger, checkpointer.catch_signals():
        if cfg.init_from and logger.step == 0:  # measure the pretrained model, as a baseline
            evaluate()
        while (step := logger.step + 1) <= cfg.max_steps:
            micro_batches, counts = next(batches)
            # Only dropout uses torch's RNG. Seeding it from the step means that a checkpoint needs no RNG state.
            torch.manual_seed(hash64(cfg.seed, step - 1, rank()).item())
            if raw_model.candidates:
                raw_model.candidates.draw(hash64(cfg.seed, step).item(), device)
            factor = lr_factor(step - 1, cfg)
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor

            sums, grad_norm = train_step(model, optimizer, scaler, micro_batches, counts, precision)

            logger.count_step(counts)
            if cfg.budget_minutes:
                pacer.update(logger)
            should_save, should_stop = checkpointer.poll(step)  # checks the step number, the clock and Ctrl-C
            should_log, should_evaluate = is_due(step, cfg.log_every), is_due(step, cfg.eval_every)
            # read_losses raises an error if the loss is not finite, so a diverged run is never saved.
            # It has to wait for the GPU, so we skip it on most steps.
            if should_log or should_evaluate or should_save or (device.type == "cpu" and world_size() == 1):
                losses = logger.read_losses(sums, counts, scaler)
            if should_log:
                logger.log_training(losses, grad_norm, optimizer, factor)
                if raw_model.config.n_experts:
                    watch_routers(raw_model, logger.recent_rows, cfg)
            if should_evaluate:
                evaluate()
            if should_save or logger.is_best():  # a new lowest validation loss is always saved
                with logger.paused():
                    checkpointer.save(logger.progress() | pacer.progress())
            if should_stop:
                break

    if logger.step < cfg.max_steps:
        return checkpointer.report_stop(logger.step)
    checkpointer.write_final(logger.progress())
    if cfg.sample_tokens and rank() == 0:
        open_sampler(checkpointer.run.final, device)([cfg.sample_prompt], cfg.sample_tokens, temperature=0.7)
    return 0


def start_or_resume(objective: Objective, device: torch.device) -> int:
    """Lock out_dir, choose the precision, and train unless the run is already finished."""
    with Checkpointer(objective) as checkpointer:
        if checkpointer.is_finished:
            return 0
        cfg, dim = objective.cfg, objective.model_config.dim
        precision = on_rank0(lambda: choose_precision(cfg, device, dim, checkpointer.run.newest_state()))
        fit_in_memory(objective, device, precision, world_size())
        with training_backends(device, precision, dim, objective.lengths_vary):
            return train(objective, checkpointer, device, precision)


def main(argv: list[str]) -> int:
    cfg = load_config(argv, __doc__)
    if cfg.dry_run:
        dry_run(cfg)
        return 0
    with join_ranks(cfg) as device:  # under torchrun, this calls init_process_group
        cfg = on_rank0(lambda: prepare_data(cfg, argv, device))
        if cfg.plans:  # budget_minutes or params was given, so the planner chooses the keys that were left out
            cfg = on_rank0(lambda: plan_run(cfg, device))
        objective = objective_for(cfg)  # next-token prediction, chat or denoising
        if cfg.epochs:
            cfg.max_steps = objective.data.steps_for(cfg.epochs)
        if cfg.show:
            show_rows(objective)
            return 0
        return start_or_resume(objective, device)


if __name__ == "__main__":
    run_script(lambda argv: use_all_gpus(load_config(argv), __file__), exit_after=False)
    run_script(main)
