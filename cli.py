"""The installed command: `nanospark train configs/quickstart.py` runs the packaged train.py.

On several GPUs: torchrun --nproc_per_node=gpu --no-python nanospark train CONFIG
"""

import os
import sys
from pathlib import Path

SCRIPTS = ("tokenizer", "prepare", "train", "sample", "score", "plot", "extend", "export", "bench")


def main() -> None:
    usage = f"usage: nanospark {{{','.join(SCRIPTS)}}} [ARGUMENTS]. Each takes --help."
    script, *arguments = sys.argv[1:] or [""]
    if script in ("-h", "--help"):
        print(usage)
    elif script in SCRIPTS:
        # Run as a script, it finds its flat neighbours first on sys.path, just as in a checkout.
        os.execv(sys.executable, [sys.executable, str(Path(__file__).with_name(f"{script}.py")), *arguments])
    else:
        sys.exit(usage)
