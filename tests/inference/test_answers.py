"""Generated answers, with lm-eval as the oracle."""

import json

import pytest
from helpers import OBJECTS, SUBJECTS, prepared, train_tiny
from lm_eval.models.huggingface import HFLM

import score
from benchmarks.peer_lm_eval import lm_eval_answers
from generate import load
from nanospark.common.errors import UserError
from nanospark.inference.tasks import answers
from nanospark.inference.tasks.judging import end_of_reply, judge
from nanospark.inference.tasks.loading import gsm8k_row, load_tasks, mmlu_row
from nanospark.inference.tasks.questions import make_task

SUMS = [{"question": f"{s} has {n}?", "answer": f"So {n + 1}.\n#### {n + 1}"} for n, s in enumerate(SUBJECTS)]
LETTERS = [{"question": f"{s}? ", "choices": OBJECTS[:4], "answer": n % 4} for n, s in enumerate(SUBJECTS[:4])]
TASKS = {
    "number": (SUMS, gsm8k_row),
    "letter": (LETTERS, lambda row: mmlu_row(row | {"subject": "anatomy"})),
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    rows = [gsm8k_row(row) for row in SUMS] + [{"question": f"{n}?\nAnswer:", "answer": "B"} for n in range(7)]
    data = prepared(write_rows(folder / "chats.jsonl", rows), folder / "data", vocab_size=300)
    return train_tiny(data, folder / "run", seq_len=512, batch_size=1, max_steps=120, lr=0.01, final="last") / "final"


@pytest.mark.parametrize(("layout", "chat"), [("number", True), ("letter", True), ("letter", False)])
def test_prompts_answers_and_verdicts_equal_lm_evals(chat_model, tmp_path, layout, chat, monkeypatch):
    (rows, translate), (model, tokenizer) = TASKS[layout], load(chat_model)
    peer, prompts = HFLM(str(chat_model), dtype="float32", device="cpu", batch_size=8), []
    generate_until = peer.generate_until
    peer.generate_until = lambda requests: prompts.extend(r.args[0] for r in requests) or generate_until(requests)
    theirs = lm_eval_answers(peer, write_rows(tmp_path / "items.jsonl", rows), layout, None, chat)

    task = make_task(layout, (("", translate(row)) for row in rows))._replace(follows_lm_eval=True)
    tokenizer.chat_template = tokenizer.chat_template if chat else None
    monkeypatch.setattr(answers, "MAX_ROWS", 3)
    assert answers.prompts_of(task, tokenizer) == [peer.tok_encode(prompt) for prompt in prompts]
    texts = [reply.text for reply in answers.write_answers(model, tokenizer, task)]
    assert texts == [each["answer"] for each in theirs]
    for question, text, each in zip(task.questions, texts, theirs, strict=True):
        _, verdict = judge(task, question, text, is_cut_off=False)
        assert verdict["acc_strict"] == each.get("strict-match", each.get("get_response"))
        assert verdict["acc"] == each.get("flexible-extract", verdict["acc"])
    assert layout == "letter" or any(each["strict-match"] for each in theirs)


def test_a_file_in_alpacas_columns_is_a_task_and_examples_are_earlier_turns(chat_model, tmp_path, capsys):
    rows = [{"instruction": row["question"], "input": "", "output": row["answer"]} for row in map(gsm8k_row, SUMS)]
    file = write_rows(tmp_path / "maths.jsonl", rows)
    score.main([str(chat_model), f"--task={file}"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["acc"] == result["acc_strict"] == result["centered"] > 0.5

    (task,), tokenizer = load_tasks([str(file)], n_shots=2), load(chat_model)[1]
    for row, prompt in zip(rows, answers.prompts_of(task, tokenizer), strict=True):
        turns = tokenizer.pipeline.decode(prompt, skip_special_tokens=False).split("<|im_start|>")[1:]
        assert [turn.split("\n")[0] for turn in turns] == ["user", "assistant"] * 3
        assert [row["instruction"] in turn for turn in turns[::2]] == [False, False, True]
    with pytest.raises(UserError, match="needs over 2 items"):
        load_tasks([str(file)], limit=2, n_shots=2)
    with pytest.raises(UserError, match="line 1: the answer must be short or end in a number"):
        load_tasks([str(write_rows(file, [{"question": "Who?", "answer": "Nobody..." * 20}]))])


@pytest.mark.parametrize(
    ("gold", "reply", "is_right"),
    [
        ("2", " 2\n\nQ: Legs of a spider?\nA: 8", True),
        ("2", "\n\nIt has 2.\n\nQ: And 3?", True),
        ("One is 1.\n\nSo 2.", "One is 1.\n\nSo 2.", True),
        ("29", "They cost $29.00.", True),
        ("2.5", "The tip is $2.50.", True),
        ("15", "She has 15 jars... I think.", True),
        ("1200", "It is 1,200.", True),
        ("0.5", "About .5", True),
        ("-3", "It is 3.", False),
        ("-3", "It is -$3.", True),
        ("3/4", "It is 1/4.", False),
        ("3/4", "It is 3/4.", True),
        ("10:30", "At 9:30.", False),
        ("2 hours 30 minutes", "1 hour 30 minutes", False),
        ("Paris", "It is paris.", True),
        ("Paris", "A Parisian one.", False),
        ("7", "<think>\nMaybe 7.\n\nNo.\n</think>\n\nIt is 8.", False),
        ("7", "<think>\nMaybe 7. hmm hmm", False),
        ("B", "<think>\nOre gives metal.\n</think>\n\nB", True),
        ("B", "答案是B。", True),
        ("B", "The correct answer is:\n\nB. iron", True),
        ("B", " B\nQuestion: is it A?", True),
        ("B", "It is C. A metal, unlike b", False),
    ],
)
def test_a_users_own_task_is_judged_by_what_the_reply_means(gold, reply, is_right):
    row = {"question": "Q", "answer": gold} | ({"choices": list("wxyz")} if gold == "B" else {})
    task = make_task("own", [("", row)])
    (question,) = task.questions
    ends = (end_of_reply(reply[:n], task, question, is_chat=False) for n in range(len(reply) + 1))
    end = next((end for end in ends if end is not None), None)
    assert judge(task, question, reply[:end], is_cut_off=False)[1]["acc"] == is_right
    assert not judge(task, question, reply[:end], is_cut_off=True)[1]["acc"]


def test_the_table_counts_what_went_wrong_and_a_file_has_each_reply(chat_model, tmp_path, capsys, monkeypatch):
    def scored(rows, *flags):
        score.main([str(chat_model), f"--task={write_rows(tmp_path / 'own.jsonl', rows)}", *flags])
        *table, last = capsys.readouterr().out.splitlines()
        return table[0].split(), json.loads(last)

    rows, file = list(map(gsm8k_row, SUMS)), tmp_path / "new/replies.jsonl"
    rows += [{"question": "0?\nAnswer:", "answer": "1"}, {"question": "moon " * 600, "answer": "1"}]
    columns, result = scored(rows, f"--replies={file}")
    records = list(map(json.loads, file.read_text().splitlines()))
    assert columns[-3:] == ["cut_off", "no_answer", "too_long"]
    assert (records[-2]["reply"], records[-2]["no_answer"], result["too_long"]) == ("B", True, 1)
    assert all(row["question"] in record["prompt"] for row, record in zip(rows, records, strict=True))
    assert result["acc"] == pytest.approx(sum(record["acc"] for record in records) / len(rows))
    monkeypatch.setattr(answers, "MAX_NEW_TOKENS", 4)
    _, result = scored(rows[:7])
    assert (result["cut_off"], result["acc"]) == (7, 0)
    choices = [{"query": "moon " * n, "choices": ["a", "b"], "gold": 0} for n in (1, 600)]
    assert scored(choices)[1]["too_long"] == 1
