"""The equations that a policy's Q-values must satisfy on a log."""

from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from lightning_rl.offline.log import Log
from lightning_rl.types import Array


class Backups(NamedTuple):
    """Q(s, `taken`) = `reward` + `discount`·Q(s′, `chosen`), an entry for each logged step.

    s is the state before the log's step `first`, and s′ the one after its step `last`.
    """

    log: Log
    first: Array
    last: Array
    taken: Array
    chosen: Array
    reward: Array
    discount: Array

    @classmethod
    def of(
        cls, log: Log, rows: Array, taken: Array, chosen: Array, gamma: float, most_steps: int
    ) -> Self:
        """`rows` are whole episodes, and `chosen` is the policy's action after each of them.

        A backup goes on for as long as the log does what the policy would (Watkins 1989).
        """
        goes_on = np.append(chosen[:-1] == taken[1:], False) & ~log.column("ended")[rows]
        rewards, last = log.column("reward")[rows], np.arange(len(rows))
        reward, discount = rewards.copy(), np.full(len(rows), gamma, np.float32)
        for _ in range(most_steps - 1):
            last += (grows := goes_on[last])
            reward += grows * discount * rewards[last]
            discount[grows] *= gamma
        discount *= ~log.column("terminated")[rows[last]]
        return cls(log, rows, rows[last], taken, chosen[last], reward, discount)

    def observations(self, index: Array | slice) -> tuple[Tensor, Tensor]:
        return self.log.storage.observations(self.first[index], self.last[index])
