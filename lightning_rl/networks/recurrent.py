"""A Q-network with memory."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.functional import multi_hot
from lightning_rl.networks.factors import Factors
from lightning_rl.networks.inference import run_network
from lightning_rl.networks.layers import dense_layers
from lightning_rl.networks.scales import RewardScale, reward_unit
from lightning_rl.types import NumActions

_LONGEST_INITIAL_MEMORY = 64


class Recurrent(nn.Module):
    """A GRU on a torso's features and the last action, and a head that reads both.

    A memory is a row of the GRU's state and then the last action, one-hot. It is all zeros at the
    start of an episode, and at no other time.

    Args:
        torso: Gives `size` features for each observation.
        size: The units of the GRU.
        num_actions: The number of actions, or of values in each dimension.
        scale_rewards: Whether the head works in a learnt unit of reward.
        factors: What makes the Q-values of the head's outputs, if any dimension is ordered.
    """

    def __init__(
        self,
        torso: nn.Module,
        size: int,
        num_actions: NumActions,
        *,
        scale_rewards: bool = False,
        factors: Factors | None = None,
    ) -> None:
        super().__init__()
        self.sizes = num_actions if isinstance(num_actions, tuple) else (num_actions,)
        self.torso, self.size, self.num_actions = torso, size, sum(self.sizes)
        self.norm = nn.LayerNorm(size)
        self.cell = nn.GRUCell(size + self.num_actions, size)
        outputs = factors.in_features if factors else self.num_actions
        layers = dense_layers(2 * size, [size], outputs, layer_norm=True)
        self.head = nn.Sequential(*layers)
        self.factors = factors
        self.reward_scale = RewardScale() if scale_rewards else None
        # The units start with a range of time scales (Tallec and Ollivier 2018). With PyTorch's
        # own start each forgets half a step, and no gradient reaches an early cue.
        spans = torch.linspace(0, math.log(_LONGEST_INITIAL_MEMORY), size)
        self.cell.bias_hh.detach()[size : 2 * size] = spans

    def forward(
        self, observations: Any, memory: Tensor | None = None, *, relative: bool = False
    ) -> tuple[Tensor, Tensor]:
        """One step: the Q-values, and the GRU's new state. `relative` is as for `Factors`."""
        features = self._features(observations)
        if memory is None:
            memory = features.new_zeros(len(features), self.size + self.num_actions)
        hidden, last_action = memory.split([self.size, self.num_actions], 1)
        hidden = self.cell(torch.cat([features, last_action], 1), hidden)
        return self._q_values(features, hidden, relative=relative), hidden

    def memory_after(self, hidden: Tensor, actions: Tensor) -> Tensor:
        codes = multi_hot(actions.reshape(*hidden.shape[:-1], -1), self.sizes)
        return torch.cat([hidden, codes.to(hidden)], -1)

    def unroll(self, observations: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` along sequences `(B, T, ...)`, from the first of the actor's `memories`.

        The later ones give the last action, and tell where an episode starts.
        """
        features = self._features(observations.flatten(0, 1)).unflatten(0, memories.shape[:2])
        saved, last_actions = memories.split([self.size, self.num_actions], 2)
        inputs, goes_on = torch.cat([features, last_actions], 2), last_actions.amax(2, keepdim=True)
        hidden, states = saved[:, 0], []
        for given, keeps in zip(inputs.unbind(1), goes_on.unbind(1), strict=True):
            states.append(hidden := self.cell(given, hidden * keeps))
        hidden = torch.stack(states, 1)
        return self._q_values(features, hidden), hidden

    def _q_values(self, features: Tensor, hidden: Tensor, *, relative: bool = False) -> Tensor:
        q = self.head(torch.cat([features, hidden], -1))
        return (self.factors(q, relative=relative) if self.factors else q) * reward_unit(self)

    def _features(self, observations: Any) -> Tensor:
        return self.norm(run_network(self.torso, observations, self.norm.weight.dtype)).relu()
