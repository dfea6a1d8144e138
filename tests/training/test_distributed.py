"""Real torchrun, with gloo ranks on loopback."""

import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run, command, run, tiny_flags, train_tiny, wait_until

from nanospark.common.errors import UserError
from nanospark.common.model_folder import checkpoints_in

# An odd batch and an odd number of validation windows leave one rank with an empty row.
UNEVEN = {"batch_size": 5, "eval_every": 3, "eval_tokens": 3 * 32}


def test_two_ranks_equal_one_from_an_empty_folder_and_resume_on_one(tmp_path, corpus):
    data, settings = tmp_path / "data", UNEVEN | {"pack": False}
    flags = tiny_flags(
        data,
        tmp_path / "two",
        corpus=corpus,
        vocab_size=300,
        micro_batch_size=2,
        stop_at_step=6,
        compile=True,
        **settings,
    )
    run("train.py", *flags, ranks=2)
    assert_same_run(
        train_tiny(data, tmp_path / "two", **settings), train_tiny(data, tmp_path / "one", **settings), 1e-4
    )


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_fsdp_equals_one_rank_and_resumes_on_another_number(tmp_path, data_dir, optimizer):
    settings = UNEVEN | {"optimizer": optimizer, "tie_embeddings": optimizer == "adamw", "ffn_dim": 49}
    sharded = train_tiny(data_dir, tmp_path / "sharded", stop_at_step=2, **settings)
    flags = tiny_flags(
        data_dir, sharded, fsdp=True, stop_at_step=5, micro_batch_size=2, activation_checkpointing=True, **settings
    )
    run("train.py", *flags, ranks=2)
    assert len(list((checkpoints_in(sharded)[0] / "optimizer").glob("*.distcp"))) == 2
    train_tiny(data_dir, sharded, fsdp=True, stop_at_step=7, **settings)
    assert_same_run(train_tiny(data_dir, sharded, **settings), train_tiny(data_dir, tmp_path / "one", **settings), 1e-4)


def patched_train(folder, patch):
    """A script that runs `patch`, and then does what train.py does."""
    (script := folder / "patched.py").write_text(
        f"import os, sys; sys.path.insert(0, {str(ROOT)!r})\nimport torch, train\n{patch}\n"
        "from nanospark.devices.distributed import run_on_all_gpus\n"
        "run_on_all_gpus(train.main, train.Config(), __file__)\n"
    )
    return script


def test_most_steps_wait_for_no_collective_but_the_gradients(tmp_path, data_dir):
    patch = """
import atexit, types, torch.distributed as dist
from nanospark.training import clock
clock.POLL_SECONDS, steps, waits, all_reduce, step = 1000, [], [], dist.all_reduce, train.train_step
train.train_step = lambda *args: steps.append(1) or step(*args)
def counted(*args, async_op=False, **options):
    work, started = all_reduce(*args, async_op=True, **options), len(steps)
    def wait():
        waits.extend([1] * (len(steps) == started))  # with no step in between
        return work.wait()
    return types.SimpleNamespace(wait=wait) if async_op else wait()
dist.all_reduce = counted
atexit.register(lambda: open(f"{__file__}.{os.environ['RANK']}", "w").write(str(len(waits))))
"""
    flags = tiny_flags(data_dir, tmp_path / "run", max_steps=60, log_every=60, pack=False)
    run(patched_train(tmp_path, patch), *flags, ranks=2, cold=True)
    assert max(int((tmp_path / f"patched.py.{rank}").read_text()) for rank in (0, 1)) < 20


def test_ranks_with_unequal_memory_agree_on_a_micro_batch_that_fits_the_smallest(tmp_path, data_dir):
    patch = """
real = os.sysconf
if os.environ["RANK"] == "1":  # just enough for Python and torch, which the estimate puts at 400 MB a rank
    os.sysconf = lambda name: 10**9 // real("SC_PAGE_SIZE") if name == "SC_PHYS_PAGES" else real(name)
"""
    settings = {"batch_size": 8, "max_steps": 4, "eval_every": 2}
    done = run(patched_train(tmp_path, patch), *tiny_flags(data_dir, tmp_path / "two", **settings), ranks=2)
    assert "4 micro-batch(es) of 1 on each rank" in done.stderr
    assert_same_run(tmp_path / "two", train_tiny(data_dir, tmp_path / "one", **settings), 1e-4)


def test_the_automatic_torchrun_respects_nohup_and_exits_as_a_single_process_would(tmp_path, data_dir):
    patch = "torch.cuda.device_count = lambda: 0 if 'RANK' in os.environ else 2"
    arguments = command(patched_train(tmp_path, patch), *tiny_flags(data_dir, out := tmp_path / "run", max_steps=10**5))
    with (tmp_path / "log").open("w") as log:
        job = subprocess.Popen(["nohup", *arguments], stdout=log, stderr=log)

    def n_rows():
        return len((out / "metrics.jsonl").read_text().splitlines()) if (out / "metrics.jsonl").exists() else 0

    try:
        wait_until(n_rows, job)
        job.send_signal(signal.SIGHUP)
        enough = n_rows() + 250  # ranks learn of a signal within 100 steps
        wait_until(lambda: n_rows() > enough, job)
    finally:
        job.terminate()
    assert job.wait(timeout=60) == 128 + signal.SIGTERM
    said = (tmp_path / "log").read_text()
    assert ("stopped by SIGTERM" in said, "Traceback" in said, len(checkpoints_in(out))) == (True, False, 1)


def test_the_slurm_job_asks_for_cores_and_memory_and_tells_gloo_its_interface(tmp_path):
    stand_ins = {
        "scontrol": "echo node1",
        "ip": "echo default via 10.0.0.1 dev bond0 proto dhcp",
        "srun": 'echo "$GLOO_SOCKET_IFNAME $TORCH_ELASTIC_SHUTDOWN_TIMEOUT $1"; exit 7',
    }
    for name, line in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    asked = dict(re.findall(r"#SBATCH --([\w-]+)=(.*)", (job := ROOT / "docs/train.slurm").read_text()))
    assert (int(asked["cpus-per-task"]) >= int(asked["gpus-per-node"]), asked["mem"]) == (True, "0")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "64"}
    done = subprocess.run(["bash", job], env=env, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("bond0 600 --cpus-per-task=64\n", 7)


def test_fsdp_with_the_loss_scaler_is_refused(tmp_path, data_dir):
    with pytest.raises(UserError, match="fsdp does not work with fp16"):
        train_tiny(data_dir, tmp_path, fsdp=True, precision="fp16")


def test_two_launchers_meet_as_two_nodes(tmp_path, data_dir):
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={server.getsockname()[1]}"]
    flags = tiny_flags(data_dir, tmp_path / "two")
    nodes = [
        subprocess.Popen(command("train.py", *flags, ranks=1, launcher=[*meeting, f"--node_rank={n}"])) for n in (0, 1)
    ]
    assert [node.wait(timeout=180) for node in nodes] == [0, 0]
    assert_same_run(tmp_path / "two", train_tiny(data_dir, tmp_path / "one"), 1e-5)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the ranks through /proc")
@pytest.mark.slow
def test_torchrun_restarts_a_dead_rank_and_passes_on_sigterm(tmp_path, data_dir):
    settings, out = {"max_steps": 300, "save_every": 5}, tmp_path / "two"
    launcher = ["--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]
    job = subprocess.Popen(
        command("train.py", *tiny_flags(data_dir, out, **settings), ranks=2, launcher=launcher),
        stderr=subprocess.PIPE,
        text=True,
    )

    def newest():
        return max((int(path.name[5:]) for path in checkpoints_in(out)), default=0)

    wait_until(newest, job)
    os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[-1]), signal.SIGKILL)
    killed_at = newest()
    wait_until(lambda: newest() > killed_at + 10, job)
    job.terminate()
    said = job.communicate(timeout=60)[1]
    assert "resuming from step" in said
    assert "stopped by SIGTERM" in said
    assert_same_run(*(train_tiny(data_dir, each, max_steps=300) for each in (out, tmp_path / "one")), 1e-3)
