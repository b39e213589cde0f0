"""Which settings a search varies, and over what."""

from collections.abc import Mapping
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from lightning_rl._utils.config_files import dump, find_config, read_config
from lightning_rl.errors import ConfigurationError

Space = dict[str, BaseDistribution]
"""By the dotted names of the flags of `fit`. A choice is the text of its flag."""

_DISCOUNTS = [0.5, 0.8, 0.9, 0.97, 0.99, 0.997]
_OF_THE_MODULE: dict[str, dict[str, Any]] = {
    "DQN": {"data.n_step": [1, 3, 8], "data.updates_per_collect": [1, 2, 4]},
    "PQN": {"model.q_lambda": [0.5, 0.7, 0.9, 0.95], "data.epochs": [2, 4, 8]},
}


def usual_space(module: str, depth: int) -> Space:
    """The few settings that matter most, for a network with `depth` hidden layers."""
    ranges = {
        "model.optimizer.lr": {"low": 2e-4, "high": 5e-3, "log": True},
        "model.gamma": _DISCOUNTS,
        **_OF_THE_MODULE[module],
        "epsilon.end": [0.01, 0.05, 0.15],
        "model.network.hidden_sizes": [[width] * depth for width in (64, 128, 256)],
    }
    return {key: _distribution(key, given) for key, given in ranges.items()}


def read_space(path: str) -> Space:
    ranges = read_config(find_config(path, what="space"))
    if not ranges:
        raise ConfigurationError(f"{path} is empty. Give it lines like `model.gamma: [0.9, 0.99]`.")
    return {key: _distribution(key, given) for key, given in ranges.items()}


def _distribution(key: str, given: Any) -> BaseDistribution:
    if isinstance(given, list) and given:
        return CategoricalDistribution([dump(each, inline=True) for each in given])
    try:
        are_whole = isinstance(given, Mapping) and type(given["low"]) is type(given["high"]) is int
        return (IntDistribution if are_whole else FloatDistribution)(**given)
    except (TypeError, ValueError, KeyError) as error:
        raise ConfigurationError(
            f"The space has {key}: {given!r} ({error}). Give each dotted flag a list of values, or "
            "a range such as {low: 1.0e-4, high: 1.0e-2, log: true}."
        ) from error


def ends_of(distribution: Any) -> list[Any]:
    """The values with which to check a setting before the search."""
    if isinstance(distribution, CategoricalDistribution):
        return [distribution.choices[0], distribution.choices[-1]]
    return [distribution.low, distribution.high]
