"""The input of a network for Dict and Tuple observations."""

from collections.abc import Mapping

from torch import Tensor, nn

from lightning_rl.errors import ConfigurationError
from lightning_rl.networks.inference import first_weight
from lightning_rl.spaces.trees import Tree


class TreeInput(nn.Module):
    """Gives `network` a dict of each leaf's batch, in the dtype of its weights.

    It takes such a mapping, or the rows of bytes in which replay keeps a tree.
    """

    takes_uint8 = True

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.tree: Tree | None = None

    def leaves(self, observations: Tensor | Mapping[str, Tensor]) -> dict[str, Tensor]:
        if isinstance(observations, Tensor):
            if self.tree is None:
                raise ConfigurationError(
                    "The model has not met its env yet. Fit it, or give it a dict of tensors."
                )
            observations = self.tree.unpack(observations)
        dtype = first_weight(self.network).dtype
        return {name: leaf.to(dtype) for name, leaf in observations.items()}

    def forward(self, observations: Tensor | Mapping[str, Tensor]) -> Tensor:
        return self.network(self.leaves(observations))


def tell_tree(module: nn.Module, tree: Tree | None) -> None:
    for part in module.modules():
        if isinstance(part, TreeInput):
            part.tree = tree
