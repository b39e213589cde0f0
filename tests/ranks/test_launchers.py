"""Ranks and workers as Lightning, torchrun and TorchRL start them."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from lightning_rl import OnlineDataModule, TargetUpdate, Transition
from tests.helpers import assert_same, make_trainer, run_python
from tests.ranks.two_ranks import new_dqn, new_td

CARTPOLE = ["-c", "dqn/cartpole", "--data.total_env_steps=2800", "--data.val_episodes=3"]


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def fit_on_two(*arguments):
    return start(
        "-m",
        "lightning_rl",
        "fit",
        *CARTPOLE,
        *arguments,
        "-c",
        "trainer/ddp",
        "--trainer.devices=2",
        "--trainer.accelerator=cpu",
    )


def finish(process, status=0):
    """Returns once every process that holds the output has ended."""
    output, _ = process.communicate(timeout=400)
    assert status is None or process.returncode == status, output
    return output


def wait_for(pattern, process):
    while not list(Path().glob(pattern)):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


def joined(*batches):
    return Transition(
        *(None if parts[0] is None else torch.cat(parts) for parts in zip(*batches, strict=True))
    )


@pytest.mark.slow
def test_two_ranks_on_one_machine_learn_as_one_on_both_batches():
    run_python("-m", "tests.ranks.two_ranks", 1)
    ranks = [torch.load(f"rank{rank}.pt") for rank in range(2)]
    first, second = (rank["cartpole"] for rank in ranks)

    assert len(torch.cat([first["trajectories"], second["trajectories"]]).unique(dim=0)) == 4
    assert_same(first["weights"], second["weights"])
    assert first["clocks"] == second["clocks"] == [400, 20, 0.5]
    assert [rank["uneven"] for rank in ranks] == [3, 3]

    alone = new_dqn()
    batch = joined(first["first_update"][0], second["first_update"][0])
    make_trainer(TargetUpdate(10), max_epochs=1).fit(alone, iter([batch]))
    torch.testing.assert_close(alone.network.layers[0].weight, first["first_update"][1])

    alone.load_state_dict(first["weights"])
    data = OnlineDataModule("CartPole-v1", total_env_steps=9, seed=0, val_episodes=3)
    (scores,) = make_trainer(limit_val_batches=1.0).validate(alone, data, verbose=False)
    assert scores["val/return"] == pytest.approx(first["val/return"].item())

    td = new_td()
    batches = map(joined, *(rank["td"]["batches"] for rank in ranks))
    make_trainer(max_epochs=1).fit(td, batches)
    assert_same(*(rank["td"]["weights"] for rank in ranks))
    torch.testing.assert_close(td.state_dict(), ranks[0]["td"]["weights"])


@pytest.mark.slow
def test_two_torchrun_nodes_do_what_two_ranks_on_one_machine_do():
    run_python("-m", "tests.ranks.two_ranks", 1)
    ranks = [torch.load(f"rank{rank}.pt") for rank in range(2)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    for rank in range(2):
        os.remove(f"rank{rank}.pt")
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    for node in [
        start(*torchrun, f"--node-rank={n}", "-m", "tests.ranks.two_ranks", "2") for n in range(2)
    ]:
        finish(node)
    assert_same([torch.load(f"rank{rank}.pt") for rank in range(2)], ranks)


@pytest.mark.slow
def test_sigterm_to_lightnings_launcher_stops_its_other_rank_too():
    process = fit_on_two("--data.total_env_steps=1e6", "--trainer.val_check_interval=100")
    wait_for("runs/*/best.ckpt", process)
    process.terminate()
    assert finish(process, 143).count("lightning-rl fit --ckpt_path") == 1


def breaks_on_rank_1():
    from tests.toy_envs import BreaksAt

    return BreaksAt(450 if os.environ.get("LOCAL_RANK") == "1" else -1, "raise")


@pytest.mark.slow
def test_a_rank_that_raises_ends_the_job_with_its_error():
    process = fit_on_two(f"--data.env={__name__}.breaks_on_rank_1")
    assert "the simulator lost its licence" in finish(process, status=None)
    assert process.returncode != 0


@pytest.mark.parametrize("victim", ["worker", "trainer"])
@pytest.mark.slow
def test_a_killed_process_leaves_none_behind(victim):
    workers = [
        "--data.collector=torchrl.collectors.MultiSyncCollector",
        "--checkpoints.every_n_updates=1",
    ]
    process = start(
        "-m", "lightning_rl", "fit", "-c", "dqn/cartpole", "--data.warmup_env_steps=12", *workers
    )
    wait_for("runs/*/last.ckpt", process)
    children = psutil.Process(process.pid).children(recursive=True)
    worker = next(child for child in children if "spawn_main" in " ".join(child.cmdline()))
    (worker if victim == "worker" else process).kill()
    output, _ = process.communicate(timeout=60)
    assert process.returncode != 0
    assert victim == "trainer" or "worker" in output.splitlines()[-1]
    for child in psutil.wait_procs(children, timeout=5)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert child.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_after_ddp_spawn_the_module_acts_in_the_envs_own_terms():
    script = """
import functools
from lightning_rl import OnlineDataModule
from tests.helpers import fit
from tests.toy_envs import Counter
data = OnlineDataModule(functools.partial(Counter, start=7), total_env_steps=40)
assert fit(data, strategy="ddp_spawn", devices=1).act([0]) in (7, 8)
"""
    run_python("-c", script)
