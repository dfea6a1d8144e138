"""The installed command: `nanospark train configs/quickstart.py` runs the packaged train.py.

On several GPUs: torchrun --nproc_per_node=gpu --no-python nanospark train CONFIG
"""

import os
import sys

from .version import ROOT, describe_version  # relative, since an editable install prefixes no imports

SCRIPTS = ("tokenizer", "prepare", "train", "sample", "score", "plot", "extend", "export", "bench")


def main() -> None:
    usage = f"usage: nanospark {{{','.join(SCRIPTS)}}} [ARGUMENTS]. Each takes --help."
    script, *arguments = sys.argv[1:] or [""]
    if script in ("-h", "--help"):
        print(usage)
    elif script == "--version":
        print(describe_version())
    elif script in SCRIPTS:
        # Run as a file, as in a checkout, so that no module in the user's folder takes the place of another.
        os.execv(sys.executable, [sys.executable, str(ROOT / f"{script}.py"), *arguments])
    else:
        sys.exit(usage)
