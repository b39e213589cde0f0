import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lightning_rl.envs import Chain, FiniteProcess, RandomWalk, Ring, Sphere, TabularMDP, Teacher
from lightning_rl.errors import ConfigurationError


def start_value(env_id, gamma):
    mdp = TabularMDP.from_env(gym.make(env_id))
    return mdp.start @ mdp.optimal_q(gamma).max(axis=1)


@pytest.mark.parametrize(
    ("env_id", "gamma", "expected"),
    [("FrozenLake-v1", 0.99, 0.5420), ("CliffWalking-v1", 1.0, -13), ("Taxi-v4", 1.0, 7.93)],
)
def test_value_iteration_finds_the_known_optima(env_id, gamma, expected):
    assert start_value(env_id, gamma) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("gamma", [0.3, 0.9])
def test_three_relu_units_are_the_teachers_q_star(gamma):
    mdp = TabularMDP.from_env(Teacher(gamma))
    x = mdp.observations
    np.testing.assert_allclose(np.linalg.norm(x, axis=2), 1, atol=1e-6)
    np.testing.assert_allclose(mdp.optimal_q(gamma), x[..., :2].clip(min=0).sum(2) + 1, atol=1e-6)


def test_the_chain_moves_as_its_table_says():
    env, counts = Chain(), np.zeros((6, 2, 6))
    state, _ = env.reset(seed=0)
    for action in (np.random.default_rng(0).random(60_000) < 0.7).astype(int):
        successor, *_ = env.step(action)
        counts[state, action, successor] += 1
        state = successor
    mdp = TabularMDP.from_env(env)
    np.testing.assert_allclose(counts / counts.sum(2, keepdims=True), mdp.transitions, atol=0.025)
    np.testing.assert_allclose(mdp.transitions[2, 1], [0.05, 0.095, 0, 0.855, 0, 0])
    assert mdp.optimal_q(0.9).argmax(axis=1).tolist() == [1] * 6


@pytest.mark.parametrize("name", ["Teacher", "Chain"])
def test_the_envs_are_registered_and_well_formed(name):
    check_env(gym.make(f"lightning_rl/{name}-v0").unwrapped, skip_render_check=True)


@pytest.mark.parametrize("process", [Sphere(), Ring()])
def test_the_stated_values_solve_the_bellman_equation(process):
    def value(states):
        x = process.features(states)[:, 0]
        return 0.5 + 2 / np.pi * x * np.arcsin(x)

    states, values, _ = process.solution(0.5)
    np.testing.assert_allclose(values, value(states))
    for state in states[:: len(states) // 4]:
        repeated = np.stack([state] * 40_000)
        successors = process.step(repeated, np.random.default_rng(0))
        backup = process.rewards(repeated, successors, 0.5) + 0.5 * value(successors)
        assert backup.mean() == pytest.approx(value(repeated)[0], abs=2e-3)


def test_the_random_walk_has_its_textbook_values_and_visits():
    walk = RandomWalk()
    states, values, shares = walk.solution(1.0)
    np.testing.assert_allclose(values, np.arange(1, 6) / 6)
    np.testing.assert_allclose(shares, np.array([1, 2, 3, 2, 1]) / 9)
    visited, *_ = walk.walk(np.array(3), 50_000, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(visited)[states] / 50_000, shares, atol=0.01)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FiniteProcess([[1, 0], [0.5, 0.4]], [0, 1]), "Row 1 of transitions sums to 0.9"),
        (lambda: FiniteProcess([[1, 0], [1]], [0, 1]), "transitions must be finite numbers"),
        (lambda: FiniteProcess([[1, 0], [0, 1]], [0, 1, 2]), "rewards must be"),
        (lambda: Ring().solution(1.0), "Lower gamma"),
    ],
)
def test_bad_processes_are_refused(build, message):
    with pytest.raises(ConfigurationError, match=message):
        build()
