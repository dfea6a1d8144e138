"""The model, its loss and its attention, against transformers and plain PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from common.errors import UserError
from config import Config, load_config
from model import KVCache, attention
from optim import Optimizer
from pretrained.models import load_model, save_model
from pretrained.weights import materialize
from runtime import loss
from runtime.attention import BlockwiseAttention
from tokenizer import load_tokenizer
from tokens.windows import Rows
from training.assemble import plan_objective
from training.budget import count_parameters

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def their_model(folder, data_dir, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=320, initializer_range=0.1, **sizes | changes)).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size="100KB")
    load_tokenizer(data_dir).save(folder)
    return model


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("changes", [{}, {"num_key_value_heads": 2}, {"rope_parameters": LLAMA3_ROPE, "head_dim": 32}])
def test_logits_equal_transformers_in_both_directions(tmp_path, data_dir, tied, changes):
    theirs = their_model(tmp_path, data_dir, tie_word_embeddings=tied, **changes)
    ours, tokenizer = load_model(tmp_path)
    tokens = torch.randint(320, (2, 300))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)

    (tmp_path / "ours").mkdir()
    save_model(ours, tokenizer, tmp_path / "ours")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "ours")(tokens).logits, theirs(tokens).logits)


def test_a_large_model_is_saved_in_shards(tmp_path, finished_run, monkeypatch):
    monkeypatch.setattr("pretrained.models.MAX_SHARD_BYTES", 30_000)
    model, tokenizer = load_model(finished_run)
    save_model(model, tokenizer, tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    tokens = torch.randint(320, (1, 9))
    assert torch.equal(load_model(tmp_path)[0](tokens), model(tokens))
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits, model(tokens))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "linear"),
        ({"mlp_bias": True}, "mlp_bias"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(tmp_path, data_dir, changes, named):
    their_model(tmp_path, data_dir, **changes)
    with pytest.raises(UserError, match=named):
        load_model(tmp_path)


def test_the_cache_changes_nothing(finished_run):
    model, _ = load_model(finished_run)
    tokens, caches = torch.randint(320, (2, 20)), [KVCache(20) for _ in model.layers]
    with torch.no_grad():
        pieces = [model(piece, caches=caches) for piece in tokens.split([7, 1, 5, 1, 6], dim=1)]
        torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens))


@pytest.mark.parametrize(
    ("name", "count"),
    [("spark_v4", 4_984_064), ("spark_v4_fast", 4_984_064), ("gpt2_small", 123_587_328), ("llama_1b", 1_235_814_400)],
)
def test_parameter_counts(name, count):
    cfg = load_config([f"configs/{name}.py"])
    assert count_parameters(plan_objective(cfg, cfg.vocab_size)) == count


def assert_same_with_gradients(ours, theirs, inputs):
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, inputs, upstream, retain_graph=out is theirs) for out in (ours, theirs)),
        atol=2e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("n_tokens", [1, 64, 150])
def test_chunked_loss_equals_cross_entropy(monkeypatch, n_tokens):
    monkeypatch.setattr(loss, "chunk_tokens", lambda *_: 64)
    torch.manual_seed(n_tokens)
    hidden, weight = torch.randn(2, n_tokens, 16, requires_grad=True), torch.randn(50, 16, requires_grad=True)
    targets = torch.randint(50, (2, n_tokens)).masked_fill(torch.rand(2, n_tokens) < 0.3, loss.IGNORE)
    expected = F.cross_entropy((hidden @ weight.T).flatten(0, 1), targets.flatten(), reduction="sum")
    assert_same_with_gradients(loss.HeadLoss()(hidden, weight, targets), expected, (hidden, weight))


@pytest.mark.parametrize(("length", "kv_heads"), [(5, 4), (256, 4), (300, 2), (512, 1)])
def test_attention_equals_its_definition(length, kv_heads):
    torch.manual_seed(length)
    inputs = [torch.randn(2, length, heads, 16, requires_grad=True) for heads in (4, kv_heads, kv_heads)]
    queries, keys, values = (x.transpose(1, 2) for x in inputs)
    scores = queries @ keys.repeat_interleave(4 // kv_heads, 1).mT / 4 + torch.full((length, length), -torch.inf).triu(
        1
    )
    expected = scores.softmax(-1) @ values.repeat_interleave(4 // kv_heads, 1)
    assert_same_with_gradients(attention(queries, keys, values), expected, inputs)
    blockwise = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=False)
    assert_same_with_gradients(blockwise(queries, keys, values), expected, inputs)


@pytest.mark.parametrize("length", [64, 256])
def test_blockwise_attention_in_bf16_stays_close_to_fp32(length):
    *inputs, direction = torch.randn(4, 1, 2, length, 64, generator=torch.Generator().manual_seed(0)).bfloat16()

    def result(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        mixed = function(*leaves)
        return mixed, *torch.autograd.grad(mixed, leaves, direction.to(dtype))

    for rounded, exact in zip(
        result(BlockwiseAttention.apply, torch.bfloat16), result(attention, torch.float32), strict=True
    ):
        assert (rounded - exact).norm() < 0.01 * exact.norm()


def tiny_objective(**changes):
    objective = plan_objective(
        Config(dim=32, ffn_dim=48, n_layers=2, n_heads=4, n_kv_heads=2, seq_len=16, **changes), 64
    )
    return objective, objective.make_batch(Rows(np.arange(34).reshape(2, 17), np.array([17, 9])))


def test_the_model_and_its_loss_compile_as_one_graph():
    objective, batch = tiny_objective()
    materialize(objective, torch.device("cpu"))
    for parameter in objective.parameters():
        parameter.data.normal_(std=0.2)
    compiled = torch.compile(objective, fullgraph=True, backend="aot_eager")
    assert_same_with_gradients(compiled(batch)["loss"], objective(batch)["loss"], list(objective.parameters()))


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_a_step_has_no_host_sync(kind):
    """The meta device has no values, so it raises on anything that would wait for one."""
    objective, batch = tiny_objective(optimizer=kind)
    objective.to("meta")
    optimizer = Optimizer(objective.model, objective.cfg)
    sums = objective({name: tensor.to("meta") for name, tensor in batch.items()})
    objective.weighted_mean(sums, objective.count(batch)).backward()
    norm = torch.nn.utils.clip_grad_norm_(objective.parameters(), 1.0)
    optimizer.found_inf = torch.zeros((), device="meta")
    optimizer.step()
    with pytest.raises(RuntimeError, match="meta"):
        norm.item()
