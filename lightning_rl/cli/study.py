"""`study`: runs a sweep over settings and seeds, and writes its tables and its figure."""

import re
import signal
import sys
from pathlib import Path

from filelock import FileLock
from jsonargparse import Namespace

from lightning_rl._base.yaml_text import read_value
from lightning_rl.cli import main
from lightning_rl.cli.parser import Parser
from lightning_rl.cli.trainer_cli import parse_fit_arguments
from lightning_rl.errors import ConfigurationError, LightningRLError, optional_count
from lightning_rl.studies.figure import write_figure
from lightning_rl.studies.plan import read_study
from lightning_rl.studies.results import Results
from lightning_rl.studies.runner import run_trials
from lightning_rl.studies.tables import write_tables
from lightning_rl.studies.trials import Trial, trials_of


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
    jobs = optional_count("--jobs", options.jobs)
    shard, shards = _shard(options.shard)
    pairs = (text.partition("=") for text in options.set)
    overrides = {key: read_value(value) for key, _, value in pairs}
    study = read_study(options.file, seeds=options.seeds, overrides=overrides)
    out = Path(options.out).expanduser().absolute()
    trials = trials_of(study, out)
    for trial in trials:
        trial.require_unchanged()
    for settings in parse_fit_arguments([study.arguments(point) for point in study.points]):
        _require_fit_for_a_trial(settings)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(f"Cannot create {out}: {error.strerror}. Mend --out.") from error

    mine = trials[shard::shards]
    _run_until_stopped(mine, jobs)
    with FileLock(out / ".lock"):  # Shards may end together.
        results = Results(study, trials)
        print(f"\n{write_tables(results, out)}")
        write_figure(results, out)
    print(f"The tables and the figure are in {out}")
    if failed := sum(trial.status != "finished" for trial in mine):
        raise LightningRLError(
            f"{failed} of {len(mine)} trials failed. See the log.txt of each; the same command "
            "tries them again."
        )


def _require_fit_for_a_trial(settings: Namespace) -> None:
    needs = {
        "trainer.devices": ((1, "1"), "runs on one device; --jobs runs several trials at once"),
        "trainer.num_nodes": ((1,), "runs on one node; --shard spreads the trials"),
        "trainer.logger": ((None, True), "is measured from its default TensorBoard events"),
        "data.init_args.seed": ((None,), "takes its seed from `seeds`"),
    }
    for key, (allowed, reason) in needs.items():
        if settings.get(key) not in allowed:
            raise ConfigurationError(
                f"Remove {key} from the study and its config: a trial {reason}."
            )


def _run_until_stopped(trials: list[Trial], jobs: int | None) -> None:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_trials(trials, main, jobs)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise ConfigurationError(f"--shard must be I/N with I from 0 to N - 1, but is {text!r}.")
    return int(match[1]), int(match[2])
