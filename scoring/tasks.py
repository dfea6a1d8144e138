"""Zero-shot tasks, from a JSON Lines file or by name from the hub, as questions with continuations to compare.

    minimal pairs     {"sentence_good": "...", "sentence_bad": "..."}
    last word         {"text": "..."}
    multiple choice   {"query": "...", "choices": ["...", "..."], "gold": 0}

Prompts are lm-eval's, down to the space before each continuation, so that scores can be compared.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError
from common.hub import stream_rows, subsets_of
from common.settings import read_value
from common.storage import expand
from corpus.files import list_files
from corpus.records import COMPRESSIONS, json_rows, kind_of, naming, open_text, without_halves

LAYOUTS = {
    "minimal pairs": ("sentence_good", "sentence_bad"),
    "multiple choice": ("query", "choices", "gold"),
    "last word": ("text",),
}
VAGUE_KEYS = {"query", "gold"}  # files of any layout may have these, so they don't identify one
Row = dict[str, Any]


class Question(NamedTuple):
    where: str
    context: str
    choices: list[str]  # each follows the context after one space
    gold: int


class Task(NamedTuple):
    name: str
    layout: str
    questions: list[Question]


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


# The data set, its subset (* pools them all), its split, and a function that converts a row to one of our layouts.
HUB_TASKS: dict[str, tuple[str, str, str, Callable[[Row], Row]]] = {
    "blimp": ("nyu-mll/blimp", "*", "train", dict),
    "lambada": ("EleutherAI/lambada_openai", "default", "test", dict),
    "piqa": ("baber/piqa", "", "validation", piqa_row),
    "arc_easy": ("allenai/ai2_arc", "ARC-Easy", "test", arc_row),
    "hellaswag": ("Rowan/hellaswag", "", "validation", hellaswag_row),
}


def load_tasks(sources: Iterable[str], limit: int | None = None) -> list[Task]:
    """Each source is a task's name, a file, a folder or a glob, or several of those in a list."""
    found: dict[Path | str, Task] = {}  # keyed by path or name, so that a repeated task counts once
    for source in itertools.chain.from_iterable(map(listed, sources)):
        path, name = expand(source), source.lower().replace("-", "_").removesuffix("_openai")
        if name in HUB_TASKS and not path.exists():
            if name not in found:
                found[name] = task_from_hub(name, limit)
            continue
        files = [path] if path.is_file() else [file for file in list_files(path).files if kind_of(file) == "json"]
        if not files:
            raise UserError(f"there is no task {source}. Give a JSON Lines file, or one of {', '.join(HUB_TASKS)}.")
        tasks = {file.resolve(): task_from_file(file, limit) for file in files}
        found.update((pool_paradigms(tasks) if path.is_dir() else tasks).items())
    names = Counter(task.name for task in found.values())
    return [task._replace(name=str(origin)) if names[task.name] > 1 else task for origin, task in found.items()]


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
    data_set, subset, split, translate = HUB_TASKS[name]

    def rows() -> Iterator[tuple[str, Row]]:
        for each in subsets_of(data_set) if subset == "*" else [subset]:
            for number, row in enumerate(itertools.islice(stream_rows(data_set, each, split), limit), 1):
                try:
                    yield f"{data_set}: row {number}", translate(row)
                except (KeyError, ValueError) as error:
                    raise UserError(f"{data_set}: row {number} is not laid out as expected, at {error}.") from None

    return make_task(name, rows())


def make_task(name: str, rows: Iterable[tuple[str, Any]]) -> Task:
    layout, questions = "", []
    for where, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{where} is a JSON {type(row).__name__}, not an object.")
        layout = layout or next((kind for kind, keys in LAYOUTS.items() if (row.keys() - VAGUE_KEYS) & set(keys)), "")
        if not layout:
            expected = "; or ".join(", ".join(keys) for keys in LAYOUTS.values())
            raise UserError(f"{where} has the keys {', '.join(list(row)[:10])}. A task has {expected}.")
        if missing := [key for key in LAYOUTS[layout] if key not in row]:
            raise UserError(f"{where} lacks {missing[0]!r}, which a {layout} task needs.")
        questions.append(make_question(layout, row, where))
    if not questions:
        raise UserError(f"the task {name} has no items.")
    return Task(name, layout, questions)


def make_question(layout: str, row: Row, where: str) -> Question:
    def text(value: Any, what: str, may_be_empty: bool = False) -> str:
        if not isinstance(value, str) or not (value or may_be_empty):
            raise UserError(f"{where}: {what} must be some text, not {value!r:.40}.")
        return without_halves(value)[0]

    if layout == "minimal pairs":
        return Question(where, "", [text(row[key], key) for key in LAYOUTS[layout]], 0)
    if layout == "last word":
        context, _, word = text(row["text"], "text").rstrip().rpartition(" ")
        if not context.strip():
            raise UserError(f"{where}: text needs a context, a space and then its last word.")
        return Question(where, context, [word], 0)
    choices, gold = row["choices"], row["gold"]
    if not isinstance(choices, list) or len(choices) < 2:
        raise UserError(f"{where}: choices must be a list of two or more texts.")
    if str(gold).removesuffix(".0") not in map(str, range(len(choices))):  # also 1.0 and "1"
        raise UserError(f"{where}: gold must be an index from 0 to {len(choices) - 1}, not {gold!r:.40}.")
    query = text(row["query"], "query", may_be_empty=True)
    return Question(where, query, [text(choice, "a choice") for choice in choices], int(float(gold)))
