import copy

import pytest
import torch
from torch import nn

from lightning_rl import DQN, EpsilonDecay, TargetUpdate
from lightning_rl.errors import ConfigurationError
from tests.helpers import AfterUpdate, assert_same, fit, lean_data, lean_dqn, make_trainer


def cartpole(**options):
    return lean_data("CartPole-v1", total_env_steps=80, warmup_env_steps=16, **options)


def is_refreshed(trainer, model, batch):
    return all(map(torch.equal, model.network.parameters(), model.target_network.parameters()))


def test_refreshes_come_on_the_period_whatever_the_round():
    watch = AfterUpdate(is_refreshed)
    fit(cartpole(updates_per_collect=4), TargetUpdate(7), watch)
    assert [update for update, equal in enumerate(watch.seen, 1) if equal] == [7, 14, 21, 28]


def test_polyak_moves_once_an_update_under_gradient_accumulation():
    model = lean_dqn((4,), 2)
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
        model=lean_dqn((4,), 2, network=network),
        val_check_interval=2,
    )
    outputs, states = zip(*watch.seen, strict=True)
    assert_same(*states[4])
    assert_same(outputs[:4], [outputs[0]] * 4)
    assert_same(outputs[4:], [outputs[4]] * 4)
    assert not torch.equal(outputs[3], outputs[4])
    assert network[1].num_batches_tracked == 8


@pytest.mark.parametrize(("options", "share"), [({}, 0.1), ({"copy_buffers": True}, 1.0)])
def test_statistics_move_by_tau_unless_they_are_copied(options, share):
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    model, expected = lean_dqn((4,), 2, network=network), copy.deepcopy(network.state_dict())
    watch = AfterUpdate(lambda _, model, __: copy.deepcopy(model.network.state_dict()))
    fit(cartpole(), TargetUpdate(3, tau=0.1, **options), watch, model=model)
    for online in watch.seen[2::3]:
        for name, value in online.items():
            step = share if "running" in name else 0.1
            is_count = name.endswith("num_batches_tracked")
            expected[name] = value if is_count else (1 - step) * expected[name] + step * value
    torch.testing.assert_close(model.target_network.state_dict(), expected)


def fit_until(updates, every_n_updates, ckpt_path=None):
    """ε, the outer loops and whether the target is fresh, after each update. Saves `last.ckpt`."""
    clock = TargetUpdate(every_n_updates)
    watch = AfterUpdate(
        lambda trainer, model, batch: (
            model.epsilon,
            clock.outer_loops(trainer),
            is_refreshed(trainer, model, batch),
        )
    )
    trainer = make_trainer(clock, EpsilonDecay(1.0, 0.05, outer_loops=10), watch, max_steps=updates)
    data = lean_data("CartPole-v1", total_env_steps=2000, warmup_env_steps=16)
    trainer.fit(lean_dqn((4,), 2), data, ckpt_path=ckpt_path)
    trainer.save_checkpoint("last.ckpt")
    return watch.seen


def test_a_finished_decay_stays_finished_when_a_resume_lengthens_the_interval():
    fit_until(60, every_n_updates=5)
    resumed = fit_until(110, every_n_updates=50, ckpt_path="last.ckpt")
    assert [epsilon for epsilon, _, _ in resumed] == pytest.approx([0.05] * 50)


def test_outer_loops_count_the_refreshes_made_under_every_interval():
    refreshes, ckpt_path = 0, None
    for updates, every_n_updates in (12, 5), (45, 20), (53, 3), (58, 3):
        for epsilon, loops, refreshed in fit_until(updates, every_n_updates, ckpt_path):
            refreshes += refreshed
            assert loops == refreshes
            assert epsilon == pytest.approx(1 - 0.95 * refreshes / 10)
        ckpt_path = "last.ckpt"
    assert refreshes > 4


def test_a_module_that_drops_it_is_told_so():
    class Forgets(DQN):
        def configure_callbacks(self):
            return []

    data = cartpole()
    with pytest.raises(ConfigurationError, match=r"keep what super"):
        make_trainer().fit(Forgets((4,), 2), data)
    assert data.env_steps == 0


@pytest.mark.parametrize("arguments", [(0,), (10, 0.0), (10, 1.5)])
def test_values_out_of_range_are_refused(arguments):
    with pytest.raises(ConfigurationError, match="must be"):
        TargetUpdate(*arguments)
