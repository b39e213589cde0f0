"""The parts that a module puts around a network: learnt scales, dueling, a distribution."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.distributions import ImplicitQuantiles, ReturnDistribution
from lightning_rl.errors import ConfigurationError
from lightning_rl.functional import with_state_value
from lightning_rl.networks.inference import first_weight, run_network
from lightning_rl.spaces.trees import Tree

Shape = tuple[int, ...] | dict[str, tuple[int, ...]]
"""That of one observation, or of each of its leaves."""
Observations = Tensor | Mapping[str, Tensor]
Gather = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# A change of scale upsets what was learnt, so only a scale that is far off is changed.
_FAR_OFF = 8
_LARGEST_TABLE = 1024


class QNetwork(nn.Module):
    """From observations to Q-values, both in the env's units, by way of `body`.

    A tree comes as a mapping of its leaves' batches, or as the rows of bytes that replay keeps.
    """

    takes_uint8 = True

    def __init__(
        self,
        body: nn.Module,
        observation_shape: Shape,
        num_actions: int,
        *,
        dueling: bool = False,
        distribution: ReturnDistribution | None = None,
        scale_observations: bool = False,
        scale_rewards: bool = False,
    ) -> None:
        super().__init__()
        self.body, self.num_actions = body, num_actions
        self.dueling, self.distribution = dueling, distribution
        self.tree: Tree | None = None
        if isinstance(observation_shape, dict):
            self._leaf_names: list[str] | None = list(observation_shape)
            shapes = list(observation_shape.values())
        else:
            self._leaf_names, shapes = None, [observation_shape]
        self.observation_scales = nn.ModuleList(map(Scale, shapes if scale_observations else ()))
        self.reward_scale = Scale((), is_reward=True) if scale_rewards else None

    @property
    def layers(self) -> nn.Module:
        """The dense layers with which `body` ends, if it is an `Encoders` or an `MLP`."""
        return self.body.layers  # type: ignore[return-value]

    def forward(self, observations: Observations) -> Tensor:
        if (distribution := self.distribution) is None:
            q = self._from_body(observations)
        elif isinstance(distribution, ImplicitQuantiles):
            # Evenly spaced fractions, so that acting draws no random numbers.
            count, device = distribution.num_fractions, first_weight(self).device
            midpoints = (torch.arange(count, device=device)[None] + 0.5) / count
            q = distribution.mean(self.outputs(observations, midpoints))
        else:
            q = distribution.mean(self.outputs(observations))
        return q if self.reward_scale is None else q * self.reward_scale.spread

    def outputs(self, observations: Observations, *fractions: Tensor) -> Tensor:
        """Those of each action's distribution, `(B, A, K)`, in the learnt unit of reward."""
        return self._from_body(observations, *fractions).unflatten(1, (self.num_actions, -1))

    def _from_body(self, observations: Observations, *fractions: Tensor) -> Tensor:
        leaves = self.leaves(observations)
        if self.observation_scales:
            leaves = [scale(x) for scale, x in zip(self.observation_scales, leaves, strict=True)]
        names = self._leaf_names
        inputs = leaves[0] if names is None else dict(zip(names, leaves, strict=True))
        outputs = run_network(self.body, inputs, first_weight(self).dtype, *fractions)
        # A last layer that the user has replaced may have no state value.
        if self.dueling and outputs.shape[1] != self.num_actions:
            return with_state_value(outputs, self.num_actions)
        return outputs

    def leaves(self, observations: Any) -> list[Tensor]:
        """A batch for each leaf, in the dtype of the weights unless `body` takes bytes."""
        if self._leaf_names is None and not self.observation_scales:
            return [observations]
        dtype = first_weight(self).dtype
        if self._leaf_names is None:
            return [observations.to(dtype)]
        if isinstance(observations, Tensor):
            if self.tree is None:
                raise ConfigurationError(
                    "The model has not met its env yet. Fit it, or give it a dict of tensors."
                )
            observations = self.tree.unpack(observations)
        return [observations[name].to(dtype) for name in self._leaf_names]


class Scale(nn.Module):
    """x ↦ (x − center) / spread, for each number of a vector or each channel of a picture.

    The first batch sets the centre. A spread is set by the first batch in which its number varies,
    and again by any that lies far outside it. It is the root mean square about the centre, or for a
    picture the greatest distance. A number that is only ever 0 or 1 is left as it is.
    """

    def __init__(self, shape: Sequence[int], *, is_reward: bool = False) -> None:
        super().__init__()
        self.is_reward = is_reward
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
        is_flag = ((rows == 0) | (rows == 1)).all(0).reshape(shape) & (not self.is_reward)
        self.center.copy_(self.center.where(self.has_center, mean.masked_fill(is_flag, 0)))
        self.has_center.fill_(True)

        squares = (rows - self.center.reshape(-1)).square()
        spread = squares.amax(0) if self._is_picture else squares.mean(0)
        spread = spread.sqrt().reshape(shape)
        is_new = (spread > _FAR_OFF * self.spread * self.has_spread) & spread.isfinite()
        self.spread.copy_(spread.masked_fill(is_flag, 1).where(is_new, self.spread))
        self.has_spread.logical_or_(is_new)


def reward_unit(network: nn.Module) -> Tensor | float:
    """The size of the rewards, if `network` has learnt one."""
    scale = getattr(network, "reward_scale", None)
    return 1.0 if scale is None else scale.spread


def scales_in(network: nn.Module) -> list[Scale]:
    return [part for part in network.modules() if isinstance(part, Scale)]


def learn_scales(
    network: nn.Module, observations: Observations, rewards: Tensor, gather: Gather = list
) -> None:
    """Let the scales in `network` see a batch, which `gather` joins to those of the other ranks."""
    lessons: list[tuple[Any, Tensor]] = []
    for part in network.modules():
        if isinstance(part, Scale) and part.is_reward:
            lessons.append((part, rewards))
        elif isinstance(part, QNetwork) and part.observation_scales:
            lessons += zip(part.observation_scales, part.leaves(observations), strict=True)
    for (scale, _), values in zip(lessons, gather([seen for _, seen in lessons]), strict=True):
        scale.learn(values)


def tell_tree(module: nn.Module, tree: Tree | None) -> None:
    for part in module.modules():
        if isinstance(part, QNetwork):
            part.tree = tree
