import json
from pathlib import Path

import numpy as np
import pytest
import torch

from examples.maintenance import MAINTENANCE
from lightning_rl import DQN, OfflineDataModule
from lightning_rl.cli import main
from lightning_rl.offline.backups import Backups
from lightning_rl.offline.judge import Judge, Judgement
from tests.helpers import frozen_dqn


def table(rows, header="episode,x,action,reward,terminated"):
    Path("log.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return OfflineDataModule("log.csv", seed=0)


def test_a_backup_goes_on_while_the_log_agrees_with_the_policy():
    log = table([(1, n, n // 3, 2**n, int(n == 3)) for n in range(4)]).log
    rows = np.arange(4)
    backups = Backups.of(log, rows, log.column("action"), np.zeros(4, int), 0.5, 16)
    assert backups.reward.tolist() == [3, 4, 4, 8]
    assert backups.discount.tolist() == [1 / 8, 1 / 4, 1 / 2, 0]


def test_for_single_decisions_it_is_the_mean_reward_with_students_interval():
    rewards = np.random.default_rng(0).normal([5, 0], 2, (200, 2))
    data = table((n, 0, n % 2, r, 1) for n, r in enumerate(rewards.ravel()))
    found = data.estimate(frozen_dqn([[1.0, 0.0]]), updates=16)
    assert found.value == pytest.approx(rewards[:, 0].mean(), rel=1e-3)
    margin = 1.97 * rewards[:, 0].std() / 200**0.5
    assert (found.high - found.low) / 2 == pytest.approx(margin, rel=0.01)
    assert found.logged_value == pytest.approx(rewards.mean(), rel=1e-5)
    assert not found.warnings


def test_episodes_that_merely_stop_are_valued_as_if_they_went_on():
    data = table((n // 4, n % 2, n // 4 % 2, 1 + n // 4 % 2, 0) for n in range(400))
    found = data.estimate(frozen_dqn([[0.0, 1.0]], gamma=0.9), updates=16)
    assert found.value == pytest.approx(2 / (1 - 0.9), rel=0.01)
    assert found.logged_value == pytest.approx(1.5 / (1 - 0.9), rel=0.01)


def test_the_command_prints_one_object_near_the_exact_values(trained, capsys):
    flags = f"--ckpt_path={trained}/run/best.ckpt", f"--source={trained}/log.csv"
    main(["estimate", *flags, "--json", "--updates=300"])
    found = json.loads(capsys.readouterr().out)
    truth = MAINTENANCE.value_of(DQN.load_from_checkpoint(trained / "run/best.ckpt"))
    assert found["low"] < truth < found["high"] < found["low"] + 0.3 * truth
    assert found["logged_value"] == pytest.approx(MAINTENANCE.value(MAINTENANCE.habits), rel=0.1)
    assert found["warnings"] == []


def test_a_policy_that_the_log_does_not_cover_gets_a_warning_and_no_number(trained, capsys):
    checkpoint = torch.load(trained / "run/best.ckpt")
    for name, weights in checkpoint["state_dict"].items():
        if weights.shape == (3,) and name.endswith("bias"):
            weights[0] += 1000  # Always boost, which the crew never did to a worn machine.
    torch.save(checkpoint, "reckless.ckpt")
    assert set(DQN.load_from_checkpoint("reckless.ckpt").act_batch(MAINTENANCE.rows)) == {"boost"}
    main(["estimate", "--ckpt_path=reckless.ckpt", f"--source={trained}/log.csv", "--updates=300"])
    printed = capsys.readouterr()
    assert "under the policy:    unknown" in printed.out
    assert "seldom or never took" in printed.err


def test_a_deadline_that_no_column_shows_is_noticed():
    lengths = np.random.default_rng(0).integers(18, 23, 300)
    ends = [(n, step == length - 1) for n, length in enumerate(lengths) for step in range(length)]
    data = table((n, 0, int(row == 0), 100 * end, end) for row, (n, end) in enumerate(ends))
    found = data.estimate(frozen_dqn([[1.0, 0.0]]), updates=16)
    assert not found.reliable
    assert "seems to lack something" in found.warnings[0]


def test_a_venture_costs_something_in_a_log_of_costs_that_merely_stops():
    log = table((n // 13, 0, n % 2, -1 - n % 2, 0) for n in range(260)).log
    judge = Judge(log, np.arange(20), 0.99, seed=0, updates=8)
    assert judge.cautious_value(Judgement(-100, 0, 1, 100)) == pytest.approx(-150, rel=0.01)


def test_a_second_file_is_read_in_the_models_terms(trained):
    model = DQN.load_from_checkpoint(trained / "run/best.ckpt")
    rows = [(n, "light", 1.5, ("boost", "run")[n % 2], 5, 1) for n in range(80)]
    data = table(rows, "episode,load,vibration,action,reward,terminated")
    assert data.estimate(model, updates=16).value == pytest.approx(5)
