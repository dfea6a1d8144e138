import gc
import os
from pathlib import Path

# Before torch is imported: tests run two at a time, and ranks meet on loopback.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
os.environ["PYTHONPATH"] = f"{Path(__file__).parent}/quick_start:{os.environ.get('PYTHONPATH', '')}".rstrip(":")

import pytest
import quick_start.sitecustomize  # noqa: F401
from helpers import flags, make_documents, write_jsonl

import prepare


def pytest_collection_finish():
    gc.freeze()  # later collections skip the modules that are imported by now


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", make_documents(120))


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("data")
    prepare.main([f"--corpus={corpus}", f"--data_dir={folder}", "--vocab_size=320", "--val_fraction=0.1"])
    return folder


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, data_dir):
    from helpers import train_tiny

    return train_tiny(data_dir, tmp_path_factory.mktemp("run"), max_steps=60, lr=0.01, vocab_multiple=128, n_kv_heads=2)


@pytest.fixture(scope="session")
def folders(tmp_path_factory, corpus):
    """Each denoising config's data, with the tokenizer that it brings."""
    from denoisers import OBJECTIVES, config_of

    root = tmp_path_factory.mktemp("denoising")
    for name in OBJECTIVES:
        prepare.main([config_of(name), *flags(corpus=corpus, data_dir=root / name, vocab_size=320, val_fraction=0.1)])
    return root
