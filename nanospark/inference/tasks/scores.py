"""Score any model on tasks, for score.py and for a run's eval_tasks."""

import functools
import math
from typing import Any

import numpy as np

from config import Config
from nanospark.common.errors import UserError
from nanospark.common.settings import OneOrMore
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.inference.decoding import is_denoiser
from nanospark.inference.tasks.answers import write_answers
from nanospark.inference.tasks.judging import judge
from nanospark.inference.tasks.likelihood import grow_trees, lm_eval_split, log_likelihoods, verdicts
from nanospark.inference.tasks.loading import load_tasks
from nanospark.inference.tasks.questions import EXACT, GENERATED, Task

Scores = dict[str, float]
ACCURACIES = ("acc", "acc_norm", "acc_strict")
COUNTS = ("cut_off", "no_answer", "too_long")  # of replies, and of prompts that did not fit the context


def check_tasks(tasks: list[Task], objective: str, tokenizer: Tokenizer | None = None) -> None:
    """Report a task or an item that can't be scored, before any slow work."""
    for task in tasks:
        if objective != "causal" and (task.layout in EXACT + GENERATED or task.core_chance is not None):
            raise UserError(f"{task.name} is a {task.layout} task that needs a causal model. Leave that task out.")
        if tokenizer and task.layout not in GENERATED and task.core_chance is None:
            for index in range(len(task.questions)):
                lm_eval_split(task._replace(n_shots=0), index, tokenizer)


def score_replies(
    model: Any, tokenizer: Tokenizer, task: Task, cuda_graphs: bool | None = None
) -> tuple[Scores, list[dict[str, Any]]]:
    """For a task whose answers are generated: its scores, and a record of each reply."""
    records = []
    for question, reply in zip(task.questions, write_answers(model, tokenizer, task, cuda_graphs), strict=True):
        answer, hits = judge(task, question, reply.text, reply.is_cut_off)
        record = {"task": task.name, "prompt": tokenizer.pipeline.decode(reply.prompt, skip_special_tokens=False)}
        record |= {"reply": reply.text, "answer": answer, "gold": question.choices[question.gold], **hits}
        record |= {"cut_off": reply.is_cut_off, "no_answer": answer is None and not reply.is_cut_off}
        records.append(record | {"too_long": len(reply.prompt) > model.config.seq_len})
    scores = summarise(task, {metric: [each[metric] for each in records] for metric in ("acc", "acc_strict")})
    return scores | {name: sum(each[name] for each in records) for name in COUNTS}, records


def score_task(model: Any, tokenizer: Tokenizer, task: Task, seq_len: int, cuda_graphs: bool | None = None) -> Scores:
    if is_denoiser(model):
        from nanospark.inference.tasks.denoisers import pseudo_log_likelihoods

        cfg = Config(objective=model.objective, seq_len=seq_len)
        likelihoods = pseudo_log_likelihoods(model, tokenizer, cfg, task)
        return summarise(task, verdicts(task, likelihoods, []))
    if task.layout in GENERATED:
        return score_replies(model, tokenizer, task, cuda_graphs)[0]
    too_long: set[int] = set()
    likelihoods, is_greedy = log_likelihoods(model, task, grow_trees(task, tokenizer, seq_len, too_long))
    scores = summarise(task, verdicts(task, likelihoods, is_greedy)) | ({"too_long": len(too_long)} if too_long else {})
    if task.layout in EXACT and task.core_chance is None:  # of the whole continuation, not of its tokens
        scores["perplexity"] = math.exp(min(-float(np.mean(likelihoods)), 700))
    return scores


def summarise(task: Task, hits: dict[str, list[bool]]) -> Scores:
    """`centered` rescales the accuracy, so that guessing scores 0 and a perfect model 1."""
    n_items = len(task.questions)
    scores: Scores = {"items": n_items}
    for name, each in hits.items():
        share = float(np.mean(each))
        scores |= {name: share, f"{name}_stderr": math.sqrt(share * (1 - share) / max(n_items - 1, 1))}
    chance = task.core_chance
    if chance is None:
        chance = sum(1 / len(each.choices) for each in task.questions if len(each.choices) > 1) / n_items
    return scores | {"chance": chance, "centered": (scores["acc"] - chance) / (1 - chance)}


def mean_of(tasks: list[Task], scores: dict[str, Scores]) -> Scores:
    """Each task counts the same. A metric is left out unless every task has it."""
    mean = {"items": sum(each["items"] for each in scores.values())}
    for name in (*ACCURACIES, *(f"{name}_stderr" for name in ACCURACIES), "chance", "centered"):
        if all(name in each for each in scores.values()):
            values = [each[name] for each in scores.values()]
            mean[name] = (math.hypot(*values) if name.endswith("stderr") else sum(values)) / len(values)
    core = [scores[task.name]["centered"] for task in tasks if task.core_chance is not None]
    return mean | ({"core": sum(core) / len(core)} if core else {})


@functools.cache
def tasks_of_run(sources: OneOrMore, limit: int, objective: str) -> list[Task]:
    """A run's eval_tasks."""
    tasks = load_tasks([sources] if isinstance(sources, str) else sources, limit)
    check_tasks(tasks, objective)
    return tasks


def accuracies(model: Any, tokenizer: Tokenizer, tasks: list[Task]) -> Scores:
    """What a run logs: each task's accuracy, and their centered mean."""
    scores = {task.name: score_task(model, tokenizer, task, model.config.seq_len, cuda_graphs=False) for task in tasks}
    return {name: each["acc"] for name, each in scores.items()} | {"centered_mean": mean_of(tasks, scores)["centered"]}
