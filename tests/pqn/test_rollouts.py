"""PQN on the latest rollout."""

import os
import signal
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch

from lightning_rl import (
    PQN,
    EpsilonDecay,
    RolloutDataModule,
    RunCheckpoints,
    TargetUpdate,
)
from lightning_rl._utils.config_files import shipped_configs
from lightning_rl.cli import main
from lightning_rl.errors import ConfigurationError
from lightning_rl.types import Targets
from tests.helpers import (
    AfterUpdate,
    Table,
    assert_same,
    lean_data,
    lean_dqn,
    make_trainer,
    motionless,
    read_scalars,
)
from tests.jobs import Job
from tests.ranks.test_recipe import TWO, on_two_ranks, weights
from tests.toy_envs import Counter, Masked, Stamped

UNSCALED = {"scale_observations": False, "scale_rewards": False}
SMALL = {"num_envs": 2, "rollout_steps": 6, "minibatches": 2, "epochs": 2, "seed": 0}


def batches(env, model=None, *, steps=12, **options):
    data = RolloutDataModule(env, total_env_steps=steps, **SMALL | options)
    watch = AfterUpdate(lambda _, __, batch: batch)
    make_trainer(watch).fit(model or PQN(data.observation_shape, data.num_actions), data)
    return watch.seen


def frozen(rows):
    fixed = {"network": Table(rows), "optimizer": motionless, "gamma": 0.5, "q_lambda": 0.5}
    return PQN((1,), len(rows[0]), **fixed, **UNSCALED)


def targets_by_step(seen):
    pairs = {(int(o), float(t)) for b in seen for o, t in zip(b.observation, b.target, strict=True)}
    return [target for _, target in sorted(pairs)]


def in_one_batch(mode, **options):
    def make():  # Gymnasium's same-step mode would overwrite the final observation of `Counter`.
        return gym.wrappers.TransformObservation(Counter(**options), np.copy, None)

    return partial(gym.vector.SyncVectorEnv, [make, make], autoreset_mode=mode)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.parametrize(
    ("ending", "expected"), [("truncated", [3.25, 5]), ("terminated", [2.5, 2])]
)
def test_only_a_time_limit_bootstraps_and_from_the_final_observation(mode, ending, expected):
    options = {"rewards": (1, 2), "ending": ending}
    env = partial(Counter, **options) if mode is None else in_one_batch(mode, **options)
    assert targets_by_step(batches(env, frozen([[99, 99], [4, 0], [0, 6]]))) == expected


def test_an_illegal_action_is_neither_taken_nor_bootstrapped_from():
    model = frozen([[0, 99, 0], [4, 99, 0], [0, 99, 6], [7, 99, 7]])
    assert targets_by_step(batches(Masked, model)) == [2.6875, 2.75, 1]


def test_each_epoch_gives_each_step_of_the_latest_rollout_once():
    seen = batches(Stamped, steps=36)
    assert [len(batch.action) for batch in seen] == [6] * 12
    epochs = [torch.cat([b.observation for b in seen[i : i + 2]]).tolist() for i in range(0, 12, 2)]
    for first, second in zip(epochs[::2], epochs[1::2], strict=True):
        assert first != second
        assert sorted(first) == sorted(second)
    assert len({tuple(step) for epoch in epochs for step in epoch}) == 36


def test_epsilon_falls_over_its_share_of_the_budget():
    data = RolloutDataModule(Counter, total_env_steps=96, **SMALL | {"minibatches": 1, "epochs": 1})
    watch = AfterUpdate(lambda _, model, __: model.epsilon)
    make_trainer(EpsilonDecay(1, 0, budget_share=0.5), watch).fit(PQN((1,), 2), data)
    assert watch.seen[:5] == [0.75, 0.5, 0.25, 0, 0]


def test_each_module_is_told_which_data_it_needs():
    with pytest.raises(ConfigurationError, match="OnlineDataModule"):
        make_trainer(TargetUpdate(9)).fit(
            lean_dqn((1,), 2), RolloutDataModule(Counter, total_env_steps=99)
        )
    with pytest.raises(ConfigurationError, match="RolloutDataModule"):
        make_trainer().fit(PQN((1,), 2), lean_data(Counter, total_env_steps=99))


@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith("pqn/")])
def test_every_shipped_config_runs(name):
    small = ["total_env_steps=32", "num_envs=2", "rollout_steps=8", "minibatches=2"]
    small += ["val_episodes=1", "max_eval_episode_steps=5"]
    small += ["env=CartPole-v1"] if name == "pqn/memory" else []
    flags = [f"--data.{setting}" for setting in small]
    main(["fit", "-c", name, *flags, "--trainer.val_check_interval=1.0", "--run_folder=run"])
    scalars = read_scalars("run")
    assert scalars["train/loss"][-1][0] == scalars["val/return"][-1][0] == 32
    assert PQN.load_from_checkpoint("run/best.ckpt").has_memory == (name == "pqn/memory")


def new_pqn():
    torch.manual_seed(0)
    return PQN(
        (4,),
        2,
        optimizer=partial(torch.optim.SGD, lr=0.1),
        lr_scheduler=None,
        memory_size=4,
        **UNSCALED,
    )


def each_update():
    watch = AfterUpdate(lambda _, model, batch: (batch, weights(model)))
    data = RolloutDataModule("CartPole-v1", total_env_steps=48, **SMALL | {"num_envs": 4})
    make_trainer(watch, **TWO).fit(new_pqn(), data)
    return watch.seen


@pytest.mark.slow
def test_two_ranks_update_as_one_does_on_both_halves_of_the_batch():
    first, second = on_two_ranks(each_update)
    halves = zip(first, second, strict=True)
    whole = [Targets(*map(torch.cat, zip(x, y, strict=True))) for (x, _), (y, _) in halves]
    assert [batch.action.shape for batch in whole] == [(2, 6)] * 8
    make_trainer(max_epochs=1).fit(alone := new_pqn(), iter(whole))
    torch.testing.assert_close(weights(alone), first[-1][1])


class KillsOnce(L.Callback):
    """Ends rank 0 without warning, if there is a file named `armed`."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 9 and trainer.is_global_zero and Path("armed").exists():
            Path("armed").unlink()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("memory_size", [0, 8])
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(ranks, memory_size):
    fit = ["fit", "-c", "pqn/cartpole", f"--model.memory_size={memory_size}", "--data.num_envs=4"]
    fit += ["--data.total_env_steps=192", "--data.rollout_steps=8", "--data.minibatches=2"]
    fit += [f"--trainer.callbacks={__name__}.KillsOnce", "--checkpoints.every_n_updates=5"]
    fit += ["--trainer.val_check_interval=1.0", "--data.val_episodes=2", "--seed_everything=0"]
    Job(ranks, *fit, "--run_folder=straight").output()
    Path("armed").touch()
    assert Job(ranks, *fit, "--run_folder=killed").finish()[0][0] == -signal.SIGKILL
    assert torch.load("killed/last.ckpt")["global_step"] == 5
    assert "not exact" not in Job(ranks, *fit, "--run_folder=killed").output()
    assert_same(*(torch.load(f"{run}/last.ckpt")["state_dict"] for run in ("straight", "killed")))


def test_a_run_saved_within_a_rollouts_epochs_goes_on_with_more_ranks():
    fit = ["fit", "-c", "pqn/memory", "--data.env=CartPole-v1", "--data.num_envs=4"]
    fit += ["--data.total_env_steps=128", "--data.rollout_steps=8", "--data.minibatches=2"]
    fit += ["--trainer.val_check_interval=1.0", "--data.val_episodes=2", "--run_folder=run"]
    main([*fit, "--trainer.max_steps=11"])
    assert "not exact" in Job(2, *fit, "--trainer.max_steps=-1").output()
    assert torch.load("run/last.ckpt")["RolloutDataModule"]["env_steps"] == 128


def three_rollouts(*callbacks, **options):
    """Of 12 env steps and four updates each."""
    torch.manual_seed(0)
    data = RolloutDataModule("CartPole-v1", total_env_steps=36, **SMALL)
    trainer = make_trainer(*callbacks)
    trainer.fit(model := PQN((4,), 2), data, **options)
    return trainer.global_step, data.env_steps, model.state_dict()


@pytest.mark.parametrize(("saved_at", "updates"), [(4, 12), (6, 10), (8, 12), (9, 9)])
def test_a_resume_without_the_rollout_drops_only_the_rest_of_its_updates(saved_at, updates):
    three_rollouts(AfterUpdate(lambda t, *_: t.global_step == saved_at and t.save_checkpoint("a")))
    assert three_rollouts(ckpt_path="a")[:2] == (updates, 36)


def test_a_run_stopped_within_its_last_rollout_resumes_to_the_bit():
    stop = AfterUpdate(lambda t, *_: setattr(t, "should_stop", t.global_step == 9))
    three_rollouts(stop, RunCheckpoints("run"))
    assert_same(three_rollouts(RunCheckpoints("run"), ckpt_path="run/last.ckpt"), three_rollouts())


def test_outer_loops_are_refused_with_the_right_mend():
    with pytest.raises(ConfigurationError, match="PQN has no target network"):
        three_rollouts(EpsilonDecay(outer_loops=3))
