import json
import random
import re
import unicodedata

import pytest
import tiktoken
import tiktoken_ext.openai_public as openai_encodings
import tokenizers
from devanagari import hindi
from helpers import documents_in, flags, make_documents, meta_of, prepared, train_tiny, write_jsonl
from transformers import AutoTokenizer

import tokenizer as tokenizer_script
from config import Config, load_config
from nanospark.common.byte_level_bpe import to_bytes
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import Tokenizer, load_tokenizer
from nanospark.text_readers.splits import SplitCorpus
from nanospark.token_files.engines import KNOWN_PATTERNS, choose_engine
from tokenizer import sample_texts, train_tokenizer

FRAGMENTS = [
    *" \t\n\r\x0b\x0c\x00\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u200d\u2028\u3000\ufeff\u0301\ufffd",
    *["  ", "\n\n", " \n", "\r\n", "'s", "'S", "'ll", "'LL", "'ſ", "'", "1", "2345", "٣", "Ⅷ", "½", "!?", "/", "_"],
    *[
        "the",
        " The",
        "ing",
        "İ",
        "ß",
        "çalışıyor",
        "학생",
        "中文",
        "😀",
        "👨‍👩‍👧",
        "<|endoftext|>",
        "<|",
        "</s>",
        "[SEP]",
    ],
]


def odd_texts(count):
    chance = random.Random(0)

    def fragment():
        return (
            chance.choice(FRAGMENTS)
            if chance.random() < 0.9
            else chr(chance.choice([chance.randrange(0xD800), chance.randrange(0xE000, 0x34000)]))
        )

    return ["".join(fragment() for _ in range(chance.randrange(30))) for _ in range(count)]


def assert_engine_agrees(tokenizer, engine, texts):
    oracle = tokenizers.Tokenizer.from_str(tokenizer.pipeline.to_str())
    oracle.encode_special_tokens = True
    expected = [encoding.ids for encoding in oracle.encode_batch(texts, add_special_tokens=False)]
    name, encode = choose_engine(tokenizer, engine)
    ids, lengths = encode(texts)
    assert name == engine
    assert lengths.tolist() == list(map(len, expected))
    assert ids.tolist() == [token for row in expected for token in row]


@pytest.fixture(scope="module")
def trained():
    return train_tokenizer(Config(vocab_size=1500), odd_texts(3000))


@pytest.fixture(scope="module")
def gpt2():
    return load_tokenizer("openai-community/gpt2")


@pytest.mark.parametrize("engine", ["tokenizers", "tiktoken", "gigatoken"])
def test_every_engine_gives_the_same_ids(trained, gpt2, engine):
    for tokenizer in (trained, gpt2):
        assert_engine_agrees(tokenizer, engine, odd_texts(4000))
        # One character that Unicode added lately sends a batch from gigatoken to tiktoken, so try without any too.
        older = ["".join(char for char in text if unicodedata.category(char) != "Cn") for text in odd_texts(4000)]
        assert_engine_agrees(tokenizer, engine, older)


def test_tiktoken_survives_a_million_spaces(trained):
    assert_engine_agrees(trained, "tiktoken", ["a" + " " * 1_100_000 + "b"])


@pytest.mark.parametrize("pattern", KNOWN_PATTERNS, ids=["llama3", "qwen2", "cl100k", "o200k", "marks"])
def test_tiktoken_reproduces_each_known_split(trained, pattern):
    pipeline, pre = tokenizers.Tokenizer.from_str(trained.pipeline.to_str()), tokenizers.pre_tokenizers
    pipeline.pre_tokenizer = pre.Sequence(
        [pre.Split(tokenizers.Regex(pattern), "isolated"), pre.ByteLevel(False, use_regex=False)]
    )
    assert_engine_agrees(Tokenizer(pipeline, {}), "tiktoken", odd_texts(2000))


def test_a_tokenizer_that_no_fast_engine_reproduces_falls_back(data_dir):
    spec = json.loads((data_dir / "tokenizer.json").read_text())
    # BPE leaves X + QZ as two tokens, because it has no such merge; tiktoken would join them.
    spec["model"]["vocab"] |= {"QZ": 320, "XQ": 321, "XQZ": 322}
    spec["model"]["merges"] += [["Q", "Z"], ["X", "Q"], ["XQ", "Z"]]
    odd = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec)), {})
    assert choose_engine(odd)[0] == choose_engine(train_tokenizer(Config(nfc=True), ["a b"]))[0] == "tokenizers"
    with pytest.raises(UserError, match="does not reproduce"):
        choose_engine(odd, "tiktoken")


@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base", "o200k_base"])
def test_a_tiktoken_encoding_leaves_a_working_tokenizer_json(tmp_path, monkeypatch, gpt2, corpus, name):
    """Each encoding's own split and special ids, over GPT-2's ranks, which need no download from OpenAI."""
    ranks = {to_bytes(token): rank for token, rank in gpt2.vocab.items() if rank < 50_256}
    monkeypatch.setattr(openai_encodings, "load_tiktoken_bpe", lambda *_, **__: ranks)
    encoding = tiktoken.Encoding(**getattr(openai_encodings, name)())
    monkeypatch.setattr(tiktoken, "get_encoding", lambda _: encoding)
    folder = prepared(corpus, tmp_path / "data", tokenizer=f"tiktoken:{name}")
    assert {ids[-1] for ids in documents_in(folder, "train")} == {encoding.eot_token}
    if name == "r50k_base":
        folder = train_tiny(folder, tmp_path / "run", max_steps=1) / "final"
    texts, theirs = odd_texts(1500), AutoTokenizer.from_pretrained(folder)
    assert theirs(texts, split_special_tokens=True).input_ids == encoding.encode_ordinary_batch(texts)
    assert theirs.eos_token_id == encoding.eot_token
    assert choose_engine(load_tokenizer(folder))[0] != "tokenizers"


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_each_kind_trains_repeatably_and_opens_in_transformers(tmp_path, corpus, kind, capsys):
    settings = {
        "corpus": corpus,
        "tokenizer_kind": kind,
        "vocab_size": 300,
        "special_tokens": ["<mine>", "cat"],
        "nfc": True,
    }
    for name in ("one", "two"):
        tokenizer_script.main(flags(data_dir=tmp_path / name, **settings))
    assert "bytes per token" in capsys.readouterr().out
    ours, theirs = load_tokenizer(tmp_path / "one"), AutoTokenizer.from_pretrained(tmp_path / "one")
    assert ours.fingerprint == load_tokenizer(tmp_path / "two").fingerprint
    assert ours.vocab_size <= 300
    text = "Öğrenci çalışıyor İstanbul 학생은 공부한다"
    assert theirs.encode(text, add_special_tokens=False) == ours.encode(text)
    assert theirs.eos_token_id == ours.eos_id
    assert ours.decode(ours.encode(text)) == text
    assert ours.encode("O\u0308") == ours.encode("Ö")
    spelled = ours.encode(f"cat <mine> {ours.roles['eos_token']}")
    assert not {ours.vocab["cat"], ours.vocab["<mine>"], ours.eos_id} & set(spelled)


def test_uncased_wordpiece_keeps_accents_and_hangul():
    uncased = train_tokenizer(Config(tokenizer_kind="wordpiece", lowercase=True, vocab_size=300), make_documents(50))
    assert uncased.decode(uncased.encode("Öğrenci 학생은")) == "öğrenci 학생은"


def test_wordpiece_splits_chinese_into_characters_as_bert_does(tmp_path):
    chance, characters = random.Random(0), [chr(0x4E00 + n) for n in range(200)]
    texts = ["".join(chance.choices(characters, k=150)) + " cat" for _ in range(20)]
    ours = train_tokenizer(Config(tokenizer_kind="wordpiece", vocab_size=300), texts)
    ours.save(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).tokenize(texts[0]) == [*texts[0][:150], "cat"]
    assert not [token for token in ours.vocab if token.startswith("##") and not token.isascii()]


def test_the_sample_is_capped_seeded_distinct_and_without_validation_text(tmp_path):
    texts = make_documents(300)
    source = str(write_jsonl(tmp_path / "a.jsonl", texts * 2))
    sample, held_out = sample_texts(SplitCorpus(Config(corpus=source, tokenizer_docs=50)))
    assert len(set(sample)) == len(sample) == 50
    assert held_out
    assert not set(sample) & set(held_out)
    assert max(map(texts.index, sample)) > 200
    assert sample == sample_texts(SplitCorpus(Config(corpus=source, tokenizer_docs=50)))[0]
    assert (
        4000
        < sum(len(text.encode()) for text in sample_texts(SplitCorpus(Config(corpus=source, tokenizer_mb=0.005)))[0])
        <= 5000
    )


def test_xlm_roberta_gives_uint32_and_keeps_special_spellings_as_text(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [f"{text} </s> <s>" for text in make_documents(20)])
    folder = prepared(source, tmp_path / "data", tokenizer="FacebookAI/xlm-roberta-base")
    documents = documents_in(folder, "train")
    assert meta_of(folder)["dtype"] == "uint32"
    assert max(map(max, documents)) > 65_535
    assert all(ids.count(2) == 1 and 0 not in ids for ids in documents)


def test_a_new_bpe_keeps_combining_marks_inside_words(capsys):
    texts, word = hindi(200), "किताबें"
    assert len(train_tokenizer(Config(vocab_size=400), texts).encode(f" {word}")) == 1
    assert "combining mark" not in capsys.readouterr().err
    assert len(train_tokenizer(Config(vocab_size=400, split_pattern="gpt2"), texts).encode(f" {word}")) == 6
    warning = capsys.readouterr().err
    assert "--split_pattern=marks" in warning and "only enough" not in warning


@pytest.mark.parametrize("name", ["spark_v4", "spark_v4_fast", "spark_moe", "speedrun", "speedrun_long"])
def test_spark_v4s_data_keeps_gpt2s_pattern(name):
    splitter = train_tokenizer(load_config([f"configs/{name}.py"]), ["a b"]).pipeline.pre_tokenizer
    assert splitter.__getstate__() == tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).__getstate__()


def test_the_report_says_how_much_text_a_small_unigram_loses_and_why(tmp_path, capsys):
    chance, characters = random.Random(0), [chr(0x4E00 + n) for n in range(1501)]
    texts = ["".join(chance.choices(characters, k=200)) for _ in range(200)]
    settings = {"tokenizer_kind": "unigram", "vocab_size": 512}
    tokenizer_script.main(flags(corpus=write_jsonl(tmp_path / "a.jsonl", texts), data_dir=tmp_path / "t", **settings))
    printed, oracle = capsys.readouterr(), tokenizers.Tokenizer.from_file(str(tmp_path / "t/tokenizer.json"))
    kept = len(oracle.decode(oracle.encode("".join(texts)).ids)) / len("".join(texts))
    assert float(re.search(r"([\d.]+) bytes per token", printed.out)[1]) < 3  # a character has three bytes
    (warning,) = meta_of(prepared(tmp_path / "a.jsonl", tmp_path / "t"))["report"]["warnings"][-1:]
    assert "1,501 distinct characters, and these" in warning and "--vocab_size" in warning
    for message in (printed.err, warning):
        assert int(re.search(r"(\d+)% of the characters become <unk>", message)[1]) == pytest.approx(
            100 - 100 * kept, abs=5
        )


def test_nfc_says_what_it_means_for_a_gguf(corpus, tmp_path, capsys):
    for nfc in (False, True):
        prepared(corpus, tmp_path / str(nfc), vocab_size=300, nfc=nfc)
        assert ("llama.cpp does not normalise" in capsys.readouterr().err) == nfc
