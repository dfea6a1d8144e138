"""Data sets from a local mock of the hub. The oracle is datasets, on the same files."""

import gc
import itertools
import logging
import os
import re
import socket
import threading
from types import SimpleNamespace

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from helpers import documents_in, flags, make_documents, meta_of, prepared, write_jsonl
from mock_hub import serving

import prepare
import train
from nanospark.common.errors import UserError
from nanospark.text_readers.sources import Corpus

CARD = "---\nconfigs:\n- config_name: some\n  data_files:\n  - split: train\n    path: [b/*, a/*]\n---\n"
TEXTS = make_documents(240)
COMMITS = (f"{number:040x}" for number in itertools.count())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """mock/set has four parquet files, which its card lists out of alphabetical order."""
    for number, name in enumerate(("b/10", "b/9", "a/0", "a/1")):
        (file := tmp_path / f"hub/mock/set/{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        texts = [*TEXTS[60 * number : 60 * number + 60], "", TEXTS[3], f"One {number}.<|endoftext|>Two {number}."]
        table = pyarrow.table({"noise": [os.urandom(2000) for _ in texts], "text": texts})
        pyarrow.parquet.write_table(table, file, row_group_size=7 if number else 100)
    (tmp_path / "hub/mock/set/README.md").write_text(CARD)
    with serving(tmp_path / "hub") as mock:
        mock.commit = next(COMMITS)  # listings are cached by commit
        for name, value in {
            "huggingface_hub.constants.ENDPOINT": mock.url,
            "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "cache"),
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": mock.url
            + "/{repo_id}/resolve/{revision}/{filename}",
            "huggingface_hub.hf_api.api.endpoint": mock.url,
            "huggingface_hub.utils._http.time": SimpleNamespace(sleep=lambda seconds: None),
            "nanospark.common.hub.time": SimpleNamespace(sleep=lambda seconds: None),
            "datasets.config.HF_ENDPOINT": mock.url,
            "datasets.config.HF_DATASETS_CACHE": tmp_path / "cache",
            "nanospark.text_readers.sources.BATCH_DOCS": 10,
            "nanospark.token_files.writer.SECONDS_BETWEEN_SAVES": -1,
        }.items():
            monkeypatch.setattr(name, value)
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        for name, value in (("PIECE_BYTES", 3000), ("TAIL_BYTES", 500), ("GAP_BYTES", 100)):
            monkeypatch.setattr(f"nanospark.text_readers.hub_data_sets.{name}", value)
        monkeypatch.setattr("nanospark.text_readers.splitter.SMALL_CORPUS_BYTES", 100)
        yield mock
        gc.collect()  # ends the streams that a test left half read
        for thread in threading.enumerate():
            if thread.name.startswith("download"):  # or it would keep trying to reach the mock
                thread.join(0.2)


def texts_in(source, **options):
    return [document.text for document in Corpus(source, **options).documents()]


def test_the_documents_are_those_of_datasets_and_only_their_column_is_downloaded(hub):
    assert texts_in("mock/set:some") == texts_in(f"hf:{hub.root}/mock/set:some")
    assert texts_in("mock/set")[:60] == TEXTS[:60]
    hub.sent.clear()
    texts_in("mock/set")
    assert sum(size for _, size in hub.sent) < 0.2 * sum(file.stat().st_size for file in hub.root.rglob("*.parquet"))
    with pytest.raises(UserError, match="neither a local path nor on the hub"):
        texts_in("mock/absent")
    with pytest.raises(UserError, match="BuilderConfig 'other' not found"):
        texts_in("mock/set:other")


def test_nested_columns_and_other_formats_are_read_too(hub, monkeypatch):
    monkeypatch.setattr("nanospark.text_readers.hub_data_sets.GAP_BYTES", 2**20)
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in TEXTS]
    for name in ("chats", "lines"):
        (hub.root / "mock" / name).mkdir()
    datasets.Dataset.from_dict({"messages": chats, "id": range(240)}).to_parquet(
        hub.root / "mock/chats/train.parquet", 9
    )
    assert [document.chat.messages for document in Corpus("mock/chats").documents()] == chats
    for number in range(3):
        write_jsonl(hub.root / f"mock/lines/train-{number}.jsonl", TEXTS[80 * number : 80 * number + 80])
    refusals = iter([None, 429])  # the second is the request that datasets makes
    hub.fault = lambda path: next(refusals, None) if re.search(r"lines(/revision/\w+)?(\?|$)", path) else None
    assert texts_in("mock/lines") == TEXTS
    assert next(refusals, "none left") == "none left"


def test_pieces_arrive_several_at_a_time_and_one_row_needs_only_the_first(hub, tmp_path):
    next(Corpus("mock/set").documents())
    assert {path.split("/")[1] for path, _ in hub.sent} == {"README.md", "10.parquet"}
    waiting, together = [], threading.Event()

    def hold(path):  # from the third file on, a request is answered only once another one is open too
        if "/a/" in path:
            waiting.append(path)
            if len(waiting) > 1:
                together.set()
            return None if together.wait(20) else 404

    hub.fault = hold
    assert len(texts_in("mock/set")) == 4 * 64


@pytest.mark.parametrize("faults", [[429], [502] * 6, ["drop"] * 2], ids=["429", "502", "drop"])
def test_every_request_survives_a_busy_hub(hub, faults, capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    left = {}
    hub.fault = lambda path: next(left.setdefault(path, iter(faults)), None)
    assert texts_in("mock/set") == texts_in(f"hf:{hub.root}/mock/set")
    if faults == [429]:
        assert "HF_TOKEN" in capsys.readouterr().err
        assert "Rate limited" in caplog.text or "429" in caplog.text


def test_a_refused_connection_does_not_disturb_the_other_downloads(hub, monkeypatch):
    connect, attempts = socket.create_connection, itertools.count(1)

    def refuse_some(*arguments, **options):
        if next(attempts) % 5 == 0:
            raise ConnectionRefusedError()
        return connect(*arguments, **options)

    hub.latency = 0.02  # so that other requests are under way
    monkeypatch.setattr(socket, "create_connection", refuse_some)
    monkeypatch.setattr("huggingface_hub.utils._http.close_session", None, raising=False)
    assert texts_in("mock/set") == texts_in(f"hf:{hub.root}/mock/set")
    assert next(attempts) > 20


@pytest.mark.parametrize(("status", "remedy"), [(503, "run the same command again"), (429, "set HF_TOKEN")])
def test_a_hub_that_stays_busy_ends_with_a_remedy(hub, status, remedy, monkeypatch):
    monkeypatch.setattr("nanospark.common.hub.MAX_RETRIES", 2)
    hub.fault = lambda path: status
    with pytest.raises(UserError, match=remedy):
        texts_in("mock/set429")  # the status decides, and not a number in the URL


@pytest.mark.parametrize(("name", "n_bytes"), [("a.parquet", 0), ("a.parquet", 900), ("a.jsonl", 905)])
def test_a_broken_file_is_named_and_waiting_is_not_advised(hub, name, n_bytes):
    (folder := hub.root / "mock/broken").mkdir()
    for file in (folder / f"0{name}", folder / name):
        table = datasets.Dataset.from_dict({"text": TEXTS})
        table.to_parquet(file) if name.endswith("parquet") else table.to_json(file)
    os.truncate(folder / name, n_bytes)
    with pytest.raises(UserError, match=f"its file {name} is broken or cut short") as error:
        texts_in("mock/broken")
    assert "later" not in str(error.value)


@pytest.mark.parametrize("settings", [{}, {"dedup": True, "max_docs": 200}, {"val_corpus": "some"}])
def test_a_resume_skips_finished_files_and_writes_the_same_bytes(hub, tmp_path, data_dir, settings):
    if "val_corpus" in settings:
        settings = {"val_corpus": write_jsonl(tmp_path / "val.jsonl", [TEXTS[1], TEXTS[200]])}
    whole, commit = prepared("mock/set", tmp_path / "whole", tokenizer=data_dir, **settings), hub.commit

    def fail_in_the_last_file(path):  # after the two requests for its footer
        return 404 if "a/1" in path and sum("/1.parquet" in name for name, _ in hub.sent) >= 2 else None

    hub.fault, hub.sent = fail_in_the_last_file, []
    with pytest.raises(UserError, match=r"1\.parquet"):
        prepared("mock/set", tmp_path / "parts", tokenizer=data_dir, **settings)
    hub.fault, hub.sent, hub.commit = lambda path: None, [], next(COMMITS)
    parts = prepared("mock/set", tmp_path / "parts", tokenizer=data_dir, **settings)
    assert {path for path, _ in hub.sent} == {f"{commit}/0.parquet", f"{commit}/1.parquet"}
    assert meta_of(parts) == meta_of(whole)
    assert documents_in(parts, "train") == documents_in(whole, "train")
    assert sorted(os.listdir(parts)) == sorted(os.listdir(whole))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_data_sets_own_validation_split_is_used_as_it_is_on_disk(hub, tmp_path, data_dir, suffix, monkeypatch):
    (folder := hub.root / "mock/splits").mkdir()
    for split, texts in (("train", TEXTS[:200]), ("validation", TEXTS[200:230]), ("test", TEXTS[230:])):
        table = datasets.Dataset.from_dict({"text": texts})
        (table.to_parquet if suffix == "parquet" else table.to_json)(folder / f"{split}.{suffix}")
    on_disk = prepared(folder, tmp_path / "on_disk", tokenizer=data_dir)
    streamed = prepared("mock/splits", tmp_path / "streamed", tokenizer=data_dir)
    assert all(documents_in(streamed, split) == documents_in(on_disk, split) for split in ("train", "val"))
    drawn = prepared("mock/splits::train", tmp_path / "drawn", tokenizer=data_dir)
    assert sum(meta_of(drawn)[split]["documents"] for split in ("train", "val")) == 200
    monkeypatch.setattr("nanospark.text_readers.splits.MIN_VAL_BYTES", 1)
    assert meta_of(prepared("mock/splits", tmp_path / "few", tokenizer=data_dir, max_docs=100))["val"]["documents"] == 5
    hub.fault = lambda path: 500
    prepared("mock/splits", streamed, tokenizer=data_dir)  # a finished folder needs no network


def test_a_dry_run_says_how_long_preparing_takes(hub, tmp_path, capsys):
    settings = flags(corpus="mock/set", data_dir=tmp_path / "data", out_dir=tmp_path / "out", dry_run=True)
    train.main([*settings, "--budget_minutes=60", "--hardware=8xH100"])
    assert not hub.sent
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("preparing"))
    assert 5 < float(line.split()[2]) < 60
    prepare.main([*settings, "--max_tokens=1e9"])
    assert "preparing takes roughly" in capsys.readouterr().out
