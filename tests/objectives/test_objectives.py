import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from denoisers import ENCODERS, OBJECTIVES, arguments, config_of, pretrain
from helpers import (
    TINY,
    assert_same_run,
    built_model,
    column,
    flags,
    make_documents,
    prepared,
    rows,
    run,
    write_jsonl,
)

import export
import prepare
import sample
from config import load_config
from nanospark.common.errors import UserError
from nanospark.common.model_folder import TRAINED, checkpoints_in
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.model_files.weights import fill, read_tensors
from nanospark.objectives.choose import objective_for
from nanospark.objectives.denoise.folders import load_denoiser
from nanospark.objectives.denoise.models import Encoder, Seq2Seq
from optim import trainable


def opened(folders, objective, out_dir=None, **settings):
    """The model as it trains, and its data."""
    cfg = load_config(arguments(folders, objective, out_dir, **settings))
    model = built_model(cfg)
    if out_dir:
        fill(trainable(model), read_tensors(checkpoints_in(out_dir)[0] / TRAINED))
    return model, objective_for(cfg).dataset(cfg)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_resume_is_exact_and_accumulation_changes_nothing(folders, tmp_path, objective):
    whole = pretrain(folders, objective, tmp_path / "whole", optimizer="adamw")
    pretrain(folders, objective, tmp_path / "halves", optimizer="adamw", stop_at_step=3)
    assert_same_run(pretrain(folders, objective, tmp_path / "halves", optimizer="adamw"), whole)
    settings = dict(optimizer="adamw", micro_batch_size=3, activation_checkpointing=True)
    assert_same_run(pretrain(folders, objective, tmp_path / "in_parts", **settings), whole, 2e-4)
    parts = {"bert": ["sop_"], "albert": ["sop_"], "electra": ["detection_"], "ul2": ["r_", "x_", "s_"]}
    for part, measure in itertools.product(["", *parts.get(objective, [])], ["loss", "accuracy"]):
        assert len(column(whole, part + measure)) == 6
        assert column(whole, f"val_{part}{measure}")[0] >= 0
        assert measure == "accuracy" or 0 not in column(whole, part + measure)


def test_a_part_that_is_not_finite_stops_the_run(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.nn.functional.binary_cross_entropy_with_logits", lambda x, *_, **__: x * torch.nan)
    with pytest.raises(UserError, match="detection_loss is not finite at step 1"):
        pretrain(folders, "electra", tmp_path, precision="fp16")


@pytest.mark.parametrize("objective", ["bert", "ul2"])
def test_bench_times_a_denoising_config(objective, capsys):
    import bench

    bench.main([config_of(objective), *flags(**TINY, vocab_size=320, peak_tflops=1)])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["mfu"] > 0


@pytest.mark.parametrize(
    ("objective", "tied"), [*((name, True) for name in OBJECTIVES), ("albert", False), ("t5", False)]
)
def test_transformers_opens_it_with_equal_logits_and_loss(folders, tmp_path, objective, tied):
    out = pretrain(folders, objective, tmp_path, tie_embeddings=tied, n_kv_heads=2, vocab_multiple=64, lr=0.03)
    ours, data = opened(folders, objective, out, tie_embeddings=tied, n_kv_heads=2, vocab_multiple=64)
    batch = data.make_batch(data.read(np.arange(8)))
    inputs, lengths, targets = batch["inputs"], batch["lengths"], batch["targets"]
    real, loss = torch.arange(32) < lengths[:, None], ours(**batch)["loss"] / (targets >= 0).sum()
    loader = transformers.AutoModelForMaskedLM if objective in ENCODERS else transformers.AutoModelForSeq2SeqLM
    theirs, report = loader.from_pretrained(
        out / "final" / ("generator" * (objective == "electra")), output_loading_info=True
    )
    assert not any(report.values())
    if objective == "electra":
        discriminator, report = transformers.AutoModel.from_pretrained(out / "final", output_loading_info=True)
        assert type(discriminator).__name__ == "EuroBertModel"
        assert not any(report.values())
        hidden = discriminator(inputs, real).last_hidden_state
        torch.testing.assert_close(hidden[real], ours.encode(inputs, lengths)[real], atol=1e-4, rtol=0)
    if objective in ENCODERS:
        labels = torch.full_like(inputs, -100).scatter(1, batch["places"], targets)
        model = ours.generator if objective == "electra" else ours
        encoders = (model, load_denoiser(out)[0])
        logits = [Encoder.forward(one, inputs, lengths) for one in encoders]
    else:
        labels, real = targets, targets >= 0
        logits = [
            Seq2Seq.forward(one, inputs, lengths, batch["decoder_inputs"]) for one in (ours, load_denoiser(out)[0])
        ]
    result = theirs(input_ids=inputs, attention_mask=torch.arange(32) < lengths[:, None], labels=labels)
    assert type(theirs).__name__ == (
        "EuroBertForMaskedLM" if objective in ENCODERS else "T5GemmaForConditionalGeneration"
    )
    torch.testing.assert_close(result.loss, loss, atol=1e-4, rtol=0)
    for each in logits:
        torch.testing.assert_close(result.logits[real], each[real], atol=1e-4, rtol=0)
    framed = transformers.AutoTokenizer.from_pretrained(out / "final")("The cat").input_ids
    assert framed[-1] == inputs[0, lengths[0] - 1]
    assert objective not in ENCODERS or framed[0] == inputs[0, 0]


@pytest.mark.parametrize(("objective", "pack"), list(itertools.product(OBJECTIVES, [True, False])))
def test_batches_are_static_and_never_corrupt_or_score_what_they_should_not(folders, objective, pack):
    ours, data = opened(folders, objective, pack=pack)
    ordinary, samples = torch.from_numpy(data.vocabulary.is_ordinary), np.append(np.arange(data.train[0].count), -1)
    passages = data.read(samples)
    batch, alone = data.make_batch(passages), data.make_batch(data.read(samples[5:6]))
    assert all(alone[name].equal(batch[name][5:6]) for name in batch if name != "may_draw")
    assert batch["inputs"].shape[1] == 32
    assert (batch["targets"][-1] == -100).all()
    meta = data.folders[0].meta["train"]
    assert meta["tokens"] - (32 if pack else meta["documents"]) <= passages.lengths.sum() <= meta["tokens"]
    scored, eos = batch["targets"] >= 0, data.tokenizer.eos_id
    if objective in ENCODERS:
        assert ordinary[batch["targets"][scored]].all()
        assert (batch["places"] < batch["lengths"][:, None]).all()
    else:
        assert (batch["targets"].gather(1, scored.sum(dim=1, keepdim=True).clamp(min=1) - 1)[:-1] == eos).all()
    real = torch.arange(32) < batch["lengths"][:, None]
    inner_eos = ((passages.tokens == eos) & (np.arange(data.cfg.window) < passages.lengths[:, None] - 1)).sum(axis=1)
    assert ((batch["inputs"] == eos) & real).sum(dim=1).tolist() == (inner_eos + 1 + ("swapped" in batch)).tolist()
    empty = ours(**{name: value[-1:] if name != "may_draw" else value for name, value in batch.items()})
    assert all(value == 0 for value in empty.values())


def test_ul2_mixes_its_denoisers_evenly_and_names_each(folders):
    _, data = opened(folders, "ul2", seq_len=128)
    batch = data.make_batch(data.read(np.arange(2100)))
    removed = torch.from_numpy(data.vocabulary.is_ordinary)[batch["targets"].clamp(min=0)].sum(dim=1) / 126
    for mode, share, rate in (("[R]", 2 / 7, 0.15), ("[X]", 4 / 7, 1.65 / 4), ("[S]", 1 / 7, 0.25)):
        mine = batch["inputs"][:, 0] == data.tokenizer.vocab[mode]
        assert mine.float().mean() == pytest.approx(share, abs=0.03)
        assert removed[mine].mean() == pytest.approx(rate, abs=0.02)


def test_an_encoder_sees_both_ways_but_no_padding_and_a_decoder_never_sees_ahead(folders):
    tokens, lengths = torch.arange(10, 22)[None], torch.tensor([9])

    def moved_by(place, function):
        return (function(tokens) != function(tokens.where(torch.arange(12) != place, 50))).any(dim=-1)[0].tolist()

    seq2seq = opened(folders, "t5")[0]
    for model in (opened(folders, "bert")[0], seq2seq):
        assert all(moved_by(4, lambda ids: model.encode(ids, lengths)))  # noqa: B023
        assert not any(moved_by(10, lambda ids: model.encode(ids, lengths))[:9])  # noqa: B023
    assert moved_by(4, lambda ids: Seq2Seq.forward(seq2seq, tokens, lengths, ids)) == [False] * 4 + [True] * 8
    assert all(moved_by(8, lambda ids: Seq2Seq.forward(seq2seq, ids, lengths, tokens)))
    assert not any(moved_by(9, lambda ids: Seq2Seq.forward(seq2seq, ids, lengths, tokens)))


@pytest.mark.parametrize("objective", ["bert", "albert", "bart"])
@pytest.mark.parametrize("layout", ["sent_text", "docu_text"])
def test_sentences_come_from_the_corpus_else_from_punctuation(tmp_path, objective, layout):
    sentences = ["The cat has 3.5 apples.", "Öğrenci çalışıyor!", "학생은 공부한다?", "A river."]
    if layout == "sent_text":  # the corpus's own boundaries overrule the stops
        sentences = ["Dr. Cat has apples", "Öğrenci çalışıyor", "학생은 공부한다", "A river"]
    documents = [[*order] for order in itertools.permutations(sentences)]
    text = tmp_path / "text.txt"
    text.write_text("\n\n".join(("\n" if layout == "sent_text" else " ").join(d) for d in documents), encoding="utf-8")
    settings = flags(corpus=text, corpus_format=layout, data_dir=tmp_path / objective, vocab_size=300, val_fraction=0.4)
    prepare.main([config_of(objective), *settings])
    _, data = opened(tmp_path, objective, seq_len=96)
    passages = data.read(np.arange(8))
    for tokens, marks in zip(passages.tokens, passages.marks, strict=True):
        found = [data.tokenizer.decode(tokens[a:b].tolist()) for a, b in itertools.pairwise(np.flatnonzero(marks))]
        assert sorted(part.replace(" ", "") for part in found if part) == sorted(s.replace(" ", "") for s in sentences)


def test_albert_shares_one_block_and_electra_one_table(folders):
    names = trainable(opened(folders, "albert")[0])
    assert not any(name.startswith("layers.1") for name in names)
    assert names["embed_tokens.weight"].size(1) == 8
    model, data = opened(folders, "electra")
    assert model.generator.embed_tokens.weight is model.embed_tokens.weight
    assert model.generator.config.dim == 8
    batch = data.make_batch(data.read(np.arange(16)))
    shown, masked = model.corrupt(batch)[0], batch["inputs"] != batch["originals"]
    assert shown[~masked].equal(batch["originals"][~masked])
    assert batch["may_draw"][shown[masked]].all()
    assert len(shown[masked].unique()) > 20
    model(**batch)["detection_loss"].backward()
    assert model.generator.norm.weight.grad is None
    assert model.norm.weight.grad.any()


@pytest.mark.parametrize("objective", ["electra", "ul2"])
@pytest.mark.slow
def test_two_compiled_ranks_on_a_mixture_equal_one_eager_rank(folders, tmp_path, objective):
    more = tmp_path / "more.txt"
    more.write_text("\n".join(make_documents(40, seed=1)), encoding="utf-8")
    second = prepared(
        more, tmp_path / "more", tokenizer=folders / objective, corpus_format="docu_text", val_fraction=0.2
    )
    settings = dict(data_dir={str(folders / objective): 2, str(second): 1}, batch_size=5, optimizer="adamw")
    # The graphs are traced as in any run. Building their kernels would take most of the suite's time.
    traced = {"ranks": 2, "traced_logs": "recompiles"}
    done = run("train.py", *arguments(folders, objective, tmp_path / "two", compile=True, **settings), **traced)
    assert_same_run(tmp_path / "two", pretrain(folders, objective, tmp_path / "one", **settings), 2e-4)
    assert done.stderr.count("Recompiling") <= 2  # on each rank, once for the second kind of block
    assert len(rows(tmp_path / "two", "val_sources")[0]["val_sources"]) == 2


@pytest.mark.parametrize(
    ("objective", "data", "settings", "message"),
    [
        ("bert", "t5", {}, "a mask token.*\n.*configs/bert_small.py"),
        ("t5", "bart", {}, "<extra_id_0> to"),
        ("ul2", "t5", {}, "mode tokens"),
        ("bert", "bert", {"n_experts": 4}, "n_experts works only"),
        ("bert", "bert", {"seq_len": 4}, "seq_len of 5"),
    ],
)
def test_what_an_objective_cannot_use_is_refused_before_training(folders, tmp_path, objective, data, settings, message):
    with pytest.raises(UserError, match=message):
        pretrain(folders, objective, tmp_path / "out", data_dir=folders / data, **settings)
    assert not (tmp_path / "out").exists()


def test_an_unfit_tokenizer_is_refused_before_the_corpus_is_encoded(corpus, tmp_path):
    with pytest.raises(UserError, match="padding token"):
        prepared(corpus, tmp_path, objective="roberta", vocab_size=300)
    assert not list(tmp_path.rglob("*.bin"))
    prepared(corpus, tmp_path, objective="roberta", vocab_size=300, special_tokens=["<s>", "</s>", "<pad>", "<mask>"])


@pytest.mark.parametrize("objective", ["bert", "roberta", "albert", "t5"])
def test_a_gap_is_encoded_as_training_shows_it_and_a_long_text_is_cut(folders, tmp_path, objective):
    final = pretrain(folders, objective, tmp_path, max_steps=1) / "final"
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    gap = tokenizer.mask_token or "<extra_id_0>"
    before, holed = tokenizer(
        ["The cat follows the", f"The cat follows the {gap}."], add_special_tokens=False
    ).input_ids
    assert holed == before + tokenizer.convert_tokens_to_ids([gap, "."])
    assert len(tokenizer("The cat " * 50, truncation=True).input_ids) == 32


def test_line_ends_hide_no_sentence_in_a_unigram_piece(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [".\n".join(make_documents(3, seed=n)) for n in range(60)])
    tokenizer = load_tokenizer(prepared(text, tmp_path / "data", tokenizer_kind="unigram", vocab_size=150))
    assert {piece.strip("\n") for piece in tokenizer.vocab if "\n" in piece} == {""}
    assert tokenizer.decode(tokenizer.encode("The cat.\n\n The moon.\nThe")) == "The cat.\n\n The moon.\nThe"


def test_text_that_becomes_unknown_tokens_is_reported(folders, tmp_path, capsys):
    text = write_jsonl(tmp_path / "ru.jsonl", [f"студент учится {'a' * n}" for n in range(40)])
    prepared(text, tmp_path / "data", tokenizer=folders / "bert")
    assert "of the characters become [UNK]" in capsys.readouterr().err


@pytest.mark.parametrize("objective", ["roberta", "electra", "ul2"])
def test_sample_fills_and_generates_as_transformers_does(folders, tmp_path, objective, capsys):
    final = pretrain(folders, objective, tmp_path, max_steps=30, lr=0.02, vocab_multiple=64) / "final"
    prompts = ["The cat [MASK] the moon.", "A student follows <mask> and its shadow."]
    sample.main(
        [str(tmp_path), *(f"--prompt={prompt}" for prompt in prompts), "--temperature=0", "--max_new_tokens=12"]
    )
    printed, tokenizer = (
        capsys.readouterr().out.rstrip("\n").split("\n---\n"),
        transformers.AutoTokenizer.from_pretrained(final),
    )
    for prompt, text in zip(prompts, printed, strict=True):
        gap = "<extra_id_0>" if objective == "ul2" else tokenizer.mask_token
        marked = prompt.replace("[MASK]", "<mask>").replace("<mask>", gap)
        if objective == "ul2":
            model = transformers.AutoModelForSeq2SeqLM.from_pretrained(final)
            ids = model.generate(**tokenizer("[R] " + marked, return_tensors="pt"), max_new_tokens=12)[0].tolist()
            assert text == f"{prompt}\n{tokenizer.decode([i for i in ids if i != tokenizer.eos_token_id])}"
        else:
            filler = transformers.pipeline("fill-mask", str(final / ("generator" * (objective == "electra"))))
            assert text == filler(marked)[0]["sequence"]
    with pytest.raises(UserError, match=r"eurobert|t5gemma"):
        export.main([str(tmp_path), f"--gguf={tmp_path / 'model.gguf'}"])
    assert json.loads((final / "config.json").read_text())["nanospark"]["objective"] == objective
