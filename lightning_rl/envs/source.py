"""From what the user wrote for `env` to running envs."""

import importlib
import importlib.util
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import cached_property
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from torchrl.envs import EnvBase, TransformedEnv

from lightning_rl._torchrl.their_envs import TorchRLEnvs
from lightning_rl._utils.seeds import chance_of_its_own
from lightning_rl.checkpoints.specs import describe, import_object, plain_or_named
from lightning_rl.envs import native, pitfalls
from lightning_rl.envs.arguments import as_declared
from lightning_rl.envs.atari import (
    AtariEnvs,
    AtariOptions,
    FilmedAtariEnv,
    registered_game,
)
from lightning_rl.envs.atari_scores import human_normalised
from lightning_rl.envs.checks import old_api_error
from lightning_rl.envs.exact.tabular import TabularMDP
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.users_vector import UsersVectorEnv
from lightning_rl.envs.vector import Envs, GymEnvs
from lightning_rl.envs.workers import WorkerEnvs
from lightning_rl.errors import ConfigurationError, require_extra, suggestion, warn
from lightning_rl.spaces import Spaces
from lightning_rl.theory.truth import Solution

Wrapper = str | dict[str, Any] | Callable[[Any], Any]
_REJECTIONS = (TypeError, ValueError, LookupError, AssertionError, OSError, gym.error.Error)
_TRANSPARENT_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)
_HANDED_OUT: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class EnvSource:
    """Makes any number of copies of one env. It can be sent to a worker process."""

    def __init__(
        self,
        env: str | Callable[..., Any],
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Wrapper] = (),
        atari: AtariOptions | None = None,
        reading: Reading | None = None,
    ) -> None:
        if not (isinstance(env, str) or callable(env)) or isinstance(env, EnvBase):
            raise ConfigurationError(
                f"env must be a Gymnasium id or a callable that returns a new env, but is {env!r}. "
                "Training and evaluation need envs of their own: pass `lambda: make_my_env()`."
            )
        self.env = env
        self.name = _name_of(env)
        self._kwargs = dict(env_kwargs or {})
        self._wrappers = list(wrappers)
        self._atari = atari or AtariOptions()
        self._game = registered_game(env, self._atari) if isinstance(env, str) else None
        self.reading = reading or Reading()
        self.workers, self._one_a_worker = 0, False
        self._trains_natively = False
        self._made: set[int] = set()
        self.has_masks = False
        """Whether a reset env gives an action mask that is obeyed. `layout` finds out."""
        self.repeats_an_env = False
        """Whether the factory has returned one object more than once."""
        if atari is not None and self._game is None:
            games = [name for name in gym.registry if name.startswith("ALE/")]
            raise ConfigurationError(
                f"{self.name} is not an Atari id.{suggestion(self.name, games)} For any other env, "
                "remove the atari options, as with `--data.atari null`."
            )
        if self.is_atari and (self._kwargs or self._wrappers):
            raise ConfigurationError(
                f"{self.name} runs on ale-py's native vector env, which takes no env_kwargs or "
                "wrappers. Use the atari options, or pass a function that builds the env."
            )

    def human_normalised(self, score: float) -> float | None:
        """For the Atari games that have published scores."""
        return None if self._game is None else human_normalised(self._game["game"], score)

    @property
    def is_atari(self) -> bool:
        return self._game is not None

    @property
    def settings(self) -> dict[str, Any]:
        """What shapes the env beside its name, as plain data. Objects appear by name only."""
        return {
            "env_kwargs": plain_or_named(self._kwargs),
            "wrappers": [_name_of(wrapper) for wrapper in self._wrappers],
            "atari": asdict(self._atari) if self.is_atari else None,
        }

    @cached_property
    def table(self) -> TabularMDP | None:
        """The env's transition table, unless it has none or a wrapper may have changed the task."""
        if self.is_atari:
            return None
        with closing(env := self.make_one()):
            while type(env) in _TRANSPARENT_WRAPPERS:
                env = env.env
            is_bare = isinstance(env, gym.Env) and env is env.unwrapped
            return TabularMDP.from_env(env, self.reading) if is_bare else None

    def solution(self, gamma: float) -> Solution | None:
        """Q*, and W* if the env names one, where the env has a transition table."""
        if (mdp := self.table) is None:
            return None
        with closing(self.make_one()) as env:
            weights = getattr(env.unwrapped, "optimal_weights", None)
            built_for = getattr(env.unwrapped, "gamma", gamma)
        if weights is not None and built_for != gamma:
            raise ConfigurationError(
                f"{self.name} was built for gamma={built_for}, but the model has {gamma}. Give the "
                "env the same in env_kwargs."
            )
        live = mdp.reachable()
        return Solution(mdp.observations[live], mdp.optimal_q(gamma)[live], weights)

    def make(self, num_envs: int) -> Envs:
        """`num_envs` new envs. An env that is a batch already keeps its own number."""
        if not self.workers:
            return self._make_here(num_envs)
        workers = num_envs if self._one_a_worker else min(self.workers, num_envs)
        return WorkerEnvs(self._make_here, num_envs, workers)

    def make_for_training(self, num_envs: int) -> Envs:
        """An evaluation keeps to `make`, as it seeds each episode by itself."""
        if self._trains_natively:
            return native.make(self.env, num_envs, self._kwargs, self.reading)
        return self.make(num_envs)

    def use_native_vector(self) -> None:
        if self.is_atari:  # It is native already.
            return
        if self._wrappers or self.workers:
            raise ConfigurationError(
                "native_vector takes no wrappers and no env_workers. Remove it, or those."
            )
        self._trains_natively = True
        with closing(self.make(1)) as plain, closing(self.make_for_training(1)) as vector:
            native.require_alike(self.name, plain, vector)

    def most_envs(self, wanted: int) -> int:
        """For an evaluation, which starts no more processes than the training has."""
        return self.workers if self.workers and self._one_a_worker else max(wanted, self.workers)

    def use_workers(self, workers: int, *, one_env_each: bool) -> None:
        self.workers, self._one_a_worker = workers, one_env_each

    def _make_here(self, num_envs: int) -> Envs:
        if self._game is not None:
            return AtariEnvs(self._game, self._atari, num_envs)
        first, reading = self.make_one(), self.reading
        remarks = list(pitfalls.of_wrappers(first))
        envs: Envs
        if self.workers and isinstance(first, EnvBase | gym.vector.VectorEnv):
            raise ConfigurationError(
                f"env_workers is for single Gymnasium envs, and {self.name} is a "
                f"{type(first).__name__}. Remove it, and return an AsyncVectorEnv or a ParallelEnv."
            )
        if isinstance(first, EnvBase):
            envs = TorchRLEnvs(first, self.make_one, num_envs, reading)
        elif isinstance(first, gym.vector.VectorEnv):
            envs = UsersVectorEnv(first, reading)
            remarks += pitfalls.of_unread_parts(first.single_observation_space)
        else:
            envs = GymEnvs([first, *self._others(first, num_envs - 1)], reading)
            remarks += pitfalls.of_unread_parts(first.observation_space)
        envs.remarks = remarks
        return envs

    def _others(self, first: Any, count: int) -> list[Any]:
        if not isinstance(first, gym.Env):
            if any(base.__module__.partition(".")[0] == "gym" for base in type(first).__mro__):
                raise old_api_error("it derives from gym.Env")
            raise ConfigurationError(
                f"{self.name} returned a {type(first).__name__}. Return a gymnasium.Env, a "
                "gymnasium.vector.VectorEnv or a TorchRL env."
            )
        others = [self.make_one() for _ in range(count)]
        if any(other.unwrapped is first.unwrapped for other in others):
            raise ConfigurationError(f"{self.name} returned one env twice. Build a new one a call.")
        return others

    def layout(self, num_envs: int) -> tuple[Spaces, int]:
        """The env's spaces, and the frames that one observation stacks."""
        with closing(self.make(1)) as probe:
            self.is_batch = probe.num_envs != 1 or isinstance(probe, UsersVectorEnv)
            if self.is_batch and probe.num_envs != num_envs:
                raise ConfigurationError(
                    f"The env is a batch of {probe.num_envs}. Set num_envs to that."
                )
            for remark in probe.remarks:
                warn(remark)
            if self.reading.obeys_masks and probe.spaces.num_actions and not self.is_atari:
                with chance_of_its_own(0):
                    probe.reset(dict.fromkeys(range(probe.num_envs), 0))
                self.has_masks = probe.action_mask is not None
            return probe.spaces, probe.frame_stack

    def make_filmed(self) -> Envs:
        """One env that renders, if it can be made to."""
        if self._game is not None:
            return FilmedAtariEnv(self._game, self._atari)
        kwargs = {**self._kwargs, "render_mode": "rgb_array"}
        try:
            with warnings.catch_warnings(action="ignore"):
                return EnvSource(self.env, kwargs, self._wrappers, None, self.reading).make(1)
        except (ValueError, AssertionError, gym.error.Error):
            return self._make_here(1)

    def make_one(self) -> Any:
        factory = _factory(self.env) if isinstance(self.env, str) else self.env
        try:
            env = factory(**as_declared(factory, self._kwargs))
        except gym.error.DependencyNotInstalled as error:
            if "box2d" in str(error).lower():
                require_extra("box2d", "Box2D", self.name)
            raise ConfigurationError(f"{self.name} needs another package: {error}") from error
        except _REJECTIONS as error:
            if not (self._kwargs or "argument" in str(error)):
                raise
            reason = str(error).partition(" was raised from the environment creator")[0]
            raise ConfigurationError(
                f"{self.name} cannot be built with env_kwargs={self._kwargs} "
                f"({type(error).__name__}: {reason}). Mend data.env_kwargs."
            ) from error
        self._note(env)
        for wrapper in self._wrappers:
            env = _wrap(env, wrapper)
        return env

    def _note(self, env: Any) -> None:
        if isinstance(env, gym.Env | EnvBase):
            inner = env.base_env if isinstance(env, TransformedEnv) else env
            inner = env.unwrapped if isinstance(env, gym.Env) else inner
            self.repeats_an_env |= _HANDED_OUT.get(id(inner)) is inner and id(inner) in self._made
            _HANDED_OUT[id(inner)] = inner
            self._made.add(id(inner))


def _name_of(part: Any) -> Any:
    """An env's or a wrapper's dotted path if it has one, by which `play` can build it again."""
    spec = describe(part, gym.Env) if callable(part) else {}
    path = spec.get("class_path")
    is_bare = path and not spec["init_args"] and "__main__" not in path
    return path if is_bare else plain_or_named(part)


def _factory(name: str) -> Callable[..., Any]:
    """What builds the env named by an id, by `module:id`, or by the path of a class or function."""
    module, _, env_id = name.rpartition(":")
    if module:
        try:
            imported = importlib.import_module(module)
        except ImportError as error:
            raise _unimportable(module, error) from error
        if env_id not in gym.registry and hasattr(imported, env_id):
            return getattr(imported, env_id)
    elif "." in name and all(word.isidentifier() for word in name.split(".")):
        return _imported(name)
    if env_id not in gym.registry and env_id.startswith("MinAtar/"):
        require_extra("minatar", "minatar", env_id)
        importlib.import_module("minatar.gym").register_envs()
    if env_id not in gym.registry and env_id.startswith("MiniGrid-"):
        require_extra("minigrid", "minigrid", env_id)
        importlib.import_module("minigrid")
    if env_id not in gym.registry:
        raise ConfigurationError(
            f"There is no env with the id {env_id!r}.{suggestion(env_id, gym.registry)} For an env "
            "that another package registers, write `package:id`."
        )

    def make(**kwargs: Any) -> gym.Env[Any, Any]:
        if kwargs and (creator := gym.spec(env_id).entry_point):
            kwargs = as_declared(
                creator if callable(creator) else load_env_creator(creator), kwargs
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*is out of date")
            # The checker warns of the loose types that `GymEnvs` accepts.
            return gym.make(env_id, **{"disable_env_checker": True, **kwargs})

    return make


def _wrap(env: Any, wrapper: Wrapper) -> Any:
    if callable(wrapper):
        return wrapper(env)
    spec: dict[str, Any] = {"class_path": wrapper} if isinstance(wrapper, str) else wrapper
    if "class_path" not in spec or set(spec) - {"class_path", "init_args"}:
        raise ConfigurationError(f"The wrapper {spec} must have class_path and may have init_args.")
    build = _imported(spec["class_path"])
    try:
        return build(env, **as_declared(build, spec.get("init_args") or {}))
    except _REJECTIONS as error:
        raise ConfigurationError(
            f"The wrapper {spec} cannot be built ({type(error).__name__}: {error}). Mend its "
            "init_args."
        ) from error


def _imported(path: str) -> Callable[..., Any]:
    try:
        return import_object(path)
    except (ImportError, AttributeError) as error:
        raise _unimportable(path, error) from error


def _unimportable(path: str, error: Exception) -> ConfigurationError:
    return ConfigurationError(
        f"{path} cannot be imported ({error}). Check the spelling, and install its package or add "
        "its folder to PYTHONPATH."
    )
