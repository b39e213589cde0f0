"""The public path of the pure tensor functions in `learning`."""

# ruff: noqa: F401

from lightning_rl.distributions import project_onto_support
from lightning_rl.learning.losses import (
    categorical_loss,
    huber_loss,
    quantile_loss,
    squared_loss,
    weighted_mean,
)
from lightning_rl.learning.munchausen import munchausen_bonus, soft_policy
from lightning_rl.learning.penalties import cql_penalty
from lightning_rl.learning.returns import q_lambda_returns
from lightning_rl.learning.targets import (
    action_value,
    bootstrap_discount,
    double_target,
    greedy_action,
    max_target,
    reversed_double_target,
    td_target,
)
from lightning_rl.learning.weights import drift, move_towards, project_each_unit, project_onto_ball
from lightning_rl.networks.heads import dueling

__all__ = [name for name in dir() if not name.startswith("_")]
