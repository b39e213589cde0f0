"""What makes Atari scores comparable: games that go on, and a common scale."""

import csv
from collections.abc import Sequence
from importlib import resources

import numpy as np

from lightning_rl.types import Array


class Server:
    """Presses FIRE in a game where nothing has happened for `patience` steps, if it has a FIRE."""

    def __init__(self, buttons: Sequence[str], patience: int | None, num_envs: int) -> None:
        self._patience = patience if "FIRE" in buttons else None
        self._fire = buttons.index("FIRE") if "FIRE" in buttons else 0
        self._fires = np.array(["FIRE" in each for each in buttons])
        self._idle_steps = np.zeros(num_envs, int)

    def pressed(self, actions: Array) -> Array:
        if self._patience is None:
            return actions
        return np.where(self._idle_steps >= self._patience, self._fire, actions)

    def count(self, pressed: Array, has_event: Array) -> None:
        self._idle_steps += 1
        self.wake(has_event | self._fires[pressed])

    def wake(self, envs: Array | list[int]) -> None:
        self._idle_steps[envs] = 0


def human_normalised(game: str, score: float) -> float | None:
    """0 for random play and 1 for a games tester, by the figures in DeepMind's DQN Zoo."""
    with resources.files(__package__).joinpath("atari_scores.csv").open(encoding="utf-8") as file:
        known = next((row for row in csv.DictReader(file) if row["game"] == game), None)
    if known is None:
        return None
    random, human = float(known["random"]), float(known["human"])
    return (score - random) / (human - random)
