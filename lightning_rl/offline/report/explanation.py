"""What a policy does in a log's states, in terms of the log's columns."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from lightning_rl.offline.env_terms import terms_of
from lightning_rl.offline.log import Log, pieces
from lightning_rl.spaces.table_terms import TableTerms
from lightning_rl.types import Array, Policy

_MOST_STATES, _MOST_NUMBERS = 2000, 500_000
_MOST_INPUTS = 2000
_MOST_DRIVERS, _LEAST_SHARE = 12, 0.01
_DEPTH = 3


class Rule(NamedTuple):
    """A node of a decision tree: its condition, and an action or else further rules."""

    condition: str
    action: Any
    rules: list["Rule"]


class Explanation(NamedTuple):
    mix: Array
    """The share of the states in which the policy takes each action."""
    drivers: list[tuple[str, float]]
    """Columns, with the share of the decisions that change when each is shuffled."""
    tree: Rule | None = None
    agreement: float = math.nan
    """Of the tree with the policy, in states that the tree was not fitted to."""


def explain(policy: Policy, log: Log) -> Explanation:
    spaces, rng, actions = log.spaces, np.random.default_rng(0), len(log.labels)
    most = min(_MOST_STATES, _MOST_NUMBERS // actions, next(pieces(len(log), spaces)).stop)
    rows = rng.choice(len(log), most, replace=False)
    seen, masks = log.transitions(rows).observation.numpy(), log.masks(rows, is_after=False)
    chosen = policy(seen, rng, masks)
    mix = np.bincount(chosen, minlength=actions) / len(rows)
    if len(rows) < 4 or (not spaces.table and seen[0].size > _MOST_INPUTS):
        return Explanation(mix, [])
    terms, flat, shares = terms_of(spaces), spaces.to_flat(seen), {}
    for name, place in terms.places.items():
        shuffled = flat.copy()
        shuffled[:, place] = rng.permutation(flat[:, place])
        shares[name] = float(np.mean(policy(spaces.from_flat(shuffled), rng, masks) != chosen))
    ranked = sorted(shares.items(), key=lambda pair: -pair[1])[:_MOST_DRIVERS]
    cut = len(rows) * 3 // 4
    tree = DecisionTreeClassifier(max_depth=_DEPTH, min_impurity_decrease=0.005, random_state=0)
    tree.fit(flat[:cut], chosen[:cut])
    return Explanation(
        mix,
        [pair for pair in ranked if pair[1] >= _LEAST_SHARE],
        _rule(tree, 0, "", list(_inputs(terms)), log.labels),
        tree.score(flat[cut:], chosen[cut:]),
    )


def _inputs(terms: TableTerms) -> Iterator[tuple[str, Any]]:
    """Each number of a flat row: its column, and the value that it flags or else `None`."""
    for name, labels in terms.columns.items():
        facts = terms.numbers[name] or {"codes": [], "has_blanks": False}
        flags = [*(f"{code:g}" for code in facts["codes"]), *["blank"] * facts["has_blanks"]]
        yield from ((name, value) for value in (labels.labels if labels else [None, *flags]))


def _rule(tree: Any, node: int, condition: str, inputs: list[Any], labels: list[Any]) -> Rule:
    nodes = tree.tree_
    action = labels[tree.classes_[nodes.value[node].argmax()]]
    if nodes.children_left[node] < 0:
        return Rule(condition, action, [])
    (name, value), limit = inputs[nodes.feature[node]], f"{nodes.threshold[node]:,.5g}"
    tests = (f"≤ {limit}", f"> {limit}") if value is None else (f"is not {value}", f"is {value}")
    sides = zip((nodes.children_left[node], nodes.children_right[node]), tests, strict=True)
    rules = [_rule(tree, side, f"{name} {test}", inputs, labels) for side, test in sides]
    is_needless = all(not each.rules and each.action == action for each in rules)
    return Rule(condition, action, [] if is_needless else rules)
