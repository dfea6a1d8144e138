"""The CORE score of DCLM (Li et al., 2024), computed as nanochat does, so that it compares with their figures.

A bundle is a folder or a zip file. Its core.yaml lists the tasks, eval_data/ has their items, and eval_meta_data.csv
has each one's accuracy by chance.
"""

import csv
import random
import shutil
import urllib.request
import zipfile
from typing import Any

import yaml

from nanospark.common.errors import UserError, first_line, say
from nanospark.common.storage import cache_folder, draft_of, expand, locked
from nanospark.common.tokenizer_files import Tokenizer, common_prefix_length
from nanospark.inference.tasks.questions import Question, Row, Task
from nanospark.text_readers.records import json_rows, naming, open_text

BUNDLE_URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
LAYOUT_OF_TYPE = {"multiple_choice": "multiple choice", "schema": "context choice", "language_modeling": "continuation"}


def find_bundle(source: str) -> Any:
    """The folder with core.yaml, also within a zip file, or None if `source` is not a bundle."""
    path: Any = expand(source)
    if source.lower() == "core" and not path.exists():
        path = download_bundle()
    if path.suffix == ".zip" and zipfile.is_zipfile(path):
        path = zipfile.Path(path)
    return next((folder for folder in (path, path / "eval_bundle") if (folder / "core.yaml").is_file()), None)


def download_bundle() -> Any:
    with locked(cache_folder(), wait=True):
        path = cache_folder() / "eval_bundle.zip"
        if not path.exists():
            say(f"downloading {BUNDLE_URL}")
            try:
                with urllib.request.urlopen(BUNDLE_URL, timeout=30) as reply, draft_of(path).open("wb") as file:
                    shutil.copyfileobj(reply, file)
                zipfile.ZipFile(draft_of(path)).close()  # a download that was cut short must not be kept
            except (OSError, zipfile.BadZipFile) as error:
                remedy = "Check the network, or give a copy of it as the task."
                raise UserError(f"could not download CORE's bundle ({first_line(error)[:80]}). {remedy}") from None
            draft_of(path).replace(path)
    return path


def core_tasks(bundle: Any, limit: int | None) -> list[Task]:
    try:
        with open_text(bundle / "eval_meta_data.csv") as file:
            percents = {row["Eval Task"]: row["Random baseline"] for row in csv.DictReader(file)}
        entries = yaml.safe_load((bundle / "core.yaml").read_bytes())["icl_tasks"]
        return [core_task(bundle, entry, float(percents[entry["label"]]) / 100, limit) for entry in entries]
    except (LookupError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{bundle} is not laid out like CORE's bundle: {error!r:.120}") from None


def core_task(bundle: Any, entry: Row, chance: float, limit: int | None) -> Task:
    layout, path = LAYOUT_OF_TYPE[entry["icl_task_type"]], bundle / "eval_data" / entry["dataset_uri"]
    with naming(path), open_text(path) as file:
        questions = [core_question(layout, row, f"{path}: {where}") for where, row in json_rows(file)]
    random.Random(1337).shuffle(questions)  # the order decides which items a limit keeps, and each one's examples
    n_shots, delimiter = entry["num_fewshot"][0], entry.get("continuation_delimiter", " ")
    return Task(entry["label"], layout, questions[:limit], n_shots, delimiter, chance)


def core_question(layout: str, row: Row, where: str) -> Question:
    """Unlike in a task of the user's, a choice may be empty or a number. The published scores include such items."""
    if layout == "continuation":
        return Question(where, [str(row["context"]).strip()], [str(row["continuation"])], 0)
    if layout == "context choice":
        contexts = list(map(str, row["context_options"]))
        return Question(where, contexts, [str(row["continuation"])] * len(contexts), row["gold"])
    return Question(where, [str(row["query"])] * len(row["choices"]), list(map(str, row["choices"])), row["gold"])


def core_split(task: Task, index: int, tokenizer: Tokenizer) -> list[tuple[list[int], list[int]]]:
    """For each choice, the ids before the scored ones, and those. CORE finds the cut by comparing the texts' ids."""
    prompts = [prompt + task.delimiter for prompt in task.prompts(index)]
    texts = tokenizer.encode_batch(list(map(str.__add__, prompts, task.questions[index].choices)))
    if task.layout == "context choice":  # the end that they all share is scored
        n_scored = min(common_prefix_length(ids[::-1], texts[0][::-1]) for ids in texts)
        cuts = [len(ids) - n_scored for ids in texts]
    else:
        start = tokenizer.encode(prompts[0].strip()) if task.layout == "continuation" else texts[0]
        cuts = [min(common_prefix_length(ids, start) for ids in texts)] * len(texts)
    return [(tokenizer.encode_prompt("") + ids[:cut], ids[cut:]) for ids, cut in zip(texts, cuts, strict=True)]
