"""The exploration schedule."""

from typing import Any, Literal, Protocol, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl import schedules
from lightning_rl._lightning.metrics import datamodule_of
from lightning_rl._utils import protocols
from lightning_rl.callbacks.target_update import require_target_update
from lightning_rl.errors import (
    ConfigurationError,
    optional_count,
    require_between,
    require_choice,
)
from lightning_rl.types import Auto, EnvStepClock

_CURVES = {"linear": schedules.linear, "geometric": schedules.geometric}


class Explores(Protocol):
    epsilon: float


class EpsilonSchedule(Callback):
    """Sets the behaviour policy's ε before each collection. A subclass says what ε is now."""

    def epsilon(self, trainer: Trainer) -> float:
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            policy, user = getattr(pl_module, "behaviour_policy", pl_module), type(self).__name__
            protocols.require(policy, Explores, user, "Let behaviour_policy be an EpsilonGreedy.")
            if getattr(datamodule_of(trainer), "has_built_collector", False):
                raise ConfigurationError(
                    f"{user} cannot reach a collector that is built already, which explores as its "
                    "own policy does. Remove the callback, and give that policy an EGreedyModule."
                )

    # Lightning fetches a batch before `on_train_batch_start`, which is too late for its collection.
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        cast(Any, pl_module).behaviour_policy.epsilon = self.epsilon(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        cast(Any, pl_module).behaviour_policy.epsilon = self.epsilon(trainer)


class EpsilonDecay(EpsilonSchedule):
    """Moves ε from `start` to `end`, and holds it there. Equal values give a constant ε.

    By default the decay takes three tenths of the budget with which the run began, or half as much
    for factored actions.

    Args:
        start: ε at the start of the run. By default 1, or 0.1 after earlier training or
            demonstrations.
        end: ε once the decay is over.
        env_steps: The length of the decay in env steps, over all ranks and warm-up included.
        outer_loops: The length of the decay in outer loops; ε is then constant within each.
        curve: `linear` falls in equal steps, `geometric` in equal ratios.
        budget_share: The length of the decay as a share of `total_env_steps`.
    """

    def __init__(
        self,
        start: float | Auto = "auto",
        end: float = 0.05,
        *,
        env_steps: int | None = None,
        outer_loops: int | None = None,
        curve: Literal["linear", "geometric"] = "linear",
        budget_share: float | None = None,
    ) -> None:
        self.start = start if start == "auto" else require_between("The start of ε", start, 0, 1)
        self.end = require_between("The end of ε", end, 0, 1)
        self.curve = require_choice("curve", curve, _CURVES)
        self.env_steps = optional_count("env_steps", env_steps)
        self.outer_loops = optional_count("outer_loops", outer_loops)
        self.budget_share = budget_share
        if budget_share is not None:
            require_between("budget_share", budget_share, 0, 1, ends="(]")
        lengths = sum(length is not None for length in (env_steps, outer_loops, budget_share))
        if lengths > 1:
            raise ConfigurationError(
                "EpsilonDecay takes its length as one of env_steps, outer_loops and "
                f"budget_share, but got env_steps={env_steps}, outer_loops={outer_loops} and "
                f"budget_share={budget_share}. Set the others to null."
            )
        if curve == "geometric" and start != end and 0 in (start, end):
            raise ConfigurationError(
                "A geometric ε cannot start or end at 0. Use a small value, or curve='linear'."
            )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and not self.outer_loops and self.start != self.end:
            fix = "Use an OnlineDataModule. With a plain DataLoader, remove the callback."
            self._clock = protocols.require(
                datamodule_of(trainer), EnvStepClock, "EpsilonDecay", fix
            )

    def epsilon(self, trainer: Trainer) -> float:
        if self.start == self.end:
            return self.end
        module, start = trainer.lightning_module, self.start
        if start == "auto":
            is_shown = getattr(datamodule_of(trainer), "has_demonstrations", False)
            start = max(0.1, self.end) if is_shown or getattr(module, "starts_warm", False) else 1.0
        if self.outer_loops:
            progress = require_target_update(trainer).outer_loops(trainer) / self.outer_loops
        else:
            clock = self._clock
            length = self.env_steps or (self.budget_share or 0) * clock.total_env_steps
            length = length or max(
                1, clock.first_budget * 3 // (20 if getattr(module, "sizes", None) else 10)
            )
            # No hook runs between the warm-up and the first collection after it.
            progress = max(clock.env_steps, clock.policy_starts_at) / length
        return _CURVES[self.curve](start, self.end, progress)
