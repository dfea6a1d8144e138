"""The installed command, and nanospark's version. `nanospark train CONFIG` runs the packaged train.py.

On several GPUs: torchrun --nproc_per_node=gpu --no-python nanospark train CONFIG
"""

import functools
import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

VERSION = "0.2.0"
PACKAGE = Path(__file__).resolve().parent.parent
ROOT = PACKAGE if (PACKAGE / "train.py").exists() else PACKAGE.parent  # a wheel has the scripts inside the package
SCRIPTS = ("tokenizer", "prepare", "train", "sample", "score", "plot", "extend", "export", "bench", "sweep")


def main() -> None:
    usage = f"usage: nanospark {{{','.join(SCRIPTS)}}} [ARGUMENTS]. Each takes --help."
    script, *arguments = sys.argv[1:] or [""]
    if script in ("-h", "--help"):
        print(usage)
    elif script == "--version":
        print(describe_version())
    elif script in SCRIPTS and not (ROOT / f"{script}.py").exists():
        sys.exit(f"error: {script}.py was deleted from this copy of nanospark.")
    elif script in SCRIPTS:
        # Run it as a file, not with -m, so that modules in the user's working directory can't shadow ours.
        os.execv(sys.executable, [sys.executable, str(ROOT / f"{script}.py"), *arguments])
    else:
        sys.exit(usage)


@functools.cache
def commit() -> str:
    """The git commit, plus `-dirty` if there are local changes. A wheel or a git archive has it in commit.txt."""
    stamp = (PACKAGE / "common/commit.txt").read_text().strip()
    if not stamp.startswith("$Format"):
        return stamp
    if (ROOT / ".git").exists():  # otherwise git would describe some enclosing repository
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    return "unknown"


def source_digests() -> dict[str, str]:
    """A hash of each source file and config, by its path below ROOT."""
    files = sorted({*ROOT.glob("*.py"), *ROOT.glob("configs/*.py"), *PACKAGE.rglob("*.py")})
    return {file.relative_to(ROOT).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()[:8] for file in files}


def uncommitted_diff() -> bytes:
    """What `git apply` needs to turn the last commit into this code, including new source files."""
    if commit() == "unknown" or not (ROOT / ".git").exists():
        return b""

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=False).stdout

    diff = ["diff", "--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/"]
    new = source_digests().keys() - set(os.fsdecode(git("ls-files", "-z")).split("\0"))
    return git(*diff, "HEAD", "--", "*.py") + b"".join(
        git(*diff, "--no-index", os.devnull, name) for name in sorted(new)
    )


def describe_version() -> str:
    return f"nanospark {VERSION}, commit {commit()}"


def env_importing_from(code: Path) -> dict[str, str]:
    """For a subprocess whose `import nanospark` must find the copy in this folder, and not an installed one."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))}
