"""Ordinary PyTorch in a fork's constructor means what it says, and two checks protect its results."""

import json

import pytest
import torch
import torch.nn.functional as F
from bases import turkish
from chats import conversations, write_chats
from helpers import (
    assert_same_run,
    built_model,
    column,
    flags,
    fork_with,
    meta_model,
    run,
    tiny_flags,
    train_tiny,
    worked_fork,
    write_jsonl,
)
from safetensors.torch import load_file
from torch import nn

import extend
import model
from config import Config
from generate import load
from nanospark.common.errors import UserError
from nanospark.model_files import forks
from nanospark.objectives.causal import random_weights

PLAIN_INIT, SMALL = model.Llama.__init__, dict(dim=32, ffn_dim=48, n_layers=2, n_heads=4, seq_len=16)


@pytest.fixture(autouse=True)
def fresh_fingerprints(monkeypatch):
    monkeypatch.setattr(forks, "FINGERPRINTS", {})


def edit_constructor(monkeypatch, edit):
    monkeypatch.setattr(model.Llama, "__init__", lambda self, config: PLAIN_INIT(self, config) or (edit(self) and None))


def weights(**keys):
    return dict(built_model(Config(**SMALL, **keys), 64).named_parameters())


@pytest.mark.parametrize("keys", [{}, {"n_experts": 4, "tie_embeddings": False, "embedding_std": 0.1}], ids=str)
def test_a_stock_model_starts_from_initial_weights_in_groups_of_any_size(monkeypatch, keys):
    cfg = Config(**SMALL, **keys, alternate_signs=True)
    expected = dict(random_weights(meta_model(cfg, 64), cfg))
    for size in (2**26, 1000):
        monkeypatch.setattr("nanospark.model_files.meta_init.GROUP_ELEMENTS", size)
        torch.testing.assert_close(weights(**keys, alternate_signs=True), expected, rtol=0, atol=0)


@pytest.mark.parametrize("group_size", [2**26, 1000])
def test_a_constructor_sets_the_initial_values(monkeypatch, group_size):
    stock = weights()

    def edit(self):
        self.half_way, self.zeros = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(3, 3))
        self.drawn = nn.Parameter(torch.randn(5))
        nn.init.zeros_(self.layers[0].mlp.up_proj.weight)
        nn.init.orthogonal_(self.layers[1].self_attn.q_proj.weight)
        self.layers[1].mlp.down_proj.weight.data.mul_(2)

    edit_constructor(monkeypatch, edit)
    monkeypatch.setattr("nanospark.model_files.meta_init.GROUP_ELEMENTS", group_size)
    found = weights()
    for each in (found, dict(model.Llama(model.ModelConfig(**SMALL)).named_parameters())):  # also without train.py
        assert each["half_way"] == 0.5
        assert not each["zeros"].any()
        assert not each["layers.0.mlp.up_proj.weight"].any()
        torch.testing.assert_close((q := each["layers.1.self_attn.q_proj.weight"]) @ q.T, torch.eye(32))
        assert each["layers.1.mlp.down_proj.weight"].std().item() == pytest.approx(0.04, rel=0.1)
    torch.manual_seed(123)
    torch.testing.assert_close(weights(), found, rtol=0, atol=0)
    assert not weights(seed=1)["drawn"].equal(found["drawn"])
    assert found.keys() - stock.keys() == {"half_way", "zeros", "drawn"}


@pytest.mark.parametrize("keys", [{}, {"fsdp": True}, {"lora_rank": 2}], ids=str)
def test_a_buffer_that_changes_is_saved_and_resumed(monkeypatch, tmp_path, data_dir, keys):
    real = model.Llama.batch_losses

    def batch_losses(self, inputs, targets):
        self.n_batches += self.training
        return {"loss": real(self, inputs, targets)["loss"] * self.n_batches}

    edit_constructor(monkeypatch, lambda self: self.register_buffer("n_batches", torch.tensor(1)))
    monkeypatch.setattr(model.Llama, "batch_losses", batch_losses)
    if "lora_rank" in keys:
        keys = keys | {"init_from": train_tiny(data_dir, tmp_path / "base", max_steps=1)}
    for stop in (3, None):
        parts = train_tiny(data_dir, tmp_path / "parts", stop_at_step=stop, **keys)
    assert_same_run(parts, train_tiny(data_dir, tmp_path / "whole", **keys))
    assert load(parts)[0].n_batches == 9 + ("lora_rank" in keys)


def test_extend_grows_every_tensor_with_an_entry_for_each_token(monkeypatch, tmp_path, data_dir):
    def edit(self):
        self.table, self.token_bias = nn.Embedding(n := self.config.vocab_size, 3), nn.Parameter(torch.zeros(n))
        self.columns, self.same_size = nn.Parameter(torch.ones(2, n)), nn.Parameter(torch.ones(320))

    edit_constructor(monkeypatch, edit)
    with pytest.warns(match="gets no gradient"):
        base = train_tiny(data_dir, tmp_path / "base", max_steps=1)
    extend.main(
        [
            str(base),
            *flags(corpus=write_jsonl(tmp_path / "tr.jsonl", turkish(30)), out_dir=tmp_path / "more", new_tokens=5),
        ]
    )
    old, new = load(base)[0], load(tmp_path / "more")[0]
    assert (len(new.table.weight), len(new.token_bias), new.columns.size(1), len(new.same_size)) == (384, 384, 384, 320)
    assert new.table.weight[:320].equal(old.table.weight)


def two_sided(queries, keys, values, mask):
    near = torch.ones(keys.size(2), keys.size(2), dtype=torch.bool).tril(2).triu(-2)
    return F.scaled_dot_product_attention(queries, keys, values, near, enable_gqa=True)


def test_a_model_that_sees_the_future_is_stopped_even_if_its_blocks_start_at_zero(monkeypatch, tmp_path, data_dir):
    monkeypatch.setattr(model, "attention", two_sided)
    with pytest.raises(UserError, match="can see the future"):
        train_tiny(data_dir, tmp_path / "run", zero_init_outputs=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("n_layers", [1, 6, 64])
@pytest.mark.parametrize("seq_len", [2, 4096])
def test_a_correct_model_passes_with_experts_and_dropout_and_one_leaking_layer_does_not(monkeypatch, n_layers, seq_len):
    config = model.ModelConfig(n_layers=n_layers, seq_len=seq_len, n_experts=8, experts_per_token=2, expert_dim=8)
    edit_constructor(monkeypatch, lambda self: setattr(self.dropout, "p", 0.1))
    forks.check_is_causal(config)
    leak = lambda _, inputs, update: update + 0.1 * update.roll(-1, 1)  # noqa: E731
    edit_constructor(monkeypatch, lambda self: self.layers[-1].self_attn.register_forward_hook(leak))
    with pytest.raises(UserError, match="can see the future"):
        forks.check_is_causal(config)


def test_an_option_that_no_probe_reaches_still_marks_the_folder(monkeypatch):
    monkeypatch.setattr(forks, "MODEL_OPTIONS", {"ffn_dim": 512})  # as if a fork had added it
    assert forks.fingerprint(model.Llama, model.ModelConfig()) is None
    assert forks.fingerprint(model.Llama, model.ModelConfig(ffn_dim=2560))


SCRIPT = """
import json, sys, torch, sample, train
from generate import generate, load
for command in json.loads(sys.argv[1]):
    assert not (sample if "--max_new_tokens=4" in command else train).main(command)
llama, tokenizer = load(sys.argv[2])
tokenizer.stop_ids, prompt = [], list(range(5, 17))
ids = [step[0] for step in generate(llama, tokenizer, [prompt], 18, temperature=0)]
assert llama(torch.tensor([prompt + ids]))[0, 11:-1].argmax(-1).tolist() == ids  # the KV cache changes nothing
"""


@pytest.mark.parametrize("title", ["Value embeddings", "A sliding window"])
def test_the_worked_forks_train_resume_sample_and_chat(tmp_path, data_dir, title):
    fork, keys = (
        fork_with(worked_fork(title), tmp_path / "fork"),
        {"value_embeddings": True} if "Value" in title else {},
    )
    whole, parts, chat = (tmp_path / name for name in ("whole", "parts", "chat"))
    chats = write_chats(tmp_path / "chats.jsonl", conversations(30))
    commands = [
        tiny_flags(data_dir, out, stop_at_step=stop, **keys) for out, stop in ((whole, None), (parts, 3), (parts, None))
    ]
    commands += [tiny_flags(tmp_path / "data", chat, init_from=whole, corpus=chats, seq_len=128)]
    commands += [[str(whole), "--max_new_tokens=4"], [str(chat), "--chat", "--prompt=Hi", "--max_new_tokens=4"]]
    (fork / "all.py").write_text(SCRIPT)
    run(fork / "all.py", json.dumps(commands), whole)
    assert_same_run(whole, parts)
    assert column(whole) != column(train_tiny(data_dir, tmp_path / "stock"))
    assert column(chat, "val_loss")[-1] < column(chat, "val_loss")[0]
    stored = load_file(chat / "final/model.safetensors")
    assert forks.is_forked(chat / "final")
    if keys:
        assert 0 < abs(stored["model.layers.0.self_attn.mix"] - 0.5) < 0.02
        assert (
            len(stored["model.layers.0.self_attn.value_table.weight"]) == len(stored["model.embed_tokens.weight"]) > 320
        )
    else:
        assert stored["model.in_window"].shape == (128, 128)
