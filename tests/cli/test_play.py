import io
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_rl import EpisodeClip, OnlineDataModule
from lightning_rl.cli import main
from lightning_rl.envs import AtariOptions
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError
from lightning_rl.play import play
from tests.helpers import fit, make_trainer
from tests.toy_envs import Counter

PLAY = ["play", "--ckpt_path=model.ckpt", "--episodes=2"]


def save(env, **options):
    data = OnlineDataModule(env, total_env_steps=16, buffer_size=16, batch_size=2, **options)
    fit(data).trainer.save_checkpoint("model.ckpt", weights_only=True)


@pytest.mark.parametrize(
    ("env", "options", "size"),
    [
        ("CartPole-v1", {"wrappers": [gym.wrappers.TimeAwareObservation]}, (600, 400)),
        ("ALE/Pong-v5", {"atari": AtariOptions(screen_size=42)}, (160, 210)),
        ("MinAtar/Breakout-v1", {}, (160, 160)),
    ],
)
def test_a_checkpoint_alone_plays_and_is_filmed(env, options, size, capsys):
    save(env, **options)
    main([*PLAY, "--max_episode_steps=5", "--max_clip_steps=20"])
    assert " in 5 env steps (--max_episode_steps)" in capsys.readouterr().out
    with Image.open("play.gif") as clip:
        assert clip.size == size
        assert clip.n_frames > 3


def test_the_colour_twin_shows_the_game_that_is_played():
    options = AtariOptions(screen_size=160, max_pool=False)
    envs, rng = EnvSource("ALE/Pong-v5", atari=options).make_filmed(), np.random.default_rng(0)
    envs.reset({0: 3})
    for _ in range(150):
        envs.step(rng.integers(6, size=1))
    grey = Image.fromarray(envs.render()).convert("L").resize((160, 160), Image.Resampling.BOX)
    paddle = np.s_[30:145, 141]
    assert (abs(np.array(grey, int)[paddle] - envs.observation[0, -1][paddle]) > 20).sum() <= 2


class ClaimsToRender(Counter):
    def __init__(self, rewards, render_mode=None):
        super().__init__(rewards)
        self.render_mode = render_mode


@pytest.mark.parametrize("env", [Counter, ClaimsToRender, "tests.toy_envs:Counter"])
def test_an_env_without_pictures_still_scores(env, capsys):
    save(env, env_kwargs={"rewards": [2, 5]})
    main(PLAY)
    output = capsys.readouterr()
    assert "Mean score: 7" in output.out
    assert "gives no images" in output.err
    assert not Path("play.gif").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"env": "<lambda>"},
        {"env": "os.getcwd"},
        {"env": "this:Env-v0"},
        {"wrappers": ["builtins.print"]},
    ],
)
def test_a_checkpoint_may_name_only_envs(change, capsys):
    save(Counter)
    checkpoint = torch.load("model.ckpt")
    checkpoint["datamodule_hyper_parameters"] |= change
    torch.save(checkpoint, "model.ckpt")
    with pytest.raises(SystemExit):
        main(PLAY)
    assert "Pass --env" in capsys.readouterr().err
    main([*PLAY, "--env=tests.toy_envs:Counter"])
    assert "Mean score: 3" in capsys.readouterr().out


class Endless(Counter):
    """Pays for one of its two actions, and never ends."""

    def step(self, action):
        return np.zeros(self.observation_space.shape, np.float32), float(action), False, False, {}


def test_play_has_the_cap_and_the_epsilon_of_a_test():
    options = {"max_eval_episode_steps": 60, "eval_epsilon": 1.0, "test_episodes": 2, "seed": 0}
    data = OnlineDataModule(Endless, total_env_steps=16, **options)
    model = fit(data)
    model.trainer.save_checkpoint("model.ckpt")
    with pytest.warns(UserWarning, match="cap of 60"):
        (tested,) = make_trainer().test(model, data, verbose=False)
    played = play("model.ckpt", episodes=2)
    assert played.length.tolist() == [60, 60]
    assert 15 < played.score.mean() == tested["test/return"] < 45


def test_clips_reach_tensorboard():
    logger = TensorBoardLogger(".")
    data = OnlineDataModule("CartPole-v1", total_env_steps=16, warmup_env_steps=8, val_episodes=1)
    model = fit(data, EpisodeClip(12), logger=logger, val_check_interval=1.0)
    make_trainer(EpisodeClip(12), logger=logger, limit_val_batches=1.0).validate(model, data)
    image, _ = EventAccumulator(logger.log_dir).Reload().Images("val/episode")
    assert image.step == 16
    assert Image.open(io.BytesIO(image.encoded_image_string)).n_frames > 3
    with pytest.raises(ConfigurationError, match="gives no images"):
        fit(OnlineDataModule(Counter, total_env_steps=16), EpisodeClip(), logger=logger)
