import gzip
import json
import math

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from bases import open_in_transformers, save_base
from helpers import OBJECTS, SUBJECTS, VERBS, column, documents_in, make_documents, train_tiny, write_jsonl

import sample
import score
from nanospark.common import model_folder
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.inference.tasks import likelihood
from nanospark.inference.tasks.loading import load_tasks
from nanospark.model_files.lora_folders import Base
from nanospark.model_files.models import load_model

LONG = " ".join(make_documents(12))  # more than any context here
ROWS = {
    "pairs": [{"sentence_good": f"{s} {VERBS[0]} it.", "sentence_bad": f"{s} it {VERBS[1]}."} for s in SUBJECTS],
    "words": [{"text": text} for text in [*make_documents(8), LONG, "The cat follows the", "A space  twice"]],
    "choices": [
        {"query": query, "choices": [*OBJECTS[: 2 + n % 4], "the", "the moon too"], "gold": n % 3}
        for n, query in enumerate([*(f"{s} carries" for s in SUBJECTS), LONG, "A trailing space ", "Q:\nA:"])
    ],
    "contexts": [
        {"context_options": [f"No 1. {s}", f"{s} {VERBS[n % 2]}"], "continuation": OBJECTS[n % 3], "gold": n % 2}
        for n, s in enumerate(SUBJECTS)
    ],
    "endings": [{"context": f"{s} follows the ", "continuation": "moon."} for s in SUBJECTS],
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


@pytest.fixture
def files(tmp_path):
    return [write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in ROWS.items()]


def scored(capsys, *arguments):
    score.main(list(map(str, arguments)))
    *table, last = capsys.readouterr().out.splitlines()
    return table, json.loads(last)


@pytest.mark.parametrize("has_bos", [False, True])
def test_every_figure_equals_lm_evals(finished_run, tmp_path, files, has_bos, capsys, monkeypatch):
    from lm_eval.models.huggingface import HFLM

    from benchmarks.peer_lm_eval import run_lm_eval

    folder = save_base(tmp_path / "base") if has_bos else finished_run / "final"
    theirs = run_lm_eval(HFLM(str(folder), dtype="float32", device="cpu", batch_size=4), files, None)
    table, ours = scored(capsys, folder, *(f"--task={file}" for file in files))
    assert [line.split()[0] for line in table[-7:]] == ["task", *ROWS, "(mean)"]
    assert ours["acc"] == pytest.approx(np.mean([theirs[name]["acc"] for name in ROWS]))
    assert ours["tasks"]["choices"]["chance"] == pytest.approx(
        np.mean([1 / len(row["choices"]) for row in ROWS["choices"]])
    )
    assert ours["centered"] == pytest.approx(
        np.mean([(t["acc"] - t["chance"]) / (1 - t["chance"]) for t in ours["tasks"].values()])
    )
    model, tokenizer = load_model(folder)
    monkeypatch.setattr(likelihood, "MAX_TREE_TOKENS", 40)
    monkeypatch.setattr(likelihood, "chunk_tokens", lambda *_: 7)
    for task in load_tasks(map(str, files)):
        only_ours = ("items", "chance", "centered", "too_long")
        figures = {key: value for key, value in ours["tasks"][task.name].items() if key not in only_ours}
        assert figures == pytest.approx({key: theirs[task.name][key] for key in figures}, rel=1e-4)
        trees = likelihood.grow_trees(task, tokenizer, model.config.seq_len)
        found = likelihood.log_likelihoods(model, task, trees)[0]
        np.testing.assert_allclose(np.concatenate(found), np.concatenate(theirs[task.name]["likelihoods"]), atol=1e-3)


def test_a_context_is_computed_once(finished_run, files):
    tokenizer, (task,) = load_tokenizer(finished_run / "final"), load_tasks([str(files[2])], limit=1)
    (tree,) = likelihood.grow_trees(task, tokenizer, 512)
    texts = [tokenizer.encode(f"{task.questions[0].contexts[0]} {choice}") for choice in task.questions[0].choices]
    assert len(tree.tokens) == len({tuple(ids[:end]) for ids in texts for end in range(1, len(ids))})


def test_the_validation_text_scores_as_it_did_in_training(finished_run, data_dir, tmp_path, capsys):
    texts = list(map(load_tokenizer(data_dir).decode, documents_in(data_dir, "val")))
    _, result = scored(capsys, finished_run, f"--corpus={write_jsonl(tmp_path / 'val.jsonl', texts)}")
    assert result["loss"] == pytest.approx(column(finished_run, "val_loss")[-1], abs=1e-5)
    assert result["bits_per_byte"] == pytest.approx(column(finished_run, "val_bits_per_byte")[-1], abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert scored(capsys, finished_run, f"--corpus={tmp_path / 'val.jsonl'}", "--limit=1")[1]["bytes"] == len(
        texts[0].encode()
    )


def test_tasks_by_name_read_the_hubs_columns(tmp_path, monkeypatch):
    pair = {"sentence_good": "A b.", "sentence_bad": "B a.", "UID": "x", "pair_id": 0}
    arc = {
        "id": "1",
        "question": "Why?",
        "choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]},
        "answerKey": "3",
    }
    swag = {"activity_label": "Home", "ctx_a": "[header] How to sit [title] Find a chair.", "ctx_b": "then you"}
    swag |= {"endings": ["sit. [step] Rest.", "fly."], "label": "0"}
    stand_ins = {
        "nyu-mll/blimp": ("train", {"adjunct_island": pair, "causative": pair}),
        "EleutherAI/lambada_openai": ("test", {"default": {"text": "one two three"}, "de": {"text": "eins zwei"}}),
        "baber/piqa": ("validation", {"default": {"goal": "Sit", "sol1": "a", "sol2": "b", "label": 1}}),
        "allenai/ai2_arc": ("test", {"ARC-Challenge": arc | {"question": "Hard?"}, "ARC-Easy": arc}),
        "Rowan/hellaswag": ("validation", {"default": swag}),
        "openai/gsm8k": ("test", {"main": {"question": "1+1?", "answer": "#### 2"}}),
        "cais/mmlu": ("test", {"all": {"question": "Who? ", "subject": "us_law", "choices": ["x", "y"], "answer": 1}}),
    }
    monkeypatch.chdir(tmp_path)  # the datasets library takes a folder of a data set's name for that data set
    for name, (split, subsets) in stand_ins.items():
        (tmp_path / name).mkdir(parents=True)
        for subset, row in subsets.items():
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * 3), tmp_path / name / f"{subset}.parquet")
        configs = [{"config_name": s, "data_files": [{"split": split, "path": f"{s}.parquet"}]} for s in subsets]
        (tmp_path / name / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    tasks = load_tasks(["blimp,lambada", '["piqa", "arc-easy"]', "hellaswag,gsm8k,mmlu"], limit=2)
    assert tasks[-1].questions[0].system.endswith("(with answers) about us law.\n\n")
    assert [(len(each), each[0].contexts[0], *each[0][2:4]) for each in (task.questions for task in tasks)] == [
        (4, "", ["A b.", "B a."], 0),
        (2, "one two", ["three"], 0),
        (2, "Question: Sit\nAnswer:", ["a", "b"], 1),
        (2, "Question: Why?\nAnswer:", ["x", "y", "z"], 2),
        (2, "Home: How to sit. Find a chair. Then you", ["sit. Rest.", "fly."], 0),
        (2, "Question: 1+1?\nAnswer:", ["#### 2"], 0),
        (2, "Who?\nA. x\nB. y\nAnswer:", ["A", "B"], 1),
    ]


def test_a_file_as_people_save_it_reads_the_same(files, tmp_path):
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(b"\xef\xbb\xbf" + files[2].read_bytes().replace(b"\n", b"\r\n\r\n").replace(b": 1}", b': "1"}'))
    clean, windows = load_tasks([str(files[2]), str(saved)])
    assert [question[1:] for question in clean.questions] == [question[1:] for question in windows.questions]
    assert [task.name for task in load_tasks([str(tmp_path)])] == sorted([*ROWS, "saved"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"query": "a", "choices": ["b", "c"], "gold": 2}', "index from 0 to 1"),
        ('{"query": "a", "choices": ["b", "c"], "gold": "A"}', "index from 0 to 1"),
        ('{"query": "a", "choices": "bc", "gold": 0}', "list of two"),
        ('{"query": "a", "choices": ["b", ""], "gold": 0}', "some text"),
        ('{"query": "a", "choices": ["b", "c"]}', "lacks 'gold'"),
        ('{"query": "a", ', "broken JSON"),
        ("[1]", "not an object"),
    ],
)
def test_a_malformed_task_is_named_with_its_line(tmp_path, line, message):
    path = tmp_path / "task.jsonl"
    path.write_text(json.dumps(ROWS["choices"][0]) + f"\n\n{line}\n")
    with pytest.raises(UserError, match=f"task.jsonl: line 3.*{message}"):
        score.main(["no model is loaded first", f"--task={path}"])


def test_a_folder_of_paradigms_is_one_task_and_no_file_counts_twice(files, tmp_path):
    for name in ("blimp/one", "blimp/two", ".ipynb_checkpoints/words-checkpoint", "more/words"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_rows(tmp_path / f"{name}.jsonl", ROWS["pairs" if "blimp" in name else "words"])
    (tmp_path / "zipped.jsonl.gz").write_bytes(gzip.compress(files[2].read_bytes()))
    tasks = load_tasks([f"{tmp_path}, {tmp_path}/more/../pairs.jsonl"], limit=2)
    namesakes = [str(tmp_path / name) for name in ("more/words.jsonl", "words.jsonl")]
    expected = dict.fromkeys(["choices", "contexts", "endings", "pairs", "zipped", *namesakes], 2) | {"blimp": 4}
    assert {task.name: len(task.questions) for task in tasks} == expected
    assert len(tasks) == 8
    assert [task.name for task in load_tasks([f"{tmp_path}/blimp/*.jsonl"])] == ["one", "two"]


def test_extra_keys_do_not_change_a_layout(tmp_path):
    (task,) = load_tasks([str(write_rows(tmp_path / "a.jsonl", [{"text": "a b", "gold": "b", "query": "a"}]))])
    assert task.layout == "last word"
    with pytest.raises(UserError, match="lacks 'query'"):
        load_tasks([str(write_rows(tmp_path / "b.jsonl", [{"text": "a b", "choices": ["c", "d"], "gold": 0}]))])


def test_a_continuation_longer_than_the_context_is_scored_in_parts(finished_run, tmp_path):
    row = {"query": "The cat", "choices": [LONG, "sleeps"], "gold": 0}
    (task,), (model, tokenizer) = load_tasks([str(write_rows(tmp_path / "a.jsonl", [row]))]), load_model(finished_run)
    found = likelihood.log_likelihoods(model, task, likelihood.grow_trees(task, tokenizer, 16))[0][0]
    ids, first = torch.tensor(tokenizer.encode(f"The cat {LONG}")), len(tokenizer.encode("The cat"))
    peer, expected = open_in_transformers(finished_run / "final"), 0.0
    for at in range(first, len(ids)):
        end_of_part = min(at - (at - first) % 8 + 8, len(ids))
        expected += peer(ids[None, max(0, end_of_part - 17) : at]).logits[0, -1].log_softmax(-1)[ids[at]].item()
    assert len(ids) > 64
    assert found[0] == pytest.approx(expected, abs=1e-3)


def test_an_extended_run_answers_with_its_newest_weights_but_stays_the_same_base(data_dir, tmp_path, capsys):
    def outputs(model):
        capsys.readouterr()
        score.main([str(model), f"--corpus={data_dir}"])
        sample.main([str(model), "--max_new_tokens=20"])
        printed = capsys.readouterr()
        assert "using the finished model" not in printed.err
        return printed.out

    out = train_tiny(data_dir, tmp_path / "run", max_steps=2, lr=0.02)
    base, finished = Base(str(out)), outputs(out)
    train_tiny(data_dir, out, max_steps=6, lr=0.02, save_every=1, stop_at_step=4)
    assert outputs(out) == outputs(out / "checkpoints/step_00000004") != finished
    (out / "checkpoints/step_00000004/model.safetensors").write_bytes(b"damaged")
    assert outputs(out) == outputs(out / "checkpoints/step_00000003")
    assert Base(str(out)).digest == base.digest


def test_the_checkpoint_of_an_unfinished_run_is_verified_once(data_dir, tmp_path, monkeypatch):
    out = train_tiny(data_dir, tmp_path, max_steps=4, stop_at_step=2)
    verified, checksum = [], model_folder.checksum
    monkeypatch.setattr(model_folder, "checksum", lambda path: verified.append(path) or checksum(path))
    score.main([str(out), f"--corpus={data_dir}"])
    assert verified.count(out / "checkpoints/step_00000002/model.safetensors") == 1
