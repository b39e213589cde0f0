from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_rl import NeuralTD
from lightning_rl.cli import main
from lightning_rl.data.evaluation.evaluator import Evaluator
from lightning_rl.data.evaluation.policy_values import exact_values, monte_carlo_values
from lightning_rl.data.fixed_policies import fixed_policy
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks import UnitBall
from lightning_rl.policies import Uniform
from tests.helpers import fit, frozen_dqn, lean_data, make_trainer, read_scalars
from tests.toy_envs import Counter


def sampled_values(source, policy, gamma, rollouts):
    settings = Evaluator(source, False, 1, 1, 2000, 1, rollouts)
    return monte_carlo_values(settings, policy, gamma, episodes=3, states=4, seed=0)


def evaluate(env, policy, **options):
    data = lean_data(env, policy=policy, **{"total_env_steps": 400, **options})
    model = NeuralTD(data.observation_shape, gamma=0.5, features=UnitBall)
    make_trainer().fit(model, data)
    return data.replay_buffer[:], model


def predicted(config, observations):
    main(["fit", "--config", f"td/{config}", "--trainer.val_check_interval=0.5"])
    np.save("states.npy", observations)
    main(["predict", f"--ckpt_path=runs/{config}-0/last.ckpt", "--observations=states.npy"])
    return np.load("predictions.npz")["values"]


@pytest.mark.slow
def test_frozenlake_start_value_under_the_optimal_policy():
    assert predicted("frozenlake", [0]) == pytest.approx([0.5420], abs=0.02)


@pytest.mark.slow
def test_random_walk_values():
    features = np.column_stack([np.eye(7)[1:6] * 3**0.5 / 2, [0.5] * 5])
    assert predicted("random_walk", features) == pytest.approx(np.arange(1, 6) / 6, abs=0.02)


@pytest.mark.parametrize("config", ["sphere", "ring"])
def test_the_exact_configs_log_error_drift_and_a_figure(config):
    main(["fit", "--config", f"td/{config}", "--trainer.val_check_interval=0.5"])
    scalars = read_scalars(f"runs/{config}-0")
    assert scalars["val/error"][-1] == (16_000, pytest.approx(0.0, abs=0.02))
    assert {"train/td_error", "train/drift"} < set(scalars)
    assert EventAccumulator(f"runs/{config}-0").Reload().Tags()["images"] == ["val/values"]


@pytest.mark.slow
def test_the_cartpole_config_evaluates_a_checkpoint():
    main(
        [
            "fit",
            "-c",
            "dqn/cartpole",
            "--data.total_env_steps=900",
            "--trainer.val_check_interval=1.0",
        ]
    )
    small = [
        "--data.total_env_steps=16000",
        "--data.warmup_env_steps=4000",
        "--data.probe_states=20",
    ]
    main(["fit", "-c", "td/cartpole_policy", *small, "--trainer.val_check_interval=0.1"])
    errors = [error for _, error in read_scalars("runs/cartpole_policy-0")["val/error"]]
    assert errors[-1] < 0.8 * errors[0]


def test_monte_carlo_returns_run_past_the_time_limit():
    source = EnvSource(lambda: gym.wrappers.TimeLimit(Counter(ending=None), 5))
    known = sampled_values(source, Uniform(2), 0.9, rollouts=2)
    assert known.observation.max() < 5
    assert known.value.tolist() == pytest.approx([10] * 4, abs=0.1)


def test_returns_that_the_env_cuts_short_are_not_used():
    source = EnvSource(partial(Counter, ending="truncated"))
    with pytest.raises(ConfigurationError, match="cut every rollout short"):
        sampled_values(source, Uniform(2), 0.9, rollouts=2)


def test_monte_carlo_values_agree_with_the_table_on_a_random_env():
    source = EnvSource("FrozenLake-v1")
    policy = fixed_policy("optimal", 0.1, source, source.make(1).spaces, 0.95)
    exact = exact_values(source, policy, 0.95)
    sampled = sampled_values(source, policy, 0.95, rollouts=200)
    expected = sampled.observation @ exact.observation.T @ exact.value
    torch.testing.assert_close(sampled.value, expected, atol=0.07, rtol=0)


def test_a_function_gets_raw_observations_also_in_the_warm_up():
    stored, _ = evaluate("Blackjack-v1", lambda hand: int(hand[0] < 17), n_step=1)
    assert torch.equal(stored.action, (stored.observation[:, :32].argmax(dim=1) < 17).long())


@pytest.mark.parametrize("policy", ["uniform", lambda observation: -observation[2:]])
def test_continuous_actions_are_fine(policy):
    stored, model = evaluate("Pendulum-v1", policy, n_step=1)
    assert stored.action.shape == (400, 1)
    assert stored.action.std() > 0.1
    assert model.features.scale.tolist() == [1, 1, 8]
    assert model.value([-1, 0, 0]) < 0


def test_a_dqn_acts_with_the_given_epsilon():
    stored, _ = evaluate(Counter, frozen_dqn([[0, 1]]), policy_epsilon=0.5, total_env_steps=1000)
    assert stored.action.float().mean() == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        ("Acrobot-v1", "dqn.ckpt", r"takes observations shaped \(4,\) and has 2 actions"),
        ("CartPole-v1", lambda observation: 2, "returned 2, which is no action"),
        ("Pendulum-v1", lambda observation: observation, "no action of this env"),
        ("CartPole-v1", "optimal", "needs a transition table"),
        ("CartPole-v1", "random", "policy must be 'uniform'"),
        ("CartPole-v1", None, "give the datamodule policy="),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(env, policy, message):
    fit(lean_data("CartPole-v1", total_env_steps=10)).trainer.save_checkpoint("dqn.ckpt")
    with pytest.raises(ConfigurationError, match=message):
        evaluate(env, policy)
