"""The datamodules, and their parts behind TorchRL's interfaces."""

from lightning_rl.data.collector import LeanCollector
from lightning_rl.data.online import OnlineDataModule
from lightning_rl.data.priorities import PrioritySampler
from lightning_rl.data.process import ProcessDataModule
from lightning_rl.data.storage import StepStorage, StepWriter

__all__ = [
    "LeanCollector",
    "OnlineDataModule",
    "PrioritySampler",
    "ProcessDataModule",
    "StepStorage",
    "StepWriter",
]
