"""The paths that a GPU takes, as far as a CPU can show them."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, built_model, column, meta_model, run, tiny_flags, train_tiny
from torch.nn.attention import SDPBackend, sdpa_kernel

import fused
import model
import optim
import sample
import score
import train
from config import Config, load_config, read_given
from nanospark.common.errors import UserError
from nanospark.devices.device import choose_precision, training_backends
from nanospark.devices.distributed import run_on_all_gpus
from nanospark.training.estimates import activation_bytes_per_token, choose_micro_batch, count_parameters, memory_bytes
from nanospark.training.resolve import should_compile

CPU, CUDA, MPS = map(torch.device, ("cpu", "cuda", "mps"))
SMALL = dict(dim=32, ffn_dim=48, n_layers=2, n_heads=4, n_kv_heads=2, seq_len=16)


def model_and_batch(cfg, n_rows=2):
    torch.manual_seed(0)
    inputs, targets = torch.randint(64, (2, n_rows, cfg.seq_len))
    return built_model(cfg, 64), {"inputs": inputs, "targets": targets}


def test_the_estimate_for_mps_holds_what_unfused_attention_keeps(monkeypatch):
    cfg, kept = load_config(["configs/spark_v4.py"]), {}
    cfg = replace(cfg, compile=False)
    llama, batch = model_and_batch(cfg, n_rows=1)

    def keep(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with sdpa_kernel(SDPBackend.MATH), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        llama(**batch)
    assert 1 < memory_bytes(cfg, llama, 1, MPS, "fp32", 1)["activations"] / sum(kept.values()) < 1.4
    monkeypatch.setattr("nanospark.training.estimates.total_memory", lambda *_: 11e9)  # what a 16 GB Mac recommends
    assert choose_micro_batch(cfg, llama, MPS, "fp32", 1) * sum(kept.values()) < 11e9


def test_the_estimate_holds_the_gradients_that_accumulate_outside_ddps_buckets():
    cfg = Config(batch_size=8, hardware="2xH100")
    llama = meta_model(cfg, 4096)
    accumulated, at_once = (memory_bytes(cfg, llama, size, CUDA, "bf16", 2)["gradients"] for size in (2, 4))
    assert accumulated - at_once == 4 * count_parameters(llama)[0]


def test_mps_compiles_only_when_asked():
    assert [should_compile(Config(), read_given(flags), MPS) for flags in ([], ["--compile=True"])] == [False, True]
    assert should_compile(Config(), read_given([]), CUDA)


def test_a_block_is_one_graph_at_any_length():
    block, lengths = model_and_batch(Config(**SMALL))[0].layers[0], (9, 13)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in lengths:
        inputs = torch.randn(2, length, 32), model.rope_at(torch.arange(length), torch.ones(4)), None, None, None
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
    flags = tiny_flags(data_dir, tmp_path, compile=True, dim=256, ffn_dim=512, max_steps=2, eval_tokens=1)
    said = run("train.py", *flags, ranks=2, traced_logs="aot_graphs").stderr
    assert said.count("Backward graph") == 4  # on each rank, one for all the blocks and one for the loss
    assert "broadcast_buffers" not in said


def test_fsdp_gathers_bf16_and_keeps_fp32_weights_and_angles(tmp_path, data_dir, monkeypatch):
    seen, real = set(), model.Attention.forward

    def forward(self, x, rope, *rest):
        seen.add((self.q_proj.weight.dtype, rope[0].dtype))
        return real(self, x, rope, *rest)

    plain = train_tiny(data_dir, tmp_path / "plain")
    monkeypatch.setattr(model.Attention, "forward", forward)
    monkeypatch.setattr("nanospark.objectives.causal.check_is_causal", lambda config: None)  # it has an fp32 model
    sharded = train_tiny(data_dir, tmp_path / "sharded", fsdp=True, precision="bf16")
    assert seen == {(torch.bfloat16, torch.float32)}
    assert column(sharded) == pytest.approx(column(plain), abs=0.01)
    assert '"dtype": "float32"' in (sharded / "final/config.json").read_text()


def test_a_bf16_residual_stays_bf16_through_the_blocks_and_keeps_the_gradients():
    (llama, batch), seen, grads = model_and_batch(Config(**SMALL)), [], []
    llama.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    for llama.residual_dtype in (torch.float32, torch.bfloat16):
        with torch.autocast("cpu", torch.bfloat16):
            loss = llama(**batch)["loss"]
        grads.append(torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(llama.parameters()))]))
    assert seen == [torch.float32, torch.bfloat16]
    assert (grads[0] - grads[1]).norm() < 0.02 * grads[0].norm()


def test_an_empty_experts_gradient_is_zero_whatever_the_kernel_leaves_there(monkeypatch):
    real, ends = torch._grouped_mm, torch.tensor([0, 3, 3, 5], dtype=torch.int32)

    def careless(a, b, offs):
        out = real(a, b, offs=offs)
        return out.index_fill(0, torch.tensor([0, 2]), torch.nan) if out.ndim == 3 else out

    monkeypatch.setattr(torch, "_grouped_mm", careless)
    x, weight = torch.randn(5, 8), torch.randn(4, 16, 8, requires_grad=True)
    plain = torch.cat([x[:3] @ weight[1].T, x[3:] @ weight[3].T])
    outputs = fused.grouped_matmul(x, weight.mT, ends), plain
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), weight) for out in outputs))


@pytest.mark.parametrize(("precision", "in_muon"), [("fp32", "none"), ("bf16", "tf32")])
def test_tf32_serves_muon_alone_and_never_an_fp32_run(monkeypatch, precision, in_muon):
    cfg, seen, real = Config(**SMALL, optimizer="muon"), set(), torch.baddbmm

    def baddbmm(*args, **options):
        seen.add(torch.backends.cuda.matmul.fp32_precision)
        return real(*args, **options)

    monkeypatch.setattr(torch, "baddbmm", baddbmm)
    llama, batch = model_and_batch(cfg)
    cfg = replace(cfg, precision=precision, model_config=llama.config)
    with training_backends(cfg, CUDA, lengths_vary=False):
        llama(**batch)["loss"].backward()
        optim.Optimizer(llama, cfg, 32).step()
        assert seen == {in_muon}
        assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("n_pieces", [2, 8])
def test_an_experts_gradient_in_pieces_is_the_plain_sum(n_pieces):
    torch.manual_seed(0)
    grad, x, ends = torch.randn(40, 8), torch.randn(40, 16), torch.tensor([0, 3, 3, 31, 40], dtype=torch.int32)
    plain = torch.stack([grad[rows].T @ x[rows] for rows in fused.group_slices(ends)])
    torch.testing.assert_close(fused.weight_grad_in_pieces(grad, x, ends, n_pieces), plain)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_top_k_by_argmax_equals_torchs_with_its_gradient(k):
    x = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(k), requires_grad=True)
    results = fused.top_k_by_argmax(x, k), x.topk(k)
    ours, plain = ((*result, *torch.autograd.grad(result[0].exp().sum(), x)) for result in results)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    assert fused.top_k_by_argmax(torch.zeros(8), k)[1].tolist() == list(range(k))  # a tie still gives k experts


def test_cudnn_attention_is_off_wherever_lengths_vary(finished_run, data_dir, corpus, tmp_path, monkeypatch):
    seen, real = [], F.scaled_dot_product_attention
    spy = lambda *args, **options: seen.append(torch.backends.cuda.cudnn_sdp_enabled()) or real(*args, **options)  # noqa: E731
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    monkeypatch.setattr("nanospark.objectives.causal.check_is_causal", lambda config: None)  # it runs on the CPU
    (tmp_path / "task.jsonl").write_text('{"text": "The cat follows"}')
    sample.main([str(finished_run), "--max_new_tokens=2"])
    score.main([str(finished_run), f"--corpus={corpus}", f"--task={tmp_path / 'task.jsonl'}", "--limit=1"])
    train_tiny(data_dir, tmp_path / "run", pack=False, max_steps=1)
    train_tiny(data_dir, tmp_path / "with a faulty kernel", seq_len=192, max_steps=1)
    assert seen
    assert not any(seen)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_an_fp16_run_whose_scale_keeps_falling_stops(tmp_path, data_dir, monkeypatch):
    monkeypatch.setattr(model.Llama, "loss", lambda self, hidden, *_: (hidden.sum() * 0).sqrt())
    with pytest.raises(UserError, match="at any loss scale, is not finite at step 17"):
        train_tiny(data_dir, tmp_path, precision="fp16", max_steps=100)


def test_a_larger_card_takes_larger_chunks_of_the_loss(monkeypatch):
    sizes = []
    for gigabytes in (16, 24, 85):
        card = SimpleNamespace(total_memory=gigabytes * 10**9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda card=card: card)
        sizes.append(fused.chunk_tokens(2**16, "cuda"))
    assert sizes == [2048, 2048, 8192]


def test_a_gpu_run_chooses_again_on_another_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    on_an_h100 = {"route": {"device": "cuda", "asked": "auto", "precision": "bf16"}}
    assert choose_precision(Config(), CUDA, 256, on_an_h100) == "fp16"


def test_the_peak_memory_is_not_that_of_the_launcher():
    ballast = np.ones(10**9, np.uint8)
    code = "from nanospark.devices.device import peak_resident_bytes; print(peak_resident_bytes())"
    assert 10**7 < int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) < ballast.nbytes


def test_the_cuda_kernel_for_experts_gets_fewer_than_1024_groups(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    on_an_h100 = SimpleNamespace(device=CUDA, dtype=torch.bfloat16, element_size=lambda: 2)
    assert [fused.has_grouped_kernel(on_an_h100, n, 64, 64) for n in (1023, 1024)] == [True, False]


def test_a_compiled_router_keeps_fp32_in_its_backward_pass():
    llama = model_and_batch(Config(**SMALL, n_experts=4))[0]
    experts, x, is_real = llama.layers[0].mlp, torch.randn(2, 16, 32), torch.ones(2, 16, dtype=torch.bool)
    z_loss, grads = lambda: experts(x, is_real)[1]["z_loss"], []
    with training_backends(Config(precision="bf16", model_config=llama.config), CPU, lengths_vary=False):
        for function in (z_loss, torch.compile(z_loss, backend="aot_eager")):
            with torch.autocast("cpu", torch.bfloat16):
                loss = function()
            grads += torch.autograd.grad(loss, experts.router.weight)
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    ("n_gpus", "env", "keys", "starts"),
    [(8, {}, {}, True), (1, {}, {}, False), (8, {"RANK": "0"}, {}, False), (8, {}, {"device": "cpu"}, False)],
)
def test_plain_python_starts_torchrun_on_several_gpus(monkeypatch, n_gpus, env, keys, starts):
    launches = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: n_gpus)
    monkeypatch.setattr("torch.distributed.run.run", launches.append)
    monkeypatch.setattr("os.environ", dict(env))
    monkeypatch.setattr("os.execv", None)
    monkeypatch.setattr("nanospark.devices.distributed.run_script", lambda main: main(["a.py", "--max_steps=3"]))
    run_on_all_gpus(lambda argv: 0, Config(**keys), "train.py")
    found = [
        (each.nproc_per_node, each.local_addr, each.training_script, each.training_script_args) for each in launches
    ]
    assert found == [("8", "127.0.0.1", "train.py", ["a.py", "--max_steps=3"])] * starts
    assert os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") == ("600" if starts else None)


def test_the_estimate_for_xla_gives_every_dropless_expert_a_slot_for_every_token():
    configs, xla = [Config(n_experts=8, capacity_factor=factor) for factor in (None, 4.0)], torch.device("xla")
    assert len({activation_bytes_per_token(cfg, meta_model(cfg, 64), xla, "bf16") for cfg in configs}) == 1


@pytest.mark.parametrize(("gpu", "recomputes"), [("4090", True), ("H100", False)])
def test_the_memory_decides_whether_the_8b_lora_recomputes(capsys, gpu, recomputes):
    train.main(["configs/llama3_tr_lora.py", "--dry_run", f"--hardware={gpu}"])
    said = capsys.readouterr()
    assert ("turning on activation_checkpointing" in said.err) == recomputes
    assert "warning: this run needs" not in said.err
