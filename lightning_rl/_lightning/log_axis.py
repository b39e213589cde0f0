"""Env steps as the x-axis of every logger. Lightning has no setting for its default step."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer

_LIGHTNINGS_OWN = ("lightning.pytorch.trainer.", "lightning.pytorch.callbacks.")


def log_against_env_steps(trainer: Trainer) -> None:
    restore_loggers(trainer)
    for logger in trainer.loggers:
        logger.log_metrics = _AgainstEnvSteps(logger.log_metrics, trainer)  # type: ignore[method-assign]


def restore_loggers(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(patch := vars(logger).get("log_metrics"), _AgainstEnvSteps):
            logger.log_metrics = patch.log_metrics  # type: ignore[method-assign]


class _AgainstEnvSteps:
    """A logger's `log_metrics` that takes the env steps, unless the user has chosen a step."""

    def __init__(self, log_metrics: Callable[..., None], trainer: Any) -> None:
        self.log_metrics, self._trainer = log_metrics, trainer

    def __call__(self, metrics: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        # Lightning and its callbacks fill in a count of their own, so only the caller tells.
        is_lightning = sys._getframe(1).f_globals.get("__name__", "").startswith(_LIGHTNINGS_OWN)
        if is_lightning and self._trainer.logged_metrics.get("step") != step:
            metrics, step = {name: v for name, v in metrics.items() if name != "epoch"}, None
        step = self._trainer.datamodule.env_steps if step is None else step
        self.log_metrics(metrics, step, **options)
