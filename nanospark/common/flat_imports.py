"""Keep an installed nanospark from claiming names such as `model` and `config`, which a user's own files may have.

In the checkout, our files say `from model import Llama`. Anywhere else that must be `from nanospark.model import`.
A wheel's files are rewritten when it is built, and an editable install's as they are imported.
"""

import ast
import re
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]


def with_prefix(source: str, path: str) -> str:
    """The source of one of our files, with `nanospark.` before each import of a top-level file."""
    names = [file.stem for file in CHECKOUT.glob("*.py")] + ["configs"]
    ours = "|".join(names)
    source = re.sub(rf"(?m)^( *)from ({ours})\b(?=[\w.]* import )", r"\1from nanospark.\2", source)
    source = re.sub(rf"(?m)^( *)import ({ours})(?=( as \w+)? *(#|$))", r"\1from nanospark import \2", source)
    for node in ast.walk(ast.parse(source)):
        imported = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and not node.level:
            imported = [str(node.module)]
        if any(name.partition(".")[0] in names for name in imported):
            raise ImportError(f"{path} has `{ast.unparse(node)}`. Write it as `from ... import`, on its own line.")
    return source


class PrefixingLoader(SourceFileLoader):
    def get_code(self, name: str) -> Any:  # this bypasses __pycache__, which holds the checkout's own bytecode
        return compile(with_prefix(str(self.get_source(name)), self.path), self.path, "exec")


class PrefixingFinder:
    """For sys.meta_path."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("nanospark.") else None
        if spec and spec.origin:
            spec.loader = PrefixingLoader(name, spec.origin)
        return spec
