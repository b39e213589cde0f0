"""Parallelised Q-learning (Gallici et al. 2025, Simplifying Deep Temporal Difference Learning)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.trainer.states import TrainerStatus
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl import functional as F
from lightning_rl._lightning.internals import arguments_of, has_trainer
from lightning_rl.errors import ConfigurationError, require_between, require_count, warn
from lightning_rl.modules.q_module import EPSILON_WITHOUT_SCHEDULE, QModule
from lightning_rl.modules.recipes import RECIPES, Recipe
from lightning_rl.networks.building import build_q_network, parts_unfit_for, require_outputs
from lightning_rl.networks.inference import evaluating
from lightning_rl.networks.q_network import tell_tree
from lightning_rl.networks.recurrent import Recurrent
from lightning_rl.networks.rescaling import scales_in
from lightning_rl.networks.scales import reward_unit
from lightning_rl.policies import NEEDS_MEMORY, EpsilonGreedy, RecurrentEpsilonGreedy
from lightning_rl.types import Array, Auto, Episodes, Rollout, Targets, Update

_BYTES_TO_SCALE_BY = 1_000_000
_BYTES_PER_CALL = 4_000_000
_GRADIENT_LIMIT = 10.0


class PQN(QModule):
    """Q(λ) on the latest rollout of many envs, with no replay and no target network.

    The Trainer gets whichever of `EpsilonDecay` and `RunCheckpoints` it lacks, and gradients are
    clipped to a norm of 10 unless it has a `gradient_clip_val`.

    Args:
        observation_shape: The shape of one encoded observation, or a mapping of the shapes of its
            leaves. The CLI takes it from the data.
        num_actions: The number of actions, or for factored actions a tuple of the values in each
            dimension. The CLI takes it from the data.
        network: A factory called with `observation_shape` and the number of outputs, or a ready
            module. It should have LayerNorm before its ReLUs, as the default `Encoders` has. With
            memory it is the torso, and has `memory_size` outputs.
        gamma: The discount per env step.
        q_lambda: The weight of the sampled return against the bootstrap, at each step.
        memory_size: The units of a GRU that remembers the episode. With 0 there is none.
        optimizer: Builds the optimiser from the parameters. By default Adam, with a learning rate
            of 2e-3.
        lr_scheduler: Builds a scheduler from the optimiser. It is stepped after each update. By
            default the learning rate falls in a straight line, and with `None` it is constant.
        scale_observations: Whether to learn each observed number's centre and spread, and give the
            network their scaled form.
        scale_rewards: Whether to learn the size of the rewards, and train in that unit. Q-values
            stay in the env's units.
        compile_update: Whether to compile the loss, its gradient and the clipping into one graph.
            By default a long run of a dense network on a CPU is compiled.
        ordered: For each dimension of a factored action, whether its Q-values are learnt as a
            smooth curve over its values. By default those of a Box are.
    """

    _recipes = RECIPES["PQN"]
    _of_the_weights = (
        *("network", "gamma", "memory_size", "scale_observations", "scale_rewards", "ordered"),
    )

    def __init__(
        self,
        observation_shape: Sequence[int] | Mapping[str, Sequence[int]],
        num_actions: int | Sequence[int],
        *,
        network: Callable[[Sequence[int], int], nn.Module] | nn.Module | None = None,
        gamma: float = 0.99,
        q_lambda: float = 0.9,
        memory_size: int = 0,
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Auto | Callable[[Optimizer], LRScheduler] | None = "auto",
        scale_observations: bool | Auto = "auto",
        scale_rewards: bool | Auto = "auto",
        compile_update: bool | Auto = "auto",
        ordered: Auto | Sequence[bool] | None = "auto",
    ) -> None:
        arguments = arguments_of(locals())
        super().__init__(observation_shape, num_actions, "Lower the learning rate.")
        self.compile_update = arguments.pop("compile_update")  # A resume may change it.
        self.gamma = require_between("gamma", gamma, 0, 1)
        self.q_lambda = require_between("q_lambda", q_lambda, 0, 1)
        arguments["memory_size"] = require_count("memory_size", memory_size, minimum=0)
        sizes = {"observation_shape": self.observation_shape, "num_actions": self.num_actions}
        self._take_arguments(arguments | sizes)

    # The update

    def training_step(self, batch: Targets, batch_idx: int) -> Tensor:
        if not isinstance(batch, Targets):
            raise ConfigurationError(
                f"PQN learns from Targets, but got a {type(batch).__name__}. Use a "
                "RolloutDataModule."
            )
        self._note_update(update := (self._compiled or self).loss(batch))
        return update.loss

    def loss(self, batch: Targets) -> Update:
        """Half the squared error of a mini-batch, in the learnt unit of reward."""
        if isinstance(network := self.network, Recurrent):
            assert batch.memory is not None
            q = network.unroll(batch.observation, batch.memory.to(self.dtype))[0].flatten(0, 1)
        else:
            q = self(batch.observation)
        taken = F.action_value(q, self.action_indices(batch.action), self.sizes)
        unit = reward_unit(network)
        return Update(
            F.squared_loss(taken / unit, batch.target.flatten() / unit).mean(), taken, None
        )

    def targets(self, rollout: Rollout) -> Tensor:
        """The Q(λ) return of each step, in the env's units."""
        with evaluating(self.network):
            q = self._next_q(rollout)
        best = F.greedy_action(q, rollout.next_action_mask, self.sizes)
        return self._returns(rollout, F.action_value(q, best, self.sizes))

    def _next_q(self, rollout: Rollout) -> Tensor:
        """The Q-values of what each step led to, which may be a final observation."""
        seen = rollout.next_observation.flatten(0, 1)
        rows = max(1, _BYTES_PER_CALL // seen[0].nbytes)
        if isinstance(network := self.network, Recurrent):
            assert rollout.memory is not None
            steps = rollout.observation, rollout.memory.to(self.dtype)
            actions = self.action_indices(rollout.action)
            columns = (*(column.flatten(0, 1) for column in steps), actions, seen)
            q = [
                network(after, network.memory_after(network(before, memory)[1], action))[0]
                for before, memory, action, after in zip(
                    *(c.split(rows) for c in columns), strict=True
                )
            ]
        else:
            q = [self(part) for part in seen.split(rows)]
        return torch.cat(q).unflatten(0, rollout.reward.shape)

    def _returns(self, rollout: Rollout, next_value: Tensor) -> Tensor:
        reward, ends = rollout.reward.to(next_value.dtype), (rollout.terminated, rollout.truncated)
        return F.q_lambda_returns(reward, next_value, *ends, self.gamma, self.q_lambda)

    def learning_targets(self, rollout: Rollout) -> Tensor:
        """`targets`, once the scales have seen the rollout. `RolloutDataModule` calls this."""
        if scales_in(self.network):
            seen = rollout.observation.flatten(0, 1)
            seen = seen[:: 1 + 2 * (seen.nbytes // _BYTES_TO_SCALE_BY)]
            # In this unit a dense reward's values stay small enough to reach in few updates.
            gains = self._returns(rollout, torch.zeros_like(rollout.reward)).flatten()
            self._learn_scales(seen, gains)
        self._note_rewards_and_masks(rollout)
        return self.targets(rollout)

    def _evaluate(self, stage: str, batch: Episodes) -> None:
        self._log_episodes(stage, batch)

    # Acting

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
        return self._known_spaces.each_env_action(chosen)[0], after[0]

    # Setting up

    def _giving_way(self, recipe: Recipe, given: Mapping[str, Any]) -> Recipe:
        recipe = {**recipe, "ordered": self._ordered_by_default}
        if "network" not in given or not self._open.intersection(self._of_the_weights):
            return recipe
        outputs = given["memory_size"] or self.num_outputs
        unfit = parts_unfit_for(given["network"], self.observation_shape, outputs)
        return recipe | unfit | ({"ordered": recipe["ordered"]} if given["memory_size"] else {})

    def _build_network(self, settings: SimpleNamespace) -> None:
        size, scale_rewards = settings.memory_size, settings.scale_rewards
        factors = self._factored_head(settings.ordered)
        built = build_q_network(
            settings.network,
            self.observation_shape,
            size or self.num_outputs,
            scale_observations=settings.scale_observations,
            scale_rewards=scale_rewards and not size,
            factors=None if size else factors,
            outputs="memory units" if size else "actions",
        )
        if size:
            built = Recurrent(
                built, size, self.num_actions, scale_rewards=scale_rewards, factors=factors
            )
        self.network = built

    def _on_new_network(self) -> None:
        network, actions = self.network, self.num_outputs
        kind: Any = RecurrentEpsilonGreedy if self.has_memory else EpsilonGreedy
        if not self.has_memory:
            require_outputs(
                network, self.observation_shape, actions, f"there are {actions} actions"
            )
        tell_tree(self, self.spaces.tree if self.spaces else None)
        if type(before := getattr(self, "greedy_policy", None)) is kind:  # A datamodule holds them.
            self.greedy_policy.network = self.behaviour_policy.network = network
            return
        if has_trainer(self) and self.trainer.state.status == TrainerStatus.RUNNING:
            raise ConfigurationError(
                "A network cannot gain or lose its memory once a fit has begun. Replace it before."
            )
        if isinstance(before, RecurrentEpsilonGreedy):
            warn("The new network has no memory. To keep it, build PQN with network= instead.")
        self.greedy_policy = kind(network, actions)
        self.behaviour_policy = kind(network, actions, EPSILON_WITHOUT_SCHEDULE)
        self._tell_factors(self._factors)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if (
            stage == "fit"
            and self.automatic_optimization
            and self.trainer.gradient_clip_val is None
        ):
            self.trainer.gradient_clip_val = _GRADIENT_LIMIT


def _is_finite_vector(value: Any, size: int) -> bool:
    is_sized = not isinstance(value, tuple) and np.shape(value) == (size,)
    return is_sized and bool(np.isfinite(value).all())
