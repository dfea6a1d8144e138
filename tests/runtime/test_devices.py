"""The paths that a GPU takes, as far as a CPU can show them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, column, run, tiny_flags, train_tiny
from torch.nn.attention import SDPBackend, sdpa_kernel

import model
import optim
import sample
import score
from common.errors import UserError
from config import Config, load_config
from pretrained.weights import materialize
from runtime import fast_paths, grouped, loss
from runtime.compiler import compiles
from runtime.device import Route
from tokens.windows import Rows
from train import join_ranks
from training.assemble import plan_objective
from training.budget import choose_micro_batch, count_parameters, memory_bytes

CPU, CUDA, MPS = map(torch.device, ("cpu", "cuda", "mps"))
SMALL = dict(dim=32, ffn_dim=48, n_layers=2, n_heads=4, n_kv_heads=2, seq_len=16)


def random_objective(cfg, n_rows=2):
    objective = plan_objective(cfg, 64)
    materialize(objective, CPU)
    torch.manual_seed(0)
    for parameter in objective.parameters():
        parameter.data.normal_(std=0.2)
    tokens = np.random.default_rng(0).integers(64, size=(n_rows, cfg.seq_len + 1))
    return objective, objective.make_batch(Rows(tokens, np.full(n_rows, cfg.seq_len + 1)))


def test_the_estimate_for_mps_holds_what_unfused_attention_keeps(monkeypatch):
    cfg, kept = load_config(["configs/spark_v4.py"]), {}
    objective, batch = random_objective(cfg, n_rows=1)

    def keep(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with sdpa_kernel(SDPBackend.MATH), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        objective(batch)
    assert 1 < memory_bytes(objective, 1, MPS, "fp32", 1)["activations"] / sum(kept.values()) < 1.4
    monkeypatch.setattr("training.budget.total_memory", lambda _: 11e9)  # what a 16 GB Mac recommends
    assert choose_micro_batch(objective, MPS, "fp32", 1) * sum(kept.values()) < 11e9


def test_the_estimate_holds_the_gradients_that_accumulate_outside_ddps_buckets():
    objective = plan_objective(Config(batch_size=8), 4096)
    accumulated, at_once = (memory_bytes(objective, size, CUDA, "bf16", 2)["gradients"] for size in (2, 4))
    assert accumulated - at_once == 4 * count_parameters(objective)


@pytest.mark.parametrize("device", [MPS, CUDA])
def test_only_cuda_copies_a_batch_without_blocking(monkeypatch, device):
    runtime = join_ranks(Config(device="cpu"))
    runtime.device = device
    monkeypatch.setattr(torch.Tensor, "to", lambda self, target, non_blocking=False: non_blocking)
    assert runtime.to_device({"inputs": torch.zeros(1)}) == {"inputs": device == CUDA}


def test_mps_compiles_only_when_asked():
    assert [compiles(load_config(flags), MPS) for flags in ([], ["--compile=True"])] == [False, True]
    assert compiles(Config(), CUDA)


def test_a_block_is_one_graph_at_any_length():
    block, lengths = random_objective(Config(**SMALL))[0].model.layers[0], (9, 13)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in lengths:
        inputs = torch.randn(2, length, 32), model.rotation_at(torch.arange(length), torch.ones(4)), None, None, None
        torch.testing.assert_close(compiled(*inputs)[0], block(*inputs)[0])


@pytest.mark.parametrize("failing", ["fw_compiler", "bw_compiler"])
def test_a_back_end_that_fails_on_a_real_block_costs_one_warning(tmp_path, data_dir, monkeypatch, capsys, failing):
    from torch._dynamo.backends.common import aot_autograd

    if failing == "bw_compiler" and torch.__version__ < "2.10":
        pytest.skip("torch 2.9 compiles a backward pass only when it runs")

    def fail_on_a_block(graph, inputs):
        if "mm" in graph.code:
            raise RuntimeError("no kernel for this")
        return graph

    backend = aot_autograd(**{"fw_compiler": lambda graph, _: graph, failing: fail_on_a_block})
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=backend, **options))
    torch.compiler.reset()
    fallen_back = train_tiny(data_dir, tmp_path / "compiled", compile=True)
    assert capsys.readouterr().err.count("eager and slower (no kernel for this") == 1
    assert column(fallen_back) == column(train_tiny(data_dir, tmp_path / "eager"))
    assert real(lambda: torch.compiler.is_compiling(), backend="eager")()  # others may still compile


def test_ddp_leaves_a_wide_block_whole_and_warns_of_nothing(tmp_path, data_dir):
    env = {"PYTHONPATH": str(ROOT / "tests/traced_only"), "TORCH_LOGS": "aot_graphs"}
    flags = tiny_flags(data_dir, tmp_path, compile=True, dim=256, ffn_dim=512, max_steps=2, eval_tokens=1)
    said = run("train.py", *flags, ranks=2, env=env).stderr
    assert said.count("Backward graph") == 2 and "broadcast_buffers" not in said


def test_fsdp_gathers_bf16_and_keeps_fp32_weights_and_angles(tmp_path, data_dir, monkeypatch):
    seen, real = set(), model.Attention.forward

    def forward(self, x, rotation, *rest):
        seen.add((self.q_proj.weight.dtype, rotation[0].dtype))
        return real(self, x, rotation, *rest)

    plain = train_tiny(data_dir, tmp_path / "plain")
    monkeypatch.setattr(model.Attention, "forward", forward)
    sharded = train_tiny(data_dir, tmp_path / "sharded", fsdp=True, precision="bf16")
    assert seen == {(torch.bfloat16, torch.float32)} and column(sharded) == pytest.approx(column(plain), abs=0.01)
    assert '"dtype": "float32"' in (sharded / "final/config.json").read_text()


def test_an_empty_experts_gradient_is_zero_whatever_the_kernel_leaves_there(monkeypatch):
    real, ends = torch._grouped_mm, torch.tensor([0, 3, 3, 5], dtype=torch.int32)

    def careless(a, b, offs):
        out = real(a, b, offs=offs)
        return out.index_fill(0, torch.tensor([0, 2]), torch.nan) if out.ndim == 3 else out

    monkeypatch.setattr(torch, "_grouped_mm", careless)
    x, weight = torch.randn(5, 8), torch.randn(4, 16, 8, requires_grad=True)
    products = (product(x, weight.mT, ends) for product in (grouped.grouped_matmul, grouped.plain_grouped_matmul))
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), weight) for out in products))


@pytest.mark.parametrize(("precision", "in_muon"), [("fp32", "none"), ("bf16", "tf32")])
def test_tf32_serves_muon_alone_and_never_an_fp32_run(monkeypatch, precision, in_muon):
    monkeypatch.setattr("train.choose_device", lambda *_: CUDA)
    monkeypatch.setattr("runtime.device.has_native_bf16", lambda _: True)
    cfg, seen = Config(**SMALL, optimizer="muon", precision=precision), set()
    monkeypatch.setattr(optim, "orthogonalize", lambda x, _: seen.add(torch.backends.cuda.matmul.fp32_precision) or x)
    with join_ranks(cfg) as runtime:
        objective, batch = random_objective(cfg)
        optimizer = optim.Optimizer(objective.model, cfg, runtime.take_route(cfg, 32, None))
        objective(batch)["loss"].backward()
        optimizer.step()
        assert seen == {in_muon} and not torch.backends.cuda.matmul.allow_tf32


def test_cudnn_attention_is_off_wherever_lengths_vary(finished_run, data_dir, corpus, tmp_path, monkeypatch):
    seen, real = [], F.scaled_dot_product_attention
    spy = lambda *args, **options: seen.append(torch.backends.cuda.cudnn_sdp_enabled()) or real(*args, **options)  # noqa: E731
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    (tmp_path / "task.jsonl").write_text('{"text": "The cat follows"}')
    sample.main([str(finished_run), "--max_new_tokens=2"])
    score.main([str(finished_run), f"--corpus={corpus}", f"--task={tmp_path / 'task.jsonl'}", "--limit=1"])
    train_tiny(data_dir, tmp_path / "run", pack=False, max_steps=1)
    assert seen and not any(seen) and torch.backends.cuda.cudnn_sdp_enabled()


def test_an_fp16_run_whose_scale_keeps_falling_stops(tmp_path, data_dir, monkeypatch):
    monkeypatch.setattr(loss.HeadLoss, "forward", lambda self, hidden, *_: (hidden.sum() * 0).sqrt())
    with pytest.raises(UserError, match="at any loss scale, is not finite at step 17"):
        train_tiny(data_dir, tmp_path, precision="fp16", max_steps=100)


def test_a_larger_card_takes_larger_chunks_of_the_loss(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    sizes = []
    for gigabytes in (16, 24, 85):
        monkeypatch.setattr(loss, "total_memory", lambda _, size=gigabytes: size * 10**9)
        sizes.append(loss.chunk_tokens(2**16, "cuda"))
    assert sizes == [2048, 2048, 8192]


@pytest.mark.parametrize(
    ("dtype", "stream", "tolerance"), [(torch.float16, torch.float32, 0.005), (torch.bfloat16, torch.bfloat16, 0.05)]
)
def test_the_fast_paths_multiply_less_often_to_the_same_gradients(monkeypatch, dtype, stream, tolerance):
    objective, batch = random_objective(Config(**SMALL))
    expected = torch.autograd.grad(objective(batch)["loss"], list(objective.parameters()))
    monkeypatch.setattr(fast_paths, "enabled", True)
    graphs, streams = [], []
    objective.model.norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0].dtype))
    with torch.autocast("cpu", dtype):
        total = torch.compile(objective, backend=lambda graph, _: graphs.append(graph) or graph)(batch)["loss"]
    assert streams == [stream] and sum(node.target is F.linear for node in graphs[0].graph.nodes) == 2 * 4
    for found, exact in zip(torch.autograd.grad(total, list(objective.parameters())), expected, strict=True):
        assert (found - exact).norm() < tolerance * exact.norm()


def test_a_gpu_run_chooses_again_on_another_card(monkeypatch):
    from runtime.device import choose_route

    monkeypatch.setattr("runtime.device.torch.cuda.is_bf16_supported", lambda including_emulation: False)
    on_an_h100 = {"route": vars(Route("cuda", "auto", "bf16", True, fast_paths=True))}
    assert choose_route(Config(), CUDA, 256, on_an_h100) == Route("cuda", "auto", "fp16", False, fast_paths=True)


def test_the_peak_memory_is_not_that_of_the_launcher():
    ballast = np.ones(10**9, np.uint8)
    code = "from runtime.device import peak_resident_bytes; print(peak_resident_bytes())"
    assert 10**7 < int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) < ballast.nbytes
