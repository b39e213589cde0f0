"""Asking Optuna for settings, running each as a trial of a study, and telling it the score."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from lightning_rl._utils import files
from lightning_rl._utils.config_files import read_value
from lightning_rl.callbacks.progress import progress_bar
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.studies.plan import Point, Study
from lightning_rl.studies.runner import Pool, taking_turns
from lightning_rl.studies.trials import Trial
from lightning_rl.tuning.space import Space

SCORE = "best/return"
_SECONDS_BETWEEN_LOOKS = 3
_RANDOM_TRIALS = 6


def open_search(out: Path, storage: str | None, name: str, recipe: Any) -> optuna.Study:
    """The one that is there goes on, if it has the same `recipe`."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    journal = out / "search.log"
    place = storage or JournalStorage(JournalFileBackend(str(journal), _Lock(journal)))
    # Settings that learn slowly at first may end best, so no trial is judged early.
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=4, n_min_trials=2)
    with taking_turns(out):
        try:
            search = optuna.create_study(
                storage=place,
                study_name=name,
                direction="maximize",
                pruner=pruner,
                load_if_exists=True,
            )
        except Exception as error:  # Each database's driver has errors of its own.
            raise ConfigurationError(
                f"Optuna cannot open the storage ({type(error).__name__}). Give --storage a URL "
                "such as sqlite:///search.db, and install its driver."
            ) from error
        if "recipe" not in search.user_attrs:
            search.set_user_attr("recipe", recipe)
    if search.user_attrs["recipe"] != recipe:
        raise ConfigurationError(
            "The search that is stored has other settings, or another space or seed. Change them "
            "back, or choose another --out, or with --storage another --name."
        )
    return search


class _Lock(optuna.storages.journal._file.BaseJournalFileLock):  # noqa: SLF001
    """Optuna's own is a file that outlives a killed process."""

    def __init__(self, journal: Path) -> None:
        self._path = journal.with_name(".search.lock")

    def acquire(self) -> bool:
        self._held = files.locked(self._path)
        return True

    def release(self) -> None:
        self._held.close()


def point_of(params: Mapping[str, Any], label: str) -> Point:
    settings = {k: read_value(v) if isinstance(v, str) else v for k, v in params.items()}
    return Point({"trial": label}, settings)


@dataclasses.dataclass
class Search:
    """Trial 0 has the given settings as they are."""

    record: optuna.Study
    plan: Study
    space: Space
    out: Path
    count: int
    seed: int
    budget: int

    def run(self, pool: Pool) -> None:
        running: dict[Path, tuple[optuna.Trial, Trial, contextlib.ExitStack]] = {}
        with progress_bar(len(self.ended), self.count, "trials") as bar:
            while True:
                while pool.has_room and (taken := self._next()):
                    running[taken[1].folder] = taken
                    pool.start(taken[1])
                if not running:
                    return
                for trial in pool.wait(_SECONDS_BETWEEN_LOOKS):
                    asked, _, claim = running.pop(trial.folder)
                    with claim:
                        bar.write(f"Trial {asked.number}: {self._tell(asked, trial)}")
                    bar.update(len(self.ended) - bar.n)
                for asked, trial, _ in running.values():
                    if self._report(asked, trial) and asked.number and asked.should_prune():
                        asked.set_user_attr("is_pruned", True)
                        pool.stop(trial)

    @property
    def ended(self) -> list[FrozenTrial]:
        trials = self.record.get_trials(deepcopy=False)[: self.count]
        return [trial for trial in trials if trial.state.is_finished()]

    def _next(self) -> tuple[optuna.Trial, Trial, contextlib.ExitStack] | None:
        """One that a killed process has left in this folder, or else a new one."""
        with taking_turns(self.out):
            for asked in self._candidates():
                folder = self.out / "trials" / str(asked.number)
                with contextlib.suppress(CheckpointError):  # A living process has it.
                    claim = files.claim(folder / ".search")
                    # Seeded by the number, as each process has a sampler of its own.
                    self.record.sampler = optuna.samplers.TPESampler(
                        n_startup_trials=_RANDOM_TRIALS,
                        seed=self.seed + asked.number,
                        constant_liar=True,
                    )
                    for key, distribution in self.space.items() if asked.number else ():
                        asked._suggest(key, distribution)  # noqa: SLF001
                    point = point_of(asked.params, str(asked.number))
                    return asked, Trial(self.plan, point, self.seed, folder), claim
        return None

    def _candidates(self) -> Iterator[optuna.Trial]:
        trials = self.record.get_trials(deepcopy=False)
        for left in trials[: self.count]:
            is_ours = left.user_attrs.get("out", self._place) == self._place
            if left.state == TrialState.RUNNING and is_ours:
                yield optuna.Trial(self.record, left._trial_id)  # noqa: SLF001
        if len(trials) < self.count and (asked := self.record.ask()).number < self.count:
            asked.set_user_attr("out", self._place)
            yield asked

    @property
    def _place(self) -> str:
        """Tells this folder from those of other machines, wherever it is moved or mounted."""
        if not (path := self.out / ".place").exists():
            files.write_text(os.urandom(8).hex(), path)
        return path.read_text()

    def _report(self, asked: optuna.Trial, trial: Trial) -> bool:
        """Returns whether there was a new validation before the last."""
        known = self.record.get_trials(deepcopy=False)[asked.number].intermediate_values
        scores = {round(10 * x / self.budget): y for x, y in trial.curve_so_far("val/return")}
        for tenth in (news := sorted(scores.keys() - known.keys())):
            asked.report(scores[tenth], tenth)
        return bool(news) and news[-1] < 9

    def _tell(self, asked: optuna.Trial, trial: Trial) -> str:
        if (scalars := trial.scalars) and SCORE in scalars:
            self._report(asked, trial)
            self.record.tell(asked, score := scalars[SCORE][-1][1])
            return f"{score:.4g} with {described(asked.params)}"
        if asked.user_attrs.get("is_pruned"):
            self.record.tell(asked, state=TrialState.PRUNED)
            return f"pruned, with {described(asked.params)}"
        self.record.tell(asked, state=TrialState.FAIL)
        reason = trial.error_path.read_text() if trial.error_path.exists() else "it has no score"
        return f"failed ({reason}), with {described(asked.params)}"


def described(params: Mapping[str, Any]) -> str:
    values = {k: f"{v:.3g}" if isinstance(v, float) else v for k, v in params.items()}
    return " ".join(f"{key}={value}" for key, value in values.items()) or "the given settings"
