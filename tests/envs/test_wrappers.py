"""Wrappers that would change a score, or keep statistics of their own."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.atari_wrappers import AtariWrapper, ClipRewardEnv
from torchrl import envs as rl

from lightning_rl import OnlineDataModule
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError
from lightning_rl.steps import Steps
from tests.helpers import fit, make_trainer
from tests.toy_envs import Counter

paying = partial(Counter, (5, -3, 2))
clip = partial(wrappers.ClipReward, min_reward=-1, max_reward=1)


def clipped():
    return clip(paying())


def normalised():
    return wrappers.NormalizeObservation(paying())


def transformed(*transforms):
    return rl.TransformedEnv(rl.GymWrapper(paying()), rl.Compose(*transforms))


def short(env, **options):
    counts = {"total_env_steps": 24, "warmup_env_steps": 12, "num_envs": 2, "n_step": 1}
    return OnlineDataModule(env, **counts, val_episodes=2, test_episodes=2, **options)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (paying, {"wrappers": [clip, wrappers.RecordEpisodeStatistics]}),
        (lambda: ClipRewardEnv(paying()), {}),
        (paying, {"wrappers": [clip], "env_workers": 1}),
        (lambda: wrappers.vector.ClipReward(SyncVectorEnv([paying] * 2), -1, 1), {}),
        (lambda: transformed(rl.StepCounter(), rl.RewardClipping(-1, 1)), {}),
        (lambda: rl.TransformedEnv(rl.GymWrapper(paying()), rl.SignTransform(["reward"])), {}),
    ],
    ids=["gymnasium", "sb3", "workers", "vector", "RewardClipping", "SignTransform"],
)
def test_the_learner_gets_clipped_rewards_and_the_scores_stay_true(env, options):
    model = fit(data := short(env, **options), val_check_interval=1.0)
    stored = data.replay_buffer[:]
    assert torch.equal(stored.reward, torch.tensor([1.0, -1, 1])[stored.observation[:, 0].long()])
    assert set(data.episode_scores) == {4}
    assert model.trainer.callback_metrics["val/return"] == 4
    assert make_trainer().test(model, data, verbose=False)[0]["test/return"] == 4


def test_the_score_counts_each_step_that_a_wrapper_repeats():
    envs = EnvSource(lambda: wrappers.MaxAndSkipObservation(clipped(), 3)).make(1)
    envs.reset({0: 0})
    outcome = envs.step(np.array([0]))
    assert (outcome.reward, outcome.learnt_reward) == (4, 1)


def invaders():
    return wrappers.RecordEpisodeStatistics(gym.make("ale_py:SpaceInvadersNoFrameskip-v4"))


@pytest.mark.parametrize(
    "wrapper", [AtariWrapper, partial(wrappers.AtariPreprocessing, terminal_on_life_loss=True)]
)
def test_a_game_is_scored_whole_while_the_learner_sees_each_life_end(wrapper):
    game = invaders()
    envs = EnvSource(lambda: wrappers.FrameStackObservation(wrapper(game), 2)).make(1)
    envs.reset({0: 0})
    rows, rng = [], np.random.default_rng(0)
    while not game.return_queue:
        seen, action = envs.observation, rng.integers(6, size=1)
        rows.append((seen, action, *envs.step(action)))
    steps = Steps.stack(rows)
    assert steps.reward.sum() == game.return_queue[0] > 0
    assert np.flatnonzero(steps.terminated).tolist() == [len(rows) - 1]
    learnt = steps.for_learning(clip_rewards=False)
    assert learnt.terminated.sum() == 3
    assert (learnt.reward.max() == 1) == (wrapper is AtariWrapper)
    assert np.array_equal(steps.observation[:, :, 1], steps.next_observation[:, :, 0])


def test_a_seed_or_a_time_limit_restarts_a_game_that_has_lives_left():
    game = invaders()
    envs = EnvSource(lambda: wrappers.TimeLimit(AtariWrapper(game, noop_max=0), 20)).make(1)
    envs.reset({0: 0})
    start = game.unwrapped.ale.getEpisodeFrameNumber()
    for steps in (20, 5):
        cuts = [envs.step(np.array([0])).truncated[0] for _ in range(steps)]
        if not cuts[-1]:
            envs.reset({0: 0})
        assert game.unwrapped.ale.getEpisodeFrameNumber() == start


@pytest.mark.parametrize(
    "env",
    [
        normalised,
        lambda: wrappers.TimeLimit(wrappers.NormalizeReward(paying()), 9),
        lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([paying] * 2)),
        lambda: SyncVectorEnv([normalised] * 2),
        lambda: AsyncVectorEnv([normalised] * 2, context="fork"),
        lambda: transformed(rl.VecNormV2(["observation"])),
        lambda: rl.SerialEnv(2, lambda: transformed(rl.VecNormV2(["observation"]))),
        lambda: rl.GymWrapper(normalised()),
    ],
)
def test_running_statistics_are_refused(env):
    with pytest.raises(ConfigurationError, match=r"keeps statistics.*scale_observations"):
        short(env)


@pytest.mark.parametrize(
    "env",
    [
        lambda: SyncVectorEnv([clipped] * 2),
        lambda: AsyncVectorEnv([clipped] * 2, context="fork"),
        lambda: rl.GymWrapper(clipped()),
        lambda: rl.SerialEnv(2, lambda: transformed(rl.SignTransform(["reward"]))),
        lambda: transformed(rl.RewardClipping(-1, 1), rl.FrameSkipTransform(2)),
        lambda: gym.make_vec("ale_py:ALE/Pong-v5", 2),
    ],
)
def test_a_score_that_is_out_of_reach_is_refused(env):
    with pytest.raises(ConfigurationError, match=r"(changes|clips) the score"):
        short(env)


def test_the_sign_of_an_observation_changes_no_score():
    signs = lambda: transformed(rl.SignTransform(["observation"]))  # noqa: E731
    fit(data := short(lambda: rl.SerialEnv(2, signs)))
    assert set(data.episode_scores) == {4}


def test_lists_become_the_tuples_that_a_wrapper_needs():
    wrapper = {
        "class_path": "gymnasium.wrappers.ReshapeObservation",
        "init_args": {"shape": [2, 2]},
    }
    assert short("CartPole-v1", wrappers=[wrapper]).observation_shape == (2, 2)
