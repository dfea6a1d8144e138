"""Scoring, extending and going on with an encoder or an encoder-decoder."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from denoisers import ENCODERS, OBJECTIVES, pretrain
from helpers import ROOT, column, documents_in, flags, make_documents, rows, train_tiny, write_jsonl
from safetensors.torch import load_file, save_file

import extend
import score
from config import Config
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.inference.tasks.denoisers import pseudo_log_likelihoods
from nanospark.inference.tasks.questions import Question, Task
from nanospark.objectives.denoise.folders import load_denoiser

QUESTIONS = [
    Question("", ["", ""], ["The cat follows the moon.", "The cat moon the follows."], 0),
    Question("", ["A student measures"] * 3, ["an old map", "12 apples", "its shadow."], 1),
]


@pytest.fixture(scope="module", params=OBJECTIVES)
def trained(request, folders, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    return request.param, pretrain(folders, request.param, out, max_steps=10, lr=0.02, vocab_multiple=64)


def scored(capsys, model, **settings):
    score.main([str(model), *flags(**settings)])
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@torch.no_grad()
def their_pseudo_log_likelihood(objective, final, context, choice):
    folder = final / ("generator" * (objective == "electra"))
    loader = transformers.AutoModelForMaskedLM if objective in ENCODERS else transformers.AutoModelForSeq2SeqLM
    model, tokenizer = loader.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(f"{context} {choice}".strip()).input_ids
    mode = tokenizer.convert_tokens_to_ids(["[R]"] * (objective == "ul2"))
    gap, total = tokenizer.convert_tokens_to_ids(tokenizer.mask_token or "<extra_id_0>"), 0.0
    for place in range(len(tokenizer(context).input_ids) - 1, len(ids) - 1):
        inputs = torch.tensor([[*mode, *ids[:place], gap, *ids[place + 1 :]]])
        if objective in ENCODERS:
            logits = model(inputs).logits[0, place]
        else:
            labels = ids[: place + 1] if objective == "bart" else [gap, ids[place]]
            logits = model(inputs, labels=torch.tensor([labels])).logits[0, -1]
        total += logits.log_softmax(0)[ids[place]].item()
    return total


def test_pseudo_log_likelihoods_equal_those_from_transformers(trained, tmp_path, capsys):
    objective, run = trained
    ours = pseudo_log_likelihoods(*load_denoiser(run), Config(objective=objective, seq_len=32), Task("", "", QUESTIONS))
    theirs = [
        [their_pseudo_log_likelihood(objective, run / "final", q.contexts[0], c) for c in q.choices] for q in QUESTIONS
    ]
    np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs), atol=1e-4, rtol=0)
    question = {"query": QUESTIONS[1].contexts[0], "choices": QUESTIONS[1].choices, "gold": int(np.argmax(theirs[1]))}
    (tmp_path / "task.jsonl").write_text(json.dumps(question))
    assert scored(capsys, run, task=tmp_path / "task.jsonl").items() >= {"acc": 1.0, "items": 1}.items()
    with pytest.raises(UserError, match="needs a causal model"):
        scored(capsys, run, task=write_jsonl(tmp_path / "last.jsonl", ["The cat follows the moon"]))


def test_a_token_of_a_long_text_sees_the_window_around_it(folders, tmp_path):
    final = pretrain(folders, "roberta", tmp_path, lr=0.02) / "final"
    text, tokenizer = " ".join(make_documents(3)), transformers.AutoTokenizer.from_pretrained(final)
    model, (first, *ids, last) = transformers.AutoModelForMaskedLM.from_pretrained(final), tokenizer(text).input_ids
    expected = 0.0
    for place, token in enumerate(ids):
        start = max(0, min(place - 15, len(ids) - 30))
        row = [first, *ids[start:place], tokenizer.mask_token_id, *ids[place + 1 : start + 30], last]
        expected += model(torch.tensor([row])).logits[0, 1 + place - start].log_softmax(0)[token].item()
    cfg = Config(objective="roberta", seq_len=32)
    (found,) = pseudo_log_likelihoods(*load_denoiser(final), cfg, Task("", "", [Question("", [""], [text], 0)]))
    assert len(ids) > 60
    assert found[0] == pytest.approx(expected, abs=1e-3)


def test_a_corpus_scores_as_the_run_validated_it(trained, folders, tmp_path, capsys):
    objective, run = trained
    last, tokenizer = rows(run, "val_loss")[-1], load_tokenizer(folders / objective)
    held_out = documents_in(folders / objective, "val")
    texts = [text for text in make_documents(120) if [*tokenizer.encode(text), tokenizer.eos_id] in held_out]
    for corpus in (folders / objective, write_jsonl(tmp_path / "val.jsonl", texts)):
        found = scored(capsys, run, corpus=corpus)
        assert found["loss"] == pytest.approx(last["val_loss"], abs=1e-4)
        assert found["tokens"] == last["val_count"]
        assert found["accuracy"] == pytest.approx(last["val_accuracy"])


def test_a_run_from_it_starts_where_it_ended(trained, folders, tmp_path):
    objective, run = trained
    again = pretrain(folders, objective, tmp_path, init_from=run, max_steps=2)
    first, last = rows(again, "val_loss")[0], rows(run, "val_loss")[-1]
    assert first["step"] == 0
    assert column(again, "val_loss")[-1] != first["val_loss"]
    for key in (key for key in last if key.endswith("loss") and key in first):
        assert first[key] == pytest.approx(last[key], abs=1e-4), key


def test_extending_keeps_the_old_tokens_and_shortens_the_new_text(trained, folders, tmp_path):
    objective, run = trained
    chance, words = random.Random(0), ["студент", "учится", "кошка", "moonshadow", "catapples", "oldmaps"]
    texts = [" ".join(chance.choices(words, k=12)) + "." for _ in range(60)]
    corpus, extended = write_jsonl(tmp_path / "new.jsonl", texts), tmp_path / "extended"
    extend.main([str(run), *flags(corpus=corpus, new_tokens=90, out_dir=extended)])
    (old_model, old), (new_model, new) = load_denoiser(run), load_denoiser(extended)
    theirs = transformers.AutoTokenizer.from_pretrained(extended)
    assert new.vocab.items() > old.vocab.items()
    assert len(new.encode(texts[0])) <= 26 < len(old.encode(texts[0]))
    assert theirs(texts[0], add_special_tokens=False).input_ids == new.encode(texts[0])
    assert new.decode(new.encode(texts[0])).replace(" .", ".").strip() == texts[0]
    inputs = [torch.tensor([old.encode("The cat follows")])]
    inputs += [torch.tensor([inputs[0].size(1)]), inputs[0]] * (objective not in ENCODERS)
    torch.testing.assert_close(*(model(*inputs)[..., : old.vocab_size] for model in (old_model, new_model)))
    loader = transformers.AutoModel if objective in ENCODERS else transformers.AutoModelForSeq2SeqLM
    assert not loader.from_pretrained(extended, output_loading_info=True)[1]["missing_keys"]
    settings = dict(init_from=extended, corpus=corpus, data_dir=tmp_path / "data", val_fraction=0.2, max_steps=20)
    first, *_, last = column(pretrain(folders, objective, tmp_path / "on", lr=0.02, **settings), "val_loss")
    assert last < first - 0.3


@pytest.mark.parametrize("objective", ["electra", "t5"])
def test_a_released_folder_goes_on(tmp_path, objective):
    v1 = shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1")
    settings = dict(dim=8, ffn_dim=8, n_layers=1, n_heads=2, seq_len=8, max_steps=2, objective=objective)
    run = train_tiny(v1 / "denoising_data", tmp_path / "on", init_from=v1 / objective, **settings)
    assert column(run, "val_loss")[0] == pytest.approx(column(v1 / objective, "val_loss")[-1], abs=1e-4)


def test_a_base_that_cannot_go_on_is_refused(folders, finished_run, tmp_path):
    base = pretrain(folders, "albert", tmp_path / "base", max_steps=1)
    with pytest.raises(UserError, match="objective=albert, so it can't continue with bert"):
        pretrain(folders, "bert", tmp_path / "out", init_from=base)
    with pytest.raises(UserError, match="objective=causal"):
        pretrain(folders, "bert", tmp_path / "out", init_from=finished_run)
    with pytest.raises(UserError, match="embedding_dim=4 does not fit"):
        pretrain(folders, "albert", tmp_path / "out", init_from=base, embedding_dim=4)
    weights = load_file(base / "final/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] += 1
    save_file(weights, base / "final/model.safetensors")
    with pytest.raises(UserError, match="Was it fine-tuned"):
        pretrain(folders, "albert", tmp_path / "out", init_from=base)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("objective", ["bert", "albert"])
@pytest.mark.slow
def test_sentence_order_is_learned_where_it_is_plain(folders, tmp_path, objective, capsys):
    chance, subjects = random.Random(0), ["the cat", "a student", "the river", "my neighbour", "every planet"]
    verbs, steps = ["slept", "ran away", "came home", "stood still", "sang"], ["First", "Then", "At last"]
    texts = [
        " ".join(f"{step} {chance.choice(subjects)} {chance.choice(verbs)}." for step in steps) for _ in range(2000)
    ]
    corpus = write_jsonl(tmp_path / "steps.jsonl", texts)
    settings = dict(corpus=corpus, data_dir=tmp_path / "data", val_fraction=0.2, vocab_size=320)
    last = rows(pretrain(folders, objective, tmp_path / "run", max_steps=500, batch_size=32, **settings), "val_loss")[
        -1
    ]
    assert last["val_sop_accuracy"] > 0.95
    assert last["val_sop_count"] > 300
    assert f"sop accuracy {last['val_sop_accuracy']:.4f} of {last['val_sop_count']}" in capsys.readouterr().err
