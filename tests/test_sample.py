from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from bases import save_base
from helpers import run
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

import model as model_py
import sample
from nanospark.inference import decoding
from nanospark.inference.decoding import generate, pick, text_stream
from nanospark.model_files.models import load_model

PROMPTS = ["No 5. The cat", "Öğrenci çalışıyor the moon. My", "No"]


def continuations(model, tokenizer, prompts, count, **sampling):
    steps = list(generate(model, tokenizer, [tokenizer.encode_prompt(prompt) for prompt in prompts], count, **sampling))
    return [[step[row] for step in steps if step[row] is not None] for row in range(len(prompts))]


def test_greedy_decoding_equals_transformers_alone_and_in_a_batch(finished_run, capsys):
    theirs, their_tokenizer = (
        kind.from_pretrained(finished_run / "final") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    together = continuations(*load_model(finished_run), PROMPTS, 12, temperature=0)
    for prompt, ours in zip(PROMPTS, together, strict=True):
        inputs = their_tokenizer(prompt, return_tensors="pt")
        expected = theirs.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
        assert ours == [token for token in expected[inputs.input_ids.size(1) :].tolist() if token != 0]
        sample.main([str(finished_run), f"--prompt={prompt}", "--max_new_tokens=12", "--temperature=0"])
        assert (
            capsys.readouterr().out
            == their_tokenizer.decode(expected, skip_special_tokens=True).removesuffix("\ufffd") + "\n"
        )


@pytest.mark.parametrize("n_prefilled", [2, 99])
def test_greedy_text_does_not_depend_on_its_neighbours(tmp_path, monkeypatch, n_prefilled):
    monkeypatch.setattr("nanospark.inference.decoding.rows_per_batch", lambda *_: n_prefilled)
    model, tokenizer = load_model(save_base(tmp_path))
    model.config = replace(model.config, seq_len=24)
    tokenizer.stop_ids = list(range(0, 290, 29))  # so that rows finish at different steps
    prompts = ["the river " * n + word for n, word in zip((0, 1, 3, 9, 30, 2, 5), "abcdefg", strict=True)]
    alone = [continuations(model, tokenizer, [prompt], 50, temperature=0)[0] for prompt in prompts]
    assert continuations(model, tokenizer, prompts, 50, temperature=0) == alone
    assert min(map(len, alone)) < 24 < max(map(len, alone))


@pytest.mark.parametrize("n_threads", [1, 3])
def test_the_kernel_for_one_token_gives_the_plain_logits(finished_run, monkeypatch, n_threads):
    model, token = load_model(finished_run)[0], torch.tensor([[7]])
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    plain = model(token)  # with gradients, every layer is F.linear
    monkeypatch.setattr(torch.nn.Linear, "forward", None)
    with torch.no_grad():
        torch.testing.assert_close(model(token), plain)


def test_sampling_is_seeded_stops_at_eos_and_never_emits_padding(finished_run):
    model, tokenizer = load_model(finished_run)
    assert model.config.vocab_size > tokenizer.vocab_size
    draws = [continuations(model, tokenizer, ["No"] * 20, 100, temperature=50, seed=seed) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    assert min(map(len, draws[0])) < 100 == max(map(len, draws[0]))  # also well past the context of 32
    assert all(0 < token < tokenizer.vocab_size for row in draws[0] for token in row)


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (0, 0.6), (5, 0.8), (0, 0.0), (0, 1.0)])
def test_top_k_and_top_p_equal_transformers(top_k, top_p):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, logits / 0.7)).softmax(-1)[0]
    sampling = dict(temperature=0.7, top_k=top_k, top_p=top_p)
    drawn = pick(logits.expand(20_000, -1), torch.Generator().manual_seed(0), **sampling).bincount(minlength=12)
    assert torch.equal(drawn > 0, expected > 0)
    assert (drawn / 20_000 - expected).abs().max() < 0.015


def test_streaming_never_splits_a_character(finished_run):
    tokenizer, text = load_model(finished_run)[1], " 😀 中文 çay"
    stream = text_stream(tokenizer, tokenizer.encode("学生 ğ"))
    pieces = [stream(token) for token in tokenizer.encode(text)]
    assert "".join(pieces) == text
    assert "" in pieces


def test_prompts_stay_text_and_can_be_typed(finished_run):
    done = run(
        "sample.py",
        finished_run,
        "--prompt=007",
        "--prompt=[1, 2]",
        "--interactive",
        "--max_new_tokens=0",
        input="çay\n",
    )
    assert done.stdout == "007\n---\n[1, 2]\nçay\n"


def run_layers_twice(monkeypatch):
    def hidden_states(self, tokens, mask=None, caches=None, **_):
        positions = torch.arange(tokens.size(1)) + (caches[0].length if caches else 0)
        x, rope = self.embed_tokens(tokens), model_py.rope_at(positions, self.frequencies)
        for index, block in list(enumerate(self.layers)) * 2:
            x, _ = block(x, rope, mask, caches[index] if caches else None, None)
        return self.norm(x)

    monkeypatch.setattr(model_py.Llama, "hidden_states", hidden_states)


def mix_in_the_previous_token(monkeypatch):
    real = model_py.FeedForward.forward
    monkeypatch.setattr(model_py.FeedForward, "forward", lambda self, x: real(self, x + F.pad(x, (0, 0, 1, -1))))


def scale_by_position(monkeypatch):
    """This works with a cache, but not after left padding."""
    real = model_py.rope_at
    monkeypatch.setattr(model_py, "rope_at", lambda at, f: tuple(x * (1 + at[:, None, None] / 9) for x in real(at, f)))


@pytest.mark.parametrize("edit", [run_layers_twice, mix_in_the_previous_token, scale_by_position, lambda _: None])
def test_a_fork_generates_what_its_forward_pass_gives(finished_run, monkeypatch, capsys, edit):
    llama, tokenizer = load_model(finished_run)
    tokenizer.stop_ids, prompts = [], [tokenizer.encode_prompt(text) for text in ("No 5. The cat", "No")]
    edit(monkeypatch)
    expected = [list(prompt) for prompt in prompts]
    for ids in expected * 12:
        ids.append(llama(torch.tensor([ids]))[0, -1, : tokenizer.vocab_size].argmax().item())
    for n_rows in (1, 2):
        steps = list(decoding.generate(llama, tokenizer, prompts[:n_rows], 12, temperature=0))
        assert list(map(list, zip(*steps, strict=True))) == [ids[-12:] for ids in expected[:n_rows]]
        is_right = edit.__name__ == "<lambda>" or (edit is scale_by_position and n_rows == 1)
        assert ("so it generates without" in capsys.readouterr().err) != is_right


@pytest.mark.parametrize("keys", [{"n_layers": 80}, {"seq_len": 2}, {"qk_norm": True}, {"n_experts": 4}], ids=str)
def test_the_stock_model_keeps_its_cache(keys):
    assert all(decoding.cache_gives_same_logits(model_py.ModelConfig(**keys), n_padding) for n_padding in (0, 3))


def test_a_cache_that_overflows_is_an_error():
    cache, one_token = model_py.KVCache(1), torch.zeros(1, 1, 1, 2)
    cache.extend(one_token, one_token)
    with pytest.raises(IndexError, match="can't hold 2"):
        cache.extend(one_token, one_token)
