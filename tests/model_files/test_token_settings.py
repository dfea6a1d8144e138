"""What a base's files say about its tokens survives every command. transformers and gguf are the oracles."""

import json
import random

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from bases import edit_json, english, llama2_tokenizer, llama3_tokenizer, qwen_tokenizer, save_family, turkish
from helpers import column, documents_in, flags, prepared, rows, write_jsonl
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, models, normalizers
from transformers import AutoTokenizer, GenerationConfig

import export
import extend
import plot
import train
from generate import complete, load
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import Tokenizer, load_tokenizer
from nanospark.inference.decoding import text_stream
from nanospark.inference.tasks.likelihood import sequences_of
from nanospark.inference.tasks.questions import Question, Task


@pytest.fixture
def text(tmp_path):
    return write_jsonl(tmp_path / "tr.jsonl", turkish(60))


def adapt(base, text, out, **settings):
    settings = dict(seq_len=32, batch_size=2, max_steps=2, log_every=1, compile=False) | settings
    train.main(flags(init_from=base, corpus=text, data_dir=out.with_name("data"), out_dir=out, **settings))
    return out / "final"


def exported(model):
    export.main([str(model), f"--gguf={model}.gguf"])
    return {name: field.contents() for name, field in gguf.GGUFReader(f"{model}.gguf").fields.items()}


@pytest.mark.parametrize("seed", range(6))
def test_combinations_survive_extending_training_and_exporting(tmp_path, text, seed):
    chance, theirs = random.Random(seed), qwen_tokenizer()
    base = save_family(tmp_path / "base", "llama", theirs, vocab_size=len(theirs) + 4)
    start, end, last = *theirs.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"]), len(theirs)
    stops, adds_bos = chance.choice([[end], [end, theirs.eos_token_id], [start, end]]), chance.random() < 0.5
    edit_json(base / chance.choice(["config.json", "generation_config.json"]), eos_token_id=stops)
    edit_json(base / "tokenizer_config.json", add_bos_token=adds_bos, padding_side="left")
    edit_json(base / chance.choice(["tokenizer_config.json", "special_tokens_map.json"]), bos_token="<|im_start|>")
    edit_json(
        base / "tokenizer_config.json",
        pad_token="<pad>",
        **{chance.choice(["additional", "extra"]) + "_special_tokens": ["<think>"]},
    )
    if chance.random() < 0.5:
        edit_json(base / "added_tokens.json", **{"<pad>": last})
    else:
        edit_json(base / "tokenizer_config.json", added_tokens_decoder={last: {"content": "<pad>", "special": True}})
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    if chance.random() < 0.5:
        edit_json(
            base / "tokenizer_config.json", chat_template=[dict(name=n, template=t) for n, t in templates.items()]
        )
    else:
        (base / "additional_chat_templates").mkdir()
        (base / "additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])
        (base / "chat_template.jinja").write_text(templates["default"])

    extend.main([str(base), *flags(corpus=text, out_dir=tmp_path / "extended", new_tokens=8)])
    final = adapt(tmp_path / "extended", text, tmp_path / "run", lora_rank=2 * (seed % 2))
    assert {document[0] == start for document in documents_in(tmp_path / "data", "train")} == {adds_bos}
    after, all_stops = AutoTokenizer.from_pretrained(final), {*stops, theirs.eos_token_id}
    assert after("the river").input_ids == [start] * adds_bos + theirs("the river").input_ids
    assert (after.bos_token_id, after.pad_token_id, after.padding_side) == (start, last, "left")
    assert "<think>" in after.all_special_tokens
    assert after.chat_template == templates
    assert set(GenerationConfig.from_pretrained(final).eos_token_id) == all_stops
    assert set(load(tmp_path / "run/best")[1].stop_ids) == all_stops
    fields, oracle = exported(final), gguf.SpecialVocab(final)
    assert {
        role: fields[f"tokenizer.ggml.{role.replace('pad', 'padding')}_token_id"] for role in oracle.special_token_ids
    } == oracle.special_token_ids
    assert {fields.get(f"tokenizer.ggml.{role}_token_id", end) for role in ("eos", "eot", "eom")} == all_stops
    assert fields["tokenizer.ggml.add_bos_token"] == adds_bos
    assert fields["tokenizer.chat_template.tool_use"] == templates["tool_use"]


def test_sampling_stops_at_any_of_the_stop_tokens(tmp_path):
    base = save_family(tmp_path, "qwen2")
    model, tokenizer = load(base)
    likeliest = model(torch.tensor([tokenizer.encode_prompt("the")]))[0, -1].argmax().item()
    assert complete(model, tokenizer, "the", 9, temperature=0)
    edit_json(base / "generation_config.json", eos_token_id=[tokenizer.eos_id, likeliest])
    assert complete(*load(base), "the", 9, temperature=0) == ""


@pytest.mark.parametrize("prompt", ["", "는", "학교는", "a 학교는😀", "학교 a"])
def test_bytes_stream_as_whole_characters_after_any_prompt(prompt):
    tokenizer = Tokenizer(llama2_tokenizer().backend_tokenizer, {})
    stream = text_stream(tokenizer, ids := tokenizer.encode_prompt(prompt))
    written = tokenizer.encode(prompt + "책강.😀 t")[len(ids) if prompt else 1 :]
    assert "".join(map(stream, written)) == "책강.😀 t"


def test_bytes_that_form_no_character_do_not_end_the_stream():
    tokenizer = Tokenizer(llama2_tokenizer().backend_tokenizer, {})
    stream = text_stream(tokenizer, tokenizer.encode_prompt("학교"))
    assert "".join(map(stream, [tokenizer.vocab["<0xFF>"], *tokenizer.encode("t 책")])) == "\ufffd t 책"


@pytest.mark.parametrize("stale", [128_000, 70])
def test_a_parents_bos_id_gives_way_to_the_name(tmp_path, text, stale):
    (theirs := llama3_tokenizer()).save_pretrained(tmp_path / "stale")
    processor = json.loads((file := tmp_path / "stale/tokenizer.json").read_text())["post_processor"]
    processor["special_tokens"]["<|begin_of_text|>"]["ids"] = [stale]
    edit_json(file, post_processor=processor)
    data = prepared(text, tmp_path / "data", tokenizer=tmp_path / "stale")
    assert {document[0] for document in documents_in(data, "train")} == {theirs.bos_token_id}


def test_a_base_that_closes_its_texts_keeps_its_bos(tmp_path):
    theirs = llama3_tokenizer()
    marks = [(token, theirs.convert_tokens_to_ids(token)) for token in (theirs.bos_token, theirs.eos_token)]
    pipeline = theirs.backend_tokenizer
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(f"{marks[0][0]} $A {marks[1][0]}", None, marks)
    pipeline.save(str(save_family(tmp_path, "llama", llama3_tokenizer()) / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode_prompt("the") == pipeline.encode("the").ids[:-1]


def test_a_run_on_the_first_reading_of_a_base_resumes(tmp_path, text):
    base = save_family(tmp_path / "base", "qwen2")
    adapt(base, text, tmp_path / "run", stop_at_step=1)
    edit_json(base / "tokenizer_config.json", add_bos_token=True, bos_token="<|im_start|>")  # once ignored
    assert load_tokenizer(base).bos_id
    assert load_tokenizer(adapt(base, text, tmp_path / "run")).bos_id is None


def test_a_token_without_a_row(tmp_path, text):
    theirs = qwen_tokenizer()
    theirs.add_special_tokens({"pad_token": "[PAD]"})
    base = save_family(tmp_path / "base", "llama", theirs, vocab_size=len(theirs) - 1)
    assert len(exported(adapt(base, text, tmp_path / "run"))["tokenizer.ggml.tokens"]) == len(theirs) - 1
    theirs.add_tokens(["öğ"])
    theirs.save_pretrained(base)
    with pytest.raises(UserError, match="none for its token 'öğ'"):
        load(base)
    extend.main([str(base), *flags(corpus=text, out_dir=tmp_path / "extended", new_tokens=1)])
    assert load(tmp_path / "extended")[1].vocab_size == len(theirs) + 1


def test_bpe_dropout_is_off(tmp_path):
    (theirs := qwen_tokenizer()).save_pretrained(tmp_path)
    file, sentence = tmp_path / "tokenizer.json", english(1)[0]
    edit_json(file, model=json.loads(file.read_text())["model"] | {"dropout": 0.5})
    assert load_tokenizer(tmp_path).encode(sentence) == theirs(sentence).input_ids


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_gguf_refuses_an_added_token_that_looks_at_its_neighbours(tmp_path, flag):
    theirs = qwen_tokenizer()
    theirs.add_tokens([AddedToken("<sep>", **{flag: True})])
    with pytest.raises(UserError, match=f"{flag} of the added token '<sep>'"):
        exported(save_family(tmp_path / "base", "llama", theirs))


def test_a_token_that_spans_context_and_choice_is_scored_whole():
    vocab = {token: number for number, token in enumerate(["</s>", *"▁:ABCx", ":▁", ":▁C"])}
    pipeline = tokenizers.Tokenizer(models.BPE(vocab, [(":", "▁"), (":▁", "C")]))
    pipeline.normalizer = normalizers.Replace(" ", "▁")
    found = sequences_of(
        Task("", "", [Question("here", ["x:", "x:"], ["A", "C"], 0)]), 0, Tokenizer(pipeline, {"eos_token": "</s>"}), 8
    )
    assert list(found) == [([vocab["x"], vocab[":▁"], vocab["A"]], 2, 0), ([vocab["x"], vocab[":▁C"]], 1, 1)]


@pytest.mark.parametrize("lora", [dict(lora_rank=2, lora_targets=["q_proj", "v_proj"]), {}])
def test_a_row_of_zeros_trains(tmp_path, text, lora):
    base = save_family(tmp_path / "base", "llama", theirs := llama3_tokenizer(), num_hidden_layers=32)
    weights = load_file(base / "model.safetensors")
    weights["model.embed_tokens.weight"][theirs.bos_token_id] = 0
    save_file(weights, base / "model.safetensors")
    adapt(base, text, tmp_path / "run", pack=False, seq_len=128, batch_size=1, eval_tokens=64, **lora)
    assert np.isfinite(np.array(column(tmp_path / "run", "grad_norm"), float)).all()


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_kept_text_is_mixed_in_measured_from_step_0_and_plotted(tmp_path, text, capsys, lora_rank):
    base, old = save_family(tmp_path / "base", "qwen2"), write_jsonl(tmp_path / "en.jsonl", english(200))
    settings = dict(keep_corpus=old, keep_share=0.5, max_steps=12, lr=0.01, eval_tokens=64, log_every=6)
    for stop in ({"stop_at_step": 3}, {}):
        adapt(base, text, tmp_path / "run", lora_rank=lora_rank, **settings, **stop)
    first, last = rows(tmp_path / "run", "val_loss")
    assert first["step"] == 0
    assert list(first["val_sources"]) == [str(tmp_path / name) for name in ("data", "data/keep")]
    before, after = (
        row[str(tmp_path / "data/keep")]["loss"] for row in (first["val_sources"], last["val_sample_sources"])
    )
    assert f"gained {1 - after / before:.1%} on {old}" in capsys.readouterr().err
    panels = plot.draw(plot.open_runs([str(tmp_path / "run")]), "tokens").axes
    assert panels[-1].lines[0].get_ydata().tolist() == [before, after]
    with pytest.raises(UserError):
        adapt(base, text, tmp_path / "other", keep_corpus=text)
