"""TorchRL's samplers and buffers in our datamodule."""

import pytest
import torch
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs import GymWrapper, ObservationNorm, RewardScaling

from lightning_rl import RunCheckpoints
from lightning_rl.data import PrioritySampler
from lightning_rl.errors import ConfigurationError
from tests.helpers import assert_same, batches_of, fit, lean_data, lean_dqn
from tests.toy_envs import Counter, Stamped


def stamped(total_env_steps=300, **options):
    options = {"warmup_env_steps": 60, "batch_size": 16, "seed": 0, **options}
    return lean_data(Stamped, total_env_steps=total_env_steps, **options)


def own(sampler=None, ndim=1, kind=ReplayBuffer, **options):
    buffer = kind(storage=LazyTensorStorage(90, ndim=ndim), sampler=sampler, **options)
    return {"replay_buffer": buffer}


SLICES = {
    "one env": lambda: {"sampler": SliceSampler(slice_len=4), "buffer_size": 70},
    "three envs": lambda: {"sampler": SliceSampler(num_slices=4), "buffer_size": 70, "num_envs": 3},
    "by done": lambda: {
        "sampler": SliceSampler(slice_len=4, end_key=("next", "done")),
        "num_envs": 2,
    },
    "cached": lambda: {"sampler": SliceSampler(slice_len=4, cache_values=True), "buffer_size": 70},
    "no replacement": lambda: {
        "sampler": SliceSamplerWithoutReplacement(slice_len=4),
        "num_envs": 2,
    },
    "own": lambda: own(SliceSampler(slice_len=4)),
    "own, three envs": lambda: {**own(SliceSampler(slice_len=4), ndim=2), "num_envs": 3},
    "own tensordict": lambda: own(SliceSampler(slice_len=4), kind=TensorDictReplayBuffer),
}


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
@pytest.mark.parametrize("case", SLICES)
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_slice_is_consecutive_steps_of_one_episode(case, n_step):
    batches = batches_of(stamped(n_step=n_step, **SLICES[case]()), model=lean_dqn((2,), 2, gamma=1))
    for batch in batches:
        stamp, age = batch.observation.view(-1, 4, 2).unbind(-1)
        assert (stamp == stamp[:, :1]).all()
        assert (age.diff() == 1).all()
        length, reached = 5 + stamp.flatten() % 4, batch.next_observation[:, 1]
        assert torch.equal(reached, torch.minimum(age.flatten() + n_step, length))
        assert torch.equal(batch.terminated, (reached == length) & (stamp.flatten() % 3 > 0))
    seen = torch.cat([batch.observation for batch in batches])
    assert (seen[:, 1] + 1 == 5 + seen[:, 0] % 4).any()  # An episode's last step is reached,
    assert len(seen[:, 0].unique()) > 20  # and so are episodes from all through the run.


def test_slices_keep_their_time_dimension_and_their_marks():
    sampler = SliceSampler(slice_len=8, output_layout="batch_time", strict_length=False)
    batch = batches_of(stamped(sampler=sampler, num_envs=2, as_tensordict=True))[-1]
    assert batch.shape == (2, 8)
    assert batch["is_init"][:, 0].all()
    for row in batch:
        assert (row["observation"][row["collector", "mask"], 1].diff() == 1).all()

    flat = batches_of(stamped(sampler=SliceSampler(slice_len=4), as_tensordict=True))[-1]
    assert flat["next", "done"].view(4, 4)[:, -1].all()
    assert flat["collector", "traj_ids"].view(4, 4).diff().eq(0).all()


def test_a_sampler_without_replacement_gives_each_transition_once():
    sampler = SamplerWithoutReplacement(drop_last=True)
    data = stamped(68, sampler=sampler, buffer_size=64, updates_per_collect=4, n_step=1)
    assert sorted(torch.cat([batch.index for batch in batches_of(data)]).tolist()) == [*range(64)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": SliceSampler(slice_len=16)}, "Choose shorter slices"),
        ({"sampler": SliceSampler(slice_len=5)}, "batch_size that they divide"),
        ({**own(SliceSampler(slice_len=4)), "num_envs": 2}, "Give its storage ndim=2"),
        ({**own(PrioritySampler(), ndim=2), "num_envs": 2}, "ndim=1"),
        ({"replay_buffer": LazyTensorStorage(9)}, "must be a built one"),
    ],
)
def test_parts_that_cannot_work_together_are_named(options, message):
    with pytest.raises(ConfigurationError, match=message):
        fit(stamped(**options))


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
def test_a_users_buffer_receives_torchrls_layout(kind):
    buffer = kind(storage=LazyMemmapStorage(90, scratch_dir="replay"))
    options = {"total_env_steps": 12, "warmup_env_steps": 0, "n_step": 2, "as_tensordict": True}
    data = lean_data(Counter, replay_buffer=buffer, **options)
    assert data.replay_buffer is buffer
    fit(data, model=lean_dqn((1,), 2, gamma=0.5))
    stored = buffer[:6]
    assert stored["observation"].flatten().tolist() == [0, 1, 2] * 2
    assert stored["next", "observation"].flatten().tolist() == [2, 3, 3] * 2
    assert stored["next", "reward"].tolist() == [[1.5], [1.5], [1]] * 2
    assert stored["next", "terminated"].flatten().tolist() == [False, True, True] * 2
    assert stored["collector", "traj_ids"].tolist() == [0, 0, 0, 1, 1, 1]


def test_a_users_buffer_applies_its_own_transform():
    options = own(transform=RewardScaling(0.0, 3.0, in_keys=[("next", "reward")]))
    data = lean_data(Counter, total_env_steps=40, n_step=1, **options)
    assert batches_of(data)[-1].reward.unique().tolist() == [3]


def inverse():
    return ObservationNorm(0.0, 2.0, in_keys=[], in_keys_inv=[("next", "reward")])


@pytest.mark.parametrize(
    "options",
    [
        *(SLICES[case] for case in ("three envs", "no replacement", "own", "own, three envs")),
        lambda: {**own(PrioritySampler(), kind=TensorDictReplayBuffer), "as_tensordict": True},
        lambda: {"as_tensordict": True, "updates_per_collect": 3},
        lambda: own(transform=inverse()),
    ],
)
@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
def test_a_run_with_torchrls_parts_resumes_exactly(options):
    def run(folder, last=None, **limits):
        torch.manual_seed(0)
        model = lean_dqn((2,), 2, optimizer=torch.optim.Adam)
        data = stamped(**options())
        return fit(data, RunCheckpoints(folder), model=model, ckpt_path=last, **limits).state_dict()

    run("stopped", max_steps=13)
    assert_same(run("stopped", "stopped/last.ckpt"), run("straight"))


@pytest.mark.parametrize("as_tensordict", [False, True])
def test_rows_that_are_in_a_buffer_already_must_have_our_entries(as_tensordict):
    options = {**own(), "as_tensordict": as_tensordict}
    fit(stamped(70, **options))
    fit(stamped(70, **options))
    assert len(options["replay_buffer"]) == 90

    options |= own()
    options["replay_buffer"].extend(
        GymWrapper(Stamped(), categorical_action_encoding=True).rollout(4)
    )
    with pytest.raises(ConfigurationError, match="rows already in the replay_buffer lack"):
        fit(stamped(**options))
