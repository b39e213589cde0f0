"""Zhang et al.'s Algorithm 1, its schedules and its claims, through the real Trainer."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_rl import (
    DQN,
    EpisodeLimit,
    EpsilonDecay,
    OuterLoopDiagnostics,
    TargetUpdate,
    TheoremEpsilon,
    Transition,
)
from lightning_rl.cli import main
from lightning_rl.envs import TabularMDP, Teacher
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks import StateActionNetwork
from tests.helpers import (
    AfterUpdate,
    fit,
    frozen_dqn,
    lean_data,
    lean_dqn,
    make_trainer,
    read_scalars,
)
from tests.toy_envs import Counter

NEAR_TEACHER = {
    "width": 3,
    "initial_center": Teacher.optimal_weights.tolist(),
    "initial_distance": 1,
}


def paper_dqn(shape=(3, 4), actions=3, lr=2.0, momentum=0.8, target_rule="max", **network):
    return lean_dqn(
        shape,
        actions,
        network=partial(StateActionNetwork, **network),
        gamma=0.5,
        target_rule=target_rule,
        loss="squared",
        act_with="target",
        optimizer=partial(torch.optim.SGD, lr=lr, momentum=momentum),
    )


def teacher(**options):
    fixed = {"total_env_steps": 40, "warmup_env_steps": 0, "env_steps_per_collect": 1, "n_step": 1}
    return lean_data("lightning_rl/Teacher-v0", **{**fixed, "batch_size": 8, **options})


def q_values(weights, x):
    return np.maximum(x @ weights.T, 0).mean(axis=-1)


@pytest.mark.parametrize("rule", ["max", "reversed_double"])
def test_matches_a_literal_loop_weight_for_weight(rule):
    model, data = paper_dqn(target_rule=rule, **NEAR_TEACHER), teacher(buffer_size=15)
    weights = model.network.weights[0].detach().double().numpy()
    watch = AfterUpdate(lambda _, __, batch: (batch, data.replay_buffer[(data.env_steps - 1) % 15]))
    refresh = TargetUpdate(10, reset_optimizer=True)
    fit(data, refresh, EpsilonDecay(0, 0), watch, model=model, precision="64-true")

    steps, rows = iter(watch.seen), np.arange(8)
    for _ in range(4):
        frozen = previous = weights
        for _ in range(10):
            batch, newest = next(steps)
            assert newest.action == q_values(frozen, newest.observation.numpy()).argmax()
            x, next_x = (
                batch.observation.numpy()[rows, batch.action],
                batch.next_observation.numpy(),
            )
            best = q_values(frozen, next_x).argmax(axis=1)
            evaluator = frozen if rule == "max" else weights
            y = batch.reward.numpy() + 0.5 * q_values(evaluator, next_x)[rows, best]
            gradient = np.mean(
                [
                    (q_values(weights, x[n]) - y[n]) * np.outer(weights @ x[n] > 0, x[n]) / 3
                    for n in rows
                ],
                axis=0,
            )
            weights, previous = weights - 2.0 * gradient + 0.8 * (weights - previous), weights
    np.testing.assert_allclose(model.network.weights[0].detach(), weights, atol=1e-12)


def test_the_behaviour_policy_waits_for_the_refresh():
    def flip(trainer, model, batch):
        if trainer.global_step == 1:
            model.network.rows.data.neg_()

    data = lean_data(
        Counter, total_env_steps=6, warmup_env_steps=0, env_steps_per_collect=1, n_step=1
    )
    model = frozen_dqn([[1, 0]], act_with="target")
    fit(data, TargetUpdate(4), EpsilonDecay(0, 0), AfterUpdate(flip), model=model)
    assert data.replay_buffer[:].action.tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(("period", "expected"), [(3, [0.9, 0.76, 0.614]), (2, [0.9, 0.76, 0.684])])
def test_heavy_ball_worked_values(period, expected):
    model = paper_dqn((1,), 1, lr=0.1, momentum=0.5, initial_range=(1, 1))
    watch = AfterUpdate(lambda _, model, __: model.network.weights[0].item())
    loader = DataLoader([Transition(torch.ones(1), 0, 0.0, torch.ones(1), True)] * 3)
    make_trainer(TargetUpdate(period, reset_optimizer=True), watch, max_epochs=1).fit(model, loader)
    assert watch.seen == pytest.approx(expected)


def test_a_fresh_buffer_is_the_latest_collection_whole():
    watch = AfterUpdate(lambda _, __, batch: sorted(batch.observation[:, 0].tolist()))
    data = lean_data(
        partial(Counter, ending=None),
        total_env_steps=6,
        env_steps_per_collect=3,
        updates_per_collect=2,
        buffer_size=None,
        batch_size=None,
        warmup_env_steps=0,
        n_step=1,
    )
    fit(data, watch)
    assert watch.seen == [[0, 1, 2], [0, 1, 2], [3, 4, 5], [3, 4, 5]]


def test_equation_4_for_several_layers_and_block_features():
    network, states = (
        StateActionNetwork((2,), 3, width=5, depth=3, initial_range=(-1, 2)),
        torch.randn(6, 2),
    )
    for action in range(3):
        hidden = torch.kron(torch.eye(3)[action], states)
        for weight in network.weights:
            hidden = (hidden @ weight.T).relu()
        torch.testing.assert_close(network(states)[:, action], hidden.sum(dim=1) / 5)


def run(config, *flags, **init_args):
    settings = json.dumps({key: {"init_args": value} for key, value in init_args.items()})
    before = set(Path().glob("runs/*"))
    main(["fit", "-c", f"dqn/{config}", "-c", settings, "--trainer.val_check_interval=1.0", *flags])
    (folder,) = set(Path().glob("runs/*")) - before
    return {
        tag: [value for _, value in points] for tag, points in read_scalars(folder).items()
    }, folder


@pytest.mark.parametrize("gamma", [0.3, 0.7])
def test_the_error_contracts_at_about_gamma(gamma):
    half_above = {
        "initial_center": [[3, 0, 0, 0], [0, 3, 0, 0], [0, 0, 0, 9]],
        "initial_distance": 0,
    }
    scalars, _ = run(
        "teacher",
        model={"gamma": gamma, "network": {"init_args": half_above}},
        data={"env_kwargs": {"gamma": gamma, "max_episode_steps": 200}}
        | {"env_steps_per_collect": 16_000, "total_env_steps": 16_000},
    )
    assert scalars["outer_loop/q_error"][0] == pytest.approx(0.5)
    assert scalars["outer_loop/weight_error"][0] == pytest.approx(3)
    assert scalars["outer_loop/contraction"] == pytest.approx([gamma], abs=0.05)


@pytest.mark.slow
def test_decaying_epsilon_solves_the_chain_where_none_does_not():
    decaying, _ = run("chain")
    greedy, _ = run("chain", "--epsilon.start=0", "--epsilon.end=0")
    assert decaying["outer_loop/suboptimal_share"][-1] == 0
    assert greedy["outer_loop/suboptimal_share"][-1] > 0


@pytest.mark.slow
def test_frozenlake_reaches_a_near_optimal_policy():
    _, folder = run("frozenlake")
    mdp, model = (
        TabularMDP.from_env(gym.make("FrozenLake-v1")),
        DQN.load_from_checkpoint(folder / "best.ckpt"),
    )
    policy = np.eye(4)[[model.act(state) for state in range(16)]]
    assert mdp.values(policy, 0.99)[0] == pytest.approx(0.5420, abs=0.02)


def epsilons(schedule, model=None, **options):
    """The ε of each outer loop but the first."""
    watch = AfterUpdate(lambda _, model, __: model.epsilon)
    data = options.pop("data", None) or teacher(**options)
    fit(data, schedule, TargetUpdate(10), watch, model=model or paper_dqn(**NEAR_TEACHER))
    assert all(len(set(watch.seen[first : first + 10])) == 1 for first in (9, 19, 29))
    return watch.seen[::10]


def chain(size):
    options = {"total_env_steps": 40, "warmup_env_steps": 0, "env_steps_per_collect": 1}
    data = lean_data("lightning_rl/Chain-v0", buffer_size=size, **options, n_step=1)
    return {"data": data, "model": paper_dqn((6,), 2)}


def test_equation_26_takes_its_inputs_from_the_run():
    schedule = partial(TheoremEpsilon, 0.25, initial_error=1, suboptimal_share=0.2)
    assert epsilons(schedule(), **chain(64)) == pytest.approx([1, 0.53125, 0.23828125, 0.0625])
    # C_d = 8 is four times |A|, which sixteen times the buffer makes up for.
    assert epsilons(schedule(mixing=(2, 0.5)), **chain(1024))[1] == pytest.approx(0.53125)
    with pytest.warns(UserWarning, match="clipped to 1: it gives 2.25"):
        assert epsilons(schedule(), **chain(256))[:3] == pytest.approx([1, 1, 0.7265625])
    with pytest.warns(UserWarning, match="is flat"):
        assert epsilons(schedule(), **chain(1)) == [0.0625] * 4


@pytest.mark.parametrize("options", [{"equation": 17, "suboptimal_share": 0.1}, {"equation": 23}])
def test_the_measured_schedules_follow_the_frozen_weights(options):
    mdp, model = TabularMDP.from_env(Teacher()), paper_dqn(lr=0.2, **NEAR_TEACHER)
    values = epsilons(TheoremEpsilon(0.25, **options), model, buffer_size=64)
    weights = model.network.weights[0].detach().numpy()
    greedy, q = q_values(weights, mdp.observations).argmax(axis=1), mdp.optimal_q(0.5)
    share = options.get("suboptimal_share", (q[range(50), greedy] < q.max(axis=1) - 1e-6).mean())
    reach = 0.25 * 8 * np.linalg.norm(weights - Teacher.optimal_weights) / 3
    assert model.epsilon == pytest.approx((reach - share) / (1 - share), abs=1e-6)
    assert len(set(values)) == 4


def test_a_measured_schedule_needs_a_known_q_star():
    with pytest.raises(ConfigurationError, match="Use equation=26"):
        fit(lean_data(Counter, total_env_steps=20), TheoremEpsilon(1e-4, equation=23))


def test_diagnostics_on_an_env_without_a_table():
    def change(trainer, model, batch):
        if trainer.global_step == 20:
            model.network.rows.data[0] = torch.tensor([0.0, 4.0])

    data = lean_data(
        partial(Counter, [1, 2]), total_env_steps=40, warmup_env_steps=0, env_steps_per_collect=2,
        n_step=1, batch_size=None,
    )  # fmt: skip
    model = frozen_dqn([[3, 0], [5, 0]], gamma=0.5)
    fit(data, AfterUpdate(change), OuterLoopDiagnostics(), EpsilonDecay(0, 0), model=model)
    logged = {
        name.removeprefix("outer_loop/"): value
        for name, value in model.trainer.callback_metrics.items()
    }
    assert (logged["weight_movement"], logged["action_churn"]) == (5, 0.5)
    assert (logged["predicted_q"], logged["realised_return"]) == (2.5, 2)
    assert "q_error" not in logged


@pytest.mark.parametrize(("patience", "episodes"), [(None, 12), (3, 5)])
def test_the_episode_cap_and_the_early_stop(patience, episodes):
    data = lean_data(
        Counter, total_env_steps=999, warmup_env_steps=0, env_steps_per_collect=1, n_step=1
    )
    fit(data, EpisodeLimit(12, window_episodes=2, patience_episodes=patience))
    assert data.env_steps == 3 * episodes
