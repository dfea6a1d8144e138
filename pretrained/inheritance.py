"""What an adapted model keeps of its base beside weights and tokenizer: how it stops, pads and samples."""

from pathlib import Path
from typing import Any

from common.model_folder import find_model
from common.storage import read_json, write_json
from common.token_settings import GENERATION, TEMPLATES, as_list  # noqa: F401
from tokenizer import TOKENIZER_FILES, load_tokenizer

KEPT = {"config.json": ("bos_token_id", "eos_token_id", "pad_token_id")}
OUTDATED = ("transformers_version", "_from_model_config")  # of the generation config


class Inheritance:
    """Read at the start, so that the end of a long run does not depend on the base."""

    def __init__(self, name: str, eos_token: str = "") -> None:
        base = find_model(name, TOKENIZER_FILES)
        n_tokens = load_tokenizer(base, eos_token).vocab_size
        self.settings: dict[str, dict[str, Any]] = {}
        for file in (base / name for name in (*KEPT, GENERATION) if (base / name).is_file()):
            stored = {key: value for key, value in read_json(file).items() if value is not None and key not in OUTDATED}
            self.settings[file.name] = {key: stored[key] for key in KEPT.get(file.name, stored) if key in stored}
        # The rest of that list is the base's padding, whose rows new tokens may have taken.
        banned = as_list(self.settings.get(GENERATION, {}).pop("suppress_tokens", []))
        self.banned = [token_id for token_id in banned if token_id in range(n_tokens)]

    def pass_on(self, folder: Path) -> None:
        for name, inherited in self.settings.items():
            own = read_json(folder / name)
            if name == GENERATION and self.banned:
                own["suppress_tokens"] = self.banned + own.get("suppress_tokens", [])
            # It stops where the base did, and at the EOS that it was trained with. Its BOS is the one that it saw.
            stops = list(dict.fromkeys(as_list(inherited.get("eos_token_id", [])) + as_list(own["eos_token_id"])))
            settled = {"eos_token_id": stops if len(stops) > 1 else stops[0]}
            settled |= {} if own["bos_token_id"] is None else {"bos_token_id": own["bos_token_id"]}
            write_json(folder / name, own | inherited | settled)
