"""The stopping rule of Zhang et al.'s experiments."""

from fractions import Fraction
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl._lightning.metrics import announce
from lightning_rl._lightning.ranks import sum_over_ranks
from lightning_rl.callbacks._measure import online_data
from lightning_rl.errors import optional_count, require_count

_UPDATES_BETWEEN_VOTES = 50


class EpisodeLimit(Callback):
    """Stops after so many training episodes, or once their running mean score stops improving.

    Episodes are counted on each rank, and the first rank to meet the rule stops all.

    Args:
        max_episodes: Training episodes after which to stop.
        window_episodes: Episodes in the running mean.
        patience_episodes: Episodes without a new best mean after which to stop. By default never.
    """

    def __init__(
        self, max_episodes: int, *, window_episodes: int = 20, patience_episodes: int | None = None
    ) -> None:
        self.max_episodes = require_count("max_episodes", max_episodes)
        self.window_episodes = require_count("window_episodes", window_episodes)
        self.patience_episodes = optional_count("patience_episodes", patience_episodes)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._episodes_seen = self._episodes_at_best = 0
        # Exact, so that no rounding builds up to make an equal mean a better one.
        self._window_sum = self._best_sum = Fraction(0)
        if stage == "fit":
            self._data = online_data(trainer, "EpisodeLimit")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step:
            self._stop_if_met(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._stop_if_met(trainer)

    def _stop_if_met(self, trainer: Trainer) -> None:
        if trainer.world_size > 1 and trainer.global_step % _UPDATES_BETWEEN_VOTES:
            return
        scores = self._data.episode_scores
        reason = self._reason(scores) if len(scores) > self._episodes_seen else None
        if sum_over_ranks(trainer, [reason is not None])[0]:
            announce(trainer, f"\nStopping: {reason or 'another rank has met the episode limit'}.")
            trainer.should_stop = True

    def _reason(self, scores: list[float]) -> str | None:
        window, patience = self.window_episodes, self.patience_episodes
        for count in range(self._episodes_seen + 1, len(scores) + 1) if patience else ():
            leaving = scores[count - 1 - window] if count > window else 0
            self._window_sum += Fraction(scores[count - 1]) - Fraction(leaving)
            if count <= window or self._window_sum > self._best_sum:
                self._best_sum, self._episodes_at_best = self._window_sum, count
        self._episodes_seen = len(scores)
        if len(scores) >= self.max_episodes:
            return f"{len(scores)} episodes are over"
        if patience and len(scores) - self._episodes_at_best >= patience:
            return f"the mean score has not improved for {patience} episodes"
        return None
