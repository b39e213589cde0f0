"""The Q-network for a log: a member for each fold, which that fold can judge as it never saw it."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl.networks.encoders import MLP
from lightning_rl.networks.q_network import Observations, QNetwork, Shape

PARTS = ("propensities", "logged", "best")
"""What a member learns: how often the log takes each action, the Q-values of the log's own policy,
and those of the best policy among the actions that the log has tried."""
CANDIDATES = ("usual", "constant", "one_step", "many_steps")
"""A member's policy takes the log's most usual action, one action throughout, or the best by the
`logged` or by the `best` Q-values."""
_ALL = slice(None)
_TRIED, _TRIED_OF_MOST_USUAL = 0.02, 0.25
# Under Adam, these set how fast an action's mean effect and its dependence on the state are learnt.
_CONSTANT_PACE, _STATE_PACES = 10.0, {"propensities": 1.5, "logged": 0.3, "best": 0.3}
_MOST_PIXELS = 16


class Stack(nn.Module):
    """Dense networks of one form, run as one. Each gives a state's value and each action's."""

    def __init__(self, networks: Sequence[nn.Module], state_pace: float) -> None:
        super().__init__()
        self._state_pace = state_pace
        layers = [[m for m in each.modules() if isinstance(m, nn.Linear)] for each in networks]
        by_depth = list(zip(*layers, strict=True))
        self.weights = nn.ParameterList(torch.stack([m.weight.T for m in ms]) for ms in by_depth)
        self.biases = nn.ParameterList(torch.stack([m.bias[None] for m in ms]) for ms in by_depth)
        nn.init.zeros_(self.weights[-1])
        nn.init.zeros_(self.biases[-1])
        self._normalises = any(isinstance(m, nn.LayerNorm) for m in networks[0].modules())

    def forward(self, x: Tensor, members: slice = _ALL) -> tuple[Tensor, Tensor, Tensor]:
        """From `(members, B, inputs)` to a value, the actions' outputs, and the last features."""
        *hidden, (last, constants) = zip(self.weights, self.biases, strict=True)
        for weight, bias in hidden:
            x = torch.baddbmm(bias[members], x, weight[members])
            x = (F.layer_norm(x, x.shape[-1:]) if self._normalises else x).relu()
        outputs, constants = (x @ last[members]).to(last.dtype), constants[members]
        of_actions = _CONSTANT_PACE * constants[..., 1:] + self._state_pace * outputs[..., 1:]
        return outputs[..., :1] + constants[..., :1], of_actions, x


class Opinion(NamedTuple):
    """What members make of some states. Values are in the log's units."""

    propensities: Tensor
    logged_value: Tensor
    logged_q: Tensor
    best_q: Tensor
    features: Tensor


class Folds(QNetwork):
    """Its Q-values are the mean of its members', with the actions that the log seldom took last.

    `body` learns, and `kept` has the weights at which the held-out loss was lowest. It acts by
    those. `dense` builds one dense network from its numbers of inputs and outputs.
    """

    body: nn.ModuleDict

    def __init__(
        self,
        dense: Callable[[int, int], nn.Module],
        shape: Shape,
        num_actions: int,
        count: int,
        *,
        scale_observations: bool = True,
    ) -> None:
        shapes = shape.values() if isinstance(shape, dict) else [shape]
        inputs = sum(_thinned(torch.zeros(1, *each)).numel() for each in shapes)
        stacks = {
            p: Stack([dense(inputs, num_actions + 1) for _ in range(count)], _STATE_PACES[p])
            for p in PARTS
        }
        body = nn.ModuleDict(stacks)
        super().__init__(body, shape, num_actions, scale_observations=scale_observations)
        self.count, self.kept = count, copy.deepcopy(body).requires_grad_(False)
        self.center, self.unit = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(1.0))
        self.has_units = nn.Buffer(torch.tensor(False))
        self.kept_at = nn.Buffer(torch.zeros(len(PARTS), dtype=torch.long))
        """The last update at which each part clearly improved."""
        self.choice = nn.Buffer(torch.full((count,), CANDIDATES.index("one_step")))
        self.effects = nn.Buffer(torch.zeros(count, 1, num_actions))
        """Each action's mean advantage, for the `constant` candidate."""
        self.learning: Sequence[str] = PARTS
        self.correction: MLP | None = None
        self.looks_ahead = True
        """False where nothing follows any decision."""

    def inputs(self, observations: Observations) -> Tensor:
        leaves = self.leaves(observations)
        if self.observation_scales:
            leaves = [scale(x) for scale, x in zip(self.observation_scales, leaves, strict=True)]
        return torch.cat([_thinned(leaf.to(self.unit.dtype)).flatten(1) for leaf in leaves], 1)

    @torch.no_grad()
    def start_from(self, frequencies: Tensor) -> None:
        """Take these for the log's action probabilities in every state."""
        for weights in self.body, self.kept:
            constants = [*weights["propensities"].parameters()][-1]
            constants[..., 1:] = frequencies.log().to(constants) / _CONSTANT_PACE

    def propensities(self, x: Tensor, members: slice = _ALL) -> Tensor:
        return self.kept["propensities"](x, members)[1].softmax(-1)

    def opinion(self, observations: Observations, members: slice = _ALL) -> Opinion:
        x = self.inputs(observations).expand(len(range(self.count)[members]), -1, -1)
        propensities = self.propensities(x, members)
        logged, best = (self.kept[part](x, members) for part in PARTS[1:])
        values = logged[0], q_of(logged, propensities), q_of(best, propensities)
        value, logged_q, best_q = (self.center + self.unit * each for each in values)
        return Opinion(propensities, value, logged_q, best_q, best[2])

    def candidates(self, opinion: Opinion, members: slice = _ALL) -> tuple[Tensor, ...]:
        """Q-values whose greedy policy is each of `CANDIDATES`."""
        propensities, value, logged_q, best_q, _ = opinion
        # On the scale of the other candidates' advantages, so that members have an equal say.
        spread = logged_q.amax(-1, True) - logged_q.amin(-1, True) + 1e-3 * self.unit
        usual = value + spread * (propensities / propensities.amax(-1, True) - 1)
        return usual, value + self.effects[members], logged_q, best_q

    def forward(self, observations: Observations, members: slice = _ALL) -> Tensor:  # type: ignore[override]
        opinion = self.opinion(observations, members)
        q, *others = self.candidates(opinion, members)
        for index, other in enumerate(others, 1):
            q = torch.where(self.choice[members, None, None] == index, other, q)
        q = untried_last(q.mean(0), opinion.propensities.mean(0), self.unit)
        if self.correction is None:
            return q
        return q + self.unit * self.correction(self.inputs(observations))

    def add_correction(self) -> None:
        """To go on learning in an env, where it adds a network that starts at 0 to its members."""
        inputs = self.body["best"].weights[0].shape[1]  # type: ignore[index]
        self.requires_grad_(False)
        self.correction = MLP((inputs,), self.num_actions).to(self.unit)
        for weight in self.correction.layers[-1].parameters():
            nn.init.zeros_(weight)


class Member(nn.Module):
    """The Q-network of one member alone."""

    takes_uint8 = True

    def __init__(self, folds: Folds, index: int) -> None:
        super().__init__()
        self.folds, self._members = folds, slice(index, index + 1)

    def forward(self, observations: Observations) -> Tensor:
        return self.folds(observations, self._members)


def q_of(outputs: Sequence[Tensor], propensities: Tensor) -> Tensor:
    """The state's value is that of the log's mix of actions, so that whatever sways both the log's
    choice and the reward is not taken for an action's effect (Robinson 1988)."""
    value, effects, _ = outputs
    return value + effects - (propensities * effects).sum(-1, keepdim=True)


def is_tried(propensities: Tensor) -> Tensor:
    return propensities >= (_TRIED_OF_MOST_USUAL * propensities.amax(-1, True)).clamp(max=_TRIED)


def untried_last(q: Tensor, propensities: Tensor, gap: Tensor | float) -> Tensor:
    """Lower the actions that the log seldom took to below all others, in their own order."""
    spread = q.amax(-1, True) - q.amin(-1, True)
    return torch.where(is_tried(propensities), q, q - spread - gap)


def _thinned(leaf: Tensor) -> Tensor:
    """A dense layer cannot take every pixel of a screen."""
    if leaf.ndim < 3 or math.prod(leaf.shape[-2:]) <= 4 * _MOST_PIXELS**2:
        return leaf
    return F.adaptive_avg_pool2d(leaf[:, None].flatten(1, -3), _MOST_PIXELS)
