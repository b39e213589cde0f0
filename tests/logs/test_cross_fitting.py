"""The default recipe for a log, and that no episode judges what it has helped to make."""

import copy
from functools import partial

import lightning as L
import numpy as np
import polars as pl
import pytest
import torch

from examples.maintenance import MAINTENANCE
from lightning_rl import DQN, OfflineDataModule
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks import MLP
from lightning_rl.offline import seen
from lightning_rl.offline.estimates import appraise
from lightning_rl.offline.sources import read_log
from tests.helpers import make_trainer


def trial(rows=600, effect=0.0, seed=0):
    """A randomised trial, in which `b` gains `effect` where x0 is above 0, and else loses that."""
    rng = np.random.default_rng(seed)
    x, is_b = rng.normal(size=(8, rows)), rng.random(rows) < 0.5
    reward = rng.normal(is_b * effect * np.sign(x[0]))
    columns = {f"x{n}": each for n, each in enumerate(x)}
    return pl.DataFrame(columns | {"action": np.where(is_b, "b", "a"), "reward": reward})


def learnt(table, model=None, **options):
    L.seed_everything(0, verbose=False)
    data = OfflineDataModule(table, **{"batch_size": 100, **options})
    model = (model or DQN)(data.observation_shape, data.num_actions)
    make_trainer().fit(model, data)
    return model, data


def test_it_finds_who_gains_and_stops_before_it_learns_the_noise():
    model, data = learnt(trial(1500, effect=1))
    fresh = trial(500, seed=1)
    is_right = (model.act_batch(fresh.to_dicts()) == "b") == (fresh["x0"] > 0).to_numpy()
    assert is_right.mean() > 0.85
    assert model.trainer.global_step < 1000
    found = data.estimate(model)
    assert 0 < found.gain_low < is_right.mean() - 0.5 < found.gain_high


def test_a_members_own_fold_has_no_say_in_it():
    table = trial(effect=1)
    model, data = learnt(table, total_updates=40)
    reward, own = table["reward"].to_numpy().copy(), data.split.folds == 2
    reward[own] = reward[own][::-1]  # The same rewards, so that the unit stays.
    other, _ = learnt(table.with_columns(reward=reward), total_updates=40)
    mine, changed = (each.network.state_dict() for each in (model, other))
    for name in ("kept.logged.weights.0", "kept.logged.biases.2", "effects", "choice"):
        torch.testing.assert_close(mine[name][2], changed[name][2])
    assert not torch.allclose(mine["kept.logged.weights.0"][3], changed["kept.logged.weights.0"][3])


@pytest.mark.parametrize("part", [slice(None), slice(None, None, -2)], ids=["whole", "part"])
def test_a_single_network_that_learnt_noise_by_heart_is_judged_by_untouched_rows(part):
    table, single = (
        trial(),
        partial(DQN, folds=0, cql_alpha=0, optimizer=partial(torch.optim.Adam, lr=0.01)),
    )
    model, _ = learnt(table, model=single, total_updates=300, held_out=0.5)
    data = OfflineDataModule(table[part], seed=0)
    found = data.estimate(model, updates=30)
    assert found.gain_low < 0 < found.gain_high
    forgetful = copy.copy(model)
    forgetful.seen_episodes = None
    assert data.estimate(forgetful, updates=30).gain > found.gain + 0.1


def test_a_model_that_kept_no_episode_aside_is_not_judged_by_its_own_log():
    model, data = learnt(trial(), held_out=0, total_updates=2)
    found = data.estimate(model, updates=2)
    assert not found.reliable
    assert "kept none to judge it" in found.warnings[0]
    assert OfflineDataModule(trial(seed=1)).estimate(model, updates=2).reliable


def test_episodes_are_known_reordered_cut_short_and_with_other_rewards():
    table = trial(300).with_columns(episode=pl.int_range(300) // 3, step=pl.int_range(300) % 3)
    log, folds = read_log(table), np.arange(100) % 5
    record = seen.record_of(log, folds)

    def found(rows):
        return seen.folds_in(record, read_log(rows, like=log.spaces))

    assert (
        found(table.with_columns(episode=99 - pl.col("episode"))).tolist() == folds[::-1].tolist()
    )
    assert found(table.filter(pl.col("step") > 0).with_columns(reward=0)).tolist() == folds.tolist()
    changed = table.with_columns(x0=pl.col("x0") + (pl.col("episode") > 9))
    assert found(changed).tolist() == [*folds[:10], *[seen.NEW] * 90]
    assert set(found(table.with_columns(x0=-pl.col("x0")))) == {seen.NEW}
    record = seen.record_of(read_log(trial(seed=1), like=log.spaces), np.zeros(600, int), record)
    assert found(table).tolist() == folds.tolist()


def test_a_fresh_log_of_recurring_episodes_is_not_taken_for_the_old_one():
    old, fresh = (pl.DataFrame(list(MAINTENANCE.log(300, seed))) for seed in (0, 1))
    record = seen.record_of(log := read_log(old), np.full(300, seen.USED))
    assert seen.surely_used(record, seen.folds_in(record, log)).all()
    by_chance = seen.folds_in(record, read_log(fresh, like=log.spaces))
    assert (by_chance == seen.USED).any()
    assert not seen.surely_used(record, by_chance).any()


def test_a_log_that_has_grown_under_other_habits_is_judged_by_those():
    model, _ = learnt(old := trial(effect=1), total_updates=150)
    new = trial(6000, effect=1, seed=1)
    new = new.filter((pl.col("action") == "b") | (pl.int_range(6000) % 4 == 0))
    log = read_log(pl.concat([old, new]), like=model.spaces)
    found = appraise(log, model, 0, 100)
    assert "never saw it" in found.method
    fresh = trial(2000, seed=2)
    truth = np.mean((model.act_batch(fresh.to_dicts()) == "b") * np.sign(fresh["x0"].to_numpy()))
    assert found.policy.value.mean == pytest.approx(truth, abs=0.1)
    # Even odds would give half of the episodes; b is now taken in three of four.
    assert found.policy.effective_episodes < 0.45 * log.episodes


@pytest.mark.parametrize(
    ("options", "folds"),
    [
        ({"network": partial(MLP, hidden_sizes=(8,)), "loss": "huber"}, 5),
        ({"network": lambda shape, n: torch.nn.Linear(shape[0], n)}, 0),
        ({"cql_alpha": 0.5}, 0),
        ({"dueling": True}, 0),
        ({"folds": 3}, 3),
    ],
)
def test_the_folds_give_way_to_what_only_a_single_network_can_follow(options, folds):
    model, _ = learnt(trial(60), model=partial(DQN, **options), total_updates=2)
    assert model.hparams.folds == folds


def test_folds_that_are_asked_for_and_cannot_be_had_are_refused():
    with pytest.raises(ConfigurationError, match="folds cannot be had with dueling"):
        DQN((4,), 2, folds=5, dueling=True)
    with pytest.raises(ConfigurationError, match="too few for 5 folds"):
        learnt(trial(4), model=partial(DQN, folds=5))


def test_asking_for_a_compiled_update_does_not_change_the_recipe():
    (model := DQN((2,), 2, compile_update=True)).use_recipe("log")
    assert model.hparams.folds == 5
