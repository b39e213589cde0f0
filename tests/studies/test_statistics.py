import functools
import math

import numpy as np
import pytest
from scipy import stats

from lightning_rl.studies import statistics
from lightning_rl.studies.plan import Measure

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


def test_the_interval_of_a_mean_is_students():
    values = np.random.default_rng(0).normal(size=7)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert statistics.mean(values)[1:] == pytest.approx(expected)


def test_seeds_that_all_agree_give_no_interval_but_for_a_share():
    assert str(statistics.mean(np.full(10, 500.0))) == "500"
    assert statistics.share(np.ones(10)) == pytest.approx((1, 0.025**0.1, 1))


X = np.log([1.0, 4, 16])
SHAPES = {  # Each is symmetric about 0, which is then its mean and its interquartile mean.
    "normal": lambda rng, n: rng.normal(size=n),
    "solved or not": lambda rng, n: rng.choice([-1, 1], n) + rng.normal(0, 0.1, n),
}
STATISTICS = {
    "mean": (lambda draw: statistics.mean(draw()), 0),
    "share": (lambda draw: statistics.share(1.0 * (draw() > 0)), 0.5),
    "iqm": (lambda draw: statistics.interquartile_mean(draw()), 0),
    "pooled": (
        lambda draw: statistics.interquartile_mean(draw() - 2, 3 * draw(), draw(), draw() + 2),
        0,
    ),
    "slope": (lambda draw: statistics.slope(X, [x * (2 + draw()) for x in X], log_y=False), 2),
    "log slope": (
        lambda draw: statistics.slope(X, [np.exp(-x) * (5 + draw()) for x in X], log_y=True),
        -1,
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.slow
def test_an_interval_holds_the_truth_or_is_not_given(name, shape):
    rng, (estimate, truth) = np.random.default_rng(0), STATISTICS[name]
    for seeds in (2, 3, 5, 10):
        draw = functools.partial(SHAPES[shape], rng, seeds)
        _, low, high = np.array([estimate(draw) for _ in range(300)]).T
        if seeds < 5 and name != "share":
            assert np.isnan([low, high]).all()
        else:
            held = int(((low <= truth) & (truth <= high)).sum())
            assert stats.binomtest(held, 300, 0.95, alternative="less").pvalue > 0.001


def test_with_many_seeds_no_interval_is_wider_than_it_must_be():
    rng = np.random.default_rng(0)
    for name in ("iqm", "pooled", "slope", "log slope"):
        draws = [STATISTICS[name][0](lambda: rng.normal(size=100)) for _ in range(300)]
        value, low, high = np.array(draws).T
        assert (high - low).mean() == pytest.approx(2 * 1.96 * value.std(), rel=0.15)


@pytest.mark.parametrize(
    ("measure", "worst"),
    [
        (Measure("val/return"), -math.inf),
        (Measure("val/error"), math.inf),
        (Measure("val/return", distance_to=21), math.inf),
        (Measure("my/cost", mode="min"), math.inf),
        (Measure("val/error", at_most=0.1), 0),
    ],
)
def test_a_curve_that_is_not_finite_scores_the_worst(measure, worst):
    assert measure.of({measure.scalar: [(0, 1.0), (1, math.nan)]}) == worst
