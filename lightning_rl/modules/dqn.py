"""Deep Q-learning."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl._lightning.collectives import gather_rows
from lightning_rl._lightning.compiled_update import CompiledUpdate, learn
from lightning_rl._lightning.internals import record_hyperparameters
from lightning_rl._lightning.metrics import is_logging_update, log_agreed
from lightning_rl._utils import seams
from lightning_rl.callbacks.target_update import require_target_update
from lightning_rl.checkpoints import specs
from lightning_rl.distributions import ReturnDistribution
from lightning_rl.errors import ConfigurationError, require_between, require_choice
from lightning_rl.learning.augmentation import Augmentation, require_images
from lightning_rl.learning.learner import learner_for
from lightning_rl.learning.losses import Loss
from lightning_rl.learning.munchausen import Munchausen
from lightning_rl.learning.q_network import build_q_network, default_network, require_outputs
from lightning_rl.learning.targets import TargetRule
from lightning_rl.modules._following import FollowsNetwork
from lightning_rl.modules._q_module import EPSILON_WITHOUT_SCHEDULE, QModule
from lightning_rl.networks.noisy import Noise
from lightning_rl.networks.scales import Scale, learn_scales
from lightning_rl.networks.trees import tell_tree
from lightning_rl.policies import EpsilonGreedy
from lightning_rl.schedules import LinearDecay
from lightning_rl.types import Episodes, HeldOut, Transition

_UPDATES_BETWEEN_SCALINGS = 16
_UPDATES_BETWEEN_GATHERS = 64


class DQN(QModule, FollowsNetwork):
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
            `Quantiles`, `ImplicitQuantiles`, or your own; ready, or as a factory.
        munchausen: If given, the settings of Munchausen targets.
        compile_update: Whether to compile the loss, its gradient, the clipping and Adam's step
            into one graph. What would skip a hook is left out, with a line that says why.
        scale_observations: Whether to learn each observed number's centre and spread, and give the
            network their scaled form. The default network is then `Encoders`.
        scale_rewards: Whether to learn the size of the rewards, and train in that unit. Q-values
            stay in the env's units; a distribution's range and the loss are in the learnt one.
        cql_alpha: The weight of conservative Q-learning's penalty, which lowers the values of
            actions that the data does not hold. It is for learning from a log.
        augmentation: If given, the random shift and brightness of the images in each update.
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
        cql_alpha: float = 0.0,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__(observation_shape, num_actions, gamma)
        if isinstance(munchausen, Mapping):
            munchausen = Munchausen(**munchausen)
        if isinstance(augmentation, Mapping):
            augmentation = Augmentation(**augmentation)
        if augmentation is not None:
            # A checkpoint keeps only the settings, and would lose a subclass's own code.
            if type(augmentation) is not Augmentation:
                raise ConfigurationError(
                    f"augmentation must be Augmentation() or None, but is {augmentation!r}. Give "
                    "one of your own to the datamodule, as its `transform`."
                )
            require_images(self.observation_shape, augmentation.shift)
        self._augment = augmentation
        if network is None:
            network = default_network(self.observation_shape, scale_observations)
        if optimizer is None:
            is_image = (
                isinstance(self.observation_shape, tuple) and len(self.observation_shape) == 3
            )
            optimizer = partial(torch.optim.Adam, lr=2.5e-4 if is_image else 2e-3)
            lr_scheduler = lr_scheduler or LinearDecay
        self._use_optimizer(optimizer, lr_scheduler)

        shape, actions = self.observation_shape, self.num_actions
        scales: dict[str, Any] = {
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
        self.cql_alpha = require_between("cql_alpha", cql_alpha, 0)
        # A tensor, as a number would be a constant of a compiled update.
        self._cql_weight = torch.tensor(self.cql_alpha)
        self._act_with = require_choice("act_with", act_with, ("online", "target"))
        self.greedy_policy = EpsilonGreedy(self.network, actions)
        self.behaviour_policy = EpsilonGreedy(self.network, actions, EPSILON_WITHOUT_SCHEDULE)
        self._policies = self.greedy_policy, self.behaviour_policy
        self._adopt_network()
        self.latest_priorities: Tensor | None = None
        """How wrong the network was on each sample of the latest batch that had weights."""
        self.compile_update = compile_update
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
            cql_alpha=self.cql_alpha,
            augmentation=augmentation and asdict(augmentation),
            **scales,
        )

    def scale_penalty(self, factor: float) -> None:
        """Weigh the penalty by this share of `cql_alpha` from now on."""
        self._cql_weight.fill_(self.cql_alpha * factor)

    def _adopt_network(self) -> None:
        shape, actions = self.observation_shape, self.num_actions
        require_outputs(self.network, shape, actions, f"there are {actions} actions")
        super()._adopt_network()

    def _on_new_copy(self) -> None:
        weight = self._cql_weight if self.cql_alpha else None
        learner = learner_for(self.network, gamma=self.gamma, cql_weight=weight, **self._rules)
        self._learner = seams.require(learner, seams.Learner, "DQN")
        self._has_scales = any(isinstance(part, Scale) for part in self.network.modules())
        tell_tree(self, self.spaces.tree if self.spaces else None)
        self._is_noisy = bool(Noise(self.network))
        greedy, exploring = self._policies
        greedy.network = self.network
        exploring.network = self.target_network if self._act_with == "target" else self.network
        if exploring.noisy != self._is_noisy:
            exploring.noisy = self._is_noisy
            exploring.epsilon = 0.0 if self._is_noisy else EPSILON_WITHOUT_SCHEDULE

    def _forget_factory(self) -> None:
        super()._forget_factory()
        self.hparams.update(dueling=False, noisy_std=None, distribution=None)  # It comes whole.
        self.hparams.update(scale_observations=False, scale_rewards=False)

    def targets(self, batch: Transition) -> Tensor:
        """What the outputs for the actions taken are moved towards, one row a sample."""
        return self._learner.targets(self.network, self.target_network, *self._transitions(batch))

    def training_step(self, batch: Transition, batch_idx: int) -> Tensor:
        networks = self.network, self.target_network
        batch, dtype = self._transitions(batch)
        if self._has_scales:
            self._learn_scales(batch)
        if augment := self._augment:
            before, after = augment(batch.observation), augment(batch.next_observation)
            batch = batch._replace(observation=before, next_observation=after)
        with Noise(*networks)() if self._is_noisy else nullcontext():
            update = learn(self.trainer, self._learner, *networks, batch, dtype)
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

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self._follow_layers()  # `configure_model` runs after `setup`.
        return super().configure_optimizers()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            require_target_update(self.trainer)
            if self.compile_update:
                CompiledUpdate(self, DQN.training_step)

    def _evaluate(self, stage: str, batch: Episodes | HeldOut | Transition) -> None:
        if isinstance(batch, Episodes):
            self._log_episodes(stage, batch)
        elif isinstance(batch, HeldOut):
            log_agreed(self, {f"{stage}/{name}": value for name, value in batch._asdict().items()})
        else:
            update = self._learner(self.network, self.target_network, *self._transitions(batch))
            self.log(f"{stage}/loss", update.loss, batch_size=len(update.q), sync_dist=True)
