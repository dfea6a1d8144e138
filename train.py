"""Train a language model. Missing data is prepared first, and the same command resumes a run.

python train.py configs/quickstart.py                          a laptop, five minutes
torchrun train.py configs/spark_v4.py                          one GPU
torchrun --nproc_per_node=gpu train.py configs/spark_v4.py     every GPU of a machine
python train.py configs/spark_v4.py --corpus=books/ --data_dir=data/books --out_dir=out/books
"""

from config import Config, load_config
from errors import run_script

if __name__ == "__main__":  # --help and a mistyped key answer before torch's slow import
    run_script(lambda argv: load_config(argv, __doc__), exit_after=False)

import math

import numpy as np
import torch

from assemble import build_objective, compile_in_place, gradient_sync, replicate
from budget import choose_micro_batch, flops_per_token
from cadence import Cadence
from checkpoint import Progress, TrainingState, check_loss_scale, newest_state
from data import Dataset
from feed import add_sums, feed
from metrics import Monitor
from objectives import Sums
from optim import Optimizer
from router_watch import RouterWatch
from run_folder import RunFolder, prepare_data
from runtime import Runtime
from samplers import open_sampler
from summary import announce, dry_run
from validate import validate


def train(cfg: Config, data: Dataset, run: RunFolder, runtime: Runtime) -> int:
    route = runtime.take_route(cfg, run.identity["dim"], runtime.on_leader(lambda: newest_state(run.path)))
    # The objective holds the model, and turns a batch into summed losses.
    objective = build_objective(cfg, data.tokenizer, runtime)
    optimizer = Optimizer(objective.model, cfg, route)
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
    progress = Progress()
    state = TrainingState(objective.model, data.tokenizer, optimizer, scaler, progress)
    run.resume(state)
    routers = RouterWatch(objective.model, cfg, progress)

    micro_batch_size = choose_micro_batch(objective, runtime.device, runtime.precision, runtime.world_size)
    announce(objective, data, micro_batch_size, runtime)
    compile_in_place(objective, cfg, micro_batch_size, runtime)
    replica = replicate(objective, runtime)

    # A step always reads the same samples, however they are divided among ranks and micro-batches.
    samples = (step * cfg.batch_size + np.arange(cfg.batch_size) for step in range(progress.step, cfg.max_steps))

    with Cadence(cfg, runtime) as cadence, Monitor(cfg, progress, flops_per_token(objective), runtime) as monitor:
        for micro_batches, counts in feed(data.read, samples, micro_batch_size, objective, runtime):
            runtime.reseed(cfg.seed, progress.step)
            # Forward and backward. Nothing here reads a value from the device, so the host runs ahead of it.
            totals: Sums = {}
            for batch in micro_batches:
                with gradient_sync(replica, enabled=batch is micro_batches[-1]):
                    with runtime.autocast():
                        sums = replica(batch)
                    # `counts` covers every rank already, so undo DDP's division by their number.
                    loss = objective.weighted_mean(sums, counts) * runtime.world_size
                    scaler.scale(loss).backward()
                add_sums(totals, sums)

            # Update. In fp16 the scaler skips a step whose gradients overflowed, and lowers its scale.
            lr = optimizer.follow_schedule(progress.step)
            scaler.unscale_(optimizer)
            grad_norm = torch.nn.utils.clip_grad_norm_(objective.parameters(), cfg.grad_clip or math.inf)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            progress.advance(counts["tokens"])

            # Log, evaluate, save, stop.
            due = cadence.after(progress.step)
            row = monitor.step_done(totals, counts, lr, grad_norm, log=due.log, check=due.save or due.evaluate)
            routers.see(row)
            if due.log or due.save or due.evaluate:
                check_loss_scale(scaler, progress.step)
            if due.evaluate:
                with monitor.paused():
                    max_tokens = None if progress.step == cfg.max_steps else cfg.eval_tokens
                    monitor.evaluated(validate(objective, data, micro_batch_size, runtime, max_tokens))
            if due.save or progress.is_best:
                with monitor.paused():
                    monitor.flush()
                    run.save(state)
                    cadence.saved()
            if due.stop:
                break

    if progress.step < cfg.max_steps:
        cadence.say_how_to_go_on(progress.step)
        return cadence.exit_status
    run.write_final(state)
    if cfg.sample_tokens and runtime.is_leader:
        open_sampler(run.final, runtime.device)([cfg.sample_prompt], cfg.sample_tokens, temperature=0.7)
    return 0


def main(argv: list[str]) -> int:
    cfg = load_config(argv, __doc__)
    if cfg.dry_run:
        dry_run(cfg)
        return 0
    with Runtime(cfg) as runtime:
        prepare_data(cfg, argv, runtime)
        data = Dataset(cfg)
        with RunFolder(cfg, data, runtime) as run:
            return 0 if run.is_finished() else train(cfg, data, run, runtime)


if __name__ == "__main__":
    run_script(main)
