"""Plain `nn.Module`s, which also work without Lightning."""

from lightning_rl.networks.conv import ConvNet
from lightning_rl.networks.encoders import MLP, Encoders
from lightning_rl.networks.heads import Dueling, Expectation
from lightning_rl.networks.impala import Impala
from lightning_rl.networks.noisy import Noise, NoisyLinear, add_noise
from lightning_rl.networks.papers import StateActionNetwork, TwoLayerReLU, UnitBall
from lightning_rl.networks.recurrent import Recurrent

__all__ = [
    "MLP",
    "ConvNet",
    "Dueling",
    "Encoders",
    "Expectation",
    "Impala",
    "Noise",
    "NoisyLinear",
    "Recurrent",
    "StateActionNetwork",
    "TwoLayerReLU",
    "UnitBall",
    "add_noise",
]
