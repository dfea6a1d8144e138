"""Read what a Hugging Face model's files say about its tokens.

A model folder describes its tokens in several files, of which transformers and llama.cpp each read only some.
`read_token_settings` reads them all, and `apply_token_settings` writes what they say into the tokenizer itself.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from nanospark.common.errors import UserError, first_line, say_once
from nanospark.common.model_folder import model_file
from nanospark.common.storage import check_version, read_json

GENERATION, TEMPLATES = "generation_config.json", "additional_chat_templates"
SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
OTHER_FILES = ("config.json", GENERATION, "added_tokens.json", "chat_template.json")
LISTS = ("additional_special_tokens", "extra_special_tokens")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass
class TokenSettings:
    named: dict[str, str] = field(default_factory=dict)  # a token for each role, such as pad_token
    listed: list[str] = field(default_factory=list)  # additional special tokens
    added: dict[int, dict[str, Any]] = field(default_factory=dict)  # by id: the content, and any TOKEN_FLAGS
    role_ids: dict[str, int] = field(default_factory=dict)  # what config.json gives for BOS, EOS and padding
    stop_ids: list[int] = field(default_factory=list)
    # The EOS ids in config.json. They may be just a class's default, so they count only if they are special tokens.
    other_stop_ids: list[int] = field(default_factory=list)
    adds_bos: bool | None = None
    is_causal: bool = False  # the folder holds a causal language model
    chat_template: Any = None  # one template, or a list of named templates
    passed_on: dict[str, Any] = field(default_factory=dict)  # keys that we only copy, for transformers
    ours: dict[str, Any] | None = None  # the "nanospark" entry, if we wrote the files


def read_token_settings(folder: Path) -> TokenSettings:
    paths = {name: folder / name for name in (*SETTINGS_FILES, *OTHER_FILES)}
    with suppress(UserError):  # an adapter's tokenizer is of use even without its base
        paths |= {name: model_file(folder, name) for name in ("config.json", GENERATION)}
    files = [read_json(path) if path.is_file() else {} for path in paths.values()]
    try:
        return parse_token_settings(folder, *files)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise UserError(f"the tokenizer settings in {folder} are malformed: {first_line(error)}") from None


def parse_token_settings(folder: Path, *files: dict[str, Any]) -> TokenSettings:
    token_map, settings, model, generation, old_added, old_template = files
    settings = token_map | {key: value for key, value in settings.items() if value is not None}
    ours = settings.get("nanospark", {})
    check_version(ours, "tokenizer", folder / "tokenizer.json")
    found = TokenSettings(ours=ours if "nanospark" in settings else None, adds_bos=settings.get("add_bos_token"))
    is_role = lambda key, value: key.endswith("_token") and value and not isinstance(value, bool)  # noqa: E731
    found.named = {key: content_of(value) for key, value in settings.items() if is_role(key, value)}
    for source in (token_map, settings):
        for tokens in filter(None, map(source.get, LISTS)):
            if isinstance(tokens, dict):  # {role: token}
                found.named |= {role: content_of(token) for role, token in tokens.items()}
            else:
                found.listed += [text for text in map(content_of, tokens) if text not in found.listed]
    found.added = {int(token_id): {"content": token} for token, token_id in old_added.items()}
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        found.added[int(token_id)] = {"content": content_of(token)} | {
            f: bool(token[f]) for f in TOKEN_FLAGS if f in token
        }
    for role in ("bos_token", "eos_token", "pad_token"):
        ids_of(generation, f"{role}_id")  # only to check the type
        ids = ids_of(model, f"{role}_id")
        if ids:
            found.role_ids[role] = ids[0]
    found.other_stop_ids = ids_of(model, "eos_token_id")
    found.stop_ids = ids_of(generation, "eos_token_id") or found.other_stop_ids or ours.get("stop_ids", [])
    found.is_causal = "ForCausalLM" in str(model.get("architectures"))
    found.chat_template = templates_in(folder, settings.get("chat_template") or old_template.get("chat_template"))
    found.passed_on = {key: settings[key] for key in ("padding_side", "truncation_side") if key in settings}
    return found


def content_of(token: Any) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    if not isinstance(content, str):
        raise TypeError(f"{token!r:.60} is not a token")
    return content


def as_list(ids: Any) -> list[int]:
    return ids if isinstance(ids, list) else [ids]


def ids_of(config: dict[str, Any], key: str) -> list[int]:
    ids = [] if config.get(key) is None else as_list(config[key])
    if not all(type(token_id) is int for token_id in ids):
        raise TypeError(f"{key} must be an id or a list of ids, not {config[key]!r:.60}")
    return ids


def templates_in(folder: Path, in_settings: Any) -> Any:
    """The folder's chat templates. A .jinja file overrides the template of the same name in tokenizer_config.json."""
    by_name = named_templates(in_settings)
    files = {file.stem: file for file in sorted(folder.glob(f"{TEMPLATES}/*.jinja"))}
    for name, file in ({"default": folder / "chat_template.jinja"} | files).items():
        by_name |= {name: file.read_text(encoding="utf-8-sig")} if file.is_file() else {}
    if not all(isinstance(template, str) for template in by_name.values()):
        raise TypeError("a chat_template must be text")
    if by_name.keys() <= {"default"}:
        return by_name.get("default")
    return [{"name": name, "template": template} for name, template in by_name.items()]


def named_templates(template: Any) -> dict[str, str]:
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return dict(template) if isinstance(template, dict) else {"default": template} if template else {}


def apply_token_settings(pipeline: Tokenizer, settings: TokenSettings, source: object) -> Tokenizer:
    """Add the tokens that transformers would add on loading, and the BOS. Return `pipeline` if nothing changes."""
    spec, vocab = json.loads(pipeline.to_str()), pipeline.get_vocab()
    before = json.dumps(spec)
    added = {token["content"]: token for token in spec["added_tokens"]}

    def add(content: str, token_id: int, special: bool) -> None:
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
        vocab[content], added[content] = token_id, {"id": token_id, "content": content, **flags}

    # A pad token may be ordinary text, such as "!". It becomes special only if it is an added token, or new.
    controls = [*settings.named.values(), *settings.listed]
    for token_id, token in sorted(settings.added.items()):
        content = token["content"]
        if content not in vocab:
            if token_id != max(vocab.values()) + 1:
                raise UserError(
                    f"the files of {source} add {content!r} as id {token_id}, which is not the next free one."
                )
            add(content, token_id, token.get("special", content in controls))
        elif vocab[content] != token_id and content in added:
            say_once(f"warning: the files of {source} give {content!r} two ids. Using the one in tokenizer.json.")
        elif content not in added and token.get("special"):
            add(content, vocab[content], True)
        if content in added:
            added[content] |= token | {"special": token.get("special", False) or added[content]["special"]}
    for content in controls:
        if content in added:
            added[content]["special"] = True
        elif content not in vocab and content != settings.named.get("eos_token"):  # a new EOS would have no embedding
            add(content, max(vocab.values()) + 1, True)
    spec["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    renumber(spec["post_processor"], vocab, source)
    if json.dumps(spec) != before:
        pipeline = Tokenizer.from_str(json.dumps(spec))
    return apply_bos_setting(pipeline, settings, source)


def renumber(processor: dict[str, Any] | None, vocab: dict[str, int], source: object) -> None:
    """Look up the post-processor's ids by token name. After train_new_from_iterator they can be the old tokenizer's."""

    def id_of(token: str) -> int:
        if token not in vocab:
            raise UserError(f"{source} puts {token!r} around each text, but has no such token.")
        return vocab[token]

    for step in (processor or {}).get("processors", [processor] if processor else []):
        for entry in step.get("special_tokens", {}).values():
            entry["ids"] = list(map(id_of, entry["tokens"]))
        step |= {role: [step[role][0], id_of(step[role][0])] for role in ("cls", "sep") if role in step}


def apply_bos_setting(pipeline: Tokenizer, settings: TokenSettings, source: object) -> Tokenizer:
    """Make the post-processor add the BOS that the settings ask for, and add nothing to the end of a prompt."""
    probe = pipeline.encode("a")
    is_added = [part is None for part in probe.sequence_ids] if 0 in probe.sequence_ids else [False]
    bos = probe.tokens[0] if is_added[0] else None
    if settings.is_causal and bos and is_added[1]:
        raise UserError(f"{source} starts each text with {probe.tokens[:2]}, and nanospark adds one BOS at most.")
    if settings.adds_bos is False and bos and not is_added[-1]:
        say_once(f"warning: {source} sets add_bos_token to false, but its tokenizer.json adds {bos}. Adding it.")
    closes_prompts = is_added[-1] and (settings.is_causal or settings.adds_bos)
    if closes_prompts:
        say_once(f"warning: {source} ends each text with {probe.tokens[-1]}. We add an EOS to documents, not prompts.")
    if settings.adds_bos and not bos:
        by_id = {token_id: token for token, token_id in pipeline.get_vocab().items()}
        bos = settings.named.get("bos_token") or by_id.get(settings.role_ids.get("bos_token", -1))
        if not bos:
            raise UserError(f"{source} sets add_bos_token, but names no bos_token.")
    elif not closes_prompts:
        return pipeline
    mark, texts = {"SpecialToken": {"id": bos, "type_id": 0}}, [{"Sequence": {"id": x, "type_id": 0}} for x in "AB"]
    template = bos and {
        "type": "TemplateProcessing",
        "single": [mark, texts[0]],
        "pair": [mark, texts[0], mark, texts[1]],
        "special_tokens": {bos: {"id": bos, "ids": [pipeline.token_to_id(bos)], "tokens": [bos]}},
    }
    return Tokenizer.from_str(json.dumps(json.loads(pipeline.to_str()) | {"post_processor": template}))
