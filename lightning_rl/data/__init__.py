"""The datamodules, and their parts behind TorchRL's interfaces."""

from lightning_rl._torchrl.actors import as_actor
from lightning_rl._torchrl.interfaces import StepWriter
from lightning_rl.data.logs.tables.options import TableOptions
from lightning_rl.data.offline import OfflineDataModule
from lightning_rl.data.online import OnlineDataModule
from lightning_rl.data.process import ProcessDataModule
from lightning_rl.data.replay.priorities import PrioritySampler
from lightning_rl.data.replay.storage import StepStorage
from lightning_rl.data.rollout import RolloutDataModule
from lightning_rl.data.sources.collector import LeanCollector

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
