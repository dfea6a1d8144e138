"""Train a language model. Missing data is prepared first, and the same command resumes a run.

python train.py configs/quickstart.py                          a laptop, five minutes
torchrun train.py configs/spark_v4.py                          one GPU
torchrun --nproc_per_node=gpu train.py configs/spark_v4.py     every GPU of a machine
python train.py configs/spark_v4.py --device=xla               every chip of a TPU
python train.py --corpus=books/ --budget_minutes=20            your own text, and a plan for that time
"""

from common.errors import run_script, say
from config import Config, load_config

if __name__ == "__main__":  # --help and a mistyped key answer before torch's slow import
    run_script(lambda argv: load_config(argv, __doc__), exit_after=False)

import inspect
import math
import os
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from common.shuffle import hash64
from data import Dataset
from model import Objective, Sums
from optim import Optimizer
from runtime.compiler import compiles, or_eager, replays_cuda_graphs
from runtime.device import DTYPES, choose_device
from runtime.ranks import Runtime
from training.assemble import build_objective, modules_of
from training.budget import choose_micro_batch, flops_per_token
from training.checkpoint import Progress, TrainingState, check_loss_scale
from training.feed import add_sums, feed
from training.interruptions import Interruptions
from training.metrics import Monitor
from training.plan import planned
from training.router_watch import RouterWatch
from training.run_folder import RunFolder, prepare_data
from training.show import show_rows
from training.summary import announce, dry_run
from training.validate import evaluation_at


def join_ranks(cfg: Config) -> Runtime:
    """torchrun starts one process for each GPU, and tells it its rank. Without torchrun, this is rank 0 of 1."""
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = choose_device(cfg.device, int(os.environ.get("LOCAL_RANK", 0)))
    needs_group = (world_size > 1 or cfg.fsdp) and device.type != "xla" and not dist.is_initialized()
    if needs_group:
        start_process_group(rank, world_size, device, timedelta(minutes=cfg.timeout_minutes))
    return Runtime(cfg, rank, world_size, device, owns_group=needs_group)


def start_process_group(rank: int, world_size: int, device: torch.device, timeout: timedelta) -> None:
    store = dist.HashStore() if world_size == 1 else next(dist.rendezvous("env://", timeout=timeout))[0]
    # torchrun keeps its store across restarts, and with it the addresses of the dead ranks.
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


def compile_in_place(objective: Objective, cfg: Config, micro_batch_size: int, runtime: Runtime) -> None:
    """Only `forward` is replaced, so no parameter's name gains a prefix."""
    if not compiles(cfg, runtime.device):
        return
    if replays_cuda_graphs(cfg, objective.model.shape, micro_batch_size, runtime.device, runtime.world_size):
        # A small pass on one GPU waits for Python, so all of it is recorded once and then replayed.
        vars(objective)["forward"] = or_eager(torch.compile(objective.forward, mode="reduce-overhead"))
        return
    # The blocks share one compilation, and DDP reduces a block's gradients while the next one computes.
    # The embedding stays eager: compiled, its backward adds in no fixed order, and a resume would not be exact.
    for module in modules_of(objective, *objective.compiled_modules):
        module.forward = or_eager(torch.compile(module.forward, dynamic=cfg.lengths_vary))


def wrap_in_ddp(objective: Objective, runtime: Runtime) -> nn.Module:
    """Every rank holds the whole model, and DDP averages their gradients during the backward pass."""
    if runtime.world_size == 1 or runtime.fsdp:  # FSDP has sharded it instead, and does its own averaging
        return objective
    renamed = "forward_sync_buffers" in inspect.signature(DDP).parameters  # in torch 2.13
    constant_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    # DDP otherwise reorders its buckets after its first step, and with them the sums of three or more ranks.
    fixed_order = runtime.device.type == "cpu" and runtime.world_size > 2
    return DDP(objective, gradient_as_bucket_view=True, find_unused_parameters=fixed_order, **constant_buffers)


def make_ready(objective: Objective, cfg: Config, micro_batch_size: int, runtime: Runtime) -> nn.Module:
    compile_in_place(objective, cfg, micro_batch_size, runtime)
    return wrap_in_ddp(objective, runtime)


def lr_factor(step: int, cfg: Config) -> float:
    """The share of the peak rate for the update that follows `step` finished ones."""
    if cfg.schedule == "cosine":  # as transformers has it, down to a first update of size zero
        if step < cfg.warmup:
            return step / cfg.warmup
        return 0.5 * (1 + math.cos(math.pi * (step - cfg.warmup) / max(1, cfg.max_steps - cfg.warmup)))
    cooldown = max(1, cfg.cooldown_fraction * cfg.max_steps)
    return min(1.0, (step + 1) / max(1, cfg.warmup), (cfg.max_steps - step) / cooldown)  # warm up, hold, cool down


def train(cfg: Config, data: Dataset, run: RunFolder, runtime: Runtime) -> int:
    # Weights are fp32. Products run in the route's precision: the device's fastest, or that of the run so far.
    route = runtime.take_route(cfg, run.shape.dim, run.newest_state())
    autocast = torch.autocast(runtime.device.type, DTYPES[route.precision], enabled=route.precision != "fp32")
    # fp16 would round small gradients to zero, so the scaler multiplies the loss and later divides them again.
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=route.precision == "fp16")

    # The objective holds the model, and turns a batch into summed losses. Every rank starts with the same weights.
    objective = build_objective(cfg, data.tokenizer, runtime)
    optimizer = Optimizer(objective.model, cfg, route)
    progress = Progress()
    state = TrainingState(objective.model, run.tokenizer, optimizer, scaler, progress)
    run.resume(state)  # from the newest checkpoint, if there is one
    routers = RouterWatch(objective.model, cfg, progress)  # for a mixture of experts

    micro_batch_size = choose_micro_batch(objective, runtime.device, route.precision, runtime.world_size)
    announce(objective, data, micro_batch_size, runtime)
    say("rates: " + ", ".join(f"{kind} {rate:g}" for kind, rate in optimizer.rates("peak_lr").items()))
    wrapped = make_ready(objective, cfg, micro_batch_size, runtime)
    no_sync = wrapped.no_sync if isinstance(wrapped, DDP) else nullcontext

    # Step s reads samples s x batch_size and on, however many ranks there are. `feed` deals them out: rank r takes
    # every world_size-th from the r-th, in micro-batches. `counts` has the scored tokens of all ranks together.
    samples = (step * cfg.batch_size + np.arange(cfg.batch_size) for step in range(progress.step, cfg.max_steps))
    batches = feed(data.read, samples, micro_batch_size, objective, runtime)

    monitor = Monitor(cfg, progress, flops_per_token(objective), runtime)
    evaluate_now = partial(evaluation_at, progress, objective, data, micro_batch_size, runtime)
    with Interruptions(cfg, runtime) as interruptions, monitor:
        if cfg.init_from and progress.step == 0:  # to say at the end what was gained, and what lost
            with monitor.paused():
                monitor.evaluated(evaluate_now())
        for micro_batches, counts in batches:
            # The RNG, which only dropout uses, follows from the step, so a checkpoint needs no RNG state.
            torch.manual_seed(hash64(cfg.seed, progress.step, runtime.rank).item())

            # Forward and backward. Nothing here reads a value from the device, so the host runs ahead of it.
            totals: Sums = {}
            for batch in micro_batches:
                # Gradients accumulate on each rank, and DDP exchanges them only in the last backward pass.
                with nullcontext() if batch is micro_batches[-1] else no_sync():
                    with autocast:
                        sums = wrapped(batch)
                    # The mean over the whole step. `counts` covers every rank, so undo DDP's division by their number.
                    loss = objective.weighted_mean(sums, counts) * runtime.world_size
                    scaler.scale(loss).backward()
                add_sums(totals, sums)
                runtime.launch()  # XLA runs nothing until it is told to

            # Update, alike on every rank. In fp16 the scaler skips a step that overflowed, and lowers its scale.
            factor = lr_factor(progress.step, cfg)
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor
            scaler.unscale_(optimizer)
            grad_norm = torch.nn.utils.clip_grad_norm_(objective.parameters(), cfg.grad_clip or math.inf)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            runtime.launch()
            progress.advance(counts["tokens"])

            # Log, evaluate, save, stop. All ranks take part in each, and only rank 0 prints and writes.
            step, last = progress.step, progress.step == cfg.max_steps
            save_by_clock, stop = interruptions.poll(step)  # a signal, or the clock, on any rank
            log = last or step % cfg.log_every == 0
            evaluate = last or (cfg.eval_every > 0 and step % cfg.eval_every == 0)
            save = last or (cfg.save_every > 0 and step % cfg.save_every == 0) or save_by_clock or stop
            save = save or (cfg.keep_every > 0 and step % cfg.keep_every == 0)

            # These wait for the device, and end a run that has diverged before it can be saved.
            lr = cfg.lr * optimizer.lr_scale * factor
            routers.see(monitor.step_done(totals, counts, lr, grad_norm, log, save or evaluate, optimizer.rates()))
            if log or evaluate or save:
                check_loss_scale(scaler, step)
            if evaluate:  # even before a stop: no later run would make up for it
                with monitor.paused():
                    monitor.evaluated(evaluate_now())
            if save or progress.is_best:
                with monitor.paused():
                    monitor.flush()
                    run.save(state)
                    interruptions.saved()
            if stop:
                break

    if progress.step < cfg.max_steps:
        interruptions.say_how_to_go_on(progress.step)
        return interruptions.exit_status
    run.write_final(state)
    if cfg.sample_tokens and runtime.rank == 0:
        from generate import open_sampler

        open_sampler(run.final, runtime.device)([cfg.sample_prompt], cfg.sample_tokens, temperature=0.7)
    return 0


def main(argv: list[str]) -> int:
    cfg = load_config(argv, __doc__)
    if cfg.dry_run:
        dry_run(cfg)
        return 0
    with join_ranks(cfg) as runtime:
        prepare_data(cfg, argv, runtime)  # on rank 0, while the others wait
        if cfg.plans:  # from budget_minutes or params: every key that was not given
            cfg = planned(cfg, runtime, make_ready)
        data = Dataset(cfg)
        if cfg.epochs:
            cfg.max_steps = data.steps_for(cfg.epochs)
        if cfg.show:
            show_rows(cfg, data)
            return 0
        with RunFolder(cfg, data, runtime) as run:
            return 0 if run.is_finished() else train(cfg, data, run, runtime)


if __name__ == "__main__":
    run_script(main)
