"""Train a tokenizer, or copy an existing one, into a data folder, and report how well it compresses.

    python tokenizer.py --corpus=books/ --data_dir=data/books --vocab_size=8192
    python tokenizer.py --corpus=books/ --data_dir=data/books_gpt2 --tokenizer=openai-community/gpt2

prepare.py does this step by itself; run it alone to compare tokenizers before encoding a corpus.
"""

import copy
import hashlib
import json
import os
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from config import TOKENIZER_KEYS, Config, Request, load_config
from nanospark.common.errors import UserError, first_line, run_script, say, say_once
from nanospark.common.foreign_tokenizers import (
    OTHER_FILES,
    TEMPLATES,
    TokenSettings,
    apply_token_settings,
    from_tiktoken,
    read_token_settings,
)
from nanospark.common.hub import local_or_hub_folder
from nanospark.common.model_folder import find_model, model_file
from nanospark.common.ownership import not_ours, record_in
from nanospark.common.storage import FORMAT_VERSIONS, differences, expand, locked, write_file, write_json
from nanospark.text_readers.default_folders import with_folders
from nanospark.text_readers.origin import changed_settings, recipe_of
from nanospark.text_readers.records import warn_of_markers
from nanospark.text_readers.splits import SplitCorpus
from nanospark.text_readers.tokenizer_training import EOS_NAMES, in_pieces, sample_texts, train_pipeline

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
TOKENIZER_FILES += [*OTHER_FILES, f"{TEMPLATES}/*"]
# The usual names of each role's token, for a tokenizer whose tokenizer_config.json doesn't name it.
ROLE_NAMES = {
    "eos_token": EOS_NAMES,
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>"),
    "pad_token": ("<pad>", "[PAD]", "<|pad|>"),
    "unk_token": ("<unk>", "[UNK]"),
    "mask_token": ("<mask>", "[MASK]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
}


class Tokenizer:
    """Wraps a tokenizers.Tokenizer (`pipeline`), and knows which tokens begin and end a document."""

    def __init__(
        self,
        pipeline: tokenizers.Tokenizer,
        roles: dict[str, str],
        recipe: dict[str, Any] | None = None,
        chat_template: Any = None,
        settings: TokenSettings | None = None,
    ) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        if getattr(pipeline.model, "dropout", None):  # BPE dropout would give different ids on each call
            pipeline.model.dropout = None
        self.pipeline, self.settings = pipeline, settings or TokenSettings()
        self.from_json_alone: Tokenizer | None = None  # how the first release read these files, if that differs
        self.recipe = recipe or {}  # the settings that it was trained with, if it was trained here
        self.chat_template = chat_template  # one template, or a list of named templates
        self.vocab: dict[str, int] = pipeline.get_vocab()
        self.vocab_size = max(self.vocab.values()) + 1  # ids may have gaps
        added = {token.content: token.special for token in pipeline.get_added_tokens_decoder().values()}
        guessed = {role: name for role, names in ROLE_NAMES.items() for name in reversed(names) if name in added}
        by_id = {self.vocab[token]: token for token, special in added.items() if special}
        if self.settings.ours is None:
            guessed = {role: by_id[n] for role, n in self.settings.role_ids.items() if n in by_id} | guessed
        self.roles = guessed | {role: token for role, token in roles.items() if token in self.vocab}
        if "eos_token" not in self.roles or roles.get("eos_token", self.roles["eos_token"]) not in self.vocab:
            raise UserError("can't find this tokenizer's EOS token. Name one of its tokens with --eos_token.")
        self.eos_id = self.vocab[self.roles["eos_token"]]
        stops = [*self.settings.stop_ids, *(n for n in self.settings.other_stop_ids if n in by_id)]
        stops += [self.vocab.get(self.settings.named.get("eos_token", ""), -1), self.eos_id]
        self.stop_ids = [token_id for token_id in dict.fromkeys(stops) if 0 <= token_id < self.vocab_size]
        self.special_tokens = {token for token, special in added.items() if special} | {self.roles["eos_token"]}

        # Llama's tokenizers put a BOS before a text. BERT's [CLS] ... [SEP] around a text is not a BOS.
        probe = pipeline.encode("a")
        wrapping = [part is None for part in probe.sequence_ids]
        self.appends_tokens = bool(wrapping) and wrapping[-1]
        self.bos_id: int | None = probe.ids[0] if any(wrapping[:1]) and not self.appends_tokens else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary, the EOS and the BOS. It doesn't depend on how the files are laid out."""
        meaning = json.dumps([sorted(self.vocab.items()), self.eos_id, self.bos_id])
        return hashlib.sha256(meaning.encode()).hexdigest()[:16]

    def has_ids_of(self, other: "Tokenizer") -> bool:
        """Whether the two have the same vocabulary and BOS. Their EOS may differ."""
        return (self.vocab, self.bos_id) == (other.vocab, other.bos_id)

    def as_read_for(self, folder: "Tokenizer") -> "Tokenizer":
        """This tokenizer, or the first release's version of it if a data folder was encoded with that version."""
        if (first := self.from_json_alone) and first.has_ids_of(folder) and not self.has_ids_of(folder):
            say_once("warning: this data folder is from an older release. A new one would get other ids, or a BOS.")
            return first
        return self

    @cached_property
    def text_pipeline(self) -> tokenizers.Tokenizer:
        """The pipeline without its special tokens, so that their names in a text are encoded as ordinary text."""
        spec = json.loads(self.pipeline.to_str())
        model, hidden = spec["model"], self.special_tokens
        # After pre-tokenizing no word contains a space, so a token with a space in its name never matches.
        rename = lambda token: f"\0 {token}" if token in hidden else token  # noqa: E731
        # Added tokens join the model's vocabulary, so that dropping the special ones renumbers none.
        if model["type"] == "Unigram":
            added = [[token["content"], 0.0] for token in spec["added_tokens"] if token["id"] >= len(model["vocab"])]
            model["vocab"] = [[rename(token), score] for token, score in model["vocab"] + added]
        else:
            model["vocab"] = {rename(token): token_id for token, token_id in self.vocab.items()}
            model["unk_token"] = rename(model.get("unk_token"))
            if "merges" in model:
                model["merges"] = [pair for pair in model["merges"] if hidden.isdisjoint([*pair, "".join(pair)])]
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token["content"] not in hidden]
        return tokenizers.Tokenizer.from_str(json.dumps(spec | {"post_processor": None}))

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """(vocab_size,) the bytes of text that each id stands for: exact for byte-level BPE, else close."""
        byte_level = isinstance(self.pipeline.decoder, tokenizers.decoders.ByteLevel)
        lengths = np.zeros(self.vocab_size, dtype=np.int64)
        for token, token_id in self.vocab.items():
            if token not in self.special_tokens:
                lengths[token_id] = (
                    len(token) if byte_level else len(token.replace("▁", " ").removeprefix("##").encode())
                )
        return lengths

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone, with no BOS or EOS."""
        return list(self.text_pipeline.encode(text, add_special_tokens=False).ids)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self.text_pipeline.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_prompt(self, text: str) -> list[int]:
        """Encode the text as the start of a document. If there is no BOS, an empty prompt becomes an EOS."""
        return ([] if self.bos_id is None else [self.bos_id]) + self.encode(text) or [self.eos_id]

    def document_marks(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions and ids with which np.insert adds a BOS and an EOS to each of some concatenated texts."""
        ends = np.cumsum(lengths)
        if self.bos_id is None:
            return ends, np.full(len(ends), self.eos_id)
        # np.insert keeps the given order at equal positions, so an EOS stays before the next document's BOS.
        return np.stack([ends - lengths, ends], axis=1).ravel(), np.tile([self.bos_id, self.eos_id], len(ends))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.pipeline.decode(list(ids)))

    def for_generation(self) -> "Tokenizer":
        """A copy that doesn't append [SEP] or </s> to a prompt."""
        generative = copy.copy(self)
        if self.appends_tokens:
            spec = json.loads(self.pipeline.to_str()) | {"post_processor": None}
            generative.pipeline, generative.appends_tokens = tokenizers.Tokenizer.from_str(json.dumps(spec)), False
        if self.bos_id is None and self.recipe and "bos_token" in self.roles:
            # lm-eval starts an empty context with bos_token, but the model has never seen that token.
            generative.roles = self.roles | {"bos_token": self.roles["eos_token"]}
        return generative

    def save(self, folder: Path, context: int | None = None) -> None:
        """`context` is the model's context length, at which transformers truncates."""
        settings = {
            # A model's own class would rebuild the pipeline; this one takes tokenizer.json as it is.
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self.roles,
            **self.settings.passed_on,
            # transformers 5 knows the list by this name too.
            **({"additional_special_tokens": self.settings.listed} if self.settings.listed else {}),
            **({"chat_template": self.chat_template} if self.chat_template else {}),
            **({"model_max_length": context} if context else {}),
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "nanospark": {"format_version": FORMAT_VERSIONS["tokenizer"], "recipe": self.recipe}
            | ({"stop_ids": self.stop_ids} if len(self.stop_ids) > 1 else {}),
        }
        write_json(folder / "tokenizer_config.json", settings)
        write_file(folder / "tokenizer.json", self.pipeline.to_str().encode())  # last: it marks the save as complete


def load_tokenizer(name: str | Path, eos_token: str = "") -> Tokenizer:
    """Load a tokenizer.json, a folder, a hub id or `tiktoken:NAME`."""
    name, roles = str(name), {"eos_token": eos_token} if eos_token else {}
    if name.startswith("tiktoken:"):
        return Tokenizer(from_tiktoken(name.removeprefix("tiktoken:")), roles)
    path = expand(name)
    if not path.is_file():
        path = local_or_hub_folder(name, "tokenizer", TOKENIZER_FILES) / "tokenizer.json"
    if not path.is_file():
        raise UserError(f"{name} has no tokenizer.json. Save it with a fast tokenizer, or name another.")
    settings = read_token_settings(path.parent) if path.name == "tokenizer.json" else TokenSettings()
    try:
        pipeline = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:
        raise UserError(f"{path} is not a tokenizer.json: {first_line(error)}") from None

    def with_pipeline(pipeline: tokenizers.Tokenizer) -> Tokenizer:
        recipe = (settings.ours or {}).get("recipe")
        return Tokenizer(pipeline, settings.named | roles, recipe, settings.chat_template, settings)

    pipeline.no_truncation()
    pipeline.no_padding()
    # A tokenizer.json that nanospark saved already has its settings applied.
    if settings.ours is not None or (full := apply_token_settings(pipeline, settings, name)) is pipeline:
        return with_pipeline(pipeline)
    tokenizer = with_pipeline(full)
    with suppress(UserError):
        tokenizer.from_json_alone = with_pipeline(pipeline)
    return tokenizer


def model_tokenizer(name: str | Path, eos_token: str = "") -> Tokenizer:
    """The tokenizer of a model folder, a hub id, a checkpoint or a run's out_dir."""
    return load_tokenizer(model_file(find_model(name, TOKENIZER_FILES), "tokenizer.json").parent, eos_token)


def named_tokenizer(cfg: Config) -> Tokenizer | None:
    if cfg.init_from:
        return model_tokenizer(cfg.init_from, cfg.eos_token)
    return load_tokenizer(cfg.tokenizer, cfg.eos_token) if cfg.tokenizer else None


def tokenizer_for_folder(
    cfg: Request, folder: Path, named: Tokenizer | None, sample: Callable[[], list[str]] = list
) -> Tokenizer:
    """The tokenizer that `folder` has, which is never overwritten. Otherwise we save the named one, or train one."""
    if (folder / "tokenizer.json").exists():
        existing = load_tokenizer(folder, cfg.eos_token)
        if named and named.as_read_for(existing).fingerprint != existing.fingerprint:
            raise UserError(f"{folder} already has a different tokenizer. Choose another --data_dir.")
        if differing := changed_settings(existing.recipe, cfg, cfg.flags & set(TOKENIZER_KEYS)):
            raise UserError(f"{folder} already has a tokenizer: {'; '.join(differing)}. Choose another --data_dir.")
        say(f"using the tokenizer that is already in {folder}, of {existing.vocab_size:,} tokens")
        return existing
    check_free_for_tokenizer(folder)
    tokenizer = named or train_tokenizer(cfg, sample())
    tokenizer.save(folder)
    return tokenizer


def check_free_for_tokenizer(folder: Path) -> None:
    if (settings := folder / "tokenizer_config.json").exists() and "nanospark" not in record_in(settings):
        raise not_ours(settings, "data_dir")


def warn_about_gguf(cfg: Config) -> None:
    """Export would say this too, but by then the run is paid for."""
    if cfg.objective != "causal" or cfg.tokenizer or cfg.init_from:
        return
    if cfg.lowercase or cfg.tokenizer_kind != "bpe":
        say("this tokenizer can't be exported to GGUF, which needs --tokenizer_kind=bpe without --lowercase")
    elif cfg.nfc:
        say(
            "warning: llama.cpp does not normalise text, so in a GGUF of this model, text that is not already NFC, "
            "such as decomposed Korean, takes several times the tokens. If you plan to export one, leave out --nfc."
        )


def train_tokenizer(cfg: Config, texts: list[str]) -> Tokenizer:
    warn_about_gguf(cfg)
    say(f"training a {cfg.tokenizer_kind} tokenizer of {cfg.vocab_size:,} tokens on {len(texts):,} documents")
    roles = {"eos_token": cfg.eos_token} if cfg.eos_token else {}
    tokenizer = Tokenizer(train_pipeline(texts, cfg), roles, recipe_of(cfg, texts))
    if cuts_at_marks(tokenizer, texts):
        say("warning: split_pattern=gpt2 cuts this script's words at each combining mark. Use --split_pattern=marks.")
    elif tokenizer.vocab_size < cfg.vocab_size:
        say(f"warning: the text is only enough for {tokenizer.vocab_size:,} of the {cfg.vocab_size:,} tokens")
    return tokenizer


def cuts_at_marks(tokenizer: Tokenizer, texts: list[str]) -> bool:
    """Whether the texts have many combining marks, and the tokenizer lets no token span a letter and its mark."""
    sample, splitter = "".join(excerpts(texts)), tokenizer.pipeline.pre_tokenizer
    has_marks = sum(unicodedata.category(char)[0] == "M" for char in sample) > 0.05 * len(sample)
    return bool(has_marks and splitter and len(splitter.pre_tokenize_str("कि")) > 1)


def excerpts(texts: list[str]) -> list[str]:
    """The starts of up to 256 of the texts, with about 65,000 characters in all."""
    some = texts[:: len(texts) // 256 + 1]
    return [text[: 2**16 // len(some)] for text in some]


def lost_text(tokenizer: Tokenizer, texts: list[str]) -> tuple[float, list[str]]:
    """The share of the texts' bytes that become the unknown token, and a warning if that is over 1%."""
    unknown, texts = tokenizer.roles.get("unk_token"), excerpts(texts)
    if unknown in (None, tokenizer.roles["eos_token"]):  # GPT-2 names its EOS as the unknown token
        return 0.0, []
    lost, whole = "", "".join(texts) or " "
    for text, encoding in zip(texts, tokenizer.text_pipeline.encode_batch(texts), strict=True):
        spans = zip(encoding.ids, encoding.offsets, strict=True)  # one unknown token may stand for many characters
        lost += "".join(text[start:end] for token, (start, end) in spans if token == tokenizer.vocab[str(unknown)])
    warning = (
        f"{len(lost) / len(whole):.0%} of the characters become {unknown} and are lost: a sample has "
        f"{len(set(whole)):,} distinct characters, and these {tokenizer.vocab_size:,} tokens cover "
        f"{len(set(whole) & set(''.join(tokenizer.vocab))):,} of them. "
        "Train a tokenizer with a larger --vocab_size, or with --tokenizer_kind=bpe, which loses nothing."
    )
    return len(lost.encode()) / len(whole.encode()), [warning] * (len(lost) > 0.01 * len(whole))


def encode_sample(tokenizer: Tokenizer, texts: list[str]) -> tuple[list[int], float]:
    """The ids of all the texts, and the tokens per word."""
    ids = [token for piece in tokenizer.encode_batch(list(in_pieces(texts))) for token in piece]
    return ids, len(ids) / max(sum(len(text.split()) for text in texts), 1)


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(one), len(other)))


def limit_threads(workers: int | None) -> None:
    """tokenizers and gigatoken read this variable when they first encode."""
    if workers:
        os.environ["RAYON_NUM_THREADS"] = str(workers)


def main(argv: list[str]) -> None:
    cfg = with_folders(load_config(argv, __doc__))
    if not isinstance(cfg.data_dir, str) or not cfg.corpus:
        raise UserError("give some text with --corpus, and one folder with --data_dir.")
    limit_threads(cfg.workers)
    named = named_tokenizer(cfg)
    texts, held_out = sample_texts(SplitCorpus(cfg))
    if cfg.dry_run:
        return print(
            f"would train on {len(texts):,} documents, {sum(map(len, texts)):,} characters; nothing was written"
        )
    with locked(folder := Path(cfg.data_dir), wait=True):
        asked = {key: value for key, value in recipe_of(cfg, texts).items() if key == "text" or key in cfg.given}
        recorded = read_token_settings(folder).ours if (folder / "tokenizer.json").exists() and not named else None
        if differing := differences((recorded or {}).get("recipe", {}), asked):
            raise UserError(f"{folder} already has a tokenizer: {'; '.join(differing)}. Choose another --data_dir.")
        tokenizer = tokenizer_for_folder(cfg, folder, named, lambda: texts)
    warn_of_markers(texts, tokenizer.special_tokens)
    ids, per_word = encode_sample(tokenizer, held_out)
    lost, warnings = lost_text(tokenizer, held_out)
    bytes_per_token = (1 - lost) * len("".join(held_out).encode()) / max(len(ids), 1)
    say("\nwarning: ".join([f"{cfg.data_dir}/tokenizer.json has {tokenizer.vocab_size:,} tokens", *warnings]))
    without = f", not counting the {lost:.0%} of its bytes that are lost" * bool(warnings)
    print(f"held-out text: {bytes_per_token:.3f} bytes per token, {per_word:.3f} tokens per word{without}")


if __name__ == "__main__":
    run_script(main)
