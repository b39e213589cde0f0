"""Envs as people write them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from lightning_rl import DQN, OnlineDataModule
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks import ConvNet
from tests.helpers import fit
from tests.toy_envs import Counter


class Sloppy(Counter):
    """Gives the numbers of `Counter` in other types and shapes."""

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return (
            [[int(observation[0])]],
            np.array([reward]),
            np.array([terminated]),
            int(truncated),
            None,
        )


class OldGym(Counter):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, info


def stored(env, **options):
    data = OnlineDataModule(env, total_env_steps=24, num_envs=1, n_step=1, seed=0, **options)
    model = fit(data)
    return model, data.replay_buffer[:]


@pytest.mark.parametrize("env", [Sloppy, "tests.toy_envs:Counter", "tests.toy_envs.Counter"])
def test_every_spelling_and_sloppy_types_give_the_same_data(env):
    (_, batch), (_, clean) = stored(env), stored(Counter)
    for field in ("observation", "reward", "next_observation", "terminated"):
        assert getattr(batch, field).tolist() == getattr(clean, field).tolist()


def test_wrappers_from_a_config_apply_in_order():
    limit = {"class_path": "gymnasium.wrappers.TimeLimit", "init_args": {"max_episode_steps": 2}}
    _, batch = stored(Counter, wrappers=[limit, "gymnasium.wrappers.TimeAwareObservation"])
    assert batch.next_observation[:3].tolist() == [[1, 1], [2, 2], [1, 1]]


def test_an_old_gym_env_is_told_the_mend():
    with pytest.raises(ConfigurationError, match=r"Port it to `gymnasium\.Env`"):
        stored(OldGym)


@pytest.mark.slow
def test_blackjack_trains_on_tuples_and_acts_on_them():
    data = OnlineDataModule(
        "Blackjack-v1",
        total_env_steps=6000,
        n_step=1,
        env_steps_per_collect=16,
        updates_per_collect=1,
        seed=0,
    )
    model = fit(data)
    assert [model.act((20, 10, 0)), model.act((11, 10, 0))] == [0, 1]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (40, 50, 3), np.uint8),
        spaces.Box(0, 255, (3, 40, 50), np.uint8),
        spaces.Box(-5, 5, (2, 3), np.int16),
        spaces.Box(-1, 1, (2,), np.float64),
        spaces.MultiBinary(4),
        spaces.MultiDiscrete([2, 5]),
    ],
    ids=str,
)
def test_a_loaded_checkpoint_acts_on_raw_observations(space):
    space.seed(0)
    wrapper = lambda env: gym.wrappers.TransformObservation(env, lambda _: space.sample(), space)  # noqa: E731
    model, _ = stored(Counter, env_kwargs={"start": 7}, wrappers=[wrapper], batch_size=4)
    model.trainer.save_checkpoint("model.ckpt")
    observation = space.sample()
    assert DQN.load_from_checkpoint("model.ckpt").act(observation) == model.act(observation)
    assert model.act(observation) in (7, 8)


def test_pixels_that_would_be_scaled_twice_are_refused():
    space = spaces.Box(0, 1, (1, 40, 40))
    wrapper = lambda env: gym.wrappers.TransformObservation(env, lambda _: space.low, space)  # noqa: E731
    data = OnlineDataModule(Counter, wrappers=[wrapper], total_env_steps=24)
    with pytest.raises(ConfigurationError, match="pixel_scale=1"):
        fit(data, model=DQN(data.observation_shape, 2, network=ConvNet))
