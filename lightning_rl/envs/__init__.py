"""Building environments, and stepping several at once."""

from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.describe import describe_spaces

__all__ = ["AtariOptions", "describe_spaces"]
