"""What can be done with a policy and a log: `record`, `estimate` and `predict_table`."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from json import dumps
from pathlib import Path
from typing import Any, Literal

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
from lightning_rl.offline import sources
from lightning_rl.offline.estimates import (
    NOT_COVERED,
    UPDATES,
    Appraisal,
    Estimate,
    appraise,
    appraise_actions,
)
from lightning_rl.offline.findings import Interval, written
from lightning_rl.offline.log import Log
from lightning_rl.offline.recording import record_episodes
from lightning_rl.offline.sources import MINARI_ID, TABLE_SUFFIXES, name_of, read_log
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.play import saved_env, saved_policy
from lightning_rl.spaces.table_terms import Labels, listed
from lightning_rl.steps import Steps
from lightning_rl.types import Array, Frame

__all__ = ["estimate", "predict_table", "record"]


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
    ckpt_path: str | None = None,
    source: str | Frame | None = None,
    *,
    action: str | None = None,
    proposed: str | None = None,
    gamma: float | None = None,
    table: TableOptions | None = None,
    updates: int = UPDATES,
    seed: int = 0,
    json: bool = False,
    trust: bool = False,
) -> Estimate:
    """Judge from a log what a policy is worth, and what it gains over the logged decisions.

    Args:
        ckpt_path: A policy's checkpoint, such as best.ckpt.
        source: A table, a Minari dataset's id or folder, or a run's folder.
        action: In place of a checkpoint, the action that is always taken.
        proposed: In place of a checkpoint, the table's column of the actions to judge.
        gamma: The discount per step, where there is no checkpoint. By default 0.99.
        table: How to read a table, such as --table.reward profit.
        updates: The most updates of any networks that are fitted.
        seed: Seeds those networks.
        json: Print one JSON object, and send all else to the standard error.
        trust: Allow imports from the checkpoint's own folder.
    """
    require_count("--updates", updates)
    require_count("--seed", seed, minimum=0)
    if source is None or [ckpt_path, action, proposed].count(None) != 2:
        raise ConfigurationError(
            "Give --source, and just one of --ckpt_path, --action and --proposed."
        )
    if ckpt_path is not None and gamma is not None:
        raise ConfigurationError("A checkpoint brings its own discount. Remove --gamma.")
    gamma, table = (
        require_between("--gamma", 0.99 if gamma is None else gamma, 0, 1),
        table or TableOptions(),
    )
    with (
        contextlib.redirect_stdout(sys.stderr if json else sys.stdout),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # More only slow a small network down.
        if ckpt_path is None:
            log = read_log(source, table, proposed=proposed)
            print(log.summary(name_of(source)), flush=True)
            found = appraise_actions(log, _given_actions(log, action), gamma, seed, updates)
        else:
            model, data = stack.enter_context(saved_policy(ckpt_path, trust=trust))
            log = read_log(source, _as_in_training(table, data, source), model.spaces)
            last = Path(ckpt_path).resolve().with_name("last.ckpt")
            if Path(name_of(source)).resolve() in (last, last.parent):
                model.seen_episodes = {"source": log.name}  # It is the run's own replay.
            print(log.summary(name_of(source)), flush=True)
            found, gamma = appraise(log, model, seed, updates), model.gamma
        print(_in_words(found, log, gamma), flush=True)
    for warning in (result := found.estimate(log)).warnings:
        warn(warning)
    if json:
        print(dumps(result._asdict()))
    return result


def _as_in_training(table: TableOptions, data: Mapping[str, Any], source: Any) -> TableOptions:
    """The model knows its columns, but not how its table's episodes and propensities were meant."""
    saved = data.get("table") or {}
    if table.propensity is None and Path(name_of(source)).name == Path(data.get("source", "")).name:
        table = dataclasses.replace(table, propensity=saved.get("propensity"))
    unnamed = [role for role in ("episode", "step", "propensity") if getattr(table, role) is None]
    return dataclasses.replace(
        table,
        **{role: "" for role in unnamed if saved.get(role) == ""},  # type: ignore[arg-type]
        stops_terminate=table.stops_terminate or saved.get("stops_terminate", False),
    )


def _given_actions(log: Log, action: str | None) -> Array | int:
    if action is not None:
        labels = Labels("action", log.labels)
        if (index := labels.find(action)) is None:
            raise ConfigurationError(f"The log has no action {action!r}, but {listed(log.labels)}.")
        return index
    if log.proposed is None:
        raise ConfigurationError("--proposed names a column, so --source must be a table.")
    return log.proposed


def _in_words(found: Appraisal, log: Log, gamma: float) -> str:
    def worth(interval: Interval, doubts: Sequence[str] = ()) -> str:
        ends = f"{written(interval.low)} to {written(interval.high)}"
        return (
            f"unknown; this log's guess of {ends} is not to be relied on"
            if doubts
            else f"{written(interval.mean)} ({ends})"
        )

    policy = found.policy
    rows = {
        "under the policy": worth(policy.value, found.doubts),
        "as it was logged": worth(policy.logged),
    }
    rows |= {
        f"always {name}": worth(each.value)
        for name, each in found.constants.items()
        if not each.doubts()
    }
    both = f"The fitted estimate is {written(policy.fitted)}, and the doubly robust one "
    both += f"{worth(policy.doubly_robust)}."
    discounted = f", discounted by {gamma:g} a step" * log.looks_ahead
    lines = [
        f"\nThe mean return from the log's first states{discounted}, with 95% intervals:",
        *(f"  {name + ':':<20} {text}" for name, text in rows.items()),
        f"\n{found.verdict}",
        found.method,
        *["All count what would have followed where an episode merely stops."]
        * bool(log.is_cut.any()),
        *[both] * (not found.doubts),
        NOT_COVERED,
    ]
    return "\n".join(lines)


def predict_table(
    model: DQN | PQN,
    source: files.PathLike | Frame,
    output: files.PathLike | None = None,
    *,
    decimal: Literal["point", "comma"] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a table again with the best action and the Q-values beside each row, and return where.

    Args:
        model: A trained policy, in evaluation mode.
        source: A file or a data frame with the columns that the model observes.
        output: A .csv or .parquet file. By default predictions.csv.
        decimal: The decimal mark, for a file that does not show which it is.
        overwrite: Replace the output if it exists.
    """
    table = sources.as_table(source)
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

    rows = predict_table(table, path, model.spaces, q_values, decimal)
    print(f"Wrote the best action and the Q-values beside {rows:,} rows to {path}")
    return path
