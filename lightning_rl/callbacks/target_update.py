"""The outer loop of DQN."""

from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl._utils import protocols
from lightning_rl.errors import ConfigurationError, require_between, require_count
from lightning_rl.functional import move_towards
from lightning_rl.types import HasTargetNetwork

OUTER_LOOPS_KEY = "outer_loops"


class TargetUpdate(Callback):
    """Ends an outer loop every so many updates, by moving the target network to the online one.

    Args:
        every_n_updates: Updates in one outer loop.
        tau: How far the target moves: 1 is a hard copy, less is a Polyak update.
        reset_optimizer: Whether each outer loop starts with the optimiser's momentum cleared, as in
            Algorithm 1 of Zhang et al.
        copy_buffers: Whether buffers, such as BatchNorm's statistics, are copied whatever `tau` is,
            as in Stable-Baselines3. By default they move by `tau`, like the weights.
    """

    def __init__(
        self,
        every_n_updates: int = 50,
        tau: float = 1.0,
        *,
        reset_optimizer: bool = False,
        copy_buffers: bool = False,
    ) -> None:
        self.every_n_updates = require_count("every_n_updates", every_n_updates)
        self.tau = require_between("tau", tau, 0, 1, ends="(]")
        self.reset_optimizer, self.copy_buffers = reset_optimizer, copy_buffers
        self._refreshed_in_loop = 0
        self._extra_loops = 0
        """What earlier parts of the run, with other intervals, add to the count of this one."""

    def outer_loops(self, trainer: Trainer) -> int:
        """The number of outer loops that have ended."""
        return self._extra_loops + trainer.global_step // self.every_n_updates

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            protocols.require(pl_module, HasTargetNetwork, "TargetUpdate", "Remove TargetUpdate.")
            self._extra_loops = 0

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[OUTER_LOOPS_KEY] = self.outer_loops(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        counted = checkpoint["global_step"] // self.every_n_updates
        self._extra_loops = checkpoint.get(OUTER_LOOPS_KEY, counted) - counted

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refreshed_in_loop = self.outer_loops(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Compared with the clock, as under gradient accumulation not every batch is an update.
        if (outer_loops := self.outer_loops(trainer)) == self._refreshed_in_loop:
            return
        self._refreshed_in_loop = outer_loops
        module = cast(HasTargetNetwork, pl_module)
        online, target = module.network, module.target_network
        move_towards(target.parameters(), online.parameters(), self.tau)
        move_towards(target.buffers(), online.buffers(), 1 if self.copy_buffers else self.tau)
        if self.reset_optimizer:
            for optimizer in trainer.optimizers:
                optimizer.state.clear()


def require_target_update(trainer: Trainer) -> TargetUpdate:
    """The trainer's `TargetUpdate`, which is the clock of the outer loops."""
    found = [callback for callback in trainer.callbacks if isinstance(callback, TargetUpdate)]  # type: ignore[attr-defined]
    module = trainer.lightning_module
    if not found and module is not None and not protocols.fits(module, HasTargetNetwork):
        raise ConfigurationError(
            f"{type(module).__name__} has no target network, and so no outer loops. Remove the "
            "setting or the callback that counts them."
        )
    if not found:
        raise ConfigurationError(
            "There is no TargetUpdate callback, so the target network would never move. Add one to "
            "the Trainer, or in a DQN's own configure_callbacks, keep what super() returns."
        )
    if len(found) > 1:
        raise ConfigurationError(f"There are {len(found)} TargetUpdate callbacks. Keep one.")
    return found[0]
