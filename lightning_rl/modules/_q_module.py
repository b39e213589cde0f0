"""What the modules that learn Q-values share: acting, optimising and scoring."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_rl._lightning.adam import speed_up_adam
from lightning_rl._lightning.collectives import sum_over_ranks
from lightning_rl._lightning.metrics import announce, datamodule_of, log_agreed, log_scalars
from lightning_rl._torchrl.layout import observations_of
from lightning_rl._utils import seams
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints import specs
from lightning_rl.errors import ConfigurationError, require_between
from lightning_rl.learning.targets import greedy_action
from lightning_rl.modules._value_module import ValueModule
from lightning_rl.modules._value_watch import ValueWatch
from lightning_rl.networks.building import build
from lightning_rl.networks.inference import run_network
from lightning_rl.networks.scales import warn_of_faint_pixels
from lightning_rl.schedules import LinearDecay
from lightning_rl.spaces import Description, Spaces
from lightning_rl.spaces.inputs import require_finite_rows
from lightning_rl.types import Array, Episodes

EPSILON_WITHOUT_SCHEDULE = 0.05


class ReadsFinalInfo(Protocol):
    def final_info_means(self, stage: str, episodes: float) -> dict[str, float]: ...


class NormalisesScores(Protocol):
    def human_normalised(self, score: float) -> float | None: ...


class QModule(ValueModule):
    """The base of `DQN` and `PQN`."""

    network: nn.Module
    greedy_policy: Any
    behaviour_policy: Any

    def __init__(self, observation_shape: Any, num_actions: int, gamma: float) -> None:
        advice = "Lower the optimiser's step size, or set the trainer's gradient_clip_val."
        super().__init__(observation_shape, gamma, advice)
        self.num_actions = require_size("num_actions", num_actions, "discrete_values")
        self._value_watch = ValueWatch()

    def _use_optimizer(self, optimizer: Any, lr_scheduler: Any) -> None:
        self._make_optimizer = specs.factory_of(optimizer, Optimizer, "optimizer")
        self._make_scheduler = specs.factory_of(lr_scheduler, LRScheduler, "lr_scheduler")

    # Using the network

    def forward(self, observations: Tensor) -> Tensor:
        """Q-values `(B, A)` for a batch of encoded observations."""
        return run_network(self.network, observations, self.dtype)  # type: ignore[arg-type]

    def act(self, observation: Any, *, action_mask: Any = None) -> Any:
        """The env's greedy action for one observation, as the env returned it.

        That is an `int`, or for MultiDiscrete and MultiBinary actions the env's own array. A model
        that learnt from a table takes a mapping of its columns, and returns one of its labels.
        """
        (action,) = self.act_batch(
            [observation], action_masks=None if action_mask is None else [action_mask]
        )
        return action if action.ndim else action.item()

    def act_batch(self, observations: Any, *, action_masks: Any = None) -> Array:
        """`act` for a list of observations, or for the batch of a vector env."""
        chosen = self.greedy_policy.greedy(*self._encoded(observations, action_masks))
        spaces = self._known_spaces
        if spaces.table and not spaces.joint_actions:
            return np.array(spaces.table.actions.labels)[chosen]
        return spaces.env_actions(chosen)

    def _encoded(self, observations: Any, action_masks: Any) -> tuple[Array, Array | None]:
        rows = self._known_spaces.rows_of(observations)
        if action_masks is not None and len(action_masks) != len(rows):
            raise ConfigurationError(
                f"There are {len(rows)} observations and {len(action_masks)} action_masks. Give "
                "one mask for each observation."
            )
        encoded = np.concatenate([self.encode(row) for row in rows])
        return encoded, self._masks(rows, action_masks)

    @property
    def _known_spaces(self) -> Spaces:
        if self.spaces is None and isinstance(self.observation_shape, Mapping):
            raise ConfigurationError("The model has not met its env yet. Fit it first.")
        return self.spaces or Spaces.of_floats(self.observation_shape, self.num_actions)

    def _masks(self, observations: Iterable[Any], given: Any) -> Array | None:
        spaces = self._known_spaces
        if given is None and spaces.table and spaces.description["observation"].get("is_row"):
            given = map(spaces.table.mask_of, observations)
        if given is None and spaces.mask_key is None:
            return None
        rows = (row[spaces.mask_key] for row in observations) if given is None else given
        masks = np.array([spaces.mask(row, "action_mask") for row in rows], bool)
        if not masks.any(axis=1).all():
            raise ConfigurationError("The action_mask allows no action. Leave one legal.")
        return masks

    @property
    def epsilon(self) -> float:
        """How often the behaviour policy explores."""
        return self.behaviour_policy.epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.behaviour_policy.epsilon = require_between("epsilon", value, 0, 1)

    # Learning

    def _log_training(self, values: Tensor) -> None:
        loss, q = self._loss_watch.take_mean(self, values.mean().item())
        self._value_watch.check(values.detach(), self.gamma)
        log_scalars(self.trainer, {"train/loss": loss, "train/q": q, "train/epsilon": self.epsilon})

    def configure_optimizers(self) -> OptimizerLRScheduler:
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
        for config in self.trainer.lr_scheduler_configs:
            if config.interval == "step" and str(config.monitor).startswith("val/"):
                config.frequency = _batches_between_validations(self.trainer, config.monitor)
            if isinstance(config.scheduler, LinearDecay):
                updates = self.trainer.estimated_stepping_batches
                if 0 < updates < math.inf:
                    before = config.scheduler.updates
                    config.scheduler.span(int(updates))
                    if before not in (None, now := config.scheduler.updates):
                        change = f"The step size now falls over {now:,} updates, not {before:,}."
                        announce(self.trainer, f"{change} The new value holds from here.")

    # Evaluating

    def _log_episodes(self, stage: str, batch: Episodes) -> None:
        local = [len(batch.score), batch.score.sum().item(), batch.length.sum().item()]
        count, score, length = sum_over_ranks(self.trainer, local)
        means = {f"{stage}/return": score / count, f"{stage}/episode_length": length / count}
        if seams.fits(data := datamodule_of(self.trainer), ReadsFinalInfo):
            means |= data.final_info_means(stage, count)
        if seams.fits(data, NormalisesScores):
            share = data.human_normalised(score / count)
            means |= {} if share is None else {f"{stage}/human_normalised": share}
        log_agreed(self, means)

    def predict_step(self, batch: Tensor, batch_idx: int = 0) -> dict[str, Tensor]:
        """Q-values and the env's greedy actions for a batch of encoded observations."""
        observations, spaces = require_finite_rows(observations_of(batch)), self._known_spaces
        q, masks = self(observations), None
        if spaces.mask_key:
            masks = torch.from_numpy(
                self._masks(map(spaces.decode, observations.cpu().numpy()), None)
            )
        chosen = greedy_action(q.cpu(), masks).numpy()
        return {"q_values": q, "actions": torch.from_numpy(spaces.env_actions(chosen)).to(q.device)}

    def set_spaces(self, description: Description) -> None:
        """Learn how to translate the env's observations and actions. The datamodule calls this."""
        spaces = Spaces(description)
        spaces.require_discrete_actions()
        needed = (spaces.network_shape, spaces.num_actions)
        if needed != (self.observation_shape, self.num_actions):
            raise ConfigurationError(
                f"The env has observations shaped {needed[0]} and {needed[1]} discrete actions, "
                f"but the model was built for {self.observation_shape} and {self.num_actions}. "
                f"Build it as {type(self).__name__}(data.observation_shape, data.num_actions)."
            )
        self._require_same_terms(spaces)
        self.spaces = spaces
        warn_of_faint_pixels(self.network, description["observation"].get("high"))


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
