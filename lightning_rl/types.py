"""The batches that datamodules yield, and the protocols through which the parts meet."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data._utils.collate import collate, default_collate_fn_map

__all__ = [
    "Agent",
    "EnvStepClock",
    "Episodes",
    "HasTargetNetwork",
    "KnownValues",
    "Policy",
    "Transition",
]

Array = NDArray[Any]


class Transition(NamedTuple):
    """One transition, or a batch of them along the first dimension."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    """For an n-step transition, the discounted sum of its rewards."""
    next_observation: Tensor
    terminated: Tensor
    """Whether the future is worth nothing. A time limit does not set this."""
    discount: Tensor | None = None
    """The weight of the bootstrap value: γ to the number of steps. `None` means γ."""
    next_action_mask: Tensor | None = None
    """Which actions are legal at `next_observation`. `None` means all."""
    weight: Tensor | None = None
    """The importance weight of the sample's loss. `None` means 1."""
    index: Tensor | None = None  # type: ignore[assignment]
    """The place of the sample in its replay buffer."""


def as_transition(batch: Any, dtype: torch.dtype) -> Transition:
    """A batch from any `DataLoader`, with the dtypes and shapes that the learning rules expect."""
    if not isinstance(batch, Transition):
        batch = Transition(**batch) if isinstance(batch, Mapping) else Transition(*batch)
    dtype = torch.float64 if dtype == torch.float64 else torch.float32
    expected = {"reward": dtype, "terminated": torch.bool, "discount": dtype, "weight": dtype}
    mended = {
        name: column.reshape(-1).to(wanted)
        for name, wanted in expected.items()
        if (column := getattr(batch, name)) is not None
        and (column.dtype != wanted or column.ndim != 1)
    }
    return batch._replace(**mended) if mended else batch


def _collate_transitions(batch: Sequence[Transition], *, collate_fn_map: Any = None) -> Transition:
    columns: list[Any] = [
        None if column[0] is None else collate(column, collate_fn_map=collate_fn_map)
        for column in zip(*batch, strict=True)
    ]
    return Transition(*columns)


# PyTorch's default collation refuses `None`; this table is its documented extension point.
default_collate_fn_map[Transition] = _collate_transitions


class Episodes(NamedTuple):
    """The evaluation episodes that one rank played, one entry each."""

    score: Tensor
    """The sum of the env's own rewards: no clipping, no discount."""
    length: Tensor


class KnownValues(NamedTuple):
    """States whose true values are known, for judging a learned value function."""

    observation: Tensor
    value: Tensor
    weight: Tensor
    """Each state's share of the stationary law; they sum to 1."""

    @classmethod
    def from_arrays(cls, observation: Array, value: Array, weight: Array) -> "KnownValues":
        return cls(*(torch.tensor(a, dtype=torch.float32) for a in (observation, value, weight)))


class Policy(Protocol):
    """Chooses one action for each encoded observation of a batch."""

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array: ...


@runtime_checkable
class Agent(Protocol):
    """What `OnlineDataModule` needs of a LightningModule."""

    gamma: float

    @property
    def behaviour_policy(self) -> Policy:
        """Collects the training data. `EpsilonDecay` sets its `epsilon` attribute."""

    @property
    def greedy_policy(self) -> Policy:
        """Plays the evaluation episodes."""


class HasTargetNetwork(Protocol):
    """What `TargetUpdate` needs of a LightningModule."""

    network: nn.Module
    target_network: nn.Module


class EnvStepClock(Protocol):
    """What callbacks need of a datamodule. Each count is summed over all envs and ranks."""

    env_steps: int
    total_env_steps: int

    @property
    def policy_starts_at(self) -> int:
        """The env step at which the warm-up ends and the behaviour policy takes over."""
