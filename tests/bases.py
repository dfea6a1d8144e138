"""Small pretrained models, made by transformers and tokenizers alone."""

import random

import tokenizers
import torch
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tokens.engines import LLAMA3_PATTERN

ENGLISH = ["the river", "carries", "an old map", "of the moon", "and follows", "its shadow", "12 apples", "it's"]
SYLLABLES = ["öğ", "ren", "ci", "ça", "lış", "ıyor", "ler", "dan", "ki", "tap", "şe", "hir", "gü", "neş"]
LLAMA31_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def english(count):
    chance = random.Random(0)
    return [" ".join(chance.choices(ENGLISH, k=12)) + "." for _ in range(count)]


def turkish(count):
    chance = random.Random(1)
    return [
        " ".join("".join(chance.choices(SYLLABLES, k=chance.randint(1, 3))) for _ in range(20)) for _ in range(count)
    ]


def llama3_tokenizer():
    """Special tokens after the BPE's vocabulary, whole words looked up first, and a BOS."""
    pipeline = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
    split = pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated")
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    pipeline.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pipeline.train_from_iterator(english(50), trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet))
    pipeline.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>", "<|reserved_special_token_0|>"])
    bos = ("<|begin_of_text|>", pipeline.token_to_id("<|begin_of_text|>"))
    pipeline.post_processor = processors.TemplateProcessing(single="<|begin_of_text|> $A", special_tokens=[bos])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pipeline, bos_token=bos[0], eos_token="<|end_of_text|>", chat_template="{{ messages }}!"
    )


def llama2_tokenizer():
    """No pre-tokenizer, and bytes for the characters that it lacks."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz", "▁t"]
    vocab = {token: number for number, token in enumerate(tokens)}
    pipeline = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "t")], unk_token="<unk>", byte_fallback=True))
    pipeline.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    pipeline.decoder = decoders.Sequence(steps)
    pipeline.add_special_tokens(tokens[:3])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, eos_token="</s>")


def save_base(folder, tokenizer=llama3_tokenizer, tied=False, dtype=torch.float32, padding=0, seed=0):
    """Llama 3.1's config at a tiny size, in several shards."""
    tokenizer = tokenizer()
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer) + padding,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        rope_parameters=dict(LLAMA31_ROPE),
        tie_word_embeddings=tied,
        initializer_range=0.2,
    )
    transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folder, max_shard_size="50KB")
    tokenizer.save_pretrained(folder)
    return folder


def open_in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
