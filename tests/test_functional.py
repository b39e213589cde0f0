import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Categorical
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

from lightning_rl import DQN, Transition, functional
from lightning_rl.networks import MLP


def one_transition(reward=1.0, terminated=False, mask=None):
    zero = torch.zeros(1)
    mask = None if mask is None else torch.tensor([mask], dtype=torch.bool)
    return Transition(
        zero, zero, torch.tensor([reward]), zero, torch.tensor([terminated]), None, mask
    )


def target(rule, batch, gamma, online, frozen):
    discount = functional.bootstrap_discount(batch, gamma)
    online, frozen = torch.tensor([online]), torch.tensor([frozen])
    return rule(batch, discount, lambda _: online, lambda _: frozen).item()


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (functional.max_target, 2.0),
        (functional.double_target, 1.5),
        (functional.reversed_double_target, 2.5),
    ],
)
def test_each_rule_selects_and_evaluates_with_the_right_network(rule, expected):
    assert target(rule, one_transition(), 0.5, online=[5.0, 3.0], frozen=[1.0, 2.0]) == expected


@pytest.mark.parametrize("rule", [functional.max_target, functional.double_target])
def test_illegal_actions_are_not_bootstrapped_from(rule):
    q = [1.0, 100.0, 3.0]
    assert target(rule, one_transition(0.0, mask=[1, 0, 1]), 1.0, q, q) == 3
    assert target(rule, one_transition(7.0, terminated=True, mask=[0, 0, 0]), 1.0, q, q) == 7


def test_losses_are_per_sample_and_halved():
    value, goal = torch.tensor([0.5, 3.0]), torch.zeros(2)
    assert functional.squared_loss(value, goal).tolist() == [0.125, 4.5]
    assert functional.huber_loss(value, goal).tolist() == [0.125, 2.5]
    assert functional.weighted_mean(value, torch.tensor([2.0, 1.0])) == 2


@pytest.mark.parametrize("rule", ["max", "double"])
def test_td_errors_agree_with_torchrl(rule):
    model = DQN((3,), 4, gamma=0.9, target_rule=rule, network=MLP((3,), 4))
    actor = QValueActor(model.network, in_keys=["observation"], spec=Categorical(4))
    oracle = DQNLoss(actor, double_dqn=rule == "double", loss_function="l2", reduction="none")
    oracle.make_value_estimator(gamma=0.9)
    HardUpdate(oracle, value_network_update_interval=1)
    with torch.no_grad():  # Both targets keep the old weights.
        for weight in model.network.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    terminated, truncated = torch.rand(2, 64) < 0.3
    batch = Transition(
        torch.randn(64, 3), torch.randint(4, (64,)), torch.randn(64), torch.randn(64, 3), terminated
    )
    after = {"observation": batch.next_observation, "reward": batch.reward[:, None]}
    after |= {"terminated": terminated[:, None], "done": (terminated | truncated)[:, None]}
    data = TensorDict({"observation": batch.observation, "action": batch.action, "next": after}, 64)

    ours = functional.action_value(model(batch.observation), batch.action) - model.targets(batch)
    torch.testing.assert_close(ours**2, oracle(data)["loss"].reshape(-1))
