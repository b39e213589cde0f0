"""The public path of `learning.distributions`."""

from lightning_rl.learning.distributions import (
    Categorical,
    ImplicitQuantiles,
    Quantiles,
    ReturnDistribution,
)

__all__ = ["Categorical", "ImplicitQuantiles", "Quantiles", "ReturnDistribution"]
