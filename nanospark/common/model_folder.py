"""Find the folder that a MODEL argument refers to, list a run's checkpoints, and verify their checksums."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanospark.common.errors import UserError, first_line, say, say_once
from nanospark.common.hub import could_be_hub_id, local_or_hub_folder
from nanospark.common.storage import (
    FORMAT_VERSIONS,
    check_version,
    checksum,
    expand,
    is_our_model,
    quick_digest,
    read_json,
    record_in,
    write_json,
)

WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
TRAINED = "trained.safetensors"  # a checkpoint's trainable tensors, where they differ from its model files
LORA_RECORD = "lora.json"
SPLIT_FILE, MAX_SPLITS = "split.json", 16  # see text_readers/splitter.py
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # peft's files
OWN_FILES: tuple[str, ...] = ("*.safetensors", "*config.json", "*token*.json", "*.index.json", "*.jinja")
OWN_FILES += ("additional_chat_templates/*", SPLIT_FILE)
PATH_KEYS = {"corpus", "val_corpus", "keep_corpus", "second_corpus", "tokenizer", "data_dir", "out_dir"}
PATH_KEYS |= {"init_from", "branch_from", "base", "eval_tasks"}


def find_model(name: str | Path, files: list[str]) -> Path:
    """`name` is a model folder, an adapter, a checkpoint, a run's out_dir, RUN/best, or a hub id with these `files`."""
    path = expand(name)
    if path.name == "best" and not path.exists() and checkpoints_in(path.parent):
        best = best_checkpoint(path.parent)
        if not best or not read_checkpoint_state(best):
            raise UserError(f"{path.parent} has no best checkpoint, because none is both intact and evaluated.")
        return self_contained(best)
    folder = local_or_hub_folder(str(name), "model", ["config.json", ADAPTER_CONFIG, ADAPTER_WEIGHTS, *files])
    if is_adapter(folder) and (folder / "config.json").is_file():  # on the hub, it may also have the merged weights
        folder = local_or_hub_folder(str(name), "model", WEIGHT_FILES)
    if is_adapter(folder):
        final = folder.resolve().parent / "final"
        if folder.resolve().name == "adapter" and (final / "run.json").is_file():
            return find_model(final, files)  # the same model, with the adapter merged in
        adapter_base(self_contained(folder), files)
        return folder
    if (folder / "config.json").is_file():
        return self_contained(folder)
    if (folder / "final/config.json").is_file():
        later = checkpoints_after_final(folder)
        if later:
            say_once(f"using the finished model {folder / 'final'}, and not the later checkpoint {later[0]}")
        return self_contained(folder / "final")
    for checkpoint in checkpoints_in(folder):
        if read_checkpoint_state(checkpoint):
            return self_contained(checkpoint)
    raise UserError(f"{name} holds no model: it has no config.json, no final/ and no intact checkpoint.")


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not any(folder.glob(WEIGHT_FILES[0]))


def adapter_base(adapter: Path, files: list[str]) -> Path:
    if not (adapter / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{adapter} has no {ADAPTER_WEIGHTS}. Save the adapter again with save_pretrained.")
    settings = read_json(adapter / ADAPTER_CONFIG)
    name = str(settings.get("base_model_name_or_path") or "")
    if name.endswith("adapter/base") and (adapter / "base").is_dir():  # ours may include its base, and move with it
        name = str(adapter / "base")
    try:
        base = local_or_hub_folder(name or "./?", "model", ["config.json", *files], settings.get("revision"))
        if is_adapter(base) or not (base / "config.json").is_file():
            raise UserError(f"{name} is not a whole model.")
    except UserError as error:
        remedy = f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        raise UserError(f"{adapter} is an adapter for {name!r}, which does not open. {remedy}\n{error}") from None
    return self_contained(base)


def model_file(folder: Path, name: str) -> Path:
    """A file of a model folder. An adapter uses its base's config, and any other file that it lacks."""
    is_borrowed = is_adapter(folder) and (name == "config.json" or not (folder / name).exists())
    return (adapter_base(folder, []) if is_borrowed else folder) / name


def self_contained(folder: Path) -> Path:
    for pattern in OWN_FILES:
        for file in folder.glob(pattern):
            check_inside(folder, file)
    return folder


def check_inside(folder: Path, file: Path) -> None:
    """Refuse links and paths that leave the folder, or a downloaded model could make us republish private files."""
    roots = [folder.resolve()]
    snapshots = [up for up in roots[0].parents if up.name == "snapshots" and up.parent.name.startswith("models--")]
    if snapshots:
        roots += [snapshots[0].parent / "blobs", snapshots[0].parent.parent / "blobs"]  # the hub cache links to these
    real = Path(os.path.realpath(file))
    if not any(real.is_relative_to(root) for root in roots):
        raise UserError(f"{file} leads outside the model's folder, to {real}. If you trust that file, copy it in.")


def needs_merging(folder: Path) -> bool:
    """Whether the folder holds only LoRA's tensors, and points to a base for the rest."""
    return is_adapter(folder) or (folder / LORA_RECORD).is_file()


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = folder / WEIGHT_FILES[1]
    if not index.is_file():
        raise UserError(f"{folder} has no model.safetensors. Save the model again with save_pretrained.")
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) and "\0" not in name for name in names.values()):
        raise UserError(f"{index} has no weight_map from tensors to files.")
    files = [folder / name for name in sorted(set(names.values()))]
    for file in files:
        check_inside(folder, file)
        if not file.is_file():
            raise UserError(f"{index} names {file.name}, which is not there. Copy or download the model again.")
    return files


def checkpoints_after_final(out_dir: Path) -> list[Path]:
    """A finished run that is being extended keeps its old final/ until it finishes again."""
    record = out_dir / "final/run.json"
    if not checkpoints_in(out_dir) or not record.is_file():
        return []
    last = checkpoint_path(out_dir, read_json(record)["progress"]["step"])
    return [path for path in checkpoints_in(out_dir) if path > last]


def is_unfinished(out_dir: Path) -> bool:
    """Whether the folder holds a run that has saved some work, and has more to do."""
    return bool(checkpoints_after_final(out_dir) if (out_dir / "final").exists() else checkpoints_in(out_dir))


def splits_of(model: str | Path) -> list[dict[str, Any]] | None:
    """How each text that we trained the model on was split, newest first. None if that was not recorded."""
    folder = find_model(model, [SPLIT_FILE])
    file = model_file(folder, SPLIT_FILE)
    record = record_in(file)
    if "splits" not in record:
        return None if is_our_model(file.parent) else []
    check_version(record, "model folder", file)
    return list(record["splits"])


def write_splits(folder: Path, splits: list[dict[str, Any]] | None) -> None:
    if splits is not None:
        record = {"format_version": FORMAT_VERSIONS["model folder"], "splits": splits[:MAX_SPLITS]}
        write_json(folder / SPLIT_FILE, record)


def newest_model(name: str | Path) -> str | Path:
    """The model in a local folder, which for a run that is being extended is its newest intact checkpoint.

    Call this once and pass the result on, since finding an intact checkpoint reads all of it. A hub id stays as it is.
    init_from does not call this: old checkpoints get deleted, and a LoRA run needs its base to stay the same.
    """
    folder = expand(name)
    if not folder.is_dir():
        return name
    return next(filter(read_checkpoint_state, checkpoints_after_final(folder)), None) or find_model(name, [])


def is_hub_id(name: str) -> bool:
    return "/" in name and could_be_hub_id(name) and not Path(name).exists()


def public_name(value: Any) -> Any:
    """A local path's last part, also within a list or a {path: weight}. Hub ids and hub data sets stay as they are."""
    if isinstance(value, dict):  # as pairs, since two folders can have the same last part
        return [[public_name(path), weight] for path, weight in value.items()]
    if not isinstance(value, str):
        return list(map(public_name, value)) if isinstance(value, list | tuple) else value
    return value if is_hub_id(re.split("[:@]", value.removeprefix("hf:"))[0]) else Path(value).name or value


def without_local_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """For the files that people upload."""
    return {key: public_name(value) if key in PATH_KEYS else value for key, value in settings.items()}


def weights_digest(folder: Path) -> str:
    """Identifies a model by its weights, so that we recognise it after it has moved."""
    if is_adapter(folder):
        own = [quick_digest(folder / name).hex() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        return hashlib.sha256(repr([weights_digest(adapter_base(folder, WEIGHT_FILES)), own]).encode()).hexdigest()[:16]
    files = sorted([*folder.glob(WEIGHT_FILES[0]), *folder.glob(TRAINED)])
    return hashlib.sha256(b"".join(map(quick_digest, files))).hexdigest()[:16]


def find_lora_base(checkpoint: Path) -> Path:
    record = read_json(checkpoint / LORA_RECORD)
    relative, named = record["base"]
    for place in (checkpoint / relative, named):
        with suppress(UserError):
            base = find_model(place, WEIGHT_FILES)
            if weights_digest(base) == record["base_digest"]:
                return base
    raise UserError(f"{checkpoint} holds only adapters for {named}, which has moved or changed. Put that model back.")


def checkpoint_path(out_dir: Path, step: int) -> Path:
    return out_dir / "checkpoints" / f"step_{step:08d}"


def checkpoints_in(out_dir: Path) -> list[Path]:
    """Newest first."""
    return sorted(out_dir.glob("checkpoints/step_" + "[0-9]" * 8), reverse=True)


def best_checkpoint(out_dir: Path) -> Path | None:
    """The checkpoint with the lowest validation loss."""
    losses = {}
    for path in checkpoints_in(out_dir):
        with suppress(UserError, OSError, KeyError, TypeError):  # a damaged one is not the best
            loss = read_json(path / "state.json")["progress"]["val_loss"]
            if loss is not None:
                losses[path] = loss
    return min(losses, key=losses.__getitem__, default=None)


def read_checkpoint_state(checkpoint: Path) -> dict[str, Any] | None:
    """The checkpoint's state.json. If a file is missing or fails its checksum, warn and return None."""
    state: dict[str, Any] = {}
    try:
        state = read_json(checkpoint / "state.json")
        changed = [name for name, crc in state["crc32"].items() if checksum(checkpoint / name) != crc]
        damage = changed and f"{changed[0]} does not match its checksum"
    except (UserError, FileNotFoundError, KeyError) as error:
        damage = first_line(error)
    check_version(state, "checkpoint", checkpoint)  # a newer format is an error, and does not count as damage
    if damage:
        say(f"warning: skipping the damaged checkpoint {checkpoint}: {damage}")
    return None if damage else state
