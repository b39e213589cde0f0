"""Deep Q-learning."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, Literal, Self

import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_rl import functional, specs
from lightning_rl.callbacks.target_update import require_target_update
from lightning_rl.errors import ConfigurationError, require_between, require_choice, require_count
from lightning_rl.metrics import is_logging_update, log_scalars, sum_over_ranks
from lightning_rl.modules import _common
from lightning_rl.modules._overhead import LowOverheadModule
from lightning_rl.networks.defaults import default_network
from lightning_rl.networks.inference import Inference, run_network
from lightning_rl.policies import EpsilonGreedy
from lightning_rl.schedules import LinearDecay
from lightning_rl.spaces import Description, Spaces
from lightning_rl.types import Array, Episodes, Transition

_TARGET_RULES = {
    "max": functional.max_target,
    "double": functional.double_target,
    "reversed_double": functional.reversed_double_target,
}
_LOSSES = {"huber": functional.huber_loss, "squared": functional.squared_loss}
_EPSILON_WITHOUT_SCHEDULE = 0.05


class DQN(LowOverheadModule):
    """Q-learning against a frozen target network, with ε-greedy exploration.

    Args:
        observation_shape: The shape of one encoded observation. The CLI takes it from the data.
        num_actions: The number of actions. The CLI takes it from the data.
        network: A factory called with `observation_shape` and `num_actions`, or a ready module.
            By default an `MLP`, or a `ConvNet` for images.
        gamma: The discount per env step.
        target_rule: `max` is plain DQN. With `double` the online network picks the next action;
            with `reversed_double`, as Zhang et al. print the rule, it values it.
        loss: `huber`, or `squared`, which is half the squared error.
        optimizer: Builds the optimiser from the parameters. By default Adam, with a step size
            that falls from 2e-3 (2.5e-4 for images) to 0 over the run.
        lr_scheduler: Builds a scheduler from the optimiser. It is stepped after each update.
        act_with: Whose greedy action the behaviour policy takes: the `online` network's, or the
            `target` network's as in Algorithm 1 of Zhang et al. Evaluation is of the online one.
        compile_update: Whether to compute the loss through `torch.compile`.
    """

    def __init__(
        self,
        observation_shape: Sequence[int],
        num_actions: int,
        *,
        network: Callable[[Sequence[int], int], nn.Module] | nn.Module | None = None,
        gamma: float = 0.99,
        target_rule: Literal["max", "double", "reversed_double"] = "double",
        loss: Literal["huber", "squared"] = "huber",
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        act_with: Literal["online", "target"] = "online",
        compile_update: bool = False,
    ) -> None:
        super().__init__()
        self.observation_shape = _common.require_shape(observation_shape)
        self.num_actions = require_count("num_actions", num_actions)
        self.gamma = require_between("gamma", gamma, 0, 1)
        self._target_rule = _TARGET_RULES[require_choice("target_rule", target_rule, _TARGET_RULES)]
        self._loss = _LOSSES[require_choice("loss", loss, _LOSSES)]
        if network is None:
            network = default_network(self.observation_shape)
        if optimizer is None:
            step_size = 2.5e-4 if len(self.observation_shape) == 3 else 2e-3
            optimizer = partial(torch.optim.Adam, lr=step_size)
            lr_scheduler = lr_scheduler or LinearDecay
        self._make_optimizer = specs.factory_of(optimizer, Optimizer, "optimizer")
        self._make_scheduler = specs.factory_of(lr_scheduler, LRScheduler, "lr_scheduler")

        self.network = self._build_network(network)
        self.target_network = copy.deepcopy(self.network).requires_grad_(False).eval()
        self._online, self._frozen = Inference(self.network), Inference(self.target_network)
        self.greedy_policy = EpsilonGreedy(self.network, self.num_actions)
        actors = {"online": self.network, "target": self.target_network}
        self.behaviour_policy = EpsilonGreedy(
            actors[require_choice("act_with", act_with, actors)],
            self.num_actions,
            _EPSILON_WITHOUT_SCHEDULE,
        )
        self.compile_update = compile_update
        self.spaces: Spaces | None = None
        self._loss_watch = _common.LossWatch(
            "Lower the optimiser's step size, or set the trainer's gradient_clip_val."
        )
        _common.record_hyperparameters(
            self,
            observation_shape=self.observation_shape,
            num_actions=self.num_actions,
            network=specs.describe(network, nn.Module),
            gamma=self.gamma,
            target_rule=target_rule,
            loss=loss,
            act_with=act_with,
            optimizer=specs.describe(optimizer, Optimizer),
            lr_scheduler=lr_scheduler and specs.describe(lr_scheduler, LRScheduler),
        )

    def _build_network(self, network: Any) -> nn.Module:
        network = _common.module_from("network", network, self.observation_shape, self.num_actions)
        shape = _common.output_shape(network, self.observation_shape)
        if shape != (2, self.num_actions):
            raise ConfigurationError(
                f"The network's output for a batch of 2 is shaped {shape}, but there are "
                f"{self.num_actions} actions. Give its last layer {self.num_actions} outputs."
            )
        return network  # type: ignore[no-any-return]

    # Using the network

    def forward(self, observations: Tensor) -> Tensor:
        """Q-values `(B, A)` for a batch of encoded observations."""
        return run_network(self.network, observations, self.dtype)  # type: ignore[arg-type]

    def encode(self, observation: Any) -> Array:
        """One observation, as the env returned it, as a batch of one for the network."""
        return _common.encode(self.spaces, observation, self.observation_shape)

    def act(self, observation: Any, *, action_mask: Any = None) -> int:
        """The env's greedy action for one observation, as the env returned it."""
        if action_mask is not None:
            action_mask = np.asarray(action_mask, dtype=bool).reshape(1, self.num_actions)
        action = int(self.greedy_policy.greedy(self.encode(observation), action_mask)[0])
        return action + (self.spaces.action_start if self.spaces else 0)

    @property
    def epsilon(self) -> float:
        """How often the behaviour policy explores."""
        return self.behaviour_policy.epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.behaviour_policy.epsilon = require_between("epsilon", value, 0, 1)

    # Learning

    def targets(self, batch: Transition) -> Tensor:
        """What Q(s, a) is moved towards, one value a sample. No gradient flows through it."""
        discount = functional.bootstrap_discount(batch, self.gamma)
        online, frozen = (partial(q, dtype=self.dtype) for q in (self._online, self._frozen))
        return self._target_rule(batch, discount, online, frozen)

    def _values_and_loss(self, batch: Transition) -> tuple[Tensor, Tensor]:
        targets = self.targets(batch)
        values = functional.action_value(self(batch.observation), batch.action.reshape(-1).long())
        return values, functional.weighted_mean(self._loss(values, targets), batch.weight)

    def training_step(self, batch: Transition, batch_idx: int) -> Tensor:
        compute = _compiled_update() if self.compile_update else DQN._values_and_loss
        values, loss = compute(self, _common.as_transition(batch, self.dtype))  # type: ignore[arg-type]
        self._loss_watch.add(loss)
        if is_logging_update(self.trainer):
            self._log_training(values)
        return loss

    def _log_training(self, values: Tensor) -> None:
        loss = self._loss_watch.take_mean(self, latest_update=self.global_step + 1)
        (q,) = sum_over_ranks(self.trainer, [values.mean().item() / self.trainer.world_size])
        log_scalars(self.trainer, {"train/loss": loss, "train/q": q, "train/epsilon": self.epsilon})

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = _common.build("optimizer", self._make_optimizer, self.network.parameters())
        if isinstance(optimizer, torch.optim.Adam) and self.device.type in ("cpu", "cuda"):
            # Set on the groups: Lightning refuses to clip for an optimiser built with `fused=True`.
            for group in optimizer.param_groups:
                if group["fused"] is None and group["foreach"] is None:
                    group["fused"] = not group["differentiable"]
        if self._make_scheduler is None:
            return optimizer  # type: ignore[no-any-return]
        scheduler = _common.build("lr_scheduler", self._make_scheduler, optimizer)
        schedule = {"scheduler": scheduler, "interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):
            # A plateau is judged on fresh values only; the loss is fresh once a logging step.
            schedule["monitor"] = "train/loss"
            schedule["frequency"] = max(1, self.trainer.log_every_n_steps)  # type: ignore[attr-defined]
        return {"optimizer": optimizer, "lr_scheduler": schedule}  # type: ignore[return-value]

    def setup(self, stage: str) -> None:
        if stage == "fit":
            require_target_update(self.trainer)

    def on_fit_start(self) -> None:
        # Lightning warns of submodules in eval mode, just before `on_train_start` restores it.
        self.target_network.train()

    def on_train_start(self) -> None:
        self.train()
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, LinearDecay):
                updates = self.trainer.estimated_stepping_batches
                if 0 < updates < math.inf:
                    config.scheduler.span(int(updates))

    def train(self, mode: bool = True) -> Self:
        """Switch the online network only: the target's Dropout and BatchNorm stay frozen."""
        super().train(mode)
        self.target_network.eval()
        return self

    # Evaluating

    def validation_step(self, batch: Episodes | Transition, batch_idx: int) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: Episodes | Transition, batch_idx: int) -> None:
        self._evaluate("test", batch)

    def _evaluate(self, stage: str, batch: Episodes | Transition) -> None:
        if isinstance(batch, Episodes):
            local = [len(batch.score), batch.score.sum().item(), batch.length.sum().item()]
            episodes, score, length = sum_over_ranks(self.trainer, local)
            means = {
                f"{stage}/return": score / episodes,
                f"{stage}/episode_length": length / episodes,
            }
            self.log_dict(means, batch_size=1, sync_dist=True)
        else:
            values, loss = self._values_and_loss(_common.as_transition(batch, self.dtype))  # type: ignore[arg-type]
            self.log(f"{stage}/loss", loss, batch_size=len(values), sync_dist=True)

    def predict_step(self, batch: Tensor, batch_idx: int = 0) -> dict[str, Tensor]:
        """Q-values and the env's greedy actions for a batch of encoded observations."""
        q = self(batch)
        return {
            "q_values": q,
            "actions": q.argmax(-1) + (self.spaces.action_start if self.spaces else 0),
        }

    # Saving and loading

    def set_spaces(self, description: Description) -> None:
        """Learn how to translate the env's observations and actions. The datamodule calls this."""
        spaces = Spaces(description)
        needed = (spaces.observation_shape, spaces.num_actions)
        if needed != (self.observation_shape, self.num_actions):
            raise ConfigurationError(
                f"The env has observations shaped {needed[0]} and {needed[1]} discrete actions, "
                f"but the model was built for {self.observation_shape} and {self.num_actions}. "
                "Build it as DQN(data.observation_shape, data.num_actions)."
            )
        self.spaces = spaces

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._loss_watch.check_before_saving(self)
        _common.stamp(checkpoint, self, self.spaces)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = _common.saved_spaces(checkpoint, self)
        self.spaces = self.spaces or saved

    load_from_checkpoint = classmethod(_common.load_module)  # type: ignore[assignment]


@cache
def _compiled_update() -> Callable[[DQN, Transition], tuple[Tensor, Tensor]]:
    """Kept outside the module, which so stays fit to copy and pickle."""
    return torch.compile(DQN._values_and_loss)
