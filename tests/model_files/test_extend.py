import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from bases import english, llama2_tokenizer, llama3_tokenizer, open_in_transformers, save_base, turkish
from devanagari import hindi
from helpers import flags, prepared, snapshot, train_tiny, write_jsonl
from safetensors.torch import save_file

import extend
import train
from nanospark.common.errors import UserError
from nanospark.model_files.models import load_model

AWKWARD = ["Öğrenci çalışıyor", "a  b\n\n\tc ", "학생은 12345 😀", "it's THE river's"]


@pytest.fixture
def text(tmp_path):
    return write_jsonl(tmp_path / "tr.jsonl", turkish(100))


def extended(base, text, out_dir, **settings):
    extend.main([str(base), *flags(**{"corpus": text, "out_dir": out_dir, "new_tokens": 40} | settings)])
    return out_dir


@pytest.mark.parametrize("tokenizer", [llama3_tokenizer, llama2_tokenizer])
def test_old_ids_stay_no_text_gets_longer_and_all_round_trips(tmp_path, text, tokenizer, capsys):
    base = save_base(tmp_path / "base", tokenizer)
    second = write_jsonl(tmp_path / "en.jsonl", english(20))
    grown = extended(base, text, tmp_path / "grown", second_corpus=second)
    report = json.loads(capsys.readouterr().out.splitlines()[-1])
    old, new = map(transformers.AutoTokenizer.from_pretrained, (base, grown))
    assert old.get_vocab().items() < new.get_vocab().items()
    assert sorted(new.get_vocab().values()) == list(range(len(old) + 40))
    assert (new.eos_token_id, new.chat_template) == (old.eos_token_id, old.chat_template)
    assert new.backend_tokenizer.get_added_tokens_decoder() == old.backend_tokenizer.get_added_tokens_decoder()
    assert not any("▁" in token[1:] or "<0x" in token for token in new.get_vocab().keys() - old.get_vocab().keys())
    chance = random.Random(0)
    noise = ["".join(chance.choices("öğrenci çalış\n.1", k=30)) for _ in range(100)]
    for sample in [*AWKWARD, *noise, *english(5), *turkish(5)]:
        assert new.decode(new.encode(sample)) == old.decode(old.encode(sample))
        assert len(new.encode(sample)) <= len(old.encode(sample))
    assert report["held_out"]["tokens_per_word_after"] < 0.8 * report["held_out"]["tokens_per_word_before"]
    words = sum(len(sample.split()) for sample in english(20))
    tokens = sum(len(new.encode(sample, add_special_tokens=False)) for sample in english(20))
    assert report["second_corpus"]["tokens_per_word_after"] == pytest.approx(tokens / words)


def test_the_merges_are_those_that_a_longer_training_would_have_found(tmp_path, text):
    short, long = (prepared(text, tmp_path / str(size), vocab_size=size) for size in (270, 300))
    run = train_tiny(short, tmp_path / "run", max_steps=1)
    grown = extended(run, text, tmp_path / "grown", new_tokens=30)
    ours, theirs = (json.loads((folder / "tokenizer.json").read_bytes())["model"] for folder in (grown, long))
    assert ours["merges"] == theirs["merges"]
    assert ours["vocab"] == theirs["vocab"]


@pytest.mark.parametrize(("tied", "dtype", "padding"), [(False, torch.float32, 0), (True, torch.bfloat16, 7)])
def test_both_matrices_get_mean_rows_and_old_logits_stay(tmp_path, text, tied, dtype, padding):
    base = save_base(tmp_path / "base", tied=tied, dtype=dtype, padding=padding)
    grown = extended(base, text, tmp_path / "grown")
    old, new = map(open_in_transformers, (base, grown))
    old_tokenizer, tokenizer = map(transformers.AutoTokenizer.from_pretrained, (base, grown))
    n_old = len(old_tokenizer)
    assert (len(tokenizer), new.config.vocab_size) == (n_old + 40, 384)  # padded to a multiple of 64
    assert new.config.tie_word_embeddings == tied
    assert transformers.AutoConfig.from_pretrained(grown).dtype == dtype
    for token_id in range(n_old, n_old + 40):
        pieces = old_tokenizer.backend_tokenizer.model.tokenize(tokenizer.convert_ids_to_tokens(token_id))
        for matrix in ("model.embed_tokens.weight", "lm_head.weight"):
            mean = old.get_submodule(matrix[:-7]).weight[[piece.id for piece in pieces]].mean(dim=0)
            torch.testing.assert_close(new.get_submodule(matrix[:-7]).weight[token_id], mean.to(dtype).float())
    ids = torch.randint(n_old, (2, 100))
    torch.testing.assert_close(new(ids).logits[..., :n_old], old(ids).logits[..., :n_old])
    assert new(ids).logits.softmax(dim=-1)[..., n_old + 40 + padding :].max() < 1 / n_old
    torch.testing.assert_close(load_model(grown)[0](ids), new(ids).logits, atol=1e-4, rtol=0)


def test_a_corpus_that_runs_out_of_pairs_says_so(tmp_path, text, capsys):
    base = save_base(tmp_path / "base")
    grown = extended(base, text, tmp_path / "grown", new_tokens=5000, min_frequency=20)
    n_added = load_model(grown)[1].vocab_size - load_model(base)[1].vocab_size
    assert f"supplies only {n_added} of the 5,000" in capsys.readouterr().err
    with pytest.raises(UserError, match="no new token"):
        extended(base, text, tmp_path / "none", min_frequency=10**6)
    assert not (tmp_path / "none").exists()


def test_nothing_is_overwritten_and_other_kinds_are_refused(tmp_path, text):
    base = save_base(tmp_path / "base")
    before = snapshot(base)
    with pytest.raises(UserError, match="exists already"):
        extended(base, text, base)
    assert snapshot(base) == before
    data = prepared(text, tmp_path / "data", tokenizer_kind="wordpiece", vocab_size=100)
    foreign = train_tiny(data, tmp_path / "run", max_steps=1) / "final"
    settings = json.loads((foreign / "tokenizer_config.json").read_text())
    del settings["nanospark"]
    (foreign / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="WordPiece"):
        extended(foreign, text, tmp_path / "grown")


def test_a_script_that_the_base_spells_in_bytes_gets_characters_and_then_merges(tmp_path):
    chance = random.Random(0)
    texts = [" ".join(chance.choices(["학생은", "공부한다", "책을", "읽는다"], k=10)) for _ in range(60)]
    base = save_base(tmp_path / "base", llama2_tokenizer)
    grown = extended(base, write_jsonl(tmp_path / "ko.jsonl", texts), tmp_path / "grown", new_tokens=23)
    old, new = map(transformers.AutoTokenizer.from_pretrained, (base, grown))
    assert len(new.tokenize(texts[0])) == 10
    assert new.decode(new.encode("학교 책을")) == "학교 책을"
    before, after = (open_in_transformers(folder).lm_head.weight for folder in (base, grown))
    its_bytes = old.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in "학".encode()])
    torch.testing.assert_close(after[new.convert_tokens_to_ids("학")], before[its_bytes].mean(dim=0))


def test_how_the_base_stops_pads_samples_and_chats_survives_extending_and_training(tmp_path, text):
    base = save_base(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, padding_side="left")
    tokenizer.chat_template = {"default": "a{{ messages }}", "tool_use": "b{{ messages }}"}
    tokenizer.save_pretrained(base)
    settings = dict(eos_token_id=[291, 292], pad_token_id=290, bos_token_id=290, do_sample=True, temperature=0.6)
    transformers.GenerationConfig(**settings).save_pretrained(base)
    grown = extended(base, text, tmp_path / "grown")
    data = prepared(text, tmp_path / "data", init_from=grown, eos_token="<|reserved_special_token_0|>")
    assert np.fromfile(data / "train.bin", "<u2")[-1] == 292
    train.main(flags(init_from=grown, data_dir=data, out_dir=tmp_path / "run", max_steps=1, seq_len=16, compile=False))
    for folder in (grown, tmp_path / "run/final"):
        assert transformers.GenerationConfig.from_pretrained(folder).to_dict().items() >= settings.items()
        kept = transformers.AutoTokenizer.from_pretrained(folder)
        assert (kept.chat_template, kept.padding_side) == (tokenizer.chat_template, "left")


def test_a_token_that_never_had_a_row_gets_one(tmp_path, text):
    grown = extended(save_base(tmp_path / "base", padding=-1), text, tmp_path / "grown")
    assert len(open_in_transformers(grown).lm_head.weight) >= len(transformers.AutoTokenizer.from_pretrained(grown))


def test_a_tied_matrix_loads_under_either_name_and_two_that_differ_are_refused(tmp_path):
    base = save_base(tmp_path / "base", tied=True)
    weights, ids = open_in_transformers(base).state_dict(), torch.arange(20)[None]
    expected, head = open_in_transformers(base)(ids).logits, weights.pop("lm_head.weight").clone()
    head_only = {name: tensor for name, tensor in weights.items() if "embed" not in name}
    for stored in (weights, head_only):
        save_file(stored | {"lm_head.weight": head}, base / "model.safetensors")
        torch.testing.assert_close(load_model(base)[0](ids), expected, atol=1e-4, rtol=0)
    save_file(weights | {"lm_head.weight": head.index_fill(0, torch.tensor(7), 0.5)}, base / "model.safetensors")
    with pytest.raises(UserError, match="tie_word_embeddings to false"):
        load_model(base)


def test_a_base_that_cuts_words_at_combining_marks_is_named_as_the_limit(tmp_path, capsys):
    text = write_jsonl(tmp_path / "hi.jsonl", hindi(100))
    extended(save_base(tmp_path / "base"), text, tmp_path / "grown", new_tokens=500)
    warnings = capsys.readouterr().err
    assert "split pattern is the limit" in warnings and "more text" not in warnings


def test_after_a_kill_while_moving_the_same_command_finishes(tmp_path, text, monkeypatch):
    def die(draft, folder, last):
        (draft / "tokenizer.json").rename(folder / "tokenizer.json")
        raise KeyboardInterrupt

    base = save_base(tmp_path / "base")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(extend, "move_in", die)
        extended(base, text, tmp_path / "grown")
    other = shutil.copytree(tmp_path / "grown", tmp_path / "other" / "grown")
    with pytest.raises(UserError, match="exists already"):
        extended(base, text, other, new_tokens=9)
    assert load_model(extended(base, text, tmp_path / "grown"))[1].vocab_size == load_model(base)[1].vocab_size + 40


def test_of_two_at_once_one_writes_all_the_files(tmp_path, text, monkeypatch):
    base, both_have_merges, real = save_base(tmp_path / "base"), threading.Barrier(2, timeout=60), extend.compare
    monkeypatch.setattr(extend, "compare", lambda *arguments: (real(*arguments), both_have_merges.wait())[0])
    with ThreadPoolExecutor(2) as pool:
        runs = {n: pool.submit(extended, base, text, tmp_path / "grown", new_tokens=n) for n in (5, 40)}
    (winner,) = (n for n, each in runs.items() if not each.exception())
    assert "exists already" in str(runs[45 - winner].exception())
    assert load_model(tmp_path / "grown")[1].vocab_size == load_model(base)[1].vocab_size + winner
    assert json.loads((tmp_path / "grown/extension.json").read_text())["new_tokens"] == winner
