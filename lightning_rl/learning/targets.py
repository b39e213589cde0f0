"""Targets as pure functions. Equation numbers without a name are those of Zhang et al."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_rl._utils.seams import Head
from lightning_rl.types import Transition

QFunction = Callable[[Tensor], Tensor]
TargetRule = Callable[[Transition, Tensor, QFunction, QFunction], Tensor]
"""From a batch, its discounts, and the online and the frozen network to a target a sample."""
NextPolicy = Callable[[Transition, Tensor, Tensor, QFunction], tuple[Tensor, Tensor]]
"""From a batch, its discounts, the selector's next Q-values and the frozen network's Q-function
to the reward `(B,)` and the chance of each next action `(B, A)`."""

RULES = {
    "max": ("frozen", "frozen"),
    "double": ("online", "frozen"),
    "reversed_double": ("frozen", "online"),
}
"""For each rule, the network that selects the next action and the one that evaluates it."""


def greedy_action(q: Tensor, action_mask: Tensor | None = None) -> Tensor:
    """The best legal action of each row; action 0 where none is legal."""
    if action_mask is not None:
        q = q.masked_fill(action_mask.logical_not(), -torch.inf)
    return q.argmax(dim=-1)


def action_value(q: Tensor, action: Tensor) -> Tensor:
    """Q(s, a) from the values of all actions `(B, A)` and one action a row `(B,)`."""
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def bootstrap_discount(batch: Transition, gamma: float) -> Tensor:
    """The weight of the next state's value: zero after a termination, never after a time limit."""
    discount = torch.full_like(batch.reward, gamma) if batch.discount is None else batch.discount
    return discount.masked_fill(batch.terminated, 0.0)


def td_target(
    reward: Tensor,
    discount: Tensor,
    selector_q: Tensor,
    evaluator_q: Tensor,
    action_mask: Tensor | None = None,
) -> Tensor:
    """Bootstrap from the action that `selector_q` prefers, at the value `evaluator_q` gives it.

    With the frozen network in both roles this is eq. 8.
    """
    if selector_q is evaluator_q and action_mask is None:
        return torch.addcmul(reward, discount, evaluator_q.amax(dim=-1))
    best = greedy_action(selector_q, action_mask)
    return torch.addcmul(reward, discount, action_value(evaluator_q, best))


def greedy_target(
    rule: str, batch: Transition, discount: Tensor, online: QFunction, frozen: QFunction
) -> Tensor:
    """The target of a plain Q-network: the value of one next action."""
    selector_q, evaluator_q = _next_outputs(RULES[rule], batch, online, frozen)
    return td_target(batch.reward, discount, selector_q, evaluator_q, batch.next_action_mask)


def expected_target(
    rule: str,
    batch: Transition,
    discount: Tensor,
    online: QFunction,
    frozen: QFunction,
    *,
    head: Head,
    next_policy: NextPolicy,
) -> Tensor:
    """The target of any head: its next outputs, weighed by a policy over the next actions."""
    next_outputs, selector_outputs = _next_outputs(RULES[rule][::-1], batch, online, frozen)
    next_q = head.q_values(selector_outputs)
    reward, policy = next_policy(batch, discount, next_q, lambda x: head.q_values(frozen(x)))
    return head.target(reward, discount, next_outputs, policy)


def _next_outputs(
    roles: Sequence[str], batch: Transition, online: QFunction, frozen: QFunction
) -> list[Tensor]:
    """Each network runs once. The order is part of a seeded run, as noisy networks draw in it."""
    networks = {"online": online, "frozen": frozen}
    outputs = {role: networks[role](batch.next_observation) for role in dict.fromkeys(roles)}
    return [outputs[role] for role in roles]


def max_target(batch: Transition, discount: Tensor, online: QFunction, frozen: QFunction) -> Tensor:
    """The rule `max`, which is eq. 8."""
    return greedy_target("max", batch, discount, online, frozen)


def double_target(
    batch: Transition, discount: Tensor, online: QFunction, frozen: QFunction
) -> Tensor:
    """The rule `double`, which is van Hasselt's Double DQN."""
    return greedy_target("double", batch, discount, online, frozen)


def reversed_double_target(
    batch: Transition, discount: Tensor, online: QFunction, frozen: QFunction
) -> Tensor:
    """The rule `reversed_double`, which is Double DQN as Section 5 prints it."""
    return greedy_target("reversed_double", batch, discount, online, frozen)


def greedy_next_policy(
    batch: Transition, discount: Tensor, next_q: Tensor, frozen: QFunction
) -> tuple[Tensor, Tensor]:
    """The `NextPolicy` that takes the best legal action."""
    best = greedy_action(next_q, batch.next_action_mask)
    return batch.reward, F.one_hot(best, next_q.shape[1]).to(next_q)
