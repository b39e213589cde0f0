"""Logging against env steps, and sparsely: `LightningModule.log` costs as much as an update."""

import re
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

SHOWN = ("train/return", "val/return", "val/error", "val/estimate")
"""The scores that a progress bar shows."""


def is_logging_update(trainer: Trainer) -> bool:
    """Whether the update under way is one to log: every `log_every_n_steps`-th, and the last."""
    period = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return trainer.should_stop or (period > 0 and (trainer.global_step + 1) % period == 0)


def log_scalars(trainer: Trainer, scalars: Mapping[str, float]) -> None:
    """Write to every logger, and show the values to callbacks such as `EarlyStopping`."""
    tensors = {name: torch.tensor(float(value)) for name, value in scalars.items()}
    trainer.callback_metrics.update(tensors)
    trainer.logged_metrics.update(tensors)
    for logger in trainer.loggers:
        logger.log_metrics(dict(scalars), step=current_step(trainer))
        logger.save()


def datamodule_of(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)


def clock_unit(trainer: Trainer) -> str:
    """What `current_step` counts."""
    return getattr(datamodule_of(trainer), "clock_unit", "env_steps")


def current_step(trainer: Trainer) -> int:
    """The env steps so far, or the updates where the data counts none."""
    return getattr(datamodule_of(trainer), "env_steps", trainer.global_step)


def tensorboards(trainer: Trainer) -> list[TensorBoardLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]


def show_beside_hyperparameters(trainer: Trainer, stage: str) -> None:
    """TensorBoard's HParams table shows the latest `hp_metric`, which Lightning starts at −1."""
    logged = trainer.callback_metrics
    scores = (logged.get(f"{stage}/{name}") for name in ("return", "error", "estimate"))
    if (score := next((each for each in scores if each is not None), None)) is not None:
        for board in tensorboards(trainer):
            board.log_metrics({"hp_metric": float(score)}, step=current_step(trainer))
            board.experiment.flush()  # Whoever watches the run sees each score at once.


def announce(trainer: Trainer, text: str) -> None:
    """Tell the user something, once for all ranks."""
    if trainer.is_global_zero:
        print(text, flush=True)


def log_agreed(module: LightningModule, scalars: Mapping[str, Any]) -> None:
    """`log` of values that are equal on all ranks already, and so need no exchange."""
    if module.trainer.world_size > 1:
        for name in scalars:
            advice = re.escape(f"It is recommended to use `self.log({name!r}")
            warnings.filterwarnings("ignore", message=advice)
    for name, value in scalars.items():
        module.log(name, value, batch_size=1, prog_bar=name in SHOWN)


def log_value_figure(trainer: Trainer, tag: str, true: torch.Tensor, learned: torch.Tensor) -> None:
    """Learned against true values. A perfect fit lies on the diagonal."""
    boards = tensorboards(trainer)
    if not (boards and trainer.is_global_zero):
        return
    from matplotlib.figure import Figure  # Not at the top: acting must not need matplotlib.

    figure = Figure(figsize=(4, 4), layout="constrained")
    axes = figure.subplots()
    axes.axline((float(true.mean()),) * 2, slope=1, color="0.6", linewidth=1)
    axes.plot(true.cpu(), learned.cpu(), ".", markersize=8 if len(true) < 100 else 2)
    axes.set(xlabel="true value", ylabel="learned value")
    for board in boards:
        board.experiment.add_figure(tag, figure, current_step(trainer), close=False)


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
