"""The TorchRL parts that a user gives to `OnlineDataModule`, fitted to our seams."""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torchrl.collectors import BaseCollector, Collector, MultiSyncCollector
from torchrl.data import ReplayBuffer, SliceSampler
from torchrl.data.replay_buffers import Sampler
from torchrl.envs import Transform

from lightning_rl._torchrl import buffers, layout, slices
from lightning_rl._torchrl.collectors import StockCollection, UsersCollector
from lightning_rl._utils.seams import Source, Storage, View
from lightning_rl.checkpoints.exactness import say_inexact
from lightning_rl.checkpoints.specs import import_allowed, plain_or_named
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array, Policy, Transition

if TYPE_CHECKING:
    from lightning_rl.data.pace import Pace
    from lightning_rl.data.replay.batches import Delivery
    from lightning_rl.data.replay.storage import StepStorage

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

    def check(self, default_collector: type, batch_size: int | None) -> None:
        collector = default_collector if self.collector is None else self.collector
        stock = (Collector, MultiSyncCollector)
        is_class = isinstance(collector, type) and issubclass(
            collector, (default_collector, *stock)
        )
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
        if self.sampler is not None and batch_size is None:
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
    def leave_batches_alone(self) -> bool:
        """Whether none of them sees a batch, so that one sample may be cut into several."""
        return self.sampler_in_use is None and not self._wants_torchrl_keys

    @property
    def _wants_torchrl_keys(self) -> bool:
        return self.as_tensordict or self.transform is not None

    @property
    def with_state(self) -> dict[str, Any]:
        """The user's objects that may change during a run, by where they were given."""
        parts = {"sampler": self.sampler, "transform": self.transform}
        for name in ("sampler", "transform", "writer") if self.replay_buffer is not None else ():
            parts[f"replay_buffer.{name}"] = getattr(self.replay_buffer, name)
        return {name: part for name, part in parts.items() if not _is_saved_whole(part)}

    def transforms_state(self) -> dict[str, dict[str, torch.Tensor]]:
        """Their tensors only, as a side file holds no pickled object."""
        return {
            name: {k: v for k, v in part.state_dict().items() if type(v) is torch.Tensor}
            for name, part in self.with_state.items()
            if isinstance(part, torch.nn.Module)
        }

    def restore_transforms(self, states: Mapping[str, Any]) -> None:
        for name, part in self.with_state.items():
            if isinstance(part, torch.nn.Module) and states.get(name):
                with contextlib.suppress(RuntimeError):  # Another transform, which is announced.
                    part.load_state_dict(copy.deepcopy(states[name]), strict=False)
        if getattr(self.replay_buffer, "_prefetch", False):
            say_inexact("data.replay_buffer samples ahead in threads. Build it without prefetch.")

    def source(
        self,
        env: EnvSource,
        spaces: Spaces,
        policies: list[Policy],
        seed: int,
        pace: "Pace",
        rows_left: int,
    ) -> Source:
        if isinstance(self.collector, BaseCollector):
            return UsersCollector(self.collector, spaces, pace.num_envs)
        rows = _common_divisor(pace, rows_left)
        return StockCollection(self.collector, env, policies, pace.num_envs, rows, seed)

    def storage(
        self,
        steps: "StepStorage",
        default: Callable[..., Storage],
        batch_size: int | None,
        spaces: Spaces,
    ) -> tuple[Storage, "Delivery | None"]:
        """The storage around `steps`, and the delivery of its samples if the default will not do.

        The view of `steps` is changed where these parts need another layout.
        """
        deliver = partial(self._deliver, steps, spaces)
        if (buffer := self.replay_buffer) is not None:
            if self._wants_torchrl_keys or buffers.needs_torchrl_layout(buffer):
                steps.view = partial(_with_torchrl_keys, steps.view)
                return buffers.UsersBuffer(buffer, steps, is_flat=False), deliver
            steps.view = partial(_with_flat_keys, steps.view)
            return buffers.UsersBuffer(buffer, steps, is_flat=True), buffers.from_flat
        if self.as_tensordict:
            steps.view = partial(_with_torchrl_keys, steps.view)
        if isinstance(self.sampler, SliceSampler):
            return default(steps, slices.InEpisodeOrder(self.sampler)), deliver
        # Only such a sampler needs the size, and a buffer that has one warns of any other.
        size = batch_size if getattr(self.sampler, "drop_last", False) else None
        storage = default(steps, self.sampler, batch_size=size)
        return storage, deliver if self._wants_torchrl_keys else None

    def _deliver(
        self, steps: "StepStorage", spaces: Spaces, batch: Any, info: dict[Any, Any]
    ) -> Any:
        batch = _as_tensordict(steps, batch) if isinstance(batch, Transition) else batch
        shape = slices.shape_of_slices(info)
        batch = layout.with_sampler_info(batch, info).reshape(shape or batch.shape)
        if spaces.tree is not None:
            for key in (layout.KEYS["observation"], layout.KEYS["next_observation"]):
                batch[key] = spaces.tree.unpack(batch.pop(key))
        if self.transform is not None:
            batch = layout.transformed(batch, self.transform)
        return batch if self.as_tensordict else layout.to_transition(batch, steps.gamma)


def _is_saved_whole(part: object) -> bool:
    is_stock = type(part).__module__.startswith("torchrl.data.")  # A sampler or a writer
    return part is None or is_stock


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
            f"The transform {dict(spec)} cannot be built ({error}). Mend its class_path "
            "or its init_args."
        ) from None


def _common_divisor(pace: "Pace", rows_left: int) -> int:
    """The most vector steps of which every collection to come is a whole multiple."""
    per_round, rest = divmod(pace.env_steps_per_collect, pace.width)
    if rest or pace.env_steps_ahead:
        return 1
    lead_in = pace.warmup_steps_left, pace.fill_steps_left, pace.steps_stored
    return math.gcd(per_round, rows_left, *lead_in)


def _with_torchrl_keys(view: View, storage: "StepStorage", index: Array) -> Any:
    return _as_tensordict(storage, view(storage, index))


def _with_flat_keys(view: View, storage: "StepStorage", index: Array) -> Any:
    return buffers.to_flat(view(storage, index))


def _as_tensordict(storage: "StepStorage", batch: Any) -> Any:
    """A `Transition` leaves out how many steps it spans, and whether it was cut off."""
    window = storage.window(storage.places(batch.index.cpu().numpy()), storage.n_step)
    ended, terminated = (storage.columns[name][window.last] for name in ("ended", "terminated"))
    horizons = {"steps": window.length, "gamma": window.discount, "truncated": ended & ~terminated}
    return layout.from_transition(batch, {k: storage.as_tensor(v) for k, v in horizons.items()})
