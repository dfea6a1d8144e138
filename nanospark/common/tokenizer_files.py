"""Load, use and save a tokenizer. tokenizer.py trains one."""

import copy
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from nanospark.common.errors import UserError, first_line, say, say_once
from nanospark.common.foreign_tokenizers import (
    OTHER_FILES,
    TEMPLATES,
    TokenSettings,
    apply_token_settings,
    read_token_settings,
)
from nanospark.common.hub import local_or_hub_folder
from nanospark.common.model_folder import find_model, model_file
from nanospark.common.storage import FORMAT_VERSIONS, expand, not_ours, record_in, write_file, write_json

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
TOKENIZER_FILES += [*OTHER_FILES, f"{TEMPLATES}/*"]
EOS_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "[SEP]")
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
        first = self.from_json_alone
        if first and first.has_ids_of(folder) and not self.has_ids_of(folder):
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
        from nanospark.common.byte_level_bpe import from_tiktoken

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
    full = apply_token_settings(pipeline, settings, name) if settings.ours is None else pipeline
    if full is pipeline:
        return with_pipeline(pipeline)
    tokenizer = with_pipeline(full)
    with suppress(UserError):
        tokenizer.from_json_alone = with_pipeline(pipeline)
    return tokenizer


def model_tokenizer(name: str | Path, eos_token: str = "") -> Tokenizer:
    """The tokenizer of a model folder, a hub id, a checkpoint or a run's out_dir."""
    return load_tokenizer(model_file(find_model(name, TOKENIZER_FILES), "tokenizer.json").parent, eos_token)


def named_tokenizer(cfg: Any) -> Tokenizer | None:
    """The tokenizer that a Config names, through init_from or the tokenizer key."""
    if cfg.init_from:
        return model_tokenizer(cfg.init_from, cfg.eos_token)
    return load_tokenizer(cfg.tokenizer, cfg.eos_token) if cfg.tokenizer else None


def tokenizer_in(folder: Path, eos_token: str) -> Tokenizer | None:
    return load_tokenizer(folder, eos_token) if (folder / "tokenizer.json").exists() else None


def save_tokenizer(wanted: Tokenizer, folder: Path, eos_token: str) -> Tokenizer:
    """Save the tokenizer in a data folder. If the folder has one, that must be the same, and is returned instead."""
    existing = tokenizer_in(folder, eos_token)
    if not existing:
        check_free_for_tokenizer(folder)
        wanted.save(folder)
        return wanted
    if wanted.as_read_for(existing).fingerprint != existing.fingerprint:
        raise UserError(f"{folder} already has a different tokenizer. Choose another --data_dir.")
    say(f"using the tokenizer that is already in {folder}, of {existing.vocab_size:,} tokens")
    return existing


def check_free_for_tokenizer(folder: Path) -> None:
    """A tokenizer_config.json without its tokenizer.json is another program's, and we would overwrite it."""
    settings = folder / "tokenizer_config.json"
    if settings.exists() and not (folder / "tokenizer.json").exists() and "nanospark" not in record_in(settings):
        raise not_ours(settings, "data_dir")


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(one), len(other)))
