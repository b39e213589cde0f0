"""The checkpoints in a run's folder, written so that a whole set is there at every moment."""

import contextlib
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_rl._lightning.internals import dump_checkpoint
from lightning_rl._lightning.ranks import sum_over_ranks
from lightning_rl._utils import files
from lightning_rl.checkpoints import storing
from lightning_rl.errors import CheckpointError, LightningRLError, NonFiniteError, warn

if TYPE_CHECKING:
    from lightning_rl.checkpoints.callback import RunCheckpoints

ResultT = TypeVar("ResultT")

BEST, LAST, INTERRUPTED = "best.ckpt", "last.ckpt", "interrupted.ckpt"
_SIDE_FOLDERS = {LAST: "state", INTERRUPTED: "interrupted"}
_RECORD = ".leftovers"
_REMOVABLE = re.compile(r"rank\d+\.pt|\..+\.partial")


class RunFiles:
    """Every rank calls each method. Rank 0 writes the checkpoints, and each rank its side file."""

    def __init__(self, trainer: Trainer, owner: "RunCheckpoints") -> None:
        self._trainer, self._owner = trainer, owner
        self._lock = contextlib.ExitStack()
        self.keeps_last = True

    @property
    def folder(self) -> Path:
        return self._owner.folder

    # The folder

    def claim(self) -> None:
        def lock() -> None:
            if self._trainer.is_global_zero:
                self._lock = files.claim(self.folder)

        self._on_every_rank(lock)

    def claim_any(self, resumed: Path | None) -> Path:
        """The folder `resumed`, or else the first that is free and holds no other run."""

        def first_free() -> str:
            for folder in itertools.chain([resumed] if resumed else [], _new_places(self._trainer)):
                with contextlib.suppress(CheckpointError):
                    self._lock = files.claim(folder)
                    if folder == resumed or not _has_checkpoints(folder):
                        return str(folder)
                    self.release()
            return tempfile.mkdtemp(prefix="lightning_rl-")  # Nothing can be written at home.

        mine = first_free() if self._trainer.is_global_zero else ""
        return Path(self._trainer.strategy.broadcast(mine))

    def release(self) -> None:
        self._lock.close()

    # Reading

    def notes_of(self, name: str) -> dict[str, Any] | None:
        """The own section of a checkpoint in the folder, if that is there."""

        def read() -> dict[str, Any] | None:
            if not (self._trainer.is_global_zero and (path := self.folder / name).exists()):
                return None
            section = storing.read_file(path).get(storing.SECTION, {})
            return {key: section.get(key) for key in ("best", "is_blank")}

        return self._trainer.strategy.broadcast(self._on_every_rank(read))

    def read_side_files(self, checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
        """Those of the resumed checkpoint, one for each rank that it was saved on, and mapped."""
        trainer, saved = self._trainer, str(self._trainer.ckpt_path)
        section = checkpoint.get(storing.SECTION, {})
        listed = section.get("side_files")
        updates = trainer.strategy.broadcast(checkpoint["global_step"])

        def read(rank: int) -> dict[str, Any]:
            path = files.beside(saved, f"{Path(listed['folder']).name}/rank{rank}.pt")
            if not (files.is_url(path) or Path(path).is_file()):
                raise CheckpointError(
                    f"The side file {path} is missing, and {Path(saved).name} cannot resume "
                    "without it. Copy or move the run's folder whole, with all its nodes' files."
                )
            state = storing.read_file(path, mapped=True, renamed=section.get("renamed"))
            storing.check_version(state)
            return state

        def read_all() -> list[dict[str, Any]]:
            if listed is None:
                return []
            if updates != checkpoint["global_step"]:
                raise CheckpointError(f"The nodes' copies of {saved} differ. Give all the first's.")
            # A rank that goes on as it was needs no other's, which may be on another node's disk.
            if listed["ranks"] == trainer.world_size:
                return [read(trainer.global_rank)] * trainer.world_size
            return [read(rank) for rank in range(listed["ranks"])]

        return self._on_every_rank(read_all)

    def level_copies(self) -> None:
        """Before a resume reads them. A kill may have come between one node's and another's."""
        path = self.folder / LAST
        mine = path.read_bytes() if self._trainer.local_rank == 0 and path.exists() else None
        leading = self._trainer.strategy.broadcast(mine)

        def replace() -> None:
            if mine and leading and mine != leading:
                files.write_whole(lambda file: file.write(leading), path)

        self._on_every_rank(replace)

    # Writing

    def dump(self, *, weights_only: bool, **notes: Any) -> dict[str, Any]:
        """The checkpoint of this moment, unless it would put broken weights in place of good."""

        def dump() -> dict[str, Any]:
            checkpoint = dump_checkpoint(self._trainer, weights_only=weights_only)
            _require_finite_weights(self._trainer)
            return checkpoint

        checkpoint, section = self._on_every_rank(dump), {"format_version": storing.FORMAT_VERSION}
        checkpoint.setdefault(storing.SECTION, section).update(notes)
        return checkpoint

    def can_hold(self, *contents: dict[str, Any]) -> bool:
        """Whether a resume could read them. If not, a user who asked for checkpoints is refused."""
        try:
            if self.keeps_last:
                self._on_every_rank(partial(storing.require_plain, *contents))
        except CheckpointError as error:
            if not self._owner.is_default:
                raise
            self.keeps_last = False
            warn(f"This run cannot be resumed, so {LAST} is not written. {error}")
        return self.keeps_last

    def write(self, name: str, checkpoint: dict[str, Any]) -> None:
        is_writer = self._trainer.is_global_zero
        self._on_every_rank(lambda: self._write_file(checkpoint, name) if is_writer else None)
        self.tidy()
        for logger in self._trainer.loggers if is_writer else ():
            logger.after_save_checkpoint(self._owner)

    def write_with_side_files(
        self, name: str, checkpoint: dict[str, Any], rank_state: dict[str, Any]
    ) -> None:
        """The old side files go only once the new ones and the checkpoint are whole on disk."""
        trainer = self._trainer
        names = (f"{_SIDE_FOLDERS[name]}-{trainer.global_step}-{n}" for n in itertools.count())
        side = trainer.strategy.broadcast(next(n for n in names if not (self.folder / n).exists()))
        checkpoint[storing.SECTION]["side_files"] = {"folder": side, "ranks": trainer.world_size}
        of_interrupted = self._side_files_of(INTERRUPTED)
        if name == INTERRUPTED and (self.folder / name).exists() and not of_interrupted:
            raise CheckpointError(f"{self.folder / name} is not this run's, so it is kept.")

        def write_side_file() -> None:
            mine = f"{side}/rank{trainer.global_rank}.pt"
            self._record(mine, *of_interrupted, *self._side_files_of(LAST))
            self._write_file({"format_version": storing.FORMAT_VERSION, **rank_state}, mine)

        def keep_a_copy() -> None:
            """On a node that does not see the files of rank 0."""
            if trainer.local_rank == 0 and not (self.folder / side / "rank0.pt").exists():
                self._write_file(checkpoint, name)

        try:
            self._on_every_rank(write_side_file)
        except CheckpointError:
            self.tidy()
            with contextlib.suppress(OSError):  # A full disk may take a folder, but not its record.
                (self.folder / side).rmdir()
            raise
        if trainer.num_nodes > 1:  # First, so that all nodes have one if rank 0 has.
            self._on_every_rank(keep_a_copy)
        self.write(name, checkpoint)
        if name == LAST and of_interrupted and trainer.is_global_zero:
            self._record(*of_interrupted)
            (self.folder / INTERRUPTED).unlink()
            self._remove_recorded()

    def _write_file(self, content: dict[str, Any], name: str) -> None:
        self._record(files.draft_of(Path(name)).as_posix())
        storing.write_file(content, self.folder / name)

    # Removing. Nothing is judged by its name, which a user's own file may have too.

    def tidy(self) -> None:
        self._on_every_rank(lambda: None if self._trainer.local_rank else self._remove_recorded())

    def _record(self, *names: str) -> None:
        """Before they are written or given up, so that a kill leaves none unaccounted for."""
        with contextlib.suppress(OSError):  # The write that follows says what is wrong.
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / _RECORD).open("a") as record:
                record.write("".join(f"{name}\n" for name in names))

    def _remove_recorded(self) -> None:
        """But for the side files that a checkpoint names."""
        folder = self.folder.resolve()
        with contextlib.suppress(OSError):  # There is no record, or the next save tries again.
            recorded = (folder / _RECORD).read_text(errors="replace").splitlines()
            needed = self._side_files_of(LAST)
            if not needed and (folder / LAST).exists():  # It is unreadable, perhaps only for now.
                return
            for name in {*recorded} - {*needed, *self._side_files_of(INTERRUPTED)}:
                path = folder / name  # The record may have come with a stranger's run.
                if _REMOVABLE.fullmatch(path.name) and path.resolve().is_relative_to(folder):
                    path.unlink(missing_ok=True)
                    with contextlib.suppress(OSError):  # Only an empty folder goes.
                        path.parent.rmdir()
            (folder / _RECORD).unlink()

    def _side_files_of(self, name: str) -> list[str]:
        """None, unless a run wrote the checkpoint under that name."""
        with contextlib.suppress(CheckpointError, KeyError):
            listed = storing.read_file(self.folder / name)[storing.SECTION]["side_files"]
            if name == LAST or listed["folder"].startswith(_SIDE_FOLDERS[name]):
                return [f"{listed['folder']}/rank{rank}.pt" for rank in range(listed["ranks"])]
        return []

    def _on_every_rank(self, work: Callable[[], ResultT]) -> ResultT:
        """Return once all ranks are done, or raise on all if one could not."""
        trainer, failure = self._trainer, None
        try:
            result = work()
        except LightningRLError as error:
            failure = error
        if sum_over_ranks(trainer, [failure is not None])[0]:
            ranks = range(trainer.world_size)
            causes = [trainer.strategy.broadcast(str(failure or ""), rank) for rank in ranks]
            raise failure or CheckpointError(next(filter(None, causes)))
        return result


def home_of(trainer: Trainer) -> tuple[Path, bool]:
    """Where a run with no chosen folder goes, and whether the logger made that for one run."""
    logger, root = trainer.logger, trainer.default_root_dir
    if isinstance(logger, TensorBoardLogger | CSVLogger) and not files.is_url(logger.log_dir):
        return files.local_path(logger.log_dir, "log_dir"), True
    return files.local_path("." if files.is_url(root) else root, "default_root_dir") / "runs", False


def _new_places(trainer: Trainer) -> Iterator[Path]:
    home, is_for_one_run = home_of(trainer)
    if is_for_one_run:
        yield home
    with contextlib.suppress(OSError):
        home.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            with contextlib.suppress(FileExistsError):  # To make it is to claim it.
                (folder := home / f"run-{number}").mkdir()
                yield folder
                return


def _has_checkpoints(folder: Path) -> bool:
    return any((folder / name).exists() for name in (BEST, LAST))


def _require_finite_weights(trainer: Trainer) -> None:
    for name, weight in trainer.lightning_module.named_parameters():
        is_learnt = weight.requires_grad and not torch.nn.parameter.is_lazy(weight)
        if is_learnt and weight.isnan().any():
            raise NonFiniteError(
                f"The weight {name} is NaN after update {trainer.global_step:,}. The run is "
                "stopped and its checkpoints are intact. Lower the learning rate."
            )
