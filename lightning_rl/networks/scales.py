"""Learnt scales, by which a network works near 1 whatever the units of its env."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.errors import warn
from lightning_rl.networks.conv import ConvNet
from lightning_rl.networks.impala import Impala
from lightning_rl.networks.trees import TreeInput

Gather = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# A change of scale upsets what was learnt, so only a scale that is far off is changed.
_FAR_OFF = 8
_LARGEST_TABLE = 1024


class Scale(nn.Module):
    """x ↦ (x − center) / spread, for each number of a vector or each channel of a picture.

    The first batch sets the centre. A spread is set by the first batch in which its number varies,
    and again by any that lies far outside it. It is the root mean square about the centre, or for a
    picture the greatest distance. A number that is only ever 0 or 1 is left as it is.
    """

    def __init__(self, shape: Sequence[int], *, is_reward: bool = False) -> None:
        super().__init__()
        self._is_reward = is_reward
        self._is_picture = len(shape) >= 3 or (
            len(shape) == 2 and math.prod(shape) > _LARGEST_TABLE
        )
        if self._is_picture:
            shape = (*shape[-3:-2], 1, 1)
        self.center, self.spread = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.has_center = nn.Buffer(torch.tensor(is_reward))
        self.has_spread = nn.Buffer(torch.zeros(shape, dtype=torch.bool))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.center) / self.spread

    @torch.no_grad()
    def learn(self, values: Tensor) -> None:
        """It never reads from the device."""
        values = values.to(self.center.dtype)
        if self.center.ndim == 3:
            values = values.movedim(-3, -1)
        rows, shape = values.reshape(-1, self.center.numel()), self.center.shape
        # About the first row, so that the mean of a constant is that constant to the bit.
        mean = (rows[0] + (rows - rows[0]).mean(0)).reshape(shape)
        is_flag = ((rows == 0) | (rows == 1)).all(0).reshape(shape) & (not self._is_reward)
        self.center.copy_(self.center.where(self.has_center, mean.masked_fill(is_flag, 0)))
        self.has_center.fill_(True)

        squares = (rows - self.center.reshape(-1)).square()
        spread = squares.amax(0) if self._is_picture else squares.mean(0)
        spread = spread.sqrt().reshape(shape)
        is_new = (spread > _FAR_OFF * self.spread * self.has_spread) & spread.isfinite()
        self.spread.copy_(spread.masked_fill(is_flag, 1).where(is_new, self.spread))
        self.has_spread.logical_or_(is_new)


class ScaledObservations(nn.Module):
    """Takes raw observations, or a dict of them, and gives `network` their scaled form."""

    def __init__(self, network: nn.Module, observation_shape: Any) -> None:
        super().__init__()
        self.network = network
        shapes = (
            observation_shape
            if isinstance(observation_shape, Mapping)
            else {None: observation_shape}
        )
        self._names, self.scales = list(shapes), nn.ModuleList(map(Scale, shapes.values()))

    def forward(self, observations: Any) -> Tensor:
        if isinstance(observations, Tensor):
            return self.network(self.scales[0](observations))
        pairs = zip(self._names, self.scales, strict=True)
        return self.network({name: scale(observations[name]) for name, scale in pairs})

    def with_leaves(self, observations: Any) -> list[tuple[Any, Tensor]]:
        leaves = (observations if name is None else observations[name] for name in self._names)
        return list(zip(self.scales, leaves, strict=True))


class ScaledValues(nn.Module):
    """Gives Q-values in the env's units, from a `network` that learns in units of `scale`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.scale = network, Scale((), is_reward=True)
        self.takes_uint8 = getattr(network, "takes_uint8", False)

    def forward(self, observations: Any) -> Tensor:
        return self.network(observations) * self.scale.spread


def learn_scales(
    network: nn.Module, twin: nn.Module, observations: Any, rewards: Tensor, gather: Gather = list
) -> None:
    """Let the scales in `network` see the batches of all ranks. Its `twin` gets the same units."""
    lessons: list[tuple[Any, Tensor]] = []
    for part in network.modules():  # From the outside in
        if isinstance(part, ScaledValues):
            lessons.append((part.scale, rewards))
        elif isinstance(part, TreeInput):
            observations = part.leaves(observations)
        elif isinstance(part, ScaledObservations):
            lessons += part.with_leaves(observations)
    for (scale, _), values in zip(lessons, gather([seen for _, seen in lessons]), strict=True):
        scale.learn(values)
    scales = (
        [part for part in each.modules() if isinstance(part, Scale)] for each in (network, twin)
    )
    for learnt, copy in zip(*scales, strict=False):
        for source, buffer in zip(learnt.buffers(), copy.buffers(), strict=True):
            buffer.copy_(source)


def warn_of_faint_pixels(network: nn.Module, brightest: object) -> None:
    """An image that is scaled to [0, 1] already would be scaled twice, and hardly be seen."""
    parts = [part for part in network.modules() if isinstance(part, ConvNet | Impala)]
    scales = [part.pixel_scale for part in parts]
    if scales == [255] and isinstance(brightest, float) and brightest <= 1:
        name = type(parts[0]).__name__
        warn(f"The env's pixels are at most 1, and {name} divides by 255. Give it pixel_scale=1.")
