"""Plain `nn.Module`s, which also work without Lightning."""

from lightning_rl.networks.conv import ConvNet
from lightning_rl.networks.mlp import MLP

__all__ = ["MLP", "ConvNet"]
