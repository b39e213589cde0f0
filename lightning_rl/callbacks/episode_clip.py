"""Watching the policy in TensorBoard."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_rl._base import seams
from lightning_rl._base.clips import as_gif
from lightning_rl._lightning.internals import add_summary
from lightning_rl._lightning.metrics import current_step
from lightning_rl.callbacks._measure import online_data
from lightning_rl.errors import ConfigurationError, require_count
from lightning_rl.types import Agent


class EpisodeClip(Callback):
    """Films a greedy episode after each validation, for `val/episode` in TensorBoard's images.

    Args:
        max_env_steps: Env steps after which a clip ends.
    """

    def __init__(self, max_env_steps: int = 300) -> None:
        self.max_env_steps = require_count("max_env_steps", max_env_steps)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._data = online_data(trainer, "EpisodeClip")
        self._agent = seams.require(pl_module, Agent, "EpisodeClip", "Use a module that acts.")
        if not (_boards(trainer) or trainer.fast_dev_run):  # type: ignore[attr-defined]
            raise ConfigurationError("EpisodeClip writes to a TensorBoardLogger. Add one.")
        self._data.film(self._agent.greedy_policy, 1)  # An env that cannot render is refused now.

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or not trainer.is_global_zero:
            return
        from tensorboard.compat.proto.summary_pb2 import Summary

        gif = as_gif(self._data.film(self._agent.greedy_policy, self.max_env_steps))
        # `add_video` writes nothing under current moviepy; TensorBoard plays a GIF as an image.
        clip = Summary.Value(tag="val/episode", image=Summary.Image(encoded_image_string=gif))
        for board in _boards(trainer):
            add_summary(board, Summary(value=[clip]), current_step(trainer))


def _boards(trainer: Trainer) -> list[TensorBoardLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
