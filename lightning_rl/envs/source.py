"""From what the user wrote for `env` to running envs."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict
from functools import cached_property
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from torchrl.envs import EnvBase, TransformedEnv

from lightning_rl._torchrl.their_envs import TorchRLEnvs
from lightning_rl._utils.seeds import chance_of_its_own
from lightning_rl.checkpoints.specs import path_of, plain_or_named
from lightning_rl.envs import checks
from lightning_rl.envs.atari import (
    AtariEnvs,
    AtariOptions,
    FilmedAtariEnv,
    human_normalised,
    registered_game,
)
from lightning_rl.envs.building import REJECTIONS, Wrapper, as_declared, factory_named, wrap
from lightning_rl.envs.exact.tabular import TabularMDP
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.users_vector import UsersVectorEnv, native_vector, require_alike
from lightning_rl.envs.vector import Envs
from lightning_rl.envs.workers import WorkerEnvs
from lightning_rl.envs.wrappers import gym_envs
from lightning_rl.errors import ConfigurationError, require_extra, suggestion, warn
from lightning_rl.spaces import Spaces
from lightning_rl.theory.truth import Solution

__all__ = ["EnvSource", "Wrapper"]

_TRANSPARENT_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)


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
        self._works_alone = False
        self._made: weakref.WeakSet[Envs] = weakref.WeakSet()
        self._latest: weakref.ref[Any] | None = None
        self.is_batch, self.batch_size = False, 1
        """Whether the factory returns several envs as one, and how many. `layout` finds out."""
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

    def __getstate__(self) -> dict[str, Any]:
        """The envs that it has made stay in this process."""
        return {**vars(self), "_made": None, "_latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _made=weakref.WeakSet())

    def for_evaluation(
        self, env: Any, kwargs: Mapping[str, Any] | None, like: Spaces
    ) -> "EnvSource":
        """Itself, or one with another env or further arguments, and the same spaces."""
        if env is None and not kwargs:
            return self
        atari, merged = self._atari if self.is_atari else None, self._kwargs | dict(kwargs or {})
        other = EnvSource(env or self.env, merged, self._wrappers, atari, self.reading)
        other.use_workers(min(1, self.workers), one_env_each=True)
        forms = [(s.network_shape, s.description["action"]) for s in (other.layout()[0], like)]
        if forms[0] != forms[1]:
            raise ConfigurationError(
                "The eval_env has observations shaped {} and the actions {}, but the training env "
                "has {} and {}. Give them the same spaces.".format(*forms[0], *forms[1])
            )
        return other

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
        has_company = num_envs > 1 or any(envs.is_open for envs in self._made)
        is_trial = self._works_alone and has_company
        with checks.beside_another_env() if is_trial else nullcontext():
            if self.workers:
                workers = num_envs if self._one_a_worker else min(self.workers, num_envs)
                envs: Envs = WorkerEnvs(self._make_here, num_envs, workers)
            else:
                envs = self._make_here(num_envs)
        envs.is_untried_beside_others = is_trial
        self._made.add(envs)
        return envs

    def make_for_training(self, num_envs: int) -> Envs:
        """An evaluation keeps to `make`, as it seeds each episode by itself."""
        if self._trains_natively:
            return native_vector(self.env, num_envs, self._kwargs, self.reading)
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
            require_alike(self.name, plain, vector)

    def most_envs(self, wanted: int) -> int:
        """For an evaluation, which starts no more processes than the training has."""
        return self.workers if self.workers and self._one_a_worker else max(wanted, self.workers)

    def use_workers(self, workers: int, *, one_env_each: bool) -> None:
        self.workers, self._one_a_worker = workers, one_env_each

    def _make_here(self, num_envs: int) -> Envs:
        if self._game is not None:
            return AtariEnvs(self._game, self._atari, num_envs)
        with ExitStack() as on_failure:  # An env may hold a licence or a port.

            def make_one() -> Any:
                if isinstance(env := self.make_one(), gym.Env | gym.vector.VectorEnv):
                    on_failure.callback(env.close)
                return env

            envs = self._as_envs(make_one, num_envs)
            on_failure.pop_all()
        return envs

    def _as_envs(self, make_one: Callable[[], Any], num_envs: int) -> Envs:
        first = make_one()
        if self.workers and isinstance(first, EnvBase | gym.vector.VectorEnv):
            raise ConfigurationError(
                f"env_workers is for single Gymnasium envs, and {self.name} is a "
                f"{type(first).__name__}. Remove it, and return an AsyncVectorEnv or a ParallelEnv."
            )
        if isinstance(first, gym.vector.VectorEnv):
            return UsersVectorEnv(first, self.reading)
        if isinstance(first, EnvBase):
            envs: Envs = TorchRLEnvs(first, self.make_one, num_envs, self.reading)
        elif isinstance(first, gym.Env):
            envs = gym_envs([first, *(make_one() for _ in range(num_envs - 1))], self.reading)
        elif any(base.__module__.partition(".")[0] == "gym" for base in type(first).__mro__):
            raise checks.old_api_error("it derives from gym.Env")
        else:
            raise ConfigurationError(
                f"{self.name} returned a {type(first).__name__}. Return a gymnasium.Env, a "
                "gymnasium.vector.VectorEnv or a TorchRL env."
            )
        if self.repeats_an_env and num_envs > 1 and not self.is_batch:
            raise ConfigurationError(
                f"{self.name} returned one env twice. Let it build a new env at each call. "
                f"{checks.ONE_INSTANCE}"
            )
        return envs

    def layout(self, num_envs: int | None = None) -> tuple[Spaces, int]:
        """The env's spaces, and the frames that one observation stacks."""
        with closing(self.make(1)) as probe:
            self.is_batch = probe.num_envs != 1 or isinstance(probe, UsersVectorEnv)
            self.batch_size = probe.num_envs
            if self.is_batch and num_envs not in (None, probe.num_envs):
                raise ConfigurationError(
                    f"The env is a batch of {probe.num_envs}. Set num_envs to that."
                )
            for name in probe.left_out:
                warn(f"The observation's {name!r} is left out, as it has no fixed shape.")
            if not self.is_atari:  # It allows any number, and is slow to reset.
                with chance_of_its_own(0):
                    probe.reset(dict.fromkeys(range(probe.num_envs), 0))
                self._works_alone = True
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
        factory = factory_named(self.env) if isinstance(self.env, str) else self.env
        try:
            env = factory(**as_declared(factory, self._kwargs))
        except gym.error.DependencyNotInstalled as error:
            if "box2d" in str(error).lower():
                require_extra("box2d", "Box2D", self.name)
            raise ConfigurationError(f"{self.name} needs another package: {error}") from error
        except REJECTIONS as error:
            if self._works_alone or not (self._kwargs or "argument" in str(error)):
                raise
            reason = str(error).partition(" was raised from the environment creator")[0]
            raise ConfigurationError(
                f"{self.name} cannot be built with env_kwargs={self._kwargs} "
                f"({type(error).__name__}: {reason}). Fix data.env_kwargs."
            ) from error
        self._note(env)
        for wrapper in self._wrappers:
            env = wrap(env, wrapper)
        return env

    def _note(self, env: Any) -> None:
        if isinstance(env, gym.Env | gym.vector.VectorEnv):
            env = env.unwrapped
        elif isinstance(env, TransformedEnv):
            env = env.base_env
        elif not isinstance(env, EnvBase):
            return
        self.repeats_an_env |= self._latest is not None and self._latest() is env
        self._latest = weakref.ref(env)


def _name_of(part: Any) -> Any:
    """An env's or a wrapper's dotted path if it has one, by which `play` can build it again."""
    path = path_of(part, gym.Env) if callable(part) else None
    return path if path and "__main__" not in path else plain_or_named(part)
