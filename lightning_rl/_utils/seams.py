"""The seams on the way from an env to a loss, and the check that a part fits a protocol.

source ──Steps──▶ storage ──view──▶ batch ──▶ learner (head) ──▶ loss
  ▲                                                                │
  └───────────────────────── actor ◀──────── weights ◀─────────────┘
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard, TypeVar, cast

import torch
from torch import Tensor, nn

from lightning_rl.errors import ConfigurationError
from lightning_rl.steps import Steps
from lightning_rl.types import Array, Policy, Transition

if TYPE_CHECKING:
    from lightning_rl.data.replay.storage import StepStorage
    from lightning_rl.envs.vector import Envs, Outcome

State = dict[str, Any]
"""Tensors and plain data, which `torch.load(weights_only=True)` reads back."""
PartT = TypeVar("PartT")


class Actor(Protocol):
    """Chooses the actions of one set of envs, step after step."""

    def act(self, envs: "Envs") -> Array:
        """An action for each env, from what it shows now."""

    def overrule(self, actions: Array) -> None:
        """Hear that these are taken in place of what `act` chose."""

    def note(self, outcome: "Outcome") -> None:
        """Hear what those actions did. An episode's end resets that env's state."""

    def annotated(self, steps: Steps) -> Steps:
        """The steps that it took, with the state that it had before each."""

    @property
    def state(self) -> Any:
        """What the next actor of these envs goes on from: arrays, or `None`."""


class Source(Protocol):
    """Gives the next steps of each env, in order."""

    @property
    def collector(self) -> Any:
        """The TorchRL collector behind it."""

    def collect(self, vector_steps: int, policy: Policy) -> Steps: ...

    def mark(self) -> None:
        """Note the moment before a collection, which may be cut short."""

    def rewind(self) -> None:
        """Have `state_dict` describe that moment. No collection follows."""

    def state_dict(self) -> State | None:
        """`None` if it cannot go on where it stopped."""

    def load_state_dict(self, state_dict: State) -> bool:
        """Returns whether the episodes go on; if not, new ones start."""

    def shutdown(self) -> None: ...


class Storage(Protocol):
    """Keeps steps, in a TorchRL replay buffer from which batches are sampled."""

    buffer: Any
    steps: "StepStorage"
    """The latest steps as they came: all that are kept, or those on their way to `buffer`."""

    def add(self, steps: Steps) -> None: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> bool:
        """Returns `False`, and loads nothing, if the saved storage had another size."""

    def take_share(self, state: State, share: int, shares: int) -> None:
        """Add one of `shares` equal parts of a saved storage of any size."""


class View(Protocol):
    """Forms a batch from the stored steps at some indices."""

    def __call__(self, storage: "StepStorage", index: Array) -> Any: ...


class Feed(Protocol):
    """Takes a rank's steps and gives its batches: a storage with a view, or the latest rollout."""

    rows_for_a_batch: int
    """The vector steps that an empty feed needs, or 0 if each round has only its own."""

    @property
    def is_empty(self) -> bool:
        """After a resume, whether it must be refilled."""

    def settle(self) -> None:
        """Called once the latest batch is learnt from, before any step is added."""

    def add(self, steps: Steps, *, is_random: bool) -> None: ...

    def interrupt(self) -> None:
        """The next steps are of new episodes."""

    def next_batch(self, batches_left_in_round: int, progress: float) -> Any:
        """`progress` is the share of the budget that is spent."""

    def scalars(self) -> dict[str, float]: ...

    def state_dict(self) -> State: ...

    def restore(self, states: Sequence[State], rank: int, ranks: int) -> None:
        """From the states of all saved ranks, whose number may differ from `ranks`."""


class Update(NamedTuple):
    """What one batch gives. Only `loss` is a single number, and only it is to be differentiated."""

    loss: Tensor
    q: Tensor
    """Q(s, a) of each sample."""
    priority: Tensor | None
    """For a batch with weights: each sample's absolute TD error, or its loss in distribution."""


class Learner(Protocol):
    """A pure function of the networks and a batch. `dtype` is that of their weights."""

    def __call__(
        self, online: nn.Module, frozen: nn.Module, batch: Transition, dtype: torch.dtype
    ) -> Update: ...

    def targets(
        self, online: nn.Module, frozen: nn.Module, batch: Transition, dtype: torch.dtype | None
    ) -> Tensor:
        """What the outputs for the actions taken are moved towards. It carries no gradient."""


class Head(Protocol):
    """Says what a network's outputs mean, and how they are trained."""

    def body(self, network: nn.Module) -> nn.Module:
        """The part of `network` that gives those outputs."""

    def q_values(self, outputs: Tensor) -> Tensor: ...

    def target(self, reward: Tensor, discount: Tensor, outputs: Tensor, policy: Tensor) -> Tensor:
        """The target for the next `outputs`, when `policy` `(B, A)` weighs the next actions."""

    def loss(self, outputs: Tensor, action: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        """Each sample's loss, its Q(s, a), and the error whose size is its priority."""


def fits(part: object, protocol: Callable[..., PartT]) -> TypeGuard[PartT]:
    return not _lacking(part, protocol)


def require(part: object, protocol: Callable[..., PartT], user: str, mend: str = "") -> PartT:
    """`part`, if it has each member of `protocol`. `user` names who needs them."""
    if lacking := _lacking(part, protocol):
        who = "the Trainer's data" if part is None else type(part).__name__
        names = " and ".join(f"`{name}`" for name in lacking)
        raise ConfigurationError(f"{user} needs {names}, which {who} lacks. {mend or 'Add that.'}")
    return cast(PartT, part)


def _lacking(part: object, protocol: Any) -> Sequence[str]:
    # Not `isinstance`, which from Python 3.12 misses the submodules of an `nn.Module`.
    members = [*protocol.__annotations__, *vars(protocol)]
    wanted = (name for name in members if name == "__call__" or not name.startswith("_"))
    return [name for name in wanted if not (hasattr(type(part), name) or hasattr(part, name))]
