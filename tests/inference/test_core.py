"""CORE, against a plain computation of each item with transformers."""

import functools
import http.server
import json
import random
import shutil
import threading

import numpy as np
import pytest
import torch
from bases import open_in_transformers
from helpers import OBJECTS, SUBJECTS, VERBS

import score
from generate import load
from nanospark.common.errors import UserError
from nanospark.inference.tasks.likelihood import grow_trees, log_likelihoods, verdicts
from nanospark.inference.tasks.loading import load_tasks

CHOICES = [OBJECTS[:3], ["the moon", "the moon too"], ["the moon too", "the moon"], ["the map", "the moon", ""]]
# Each task's type, shots, delimiter, chance in percent, and items.
TASKS = {
    "choose": (
        "multiple_choice",
        2,
        "\nA: ",
        25,
        [{"query": s, "choices": c, "gold": 1} for s in SUBJECTS for c in CHOICES],
    ),
    "schema": (
        "schema",
        1,
        None,
        50,
        [{"context_options": [s, f"{s} {v}"], "continuation": "it.", "gold": 0} for s in SUBJECTS for v in VERBS[:2]],
    ),
    "words": (
        "language_modeling",
        0,
        None,
        0,
        [{"context": f" {s} follows the ", "continuation": w} for s in SUBJECTS for w in ("moon", "map")],
    ),
}


@pytest.fixture
def bundle(tmp_path):
    folder, entries = tmp_path / "eval_bundle", "icl_tasks:\n"
    (folder / "eval_data/all").mkdir(parents=True)
    for name, (kind, n_shots, delimiter, _, rows) in TASKS.items():
        (folder / f"eval_data/all/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        entries += f"-\n  label: {name}\n  dataset_uri: all/{name}.jsonl\n  num_fewshot: [{n_shots}]\n"
        entries += f"  icl_task_type: {kind}\n" + f"  continuation_delimiter: {json.dumps(delimiter)}\n" * bool(
            delimiter
        )
    (folder / "core.yaml").write_text(entries)
    chances = "".join(f'{name},"a, b",{task[3]}\n' for name, task in TASKS.items())
    (folder / "eval_meta_data.csv").write_text(f"Eval Task,Description,Random baseline\n{chances}")
    return folder


def texts_of(row, delimiter):
    if "choices" in row:
        return [row["query"] + delimiter + choice for choice in row["choices"]]
    return [
        context + delimiter + row["continuation"] for context in row.get("context_options") or [row["context"].strip()]
    ]


@torch.no_grad()
def plain_verdicts(name, model, tokenizer, limit):
    kind, n_shots, delimiter, _, rows = TASKS[name]
    random.Random(1337).shuffle(rows := list(rows))
    rows, delimiter = rows[:limit], delimiter or " "
    for index, row in enumerate(rows):
        examples = random.Random(1234 + index).sample(rows[:index] + rows[index + 1 :], n_shots)
        before = "".join(texts_of(each, delimiter)[each.get("gold", 0)] + "\n\n" for each in examples)
        texts = [[tokenizer.eos_id, *tokenizer.encode(before + text)] for text in texts_of(row, delimiter)]
        columns = zip(*(ids[::-1] if kind == "schema" else ids for ids in texts), strict=False)
        n_same = [*(len(set(column)) > 1 for column in columns), True].index(True)
        if kind == "language_modeling":
            n_same = 1 + len(tokenizer.encode(before + row["context"].strip()))
        means = []
        for ids in texts:
            n_scored, ids = n_same if kind == "schema" else len(ids) - n_same, torch.tensor(ids[-32:])
            logits, targets = model(ids[None, :-1]).logits[0, len(ids) - 1 - n_scored :], ids[len(ids) - n_scored :]
            means.append(torch.nn.functional.cross_entropy(logits, targets).item())
        is_exact = logits.argmax(-1).equal(targets)
        yield is_exact if kind == "language_modeling" else means.index(min(means)) == row["gold"], means


def test_every_item_gets_the_plain_verdict_and_the_score_is_the_centered_mean(finished_run, bundle, capsys):
    (model, tokenizer), theirs, centered = load(finished_run), open_in_transformers(finished_run / "final"), []
    for task in load_tasks([str(bundle)], limit=20, n_shots=7):
        hits, losses = zip(*plain_verdicts(task.name, theirs, tokenizer, 20), strict=True)
        found = log_likelihoods(model, task, grow_trees(task, tokenizer, 32))
        np.testing.assert_allclose(-np.concatenate(found[0]), np.concatenate(losses), atol=1e-4)
        assert verdicts(task, *found) == {"acc": list(hits)}
        centered.append((100 * np.mean(hits) - TASKS[task.name][3]) / (100 - TASKS[task.name][3]))
    score.main([str(finished_run), f"--task={bundle}", "--limit=20"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["core"] == pytest.approx(np.mean(centered))


def test_the_bundle_is_downloaded_once_and_only_kept_whole(bundle, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "whole", "zip", tmp_path, bundle.name)
    (tmp_path / "half.zip").write_bytes((tmp_path / "whole.zip").read_bytes()[:-30])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(
            "nanospark.inference.tasks.core.BUNDLE_URL", f"http://127.0.0.1:{server.server_port}/half.zip"
        )
        with pytest.raises(UserError, match="could not download"):
            load_tasks(["core"])
        monkeypatch.setattr(
            "nanospark.inference.tasks.core.BUNDLE_URL", f"http://127.0.0.1:{server.server_port}/whole.zip"
        )
        load_tasks(["core"])
        server.shutdown()
    found = [
        [[q[1:] for q in task.questions] for task in load_tasks([name])] for name in ("core", archive, str(bundle))
    ]
    assert found[0] == found[1] == found[2]
    (bundle / "eval_meta_data.csv").write_text("Eval Task,Random baseline\n")
    with pytest.raises(UserError, match=r"not laid out like CORE's bundle.*choose"):
        load_tasks([str(bundle)])
