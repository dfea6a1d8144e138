"""Adapters that peft wrote open as models, and peft opens ours whatever their base was."""

import json
import shutil

import peft
import pytest
import torch
from bases import open_in_transformers, save_base
from helpers import ROOT, prepared, train_tiny

import export
import train
from generate import load
from nanospark.common.errors import UserError

IDS = torch.arange(288).flip(0).view(6, 48)
TABLES = ["embed_tokens", "lm_head"]
VARIANTS = {
    "plain": dict(target_modules="all-linear"),
    "scaled": dict(use_rslora=True, alpha_pattern={"layers.0.self_attn.q_proj": 3}, rank_pattern={"v_proj": 2}),
    "dora": dict(use_dora=True, target_modules=["q_proj", "down_proj", "embed_tokens"]),
    "tables": dict(target_modules=TABLES),
    "head": dict(target_modules=["lm_head"]),
    "whole": dict(modules_to_save=["embed_tokens", "norm"]),
    "rows": dict(trainable_token_indices=[3, 7]),
    "rows of each": dict(trainable_token_indices={"embed_tokens": [3, 7], "lm_head": [5, 9]}),
    "rows of the head": dict(trainable_token_indices={"lm_head": [5, 9]}),
    "rows by name": dict(trainable_token_indices={"embed_tokens": [3, 7]}),
    "same rows": dict(trainable_token_indices={"embed_tokens": [3, 7], "lm_head": [3, 7]}),
    "tied tables": dict(target_modules=["embed_tokens"], ensure_weight_tying=True),
    "tied whole": dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "resized": dict(modules_to_save=TABLES),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {tied: save_base(tmp_path_factory.mktemp("base"), tied=tied) for tied in (False, True)}


def save_adapter(base, folder, n_rows=None, **options):
    model = open_in_transformers(base)
    model.resize_token_embeddings(n_rows)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model(IDS).logits


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_an_adapter_gives_pefts_logits(bases, tmp_path, name, tied):
    expected = save_adapter(bases[tied], tmp_path, 320 if name == "resized" else None, **VARIANTS[name])
    torch.testing.assert_close(load(tmp_path)[0](IDS), expected, atol=2e-4, rtol=0)


def test_peft_opens_the_adapter_of_a_run_from_an_adapter_or_from_a_lora_checkpoint(bases, corpus, tmp_path):
    before = save_adapter(bases[True], tmp_path / "theirs", **VARIANTS["tables"])
    data, start = prepared(corpus, tmp_path / "data", init_from=tmp_path / "theirs"), tmp_path / "theirs"
    for name in ("first", "second"):
        flags = [f"--data_dir={data}", f"--out_dir={tmp_path / name}", f"--init_from={start}", "--compile=False"]
        train.main([*flags, "--lora_rank=2", "--seq_len=32", "--batch_size=2", "--max_steps=3", "--lr=0.01"])
        adapter, start = tmp_path / name / "adapter", tmp_path / name / "checkpoints/step_00000003"
        expected = load(tmp_path / name)[0](IDS)
        assert 0.01 < (expected - before).abs().mean() < 0.5 * before.std()
        for model in (peft.AutoPeftModelForCausalLM.from_pretrained(adapter), open_in_transformers(adapter)):
            torch.testing.assert_close(model(IDS).logits, expected, atol=2e-4, rtol=0)
    export.main([str(tmp_path / "theirs"), f"--gguf={tmp_path / 'theirs.gguf'}"])


def test_an_adapters_base_is_downloaded_at_its_revision(bases, tmp_path, monkeypatch):
    expected = save_adapter(bases[False], tmp_path)
    named = {"base_model_name_or_path": "owner/two_revisions", "revision": "older"}
    (file := tmp_path / "adapter_config.json").write_text(json.dumps(json.loads(file.read_text()) | named))
    monkeypatch.setattr("nanospark.common.hub.hub_error", lambda name: None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision, **_: bases[revision != "older"])
    torch.testing.assert_close(load(tmp_path)[0](IDS), expected, atol=2e-4, rtol=0)


def test_our_adapter_opens_without_its_run(tmp_path, monkeypatch):
    run = ROOT / "tests/fixtures/v1/lora"
    torch.testing.assert_close(*(load(run / name)[0].state_dict() for name in ("adapter", "final")))
    adapter = shutil.copytree(run / "adapter", tmp_path / "adapter")
    monkeypatch.chdir(run.parent)  # it names its base by a relative path
    torch.testing.assert_close(load(adapter)[0](IDS % 99), load(run)[0](IDS % 99), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "./gone"}, "Correct base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "Correct base_model_name_or_path"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"lora_alpha": None}, "does not fit"),
        ({}, "the tensor .*lora_B.bias"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_would_merge_wrongly_is_refused(bases, tmp_path, change, message):
    save_adapter(bases[False], tmp_path, lora_bias=not change)
    (file := tmp_path / "adapter_config.json").write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_longer_context_raises_the_rope_base(finished_run, data_dir, tmp_path, capsys, lora_rank):
    settings = dict(init_from=finished_run, n_kv_heads=2, lora_rank=lora_rank, max_steps=2)
    same = train_tiny(data_dir, tmp_path / "same", **settings)
    assert "rope_theta" not in capsys.readouterr().err
    longer = train_tiny(data_dir, tmp_path / "longer", seq_len=64, **settings)
    assert "rope_theta goes from 10,000 to 28,284" in capsys.readouterr().err
    # A run that started with the old base resumes with it.
    kept = train_tiny(data_dir, tmp_path / "kept", seq_len=64, rope_theta=10_000, stop_at_step=1, **settings)
    train_tiny(data_dir, kept, seq_len=64, **settings)
    assert [load(run)[0].config.rope_theta for run in (same, longer, kept)] == [10_000, 28_284, 10_000]
    for folder in ("final", "adapter")[: 1 + bool(lora_rank)]:
        logits = open_in_transformers(longer / folder)(IDS).logits
        torch.testing.assert_close(logits, load(longer)[0](IDS), atol=1e-4, rtol=0)
