"""The learning rules as pure functions. Unnamed equation numbers are those of Zhang et al."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_rl.types import Array, Transition

__all__ = [
    "action_value",
    "bootstrap_discount",
    "categorical_loss",
    "cql_penalty",
    "double_target",
    "drift",
    "dueling",
    "greedy_action",
    "huber_loss",
    "max_target",
    "move_towards",
    "munchausen_bonus",
    "project_each_unit",
    "project_onto_ball",
    "project_onto_support",
    "q_lambda_returns",
    "quantile_loss",
    "reversed_double_target",
    "soft_policy",
    "squared_loss",
    "td_target",
    "weighted_mean",
]

QFunction = Callable[[Tensor], Tensor]
TargetRule = Callable[[Transition, Tensor, QFunction, QFunction], Tensor]
"""From a batch, its discounts, and the online and the frozen network to a target a sample."""
Loss = Callable[[Tensor, Tensor], Tensor]
"""From Q(s, a) `(B,)` and its target `(B,)` to a loss `(B,)`."""
Sizes = Sequence[int] | None
"""For factored actions, how many of a row's Q-values belong to each dimension in turn."""


# Targets


def td_target(
    reward: Tensor,
    discount: Tensor,
    selector_q: Tensor,
    evaluator_q: Tensor,
    action_mask: Tensor | None = None,
    sizes: Sizes = None,
) -> Tensor:
    """Bootstrap from the action that `selector_q` prefers, at the value `evaluator_q` gives it.

    With the frozen network in both roles this is eq. 8.
    """
    if selector_q is evaluator_q and action_mask is None and sizes is None:
        return torch.addcmul(reward, discount, evaluator_q.amax(dim=-1))
    best = greedy_action(selector_q, action_mask, sizes)
    return torch.addcmul(reward, discount, action_value(evaluator_q, best, sizes))


def greedy_action(q: Tensor, action_mask: Tensor | None = None, sizes: Sizes = None) -> Tensor:
    """The best legal action `(B,)`, or 0 where none is legal. With `sizes`, `(B, dimensions)`."""
    if action_mask is not None:
        q = q.masked_fill(action_mask.logical_not(), -torch.inf)
    if sizes is None:
        return q.argmax(dim=-1)
    return torch.cat([run.argmax(-1) for run in _by_dimension(q, sizes)], -1)


def action_value(q: Tensor, action: Tensor, sizes: Sizes = None) -> Tensor:
    """Q(s, a) from the values of all actions `(B, A, ...)` and one action a row `(B,)`.

    With `sizes` it is the mean over the dimensions i of Qᵢ(s, aᵢ) (Seyde et al. 2023).
    """
    if sizes is not None:
        runs = _by_dimension(q, sizes)
        pairs = zip(runs, action.split([run.shape[-2] for run in runs], -1), strict=True)
        return torch.cat([action_value(run, taken) for run, taken in pairs], -1).mean(-1)
    if q.ndim > action.ndim + 1:
        return q.take_along_dim(action[:, None, None], 1)[:, 0]
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def multi_hot(action: Tensor, sizes: Sequence[int]) -> Tensor:
    """The one-hot codes of an action's dimensions, side by side."""
    return torch.cat([*map(F.one_hot, action.unbind(-1), sizes)], -1)


def _by_dimension(q: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """`(B, dimensions, size)` for each run of dimensions of one size."""
    runs = [(len(list(run)), size) for size, run in groupby(sizes)]
    pieces = q.split([count * size for count, size in runs], -1)
    return [piece.unflatten(-1, run) for piece, run in zip(pieces, runs, strict=True)]


def bootstrap_discount(batch: Transition, gamma: float) -> Tensor:
    """The weight of the next state's value: zero after a termination, never after a time limit."""
    discount = torch.full_like(batch.reward, gamma) if batch.discount is None else batch.discount
    return discount.masked_fill(batch.terminated, 0.0)


def max_target(batch: Transition, discount: Tensor, online: QFunction, frozen: QFunction) -> Tensor:
    """The rule `max`, which is eq. 8, in the form that a `target_rule` of your own takes."""
    q = frozen(batch.next_observation)
    return td_target(batch.reward, discount, q, q, batch.next_action_mask)


def double_target(
    batch: Transition, discount: Tensor, online: QFunction, frozen: QFunction
) -> Tensor:
    """The rule `double`, which is van Hasselt's Double DQN."""
    selector, evaluator = online(batch.next_observation), frozen(batch.next_observation)
    return td_target(batch.reward, discount, selector, evaluator, batch.next_action_mask)


def reversed_double_target(
    batch: Transition, discount: Tensor, online: QFunction, frozen: QFunction
) -> Tensor:
    """The rule `reversed_double`, which is Double DQN as Section 5 prints it."""
    return double_target(batch, discount, frozen, online)


def munchausen_bonus(q: Tensor, action: Tensor, temperature: float, floor: float) -> Tensor:
    """τ·ln π(a|s) of the softmax, no lower than `floor` (Vieillard et al. 2020, eq. 2)."""
    return (temperature * action_value((q / temperature).log_softmax(-1), action)).clamp(min=floor)


def soft_policy(q: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The softmax policy `(B, A)`, and τ times its entropy `(B,)`."""
    log_policy = (q / temperature).log_softmax(-1)
    policy = log_policy.exp()
    return policy, -temperature * (policy * log_policy).sum(-1)


def project_onto_support(atoms: Tensor, mass: Tensor, support: Tensor) -> Tensor:
    """Share the mass of each atom `(B, J)` between its neighbours in an even `support` `(K,)`.

    This is eq. 7 of Bellemare et al. 2017. The upper neighbour is the next point and not the
    ceiling, so an atom that falls exactly on a point keeps its mass.
    """
    last = len(support) - 1
    place = ((atoms - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    lower = place.nan_to_num().floor().clamp(max=last - 1)
    upper_mass, index = mass * (place - lower), lower.long()
    projected = mass.new_zeros(len(mass), last + 1).scatter_add(1, index, mass - upper_mass)
    return projected.scatter_add(1, index + 1, upper_mass)


def n_step_return(rewards: Array, ended: Array, gamma: float) -> tuple[Array, Array]:
    """The discounted sum of each column of `rewards` `(n, B)`, and the number of its terms.

    A sum stops with the first step that `ended` an episode (Sutton and Barto 2018, eq. 7.1).
    """
    counts = np.ones(rewards.shape, bool)
    np.logical_and.accumulate(~ended[:-1], out=counts[1:])
    # Not a matrix product: BLAS would make the sum's last bit depend on the batch.
    terms = np.where(counts, rewards, 0) * gamma ** np.arange(float(len(rewards)))[:, None]
    return terms.sum(axis=0).astype(np.float32), counts.sum(axis=0)


def q_lambda_returns(
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lambda_: float,
) -> Tensor:
    """Peng's Q(λ) along the first dimension (Gallici et al. 2025).

    Gₜ = rₜ + γ·[λ·Gₜ₊₁ + (1 − λ)·vₜ], where `next_value` vₜ is max Q of what step t led to. The
    last step and a truncated one take vₜ alone, and a terminated one takes nothing.
    """
    follows = (~(terminated | truncated)).to(next_value.dtype) * lambda_
    follows[-1] = 0
    own = reward + gamma * (1 - follows) * next_value.masked_fill(terminated, 0)
    returns = [own[-1]]
    for step in reversed(range(len(own) - 1)):
        returns.append(own[step].addcmul(follows[step], returns[-1], value=gamma))
    return torch.stack(returns[::-1])


def dueling(value: Tensor, advantage: Tensor) -> Tensor:
    """Q = V + A − mean A (Wang et al. 2016, eq. 9). Dimension 1 counts the actions."""
    return advantage + (value - advantage.mean(dim=1, keepdim=True))


def with_state_value(outputs: Tensor, num_actions: int) -> Tensor:
    """Read `outputs` as a state value and then an advantage for each action, K numbers each."""
    parts = outputs.unflatten(1, (1 + num_actions, -1)).split_with_sizes([1, num_actions], dim=1)
    return dueling(*parts).flatten(1)


# Losses, one for each sample


def squared_loss(value: Tensor, target: Tensor) -> Tensor:
    """½·(value − target)² for each sample. With the ½, the gradient of its mean is eq. 7."""
    return 0.5 * F.mse_loss(value, target, reduction="none")


def huber_loss(value: Tensor, target: Tensor) -> Tensor:
    """`squared_loss` for errors up to 1, and linear beyond."""
    return F.huber_loss(value, target, reduction="none")


def categorical_loss(logits: Tensor, target: Tensor) -> Tensor:
    """The Kullback-Leibler divergence of each row's softmax from the `target` probabilities."""
    return F.kl_div(logits.log_softmax(-1), target, reduction="none").sum(-1)


def quantile_loss(
    quantiles: Tensor, samples: Tensor, kappa: float, fractions: Tensor | None = None
) -> Tensor:
    """Quantile regression of `(B, K)` on `(B, J)` (Dabney et al. 2018, eq. 10), per sample.

    Errors below `kappa` count by their square; at 0 the loss is exactly that of quantiles.
    `fractions` `(B, K)` say which quantiles they are. By default those are evenly spaced.
    """
    if fractions is None:
        count = quantiles.shape[1]
        places = torch.arange(count, device=quantiles.device, dtype=quantiles.dtype)
        fractions = (places + 0.5) / count
    guess, truth = torch.broadcast_tensors(quantiles[:, :, None], samples[:, None, :])
    distance = F.smooth_l1_loss(guess, truth, reduction="none", beta=kappa)
    weight = torch.where(truth < guess, 1 - fractions[..., None], fractions[..., None])
    return (weight * distance).mean(2).sum(1)


def cql_penalty(q: Tensor, action: Tensor, action_mask: Tensor | None = None) -> Tensor:
    """ln Σ exp Q(s, ·) − Q(s, a), over the legal actions (Kumar et al. 2020, eq. 4)."""
    legal = q if action_mask is None else q.masked_fill(action_mask.logical_not(), -torch.inf)
    return legal.logsumexp(-1) - action_value(q, action)


def weighted_mean(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses.mean() if weight is None else (weight * losses).mean()


# Rules that act on the weights themselves


@torch.no_grad()
def move_towards(followers: Iterable[Tensor], leaders: Iterable[Tensor], weight: float) -> None:
    """Move each follower a share `weight` of the way to its leader, in place.

    Weight 1 is a hard copy, τ a Polyak update, and 1/(t + 2) a running mean of iterates.
    """
    for follower, leader in zip(followers, leaders, strict=True):
        if weight == 1 or not follower.is_floating_point():
            follower.copy_(leader)
        else:
            follower.lerp_(leader, weight)


def project_onto_ball(displacement: Tensor, radius: float) -> Tensor:
    """Cai et al.'s projection: W − W(0) is shrunk as a whole to Frobenius norm `radius`."""
    return displacement * (radius / displacement.norm()).clamp(max=1)


def project_each_unit(displacement: Tensor, radius: float) -> Tensor:
    """The max-norm projection: each of the m rows of W − W(0) is shrunk to norm `radius` / √m."""
    reach = radius / math.sqrt(len(displacement))
    return displacement * (reach / displacement.norm(dim=1, keepdim=True)).clamp(max=1)


def drift(displacement: Tensor) -> Tensor:
    """√m times the longest row of W − W(0): what Theorem 4 of Cayci et al. bounds by λ."""
    longest: Tensor = displacement.norm(dim=1).max()
    return math.sqrt(len(displacement)) * longest
