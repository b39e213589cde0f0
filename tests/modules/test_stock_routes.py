"""Lightning's ways to find and to load a checkpoint."""

import io
import os
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_rl import DQN, OnlineDataModule, RunCheckpoints
from lightning_rl.data import PrioritySampler
from lightning_rl.errors import CheckpointError, ConfigurationError
from tests.helpers import assert_same, fit, lean_data, make_trainer


def cartpole(total_env_steps=80, **options):
    return lean_data(
        "CartPole-v1",
        total_env_steps=total_env_steps,
        val_episodes=1,
        warmup_env_steps=8,
        **options,
    )


@pytest.fixture
def model():
    return fit(
        cartpole(), RunCheckpoints("run"), val_check_interval=3, logger=CSVLogger(".", "", "")
    )


def test_best_and_last_are_found_by_name(model):
    trainer = model.trainer
    for name in ("best", "last"):
        trainer.test(model, cartpole(), ckpt_path=name, verbose=False)
        assert Path(trainer.ckpt_path) == Path(f"run/{name}.ckpt")
        assert_same(model.state_dict(), torch.load(trainer.ckpt_path)["state_dict"])
    make_trainer(RunCheckpoints("run")).test(model, cartpole(), ckpt_path="best", verbose=False)
    assert_same(model.state_dict(), torch.load("run/best.ckpt")["state_dict"])
    assert fit(cartpole(96), RunCheckpoints("run"), ckpt_path="last").trainer.global_step == 11


def test_every_argument_of_load_from_checkpoint_works(model, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", os.getcwd())
    content = Path("run/last.ckpt").read_bytes()
    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}.ckpt", content)
    for loaded in (
        *map(DQN.load_from_checkpoint, ["~/run/last.ckpt", url, io.BytesIO(content)]),
        DQN.load_from_checkpoint(f"file://{tmp_path}/run/last.ckpt"),
        DQN.load_from_checkpoint("run/last.ckpt", "cpu", "hparams.yaml", True, True),
        DQN.load_from_checkpoint("run/last.ckpt", map_location={"cuda:0": "cpu"}),
        DQN.load_from_checkpoint("run/last.ckpt", map_location=lambda storage, _: storage),
    ):
        assert_same(loaded.state_dict(), model.state_dict())
    Path("hparams.yaml").write_text(Path("hparams.yaml").read_text().replace("0.99", "0.5"))
    assert DQN.load_from_checkpoint("run/last.ckpt", hparams_file="hparams.yaml").gamma == 0.5
    Path("hparams.yaml").write_text("gamma: !!python/object/apply:os.mkdir [ran]")
    with pytest.raises(CheckpointError, match=r"hparams\.yaml cannot be read"):
        DQN.load_from_checkpoint("run/last.ckpt", hparams_file="hparams.yaml")


def test_a_subclass_gets_only_the_arguments_that_it_takes():
    class Fixed(DQN):
        def __init__(self, gamma=0.9):
            super().__init__((4,), 2, gamma=gamma)

    fit(cartpole(), RunCheckpoints("run"), model=Fixed(0.7))
    assert Fixed.load_from_checkpoint("run/last.ckpt").gamma == 0.7


def test_the_datamodule_is_rebuilt_from_a_checkpoint():
    fit(saved := cartpole(n_step=2, sampler=PrioritySampler(alpha=0.3)), RunCheckpoints("run"))
    assert OnlineDataModule.load_from_checkpoint("run/last.ckpt").hparams == saved.hparams


def test_a_folder_with_a_tilde_works_and_a_url_is_refused(monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    for budget, ckpt_path in [(80, None), (96, "~/run/last.ckpt")]:
        fit(cartpole(budget), RunCheckpoints("~/run"), ckpt_path=ckpt_path)
    assert (os.listdir(), torch.load("run/last.ckpt")["global_step"]) == (["run"], 11)
    with pytest.raises(ConfigurationError, match="folder is the URL"):
        RunCheckpoints("memory://run")
