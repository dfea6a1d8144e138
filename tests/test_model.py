"""The model, its loss and its attention, against transformers and plain PyTorch."""

import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, meta_model
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import fused
import train
from config import Config, load_config
from fused import BlockwiseAttention
from model import IGNORE, Block, KVCache, Llama, ModelConfig, attention
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.model_files.models import load_model, save_model
from nanospark.training.estimates import count_parameters
from optim import Optimizer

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
    save_model(ours.config, ours.named_parameters(), tokenizer, tmp_path / "ours")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "ours")(tokens).logits, theirs(tokens).logits)


def test_a_large_model_is_saved_in_shards(tmp_path, finished_run, monkeypatch):
    monkeypatch.setattr("nanospark.model_files.models.MAX_SHARD_BYTES", 30_000)
    model, tokenizer = load_model(finished_run)
    save_model(model.config, model.named_parameters(), tokenizer, tmp_path)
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
        pieces = [
            model.logits(model.hidden_states(piece, caches=caches)) for piece in tokens.split([7, 1, 5, 1, 6], dim=1)
        ]
        torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens))


@pytest.mark.parametrize(
    ("name", "count"),
    [("spark_v4", 4_984_064), ("spark_v4_fast", 4_984_064), ("gpt2_small", 123_587_328), ("llama_1b", 1_235_814_400)],
)
def test_parameter_counts(name, count):
    cfg = load_config([f"configs/{name}.py"])
    assert count_parameters(meta_model(cfg, cfg.vocab_size))[0] == count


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
    monkeypatch.setattr(fused, "chunk_tokens", lambda *_: 64)
    torch.manual_seed(n_tokens)
    hidden, weight = torch.randn(2, n_tokens, 16, requires_grad=True), torch.randn(50, 16, requires_grad=True)
    targets = torch.randint(50, (2, n_tokens)).masked_fill(torch.rand(2, n_tokens) < 0.3, IGNORE)
    expected = F.cross_entropy((hidden @ weight.T).flatten(0, 1), targets.flatten(), reduction="sum")
    sizes = []

    def loss_fn(chunk, chunk_targets):
        sizes.append(len(chunk))
        return F.cross_entropy(chunk @ weight.T, chunk_targets, reduction="sum")

    chunked = fused.chunked_loss(loss_fn, [weight], 50, hidden.flatten(0, 1), targets.flatten())
    assert_same_with_gradients(chunked, expected, (hidden, weight))
    assert max(sizes) <= 64
    assert sum(sizes) == 2 * n_tokens  # no logits are computed twice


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


def tiny_model_and_batch():
    torch.manual_seed(0)
    model = Llama(ModelConfig(vocab_size=64, dim=32, ffn_dim=48, n_layers=2, n_heads=4, n_kv_heads=2))
    inputs, targets = torch.randint(64, (2, 2, 16))
    targets[1, 8:] = IGNORE
    return model, {"inputs": inputs, "targets": targets}


def test_the_layers_and_the_loss_each_compile_as_one_graph():
    """These are the two methods that train.py compiles when it uses CUDA graphs."""
    model, batch = tiny_model_and_batch()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    eager = model(**batch)["loss"]
    model.hidden_states = torch.compile(model.hidden_states, fullgraph=True, backend="aot_eager")
    model.loss = torch.compile(model.loss, fullgraph=True, backend="aot_eager")
    assert_same_with_gradients(model(**batch)["loss"], eager, list(model.parameters()))


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_a_step_has_no_host_sync(kind, monkeypatch):
    """The meta device has no values, so it raises on anything that would wait for one."""
    model, batch = tiny_model_and_batch()
    optimizer = Optimizer(model.to("meta"), Config(optimizer=kind), dim=32)
    optimizer.found_inf = torch.zeros((), device="meta")
    real = torch.autocast  # which does not know the meta device
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **options: real("cpu", *args, **options))
    batch, scaler = {name: tensor.to("meta") for name, tensor in batch.items()}, torch.amp.GradScaler(enabled=False)
    _, norm = train.train_step(model, optimizer, scaler, "fp32", [batch, dict(batch)], {"tokens": 48})
    with pytest.raises(RuntimeError, match="meta"):
        norm.item()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.005), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("frozen_embedding", [False, True])
def test_the_residual_stream_is_fp32_under_autocast(dtype, tolerance, frozen_embedding):
    model, batch = tiny_model_and_batch()
    if frozen_embedding:  # LoRA stores it in 16 bits
        model.embed_tokens.requires_grad_(False)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(model(**batch)["loss"], parameters)
    if frozen_embedding:
        model.embed_tokens.to(dtype)
    stream, matmuls = [], []
    for module in model.modules():
        if isinstance(module, Block):
            module.register_forward_hook(lambda _, inputs, outputs: stream.extend([inputs[0].dtype, outputs[0].dtype]))
        elif isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, inputs, output: matmuls.append(output.dtype))
    with torch.autocast("cpu", dtype):
        loss = model(**batch)["loss"]
    assert stream == [torch.float32] * 4
    assert set(matmuls) == {dtype}
    for found, exact in zip(torch.autograd.grad(loss, parameters), expected, strict=True):
        assert (found - exact).norm() < tolerance * exact.norm()


def test_three_files_alone_run_a_forward_and_a_backward_pass(tmp_path):
    for name in ("model.py", "moe.py", "fused.py"):
        shutil.copy(ROOT / name, tmp_path)
    code = """if True:
        import math, sys, torch
        sys.path.insert(0, ".")
        from model import Llama, ModelConfig
        for experts in ({}, dict(n_experts=4, experts_per_token=2, expert_dim=16)):
            model = Llama(ModelConfig(vocab_size=64, dim=32, n_layers=2, n_heads=4, **experts))
            inputs, targets = torch.randint(64, (2, 2, 9))
            assert model(inputs).shape == (2, 9, 64)
            loss = model(inputs, targets)["loss"]
            loss.backward()
            assert abs(loss.item() / 18 - math.log(64)) < 0.3
            assert all(0 < parameter.grad.norm() < math.inf for parameter in model.parameters())
        print(*sys.modules)
    """
    done = subprocess.run([sys.executable, "-I", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours = {path.stem for path in (*ROOT.glob("*.py"), *(file.parent for file in ROOT.glob("*/__init__.py")))}
    assert set(done.stdout.split()) & ours == {"model", "moe", "fused"}


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_the_cheap_dropout_is_as_random_as_torchs(rate):
    torch.manual_seed(0)
    layer, ones = fused.Dropout(rate), torch.ones(4, 500, 128)
    output = layer(ones)
    dropped = (output == 0).flatten(0, 1).float()  # (tokens, channels)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert dropped.mean().item() == pytest.approx(rate, rel=0.03)
    theirs = (F.dropout(ones, rate) == 0).flatten(0, 1).float()
    for dim in (0, 1):  # no token or channel is dropped more often than chance allows
        assert dropped.mean(dim).std().item() == pytest.approx(theirs.mean(dim).std().item(), rel=0.3)
    assert dropped.T.corrcoef().abs().median() < 1.5 * theirs.T.corrcoef().abs().median()
    assert layer.eval()(ones).equal(ones)
