import numpy as np
import pytest

from lightning_rl import DQN, PQN, OnlineDataModule, RolloutDataModule
from lightning_rl.data.evaluation.episodes import play_episodes
from lightning_rl.envs import AtariOptions
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks import MLP
from tests.helpers import frozen_dqn, make_trainer
from tests.toy_envs import Counter, Masked


def idle(observations, *_):
    return np.zeros(len(observations), int)


@pytest.mark.parametrize(("patience", "ends"), [(None, False), (20, True)])
def test_a_game_is_served_for_an_agent_that_never_fires(patience, ends):
    options = AtariOptions(screen_size=8, serve_after_steps=patience)
    envs = EnvSource("ALE/Breakout-v5", atari=options).make(1)
    played = play_episodes(envs, idle, [0], max_steps=600, warn_if_cut=False)
    assert (played.length.item() < 600) == ends


def test_a_game_without_a_fire_button_is_left_alone():
    def last_screen(**options):
        envs = EnvSource("ALE/Freeway-v5", atari=AtariOptions(**options)).make(1)
        play_episodes(envs, lambda *seen: idle(*seen) + 1, [0], max_steps=20, warn_if_cut=False)
        return envs.observation

    np.testing.assert_array_equal(last_screen(serve_after_steps=1), last_screen())


def test_an_evaluation_explores_as_often_as_it_is_told_and_only_legally():
    log = []
    options = {"total_env_steps": 10, "eval_epsilon": 0.4, "test_episodes": 300}
    data = OnlineDataModule(lambda: Counter(log=log), **options)
    make_trainer().test(frozen_dqn([[1.0, 0.0]]), data, verbose=False)
    assert np.mean([action for _, action in log]) == pytest.approx(0.2, abs=0.04)
    data = OnlineDataModule(Masked, **options)  # It fails at an illegal action.
    assert make_trainer().test(frozen_dqn([[1.0, 0, 0]]), data)[0]["test/return"] == 3


@pytest.mark.parametrize(("kind", "module"), [(OnlineDataModule, DQN), (RolloutDataModule, PQN)])
def test_a_checkpoint_keeps_the_evaluations_epsilon(kind, module):
    data = kind("CartPole-v1", total_env_steps=10**4, eval_epsilon=0.25, test_episodes=1)
    (trainer := make_trainer()).test(module((4,), 2), data, verbose=False)
    trainer.save_checkpoint("model.ckpt")
    assert kind.load_from_checkpoint("model.ckpt").hparams["eval_epsilon"] == 0.25


def test_a_score_is_also_given_between_random_play_and_a_humans():
    atari = AtariOptions(screen_size=8)
    data = OnlineDataModule("ALE/Pong-v5", atari=atari, total_env_steps=10, test_episodes=1)
    (scores,) = make_trainer().test(DQN((4, 8, 8), 6, network=MLP), data)
    assert scores["test/human_normalised"] == pytest.approx((scores["test/return"] + 20.7) / 35.3)
    assert EnvSource("ALE/Breakout-v5").human_normalised(30.5) == 1
    assert EnvSource("ALE/Tetris-v5").human_normalised(1) is None


def test_a_mistyped_game_is_told_its_name():
    with pytest.raises(ConfigurationError, match="Did you mean 'ALE/Seaquest-v5'"):
        EnvSource("ALE/Seaqest-v5", atari=AtariOptions())
