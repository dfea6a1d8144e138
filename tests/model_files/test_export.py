import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
from bases import llama2_tokenizer, open_in_transformers, save_base, save_family, turkish
from devanagari import hindi
from helpers import flags, prepared, train_tiny, write_jsonl

import export
import extend
from nanospark.common.byte_level_bpe import to_bytes
from nanospark.common.errors import UserError
from nanospark.inference.decoding import generate
from nanospark.model_files.models import load_model

TEXT = "The cat's  12345 apples.\n\n\tÖğrenci çalışıyor, 학생은 공부한다 😀 I'LL   <|endoftext|> öğrenciler "
TEXT += "<think>of the moon"
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp is not on the PATH")


def exported(model, file, dtype="f32"):
    export.main([str(model), f"--gguf={file}", f"--dtype={dtype}"])
    return file


def llama_cpp(program, *arguments):
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def bytes_of(tokenizer, token_id):
    token = tokenizer.pipeline.id_to_token(token_id)
    if not tokenizer.pipeline.model.byte_fallback:
        return to_bytes(token)
    return bytes.fromhex(token[3:5]) if token.startswith("<0x") else token.replace("▁", " ").encode()


@pytest.fixture(scope="module")
def models(tmp_path_factory, data_dir):
    folder = tmp_path_factory.mktemp("models")
    text = write_jsonl(folder / "tr.jsonl", turkish(60))
    extend.main([str(save_base(folder / "base")), *flags(corpus=text, out_dir=folder / "extended", new_tokens=40)])
    # Large random weights: a model this small would learn to write one token over and over.
    untrained = dict(max_steps=1, init_std=0.3, vocab_multiple=128, n_kv_heads=2, seq_len=64)
    dense = train_tiny(data_dir, folder / "dense", **untrained)
    mixtral = train_tiny(data_dir, folder / "mixtral", n_experts=4, ffn_dim=64, **untrained)
    made = {"dense": dense / "final", "extended": folder / "extended", "mixtral": mixtral / "final"}
    made |= {family: save_family(folder / family, family) for family in ("qwen2", "qwen3", "mistral", "smollm3")}
    llama2 = save_family(folder / "llama2", "llama", llama2_tokenizer())
    extend.main([str(llama2), *flags(corpus=text, out_dir=folder / "llama2_extended", new_tokens=40)])
    return made | {"llama2": folder / "llama2_extended"}


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["dense", "extended", "mixtral", "qwen2", "qwen3", "mistral", "smollm3", "llama2"])
def test_llama_cpp_gives_the_same_ids_and_the_same_greedy_text(models, tmp_path, kind):
    file, (model, tokenizer) = exported(models[kind], tmp_path / "model.gguf"), load_model(models[kind])
    ids = llama_cpp("llama-tokenize", "-m", file, "-p", TEXT, "--ids", "--no-parse-special", "--no-escape")
    assert json.loads(ids) == tokenizer.encode_prompt(TEXT)
    prompt = "No 3. The river carries an old map"
    steps = generate(model, tokenizer, [tokenizer.encode_prompt(prompt)], 16, temperature=0)
    ours = [bytes_of(tokenizer, ids[0]) for ids in steps]
    assert len(set(ours)) > 6
    expected = b"".join(ours).replace(b"\0", b"").partition(b"<|im_end|>")[0]  # it stops there, by the name alone
    assert prompt.encode() + expected in llama_cpp("llama-simple", "-m", file, "-n", 16, prompt)
    for dtype in (
        ("f16", "q8_0") if kind in ("dense", "mixtral", "qwen2") else ()
    ):  # rounding changes what a random model writes, so these only have to run
        written = llama_cpp("llama-simple", "-m", exported(models[kind], file, dtype), "-n", 16, prompt)
        assert len(set(written.partition(prompt.encode())[2])) > 6


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 0), ("f16", 1e-3), ("q8_0", 1e-2)])
def test_each_type_holds_the_weights_and_no_padding(models, tmp_path, dtype, tolerance):
    tensors = {t.name: t for t in gguf.GGUFReader(exported(models["dense"], tmp_path / "a.gguf", dtype)).tensors}
    embedding, source = tensors["token_embd.weight"], open_in_transformers(models["dense"])
    expected = source.get_input_embeddings().weight.detach().numpy()[:320]
    np.testing.assert_allclose(gguf.dequantize(embedding.data, embedding.tensor_type), expected, atol=tolerance, rtol=0)
    types = [
        tensors[f"{name}.weight"].tensor_type.name.lower() for name in ("token_embd", "output_norm", "blk.0.ffn_down")
    ]
    assert types == [dtype, "f32", dtype.replace("q8_0", "f16")]  # its rows of 48 are no whole blocks


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        ({}, {"n_experts": 2, "n_shared_experts": 1}, "shared experts"),
        ({}, {"n_experts": 2, "dense_layers": [0]}, "dense layers"),
        ({"tokenizer_kind": "unigram"}, {}, "Unigram"),
        ({"lowercase": True}, {}, "Lowercase"),
    ],
)
def test_what_gguf_cannot_express_is_refused_by_name(corpus, tmp_path, data, model, message):
    run = train_tiny(
        prepared(corpus, tmp_path / "data", vocab_size=300, **data), tmp_path / "run", max_steps=1, **model
    )
    with pytest.raises(UserError, match=message):
        exported(run, tmp_path / "model.gguf")
    assert not list(tmp_path.glob("*gguf*"))


def test_no_other_file_is_overwritten(tmp_path):
    base = save_base(tmp_path / "base", llama2_tokenizer)
    with pytest.raises(UserError, match="did not write"):
        exported(base, base / "config.json")


@needs_llama_cpp
def test_llama_cpp_keeps_combining_marks_inside_words_too(tmp_path):
    data = prepared(write_jsonl(tmp_path / "a.jsonl", hindi(100)), tmp_path / "data", vocab_size=400)
    run, text = train_tiny(data, tmp_path / "run", max_steps=1), f"{hindi(1)[0]}\n(हिंदी) 12ि cafe\u0301's น้ำ ि!ि"
    arguments = ["-m", exported(run, tmp_path / "a.gguf"), "-p", text, "--ids", "--no-escape"]
    assert json.loads(llama_cpp("llama-tokenize", *arguments)) == load_model(run)[1].encode_prompt(text)
