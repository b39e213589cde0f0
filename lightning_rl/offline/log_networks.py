"""The fresh networks that an estimate fits to a log."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl._lightning.update import speed_up_adam
from lightning_rl.functional import action_value, squared_loss
from lightning_rl.networks.building import build_q_network
from lightning_rl.networks.encoders import Encoders
from lightning_rl.networks.inference import run_network
from lightning_rl.networks.q_network import tell_tree
from lightning_rl.networks.rescaling import learn_scales
from lightning_rl.offline.backups import Backups
from lightning_rl.offline.log import Log, pieces
from lightning_rl.schedules import linear
from lightning_rl.types import Array

_BATCH_SIZE, _BATCH_SIZE_FOR_PICTURES = 256, 32
LARGE_OBSERVATION_BYTES = 10_000
_STEP_SIZE = 2e-3
_UPDATES_PER_OUTER_LOOP = 8
_WIDTHS = 8, 128
_MOST_LAST_WEIGHTS = 2048


class LogNetwork(nn.Module):
    """Linear in its `features`, so that its last layer can be solved for. It counts in `unit`s."""

    def __init__(self, log: Log, outputs: int, unit: float = 1.0) -> None:
        super().__init__()
        self.unit = unit
        width = int(np.clip(_MOST_LAST_WEIGHTS // outputs, *_WIDTHS))
        encoders = partial(Encoders, hidden_sizes=(_WIDTHS[1],))
        self.body = build_q_network(
            encoders, log.spaces.network_shape, width, scale_observations=True
        )
        self.norm, self.last = nn.LayerNorm(width), nn.Linear(width, outputs)
        nn.init.zeros_(self.last.weight)
        is_large = log.spaces.observation_bytes > LARGE_OBSERVATION_BYTES
        self.batch_size = _BATCH_SIZE_FOR_PICTURES if is_large else _BATCH_SIZE
        tell_tree(self, log.spaces.tree)
        count = next(pieces(len(log), log.spaces)).stop
        sample = log.transitions(np.linspace(0, len(log) - 1, count, dtype=int))
        learn_scales(self, sample.observation, sample.reward, waits=False)

    def features(self, observations: Tensor) -> Tensor:
        return self.norm(run_network(self.body, observations, torch.float32)).relu()

    def forward(self, observations: Tensor) -> Tensor:
        return self.last(self.features(observations))


def fit_values(network: LogNetwork, backups: Backups, updates: int) -> None:
    """Fitted Q evaluation (Le et al. 2019): each outer loop regresses on targets that are fixed."""

    def lesson(drawn: Array) -> tuple[Tensor, ...]:
        before, after = backups.observations(drawn)
        columns = backups.taken, backups.reward, backups.discount, backups.chosen
        taken, reward, discount, chosen = (torch.from_numpy(each[drawn]) for each in columns)
        return (
            before,
            taken,
            reward / network.unit + discount * action_value(network(after), chosen),
        )

    def loss(q: Tensor, action: Tensor, target: Tensor) -> Tensor:
        return squared_loss(action_value(q, action), target).mean()

    _fit(network, len(backups.first), updates, lesson, loss)


def fit_habits(log: Log, updates: int) -> LogNetwork:
    """The logits of how often the log takes each action in a state."""
    network = LogNetwork(log, log.spaces.require_discrete_actions())
    _fit(network, len(log), updates, lambda drawn: log.transitions(drawn)[:2], F.cross_entropy)
    return network


def _fit(
    network: LogNetwork,
    count: int,
    updates: int,
    lesson: Callable[[Array], Any],
    loss: Callable[..., Tensor],
) -> None:
    """`lesson` gives the observations at some of `count` indices, and then what `loss` needs."""
    optimizer = torch.optim.Adam(network.parameters(), _STEP_SIZE)
    speed_up_adam(optimizer, torch.device("cpu"))
    size, outer_loops = network.batch_size, -(-updates // _UPDATES_PER_OUTER_LOOP)
    for outer_loop in range(outer_loops):
        optimizer.param_groups[0]["lr"] = linear(_STEP_SIZE, 0, outer_loop / outer_loops)
        with torch.no_grad():
            parts = lesson(torch.randint(count, (size * _UPDATES_PER_OUTER_LOOP,)).numpy())
        for observations, *truth in zip(*(part.split(size) for part in parts), strict=True):
            optimizer.zero_grad()
            loss(network(observations), *truth).backward()
            optimizer.step()
    network.requires_grad_(False)
