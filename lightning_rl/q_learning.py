"""The public path of the Q-learning rule in `learning`."""

from lightning_rl._utils.seams import Update
from lightning_rl.learning.augmentation import Augmentation
from lightning_rl.learning.learner import QLearning
from lightning_rl.learning.munchausen import Munchausen
from lightning_rl.learning.targets import TargetRule

__all__ = ["Augmentation", "Munchausen", "QLearning", "TargetRule", "Update"]
