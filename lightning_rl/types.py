"""The batches that datamodules yield, and what they and the callbacks need of each other."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_rl._lightning.torch_internals import collate_with_gaps

__all__ = [
    "Agent",
    "EnvStepClock",
    "Episodes",
    "HasTargetNetwork",
    "KnownValues",
    "Policy",
    "Rollout",
    "Targets",
    "Transition",
]

Array = NDArray[Any]
State = dict[str, Any]
"""Tensors and plain data, which `torch.load(weights_only=True)` reads back."""
NumActions = int | tuple[int, ...]
"""The number of actions, or of values in each dimension of a factored action."""
Auto = Literal["auto"]
"""The default of an argument whose value is derived from the data or from other arguments."""

if TYPE_CHECKING:
    Frame = Any
    """A DataFrame of pandas or of polars."""
else:
    Frame = str  # For any class here, jsonargparse would read the named file as its config.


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
    action_mask: Tensor | None = None
    """Which actions were legal at `observation`, if a log knows that."""
    imitation: Tensor | None = None
    """For a demonstration, the weight with which its action is to be preferred; else 0."""

    def to(self, device: torch.device | str) -> "Transition":
        """The batch on `device`. A copy to a GPU does not block."""
        device = torch.device(device)
        if all(column is None or column.device == device for column in self):
            return self
        later = device.type == "cuda"
        return Transition._make(c if c is None else c.to(device, non_blocking=later) for c in self)


collate_with_gaps(Transition)


class Update(NamedTuple):
    """What one batch gives. Only `loss` is a single number, and only it is to be differentiated."""

    loss: Tensor
    q: Tensor
    """Q(s, a) of each sample."""
    priority: Tensor | None
    """For a batch with weights: each sample's absolute TD error, or its loss in distribution."""


class Rollout(NamedTuple):
    """Consecutive steps of several envs. Each tensor is shaped `(steps, envs, ...)`."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    """At the end of an episode its final observation, never the next start."""
    terminated: Tensor
    truncated: Tensor
    next_action_mask: Tensor | None = None
    memory: Tensor | None = None
    """What an actor with memory had before each step."""


class Targets(NamedTuple):
    """Steps with their Q-values' targets. With memory, a sample is a sequence of steps."""

    observation: Tensor
    action: Tensor
    target: Tensor
    memory: Tensor | None = None


class Episodes(NamedTuple):
    """The evaluation episodes that one rank played, one entry each."""

    score: Tensor
    """The sum of the env's own rewards: no clipping, no discount."""
    length: Tensor


class HeldOut(NamedTuple):
    """What the held-out episodes of a log say of the greedy policy."""

    estimate: float
    margin: float
    risk: float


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
    first_budget: int
    """The `total_env_steps` with which the run began. A resume may have raised that."""

    @property
    def policy_starts_at(self) -> int:
        """The env step at which the warm-up ends and the behaviour policy takes over."""
