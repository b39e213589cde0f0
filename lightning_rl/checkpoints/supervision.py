"""How a datamodule tells whoever saves the run when its state is whole."""

from collections.abc import Callable
from typing import TypeVar

ResultT = TypeVar("ResultT")


class Supervisor:
    """May save or stop the run in either call. This one never does.

    `RunCheckpoints` puts its own in a datamodule's `supervisor`. It then also uses that
    datamodule's `budget_is_spent` and `place_loop`, and saves its `rank_state`, if it has one.
    """

    has_cut_work_short = False

    def between_updates(self) -> None:
        """An update is over, with its validation and its schedulers. All ranks call this alike."""

    def attempt(
        self, work: Callable[[], ResultT], undo: Callable[[], None] | None = None
    ) -> ResultT:
        """Run work that may fail or hang. After `undo`, the state to save is that from before.

        It waits for no other rank.
        """
        return work()


def say_inexact(reason: str) -> None:
    print(f"The resume is not exact: {reason}", flush=True)
