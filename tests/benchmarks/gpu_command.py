"""All of benchmarks.gpu, on the CPU. It is slow, so `.ci/run` runs this file, and `make test` does not."""

import subprocess
import sys

from helpers import ROOT


def test_the_gpu_command_runs_here_too():
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for row in (
        "DDP, accumulated",
        "empty experts",
        "Sampling",
        "Scoring",
        "Memory",
        "Trainer, eager",
        "1 graph(s)",
        "Busy",
        "a hidden value stops the run",
        "a wrong replay is caught",
    ):
        assert row in done.stdout
