"""The LLaMA's relatives, as tiny random models that transformers builds, each with a tokenizer of its kind."""

import json

import peft
import pytest
import torch
from bases import FAMILIES, open_in_transformers, save_family, turkish
from helpers import flags, train_tiny, write_jsonl
from transformers import AutoConfig

import extend
import train
from nanospark.common.errors import UserError
from nanospark.inference.decoding import generate
from nanospark.model_files.forks import is_forked
from nanospark.model_files.models import load_model

TOKENS = torch.randint(250, (2, 40), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def checked_logits(folder, family):
    theirs = open_in_transformers(folder)
    assert theirs.config.model_type == family
    assert not is_forked(folder)
    torch.testing.assert_close(load_model(folder)[0](TOKENS), logits := theirs(TOKENS).logits, atol=1e-4, rtol=0)
    return logits


def adapt(base, corpus, out, **settings):
    settings = dict(seq_len=32, batch_size=2, max_steps=3, warmup_steps=0, lr=0.01, compile=False) | settings
    train.main(flags(init_from=base, corpus=corpus, data_dir=out.with_name("data"), out_dir=out, **settings))
    return out / "final"


@pytest.mark.parametrize("family", FAMILIES)
def test_each_is_extended_trained_and_saved_as_what_it_was(tmp_path, family):
    base, text = save_family(tmp_path / "base", family), write_jsonl(tmp_path / "tr.jsonl", turkish(60))
    before = checked_logits(base, family)
    model, tokenizer = load_model(base)
    ours = [ids[0] for ids in generate(model, tokenizer, [TOKENS[0].tolist()], 8, temperature=0)]
    assert ours == open_in_transformers(base).generate(TOKENS[:1], max_new_tokens=8, do_sample=False)[0, 40:].tolist()

    extend.main([str(base), *flags(corpus=text, out_dir=tmp_path / "extended", new_tokens=20)])
    extended = checked_logits(tmp_path / "extended", family)
    torch.testing.assert_close(extended[..., : before.size(-1)], before)
    for lora_rank in (0, 2) if family != "qwen2_moe" else (0,):
        final = adapt(tmp_path / "extended", text, tmp_path / f"run{lora_rank}", lora_rank=lora_rank)
        trained = checked_logits(final, family)
        assert trained.sub(extended).abs().max() > 0.01
        for key in ("sliding_window", "max_position_embeddings", "no_rope_layers"):
            assert getattr(AutoConfig.from_pretrained(final), key, 0) == getattr(
                AutoConfig.from_pretrained(base), key, 0
            )
        if lora_rank:
            adapted = peft.PeftModel.from_pretrained(
                open_in_transformers(tmp_path / "extended"), final.with_name("adapter")
            )
            torch.testing.assert_close(adapted(TOKENS).logits, trained, atol=1e-4, rtol=0)


def test_qk_norm_saves_as_qwen3_and_belongs_to_the_run(tmp_path, data_dir):
    checked_logits(train_tiny(data_dir, tmp_path, qk_norm=True, optimizer="muon", seq_len=64) / "final", "qwen3")
    with pytest.raises(UserError, match="qk_norm was True"):
        train_tiny(data_dir, tmp_path, optimizer="muon", seq_len=64)


def test_a_context_must_fit_in_the_window(tmp_path, corpus):
    base = save_family(tmp_path / "base", "mistral")
    assert load_model(base)[0].config.seq_len == 64
    with pytest.raises(UserError, match="sliding_window of 64"):
        adapt(base, corpus, tmp_path / "run", seq_len=65)


@pytest.mark.parametrize(("family", "becomes"), [("qwen2", "qwen2_moe"), ("mistral", "mixtral")])
def test_upcycling_keeps_the_logits(tmp_path, corpus, family, becomes):
    base = save_family(tmp_path / "base", family)
    final = adapt(base, corpus, tmp_path / "run", n_experts=2, lr=0, max_steps=1)
    torch.testing.assert_close(checked_logits(final, becomes), checked_logits(base, family), atol=1e-4, rtol=0)


def test_gemma_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text"}))
    with pytest.raises(UserError, match="gemma3_text"):
        load_model(tmp_path)
