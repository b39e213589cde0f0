"""A progress bar that counts env steps."""

import sys
from typing import Any, Protocol

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from lightning_rl._lightning.metrics import SHOWN, clock_unit, datamodule_of
from lightning_rl._utils import protocols

_SECONDS_BETWEEN_LINES_IN_A_FILE = 30


class HasBudget(Protocol):
    env_steps: int
    total_env_steps: int


class EnvStepProgressBar(ProgressBar):
    """Shows env steps out of the budget, the time left and the latest scores."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm[Any] | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._enabled and protocols.fits(clock := datamodule_of(trainer), HasBudget):
            self._clock, unit = clock, clock_unit(trainer).replace("_", " ")
            self._bar = progress_bar(clock.env_steps, clock.total_env_steps, unit)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._bar is not None and self._bar.update(self._clock.env_steps - self._bar.n):
            self._show_scores(trainer)

    def _show_scores(self, trainer: Trainer) -> None:
        if self._bar is not None:
            metrics = trainer.callback_metrics
            scores = {name: f"{metrics[name]:.4g}" for name in SHOWN if name in metrics}
            self._bar.set_postfix(scores, refresh=False)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._show_scores(trainer)
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self.on_train_end(trainer)

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), **kwargs)


def progress_bar(done: int, total: int, unit: str) -> Any:
    interval = 0.2 if sys.stdout.isatty() else _SECONDS_BETWEEN_LINES_IN_A_FILE
    look = {"dynamic_ncols": True, "mininterval": interval, "miniters": 1, "smoothing": 0.05}
    return tqdm(initial=done, total=total, unit=f" {unit}", file=sys.stdout, **look)
