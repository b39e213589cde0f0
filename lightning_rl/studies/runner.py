"""Checking a study's points, and running its trials side by side in processes of their own."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from lightning_rl._lightning import launchers
from lightning_rl._utils import files
from lightning_rl.callbacks.progress import progress_bar
from lightning_rl.errors import CheckpointError, ConfigurationError, LightningRLError
from lightning_rl.studies.plan import Point, Study
from lightning_rl.studies.trials import Command, Trial

# A fork server imports these once for all trials. That takes longer than a small trial.
_PRELOADED = ["lightning_rl.cli.trainer_cli", "lightning_rl.studies.runner", "torch._dynamo"]
_NEEDS = {
    "trainer.devices": ((1, "1"), "runs on one device; --jobs runs several trials at once"),
    "trainer.num_nodes": ((1,), "runs on one node; --shard spreads the trials"),
    "trainer.logger": ((None, True), "is measured from its default TensorBoard events"),
    "data.init_args.seed": ((None,), "takes its seed from `seeds`"),
}

Parse = Callable[[Sequence[list[str]]], Sequence[Any]]
"""Gives the settings for each list of arguments of `fit`, or raises."""


def check_points(study: Study, parse: Parse) -> set[Point]:
    """Finds a mistake in any point before a trial runs. Returns the points that ask for the CPU."""
    alike: dict[str, list[Point]] = {}
    for point in study.points:
        # Parsing is slow, and only in the Trainer's settings does it tell two numbers apart.
        kinds = {
            key: type(value) if type(value) in (int, float) and "trainer" not in key else value
            for key, value in point.settings.items()
        }
        alike.setdefault(repr(kinds), []).append(point)
    parsed = _parsed(study, [points[0] for points in alike.values()], parse)
    on_cpu: set[Point] = set()
    for points, settings in zip(alike.values(), parsed, strict=True):
        for key, (allowed, reason) in _NEEDS.items():
            if settings.get(key) not in allowed:
                raise ConfigurationError(
                    f"Remove {key} from the study and its config: a trial {reason}."
                )
        if settings["trainer.accelerator"] == "cpu":
            on_cpu.update(points)
    return on_cpu


def _parsed(study: Study, points: Sequence[Point], parse: Parse) -> list[Any]:
    try:
        return list(parse([study.arguments(point) for point in points]))
    except ConfigurationError as error:
        if len(points) == 1:
            where = f" (At the point {points[0]}.)" if study.axes else ""
            raise ConfigurationError(f"{error}{where}") from None
    half = len(points) // 2  # Halving finds the point at fault.
    return _parsed(study, points[:half], parse) + _parsed(study, points[half:], parse)


@contextlib.contextmanager
def owning(out: Path, shard: int, shards: int) -> Iterator[None]:
    """Refuses to start beside a process that may run the same trials."""
    mine = out if shards == 1 else out / ".shards" / f"{shard}-of-{shards}"
    with files.claim(mine):
        with taking_turns(out):
            for part in (out, *out.glob(".shards/*-of-*")):
                is_sibling = part != out and part.name.endswith(f"-of-{shards}")
                if part != mine and not is_sibling:
                    files.claim(part).close()
        yield


def taking_turns(out: Path) -> contextlib.ExitStack:
    """Held by one shard at a time."""
    return files.locked(out / ".turn.lock")


class Pool:
    """Runs trials side by side: by default one on each GPU, or else one on each core."""

    def __init__(self, command: Command, jobs: int | None, *, uses_gpus: bool) -> None:
        self._command, self._gpus = command, torch.accelerator.device_count() if uses_gpus else 0
        self._free_slots = list(range(jobs or self._gpus or _cores()))
        can_fork = not self._gpus and "forkserver" in multiprocessing.get_all_start_methods()
        self._context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        self._context.set_forkserver_preload(_PRELOADED)
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        self.running: dict[int, tuple[Any, Trial, int]] = {}
        self._lifeline, self._our_end = self._context.Pipe(duplex=False)

    @property
    def has_room(self) -> bool:
        return bool(self._free_slots)

    def start(self, trial: Trial, *, on_cpu: bool = False) -> None:
        slot = self._free_slots.pop(0)
        placement = (
            [f"--trainer.devices=[{slot % self._gpus}]"] if self._gpus and not on_cpu else []
        )
        _make_folder(trial)
        work = trial.alone(), self._command, placement, self._lifeline
        (process := self._context.Process(target=_work, args=work)).start()
        self.running[process.sentinel] = process, trial, slot

    def stop(self, trial: Trial) -> None:
        for process, other, _ in self.running.values():
            if other is trial:
                process.terminate()

    def wait(self, seconds: float | None = None) -> Iterator[Trial]:
        """The trials that end next. One that has failed has the reason in its `error_path`."""
        for sentinel in wait(list(self.running), seconds):
            process, trial, slot = self.running.pop(sentinel)  # type: ignore[arg-type]
            process.join()
            self._free_slots.append(slot)
            if trial.status != "finished":
                _note_failure(trial, process.exitcode)
            yield trial

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._our_end.close()  # Each trial then saves and ends.
        for process, *_rest in self.running.values():
            process.join()


def run_trials(
    trials: Sequence[Trial], command: Command, jobs: int | None, on_cpu: Collection[Point]
) -> None:
    waiting = deque(trial for trial in trials if trial.status != "finished")
    with (
        Pool(command, jobs, uses_gpus=any(trial.point not in on_cpu for trial in trials)) as pool,
        progress_bar(len(trials) - len(waiting), len(trials), "trials") as bar,
    ):
        while waiting or pool.running:
            while waiting and pool.has_room:
                pool.start(trial := waiting.popleft(), on_cpu=trial.point in on_cpu)
            for trial in pool.wait():
                if trial.status != "finished":
                    bar.write(f"Failed: {trial.folder}: {trial.error_path.read_text('utf-8')}")
                bar.update()


def _make_folder(trial: Trial) -> None:
    try:
        trial.folder.mkdir(parents=True, exist_ok=True)
        for path in (trial.log_path, trial.error_path):
            if path.is_symlink():  # In a stranger's folder it may lead to a file of the user's.
                path.unlink()
    except OSError as error:
        raise CheckpointError(
            f"Cannot write in {trial.folder}: {error.strerror}. Free some space, fix the "
            "permissions, or choose another --out."
        ) from error


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _note_failure(trial: Trial, exit_code: int) -> None:
    log = trial.log_path.read_text("utf-8", "replace") if trial.log_path.exists() else ""
    last_line = log.strip().rpartition("\n")[2] if exit_code > 0 else ""
    reason = last_line or f"its process ended with code {exit_code}"
    files.write_text(reason, trial.error_path)


def _work(trial: Trial, command: Command, placement: list[str], lifeline: Connection) -> None:
    threading.Thread(target=_stop_with_the_study, args=(lifeline,), daemon=True).start()
    # Each trial is a job of its own, and not a rank of the job array's task.
    launchers.act_alone()
    # A trial of a study that was killed may still be saving.
    with files.locked(trial.folder / ".lock"), trial.log_path.open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        try:
            if trial.status != "finished":
                trial.run(command, placement)
        except LightningRLError as error:
            raise SystemExit(f"error: {error}") from None
        except Exception:
            traceback.print_exc()
            raise SystemExit(1) from None


def _stop_with_the_study(lifeline: Connection) -> None:
    """The signal is raised here, as on Windows one from outside kills at once."""
    wait([lifeline])
    signal.raise_signal(signal.SIGTERM)
