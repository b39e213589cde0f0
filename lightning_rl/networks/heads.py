"""Wrappers that give a meaning to the outputs of any network."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from lightning_rl.errors import ConfigurationError

if TYPE_CHECKING:
    from lightning_rl.distributions import ReturnDistribution


def dueling(value: Tensor, advantage: Tensor) -> Tensor:
    """Q = V + A − mean A (Wang et al. 2016, eq. 9). Dimension 1 counts the actions."""
    return advantage + (value - advantage.mean(dim=1, keepdim=True))


class _Wrapper(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.takes_uint8 = getattr(network, "takes_uint8", False)


class Dueling(_Wrapper):
    """Reads a network's outputs as a state value, followed by an advantage for each action.

    The network has one output more than there are actions, or K times that for a distribution.
    """

    def __init__(self, network: nn.Module, num_actions: int) -> None:
        super().__init__(network)
        self._parts = [1, num_actions]

    def forward(self, observations: Tensor) -> Tensor:
        outputs = self.network(observations).unflatten(1, (sum(self._parts), -1))
        return dueling(*outputs.split_with_sizes(self._parts, dim=1)).flatten(1)


class Expectation(_Wrapper):
    """Reads a network's outputs as a distribution for each action, and gives their means."""

    _gives_fractions = False

    def __init__(self, network: nn.Module, distribution: "ReturnDistribution") -> None:
        super().__init__(network)
        if getattr(distribution, "_needs_fractions", False) and not self._gives_fractions:
            raise ConfigurationError(
                "Expectation cannot give a network the fractions that IQN needs. Pass the "
                "distribution to DQN(distribution=...), which builds that head."
            )
        self.distribution = distribution

    def per_action(self, outputs: Tensor) -> Tensor:
        """The wrapped network's outputs as `(B, A, K)`, in at least float32."""
        outputs = outputs.float() if outputs.element_size() < 4 else outputs
        return outputs.unflatten(1, (-1, self.distribution.outputs_per_action))

    def forward(self, observations: Tensor) -> Tensor:
        return self.distribution.mean(self.per_action(self.network(observations)))
