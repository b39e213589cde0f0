import pytest

from lightning_rl import EpsilonDecay, TargetUpdate
from lightning_rl.errors import ConfigurationError
from tests.helpers import fit, frozen_dqn, lean_data
from tests.toy_envs import Counter


def epsilon_at_each_env_step(*callbacks, **options):
    """The ε in force whenever an env is stepped."""
    model, seen = frozen_dqn([[0, 0]]), []

    class Watched(Counter):
        def step(self, action):
            seen.append(model.epsilon)
            return super().step(action)

    fit(
        lean_data(Watched, **{"warmup_env_steps": 0, "n_step": 1, **options}),
        *callbacks,
        model=model,
    )
    return seen


@pytest.mark.parametrize("num_envs", [1, 4])
def test_linear_decay_follows_env_steps(num_envs):
    seen = epsilon_at_each_env_step(
        EpsilonDecay(1.0, 0.1, env_steps=1000),
        total_env_steps=1020,
        num_envs=num_envs,
        env_steps_per_collect=num_envs,
        batch_size=1,
    )
    assert (seen[0], seen[500]) == (1.0, pytest.approx(0.55))
    assert set(seen[1000:]) == {0.1}


def test_the_first_collection_counts_the_warm_up():
    decay = EpsilonDecay(1.0, 0.0, env_steps=100)
    assert epsilon_at_each_env_step(decay, total_env_steps=60, warmup_env_steps=50)[50] == 0.5


def test_geometric_decay_is_constant_within_an_outer_loop():
    seen = epsilon_at_each_env_step(
        EpsilonDecay(1.0, 0.01, outer_loops=2, curve="geometric"),
        TargetUpdate(3),
        total_env_steps=12,
        env_steps_per_collect=1,
    )
    assert seen == pytest.approx([1.0] * 3 + [0.1] * 3 + [0.01] * 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_steps": 1, "outer_loops": 1}, "as one of"),
        ({"start": 1.5, "env_steps": 1}, r"\[0, 1\]"),
        ({"end": 0, "env_steps": 1, "curve": "geometric"}, "cannot start or end at 0"),
        ({"env_steps": 1, "curve": "liner"}, "Did you mean 'linear'"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        EpsilonDecay(**options)
