"""The private steps by which a run ends with a validation, and resumes at an exact place."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


class FoundByName(ModelCheckpoint):
    """A `ModelCheckpoint` that saves nothing, as `ckpt_path="last"` asks no other callback."""

    def __init__(self) -> None:
        super().__init__(save_top_k=0)

    def last_checkpoint(self, trainer: Trainer) -> Path:
        raise NotImplementedError

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        return {str(self.last_checkpoint(trainer))}


for _hook in vars(ModelCheckpoint).keys() & vars(Callback).keys():
    if not _hook.startswith("_"):
        setattr(FoundByName, _hook, vars(Callback)[_hook])


def validate_now(trainer: Trainer) -> None:
    """Within a fit, as its loop would."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def lift_limits(trainer: Trainer, updates: int) -> Callable[[], None]:
    """Let a run that has reached a limit start all the same. Returns what puts the limits back."""
    loop = trainer.fit_loop.epoch_loop
    before = loop.max_steps, trainer.should_stop
    trainer.should_stop = False
    if 0 < loop.max_steps <= updates:
        loop.max_steps = updates + 1

    def put_back() -> None:
        loop.max_steps, trainer.should_stop = before[0], before[1] or trainer.should_stop

    return put_back


def skip_to_next_batch(trainer: Any) -> Callable[[], None]:
    """Returns what to call when that batch is fetched.

    Resumed where a validation was due, Lightning would step a plateau scheduler once more.
    """
    limit, trainer.limit_val_batches = trainer.limit_val_batches, 0

    def put_back() -> None:
        trainer.limit_val_batches = limit

    return put_back


def forget_restart(trainer: Trainer) -> None:
    """Else Lightning leaves out the plateau schedulers' step at the end of the resumed epoch."""
    trainer.fit_loop._restarting = False
