"""`study`: runs a sweep over settings and seeds, and writes its tables and its figure."""

import re
import signal
import sys
from pathlib import Path

from lightning_rl._utils import files
from lightning_rl._utils.sizes import require_size
from lightning_rl._utils.yaml_text import read_value
from lightning_rl.cli import main
from lightning_rl.cli.parser import Parser
from lightning_rl.cli.trainer_cli import parse_fit_arguments
from lightning_rl.errors import ConfigurationError, LightningRLError
from lightning_rl.studies import ownership
from lightning_rl.studies.checks import check_points
from lightning_rl.studies.figure import write_figure
from lightning_rl.studies.imports import no_imports_from
from lightning_rl.studies.plan import Point, Settings, Study, read_study
from lightning_rl.studies.results import Results
from lightning_rl.studies.runner import run_trials
from lightning_rl.studies.tables import write_tables
from lightning_rl.studies.trials import Command, Trial, trials_of


def run(args: list[str]) -> None:
    parser = Parser(prog="lightning-rl study", description=__doc__, allow_abbrev=False)
    parser.add_argument("file", help="A study file, or a shipped one such as studies/td_width.")
    parser.add_argument("--out", required=True, help="The folder for the trials and the results.")
    parser.add_argument(
        "--jobs", type=int | None, help="Trials at once. By default one a GPU, or else one a core."
    )
    parser.add_argument("--shard", default="0/1", help="I/N runs part I of N, counting from 0.")
    parser.add_argument("--seeds", type=int | None, help="Seeds a point, in place of the file's.")
    parser.add_argument(
        "--set", action="append", default=[], help="KEY=VALUE: a setting of `fit` for every trial."
    )
    options = parser.parse_args(args)
    jobs = None if options.jobs is None else require_size("--jobs", options.jobs, "jobs")
    shard, shards = _shard(options.shard)
    out = files.local_folder(options.out, "--out").absolute()
    study = read_study(options.file, seeds=options.seeds, overrides=_overrides(options.set))
    with no_imports_from(out, study, main) as command:
        on_cpu = check_points(study, parse_fit_arguments)
        with ownership.owning(out, shard, shards):
            trials = trials_of(study, out)
            for trial in trials:
                trial.require_unchanged()
            mine = trials[shard::shards]
            _run_until_stopped(mine, command, jobs, on_cpu)
            _report(study, trials, out)
    print(f"The tables and the figure are in {out}")
    if failed := sum(trial.status != "finished" for trial in mine):
        raise LightningRLError(
            f"{failed} of {len(mine)} trials failed. See the log.txt of each; the same command "
            "tries them again."
        )


def _report(study: Study, trials: list[Trial], out: Path) -> None:
    with ownership.taking_turns(out):  # Shards may end together.
        results = Results(study, trials)
        print(f"\n{write_tables(results, out)}")
        write_figure(results, out)


def _overrides(texts: list[str]) -> Settings:
    overrides = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise ConfigurationError(f"--set must be KEY=VALUE, but is {text!r}.")
        overrides[key] = read_value(value)
    return overrides


def _run_until_stopped(
    trials: list[Trial], command: Command, jobs: int | None, on_cpu: set[Point]
) -> None:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_trials(trials, command, jobs, on_cpu)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,18})/(\d{1,18})", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise ConfigurationError(f"--shard must be I/N with I from 0 to N - 1, but is {text!r}.")
    return int(match[1]), int(match[2])
