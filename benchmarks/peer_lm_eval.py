"""lm-eval on our task files, with the prompts of its own BLiMP, LAMBADA and multiple-choice tasks."""

import json
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

from nanospark.inference.tasks.loading import load_tasks

RECIPES: dict[str, dict[str, Any]] = {
    "minimal pairs": {"doc_to_text": "", "doc_to_target": 0, "doc_to_choice": "{{[sentence_good, sentence_bad]}}"},
    "multiple choice": {"doc_to_text": "{{query}}", "doc_to_target": "gold", "doc_to_choice": "choices"},
    "last word": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
        "doc_to_target": "{{' '+text.split(' ')[-1]}}",
    },
    # Where doc_to_text gives a number, lm-eval takes the choices as contexts, and that number as the right one.
    "context choice": {"doc_to_text": "gold", "doc_to_target": "{{continuation}}", "doc_to_choice": "context_options"},
    "continuation": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{context|trim}}",
        "doc_to_target": " {{continuation}}",
    },
}
# Generated answers use lm-eval's own task files, with our file in place of their data set.
TASK_FILES = {"number": "gsm8k/gsm8k.yaml", "letter": "mmlu/generative/mmlu_anatomy.yaml"}
METRICS = {"minimal pairs": ["acc"], "multiple choice": ["acc", "acc_norm"], "last word": ["acc", "perplexity"]}
METRICS |= {"context choice": ["acc"], "continuation": ["acc", "perplexity"]}


def run_lm_eval(model: Any, files: list[Path], limit: int | None) -> dict[str, dict[str, Any]]:
    """For each file: its metrics, and under `likelihoods` those of each item's choices."""
    with tempfile.TemporaryDirectory() as folder:
        for file, task in zip(files, load_tasks(map(str, files), limit=1), strict=True):
            recipe = {
                "task": file.stem,
                "dataset_path": "json",
                "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": folder},
                "test_split": "test",
                "output_type": "multiple_choice",
                "metric_list": [{"metric": metric} for metric in METRICS[task.layout]],
            }
            (Path(folder) / f"{file.stem}.yaml").write_text(json.dumps(recipe | RECIPES[task.layout]))
        manager = TaskManager(include_path=folder, include_defaults=False)
        names = [file.stem for file in files]
        done = lm_eval.simple_evaluate(model, tasks=names, task_manager=manager, limit=limit, bootstrap_iters=10)
    results = {}
    for name in names:
        samples = sorted(done["samples"][name], key=lambda sample: sample["doc_id"])
        results[name] = {key.removesuffix(",none"): value for key, value in done["results"][name].items()}
        results[name]["likelihoods"] = [[answer[0] for answer in sample["filtered_resps"]] for sample in samples]
    return results


def lm_eval_answers(model: Any, file: Path, layout: str, limit: int | None, chat: bool) -> list[dict[str, Any]]:
    """For each item of a file in GSM8K's or MMLU's columns: lm-eval's answer, and each of its filters' verdict."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "include": str(Path(lm_eval.__file__).parent / "tasks" / TASK_FILES[layout]),
            "task": "ours",
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": dict.fromkeys(("test", "train", "dev"), str(file)), "cache_dir": folder},
        }
        (Path(folder) / "ours.yaml").write_text(json.dumps(recipe))
        manager = TaskManager(include_path=folder, include_defaults=False)
        options = {"limit": limit, "num_fewshot": 0, "apply_chat_template": chat, "bootstrap_iters": 0}
        done = lm_eval.simple_evaluate(model, tasks=["ours"], task_manager=manager, **options)
    items: dict[int, dict[str, Any]] = {}
    for sample in done["samples"]["ours"]:
        found = {"answer": sample["resps"][0][0], sample["filter"]: bool(sample["exact_match"])}
        items[sample["doc_id"]] = items.get(sample["doc_id"], {}) | found
    return [items[number] for number in sorted(items)]
