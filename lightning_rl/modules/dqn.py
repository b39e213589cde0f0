"""Deep Q-learning."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.nn.functional import one_hot
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl import functional as F
from lightning_rl._lightning.internals import arguments_of
from lightning_rl._lightning.metrics import datamodule_of, log_agreed
from lightning_rl.callbacks.conservative import FeatureSelection, PenaltyDecay
from lightning_rl.callbacks.target_update import TargetUpdate, require_target_update
from lightning_rl.distributions import ReturnDistribution
from lightning_rl.errors import ConfigurationError, require_between, require_choice
from lightning_rl.modules import dqn_settings
from lightning_rl.modules.fold_losses import members_loss
from lightning_rl.modules.q_module import EPSILON_WITHOUT_SCHEDULE, QModule
from lightning_rl.modules.recipes import RECIPES, Recipe
from lightning_rl.networks.building import (
    build_q_network,
    distribution_from,
    module_from,
    parts_unfit_for,
    require_outputs,
)
from lightning_rl.networks.factors import Level
from lightning_rl.networks.folds import Folds
from lightning_rl.networks.inference import evaluating, run_network
from lightning_rl.networks.noisy import Noise
from lightning_rl.networks.q_network import QNetwork, tell_tree
from lightning_rl.networks.rescaling import scales_in
from lightning_rl.networks.scales import reward_unit
from lightning_rl.policies import EpsilonGreedy
from lightning_rl.q_learning import Augmentation, Munchausen
from lightning_rl.types import Auto, Episodes, HeldOut, Transition, Update

_UPDATES_BETWEEN_SCALINGS = 16
_UPDATES_BETWEEN_GATHERS = 64


class DQN(QModule):
    """Q-learning against a frozen target network, with ε-greedy exploration.

    An argument that is left at `auto` comes from the recipe for the data: an env, an Atari game or
    a log. The Trainer gets any of `TargetUpdate`, `EpsilonDecay` and `RunCheckpoints` it lacks.

    Args:
        observation_shape: The shape of one encoded observation, or a mapping of the shapes of its
            leaves. The CLI takes it from the data.
        num_actions: The number of actions, or for factored actions a tuple of the values in each
            dimension. The CLI takes it from the data.
        network: A factory called with `observation_shape` and the number of outputs, by default
            `Encoders`; or a ready module, which gets only the parts that you ask for.
        gamma: The discount per env step; 0.99, or 0.97 on Atari.
        target_rule: `max` is plain DQN. With `double` the online network picks the next action;
            with `reversed_double`, as Zhang et al. print the rule, it values it. A function of
            your own is called like `lightning_rl.functional.double_target`.
        loss: `squared`, which learns the mean return; `huber`, which discounts rare outcomes; or a
            function like `lightning_rl.functional.huber_loss`. A distribution has its own.
        optimizer: Builds the optimiser from the parameters. By default Adam, with a learning rate
            of 1e-3; on a log 2e-3, or 5e-4 without folds.
        lr_scheduler: Builds a scheduler from the optimiser. It is stepped after each update. By
            default the learning rate falls in a straight line, and with `None` it is constant.
        act_with: Whose greedy action the behaviour policy takes: the `online` network's, or the
            `target` network's as in Algorithm 1 of Zhang et al. Evaluation is of the online one.
        dueling: Whether the network learns a state value and an advantage for each action.
        noisy_std: If given, linear layers explore with learned noise that starts at this size.
        distribution: Learn the return's distribution: `lightning_rl.distributions.Categorical`,
            `Quantiles`, `ImplicitQuantiles`, or your own; ready, or as a factory.
        munchausen: If given, the settings of Munchausen targets.
        compile_update: Whether to compile the loss, its gradient and the clipping into one graph.
            By default a long run of a dense network on a CPU is compiled.
        scale_observations: Whether to learn each observed number's centre and spread, and give the
            network their scaled form.
        scale_rewards: Whether to learn the size of the rewards, and train in that unit. Q-values
            stay in the env's units; a distribution's range and the loss are in the learnt one.
        cql_alpha: The weight of conservative Q-learning's penalty, which lowers the values of
            actions that the data does not hold; 1 on a log without folds, and else 0.
        augmentation: The random shift and brightness of the images in each update, if any.
        folds: On a log, into how many folds its episodes are split, with dense networks for each
            that the fold can judge. It is 5, or 0 for a single network: on images, in an env, and
            with any argument that only a single network can follow.
        ordered: For each dimension of a factored action, whether its Q-values are learnt as a
            smooth curve over its values. By default those of a Box are.
    """

    target_network: nn.Module
    target_rule: str | F.TargetRule
    td_loss: F.Loss
    _cql_weight: Tensor
    _has_unit = False
    _scaled_at: tuple[int, int] | None = None
    _recipes, _copy_name = RECIPES["DQN"], "target_network"
    _of_the_weights = (
        *("network", "gamma", "dueling", "noisy_std", "distribution"),
        *("scale_observations", "scale_rewards", "folds", "ordered"),
    )

    def __init__(
        self,
        observation_shape: Sequence[int] | Mapping[str, Sequence[int]],
        num_actions: int | Sequence[int],
        *,
        network: Callable[[Sequence[int], int], nn.Module] | nn.Module | None = None,
        gamma: float | Auto = "auto",
        target_rule: Literal["auto", "max", "double", "reversed_double"] | F.TargetRule = "auto",
        loss: Literal["squared", "huber"] | F.Loss | None = None,
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Auto | Callable[[Optimizer], LRScheduler] | None = "auto",
        act_with: Literal["online", "target"] = "online",
        dueling: bool | Auto = "auto",
        noisy_std: float | None = None,
        distribution: Auto | Callable[[], ReturnDistribution] | ReturnDistribution | None = "auto",
        munchausen: Munchausen | None = None,
        compile_update: bool | Auto = "auto",
        scale_observations: bool | Auto = "auto",
        scale_rewards: bool | Auto = "auto",
        cql_alpha: float | Auto = "auto",
        augmentation: Auto | Augmentation | None = "auto",
        folds: int | Auto = "auto",
        ordered: Auto | Sequence[bool] | None = "auto",
    ) -> None:
        arguments = arguments_of(locals())
        fix = "Lower the learning rate, or move the target less often (TargetUpdate)."
        super().__init__(observation_shape, num_actions, fix)
        self.compile_update = arguments.pop("compile_update")  # A resume may change it.
        self.latest_priorities: Tensor | None = None
        """How wrong the network was on each sample of the latest batch that had weights."""
        self.greedy_policy = EpsilonGreedy(nn.Identity(), self.num_actions)
        self.behaviour_policy = EpsilonGreedy(
            nn.Identity(), self.num_actions, EPSILON_WITHOUT_SCHEDULE
        )
        self._policies = self.greedy_policy, self.behaviour_policy
        self._act_with = require_choice("act_with", act_with, ("online", "target"))
        arguments["munchausen"] = dqn_settings.as_settings("munchausen", munchausen, Munchausen)
        arguments["augmentation"] = dqn_settings.as_settings(
            "augmentation", augmentation, Augmentation
        )
        sizes = {"observation_shape": self.observation_shape, "num_actions": self.num_actions}
        self._take_arguments(arguments | sizes)

    # The update

    def training_step(self, batch: Transition, batch_idx: int) -> Tensor:
        batch = self.transitions(batch)
        self._note_rewards_and_masks(batch)
        if self._scales_are_due(batch_idx):
            self._learn_scales(batch.observation, batch.reward, self.target_network)
        if augment := self.augmentation:
            before, after = augment(batch.observation), augment(batch.next_observation)
            batch = batch._replace(observation=before, next_observation=after)
        with Noise(self.network, self.target_network)() if self._is_noisy else nullcontext():
            update = (self._compiled or self).loss(batch)
        if update.priority is not None:
            self.latest_priorities = update.priority
        self._note_update(update)
        return update.loss

    def loss(self, batch: Transition) -> Update:
        """The TD loss of a batch against the frozen network, in the learnt unit of reward."""
        if isinstance(self.network, Folds) and self._is_cross_fitted:
            return members_loss(self.network, self.target_network, batch, self.gamma, self.td_loss)
        action, unit = self.action_indices(batch.action), reward_unit(self.network)
        target = self.targets(batch)
        outputs = self._outputs(self.network, batch.observation)
        q = self._q_values(outputs)
        taken = F.action_value(q, action, self.sizes)
        if self.distribution is None:
            value = taken / unit
            if level := self._level:
                value = level.takes_the_mean(value, batch.weight)
            losses, error = self.td_loss(value, target / unit), (taken - target) / unit
        else:
            losses = error = self.distribution.loss(F.action_value(outputs, action), target)
        if losses.shape != taken.shape:
            raise ConfigurationError("loss must give one value a sample. Use reduction='none'.")
        if self.cql_alpha:
            losses = losses + self._cql_weight * F.cql_penalty(q / unit, action, batch.action_mask)
        if batch.imitation is not None:
            losses = losses + batch.imitation * F.cql_penalty(q / unit, action)
        priority = None if batch.weight is None else error.detach().abs()
        return Update(F.weighted_mean(losses, batch.weight), taken, priority)

    def targets(self, batch: Transition) -> Tensor:
        """What the outputs for the actions taken are moved towards, one row a sample."""
        batch = self.transitions(batch)
        reward, discount = batch.reward, F.bootstrap_discount(batch, self.gamma)
        online, frozen = (partial(self._outputs, n) for n in (self.network, self.target_network))
        with evaluating(self.network):
            if callable(rule := self.target_rule):
                return rule(batch, discount, online, frozen)
            evaluator = (online if rule == "reversed_double" else frozen)(batch.next_observation)
            selector = evaluator
            if rule != "max":
                selector = (online if rule == "double" else frozen)(batch.next_observation)
            if self.distribution is None and self.munchausen is None:
                mask = batch.next_action_mask
                return F.td_target(reward, discount, selector, evaluator, mask, self.sizes)
            return self._expected_target(batch, discount, self._q_values(selector), evaluator)

    def _expected_target(
        self, batch: Transition, discount: Tensor, next_q: Tensor, evaluator: Tensor
    ) -> Tensor:
        """The next outputs, weighed by a policy over the next actions: greedy, or Munchausen's."""
        reward, unit = batch.reward, reward_unit(self.network)
        if self.munchausen is None:
            best = F.greedy_action(next_q, batch.next_action_mask)
            policy = one_hot(best, self.num_outputs).to(next_q)
        else:
            q = self._q_values(self._outputs(self.target_network, batch.observation))
            bonus, policy = self.munchausen.bonus_and_policy(
                batch, discount, q / unit, next_q / unit
            )
            reward = reward + bonus * unit
        if self.distribution is None:
            return reward + discount * (policy * evaluator).sum(-1)
        return self.distribution.target(reward / unit, discount, evaluator, policy)

    def _outputs(self, network: Any, observations: Tensor) -> Tensor:
        """Q-values `(B, A)`, or with a distribution its outputs `(B, A, K)`."""
        if self.distribution is None:
            return run_network(network, observations, self.dtype)  # type: ignore[arg-type]
        return network.outputs(observations)

    def _q_values(self, outputs: Tensor) -> Tensor:
        if self.distribution is None:
            return outputs
        return self.distribution.mean(outputs) * reward_unit(self.network)

    def _scales_are_due(self, batch_idx: int) -> bool:
        """Now and then; but no reward may be learnt from before there is a unit for it."""
        trainer, scale = self.trainer, getattr(self.network, "reward_scale", None)
        period = _UPDATES_BETWEEN_SCALINGS if trainer.world_size == 1 else _UPDATES_BETWEEN_GATHERS
        self._has_unit = self._has_unit or scale is None or bool(scale.has_spread)
        is_due = self._has_scales and (trainer.global_step % period == 0 or not self._has_unit)
        # A batch comes a second time if compiling its update fails.
        if is_due := is_due and self._scaled_at != (place := (trainer.global_step, batch_idx)):
            self._scaled_at = place
        return is_due

    def scale_penalty(self, factor: float) -> None:
        """Weigh the penalty by this share of `cql_alpha` from now on."""
        self._cql_weight.fill_(self.cql_alpha * factor)

    def _largest_return(self, largest_reward: float) -> float:
        if callable(self.target_rule):  # It may add anything.
            return math.inf
        if self.munchausen is not None:
            unit = float(reward_unit(self.network))
            largest_reward += self.munchausen.most(self.num_outputs) * unit
        return super()._largest_return(largest_reward)

    def _evaluate(self, stage: str, batch: Episodes | HeldOut | Transition) -> None:
        if isinstance(batch, Episodes):
            self._log_episodes(stage, batch)
        elif isinstance(batch, HeldOut):
            log_agreed(self, {f"{stage}/{name}": value for name, value in batch._asdict().items()})
        else:
            update = self.loss(self.transitions(batch))
            self.log(f"{stage}/loss", update.loss, batch_size=len(update.q), sync_dist=True)

    # Setting up

    def _giving_way(self, recipe: Recipe, given: Mapping[str, Any]) -> Recipe:
        recipe = {**recipe, "ordered": self._ordered_by_default}
        recipe = dqn_settings.with_or_without_folds(recipe, given, self._has_own_targets)
        if "network" in given and self._open.intersection(self._of_the_weights):
            recipe |= parts_unfit_for(given["network"], self.observation_shape, self.num_outputs)
        return dqn_settings.giving_way(recipe, given, self._open, self.observation_shape)

    def _build_network(self, settings: SimpleNamespace) -> None:
        self.gamma = require_between("gamma", settings.gamma, 0, 1)
        self._refuse_if_factored(folds=settings.folds, distribution=settings.distribution)
        if settings.folds:
            if part := dqn_settings.against_folds(vars(settings), self._has_own_targets):
                raise ConfigurationError(f"folds cannot be had with {part}. Remove one of them.")
            self.network = Folds(
                lambda inputs, outputs: module_from(
                    "network", settings.network, (inputs,), outputs
                ),
                self.observation_shape,
                self.num_outputs,
                int(require_between("folds", settings.folds, 3, 100)),
                scale_observations=settings.scale_observations,
            )
            return
        if (distribution := settings.distribution) is not None:
            distribution = distribution_from(distribution).for_discount(self.gamma)
        self.network = build_q_network(
            settings.network,
            self.observation_shape,
            self.num_outputs,
            dueling=settings.dueling,
            noisy_std=settings.noisy_std,
            distribution=distribution,
            scale_observations=settings.scale_observations,
            scale_rewards=settings.scale_rewards,
            factors=self._factored_head(settings.ordered),
            has_level=bool(self.sizes and settings.dueling),
        )

    @property
    def distribution(self) -> ReturnDistribution | None:
        return self._distribution[0]

    @property
    def _level(self) -> Level | None:
        return self.network.level if self.sizes and isinstance(self.network, QNetwork) else None

    @property
    def _is_cross_fitted(self) -> bool:
        return isinstance(self.network, Folds) and self.network.correction is None

    def _go_online(self) -> None:
        """Members that have learnt from a log stay as they are, and are corrected."""
        if isinstance(self.network, Folds) and self.network.correction is None:
            self.network.add_correction()
            self._adopt_network()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if any(name.startswith("network.correction.") for name in checkpoint.get("state_dict", ())):
            self._adopt(
                {name: checkpoint["hyper_parameters"][name] for name in self._of_the_weights}
            )
            self._go_online()
        super().on_load_checkpoint(checkpoint)

    @property
    def only_shown(self) -> tuple[str, ...]:
        """Scores that must not pick `best.ckpt`: no fold may choose what it is to judge."""
        return ("val/estimate",) * self._is_cross_fitted

    def _on_new_network(self) -> None:
        network, actions = self.network, self.num_outputs
        require_outputs(network, self.observation_shape, actions, f"there are {actions} actions")
        tell_tree(self, self.spaces.tree if self.spaces else None)
        found = getattr(network, "distribution", None)
        # In a tuple, or it would become a submodule of this one too.
        self._distribution = (found if isinstance(found, ReturnDistribution) else None,)
        self._has_scales, self._is_noisy = bool(scales_in(network)), bool(Noise(network))
        self._tell_factors(self._factors)
        greedy, exploring = self._policies
        greedy.network = network
        exploring.network = self.target_network if self._act_with == "target" else network
        if exploring.noisy != self._is_noisy:
            exploring.noisy = self._is_noisy
            exploring.epsilon = 0.0 if self._is_noisy else EPSILON_WITHOUT_SCHEDULE

    def _use_settings(self, settings: SimpleNamespace) -> None:
        super()._use_settings(settings)
        inside, own_rule = self.distribution, callable(settings.target_rule)
        self._refuse_if_factored(munchausen=settings.munchausen, cql_alpha=settings.cql_alpha)
        self._refuse_if_factored(distribution=inside, **{"A target_rule of your own": own_rule})
        rule, loss = dqn_settings.rule_and_loss(settings, has_distribution=inside is not None)
        # Not by `setattr`, which would make a loss that is a module part of the weights.
        vars(self).update(target_rule=rule, td_loss=loss)
        self.munchausen = Munchausen(**settings.munchausen) if settings.munchausen else None
        self.augmentation = Augmentation(**settings.augmentation) if settings.augmentation else None
        if self.augmentation is not None:
            self.augmentation.require_images(self.observation_shape)
        self.cql_alpha = require_between("cql_alpha", settings.cql_alpha, 0)
        # A tensor, as a number would be a constant of a compiled update.
        weight = torch.tensor(self.cql_alpha, device=self.device)
        self.register_buffer("_cql_weight", weight, persistent=False)

    def _recipe_callbacks(self, data: object) -> dict[type, Callback]:
        wanted = super()._recipe_callbacks(data)
        wanted[TargetUpdate] = TargetUpdate(**self.recipe["target_update"])
        if of_a_log := getattr(data, "supplied_callbacks", None):
            wanted |= of_a_log()
            wanted[PenaltyDecay] = PenaltyDecay()
            if not isinstance(self._settings["network"], nn.Module):
                wanted[FeatureSelection] = FeatureSelection()
        return wanted

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._scaled_at = None
            self._has_unit = False  # Remembered, as reading it makes a GPU wait.
            require_target_update(self.trainer)
            if self.has_learnt and getattr(datamodule_of(self.trainer), "acts_with_module", False):
                self._go_online()
