import gymnasium as gym
import pytest

from lightning_rl.data.evaluation.episodes import play_episodes
from lightning_rl.envs.vector import GymEnvs
from lightning_rl.policies import Uniform
from tests.helpers import fit, frozen_dqn, lean_data, lean_dqn, make_trainer
from tests.toy_envs import Counter


def test_short_episodes_do_not_crowd_out_long_ones():
    envs = GymEnvs([Counter([1]), Counter([1] * 10)])
    assert play_episodes(envs, Uniform(2), range(4), max_steps=100).score.mean() == 5.5


def test_an_endless_episode_stops_at_the_cap_and_says_so():
    data = lean_data(lambda: Counter(ending=None), total_env_steps=10, max_eval_episode_steps=25)
    with pytest.warns(UserWarning, match="cap of 25 env steps"):
        (scores,) = make_trainer().test(lean_dqn((1,), 2), data, verbose=False)
    assert scores == {"test/return": 25, "test/episode_length": 25}


def test_evaluation_is_greedy():
    log = []
    model = frozen_dqn([[0, 1]])
    model.epsilon = 1.0
    make_trainer().test(
        model, lean_data(lambda: Counter(log=log), total_env_steps=10), verbose=False
    )
    assert {action for _, action in log} == {1}


def test_training_validation_and_test_have_different_seeds():
    seeds = []

    class Seeds(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    data = lean_data(Counter, wrappers=[Seeds], total_env_steps=20, num_envs=2)
    model = fit(data, val_check_interval=1.0)
    model.trainer.test(model, data, verbose=False)
    chosen = [
        seed for seed in seeds[1:] if seed is not None
    ]  # The first env only shows its spaces.
    # The verdict plays one episode of the policy, and from the same seed a random one.
    assert len(set(chosen)) == 2 + 10 + 1 + 20
