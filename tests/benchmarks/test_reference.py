"""The reference of benchmarks/race.py must train exactly like train.py with the same recipe, apart from the seed."""

import numpy as np
import pytest
import torch
from helpers import column, tiny_flags, train_tiny
from transformers import AutoModelForCausalLM, Trainer

from benchmarks import peer_trainer
from config import load_config
from data import Dataset


def test_from_the_same_weights_and_batches_the_trainer_ends_where_we_do(data_dir, tmp_path, monkeypatch):
    pytest.importorskip("transformers", "5.27")  # 5.6 counts each row's first token among the targets
    start = train_tiny(data_dir, tmp_path / "start", max_steps=1, lr=0)
    settings = dict(max_steps=40, warmup_steps=5, lr=0.003, micro_batch_size=2, eval_every=10, precision="fp32")
    ours = train_tiny(data_dir, tmp_path / "ours", **settings)
    cfg = load_config(tiny_flags(data_dir, tmp_path / "theirs", **settings))
    our_rows = torch.from_numpy(Dataset(cfg).read(np.arange(cfg.max_steps * cfg.batch_size)).tokens)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(peer_trainer, "fresh_model", lambda _: AutoModelForCausalLM.from_pretrained(start / "final"))
    monkeypatch.setattr(peer_trainer, "Blocks", lambda *_: list(our_rows))
    monkeypatch.setattr(Trainer, "_get_train_sampler", lambda *_: range(len(our_rows)))
    peer_trainer.main(cfg)
    assert column(tmp_path / "theirs", "val_loss") == pytest.approx(column(ours, "val_loss"), abs=1e-4)
