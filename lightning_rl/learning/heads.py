"""What a network's outputs mean to the learner: one Q-value an action, or a distribution."""

from dataclasses import dataclass

from torch import Tensor, nn

from lightning_rl.errors import ConfigurationError
from lightning_rl.learning.losses import Loss
from lightning_rl.learning.targets import action_value
from lightning_rl.networks.heads import Expectation


@dataclass(frozen=True)
class ScalarHead:
    """The `Head` of a network that gives Q-values, dueling or not."""

    distance: Loss

    def body(self, network: nn.Module) -> nn.Module:
        return network

    def q_values(self, outputs: Tensor) -> Tensor:
        return outputs

    def target(self, reward: Tensor, discount: Tensor, outputs: Tensor, policy: Tensor) -> Tensor:
        return reward + discount * (policy * outputs).sum(-1)

    def loss(self, outputs: Tensor, action: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        q = action_value(outputs, action)
        if (losses := self.distance(q, target)).shape != q.shape:
            raise ConfigurationError("loss must give one value a sample. Use reduction='none'.")
        return losses, q, q.detach() - target


@dataclass(frozen=True)
class DistributionHead:
    """The `Head` of an `Expectation`, which learns from the outputs beneath its means."""

    expectation: Expectation

    def body(self, network: nn.Module) -> nn.Module:
        return network.get_submodule("network")

    def q_values(self, outputs: Tensor) -> Tensor:
        return self.expectation.distribution.mean(self.expectation.per_action(outputs))

    def target(self, reward: Tensor, discount: Tensor, outputs: Tensor, policy: Tensor) -> Tensor:
        outputs = self.expectation.per_action(outputs)
        return self.expectation.distribution.target(reward, discount, outputs, policy)

    def loss(self, outputs: Tensor, action: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        taken = self.expectation.per_action(outputs).take_along_dim(action[:, None, None], 1)[:, 0]
        distribution = self.expectation.distribution
        losses = distribution.loss(taken, target)
        return losses, distribution.mean(taken.detach()), losses.detach()
