"""Edits that a forker makes take effect everywhere, and never load as something that they are not."""

import itertools
import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    assert_chunked_loss_equals_autograd,
    column,
    fork_with,
    rows,
    run,
    tiny_flags,
    train_tiny,
    worked_fork,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import export
import model
import score
from config import Config
from generate import complete, load
from lora import add_adapters
from nanospark.common.errors import UserError
from nanospark.model_files import forks

PLAIN_LOGITS, PLAIN_INIT = model.Llama.logits, model.Llama.__init__


@pytest.fixture(autouse=True)
def fresh_fingerprints(monkeypatch):
    monkeypatch.setattr(forks, "FINGERPRINTS", {})


def with_parameter(monkeypatch, logits):
    def init(self, config):
        PLAIN_INIT(self, config)
        self.temperature = torch.nn.Parameter(torch.ones(()))

    monkeypatch.setattr(model.Llama, "__init__", init)
    monkeypatch.setattr(model.Llama, "logits", logits)


def capped(self, hidden):
    return 2 * torch.tanh(PLAIN_LOGITS(self, hidden) / 2)


class CappedLinear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def smoothed(self, hidden, targets):
    return F.cross_entropy(
        self.logits(hidden).float(), targets, ignore_index=-100, reduction="sum", label_smoothing=0.1
    )


def apply_edit(monkeypatch, edit):
    if edit == "cap":
        monkeypatch.setattr(model.Llama, "logits", capped)
    elif edit == "learned scale":
        with_parameter(monkeypatch, lambda self, hidden: PLAIN_LOGITS(self, hidden) * self.temperature)
    elif edit == "smoothing":
        monkeypatch.setattr(model.Llama, "loss", smoothed)


@pytest.mark.parametrize(
    ("edit", "lora"),
    [("head", False), *itertools.product(["none", "cap", "learned scale", "smoothing"], [False, True])],
)
def test_an_edited_loss_runs_in_chunks_with_the_gradients_of_plain_autograd(monkeypatch, edit, lora):
    apply_edit(monkeypatch, edit)
    monkeypatch.setattr("fused.chunk_tokens", lambda *_: 7)
    torch.manual_seed(0)
    fork = model.Llama(model.ModelConfig(vocab_size=50, dim=16, n_heads=2, n_layers=1, first_new_token=45))
    if edit == "head":
        fork.lm_head = CappedLinear(16, 50, bias=False)
    if lora:
        add_adapters(fork, Config(init_from="base", lora_rank=2))
    for parameter in fork.parameters():
        parameter.data.normal_(std=0.3)
    inputs, targets = torch.randint(50, (2, 3, 9))
    targets[0, :4] = -100
    shapes = []
    fork.lm_head.register_forward_hook(lambda _, inputs, logits: shapes.append(logits.shape))
    assert_chunked_loss_equals_autograd(fork, inputs, targets, label_smoothing=0.1 * (edit == "smoothing"))
    assert shapes == [(7, 50), (7, 50), (7, 50), (6, 50), (3, 9, 50)]  # each chunk once, and then the oracle


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_an_edited_loss_trains_and_val_loss_stays_the_plain_cross_entropy(
    monkeypatch, tmp_path, data_dir, finished_run, lora_rank
):
    settings = dict(init_from=finished_run, lora_rank=lora_rank, max_steps=2, warmup_steps=0, precision="fp32")
    stock = train_tiny(data_dir, tmp_path / "stock", **settings)
    apply_edit(monkeypatch, "smoothing")
    fork = train_tiny(data_dir, tmp_path / "fork", **settings)
    assert column(fork)[0] > column(stock)[0] + 0.1
    (before, after), (stock_before, stock_after) = column(fork, "val_loss"), column(stock, "val_loss")
    assert before == stock_before
    assert after != stock_after
    assert not forks.is_forked(fork / "final")


def test_a_learned_scale_is_trained_and_saved(monkeypatch, tmp_path, data_dir):
    apply_edit(monkeypatch, "learned scale")
    assert abs(load(train_tiny(data_dir, tmp_path, lr=0.01))[0].temperature.item() - 1) > 0.01


def test_sampling_and_scoring_honour_the_logits_and_other_code_refuses_the_folder(tmp_path, data_dir, corpus, capsys):
    (tmp_path / "task.jsonl").write_text('{"text": "The cat follows"}')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            model.Llama,
            "logits",
            lambda self, x: 0 * PLAIN_LOGITS(self, x) + (torch.arange(len(self.lm_head.weight)) == 30),
        )
        out = train_tiny(data_dir, tmp_path / "run", max_steps=1)
        fork, tokenizer = load(out)
        assert complete(fork, tokenizer, "No", 3, temperature=0) == 3 * tokenizer.decode([30])
        score.main([str(out), f"--corpus={corpus}", f"--task={tmp_path / 'task.jsonl'}"])
        scores, uniform = json.loads(capsys.readouterr().out.splitlines()[-1]), 319 + torch.e
        assert scores["perplexity"] == pytest.approx(uniform, rel=0.02)
        assert scores["tasks"]["task"]["perplexity"] == pytest.approx(
            uniform ** len(tokenizer.encode(" follows")), rel=1e-3
        )
        with pytest.raises(UserError, match="trained by a fork"):
            export.main([str(out), f"--gguf={tmp_path / 'a.gguf'}"])
    forks.FINGERPRINTS.clear()
    for opens in (lambda: load(out), lambda: train_tiny(data_dir, out, max_steps=2)):
        with pytest.raises(UserError, match="Use that fork"):
            opens()
    for stock in (AutoModelForCausalLM, LlamaForCausalLM):
        with pytest.raises(Exception, match="nanospark_fork"):
            stock.from_pretrained(out / "final")


@pytest.mark.parametrize("edit", ["none", "a window of 1024", "layer 30"])
def test_an_edit_is_noticed_also_far_back_or_deep_down(monkeypatch, edit):
    def windowed(queries, keys, values, mask):
        seen = torch.ones(keys.size(2), keys.size(2), dtype=torch.bool).tril().triu(-1024)
        return F.scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True)

    def init(self, config):
        PLAIN_INIT(self, config)
        for block in self.layers[30:31]:
            block.mlp.register_forward_hook(lambda _, inputs, update: 0 * update)

    if edit != "none":
        monkeypatch.setattr(
            *((model.Llama, "__init__", init) if edit == "layer 30" else (model, "attention", windowed))
        )
    assert (forks.fingerprint(model.Llama, model.ModelConfig()) is None) == (edit == "none")


def test_decoding_honours_a_changed_norm(monkeypatch, finished_run):
    monkeypatch.setattr(model.RMSNorm, "forward", lambda self, x: F.layer_norm(x, x.shape[-1:], self.weight))
    fork, token = load(finished_run)[0], torch.tensor([[7]])
    with torch.no_grad():
        fast = fork(token)
    torch.testing.assert_close(fast, fork(token))


def test_an_edit_that_no_command_would_run_is_refused(monkeypatch, tmp_path, data_dir):
    monkeypatch.setattr(model.Llama, "forward", lambda self, tokens: capped(self, self.hidden_states(tokens)))
    with pytest.raises(UserError, match=r"Move that change into Llama.hidden_states or Llama.logits"):
        train_tiny(data_dir, tmp_path)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_new_parameter_is_named_when_it_gets_no_gradient_and_by_the_export(
    monkeypatch, tmp_path, data_dir, optimizer
):
    def init(self, config):
        PLAIN_INIT(self, config)
        self.add_module(f"{optimizer}_proj", torch.nn.Linear(4, 4, bias=False))

    monkeypatch.setattr(model.Llama, "__init__", init)
    with warnings.catch_warnings(record=True, action="default") as caught:
        out = train_tiny(data_dir, tmp_path / "run", optimizer=optimizer)
    assert sum(f"{optimizer}_proj.weight gets no gradient" in str(warning.message) for warning in caught) == 1
    with pytest.raises(UserError, match=f"parameter {optimizer}_proj.weight"):
        export.main([str(out), f"--gguf={tmp_path / 'a.gguf'}"])


def test_a_forked_encoder_decoder_is_marked_and_opens_here(monkeypatch, tmp_path):
    monkeypatch.setattr(F, "silu", F.gelu)
    out = train_tiny(ROOT / "tests/fixtures/v1/denoising_data", tmp_path, objective="t5", seq_len=8, max_steps=1)
    assert "silu" not in (out / "final/config.json").read_text()
    assert forks.is_forked(out / "final")
    assert load(out)


@pytest.mark.parametrize("title", ["An activation", "The logits and the loss", "A loss term", "An optimizer"])
def test_the_worked_forks(tmp_path, data_dir, title):
    fork, out = fork_with(worked_fork(title), tmp_path / "fork"), tmp_path / "run"
    said = run(fork / "train.py", *tiny_flags(data_dir, out, sample_tokens=2, lr=0.003)).stderr
    stock = train_tiny(data_dir, tmp_path / "stock", lr=0.003)
    assert column(out) != column(stock)
    assert column(out)[-1] < column(out)[0]
    assert (
        ("no longer a stock LlamaForCausalLM" in said)
        == forks.is_forked(out / "final")
        == (title in ("An activation", "The logits and the loss"))
    )
    assert ("hidden_norm" in rows(out)[0]) == (title == "A loss term")


def test_biases_start_at_zero(monkeypatch, tmp_path, data_dir):
    init = torch.nn.Linear.__init__
    monkeypatch.setattr(torch.nn.Linear, "__init__", lambda self, n_in, n_out, bias: init(self, n_in, n_out, bias=True))
    train_tiny(data_dir, tmp_path, max_steps=1, lr=0, tie_embeddings=False)
    biases = [x for name, x in load_file(tmp_path / "final/model.safetensors").items() if name.endswith("bias")]
    assert len(biases) == 15
    assert not torch.cat(biases).any()
