"""A model that is trained on is validated on no text that it has trained on. The oracle is a search of the text."""

import json
import random
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, flags, meta_of, prepared, write_jsonl
from test_changed_text import in_tmp_path, write_notes  # noqa: F401
from test_split import fresh, texts_of

import extend
import train
from nanospark.common.model_folder import splits_of, write_splits
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.text_readers.records import make_document
from nanospark.text_readers.splitter import cut_at


def words_runs(folder, split):
    """The runs of 10 words, and whole documents that are shorter."""
    documents = (text.lower().split() for text in texts_of(folder, split))
    return {tuple(words[n : n + 10]) for words in documents for n in range(max(len(words) - 9, 1))}


def leaked_share(folder, *earlier):
    val = words_runs(folder, "val")
    return len(val & set().union(*(words_runs(each, "train") for each in earlier))) / len(val)


def model_of(data, name, base=None):
    """What preparing reads of a model: its tokenizer and its splits."""
    Path(name).mkdir()
    Path(name, "config.json").write_text('{"nanospark": {}}')
    load_tokenizer(data).save(Path(name))
    write_splits(Path(name), [meta_of(data)["split"], *(splits_of(base) if base else ())])
    return name


def book(seed, n_paragraphs=12):
    return "\n\n".join(fresh(n_paragraphs, seed, 100))


def with_typos(text):
    return " ".join(f"{word}x" if n % 50 == 7 else word for n, word in enumerate(text.split(" ")))


BOOKS, LINES, NOTES = [book(n) for n in range(25)], fresh(900, 0, 8), fresh(150, 200)
CHANGES = {
    "added": (BOOKS, [*BOOKS, book(99, 60)], {}),
    "removed": (BOOKS, BOOKS[:18], {}),
    "edited": (BOOKS, [f"{book(50 + n, 1)}\n{text.replace('the', 'The')}" for n, text in enumerate(BOOKS)], {}),
    "typos": (BOOKS, list(map(with_typos, BOOKS)), {}),
    "rewrapped": (BOOKS, [textwrap.fill(text, 40, subsequent_indent="  ") for text in BOOKS], {}),
    "joined": (BOOKS, ["".join(BOOKS[::-1])], {}),
    "notes joined": (NOTES, ["\n".join(NOTES)], {}),
    "notes edited": (NOTES, [f"Dear diary, {text} That is all." for text in NOTES], {}),
    "cut up": ([book(0, 300)], book(0, 300).split("\n\n"), {}),
    "one file": ([book(0, 300)], [f"A new first line.\n{book(0, 300)}\n\n{book(1, 30)}"], {}),
    "short lines": (["\n".join(LINES[:800])], ["\n".join(LINES)], {"corpus_format": "docu_text", "split_seed": 1}),
    "sentences": (BOOKS, [*BOOKS, book(99)], {"corpus_format": "sent_text", "split_seed": 1}),
    "a larger share": (BOOKS, [*BOOKS, book(99, 60)], {"val_fraction": 0.3}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_continued_run_validates_on_no_text_that_an_earlier_run_trained_on(change, data_dir):
    before, after, settings = CHANGES[change]
    write_notes(before)
    first = prepared("notes", Path("first"), tokenizer=data_dir, **settings | {"split_seed": 0, "val_fraction": 0.05})
    write_notes(after)
    drawn = prepared("notes", Path("drawn"), tokenizer=data_dir, **settings)
    second = prepared("notes", Path("second"), init_from=model_of(first, "model"), **settings)
    assert leaked_share(second, first) <= 0.02 and not leaked_share(second, second)
    assert meta_of(second)["val"]["tokens"] > 0.3 * meta_of(drawn)["val"]["tokens"]
    assert not meta_of(second)["split"]["may_be_seen"]
    letters = [sorted("".join(texts_of(data, "train") + texts_of(data, "val"))) for data in (drawn, second)]
    assert letters[0] == letters[1]  # no text is lost
    assert len({sum(meta_of(data)[split]["sentences"] for split in ("train", "val")) for data in (drawn, second)}) == 1


def test_the_same_text_gets_the_same_split_and_other_text_the_one_it_would_get_anyway(data_dir):
    write_notes(BOOKS)
    model = model_of(first := prepared("notes", Path("first"), tokenizer=data_dir), "model")
    assert words_runs(prepared("notes", Path("again"), init_from=model), "val") >= words_runs(first, "val")
    write_notes([book(77, 90)])
    other, alone = prepared("notes", Path("other"), init_from=model), prepared("notes", Path("alone"), tokenizer=first)
    assert texts_of(other, "val") == texts_of(alone, "val")


def test_a_large_corpus_follows_the_numbers_alone_and_says_when_that_is_not_enough(data_dir, monkeypatch):
    monkeypatch.setattr("nanospark.text_readers.splitter.SMALL_CORPUS_BYTES", 1000)
    write_notes(texts := [book(100, 120), *fresh(100, 200, 250)])
    model = model_of(first := prepared("notes", Path("first"), tokenizer=data_dir, val_fraction=0.15), "model")
    write_notes([*fresh(30, 9), *(textwrap.fill(text, subsequent_indent="  ") for text in texts)])
    second = prepared("notes", Path("second"), init_from=model, val_fraction=0.4)
    assert leaked_share(second, first) <= 0.02 and not meta_of(second)["split"]["may_be_seen"]
    write_notes([f"Dear diary, {text}" for text in texts])
    assert meta_of(prepared("notes", Path("edited"), init_from=model))["split"]["may_be_seen"]


def test_after_a_run_with_a_val_corpus_only_unseen_text_is_held_out(data_dir):
    write_notes(BOOKS[:20])
    first = prepared("notes", Path("first"), tokenizer=data_dir, val_corpus=write_jsonl(Path("v.jsonl"), fresh(3, 999)))
    assert meta_of(prepared("notes", Path("seen"), init_from=model_of(first, "model")))["split"]["may_be_seen"]
    write_notes([*BOOKS[:20], book(70, 40)])
    assert not leaked_share(prepared("notes", Path("second"), init_from="model"), first)


def test_conversations_keep_their_split_and_the_runs_before_the_last_count_too():
    def chats(numbers):
        turns = [[{"role": "user", "content": f"Q{n}?"}, {"role": "assistant", "content": f"A{n}."}] for n in numbers]
        return write_jsonl(Path("chats.jsonl"), turns)

    def answers(folder, split):
        ids, edges = np.fromfile(folder / f"{split}.bin", "<u2"), np.fromfile(folder / f"{split}.answers", "<i8")
        return {load_tokenizer(folder).decode(ids[start:end].tolist()) for start, end in edges.reshape(-1, 2)}

    settings = {"val_fraction": 0.2, "seq_len": 32}
    first = prepared(chats(range(60)), Path("first"), vocab_size=300, **settings)
    second = prepared(chats(range(60, 80)), Path("second"), init_from=model_of(first, "one"), **settings)
    last = prepared(chats(range(100)), Path("last"), init_from=model_of(second, "two", "one"), split_seed=1, **settings)
    assert answers(last, "val") >= answers(first, "val") | answers(second, "val")
    assert not answers(last, "val") & (answers(first, "train") | answers(second, "train"))
    assert answers(last, "train") | answers(last, "val") == {f"A{n}." for n in range(100)}


def train_on(base, name):
    keys = flags(corpus=Path("notes").resolve(), data_dir=f"data_{name}", out_dir=name, seq_len=32, max_steps=2)
    train.main([*keys, f"--init_from={base}", "--compile=False", "--batch_size=2"])
    return Path(f"data_{name}")


@pytest.fixture
def first():
    write_notes(BOOKS[:6])
    train.main(["--corpus=notes", *flags(**TINY, vocab_size=300)])
    write_notes(BOOKS[:10])
    return Path("data/notes").resolve()


def test_the_model_folder_is_all_that_a_later_run_needs(first, capsys):
    first = first.rename("moved")
    shutil.copytree("out/notes/final", "copy")
    extend.main(["out/notes/checkpoints/step_00000008", "--corpus=notes", "--new_tokens=20", "--out_dir=extended"])
    for base in ("copy", "extended"):
        assert leaked_share(train_on(base, f"from_{base}"), first) <= 0.02
        assert "% on " in capsys.readouterr().err
    assert len(splits_of("from_copy")) == 2
    train.main(["--corpus=notes", *flags(**TINY, tokenizer="copy", data_dir="by_itself", out_dir="anew")])
    train.main(flags(data_dir="by_itself", out_dir="unfair", init_from="copy", max_steps=2))
    assert "no fair measure on notes" in capsys.readouterr().err


def test_a_model_without_splits_is_validated_on_its_own_split_or_reports_no_gain(first, capsys, monkeypatch):
    Path("out/notes/final/split.json").unlink()
    shutil.copytree("notes", "elsewhere/notes")
    monkeypatch.chdir("elsewhere")
    second = train_on("../out/notes", "second")
    assert texts_of(second, "val") == texts_of(first, "val") and not leaked_share(second, second)
    assert "% on " in capsys.readouterr().err
    assert leaked_share(train_on("second", "third"), first, second) <= 0.02
    shutil.rmtree(first)
    capsys.readouterr()
    for base, name in (("../out/notes", "fourth"), ("fourth", "fifth")):
        train_on(base, name)
        said = capsys.readouterr().err
        assert "may have trained on the validation text" in said and "% on " not in said


def test_a_model_folder_holds_no_text(data_dir):
    turns = [[{"role": "user", "content": "A stock question"}, {"role": "assistant", "content": n}] for n in "ab"]
    chats = [turns[0] + [turn | {"content": f"Q{n}?"} for turn in turns[1]] for n in range(60)]
    split = meta_of(prepared(write_jsonl(Path("chats.jsonl"), chats), Path("data"), tokenizer=data_dir))["split"]
    assert len(split["stock"]) == 1 and "question" not in json.dumps(split)


@pytest.mark.parametrize("seed", range(20))
def test_cutting_a_document_loses_no_character_and_holds_out_at_least_what_was_asked(seed):
    chance = random.Random(seed)
    text = "".join(chance.choices(["a", "ö", "학", "😀", " ", "\n", "word", "語" * 20], k=60))
    document = make_document(f"{text}.", "")
    edges = sorted(chance.sample(range(len(document.letters()) + 1), 4))
    parts = cut_at(document, edges)
    assert "".join(part.text for part, _ in parts) == document.text
    is_held_out = np.concatenate([[flag] * len(part.letters()) for part, flag in parts])
    assert is_held_out[edges[0] + 3 : edges[1]].all() and is_held_out[edges[2] + 3 : edges[3]].all()
