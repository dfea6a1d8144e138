"""The validation split has the right size, and its text is not trained on. The oracle is a plain search of the text."""

import random
import textwrap

import numpy as np
import pytest
from helpers import documents_in, meta_of, prepared, write_jsonl
from tokenizers import processors

from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.token_files.data_folder import DataFolder

FOOTER = " All rights are reserved by the publisher, and no part of this page may be copied without leave." * 3


def fresh(count, seed, n_words=150):
    chance = random.Random(seed)
    return [" ".join("".join(chance.choices("etaoinshr", k=5)) for _ in range(n_words)) for _ in range(count)]


def texts_of(folder, split):
    return list(map(load_tokenizer(folder).decode, documents_in(folder, split)))


def leaked_share(folder):
    """Of the validation split's runs of 30 words, the share that occurs in training."""
    train, val = (
        {tuple(words[n : n + 30]) for words in map(str.split, texts_of(folder, split)) for n in range(len(words) - 29)}
        for split in ("train", "val")
    )
    return len(train & val) / len(val)


def val_share(folder):
    return meta_of(folder)["val"]["tokens"] / sum(meta_of(folder)[split]["tokens"] for split in ("train", "val"))


@pytest.fixture
def prepare(tmp_path, data_dir):
    def run(training, validation=None, **settings):
        if validation:
            settings["val_corpus"] = write_jsonl(tmp_path / "b.jsonl", validation)
        source = write_jsonl(tmp_path / "a.jsonl", training)
        return DataFolder(prepared(source, tmp_path / "data", **{"tokenizer": data_dir} | settings)).path

    return run


@pytest.mark.parametrize("seed", range(3))
def test_a_novel_and_a_note_are_split_by_size_and_nothing_is_lost(prepare, seed):
    texts = ["\n\n".join(fresh(650, 0)), *fresh(1, 1, 250)]
    folder = prepare(texts, split_seed=seed)
    assert 0.055 < val_share(folder) < 0.085
    parts = sorted(texts_of(folder, "train") + texts_of(folder, "val"), key="".join(texts).index)
    assert "".join(parts) == "".join(texts)
    assert len(parts) <= 20  # it is cut only around the 8 or 9 passages that make up 40 kB


def test_a_large_corpus_of_long_documents_is_split_by_size_too(prepare, monkeypatch):
    monkeypatch.setattr("nanospark.text_readers.splitter.SMALL_CORPUS_BYTES", 1000)
    monkeypatch.setattr("nanospark.text_readers.splitter.LONG_DOCUMENT_BYTES", 1000)
    assert val_share(prepare(["\n\n".join(fresh(200, n)) for n in range(2)], val_fraction=0.2)) == pytest.approx(
        0.2, 0.3
    )


@pytest.mark.parametrize("n_words", [40, 300])
@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize(
    "change",
    [lambda text: f"{text} \n", lambda text: textwrap.fill(text), lambda text: f"Page 7. {text} The end."],
    ids=["trailing", "wrapped", "footer"],
)
def test_near_copies_are_not_in_both_splits(prepare, change, is_given, n_words):
    texts, others = fresh(40, 0, n_words), fresh(10, 1, n_words)
    copies = list(map(change, texts))
    folder = prepare(others + copies, texts) if is_given else prepare(others + texts + copies, val_fraction=0.1)
    assert leaked_share(folder) == 0
    if is_given:
        assert (texts_of(folder, "train"), texts_of(folder, "val")) == (others, texts)
    else:
        assert 0.05 < val_share(folder) < 0.15


@pytest.mark.parametrize("n_repeats", [2, 12, 60])
@pytest.mark.parametrize("shuffled", [False, True])
def test_passages_repeated_inside_one_file_are_not_in_both_splits(prepare, n_repeats, shuffled):
    paragraphs = fresh(480 // n_repeats, 0, 100) * n_repeats
    if shuffled:
        random.Random(0).shuffle(paragraphs)
    folder = prepare(["\n\n".join(paragraphs)])
    assert leaked_share(folder) < 0.02
    assert 0.01 < val_share(folder) < 0.15
    assert meta_of(folder)["train"]["bytes"] > 0.5 * len("".join(paragraphs))


def test_a_large_corpus_is_searched_at_every_16th_token_across_chunks(prepare, monkeypatch):
    monkeypatch.setattr("nanospark.token_files.leaks.EXACT_TOKENS", 1)
    monkeypatch.setattr("nanospark.token_files.leaks.CHUNK", 1000)
    held_out, others = [text.replace("t ", "t\n") for text in fresh(20, 0)], fresh(10, 1)
    folder = prepare(others + [text.replace("\n", "  \n") for text in held_out], held_out)
    assert texts_of(folder, "train") == others


def test_templates_quotations_and_repeats_within_training_stay(prepare):
    held_out = [*(text + FOOTER for text in fresh(2, 1, 20)), *fresh(1, 2, 400)]
    training = [*(text + FOOTER for text in fresh(20, 0, 20)), *fresh(2, 3) * 3, held_out[-1][:200] + fresh(1, 4)[0]]
    assert texts_of(prepare(training, held_out), "train") == training


def test_a_cut_inside_a_document_keeps_the_indexes_and_the_bos_right(prepare, tmp_path, data_dir):
    pipeline = load_tokenizer(data_dir).pipeline
    pipeline.add_special_tokens(["<s>"])
    pipeline.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 320)])
    pipeline.save(str(tmp_path / "bos.json"))
    before, copied, after, last = (fresh(3, seed, 60) for seed in range(4))
    folder = prepare([before + copied + after, last], [copied], tokenizer=tmp_path / "bos.json")
    texts = texts_of(folder, "train")
    assert [text.strip() for text in texts] == list(map(" ".join, (before, after, last)))
    assert {(ids[0], ids[-1], ids.count(0)) for ids in documents_in(folder, "train")} == {(320, 0, 1)}
    assert meta_of(folder)["train"]["bytes"] == sum(map(len, texts))
    ids, starts = np.fromfile(folder / "train.bin", "<u2"), np.fromfile(folder / "train.sentences", "<i8")
    sentences = [load_tokenizer(folder).decode(part.tolist()).strip() for part in np.split(ids, starts)[1:]]
    assert list(filter(None, sentences)) == before + after + last


def test_a_val_corpus_that_copies_the_whole_corpus_is_refused(prepare):
    with pytest.raises(UserError, match="leaves nothing to train on"):
        prepare([f"{text} The end." for text in fresh(5, 0)], fresh(5, 0))


def test_one_sentence_over_and_over_is_prepared_with_a_warning(prepare, capsys):
    prepare(["All work and no play makes a dull model. " * 2000])
    assert "of the validation text also occurs in training, such as" in capsys.readouterr().err
