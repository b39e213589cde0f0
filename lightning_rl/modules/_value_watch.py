"""Noticing Q-values that no sum of rewards could give."""

from collections import deque

import torch
from torch import Tensor

from lightning_rl.errors import warn

_TIMES_THE_BOUND = 10
# Where the rewards are tiny or yet to come, a network's own noise is no cause for alarm.
_SMALLEST_BOUND = 10.0
_MOST_BATCHES = 1000


class ValueWatch:
    """No return exceeds the largest reward over 1 − γ. It reads the device only in `check`."""

    def __init__(self) -> None:
        self.rewards: deque[Tensor] = deque(maxlen=_MOST_BATCHES)
        self._largest_reward, self._first_size = 0.0, -1.0
        self._has_warned = False

    def check(self, q: Tensor, gamma: float) -> None:
        if self._has_warned or gamma == 1 or not self.rewards:
            return
        rewards = torch.cat([batch.reshape(-1) for batch in self.rewards])
        self.rewards.clear()
        self._largest_reward = max(self._largest_reward, rewards.abs().max().item())
        size, bound = q.abs().mean().item(), self._largest_reward / (1 - gamma)
        if self._first_size < 0:  # An optimistic start is the user's choice.
            self._first_size = min(size, 1000 * max(bound, _SMALLEST_BOUND))
        if size > _TIMES_THE_BOUND * max(bound, self._first_size, _SMALLEST_BOUND):
            self._has_warned = True
            warn(
                f"The Q-values have reached {size:.3g}, but rewards of up to "
                f"{self._largest_reward:.3g} with gamma={gamma:g} allow at most {bound:.3g}, so "
                "learning has diverged. The likely causes are a target that moves too often (raise "
                "TargetUpdate's every_n_updates), too large a step size, and unscaled observations."
            )
