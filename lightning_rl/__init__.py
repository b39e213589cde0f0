"""Value-based reinforcement learning as PyTorch Lightning modules."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_rl.callbacks import (
        EnvStepProgressBar,
        EpisodeClip,
        EpisodeLimit,
        EpsilonDecay,
        FeatureSelection,
        OuterLoopDiagnostics,
        PenaltyDecay,
        RunCheckpoints,
        TargetUpdate,
        TheoremEpsilon,
    )
    from lightning_rl.data import (
        OfflineDataModule,
        OnlineDataModule,
        ProcessDataModule,
        RolloutDataModule,
    )
    from lightning_rl.modules import DQN, PQN, NeuralTD
    from lightning_rl.types import Transition

__all__ = [
    "DQN",
    "PQN",
    "EnvStepProgressBar",
    "EpisodeClip",
    "EpisodeLimit",
    "EpsilonDecay",
    "FeatureSelection",
    "NeuralTD",
    "OfflineDataModule",
    "OnlineDataModule",
    "OuterLoopDiagnostics",
    "PenaltyDecay",
    "ProcessDataModule",
    "RolloutDataModule",
    "RunCheckpoints",
    "TargetUpdate",
    "TheoremEpsilon",
    "Transition",
]
__version__ = "0.2.0"


# Imported on first use, so that running a trained module needs neither TorchRL nor Gymnasium.
_HOMES = {
    **dict.fromkeys(__all__, "callbacks"),
    **dict.fromkeys(["DQN", "NeuralTD", "PQN"], "modules"),
    **{name: "data" for name in __all__ if name.endswith("DataModule")},
    "OfflineDataModule": "offline.datamodule",
    "Transition": "types",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
