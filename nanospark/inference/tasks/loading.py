"""Load tasks: from JSON Lines files, by name from the hub, or from CORE's bundle."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from nanospark.common.errors import UserError
from nanospark.common.settings import read_value
from nanospark.common.storage import expand
from nanospark.inference.tasks.core import core_tasks, find_bundle
from nanospark.inference.tasks.questions import Row, Task, make_task
from nanospark.text_readers.files import list_files
from nanospark.text_readers.records import COMPRESSIONS, json_rows, kind_of, naming, open_text


def piqa_row(row: Row) -> Row:
    return {"query": f"Question: {row['goal']}\nAnswer:", "choices": [row["sol1"], row["sol2"]], "gold": row["label"]}


def arc_row(row: Row) -> Row:
    gold = row["choices"]["label"].index(row["answerKey"])
    return {"query": f"Question: {row['question']}\nAnswer:", "choices": row["choices"]["text"], "gold": gold}


def hellaswag_row(row: Row) -> Row:
    def without_markup(text: str) -> str:  # WikiHow's items carry tags such as [title] and [step]
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    query = without_markup(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}")
    return {"query": query, "choices": list(map(without_markup, row["endings"])), "gold": int(row["label"])}


def gsm8k_row(row: Row) -> Row:
    return {"question": f"Question: {row['question']}\nAnswer:", "answer": row["answer"]}


def mmlu_row(row: Row) -> Row:
    subject = row["subject"].replace("_", " ")
    return row | {"system": f"The following are multiple choice questions (with answers) about {subject}.\n\n"}


# The data set, its subset (* pools them all), its split, and a function that converts a row to one of our layouts.
HUB_TASKS: dict[str, tuple[str, str, str, Callable[[Row], Row]]] = {
    "blimp": ("nyu-mll/blimp", "*", "train", dict),
    "lambada": ("EleutherAI/lambada_openai", "default", "test", dict),
    "piqa": ("baber/piqa", "", "validation", piqa_row),
    "arc_easy": ("allenai/ai2_arc", "ARC-Easy", "test", arc_row),
    "hellaswag": ("Rowan/hellaswag", "", "validation", hellaswag_row),
    "gsm8k": ("openai/gsm8k", "main", "test", gsm8k_row),
    "mmlu": ("cais/mmlu", "all", "test", mmlu_row),
}
TASK_NAMES = ", ".join([*HUB_TASKS, "core"])


def load_tasks(sources: Iterable[str], limit: int | None = None, n_shots: int = 0) -> list[Task]:
    """Each source is a task's name, a file, a folder or a glob, or several of those in a list.

    CORE's tasks have their own numbers of shots.
    """
    found: dict[Path | str, Task] = {}  # keyed by path or name, so that a repeated task counts once
    for source in itertools.chain.from_iterable(map(listed, sources)):
        path, name = expand(source), source.lower().replace("-", "_").removesuffix("_openai")
        if name in HUB_TASKS and not path.exists():
            if name not in found:
                found[name] = task_from_hub(name, limit)
            continue
        bundle = find_bundle(source)
        if bundle:
            found |= {f"core/{task.name}": task for task in core_tasks(bundle, limit)}
            continue
        files = [path] if path.is_file() else [file for file in list_files(path).files if kind_of(file) == "json"]
        if not files:
            raise UserError(f"there is no task {source}. Give a JSON Lines file, or one of {TASK_NAMES}.")
        tasks = {file.resolve(): task_from_file(file, limit) for file in files}
        found.update((pool_paradigms(tasks) if path.is_dir() else tasks).items())
    names = Counter(task.name for task in found.values())
    for origin, task in found.items():
        task = task._replace(n_shots=n_shots) if task.core_chance is None else task
        if task.n_shots >= len(task.questions):
            raise UserError(f"{task.name} needs over {task.n_shots} items, to take examples from. Raise the limit.")
        found[origin] = task._replace(name=str(origin)) if names[task.name] > 1 else task
    return list(found.values())


def listed(source: str) -> list[str]:
    if os.path.exists(expand(source)):
        return [source]
    literal = read_value(source, list)
    parts = map(str, literal) if isinstance(literal, list) else map(str.strip, source.split(","))
    return list(filter(None, parts))


def pool_paradigms(tasks: dict[Path, Task]) -> dict[Path, Task]:
    """Merge a folder that has only minimal pairs into one task, like BLiMP, or its files would dominate the mean."""
    pooled: dict[Path, Task] = {}
    n_files = Counter(file.parent for file in tasks)
    n_pairs_files = Counter(file.parent for file, task in tasks.items() if task.layout == "minimal pairs")
    for file, task in tasks.items():
        if n_pairs_files[file.parent] == n_files[file.parent] > 1:
            pooled.setdefault(file.parent, Task(file.parent.name, task.layout, [])).questions.extend(task.questions)
        else:
            pooled[file] = task
    return pooled


def task_from_file(path: Path, limit: int | None) -> Task:
    if kind_of(path) in ("parquet", "csv", "tsv"):
        raise UserError(f"{path} is a {kind_of(path)} file, and a task is read from JSON Lines. Convert it.")
    name = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).stem
    with naming(path), open_text(path) as file:
        task = make_task(name, itertools.islice(json_rows(file), limit))
    return task._replace(questions=[q._replace(where=f"{path}: {q.where}") for q in task.questions])


def task_from_hub(name: str, limit: int | None) -> Task:
    from nanospark.text_readers.hub_data_sets import commit_of, stream_rows, subsets_of

    data_set, subset, split, translate = HUB_TASKS[name]

    def rows() -> Iterator[tuple[str, Row]]:
        commit = commit_of(data_set)
        for each in subsets_of(data_set, commit) if subset == "*" else [subset]:
            stream = (row for _, row in stream_rows(data_set, each, split, commit))
            # As in lm-eval, the limit applies to each of MMLU's subjects.
            subjects = itertools.groupby(stream, lambda row: row.get("subject"))
            for number, row in enumerate((row for _, some in subjects for row in itertools.islice(some, limit)), 1):
                try:
                    yield f"{data_set}: row {number}", translate(row)
                except (KeyError, ValueError) as error:
                    raise UserError(f"{data_set}: row {number} is not laid out as expected, at {error}.") from None

    return make_task(name, rows())._replace(follows_lm_eval=True)
