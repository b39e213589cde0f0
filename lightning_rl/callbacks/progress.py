"""A progress bar that counts env steps."""

import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from lightning_rl.types import EnvStepClock

_SHOWN = ("train/return", "val/return", "val/error")
_SECONDS_BETWEEN_LINES_IN_A_FILE = 30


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
        self._clock: EnvStepClock = trainer.datamodule  # type: ignore[attr-defined]
        if self._enabled and hasattr(self._clock, "env_steps"):
            self._bar = tqdm(
                total=self._clock.total_env_steps,
                initial=self._clock.env_steps,
                unit=" env steps",
                file=sys.stdout,
                dynamic_ncols=True,
                mininterval=0.2 if sys.stdout.isatty() else _SECONDS_BETWEEN_LINES_IN_A_FILE,
                miniters=1,
                smoothing=0.05,
            )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._bar is not None and self._bar.update(self._clock.env_steps - self._bar.n):
            self._show_scores(trainer)

    def _show_scores(self, trainer: Trainer) -> None:
        if self._bar is not None:
            metrics = trainer.callback_metrics
            scores = {name: f"{metrics[name]:.4g}" for name in _SHOWN if name in metrics}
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
