"""Folders written by a released version keep opening. The fixtures are never regenerated: add new ones beside them."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, assert_same_run, documents_in, train_tiny

import sample
import train
from nanospark.common.errors import UserError
from nanospark.common.model_folder import checkpoints_in
from nanospark.common.storage import remove_folder
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.model_files.models import load_model

SETTINGS = {
    "dim": 8,
    "ffn_dim": 8,
    "n_layers": 1,
    "n_heads": 2,
    "seq_len": 8,
    "max_steps": 4,
    "save_every": 2,
    "lr": 0.01,
}
RUNS = {"dense": {}, "sharded_moe": {"n_experts": 2, "optimizer": "muon", "fsdp": True}}
# Runs whose checkpoints hold a trained.safetensors. Their paths are relative to the fixtures.
TRAINED_RUNS = {
    "lora": {"init_from": "extended", "lora_rank": 2, "precision": "fp32"},
    "electra": {"objective": "electra"},
    "t5": {"objective": "t5"},
}


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1")


def test_the_data_folder_and_its_tokenizer(v1):
    tokenizer = load_tokenizer(v1 / "data")
    (document,) = documents_in(v1 / "data", "val")
    assert document == [*tokenizer.encode("The river carries the moon."), tokenizer.eos_id]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_finished_and_its_checkpoint_resumes_to_the_same_end(v1, name, capsys):
    train_tiny(v1 / "data", v1 / name, **SETTINGS, **RUNS[name])
    assert "already finished" in capsys.readouterr().err and load_model(v1 / name)[0].config.dim == 8
    again = shutil.copytree(v1 / name, v1 / "again")
    remove_folder(again / "final")
    train_tiny(v1 / "data", again, **SETTINGS, **RUNS[name])
    assert "resuming from step 2" in capsys.readouterr().err
    assert_same_run(again, v1 / name, 1e-4)


@pytest.mark.parametrize("name", TRAINED_RUNS)
def test_an_adapting_or_denoising_run_samples_and_resumes_to_the_same_end(v1, name, capsys, monkeypatch):
    monkeypatch.chdir(v1)
    again = shutil.copytree(v1 / name, v1 / "again")
    remove_folder(again / "final")
    for model in (name, "again"):
        sample.main([model, "--max_new_tokens=2"])
    train_tiny("extended_data" if name == "lora" else "denoising_data", again, **SETTINGS, **TRAINED_RUNS[name])
    assert "resuming from step 2" in capsys.readouterr().err
    assert_same_run(again, v1 / name, 1e-4)


@pytest.fixture
def later(tmp_path, monkeypatch):
    """Kinds of runs that the first release did not have. commands.json holds the command that started each."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1_later", tmp_path / "later"))
    return tmp_path / "later"


@pytest.mark.parametrize("name", ["planned", "chat", "keep"])
def test_a_half_finished_run_ends_where_its_release_ended(later, name, capsys):
    run = json.loads((later / "commands.json").read_text())[name]
    assert train.main(run["command"].removesuffix(" --fast_paths=False").split()) == 0
    assert "resuming from step 2" in capsys.readouterr().err
    assert_same_run(later / run["out_dir"], later / "finished" / name, 1e-4)


def test_a_stored_conversation_folder_trains_a_new_run(later):
    train_tiny("chat_data", "new", init_from="qk_norm", dim=8, ffn_dim=8, n_layers=1, n_heads=2, seq_len=96)
    assert load_model("new")[1].chat_template


def test_a_stored_qk_norm_model_has_the_logits_that_transformers_gives_it(later):
    from transformers import AutoModelForCausalLM

    tokens = torch.arange(20)[None]
    expected = AutoModelForCausalLM.from_pretrained("qk_norm/final")(tokens).logits
    torch.testing.assert_close(load_model("qk_norm")[0](tokens), expected)


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("data/tokenizer_config.json", "tokenizer"),
        ("data/meta.json", "data folder"),
        ("dense/run.json", "run"),
        ("dense/checkpoints/step_00000002/state.json", "checkpoint"),
        ("dense/final/config.json", "model folder"),
    ],
)
def test_a_newer_version_is_refused_by_name(v1, file, kind, capfd):
    record = json.loads((v1 / file).read_text(encoding="utf-8"))
    record.get("nanospark", record)["format_version"] = 99
    (v1 / file).write_text(json.dumps(record))
    with pytest.raises(UserError) as refusal:
        sample.main([str(v1 / "dense"), "--max_new_tokens=1"])
        train_tiny(v1 / "data", v1 / "dense", **SETTINGS | {"max_steps": 6})
    assert f"{kind} format_version 99" in str(refusal.value) + capfd.readouterr().err and checkpoints_in(v1 / "dense")
