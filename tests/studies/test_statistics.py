import math

import numpy as np
import pytest
from scipy import stats

from lightning_rl.studies import statistics
from lightning_rl.studies.measures import Measure

CURVE = {"x": [(0, 8.0), (1, 4.0), (2, 2.0), (3, 3.0)]}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 3),
        ({"reduce": "min"}, 2),
        ({"reduce": "mean", "points": [-2, None]}, 2.5),
        ({"reduce": "rate", "points": [0, 3]}, 0.5),
        ({"distance_to": 21}, 18),
        ({"at_most": 3}, 1),
        ({"at_most": 2.9}, 0),
        ({"points": [7, 9], "at_most": 1}, math.nan),
    ],
)
def test_measures(options, expected):
    assert Measure("x", **options).of(CURVE) == pytest.approx(expected, nan_ok=True)


def test_the_interquartile_mean_ignores_both_tails():
    assert statistics.interquartile_mean(np.array([-99.0, 0, 1, 2, 3, 6, 7, 999])).value == 3


def test_the_interval_of_a_mean_is_near_students():
    values = np.random.default_rng(0).normal(size=200)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert statistics.mean(values)[1:] == pytest.approx(expected, abs=0.015)
    assert math.isnan(statistics.mean(values[:1]).low)


def test_the_interval_of_a_slope_is_near_that_of_a_regression():
    x = np.log([1.0, 4, 16, 64])
    samples = np.exp(-0.5 * x[:, None] + np.random.default_rng(0).normal(0, 0.1, (4, 50)))
    slope = statistics.slope(x, list(samples), log_y=True)
    fit = stats.linregress(x.repeat(50), np.log(samples).ravel())
    assert slope == pytest.approx(fit.slope + 1.96 * fit.stderr * np.array([0, -1, 1]), abs=0.003)


def test_games_are_pooled_and_each_keeps_its_share_of_every_resample():
    games = [np.array([0.0, 0]), np.array([1.0, 3]), np.array([5.0, 5]), np.array([99.0, 99])]
    # Only the second game varies, so the middle four are (1 or 3, 1 or 3, 5, 5).
    assert statistics.pooled_interquartile_mean(games) == (3.5, 3, 4)
