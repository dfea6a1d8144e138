"""All that a model's files say about its tokens beside tokenizer.json: which it adds, names, lists and stops at.

transformers and llama.cpp each read a part of these files. Here, whatever any of them asks for counts.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.errors import UserError, first_line
from common.storage import check_version, read_json

GENERATION, TEMPLATES = "generation_config.json", "additional_chat_templates"
SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
OTHER_FILES = ("config.json", GENERATION, "added_tokens.json", "chat_template.json")
LISTS = ("additional_special_tokens", "extra_special_tokens")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass
class TokenSettings:
    named: dict[str, str] = field(default_factory=dict)  # a token for each role, such as pad_token
    listed: list[str] = field(default_factory=list)  # further control tokens
    added: dict[int, dict[str, Any]] = field(default_factory=dict)  # by id: the content, and any TOKEN_FLAGS
    role_ids: dict[str, int] = field(default_factory=dict)  # what config.json gives for BOS, EOS and padding
    stop_ids: list[int] = field(default_factory=list)
    # Those of config.json beside a generation config's. They may be a class's default, so only control tokens count.
    other_stop_ids: list[int] = field(default_factory=list)
    adds_bos: bool | None = None
    is_causal: bool = False  # it lies beside a model that continues text
    chat_template: Any = None  # a text, or a list of names and templates
    passed_on: dict[str, Any] = field(default_factory=dict)  # keys that mean something only to transformers
    ours: dict[str, Any] | None = None  # if nanospark wrote it


def read_token_settings(folder: Path) -> TokenSettings:
    files = {name: read_json(folder / name) for name in (*SETTINGS_FILES, *OTHER_FILES) if (folder / name).is_file()}
    try:
        return interpreted(folder, *(files.get(name, {}) for name in (*SETTINGS_FILES, *OTHER_FILES)))
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise UserError(f"what the files in {folder} say about its tokens is malformed: {first_line(error)}") from None


def interpreted(folder: Path, *files: dict[str, Any]) -> TokenSettings:
    token_map, settings, model, generation, old_added, old_template = files
    settings = token_map | {key: value for key, value in settings.items() if value is not None}
    check_version(ours := settings.get("nanospark", {}), "tokenizer", folder / "tokenizer.json")
    found = TokenSettings(ours=ours if "nanospark" in settings else None, adds_bos=settings.get("add_bos_token"))
    is_role = lambda key, value: key.endswith("_token") and value and not isinstance(value, bool)  # noqa: E731
    found.named = {key: content_of(value) for key, value in settings.items() if is_role(key, value)}
    for source in (token_map, settings):
        for tokens in filter(None, map(source.get, LISTS)):
            if isinstance(tokens, dict):  # these have names of their own
                found.named |= {role: content_of(token) for role, token in tokens.items()}
            else:
                found.listed += [text for text in map(content_of, tokens) if text not in found.listed]
    found.added = {int(token_id): {"content": token} for token, token_id in old_added.items()}
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        found.added[int(token_id)] = {"content": content_of(token)} | {
            f: bool(token[f]) for f in TOKEN_FLAGS if f in token
        }
    for role in ("bos_token", "eos_token", "pad_token"):
        ids_of(generation, f"{role}_id")
        found.role_ids |= {role: ids[0]} if (ids := ids_of(model, f"{role}_id")) else {}
    found.other_stop_ids = ids_of(model, "eos_token_id")
    found.stop_ids = ids_of(generation, "eos_token_id") or found.other_stop_ids or ours.get("stop_ids", [])
    found.is_causal = "ForCausalLM" in str(model.get("architectures"))
    found.chat_template = templates_in(folder, settings.get("chat_template") or old_template.get("chat_template"))
    found.passed_on = {key: settings[key] for key in ("padding_side", "truncation_side") if key in settings}
    return found


def content_of(token: Any) -> str:
    if not isinstance(content := token.get("content") if isinstance(token, dict) else token, str):
        raise TypeError(f"{token!r:.60} is no token")
    return content


def as_list(ids: Any) -> list[int]:
    return ids if isinstance(ids, list) else [ids]


def ids_of(config: dict[str, Any], key: str) -> list[int]:
    ids = [] if config.get(key) is None else as_list(config[key])
    if not all(type(token_id) is int for token_id in ids):
        raise TypeError(f"{key} must be an id or a list of ids, not {config[key]!r:.60}")
    return ids


def templates_in(folder: Path, in_settings: Any) -> Any:
    """A file of its own overrules a template of the same name in tokenizer_config.json."""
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
