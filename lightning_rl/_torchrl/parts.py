"""The TorchRL parts that a user gives to `OnlineDataModule`. A run without any never comes here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torchrl.collectors import BaseCollector, Collector, MultiSyncCollector
from torchrl.data import ReplayBuffer, SliceSampler
from torchrl.data.replay_buffers import Sampler
from torchrl.envs import Transform

from lightning_rl._torchrl.collectors import StockCollection, UsersCollector
from lightning_rl._torchrl.replays import TensorDictReplay, UsersReplay
from lightning_rl.checkpoints.specs import import_allowed, plain_or_named
from lightning_rl.data.collector import LeanCollector
from lightning_rl.data.pace import Pace
from lightning_rl.data.replay.replay import Replay
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.spaces import Spaces
from lightning_rl.types import Policy

_BUILT: list[tuple[str, Any, str]] = [
    ("sampler", Sampler, "PrioritySampler()"),
    ("replay_buffer", ReplayBuffer, "ReplayBuffer(storage=LazyTensorStorage(1000))"),
    ("transform", Callable, "RewardScaling(0, 0.1)"),
]


@dataclass
class TorchRLParts:
    """The fields are arguments of `OnlineDataModule`."""

    collector: Any = None
    sampler: Sampler | None = None
    replay_buffer: ReplayBuffer | None = None
    transform: Any = None
    as_tensordict: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.transform, Mapping):
            self.transform = _transform_from(self.transform)

    def check(self, *, has_batches: bool) -> None:
        collector = LeanCollector if self.collector is None else self.collector
        stock = (Collector, MultiSyncCollector)
        is_class = isinstance(collector, type) and issubclass(collector, (LeanCollector, *stock))
        if not (is_class or isinstance(collector, stock)):
            raise ConfigurationError(
                "collector must be Collector or MultiSyncCollector of torchrl.collectors, or a "
                f"subclass or an instance of one, but is {collector!r}. Replay needs each env's "
                "steps in order."
            )
        for name, base, example in _BUILT:
            part = getattr(self, name)
            if part is not None and (isinstance(part, type) or not isinstance(part, base)):
                raise ConfigurationError(
                    f"{name} must be a built one, such as {example}, but is {part!r}."
                )
        if self.sampler is not None and self.replay_buffer is not None:
            raise ConfigurationError("A replay_buffer has its own sampler. Give the sampler to it.")
        if self.sampler is not None and not has_batches:
            raise ConfigurationError(
                "batch_size=None takes the whole buffer, so a sampler has no say. Remove either."
            )

    @property
    def settings(self) -> dict[str, Any]:
        """As plain data. Objects appear by name only."""
        buffer = self.replay_buffer
        return {
            "sampler": plain_or_named(getattr(self.sampler, "settings", self.sampler)),
            "replay_buffer": None if buffer is None else type(buffer).__name__,
            "transform": plain_or_named(self.transform),
            "as_tensordict": self.as_tensordict,
        }

    @property
    def sampler_in_use(self) -> Sampler | None:
        return self.sampler if self.replay_buffer is None else self.replay_buffer.sampler

    @property
    def has_built_collector(self) -> bool:
        return isinstance(self.collector, BaseCollector)

    @property
    def suit_one_env(self) -> bool:
        """Whether several envs would need a setting that the user may not have made."""
        takes_slices = isinstance(self.sampler, SliceSampler)
        return self.has_built_collector or self.replay_buffer is not None or takes_slices

    @property
    def need_tensordicts(self) -> bool:
        has_own = self.transform is not None or self.replay_buffer is not None
        return self.as_tensordict or has_own or isinstance(self.sampler, SliceSampler)

    def replay(self, *arguments: Any, spaces: Spaces, pins: bool) -> Replay:
        options: dict[str, Any] = {"spaces": spaces, "pins": pins}
        options |= {"transform": self.transform, "as_tensordict": self.as_tensordict}
        if self.replay_buffer is None:
            return TensorDictReplay(*arguments, self.sampler, **options)
        return UsersReplay(*arguments, buffer=self.replay_buffer, **options)

    def collection(
        self,
        env: EnvSource,
        spaces: Spaces,
        policies: list[Policy],
        seed: int,
        pace: Pace,
        rows_left: int,
    ) -> StockCollection | UsersCollector:
        if self.has_built_collector:
            return UsersCollector(self.collector, spaces, pace.num_envs)
        rows = _common_divisor(pace, rows_left)
        return StockCollection(self.collector, env, policies, pace.num_envs, rows, seed)


def _transform_from(spec: Mapping[str, Any]) -> Any:
    """The command line cannot build a nested key, which YAML can write only as a list."""
    arguments = dict(spec.get("init_args") or {})
    for name, keys in arguments.items():
        if "keys" in name and isinstance(keys, list):
            arguments[name] = [tuple(key) if isinstance(key, list) else key for key in keys]
    try:
        return import_allowed(spec["class_path"], Transform)(**arguments)
    except (CheckpointError, KeyError, TypeError) as error:
        raise ConfigurationError(
            f"The transform {dict(spec)} cannot be built ({error}). Fix its class_path "
            "or its init_args."
        ) from None


def _common_divisor(pace: Pace, rows_left: int) -> int:
    """The most vector steps of which every collection to come is a whole multiple."""
    per_round, rest = divmod(pace.env_steps_per_collect, pace.width)
    if rest or pace.env_steps_ahead:
        return 1
    lead_in = pace.warmup_steps_left, pace.fill_steps_left, pace.steps_stored
    return math.gcd(per_round, rows_left, *lead_in)
