import math
from functools import partial
from pathlib import Path

import lightning as L
import polars as pl
import pytest
import torch

from examples.maintenance import MAINTENANCE
from lightning_rl import DQN, FeatureSelection, OfflineDataModule, PenaltyDecay
from lightning_rl.callbacks.conservative import shrink_columns
from lightning_rl.cli import main
from lightning_rl.errors import CheckpointError
from lightning_rl.functional import cql_penalty
from tests.helpers import AfterUpdate, assert_same, fit, frozen_dqn, read_scalars
from tests.jobs import Job
from tests.logs.conftest import BRIEF


def test_the_penalty_on_worked_values():
    q, action = torch.tensor([[1.0, 3.0, 4.0]] * 2).log(), torch.tensor([0, 1])
    assert cql_penalty(q, action).tolist() == pytest.approx([math.log(8), math.log(8 / 3)])
    legal = torch.tensor([True, True, False]).expand(2, 3)
    assert cql_penalty(q, action, legal).tolist() == pytest.approx([math.log(4), math.log(4 / 3)])


def test_the_loss_is_the_td_loss_and_a_penalty_that_falls_in_equal_ratios():
    Path("log.csv").write_text("episode,x,action,reward,terminated\n1,0,a,2,1\n2,1,b,2,1\n")
    data = OfflineDataModule("log.csv", total_updates=4, batch_size=2, held_out=0)
    model = frozen_dqn([[0.0, 0.0]], loss="squared", cql_alpha=8.0)
    losses = []
    watch = AfterUpdate(None)
    watch.on_train_batch_end = lambda _, __, outputs, *___: losses.append(outputs["loss"].item())
    fit(data, PenaltyDecay(1 / 16), watch, model=model)
    assert losses == pytest.approx([2 + alpha * math.log(2) for alpha in (8, 4, 2, 1)])


def test_the_recipe_finds_a_much_better_policy_than_the_logs(trained):
    logged, best = MAINTENANCE.value(MAINTENANCE.habits), MAINTENANCE.best_value()
    found = MAINTENANCE.value_of(DQN.load_from_checkpoint(trained / "run/best.ckpt"))
    assert found > logged + 0.8 * (best - logged)


def test_no_batch_holds_a_step_of_a_held_out_episode():
    rows = [f"{n // 3},{n // 3},{n % 2},0" for n in range(30)]
    Path("log.csv").write_text("\n".join(["episode,x,action,reward", *rows]))
    watch = AfterUpdate(lambda _, __, batch: batch.observation)
    fit(OfflineDataModule("log.csv", total_updates=5, held_out=0.3), watch)
    assert len(torch.cat(watch.seen).unique()) == 7


@pytest.mark.parametrize("folds", [0, 5])
def test_a_resumed_run_is_the_unbroken_one_and_refuses_another_log(folds):
    def run(folder, **options):
        data = OfflineDataModule("log.csv", total_updates=50, batch_size=8, seed=1)
        torch.manual_seed(0)
        model = DQN(data.observation_shape, data.num_actions, lr_scheduler=None, folds=folds)
        fit(data, PenaltyDecay(1), model=model, **options).trainer.save_checkpoint(folder)
        return model.network.state_dict()

    MAINTENANCE.write("log.csv", episodes=20)
    run("part.ckpt", max_steps=38)
    assert_same(run("whole.ckpt"), run("rest.ckpt", ckpt_path="part.ckpt"))
    MAINTENANCE.write("log.csv", episodes=20, seed=1)
    with pytest.raises(CheckpointError, match="does not hold the steps"):
        run("other.ckpt", ckpt_path="part.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("start", [BRIEF, ["fit", "--seed_everything=0"]], ids=["single", "folds"])
def test_two_ranks_train_validate_and_resume_as_one_unbroken_run(start):
    MAINTENANCE.write("log.csv", episodes=30)
    flags = [*start, "--data.source=log.csv", "--data.total_updates=60", "--data.batch_size=16"]
    flags += ["--trainer.val_check_interval=0.5", "--checkpoints.every_n_updates=5"]
    Job(2, *flags, "--run_folder=whole").output()
    job = Job(2, *flags, "--run_folder=broken").wait_for("broken/last.ckpt")
    job.ranks[0].terminate()
    job.finish()
    Job(2, *flags, "--run_folder=broken").output()
    whole, broken = (torch.load(f"{each}/last.ckpt") for each in ("whole", "broken"))
    assert_same(whole["state_dict"], broken["state_dict"])
    assert [step for step, _ in read_scalars("whole")["val/estimate"]] == [30, 60]


def test_an_env_gives_real_scores_and_keeps_its_own_terms(capsys):
    rows = [f"{n // 5},0,{n / 50},0,0,{n % 2},1" for n in range(50)]
    Path("log.csv").write_text("\n".join(["episode,a,b,c,d,action,reward", *rows]))
    flags = "--data.env=CartPole-v1", "--data.total_updates=10", "--data.val_episodes=2"
    main([*BRIEF, "--data.source=log.csv", "--run_folder=run", *flags])
    assert all(score >= 8 for _, score in read_scalars("run")["val/return"])
    assert DQN.load_from_checkpoint("run/best.ckpt").act([0, 0, 0, 0]) in (0, 1)
    main(["play", "--ckpt_path=run/best.ckpt", "--episodes=1"])


@pytest.mark.slow
def test_a_compiled_update_follows_the_falling_penalty():
    MAINTENANCE.write("log.csv", episodes=20)

    def weights(**options):
        data = OfflineDataModule("log.csv", total_updates=20, seed=1)
        torch.manual_seed(0)
        model = DQN(data.observation_shape, data.num_actions, cql_alpha=100, **options)
        return fit(data, PenaltyDecay(), model=model).state_dict()

    torch.testing.assert_close(weights(compile_update=True), weights(), atol=1e-4, rtol=1e-3)


def test_a_column_of_noise_fades_out_and_a_telling_one_stays():
    weight = torch.tensor([[1.0, 0.3, 0], [-7, 0.1, 0]])
    shrink_columns(weight, 1)
    torch.testing.assert_close(weight, torch.tensor([[0.8, 0, 0], [-5.6, 0, 0]]))

    x, noise, chance = torch.randn(3, 5000).tolist()
    rows = [f"{n},{x[n]},{noise[n]},{n % 2},{x[n] + chance[n]},1" for n in range(5000)]
    Path("log.csv").write_text("\n".join(["episode,x,noise,action,reward,terminated", *rows]))
    network, sgd = torch.nn.Linear(2, 2), partial(torch.optim.SGD, lr=0.05)
    model = DQN((2,), 2, network=network, cql_alpha=0, optimizer=sgd, lr_scheduler=None)
    fit(OfflineDataModule("log.csv", total_updates=200), FeatureSelection(0.2), model=model)
    # The lasso's solution: each action has half the samples, so ½·(1 − w) = 0.2.
    assert network.weight[:, 0].tolist() == pytest.approx([0.6, 0.6], abs=0.06)
    assert not network.weight[:, 1].any()


def dirty_log(episodes, seed=0):
    """With 9999 for the vibration in every 2,000th row."""
    MAINTENANCE.write("log.csv", episodes=episodes, seed=seed)
    table = pl.read_csv("log.csv")
    is_odd = pl.int_range(pl.len()) % 2000 == 1999
    vibration = pl.when(is_odd).then(9999).otherwise("vibration").alias("vibration")
    table.with_columns(vibration).write_csv("log.csv")
    return OfflineDataModule("log.csv")


def test_the_summary_names_odd_cells():
    notes = [note for note in dirty_log(200).log.notes if "odd" in note]
    assert [note.partition(" They")[0] for note in notes] == [
        "'vibration' has 1 odd cell(s), such as 9999 in row 2001."
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [301, 302, 303])
def test_odd_cells_cost_neither_the_gain_nor_the_estimate(seed):
    L.seed_everything(seed)
    data, trainer = dirty_log(3000, seed), L.Trainer(enable_progress_bar=False)
    trainer.fit(DQN(data.observation_shape, data.num_actions), data)
    model = DQN.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    logged, best = MAINTENANCE.value(MAINTENANCE.habits), MAINTENANCE.best_value()
    value, estimate = MAINTENANCE.value_of(model), data.estimate(model).value
    print(f"Gain {(value - logged) / (best - logged):.1%}, error {estimate / value - 1:+.1%}")
    assert value > logged + 0.95 * (best - logged)
    assert estimate == pytest.approx(value, rel=0.1)
