import copy

import pytest
import torch
from torch import nn

from lightning_rl import DQN, OnlineDataModule, TargetUpdate
from lightning_rl.errors import ConfigurationError
from tests.helpers import AfterUpdate, assert_same, fit, make_trainer


def cartpole(**options):
    return OnlineDataModule("CartPole-v1", total_env_steps=80, warmup_env_steps=16, **options)


def is_refreshed(trainer, model, batch):
    return all(map(torch.equal, model.network.parameters(), model.target_network.parameters()))


def test_refreshes_come_on_the_period_whatever_the_round():
    watch = AfterUpdate(is_refreshed)
    fit(cartpole(updates_per_collect=4), TargetUpdate(7), watch)
    assert [update for update, equal in enumerate(watch.seen, 1) if equal] == [7, 14, 21, 28]


def test_polyak_moves_once_an_update_under_gradient_accumulation():
    model = DQN((4,), 2)
    expected = model.network.layers[0].weight.detach().clone()
    watch = AfterUpdate(lambda _, model, __: model.network.layers[0].weight.detach().clone())
    fit(cartpole(), TargetUpdate(1, tau=0.1), watch, model=model, accumulate_grad_batches=2)
    for online in watch.seen[1::2]:
        expected = 0.9 * expected + 0.1 * online
    torch.testing.assert_close(model.target_network.layers[0].weight, expected)


def test_batch_norm_and_dropout_are_copied_and_then_frozen():
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
    probe = torch.randn(5, 4)

    def observe(trainer, model, batch):
        states = (model.network.state_dict(), model.target_network.state_dict())
        return model.target_network(probe), copy.deepcopy(states)

    watch = AfterUpdate(observe)
    fit(
        cartpole(),
        TargetUpdate(5),
        watch,
        model=DQN((4,), 2, network=network),
        val_check_interval=2,
    )
    outputs, states = zip(*watch.seen, strict=True)
    assert_same(*states[4])
    assert_same(outputs[:4], [outputs[0]] * 4)
    assert_same(outputs[4:], [outputs[4]] * 4)
    assert not torch.equal(outputs[3], outputs[4])
    assert network[1].num_batches_tracked == 8


def test_a_fit_without_it_names_the_line_to_add():
    data = cartpole()
    with pytest.raises(ConfigurationError, match=r"TargetUpdate\(every_n_updates=50\)"):
        make_trainer().fit(DQN((4,), 2), data)
    assert data.env_steps == 0


@pytest.mark.parametrize("arguments", [(0,), (10, 0.0), (10, 1.5)])
def test_values_out_of_range_are_refused(arguments):
    with pytest.raises(ConfigurationError, match="must be"):
        TargetUpdate(*arguments)
