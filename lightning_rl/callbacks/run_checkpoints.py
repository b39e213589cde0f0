"""`best.ckpt` to use, and `last.ckpt` to resume from."""

import itertools
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_rl._base import checkpoints, seams
from lightning_rl._lightning import internals
from lightning_rl._lightning.metrics import announce, datamodule_of, sum_over_ranks
from lightning_rl.callbacks.stop_signals import StopSignals, exit_status
from lightning_rl.errors import (
    CheckpointError,
    optional_count,
    require_choice,
    require_positive,
)

_STATE_PREFIX = "state-"
_DEFAULT_SCORES = {"val/return": "max", "val/error": "min"}


class Resumes(Protocol):
    """A datamodule with more to save, on each rank, than its `state_dict`."""

    def rank_state(self) -> dict[str, Any]: ...

    def load_rank_states(self, states: Sequence[dict[str, Any]]) -> None: ...


class RunCheckpoints(Checkpoint):
    """Keeps the best weights and a state that resumes exactly, and saves on SIGTERM or Ctrl-C.

    `last.ckpt` names a folder of side files, one a rank, with the replay, envs and random streams.
    The old folder is removed only once the new one and `last.ckpt` are whole on disk.

    Args:
        folder: Where the files go. By default the trainer's `log_dir`.
        every_n_seconds: Seconds between two writes of `last.ckpt`.
        every_n_updates: If given, `last.ckpt` is also written after each so many updates.
        monitor: The validation metric that picks `best.ckpt`. By default `val/return`, or else
            `val/error`. Of equal scores the latest wins.
        mode: Whether `monitor` is better at its `max` or its `min`.
    """

    def __init__(
        self,
        folder: str | Path | None = None,
        *,
        every_n_seconds: float = 600.0,
        every_n_updates: int | None = None,
        monitor: str | None = None,
        mode: Literal["max", "min"] = "max",
    ) -> None:
        self._chosen_folder = folder
        self.every_n_seconds = require_positive("every_n_seconds", every_n_seconds)
        self.every_n_updates = optional_count("every_n_updates", every_n_updates)
        require_choice("mode", mode, ("max", "min"))
        self._scores = _DEFAULT_SCORES if monitor is None else {monitor: mode}
        self._needs_score = monitor is not None
        self._signals = StopSignals()
        self.best: dict[str, Any] | None = None
        """The `monitor`, `score`, `updates` and `env_steps` of `best.ckpt`."""

    def how_to_resume(self) -> str:
        return f"trainer.fit(model, data, ckpt_path={str(self.folder / 'last.ckpt')!r})"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = self._chosen_folder or trainer.log_dir or "."
        self.folder = Path(trainer.strategy.broadcast(folder))
        self._random_state: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        resumed = trainer.ckpt_path
        resumes_here = resumed and Path(resumed).resolve().parent == self.folder.resolve()
        best, last = self.folder / "best.ckpt", self.folder / "last.ckpt"
        if not resumes_here and (best.exists() or last.exists()):
            raise CheckpointError(
                f"{self.folder} holds the checkpoints of another run. Choose another folder, or "
                f"resume that run: {self.how_to_resume()}"
            )
        # Read from the file: after a crash it can be newer than `last.ckpt`.
        has_best = trainer.is_global_zero and best.exists()
        self.best = trainer.strategy.broadcast(
            checkpoints.read_file(best)[checkpoints.SECTION].get("best") if has_best else None
        )
        if self._random_state is not None:
            _set_random_state(self._random_state, pl_module.device)
        self._saved_at_time, self._saved_at_update = time.monotonic(), trainer.global_step
        self._signals.listen()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # A resumed run goes on with the next batch, so a validation that is due comes first.
        if not internals.validation_is_due(trainer):
            self._between_updates(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if internals.is_fitting(trainer) and not trainer.sanity_checking:
            self._save_if_best(trainer)
            self._between_updates(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._saved_at_update:
            self._save_last(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best is not None:
            clock = "updates" if self.best["env_steps"] is None else "env_steps"
            announce(
                trainer,
                f"Best {self.best['monitor']}: {self.best['score']:.4g}, after "
                f"{self.best[clock]:,} {clock.replace('_', ' ')}. Its weights are in best.ckpt.",
            )
        announce(trainer, f"The run's files are in {self.folder}")

    def _between_updates(self, trainer: Trainer) -> None:
        if internals.is_accumulating(trainer):
            return
        is_late = time.monotonic() - self._saved_at_time >= self.every_n_seconds
        received = self._signals.received
        interrupted, terminated, late = sum_over_ranks(
            trainer, [received == signal.SIGINT, received == signal.SIGTERM, is_late]
        )
        is_counted = self.every_n_updates and trainer.global_step % self.every_n_updates == 0
        if interrupted or terminated or late or is_counted:
            self._save_last(trainer)
        if interrupted or terminated:
            announce(trainer, f"\nStopped and saved. To resume:\n  {self.how_to_resume()}")
            trainer.strategy.barrier()
            raise SystemExit(exit_status(signal.SIGINT if interrupted else signal.SIGTERM))

    def _save_if_best(self, trainer: Trainer) -> None:
        monitor = next((name for name in self._scores if name in trainer.callback_metrics), None)
        if monitor is None:
            if self._needs_score:
                raise CheckpointError(
                    f"The run does not log {next(iter(self._scores))!r}. Set monitor to one of "
                    f"{', '.join(sorted(trainer.callback_metrics))}."
                )
            return
        score = trainer.strategy.broadcast(float(trainer.callback_metrics[monitor]))
        sign = 1 if self._scores[monitor] == "max" else -1
        earlier = self.best if self.best and self.best["monitor"] == monitor else None
        if earlier and not sign * score >= sign * earlier["score"]:
            return
        best = {"monitor": monitor, "score": score, "updates": trainer.global_step}
        best["env_steps"] = getattr(datamodule_of(trainer), "env_steps", None)
        checkpoint = _dump(trainer, weights_only=True, best=best)
        _on_every_rank(trainer, lambda: self._write(trainer, checkpoint, "best.ckpt"))
        self.best = best

    def _save_last(self, trainer: Trainer) -> None:
        names = (f"{_STATE_PREFIX}{trainer.global_step}-{n}" for n in itertools.count())
        name = trainer.strategy.broadcast(next(n for n in names if not (self.folder / n).exists()))
        side_files = {"folder": name, "ranks": trainer.world_size}
        checkpoint = _dump(trainer, weights_only=False, side_files=side_files)
        data = datamodule_of(trainer)
        state = {
            "format_version": checkpoints.FORMAT_VERSION,
            "random": _random_state(trainer.lightning_module.device),
            "data": data.rank_state() if seams.fits(data, Resumes) else None,
        }
        side_file = self.folder / name / f"rank{trainer.global_rank}.pt"
        try:
            _on_every_rank(trainer, lambda: checkpoints.write_file(state, side_file))
        except CheckpointError:
            shutil.rmtree(side_file.parent, ignore_errors=True)
            raise
        _on_every_rank(trainer, lambda: self._write(trainer, checkpoint, "last.ckpt"))
        if trainer.local_rank == 0:
            for old in self.folder.glob(f"{_STATE_PREFIX}[0-9]*-[0-9]*"):
                if old.name != name:
                    shutil.rmtree(old, ignore_errors=True)
        for logger in trainer.loggers:
            logger.save()
        self._saved_at_time, self._saved_at_update = time.monotonic(), trainer.global_step

    def _write(self, trainer: Trainer, checkpoint: dict[str, Any], name: str) -> None:
        if trainer.is_global_zero:
            checkpoints.write_file(checkpoint, self.folder / name)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        side_files = checkpoint.get(checkpoints.SECTION, {}).get("side_files")
        if not internals.is_fitting(trainer) or side_files is None:
            return
        folder = Path(trainer.ckpt_path or "").resolve().parent / Path(side_files["folder"]).name
        paths = [folder / f"rank{rank}.pt" for rank in range(side_files["ranks"])]
        if missing := [path for path in paths if not path.is_file()]:
            raise CheckpointError(
                f"The side file {missing[0]} is missing, and {Path(trainer.ckpt_path or '').name} "
                "cannot resume without it. Copy or move the run's folder whole."
            )
        states = [checkpoints.read_file(path) for path in paths]
        if len(states) == trainer.world_size:
            saved = states[trainer.global_rank]["random"]
            self._random_state = {device: state.clone() for device, state in saved.items()}
        if states[0]["data"] is not None and seams.fits(data := datamodule_of(trainer), Resumes):
            data.load_rank_states([state["data"] for state in states])


def _dump(trainer: Trainer, *, weights_only: bool, **notes: Any) -> dict[str, Any]:
    checkpoint = internals.dump_checkpoint(trainer, weights_only=weights_only)
    section = {"format_version": checkpoints.FORMAT_VERSION}
    checkpoint.setdefault(checkpoints.SECTION, section).update(notes)
    return checkpoint


def _on_every_rank(trainer: Trainer, write: Callable[[], None]) -> None:
    """Return once all ranks have written, or raise on all if one could not."""
    failure = None
    try:
        write()
    except CheckpointError as error:
        failure = error
    (failures,) = sum_over_ranks(trainer, [failure is not None])
    if failures:
        raise failure or CheckpointError("Another rank could not save. The old files are intact.")


def _random_state(device: torch.device) -> dict[str, Any]:
    state = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
