"""Watching the policy in TensorBoard."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_rl.clips import as_gif
from lightning_rl.errors import ConfigurationError, require_count


class EpisodeClip(Callback):
    """Films a greedy episode after each validation, for `val/episode` in TensorBoard's images.

    Args:
        max_env_steps: Env steps after which a clip ends.
    """

    def __init__(self, max_env_steps: int = 300) -> None:
        self.max_env_steps = require_count("max_env_steps", max_env_steps)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data: Any = getattr(trainer, "datamodule", None)
        if not (hasattr(data, "film") and hasattr(pl_module, "greedy_policy")):
            raise ConfigurationError(
                "EpisodeClip needs a module with a greedy_policy, and an OnlineDataModule."
            )
        if not (_boards(trainer) or trainer.fast_dev_run):  # type: ignore[attr-defined]
            raise ConfigurationError("EpisodeClip writes to a TensorBoardLogger. Add one.")
        data.film(pl_module.greedy_policy, 1)  # An env that cannot render is refused now.

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or not trainer.is_global_zero:
            return
        from tensorboard.compat.proto.summary_pb2 import Summary

        data: Any = trainer.datamodule  # type: ignore[attr-defined]
        gif = as_gif(data.film(pl_module.greedy_policy, self.max_env_steps))
        # `add_video` writes nothing under current moviepy; TensorBoard plays a GIF as an image.
        clip = Summary.Value(tag="val/episode", image=Summary.Image(encoded_image_string=gif))
        for board in _boards(trainer):
            board.experiment._get_file_writer().add_summary(Summary(value=[clip]), data.env_steps)


def _boards(trainer: Trainer) -> list[TensorBoardLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
