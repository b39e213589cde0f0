"""What an env returns, checked against its spaces. `Spaces.encode` checks the observations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lightning_rl.errors import ConfigurationError, NonFiniteError
from lightning_rl.steps import Steps
from lightning_rl.types import Array

ONE_INSTANCE = "If only one env may exist at a time, set data.single_instance=true."
_LARGEST = float(np.finfo(np.float32).max)


def as_number(value: Any, name: str) -> float:
    """A reward or a flag, which may come as an array of one element."""
    try:
        number = value.item() if hasattr(value, "item") else np.asarray(value).item()
        if not isinstance(number, str | bytes):
            return float(number)
    except (ValueError, TypeError, RuntimeError):
        pass
    raise ConfigurationError(
        f"The env's step() returned {value!r} as `{name}`, which must be one number. Combine "
        "several in a wrapper, and give `env` a single env and not a vector of them."
    )


def require_a_legal_action(masks: Array, step: int, of: str = "") -> None:
    """`masks` are those that the next actions must obey, after `step` steps of each env."""
    if not (allows := masks.any(axis=1)).all():
        raise ConfigurationError(
            f"The action_mask of env {allows.argmin()} allows no action after step {step:,}{of}, "
            "though its episode goes on. Leave one action legal, or end the episode there."
        )


def _is_finite(array: Array) -> Array:
    """In float32, in which it is stored."""
    return np.abs(array) <= _LARGEST if array.itemsize > 4 else np.isfinite(array)


def require_finite(steps: Steps, env_steps_before: int, env_steps_per_row: int) -> None:
    faults = []
    for name in ("observation", "reward", "next_observation"):
        array = getattr(steps, name)
        if array.dtype.kind == "f" and np.count_nonzero(finite := _is_finite(array)) < array.size:
            row, env = np.argwhere(~finite)[0][:2]
            faults.append((row, env, name.removeprefix("next_")))
    if faults:
        row, env, name = min(faults)
        raise NonFiniteError(
            f"Env {env} gave a NaN or infinite {name} at env step "
            f"{env_steps_before + row * env_steps_per_row + env + 1:,}. The run is stopped and "
            "its checkpoints are intact. Fix the env; above 3e38 a number counts as infinite."
        )


def require_playable(observation: Array, masks: Array | None, score: Array, step: int) -> None:
    """The same checks, for an episode that is played and not stored."""
    for name, array in (("observation", observation), ("reward", score)):
        if array.dtype.kind == "f" and not _is_finite(array).all():
            raise NonFiniteError(
                f"The env gave a NaN or infinite {name} at step {step:,} of an evaluation "
                "episode. The run is stopped and its checkpoints are intact. Fix the env."
            )
    if masks is not None:
        require_a_legal_action(masks, step, " of an evaluation episode")


@contextmanager
def beside_another_env() -> Iterator[None]:
    """Around building or first resetting an env that has worked alone, while others exist."""
    try:
        yield
    except (ConfigurationError, NonFiniteError):
        raise
    except Exception as error:
        raise ConfigurationError(
            f"One env works, but a second beside it fails ({type(error).__name__}: {error}). "
            f"{ONE_INSTANCE} If one may exist in each process, set data.env_workers to num_envs."
        ) from error


def old_api_error(symptom: str) -> ConfigurationError:
    return ConfigurationError(
        f"The env seems written for the old `gym` package: {symptom}. Port it to `gymnasium.Env`, "
        "or wrap it in `shimmy.GymV21CompatibilityV0` (`GymV26CompatibilityV0` for gym 0.26)."
    )
