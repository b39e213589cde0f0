"""For the modules that do not yet import this from `supervision`."""

from lightning_rl.checkpoints.supervision import say_inexact

__all__ = ["say_inexact"]
