"""Train a language model. Missing data is prepared first, and running the same command again resumes the run.

python train.py configs/quickstart.py                          a laptop, five minutes
python train.py configs/spark_v4.py                            every GPU of a machine, through torchrun
torchrun train.py configs/spark_v4.py                          one GPU
python train.py configs/spark_v4.py --device=xla               every chip of a TPU
python train.py --corpus=books/ --budget_minutes=20            your own text; the model is sized to fit the time
"""

from config import Request, load_config, read_command_line

if __name__ == "__main__":  # answer --help and mistyped keys before the slow import of torch
    request = read_command_line(__doc__)

import math
import time
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel as DDP

from model import Llama
from nanospark.devices.device import DTYPES, choose_precision, compile_or_eager, launch_if_lazy, training_backends
from nanospark.devices.distributed import join_ranks, on_rank0, run_on_all_gpus, shard, with_ddp, world_size
from nanospark.devices.graphs import GraphedStep, own_stream, uses_graphs
from nanospark.model_files.meta_init import weights_on_meta
from nanospark.objectives.causal import Objective, adapt_capacity, allocate, batches_from, blocks_of
from nanospark.training.checkpointer import Checkpointer
from nanospark.training.eval_tasks import score_and_sample
from nanospark.training.logger import Logger
from nanospark.training.progress import Clock, command_start
from nanospark.training.resolve import resolved_objective
from nanospark.training.summary import announce, dry_run, print_sample, show_rows
from nanospark.training.validate import validation_row
from optim import Optimizer, as_device_scalar, lr_factor, warm_up_again


def build_model(objective: Objective, device: torch.device, precision: str) -> Llama:
    """We build on the meta device, then shard, then allocate, so that under FSDP no GPU holds the whole model."""
    cfg = objective.cfg
    with weights_on_meta():
        model: Llama = objective.model_class(objective.model_config)  # Llama itself; chat, for one, has a subclass
        objective.adapt(model)  # dropout, LoRA and the experts' losses
    is_dense_pretraining = cfg.objective == "causal" and not (cfg.init_from or cfg.n_experts)
    if cfg.bf16_residual and is_dense_pretraining and device.type == "cuda" and precision == "bf16":
        model.residual_dtype = torch.bfloat16  # less memory traffic, at the same loss
    if cfg.fsdp:
        shard(model, blocks_of(model), device, precision)
    allocate(model, device, precision)
    objective.init_weights(model)  # every rank gets the same: `initial_weights` in model.py, or those of init_from
    return model


def compile_model(model: Any, objective: Objective, device: torch.device) -> None:
    """Compile in place. We compile methods, not modules, so that parameter names get no `_orig_mod.` prefix."""
    options = {"online_softmax": False} if device.type == "cuda" else None  # two passes over the logits are faster
    model.loss = compile_or_eager(model.loss, dynamic=objective.n_targets_vary, options=options)
    if hasattr(model, "validation_loss"):  # an encoder-decoder has none
        model.validation_loss = compile_or_eager(model.validation_loss, dynamic=objective.n_targets_vary)
    # Block by block is quick, because all blocks share one compilation, and it lets DDP all-reduce one block's
    # gradients while the next block computes. The embedding stays eager: compiled, its gradient is not deterministic.
    for block in blocks_of(model):
        block.forward = compile_or_eager(block.forward, dynamic=objective.lengths_vary)
    if device.type == "cuda" and isinstance(model, Llama):
        model.norm.forward = compile_or_eager(model.norm.forward, dynamic=objective.lengths_vary)  # type: ignore[method-assign]


def train_step(
    model: Any, optimizer: Optimizer, scaler: GradScaler, precision: str, micro_batches: list[Any], counts: Any
) -> tuple[dict[str, Tensor], Tensor]:
    """One optimizer step. Returns this rank's summed losses and the gradient norm, without waiting for the GPU."""
    device, is_ddp = micro_batches[0]["inputs"].device, isinstance(model, DDP)
    loss_weights = (model.module if is_ddp else model).loss_weights
    totals: dict[str, Any] = {}
    for batch in micro_batches:
        # Gradients accumulate on each rank, and DDP all-reduces them only in the last backward pass.
        with model.no_sync() if is_ddp and batch is not micro_batches[-1] else nullcontext():
            # Weights stay in fp32. Matmuls run under autocast, in bf16 where the device is fast at it.
            with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
                sums = model(**batch)
            # Divide each summed loss by the number of tokens in the whole step, over all micro-batches and ranks, so
            # the gradient does not depend on how the batch is split. (A denoiser's loss may have a count of its own.)
            # Multiply by world_size, because DDP and FSDP average the ranks' gradients and we want their sum.
            loss: Any = 0
            for name, weight in loss_weights.items():
                scale = weight * world_size() / counts.get(name, counts["tokens"])
                loss = loss + sums[name] * as_device_scalar(scale, sums[name])
            scaler.scale(loss).backward()
        totals = {name: totals.get(name, 0) + value.detach() for name, value in sums.items()}
        launch_if_lazy(device)

    scaler.unscale_(optimizer)
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optimizer.cfg.grad_clip or math.inf)
    scaler.step(optimizer)  # in fp16, this skips the update if the gradients overflowed
    scaler.update()
    optimizer.zero_grad()
    launch_if_lazy(device)
    return totals, grad_norm


def train(
    objective: Objective, checkpointer: Checkpointer, device: torch.device, precision: str, started: float
) -> int:
    """The training loop. Every rank runs all of it, but only rank 0 prints and writes. Returns the exit status."""
    cfg, model = objective.cfg, build_model(objective, device, precision)
    optimizer = Optimizer(model, cfg, model.config.dim, precision)
    # Small gradients underflow in fp16, so the scaler scales the loss up. In other precisions it does nothing.
    scaler = GradScaler(device.type, enabled=precision == "fp16")
    if cfg.compile:
        compile_model(model, objective, device)
    # With DDP every rank holds the whole model, and their gradients are averaged during the backward pass.
    wrapped = with_ddp(model, device) if world_size() > 1 and not cfg.fsdp else model
    run_step: Any = partial(train_step, wrapped, optimizer, scaler, precision)
    if is_graphed := uses_graphs(cfg, device):  # record the step's kernels once, and replay them without Python
        run_step = GraphedStep(run_step, model, optimizer, scaler, device)

    progress = checkpointer.resume(model, optimizer, scaler, precision)  # from the newest checkpoint, or from step 0
    batches = batches_from(progress.step, objective, device)
    announce(objective, optimizer, device, precision)
    clock, logger = Clock(objective, progress, device, started), Logger(objective, model, progress, precision)

    def evaluate() -> float:
        if is_graphed:
            run_step.make_room()
        with clock.paused("evaluation"):
            return logger.log_validation(validation_row(objective, model, progress, precision))

    def score_tasks_and_sample() -> None:
        should_sample = cfg.sample_tokens > 0 and progress.done < 1  # the last sample comes from final/
        if cfg.eval_tasks or should_sample:
            with clock.paused("tasks"):
                logger.log_tasks(score_and_sample(checkpointer, precision, should_sample))

    def is_due(every: int) -> bool:
        return progress.done == 1 or (every > 0 and progress.step % every == 0)

    with clock, logger, closing(run_step) if is_graphed else nullcontext():
        if cfg.init_from and progress.step == 0:  # measure the pretrained model, as a baseline
            evaluate()
        if progress.step == 0:  # this also tells a budget how long it takes
            score_tasks_and_sample()
        while progress.done < 1:
            micro_batches, counts = next(batches)
            factor = lr_factor(progress.done, cfg) * warm_up_again(progress.step, progress.extended_at, cfg)
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor

            sums, grad_norm = run_step(micro_batches, {name: max(count, 1) for name, count in counts.items()})

            progress.step, progress.val_loss = progress.step + 1, None
            progress.tokens += int(counts["tokens"])
            clock.tick()  # sets progress.done: steps over max_steps, or the share of the time budget
            logger.show_step()
            stop_reason = clock.stop_reason or ("stop_at_step" if progress.step == cfg.stop_at_step else "")
            should_save = stop_reason or clock.save_is_due or is_due(cfg.save_every) or is_due(cfg.keep_every)
            should_log, should_evaluate = is_due(cfg.log_every), is_due(cfg.eval_every)
            # read_losses raises an error if the loss is not finite, so a diverged run is never saved.
            # It has to wait for the GPU, so we skip it on most steps.
            if should_log or should_evaluate or should_save or (device.type == "cpu" and world_size() == 1):
                losses = logger.read_losses(sums, counts, scaler)
            if should_log:
                clock.count_seconds()
                logger.log_training(losses, grad_norm, optimizer, factor)
                if cfg.adaptive_capacity and model.config.n_experts:
                    adapt_capacity(model, logger.recent_rows[-1], cfg)
            if should_evaluate:
                progress.val_loss = evaluate()
                progress.best_val_loss = min(progress.val_loss, progress.best_val_loss or math.inf)
            if should_save or progress.is_best:
                with clock.paused("save"):
                    checkpointer.save(progress)
            if should_evaluate and progress.done < 1 and not stop_reason:  # after saving, in case it runs out of memory
                score_tasks_and_sample()
            if stop_reason and progress.done < 1:
                logger.report_stop(stop_reason)
                return clock.exit_status
        score_tasks_and_sample()

    checkpointer.write_final(progress)
    print_sample(cfg, device)
    return 0


def start_or_resume(objective: Objective, device: torch.device, started: float) -> int:
    """Lock out_dir, choose the precision, and train unless the run is already finished."""
    with Checkpointer(objective) as checkpointer:
        if checkpointer.is_finished:
            return 0
        cfg, dim = objective.cfg, objective.model_config.dim
        precision = on_rank0(lambda: choose_precision(cfg, device, dim, checkpointer.run.newest_state()))
        with (
            training_backends(device, precision, dim, objective.lengths_vary),
            own_stream(device, uses_graphs(cfg, device)),
        ):
            return train(objective, checkpointer, device, precision, started)


def run(request: Request, argv: list[str], started: float) -> int:
    if request.dry_run:
        dry_run(request)
        return 0
    with join_ranks(request) as device:  # under torchrun, this calls init_process_group
        # Choose the folders, prepare the data and plan the run. From here on, objective.cfg never changes.
        objective = resolved_objective(request, argv, device)  # next-token prediction, chat or denoising
        if request.show:
            show_rows(objective)
            return 0
        return start_or_resume(objective, device, started)


def main(argv: list[str]) -> int:
    return run(load_config(argv, __doc__), argv, time.monotonic())


if __name__ == "__main__":
    run_on_all_gpus(lambda argv: run(request, argv, command_start()), request, __file__)
