"""The mixture of experts, against a plain loop over experts and against transformers."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, column, meta_model, rows, run, tiny_flags, train_tiny
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from config import Config, load_config
from model import FeedForward
from moe import MoE
from nanospark.common.errors import UserError
from nanospark.inference.decoding import generate
from nanospark.model_files.models import load_model
from nanospark.objectives.causal import Objective
from nanospark.training.estimates import count_parameters

MOE = {"n_experts": 4, "expert_dim": 16}


def random_layer(capacity_percent=0, **changes):
    torch.manual_seed(0)
    cfg = Config(dim=16, n_heads=2, **{"n_experts": 8, "expert_dim": 24} | changes)
    layer = MoE(Objective().model_config(cfg, 8), FeedForward)
    layer.capacity_percent = capacity_percent
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.3)
    return layer


def plain_loop(layer, x, is_real, capacity=None):
    """The output, and the number of dropped choices."""
    tokens, real = x.flatten(0, 1), is_real.flatten()
    weights, chosen = layer.router(tokens).softmax(-1).topk(layer.k)
    weights = weights / weights.sum(-1, keepdim=True) if layer.renormalize else weights
    out, dropped, experts = torch.zeros_like(tokens), 0, layer.experts
    for expert in range(layer.n_experts):
        mine, rank = torch.where((chosen == expert) & real[:, None])
        dropped += len(mine) - len(mine[:capacity])
        mine, rank = mine[:capacity], rank[:capacity]
        hidden = F.silu(tokens[mine] @ experts.gate_proj[expert].T) * (tokens[mine] @ experts.up_proj[expert].T)
        out = out.index_add(0, mine, hidden @ experts.down_proj[expert].T * weights[mine, rank, None])
    if layer.shared_expert:
        out = out + layer.shared_expert_gate(tokens).sigmoid() * layer.shared_expert(tokens)
    return out.view_as(x), dropped


@pytest.mark.parametrize("path", ["grouped", "loop", "capacity"])
@pytest.mark.parametrize("length", [1, 20])  # with 1, most experts get no token
@pytest.mark.parametrize("changes", [{}, {"experts_per_token": 1}, {"experts_per_token": 3, "n_shared_experts": 2}])
def test_outputs_and_gradients_equal_a_plain_loop(monkeypatch, path, length, changes):
    if path == "loop":
        monkeypatch.setattr("fused.has_grouped_kernel", lambda *_: False)
    layer = random_layer(75 if path == "capacity" else 0, **changes)
    x, is_real = torch.randn(3, length, 16, requires_grad=True), torch.arange(length) < torch.tensor([[5], [0], [20]])
    capacity = int(np.ceil(0.75 * 3 * length * layer.k / 8)) if path == "capacity" else None
    (ours, sums), (expected, dropped) = layer(x, is_real), plain_loop(layer, x, is_real, capacity)
    inputs, upstream = [x, *layer.parameters()], torch.randn_like(x)[is_real]
    torch.testing.assert_close(ours[is_real], expected[is_real])
    gradients = [torch.autograd.grad(out[is_real], inputs, upstream) for out in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert sums["drop_rate"] * layer.k == pytest.approx(dropped)
    assert sums["expert_load"].sum() == pytest.approx(is_real.sum())
    torch.testing.assert_close(
        layer(x, None)[0], plain_loop(layer, x, torch.ones_like(is_real))[0]
    )  # evaluation never drops


def test_the_loop_runs_in_fp16_under_an_fp32_router(monkeypatch):
    monkeypatch.setattr("fused.has_grouped_kernel", lambda *_: False)
    layer, x, is_real = random_layer(), torch.randn(2, 50, 16), torch.ones(2, 50, dtype=torch.bool)
    with torch.autocast("cpu", torch.float16):
        half, sums = layer(x, is_real)
    half.sum().backward()
    full, full_sums = layer(x, is_real)
    assert 0 < (half - full).abs().max() < 0.02
    assert torch.equal(sums["z_loss"], full_sums["z_loss"])
    assert layer.experts.up_proj.grad.isfinite().all()


def test_the_router_losses_are_per_sequence_and_over_real_tokens():
    layer, x, lengths = random_layer(), torch.randn(2, 12, 16), [12, 5]
    sums = layer(x, torch.arange(12) < torch.tensor(lengths)[:, None])[1]
    logits = [layer.router(row[:length]) for row, length in zip(x, lengths, strict=True)]
    mixtral = sum(len(part) * load_balancing_loss_func((part,), 8, 2) / 2 for part in logits)  # theirs is k when even
    torch.testing.assert_close(sums["balance_loss"], mixtral)
    torch.testing.assert_close(sums["z_loss"], torch.cat(logits).logsumexp(-1).square().sum())
    torch.testing.assert_close(
        sums["router_entropy"], torch.distributions.Categorical(logits=torch.cat(logits)).entropy().sum()
    )


@pytest.mark.parametrize("renormalize", [None, True])
def test_a_top_1_router_has_a_gradient_without_the_balance_loss(renormalize):
    layer = random_layer(experts_per_token=1, renormalize=renormalize)
    layer(torch.randn(1, 9, 16), None)[0].square().sum().backward()
    assert layer.router.weight.grad.abs().max() > 0.01


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({}, "Mixtral"),
        ({"experts_per_token": 1}, "Qwen2Moe"),
        ({"n_shared_experts": 1, "dense_layers": [0], "n_kv_heads": 2}, "Qwen2Moe"),
    ],
)
def test_final_opens_in_transformers_and_we_open_theirs(tmp_path, data_dir, changes, kind):
    final = train_tiny(data_dir, tmp_path / "run", init_std=0.2, **MOE, **changes) / "final"
    theirs, report = AutoModelForCausalLM.from_pretrained(
        final, output_loading_info=True, experts_implementation="eager"
    )
    assert type(theirs).__name__ == f"{kind}ForCausalLM"
    assert not any(report.values())
    (ours, tokenizer), tokens = load_model(final), torch.randint(320, (2, 20))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        ours(tokens), AutoModelForCausalLM.from_pretrained(final)(tokens).logits, atol=1e-4, rtol=0
    )
    cached = [step[0] for step in generate(ours, tokenizer, [tokens[0].tolist()], 8, temperature=0)]
    assert cached == theirs.generate(tokens[:1], max_new_tokens=8, do_sample=False)[0, 20:].tolist()

    for unstacked in (True, False):
        theirs.save_pretrained(folder := tmp_path / f"theirs_{unstacked}", save_original_format=unstacked)
        tokenizer.save(folder)
        assert torch.equal(load_model(folder)[0](tokens), ours(tokens))


def test_upcycling_starts_at_the_dense_loss(tmp_path, data_dir, finished_run):
    start = {"init_from": finished_run, "max_steps": 1}
    moe = train_tiny(data_dir, tmp_path / "moe", n_experts=4, n_shared_experts=1, dense_layers=[1], **start)
    assert column(moe) == pytest.approx(column(train_tiny(data_dir, tmp_path / "dense", **start)), abs=1e-5)
    assert json.loads((moe / "final/config.json").read_text())["moe_intermediate_size"] == 48


def test_dropless_training_does_not_depend_on_accumulation(tmp_path, data_dir):
    settings = MOE | {"pack": False, "pad_multiple": 8, "balance_coef": 1.0}
    whole = train_tiny(data_dir, tmp_path / "whole", **settings)
    parts = train_tiny(data_dir, tmp_path / "parts", micro_batch_size=1, activation_checkpointing=True, **settings)
    assert_same_run(whole, parts, 1e-4)
    assert column(whole, "balance_loss") == pytest.approx(column(parts, "balance_loss"), abs=1e-5)
    assert np.sum(column(whole, "expert_load"), axis=2) == pytest.approx(np.ones((8, 2)))
    assert not any("val_balance_loss" in row for row in rows(whole, "val_loss"))


def test_an_adaptive_capacity_grows_and_resumes_exactly(tmp_path, data_dir):
    settings = MOE | {"capacity_factor": 0.5, "adaptive_capacity": True, "optimizer": "muon"}
    whole = train_tiny(data_dir, tmp_path / "whole", **settings)
    assert column(whole, "capacity_factor")[:3] == [0.5, 1.0, 1.25]
    assert min(column(whole, "drop_rate")[0]) >= 0.5
    train_tiny(data_dir, tmp_path / "parts", stop_at_step=2, **settings)
    assert_same_run(whole, train_tiny(data_dir, tmp_path / "parts", **settings))


def test_a_collapsed_router_gets_a_warning(tmp_path, data_dir, capsys):
    train_tiny(data_dir, tmp_path / "healthy", **MOE)
    said = capsys.readouterr().err
    assert "collapsing" not in said
    assert "trainable" in said
    assert "4 experts" in said
    train_tiny(data_dir, tmp_path / "tied", init_std=0, lr=0, **MOE)  # equal logits: always the same two
    assert capsys.readouterr().err.count("is collapsing") == 2


@pytest.mark.parametrize(
    "engine", [{"compile": True}, {"fsdp": True, "optimizer": "muon"}], ids=["compiled DDP", "FSDP"]
)
@pytest.mark.slow
def test_two_ranks_with_idle_experts_equal_one(tmp_path, data_dir, engine):
    settings = {
        "n_experts": 8,
        "experts_per_token": 1,
        "batch_size": 2,
        "seq_len": 2,
        "max_steps": 4,
        "warmup_steps": 0,
    }
    settings |= {"optimizer": engine.get("optimizer", "adamw")}
    run("train.py", *tiny_flags(data_dir, tmp_path / "two", **settings | engine), ranks=2)
    assert column(tmp_path / "two") == pytest.approx(
        column(train_tiny(data_dir, tmp_path / "one", **settings)), abs=1e-3
    )


@pytest.mark.parametrize("capacity_percent", [0, 125])
def test_a_block_is_one_graph_and_a_pass_has_no_host_sync(capacity_percent):
    model = meta_model(Config(dim=32, n_layers=1, seq_len=16, **MOE), 64).to("meta")
    (block,) = model.layers
    block.mlp.capacity_percent = capacity_percent
    block.forward = torch.compile(block.forward, fullgraph=True, backend="aot_eager", dynamic=False)
    sums = model(*torch.zeros(2, 2, 16, dtype=torch.long, device="meta"))
    assert model.loss_weights.keys() == {"loss", "balance_loss", "z_loss"}
    sum(sums[name] for name in model.loss_weights).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_spark_moe_has_spark_v4s_active_width():
    total, _, active = count_parameters(meta_model(load_config(["configs/spark_moe.py"]), 4096))
    assert active == 4_984_064 + 6 * 8 * 256
    assert total == 12_074_240


@pytest.mark.parametrize(
    "changes", [{"experts_per_token": 5}, {"dense_layers": [2]}, {"dense_layers": [0, 1]}, {"expert_dim": 12}]
)
def test_an_impossible_shape_is_refused_before_anything_is_written(tmp_path, corpus, changes):
    with pytest.raises(UserError, match=next(iter(changes))):
        train_tiny(tmp_path / "data", tmp_path / "run", corpus=corpus, **MOE | changes)
    assert not list(tmp_path.iterdir())
