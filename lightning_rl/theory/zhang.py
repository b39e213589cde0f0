"""The schedules and bounds of Zhang et al. Equation numbers are the paper's."""

import math

from lightning_rl.errors import (
    ConfigurationError,
    optional_count,
    require_between,
    require_count,
    require_positive,
)
from lightning_rl.theory.report import Bound


def require_level(level: float, gamma: float) -> float:
    """Check c_ε against Theorem 1's range (0, (1 − γ)²], allowing for rounding."""
    level, highest = require_positive("level", level), (1 - gamma) ** 2
    if level > highest * (1 + 1e-9):
        raise ConfigurationError(
            f"level must be at most (1 − gamma)² = {highest:.6g}, but is {level}."
        )
    return level


def convergence_rate(gamma: float, level: float) -> float:
    """Eq. 19: the factor by which an outer loop shrinks the error."""
    return gamma + level * (1 - gamma)


def measured_epsilon(
    weight_error: float,
    *,
    level: float,
    suboptimal_share: float,
    buffer_size: int,
    actions: float,
    max_reward: float,
    kappa: float = 1.0,
) -> float:
    """Eq. 17 (with C_max) or eq. 23 (with C_t), before any clipping to [0, 1].

    `actions` is |A|, or Theorem 2's C_d. `kappa` is the constant hidden in Θ(√N).
    """
    reach = kappa * level * math.sqrt(buffer_size) * weight_error / (actions * max_reward)
    if suboptimal_share == 1:  # Exploring then changes nothing in the bound; take the limit.
        return math.copysign(math.inf, reach - 1)
    return (reach - suboptimal_share) / (1 - suboptimal_share)


def predicted_epsilon(
    outer_loop: int,
    *,
    initial_error: float,
    gamma: float,
    level: float,
    suboptimal_share: float,
    buffer_size: int,
    actions: float,
    max_reward: float,
    kappa: float = 1.0,
) -> float:
    """Eq. 26, before clipping: eq. 17 at the error that eq. 19 predicts, with a floor."""
    epsilon = measured_epsilon(
        initial_error * convergence_rate(gamma, level) ** outer_loop,
        level=level,
        suboptimal_share=suboptimal_share,
        buffer_size=buffer_size,
        actions=actions,
        max_reward=max_reward,
        kappa=kappa,
    )
    return max(epsilon, level * suboptimal_share / (1 - suboptimal_share))


def mixing_factor(num_actions: int, mixing_scale: float, mixing_rate: float) -> float:
    """Theorem 2's C_d, for a chain within λ·νᵗ of its stationary law after t steps."""
    require_between("mixing_scale", mixing_scale, 1)
    require_between("mixing_rate", mixing_rate, 0, 1, ends="()")
    return num_actions * (1 + math.log(1 / mixing_scale, mixing_rate) + 1 / (1 - mixing_rate))


def mixing_time(mixing_scale: float, mixing_rate: float, samples: int) -> int:
    """Theorem 2's τ*: the least t with λ·νᵗ ≤ 1/(N·T)."""
    return _ceil(math.log(mixing_scale * samples) / -math.log(mixing_rate))


def dqn_bounds(
    *,
    gamma: float,
    rho: float,
    buffer_size: int,
    num_actions: int = 2,
    max_reward: float = 1.0,
    width: int = 1,
    depth: int = 1,
    dim: int = 1,
    level: float | None = None,
    suboptimal_share: float = 0.5,
    weight_norm: float = 1.0,
    weight_error: float = 1.0,
    error: float = 0.1,
    outer_loops: int | None = None,
    confidence_base: float = 2.0,
    holder_exponent: float = 0.5,
    mixing_scale: float = 1.0,
    mixing_rate: float = 0.5,
) -> dict[str, Bound]:
    """What Theorems 1 and 2 of Zhang et al. and their corollaries promise.

    Args:
        gamma: The discount.
        rho: ρ, the curvature of the loss at W* (Definition 2).
        buffer_size: N, transitions in the buffer.
        num_actions: |A|.
        max_reward: R_max, the largest absolute reward.
        width: K, units in each layer.
        depth: L, the number of layers.
        dim: d, the dimension of the features.
        level: c_ε, the level of exploration. By default the highest allowed, (1 − γ)².
        suboptimal_share: C, the share of states whose greedy action is not optimal.
        weight_norm: ‖W*‖.
        weight_error: e_t = ‖W − W*‖, at which the range of ε is wanted.
        error: δ, the error in Q for which the sample complexity is wanted.
        outer_loops: T. By default ⌈ln N / ln(1/γ)⌉.
        confidence_base: q. Each outer loop fails with probability q to the −d.
        holder_exponent: α of Corollary 3, where C_t grows as e_t to the α.
        mixing_scale: λ of Assumption 3.
        mixing_rate: ν of Assumption 3.
    """
    gamma = require_between("gamma", gamma, 0, 1, ends="()")
    gap, size = 1 - gamma, require_count("buffer_size", buffer_size)
    level = gap**2 if level is None else require_level(level, gamma)
    share = require_between("suboptimal_share", suboptimal_share, 0, 1, ends="[)")
    exponent = require_between("holder_exponent", holder_exponent, 0, 1, ends="()")
    require_between("confidence_base", confidence_base, 1, ends="()")
    require_between("weight_error", weight_error, 0)
    counts = {"num_actions": num_actions, "width": width, "depth": depth, "dim": dim}
    sizes = {"rho": rho, "max_reward": max_reward, "weight_norm": weight_norm, "error": error}
    for name, count in counts.items():
        require_count(name, count)
    for name, value in sizes.items():
        require_positive(name, value)
    loops = optional_count("outer_loops", outer_loops) or _loops_for(size, gamma)
    factor = mixing_factor(num_actions, mixing_scale, mixing_rate)

    noise = num_actions * max_reward / (gap**2 * math.sqrt(size))
    lowest = 1 - math.sqrt(size) * (1 - weight_error)
    highest = (weight_error / noise - share) / (1 - share)
    no_range = "no ε in [0, 1] meets both ends" if max(lowest, 0) > min(highest, 1) else None
    radius = (1 - (1 - level) / math.sqrt(size)) * rho * weight_norm / width
    try:
        needed = _ceil(width**3 * depth * dim * math.log(confidence_base) * loops / rho**2)
        for_error = max(1, _ceil((share * num_actions * max_reward / (gap**2 * error)) ** 2))
        holder_floor = noise ** (1 / (1 - exponent))
    except (OverflowError, ZeroDivisionError):
        raise ConfigurationError(
            "A bound is beyond floating point. Raise rho or error, or lower holder_exponent."
        ) from None
    tau = mixing_time(mixing_scale, mixing_rate, size * loops)

    unmet = []
    if size < needed:
        unmet.append(f"buffer_size is below the {needed:,} of eq. 13")
    if loops * confidence_base**-dim >= 1:
        unmet.append("the probability 1 − T·q^−d is not positive")

    def promise(value: float, meaning: str, *, is_error: bool = False) -> Bound:
        is_trivial = is_error and value >= max_reward / gap
        reasons = unmet + ["Q = 0 is within R/(1 − γ) of Q* already"] * is_trivial
        return Bound(value, meaning, True, "; ".join(reasons) or None)

    markov_term = (2 + gamma) * max_reward * tau / (gap * size)
    return {
        "rate": promise(
            convergence_rate(gamma, level), "error ratio per outer loop (eq. 19)"
        )._replace(hidden_constant=False),
        "radius": promise(radius, "farthest start from W* that converges (eq. 18)"),
        "epsilon_min": Bound(lowest, "least ε (eq. 15)", True, no_range),
        "epsilon_max": Bound(highest, "largest ε (eq. 16)", True, no_range),
        "buffer_size": Bound(needed, f"least N for T = {loops} outer loops (eq. 13)", True),
        "error_floor": promise(share * noise, "final sup|Q − Q*| (eq. 20)", is_error=True),
        "holder_error_floor": promise(
            holder_floor, "the same as C_t falls (eq. 24)", is_error=True
        ),
        "sample_complexity": Bound(
            for_error * _loops_for(for_error, gamma),
            f"N·T for an error of {error:g} (eq. 21)",
            True,
        ),
        "mixing_factor": Bound(factor, "C_d, which replaces |A| (Theorem 2)"),
        "mixing_time": Bound(tau, "τ*, in env steps (Theorem 2)"),
        "markov_term": promise(markov_term, "added error per outer loop (eq. 153)", is_error=True),
    }


def _loops_for(buffer_size: int, gamma: float) -> int:
    return max(1, _ceil(math.log(buffer_size) / -math.log(gamma)))


def _ceil(value: float) -> int:
    """Round up, but not for an error in the last bits."""
    return math.ceil(round(value, 9))
