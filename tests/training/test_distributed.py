"""Real torchrun, with gloo ranks on loopback."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run, command, run, tiny_flags, train_tiny, wait_until

from common.errors import UserError
from common.model_folder import checkpoints_in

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


def test_most_steps_need_no_collective_but_the_gradients(tmp_path, data_dir):
    (script := tmp_path / "counted.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import os, torch.distributed as dist, train, training.progress\n"
        "training.progress.POLL_SECONDS, calls, real = 1000, [], dist.all_reduce\n"  # as if steps were short
        "dist.all_reduce = lambda *args, **options: calls.append(1) or real(*args, **options)\n"
        "train.main(sys.argv[1:]); open(f'{__file__}.{os.environ[\"RANK\"]}', 'w').write(str(len(calls)))\n"
    )
    run(script, *tiny_flags(data_dir, tmp_path / "run", max_steps=60, log_every=60), ranks=2)
    assert max(int((tmp_path / f"counted.py.{rank}").read_text()) for rank in (0, 1)) < 20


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
    assert_same_run(train_tiny(data_dir, out, **settings), train_tiny(data_dir, tmp_path / "one", **settings), 1e-3)
