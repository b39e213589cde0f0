"""How a datamodule tells whoever saves the run when its state is whole."""

from collections.abc import Callable
from typing import Protocol, TypeVar

ResultT = TypeVar("ResultT")


class Supervisor:
    """May save or stop the run in any call, which all ranks make alike. This one never does."""

    has_cut_work_short = False

    def between_updates(self) -> None:
        """An update is over, with its validation and its schedulers, and the next has not begun."""

    def attempt(
        self, work: Callable[[], ResultT], undo: Callable[[], None] | None = None
    ) -> ResultT:
        """Run work that may fail or hang. After `undo`, the state to save is that from before."""
        return work()

    def attempt_alone(
        self, work: Callable[[], ResultT], undo: Callable[[], None]
    ) -> ResultT | None:
        """The same, for work too frequent to wait for the other ranks after it.

        `None` means that it has failed, and that the run stops within a few updates.
        """
        return work()


class Supervised(Protocol):
    """A datamodule that calls its `supervisor`."""

    supervisor: Supervisor

    @property
    def budget_is_spent(self) -> bool: ...

    def users_parts(self) -> dict[str, object]:
        """The user's objects that may hold state, by the name of their argument."""

    def place_loop(self, *, in_validation: bool) -> None:
        """Have the Trainer resume with the next batch, or with the validation before it."""
