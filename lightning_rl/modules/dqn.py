"""Deep Q-learning."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import cache, partial
from typing import Any, Literal, Protocol

import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_rl._base import seams, specs
from lightning_rl._base.inputs import require_finite_rows
from lightning_rl._base.sizes import require_size
from lightning_rl._base.spaces import Description, Spaces
from lightning_rl._lightning.adam import speed_up_adam
from lightning_rl._lightning.collectives import gather_rows, sum_over_ranks
from lightning_rl._lightning.internals import record_hyperparameters
from lightning_rl._lightning.metrics import (
    announce,
    datamodule_of,
    is_logging_update,
    log_agreed,
    log_scalars,
)
from lightning_rl._torchrl.layout import observations_of
from lightning_rl.callbacks.target_update import require_target_update
from lightning_rl.errors import ConfigurationError, require_between, require_choice
from lightning_rl.learning.distributions import ReturnDistribution
from lightning_rl.learning.learner import learner_for
from lightning_rl.learning.losses import Loss
from lightning_rl.learning.munchausen import Munchausen
from lightning_rl.learning.q_network import build_q_network, default_network, require_outputs
from lightning_rl.learning.schedules import LinearDecay
from lightning_rl.learning.targets import TargetRule, greedy_action
from lightning_rl.modules._value_module import ValueModule
from lightning_rl.modules._value_watch import ValueWatch
from lightning_rl.networks.building import build
from lightning_rl.networks.conv import warn_of_faint_pixels
from lightning_rl.networks.inference import run_network
from lightning_rl.networks.noisy import Noise
from lightning_rl.networks.scales import Scale, learn_scales
from lightning_rl.networks.trees import tell_tree
from lightning_rl.policies import EpsilonGreedy
from lightning_rl.types import Array, Episodes, Transition

_EPSILON_WITHOUT_SCHEDULE = 0.05
_UPDATES_BETWEEN_SCALINGS = 16
_UPDATES_BETWEEN_GATHERS = 64


class ReadsFinalInfo(Protocol):
    def final_info_means(self, stage: str, episodes: float) -> dict[str, float]: ...


class DQN(ValueModule):
    """Q-learning against a frozen target network, with ε-greedy exploration.

    Args:
        observation_shape: The shape of one encoded observation, or a mapping of the shapes of its
            leaves. The CLI takes it from the data.
        num_actions: The number of actions. The CLI takes it from the data.
        network: A factory called with `observation_shape` and the number of outputs, or a ready
            module. By default an `MLP`, or a `ConvNet` for images.
        gamma: The discount per env step.
        target_rule: `max` is plain DQN. With `double` the online network picks the next action;
            with `reversed_double`, as Zhang et al. print the rule, it values it. A function of
            your own is called like `lightning_rl.functional.double_target`.
        loss: `huber`, or `squared`, which is half the squared error. A function of your own is
            called like `lightning_rl.functional.huber_loss`.
        optimizer: Builds the optimiser from the parameters. By default Adam, with a step size
            that falls from 2e-3 (2.5e-4 for images) to 0 over the run.
        lr_scheduler: Builds a scheduler from the optimiser. It is stepped after each update.
        act_with: Whose greedy action the behaviour policy takes: the `online` network's, or the
            `target` network's as in Algorithm 1 of Zhang et al. Evaluation is of the online one.
        dueling: Whether the network learns a state value and an advantage for each action.
        noisy_std: If given, linear layers explore with learned noise that starts at this size.
        distribution: Learn the return's distribution: `lightning_rl.distributions.Categorical`,
            `Quantiles`, or your own; ready, or as a factory.
        munchausen: If given, the settings of Munchausen targets.
        compile_update: Whether to compute the loss through `torch.compile`.
        scale_observations: Whether to learn each observed number's centre and spread, and give the
            network their scaled form. The default network is then `Encoders`.
        scale_rewards: Whether to learn the size of the rewards, and train in that unit. Q-values
            stay in the env's units; a distribution's range and the loss are in the learnt one.
    """

    target_network: nn.Module
    _copy_name = "target_network"

    def __init__(
        self,
        observation_shape: Sequence[int] | Mapping[str, Sequence[int]],
        num_actions: int,
        *,
        network: Callable[[Sequence[int], int], nn.Module] | nn.Module | None = None,
        gamma: float = 0.99,
        target_rule: Literal["max", "double", "reversed_double"] | TargetRule = "double",
        loss: Literal["huber", "squared"] | Loss = "huber",
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        act_with: Literal["online", "target"] = "online",
        dueling: bool = False,
        noisy_std: float | None = None,
        distribution: Callable[[], ReturnDistribution] | ReturnDistribution | None = None,
        munchausen: Munchausen | None = None,
        compile_update: bool = False,
        scale_observations: bool = False,
        scale_rewards: bool = False,
    ) -> None:
        advice = "Lower the optimiser's step size, or set the trainer's gradient_clip_val."
        super().__init__(observation_shape, gamma, advice)
        self.num_actions = require_size("num_actions", num_actions, "discrete_values")
        if isinstance(munchausen, Mapping):
            munchausen = Munchausen(**munchausen)
        if network is None:
            network = default_network(self.observation_shape, scale_observations)
        if optimizer is None:
            is_image = (
                isinstance(self.observation_shape, tuple) and len(self.observation_shape) == 3
            )
            optimizer = partial(torch.optim.Adam, lr=2.5e-4 if is_image else 2e-3)
            lr_scheduler = lr_scheduler or LinearDecay
        self._make_optimizer = specs.factory_of(optimizer, Optimizer, "optimizer")
        self._make_scheduler = specs.factory_of(lr_scheduler, LRScheduler, "lr_scheduler")

        shape, actions = self.observation_shape, self.num_actions
        scales = {
            "scale_observations": bool(scale_observations),
            "scale_rewards": bool(scale_rewards),
        }
        self.network = build_q_network(
            network, shape, actions, dueling, noisy_std, distribution, **scales
        )
        self._rules: dict[str, Any] = {
            "target_rule": specs.factory_of(target_rule, Tensor, "target_rule"),
            "loss": specs.factory_of(loss, Tensor, "loss"),
            "munchausen": munchausen,
        }
        self._act_with = require_choice("act_with", act_with, ("online", "target"))
        self.greedy_policy = EpsilonGreedy(self.network, actions)
        self.behaviour_policy = EpsilonGreedy(self.network, actions, _EPSILON_WITHOUT_SCHEDULE)
        self._policies = self.greedy_policy, self.behaviour_policy
        self._adopt_network()
        self.latest_priorities: Tensor | None = None
        """How wrong the network was on each sample of the latest batch that had weights."""
        self.compile_update = compile_update
        self._value_watch = ValueWatch()
        record_hyperparameters(
            self,
            observation_shape=self.observation_shape,
            num_actions=self.num_actions,
            network=specs.describe(network, nn.Module),
            gamma=self.gamma,
            target_rule=specs.describe(target_rule, Tensor),
            loss=specs.describe(loss, Tensor),
            act_with=act_with,
            dueling=bool(dueling),
            noisy_std=None if noisy_std is None else float(noisy_std),
            distribution=specs.describe(distribution, ReturnDistribution),
            munchausen=munchausen and asdict(munchausen),
            optimizer=specs.describe(optimizer, Optimizer),
            lr_scheduler=specs.describe(lr_scheduler, LRScheduler),
            **scales,
        )

    def _adopt_network(self) -> None:
        shape, actions = self.observation_shape, self.num_actions
        require_outputs(self.network, shape, actions, f"there are {actions} actions")
        super()._adopt_network()

    def _on_new_copy(self) -> None:
        learner = learner_for(self.network, gamma=self.gamma, **self._rules)
        self._learner = seams.require(learner, seams.Learner, "DQN")
        self._has_scales = any(isinstance(part, Scale) for part in self.network.modules())
        tell_tree(self, self.spaces.tree if self.spaces else None)
        self._is_noisy = bool(Noise(self.network))
        greedy, exploring = self._policies
        greedy.network = self.network
        exploring.network = self.target_network if self._act_with == "target" else self.network
        if exploring.noisy != self._is_noisy:
            exploring.noisy = self._is_noisy
            exploring.epsilon = 0.0 if self._is_noisy else _EPSILON_WITHOUT_SCHEDULE

    def _forget_factory(self) -> None:
        super()._forget_factory()
        self.hparams.update(dueling=False, noisy_std=None, distribution=None)  # It comes whole.
        self.hparams.update(scale_observations=False, scale_rewards=False)

    # Using the network

    def forward(self, observations: Tensor) -> Tensor:
        """Q-values `(B, A)` for a batch of encoded observations."""
        return run_network(self.network, observations, self.dtype)  # type: ignore[arg-type]

    def act(self, observation: Any, *, action_mask: Any = None) -> Any:
        """The env's greedy action for one observation, as the env returned it.

        That is an `int`, or for MultiDiscrete and MultiBinary actions the env's own array.
        """
        (action,) = self.act_batch(
            [observation], action_masks=None if action_mask is None else [action_mask]
        )
        return action if action.ndim else int(action)

    def act_batch(self, observations: Any, *, action_masks: Any = None) -> Array:
        """`act` for a list of observations, or for the batch of a vector env."""
        rows = self._known_spaces.rows_of(observations)
        if action_masks is not None and len(action_masks) != len(rows):
            raise ConfigurationError(
                f"There are {len(rows)} observations and {len(action_masks)} action_masks. Give "
                "one mask for each observation."
            )
        encoded = np.concatenate([self.encode(row) for row in rows])
        chosen = self.greedy_policy.greedy(encoded, self._masks(rows, action_masks))
        return self._known_spaces.env_actions(chosen)

    @property
    def _known_spaces(self) -> Spaces:
        if self.spaces is None and isinstance(self.observation_shape, Mapping):
            raise ConfigurationError("The model has not met its env yet. Fit it first.")
        return self.spaces or Spaces.of_floats(self.observation_shape, self.num_actions)

    def _masks(self, observations: Iterable[Any], given: Any) -> Array | None:
        spaces = self._known_spaces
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

    def targets(self, batch: Transition) -> Tensor:
        """What the outputs for the actions taken are moved towards, one row a sample."""
        return self._learner.targets(self.network, self.target_network, *self._transitions(batch))

    def training_step(self, batch: Transition, batch_idx: int) -> Tensor:
        learn = partial(_compiled_call(), self._learner) if self.compile_update else self._learner
        networks = self.network, self.target_network
        batch, dtype = self._transitions(batch)
        if self._has_scales:
            self._learn_scales(batch)
        with Noise(*networks)() if self._is_noisy else nullcontext():
            update = learn(*networks, batch, dtype)
        self._loss_watch.add(update.loss, self)
        self._value_watch.rewards.append(batch.reward)
        if update.priority is not None:
            self.latest_priorities = update.priority
        if is_logging_update(self.trainer):
            self._log_training(update.q)
        return update.loss

    def _learn_scales(self, batch: Transition) -> None:
        trainer = self.trainer
        period = _UPDATES_BETWEEN_SCALINGS if trainer.world_size == 1 else _UPDATES_BETWEEN_GATHERS
        if self.global_step % period == 0:
            seen, gather = (batch.observation, batch.reward), partial(gather_rows, trainer)
            learn_scales(self.network, self.target_network, *seen, gather)

    def _log_training(self, values: Tensor) -> None:
        loss, q = self._loss_watch.take_mean(self, values.mean().item())
        self._value_watch.check(values.detach(), self.gamma)
        log_scalars(self.trainer, {"train/loss": loss, "train/q": q, "train/epsilon": self.epsilon})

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

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            require_target_update(self.trainer)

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

    def _evaluate(self, stage: str, batch: Episodes | Transition) -> None:
        if isinstance(batch, Episodes):
            local = [len(batch.score), batch.score.sum().item(), batch.length.sum().item()]
            count, score, length = sum_over_ranks(self.trainer, local)
            means = {f"{stage}/return": score / count, f"{stage}/episode_length": length / count}
            if seams.fits(data := datamodule_of(self.trainer), ReadsFinalInfo):
                means |= data.final_info_means(stage, count)
            log_agreed(self, means)
        else:
            update = self._learner(self.network, self.target_network, *self._transitions(batch))
            self.log(f"{stage}/loss", update.loss, batch_size=len(update.q), sync_dist=True)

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
                "Build it as DQN(data.observation_shape, data.num_actions)."
            )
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


@cache
def _compiled_call() -> Callable[..., seams.Update]:
    """Kept outside the module, which so stays fit to copy and pickle."""
    return torch.compile(lambda learner, *inputs: learner(*inputs))
