"""Building environments, and problems with exact answers.

Importing this registers `lightning_rl/Teacher-v0` and `lightning_rl/Chain-v0` with Gymnasium.
"""

from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.exact.processes import FiniteProcess, Process, RandomWalk, Ring, Sphere
from lightning_rl.envs.exact.solvable import Chain, Teacher
from lightning_rl.envs.exact.tabular import TabularMDP
from lightning_rl.envs.reading import Reading, describe_spaces

__all__ = [
    "AtariOptions",
    "Chain",
    "FiniteProcess",
    "Process",
    "RandomWalk",
    "Reading",
    "Ring",
    "Sphere",
    "TabularMDP",
    "Teacher",
    "describe_spaces",
]
