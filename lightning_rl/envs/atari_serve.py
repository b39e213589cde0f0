"""Keeping an Atari game from waiting for ever for a serve."""

from collections.abc import Sequence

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
