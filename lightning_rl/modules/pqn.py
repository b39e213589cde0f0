"""Parallelised Q-learning (Gallici et al. 2025, Simplifying Deep Temporal Difference Learning)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch.trainer.states import TrainerStatus
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl._lightning.collectives import gather_rows
from lightning_rl._lightning.internals import has_trainer, record_hyperparameters
from lightning_rl._lightning.metrics import is_logging_update
from lightning_rl.checkpoints import specs
from lightning_rl.errors import ConfigurationError, require_between, require_count, warn
from lightning_rl.learning import rollouts
from lightning_rl.learning.q_network import build_q_network, default_network, require_outputs
from lightning_rl.learning.returns import q_lambda_returns
from lightning_rl.modules._q_module import EPSILON_WITHOUT_SCHEDULE, QModule
from lightning_rl.networks.recurrent import Recurrent
from lightning_rl.networks.scales import Scale, learn_scales
from lightning_rl.networks.trees import tell_tree
from lightning_rl.policies import NEEDS_MEMORY, EpsilonGreedy, RecurrentEpsilonGreedy
from lightning_rl.schedules import LinearDecay
from lightning_rl.types import Array, Episodes, Rollout, Targets

_BYTES_TO_SCALE_BY = 1_000_000


class PQN(QModule):
    """Q(λ) on the latest rollout of many envs, with no replay and no target network.

    Args:
        observation_shape: The shape of one encoded observation, or a mapping of the shapes of its
            leaves. The CLI takes it from the data.
        num_actions: The number of actions. The CLI takes it from the data.
        network: A factory called with `observation_shape` and the number of outputs, or a ready
            module. It should have LayerNorm before its ReLUs, as the default `Encoders` has. With
            memory it is the torso, and has `memory_size` outputs.
        gamma: The discount per env step.
        q_lambda: The weight of the sampled return against the bootstrap, at each step.
        memory_size: The units of a GRU that remembers the episode. With 0 there is none.
        optimizer: Builds the optimiser from the parameters. By default Adam, with a step size
            that falls from 2e-3 to 0 over the run.
        lr_scheduler: Builds a scheduler from the optimiser. It is stepped after each update.
        scale_observations: Whether to learn each observed number's centre and spread, and give the
            network their scaled form.
        scale_rewards: Whether to learn the size of the rewards, and train in that unit. Q-values
            stay in the env's units.
    """

    def __init__(
        self,
        observation_shape: Sequence[int] | Mapping[str, Sequence[int]],
        num_actions: int,
        *,
        network: Callable[[Sequence[int], int], nn.Module] | nn.Module | None = None,
        gamma: float = 0.99,
        q_lambda: float = 0.9,
        memory_size: int = 0,
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        scale_observations: bool = True,
        scale_rewards: bool = True,
    ) -> None:
        super().__init__(observation_shape, num_actions, gamma)
        self.q_lambda = require_between("q_lambda", q_lambda, 0, 1)
        size = require_count("memory_size", memory_size, minimum=0)
        shape, actions = self.observation_shape, self.num_actions
        scales: dict[str, Any] = {
            "scale_observations": bool(scale_observations),
            "scale_rewards": bool(scale_rewards),
        }
        if network is None:
            network = default_network(shape, scale_observations)
        if optimizer is None:
            optimizer, lr_scheduler = (
                partial(torch.optim.Adam, lr=2e-3),
                lr_scheduler or LinearDecay,
            )
        self._use_optimizer(optimizer, lr_scheduler)
        if size:
            torso = build_q_network(
                network, shape, size, scale_observations=scale_observations, outputs="memory units"
            )
            self.network = Recurrent(torso, size, actions, scale_rewards=scale_rewards)
        else:
            self.network = build_q_network(network, shape, actions, **scales)
        record_hyperparameters(
            self,
            observation_shape=shape,
            num_actions=actions,
            network=specs.describe(network, nn.Module),
            gamma=self.gamma,
            q_lambda=self.q_lambda,
            memory_size=size,
            optimizer=specs.describe(optimizer, Optimizer),
            lr_scheduler=specs.describe(lr_scheduler, LRScheduler),
            **scales,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        is_replaced = name == "network" and getattr(self, name, value) is not value
        if is_replaced and self.has_memory and not isinstance(value, Recurrent):
            warn("The new network has no memory. To keep it, build PQN with network= instead.")
        super().__setattr__(name, value)
        if name == "network":
            self._adopt_network()
        if is_replaced:  # Loading must then be given it, whole.
            self.hparams.update(network=specs.describe(value, nn.Module), memory_size=0)
            self.hparams.update(scale_observations=False, scale_rewards=False)

    def _adopt_network(self) -> None:
        network, actions = self.network, self.num_actions
        kind: Any = RecurrentEpsilonGreedy
        if not self.has_memory:
            kind = EpsilonGreedy
            require_outputs(
                network, self.observation_shape, actions, f"there are {actions} actions"
            )
        tell_tree(self, self.spaces.tree if self.spaces else None)
        if type(getattr(self, "greedy_policy", None)) is kind:  # A datamodule may hold them.
            self.greedy_policy.network = self.behaviour_policy.network = network
        elif has_trainer(self) and self.trainer.state.status == TrainerStatus.RUNNING:
            raise ConfigurationError(
                "A network cannot gain or lose its memory once a fit has begun. Replace it before."
            )
        else:
            self.greedy_policy = kind(network, actions)
            self.behaviour_policy = kind(network, actions, EPSILON_WITHOUT_SCHEDULE)

    @property
    def has_memory(self) -> bool:
        return isinstance(self.network, Recurrent)

    def forward(self, observations: Tensor) -> Tensor:
        """Q-values `(B, A)` for a batch of encoded observations, if there is no memory."""
        if self.has_memory:
            raise ConfigurationError(NEEDS_MEMORY)
        return super().forward(observations)

    def act_with_memory(
        self, observation: Any, memory: Array | None = None, *, action_mask: Any = None
    ) -> tuple[Any, Array | None]:
        """The env's greedy action, and the memory to pass with the episode's next observation.

        Pass `None` at the start of each episode. A model without memory gives `None` back.
        """
        if not isinstance(network := self.network, Recurrent):
            return self.act(observation, action_mask=action_mask), None
        size = network.size + network.num_actions
        if memory is not None and not _is_finite_vector(memory, size):
            raise ConfigurationError(
                f"memory must be {size} finite numbers. Pass what the call before returned "
                "beside the action, or None."
            )
        seen, mask = self._encoded([observation], None if action_mask is None else [action_mask])
        before = None if memory is None else np.asarray(memory)[None]
        chosen, after = self.greedy_policy.step(seen, before, action_mask=mask)
        (action,) = self._known_spaces.env_actions(chosen)
        return action if action.ndim else int(action), after[0]

    def targets(self, rollout: Rollout) -> Tensor:
        """The Q(λ) return of each step, in the env's units."""
        return self._returns(rollout, rollouts.next_values(self.network, rollout))

    def _returns(self, rollout: Rollout, next_value: Tensor) -> Tensor:
        reward, ends = rollout.reward.to(next_value.dtype), (rollout.terminated, rollout.truncated)
        return q_lambda_returns(reward, next_value, *ends, self.gamma, self.q_lambda)

    def learning_targets(self, rollout: Rollout) -> Tensor:
        """`targets`, once the scales have seen the rollout. `RolloutDataModule` calls this."""
        if any(isinstance(part, Scale) for part in self.network.modules()):
            seen = rollout.observation.flatten(0, 1)
            seen = seen[:: 1 + 2 * (seen.nbytes // _BYTES_TO_SCALE_BY)]
            # In this unit a dense reward's values stay small enough to reach in few updates.
            gains = self._returns(rollout, torch.zeros_like(rollout.reward)).flatten()
            learn_scales(
                self.network, self.network, seen, gains, partial(gather_rows, self.trainer)
            )
        self._value_watch.rewards.append(rollout.reward)
        return self.targets(rollout)

    def training_step(self, batch: Targets, batch_idx: int) -> Tensor:
        if not isinstance(batch, Targets):
            raise ConfigurationError(
                f"PQN learns from Targets, but got a {type(batch).__name__}. Use a "
                "RolloutDataModule."
            )
        update = rollouts.regress(self.network, batch, cast(torch.dtype, self.dtype))
        self._loss_watch.add(update.loss, self)
        if is_logging_update(self.trainer):
            self._log_training(update.q)
        return update.loss

    def _evaluate(self, stage: str, batch: Episodes) -> None:
        self._log_episodes(stage, batch)


def _is_finite_vector(value: Any, size: int) -> bool:
    is_sized = not isinstance(value, tuple) and np.shape(value) == (size,)
    return is_sized and bool(np.isfinite(value).all())
