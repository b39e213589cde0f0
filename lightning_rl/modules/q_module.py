"""What the modules that learn Q-values share: acting, optimising and scoring."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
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
from lightning_rl._lightning.update import speed_up_adam
from lightning_rl._torchrl.layout import observations_of
from lightning_rl._utils.sizes import require_size
from lightning_rl.callbacks.epsilon_decay import EpsilonDecay, EpsilonSchedule
from lightning_rl.checkpoints.storing import SECTION
from lightning_rl.errors import ConfigurationError, require_between
from lightning_rl.modules.base import ValueModule
from lightning_rl.modules.recipes import Recipe
from lightning_rl.networks.building import build, require_visible_pixels
from lightning_rl.networks.factors import Factors
from lightning_rl.networks.folds import Folds
from lightning_rl.networks.inference import first_weight, run_network
from lightning_rl.networks.noisy import Noise
from lightning_rl.networks.numpy_route import preferences
from lightning_rl.networks.rescaling import learn_scales
from lightning_rl.policies import NEEDS_MASK, Uniform
from lightning_rl.schedules import LinearDecay
from lightning_rl.spaces import Description, Spaces
from lightning_rl.spaces.actions import BINS, Dimensions
from lightning_rl.spaces.inputs import require_finite_rows
from lightning_rl.types import Array, Auto, Episodes, NumActions, Rollout, Transition, Update

EPSILON_WITHOUT_SCHEDULE = 0.05
_UPDATES_THAT_REPAY_COMPILING = 10_000


class QModule(ValueModule):
    """The base of `DQN` and `PQN`."""

    greedy_policy: Any
    behaviour_policy: Any
    compile_update: bool | Auto
    _grid: Tensor
    _compiled: CompiledUpdate | None = None
    _was_compiled: bool | None = None
    score_modes = {"val/return": "max", "val/estimate": "max", "val/loss": "min"}  # noqa: RUF012

    def __init__(self, observation_shape: Any, num_actions: Any, if_diverged: str) -> None:
        super().__init__(observation_shape, if_diverged)
        count = partial(require_size, "num_actions", limit="discrete_values")
        self.sizes = tuple(map(count, num_actions)) if np.ndim(num_actions) else None
        """For factored actions, the number of values in each dimension."""
        self.num_outputs = count(sum(self.sizes) if self.sizes is not None else num_actions)
        self.num_actions: NumActions = self.sizes or self.num_outputs
        self._epsilon_is_set = False

    def _recipe_callbacks(self, data: object) -> dict[type, Callback]:
        """The decay of ε, unless the user has set ε, or something else does the exploring."""
        is_usual = getattr(self.behaviour_policy, "epsilon", None) == EPSILON_WITHOUT_SCHEDULE
        is_open = not self._epsilon_is_set and (is_usual or self.spaces is not None)
        is_noisy = bool(Noise(self.network))
        if is_open and not is_noisy and getattr(data, "acts_with_module", False):
            return {EpsilonSchedule: EpsilonDecay(**self.recipe["epsilon"])}
        return {}

    # Factored actions

    @property
    def recipe(self) -> Recipe:
        return self._recipes["factored" if self.sizes else self._kind]

    @property
    def _factors(self) -> Dimensions | None:
        return (self.spaces or Spaces.of_floats((1,), self.num_actions)).factors

    @property
    def _ordered_by_default(self) -> tuple[bool, ...] | None:
        """Until the module has met its env, only their size tells a Box's dimensions."""
        factors = self.spaces and self.spaces.factors
        ordered = factors.is_box if factors else tuple(size == BINS for size in self.sizes or ())
        return ordered if any(ordered) else None

    def _factored_head(self, ordered: Sequence[bool] | None) -> Factors | None:
        if ordered is not None and len(ordered) != len(self.sizes or ()):
            raise ConfigurationError(
                f"ordered is {ordered}, but num_actions is {self.num_actions}. Give it one flag "
                "for each dimension of a factored action."
            )
        return Factors(self.sizes, ordered) if self.sizes and ordered and any(ordered) else None

    def _refuse_if_factored(self, **parts: object) -> None:
        if self.sizes and (name := next(filter(parts.get, parts), None)):
            raise ConfigurationError(
                f"{name} needs one discrete choice at each step, and these actions are factored. "
                "Remove it."
            )

    def _on_new_spaces(self) -> None:
        super()._on_new_spaces()
        if factors := self._factors:
            self._settle()
            self._tell_factors(factors)

    def _tell_factors(self, factors: Dimensions | None) -> None:
        if factors is None:
            return
        grid = np.vstack([factors.grid, np.subtract(factors.sizes, 1)])
        grid = torch.tensor(grid, dtype=torch.float32, device=first_weight(self.network).device)
        self.register_buffer("_grid", grid, persistent=False)
        for policy in (self.greedy_policy, self.behaviour_policy):
            if isinstance(getattr(policy, "uniform", None), Uniform):
                policy.uniform = Uniform(factors)

    def action_indices(self, action: Tensor) -> Tensor:
        """A batch's actions as indices: `(B,)`, or of the nearest value in each dimension."""
        if self.sizes is None:
            return action.reshape(-1).long()
        first, step, last = self._grid
        places = (action.reshape(-1, len(self.sizes)) - first) / step
        return places.round().clamp(min=0).minimum(last).long()

    # Using the network

    def forward(self, observations: Tensor) -> Tensor:
        """Q-values `(B, A)` for encoded observations. If factored, each dimension's in turn."""
        return run_network(self.network, observations, self.dtype)  # type: ignore[arg-type]

    def act(self, observation: Any, *, action_mask: Any = None) -> Any:
        """The env's greedy action for one observation, as the env returned it.

        That is an `int`, or the env's own array, tuple or dict. A model that learnt from a table
        takes a mapping of its columns, and returns one of its labels.
        """
        masks = None if action_mask is None else [action_mask]
        if self._known_spaces.dimensions is None:
            return self.act_batch([observation], action_masks=masks).item()
        chosen = self.greedy_policy.greedy(*self._encoded([observation], masks))
        return self._known_spaces.each_env_action(chosen)[0]

    def act_batch(self, observations: Any, *, action_masks: Any = None) -> Any:
        """`act` for a list of observations, or for the batch of a vector env."""
        chosen = self.greedy_policy.greedy(*self._encoded(observations, action_masks))
        spaces = self._known_spaces
        if spaces.table and not spaces.dimensions:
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
        if given is None and self.needs_mask:
            raise ConfigurationError(NEEDS_MASK)
        observed = spaces.mask_key and [row[spaces.mask_key] for row in observations]
        if not (sources := [each for each in (given, observed) if each is not None]):
            return None
        masks = np.all([[spaces.mask(row, "action_mask") for row in each] for each in sources], 0)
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

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[SECTION]["is_compiled"] = self._compiled is not None and self._compiled.is_on

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if is_fitting(self):
            self._was_compiled = checkpoint[SECTION].get("is_compiled", False)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._was_compiled = None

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

    def predict_step(self, batch: Tensor, batch_idx: int = 0) -> dict[str, Tensor]:
        """Q-values for encoded observations, and the greedy actions if those need no mask."""
        observations, spaces = require_finite_rows(observations_of(batch)), self._known_spaces
        q, masks = self(observations), None
        if self.needs_mask:  # The best action may be illegal.
            return {"q_values": q}
        if spaces.mask_key:
            masks = self._masks(map(spaces.decode, observations.cpu().numpy()), None)
        scores: Any = preferences(self.network, observations, q.dtype) if self.sizes else q
        scores = scores.detach().cpu().numpy()
        chosen = spaces.best(scores if masks is None else np.where(masks, scores, -np.inf))
        if dimensions := spaces.dimensions:
            names = (part.name for part in dimensions.parts)
            actions = dict(zip(names, dimensions.batches(spaces.action_rows(chosen)), strict=True))
        else:
            actions = {"actions": spaces.env_actions(chosen)}
        return {"q_values": q} | {k: torch.from_numpy(v).to(q.device) for k, v in actions.items()}

    def set_spaces(self, description: Description) -> None:
        """Learn how to translate the env's observations and actions. The datamodule calls this."""
        spaces = Spaces(description)
        needed = (spaces.network_shape, spaces.network_actions)
        if needed != (self.observation_shape, self.num_actions):
            raise ConfigurationError(
                f"The env has observations shaped {needed[0]} and {needed[1]} actions, "
                f"but the model was built for {self.observation_shape} and {self.num_actions}. "
                f"Build it as {type(self).__name__}(data.observation_shape, data.num_actions)."
            )
        self._require_same_terms(spaces)
        self.spaces = spaces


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
