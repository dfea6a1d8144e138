"""From raw text to a trained language model: `from nanospark import complete, load, train`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from nanospark.common.cli import PACKAGE, ROOT
from nanospark.common.cli import VERSION as __version__  # noqa: F401

# In the checkout, train.py is the module `train`. Installed, it is `nanospark.train`: see common/flat_imports.py.
IS_WHEEL = ROOT == PACKAGE
IN_CHECKOUT = not IS_WHEEL and ROOT in (Path(entry).resolve() for entry in sys.path)
if not IS_WHEEL:
    __path__.append(str(ROOT))
if not (IS_WHEEL or IN_CHECKOUT):  # an editable install
    from nanospark.common.flat_imports import PrefixingFinder

    sys.meta_path.insert(0, PrefixingFinder())


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that --help does not wait for torch."""
    prefix = "" if IN_CHECKOUT else "nanospark."
    if name == "train":
        return importlib.import_module(f"{prefix}train")
    if name in ("load", "complete"):
        return getattr(importlib.import_module(f"{prefix}generate"), name)
    raise AttributeError(f"module 'nanospark' has no attribute {name!r}")
