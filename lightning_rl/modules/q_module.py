"""What the modules that learn Q-values share: exploring, optimising and scoring."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_rl._lightning.compiled_update import CompiledUpdate
from lightning_rl._lightning.internals import is_fitting
from lightning_rl._lightning.metrics import (
    announce,
    datamodule_of,
    is_logging_update,
    log_agreed,
    log_scalars,
)
from lightning_rl._lightning.ranks import gather_rows, sum_over_ranks
from lightning_rl._lightning.resuming import validate_now
from lightning_rl._lightning.update import speed_up_adam
from lightning_rl.callbacks.epsilon_decay import EpsilonDecay, EpsilonSchedule
from lightning_rl.checkpoints.learning_rate import change_learning_rate
from lightning_rl.checkpoints.storing import SECTION
from lightning_rl.errors import ConfigurationError, require_between
from lightning_rl.modules.chooser import Chooser
from lightning_rl.networks.building import build, require_visible_pixels
from lightning_rl.networks.folds import Folds
from lightning_rl.networks.noisy import Noise
from lightning_rl.networks.rescaling import learn_scales
from lightning_rl.schedules import LinearDecay
from lightning_rl.types import Auto, Episodes, Rollout, Transition, Update

EPSILON_WITHOUT_SCHEDULE = 0.05
_UPDATES_THAT_REPAY_COMPILING = 10_000


class QModule(Chooser):
    """The base of `DQN` and `PQN`."""

    compile_update: bool | Auto
    _compiled: CompiledUpdate | None = None
    _was_compiled: bool | None = None
    has_learnt = False
    """Whether the weights come from earlier training, here or in a checkpoint."""
    starts_warm = False
    """Whether the latest run began with such weights. It then explores little."""
    score_modes = {"val/return": "max", "val/estimate": "max", "val/loss": "min"}  # noqa: RUF012

    def __init__(self, observation_shape: Any, num_actions: Any, if_diverged: str) -> None:
        super().__init__(observation_shape, num_actions, if_diverged)
        self._epsilon_is_set = False

    def _recipe_callbacks(self, data: object) -> dict[type, Callback]:
        """The decay of ε, unless the user has set ε, or something else does the exploring."""
        is_usual = getattr(self.behaviour_policy, "epsilon", None) == EPSILON_WITHOUT_SCHEDULE
        is_open = not self._epsilon_is_set and (is_usual or self.spaces is not None)
        is_noisy = bool(Noise(self.network))
        if is_open and not is_noisy and getattr(data, "acts_with_module", False):
            return {EpsilonSchedule: EpsilonDecay(**self.recipe["epsilon"])}
        return {}

    @property
    def epsilon(self) -> float:
        """How often the behaviour policy explores."""
        return self.behaviour_policy.epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.behaviour_policy.epsilon = require_between("epsilon", value, 0, 1)
        self._epsilon_is_set = True

    # Learning

    @property
    def _has_own_targets(self) -> bool:
        rules = (getattr(self, name) for name in ("targets", "loss"))
        is_overridden = any(not rule.__module__.startswith("lightning_rl.") for rule in rules)
        return is_overridden or callable(getattr(self, "target_rule", None))

    def _learn_scales(self, observations: Any, rewards: Tensor, twin: Any = None) -> None:
        gather = partial(gather_rows, self.trainer)
        scale = getattr(self.network, "reward_scale", None)
        if scale and self._has_own_targets and not (scale.has_spread or rewards.any()):
            # They may hold a bonus, which Q could not reach in the unit of no reward.
            rewards = torch.ones_like(rewards)
        if learn_scales(self.network, observations, rewards, twin=twin, gather=gather):
            for optimizer in self.trainer.optimizers:
                if isinstance(optimizer, torch.optim.Adam):  # Its moments are in the old unit.
                    optimizer.state.clear()

    def _note_rewards_and_masks(self, batch: Transition | Rollout) -> None:
        self._watch.add_rewards(batch.reward)
        if batch.next_action_mask is not None and not self.needs_mask:
            self.needs_mask = self.spaces is None or self.spaces.mask_key is None

    def _note_update(self, update: Update) -> None:
        self._watch.add_loss(update.loss, self)
        if is_logging_update(self.trainer):
            mine = update.q.mean().item(), update.q.abs().mean().item()
            loss, largest_reward, (q, size) = self._watch.read(self, mine)
            self._watch.require_possible(size, self._largest_return(largest_reward), self)
            scalars = {"train/loss": loss, "train/q": q, "train/epsilon": self.epsilon}
            log_scalars(self.trainer, scalars)

    def _largest_return(self, largest_reward: float) -> float:
        return largest_reward / (1 - self.gamma) if self.gamma < 1 else math.inf

    def _use_settings(self, settings: SimpleNamespace) -> None:
        self._make_optimizer, self._make_scheduler = settings.optimizer, settings.lr_scheduler

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self._follow_layers()  # `configure_model` runs after `setup`.
        optimizer = build("optimizer", self._make_optimizer, self.network.parameters())
        speed_up_adam(optimizer, self.device)
        if self._make_scheduler is None:
            return optimizer
        scheduler = build("lr_scheduler", self._make_scheduler, optimizer)
        schedule = {"scheduler": scheduler, "interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):
            # A plateau is judged on fresh values only; the loss is fresh once a logging step.
            # LightningCLI's scheduler has a monitor of its own.
            schedule["monitor"] = getattr(scheduler, "monitor", "train/loss")
            schedule["frequency"] = max(1, self.trainer.log_every_n_steps)  # type: ignore[attr-defined]
        return {"optimizer": optimizer, "lr_scheduler": schedule}  # type: ignore[return-value]

    def on_train_start(self) -> None:
        super().on_train_start()
        self._choose_route()
        if self.spaces is not None and not self.global_step:
            require_visible_pixels(self.network, self.spaces.description["observation"].get("high"))
        for config in self.trainer.lr_scheduler_configs:
            if config.interval == "step" and str(config.monitor).startswith("val/"):
                config.frequency = _batches_between_validations(self.trainer, config.monitor)
            if isinstance(config.scheduler, LinearDecay):
                updates = self.trainer.estimated_stepping_batches
                if 0 < updates < math.inf:
                    before = config.scheduler.updates
                    config.scheduler.span(int(updates))
                    if before not in (None, now := config.scheduler.updates):
                        change = (
                            f"The learning rate now falls over {now:,} updates, not {before:,}."
                        )
                        announce(self.trainer, f"{change} The new value holds from here.")
        self._validate_loaded_weights()

    # Compiling

    def _choose_route(self) -> None:
        """A resume keeps the run's route, as the two round differently."""
        is_on, self._compiled = self.compile_update, None
        if is_on == "auto":
            is_on = self._repays_compiling() if self._was_compiled is None else self._was_compiled
        if is_on and self.automatic_optimization:
            self._compiled = CompiledUpdate(self, is_asked_for=self.compile_update != "auto")

    def _repays_compiling(self) -> bool:
        """Convolutions gain nothing, and folds stop early."""
        is_dense = not any(isinstance(part, nn.Conv2d | Folds) for part in self.network.modules())
        is_long = self.trainer.estimated_stepping_batches >= _UPDATES_THAT_REPAY_COMPILING
        has_batches = getattr(datamodule_of(self.trainer), "batch_size", 1) is not None
        is_alone_on_a_cpu = self.device.type == "cpu" and self.trainer.world_size == 1
        return is_dense and is_long and has_batches and is_alone_on_a_cpu

    # Starting from earlier work, and ending

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._was_compiled, self.starts_warm = None, self.has_learnt

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        is_compiled = self._compiled is not None and self._compiled.is_on
        checkpoint[SECTION].update(is_compiled=is_compiled, starts_warm=self.starts_warm)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        may_change = is_fitting(self) and "optimizer" not in self._open
        if may_change and (rate := change_learning_rate(checkpoint, self.hparams["optimizer"])):
            announce(self.trainer, f"The learning rate is now that of a run begun at {rate:g}.")
        super().on_load_checkpoint(checkpoint)
        section = checkpoint[SECTION]
        self.has_learnt = bool(checkpoint["global_step"] or section["starts_warm"])
        if is_fitting(self):
            self._was_compiled, self.starts_warm = section["is_compiled"], section["starts_warm"]

    def _validate_loaded_weights(self) -> None:
        """So that `best.ckpt` is never worse than they are."""
        trainer, data = self.trainer, datamodule_of(self.trainer)
        if self.starts_warm and not trainer.ckpt_path and getattr(data, "acts_with_module", False):
            announce(
                trainer,
                "The weights have learnt before, so there is no random warm-up. The replay and the "
                "schedules start again. To go on with a run, give its last.ckpt as ckpt_path.",
            )
            if trainer.enable_validation:
                validate_now(trainer)

    def on_fit_end(self) -> None:
        self.has_learnt |= self.global_step > 0 and not self.trainer.fast_dev_run  # type: ignore[attr-defined]
        self._give_verdict()

    def on_test_end(self) -> None:
        super().on_test_end()
        if self.trainer.test_loop.verbose:
            self._give_verdict()

    def _give_verdict(self) -> None:
        if give := getattr(datamodule_of(self.trainer), "give_verdict", None):
            give()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled": None}

    # Evaluating

    def _log_episodes(self, stage: str, batch: Episodes) -> None:
        local = [len(batch.score), batch.score.sum().item(), batch.length.sum().item()]
        count, score, length = sum_over_ranks(self.trainer, local)
        means = {"return": score / count, "episode_length": length / count}
        if describe := getattr(datamodule_of(self.trainer), "evaluation_extras", None):
            means |= describe(score / count, count)
        log_agreed(self, {f"{stage}/{name}": value for name, value in means.items()})


def _batches_between_validations(trainer: Any, monitor: str | None) -> int:
    is_regular = trainer.val_dataloaders is not None and trainer.check_val_every_n_epoch in (
        None,
        1,
    )
    if not (is_regular and isinstance(trainer.val_check_batch, int)):
        raise ConfigurationError(
            f"The scheduler watches {monitor}, so it needs a validation every so many batches. Set "
            "val_check_interval to a count or a share, or watch train/loss."
        )
    return trainer.val_check_batch
