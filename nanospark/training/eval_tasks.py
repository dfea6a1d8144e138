"""At each evaluation, score eval_tasks and print a sample. Every rank calls this, and rank 0 does the work."""

import functools
import io
import shutil
from contextlib import redirect_stdout
from typing import Any

import torch

from generate import load, sampler_of
from nanospark.common.errors import say
from nanospark.common.settings import OneOrMore
from nanospark.common.storage import draft_of
from nanospark.devices import xla
from nanospark.devices.device import DTYPES, inference_dtype
from nanospark.devices.distributed import on_rank0
from nanospark.training.checkpointer import Checkpointer


@functools.cache
def open_tasks(sources: OneOrMore, limit: int, objective: str) -> list[Any]:
    if not sources:
        return []
    from nanospark.inference.tasks.loading import load_tasks
    from nanospark.inference.tasks.scores import check_tasks

    check_tasks(tasks := load_tasks([sources] if isinstance(sources, str) else sources, limit), objective)
    return tasks


def score_and_sample(checkpointer: Checkpointer, precision: str, should_sample: bool) -> dict[str, float]:
    """Each task's accuracy, and their centered mean."""
    cfg, model, device = checkpointer.cfg, checkpointer.model, checkpointer.device
    if cfg.objective == "causal" and not cfg.fsdp and device.type != "xla":
        # Compiled code is for the training batch's shape, and the other ranks take no part, so we run eagerly.
        autocast = torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")
        with torch.compiler.set_stance("force_eager"), autocast:
            scores = on_rank0(lambda: run(checkpointer, model.eval(), checkpointer.objective.tokenizer, should_sample))
        model.train()
        return scores
    # A sharded model can't run on one rank, XLA would recompile for every length, and a denoiser trains in another
    # form than it is used in. So we save these, and open them as sample.py would.
    checkpointer.write_model(xla.on_host(model), folder := checkpointer.run.path / "scored", is_final=True)
    device = torch.device("cpu") if device.type == "xla" else device

    def run_saved() -> dict[str, float]:
        try:
            return run(checkpointer, *load(draft_of(folder), device, inference_dtype(device)), should_sample)
        except torch.OutOfMemoryError:
            say("warning: skipping the tasks and the sample, because a whole copy of the model does not fit in memory")
            return {}
        finally:
            shutil.rmtree(draft_of(folder))

    return on_rank0(run_saved)


def run(checkpointer: Checkpointer, model: Any, tokenizer: Any, should_sample: bool) -> dict[str, float]:
    cfg = checkpointer.cfg
    if should_sample:
        with redirect_stdout(io.StringIO()) as sample:  # stdout gets only the finished model's sample
            show = sampler_of(model, tokenizer, cfg.objective)
            show([cfg.sample_prompt], cfg.sample_tokens, temperature=0.7, cuda_graphs=False)
        say(f"sample: {sample.getvalue()}")
    if not (tasks := open_tasks(cfg.eval_tasks, cfg.eval_task_items, cfg.objective)):
        return {}
    from nanospark.inference.tasks.scores import mean_of, score_task

    scores = {
        each.name: score_task(model, tokenizer, cfg.objective, each, model.config.seq_len, False) for each in tasks
    }
    return {name: each["acc"] for name, each in scores.items()} | {"centered_mean": mean_of(tasks, scores)["centered"]}
