"""The checkpoints in a run's folder, written so that a whole set is there at every moment."""

import contextlib
import itertools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock
from lightning.pytorch import Trainer

from lightning_rl._lightning.collectives import sum_over_ranks
from lightning_rl._lightning.internals import dump_checkpoint
from lightning_rl._utils import files
from lightning_rl.checkpoints import storing
from lightning_rl.errors import CheckpointError, LightningRLError, NonFiniteError, warn

BEST, LAST, INTERRUPTED = "best.ckpt", "last.ckpt", "interrupted.ckpt"
_SIDE_FOLDERS = {LAST: "state", INTERRUPTED: "interrupted"}


class RunFiles:
    """Every rank calls each method. Rank 0 writes the checkpoints, and each rank its side file."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self._trainer, self.folder = trainer, folder
        self._lock: BaseFileLock | None = None
        self._are_known_to_load = False

    def claim(self) -> None:
        def lock() -> None:
            self._lock = files.claim(self.folder) if self._trainer.is_global_zero else None

        self._on_every_rank(lock)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def remove_drafts(self) -> None:
        """Those that a killed process left."""
        for draft in self.folder.glob(files.DRAFTS) if self._trainer.is_global_zero else ():
            with contextlib.suppress(OSError):
                draft.unlink()

    def notes_of(self, name: str) -> dict[str, Any] | None:
        """The own section of a checkpoint in the folder, if that is there."""
        found: list[Any] = [None]

        def read() -> None:
            if self._trainer.is_global_zero and (path := self.folder / name).exists():
                section = storing.read_file(path).get(storing.SECTION, {})
                found[0] = {key: section.get(key) for key in ("best", "is_blank")}

        self._on_every_rank(read)
        return self._trainer.strategy.broadcast(found[0])

    def dump(self, *, weights_only: bool, **notes: Any) -> dict[str, Any]:
        """The checkpoint of this moment, unless it would put broken weights in place of good."""
        trainer, dumped = self._trainer, []

        def dump() -> None:
            dumped.append(dump_checkpoint(trainer, weights_only=weights_only))
            _require_finite_weights(trainer)

        self._on_every_rank(dump)
        section = {"format_version": storing.FORMAT_VERSION}
        dumped[0].setdefault(storing.SECTION, section).update(notes)
        return dumped[0]

    def write(self, name: str, checkpoint: dict[str, Any]) -> None:
        def write() -> None:
            if self._trainer.is_global_zero:
                storing.write_file(checkpoint, self.folder / name)

        self._on_every_rank(write)

    def write_with_side_files(
        self, name: str, checkpoint: dict[str, Any], rank_state: dict[str, Any]
    ) -> None:
        """The old side files go only once the new ones and the checkpoint are whole on disk."""
        trainer = self._trainer
        names = (f"{_SIDE_FOLDERS[name]}-{trainer.global_step}-{n}" for n in itertools.count())
        side = trainer.strategy.broadcast(next(n for n in names if not (self.folder / n).exists()))
        checkpoint[storing.SECTION]["side_files"] = {
            "folder": side,
            "ranks": trainer.world_size,
        }
        side_file = self.folder / side / f"rank{trainer.global_rank}.pt"
        content = {"format_version": storing.SIDE_FILE_VERSION, **rank_state}
        try:
            self._on_every_rank(lambda: storing.write_file(content, side_file))
        except CheckpointError:
            shutil.rmtree(side_file.parent, ignore_errors=True)
            raise
        if trainer.num_nodes > 1:  # First, so that all nodes have one if rank 0 has.
            self._on_every_rank(lambda: self._keep_a_copy(name, checkpoint, side))
        self.write(name, checkpoint)
        if trainer.local_rank == 0:
            self._remove_older(name, side)
        if trainer.is_global_zero and not self._are_known_to_load:
            self._are_known_to_load = True
            _warn_of_objects(self.folder / name, side_file)

    def _keep_a_copy(self, name: str, checkpoint: dict[str, Any], side: str) -> None:
        """On a node that does not see the files of rank 0."""
        if self._trainer.local_rank == 0 and not (self.folder / side / "rank0.pt").exists():
            storing.write_file(checkpoint, self.folder / name)

    def level_copies(self) -> None:
        """Before a resume reads them. A kill may have come between one node's and another's."""
        for path in (self.folder / LAST, self.folder / INTERRUPTED):
            mine = path.read_bytes() if self._trainer.local_rank == 0 and path.exists() else None
            leading = self._trainer.strategy.broadcast(mine)
            self._on_every_rank(partial(_replace, path, mine, leading))

    def _remove_older(self, name: str, kept: str) -> None:
        if name == LAST:
            (self.folder / INTERRUPTED).unlink(missing_ok=True)
        for prefix in {_SIDE_FOLDERS[name], _SIDE_FOLDERS[INTERRUPTED]}:
            for old in self.folder.glob(f"{prefix}-[0-9]*-[0-9]*"):
                if old.name != kept:
                    shutil.rmtree(old, ignore_errors=True)

    def _on_every_rank(self, work: Callable[[], None]) -> None:
        """Return once all ranks are done, or raise on all if one could not."""
        trainer, failure = self._trainer, None
        try:
            work()
        except LightningRLError as error:
            failure = error
        if sum_over_ranks(trainer, [failure is not None])[0]:
            ranks = range(trainer.world_size)
            causes = [trainer.strategy.broadcast(str(failure or ""), rank) for rank in ranks]
            raise failure or CheckpointError(next(filter(None, causes)))


def _replace(path: Path, mine: bytes | None, leading: bytes | None) -> None:
    if mine and leading and mine != leading:
        files.write_whole(lambda file: file.write(leading), path)


def read_side_files(trainer: Trainer, listed: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each saved rank. They stay mapped for as long as any of their tensors is kept."""
    saved, states = trainer.ckpt_path or "", []
    # A rank that goes on as it was needs no other's, which may be on another node's disk.
    needs_only_own = trainer.num_nodes > 1 and listed["ranks"] == trainer.world_size
    for rank in range(listed["ranks"]):
        name = f"rank{trainer.global_rank if needs_only_own else rank}.pt"
        path = files.beside(saved, f"{Path(listed['folder']).name}/{name}")
        if not (files.is_url(path) or Path(path).is_file()):
            raise CheckpointError(
                f"The side file {path} is missing, and {Path(saved).name} cannot resume "
                "without it. Copy or move the run's folder whole, with the files of all its nodes."
            )
        states.append(storing.read_file(path, mapped=True))
        storing.check_version(states[-1], storing.SIDE_FILE_VERSION)
    return states


def _require_finite_weights(trainer: Trainer) -> None:
    for name, weight in trainer.lightning_module.named_parameters():
        is_learnt = weight.requires_grad and not torch.nn.parameter.is_lazy(weight)
        if is_learnt and weight.isnan().any():
            raise NonFiniteError(
                f"The weight {name} is NaN after update {trainer.global_step:,}. The run is "
                "stopped and its checkpoints are intact. Lower the step size."
            )


def _warn_of_objects(*paths: Path) -> None:
    for path in paths:
        if classes := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            warn(
                f"{path.name} holds pickled objects ({', '.join(sorted(classes))}), which a resume "
                "refuses. Let the state_dict and hyperparameters of your own parts hold only "
                "tensors, numbers, text, lists and dicts."
            )
