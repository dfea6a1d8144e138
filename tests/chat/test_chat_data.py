import csv
import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from chats import MANNERS, as_transformers_has_it, chat_tokenizer, conversations, write_chats
from helpers import documents_in, meta_of, prepared
from tokens.conversation_windows import ConversationWindows, best_fit

from chat.template import Template, for_chat
from common.errors import UserError
from common.hub import local_or_hub_folder
from corpus.conversations import Conversation
from corpus.sources import Corpus
from tokenizer import TOKENIZER_FILES, load_tokenizer
from tokens.data_folder import DataFolder

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'Add:\n\n1, "2"'}]
CHAT += [{"role": "assistant", "content": "3"}]
SHAREGPT = [
    {"from": name, "value": turn["content"]} for name, turn in zip(("system", "human", "gpt"), CHAT, strict=True)
]
LAYOUTS = [
    {"id": 1, "messages": CHAT},
    {"conversations": SHAREGPT},
    {"System": "Be brief.", "Instruction": "Add:", "Input": '1, "2"', "Output": "3"},
    {"prompt": CHAT[1]["content"], "completion": "3", "system": "Be brief."},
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
        assert [each.chat.messages for each in Corpus(str(source)).documents() if each.text] == [CHAT], source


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
        ({"messages": [*CHAT, {"role": "tool", "content": "x"}]}, "role 'tool'"),
        ({"messages": [CHAT[1], CHAT[2] | {"tool_calls": [1]}]}, "tool_calls"),
        ({"messages": [CHAT[1], CHAT[2] | {"weight": 0}]}, "a weight"),
        ({"messages": [CHAT[1] | {"content": [{"type": "image"}]}, CHAT[2]]}, "not text"),
        ({"messages": [CHAT[1] | {"content": "\0 </s>"}, CHAT[2]]}, "NUL"),
        ({"messages": [CHAT[1], *CHAT[1:]]}, "roles must alternate"),
        ({"messages": "hello"}, "not a list"),
        ({"prompt": "x", "completion": " "}, "empty answer"),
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


def smollm2_instruct():
    try:
        return local_or_hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer", TOKENIZER_FILES)
    except UserError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("manner", [*MANNERS, "SmolLM2"])
def test_ids_and_scored_tokens_are_those_of_transformers(tmp_path, manner):
    folder, chats = saved(tmp_path, manner) if manner in MANNERS else smollm2_instruct(), conversations(60, odd=True)
    path = write_chats(tmp_path / "val.jsonl", chats)
    data = prepared(
        write_chats(tmp_path / "train.jsonl", chats[:2]), tmp_path / "data", tokenizer=folder, val_corpus=path
    )
    ids, masks = as_transformers_has_it(folder, chats, MANNERS.get(manner, [0, None])[1])
    assert documents_in(data, "val") == ids
    edges = np.flatnonzero(np.diff(np.concatenate(masks), prepend=0, append=0))
    assert np.fromfile(data / "val.answers", "<u8").tolist() == edges.tolist()


@pytest.mark.parametrize("manner", MANNERS)
def test_a_message_that_spells_a_control_token_stays_text(tmp_path, manner):
    tokenizer = load_tokenizer(saved(tmp_path, manner))
    spelled, template = "".join(sorted(tokenizer.special_tokens)), Template(tokenizer)
    controls = [tokenizer.vocab[token] for token in tokenizer.special_tokens]
    chats = [[turn | {"content": text} for turn in CHAT] for text in ("a", spelled)]
    (plain, _), (ids, scored) = template.encode([Conversation(chat, "", 0) for chat in chats])
    assert ids[np.isin(ids, controls)].tolist() == plain[np.isin(plain, controls)].tolist()
    assert tokenizer.decode(ids[scored].tolist()).endswith(spelled)
    assert tokenizer.decode(template.prompt(chats[1][:2])).count(spelled) == 2


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'a' * 2 ** 33 }}", "MemoryError|characters"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "over 10 seconds"),
        ("{% if %}", "Expected an expression"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "never stop"),
    ],
)
def test_a_strangers_template_has_limits(tmp_path, template, cause):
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


def test_rows_hold_every_answer_that_fits_once_and_no_half_one(tmp_path):
    data = prepared(write_chats(tmp_path / "c.jsonl", conversations(200)), tmp_path / "data", tokenizer=saved(tmp_path))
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
