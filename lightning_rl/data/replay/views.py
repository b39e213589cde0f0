"""Views: from the storage and some indices to a batch."""

from typing import TYPE_CHECKING, NamedTuple

from lightning_rl.types import Array, Transition

if TYPE_CHECKING:
    from lightning_rl.data.replay.storage import StepStorage


class Window(NamedTuple):
    """Up to n consecutive steps of one episode, for each sample. Steps are named by place."""

    first: Array
    last: Array
    length: Array
    reward: Array
    discount: Array


def n_step_transitions(storage: "StepStorage", index: Array) -> Transition:
    """The default `View`."""
    return transitions(storage, storage.window(storage.places(index), storage.n_step), index)


def transitions(storage: "StepStorage", window: Window, index: Array) -> Transition:
    columns, tensor, first, last = storage.columns, storage.as_tensor, window.first, window.last
    terminated, masks = columns["terminated"][last], columns.get("next_action_mask")
    observation, next_observation = storage.observations(first, last)
    return Transition(
        observation,
        tensor(columns["action"][first]),
        tensor(window.reward),
        next_observation,
        tensor(terminated),
        tensor(window.discount * ~terminated),
        None if masks is None else tensor(masks[last]),
        index=tensor(index),
    )
