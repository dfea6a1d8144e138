"""Through a stand-in for CUDA graphs, a run ends with the weights of the plain step."""

import random

import pytest
import torch
from chats import conversations, write_chats
from denoisers import pretrain
from helpers import assert_same_run, column, prepared, train_tiny

import model
import optim
import train
from benchmarks.stand_in import cuda_graphs_on_the_cpu
from config import Config
from generate import load
from nanospark.common.errors import UserError
from nanospark.devices.graphs import uses_graphs
from nanospark.inference.decoding import generate
from nanospark.inference.talk import Chat
from nanospark.model_files import forks

STEPS = dict(max_steps=14, eval_every=4, lr=0.01)


def compare(run, tmp_path, tolerance=1e-5, **keys):
    """The graphed run evaluates in between, and is resumed once. Returns its graphs."""
    plain = run(tmp_path / "plain", **STEPS | keys)
    with cuda_graphs_on_the_cpu() as graphs:
        for stop in (7, None):
            graphed = run(tmp_path / "graphed", stop_at_step=stop, **STEPS | keys)
    assert_same_run(graphed, plain, tolerance)
    return graphs


@pytest.fixture
def on_text(data_dir):
    return lambda out, **keys: train_tiny(data_dir, out, **keys)


def replays(graphs):
    return [graph.n_replays for graph in graphs]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"optimizer": "muon", "muon_weight_decay": 0.1},
        {"precision": "fp16", "optimizer": "muon"},
        {"batch_size": 5, "micro_batch_size": 2},
        {"n_experts": 4},
        {"n_experts": 4, "capacity_factor": 1.0},
        {"dropout": 0.2},
        {"activation_checkpointing": True},
        {"sampled_softmax": 64},
    ],
    ids=str,
)
def test_pretraining(on_text, tmp_path, keys):
    # The learning rate is an fp32 tensor in a graph, and fp16 amplifies that rounding.
    assert replays(compare(on_text, tmp_path, 5e-3 if "precision" in keys else 1e-5, **keys)) == [5, 5]


def test_lora(on_text, tmp_path, finished_run):
    assert replays(compare(on_text, tmp_path, init_from=finished_run, lora_rank=2, lora_dropout=0.1)) == [5, 5]


@pytest.mark.parametrize("objective", ["bert", "electra", "t5"])
def test_denoising(folders, tmp_path, objective):
    assert replays(compare(lambda out, **keys: pretrain(folders, objective, out, **keys), tmp_path, 1e-4)) == [5, 5]


@pytest.mark.parametrize("keys", [{}, {"pack": False, "pad_multiple": 8}, {"sampled_softmax": 64}], ids=str)
def test_chat_has_a_graph_for_each_of_a_few_shapes(tmp_path, keys):
    data = prepared(write_chats(tmp_path / "chats.jsonl", conversations(60)), tmp_path / "data", vocab_size=300)
    keys = keys | dict(seq_len=128, batch_size=2, micro_batch_size=1, max_steps=30, eval_every=12, lr=0.001)
    graphs = compare(lambda out, **keys: train_tiny(data, out, **keys), tmp_path, 1e-4, **keys)
    assert 1 < len(graphs) <= 8
    assert sum(replays(graphs)) > 12


def test_a_momentum_that_the_optimizer_warms_up_takes_effect(on_text, tmp_path, monkeypatch, capsys):
    real = optim.Optimizer.muon_step

    def muon_step(self, group, found_inf):
        if self.cfg.muon_momentum < 0.8:
            self.cfg = Config(**self.cfg.as_dict() | {"muon_momentum": self.cfg.muon_momentum + 0.125})
        real(self, group, found_inf)

    monkeypatch.setattr(optim.Optimizer, "muon_step", muon_step)
    keys = STEPS | dict(optimizer="muon", muon_momentum=0.25)
    with cuda_graphs_on_the_cpu() as graphs:
        graphed = on_text(tmp_path / "graphed", **keys)
    assert_same_run(graphed, on_text(tmp_path / "plain", **keys), 1e-5)
    assert "optimizer.cfg.muon_momentum changes between steps" in capsys.readouterr().err
    assert replays(graphs) == [7]  # once it is steady


@pytest.mark.parametrize("kind", ["attribute", "new tensor", "global", "frozen weight"])
def test_a_schedule_that_starts_late_takes_effect(on_text, tmp_path, monkeypatch, capsys, kind):
    models, real_build, real_factor, real_logits = [], train.build_model, train.lr_factor, model.Llama.logits

    def lr_factor(done, cfg):
        is_late = done > 0.3
        if kind == "global":
            model.SCALE = 1.0 + is_late
        elif kind == "frozen weight":
            models[-1].norm.weight.requires_grad_(not is_late)
        elif is_late and not hasattr(models[-1].norm, "scale"):
            models[-1].norm.scale = 2.0 if kind == "attribute" else torch.tensor(2.0)
        return real_factor(done, cfg)

    def logits(self, hidden):
        return real_logits(self, hidden) * getattr(self.norm, "scale", model.SCALE if self.training else 1)

    monkeypatch.setattr(model, "SCALE", 1.0, raising=False)
    monkeypatch.setattr(model.Llama, "logits", logits)
    monkeypatch.setattr(train, "build_model", lambda *given: models.append(real_build(*given)) or models[-1])
    monkeypatch.setattr(train, "lr_factor", lr_factor)
    monkeypatch.setattr("nanospark.devices.graphs.say_once", print)
    assert replays(compare(on_text, tmp_path)) == [3, 5]
    assert "changes between steps" in capsys.readouterr().out


def test_an_adaptive_capacity_takes_effect(on_text, tmp_path):
    graphs = compare(on_text, tmp_path, n_experts=4, capacity_factor=1.0, adaptive_capacity=True, log_every=4)
    assert len(set(column(tmp_path / "graphed", "capacity_factor"))) > 1
    assert sum(replays(graphs)) > 2


@pytest.mark.parametrize("cause", ["a read", "random", "dropout"])
def test_a_step_that_cannot_be_captured_runs_without_and_says_why(on_text, tmp_path, monkeypatch, capsys, cause):
    real, keys = optim.Optimizer.step, {"precision": "fp16"}

    def step(self):
        _ = self.param_groups[0]["params"][0].grad.norm().item() if cause == "a read" else random.random()
        real(self)

    if cause == "dropout":
        keys = dict(dropout=0.1, activation_checkpointing=True)
    else:
        monkeypatch.setattr(optim.Optimizer, "step", step)
    monkeypatch.setattr("nanospark.devices.graphs.say_once", print)
    assert not any(replays(compare(on_text, tmp_path, 0, **keys)))
    assert ("synchronizing" if cause == "a read" else cause) in capsys.readouterr().out


def test_graphs_that_fill_the_memory_make_room_for_an_evaluation(on_text, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 2)
    assert replays(compare(on_text, tmp_path)) == [2, 3, 3, 2]


def test_they_are_on_for_one_gpu_and_off_for_several_unless_asked(monkeypatch):
    cuda = torch.device("cuda")
    assert [uses_graphs(Config(cuda_graphs=asked), cuda) for asked in (None, False)] == [True, False]
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert [uses_graphs(Config(cuda_graphs=asked), cuda) for asked in (None, True)] == [False, True]
    with pytest.raises(UserError, match="needs a CUDA GPU"):
        uses_graphs(Config(cuda_graphs=True), torch.device("cpu"))


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 3}, {"top_k": 9, "top_p": 0.9}], ids=str)
def test_generating_gives_the_same_ids_also_past_the_context(finished_run, sampling):
    llama, tokenizer = load(finished_run)
    tokenizer.stop_ids, prompts = [], [tokenizer.encode_prompt(text) for text in ("No 5. The cat", "No")]
    with cuda_graphs_on_the_cpu() as graphs:
        graphed = list(generate(llama, tokenizer, prompts, 45, **sampling))
        assert graphed == list(generate(llama, tokenizer, prompts, 45, cuda_graphs=False, **sampling))
    assert len(graphed) == 45
    assert sum(replays(graphs)) > 30  # each row fills the context once, and every restart warms up again


def test_a_chat_goes_on_from_the_cache_that_a_graph_filled(tmp_path):
    from bases import save_base
    from chats import chat_tokenizer

    def answers():
        chat = Chat(*load(tmp_path))
        return ["".join(chat.answer(question, 8)) for question in ("the river", "the moon")]

    save_base(tmp_path, lambda: chat_tokenizer("llama3"))
    plain = answers()
    with cuda_graphs_on_the_cpu() as graphs:
        assert answers() == plain
    assert len(graphs) == 2


def test_a_fork_generates_without_a_graph(finished_run, monkeypatch):
    monkeypatch.setattr(forks, "FINGERPRINTS", {})
    monkeypatch.setattr(torch.nn.functional, "silu", torch.nn.functional.gelu)
    with cuda_graphs_on_the_cpu() as graphs:
        assert len(list(generate(*load(finished_run), [[5]], 6, temperature=0))) == 6
    assert not graphs
