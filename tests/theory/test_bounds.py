import json
import math

import numpy as np
import pytest

from lightning_rl import theory
from lightning_rl.cli import main
from lightning_rl.theory.truth import Solution


def bounds(capsys, command):
    main(["bounds", *command.split(), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("inputs", "expected", "is_vacuous"),
    [
        ("--error 0.1 --delta 0.1", [600, 1.2023761527e23, 3.466442411e-9, 1.442401e10], False),
        ("--error 1 --delta 0.5", [12, 1052872736, 4.921659597e-5, 10160], True),
    ],
)
def test_theorem_4(capsys, inputs, expected, is_vacuous):
    report = bounds(capsys, f"td --nu 1 --gamma 0.5 --dim 4 {inputs}")
    values = [report[name] for name in ("radius", "width", "step_size", "iterations")]
    assert values == pytest.approx(expected, rel=3e-10, abs=0)
    assert bool(report["vacuous"]) == is_vacuous


@pytest.mark.parametrize(
    ("gamma", "level", "size", "expected"),
    [
        (0.5, 0.25, 64, [1, 0.53125, 0.23828125, 0.0625, 0.0625]),
        (0.5, 0.25, 256, [2.25, 1.3125, 0.7265625, 0.3603515625]),
        (0.9, 0.01, 100, [0.0025] * 3),
    ],
)
def test_equation_26(gamma, level, size, expected):
    fixed = {"initial_error": 1, "max_reward": 1, "actions": 2, "suboptimal_share": 0.2}
    values = [
        theory.predicted_epsilon(t, gamma=gamma, level=level, buffer_size=size, **fixed)
        for t in range(len(expected))
    ]
    assert values == pytest.approx(expected)


@pytest.mark.parametrize(
    ("actions", "scale", "size", "loops", "factor", "time"),
    [(2, 2, 100, 10, 8, 11), (3, 4, 128, 8, 15, 12)],
)
def test_theorem_2(capsys, actions, scale, size, loops, factor, time):
    report = bounds(
        capsys,
        f"dqn --gamma 0.5 --rho 1 --num_actions {actions} --mixing_scale {scale} "
        f"--mixing_rate 0.5 --buffer_size {size} --outer_loops {loops}",
    )
    assert (report["mixing_factor"], report["mixing_time"]) == (pytest.approx(factor), time)
    assert report["markov_term"] == pytest.approx(2.5 * time / (0.5 * size))


def test_theorem_1_by_hand(capsys):
    report = bounds(
        capsys,
        "dqn --gamma 0.5 --rho 0.5 --buffer_size 1e4 --width 2 --dim 8 --weight_norm 8 "
        "--suboptimal_share 0.2 --weight_error 0.04 --error 0.1",
    )
    expected = {
        "rate": 0.625,
        "radius": (1 - 0.75 / 100) * 0.5 * 8 / 2,
        "epsilon_min": 1 - 100 * 0.96,
        "epsilon_max": 0.25 * 100 * 0.04 / (0.8 * 2) - 0.25,
        "buffer_size": math.ceil(4 * 8 * 8 * math.log(2) * 14),
        "error_floor": 0.2 * 2 / (0.25 * 100),
        "holder_error_floor": 2**2 / (0.5**4 * 1e4),
        "sample_complexity": 256 * 8,
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected)
    assert report["vacuous"] == {}
    assert "radius" in report["hidden_constant_taken_as_1"]


def test_the_table_says_what_is_assumed_and_what_is_vacuous(capsys):
    main(["bounds", "dqn", "--gamma=0.9", "--rho=0.01", "--buffer_size=100", "--level=0.01"])
    table = capsys.readouterr().out
    assert "taken as 1" in table
    assert "Q = 0 is within" in table


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("td --nu 1 --gamma 1 --dim 4 --error 0.1 --delta 0.1", "gamma must be a number in (0, 1)"),
        ("td --nu 1 --gamma 0.5 --dim 4 --error 1e-90 --delta 0.1", "beyond floating point"),
        ("dqn --gamma 0.5 --rho 0 --buffer_size 9", "rho must be"),
        ("dqn --gamma 0.5 --rho 1 --buffer_size 9 --level 0.3", "level must be at most"),
        ("dqn --gamma 0.5 --rho 1 --buffer_size 9 --mixing_scale 0.5", "mixing_scale must be"),
        ("dqn --gamma 0.5 --buffer_size 9", "rho"),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(capsys, command, message):
    with pytest.raises(SystemExit):
        bounds(capsys, command)
    assert message in capsys.readouterr().err


def test_errors_ignore_ties_and_the_order_of_units():
    solution = Solution(np.zeros(3), np.array([[1.0, 1], [0, 2], [3, 0]]), np.eye(2))
    q = np.array([[0, 1], [1, 0.5], [3, 0]])
    assert (solution.q_error(q), solution.suboptimal_share(q)) == (1.5, 1 / 3)
    assert solution.weight_error([np.array([[0, 4.0], [5, 0]])]) == 5
