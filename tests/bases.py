"""Small pretrained models, made by transformers and tokenizers alone."""

import json
import random

import tokenizers
import torch
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from nanospark.token_files.engines import LLAMA3_PATTERN, QWEN2_PATTERN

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


def qwen_tokenizer():
    """NFC, no BOS, and an added token that is ordinary text."""
    pipeline = tokenizers.Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(QWEN2_PATTERN), "isolated")
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    pipeline.normalizer, pipeline.decoder = normalizers.NFC(), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pipeline.train_from_iterator(english(50), trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet))
    pipeline.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    pipeline.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, eos_token="<|endoftext|>")


def mistral_tokenizer():
    """Llama 2's kind, spelt with Metaspace, and with merges that compete."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(english(50), trainers.BpeTrainer(vocab_size=70))
    learned = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab, merges = {token: number for number, token in enumerate(tokens)}, list(map(tuple, learned["merges"]))
    pipeline = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    pipeline.decoder = llama2_tokenizer().backend_tokenizer.decoder
    pipeline.add_special_tokens(tokens[:3])
    pipeline.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, bos_token="<s>", eos_token="</s>")


EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=24)
FAMILIES = {
    "qwen2": (qwen_tokenizer, dict(tie_word_embeddings=True)),
    "qwen3": (qwen_tokenizer, dict(head_dim=16)),
    "mistral": (mistral_tokenizer, dict(sliding_window=64)),
    "smollm3": (llama3_tokenizer, dict(num_hidden_layers=4, tie_word_embeddings=False)),
    "qwen2_moe": (qwen_tokenizer, EXPERTS),
}


def save_family(folder, family, tokenizer=None, **more):
    """Norms and biases are random too, since a wrong use of a 1 or a 0 would not show."""
    tokenizer = tokenizer or FAMILIES[family][0]()
    sizes = dict(
        hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
    )
    sizes |= dict(vocab_size=len(tokenizer), max_position_embeddings=256, initializer_range=0.2)
    sizes |= dict(bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id, pad_token_id=None)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | FAMILIES.get(family, (0, {}))[1] | more)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
