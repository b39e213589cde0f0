import numpy as np
import pytest

from lightning_rl.envs import replayable
from lightning_rl.envs.source import EnvSource
from lightning_rl.policies import Uniform
from tests.toy_envs import Unrepeatable


def play(envs, steps, seed):
    rng, inner = np.random.default_rng(seed), envs.envs
    policy = Uniform(inner.spaces.num_actions)
    return [
        envs.step(policy(inner.observation, rng, inner.action_mask)).next_observation
        for _ in range(steps)
    ]


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "FrozenLake-v1", pytest.param("ALE/Breakout-v5", marks=pytest.mark.slow)]
)
def test_restored_envs_go_on_exactly_from_a_short_log(env, monkeypatch):
    monkeypatch.setattr(replayable, "_STEPS_BETWEEN_RESEEDS", 50)
    original, restored = (replayable.ReplayableEnvs(EnvSource(env).make(3), 7) for _ in range(2))
    play(original, 450, seed=0)
    state = original.state_dict()
    assert len(state["actions"]) < 400
    assert len(set(state["seeded_at"])) > 1
    assert restored.load_state_dict(state)
    assert np.array_equal(play(original, 250, seed=1), play(restored, 250, seed=1))


def test_an_env_that_ignores_its_seed_is_noticed():
    original, restored = (
        replayable.ReplayableEnvs(EnvSource(Unrepeatable).make(1), 7) for _ in range(2)
    )
    play(original, 5, seed=0)
    assert not restored.load_state_dict(original.state_dict())
