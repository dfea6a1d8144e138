"""People see their data before they pay for a run: the report, --dedup, --show, and scoring a data folder."""

import json
import random
import re

import numpy as np
import pytest
from helpers import ROOT, column, documents_in, meta_of, prepared, tiny_flags, train_tiny, write_jsonl

import score
import train
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.text_readers.splits import SeenSet


def fresh(count, seed, n_words=150):
    chance = random.Random(seed)
    return [" ".join("".join(chance.choices("etaoinshr", k=5)) for _ in range(n_words)) for _ in range(count)]


def report_of(tmp_path, training, validation, name="data", **settings):
    sources = [write_jsonl(tmp_path / file, texts) for file, texts in (("a.jsonl", training), ("b.jsonl", validation))]
    return meta_of(prepared(sources[0], tmp_path / name, val_corpus=sources[1], vocab_size=300, **settings))["report"]


def test_clean_text_gets_no_warning(tmp_path, capsys):
    report = report_of(tmp_path, fresh(50, 0), fresh(30, 1))
    lengths = list(map(len, documents_in(tmp_path / "data", "train")))
    assert (report["documents"], report["duplicates"], report["val_overlap"], report["caps_hit"]) == (80, 0, 0, [])
    assert list(report["document_tokens"]["train"].values()) == [min(lengths), int(np.median(lengths)), max(lengths)]
    assert "warning" not in capsys.readouterr().err


def test_duplicates_are_reported_when_preparing_and_training_and_dedup_drops_them(tmp_path, capsys):
    own, held_out = fresh(30, 0), fresh(30, 1)
    report = report_of(tmp_path, own * 3, held_out)
    assert report["duplicates"] == 60
    capsys.readouterr()
    train_tiny(tmp_path / "data", tmp_path / "run", max_steps=1)
    (warning,) = report["warnings"]
    assert warning in capsys.readouterr().err

    report = report_of(tmp_path, own * 3, held_out, "clean", dedup=True)
    tokenizer = load_tokenizer(tmp_path / "clean")
    assert [tokenizer.decode(ids) for ids in documents_in(tmp_path / "clean", "train")] == own
    assert (report["warnings"], report["dropped"]) == ([], {"repeated_documents": 60})


def test_the_seen_set_is_a_set():
    seen, plain, chance = SeenSet(), set(), np.random.default_rng(0)
    for size in chance.integers(40, size=60):
        numbers = chance.integers(500, size=size)
        assert seen.add(numbers).tolist() == [n not in plain and not plain.add(n) for n in numbers.tolist()]


def test_skipped_files_limits_and_a_small_split_are_reported(tmp_path):
    (books := tmp_path / "books").mkdir()
    write_jsonl(books / "a.jsonl", fresh(20, 0))
    for name in ("b.png", "c.PNG", "d.zip"):
        (books / name).write_bytes(bytes(9))
    report = meta_of(prepared(books, tmp_path / "data", vocab_size=300, max_docs=10))["report"]
    assert (report["files_read"], report["files_skipped"]) == (1, {".png": 2, ".zip": 1})
    assert report["caps_hit"] == ["max_docs"]
    assert "its loss is noisy" in report["warnings"][0]
    for name, cap, hit in (("all", {"max_docs": 20}, []), ("tokens", {"max_tokens": 2000}, ["max_tokens"])):
        assert meta_of(prepared(books, tmp_path / name, vocab_size=300, **cap))["report"]["caps_hit"] == hit


def shown(capsys, data, out, **settings):
    assert train.main(tiny_flags(data, out, show=3, **settings)) == 0
    assert not out.exists()
    rows = capsys.readouterr().out.split("\n\nrow ")[1:]
    return [dict(line[2:].split(": ", 1) for line in row.splitlines()[1:]) for row in rows]


def test_show_prints_ends_padding_and_what_is_scored(tmp_path, capsys):
    texts = [f"No {n} spells <|endoftext|>\nas text" for n in range(200)]
    data = prepared(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "data", vocab_size=300)
    rows = shown(capsys, data, tmp_path / "run", pack=False)
    assert len(rows) == 3
    for row in rows:
        text, n_padding = re.fullmatch(r"(.*)⟦<\|endoftext\|>⟧⟦(\d+) padding⟧", row["input"]).groups()
        assert text.replace("↵", "\n") in texts
        assert row["scored"].endswith(f"as text⟦<|endoftext|>⟧⟦{int(n_padding) + 1} not scored⟧")


@pytest.mark.parametrize(
    ("objective", "corrupted"), [("electra", "mask"), ("bert", "→"), ("t5", "<extra_id_0>"), ("bart", "mask")]
)
def test_show_prints_corruptions(tmp_path, capsys, objective, corrupted):
    rows = shown(capsys, ROOT / "tests/fixtures/v1/denoising_data", tmp_path / "run", objective=objective, seq_len=8)
    assert any(corrupted in (row["input"] + row["scored"]).lower() for row in rows)


def test_a_data_folder_scores_as_its_run_validated(finished_run, data_dir, tmp_path, corpus, capsys):
    score.main([str(finished_run), f"--corpus={data_dir}"])
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    for key in ("loss", "bits_per_byte"):
        assert scores[key] == pytest.approx(column(finished_run, f"val_{key}")[-1], abs=1e-5)
    score.main([str(finished_run), f"--corpus={data_dir}", "--limit=2"])
    assert (
        json.loads(capsys.readouterr().out.splitlines()[-1])["tokens"]
        == sum(map(len, documents_in(data_dir, "val")[:2])) - 1
    )
    with pytest.raises(UserError, match="another tokenizer"):
        score.main([str(finished_run), f"--corpus={prepared(corpus, tmp_path, vocab_size=300)}"])


def test_adopted_files_that_are_full_of_the_unknown_token_get_a_warning(tmp_path, corpus):
    from nanospark.common.tokenizer_files import load_tokenizer
    from nanospark.token_files.adopt import adopt

    tokenizer = load_tokenizer(prepared(corpus, tmp_path / "made", tokenizer_kind="unigram", vocab_size=200))
    for split in ("train", "val"):
        np.array([tokenizer.vocab["<unk>"], 50, 51, 52] * 100, "<u2").tofile(tmp_path / f"{split}.bin")
    adopt(tmp_path, tokenizer)
    assert "25.0% of the training tokens are the unknown token" in str(meta_of(tmp_path)["report"]["warnings"])
