"""From what the user wrote for `policy` to a `Policy` that fits the env."""

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lightning_rl._torchrl.actors import as_policy
from lightning_rl._utils import files
from lightning_rl.checkpoints import specs, storing
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError
from lightning_rl.modules import DQN, PQN
from lightning_rl.policies import EpsilonGreedy, TablePolicy, Uniform, UniformInBox
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array, Policy


def fixed_policy(
    choice: Any, epsilon: float, source: EnvSource, spaces: Spaces, gamma: float
) -> Policy:
    if isinstance(choice, str) and choice == "optimal":
        return _optimal(epsilon, source, gamma)
    name = "The policy"
    if names_a_checkpoint(choice):
        name, choice = f"The policy in {choice}", _module_in(choice)
    if hasattr(choice, "greedy_policy"):
        if getattr(choice, "has_memory", False):
            raise ConfigurationError(f"{name} has memory. Score it with `test` or `play` instead.")
        _require_fit(name, choice.observation_shape, choice.num_actions, spaces)
        return EpsilonGreedy(
            choice.greedy_policy.network, spaces.factors or choice.num_actions, epsilon
        )
    if epsilon:
        raise ConfigurationError(
            "policy_epsilon applies to a DQN, its checkpoint, or 'optimal'. Remove it."
        )
    if isinstance(choice, str) and choice == "uniform":
        return uniform_policy(spaces)
    function = _imported(choice) if isinstance(choice, str | Path) else choice
    function = as_policy(function, spaces, explores=True)
    return function if _takes_rng(function) else OneAtATime(function, spaces)


def gives_own_actions(choice: Any) -> bool:
    """Whether it gives the env's own actions, and so no index of a combination."""
    is_ours = choice is None or hasattr(choice, "greedy_policy") or names_a_checkpoint(choice)
    return not is_ours


def names_a_checkpoint(choice: Any) -> bool:
    if not isinstance(choice, str | Path):
        return False
    path = Path(choice).expanduser()
    return files.is_url(choice) or path.suffix == ".ckpt" or path.is_file()


def require_harmless(choice: str) -> None:
    """For a `policy` that a file names, and not the user."""
    if choice not in ("uniform", "optimal") and not names_a_checkpoint(choice):
        specs.import_allowed(choice, nn.Module)


class OneAtATime:
    """A function from the env's observation to the env's action, as a `Policy`."""

    def __init__(self, function: Callable[[Any], Any], spaces: Spaces) -> None:
        self._function, self._spaces = function, spaces

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        return np.stack([self._act(self._spaces.decode(row)) for row in observations])

    def _act(self, observation: Any) -> Array:
        spaces = self._spaces
        try:
            given = self._function(observation)
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise ConfigurationError(
                f"The policy failed on the observation {observation!r}: {error!r}. It must take "
                "one observation of this env and return one action."
            ) from error
        if spaces.factors and spaces.factors.has_parts:
            with contextlib.suppress(ValueError, TypeError, LookupError):
                return spaces.factors.rows_of(given, 1)[0]
        action = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
        if action.size == np.prod(spaces.action_shape) and action.dtype.kind in "biuf":
            if spaces.num_actions is None:
                return action.reshape(spaces.action_shape)
            if (index := action.item() - spaces.action_start) in range(spaces.num_actions):
                return np.array(int(index))
        raise ConfigurationError(
            f"The policy returned {given!r}, which is no action of this env: its action space is "
            f"{spaces.description['action']}."
        )


def _takes_rng(function: Any) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False


def _imported(path: str | Path) -> Any:
    try:
        return specs.import_object(str(path))
    except (ImportError, AttributeError) as error:
        raise ConfigurationError(
            f"policy must be 'uniform', 'optimal', a DQN checkpoint or the dotted path of a "
            f"function, but is {str(path)!r} ({error})."
        ) from error


def uniform_policy(spaces: Spaces) -> Policy:
    if (action := spaces.description["action"])["type"] != "Box" or "int" in action["dtype"]:
        return Uniform(spaces.factors or spaces.network_actions)
    low, high = np.array(action["low"]), np.array(action["high"])
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise ConfigurationError(
            "A uniform policy or warm-up needs bounded actions. Give the space bounds."
        )
    return UniformInBox(low, high)


def _optimal(epsilon: float, source: EnvSource, gamma: float) -> Policy:
    if (mdp := source.table) is None:
        raise ConfigurationError(
            f"policy='optimal' needs a transition table, and {source.name} has none or is wrapped. "
            "Train a DQN and pass its checkpoint."
        )
    q = mdp.optimal_q(gamma)
    greedy = q.argmax(axis=1)[:, None] == np.arange(q.shape[1])
    return TablePolicy(mdp.observations, (1 - epsilon) * greedy + epsilon / q.shape[1])


def _module_in(path: str | Path) -> DQN | PQN:
    """A subclass of the user's is read as the module that it extends."""
    saved = storing.read_file(path)
    written_by = storing.check_format(saved)["module"]
    module = PQN if "q_lambda" in saved.get("hyper_parameters", ()) else DQN
    return module.load_from_checkpoint(path, strict=written_by.startswith("lightning_rl."))


def _require_fit(who: str, observation_shape: Any, num_actions: Any, spaces: Spaces) -> None:
    needed = (spaces.network_shape, spaces.network_actions)
    if (observation_shape, num_actions) != needed:
        raise ConfigurationError(
            f"{who} takes observations shaped {observation_shape} and has {num_actions} actions, "
            f"but the env has {spaces.observation_shape} and {needed[1]}. Use a DQN that "
            "was trained on this env."
        )
