"""The parts that a module puts around a network: learnt scales, dueling, a distribution."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.distributions import ImplicitQuantiles, ReturnDistribution
from lightning_rl.errors import ConfigurationError
from lightning_rl.functional import with_state_value
from lightning_rl.networks.factors import Factors, Level
from lightning_rl.networks.inference import first_weight, run_network
from lightning_rl.networks.scales import ObservationScale, RewardScale
from lightning_rl.spaces.trees import Tree

Shape = tuple[int, ...] | dict[str, tuple[int, ...]]
"""That of one observation, or of each of its leaves."""
Observations = Tensor | Mapping[str, Tensor]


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
        factors: Factors | None = None,
        has_level: bool = False,
    ) -> None:
        super().__init__()
        self.body, self.num_actions = body, num_actions
        self.dueling, self.distribution = dueling, distribution
        self.factors, self.level = factors, Level() if has_level else None
        self.tree: Tree | None = None
        if isinstance(observation_shape, dict):
            self._leaf_names: list[str] | None = list(observation_shape)
            shapes = list(observation_shape.values())
        else:
            self._leaf_names, shapes = None, [observation_shape]
        scales = map(ObservationScale, shapes if scale_observations else ())
        self.observation_scales = nn.ModuleList(scales)
        # In the unit of a rare fall, what one dimension's choice is worth drowns in Adam's jitter.
        share = 1 if factors is None else 1 / 8
        self.reward_scale = RewardScale(share) if scale_rewards else None

    @property
    def layers(self) -> nn.Module:
        """The dense layers with which `body` ends, if it is an `Encoders` or an `MLP`."""
        return self.body.layers  # type: ignore[return-value]

    @property
    def takes_one_array(self) -> bool:
        return self._leaf_names is None

    def forward(self, observations: Observations, *, relative: bool = False) -> Tensor:
        """`relative` is as for `Factors`."""
        if relative and (factors := self.factors) is not None:
            return factors(
                self._body_outputs(observations)[:, -factors.in_features :], relative=True
            )
        if (distribution := self.distribution) is None:
            q = self._from_body(observations)
            q = q if self.level is None else q + self.level()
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

    def _body_outputs(self, observations: Observations, *fractions: Tensor) -> Tensor:
        leaves = self.leaves(observations)
        if self.observation_scales:
            leaves = [scale(x) for scale, x in zip(self.observation_scales, leaves, strict=True)]
        return run_network(self.body, self.joined(leaves), first_weight(self).dtype, *fractions)

    def _from_body(self, observations: Observations, *fractions: Tensor) -> Tensor:
        outputs = self._body_outputs(observations, *fractions)
        if (factors := self.factors) is not None:
            value, terms = outputs.tensor_split([-factors.in_features], 1)
            outputs = torch.cat([value, factors(terms)], 1)
        # A last layer that the user has replaced may have no state value.
        if self.dueling and outputs.shape[1] != self.num_actions:
            return with_state_value(outputs, self.num_actions)
        return outputs

    def joined(self, leaves: Sequence[Tensor]) -> Observations:
        names = self._leaf_names
        return leaves[0] if names is None else dict(zip(names, leaves, strict=True))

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


def tell_tree(module: nn.Module, tree: Tree | None) -> None:
    for part in module.modules():
        if isinstance(part, QNetwork):
            part.tree = tree
