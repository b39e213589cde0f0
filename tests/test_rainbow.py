import copy
import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor
from torch.testing import assert_close

from lightning_rl import DQN, Transition, functional
from lightning_rl.data import PrioritySampler
from lightning_rl.distributions import Categorical, Quantiles, ReturnDistribution
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks import MLP, Dueling, Noise, StateActionNetwork, add_noise
from lightning_rl.q_learning import Munchausen, QLearning
from lightning_rl.schedules import LinearDecay
from tests.helpers import Table, assert_same, fit, frozen_dqn, lean_data, lean_dqn
from tests.toy_envs import Counter

SUPPORT = torch.linspace(-2, 2, 5)


def step(reward=1.0, action=0, **optional):
    """From observation 0 to observation 1."""
    return Transition(
        tensor([[0.0]]),
        tensor([action]),
        tensor([reward]),
        tensor([[1.0]]),
        tensor([False]),
        **optional,
    )


def test_dueling_centres_the_advantages_of_each_atom():
    assert Dueling(nn.Identity(), 3)(tensor([[10.0, 1, 2, 6]])).tolist() == [[8, 9, 13]]
    two_atoms = tensor([[10.0, 20, 1, 0, 3, 8]])
    assert Dueling(nn.Identity(), 2)(two_atoms).tolist() == [[9, 16, 11, 24]]


@pytest.mark.parametrize(
    ("atom", "expected"),
    [
        (0.25, [0, 0, 0.75, 0.25, 0]),
        (1.0, [0, 0, 0, 1, 0]),
        (-2.0, [1, 0, 0, 0, 0]),
        (2.0, [0, 0, 0, 0, 1]),
        (7.0, [0, 0, 0, 0, 1]),
    ],
)
def test_the_projection_of_one_atom(atom, expected):
    projected = functional.project_onto_support(tensor([[atom]]), tensor([[1.0]]), SUPPORT)
    assert projected.tolist() == [expected]


@given(st.lists(st.floats(-4, 4, width=32) | st.integers(-2, 2), min_size=1, max_size=9))
def test_the_projection_keeps_the_mass_and_inside_the_support_the_mean(atoms):
    atoms = tensor([atoms], dtype=torch.float32)
    mass = torch.arange(1.0, atoms.numel() + 1).softmax(0)[None]
    projected = functional.project_onto_support(atoms, mass, SUPPORT)
    assert projected.min() >= 0
    assert_close(projected.sum(), tensor(1.0))
    assert_close((projected * SUPPORT).sum(), (mass * atoms.clamp(-2, 2)).sum())


def test_the_losses_on_worked_values():
    loss = functional.categorical_loss(tensor([[1.0, 1, 2]]).log(), tensor([[0.5, 0, 0.5]]))
    assert_close(loss, tensor([0.5 * math.log(2)]))
    # Levels 1/4 and 3/4; errors (-1, 4) and (-3, 2).
    quantiles, samples = tensor([[0.0, 2]]), tensor([[-1.0, 4]])
    assert functional.quantile_loss(quantiles, samples, 0).item() == (0.75 + 1 + 0.75 + 1.5) / 2
    huber = 0.75 * 0.5 + 0.25 * 3.5 + 0.25 * 2.5 + 0.75 * 1.5
    assert functional.quantile_loss(quantiles, samples, 1).item() == huber / 2


@pytest.mark.parametrize(
    ("rule", "mask", "expected"),
    [
        ("max", None, [2, 3]),
        ("double", None, [1, 2]),
        ("reversed_double", None, [1, 4]),
        ("max", tensor([[True, False]]), [1, 2]),
    ],
)
def test_a_distribution_follows_the_target_rule(rule, mask, expected):
    model = lean_dqn(
        (1,),
        2,
        network=Table([[0] * 4, [0, 2, 2, 4]]),
        gamma=0.5,
        target_rule=rule,
        distribution=Quantiles(num_quantiles=2),
    )
    model.network.body.rows.data[1] = tensor([5.0, 5, 0, 6])
    assert model.targets(step(next_action_mask=mask)).tolist() == [expected]


def test_munchausen_on_worked_values():
    ln = math.log
    rows = [[ln(1), ln(3)], [ln(2), ln(6)]]  # With τ = 1 both policies are (1/4, 3/4).
    settings = Munchausen(temperature=1, scale=0.5, floor=-1)
    scalar = frozen_dqn(rows, gamma=0.5, munchausen=settings)
    # The soft value of the next state is ln(2 + 6).
    assert_close(scalar.targets(step(action=1)), tensor([1 + 0.5 * ln(0.75) + 0.5 * ln(8)]))
    assert_close(scalar.targets(step(action=0)), tensor([1 - 0.5 + 0.5 * ln(8)]))
    spread = [[q + shift for q in row for shift in (-1, 1)] for row in rows]
    quantiles = lean_dqn(
        (1,),
        2,
        network=Table(spread),
        gamma=0.5,
        munchausen=settings,
        distribution=Quantiles(num_quantiles=2),
    )
    assert_close(quantiles.targets(step()), scalar.targets(step()) + tensor([[-0.5, 0.5]]))


def test_noise_is_the_papers_and_only_the_switch_turns_it_on():
    layer, x = add_noise(nn.Linear(4, 3), 0.5), torch.randn(2, 4)
    assert torch.equal(layer.train()(x), layer.mean(x))
    normal = tensor(np.random.default_rng(0).standard_normal((2, 7), np.float32))
    with Noise(layer.eval())(np.random.default_rng(0)):
        noisy = layer(x)
    for row, factors in enumerate(normal.sign() * normal.abs().sqrt()):
        weight = layer.mean.weight + 0.25 * torch.outer(factors[4:], factors[:4])
        assert_close(noisy[row], weight @ x[row] + layer.mean.bias + 0.25 * factors[4:])
    assert torch.equal(layer(x), layer.mean(x))


def test_noise_explores_in_each_env_and_never_in_evaluation():
    model, same = lean_dqn((4,), 3, noisy_std=2.0), np.ones((200, 4), np.float32)
    rng = np.random.default_rng(0)
    assert model.epsilon == 0
    assert len(set(model.behaviour_policy(same, rng))) == 3
    assert len(set(model.greedy_policy(same, rng))) == 1


@pytest.mark.parametrize(
    "options", [{}, {"loss": "squared"}, {"distribution": Categorical}, {"distribution": Quantiles}]
)
def test_importance_weights_apply_under_every_loss(options):
    model = lean_dqn((1,), 2, **options)
    learn = QLearning(model.network, model.target_network, loss=options.get("loss", "huber"))
    samples = [step(3.0, 0), step(-0.5, 1)]
    both = Transition(*map(torch.cat, zip(*(sample[:5] for sample in samples), strict=True)))
    first, second = (learn(sample).loss for sample in samples)
    update = learn(both._replace(weight=tensor([1.0, 0.25])))
    assert_close(update.loss, (first + 0.25 * second) / 2)
    errors = (
        torch.stack([first, second])
        if "distribution" in options
        else model.targets(both) - update.q
    )
    assert_close(update.priority, errors.abs())


class MeanAndSpread(ReturnDistribution):
    """A user's own: a mean, and an output that is left free."""

    outputs_per_action = 2

    def mean(self, outputs):
        return outputs[..., 0]

    def target(self, reward, discount, next_outputs, next_policy):
        return reward + discount * (next_policy * self.mean(next_outputs)).sum(1)

    def loss(self, outputs, target):
        return (self.mean(outputs) - target) ** 2


def own_torso(shape, outputs):
    return nn.Sequential(nn.Linear(*shape, 8), nn.Tanh(), nn.Linear(8, outputs))


@pytest.mark.parametrize(
    "distribution", [None, Categorical(low=0, high=9), Quantiles, MeanAndSpread]
)
def test_every_combination_trains_all_its_weights_and_reloads(distribution):
    choices = itertools.product([False, True], [None, 0.5], [None, Munchausen()])
    for dueling, noisy_std, munchausen in choices:
        parts = {"dueling": dueling, "noisy_std": noisy_std, "munchausen": munchausen}
        model = lean_dqn((4,), 2, network=own_torso, distribution=distribution, **parts)
        before = copy.deepcopy(model.network)
        data = lean_data("CartPole-v1", total_env_steps=40, n_step=3, sampler=PrioritySampler())
        fit(data, model=model).trainer.save_checkpoint("model.ckpt")
        assert not any(map(torch.equal, before.parameters(), model.network.parameters()))
        loaded, batch = DQN.load_from_checkpoint("model.ckpt"), data.replay_buffer[:]
        assert_same(loaded(batch.observation), model(batch.observation))
        assert_same(loaded.targets(batch), model.targets(batch))


def test_rainbow_trains_in_mixed_precision():
    model = lean_dqn((4,), 2, dueling=True, noisy_std=0.5, distribution=Categorical)
    data = lean_data("CartPole-v1", total_env_steps=40, sampler=PrioritySampler())
    fit(data, model=model, precision="bf16-mixed")
    assert model.latest_priorities.dtype == torch.float32


class Bandit(Counter):
    """Pays -1, 0 or 2 with probability 1/4, 1/2 and 1/4."""

    def step(self, action):
        return self._observation, self.np_random.choice([-1, 0, 0, 2]), True, False, {}


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (Categorical(low=-2, high=2, num_atoms=5), [0, 0.25, 0.5, 0, 0.25]),
        (Quantiles(num_quantiles=4, kappa=0), [-1, 0, 0, 2]),
    ],
    ids=["c51", "qr"],
)
@pytest.mark.slow
def test_a_bandits_rewards_are_recovered(distribution, expected):
    data = lean_data(
        partial(Bandit, actions=1), total_env_steps=4000, batch_size=256, env_steps_per_collect=10
    )
    network = Table([[0] * distribution.outputs_per_action])
    model = lean_dqn(
        (1,),
        1,
        network=network,
        distribution=distribution,
        optimizer=partial(torch.optim.Adam, lr=0.05),
        lr_scheduler=LinearDecay,
    )
    fit(data, model=model)
    learned = (
        network.rows[0].softmax(0) if isinstance(distribution, Categorical) else network.rows[0]
    )
    assert learned.tolist() == pytest.approx(expected, abs=0.03)


def pessimist(batch, discount, online, frozen):
    return batch.reward + discount * frozen(batch.next_observation).amin(1)


def test_a_target_rule_of_ones_own_is_used_and_saved():
    model = lean_dqn(
        (1,), 2, network=partial(MLP, hidden_sizes=[]), gamma=0.5, target_rule=pessimist
    )
    fit(lean_data(Counter, total_env_steps=9), model=model).trainer.save_checkpoint("a.ckpt")
    expected = 1 + 0.5 * model.target_network(tensor([[1.0]])).amin(1)
    assert_close(DQN.load_from_checkpoint("a.ckpt").targets(step()), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distribution": Quantiles, "loss": "squared"}, "Remove loss='squared'"),
        ({"distribution": Quantiles, "target_rule": pessimist}, "Remove distribution"),
        ({"munchausen": Munchausen(), "target_rule": pessimist}, "Remove munchausen"),
        ({"noisy_std": 0.5, "network": StateActionNetwork}, "StateActionNetwork has none"),
        ({"munchausen": True}, "must be Munchausen"),
        ({"dueling": True, "network": nn.Linear(1, 2)}, "last layer 3 outputs"),
        ({"distribution": partial(Categorical, low=1, high=1)}, "below high"),
    ],
)
def test_a_senseless_combination_is_refused_by_name(options, message):
    with pytest.raises(ConfigurationError, match=message):
        lean_dqn((1,), 2, **options)


def test_munchausen_refuses_masks():
    with pytest.raises(ConfigurationError, match="action masks"):
        lean_dqn((1,), 2, munchausen=Munchausen()).targets(
            step(next_action_mask=torch.ones(1, 2) > 0)
        )


def test_noise_leaves_a_ready_network_plain_and_trains_its_weights():
    network = own_torso((1,), 2)
    noisy = lean_dqn((1,), 2, network=network, noisy_std=0.5)
    assert not Noise(network)
    assert noisy.network[0].mean.weight is network[0].weight


def test_loaded_weights_do_not_bring_their_support():
    narrow, wide = (lean_dqn((1,), 2, distribution=Categorical(low=0, high=h)) for h in (1, 500))
    wide.load_state_dict(narrow.state_dict())
    assert_close(wide(torch.ones(1, 1)), 500 * narrow(torch.ones(1, 1)))


def test_the_rule_alone_takes_python_floats_as_a_dataloader_collates_them():
    network = nn.Linear(1, 2)
    learn, clean = QLearning(network, copy.deepcopy(network)), step()
    loss = learn(clean._replace(reward=clean.reward.double())).loss
    loss.backward()
    assert_close(loss, learn(clean).loss)


def test_the_rule_alone_learns_from_overridden_targets():
    class TowardsFive(QLearning):
        def targets(self, batch, dtype=None):
            return tensor([5.0])

    assert TowardsFive(Table([[1, 0]]), Table([[0, 0]]), loss="squared")(step()).loss == 8
