"""Envs in workers, a user's own vector env, and a simulator that exists only once."""

import multiprocessing
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from lightning_rl import OnlineDataModule, RunCheckpoints
from lightning_rl.cli import main
from lightning_rl.data.collector import LateRestartCollector
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError, LightningRLError
from lightning_rl.policies import Uniform
from tests.envs.simulators import ConnectsAtReset, Fails, Licensed
from tests.helpers import AfterUpdate, assert_same, fit
from tests.toy_envs import Counter, Stamped


def trained(env, *callbacks, ckpt_path=None, **options):
    torch.manual_seed(0)
    counts = {"total_env_steps": 240, "warmup_env_steps": 30, "seed": 0, "val_episodes": 3}
    data = OnlineDataModule(env, updates_per_collect=1, **counts | options)
    model = fit(data, *callbacks, val_check_interval=9, ckpt_path=ckpt_path)
    stored = [column for column in data.replay_buffer[:] if column is not None]
    return model.state_dict(), stored, model.trainer.callback_metrics["val/return"]


def stopped_and_resumed(env, **options):
    def stop(trainer, *_):
        if trainer.global_step == 11:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        trained(env, AfterUpdate(stop), RunCheckpoints("run"), **options)
    return trained(env, RunCheckpoints("run"), ckpt_path="run/last.ckpt", **options)


@pytest.mark.slow
def test_workers_give_the_results_of_one_process_and_resume_exactly(capsys):
    expected = trained("Taxi-v4", num_envs=3)
    assert_same(trained("Taxi-v4", num_envs=3, env_workers=3), expected)
    assert_same(stopped_and_resumed("Taxi-v4", num_envs=3, env_workers=2), expected)
    assert "not exact" not in capsys.readouterr().out
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("dies", LightningRLError, "Env worker 0 died with exit code 7"),
        ("raises", KeyError, "a key"),
    ],
)
def test_a_failed_worker_is_named_and_the_run_is_saved(how, error, message):
    with pytest.raises(error, match=message):
        trained(partial(Fails, how), RunCheckpoints("run"), num_envs=2, env_workers=2)
    assert torch.load("run/last.ckpt")["global_step"] == 6


def test_workers_do_not_share_their_global_noise():
    class Noisy(Counter):
        def step(self, action):
            return self._observation, np.random.random(), False, True, {}

    rewards = trained(Noisy, num_envs=2, env_workers=2, n_step=1)[1][2]
    assert len(rewards.unique()) == len(rewards)


def vector(kind, mode, wrapped=False):
    env = kind([Stamped] * 3, autoreset_mode=mode)
    return VectorWrapper(env) if wrapped else env


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.slow
def test_a_stock_vector_env_gives_the_results_of_single_envs(kind, mode):
    assert_same(trained(partial(vector, kind, mode), num_envs=3), trained(Stamped, num_envs=3))


def test_a_same_step_vector_env_that_reuses_its_arrays_gives_the_final_observation():
    env = partial(SyncVectorEnv, [Counter] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    before, _, _, after, *_ = trained(env, num_envs=2, n_step=1)[1]
    assert torch.equal(after, before + 1)


class CopiesItsStart(Counter):
    def reset(self, **options):
        return super().reset(**options)[0].copy(), {}


@pytest.mark.parametrize("env", [Counter, CopiesItsStart])
def test_reused_arrays_in_other_processes_are_refused(env):
    env = partial(AsyncVectorEnv, [env] * 2, context="fork", autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.raises(ConfigurationError, match="reuses its arrays"):
        trained(env, num_envs=2)


def test_the_steps_in_which_a_vector_env_only_restarts_are_left_out(capsys):
    env = partial(vector, SyncVectorEnv, AutoresetMode.NEXT_STEP, wrapped=True)
    result = trained(env, num_envs=3, n_step=1)
    before, _, reward, after, *_ = result[1]
    assert torch.equal(after, before + torch.tensor([0, 1]))
    assert torch.equal(reward, after[:, 1])
    assert (len(reward), int(before[:, 1].min())) == (240, 0)
    assert_same(stopped_and_resumed(env, num_envs=3, n_step=1), result)
    assert "not exact" not in capsys.readouterr().out


def test_no_episode_is_lost_when_one_env_restarts_less_often():
    class Numbered(Counter):
        """Each step pays its number among all that this env has taken."""

        taken = 0

        def step(self, action):
            observation, _, *rest = super().step(action)
            self.taken += 1
            return observation, self.taken, *rest

    makers = [partial(Counter, (0,)), partial(Numbered, range(50))]
    envs = EnvSource(lambda: VectorWrapper(SyncVectorEnv(makers))).make(2)
    collector = LateRestartCollector(envs, Uniform(2), frames_per_batch=2, seed=0)
    rewards = [collector.collect(70).reward.ravel() for _ in range(50)]
    waiting = [each["reward"].ravel().numpy() for each in collector.state_dict()["waiting"]]
    numbers = np.sort([each for each in np.concatenate(rewards + waiting) if each])
    assert len(numbers) > 4000
    assert (np.diff(numbers) == 1).all()
    assert max(map(len, waiting)) <= 1200


def native_cartpole():
    return gym.make_vec("CartPole-v1", 4, "vector_entry_point")


def test_the_default_recipe_takes_a_vector_envs_own_number(capsys):
    main(
        [
            "fit",
            f"--data.env={__name__}.native_cartpole",
            "--data.total_env_steps=200",
            "--data.updates_per_collect=1",
        ]
    )
    assert "num_envs=4" in capsys.readouterr().out


def test_a_single_instance_trains_validates_and_resumes(capsys):
    result = trained(Licensed, single_instance=True, n_step=1)
    before, _, _, after, *_ = result[1]
    assert torch.equal(after, before + torch.tensor([0, 1]))
    assert_same(stopped_and_resumed(Licensed, single_instance=True, n_step=1), result)
    assert "not exact" not in capsys.readouterr().out


@pytest.mark.parametrize("env", [Licensed, ConnectsAtReset])
@pytest.mark.parametrize(
    "options",
    [{"num_envs": 2}, {"num_envs": 2, "env_workers": 1}, {"num_envs": 1, "val_episodes": 1}],
    ids=["training", "worker", "validation"],
)
def test_a_second_env_that_fails_names_single_instance(env, options, monkeypatch):
    monkeypatch.setattr(Licensed, "holder", None)
    with pytest.raises(ConfigurationError, match=r"licence is in use.*single_instance") as caught:
        trained(env, **options)
    assert isinstance(caught.value.__cause__, RuntimeError)


def test_the_failure_of_a_first_env_is_its_own():
    class Unplugged(Stamped):
        def reset(self, **options):
            raise OSError("no simulator answers")

    with pytest.raises(OSError, match="no simulator answers"):
        trained(Unplugged, num_envs=2)


def test_one_env_in_each_worker_is_no_second_instance():
    assert_same(trained(Licensed, num_envs=2, env_workers=2), trained(Stamped, num_envs=2))


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_function_that_returns_one_env_twice_needs_single_instance(num_envs):
    env = Counter()
    with pytest.raises(ConfigurationError, match=r"new env at each call.*single_instance"):
        trained(lambda: env, num_envs=num_envs, val_episodes=1)
    assert trained(lambda: env, num_envs=1, single_instance=True)[2] == 3
