"""`study`: runs a sweep over settings and seeds, and writes its tables and its figure."""

import contextlib
import re
import signal
import sys
from collections.abc import Iterator

from lightning_rl._utils import files
from lightning_rl._utils.config_files import read_value
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints.trust import users_modules
from lightning_rl.cli import main
from lightning_rl.cli.trainer_cli import parse_fit_arguments
from lightning_rl.errors import ConfigurationError, LightningRLError
from lightning_rl.studies import runner
from lightning_rl.studies.figure import write_figure
from lightning_rl.studies.plan import Settings, read_study
from lightning_rl.studies.report import Results, write_tables
from lightning_rl.studies.trials import trials_of


def study(
    file: str,
    out: str,
    *,
    jobs: int | None = None,
    shard: str = "0/1",
    seeds: int | None = None,
    set: list[str] | None = None,
) -> None:
    """Run a sweep over settings and seeds, and write its tables and its figure.

    Args:
        file: A study file, or a shipped one such as studies/td_width.
        out: The folder for the trials and the results. A study that is there goes on.
        jobs: Trials at once. By default one a GPU, or else one a core.
        shard: I/N runs part I of N, counting from 0.
        seeds: Seeds a point, in place of the file's.
        set: KEY=VALUE, a setting of `fit` for every trial. It may be given several times.
    """
    jobs = None if jobs is None else require_size("--jobs", jobs, "jobs")
    part, parts = _shard(shard)
    folder = files.local_folder(out, "--out").absolute()
    plan = read_study(file, seeds=seeds, overrides=_overrides(set or []))
    with users_modules([folder] if folder.exists() else []):  # The folder may be a stranger's.
        on_cpu = runner.check_points(plan, parse_fit_arguments)
        with runner.owning(folder, part, parts):
            trials = trials_of(plan, folder)
            for trial in trials:
                trial.require_unchanged()
            mine, is_outdated = trials[part::parts], any(trial.is_outdated for trial in trials)
            if not is_outdated:
                with stopping_like_ctrl_c():
                    runner.run_trials(mine, main, jobs, on_cpu)
            with runner.taking_turns(folder):  # Shards may end together.
                results = Results(plan, trials)
                print(f"\n{write_tables(results, folder)}")
                write_figure(results, folder)
    print(f"The tables and the figure are in {folder}")
    lacking = sum(trial.status != "finished" for trial in mine)
    if lacking and is_outdated:
        raise ConfigurationError(
            f"{lacking} trial(s) were not run, as those in {folder} began under the defaults of "
            "an older version, and new ones would not be comparable. Choose another --out, or "
            "finish the study with that version."
        )
    if lacking:
        raise LightningRLError(
            f"{lacking} of {len(mine)} trials failed or diverged. See the log.txt of each; the "
            "same command tries them again."
        )


def _overrides(texts: list[str]) -> Settings:
    overrides = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise ConfigurationError(f"--set must be KEY=VALUE, but is {text!r}.")
        overrides[key] = read_value(value)
    return overrides


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,18})/(\d{1,18})", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise ConfigurationError(f"--shard must be I/N with I from 0 to N - 1, but is {text!r}.")
    return int(match[1]), int(match[2])


@contextlib.contextmanager
def stopping_like_ctrl_c() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)
