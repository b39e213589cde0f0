"""When things happen: the target update, the ε schedule, saving, and the progress bar."""

from lightning_rl.callbacks.conservative import FeatureSelection, PenaltyDecay
from lightning_rl.callbacks.diagnostics import OuterLoopDiagnostics
from lightning_rl.callbacks.episode_clip import EpisodeClip
from lightning_rl.callbacks.episode_limit import EpisodeLimit
from lightning_rl.callbacks.epsilon_decay import EpsilonDecay, EpsilonSchedule
from lightning_rl.callbacks.progress import EnvStepProgressBar
from lightning_rl.callbacks.target_update import TargetUpdate
from lightning_rl.callbacks.theorem_epsilon import TheoremEpsilon
from lightning_rl.checkpoints.callback import RunCheckpoints

__all__ = [
    "EnvStepProgressBar",
    "EpisodeClip",
    "EpisodeLimit",
    "EpsilonDecay",
    "EpsilonSchedule",
    "FeatureSelection",
    "OuterLoopDiagnostics",
    "PenaltyDecay",
    "RunCheckpoints",
    "TargetUpdate",
    "TheoremEpsilon",
]
