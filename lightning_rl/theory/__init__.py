"""The papers' formulas as plain functions, and measures of the distance to a known Q*."""

from lightning_rl.theory.cayci import td_bounds
from lightning_rl.theory.report import Bound
from lightning_rl.theory.zhang import (
    dqn_bounds,
    measured_epsilon,
    mixing_factor,
    mixing_time,
    predicted_epsilon,
)

__all__ = [
    "Bound",
    "dqn_bounds",
    "measured_epsilon",
    "mixing_factor",
    "mixing_time",
    "predicted_epsilon",
    "td_bounds",
]
