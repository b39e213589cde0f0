"""PQN's rule: Q(λ) targets for a rollout, and the loss of its mini-batches."""

import torch
from torch import Tensor, nn

from lightning_rl._utils.seams import Update
from lightning_rl.learning.losses import squared_loss
from lightning_rl.learning.targets import action_value
from lightning_rl.networks.inference import evaluating, first_weight, run_network
from lightning_rl.networks.recurrent import Recurrent
from lightning_rl.networks.scales import ScaledValues
from lightning_rl.types import Rollout, Targets

_BYTES_PER_CALL = 4_000_000


def next_values(network: nn.Module, rollout: Rollout) -> Tensor:
    """The greatest legal Q-value of what each step led to, which may be a final observation."""
    with evaluating(network):
        q = _next_q(network, rollout)
    if rollout.next_action_mask is not None:
        q = q.masked_fill(~rollout.next_action_mask, -torch.inf)
    return q.amax(-1)


def _next_q(network: nn.Module, rollout: Rollout) -> Tensor:
    dtype, seen = first_weight(network).dtype, rollout.next_observation.flatten(0, 1)
    rows = max(1, _BYTES_PER_CALL // seen[0].nbytes)
    if isinstance(network, Recurrent):
        assert rollout.memory is not None
        before = rollout.observation.flatten(0, 1), rollout.memory.flatten(0, 1).to(dtype)
        parts = zip(
            *(c.split(rows) for c in (*before, rollout.action.flatten(), seen)), strict=True
        )
        q = [
            network(after, network.memory_after(network(observation, memory)[1], action))[0]
            for observation, memory, action, after in parts
        ]
    else:
        q = [run_network(network, part, dtype) for part in seen.split(rows)]
    return torch.cat(q).unflatten(0, rollout.action.shape)


def regress(network: nn.Module, batch: Targets, dtype: torch.dtype) -> Update:
    """Half the squared error, in the network's unit of reward."""
    if isinstance(network, Recurrent):
        assert batch.memory is not None
        outputs = network.unroll(batch.observation, batch.memory.to(dtype))[0].flatten(0, 1)
        last: nn.Module = network.head
    else:
        outputs, last = run_network(network, batch.observation, dtype), network
    q, target = action_value(outputs, batch.action.flatten()), batch.target.flatten()
    unit = last.scale.spread if isinstance(last, ScaledValues) else 1
    return Update(squared_loss(q / unit, target / unit).mean(), q, None)
