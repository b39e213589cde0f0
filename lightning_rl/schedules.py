"""The public path of `learning.schedules`."""

from lightning_rl.learning.schedules import LinearDecay, geometric, linear

__all__ = ["LinearDecay", "geometric", "linear"]
