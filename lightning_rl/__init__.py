"""Value-based reinforcement learning as PyTorch Lightning modules."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_rl.callbacks import (
        EnvStepProgressBar,
        EpisodeClip,
        EpisodeLimit,
        EpsilonDecay,
        OuterLoopDiagnostics,
        RunCheckpoints,
        TargetUpdate,
        TheoremEpsilon,
    )
    from lightning_rl.data import OnlineDataModule, ProcessDataModule
    from lightning_rl.modules import DQN, NeuralTD
    from lightning_rl.types import Transition

__all__ = [
    "DQN",
    "EnvStepProgressBar",
    "EpisodeClip",
    "EpisodeLimit",
    "EpsilonDecay",
    "NeuralTD",
    "OnlineDataModule",
    "OuterLoopDiagnostics",
    "ProcessDataModule",
    "RunCheckpoints",
    "TargetUpdate",
    "TheoremEpsilon",
    "Transition",
]

# Imported on first use, so that running a trained module needs neither TorchRL nor Gymnasium.
_HOMES = {
    "DQN": "modules",
    "NeuralTD": "modules",
    "OnlineDataModule": "data",
    "ProcessDataModule": "data",
    "EnvStepProgressBar": "callbacks",
    "EpisodeClip": "callbacks",
    "EpisodeLimit": "callbacks",
    "EpsilonDecay": "callbacks",
    "OuterLoopDiagnostics": "callbacks",
    "RunCheckpoints": "callbacks",
    "TargetUpdate": "callbacks",
    "TheoremEpsilon": "callbacks",
    "Transition": "types",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
