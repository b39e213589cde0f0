"""`record`: writes a policy's episodes as a table or a Minari dataset."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
from lightning.pytorch import LightningDataModule

from lightning_rl._utils import files
from lightning_rl._utils.seeds import Stream, chance_of_its_own, derive_seed
from lightning_rl._utils.sizes import LIMITS, require_size
from lightning_rl.checkpoints import storing
from lightning_rl.cli.parser import Parser
from lightning_rl.envs.saved import saved_source
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError, require_between, require_count, require_extra
from lightning_rl.modules import NeuralTD, load_any_module
from lightning_rl.offline.recording import record_episodes
from lightning_rl.offline.sources import MINARI_ID, TABLE_SUFFIXES
from lightning_rl.spaces import Spaces
from lightning_rl.steps import Steps

_EPISODES = 100


def run(args: list[str]) -> None:
    options = _parser().parse_args(args)
    is_table = Path(options.output).suffix.lower() in TABLE_SUFFIXES
    if not (is_table or MINARI_ID.fullmatch(Path(options.output).name)):
        raise ConfigurationError(
            f"--output is {options.output}. End it in .csv or .parquet for a table, or in a "
            "version, as in my-log-v0, for a Minari dataset."
        )
    if is_table and (path := files.local_path(options.output, "--output")).exists():
        raise ConfigurationError(f"{path} exists already. Name another --output, or delete it.")
    require_extra(*(("offline", "polars") if is_table else ("minari", "minari")), "This --output")
    count = options.episodes if options.env_steps else options.episodes or _EPISODES
    if count is not None:
        require_size("--episodes", count, "episodes")
    budget = LIMITS["total_env_steps"] if options.env_steps is None else options.env_steps
    limits = {"env_steps": budget, "max_episode_steps": options.max_episode_steps}
    limits = {name: require_size(f"--{name}", n, "total_env_steps") for name, n in limits.items()}
    seed = require_count("--seed", options.seed, minimum=0)

    model, checkpoint = load_any_module(options.ckpt_path), storing.read_file(options.ckpt_path)
    if isinstance(model, NeuralTD):
        raise ConfigurationError(f"{options.ckpt_path} holds values and no policy to record.")
    with storing.reading_entries():
        settings = checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {})
        source = saved_source(settings, options.env)
    policy = model.greedy_policy
    policy.epsilon = require_between("--epsilon", options.epsilon, 0, 1)
    scores: list[tuple[float, int]] = []

    def scored(episodes: Iterable[tuple[Steps, Any]]) -> Iterator[tuple[Steps, Any]]:
        for steps, mask in episodes:
            scores.append((float(steps.reward.sum()), len(steps.reward)))
            yield steps, mask

    with chance_of_its_own(derive_seed(seed, Stream.RECORDING)), closing(source.make(1)) as envs:
        model.set_spaces(envs.spaces.description)
        episodes = scored(itertools.islice(record_episodes(envs, policy, seed, **limits), count))
        write = _write_table if is_table else _write_dataset
        path = write(episodes, envs.spaces, options.output, source)
    total, steps = map(sum, zip(*scores, strict=True))
    print(
        f"Wrote {steps:,} steps in {len(scores):,} episodes, with a mean score of "
        f"{total / len(scores):g}, to {path}"
    )


def _write_table(episodes: Iterable[Any], spaces: Spaces, output: str, _: EnvSource) -> Path:
    from lightning_rl.offline.tables.episodes import as_table
    from lightning_rl.offline.tables.writing import write_table

    path = files.local_path(output, "--output")
    write_table(as_table(episodes, spaces), path)
    return path


def _write_dataset(episodes: Iterable[Any], spaces: Spaces, output: str, source: EnvSource) -> Path:
    from lightning_rl.offline.minari_datasets import write_dataset

    is_plain = isinstance(source.env, str) and not any(source.settings.values())
    return write_dataset(
        episodes, spaces, output, gym.registry.get(source.name) if is_plain else None
    )


def _parser() -> Parser:
    parser = Parser(prog="lightning-rl record", description=__doc__, allow_abbrev=False)
    parser.add_argument("--ckpt_path", required=True, help="A checkpoint, such as best.ckpt.")
    parser.add_argument(
        "--output",
        required=True,
        help="A .csv or .parquet file, a Minari id like my-log-v0, or a folder like ./my-log-v0.",
    )
    parser.add_argument(
        "--episodes", type=int | None, help=f"By default {_EPISODES}, unless --env_steps is given."
    )
    parser.add_argument("--env_steps", type=int | None, help="Stop after this many steps in all.")
    parser.add_argument("--epsilon", type=float, default=0.0, help="How often to act at random.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the episodes.")
    parser.add_argument("--env", help="An id or a factory's path, for the saved env and wrappers.")
    parser.add_argument(
        "--max_episode_steps", type=int, default=27_000, help="Env steps that end an episode."
    )
    parser.add_argument(
        "--trust", action="store_true", help="Allow imports from the checkpoint's own folder."
    )
    return parser
