"""Logged problems with exact answers, in unlike units."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import stats

from examples.maintenance import GAMMA, MAINTENANCE, KnownProblem, Outcomes

_PRICES = [19, 29, 39, 49]
_SEASONS = {"quiet": 22, "usual": 32, "busy": 55}


def _day_of_sales(state: tuple[int, str], price: int) -> Outcomes:
    """Revenue is in millions. The sale ends with the stock, or on one day in twelve."""
    stock, season = state
    demand = stats.poisson(4 * np.exp(-price / _SEASONS[season]))
    for sold in range(stock + 1):
        chance = demand.pmf(sold) if sold < stock else demand.sf(stock - 1)
        yield chance / 12, None, sold * price / 1e6
        for later in _SEASONS:
            successor = (stock - sold, later) if sold < stock else None
            yield (
                chance * 11 / 12 * (0.8 if later == season else 0.1),
                successor,
                sold * price / 1e6,
            )


PRICING = KnownProblem(
    states=list(itertools.product(range(1, 16), _SEASONS)),
    starts=list(itertools.product((12, 15), _SEASONS)),
    actions=_PRICES,
    outcomes=_day_of_sales,
    habit=lambda state: [0.55, 0.2, 0.15, 0.1],
    describe=lambda state: {"stock": state[0], "season": state[1]},
)


def _lake() -> KnownProblem:
    """Its rewards are rare, and its one column is a code that the table does not call one."""
    table: Any = gym.make("FrozenLake-v1").unwrapped.P  # type: ignore[attr-defined]
    squares = [square for square in table if not all(o[3] for o in table[square][0])]

    def outcomes(square: int, action: int) -> Outcomes:
        return [(p, None if ends else to, r) for p, to, r, ends in table[square][action]]

    lake = KnownProblem(
        squares, [0], range(4), outcomes, lambda _: [0.25] * 4, lambda s: {"square": s}
    )
    lake.habits = 0.7 * np.eye(4)[lake.mdp.optimal_q(GAMMA).argmax(1)] + 0.3 / 4
    return lake


PROBLEMS = {"maintenance": MAINTENANCE, "pricing": PRICING, "lake": _lake()}
