"""The checkpoints in a run's folder, written so that a whole set is there at every moment."""

import contextlib
import itertools
import re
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
_RECORD = ".leftovers"
_REMOVABLE = re.compile(r"rank\d+\.pt|\..+\.partial")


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

    def tidy(self) -> None:
        """Remove the recorded files that no checkpoint needs: nothing is judged by its name."""

        def tidy() -> None:
            if self._trainer.local_rank or not (record := self.folder / _RECORD).exists():
                return
            with contextlib.suppress(OSError, CheckpointError):  # Then the next save tries again.
                needed = {*self._side_files_of(LAST), *self._side_files_of(INTERRUPTED)}
                for name in record.read_text(errors="replace").splitlines():
                    if name not in needed:
                        _remove(self.folder, name)
                record.unlink()

        self._on_every_rank(tidy)

    def _record(self, *names: str) -> None:
        """Before they are written or given up, so that a kill leaves none unaccounted for."""
        with contextlib.suppress(OSError), (self.folder / _RECORD).open("a") as record:
            record.write("".join(f"{name}\n" for name in names))

    def _side_files_of(self, name: str) -> list[str]:
        """None, unless a run wrote the file under that name."""
        if not (path := self.folder / name).exists():
            return []
        try:
            listed = storing.read_file(path)[storing.SECTION]["side_files"]
        except (CheckpointError, KeyError):
            if name == LAST:
                raise CheckpointError(f"{path} is not a checkpoint of this run.") from None
            return []
        ranks = range(listed["ranks"] if listed["folder"].startswith(_SIDE_FOLDERS[name]) else 0)
        return [f"{listed['folder']}/rank{rank}.pt" for rank in ranks]

    def _write_file(self, content: dict[str, Any], name: str) -> None:
        self._record(files.draft_of(Path(name)).as_posix())
        storing.write_file(content, self.folder / name)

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
                self._write_file(checkpoint, name)

        self._on_every_rank(write)
        self.tidy()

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
        side_file = f"{side}/rank{trainer.global_rank}.pt"

        def write_side_file() -> None:
            taken = name == INTERRUPTED and (self.folder / name).exists()
            if taken and not self._side_files_of(name):
                raise CheckpointError(f"{self.folder / name} is not this run's, so it is kept.")
            self._record(side_file)
            self._write_file({"format_version": storing.SIDE_FILE_VERSION, **rank_state}, side_file)
            with contextlib.suppress(CheckpointError):
                self._record(*self._side_files_of(INTERRUPTED), *self._side_files_of(LAST))

        try:
            self._on_every_rank(write_side_file)
        except CheckpointError:
            self.tidy()
            raise
        if trainer.num_nodes > 1:  # First, so that all nodes have one if rank 0 has.
            self._on_every_rank(lambda: self._keep_a_copy(name, checkpoint, side))
        self.write(name, checkpoint)
        if (
            name == LAST
            and trainer.world_size == 1
            and (outdated := self._side_files_of(INTERRUPTED))
        ):
            self._record(*outdated)
            (self.folder / INTERRUPTED).unlink()
            self.tidy()
        if trainer.is_global_zero and not self._are_known_to_load:
            self._are_known_to_load = True
            _warn_of_objects(self.folder / name, self.folder / side_file)

    def _keep_a_copy(self, name: str, checkpoint: dict[str, Any], side: str) -> None:
        """On a node that does not see the files of rank 0."""
        if self._trainer.local_rank == 0 and not (self.folder / side / "rank0.pt").exists():
            self._write_file(checkpoint, name)

    def level_copies(self) -> None:
        """Before a resume reads them. A kill may have come between one node's and another's."""
        for path in (self.folder / LAST, self.folder / INTERRUPTED):
            mine = path.read_bytes() if self._trainer.local_rank == 0 and path.exists() else None
            leading = self._trainer.strategy.broadcast(mine)
            self._on_every_rank(partial(_replace, path, mine, leading))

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


def _remove(folder: Path, name: str) -> None:
    """And its side folder, unless the user keeps something there."""
    path = folder / name
    # The record may have come with a stranger's run.
    if path.resolve().is_relative_to(folder.resolve()) and _REMOVABLE.fullmatch(path.name):
        path.unlink(missing_ok=True)
        if path.parent != folder:
            with contextlib.suppress(OSError):
                path.parent.rmdir()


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
