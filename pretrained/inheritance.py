"""What an adapted model keeps of its base beside weights and tokens: how it stops, pads, samples and chats."""

from pathlib import Path
from typing import Any

from common.model_folder import find_model
from common.storage import read_json, write_json
from tokenizer import TOKENIZER_FILES

GENERATION, TEMPLATES = "generation_config.json", "additional_chat_templates"
KEPT = {
    "config.json": ("bos_token_id", "eos_token_id", "pad_token_id"),
    "tokenizer_config.json": ("padding_side", "truncation_side", "additional_special_tokens", "extra_special_tokens"),
}
OUTDATED = ("suppress_tokens", "transformers_version", "_from_model_config")  # of the generation config


def as_list(ids: Any) -> list[int]:
    return ids if isinstance(ids, list) else [ids]


class Inheritance:
    """Read at the start, so that the end of a long run does not depend on the base."""

    def __init__(self, name: str) -> None:
        base = find_model(name, [*TOKENIZER_FILES, GENERATION, f"{TEMPLATES}/*"])
        self.templates = {file.name: file.read_bytes() for file in base.glob(f"{TEMPLATES}/*.jinja")}
        self.settings: dict[str, dict[str, Any]] = {}
        for file in (base / name for name in (*KEPT, GENERATION) if (base / name).is_file()):
            stored = {key: value for key, value in read_json(file).items() if value is not None and key not in OUTDATED}
            self.settings[file.name] = {key: stored[key] for key in KEPT.get(file.name, stored) if key in stored}

    def pass_on(self, folder: Path) -> None:
        for name, inherited in self.settings.items():
            own = read_json(folder / name)
            if "eos_token_id" in inherited:  # it stops where the base did, and at the EOS that it was trained with
                stops = list(dict.fromkeys([*as_list(inherited["eos_token_id"]), own["eos_token_id"]]))
                inherited = inherited | {"eos_token_id": stops if len(stops) > 1 else stops[0]}
            write_json(folder / name, own | inherited)
        if self.templates:  # transformers reads these files instead of tokenizer_config.json, so the default joins them
            (folder / TEMPLATES).mkdir()
            for name, content in self.templates.items():
                (folder / TEMPLATES / name).write_bytes(content)
            if isinstance(default := read_json(folder / "tokenizer_config.json").get("chat_template"), str):
                (folder / "chat_template.jinja").write_bytes(default.encode())
