"""Through a stand-in for CUDA graphs, a run ends with the weights of the plain step."""

import functools
import random
import sys
from collections import deque
from contextlib import contextmanager
from types import ModuleType

import numpy as np
import pytest
import torch
from chats import conversations, write_chats
from denoisers import pretrain
from helpers import assert_same_run, column, prepared, train_tiny

import model
import optim
import train
from benchmarks import stand_in
from benchmarks.stand_in import cuda_graphs_on_the_cpu
from config import Config
from generate import load
from nanospark.common.errors import UserError
from nanospark.common.model_folder import checkpoints_in
from nanospark.devices.graphs import GraphedStep, uses_graphs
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
    """These include the checks before an evaluation or a save. Of the 7 steps of a command, the first 2 warm up."""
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
    assert replays(compare(on_text, tmp_path, 5e-3 if "precision" in keys else 1e-5, **keys)) == [7, 7]


def test_lora(on_text, tmp_path, finished_run):
    assert replays(compare(on_text, tmp_path, init_from=finished_run, lora_rank=2, lora_dropout=0.1)) == [7, 7]


@pytest.mark.parametrize("objective", ["bert", "electra", "t5"])
def test_denoising(folders, tmp_path, objective):
    assert replays(compare(lambda out, **keys: pretrain(folders, objective, out, **keys), tmp_path, 1e-4)) == [7, 7]


@pytest.mark.parametrize("keys", [{}, {"pack": False, "pad_multiple": 8}, {"sampled_softmax": 64}], ids=str)
def test_chat_has_a_graph_for_each_of_a_few_shapes(tmp_path, keys):
    data = prepared(write_chats(tmp_path / "chats.jsonl", conversations(60)), tmp_path / "data", vocab_size=300)
    keys = keys | dict(seq_len=128, batch_size=2, micro_batch_size=1, max_steps=30, eval_every=12, lr=0.001)

    def run(out, **keys):
        return train_tiny(data, out, cuda_graphs=out.name == "graphed", **keys)

    graphs = compare(run, tmp_path, 1e-4, **keys)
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
    assert replays(graphs) == [9]  # once it is steady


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
    assert replays(compare(on_text, tmp_path)) == [4, 7]
    assert "changes between steps" in capsys.readouterr().out


def hide_a_value(kind, monkeypatch, at_step):
    """A fork with a factor that changes with the step, in a place where no walk over Python objects finds it."""
    array, queue, helper = np.ones(1), deque([1.0], maxlen=1), ModuleType("helper")
    helper.FACTOR, with_argument = 1.0, functools.partial(lambda factor: factor, factor=1.0)
    read = {"array": lambda: float(array[0]), "deque": lambda: queue[0], "global": lambda: helper.FACTOR}
    factor = read.get(kind, with_argument)
    real_factor, real_logits, real_adamw = train.lr_factor, model.Llama.logits, optim.Optimizer.adamw_step

    def lr_factor(done, cfg):
        array[0] = helper.FACTOR = with_argument.keywords["factor"] = at_step(round(done * cfg.max_steps))
        queue.append(helper.FACTOR)
        return real_factor(done, cfg)

    def adamw_step(self, group, found_inf):
        real_adamw(self, group | {"lr": group["lr"] * factor()}, found_inf)

    monkeypatch.setitem(sys.modules, "helper", helper)
    monkeypatch.setattr(train, "lr_factor", lr_factor)
    if kind == "in the optimizer":
        monkeypatch.setattr(optim.Optimizer, "adamw_step", adamw_step)
    else:
        monkeypatch.setattr(model.Llama, "logits", lambda self, hidden: real_logits(self, hidden) * factor())


@pytest.mark.parametrize("kind", ["array", "deque", "partial", "global", "in the optimizer"])
def test_a_hidden_value_stops_the_run_before_a_wrong_step_is_saved(on_text, tmp_path, monkeypatch, kind):
    hide_a_value(kind, monkeypatch, lambda step: 1.0 if step < 6 else 1.2)
    plain = on_text(tmp_path / "plain", **STEPS)
    with cuda_graphs_on_the_cpu():
        with pytest.raises(UserError, match=r"(?s)last step known to be right is 4,.*--cuda_graphs=False"):
            on_text(tmp_path / "graphed", **STEPS)
        assert [path.name for path in checkpoints_in(tmp_path / "graphed")] == ["step_00000004"]
        assert_same_run(on_text(tmp_path / "graphed", cuda_graphs=False, **STEPS), plain, 1e-5)


def test_the_checks_come_early_and_then_rarely(on_text, tmp_path, monkeypatch):
    checked, real = [], GraphedStep.run_both_ways
    monkeypatch.setattr("nanospark.devices.graphs.CHECK_GROWTH", 3)
    monkeypatch.setattr(GraphedStep, "run_both_ways", lambda *a, **k: checked.append(a[0].n_steps) or real(*a, **k))
    with cuda_graphs_on_the_cpu():
        on_text(tmp_path, max_steps=40, eval_every=0)
    assert checked == [2, 6, 13, 32, 40]


@pytest.mark.parametrize("fault", stand_in.FAULTS)
def test_a_graph_that_replays_wrongly_is_caught_at_once(on_text, tmp_path, monkeypatch, capsys, fault):
    monkeypatch.setattr("nanospark.devices.graphs.say_once", print)
    with stand_in.replaying_wrongly(fault):
        assert replays(compare(on_text, tmp_path, 0, optimizer="muon")) == [1, 1]
    assert "with the graph, and" in capsys.readouterr().out


def test_a_weight_whose_storage_moves_is_noticed(on_text, tmp_path, monkeypatch, capsys):
    models, real_build, real_factor = [], train.build_model, train.lr_factor

    def lr_factor(done, cfg):
        if 0.3 < done < 0.4:
            models[-1].norm.weight.data = models[-1].norm.weight.data.clamp(max=0.9)
        return real_factor(done, cfg)

    monkeypatch.setattr(train, "build_model", lambda *given: models.append(real_build(*given)) or models[-1])
    monkeypatch.setattr(train, "lr_factor", lr_factor)
    monkeypatch.setattr("nanospark.devices.graphs.say_once", print)
    assert sum(replays(compare(on_text, tmp_path))) > 5
    assert "a tensor's storage" in capsys.readouterr().out


def test_a_capture_that_cuda_invalidates_saves_the_run_and_ends_the_process(on_text, tmp_path, monkeypatch):
    @contextmanager
    def invalidated(graph, *options):
        with stand_in.capture(graph):
            yield
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    with cuda_graphs_on_the_cpu():
        monkeypatch.setattr(torch.cuda, "graph", invalidated)
        for keys, saved in (({}, "step_00000002"), ({"save_every": 2}, "step_00000004")):
            with pytest.raises(UserError, match=r"(?s)previous error during capture.*--cuda_graphs=False"):
                on_text(tmp_path / "graphed", **STEPS | keys)
            assert sorted((tmp_path / "graphed/checkpoints").iterdir())[-1].name == saved
        monkeypatch.undo()
    assert_same_run(on_text(tmp_path / "graphed", **STEPS), on_text(tmp_path / "plain", **STEPS))


def test_without_a_graph_rows_are_not_padded_to_the_steps_longest(on_text, tmp_path, monkeypatch):
    widths, real = [], train.train_step

    def train_step(*given):
        random.random()  # so the graph gives up
        widths.append({batch["inputs"].size(1) for batch in given[-2]})
        return real(*given)

    monkeypatch.setattr(train, "train_step", train_step)
    with cuda_graphs_on_the_cpu():
        on_text(tmp_path, pack=False, pad_multiple=4, seq_len=128, micro_batch_size=1, max_steps=20, cuda_graphs=True)
    assert len(widths[0]) == 1 and all(len(step) > 1 for step in widths[-5:])


def test_orthogonalize_restores_the_matmul_precision_after_an_error(monkeypatch):
    before = torch.backends.cuda.matmul.fp32_precision
    monkeypatch.setattr(torch, "baddbmm", stand_in.refuse)
    with pytest.raises(RuntimeError):
        optim.orthogonalize(torch.ones(1, 2, 2), torch.float32, tf32=True)
    assert torch.backends.cuda.matmul.fp32_precision == before != "tf32"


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


def test_graphs_that_fill_the_memory_make_room_for_a_check_an_evaluation_and_a_save(on_text, tmp_path, monkeypatch):
    saves = []
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 2**41)
    monkeypatch.setattr(GraphedStep, "close", lambda step: saves.append(len(step.graphs)))
    assert replays(compare(on_text, tmp_path)) == [1, 2, 4, 1, 3, 3]
    assert saves == [0, 0, 0]  # also the save at stop_at_step, which no evaluation precedes


def test_they_are_on_for_one_gpu_and_off_for_several_unless_asked(monkeypatch):
    cuda = torch.device("cuda")
    assert [uses_graphs(Config(cuda_graphs=asked), cuda) for asked in (None, False)] == [True, False]
    assert [uses_graphs(Config(cuda_graphs=asked, pack=False), cuda) for asked in (None, True)] == [False, True]
    assert uses_graphs(Config(pack=False, objective="bert"), cuda)  # its rows are padded to one length anyway
    with monkeypatch.context() as on_amd:
        on_amd.setattr(torch.version, "hip", "7.0")
        assert [uses_graphs(Config(cuda_graphs=asked), cuda) for asked in (None, True)] == [False, True]
    monkeypatch.setenv("WORLD_SIZE", "8")
    for pack in (False, True):
        with pytest.raises(UserError, match="shapes differ between the ranks"):
            uses_graphs(Config(cuda_graphs=True, pack=pack), cuda, is_chat=pack)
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


def test_a_decoding_graph_that_replays_wrongly_is_caught_at_once(finished_run):
    arguments = *load(finished_run), [[5]], 9
    with stand_in.replaying_wrongly("stale outputs"), cuda_graphs_on_the_cpu() as graphs:
        assert list(generate(*arguments)) == list(generate(*arguments, cuda_graphs=False))
    assert replays(graphs) == [1]


def test_a_chat_goes_on_from_the_cache_that_a_graph_filled(tmp_path, monkeypatch):
    from bases import save_base
    from chats import chat_tokenizer

    def answers():
        chat = Chat(*load(tmp_path))
        return ["".join(chat.answer(question, 8)) for question in ("the river", "the moon")]

    save_base(tmp_path, lambda: chat_tokenizer("llama3"))
    plain = answers()
    n_keys, real = [], model.attention
    monkeypatch.setattr(model, "attention", lambda q, k, *rest: n_keys.append(k.size(2)) or real(q, k, *rest))
    monkeypatch.setattr("nanospark.inference.decoding.can_use_cache", lambda *_: True)  # its probe would count too
    with cuda_graphs_on_the_cpu() as graphs:
        chat = Chat(*load(tmp_path))
        n_keys.clear()
        assert "".join(chat.answer("the river", 8)) == plain[0]
        assert max(n_keys) == n_keys[0] + 7 < chat.context  # the prompt and the reply
        assert "".join(chat.answer("the moon", 8)) == plain[1]
    assert len(graphs) == 2


def test_a_fork_generates_without_a_graph(finished_run, monkeypatch):
    monkeypatch.setattr(forks, "FINGERPRINTS", {})
    monkeypatch.setattr(torch.nn.functional, "silu", torch.nn.functional.gelu)
    with cuda_graphs_on_the_cpu() as graphs:
        assert len(list(generate(*load(finished_run), [[5]], 6, temperature=0))) == 6
    assert not graphs
