"""Train a language model. Missing data is prepared first, and running the same command again resumes the run.

python train.py configs/quickstart.py                          a laptop, five minutes
python train.py configs/spark_v4.py                            every GPU of a machine, through torchrun
torchrun train.py configs/spark_v4.py                          one GPU
python train.py configs/spark_v4.py --device=xla               every chip of a TPU
python train.py --corpus=books/ --budget_minutes=20            your own text; the model is sized to fit the time
"""

from config import Config, Given, read_command_line, read_given

if __name__ == "__main__":  # answer --help and mistyped keys before the slow import of torch
    given = read_command_line(__doc__)

import math
import time
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel as DDP

from data import Dataset, training_batches, with_noise
from model import Llama
from nanospark.common.errors import diverged
from nanospark.common.shuffle import hash64
from nanospark.devices.device import DTYPES, compile_or_eager, launch_if_lazy, training_backends
from nanospark.devices.distributed import (
    join_ranks,
    means_over_ranks,
    rank,
    run_on_all_gpus,
    shard,
    with_ddp,
    world_size,
)
from nanospark.devices.graphs import BrokenCapture, GraphedStep, own_stream
from nanospark.model_files.weights import materialize
from nanospark.objectives.causal import Objective, adapt_capacity, blocks_of, n_skipped_logits
from nanospark.objectives.choose import objective_for
from nanospark.training.clock import Clock, command_start
from nanospark.training.logger import Logger, step_statistics
from nanospark.training.resolve import resolve
from nanospark.training.run_folder import RunFolder
from nanospark.training.summary import announce
from nanospark.training.validate import comparable_loss, evaluate, print_final_sample, score_and_sample
from optim import Optimizer, as_device_scalar, lr_factor, warm_up_again


def build_model(cfg: Config, objective: Objective, device: torch.device) -> Any:
    """We build on the meta device, then shard, then allocate, so that under FSDP no GPU holds the whole model."""
    model = objective.model(cfg, cfg.model_config)  # the Llama of model.py, on the meta device: it has no memory yet
    suits_bf16 = objective.allows_bf16_residual and not (cfg.init_from or cfg.n_experts)  # a new, dense Llama
    if cfg.bf16_residual and suits_bf16 and device.type == "cuda" and cfg.precision == "bf16":
        model.residual_dtype = torch.bfloat16  # less memory traffic; in three seeds, the loss moved by under 0.01
    if cfg.fsdp:
        shard(model, blocks_of(model), device, cfg.precision)
    if cfg.lora_rank:
        from lora import store_frozen_as

        store_frozen_as(model, DTYPES[cfg.precision])
    materialize(model, device)  # allocates the weights
    objective.init_weights(cfg, model)  # every rank gets the same: `initial_weights` in model.py, or those of init_from
    return model


def compile_model(model: Any, data: Dataset, device: torch.device) -> None:
    """Compile in place. We compile methods, not modules, so that parameter names get no `_orig_mod.` prefix."""
    options = {"online_softmax": False} if device.type == "cuda" else None  # two passes over the logits are faster
    model.loss = compile_or_eager(model.loss, dynamic=data.n_targets_vary, options=options)
    if hasattr(model, "validation_loss"):  # an encoder-decoder has none
        model.validation_loss = compile_or_eager(model.validation_loss, dynamic=data.n_targets_vary)
    # Block by block is quick, because all blocks share one compilation, and it lets DDP all-reduce one block's
    # gradients while the next block computes. The embedding stays eager: compiled, its gradient is not deterministic.
    for block in blocks_of(model):
        block.forward = compile_or_eager(block.forward, dynamic=data.lengths_vary)
    if device.type == "cuda" and isinstance(model, Llama):
        model.norm.forward = compile_or_eager(model.norm.forward, dynamic=data.lengths_vary)  # type: ignore[method-assign]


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
        launch_if_lazy(device)  # only XLA needs this

    scaler.unscale_(optimizer)
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optimizer.cfg.grad_clip or math.inf)
    scaler.step(optimizer)  # in fp16, this skips the update if the gradients overflowed
    scaler.update()
    optimizer.zero_grad()
    launch_if_lazy(device)
    return totals, grad_norm


def check_finite(losses: dict[str, Any], scaler: GradScaler, step: int) -> None:
    """Stop a run that has diverged, before it is saved."""
    for name, loss in losses.items():
        if name.endswith("loss") and not math.isfinite(loss or 0):
            raise diverged(f"the {name}", step)
    if scaler.get_scale() < 1:  # fp16's scaler halves the scale at each overflow, and that did not help
        raise diverged("the gradient, at any loss scale,", step)


def train(
    cfg: Config, objective: Objective, data: Dataset, run: RunFolder, device: torch.device, started: float
) -> int:
    """The training loop. Every rank runs all of it, but only rank 0 prints and writes. Returns the exit status."""
    model = build_model(cfg, objective, device)
    optimizer = Optimizer(model, cfg, model.config.dim)
    # Small gradients underflow in fp16, so the scaler scales the loss up. In other precisions it does nothing.
    scaler = GradScaler(device.type, enabled=cfg.precision == "fp16")
    # What a checkpoint stores. To store more, add a dict of tensors, or any object that has a flat state_dict.
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}
    # `progress` counts steps and tokens. Only the loop below changes it; everything else just reads it.
    progress = run.resume(state)  # loads the newest checkpoint, if there is one
    announce(cfg, model, optimizer, data, device)

    if cfg.compile:
        compile_model(model, data, device)
    # With DDP every rank holds the whole model, and their gradients are averaged during the backward pass.
    ddp = with_ddp(model, device) if world_size() > 1 and not cfg.fsdp else model
    plain_step = partial(train_step, ddp, optimizer, scaler, cfg.precision)
    # A CUDA graph records the step's kernels once, and replays them without Python.
    run_step = GraphedStep(plain_step, model, optimizer, scaler, progress.step, enabled=bool(cfg.cuda_graphs))

    # Random windows of train.bin, and their next tokens.
    batches = training_batches(data, progress.step, device, run_step.is_on)
    if n_skipped_logits(cfg, model.config) > 0:  # only with sampled_softmax
        from nanospark.objectives.sampled_softmax import with_candidates

        batches = with_candidates(batches, data, progress.step, device)

    with Clock(cfg, progress, device, started) as clock, Logger(cfg, data, progress.step) as log, closing(run_step):
        if progress.step == 0 and cfg.init_from:  # measure the pretrained model, as a baseline
            with clock.paused("evaluation"):
                log.validation(0, evaluate(model, data, progress))
        if progress.step == 0:
            with clock.paused("tasks"):  # benchmarks such as PIQA, and a sample; only with eval_tasks or sample_tokens
                log.tasks(0, score_and_sample(model, run))

        while progress.done < 1:  # the share of the run that is done, from 0 to 1
            lr_share = lr_factor(progress.done, cfg)
            if progress.extended_at:  # a finished run was given more steps
                lr_share *= warm_up_again(progress.step, progress.extended_at, cfg)
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_share

            micro_batches, counts = next(batches)  # counts["tokens"] is the step's tokens, over all ranks
            # Only dropout and noise use torch's RNG. It is seeded from the step, so a checkpoint needs no RNG state.
            torch.manual_seed(hash64(cfg.seed, progress.step, rank()).item())
            if cfg.input_noise:
                micro_batches = [with_noise(each, cfg.input_noise, data.tokenizer.vocab_size) for each in micro_batches]
            nonzero_counts = {name: max(count, 1) for name, count in counts.items()}  # the step divides by them
            try:
                sums, grad_norm = run_step(micro_batches, nonzero_counts)
            except BrokenCapture:  # CUDA can't go on in this process, but the weights are still right
                progress.times = clock.times()
                run.save(state, progress)
                raise

            progress.step += 1
            progress.tokens += int(counts["tokens"])
            progress.done = clock.share_done(progress.step)  # of max_steps, or of the time budget
            progress.val_loss = None  # these weights have not been evaluated yet
            log.show_progress(progress)
            due = clock.whats_due(progress)  # the same on every rank

            if due.read_losses:  # this waits for the GPU, so we do it only to log, evaluate or save
                with torch.profiler.record_function("logging"):
                    losses = means_over_ranks(sums, counts)
                check_finite(losses, scaler, progress.step)
            if due.log:
                speed = clock.speed(progress.tokens)
                log.training(progress, losses | speed | step_statistics(model, optimizer, lr_share, grad_norm))
            if due.evaluate or due.save:
                run_step.check_and_make_room()  # compares a CUDA graph with a plain step; frees it if memory is short
            if due.log and cfg.adaptive_capacity and model.config.n_experts:
                adapt_capacity(model, losses, progress.step, cfg)
            if due.evaluate:
                with clock.paused("evaluation"):
                    scores = evaluate(model, data, progress)
                log.validation(progress.step, scores)
                progress.val_loss = comparable_loss(scores)
                progress.best_val_loss = min(progress.val_loss, progress.best_val_loss or math.inf)
            if due.save or progress.is_best:  # is_best: this step has the lowest validation loss so far
                with clock.paused("save"):
                    progress.times = clock.times()
                    run.save(state, progress)
            if due.tasks:  # at each evaluation but the last; after saving, in case it runs out of memory
                with clock.paused("tasks"):
                    log.tasks(progress.step, score_and_sample(model, run))
            if due.stop:  # by Ctrl-C, another signal, max_minutes or stop_at_step
                log.stopped(progress.step, due.stop)
                return due.exit_status

        # The last sample comes from final/, below.
        log.tasks(progress.step, score_and_sample(model, run, should_sample=False))

    run.write_final(model, progress)  # out_dir/final, which Hugging Face loads
    print_final_sample(cfg, device)
    return 0


def start_or_resume(cfg: Config, device: torch.device, started: float) -> int:
    """Open the data, lock out_dir, and train unless the run in it is already finished."""
    objective = objective_for(cfg)  # next-token prediction, chat or denoising
    data = objective.dataset(cfg)
    with RunFolder(cfg, objective, data, device) as run:
        if run.is_finished:
            return 0
        with training_backends(cfg, device, data.lengths_vary), own_stream(device, bool(cfg.cuda_graphs)):
            return train(cfg, objective, data, run, device, started)


def run_command(given: Given, started: float) -> int:
    """`given` has the keys of the config file and the flags. A time budget counts from `started`."""
    if given.get("dry_run"):
        from nanospark.training.dry_run import print_estimates

        print_estimates(resolve(given))
        return 0
    with join_ranks(Config(**given)) as device:  # under torchrun, this calls init_process_group
        # Choose the folders, run prepare.py if the data is missing, and plan the run. After this, cfg never changes.
        cfg = resolve(given)
        if cfg.show:
            from nanospark.training.show_rows import show_rows

            show_rows(objective_for(cfg).dataset(cfg))
            return 0
        return start_or_resume(cfg, device, started)


def main(argv: list[str]) -> int:
    """For calling from Python."""
    return run_command(read_given(argv, __doc__), time.monotonic())


if __name__ == "__main__":  # on a machine with several GPUs, plain `python train.py` restarts itself under torchrun
    run_on_all_gpus(lambda _: run_command(given, command_start()), Config(**given), __file__)
