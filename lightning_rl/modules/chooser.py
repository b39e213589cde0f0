"""From an env's observations to its own actions, by way of Q-values."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl._torchrl.layout import observations_of
from lightning_rl._utils.sizes import require_size
from lightning_rl.errors import ConfigurationError
from lightning_rl.modules.base import ValueModule
from lightning_rl.modules.recipes import Recipe
from lightning_rl.networks.factors import Factors
from lightning_rl.networks.inference import first_weight, run_network
from lightning_rl.networks.numpy_route import preferences
from lightning_rl.policies import NEEDS_MASK, Uniform
from lightning_rl.spaces import Description, Spaces
from lightning_rl.spaces.actions import BINS, FEW_DIMENSIONS, Dimensions
from lightning_rl.spaces.inputs import require_finite_rows
from lightning_rl.types import Array, NumActions


class Chooser(ValueModule):
    """What a trained `DQN` or `PQN` can do."""

    greedy_policy: Any
    behaviour_policy: Any
    _grid: Tensor

    def __init__(self, observation_shape: Any, num_actions: Any, if_diverged: str) -> None:
        super().__init__(observation_shape, if_diverged)
        count = partial(require_size, "num_actions", limit="discrete_values")
        self.sizes = tuple(map(count, num_actions)) if np.ndim(num_actions) else None
        """For factored actions, the number of values in each dimension."""
        self.num_outputs = count(sum(self.sizes) if self.sizes is not None else num_actions)
        self.num_actions: NumActions = self.sizes or self.num_outputs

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

    # Factored actions

    @property
    def recipe(self) -> Recipe:
        has_many = len(self.sizes or ()) > FEW_DIMENSIONS
        return self._recipes["many_dimensions" if has_many else self._kind]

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
        rows = np.vstack([factors.grid, np.subtract(factors.sizes, 1)])
        grid = torch.tensor(rows, dtype=torch.float32, device=first_weight(self.network).device)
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
