"""Build the wheel. It rewrites the checkout's flat imports to start with `nanospark.`, its only top-level name."""

import re
import runpy
from pathlib import Path

from setuptools.command.build_py import build_py

INIT = '''"""From raw text to a trained language model. `load(MODEL)` returns a model and its tokenizer."""

from nanospark.common.cli import VERSION as __version__


def __getattr__(name):  # import lazily, so that the command's --help does not wait for torch
    if name not in ("load", "complete"):
        raise AttributeError(f"module 'nanospark' has no attribute {name!r}")
    from nanospark import generate

    return getattr(generate, name)
'''


class BuildWithPrefix(build_py):
    def run(self) -> None:
        self.force = True  # copy every file again, since an earlier build rewrote its imports
        super().run()
        if self.editable_mode:  # an editable install provides only the command
            return
        built = Path(self.build_lib) / "nanospark"
        files = {Path(name) for name in self.get_outputs(include_bytecode=False)}
        for stale in set(built.rglob("*.py")) - files:  # left by an earlier build
            stale.unlink()
        ours = "|".join(path.stem for path in built.iterdir())
        for file in built.rglob("*.py"):
            text = re.sub(
                rf"(?m)^( *)from ({ours})\b(?=[\w.]* import )", r"\1from nanospark.\2", file.read_text("utf-8")
            )
            file.write_text(re.sub(rf"(?m)^( *)import ({ours})$", r"\1from nanospark import \2", text), "utf-8")
        (built / "__init__.py").write_text(INIT)
        (built / "common/commit.txt").write_text(runpy.run_path("common/cli.py")["commit"]())
