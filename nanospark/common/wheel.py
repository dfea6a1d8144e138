"""Build the wheel, in which the top-level files and configs/ lie inside the package. flat_imports.py says why."""

import runpy
import shutil
from pathlib import Path

from setuptools.command.build_py import build_py

TOP_LEVEL = [*Path().glob("*.py"), *Path("configs").glob("*.py")]


class BuildWithPrefix(build_py):
    def get_source_files(self) -> list[str]:
        return [*super().get_source_files(), *map(str, TOP_LEVEL)]

    def run(self) -> None:
        if self.editable_mode:
            return super().run()
        built = Path(self.build_lib) / "nanospark"
        shutil.rmtree(built, ignore_errors=True)  # an earlier build may have files that are gone
        super().run()
        (built / "configs").mkdir()
        for file in TOP_LEVEL:
            shutil.copyfile(file, built / file)

        # The build can't import the package, so we run these two files.
        with_prefix = runpy.run_path("nanospark/common/flat_imports.py")["with_prefix"]
        commit = runpy.run_path("nanospark/common/cli.py")["commit"]
        for file in built.rglob("*.py"):
            file.write_text(with_prefix(file.read_text("utf-8"), str(file.relative_to(built))), "utf-8")
        (built / "common/commit.txt").write_text(commit())
