"""Where this nanospark lies, and which one it is."""

import functools
import subprocess
from contextlib import suppress
from pathlib import Path

VERSION = "0.1.0"
ROOT = Path(__file__).resolve().parent.parent


@functools.cache
def commit() -> str:
    """With `-dirty` after it in a checkout that has changes. A wheel or a git archive has it in commit.txt."""
    if not (stamp := (ROOT / "common/commit.txt").read_text().strip()).startswith("$Format"):
        return stamp
    if (ROOT / ".git").exists():  # or git would answer for whatever repository lies around this folder
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    return "unknown"


def describe_version() -> str:
    return f"nanospark {VERSION}, commit {commit()}"
