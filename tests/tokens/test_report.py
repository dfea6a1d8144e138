"""People see their data before they pay for a run: the report, --dedup, --show, and scoring a data folder."""

import json
import random
import re

import numpy as np
import pytest
from helpers import ROOT, column, documents_in, flags, meta_of, prepared, tiny_flags, train_tiny, write_jsonl

import prepare
import score
import train
from common.errors import UserError
from corpus.dedup import SeenSet
from tokenizer import load_tokenizer
from tokens.report import SPAN, STRIDE, val_overlap

FOOTER = " All rights are reserved by the publisher, and no part of this page may be copied without leave." * 2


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


def test_duplicates_and_a_leak_behind_another_footer_are_warned_of_repeated_and_dropped(tmp_path, capsys):
    own, held_out = fresh(30, 0), fresh(30, 1)
    training = [*own * 3, *(f"Page {n}. {text} The end." for n, text in enumerate(held_out[:15]))]
    report = report_of(tmp_path, training, held_out)
    assert report["duplicates"] == 60
    assert report["val_overlap"] == pytest.approx(0.5, abs=0.03)
    capsys.readouterr()
    train_tiny(tmp_path / "data", tmp_path / "run", max_steps=1)
    said = capsys.readouterr().err
    assert len(report["warnings"]) == 2
    assert all(warning in said for warning in report["warnings"])

    report = report_of(tmp_path, training, held_out, "clean", dedup=True)
    tokenizer = load_tokenizer(tmp_path / "clean")
    assert [tokenizer.decode(ids) for ids in documents_in(tmp_path / "clean", "train")] == own
    assert (report["warnings"], report["val_overlap"], report["dropped"]["copies_of_validation_text"]) == ([], 0, 15)


def test_dedup_finds_short_and_buried_copies_and_spares_a_shared_footer(tmp_path):
    held_out = [*(text + FOOTER for text in fresh(9, 1, 20)), "A short one.", *fresh(1, 2)]
    copies = ["A short one.", " ".join([*fresh(4, 3), held_out[-1], *fresh(4, 4)]), held_out[-1][:300]]
    report = report_of(tmp_path, [*(text + FOOTER for text in fresh(20, 0, 20)), *copies], held_out, dedup=True)
    assert report["dropped"]["copies_of_validation_text"] == 3
    assert meta_of(tmp_path / "data")["train"]["documents"] == 20


def test_dedup_also_guards_a_split_that_is_drawn(tmp_path):
    source = write_jsonl(
        tmp_path / "a.jsonl", [f"{text} Printed on day {n}." for n in range(3) for text in fresh(60, 0)]
    )
    overlaps = [
        meta_of(prepared(source, tmp_path / str(dedup), vocab_size=300, dedup=dedup))["report"]["val_overlap"]
        for dedup in (False, True)
    ]
    assert overlaps[0] > 0.9
    assert overlaps[1] == 0


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("seed", range(3))
def test_the_overlap_is_that_of_a_plain_search(tmp_path, dtype, seed):
    chance = np.random.default_rng(seed)
    training, validation = (chance.integers(4096, size=size).astype(dtype) for size in (2**19 + 5000, 9000))
    for start, place in [(2**19 - 20, 0), *chance.integers((2**19, 8500), size=(20, 2))]:
        length = chance.integers(20, 400)
        validation[place : place + length] = training[start : start + length]
    training.tofile(tmp_path / "train.bin"), validation.tofile(tmp_path / "val.bin")
    spans, covered = {training[n : n + SPAN].tobytes() for n in range(0, len(training), STRIDE)}, np.zeros(9000)
    for place in range(9000 - SPAN + 1):
        covered[place : place + SPAN] += validation[place : place + SPAN].tobytes() in spans
    assert val_overlap(tmp_path, np.dtype(dtype), np.array([9000]), np.array([False])) == (covered > 0).mean() > 0.2


def test_the_seen_set_is_a_set():
    seen, plain, chance = SeenSet(), set(), np.random.default_rng(0)
    for size in chance.integers(40, size=60):
        numbers = chance.integers(500, size=size)
        assert seen.add(numbers).tolist() == [n not in plain and not plain.add(n) for n in numbers.tolist()]


def test_skipped_files_a_configs_cap_and_a_small_split_are_named(tmp_path):
    (books := tmp_path / "books").mkdir()
    write_jsonl(books / "a.jsonl", fresh(20, 0))
    for name in ("b.html", "c.HTML", "d.epub"):
        (books / name).touch()
    (tmp_path / "c.py").write_text("max_docs = 10")
    prepare.main([str(tmp_path / "c.py"), *flags(corpus=books, data_dir=tmp_path / "data", vocab_size=300)])
    report = meta_of(tmp_path / "data")["report"]
    assert (report["files_read"], report["files_skipped"], report["caps_hit"]) == (
        1,
        {".html": 2, ".epub": 1},
        ["max_docs"],
    )
    assert re.search("3 of 4 files.*too few to trust.*the config's max_docs=10", " ".join(report["warnings"]))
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
