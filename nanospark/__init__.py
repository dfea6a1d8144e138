"""From raw text to a trained language model: `from nanospark import complete, load, train`."""

import importlib
from typing import Any

from nanospark.common.cli import VERSION as __version__  # noqa: F401
from nanospark.common.flat_imports import find_top_level_files

PREFIX = find_top_level_files(__path__)


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that --help does not wait for torch."""
    if name == "train":
        return importlib.import_module(f"{PREFIX}train")
    if name in ("load", "complete"):
        return getattr(importlib.import_module(f"{PREFIX}generate"), name)
    raise AttributeError(f"module 'nanospark' has no attribute {name!r}")
