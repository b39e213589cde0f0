"""Theorem 4 of Cayci et al.: a calculator, never a source of defaults."""

import math
from fractions import Fraction

from lightning_rl.errors import ConfigurationError, require_between, require_count, require_positive
from lightning_rl.theory.report import Bound


def td_bounds(*, nu: float, gamma: float, dim: int, error: float, delta: float) -> dict[str, Bound]:
    """The radius, width, step size and iterations that Theorem 4 of Cayci et al. asks for.

    With them the expected error is at most 4·error, on an event of probability 1 − 2·delta.

    Args:
        nu: ν̄, the bound on the value function's norm in the tangent kernel's space.
        gamma: The discount.
        dim: The dimension d of the features.
        error: The target error ε, in units of value.
        delta: The failure probability δ.
    """
    dim = require_count("dim", dim)
    # As exact fractions, so that rounding up never adds one for an error in the last bit.
    norm, discount, epsilon, risk = (
        Fraction(repr(value))
        for value in (
            require_positive("nu", nu),
            require_between("gamma", gamma, 0, 1, ends="()"),
            require_positive("error", error),
            require_between("delta", delta, 0, 1, ends="()"),
        )
    )
    gap = 1 - discount
    radius = 3 * norm**2 / (gap * epsilon * risk)
    width = 8 * norm**2 / (gap * epsilon) ** 2
    width += 16 * (radius + norm) ** 4 * radius**2 / (gap * epsilon) ** 4
    if not 1e-300 < width < 1e300:
        raise ConfigurationError("The width is beyond floating point. Bring error nearer to nu.")
    spread = Fraction(math.sqrt(dim) + math.sqrt(2 * math.log(max(float(width), 1.0) / risk)))
    share = min((radius / 2) ** 2 / (8 * norm**2 * spread**2), Fraction(1))
    step_size = gap * epsilon**2 / (1 + 2 * radius) ** 2 * share
    iterations = norm**2 / (4 * step_size * gap * epsilon**2)

    reasons = []
    if epsilon >= norm / 8:
        reasons.append("error ≥ nu/8, and Q = 0 is within nu/2 of V already")
    if risk >= Fraction(1, 2):
        reasons.append("the probability 1 − 2·delta is not positive")
    vacuous = "; ".join(reasons) or None
    return {
        "radius": Bound(float(radius), "λ, the most drift of any unit", vacuous=vacuous),
        "width": Bound(2 * math.ceil(width / 2), "m₀, the least width", vacuous=vacuous),
        "step_size": Bound(float(step_size), "α₀, the largest step size", vacuous=vacuous),
        "iterations": Bound(math.ceil(iterations), "T, samples at that step size", vacuous=vacuous),
    }
