import csv
import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from chats import MANNERS, chat_tokenizer, conversations, write_chats
from helpers import ROOT, documents_in, meta_of, prepared

from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.objectives.chat import ConversationWindows, best_fit
from nanospark.text_readers.conversations import Conversation, trained_indexes
from nanospark.text_readers.sources import Corpus
from nanospark.token_files.chat_template import CHATML, Template, for_chat
from nanospark.token_files.data_folder import DataFolder

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'Add:\n\n1, "2"'}]
CHAT += [{"role": "assistant", "content": "3"}]
SHAREGPT = [
    {"from": name, "value": turn["content"]} for name, turn in zip(("system", "human", "gpt"), CHAT, strict=True)
]
INPUTS = ROOT / "tests/inputs/chat"
LAYOUTS = [
    {"id": 1, "messages": CHAT},
    {"conversations": SHAREGPT},
    {"System": "Be brief.", "Instruction": "Add:", "Input": '1, "2"', "Output": "3"},
    {"prompt": CHAT[1]["content"], "completion": "3", "system": "Be brief."},
    {"prompt": CHAT[:2], "completion": CHAT[2:], "label": True},
    {"instruction": "Add:", "context": '1, "2"', "response": "3", "system_prompt": "Be brief.", "category": "sums"},
    {"question": CHAT[1]["content"], "answer": 3, "system": "Be brief."},
    {"prompt": CHAT[1]["content"], "chosen": "3", "rejected": "4", "system": "Be brief."},
    {"prompt": CHAT[1]["content"], "chosen": CHAT, "rejected": [*CHAT[:2], CHAT[2] | {"content": "4"}]},
    {"text": "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in CHAT)},
]


def saved(tmp_path, manner="qwen3", template=None):
    tokenizer = chat_tokenizer(manner)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    return tmp_path / "tokenizer"


@pytest.mark.parametrize("record", LAYOUTS)
def test_every_layout_in_every_kind_of_source(tmp_path, record):
    (tmp_path / "hub").mkdir()
    (tmp_path / "a.json").write_text("\ufeff" + json.dumps([record], indent=1))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps(record).encode() + b"\r\n"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "hub/train.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [json.dumps(value) if isinstance(value, list) else value for value in record.values()]
        csv.writer(file, delimiter=";").writerows([record, cells, []])
    for source in (*tmp_path.iterdir(), f"hf:{tmp_path / 'hub'}"):
        for layout in ("auto", "chat"):
            assert [each.chat.messages for each in Corpus(str(source), layout).documents() if each.text] == [CHAT]


def test_a_record_with_a_text_stays_text_unless_chat_is_asked_for(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"text": "plain", "chosen": CHAT} | LAYOUTS[2]))
    assert next(Corpus(str(path)).documents()).chat is None
    assert next(Corpus(str(path), "chat").documents()).chat.messages == CHAT
    assert next(Corpus(str(path), field="chosen").documents()).chat.messages == CHAT


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": CHAT[:2]}, "no assistant turn"),
        ({"messages": CHAT[2:]}, "before the first user turn"),
        ({"messages": [*CHAT, {"role": "judge", "content": "x"}]}, "role 'judge'"),
        ({"messages": [CHAT[1], CHAT[2] | {"tool_calls": [1]}]}, "tool call that is not an object"),
        ({"messages": [CHAT[1], CHAT[2] | {"weight": 0.5}]}, "weight=0.5"),
        ({"messages": [CHAT[1] | {"train": True}, CHAT[2]]}, "train set on a user turn"),
        ({"messages": [CHAT[1], {"role": "assistant", "text": "x"}]}, "no content"),
        ({"messages": CHAT, "loss_mask": [0, 1]}, "2 values in loss_mask"),
        ({"messages": CHAT, "label": 0}, "label 0"),
        ({"messages": CHAT, "images": ["a.png"]}, "field images"),
        ({"messages": CHAT, "context": "A passage."}, "column context"),
        ({"messages": CHAT, "system_prompt": "Be long."}, "column system_prompt"),
        ({"question": "x", "response": "One.", "answer": "Two."}, "column answer"),
        ({"text": "<|im_start|>user\nx<|im_end|>\n<|im_start|>assistant\ncut"}, "no conversation"),
        ({"messages": [CHAT[1] | {"content": [{"type": "image"}]}, CHAT[2]]}, "not text"),
        ({"messages": [CHAT[1] | {"content": "\0 </s>"}, CHAT[2]]}, "NUL"),
        ({"messages": [CHAT[1], *CHAT[1:]]}, "roles must alternate"),
        ({"chosen": "Human: a Assistant: b", "rejected": "Human: a Assistant: c"}, "no prompt"),
        ({"messages": "hello"}, "not a list"),
        ({"text": "x"}, "no conversation"),
    ],
)
def test_an_unusable_conversation_stops_the_preparation_with_its_file_and_line(tmp_path, record, cause):
    path = write_chats(tmp_path / "chats.jsonl", conversations(5))
    path.write_text(path.read_text() + json.dumps(record))
    with pytest.raises(UserError, match=rf"chats\.jsonl: line 6.*{cause}"):
        prepared(path, tmp_path / "data", tokenizer=saved(tmp_path, "mistral"), corpus_format="chat")
    assert not (tmp_path / "data/meta.json").exists()


def test_text_and_conversations_in_one_corpus_are_refused(tmp_path):
    (tmp_path / "corpus").mkdir()
    write_chats(tmp_path / "corpus/m.jsonl", conversations(5))
    for name in ("z.txt", "a.txt"):
        (tmp_path / "corpus" / name).write_text("A note.")
        with pytest.raises(UserError, match=r"both plain text and conversations \(.*m\.jsonl"):
            prepared(tmp_path / "corpus", tmp_path / f"data_{name}", tokenizer=saved(tmp_path))


def test_the_data_folder_holds_each_sequence_with_its_mask(tmp_path):
    folder, chats = saved(tmp_path, "qwen3"), conversations(20, odd=True)
    train, val = write_chats(tmp_path / "a.jsonl", conversations(3, seed=1)), write_chats(tmp_path / "b.jsonl", chats)
    data = DataFolder(prepared(train, tmp_path / "data", tokenizer=folder, val_corpus=val))
    template = Template(data.tokenizer)
    expected = [sequence for chat in chats for sequence in template.encode(Conversation(chat, ""))]
    assert len(expected) > len(chats)
    windows = ConversationWindows(data, "val", seq_len=2048, pack=False)
    rows = windows.read(np.arange(windows.count))
    stored = documents_in(data.path, "val")
    masks = [scored[: len(ids)] > 0 for scored, ids in zip(rows.scored, stored, strict=True)]
    np.testing.assert_equal(list(zip(stored, masks, strict=True)), expected)


def trained_answers(path):
    chats = [document.chat for document in Corpus(str(path), "chat").documents() if document.text]
    return [chat.messages[index]["content"] for chat in chats for index in trained_indexes(chat.messages)]


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("turns-marked-not-to-train.jsonl", "1 2 3 4 5 7 9"),
        ("history-in-prompt.jsonl", "1 2 3"),
        ("thinking-field.jsonl", "1 2 3 4"),
        ("chatml-in-text-column.jsonl", " ".join(map(str, range(1, 21)))),
    ],
)
def test_only_the_answers_that_the_data_asks_for_are_trained(name, answers):
    assert trained_answers(INPUTS / name) == answers.split()


def test_marks_in_a_csv_and_answers_that_look_like_json(tmp_path):
    rows = [["question", "answer", "weight", "label"], ["a", "no", "0", ""], ["b", "no", "", "False"]]
    rows += [["c", '{"role": "cook"}', "1.0", "TRUE"], ["d", "[1, 2]", "", "sports"]]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    assert trained_answers(tmp_path / "a.csv") == ['{"role": "cook"}', "[1, 2]"]


def test_a_passage_and_a_system_prompt_reach_the_prompt():
    system, question, _ = next(Corpus(str(INPUTS / "context-column.jsonl")).documents()).chat.messages
    assert system == {"role": "system", "content": "SYSTEM Be brief"}
    assert question["content"] == "Who owns boat 0?\n\nPASSAGE Boat 0 belongs to the miller."


def test_empty_answers_are_left_out_and_counted(tmp_path, capsys):
    meta = meta_of(prepared(INPUTS / "alpaca-with-empty-outputs.json", tmp_path / "data", tokenizer=saved(tmp_path)))
    assert meta["train"]["answers"] + meta["val"]["answers"] == 18
    assert "2 records whose answers are empty" in capsys.readouterr().err


@pytest.mark.parametrize("openings", [["Hi"], ["Good morning, I could use some help. OK?"], ["Hi", "Hello", "Hey"]])
def test_a_greeting_does_not_decide_the_split_but_a_real_question_does(tmp_path, openings):
    def chat(n):
        turns = [openings[n % len(openings)], "Hello.", f"What is {n // 2} plus 1?", "A sum.", f"And {n}?", "Too."]
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]

    path = write_chats(tmp_path / "c.jsonl", map(chat, range(200)))
    data = prepared(path, tmp_path / "data", tokenizer=saved(tmp_path, template=CHATML), val_fraction=0.2)
    tokenizer = load_tokenizer(data)
    train, val = ([tokenizer.decode(ids).split("\n")[5] for ids in documents_in(data, s)] for s in ("train", "val"))
    assert 24 <= len(val) <= 56
    assert len(train) + len(val) == 200
    assert not set(train) & set(val)


@pytest.mark.parametrize("name", ["long-shared-system-prompt.jsonl", "three-greetings.jsonl"])
def test_a_shared_system_prompt_or_greeting_is_not_a_copy(tmp_path, name):
    meta = meta_of(prepared(INPUTS / name, tmp_path / "data", tokenizer=saved(tmp_path, template=CHATML)))
    assert meta["train"]["documents"] + meta["val"]["documents"] == len((INPUTS / name).read_text().splitlines())
    assert "greetings" in name or meta["report"]["val_overlap"] < 0.1


@pytest.mark.parametrize("manner", MANNERS)
def test_a_message_that_spells_a_control_token_stays_text(tmp_path, manner):
    tokenizer = load_tokenizer(saved(tmp_path, manner))
    spelled, template = "".join(sorted(tokenizer.special_tokens)), Template(tokenizer)
    controls = [tokenizer.vocab[token] for token in tokenizer.special_tokens]
    chats = [[turn | {"content": text} for turn in CHAT] for text in ("a", spelled)]
    [(plain, _)], [(ids, scored)] = (template.encode(Conversation(chat, "")) for chat in chats)
    assert ids[np.isin(ids, controls)].tolist() == plain[np.isin(plain, controls)].tolist()
    assert tokenizer.decode(ids[scored].tolist()).endswith(spelled)
    assert tokenizer.decode(template.prompt(chats[1][:2])).count(spelled) == 2


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'a' * 2 ** 33 }}", "MemoryError|characters"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "over 2 seconds"),
        ("{% if %}", "Expected an expression"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "never stop"),
    ],
)
def test_a_strangers_template_has_limits(tmp_path, template, cause, monkeypatch):
    monkeypatch.setattr("nanospark.token_files.chat_sandbox.MAX_SECONDS", 2)
    with pytest.raises(UserError, match=cause):
        for_chat(load_tokenizer(saved(tmp_path, template=template)))


def test_conversations_that_share_their_first_turn_share_a_split(tmp_path):
    chats = [[CHAT[0], CHAT[1] | {"content": f"Q{n % 20}"}, CHAT[2] | {"content": f"A{n}"}] for n in range(100)]
    data = prepared(write_chats(tmp_path / "c.jsonl", chats), tmp_path / "data", vocab_size=300, val_fraction=0.4)
    tokenizer = load_tokenizer(data)
    train, val = (
        {tokenizer.decode(ids).split("\n")[3] for ids in documents_in(data, split)} for split in ("train", "val")
    )
    assert train
    assert val
    assert not train & val
    assert meta_of(data)["report"]["duplicates"] == 0


def test_answers_that_both_splits_have_are_a_leak(tmp_path):
    answer = CHAT[2] | {"content": " ".join(map(str, range(100)))}
    paths = [write_chats(tmp_path / f"{q}.jsonl", [[CHAT[1] | {"content": q * 200}, answer]]) for q in "ab"]
    data = prepared(paths[0], tmp_path / "data", tokenizer=saved(tmp_path), val_corpus=paths[1])
    assert meta_of(data)["report"]["val_overlap"] > 0.9


def test_a_text_file_that_shows_chatml_stays_text(tmp_path):
    (path := tmp_path / "example.txt").write_text(LAYOUTS[-1]["text"])
    assert [document.chat for document in Corpus(str(path)).documents()] == [None]


def test_rows_hold_every_answer_that_fits_once_and_no_half_one(tmp_path):
    data = prepared(
        write_chats(tmp_path / "c.jsonl", conversations(200)),
        tmp_path / "data",
        tokenizer=saved(tmp_path, template=CHATML),
    )
    folder = DataFolder(data)
    end = folder.tokenizer.vocab["<|im_end|>"]
    whole = ConversationWindows(folder, "train", 1000, pack=True)
    rows = whole.read(np.arange(whole.count))
    assert (rows.scored * (rows.tokens == end)).sum() == folder.meta["train"]["answers"]
    assert whole.n_cut == whole.n_left_out == 0
    assert rows.lengths[:-1].mean() > 950

    short = ConversationWindows(folder, "train", 50, pack=False)
    rows = short.read(np.arange(short.count))
    lasts = np.arange(short.count), rows.lengths - 1
    assert (rows.tokens[lasts] == end).all()
    assert rows.scored[lasts].all()
    n_long = sum(len(ids) - 1 > 51 for ids in documents_in(data, "train"))  # a line break follows the last answer
    assert short.n_cut > 0 < short.n_left_out
    assert short.n_cut + short.n_left_out == n_long
    with pytest.raises(UserError, match="no conversation"):
        ConversationWindows(folder, "train", 8, pack=True)


def test_best_fit_places_each_once():
    for seed in range(20):
        lengths = np.random.default_rng(seed).integers(1, 33, 50)
        rows = best_fit(lengths, 32)
        assert sorted(np.concatenate(rows)) == list(range(50))
        assert max(lengths[row].sum() for row in rows) <= 32
        assert len(rows) <= 1.25 * lengths.sum() / 32 + 1
