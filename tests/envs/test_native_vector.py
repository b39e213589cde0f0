"""Training on the vector version that an env's id has registered."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.envs.registration import EnvSpec

from lightning_rl import OnlineDataModule, RunCheckpoints
from lightning_rl.errors import ConfigurationError
from tests.helpers import AfterUpdate, assert_same, fit


def native(env="CartPole-v1", **options):
    counts = {"total_env_steps": 400, "num_envs": 4, "warmup_env_steps": 40, "n_step": 1}
    return OnlineDataModule(env, **counts, seed=0, native_vector=True, **options)


def test_each_stored_step_is_one_of_the_plain_env():
    fit(data := native())
    assert isinstance(data.collector.envs._env, CartPoleVectorEnv)
    stored, env = data.replay_buffer[:], gym.make("CartPole-v1").unwrapped
    assert len(stored.action) == 400
    assert stored.terminated.any()
    for index, action in enumerate(stored.action.tolist()):
        env.reset(seed=0)
        env.state = stored.observation[index].double().numpy()
        after, reward, terminated, *_ = env.step(action)
        np.testing.assert_allclose(stored.next_observation[index], after, atol=1e-5)
        assert (stored.reward[index], stored.terminated[index]) == (reward, terminated)


def test_it_resumes_to_the_bit():
    def run(*callbacks, **options):
        torch.manual_seed(0)
        return fit(native(), *callbacks, **options).state_dict()

    stop = AfterUpdate(
        lambda trainer, *_: setattr(trainer, "should_stop", trainer.global_step == 20)
    )
    run(stop, RunCheckpoints("run"))
    assert_same(run(RunCheckpoints("run"), ckpt_path="run/last.ckpt"), run())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "Acrobot-v1"}, "no id with a vector_entry_point"),
        ({"wrappers": [gym.wrappers.RecordEpisodeStatistics]}, "takes no wrappers"),
    ],
)
def test_what_has_no_vector_version_is_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        native(**options)


def test_a_mask_that_the_vector_version_lacks_is_refused(monkeypatch):
    class Masked(CartPoleEnv):
        def action_masks(self):
            return [True, False]

    spec = EnvSpec("Masked-v0", Masked, vector_entry_point=CartPoleVectorEnv)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.raises(ConfigurationError, match="gives an action mask"):
        native(spec.id)
