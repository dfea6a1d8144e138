import json
import shutil

import peft
import pytest
import torch
import transformers
from bases import open_in_transformers, save_base, turkish
from helpers import (
    ROOT,
    assert_chunked_loss_equals_autograd,
    assert_same_run,
    built_model,
    column,
    flags,
    prepared,
    run,
    write_jsonl,
)
from packaging.version import Version
from safetensors.torch import load_file

import extend
import train
from config import load_config
from nanospark.common.errors import UserError
from nanospark.model_files.models import load_model
from nanospark.model_files.weights import fill
from nanospark.training.run_folder import RunFolder
from optim import trainable

IDS = torch.arange(330).flip(0).view(6, 55)  # old and new tokens
SMALL = dict(seq_len=32, batch_size=4, max_steps=6, log_every=1, lr=0.01, lora_rank=4, lora_alpha=12)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """An untied and a tied extended model, and data for both."""
    folder = tmp_path_factory.mktemp("bases")
    text = write_jsonl(folder / "tr.jsonl", turkish(60))
    for name in ("untied", "tied"):
        plain = save_base(folder / f"plain_{name}", tied=name == "tied")
        extend.main([str(plain), *flags(corpus=text, out_dir=folder / name, new_tokens=40)])
    prepared(text, folder / "data", init_from=folder / "tied")
    return folder


def lora_flags(bases, out_dir, base="tied", **settings):
    places = dict(init_from=bases / base, data_dir=bases / "data", out_dir=out_dir)
    return flags(**SMALL | dict(compile=False, device="cpu", precision="fp32") | places | settings)


def adapt(bases, out_dir, **settings):
    assert train.main(lora_flags(bases, out_dir, **settings)) == 0
    return out_dir


def model_for(arguments):
    return built_model(load_config(arguments))


@pytest.mark.parametrize("base", ["untied", "tied"])
@pytest.mark.parametrize("targets", [None, ["q_proj", "down_proj"], ["lm_head"], ["embed_tokens"]])
def test_logits_are_equal_before_the_merge_after_it_and_in_peft(bases, tmp_path, base, targets):
    settings = {"base": base} | ({"lora_targets": targets} if targets else {})
    out = adapt(bases, tmp_path, **settings)
    checkpoint = out / "checkpoints/step_00000006"
    unmerged = model_for(lora_flags(bases, out, **settings))
    untrained = open_in_transformers(bases / base)(IDS).logits
    torch.testing.assert_close(unmerged(IDS), untrained, atol=1e-4, rtol=0)
    fill(trainable(unmerged), load_file(checkpoint / "trained.safetensors").items())
    expected = unmerged(IDS)
    assert (expected - untrained).abs().max() > 0.1
    merged = open_in_transformers(out / "final")
    in_peft = peft.PeftModel.from_pretrained(open_in_transformers(bases / base), out / "adapter")
    in_peft.save_pretrained(out / "saved_again")
    saved_again = peft.PeftModel.from_pretrained(open_in_transformers(bases / base), out / "saved_again")
    theirs = [model(IDS).logits for model in (merged, in_peft, saved_again)]
    if not targets or Version(transformers.__version__) >= Version("5.27"):  # older ones drop peft's modules_to_save
        theirs.append(open_in_transformers(out / "adapter")(IDS).logits)
    for logits in (*theirs, load_model(out)[0](IDS), load_model(checkpoint)[0](IDS)):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert merged.config.tie_word_embeddings == (base == "tied" and targets == ["q_proj", "down_proj"])


def test_new_rows_train_in_full_and_the_rest_of_the_embedding_does_not(bases, tmp_path):
    out = adapt(bases, tmp_path, base="untied", lora_targets=["q_proj"], max_steps=12)
    before, after = (dict(load_model(folder)[0].named_parameters()) for folder in (bases / "untied", out))
    changed = {name: after[name] - before[name] for name in before if not after[name].equal(before[name])}
    assert {name.split(".")[-2] for name in changed} == {"embed_tokens", "lm_head", "q_proj"}
    config = load_model(out)[0].config
    for name in ("embed_tokens.weight", "lm_head.weight"):
        old_rows, new_rows = changed[name].tensor_split([config.first_new_token])
        assert not old_rows.any()
        assert torch.linalg.matrix_rank(new_rows[:40]) > 16
    assert torch.linalg.matrix_rank(changed["layers.0.self_attn.q_proj.weight"], atol=1e-5) == 4
    stored = load_file(out / "checkpoints/step_00000012/trained.safetensors")
    assert sum(map(torch.numel, stored.values())) == 2 * config.n_new_tokens * 32 + 2 * 4 * (32 + 32)
    assert not list(out.glob("checkpoints/*/model*"))


def test_the_chunked_loss_has_the_gradients_of_whole_logits(bases, tmp_path, monkeypatch):
    monkeypatch.setattr("fused.chunk_tokens", lambda *_: 55)
    model, targets = model_for(lora_flags(bases, tmp_path)), IDS.roll(1).masked_fill(IDS % 5 == 0, -100)
    torch.manual_seed(0)
    for parameter in trainable(model).values():
        torch.nn.init.normal_(parameter, std=0.1)
    assert_chunked_loss_equals_autograd(model, IDS, targets)
    for name in ("hidden_states", "loss"):  # each must be one graph, for CUDA graphs
        setattr(model, name, torch.compile(getattr(model, name), backend="aot_eager", fullgraph=True))
    assert_chunked_loss_equals_autograd(model, IDS, targets)


def test_a_base_that_changes_during_the_run_is_not_merged(bases, tmp_path, monkeypatch):
    home = shutil.copytree(bases, tmp_path / "home")
    weights = home / "tied/model.safetensors"
    original = weights.read_bytes()
    save = RunFolder.save

    def save_and_change_the_base(self, state, progress):
        save(self, state, progress)
        weights.write_bytes(original[:-4] + bytes(4))

    monkeypatch.setattr(RunFolder, "save", save_and_change_the_base)
    with pytest.raises(UserError, match="changed since this run began"):
        adapt(home, home / "run", save_every=2)
    weights.write_bytes(original)
    monkeypatch.undo()
    assert_same_run(adapt(home, home / "run", save_every=2), adapt(bases, tmp_path / "untouched"))


def test_the_frozen_base_is_held_in_bf16_and_merged_as_it_is_stored(bases, tmp_path):
    model = model_for(lora_flags(bases, tmp_path, precision="bf16"))
    matrices = {(p.requires_grad, p.dtype) for p in model.parameters() if p.ndim == 2}
    assert matrices == {(False, torch.bfloat16), (True, torch.float32)}
    assert model.lm_head.weight is model.embed_tokens.weight
    out = adapt(bases, tmp_path, precision="bf16")
    in_peft = peft.PeftModel.from_pretrained(open_in_transformers(bases / "tied"), out / "adapter")
    torch.testing.assert_close(load_model(out)[0](IDS), in_peft(IDS).logits, atol=1e-4, rtol=0)


def test_resume_is_exact_with_dropout_and_recomputation_changes_nothing(bases, tmp_path):
    whole = adapt(bases, tmp_path / "whole", lora_dropout=0.2)
    adapt(bases, tmp_path / "halves", lora_dropout=0.2, stop_at_step=3)
    torch.manual_seed(123)
    assert_same_run(adapt(bases, tmp_path / "halves", lora_dropout=0.2), whole)
    assert_same_run(adapt(bases, tmp_path / "recomputed", lora_dropout=0.2, activation_checkpointing=True), whole, 1e-6)
    assert column(adapt(bases, tmp_path / "no_dropout")) != column(whole)


@pytest.mark.slow
def test_two_compiled_ranks_that_recompute_equal_one_eager_rank(bases, tmp_path):
    settings = dict(compile=True, activation_checkpointing=True, micro_batch_size=1, lora_targets=["v_proj", "lm_head"])
    run("train.py", *lora_flags(bases, tmp_path / "two", **settings), ranks=2)
    assert_same_run(tmp_path / "two", adapt(bases, tmp_path / "one", lora_targets=["v_proj", "lm_head"]), 2e-4)


def test_a_checkpoint_follows_its_base_and_refuses_another(bases, tmp_path):
    home = shutil.copytree(bases, tmp_path / "home")
    adapt(home, home / "run", stop_at_step=2)
    moved = home.rename(tmp_path / "moved")
    assert load_model(moved / "run")[0](IDS).isfinite().all()
    for change, message in (({"lora_rank": 0}, "lora_rank was 4"), ({"lora_alpha": 4}, "lora_scale was 3")):
        with pytest.raises(UserError, match=message):
            adapt(moved, moved / "run", **change)
    weights = moved / "tied/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match="init_from was"):
        adapt(moved, moved / "run")
    with pytest.raises(UserError, match="moved or changed"):
        load_model(moved / "run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"init_from": ""}, "--init_from"),
        ({"fsdp": True}, "fsdp"),
        ({"lora_targets": ["query"]}, "q_proj, k_proj"),
        ({"n_experts": 4}, "dense models only"),
    ],
)
def test_what_lora_cannot_do_is_refused(bases, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        adapt(bases, tmp_path, **change)


def test_the_8b_config_fits_24_gb_and_counts_as_peft_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train.main([str(ROOT / "configs/llama3_tr_lora.py"), "--dry_run"])
    lines = {line[:11].strip(): line[11:].replace(",", "").split() for line in capsys.readouterr().out.splitlines()}
    sizes = dict(hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32, num_key_value_heads=8)
    targets = list(load_config([]).lora_targets)
    with torch.device("meta"):
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=136_256, **sizes))
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=64, target_modules=targets))
    assert int(lines["parameters"][2]) == adapted.get_nb_trainable_parameters()[0] + 2 * 8000 * 4096
    assert 20_000 < int(lines["memory"][0]) < 24_000
    assert not list(tmp_path.iterdir())


def test_full_fine_tuning_starts_at_the_bases_loss(bases, tmp_path):
    full, adapted = adapt(bases, tmp_path / "full", lora_rank=0), adapt(bases, tmp_path / "lora")
    assert "\ndim = 32\n" in (full / "final/README.md").read_text()  # the base's, where the config has its default
    assert column(full)[0] == pytest.approx(column(adapted)[0])
    assert column(full)[-1] < column(full)[0]
    assert json.loads((full / "final/config.json").read_text())["tie_word_embeddings"]
    assert not (full / "adapter").exists()


def test_flags_that_do_nothing_are_named(bases, tmp_path, capsys):
    adapt(bases, tmp_path, lora_rank=0, vocab_size=999, max_steps=1)
    warnings = capsys.readouterr().err
    assert "ignoring --lora_alpha: without lora_rank" in warnings
    assert "ignoring --vocab_size: the init_from" in warnings
