"""`best.ckpt` to use, and `last.ckpt` to resume from."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_rl._lightning.metrics import announce, clock_unit, datamodule_of
from lightning_rl._lightning.resuming import FoundByName
from lightning_rl._utils import files
from lightning_rl.checkpoints import storing
from lightning_rl.checkpoints.resumable import ResumableRun
from lightning_rl.checkpoints.run_files import BEST, INTERRUPTED, LAST, home_of
from lightning_rl.errors import (
    CheckpointError,
    ConfigurationError,
    optional_count,
    require_choice,
    require_positive,
    suggestion,
)

_OF_THE_EVAL_ENV = "eval_env", "eval_env_kwargs"
_USUAL_MODES = {"val/return": "max", "val/error": "min", "val/estimate": "max"}


class RunCheckpoints(FoundByName):
    """Keeps the best weights and a state that resumes exactly, and saves whatever ends the run.

    `last.ckpt` names a folder of side files, one a rank, with the replay, envs and random streams.
    Only one process at a time can run in a folder.

    Args:
        folder: Where the files go. By default a resumed run's own folder, or else the logger's
            `log_dir`, or a new numbered folder where that is not this run's alone.
        every_n_seconds: Seconds between two writes of `last.ckpt`.
        every_n_updates: If given, `last.ckpt` is also written after each so many updates.
        monitor: The validation metric that picks `best.ckpt`. By default the first of the module's
            `score_modes` that is logged. Of equal scores the latest wins.
        mode: Whether `monitor` is better at its `max` or its `min`. By default what the module
            says of it, and `min` for a name that ends in "loss" or "error".
    """

    claims_folder = True
    """Whether it takes the folder's lock; if not, whoever made it holds that."""
    folder_is_own = False
    """Whether each rank has been told the folder, and any files there are this run's."""
    is_default = False
    """Whether a module supplied it unasked. It then refuses no state that it cannot save."""

    def __init__(
        self,
        folder: str | Path | None = None,
        *,
        every_n_seconds: float = 600.0,
        every_n_updates: int | None = None,
        monitor: str | None = None,
        mode: Literal["max", "min"] | None = None,
    ) -> None:
        super().__init__()
        self._chosen_folder = files.local_folder(folder, "folder") if folder else None
        self.every_n_seconds = require_positive("every_n_seconds", every_n_seconds)
        self.every_n_updates = optional_count("every_n_updates", every_n_updates)
        self._monitor, self._mode = monitor, mode and require_choice("mode", mode, ("max", "min"))
        self._run: ResumableRun | None = None
        self.best: dict[str, Any] | None = None
        """The `monitor`, `mode`, `score`, `updates` and `env_steps` of `best.ckpt`."""
        if self._chosen_folder:
            self._use(self._chosen_folder)
            self.best_model_path = str(self.folder / BEST) if (self.folder / BEST).exists() else ""

    @classmethod
    def by_default(cls) -> Self:
        """The one that a module supplies to a Trainer that has none."""
        callback = cls()
        callback.is_default = True
        return callback

    def how_to_resume(self) -> str:
        return f"trainer.fit(model, data, ckpt_path={str(self.folder / LAST)!r})"

    def last_checkpoints(self, trainer: Trainer) -> list[Path]:
        if self.last_model_path:
            return [Path(self.last_model_path)]
        home, is_for_one_run = home_of(trainer)
        return [(home if is_for_one_run else home.parent) / LAST, *home.glob(f"run-*/{LAST}")]

    def _use(self, folder: Path) -> None:
        self.folder = self.dirpath = folder
        self.last_model_path = str(folder / LAST)

    # Starting

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if sum(isinstance(each, RunCheckpoints) for each in trainer.checkpoint_callbacks) > 1:
            raise ConfigurationError(
                "The Trainer has two RunCheckpoints. Keep one, and add a ModelCheckpoint for the "
                "best weights by another metric."
            )
        self._modes = self._score_modes(getattr(pl_module, "score_modes", _USUAL_MODES))
        self._run = run = ResumableRun(trainer, self)
        if self._chosen_folder is None:  # It depends on the checkpoint, which is not yet known.
            self._note_best(None)
            return
        if not self.folder_is_own:
            self._use(trainer.strategy.broadcast(self._chosen_folder))
        if self.claims_folder:
            run.files.claim()
        if trainer.num_nodes > 1:
            run.files.level_copies()

    def _score_modes(self, of_module: Mapping[str, str]) -> dict[str, str]:
        """The metrics that may pick `best.ckpt`, the preferred first."""
        if (monitor := self._monitor) is None:  # A `mode` alone never has an error maximised.
            return {k: v if v == "min" else self._mode or v for k, v in of_module.items()}
        known = {**_USUAL_MODES, **of_module}
        by_name = "min" if monitor.endswith(("loss", "error")) else None
        if (mode := self._mode or known.get(monitor, by_name)) is None:
            raise ConfigurationError(
                f"It is not known whether more of the monitor {monitor!r} is better."
                f"{suggestion(monitor, known)} Set the checkpoints' mode to 'max' or 'min'."
            )
        return {monitor: mode}

    @storing.reading_entries()
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._run is not None:
            self._run.load(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run) is None:
            return
        resumed = str(trainer.ckpt_path or "")
        is_local = resumed and not files.is_url(resumed)
        path = files.local_path(resumed, "ckpt_path").resolve() if is_local else None
        if self._chosen_folder is None:
            goes_on = run.had_side_files and path and path.name in (LAST, INTERRUPTED)
            self._use(run.files.claim_any(path.parent if path and goes_on else None))
        # Read from the file: after a crash it can be newer than `last.ckpt`.
        best = run.files.notes_of(BEST)
        is_resumed_here = path is not None and path.parent == self.folder.resolve()
        if not (self.folder_is_own or trainer.strategy.broadcast(is_resumed_here)):
            last = run.files.notes_of(LAST)
            if best or (last and not last["is_blank"]):
                raise CheckpointError(
                    f"{self.folder} holds the checkpoints of another run. Choose another folder, "
                    f"or resume that run: {self.how_to_resume()}"
                )
        self._note_best(best and best["best"])
        run.files.tidy()
        run.before_start()

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.signals.listen()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.start()

    # Running

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if (run := self._run) is not None and not (run.is_supervised and run.is_settled):
            run.after_foreign_batch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run) is None or trainer.sanity_checking:
            return
        if best := self._new_best(trainer):
            checkpoint = run.files.dump(weights_only=True, best=best)
            if not run.files.can_hold(checkpoint):
                checkpoint = storing.with_objects_named(checkpoint)
            self._note_best(best)  # First, as a logger that uploads the file asks for it.
            run.files.write(BEST, checkpoint)
        run.after_validation()

    def _new_best(self, trainer: Trainer) -> dict[str, Any] | None:
        logged = trainer.callback_metrics
        monitor = next((name for name in self._modes if name in logged), None)
        if monitor is None:
            if (wanted := self._monitor) is not None:
                raise CheckpointError(
                    f"The run does not log {wanted!r} by its first validation."
                    f"{suggestion(wanted, logged)} Choose from {', '.join(sorted(logged))}."
                )
            return None
        score = trainer.strategy.broadcast(float(logged[monitor]))
        earlier, mode = self.best, self._modes[monitor]
        if earlier and (earlier["monitor"], earlier["mode"]) != (monitor, mode):
            announce(trainer, f"\nFrom here on, best.ckpt is chosen by the {mode} of {monitor}.")
            earlier = None
        settings = getattr(datamodule_of(trainer), "hparams", {})
        place = {name: str(settings[name]) for name in _OF_THE_EVAL_ENV if settings.get(name)}
        if earlier and place != {k: v for k, v in earlier.items() if k in _OF_THE_EVAL_ENV}:
            announce(trainer, "\nFrom here on, best.ckpt is chosen in the new evaluation env.")
            earlier = None
        if self._takes_the_latest(trainer, monitor):
            earlier = None
        sign = 1 if mode == "max" else -1
        if math.isnan(score) or (earlier and sign * score < sign * earlier["score"]):
            return None
        best = {"monitor": monitor, "mode": mode, "score": score, "updates": trainer.global_step}
        return {**best, **place, "env_steps": getattr(datamodule_of(trainer), "env_steps", None)}

    def _takes_the_latest(self, trainer: Trainer, monitor: str) -> bool:
        return not self._monitor and monitor in getattr(trainer.lightning_module, "only_shown", ())

    def _note_best(self, best: dict[str, Any] | None) -> None:
        self.best = best
        self.best_model_path = str(self.folder / BEST) if best else ""
        self.best_model_score = torch.tensor(best["score"]) if best else None

    # Ending

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.end()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is None:
            return
        self._run.say_why_stopped()
        if self.best is not None:
            clock = "updates" if self.best["env_steps"] is None else clock_unit(trainer)
            which = "Last" if self._takes_the_latest(trainer, self.best["monitor"]) else "Best"
            announce(
                trainer,
                f"{which} {self.best['monitor']}: {self.best['score']:.4g}, after "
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
