"""The loop against transformers, and what must not change its result."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same_run,
    column,
    documents_in,
    make_documents,
    meta_model,
    meta_of,
    prepared,
    rows,
    run,
    tiny_flags,
    train_tiny,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import train
from config import Config, load_config
from data import Dataset
from nanospark.common.errors import UserError
from nanospark.devices.device import choose_precision, peak_flops
from nanospark.training.estimates import choose_micro_batch


def test_twenty_steps_equal_transformers(tmp_path, data_dir):
    start = train_tiny(data_dir, tmp_path / "start", max_steps=1, lr=0)  # the initial weights
    settings = {"max_steps": 20, "warmup_steps": 5, "lr": 0.003}
    ours = train_tiny(data_dir, tmp_path / "run", **settings)

    model, data = (
        AutoModelForCausalLM.from_pretrained(start / "final"),
        Dataset(load_config(tiny_flags(data_dir, ours))),
    )
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.003)
    schedule = get_cosine_schedule_with_warmup(optimizer, 5, 20)
    losses = []
    for step in range(20):
        tokens = torch.from_numpy(data.read(step * 4 + np.arange(4)).tokens)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert column(ours) == pytest.approx(losses, abs=1e-4)


def test_final_opens_in_transformers_and_gives_the_logged_validation_loss(tmp_path, data_dir):
    finished_run = train_tiny(data_dir, tmp_path, max_steps=60, lr=0.01, vocab_multiple=128, n_kv_heads=2, seq_len=30)
    model, report = AutoModelForCausalLM.from_pretrained(finished_run / "final", output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(finished_run / "final")
    document = documents_in(data_dir, "val")[0]
    assert [*tokenizer(tokenizer.decode(document[:-1])).input_ids, tokenizer.eos_token_id] == document

    tokens = torch.from_numpy(np.fromfile(data_dir / "val.bin", np.uint16).astype(np.int64))
    assert (len(tokens) - 1) % 30  # the last window is a short one
    pairs = zip(tokens[:-1].split(30), tokens[1:].split(30), strict=True)
    total = sum(F.cross_entropy(model(x[None]).logits[0], y, reduction="sum").item() for x, y in pairs)
    last = rows(finished_run, "val_loss")[-1]
    assert last["val_loss"] == pytest.approx(total / (len(tokens) - 1), abs=1e-5)
    assert last["val_bits_per_byte"] == pytest.approx(total / math.log(2) / meta_of(data_dir)["val"]["bytes"], abs=1e-5)
    assert last["val_loss"] < column(finished_run)[0] / 2


@pytest.mark.parametrize("pack", [True, False])
def test_accumulation_and_recomputation_change_nothing(tmp_path, data_dir, pack):
    common = {"pack": pack, "pad_multiple": 8, "seq_len": 64}
    whole = train_tiny(data_dir, tmp_path / "whole", micro_batch_size=4, **common)
    for name, changes in {
        "ones": {"micro_batch_size": 1},
        "uneven": {"micro_batch_size": 3, "activation_checkpointing": True},
    }.items():
        assert_same_run(whole, train_tiny(data_dir, tmp_path / name, **common, **changes), 1e-5)
    assert (column(whole, "tokens")[-1] == 8 * 4 * 64) == pack  # padding is not counted


def test_from_an_empty_folder_compiled_with_an_exact_resume(tmp_path, corpus):
    settings = {"corpus": corpus, "vocab_size": 300, "compile": True, "sample_tokens": 5, "sample_prompt": "The cat"}
    data, threads = tmp_path / "data", {"OMP_NUM_THREADS": "2"}
    done = run("train.py", *tiny_flags(data, tmp_path / "whole", **settings), env=threads)
    assert done.stdout.startswith("The cat")
    assert "eager" not in done.stderr
    for stop in (3, None):
        run("train.py", *tiny_flags(data, tmp_path / "parts", stop_at_step=stop, **settings), env=threads)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert_same_run(tmp_path / "whole", train_tiny(data, tmp_path / "eager"), 1e-4)


def test_without_a_compiler_it_warns_and_runs_eagerly(tmp_path, data_dir):
    env = {"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    done = run("train.py", *tiny_flags(data_dir, tmp_path / "run", compile=True), env=env)
    n_of_the_data = len(meta_of(data_dir)["report"]["warnings"])
    assert done.stderr.count("warning") == 1 + n_of_the_data
    assert "eager" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_mixture_reports_each_source(tmp_path, data_dir, capsys):
    other = prepared(write_jsonl(tmp_path / "b.jsonl", make_documents(90, seed=1)), tmp_path / "b", tokenizer=data_dir)
    mix = {str(data_dir): 3, str(other): 1}
    last = rows(train_tiny(mix, tmp_path / "whole"), "val_loss")[-1]
    assert capsys.readouterr().err.count("epochs of") == 2
    assert last["val_loss"] == pytest.approx(sum(mix[path] / 4 * last["val_sources"][path]["loss"] for path in mix))
    train_tiny(mix, tmp_path / "parts", stop_at_step=3)
    assert_same_run(tmp_path / "whole", train_tiny(mix, tmp_path / "parts"))


def test_init_from_takes_the_shape_and_refuses_another_tokenizer(tmp_path, finished_run, data_dir):
    tuned = train_tiny(data_dir, tmp_path / "tuned", init_from=finished_run, max_steps=1)
    assert column(tuned)[0] < column(finished_run)[0] / 2
    assert json.loads((tuned / "final/config.json").read_text())["num_key_value_heads"] == 2
    other = prepared(write_jsonl(tmp_path / "b.jsonl", make_documents(90, seed=1)), tmp_path / "b", vocab_size=320)
    assert meta_of(other)["vocab_size"] == meta_of(data_dir)["vocab_size"]
    with pytest.raises(UserError, match="another tokenizer"):
        train_tiny(other, tmp_path / "wrong", init_from=finished_run)


def test_dry_run_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert train.main(["configs/llama_1b.py", "--dry_run"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["parameters"].startswith("1,235,814,400")
    assert lines["tokens"] == f"{16_000 * 512 * 2048:,}"
    assert {"epochs", "FLOPs", "memory", "disk"} < lines.keys()
    assert not list(tmp_path.iterdir())


def test_the_micro_batch_shrinks_to_fit():
    sizes = []
    for gpu in ("H100", "T4"):
        cfg = load_config(["configs/gpt2_small.py", f"--hardware={gpu}"])
        sizes.append(choose_micro_batch(cfg, meta_model(cfg, 50_257), torch.device("cuda"), "bf16", world_size=2))
    assert 256 > sizes[0] > sizes[1] > 1
    assert not any(256 % size for size in sizes)


@pytest.mark.parametrize(
    ("name", "native", "precision", "peak"),
    [
        ("Tesla T4", False, "fp16", 65e12),
        ("NVIDIA H100 80GB HBM3", True, "bf16", 989e12),
        ("NVIDIA L40", True, "bf16", None),
    ],
)
def test_the_device_decides_precision_and_peak(monkeypatch, name, native, precision, peak):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert choose_precision(Config(), torch.device("cuda"), 256) == precision
    assert peak_flops(torch.device("cuda"), precision) == peak
