"""A recipe means the same on any number of ranks, and an update waits only for its gradients."""

import os
from collections import Counter
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from torch import distributed, nn

from lightning_rl import DQN, OnlineDataModule, RunCheckpoints, TargetUpdate, Transition
from lightning_rl.data import PrioritySampler
from tests.helpers import AfterUpdate, assert_same, fit, lean_data, lean_dqn, make_trainer
from tests.jobs import Job

SHORT = ["fit", "-c", "dqn/cartpole", "--data.total_env_steps=1400", "--data.val_episodes=2"]
SHORT += ["--trainer.val_check_interval=1.0", "--run_folder=run"]
TWO = {"strategy": "ddp", "devices": 2}


def on_two_ranks(work, *arguments):
    """What each rank returned."""
    Job(2, work, *arguments, work=keep).output()
    return [torch.load(f"rank{rank}.pt", weights_only=False) for rank in range(2)]


def keep(work, *arguments):
    L.seed_everything(0)
    torch.save(work(*arguments), f"rank{os.environ['RANK']}.pt")


@pytest.mark.parametrize(
    ("ranks", "totals"),
    [(2, "num_envs 2, batch_size 128,"), (3, "num_envs 3 (rounded from 2), batch_size 129 (")],
)
@pytest.mark.slow
def test_totals_keep_the_updates_and_say_what_was_rounded(ranks, totals):
    said = Job(ranks, *SHORT).output()
    assert totals in said
    assert "loses" not in said
    assert torch.load("run/last.ckpt")["global_step"] == (1400 - 800) // 6


def three_lines():
    data = OnlineDataModule("CartPole-v1", total_env_steps=1000, updates_per_collect=1)
    make_trainer(**TWO).fit(model := DQN(data.observation_shape, data.num_actions), data)
    return model.trainer.global_step


def test_two_ranks_make_the_updates_of_one_with_nothing_set():
    assert on_two_ranks(three_lines) == [(1000 - 200) // 8] * 2


def normalising(shape, outputs):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, outputs))


def new_dqn(**parts):
    torch.manual_seed(0)
    return lean_dqn((4,), 2, optimizer=partial(torch.optim.SGD, lr=0.1), **parts)


def cartpole(steps, **options):
    sizes = {"total_env_steps": steps, "warmup_env_steps": 40, "counts": "total", "seed": 0}
    return lean_data("CartPole-v1", **sizes, **options)


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def each_update(parts, has_priorities):
    data = cartpole(80, sampler=PrioritySampler() if has_priorities else None)
    watch = AfterUpdate(lambda _, model, batch: (batch, weights(model)))
    fit(data, watch, model=new_dqn(**parts), **TWO)
    return watch.seen


@pytest.mark.parametrize(
    ("parts", "has_priorities"),
    [({}, True), ({"scale_observations": True, "scale_rewards": True}, False)],
    ids=["priorities", "scales"],
)
def test_two_ranks_update_as_one_does_on_both_halves_of_the_batch(parts, has_priorities):
    first, second = on_two_ranks(each_update, parts, has_priorities)
    whole = [
        Transition(*(None if a is None else torch.cat([a, b]) for a, b in zip(x, y, strict=True)))
        for (x, _), (y, _) in zip(first, second, strict=True)
    ]
    assert len(whole[0].reward) == 128
    assert not has_priorities or len(whole[-1].weight.unique()) > 1
    alone = new_dqn(**parts)
    make_trainer(TargetUpdate(10), max_epochs=1).fit(alone, iter(whole))
    assert_same(first[-1][1], second[-1][1])
    torch.testing.assert_close(weights(alone), first[-1][1])


def with_batch_norm():
    options = {"model": new_dqn(network=normalising), "val_check_interval": 1.0, **TWO}
    model = fit(cartpole(840, val_episodes=12), RunCheckpoints("run"), **options)
    return model.trainer.callback_metrics["val/return"].item(), weights(model)


def test_with_batch_norm_the_score_is_that_of_the_saved_weights():
    (score, first), (_, second) = on_two_ranks(with_batch_norm)
    assert_same(first, second)
    assert_same(first, torch.load("run/best.ckpt")["state_dict"])
    model, data = new_dqn(network=normalising), cartpole(840, val_episodes=12)
    model.load_state_dict(first)
    (alone,) = make_trainer(limit_val_batches=1.0).validate(model, data, verbose=False)
    assert alone["val/return"] == pytest.approx(score)


class Counts(L.Callback):
    """Reads the process group's own count of collective calls, which nothing can go around."""

    def on_train_batch_end(self, trainer, *_):
        self.calls = getattr(self, "calls", {})
        self.calls[trainer.global_step] = distributed.group.WORLD._get_sequence_number_for_group()


def collective_calls():
    model, counts = new_dqn(scale_observations=True, scale_rewards=True), Counts()
    fit(cartpole(40 + 8 * 1005, batch_size=8), RunCheckpoints("run"), counts, model=model, **TWO)
    return counts.calls[1005] - counts.calls[5]


@pytest.mark.slow
def test_a_thousand_updates_make_few_collective_calls_beside_their_gradients():
    calls, _ = on_two_ranks(collective_calls)
    assert 1000 <= calls < 1100


class GlobalNoise(gym.RewardWrapper):
    def reward(self, reward):
        return np.random.normal() + torch.randn(()).item()


def noisy_rewards():
    fit(data := cartpole(80, wrappers=[GlobalNoise], n_step=1), **TWO)
    return data.replay_buffer[:30].reward.tolist()


def test_envs_that_draw_from_the_global_generators_differ_among_the_ranks():
    first, second = on_two_ranks(noisy_rewards)
    assert set(Counter(first + second).values()) == {1}


def whole_buffers():
    """Ranks whose buffers differ in length, as when one has restored more than the other."""
    rows = 3 + int(os.environ["RANK"])
    seen, flags = torch.arange(rows * 4.0).view(rows, 4), torch.zeros(rows, dtype=torch.bool)
    batch = Transition(seen, flags.long(), torch.ones(rows), seen, flags)
    make_trainer(max_epochs=1, **TWO).fit(model := DQN((4,), 2), iter([batch]))
    return weights(model)


def test_scales_are_learnt_from_batches_of_unequal_size():
    first, second = on_two_ranks(whole_buffers)
    assert_same(first, second)
    # The rows 0, 4, 8 and 0, 4, 8, 12, and the first once more
    assert first["network.observation_scales.0.center"][0] == 36 / 8
