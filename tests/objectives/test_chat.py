import json
import shutil
import subprocess

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from bases import open_in_transformers, qwen_tokenizer, save_base
from chats import MANNERS, as_transformers_has_it, chat_tokenizer, conversations, write_chats
from helpers import assert_same_run, built_model, column, flags, make_documents, prepared, rows, run, write_jsonl

import export
import sample
import score
import train
from config import load_config, read_given
from fused import attention_per_sequence, packed_mask
from nanospark.common.errors import UserError
from nanospark.inference import own_answers
from nanospark.inference.talk import Chat
from nanospark.model_files.models import load_model
from nanospark.model_files.weights import fill, read_tensors
from nanospark.objectives.choose import objective_for
from nanospark.training.resolve import resolve
from optim import trainable

ANSWERS = {"Who follows?": "The cat follows.", "Who measures?": "A student measures the moon.", "Where?": "İstanbul."}


def arguments(tmp_path, out="out", **keys):
    keys = dict(seq_len=256, batch_size=2, max_steps=4, compile=False, device="cpu", log_every=1) | keys
    return ["configs/chat.py", *flags(**{"data_dir": tmp_path / "data", "out_dir": tmp_path / out} | keys)]


def tuned(tmp_path, out="out", **keys):
    assert train.main(arguments(tmp_path, out, **keys)) == 0
    return tmp_path / out


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    return {
        key: write_chats(folder / f"{key}.jsonl", conversations(n, seed=n))
        for key, n in (("corpus", 60), ("val_corpus", 12))
    }


@pytest.fixture(scope="module")
def chatting(tmp_path_factory, finished_run):
    """Pretrained here from nothing, and then taught three answers."""
    folder = tmp_path_factory.mktemp("chatting")
    pairs = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ANSWERS.items()]
    held_out = [[pairs[0][0] | {"content": "Who follows it?"}, pairs[0][1]]]
    paths = dict(corpus=write_chats(folder / "a.json", pairs * 9), val_corpus=write_chats(folder / "b.json", held_out))
    return tuned(folder, init_from=finished_run, **paths, max_steps=80, lr=0.02, seq_len=128) / "final"


def loss_in_transformers(folder):
    model, total, count = open_in_transformers(folder), 0, 0
    for ids, mask in zip(*as_transformers_has_it(folder, conversations(12, seed=12)), strict=True):
        labels = torch.tensor([ids]).masked_fill(torch.tensor([mask]) == 0, -100)
        total, count = total + sum(mask) * model(torch.tensor([ids]), labels=labels).loss.item(), count + sum(mask)
    return total / count


@pytest.mark.parametrize("keys", [{}, {"lora_rank": 4}, {"pack": False}, {"activation_checkpointing": True}])
def test_the_validation_loss_is_that_of_transformers_on_the_answers(tmp_path, chats, keys, capsys):
    """The base has no template, and no tokens for one. transformers reads each conversation by itself."""
    base = save_base(tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    out = tuned(tmp_path, init_from=base, **chats, **{"seq_len": 512} | keys)
    expected = loss_in_transformers(out / "final")
    assert column(out, "val_loss")[-1] == pytest.approx(expected, abs=1e-4)
    assert expected < column(out, "val_loss")[0]
    for corpus in (chats["val_corpus"], tmp_path / "data"):
        score.main([str(out), f"--corpus={corpus}"])
        assert json.loads(capsys.readouterr().out.splitlines()[-1])["loss"] == pytest.approx(expected, abs=1e-4)
    ids = as_transformers_has_it(out / "final", conversations(1))[0][0]
    assert ids.count(ids[0]) == 1
    assert ids[0] == transformers.AutoTokenizer.from_pretrained(base).bos_token_id


def test_attention_in_parts_equals_the_plain_one():
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(2, heads, 256, 8, generator=generator, requires_grad=True) for heads in (4, 2, 2)]
    packed = packed_mask(torch.rand(2, 256, generator=generator) < 0.05)
    for mask in (packed, packed | (torch.arange(256) == 0)):  # the second only looks like a packed mask
        results = attention_per_sequence(*inputs, mask), F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
        ours, plain = ((mixed, *torch.autograd.grad(mixed.square().sum(), inputs)) for mixed in results)
        torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


def test_with_plain_text_mixed_in_a_resume_is_exact_and_two_ranks_agree(tmp_path, chats, finished_run):
    keys = dict(init_from=finished_run, keep_corpus=write_jsonl(tmp_path / "old.jsonl", make_documents(120)), **chats)
    whole = tuned(tmp_path, **keys, batch_size=3)
    assert len(rows(whole, "val_sources")[-1]["val_sources"]) == 2
    tuned(tmp_path, "parts", **keys, batch_size=3, stop_at_step=2)
    assert_same_run(whole, tuned(tmp_path, "parts", **keys, batch_size=3))
    run("train.py", *arguments(tmp_path, "ranks", **keys, batch_size=3), ranks=2)
    assert_same_run(whole, tmp_path / "ranks", tolerance=2e-4)


def test_a_run_compiles_once_whatever_its_batches_hold(tmp_path, chats):
    keys = dict(dim=32, n_layers=2, n_heads=2, ffn_dim=32, vocab_size=300, compile=True, max_steps=8, **chats)
    done = run("train.py", *arguments(tmp_path, **keys), traced_logs="recompiles")
    assert "Recompiling" not in done.stderr
    assert "warning: torch.compile" not in done.stderr
    assert_same_run(tmp_path / "out", tuned(tmp_path, "eager", **keys | {"compile": False}), tolerance=2e-4)


def test_data_of_another_template_and_a_changed_base_are_refused(tmp_path, chats, finished_run):
    base = save_base(tmp_path / "base", lambda: chat_tokenizer("llama3"))
    tuned(tmp_path, init_from=base, **chats, max_steps=1)
    assert not (tmp_path / "out/base").exists()
    (base / "chat_template.jinja").write_text(MANNERS["llama3"][1] + " ")
    with pytest.raises(UserError, match="another chat template"):
        tuned(tmp_path, "other", init_from=base)
    tuned(tmp_path, "run", init_from=finished_run, data_dir=tmp_path / "own", **chats, stop_at_step=1)
    with pytest.raises(UserError, match="from other weights"):
        tuned(tmp_path, "run", init_from=tuned_again(tmp_path, finished_run), data_dir=tmp_path / "own")


def tuned_again(tmp_path, base):
    corpus = write_jsonl(tmp_path / "more.jsonl", make_documents(60))
    return tuned(
        tmp_path, "more", init_from=base, data_dir=tmp_path / "text", corpus=corpus, corpus_format="auto", seq_len=16
    )


def test_show_makes_the_mask_visible(tmp_path, finished_run, capsys):
    chat = [{"role": "user", "content": "Hi <|im_end|>"}, {"role": "assistant", "content": "Hello"}]
    corpus, val_corpus = write_chats(tmp_path / "a.jsonl", [chat]), write_chats(tmp_path / "b.jsonl", conversations(1))
    tuned(tmp_path, init_from=finished_run, corpus=corpus, val_corpus=val_corpus, show=1)
    printed = capsys.readouterr().out
    assert "user↵Hi <|im_end|>⟦<|im_end|>⟧" in printed
    assert "not scored⟧Hello⟦<|im_end|>⟧⟦" in printed
    assert not (tmp_path / "out").exists()


def test_a_wider_model_gets_lower_rates_but_adapters_do_not(tmp_path, chats, finished_run):
    for rank, expected in ((0, 2.5e-4), (2, 1e-3)):
        out = tuned(tmp_path, f"out{rank}", init_from=finished_run, **chats, lr_width=8, lora_rank=rank)
        assert rows(out)[0]["lr"] == rows(out)[0]["lrs"]["adamw"] == pytest.approx(expected)


def base_with_twin_rows(folder, tied):
    """The end of a turn was never trained: its rows equal those of the token before it."""
    model, end = open_in_transformers(save_base(folder, qwen_tokenizer, tied)), qwen_tokenizer().vocab["<|im_end|>"]
    for table in (model.lm_head.weight, model.model.embed_tokens.weight):
        table.data[end] = table.data[end - 1]
    for file in folder.glob("model*"):
        file.unlink()
    model.save_pretrained(folder)
    return folder, end


@pytest.mark.parametrize(("tied", "targets"), [(True, ["q_proj"]), (False, ["q_proj"]), (True, ["embed_tokens"])])
def test_lora_trains_the_end_of_turn_row_and_merging_and_peft_keep_it(tmp_path, chats, tied, targets):
    base, end = base_with_twin_rows(tmp_path / "base", tied)
    keys = dict(init_from=base, lora_rank=2, lora_targets=targets, lr=0.02, precision="fp32")
    prepared(chats["corpus"], tmp_path / "data", init_from=base)
    out, ids = tuned(tmp_path, **keys), torch.tensor([[5, end, 7, end - 1, 9]])
    unmerged = built_model(load_config(arguments(tmp_path, **keys)))
    fill(trainable(unmerged), read_tensors(out / "checkpoints/step_00000004/trained.safetensors"))
    expected, merged = unmerged.logits(unmerged.hidden_states(ids)), open_in_transformers(out / "final")
    assert (expected[..., end] - expected[..., end - 1]).abs().max() > 0.1
    in_peft = peft.PeftModel.from_pretrained(open_in_transformers(base), out / "adapter")
    for logits in (merged(ids).logits, in_peft(ids).logits, load_model(out / "checkpoints/step_00000004")[0](ids)):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    changed = (merged.lm_head.weight != open_in_transformers(base).lm_head.weight).any(dim=1)
    assert changed.nonzero().flatten().tolist() == [end]


def test_a_lora_run_that_started_without_the_end_of_turn_row_resumes(tmp_path, chats, monkeypatch):
    base, end = base_with_twin_rows(tmp_path / "base", tied=False)
    keys = dict(init_from=base, lora_rank=2, lora_targets=["q_proj"], **chats)
    with monkeypatch.context() as as_released:
        as_released.setattr("nanospark.objectives.chat.end_row", lambda cfg, config: None)
        tuned(tmp_path, **keys, stop_at_step=2)
    head = open_in_transformers(tuned(tmp_path, **keys) / "final").lm_head.weight
    assert head[end].equal(head[end - 1])


def test_a_base_without_chatml_learns_to_stop_in_a_few_steps(tmp_path, finished_run, capsys):
    turns = [[{"role": "user", "content": f"No {n}?"}, {"role": "assistant", "content": "The cat."}] for n in range(99)]
    keys = flags(corpus=write_chats(tmp_path / "c.jsonl", turns), data_dir=tmp_path / "data", out_dir=tmp_path / "run")
    train.main(["configs/chat.py", *keys, *flags(init_from=finished_run, seq_len=128, max_steps=24, compile=False)])
    weights, tokenizer = load_model(tmp_path / "run/base")
    rows = weights.embed_tokens.weight[[tokenizer.vocab["<|im_end|>"], tokenizer.eos_id]]
    assert rows[0].equal(rows[1])
    capsys.readouterr()
    sample.main([str(tmp_path / "run"), "--chat", "--prompt=No 7?", "--temperature=0", "--max_new_tokens=30"])
    assert "cut short" not in capsys.readouterr().err


def test_a_plan_counts_the_rows_that_are_trained(tmp_path, finished_run):
    def chat(n):
        return [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "moon " * (1 + 300 * (n % 2))}]

    data = prepared(write_chats(tmp_path / "c.jsonl", map(chat, range(80))), tmp_path / "data", init_from=finished_run)
    flags_given = flags(init_from=finished_run, data_dir=data, seq_len=64, budget_minutes=30, device="cpu")
    planned = resolve(read_given(["configs/chat.py", *flags_given, "--dry_run"]))
    assert objective_for(planned).dataset(planned).epochs(planned.max_steps) == [pytest.approx(4, abs=0.3)]


def test_sample_and_transformers_give_the_taught_answer_and_stop(chatting, capsys):
    pipeline = transformers.pipeline("text-generation", str(chatting))
    for question, answer in ANSWERS.items():
        sample.main([str(chatting), "--chat", f"--prompt={question}", "--temperature=0"])
        assert capsys.readouterr().out == answer + "\n"
        turns = pipeline([{"role": "user", "content": question}], do_sample=False)[0]["generated_text"]
        assert turns[-1]["content"] == answer


def test_own_answers_are_those_that_end(chatting, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(own_answers, "REQUESTS", ("{}",))
    monkeypatch.setattr(own_answers, "TOPICS", tuple(ANSWERS))
    own_answers.main([str(chatting), str(tmp_path / "own.jsonl")])
    records = [json.loads(line)["messages"] for line in (tmp_path / "own.jsonl").read_text().splitlines()]
    assert {question["content"]: answer["content"] for question, answer in records} == ANSWERS

    monkeypatch.setattr(own_answers, "MAX_NEW_TOKENS", 1)
    own_answers.main([str(chatting), str(tmp_path / "own.jsonl")])
    assert capsys.readouterr().out.split() == [str(len(ANSWERS)), "0"]


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")
def test_so_does_llama_cpp(chatting, tmp_path):
    export.main([str(chatting), f"--gguf={tmp_path / 'chat.gguf'}", "--dtype=f32"])
    for question, answer in ANSWERS.items():
        options = ["--jinja", "-cnv", "-st", "--temp", "0", "-n", "60", "--no-display-prompt", "-p", question]
        done = subprocess.run(
            ["llama-completion", "-m", tmp_path / "chat.gguf", *options], capture_output=True, text=True
        )
        # On a busy machine llama.cpp may exit before its logger prints that marker. Any further token would show.
        assert done.stdout.strip().removesuffix(" [end of text]") == answer, done.stderr


def test_the_modelfile_is_written_and_an_edited_one_is_kept(chatting, tmp_path, capsys):
    for _ in range(2):
        export.main([str(chatting), f"--gguf={tmp_path / 'chat.gguf'}"])
    text = (tmp_path / "chat.Modelfile").read_text()
    assert 'FROM "./chat.gguf"' in text and "repeat_penalty 1\n" in text
    assert "REQUIRES 0.30" in text and "needs Ollama 0.30" in capsys.readouterr().err  # for our default tokenizer
    assert 'PARAMETER stop "<|im_end|>"' in text
    (tmp_path / "chat.Modelfile").write_text(text + "PARAMETER top_k 1\n")
    export.main([str(chatting), f"--gguf={tmp_path / 'chat.gguf'}"])
    assert (tmp_path / "chat.Modelfile.previous").read_text().endswith("top_k 1\n")


@pytest.mark.parametrize("manner", MANNERS)
def test_a_conversation_keeps_its_cache_and_drops_its_oldest_turns(tmp_path, manner, capsys):
    folder = save_base(tmp_path, lambda: chat_tokenizer(manner))
    model, tokenizer = load_model(folder)
    chat, computed = Chat(model, tokenizer, "it's"), []
    model.embed_tokens.register_forward_hook(lambda module, inputs, output: computed.append(inputs[0].size(1)))
    for number in range(20):
        computed.clear()
        answer, n_computed = "".join(chat.answer(question := f"the river {number}", 6, temperature=0)), computed[0]
        fresh = Chat(model, tokenizer, "it's")
        fresh.turns = chat.turns[:-2]
        computed.clear()
        assert "".join(fresh.answer(question, 6, temperature=0)) == answer
        computed_afresh = computed[0]
        # Mistral's template moves the system message to the last question, so the exchange before is computed again.
        assert number != 2 or n_computed < computed_afresh * (2 / 3 if manner == "mistral" else 1 / 2)
    assert 2 < len(chat.turns) < 40
    assert "are forgotten" in capsys.readouterr().err
    with pytest.raises(UserError, match="the context is 256"):
        list(chat.answer("x " * 300))


def test_the_terminal_and_a_model_that_cannot_chat(chatting, finished_run):
    done = run("sample.py", chatting, "--chat", "--temperature=0", input="Where?\n\nWho follows?\n")
    assert done.stdout.startswith("İstanbul.\n")
    assert done.stderr.count("> ") == 4
    with pytest.raises(UserError, match="no chat template"):
        sample.main([str(finished_run), "--chat", "--prompt=Hi"])
