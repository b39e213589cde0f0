"""Starting from demonstrations or from weights, and going on under another learning rate."""

from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch

from lightning_rl import DQN, OfflineDataModule, OnlineDataModule, RunCheckpoints
from lightning_rl.cli import main
from lightning_rl.data import PrioritySampler
from lightning_rl.errors import CheckpointError
from lightning_rl.schedules import LinearDecay
from tests.helpers import AfterUpdate, assert_same, make_trainer, read_scalars
from tests.test_verdict import Pays

ENV = ["--data.env=tests.test_verdict.Pays", "--data.env_kwargs.bonus=1"]


def write_log(actions):
    """Episodes of `Pays` with a bonus of 1."""
    episode, step = np.divmod(np.arange(len(actions)), 5)
    columns = {"episode": episode, "observation": step / 5, "action": actions}
    pd.DataFrame(columns | {"reward": 1 + actions, "terminated": step == 4}).to_csv(
        "log.csv", index=False
    )


def online(*callbacks, model=None, ckpt_path=None, trainer=(), **options):
    L.seed_everything(0, verbose=False)
    options = {"total_env_steps": 160, "updates_per_collect": 1, **options}
    data, model = OnlineDataModule(partial(Pays, bonus=1), **options), model or DQN((1,), 2)
    make_trainer(*callbacks, **{"limit_val_batches": 1.0, **dict(trainer)}).fit(
        model, data, ckpt_path=ckpt_path
    )
    return model


def test_demonstrations_are_learnt_and_imitated_before_the_first_action():
    write_log(np.ones(40, int))
    watch = AfterUpdate(lambda t, model, batch: (t.datamodule.env_steps, model.epsilon, batch))
    data = online(watch, demonstrations="log.csv", n_step=2).trainer.datamodule
    env_steps, epsilons, batches = zip(*watch.seen, strict=True)
    assert (env_steps[39:41], epsilons[0], len(data.replay_buffer)) == ((0, 8), 0.1, 40 + 160 - 8)
    assert set(batches[0].reward.tolist()) == {np.float32(2 + 0.99 * 2)}
    assert data.state_dict()["ledger"]["curve"]["validation"][0] == [0, 10]
    weights = batches[44].imitation  # A quarter of the budget is spent.
    assert torch.equal(weights, 0.5 * (batches[44].index < 40))
    assert not batches[-1].imitation.any()


def test_the_validation_of_demonstrations_is_not_repeated_under_a_plateau():
    write_log(np.ones(40, int))
    model = DQN((1,), 2, lr_scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau)
    data = online(model=model, demonstrations="log.csv").trainer.datamodule
    assert len(data.state_dict()["ledger"]["curve"]["validation"]) <= 12


def test_a_run_with_demonstrations_resumes_exactly():
    write_log(np.arange(45) % 2)
    run = partial(online, demonstrations="log.csv", model=None)
    for stop in (7, 45):
        options = {"limit_val_batches": 0, "max_steps": -1}

        def fail(trainer, *_, stop=stop):
            assert trainer.global_step != stop + 1

        saver = partial(RunCheckpoints, f"run{stop}", every_n_updates=stop)
        with pytest.raises(AssertionError):
            run(AfterUpdate(fail), saver(), sampler=PrioritySampler(), trainer=options)
        resumed = run(
            saver(), ckpt_path=f"run{stop}/last.ckpt", sampler=PrioritySampler(), trainer=options
        )
        assert_same(
            resumed.state_dict(), run(sampler=PrioritySampler(), trainer=options).state_dict()
        )


def test_a_resume_with_another_buffer_size_holds_the_demonstrations_once():
    write_log(np.ones(40, int))
    run = partial(online, demonstrations="log.csv", n_step=1)
    run(RunCheckpoints("run"), trainer={"max_steps": 45})
    resumed = run(RunCheckpoints("run"), ckpt_path="run/last.ckpt", buffer_size=1000)
    assert len(resumed.trainer.datamodule.replay_buffer) == 40 + 160


@pytest.mark.parametrize("options", [{"cql_alpha": 1.0}, {}], ids=["cql", "folds"])
def test_weights_from_a_log_start_an_online_run_and_are_validated_first(options):
    write_log(np.random.default_rng(0).integers(2, size=300))
    data = OfflineDataModule("log.csv", total_updates=100, estimate_updates=2)
    (trainer := make_trainer()).fit(learnt := DQN(data.observation_shape, 2, **options), data)
    trainer.save_checkpoint("log.ckpt")
    score = sum(1 + learnt.act({"observation": step / 5}) for step in range(5))
    main(
        ["fit", *ENV, "--data.total_env_steps=64", "--initial_weights=log.ckpt", "--run_folder=run"]
    )
    scalars = read_scalars(Path("run"))
    assert scalars["val/return"][0] == (0, score) == (0, 10)
    assert scalars["train/epsilon"][0][1] <= 0.1
    main(["fit", "--ckpt_path=run/last.ckpt", "--data.total_env_steps=80"])
    later, seen = DQN.load_from_checkpoint("run/last.ckpt"), torch.rand(4, 1)
    assert not torch.equal(later(seen), learnt(seen))


def test_a_second_trainer_starts_from_the_weights_and_says_so(capsys):
    model = online()
    model.network.layers[-1].bias.data[2] += 99
    assert "have learnt before" not in capsys.readouterr().out
    data = online(model=model, warmup_env_steps=150, n_step=1).trainer.datamodule
    assert "schedules start again" in capsys.readouterr().out
    assert data.replay_buffer[:].action.float().mean() > 0.9


def test_a_run_that_started_warm_resumes_exactly_in_a_fresh_model():
    def warm(*callbacks, **options):
        model = DQN.load_from_checkpoint("first/last.ckpt")
        return online(*callbacks, model=model, total_env_steps=400, **options)

    def fail(trainer, *_):
        assert trainer.global_step != 3

    online(RunCheckpoints("first"))
    with pytest.raises(AssertionError):
        warm(AfterUpdate(fail), RunCheckpoints("run", every_n_updates=2))
    resumed = online(RunCheckpoints("run"), ckpt_path="run/last.ckpt", total_env_steps=400)
    assert_same(resumed.state_dict(), warm().state_dict())


def test_a_resume_may_change_the_learning_rate_and_nothing_else_of_the_optimiser():
    def model(**options):
        schedule = partial(LinearDecay, updates=100)
        return DQN((1,), 2, optimizer=partial(torch.optim.Adam, **options), lr_scheduler=schedule)

    online(RunCheckpoints("run"), model=model(lr=1e-3), trainer={"max_steps": 5})
    resume = partial(online, ckpt_path="run/last.ckpt")
    with pytest.raises(CheckpointError, match=r"model\.optimizer is"):
        resume(model=model(lr=1e-4, eps=1))
    watch = AfterUpdate(lambda trainer, *_: trainer.optimizers[0].param_groups[0]["lr"])
    resume(watch, RunCheckpoints("run"), model=model(lr=1e-4))
    assert watch.seen[:2] == pytest.approx([0.94e-4, 0.93e-4])
    assert DQN.load_from_checkpoint("run/last.ckpt").hparams.optimizer["init_args"]["lr"] == 1e-4


def test_a_wrappers_arguments_can_be_flags():
    wrapper = ["--data.wrappers+=gymnasium.wrappers.DiscretizeAction", "--data.wrappers.bins", "7"]
    main(
        [
            "fit",
            "--data.env=Pendulum-v1",
            *wrapper,
            "--data.total_env_steps=16",
            "--trainer.limit_val_batches=0",
        ]
    )
    assert DQN.load_from_checkpoint("runs/default-0/last.ckpt").num_actions == 7


def test_a_log_beside_an_online_budget_names_the_conflict(capsys):
    with pytest.raises(SystemExit):
        main(["fit", *ENV, "--data.source=log.csv", "--data.total_env_steps=100"])
    assert "give it as --data.demonstrations" in capsys.readouterr().err
