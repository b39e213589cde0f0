import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.data import ReplayBuffer, SamplerWithoutReplacement

from lightning_rl._torchrl.layout import from_steps
from lightning_rl.data import StepStorage, StepWriter
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.steps import Steps

GAMMA = 0.5


def play(rng, rows, envs, stack, end_rate):
    """Steps whose frames are stamped (env, episode, step), with every kind of ending."""
    episode, age = np.zeros(envs, int), np.zeros(envs, int)

    def opening(env):
        episode[env], age[env] = episode[env] + 1, 0
        first = [env, episode[env], 0]
        padding = [first, [0, 0, 0], rng.integers(200, 255, 3)][rng.integers(3)]
        return np.array([padding] * (stack - 1) + [first], np.uint8)

    current, history = [opening(env) for env in range(envs)], []
    for _ in range(rows):
        age += 1
        following = [np.vstack([current[e][1:], [e, episode[e], age[e]]]) for e in range(envs)]
        ending = np.where(rng.random(envs) < end_rate, rng.integers(1, 4, envs), 0)
        terminated, truncated, life_lost = (ending == kind for kind in (1, 2, 3))
        history.append(
            (
                np.array(current, np.uint8),
                rng.integers(5, size=envs),
                np.array(following, np.uint8),
                rng.integers(-3, 4, envs).astype(float),
                terminated,
                truncated,
                life_lost,
                rng.random((envs, 5)) < 0.5,
            )
        )
        current = [opening(e) if ending[e] in (1, 2) else following[e] for e in range(envs)]
    return Steps.stack(history).for_learning(clip_rewards=False)


def naive_transitions(steps, n_step):
    transitions = []
    for t in range(len(steps.reward) - n_step + 1):
        for env in range(steps.reward.shape[1]):
            reward = 0.0
            for k in range(n_step):
                last = (t + k, env)
                reward += GAMMA**k * steps.reward[last]
                if steps.terminated[last] or steps.truncated[last]:
                    break
            discount = 0.0 if steps.terminated[last] else GAMMA ** (k + 1)
            start = (steps.observation[t, env], steps.action[t, env], reward)
            end = (steps.next_observation[last], steps.terminated[last], discount)
            transitions.append((*start, *end, steps.next_action_mask[last]))
    return transitions


def assert_holds_the_latest(storage, transitions):
    assert len(storage) == min(len(transitions), storage.max_size)
    numbers = np.arange(len(transitions) - len(storage), len(transitions))
    if len(numbers):
        batch = storage.get(numbers % storage.max_size)
        for stored, expected in zip(
            batch, zip(*transitions[numbers[0] :], strict=True), strict=False
        ):
            np.testing.assert_array_equal(stored.numpy(), np.array(expected))


cases = {
    "seed": st.integers(0, 10_000),
    "size": st.integers(1, 40),
    "envs": st.integers(1, 3),
    "stack": st.integers(1, 4),
    "n_step": st.integers(1, 5),
    "end_rate": st.sampled_from([0.0, 0.1, 0.5, 1.0]),
    "pieces": st.lists(st.integers(1, 25), min_size=1, max_size=8),
}


@settings(max_examples=200)
@given(**cases)
def test_equals_a_naive_list_after_every_write_and_reload(
    seed, size, envs, stack, n_step, end_rate, pieces
):
    rng = np.random.default_rng(seed)
    steps = play(rng, sum(pieces), envs, stack, end_rate)
    options = {"num_envs": envs, "n_step": n_step, "gamma": GAMMA, "frame_stack": stack}
    storage, written = StepStorage(size, **options), 0
    for piece in pieces:
        storage.append(steps.between(written, written + piece))
        written += piece
        if rng.random() < 0.5:
            state, storage = storage.state_dict(), StepStorage(size, **options)
            storage.load_state_dict(state)
        assert_holds_the_latest(storage, naive_transitions(steps.between(0, written), n_step))


@settings(max_examples=60)
@given(**cases)
def test_a_saved_storage_can_be_poured_into_another(
    seed, size, envs, stack, n_step, end_rate, pieces
):
    steps = play(np.random.default_rng(seed), sum(pieces), envs, stack, end_rate)
    options = {"num_envs": envs, "n_step": n_step, "gamma": GAMMA, "frame_stack": stack}
    old, new = StepStorage(size, **options), StepStorage(1000, **options)
    old.append(steps)
    reader = StepStorage.reader(old.state_dict())
    for piece in reader.steps(reader.stored_rows, rows_at_once=3):
        new.append(piece)
    assert len(old) <= len(new) < len(old) + envs
    assert_holds_the_latest(new, naive_transitions(steps, n_step)[-len(new) :] if len(new) else [])


def test_frames_on_disk_are_the_same_and_leave_no_file(tmp_path):
    steps = play(np.random.default_rng(0), 90, 3, 4, 0.1)
    storage = StepStorage(100, num_envs=3, n_step=3, gamma=GAMMA, frame_stack=4, directory="frames")
    storage.append(steps)
    assert_holds_the_latest(storage, naive_transitions(steps, 3))
    assert list((tmp_path / "frames").iterdir()) == []


def test_samples_arrive_on_the_storage_device_as_uint8():
    storage = StepStorage(50, num_envs=2, frame_stack=4, device="meta")
    storage.append(play(np.random.default_rng(0), 40, 2, 4, 0.2))
    batch = storage.get(np.arange(50))
    assert {column.device.type for column in batch if column is not None} == {"meta"}
    assert (batch.observation.dtype, batch.observation.shape) == (torch.uint8, (50, 4, 3))


def test_serves_a_stock_replay_buffer_and_sampler():
    def new_buffer(size=100):
        return ReplayBuffer(
            storage=StepStorage(size, num_envs=2, gamma=GAMMA, frame_stack=4),
            writer=StepWriter(),
            sampler=SamplerWithoutReplacement(),
            collate_fn=lambda batch: batch,
        )

    steps, buffer = play(np.random.default_rng(0), 65, 2, 4, 0.1), new_buffer()
    buffer.extend(from_steps(steps))
    assert sorted(buffer.sample(100).index.tolist()) == list(range(100))
    buffer.dumps("replay")
    loaded = new_buffer()
    loaded.loads("replay")
    assert_holds_the_latest(loaded.storage, naive_transitions(steps, 1))
    with pytest.raises(CheckpointError, match="layout"):
        new_buffer(50).loads("replay")


def test_only_the_filled_part_is_saved(tmp_path):
    storage = StepStorage(1_000_000, frame_stack=4)
    storage.append(play(np.random.default_rng(0), 10, 1, 4, 0.0))
    storage.dumps(tmp_path)
    assert (tmp_path / "steps.pt").stat().st_size < 20_000


def test_observations_that_are_no_sliding_stack_are_refused():
    steps = play(np.random.default_rng(0), 5, 1, 4, 0.0)
    with pytest.raises(ConfigurationError, match="sliding stack"):
        StepStorage(10, frame_stack=4).append(steps._replace(next_observation=steps.observation))
