"""What can be done with a policy and a log: `record`, `estimate` and `predict_table`."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator
from json import dumps
from pathlib import Path
from typing import Literal

import gymnasium as gym
import torch

from lightning_rl._utils import files
from lightning_rl._utils.files import output_path
from lightning_rl._utils.seeds import Stream, chance_of_its_own, derive_seed
from lightning_rl._utils.sizes import LIMITS, require_size
from lightning_rl.data.defaults import EPISODE_CAP
from lightning_rl.errors import (
    ConfigurationError,
    require_between,
    require_count,
    require_extra,
    warn,
)
from lightning_rl.modules import DQN, PQN
from lightning_rl.offline.estimates import UPDATES, Estimate, estimate_on
from lightning_rl.offline.log_networks import LARGE_OBSERVATION_BYTES
from lightning_rl.offline.recording import record_episodes
from lightning_rl.offline.sources import MINARI_ID, TABLE_SUFFIXES, read_log
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.play import saved_env, saved_policy
from lightning_rl.steps import Steps
from lightning_rl.types import Array

__all__ = ["estimate", "predict_table", "record"]

_NOT_COVERED = (
    "The interval covers the chance in which episodes were logged. It does not cover what the "
    "deciders knew and the log does not show, a world that has changed since, an error of the "
    "fitted network, or the optimism of judging a policy on the log that it learnt from."
)


def record(
    ckpt_path: str,
    output: str,
    *,
    episodes: int | None = None,
    env_steps: int | None = None,
    epsilon: float = 0.0,
    seed: int = 0,
    env: str | None = None,
    max_episode_steps: int = EPISODE_CAP,
    overwrite: bool = False,
    trust: bool = False,
) -> Path:
    """Write a checkpoint's episodes as a table or a Minari dataset, and return where.

    Args:
        ckpt_path: A policy's checkpoint, such as best.ckpt.
        output: A .csv or .parquet file, a Minari id like my-log-v0, or a folder like ./my-log-v0.
        episodes: By default 100, unless `env_steps` is given.
        env_steps: Stop after this many steps in all.
        epsilon: The probability of a random action.
        seed: Seeds the episodes.
        env: An id or a factory's path, in place of the saved env and its wrappers.
        max_episode_steps: Env steps that end an episode.
        overwrite: Replace the table if it exists. A dataset is never replaced.
        trust: Allow imports from the checkpoint's own folder.
    """
    if is_table := Path(output).suffix.lower() in TABLE_SUFFIXES:
        path = output_path(output, overwrite=overwrite)
    elif not MINARI_ID.fullmatch(Path(output).name):
        raise ConfigurationError(
            f"--output is {output}. End it in .csv or .parquet for a table, or in a version, as "
            "in my-log-v0, for a Minari dataset."
        )
    require_extra(*(("offline", "polars") if is_table else ("minari", "minari")), "This --output")
    if env_steps is None:
        env_steps, episodes = LIMITS["total_env_steps"], 100 if episodes is None else episodes
    if episodes is not None:
        require_size("--episodes", episodes, "episodes")
    limits = {"env_steps": env_steps, "max_episode_steps": max_episode_steps}
    limits = {name: require_size(f"--{name}", n, "total_env_steps") for name, n in limits.items()}
    require_count("--seed", seed, minimum=0)
    require_between("--epsilon", epsilon, 0, 1)
    rewards: list[Array] = []

    def played() -> Iterator[tuple[Steps, Array | None]]:
        policy = model.greedy_policy
        policy.epsilon = epsilon
        for episode in itertools.islice(record_episodes(envs, policy, seed, **limits), episodes):
            rewards.append(episode[0].reward)
            yield episode

    with (
        saved_policy(ckpt_path, trust=trust) as (model, data),
        chance_of_its_own(derive_seed(seed, Stream.RECORDING)),
        contextlib.closing((source := saved_env(ckpt_path, data, env)).make(1)) as envs,
    ):
        model.set_spaces(envs.spaces.description)
        if is_table:
            from lightning_rl.offline.tables.writing import as_table, write_table

            write_table(as_table(played(), envs.spaces), path)
        else:
            from lightning_rl.offline.minari_datasets import write_dataset

            is_plain = isinstance(source.env, str) and not any(source.settings.values())
            spec = gym.registry.get(source.name) if is_plain else None
            path = write_dataset(played(), envs.spaces, output, spec)
    mean = sum(float(each.sum()) for each in rewards) / len(rewards)
    print(
        f"Wrote {sum(map(len, rewards)):,} steps in {len(rewards):,} episodes, with a mean score "
        f"of {mean:g}, to {path}"
    )
    return path


def estimate(
    ckpt_path: str,
    source: str,
    *,
    table: TableOptions | None = None,
    updates: int = UPDATES,
    seed: int = 0,
    json: bool = False,
    trust: bool = False,
) -> Estimate:
    """Judge from a log what a checkpoint's policy is worth, by fitted Q evaluation.

    Args:
        ckpt_path: A policy's checkpoint, such as best.ckpt.
        source: A table, a Minari dataset's id or folder, or a run's folder.
        table: How to read a table, such as --table.reward profit.
        updates: Updates of each network that is fitted.
        seed: Seeds those networks.
        json: Print one JSON object, and send all else to the standard error.
        trust: Allow imports from the checkpoint's own folder.
    """
    require_count("--updates", updates)
    require_count("--seed", seed, minimum=0)
    with (
        contextlib.redirect_stdout(sys.stderr if json else sys.stdout),
        saved_policy(ckpt_path, trust=trust) as (model, data),
    ):
        # The model knows its columns, but not how its table's episodes were meant.
        table, saved = table or TableOptions(), data.get("table") or {}
        table = dataclasses.replace(
            table,
            step="" if table.step is None and saved.get("step") == "" else table.step,
            stops_terminate=table.stops_terminate or saved.get("stops_terminate", False),
        )
        log = read_log(source, table, model.spaces)
        print(log.summary(source), flush=True)
        threads = torch.get_num_threads()
        if log.spaces.observation_bytes <= LARGE_OBSERVATION_BYTES:
            torch.set_num_threads(1)  # More only slow a small network down.
        try:
            found = estimate_on(log, model, seed, updates)
        finally:
            torch.set_num_threads(threads)
        print(_report(found, model.gamma, is_cut=bool(log.is_cut.any())), flush=True)
    for warning in found.warnings:
        warn(warning)
    if json:
        print(dumps(found._asdict()))
    return found


def _report(found: Estimate, gamma: float, *, is_cut: bool) -> str:
    interval = f"{found.low:,.5g} to {found.high:,.5g}"
    worth = f"{found.value:,.5g}, with a 95% interval from {interval}"
    if not found.reliable:
        worth = f"unknown; this log's guess of {interval} is not to be relied on"
    lines = [
        f"\nThe mean return from the log's first states, discounted by {gamma:g} a step:",
        f"  under the policy:    {worth}",
        f"  as it was logged:    {found.logged_value:,.5g}",
        *(["Both count what would have followed where an episode merely stops."] if is_cut else []),
        _NOT_COVERED,
    ]
    return "\n".join(lines)


def predict_table(
    model: DQN | PQN,
    source: files.PathLike,
    output: files.PathLike | None = None,
    *,
    decimal: Literal["point", "comma"] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a table again with the best action and the Q-values beside each row, and return where.

    Args:
        model: A trained policy, in evaluation mode.
        source: A CSV or Parquet file with the columns that the model observes.
        output: A .csv or .parquet file. By default predictions.csv.
        decimal: The decimal mark, for a file that does not show which it is.
        overwrite: Replace the output if it exists.
    """
    require_extra("offline", "polars", "Reading a table")
    from lightning_rl.offline.tables.writing import predict_table

    path = output_path(output, default="predictions.csv", overwrite=overwrite)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ConfigurationError(f"For a table, --output must end in .csv or .parquet, not {path}.")
    if model.spaces is None:
        raise ConfigurationError("The model does not know its columns. Fit it on a datamodule.")

    @torch.no_grad()
    def q_values(batches: Iterable[Array]) -> Array:
        tensors = (torch.from_numpy(batch).to(model.device) for batch in batches)
        return torch.cat([model.predict_step(each)["q_values"] for each in tensors]).cpu().numpy()

    source = files.local_path(source, "--observations")
    rows = predict_table(source, path, model.spaces, q_values, decimal)
    print(f"Wrote the best action and the Q-values beside {rows:,} rows to {path}")
    return path
