"""`tune`: searches for better settings than those given, and checks them on new seeds."""

import argparse
import contextlib
import dataclasses
import json
import shlex
from typing import Any

import numpy as np

from lightning_rl._utils import files
from lightning_rl._utils.config_files import dump, leaves, load_yaml, read_config
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints.trust import users_modules
from lightning_rl.cli import main
from lightning_rl.cli.command_line import CommandLine
from lightning_rl.cli.study import stopping_like_ctrl_c
from lightning_rl.cli.trainer_cli import make_parser, parse_fit_arguments
from lightning_rl.errors import ConfigurationError, LightningRLError, require_count
from lightning_rl.studies import runner
from lightning_rl.studies.plan import Study
from lightning_rl.studies.trials import Trial
from lightning_rl.tuning import outcome
from lightning_rl.tuning.search import SCORE, Search, open_search, point_of
from lightning_rl.tuning.space import Space, ends_of, read_space, usual_space

_OF_ONE_RUN = ("ckpt_path", "run_folder", "trust", "format_version", "seed_everything")


def tune(args: list[str]) -> None:
    options, flags = _parser().parse_known_args(args)
    for name, limit in {"trials": "trials", "finalists": "trials", "jobs": "jobs"}.items():
        if getattr(options, name) is not None:
            require_size(f"--{name}", getattr(options, name), limit)
    require_size("--seeds", options.seeds, "trials", minimum=2)
    require_count("--seed_everything", options.seed, minimum=0, maximum=2**31)
    out, line = files.local_folder(options.out, "--out").absolute(), CommandLine("fit", flags)
    if taken := line.flags.keys() & {"ckpt_path", "run_folder", "trainer.default_root_dir"}:
        raise ConfigurationError(f"Each trial is a new run under --out. Remove --{taken.pop()}.")
    given = point_of({}, "0")
    contents = [read_config(path) for path in line.configs]
    plan = Study("tune", [], contents, [], [given], [], {}, [], "linear", None, flags)
    with users_modules([out] if out.exists() else []), stopping_like_ctrl_c():
        is_on_cpu = bool(runner.check_points(plan, parse_fit_arguments))
        space, budget = _space(options.space, plan, line)
        recipe = json.dumps([flags, contents, repr(space), options.seed], default=str)
        out.mkdir(parents=True, exist_ok=True)
        record = open_search(out, options.storage, options.name, recipe)
        search = Search(record, plan, space, out, options.trials, options.seed, budget)
        with runner.Pool(main, options.jobs, uses_gpus=not is_on_cpu) as pool:
            search.run(pool)
        if left := options.trials - len(search.ended):
            print(f"{left} trial(s) are with other processes. The last to end gives the result.")
            return
        with files.locked(out / ".result.lock"):
            _conclude(search, options, is_on_cpu)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lightning-rl tune",
        description="Search for better settings. All other flags are those of `fit`.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--out", required=True, help="The folder of the search. One that is there goes on.")
    add("--trials", type=int, default=20, help="The settings to try, over all processes.")
    add("--space", help="A YAML file of flags and their ranges. By default the few that matter.")
    add("--jobs", type=int, help="Trials at once. By default one a GPU, or else one a core.")
    add("--finalists", type=int, default=2, help="The best trials that run again on new seeds.")
    add("--seeds", type=int, default=5, help="How many new seeds.")
    add("--seed_everything", dest="seed", type=int, default=0, help="The seed of the search.")
    add("--storage", help="The URL of a database that several machines share, for Optuna.")
    add("--name", default="tune", help="That of the search in the storage.")
    return parser


def _space(path: str | None, plan: Study, line: CommandLine) -> tuple[Space, int]:
    """What to vary, and the budget of a trial. A mistake in either is found before any trial."""
    parser = make_parser("fit")
    built = parser.instantiate(parser.parse_args(line.completed()))
    module = next(
        (k.__name__ for k in type(built.model).__mro__ if k.__name__ in ("DQN", "PQN")), ""
    )
    if not (module and getattr(built.data, "acts_with_module", False)):
        raise ConfigurationError(
            "tune compares the scores of a DQN or a PQN in an env. For other runs, use `study`."
        )
    if line.value("trainer.limit_val_batches") == 0:
        raise ConfigurationError("tune scores by evaluation. Remove trainer.limit_val_batches=0.")
    if path is not None:
        space = read_space(path)
        ends = ({key: ends_of(each)[end] for key, each in space.items()} for end in (0, 1))
        points = [point_of(params, "") for params in ends]
        runner.check_points(dataclasses.replace(plan, points=points), parse_fit_arguments)
        return space, built.data.total_env_steps
    network = built.model.hparams["network"].get("init_args", {})
    space = usual_space(module, len(network.get("hidden_sizes", ())))
    # A flag is the user's choice, and a config is where the search starts.
    fixed = {key for key, _ in leaves(dict.fromkeys(line.flags))}
    fixed |= set() if "hidden_sizes" in network else {"model.network.hidden_sizes"}
    fixed |= {"epsilon.end"} if line.value("model.noisy_std") else set()
    for key in (space := {k: each for k, each in space.items() if k not in fixed}).copy():
        with contextlib.suppress(ConfigurationError):  # A part of the user's may lack the setting.
            distribution = space.pop(key)
            parser.parse_args(
                CommandLine("fit", [*line.args, f"--{key}={ends_of(distribution)[0]}"]).completed()
            )
            space[key] = distribution
    if not space:
        raise ConfigurationError("The flags leave nothing to search. Give a --space.")
    return space, built.data.total_env_steps


def _conclude(search: Search, options: Any, is_on_cpu: bool) -> None:
    ended, out, plan = search.ended, search.out, search.plan
    if not any(trial.value is not None for trial in ended):
        raise LightningRLError(
            f"No trial gave a score. See the log.txt of each in {out / 'trials'}."
        )
    chosen = [ended[0], *outcome.best_trials(ended, options.finalists)]
    points = [point_of(trial.params, str(trial.number)) for trial in chosen]
    seeds = range(search.seed + 1, search.seed + 1 + options.seeds)
    runs = [
        [Trial(plan, p, s, out / "reruns" / p.labels["trial"] / f"seed={s}") for s in seeds]
        for p in points
    ]
    print(f"The best trials and the given settings now run on {len(seeds)} new seeds.")
    everything = [run for of_a_point in runs for run in of_a_point]
    runner.run_trials(everything, main, options.jobs, points if is_on_cpu else ())
    finalists = [
        outcome.Finalist(trial.number, trial.params, np.array([*map(_score, reruns)]))
        for trial, reruns in zip(chosen, runs, strict=True)
    ]
    best = outcome.winner(finalists[0], finalists[1:])
    verdict = f"Trial {best.number} beats the given settings. best.yaml has its settings."
    if not best.number:
        verdict = (
            f"These {len(seeds)} seeds show no gain over the given settings, so best.yaml has "
            "those. More --seeds can show a smaller gain."
        )
    print(report := "\n".join([*map(str, finalists), verdict]))
    files.write_text(report + "\n", out / "result.txt")
    parser, arguments = make_parser("fit"), plan.arguments(point_of(best.params, ""))[1:]
    parsed = parser.parse_args(CommandLine("fit", arguments).completed())
    settings = load_yaml(parser.dump(parsed, skip_unset=False))
    files.write_text(
        dump({k: v for k, v in settings.items() if k not in _OF_ONE_RUN}), out / "best.yaml"
    )
    outcome.draw_settings(search.record, search.space, out / "settings.png")
    print("settings.png shows which settings mattered. To train with the result:")
    print(f"  lightning-rl fit --config {shlex.quote(str(out / 'best.yaml'))}")


def _score(trial: Trial) -> float:
    return (trial.scalars or {}).get(SCORE, [(0, np.nan)])[-1][1]
