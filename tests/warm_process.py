"""Run a script in a process that is forked from a server which has imported torch, and none of our files.

Importing torch and its compiler takes several seconds, which is most of a test that starts a command.
"""

import functools
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch._inductor.compile_fx",
        "torch.distributed.run",
        "torch.distributed.fsdp",
        "pyarrow.parquet",
    ]
)


def run(script, arguments, ranks=0, cwd=None, input="", traced_logs=None):
    """Like subprocess.run with captured output. With `ranks`, torchrun forks that many.

    With `traced_logs`, torch.compile builds no kernels, and logs what TORCH_LOGS would for that name.
    """
    with tempfile.TemporaryDirectory() as scratch:
        streams = [Path(scratch, name) for name in ("stdin", "stdout", "stderr")]
        streams[0].write_text(input, encoding="utf-8")
        process = CONTEXT.Process(
            target=child, args=(script, arguments, ranks, cwd, dict(os.environ), streams, traced_logs)
        )
        process.start()
        process.join(timeout=400)
        process.kill()
        stdout, stderr = (file.read_text(encoding="utf-8") for file in streams[1:])
    return subprocess.CompletedProcess(arguments, process.exitcode, stdout, stderr)


def child(script, arguments, ranks, cwd, env, streams, traced_logs):
    for number, file in enumerate(streams):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND if number else os.O_RDONLY), number)
    sys.stdin = os.fdopen(0, encoding="utf-8")
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd or ".")
    checkout = Path(__file__).parent.parent  # a fork must not find our files, which pytest has put on the path
    sys.path[:] = [os.path.dirname(script), *(entry for entry in sys.path if Path(entry).resolve() != checkout)]
    if traced_logs:
        import torch

        torch.compile = functools.partial(torch.compile, backend="aot_eager")
        torch._logging.set_logs(**{traced_logs: True})
    if ranks:
        from torch.distributed.run import main

        options = ["--standalone", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
        main([*options, f"--nproc_per_node={ranks}", script, *arguments])
    else:
        sys.argv = [script, *arguments]
        runpy.run_path(script, run_name="__main__")
