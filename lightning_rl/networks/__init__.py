"""Plain `nn.Module`s, which also work without Lightning."""

from lightning_rl.networks.conv import ConvNet
from lightning_rl.networks.features import UnitBall
from lightning_rl.networks.mlp import MLP
from lightning_rl.networks.state_action import StateActionNetwork
from lightning_rl.networks.two_layer import TwoLayerReLU

__all__ = ["MLP", "ConvNet", "StateActionNetwork", "TwoLayerReLU", "UnitBall"]
