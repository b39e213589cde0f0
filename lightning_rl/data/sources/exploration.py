"""Exploring actions: holding them, and telling which they were."""

from typing import Any

import numpy as np

from lightning_rl.steps import Steps
from lightning_rl.types import Array, Policy

_UNUSED_CHANCE = np.random.default_rng(0)


def held(policy: Policy, seed: int) -> Policy:
    """Makes the same draws at every step, so a random action stays for as long as it is legal."""

    def act(observations: Array, rng: np.random.Generator, action_mask: Any = None) -> Array:
        return policy(observations, np.random.default_rng(seed), action_mask)

    return act


def with_exploration(steps: Steps, greedy: Policy | None, masks_before: Array | None) -> Steps:
    """Compares each action with the greedy one, before any update has changed that.

    Without a `greedy` policy every action explores. An episode's first action is compared under
    the wrong mask, but no return reaches it from an earlier step.
    """
    if greedy is None:
        return steps._replace(explored=np.ones(steps.reward.shape, bool))
    masks = steps.next_action_mask
    if masks is not None:
        first = np.ones_like(masks[0]) if masks_before is None else masks_before
        masks = np.concatenate([first, *masks[:-1]])
    elif masks_before is not None:
        masks = np.ones((steps.reward.size, masks_before.shape[1]), bool)
        masks[: len(masks_before)] = masks_before
    observations = steps.observation.reshape(-1, *steps.observation.shape[2:])
    best = greedy(observations, _UNUSED_CHANCE, masks)
    return steps._replace(explored=steps.action != best.reshape(steps.action.shape))
