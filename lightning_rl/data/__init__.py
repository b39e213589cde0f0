"""The datamodules, and their parts behind TorchRL's interfaces."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_rl._torchrl.actors import as_actor
from lightning_rl._torchrl.interfaces import StepWriter
from lightning_rl.data.collector import LeanCollector
from lightning_rl.data.online import OnlineDataModule
from lightning_rl.data.process import ProcessDataModule
from lightning_rl.data.replay.priorities import PrioritySampler
from lightning_rl.data.replay.storage import StepStorage
from lightning_rl.data.rollout import RolloutDataModule

if TYPE_CHECKING:
    from lightning_rl.offline.datamodule import OfflineDataModule
    from lightning_rl.offline.tables.options import TableOptions

__all__ = [
    "LeanCollector",
    "OfflineDataModule",
    "OnlineDataModule",
    "PrioritySampler",
    "ProcessDataModule",
    "RolloutDataModule",
    "StepStorage",
    "StepWriter",
    "TableOptions",
    "as_actor",
]


def __getattr__(name: str) -> Any:
    """`offline` builds on this package, so its two names are imported on first use."""
    if name not in ("OfflineDataModule", "TableOptions"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("lightning_rl.offline.datamodule"), name)
