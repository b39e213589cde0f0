"""Projection-free neural TD learning (Cayci et al.)."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_rl._lightning.internals import arguments_of
from lightning_rl._lightning.metrics import (
    is_logging_update,
    log_agreed,
    log_scalars,
    log_value_figure,
)
from lightning_rl._lightning.ranks import gather_rows
from lightning_rl._torchrl.layout import observations_of
from lightning_rl.errors import (
    ConfigurationError,
    require_between,
    require_choice,
    require_positive,
    warn,
)
from lightning_rl.functional import (
    bootstrap_discount,
    drift,
    move_towards,
    project_each_unit,
    project_onto_ball,
    squared_loss,
    weighted_mean,
)
from lightning_rl.modules.base import ValueModule
from lightning_rl.modules.recipes import RECIPES, Recipe
from lightning_rl.modules.sequential import run_single_sample_updates
from lightning_rl.networks import TwoLayerReLU, UnitBall
from lightning_rl.networks.building import module_from, output_shape
from lightning_rl.networks.inference import infer, run_network
from lightning_rl.spaces import Description, Spaces
from lightning_rl.spaces.inputs import require_finite_rows
from lightning_rl.types import Auto, KnownValues, Transition

_PROJECTIONS = {"ball": project_onto_ball, "per_unit": project_each_unit}
_NORM_TOLERANCE = 1e-4
_RUNAWAY_ERROR_PER_REWARD = 1e6


class NeuralTD(ValueModule):
    """Evaluates a policy by semi-gradient TD steps. Its output is the network at the mean weights.

    Args:
        observation_shape: The shape of one encoded observation. The CLI takes it from the data.
        width: Units in the paper's two-layer ReLU network; an even number.
        gamma: The discount per env step.
        step_size: The constant learning rate α; 0.5, or 3 with the features that an env gets.
        sequential: Whether a batch is a run of single-sample updates, which is Algorithm 1 exactly,
            and not one mini-batch update. For the paper's network, on one device.
        features: Builds a fixed feature map from `observation_shape`, such as `UnitBall`, which
            an env gets by default. With `None`, the observations are the features.
        network: Your own value network, or its factory of the features' shape.
        projection: After each step, hold the weights near their start: in one `ball`, or in a ball
            `per_unit`. The paper's point is that neither is needed.
        radius: The size of the projection: the ball's radius, or the most drift for a unit.
    """

    averaged_network: nn.Module
    score_modes = {"val/error": "min", "val/loss": "min", "val/explained_variance": "max"}  # noqa: RUF012
    _recipes, _copy_name = RECIPES["NeuralTD"], "averaged_network"
    _of_the_weights = ("network", "features", "width", "gamma")

    def __init__(
        self,
        observation_shape: Sequence[int],
        *,
        width: int = 256,
        gamma: float = 0.99,
        step_size: float | Auto = "auto",
        sequential: bool = False,
        features: Auto | Callable[[Sequence[int]], nn.Module] | nn.Module | None = "auto",
        network: Callable[[Sequence[int]], nn.Module] | nn.Module | None = None,
        projection: Literal["ball", "per_unit"] | None = None,
        radius: float | None = None,
    ) -> None:
        arguments = arguments_of(locals())
        if isinstance(observation_shape, Mapping):
            raise ConfigurationError("NeuralTD takes one array. Set data.observations to 'flat'.")
        super().__init__(observation_shape)
        self.gamma = require_between("gamma", gamma, 0, 1)
        self.sequential = bool(sequential)
        self.automatic_optimization = not sequential
        if (projection is None) != (radius is None):
            raise ConfigurationError("projection and radius go together. Give both or neither.")
        self.projection = projection and require_choice("projection", projection, _PROJECTIONS)
        self.radius = None if radius is None else require_positive("radius", radius)
        self._largest_norm: Any = 0.0
        self._watches_norms = network is None
        self._take_arguments(arguments | {"observation_shape": self.observation_shape})

    def _giving_way(self, recipe: Recipe, given: Mapping[str, Any]) -> Recipe:
        """The larger step is for the paper's network on mini-batches in the unit ball."""
        plain = self._recipes["process"]
        if given.get("network") is not None:
            return plain
        has_own_steps = self.sequential or "features" in given
        return recipe | {"step_size": plain["step_size"]} if has_own_steps else recipe

    def _build_network(self, settings: SimpleNamespace) -> None:
        features = settings.features or nn.Identity()
        self.features = module_from("features", features, self.observation_shape)
        self.features.requires_grad_(False)
        network = settings.network or partial(TwoLayerReLU, width=settings.width)
        feature_shape = output_shape(self.features, self.observation_shape)[1:]
        self.network = module_from("network", network, feature_shape)

    def _use_settings(self, settings: SimpleNamespace) -> None:
        self.step_size = require_positive("step_size", settings.step_size)
        self._watch.fix = f"TD has diverged: lower step_size from {self.step_size:g}."

    def _adopt_network(self) -> None:
        built, feature_shape = self.network, output_shape(self.features, self.observation_shape)[1:]
        if (shape := output_shape(built, feature_shape)) not in ((2,), (2, 1)):
            raise ConfigurationError(
                f"The network's output for a batch of 2 is shaped {shape}. Give it one output."
            )
        if (self.sequential or self.projection == "per_unit") and type(built) is not TwoLayerReLU:
            raise ConfigurationError(
                "sequential=True and projection='per_unit' are for the paper's network. With your "
                "own, take single-sample updates through a batch size of 1, and use the 'ball'."
            )
        super()._adopt_network()
        self.initial_weights = nn.Buffer(self._weights().detach().clone())
        self.steps_taken = 0
        """TD steps so far. The averaged network is the mean of one more iterate than that."""

    # Using the network

    def forward(self, observations: Tensor) -> Tensor:
        """The averaged iterate's values `(B,)` for a batch of encoded observations."""
        return self._values(self.averaged_network, self._featurise(observations))

    def value(self, observation: Any) -> float:
        """The value of one observation, as the env returned it."""
        with torch.no_grad():
            return float(self(torch.from_numpy(self.encode(observation)).to(self.device)))

    def drift(self) -> float:
        """maxᵢ √m·‖Wᵢ − Wᵢ(0)‖; for a network of your own, ‖W − W(0)‖."""
        return float(drift(self._displacement(self._weights().detach())))

    def _featurise(self, observations: Tensor) -> Tensor:
        return run_network(self.features, observations, self.initial_weights.dtype)

    def _values(self, network: nn.Module, features: Tensor) -> Tensor:
        return run_network(network, features, self.initial_weights.dtype).reshape(-1)

    def _weights(self) -> Tensor:
        return torch.cat([weight.reshape(-1) for weight in self.network.parameters()])

    def _displacement(self, weights: Tensor) -> Tensor:
        """W − W(0), a row for each unit of the paper's network and a single row otherwise."""
        rows = len(self.network.signs) if isinstance(self.network, TwoLayerReLU) else 1
        return weights.reshape(rows, -1) - self.initial_weights.to(weights.device).view(rows, -1)

    def _projected(self, weights: Tensor) -> Tensor:
        assert self.projection is not None and self.radius is not None
        displacement = _PROJECTIONS[self.projection](self._displacement(weights), self.radius)
        start = self.initial_weights.to(weights.device)
        return start.view_as(weights) + displacement.view_as(weights)

    # Learning

    def training_step(self, batch: Transition, batch_idx: int) -> Tensor:
        batch = self.transitions(batch)
        if isinstance(self.features, UnitBall) and self.features.from_data and not self.steps_taken:
            self.features.fit_to(*gather_rows(self.trainer, [batch.observation]))
        x, next_x = self._featurise(batch.observation), self._featurise(batch.next_observation)
        discount = bootstrap_discount(batch, self.gamma)
        if self.sequential:
            loss = self._update_sample_by_sample(x, next_x, batch, discount)
        else:
            loss = self.loss(x, next_x, batch, discount)
        self._note_update(loss, x, batch.reward)
        if self.sequential:
            self.optimizers().step()  # type: ignore[union-attr]  # Only advances Lightning's clock.
        return loss

    def loss(self, x: Tensor, next_x: Tensor, batch: Transition, discount: Tensor) -> Tensor:
        """No gradient flows through the target, so this gives the semi-gradient of eq. 7."""
        targets = batch.reward + discount * infer(self.network, next_x).reshape(-1)
        return weighted_mean(squared_loss(self._values(self.network, x), targets), batch.weight)

    def _update_sample_by_sample(
        self, x: Tensor, next_x: Tensor, batch: Transition, discount: Tensor
    ) -> Tensor:
        assert isinstance(self.network, TwoLayerReLU)
        weight = torch.ones_like(discount) if batch.weight is None else batch.weight
        mean_iterate, errors = run_single_sample_updates(
            self.network,
            *(x, next_x, batch.reward, discount),
            step_sizes=self.step_size * weight.cpu().double(),
            project=self._projected if self.projection else None,
        )
        self.steps_taken += len(errors)
        share = len(errors) / (self.steps_taken + 1)
        move_towards(self.averaged_network.parameters(), [mean_iterate], share)
        return errors.square().mean() / 2

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Step, project, and average: all before any callback can save or validate."""
        super().optimizer_step(*args, **kwargs)
        weights = list(self.network.parameters())
        if self.projection:
            parts = self._projected(self._weights().detach()).split([w.numel() for w in weights])
            projected = (part.view(w.shape) for part, w in zip(parts, weights, strict=True))
            move_towards(weights, projected, 1)
        self.steps_taken += 1
        averaged = self.averaged_network
        move_towards(averaged.parameters(), weights, 1 / (self.steps_taken + 1))
        move_towards(averaged.buffers(), self.network.buffers(), 1)

    def _note_update(self, loss: Tensor, features: Tensor, reward: Tensor) -> None:
        self._watch.add_loss(loss, self)
        self._watch.add_rewards(reward)
        if self._watches_norms:
            norm = features.flatten(1).norm(dim=1).max()
            self._largest_norm = norm.clamp(min=self._largest_norm)
        if is_logging_update(self.trainer):
            self._warn_of_large_features()
            mean_loss, largest_reward, _ = self._watch.read(self)
            td_error = (2 * mean_loss) ** 0.5
            # Weights that run away can kill every unit, and the loss then never overflows.
            if td_error > _RUNAWAY_ERROR_PER_REWARD * max(1, largest_reward):
                fault = f"The TD error reached {td_error:.1e}"
                self._watch.stop(fault, self, self.global_step + 1)
            log_scalars(self.trainer, {"train/td_error": td_error, "train/drift": self.drift()})

    def _warn_of_large_features(self) -> None:
        norm, self._largest_norm = self._largest_norm, 0.0
        if norm > 1 + _NORM_TOLERANCE:
            self._watches_norms = False
            warn(
                f"A feature vector has norm {norm:.3g}, outside the unit ball that the learning "
                "rate and the theory assume. Pass features=lightning_rl.networks.UnitBall."
            )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self._follow_layers()  # `configure_model` runs after `setup`.
        return torch.optim.SGD(self.network.parameters(), lr=self.step_size)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.sequential and self.trainer.world_size > 1:
            raise ConfigurationError(
                "sequential=True takes one sample after another, so it runs on one device. Set it "
                "to false, which makes each batch a mini-batch, or use one device."
            )
        if stage == "fit" and self.sequential and self.trainer.precision == "16-mixed":
            raise ConfigurationError(
                "sequential=True computes its steps in float64 and has no gradient for '16-mixed' "
                "to scale. Remove the precision setting, or set sequential to false."
            )

    def on_train_end(self) -> None:
        self._warn_of_large_features()
        self._watch.require_finite(self)

    # Evaluating

    def _evaluate(self, stage: str, batch: KnownValues | Transition) -> None:
        if not isinstance(batch, KnownValues):
            batch = self.transitions(batch)
            future = bootstrap_discount(batch, self.gamma) * self(batch.next_observation)
            loss = squared_loss(self(batch.observation), batch.reward + future).mean()
            self.log(f"{stage}/loss", loss, batch_size=len(future), sync_dist=True)
            return
        learned, true, share = self(batch.observation), batch.value, batch.weight
        squared_error = (share * (learned - true).square()).sum()
        variance = (share * (true - (share * true).sum()).square()).sum()
        scalars = {f"{stage}/error": squared_error.sqrt()}
        if variance > 0:
            scalars[f"{stage}/explained_variance"] = 1 - squared_error / variance
        log_agreed(self, scalars)
        if not self.trainer.sanity_checking:
            log_value_figure(self.trainer, f"{stage}/values", true, learned)

    def predict_step(self, batch: Tensor, batch_idx: int = 0) -> dict[str, Tensor]:
        return {"values": self(require_finite_rows(observations_of(batch)))}

    # Saving and loading

    def set_spaces(self, description: Description) -> None:
        """Learn how to translate the env's observations. The datamodule calls this."""
        spaces = Spaces(description)
        if spaces.observation_shape != self.observation_shape:
            raise ConfigurationError(
                f"The data has observations shaped {spaces.observation_shape}, but the model was "
                f"built for {self.observation_shape}. Build it as NeuralTD(data.observation_shape)."
            )
        if isinstance(self.features, UnitBall) and self.steps_taken == 0:
            self.features.adapt(spaces)
        self.spaces = spaces

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.steps_taken)

    def set_extra_state(self, state: Tensor) -> None:
        self.steps_taken = int(state)
