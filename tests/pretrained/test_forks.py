"""Edits that a forker makes take effect everywhere, and never load as something that they are not."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, SOURCE, column, rows, run, tiny_flags, train_tiny
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import export
import model
import score
from common.errors import UserError
from config import Config
from generate import complete, load, one_token_kernels
from pretrained import forks
from runtime.attention import plain_attention
from training.assemble import plan_objective

PLAIN_LOGITS, PLAIN_INIT = model.Llama.logits, model.Llama.__init__


@pytest.fixture(autouse=True)
def fresh_fingerprints(monkeypatch):
    monkeypatch.setattr(forks, "FINGERPRINTS", {})


def with_parameter(monkeypatch, logits):
    def init(self, shape):
        PLAIN_INIT(self, shape)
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


@pytest.mark.parametrize("edit", ["none", "cap", "learned scale", "smoothing", "head"])
def test_the_training_loss_has_the_gradients_of_plain_autograd(monkeypatch, edit):
    if edit == "cap":
        monkeypatch.setattr(model.Llama, "logits", capped)
    elif edit == "learned scale":
        with_parameter(monkeypatch, lambda self, hidden: PLAIN_LOGITS(self, hidden) * self.temperature)
    elif edit == "smoothing":
        monkeypatch.setattr(model.Llama, "loss", smoothed)
    monkeypatch.setattr("runtime.loss.chunk_tokens", lambda *_: 7)
    torch.manual_seed(0)
    cfg = Config(dim=16, n_heads=2, n_layers=1)
    fork = model.Llama(plan_objective(cfg, 50).model.config)
    if edit == "head":
        fork.lm_head = CappedLinear(16, 50, bias=False)
    objective = model.Objective(fork, cfg)
    inputs, targets = torch.randint(50, (2, 3, 9))
    targets[0, :4] = -100
    plain = F.cross_entropy(
        objective.model(inputs).mT, targets, reduction="sum", label_smoothing=0.1 * (edit == "smoothing")
    )
    chunked = objective({"inputs": inputs, "targets": targets})["loss"]
    assert objective.loss_is_plain == (edit == "none")
    found, expected = ([x, *torch.autograd.grad(x, list(objective.parameters()))] for x in (chunked, plain))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_sampling_and_scoring_honour_the_logits_and_other_code_refuses_the_folder(tmp_path, data_dir, corpus, capsys):
    (tmp_path / "task.jsonl").write_text('{"text": "The cat follows"}')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            model.Llama,
            "logits",
            lambda self, x: 0 * PLAIN_LOGITS(self, x) + (torch.arange(len(self.head.weight)) == 30),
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
        return plain_attention(queries, keys, values, seen)

    def init(self, shape):
        PLAIN_INIT(self, shape)
        for block in self.layers[30:31]:
            block.mlp.register_forward_hook(lambda _, inputs, update: 0 * update)

    if edit != "none":
        monkeypatch.setattr(
            *((model.Llama, "__init__", init) if edit == "layer 30" else (model, "attention", windowed))
        )
    assert (forks.fingerprint(model.Llama, plan_objective(Config(), 50).model.config) is None) == (edit == "none")


def test_decoding_honours_a_changed_norm(monkeypatch, finished_run):
    monkeypatch.setattr(model.RMSNorm, "forward", lambda self, x: F.layer_norm(x, x.shape[-1:], self.weight))
    fork, token = load(finished_run)[0], torch.tensor([[7]])
    with one_token_kernels(fork):
        fast = fork(token)
    torch.testing.assert_close(fast, fork(token))


def test_an_edit_that_no_command_would_run_is_refused(monkeypatch, tmp_path, data_dir):
    monkeypatch.setattr(model.Llama, "forward", lambda self, tokens: capped(self, self.hidden_states(tokens)))
    with pytest.raises(UserError, match=r"Move that change into Llama.hidden_states or Llama.logits"):
        train_tiny(data_dir, tmp_path)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_new_parameter_is_named_when_it_gets_no_gradient_and_by_the_export(
    monkeypatch, tmp_path, data_dir, capsys, optimizer
):
    def init(self, shape):
        PLAIN_INIT(self, shape)
        self.add_module(f"{optimizer}_proj", torch.nn.Linear(4, 4, bias=False))

    monkeypatch.setattr(model.Llama, "__init__", init)
    out = train_tiny(data_dir, tmp_path / "run", optimizer=optimizer)
    assert capsys.readouterr().err.count(f"{optimizer}_proj.weight gets no gradient") == 1
    with pytest.raises(UserError, match=f"parameter {optimizer}_proj.weight"):
        export.main([str(out), f"--gguf={tmp_path / 'a.gguf'}"])


def test_a_forked_encoder_decoder_is_marked_and_opens_here(monkeypatch, tmp_path):
    monkeypatch.setattr(F, "silu", F.gelu)
    out = train_tiny(ROOT / "tests/fixtures/v1/denoising_data", tmp_path, objective="t5", seq_len=8, max_steps=1)
    assert "silu" not in (out / "final/config.json").read_text() and forks.is_forked(out / "final") and load(out)


def fork_with(edits, folder):
    for file in [*SOURCE, ROOT / "common/commit.txt"]:
        (folder / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / file.relative_to(ROOT))
    for name, old, new in edits:
        text = (folder / name).read_text(encoding="utf-8")
        assert old in text, old
        (folder / name).write_text(text.replace(old, new), encoding="utf-8")
    return folder


def worked_fork(title):
    """The edits of the diff under that heading of docs/code.md."""
    diff = re.search(rf"### {title}\n.*?```diff\n(.*?)```", (ROOT / "docs/code.md").read_text(encoding="utf-8"), re.S)[
        1
    ]
    for name, hunk in re.findall(r"@@ (\S+)\n((?:[-+ ].*\n)+)", diff):
        yield name, *("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")


@pytest.mark.parametrize("title", ["An activation", "A loss term", "An optimizer"])
def test_the_worked_forks(tmp_path, data_dir, title):
    fork, out = fork_with(worked_fork(title), tmp_path / "fork"), tmp_path / "run"
    said = run(fork / "train.py", *tiny_flags(data_dir, out, sample_tokens=2, lr=0.003)).stderr
    stock = train_tiny(data_dir, tmp_path / "stock", lr=0.003)
    assert column(out) != column(stock) and column(out)[-1] < column(out)[0]
    assert (
        ("no longer a stock LlamaForCausalLM" in said) == forks.is_forked(out / "final") == (title == "An activation")
    )
    assert ("hidden_norm" in rows(out)[0]) == (title == "A loss term")


def test_biases_start_at_zero(tmp_path, data_dir):
    fork = fork_with(
        [("model.py", f"bias={old}", "bias=True") for old in ("False", "shape.qkv_bias")], tmp_path / "fork"
    )
    run(fork / "train.py", *tiny_flags(data_dir, tmp_path, max_steps=1, lr=0, tie_embeddings=False))
    biases = [x for name, x in load_file(tmp_path / "final/model.safetensors").items() if name.endswith("bias")]
    assert len(biases) == 15 and not torch.cat(biases).any()
