"""Which of DQN's settings go together, and how its recipe gives way to the user's."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

from lightning_rl import functional as F
from lightning_rl.errors import ConfigurationError, require_choice
from lightning_rl.modules.recipes import RECIPES, Recipe
from lightning_rl.networks.building import distribution_from, is_dense
from lightning_rl.networks.conv import ConvNet
from lightning_rl.q_learning import Augmentation

_LOSSES = {"squared": F.squared_loss, "huber": F.huber_loss}
_WITH_FOLDS = {
    **dict.fromkeys(("noisy_std", "distribution", "munchausen", "augmentation")),
    **{"dueling": False, "cql_alpha": 0.0, "target_rule": "double"},
}
_LARGE_IMAGE = 36


def with_or_without_folds(recipe: Recipe, given: Mapping[str, Any], has_own_rule: bool) -> Recipe:
    if given.get("folds"):
        names = "network", *_WITH_FOLDS.keys() & recipe
        return recipe | {name: RECIPES["DQN"]["log"][name] for name in names}
    if recipe["folds"] and ("folds" in given or against_folds(given, has_own_rule)):
        return recipe | RECIPES["DQN"]["log_without_folds"]
    return recipe


def against_folds(given: Mapping[str, Any], has_own_rule: bool) -> str | None:
    """The first of these arguments that only a single network can follow."""
    clashing = [name for name, fit in _WITH_FOLDS.items() if given.get(name, fit) != fit]
    if "network" in given and not is_dense(given["network"]):
        clashing.append("a network other than a factory of an MLP or of Encoders")
    if has_own_rule:
        clashing.append("a rule of your own")
    return next(iter(clashing), None)


def giving_way(
    recipe: Recipe, given: Mapping[str, Any], left_open: Collection[str], shape: Any
) -> Recipe:
    """The recipe without what would clash with `given`, for observations of this `shape`."""
    recipe = dict(recipe)
    is_unscaled = given.get("scale_observations") is False and recipe["scale_observations"]
    is_large = isinstance(shape, tuple) and len(shape) == 3 and min(shape[1:]) >= _LARGE_IMAGE
    if "network" not in given and is_unscaled and is_large:
        recipe["network"] = ConvNet  # It scales pixels itself.
    if "loss" in given or not isinstance(given.get("target_rule", ""), str):
        recipe["distribution"] = None
    inside = getattr(given.get("network"), "distribution", None)
    if given.get("distribution", recipe["distribution"]) or inside:
        recipe["loss"] = None
    if "scale_rewards" in left_open and given.get("distribution") is not None:
        recipe["scale_rewards"] &= distribution_from(given["distribution"]).suits_any_unit
    return recipe


def rule_and_loss(settings: SimpleNamespace, has_distribution: bool) -> tuple[Any, F.Loss]:
    loss, rule = settings.loss, settings.target_rule
    if not callable(rule):
        require_choice("target_rule", rule, ("max", "double", "reversed_double"))
    elif part := "munchausen" if settings.munchausen else has_distribution and "distribution":
        raise ConfigurationError(
            f"A target_rule of your own gives the whole target as one number, which leaves "
            f"nothing for {part} to do. Remove {part}, or use 'max' or 'double'."
        )
    # The quantile losses are Huber's, so a config that names it may gain a distribution.
    if has_distribution and loss not in (None, "huber"):
        given = "loss" if callable(loss) else f"loss={loss!r}"
        raise ConfigurationError(f"A distribution has its own loss. Remove {given}.")
    if not callable(loss):
        loss = _LOSSES[require_choice("loss", loss or "squared", _LOSSES)]
    return rule, loss


def as_settings(name: str, given: Any, kind: Any) -> Any:
    """A checkpoint keeps only the settings, and would lose a subclass's own code."""
    if isinstance(given, Mapping):
        given = kind(**given)
    if type(given) is kind:
        return asdict(given)
    if given is None or (given == "auto" and kind is Augmentation):
        return given
    own = " Give one of your own to the datamodule, as its `transform`." * (kind is Augmentation)
    raise ConfigurationError(f"{name} must be {kind.__name__}() or None, but is {given!r}.{own}")
