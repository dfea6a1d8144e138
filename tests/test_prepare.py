import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from helpers import documents_in, make_documents, meta_of, prepared, run, snapshot, train_tiny, write_jsonl

import prepare
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import Tokenizer, load_tokenizer
from nanospark.model_files.models import load_model
from nanospark.token_files import writer as bin_writer
from nanospark.token_files.data_folder import DataFolder


def texts_of(folder, split):
    tokenizer = load_tokenizer(folder)
    return [tokenizer.decode(ids) for ids in documents_in(folder, split)]


def test_every_document_is_kept_whole_in_one_split_with_one_eos(tmp_path, capsys):
    texts = [*make_documents(100), "spells <|endoftext|> as text", "long " * 200]
    folder = prepared(
        write_jsonl(tmp_path / "a.jsonl", [*texts, "", " \n", *texts]),
        tmp_path / "data",
        vocab_size=300,
        val_fraction=0.2,
    )
    train, val = texts_of(folder, "train"), texts_of(folder, "val")
    assert sorted(train + val) == sorted(texts * 2)
    assert not set(train) & set(val)
    assert 20 < len(val) < 70
    assert "2 empty documents" in capsys.readouterr().err
    oracle = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    oracle.encode_special_tokens = True
    assert documents_in(folder, "train") == [[*oracle.encode(text).ids, 0] for text in train]
    assert all(ids.count(0) == 1 for ids in documents_in(folder, "train") + documents_in(folder, "val"))
    assert meta_of(folder)["val"]["bytes"] == sum(len(text.encode()) for text in val)
    other = prepared(tmp_path / "a.jsonl", tmp_path / "other", tokenizer=folder, val_fraction=0.2, split_seed=1)
    assert texts_of(other, "val") != val


def test_one_text_file_yields_both_splits(tmp_path):
    text = "\n\n".join(make_documents(300))
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    folder = prepared(tmp_path / "book.txt", tmp_path / "data", vocab_size=300)
    assert "".join(sorted(texts_of(folder, "train") + texts_of(folder, "val"), key=text.index)) == text


def test_a_folder_leaves_out_the_validation_file_and_our_own_output(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["first", "second"])
    for _ in range(2):
        folder = prepared(tmp_path, tmp_path / "data", val_corpus=write_jsonl(tmp_path / "b.jsonl", ["third"]))
    assert (texts_of(folder, "train"), texts_of(folder, "val")) == (["first", "second"], ["third"])


def test_limits(tmp_path, corpus, data_dir):
    broken_later = tmp_path / "a.jsonl"
    broken_later.write_bytes(corpus.read_bytes() + b"never read\n")
    meta = meta_of(prepared(broken_later, tmp_path / "docs", max_docs=120, vocab_size=300))
    assert meta["train"]["documents"] + meta["val"]["documents"] == 120

    common = {"tokenizer": data_dir, "val_fraction": 0.1}
    whole, kept = (
        documents_in(data_dir, "train"),
        documents_in(prepared(corpus, tmp_path / "tokens", max_tokens=500, **common), "train"),
    )
    assert kept == whole[: len(kept)]
    assert sum(map(len, kept)) <= 500 < sum(map(len, whole[: len(kept) + 1]))
    cut = prepared(corpus, tmp_path / "cut", max_doc_tokens=30, **common)
    assert documents_in(cut, "train") == [[*ids[:-1][:29], 0] for ids in whole]


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_sentence_boundaries_are_kept(tmp_path, kind):
    documents = [[f"{part}." for part in text.removesuffix(".").split(". ")] for text in make_documents(40)]
    source = write_jsonl(tmp_path / "a.json", documents)
    folder = prepared(
        source,
        tmp_path / "data",
        val_corpus=write_jsonl(tmp_path / "b.json", ["Plain"]),
        tokenizer_kind=kind,
        vocab_size=300,
    )
    ids, starts = (
        np.fromfile(folder / "train.bin", np.uint16),
        np.fromfile(folder / "train.sentences", "<u8").astype(int),
    )
    tokenizer = load_tokenizer(folder)
    found = [tokenizer.decode(part.tolist()).replace(" ", "") for part in np.split(ids, starts[1:])]
    assert found == [sentence.replace(" ", "") for document in documents for sentence in document]


def test_a_bos_tokenizer_starts_each_document_with_it(tmp_path, corpus, data_dir):
    pipeline = load_tokenizer(data_dir).pipeline
    pipeline.add_special_tokens(["<s>"])
    pipeline.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 320)])
    pipeline.save(str(tmp_path / "bos.json"))
    folder = prepared(corpus, tmp_path / "data", tokenizer=tmp_path / "bos.json", val_fraction=0.1)
    assert documents_in(folder, "train") == [[320, *ids] for ids in documents_in(data_dir, "train")]


def test_an_added_id_above_65535_goes_all_the_way_through_training(tmp_path):
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}, "w0"))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    pipeline.add_special_tokens(["</s>"])
    Tokenizer(pipeline, {}).save(tmp_path)
    folder = prepared(
        write_jsonl(tmp_path / "a.jsonl", [f"w69999 w{n} " * 9 for n in range(9)]),
        tmp_path / "data",
        tokenizer=tmp_path,
    )
    assert meta_of(folder)["dtype"] == "uint32"
    assert {(ids[0], ids[-1]) for ids in documents_in(folder, "train")} == {(69_999, 70_000)}
    assert load_model(train_tiny(folder, tmp_path / "run", max_steps=1, seq_len=8))[0].config.vocab_size == 70_001


@pytest.mark.parametrize("dies_in", ["batch_done", "finish", "move"])
def test_an_interrupted_preparation_goes_on_to_the_same_bytes(tmp_path, corpus, monkeypatch, dies_in, capsys):
    monkeypatch.setattr("nanospark.text_readers.sources.BATCH_DOCS", 10)
    monkeypatch.setattr(bin_writer, "SECONDS_BETWEEN_SAVES", -1)
    whole, real = prepared(corpus, tmp_path / "whole", vocab_size=300), bin_writer.BinWriter.batch_done

    def die(writer, *arguments):
        if dies_in == "batch_done" and writer.n_hashed < 60:
            return real(writer, *arguments)
        if dies_in == "move":
            (writer / ".partial/train.bin").rename(writer / "train.bin")
        else:
            writer.sync_files()  # bytes that the saved progress does not cover
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*((bin_writer, "move_into_place") if dies_in == "move" else (bin_writer.BinWriter, dies_in)), die)
        prepared(corpus, tmp_path / "parts", vocab_size=300)
    assert not (tmp_path / "parts/meta.json").exists()
    parts = prepared(corpus, tmp_path / "parts", vocab_size=300)
    assert ("resuming" in capsys.readouterr().err) == (dies_in != "move")
    assert {path.name: path.read_bytes() for path in parts.iterdir()} == {
        path.name: path.read_bytes() for path in whole.iterdir()
    }


def test_a_finished_folder_is_reused_or_refused_and_never_changed(tmp_path, corpus, data_dir):
    before, same = snapshot(data_dir), {"vocab_size": 320, "val_fraction": 0.1}
    prepared(shutil.copy(corpus, tmp_path / "moved.jsonl"), data_dir, **same)
    prepare.main(["configs/spark_v4.py", f"--data_dir={data_dir}"])
    for source, changes, named in [
        (write_jsonl(tmp_path / "other.jsonl", ["other"]), {}, "corpus has changed"),
        (corpus, {"vocab_size": 400}, "vocab_size was 320, now 400"),
        (corpus, {"max_docs": 5}, "max_docs was None, now 5"),
    ]:
        with pytest.raises(UserError, match=named):
            prepared(source, data_dir, **same | changes)
    assert snapshot(data_dir) == before


def test_a_damaged_folder_is_refused(tmp_path, corpus, data_dir):
    short, swapped = (shutil.copytree(data_dir, tmp_path / name) for name in ("short", "swapped"))
    (short / "train.bin").write_bytes((short / "train.bin").read_bytes()[:-1])
    with pytest.raises(UserError, match=r"train\.bin has .* bytes"):
        DataFolder(short)
    shutil.copy(prepared(corpus, tmp_path / "other", vocab_size=319) / "tokenizer.json", swapped)
    with pytest.raises(UserError, match="fingerprints differ"):
        DataFolder(swapped)


def test_bare_bin_files_are_adopted_once_their_tokenizer_is_named(tmp_path, corpus, data_dir):
    for split in ("train", "val"):
        shutil.copy(data_dir / f"{split}.bin", tmp_path)
    with pytest.raises(UserError, match="name their --tokenizer"):
        prepared(corpus, tmp_path)
    prepare.main([f"--data_dir={tmp_path}", f"--tokenizer={data_dir}"])
    assert [meta_of(tmp_path)[split] for split in ("train", "val")] == [
        meta_of(data_dir)[split] for split in ("train", "val")
    ]


def test_three_lines_are_refused_before_training(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\nthree\n")
    with pytest.raises(UserError, match="too small to split"):
        prepared(tmp_path / "a.txt", tmp_path / "data")
    with pytest.raises(UserError, match=r"validation split .* has \d tokens, and seq_len=32 needs 33"):
        train_tiny(prepared(tmp_path / "a.txt", tmp_path / "data", corpus_format="docu_text"), tmp_path / "run")


def test_the_locale_changes_nothing(tmp_path, corpus, data_dir):
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    source = shutil.copy(corpus, tmp_path / "öğrenci.jsonl")
    run(
        "prepare.py",
        f"--corpus={source}",
        f"--data_dir={tmp_path / 'd'}",
        "--vocab_size=320",
        "--val_fraction=0.1",
        "--workers=1",
        env=env,
    )
    assert (tmp_path / "d/train.bin").read_bytes() == (data_dir / "train.bin").read_bytes()


def test_a_data_set_streams_through_datasets_and_only_as_far_as_needed(tmp_path):
    texts, folder = make_documents(60), tmp_path / "set"
    (folder / "small").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": texts, "id": range(60)}), folder / "small/train-0.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["held out"], "id": [0]}), folder / "small/check.parquet")
    (folder / "small/train-1.parquet").write_text("reading this far would fail")
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: small\n  data_files:\n  - split: train\n    path: small/train-*\n"
        "  - split: check\n    path: small/check*\n---\n"
    )
    sources = [f"--corpus=hf:{folder}:small", f"--val_corpus=hf:{folder}:small:check"]
    run(
        "prepare.py",
        *sources,
        "--max_docs=50",
        f"--data_dir={tmp_path / 'data'}",
        env={"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"},
    )
    assert (texts_of(tmp_path / "data", "train"), texts_of(tmp_path / "data", "val")) == (texts[:50], ["held out"])
