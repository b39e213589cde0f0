"""What a run has stored is whole or refused, and reaches the loggers that keep models."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger

from lightning_rl import DQN, OnlineDataModule, RunCheckpoints
from lightning_rl.cli import main
from lightning_rl.errors import CheckpointError
from tests.helpers import assert_same, make_trainer

BRIEF = ["--data.total_env_steps=120", "--data.updates_per_collect=1", "--data.val_episodes=1"]
BRIEF += ["--model.network.hidden_sizes=[16]", "--trainer.val_check_interval=1.0"]


def corrupt(path, rng):
    content = bytearray(path.read_bytes())
    # Half of them fall on the end, where a zip file keeps its index.
    start = rng.randrange(rng.choice([0, max(0, len(content) - 3000)]), len(content))
    size = min(rng.choice([1, 16, 4096]), len(content) - start)
    match rng.choice(["zeros", "cut", "noise" if path.suffix != ".yaml" else "cut"]):
        case "zeros":
            content[start : start + size] = bytes(size)
        case "noise":
            content[start : start + size] = rng.randbytes(size)
        case "cut":
            del content[start:]
    path.write_bytes(content)


def resumed(folder):
    main(["fit", f"--ckpt_path={folder}/last.ckpt", "--data.total_env_steps=200"])
    last, best = (torch.load(f"{folder}/{name}.ckpt") for name in ("last", "best"))
    return last["state_dict"], last["optimizer_states"], best["state_dict"]


@pytest.mark.parametrize("count", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_a_corrupted_run_is_refused_or_resumes_to_the_bit(count, capsys):
    main(["fit", "--data.env=CartPole-v1", *BRIEF, "--run_folder=run", "--seed_everything=0"])
    expected, rng, refusals = resumed(shutil.copytree("run", "whole")), random.Random(0), 0
    for number in range(count):
        folder = Path(shutil.copytree("run", f"copy{number}"))
        pattern = ["last.ckpt", "state-*/rank0.pt", "best.ckpt", "config.yaml"][number % 4]
        corrupt(next(folder.glob(pattern)), rng)
        try:
            assert_same(resumed(folder), expected)
        except SystemExit:
            assert capsys.readouterr().err.rpartition("error: ")[2].count(folder.name)
            refusals += 1
    assert refusals > count / 2


def brief_fit(**options):
    data = OnlineDataModule("CartPole-v1", total_env_steps=80, updates_per_collect=1)
    trainer = make_trainer(RunCheckpoints(), val_check_interval=1.0, **options)
    trainer.fit(model := DQN((4,), 2), data)
    return trainer, model, data


def test_lightnings_own_loading_notices_zeros_among_the_weights():
    trainer, model, data = brief_fit()
    content = bytearray((best := Path(trainer.checkpoint_callback.best_model_path)).read_bytes())
    content[40_000:44_096] = bytes(4096)
    best.write_bytes(content)
    with pytest.raises(CheckpointError, match="damaged"):
        trainer.test(model, data, ckpt_path="best")


def test_mlflow_gets_the_checkpoints_and_its_store_is_left_alone(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger(tracking_uri="file:mlruns", log_model=True)
    trainer, model, _ = brief_fit(logger=logger)
    assert not trainer.checkpoint_callback.folder.resolve().is_relative_to(Path("mlruns").resolve())
    uploaded = {path.name: path for path in Path("mlruns").rglob("*.ckpt")}
    assert uploaded.keys() == {"best.ckpt", "last.ckpt"}
    assert_same(DQN.load_from_checkpoint(uploaded["best.ckpt"]).state_dict(), model.state_dict())
