"""Our policies as TorchRL's, and TorchRL's as ours."""

import inspect
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import nn
from torchrl.collectors import BaseCollector
from torchrl.data import Composite, OneHot, TensorSpec
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from lightning_rl._torchrl import observations
from lightning_rl._utils import protocols
from lightning_rl._utils.seeds import device_chance, restore_device_chance, seed_device
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks.inference import first_weight
from lightning_rl.policies import NEEDS_MASK
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.inputs import require_finite_rows
from lightning_rl.types import Agent, Array


def as_actor(model: nn.Module, *, action_spec: TensorSpec | None = None) -> TensorDictModule:
    """The model's greedy policy, for `env.rollout` and TorchRL's collectors, batched or not.

    It reads the env's own observation, and `action_mask` if there is one, and writes `action`. It
    holds the model and no copy, so it follows the training.

    Args:
        model: A `DQN`, or any module with `gamma`, `behaviour_policy` and `greedy_policy`.
        action_spec: Says whether actions are one-hot or indices. By default it is that of the env
            whose rollout or collector calls the actor; called by hand, the actor writes indices.
    """
    protocols.require(model, Agent, "as_actor", "Pass a DQN.")
    return _GreedyActor(model, action_spec)


class _GreedyActor(TensorDictModule):  # type: ignore[misc]
    def __init__(self, model: Any, action_spec: TensorSpec | None) -> None:
        spaces = getattr(model, "spaces", None)
        keys = (
            observations.keys_of(spaces.description["observation"]) if spaces else ["observation"]
        )
        super().__init__(model, in_keys=keys, out_keys=_action_keys(spaces))
        self.action_spec = action_spec

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        model, shape = self.module, tensordict.batch_size
        spaces = getattr(model, "spaces", None) or _spaces_of_untrained(model, tensordict)
        seen = require_finite_rows(observations.encoded(tensordict, spaces))
        if (masks := observations.mask_of(tensordict)) is not None and not masks.any(axis=1).all():
            raise ConfigurationError(
                f"Row {masks.any(axis=1).argmin()} of action_mask allows no action. Leave one "
                "legal, or end the episode there."
            )
        if masks is None and getattr(model, "needs_mask", False):
            raise ConfigurationError(NEEDS_MASK)
        if masks is not None and spaces.dimensions:
            masks = np.stack([spaces.mask(row, "action_mask") for row in masks]).astype(bool)
        chosen = model.greedy_policy(seen, np.random.default_rng(0), masks)
        spec = _spec_of_calling_env() if self.action_spec is None else self.action_spec
        if dimensions := spaces.dimensions:
            leaves = spec.values(True, True) if isinstance(spec, Composite) else [spec]
            if any(isinstance(leaf, OneHot) for leaf in leaves):
                raise ConfigurationError("Build the env with categorical_action_encoding=True.")
            batches = dimensions.batches(spaces.action_rows(chosen))
            for key, batch in zip(_action_keys(spaces), batches, strict=True):
                tensordict.set(key, torch.from_numpy(batch).reshape((*shape, *batch.shape[1:])))
            return tensordict
        action = torch.as_tensor(chosen).reshape((*shape, *chosen.shape[1:]))
        count, their_count = getattr(model, "num_actions", None), getattr(spec, "n", None)
        if spec is not None and count not in (None, their_count):
            raise ConfigurationError(
                f"The model has {count} discrete actions, and the env has {spec}. Use the env that "
                "it was built for."
            )
        if isinstance(spec, OneHot) and spaces.action_start:
            raise ConfigurationError(
                f"The env's actions start at {spaces.action_start}, which one-hot actions "
                "cannot say. Build the env with categorical_action_encoding=True."
            )
        if isinstance(spec, OneHot):
            action = nn.functional.one_hot(action, spec.n).to(spec.dtype)
        else:
            action = action + spaces.action_start
            if spec is not None and spec.shape.numel() == action.numel():
                action = action.reshape(spec.shape)
        return tensordict.set("action", action)


def _action_keys(spaces: Spaces | None) -> list[Any]:
    """TorchRL gives each part of a Dict action an entry of its own."""
    parts = spaces.dimensions.parts if spaces and spaces.dimensions else ()
    if any(isinstance(key, int) for part in parts for key in part.path):
        raise ConfigurationError("TorchRL has no Tuple actions. Give the env a Dict.")
    return [part.path or "action" for part in parts] or ["action"]


def _spaces_of_untrained(model: Any, tensordict: TensorDictBase) -> Spaces:
    """A model that has met no env can take only observations that need no encoding."""
    entry = tensordict.get("observation", None)
    shape = None if entry is None else tuple(entry.shape[tensordict.ndim :])
    is_factored = isinstance(getattr(model, "num_actions", None), tuple)
    if shape is None or is_factored or shape != tuple(getattr(model, "observation_shape", shape)):
        raise ConfigurationError(
            "The model does not know this env's spaces, as it has not been fitted on it. "
            "First call model.set_spaces(lightning_rl.envs.describe_spaces(observation_space, "
            "action_space)), with the spaces of the Gymnasium env."
        )
    return Spaces.of_floats(shape)


def _spec_of_calling_env() -> Any:
    """TorchRL tells a policy nothing of the env, and a one-hot env takes any index for action 0."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if "torchrl" in frame.f_code.co_filename else None
        env = getattr(caller, "env", None) if isinstance(caller, BaseCollector) else caller
        if isinstance(env, EnvBase):
            return (
                env.full_action_spec
                if env.action_keys[1:]
                else env.full_action_spec[env.action_key]
            )
        frame = frame.f_back
    return None


def as_policy(policy: Any, spaces: Spaces, *, explores: bool) -> Any:
    """A `TensorDictModule` as a `Policy`. Anything else is returned as it is."""
    if not isinstance(policy, TensorDictModuleBase):
        return policy
    if isinstance(policy, _GreedyActor):
        return policy.module.greedy_policy
    return _TensorDictPolicy(policy, spaces, explores)


class _TensorDictPolicy:
    def __init__(self, network: nn.Module, spaces: Spaces, explores: bool) -> None:
        self.network, self._spaces = network, spaces
        self._mode = ExplorationType.RANDOM if explores else ExplorationType.DETERMINISTIC

    def __call__(
        self, seen: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        weight = first_weight(self.network)
        device = weight.device
        entries = {"observation": seen} | (
            {} if action_mask is None else {"action_mask": action_mask}
        )
        data = TensorDict({k: torch.tensor(v) for k, v in entries.items()}, len(seen), device)
        if data["observation"].is_floating_point():
            data["observation"] = data["observation"].to(weight.dtype)
        # Its chance comes from `rng`, so that acting leaves training's generators alone.
        seed, before = int(rng.integers(2**63)), device_chance(device)
        with torch.no_grad(), torch.random.fork_rng([]), set_exploration_type(self._mode):
            torch.default_generator.manual_seed(seed)
            seed_device(device, seed)
            action = self.network(data).get("action", None)
        restore_device_chance(device, before)
        if action is None:
            raise ConfigurationError(
                f"The policy {type(self.network).__name__} wrote no 'action'. Fix its out_keys."
            )
        return observations.action_indices(action, len(seen), self._spaces)
