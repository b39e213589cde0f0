"""Warnings of what in an env would make a run's results other than they seem."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from torchrl.envs import TransformedEnv

from lightning_rl.envs.describe import is_readable, leaves_of

# By name, as Stable-Baselines3's and CleanRL's are not ours to import.
_KEEP_STATISTICS = {"NormalizeObservation", "NormalizeReward", "VecNorm", "VecNormV2"}
_CLIP = {"ClipRewardEnv", "ClipReward", "RewardClipping", "SignTransform"}
_END_AT_A_LOST_LIFE = {"EpisodicLifeEnv"}


def of_wrappers(env: Any) -> Iterator[str]:
    changes = []
    for layer in _layers(env):
        name, names = type(layer).__name__, {kind.__name__ for kind in type(layer).__mro__}
        if names & _KEEP_STATISTICS:
            yield (
                f"{name} keeps statistics in each env, which evaluation, resuming, `act` and "
                "`export` lack, so their results are wrong. Use the DQN's scale_observations and "
                "scale_rewards, or a fixed scale such as RescaleObservation or TransformReward."
            )
        if names & _CLIP:
            changes.append(f"clipped (by {name})")
        if names & _END_AT_A_LOST_LIFE or vars(layer).get("terminal_on_life_loss") is True:
            changes.append(f"per life (by {name})")
    if changes:
        yield (
            f"The logged scores are {' and '.join(changes)}, so they are not the env's own. Leave "
            "that out of the wrappers: data.clip_rewards, and for an Atari id "
            "data.atari.terminal_on_life_loss, change only what is learnt from."
        )


def of_unread_parts(space: gym.Space[Any]) -> Iterator[str]:
    for name, leaf in leaves_of(space):
        if not is_readable(leaf):
            yield f"The observation's {name!r} is left out, as it has no fixed shape."


def _layers(env: Any) -> Iterator[Any]:
    """Gymnasium's wrappers, or TorchRL's transforms."""
    yield from env.transform.modules() if isinstance(env, TransformedEnv) else ()
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
