import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lightning_rl.data import PrioritySampler, StepStorage, StepWriter
from lightning_rl.data.replay.priorities import SumTree
from lightning_rl.steps import Steps
from tests.helpers import AfterUpdate, assert_same, fit, frozen_dqn, lean_data
from tests.toy_envs import Counter


@given(st.dictionaries(st.integers(0, 40_000), st.integers(1, 9), min_size=1))
def test_the_tree_agrees_with_a_running_sum(masses):
    tree, flat = SumTree(), np.zeros(40_001)
    for index, mass in masses.items():
        tree.set(np.array([index]), mass)
        flat[index] = mass
    points = np.arange(0, flat.sum(), 0.5)
    assert tree.total == flat.sum()
    assert tree.find(points).tolist() == flat.cumsum().searchsorted(points, "right").tolist()
    assert tree.find(np.array([tree.total])).tolist() == [max(masses)]


def test_frequencies_and_weights_follow_the_priorities():
    sampler, errors = PrioritySampler(alpha=0.5, beta_start=0.5), np.arange(1.0, 101) ** 2
    sampler.extend(torch.arange(100))
    sampler.update_priority(torch.arange(100), errors)
    sampler.extend(100)  # A new one gets the highest.
    mass = np.append(np.arange(1.0, 101), 100)
    drawn = torch.cat([sampler.sample(None, 32)[0] for _ in range(2000)])
    assert chisquare(drawn.bincount(), len(drawn) * mass / mass.sum()).pvalue > 0.1
    for sampler.progress, beta in [(0, 0.5), (0.5, 0.75), (1, 1)]:
        index, info = sampler.sample(None, 8)
        weight = (101 * mass[index] / mass.sum()) ** -beta
        np.testing.assert_allclose(info["priority_weight"], weight / weight.max(), rtol=1e-5)


def numbered(first, count):
    number, never = (
        np.arange(first, first + count, dtype=np.float32)[:, None],
        np.zeros((count, 1), bool),
    )
    return Steps(number[..., None], never.astype(int), number[..., None] + 1, number, never, never)


def test_a_wrapped_buffer_saved_and_loaded_twice_goes_on_alike():
    def new_buffer():
        parts = {"storage": StepStorage(100), "sampler": PrioritySampler(), "writer": StepWriter()}
        return ReplayBuffer(**parts, collate_fn=lambda batch: batch, generator=torch.Generator())

    buffer = copy = new_buffer()
    buffer.extend(numbered(0, 130))
    buffer.update_priority(torch.arange(100), 9 * torch.rand(100))
    for _ in range(2):
        state, copy = copy.state_dict(), new_buffer()
        copy.load_state_dict(state)
    for each in (buffer, copy):
        assert each.extend(numbered(130, 1)).tolist() == [30]
    assert_same(copy.sampler.state_dict(), buffer.sampler.state_dict())
    assert_same(copy.sample(64, return_info=True), buffer.sample(64, return_info=True))


@pytest.mark.parametrize("own", [False, True])
def test_a_run_samples_by_td_error_and_anneals_its_weights(own):
    sampler = PrioritySampler(alpha=1, beta_start=0)
    where = {"sampler": sampler, "buffer_size": 50}
    if own:
        where = {"replay_buffer": ReplayBuffer(storage=LazyTensorStorage(50), sampler=sampler)}
    data = lean_data(
        lambda: Counter(rewards=(1, 9)),
        total_env_steps=200,
        updates_per_collect=3,
        batch_size=1000,
        n_step=1,
        **where,
    )
    watch = AfterUpdate(lambda _, __, batch: batch)
    fit(data, watch, model=frozen_dqn([[0, 0]]))
    reward, weight = watch.seen[-1].reward, watch.seen[-1].weight
    assert (reward == 9).float().mean() == pytest.approx(0.9, abs=0.02)
    torch.testing.assert_close(weight, 1 / reward)
