"""The public path of `learning.distributions`."""

from lightning_rl.learning.distributions import Categorical, Quantiles, ReturnDistribution

__all__ = ["Categorical", "Quantiles", "ReturnDistribution"]
