"""Watching the policy in TensorBoard."""

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl._lightning.internals import add_summary
from lightning_rl._lightning.metrics import current_step, tensorboards
from lightning_rl._utils import protocols
from lightning_rl._utils.clips import as_gif
from lightning_rl._utils.sizes import require_size
from lightning_rl.callbacks._measure import online_data
from lightning_rl.errors import ConfigurationError
from lightning_rl.types import Agent, Array


class EpisodeClip(Callback):
    """Films a greedy episode after each validation, for `val/episode` in TensorBoard's images.

    Args:
        max_env_steps: Env steps after which a clip ends.
    """

    def __init__(self, max_env_steps: int = 300) -> None:
        self.max_env_steps = require_size("max_env_steps", max_env_steps, "clip_steps")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (tensorboards(trainer) or trainer.fast_dev_run):  # type: ignore[attr-defined]
            raise ConfigurationError("EpisodeClip writes to a TensorBoardLogger. Add one.")
        _film(trainer, pl_module, 1)  # An env that cannot render is refused now.

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or not trainer.is_global_zero:
            return
        from tensorboard.compat.proto.summary_pb2 import Summary

        gif = as_gif(_film(trainer, pl_module, self.max_env_steps))
        # `add_video` writes nothing under current moviepy; TensorBoard plays a GIF as an image.
        clip = Summary.Value(tag="val/episode", image=Summary.Image(encoded_image_string=gif))
        for board in tensorboards(trainer):
            add_summary(board, Summary(value=[clip]), current_step(trainer))


def _film(trainer: Trainer, module: LightningModule, env_steps: int) -> list[Array]:
    agent = protocols.require(module, Agent, "EpisodeClip", "Use a module that acts.")
    return online_data(trainer, "EpisodeClip").film(agent.greedy_policy, env_steps)
