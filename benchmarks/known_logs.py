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


_PULLS = {"wait": (0, 0), "tablets": (0.15, 2), "infusion": (0.4, 9), "rest": (-0.1, 1)}


def _visit(state: tuple[int, int, bool], treatment: str) -> Outcomes:
    """Rewards are costs. A drug heals, and strains; the strained and the frail gain less by it."""
    illness, strain, is_frail = state
    pull, price = _PULLS[treatment]
    heals = max(0.02, 0.2 + pull * (1 - 0.3 * strain) * (0.5 if is_frail and pull > 0.2 else 1))
    worsens = 0.2 if is_frail else 0.12
    strains = {"wait": -0.2, "tablets": 0.1, "infusion": 0.5, "rest": -0.9}[treatment]
    changed = int(np.clip(strain + np.sign(strains), 0, 3))
    cost = price + 2 * illness + 1.5 * strain
    for chance, move in (heals, -1), (worsens, 1), (1 - heals - worsens, 0):
        for share, later in (abs(strains), changed), (1 - abs(strains), strain):
            successor = min(illness + move, 8), later, is_frail
            yield chance * share, successor if successor[0] else None, -cost


# Held out: no setting was chosen by it. Its records stop after 25 visits.
TREATMENT = KnownProblem(
    states=list(itertools.product(range(1, 9), range(4), (False, True))),
    starts=list(itertools.product((3, 4, 5), [0], (False, True))),
    actions=list(_PULLS),
    outcomes=_visit,
    habit=lambda state: [0.4, 0.3, 0.15, 0.15] if state[0] < 5 else [0.15, 0.3, 0.4, 0.15],
    describe=lambda state: {
        "marker": 140 + 35 * state[0],
        "strain": ("none", "mild", "marked", "severe")[state[1]],
        "frail": "yes" if state[2] else "no",
    },
    most_steps=25,
)

PROBLEMS = {
    "maintenance": MAINTENANCE,
    "pricing": PRICING,
    "lake": _lake(),
    "treatment": TREATMENT,
}
