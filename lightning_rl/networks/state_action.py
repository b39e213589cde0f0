"""The Q-network that Zhang et al. analyse."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_rl.errors import ConfigurationError, require_between, require_count
from lightning_rl.networks.layers import require_room_for


class StateActionNetwork(nn.Module):
    """Eq. 4: the mean of the last of L bias-free ReLU layers, on features x(s, a).

    An observation shaped `(actions, d)` is taken as those features. A vector is put in the block of
    its action, so a one-hot state gives a one-hot x(s, a). Q is never negative, so the network
    suits only problems with Q* ≥ 0.

    Args:
        observation_shape: `(actions, d)`, or the length of a vector.
        num_actions: The number of actions.
        width: K, the units in each layer.
        depth: L, the number of layers.
        initial_range: The weights start uniform between these two.
        initial_center: If given, the first layer starts near these weights instead, a row a unit.
        initial_distance: How far from `initial_center` it starts, in a random direction.
    """

    def __init__(
        self,
        observation_shape: Sequence[int],
        num_actions: int,
        *,
        width: int = 1,
        depth: int = 1,
        initial_range: tuple[float, float] = (0.01, 0.1),
        initial_center: Sequence[Sequence[float]] | None = None,
        initial_distance: float = 0.0,
    ) -> None:
        super().__init__()
        width, depth = require_count("width", width), require_count("depth", depth)
        *rows, size = observation_shape
        if rows not in ([], [num_actions]):
            raise ConfigurationError(
                f"StateActionNetwork takes a vector or one row of features for each of the "
                f"{num_actions} actions, but the observation shape is {tuple(observation_shape)}."
            )
        inputs = size if rows else size * num_actions
        require_room_for(width * (inputs + (depth - 1) * width), f"width={width}, depth={depth}")
        sizes = [inputs] + [width] * (depth - 1)
        weights = [torch.empty(width, size).uniform_(*initial_range) for size in sizes]
        if initial_center is not None:
            center = torch.tensor(initial_center, dtype=torch.float32)
            if center.shape != (width, inputs):
                raise ConfigurationError(
                    f"initial_center needs {width} rows of {inputs}, but is {tuple(center.shape)}."
                )
            direction = torch.randn_like(center)
            distance = require_between("initial_distance", initial_distance, 0)
            weights[0] = center + distance * direction / direction.norm()
        self.weights = nn.ParameterList(weights)

    def forward(self, observations: Tensor) -> Tensor:
        first, *deeper = self.weights
        if observations.ndim == 2:
            blocks = first.unflatten(1, (-1, observations.shape[1]))
            hidden = torch.einsum("bd,kad->bak", observations, blocks).relu()
        else:
            hidden = (observations @ first.T).relu()
        for weight in deeper:
            hidden = (hidden @ weight.T).relu()
        return hidden.mean(dim=-1)
