"""The one table of moved names, and the import hook that keeps them working.

Importing any of our files or folders starts the hook. So does the .pth file that `make` puts into .venv, which runs
this file before the checkout is on sys.path: that is why it imports nothing of ours.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

PREFIX = __name__.rpartition("common.moved")[0]  # "nanospark." once installed
# Modules that went into a folder under their own name.
FOLDERS = {
    "training": "assemble budget checkpoint feed metrics model_card router_watch run_folder summary trackers validate",
    "generate": "one_token",
    "scoring": "likelihood tasks",
    "denoise": "encoder seq2seq token_losses",
    "pretrained": "gguf_model gguf_tokenizer hf_config inheritance lora_folders moe_weights new_rows run_shape",
    "tokens": "adopt bin_writer bpe_extension data_folder engines synthetic vocabulary windows",
    "corpus": "byte_level records tokenizer_training",
    "runtime": "attention grouped hardware loss step_profile weights",
    "common": "cli errors hub model_folder prefetch settings shape shuffle storage",
}
# An old module, and where its names are now; or `module.name`, and the `module:name` of one that went elsewhere.
MOVED = {name: f"{folder}.{name}" for folder, names in FOLDERS.items() for name in names.split()} | {
    "cadence": "training.interruptions",
    "corpus": "corpus.sources",
    "denoise": "denoise.corruptions",
    "denoiser_folders": "denoise.folders",
    "denoising_batches": "denoise.batches",
    "denoising_objectives": "denoise.objectives",
    "generate": "generate.decoding",
    "objectives": "model",
    "pretrained": "pretrained.models",
    "runtime": "runtime.ranks",
    "samplers": "generate.gaps",
    "scoring": "scoring.figures",
    "assemble.LAUNCH_BOUND_ELEMENTS": "runtime.compiler:LAUNCH_BOUND_ELEMENTS",
    "assemble.compile_in_place": "train:compile_in_place",
    "assemble.replicate": "train:wrap_in_ddp",
    "attention.attention": "model:attention",
    "cadence.Cadence": "training.interruptions:Interruptions",
    "denoise.Dice": "denoise.corruptions:SampleRNG",
    "denoiser_folders.objective_of": "pretrained.hf_config:objective_of",
    "loss.ChunkedLoss": "lora:CorrectedLoss",
    "optim.lr_factor": "train:lr_factor",
    "samplers.open_sampler": "generate:open_sampler",
    "windows.PassageWindows": "tokens.passages:PassageWindows",
    "windows.Passages": "tokens.passages:Passages",
    "windows.VALIDATION_SEED": "tokens.passages:VALIDATION_SEED",
}
# Names that the product no longer needs as they were. released.py has a thin wrapper for each.
WRAPPED = {
    "assemble": "compiler_works gradient_sync",
    "bench": "BENCH_KEYS measure",
    "cadence": "Due",
    "denoise": "choose_among choose_groups choose_spans choose_suffix choose_tokens disguise infill ngram_starts "
    "noise_budget permute_sentences place_spans random_cut swap_segments",
    "denoising_batches": "masked",
    "hub": "quiet_hub_retries",
    "lora": "corrections",
    "loss": "HeadLoss",
    "prepare": "warn_of_unknown_tokens",
    "runtime": "Runtime",
    "trackers": "Trackers",
}
MOVED |= {f"{old}.{name}": f"common.released:{name}" for old, names in WRAPPED.items() for name in names.split()}


def locate(module: str, name: str) -> tuple[ModuleType, str]:
    """The module that holds an old module's `name` today, and its name there."""
    old = module.removeprefix(PREFIX)
    if name.startswith("__") or not (place := MOVED.get(f"{old}.{name}") or MOVED.get(old)):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, new_name = place.partition(":")
    return importlib.import_module(PREFIX + home), new_name or name


class OldModule(ModuleType):
    """Reads, and also sets, each name where it is now, so that patching an old module still changes what runs."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [known for known in dir(self) if not known.startswith("_")]
        return getattr(*locate(self.__name__, name))

    def __dir__(self) -> list[str]:
        old = self.__name__.removeprefix(PREFIX)
        at_home = dir(importlib.import_module(PREFIX + MOVED[old])) if old in MOVED else []
        elsewhere = [key.partition(".")[2] for key in MOVED if key.startswith(f"{old}.")]
        return sorted({*vars(self), *(name for name in at_home if not name.startswith("__")), *elsewhere})

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__name__.removeprefix(PREFIX)
        is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}"
        is_own = is_submodule or name.startswith("__") or name in vars(self)
        if is_own or not (old in MOVED or f"{old}.{name}" in MOVED):
            super().__setattr__(name, value)
        else:
            home, new_name = locate(self.__name__, name)
            vars(self).setdefault("__replaced__", {}).setdefault(name, []).append(getattr(home, new_name, None))
            setattr(home, new_name, value)

    def __delattr__(self, name: str) -> None:
        """mock and pytest undo a patch by deleting the name, since they did not find it in this module's own dict."""
        if replaced := vars(self).get("__replaced__", {}).get(name):
            setattr(*locate(self.__name__, name), replaced.pop())
        else:
            super().__delattr__(name)


def keep_old_names(module: str) -> None:
    """For a module that still exists, or a folder that has an old module's name."""
    if module in sys.modules and module != "__main__":
        sys.modules[module].__class__ = OldModule


class ReleasedMethod:
    """In a class, a method that the product no longer needs. Its body is in released.py."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(importlib.import_module(f"{PREFIX}common.released"), self.name).__get__(instance, owner)


class OldNames:
    """Finds and loads the modules that have moved, but only where no other module has that name."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        old = name.removeprefix(PREFIX)
        if not name.startswith(PREFIX) or "." in old or old not in MOVED:
            return None
        others = (finder for finder in sys.meta_path if type(finder).__name__ != "OldNames")
        if found := next(filter(None, (finder.find_spec(name, path) for finder in others)), None):
            # A mere folder of data, such as tasks/ or weights/, never came before a module.
            folders = found.submodule_search_locations or []
            if found.origin or any(next(Path(folder).glob("*.py"), None) for folder in folders):
                return None
        common = PathFinder.find_spec("common", path)
        if not (common and common.origin and Path(common.origin).with_name("moved.py").exists()):
            return None  # nanospark is not on this script's path
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


sys.meta_path.insert(0, OldNames())
