"""What denoising needs from a tokenizer: its special tokens, and where words and sentences begin."""

import itertools
import json
import math
import re
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from tokenizers import processors

from config import Config
from nanospark.common.byte_level_bpe import to_bytes
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import Tokenizer

SENTINEL = "<extra_id_{}>"
MODES = ("[R]", "[X]", "[S]")
# UL2's denoisers: a mode, a mean span and a rate. S has no spans: it takes the end of the text.
UL2_MIXTURE = (
    ("[R]", 3, 0.15),
    ("[R]", 8, 0.15),
    ("[X]", 3, 0.5),
    ("[X]", 8, 0.5),
    ("[X]", 64, 0.15),
    ("[X]", 64, 0.5),
    ("[S]", math.inf, 0.25),
)
CLOSERS = "\"'”’»)]」』"
SENTENCE_END = re.compile("[.!?…।؟۔።]|(?P<unspaced>[。！？])")


def span_recipes(cfg: Config) -> tuple[tuple[str, float, float], ...]:
    return UL2_MIXTURE if cfg.objective == "ul2" else (("", cfg.mean_span, cfg.noise),)


def most_spans(window: int, mean_span: float, rate: float) -> int:
    return max(1, math.ceil(math.ceil(rate * window) / mean_span))


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, cfg: Config) -> None:
        """Raises if the tokenizer lacks a special token that the objective needs."""
        self.tokenizer, self.has_decoder = tokenizer, cfg.has_decoder
        roles, specials = tokenizer.roles, tokenizer.special_tokens
        self.names = {
            "pad": roles.get("pad_token"),
            "cls": roles.get("cls_token") or roles.get("bos_token"),
            "sep": roles.get("sep_token") or roles["eos_token"],
            "mask": roles.get("mask_token"),
        }
        sentinels = list(itertools.takewhile(specials.__contains__, map(SENTINEL.format, itertools.count())))
        needs = {"a padding token, <pad> or [PAD]": self.names["pad"] is not None}
        if cfg.objective in ("t5", "ul2"):
            n_spans = max(most_spans(cfg.window, span, rate) for _, span, rate in span_recipes(cfg))
            wanted = f"the sentinels {SENTINEL.format(0)} to {SENTINEL.format(n_spans - 1)}, at seq_len={cfg.seq_len}"
            needs[wanted] = len(sentinels) >= n_spans
        else:
            needs["a mask token, <mask> or [MASK]"] = self.names["mask"] is not None
        if not cfg.has_decoder:
            needs["a start token, [CLS] or <s>"] = self.names["cls"] is not None
        if cfg.objective == "ul2":
            needs[f"the mode tokens {', '.join(MODES)}"] = specials >= set(MODES)
        missing = [what for what, present in needs.items() if not present]
        if missing:
            raise UserError(
                f"objective={cfg.objective} needs tokens that this tokenizer lacks: {'; '.join(missing)}.\n"
                "Train one that has those in special_tokens, in a --data_dir of its own. "
                f"configs/{cfg.objective}_small.py shows how."
            )
        self.ids = {role: tokenizer.vocab[name] for role, name in self.names.items() if name}
        self.sentinels = np.array([tokenizer.vocab[name] for name in sentinels], dtype=np.int64)
        reserved = specials | {*self.names.values()}
        self.ordinary = np.sort([token_id for token, token_id in tokenizer.vocab.items() if token not in reserved])
        self.is_ordinary = np.isin(np.arange(tokenizer.vocab_size), self.ordinary)

    @cached_property
    def texts(self) -> list[str]:
        """Each id's text, with a space before it if it begins a word. A special token has none."""
        pipeline, texts = self.tokenizer.pipeline, [""] * self.tokenizer.vocab_size
        prefix = getattr(pipeline.model, "continuing_subword_prefix", None)
        byte_level = isinstance(pipeline.decoder, tokenizers.decoders.ByteLevel)
        added = pipeline.get_added_tokens_decoder()
        for token, token_id in self.tokenizer.vocab.items():
            if token_id in added:
                texts[token_id] = token * bool(self.is_ordinary[token_id])
            elif prefix:
                texts[token_id] = token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
            else:
                texts[token_id] = to_bytes(token).decode(errors="replace") if byte_level else token.replace("▁", " ")
        return texts

    @cached_property
    def starts_word(self) -> np.ndarray:
        return np.array([text[:1].isspace() for text in self.texts])

    @cached_property
    def sentence_roles(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each id: can it end a sentence, can it do so with no space after it, and can it start one?"""
        ends = [SENTENCE_END.fullmatch(text.rstrip().rstrip(CLOSERS)[-1:]) for text in self.texts]
        unspaced = [bool(end and (end["unspaced"] or self.texts[n][-1].isspace())) for n, end in enumerate(ends)]
        # WordPiece drops spaces, so only the token after a full stop tells "3.5" or ".)" from a new sentence.
        goes_on = [bool(re.match(r" ?[\d.,;:!?)\]”’»」』]", text)) for text in self.texts]
        return np.array(list(map(bool, ends))), np.array(unspaced), ~np.array(goes_on) & self.is_ordinary

    def punctuation_marks(self, tokens: np.ndarray) -> np.ndarray:
        """(B, T - 1) True between two tokens where a sentence ends."""
        (ends, unspaced, opens), before, after = self.sentence_roles, tokens[:, :-1], tokens[:, 1:]
        return ends[before] & opens[after] & (self.starts_word[after] | unspaced[before])

    def framed_tokenizer(self) -> Tokenizer:
        """The tokenizer to save. It adds the same tokens around a text as training did, such as [CLS] and [SEP]."""
        tokenizer = self.tokenizer
        spec: dict[str, Any] = json.loads(tokenizer.pipeline.to_str())
        for token in spec["added_tokens"]:
            if token["content"] == self.names["mask"] or token["id"] in self.sentinels:
                token["lstrip"] = True  # a mask replaces a word and the space before it
        splitter = spec["pre_tokenizer"] or {}
        step = splitter.get("pretokenizers", [splitter])[0]
        if step.get("prepend_scheme") == "always":
            step["prepend_scheme"] = "first"  # otherwise a space would be inserted after each mask
        pipeline = tokenizers.Tokenizer.from_str(json.dumps(spec))
        first = [] if self.has_decoder else [self.names["cls"]]
        last = tokenizer.roles["eos_token"] if self.has_decoder else self.names["sep"]
        pipeline.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", last],
            pair=[*first, "$A", last, "$B", last],
            special_tokens=[(name, tokenizer.vocab[str(name)]) for name in dict.fromkeys([*first, last])],
        )
        return Tokenizer(pipeline, tokenizer.roles, tokenizer.recipe)
