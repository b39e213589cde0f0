import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from benchmarks.decisions import learn
from examples.maintenance import MAINTENANCE
from lightning_rl import DQN, OfflineDataModule
from lightning_rl.cli import main
from lightning_rl.data import TableOptions
from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.commands import estimate
from lightning_rl.offline.critic import fit_critic, split_of
from lightning_rl.offline.findings import Interval, Limits, cautious_value
from lightning_rl.offline.judge import Judge
from tests.helpers import frozen_dqn


def table(rows, header="episode,x,action,reward,terminated", **options):
    Path("log.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return OfflineDataModule("log.csv", seed=0, table=options)


def test_for_single_decisions_it_is_the_mean_reward_with_students_interval():
    rewards = np.random.default_rng(0).normal([5, 0], 2, (200, 2))
    data = table((n, 0, n % 2, r, 1) for n, r in enumerate(rewards.ravel()))
    found = data.estimate(frozen_dqn([[1.0, 0.0]]), updates=100)
    assert found.value == pytest.approx(rewards[:, 0].mean(), rel=0.01)
    margin = 1.97 * rewards[:, 0].std() / 200**0.5
    assert (found.high - found.low) / 2 == pytest.approx(margin, rel=0.15)
    assert found.logged_value == pytest.approx(rewards.mean(), rel=1e-5)
    assert found.gain == pytest.approx(found.value - found.logged_value)
    assert found.gain_low < 2.5 < found.gain_high
    assert not found.warnings


def untrained_judge(log, gamma, value):
    network = DQN(log.spaces.network_shape, 2, folds=3).network
    network.center.fill_(value)
    return Judge(log, network, 0, gamma, np.arange(log.episodes))


def test_the_doubly_robust_score_on_worked_values():
    log = table([(1, 0, 0, 5, 1), (2, 1, 1, 5, 1)]).log
    log.propensities = np.array([0.25, 0.75])
    judge = untrained_judge(log, 0.9, value=2)
    assert judge.scores(first_action, judge.learnt).doubly_robust.tolist() == [14, 2]


def test_what_only_a_handful_of_states_show_is_not_solved_for():
    rows = [(n // 10, n % 2 - 2 * (n == 7), n // 10 % 2, 0, n % 10 == 9) for n in range(3000)]
    judge = untrained_judge(table(rows, features=["x"], categories=[]).log, 0.9, value=0)
    assert judge._whitening.shape[1] == 1  # Of the two ways in which three kinds of state differ


def first_action(states):
    return np.zeros(len(states.rows), int)


def test_the_doubly_robust_score_is_the_backward_recursion():
    rng = np.random.default_rng(0)
    rows = [
        (n // 4, rng.normal(), int(rng.random() < 0.2), n % 3, int(n % 4 == 3)) for n in range(40)
    ]
    log = table(rows).log
    judge = untrained_judge(log, 0.9, value=2)
    log.propensities = rng.uniform(0.5, 1, 40)
    judge._solved = lambda _: lambda _, values: (values, np.ones(len(values)))
    expected = np.zeros(10)
    for step in reversed(range(40)):
        episode, _, action, reward, _ = rows[step]
        ratio = (action == 0) / log.propensities[step]
        expected[episode] = 2 + ratio * (reward + 0.9 * expected[episode] - 2)
    assert judge.scores(first_action, judge.steps(np.arange(10))).doubly_robust == pytest.approx(
        expected
    )


def test_an_action_that_has_not_yet_paid_keeps_room_for_rare_rewards():
    rows = [(n, 0, n % 4, int(n % 4 > 0 and n % 301 == 0), 1) for n in range(4000)]
    table(rows)
    found = estimate(source="log.csv", action="0", table=TableOptions(propensity=0.25), updates=60)
    assert found.value < 0.001
    # Clopper and Pearson's bound for none in 1,000.
    assert found.high == pytest.approx(0.0037, rel=0.3)


def test_the_discount_is_the_one_that_is_asked_for():
    rows = [(n // 4, n % 2, n // 4 % 2, 1 + n % 2, 0) for n in range(400)]
    log = table(rows, features=["x"]).log
    critic = fit_critic(split_of(log, 0), 0.5, 0, 200)
    value = critic.opinion(log.transitions(np.zeros(1, int)).observation).logged_value
    assert float(value.mean()) == pytest.approx((1 + 0.5 * 2) / (1 - 0.25), rel=0.03)


def test_a_log_that_stops_before_all_that_follows_tells_no_value():
    rows = [(n // 4, n % 4, n // 4 % 2, n % 3, 0) for n in range(400)]
    found = table(rows, categories=[]).estimate(frozen_dqn([[0.0, 1.0]]), updates=2)
    assert not found.reliable
    assert "beyond all in which the log decides" in found.warnings[0]


def confounded(count=3000):
    """The sick mostly get the drug, which gains 1, while sickness costs 5."""
    rng = np.random.default_rng(0)
    sick = rng.random(count) < 0.5
    drug = rng.random(count) < (chance := np.where(sick, 0.8, 0.2))
    columns = {"sick": sick, "action": np.where(drug, "drug", "none")}
    columns |= {"reward": rng.normal(drug - 5.0 * sick), "p": np.where(drug, chance, 1 - chance)}
    return pl.DataFrame(columns | {"p_drug": chance, "rule": np.where(sick, "drug", "none")})


@pytest.mark.parametrize(
    "options",
    [{"features": ["sick"]}, {"features": ["noise"], "propensity": "p"}],
    ids=["learnt", "given, with the cause unseen"],
)
def test_propensities_undo_confounding(options):
    log = confounded().with_columns(noise=np.random.default_rng(1).normal(size=3000))
    found = estimate(source=log, action="drug", table=TableOptions(**options), updates=150)
    assert found.reliable
    assert 0 < found.gain_low < 0.5 < found.gain_high < 1


def test_a_column_of_proposed_actions_is_judged_and_is_no_feature(capsys):
    confounded().drop("p", "p_drug").write_csv("log.csv")
    main(["estimate", "--source=log.csv", "--proposed=rule", "--updates=150", "--json"])
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert found["gain_low"] < 0 < found["gain_high"] < 0.1
    assert "No gain over the logged decisions can be shown" in printed.err
    assert "always drug:" in printed.err


@pytest.mark.parametrize("propensity", ["p_drug", 0.25, 0.9, "reward2"])
def test_what_cannot_be_the_logged_actions_propensity_is_refused(propensity):
    log = confounded().with_columns(reward2="reward")
    with pytest.raises(ConfigurationError, match=r"table\.propensity"):
        OfflineDataModule(log, table={"features": ["sick"], "propensity": propensity})


@pytest.mark.parametrize(
    ("given", "complaint"),
    [({}, "one of --ckpt_path"), ({"action": "pill"}, "no action 'pill', but drug, none")],
)
def test_the_policy_must_be_named(given, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        estimate(source=confounded(100)["sick", "action", "reward"], **given)


def test_episodes_that_merely_stop_are_valued_as_if_they_went_on():
    data = table((n // 4, n % 2, n // 4 % 2, 1 + n // 4 % 2, 0) for n in range(400))
    found = data.estimate(frozen_dqn([[0.0, 1.0]], gamma=0.9), updates=16)
    assert found.value == pytest.approx(2 / (1 - 0.9), rel=0.01)
    assert found.logged_value == pytest.approx(1.5 / (1 - 0.9), rel=0.01)


def test_the_command_prints_one_object_near_the_exact_values(trained, capsys):
    flags = f"--ckpt_path={trained}/run/best.ckpt", f"--source={trained}/log.csv"
    main(["estimate", *flags, "--json"])
    found = json.loads(capsys.readouterr().out)
    truth = MAINTENANCE.value_of(DQN.load_from_checkpoint(trained / "run/best.ckpt"))
    assert found["low"] < truth < found["high"] < found["low"] + 0.3 * truth
    assert found["logged_value"] == pytest.approx(MAINTENANCE.value(MAINTENANCE.habits), rel=0.1)
    assert found["gain_low"] < truth - MAINTENANCE.value(MAINTENANCE.habits) < found["gain_high"]
    assert found["warnings"] == []


def test_a_policy_that_the_log_does_not_cover_gets_a_warning_and_no_number(trained, capsys):
    # The crew never boosted a worn machine.
    main(["estimate", "--action=boost", f"--source={trained}/log.csv", "--updates=150"])
    printed = capsys.readouterr()
    assert "under the policy:    unknown" in printed.out
    assert "seldom or never took" in printed.err


def test_a_deadline_that_no_column_shows_is_noticed():
    lengths = np.random.default_rng(0).integers(18, 23, 300)
    ends = [(n, step == length - 1) for n, length in enumerate(lengths) for step in range(length)]
    rows = [(n, 0, int(row == 0), 100 * end, int(end)) for row, (n, end) in enumerate(ends)]
    data = table(rows, features=["x"])
    found = data.estimate(frozen_dqn([[1.0, 0.0]], gamma=0.9), updates=16)
    assert not found.reliable
    assert "seems to lack something" in found.warnings[0]
    assert found.low < 100 * np.mean(0.9 ** (lengths - 1)) < found.high


def test_a_venture_costs_something_in_a_log_of_costs_that_merely_stops():
    log = table((n // 13, 0, n % 2, -1 - n % 2, 0) for n in range(260)).log
    found = SimpleNamespace(
        value=Interval(-100, -100, -100), risk=1, departure=0, effective_episodes=99
    )
    assert cautious_value(found, Limits.of(log, 0.99)) == pytest.approx(-150, rel=0.01)


def test_a_second_file_is_read_in_the_models_terms(trained):
    model = DQN.load_from_checkpoint(trained / "run/best.ckpt")
    rows = [(n, "light", 1.5, ("boost", "run")[n % 2], 5, 1) for n in range(80)]
    data = table(rows, "episode,load,vibration,action,reward,terminated")
    assert data.estimate(model, updates=16).value == pytest.approx(5, abs=0.01)


@pytest.mark.slow
def test_a_column_that_only_counts_up_does_not_hand_the_estimate_to_a_few_steps():
    rng, rows, costs = np.random.default_rng(6), [], {"none": 0, "coupon": 2, "call": 3}
    for customer in range(400):
        plan, since = str(rng.choice(["basic", "pro"])), int(rng.integers(1, 30))
        for month in range(1, 13):
            offer = str(rng.choice(list(costs)))
            suits = offer == ("call" if plan == "pro" else "coupon")
            leaves = bool(rng.random() < (0.1 if suits else 0.35))
            margin = (20 if plan == "pro" else 10) - costs[offer] + rng.normal()
            rows.append((customer, month, since + month, plan, offer, margin, leaves))
            if leaves:
                break
    names = ["episode", "step", "tenure", "plan", "action", "reward", "terminated"]
    _, appraisal, _ = learn(pl.DataFrame(rows, names, orient="row"), seed=6)
    value, gain, logged = appraisal.policy[:3]
    best = (8 + 17) / 2 / (1 - 0.99 * 0.9)
    assert value.mean == pytest.approx(best, rel=0.3)
    assert value.low < best < value.high
    assert gain.low >= min(row[-2] for row in rows) - logged.high
