"""Costs stay bounded, and an absurd size is refused before any work."""

import gc
import re
import resource
import sys
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

from lightning_rl import EpisodeLimit, OnlineDataModule, RunCheckpoints
from lightning_rl._utils import memory
from lightning_rl._utils.sizes import LIMITS
from lightning_rl.cli import main
from lightning_rl.data import StepStorage
from lightning_rl.errors import ConfigurationError
from lightning_rl.steps import Steps
from tests.helpers import ROOT, fit, lean_data
from tests.toy_envs import Counter

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It limits the address space.")


class Wide(Counter):
    def __init__(self, states=3, actions=2, masked=False):
        super().__init__(actions=actions)
        self.observation_space = spaces.Discrete(states)
        self.info = {"action_mask": np.ones(actions, bool)} if masked else {}

    def reset(self, **options):
        return self.observation_space.n - 1, self.info

    def step(self, action):
        return action % self.observation_space.n, 1.0, False, False, self.info


@pytest.fixture
def two_gigabytes():
    """As `ulimit -v` would leave."""
    gc.collect()  # Or what an earlier test left would be freed, and add to the room.
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def short(env, **options):
    return lean_data(env, total_env_steps=40, warmup_env_steps=16, batch_size=4, **options)


def test_masks_are_not_touched_until_used():
    before = psutil.Process().memory_info().rss
    data = short(partial(Wide, actions=5000, masked=True), buffer_size=200_000)
    fit(data)
    assert data.replay_buffer[:].next_action_mask.all()
    assert psutil.Process().memory_info().rss - before < 0.5 * 200_000 * 5000


@on_linux
def test_masks_are_counted(two_gigabytes):
    with pytest.raises(ConfigurationError, match=r"2\.5 GB.*masks of 5,000 entries"):
        fit(short(partial(Wide, actions=5000, masked=True), buffer_size=500_000))


@on_linux
def test_discrete_observations_are_stored_as_indices(two_gigabytes):
    fit(data := short(partial(Wide, states=50_000), n_step=1))
    stored = data.replay_buffer[:]
    assert stored.observation.shape == (40, 50_000)
    assert stored.observation[0].nonzero().tolist() == [[49_999]]
    assert torch.equal(stored.next_observation.argmax(1), stored.action)


@on_linux
def test_with_a_folder_the_first_frames_of_episodes_are_on_disk_too():
    def anonymous_bytes():
        with open("/proc/self/status") as status:
            return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status.read())[1])

    storage, frames = StepStorage(1000, directory="frames"), np.ones((10, 1, 100_000), np.uint8)
    ones, before = np.ones((10, 1), bool), anonymous_bytes()
    for number in range(100):
        storage.append(Steps(frames * number, ones * 1, frames, ones * 1.0, ones, ~ones))
    assert anonymous_bytes() - before < 0.3 * 1000 * 100_000
    assert storage.get([0, 555, 999]).observation[:, 0].tolist() == [0, 55, 99]


@on_linux
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("fit -c dqn/cartpole --data.batch_size=30000000", "batch_size"),
        ("fit -c dqn/cartpole --data.batch_size=5e6", "batch_size"),
        ("fit -c dqn/cartpole --data.n_step=1000000000", "n_step"),
        ("fit -c dqn/cartpole --data.updates_per_collect=1000000000000", "updates_per_collect"),
        ("fit -c dqn/cartpole --data.val_episodes=1000000000000", "val_episodes"),
        ("fit -c dqn/cartpole --data.total_env_steps=1e18", "total_env_steps"),
        ("fit -c dqn/cartpole --trainer.devices=1e6", "devices"),
        (
            f"fit -c dqn/cartpole --data.env={__name__}.Wide --data.env_kwargs.states=1e10",
            "above the limit",
        ),
        (
            f"fit -c dqn/cartpole --data.env={__name__}.Wide --data.env_kwargs.actions=1e10",
            "above the limit",
        ),
        ("study studies/td_width --out=study --jobs=1000000000000", "--jobs"),
        ("play --ckpt_path=best.ckpt --episodes=1000000000000", "--episodes"),
    ],
)
def test_an_absurd_size_gets_one_message(arguments, named, two_gigabytes, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


def test_an_episode_limit_reads_each_score_at_most_twice():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            Counted.reads += np.size(found)
            return found

        def __iter__(self):
            return iter(self[:])

    class Scored(OnlineDataModule):
        episode_scores = property(lambda self: Counted(super().episode_scores))

    fit(Scored(Counter, total_env_steps=900), EpisodeLimit(10**6, patience_episodes=10**6))
    assert 300 <= Counted.reads <= 600


def test_an_endless_episode_keeps_a_bounded_log_and_says_what_that_costs(monkeypatch, capsys):
    monkeypatch.setitem(LIMITS, "replayed_steps", 100)
    for budget, ckpt_path in [(400, None), (440, "run/last.ckpt")]:
        data = lean_data(partial(Counter, ending=None), total_env_steps=budget)
        fit(data, RunCheckpoints("run"), ckpt_path=ckpt_path)
        assert len(data.collector._replayable._actions) <= 8 * (100 + 8)
    assert "gone over 100 steps without a new seed" in capsys.readouterr().out


def test_the_manual_states_each_limit():
    rows = re.findall(r"<!-- (\w+) --> ?([\d,]+)", (ROOT / "docs/limits.md").read_text())
    assert {name: int(number.replace(",", "")) for name, number in rows} == LIMITS


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("5:cpu:/\n4:memory:/slurm/job", "memory/slurm/memory.limit_in_bytes"),
    ],
    ids=["nested", "version 1"],
)
def test_the_memory_limit_of_any_enclosing_cgroup_is_seen(groups, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"{psutil.Process().memory_info().rss + 10**8}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(groups)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    assert memory.free_memory() == pytest.approx(10**8, rel=0.2)
