"""`best.ckpt` to use, and `last.ckpt` to resume from."""

import math
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_rl._lightning.metrics import announce, clock_unit, datamodule_of
from lightning_rl._lightning.resuming import FoundByName
from lightning_rl._utils import files
from lightning_rl.checkpoints import storing
from lightning_rl.checkpoints.resumable import ResumableRun
from lightning_rl.checkpoints.run_files import BEST, LAST, RunFiles
from lightning_rl.checkpoints.stopping import Stopper
from lightning_rl.errors import (
    CheckpointError,
    optional_count,
    require_choice,
    require_positive,
    suggestion,
)


class RunCheckpoints(FoundByName):
    """Keeps the best weights and a state that resumes exactly, and saves whatever ends the run.

    `last.ckpt` names a folder of side files, one a rank, with the replay, envs and random streams.
    Only one process at a time can run in a folder.

    Args:
        folder: Where the files go. By default the trainer's `log_dir`.
        every_n_seconds: Seconds between two writes of `last.ckpt`.
        every_n_updates: If given, `last.ckpt` is also written after each so many updates.
        monitor: The validation metric that picks `best.ckpt`. By default `val/return`, or else
            `val/error` or `val/estimate`. Of equal scores the latest wins.
        mode: Whether `monitor` is better at its `max` or its `min`.
    """

    claims_folder = True
    """Whether it takes the folder's lock; if not, whoever made it holds that."""
    folder_is_own = False
    """Whether each rank has been told the folder, and any files there are this run's."""

    def __init__(
        self,
        folder: str | Path | None = None,
        *,
        every_n_seconds: float = 600.0,
        every_n_updates: int | None = None,
        monitor: str | None = None,
        mode: Literal["max", "min"] = "max",
    ) -> None:
        super().__init__()
        self._chosen_folder = files.local_folder(folder, "folder") if folder else None
        self.every_n_seconds = require_positive("every_n_seconds", every_n_seconds)
        self.every_n_updates = optional_count("every_n_updates", every_n_updates)
        require_choice("mode", mode, ("max", "min"))
        usual = {"val/return": mode, "val/error": "min", "val/estimate": mode}
        self._scores = usual if monitor is None else {monitor: mode}
        self._needs_score = monitor is not None
        self._run: ResumableRun | None = None
        self.best: dict[str, Any] | None = None
        """The `monitor`, `mode`, `score`, `updates` and `env_steps` of `best.ckpt`."""
        if self._chosen_folder and (self._chosen_folder / BEST).exists():
            self.best_model_path = str(self._chosen_folder / BEST)

    def how_to_resume(self) -> str:
        return f"trainer.fit(model, data, ckpt_path={str(self.folder / LAST)!r})"

    def last_checkpoint(self, trainer: Trainer) -> Path:
        return self._folder_for(trainer) / LAST

    def _folder_for(self, trainer: Trainer) -> Path:
        setting = "The trainer's log_dir, which RunCheckpoints uses unless it is given a folder,"
        return self._chosen_folder or files.local_folder(trainer.log_dir or ".", setting)

    # Starting

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        mine = self._folder_for(trainer)
        self.folder = mine if self.folder_is_own else trainer.strategy.broadcast(mine)
        self.dirpath, self.last_model_path = self.folder, str(self.folder / LAST)
        if stage == "fit":
            self._files = RunFiles(trainer, self.folder)
            if self.claims_folder:
                self._files.claim()
            if trainer.num_nodes > 1:
                self._files.level_copies()
            others = (
                each for each in trainer.checkpoint_callbacks if isinstance(each, RunCheckpoints)
            )
            stopper = next(filter(None, (each.stopper for each in others)), Stopper(trainer))
            self._run = ResumableRun(trainer, self._files, self, stopper)

    @property
    def stopper(self) -> Stopper | None:
        """During a fit, the one that all of a Trainer's `RunCheckpoints` share."""
        return None if self._run is None else self._run.stopper

    @storing.reading_entries()
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._run is not None:
            self._run.load(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        resumed, here = trainer.ckpt_path, str(self.folder.resolve() / LAST)
        # Read from the file: after a crash it can be newer than `last.ckpt`.
        best = self._files.notes_of(BEST)
        if not (self.folder_is_own or (resumed and files.beside(resumed, LAST) == here)):
            last = self._files.notes_of(LAST)
            if best or (last and not last["is_blank"]):
                raise CheckpointError(
                    f"{self.folder} holds the checkpoints of another run. Choose another folder, "
                    f"or resume that run: {self.how_to_resume()}"
                )
        self._note_best(best and best["best"])
        self._files.tidy()
        self._fit.before_start()

    @property
    def _fit(self) -> ResumableRun:
        assert self._run is not None
        return self._run

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.stopper.listen()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.start()

    # Running

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._fit.after_batch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None and not trainer.sanity_checking:
            self._save_if_best(trainer)
            self._run.after_validation()

    def _save_if_best(self, trainer: Trainer) -> None:
        logged = trainer.callback_metrics
        monitor = next((name for name in self._scores if name in logged), None)
        if monitor is None:
            if self._needs_score:
                (wanted,) = self._scores
                raise CheckpointError(
                    f"The run does not log {wanted!r} by its first validation."
                    f"{suggestion(wanted, logged)} Choose from {', '.join(sorted(logged))}."
                )
            return
        score = trainer.strategy.broadcast(float(logged[monitor]))
        sign = 1 if self._scores[monitor] == "max" else -1
        earlier, mode = self.best, self._scores[monitor]
        if earlier and (earlier["monitor"], earlier.get("mode", mode)) != (monitor, mode):
            announce(trainer, f"\nFrom here on, best.ckpt is chosen by the {mode} of {monitor}.")
            earlier = None
        if math.isnan(score) or (earlier and sign * score < sign * earlier["score"]):
            return
        best = {"monitor": monitor, "mode": mode, "score": score, "updates": trainer.global_step}
        best["env_steps"] = getattr(datamodule_of(trainer), "env_steps", None)
        self._files.write(BEST, self._files.dump(weights_only=True, best=best))
        self._note_best(best)

    def _note_best(self, best: dict[str, Any] | None) -> None:
        self.best = best
        self.best_model_path = str(self.folder / BEST) if best else ""
        self.best_model_score = torch.tensor(best["score"]) if best else None

    # Ending

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.end()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.say_why_stopped()
        if self.best is not None:
            clock = "updates" if self.best["env_steps"] is None else clock_unit(trainer)
            announce(
                trainer,
                f"Best {self.best['monitor']}: {self.best['score']:.4g}, after "
                f"{self.best[clock]:,} {clock.replace('_', ' ')}. Its weights are in best.ckpt.",
            )
        announce(trainer, f"The run's files are in {self.folder}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._run is not None:
            self._run.rescue()
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None
            del self._files
