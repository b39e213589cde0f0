"""The LightningModules. They import neither TorchRL nor Gymnasium."""

from pathlib import Path

from lightning_rl.checkpoints import storing
from lightning_rl.errors import CheckpointError
from lightning_rl.modules.dqn import DQN
from lightning_rl.modules.neural_td import NeuralTD
from lightning_rl.modules.pqn import PQN

__all__ = ["DQN", "PQN", "NeuralTD", "load_any_module"]


def load_any_module(path: str | Path) -> DQN | PQN | NeuralTD:
    """Load a checkpoint into whichever of this package's modules wrote it."""
    written_by = storing.check_format(storing.read_file(path)).get("module")
    for module in (DQN, PQN, NeuralTD):
        if written_by == f"{module.__module__}.{module.__qualname__}":
            return module.load_from_checkpoint(path)
    raise CheckpointError(f"{path} holds a {written_by}. Load it in Python, with that class.")
