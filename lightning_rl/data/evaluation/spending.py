"""How many episodes an evaluation plays where the user has not said."""

from typing import NamedTuple, Self

import numpy as np

from lightning_rl.types import Array

SHARE_OF_VALIDATIONS = 0.12
"""Of the training budget. With the verdict's, evaluation takes about a quarter."""
_MOST_EPISODES = 2000
_EPISODES_TO_CHOOSE_BY = 5
_STEPS_THAT_SHOW_NO_CHANCE = 1000


class Allowance(NamedTuple):
    """Episodes up to `steps`, or up to `wanted` episodes if those take at most `most_steps`."""

    steps: float
    wanted: int = 1
    most_steps: float = 0

    @classmethod
    def for_validation(cls, budget: int) -> Self:
        """A few good validations choose better than ten poor ones."""
        return cls(SHARE_OF_VALIDATIONS * budget / 10, _EPISODES_TO_CHOOSE_BY, 0.05 * budget)

    def next_wave(self, played: Array, spent: float) -> int:
        """`played` has the score, the length and a trace of the start of each episode so far."""
        if not (done := len(played)):
            return 1
        if done > 1 and spent >= _STEPS_THAT_SHOW_NO_CHANCE and not np.ptp(played, axis=0).any():
            return 0
        affordable = max(
            self.steps * done / spent, min(self.wanted, self.most_steps * done / spent)
        )
        # The waves grow as the episodes' length becomes known.
        return max(0, min(min(int(affordable), _MOST_EPISODES) - done, done * min(done, 4)))
