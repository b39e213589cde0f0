"""When things happen: the target update, the ε schedule, saving, and the progress bar."""

from lightning_rl.callbacks.epsilon_decay import EpsilonDecay, EpsilonSchedule
from lightning_rl.callbacks.progress import EnvStepProgressBar
from lightning_rl.callbacks.run_checkpoints import RunCheckpoints
from lightning_rl.callbacks.target_update import TargetUpdate

__all__ = [
    "EnvStepProgressBar",
    "EpsilonDecay",
    "EpsilonSchedule",
    "RunCheckpoints",
    "TargetUpdate",
]
