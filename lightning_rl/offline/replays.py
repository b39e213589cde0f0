"""The replay that a run of ours has saved, as a `Log`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lightning_rl.checkpoints import storing
from lightning_rl.data.replay.storage import StepStorage
from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.log import Log
from lightning_rl.spaces import Spaces
from lightning_rl.steps import Steps


@storing.reading_entries()
def read_replay(last: Path) -> Log:
    """`last` is the run's `last.ckpt`. The steps of all its ranks and envs are laid end to end."""
    checkpoint = storing.read_file(last)
    section = storing.check_format(checkpoint)
    listed, storages = section.get("side_files") or {"ranks": 0}, []
    for rank in range(listed["ranks"]):
        path = last.parent / Path(listed["folder"]).name / f"rank{rank}.pt"
        state = storing.read_file(path, mapped=True)
        storing.check_version(state)
        replay = (state["data"] or {}).get("replay")
        if replay and "capacity" not in replay:  # That marks a buffer of the user's.
            storages.append(StepStorage.reader(replay["storage"]))
    count = sum(len(each.stored_rows) * each.num_envs for each in storages)
    if not count:
        raise ConfigurationError(
            f"{last} has no replay to read. Name the folder of a run that kept one, with an "
            "OnlineDataModule and its default buffer, or write a log with `record`."
        )
    log = Log.of(Spaces(section["spaces"]), _steps(storages), count, storages[0].frame_stack)
    if "next_action_mask" in log.storage.columns:
        log.action_masks = np.roll(log.column("next_action_mask"), 1, axis=0)
        log.action_masks[log.bounds[:-1]] = True
        log.notes.append(
            "A replay keeps no mask for an episode's first step, so all is legal there."
        )
    if any(each.stored_rows.start for each in storages):
        log.notes.append("The replay had dropped its oldest steps, so some episodes start midway.")
    settings = checkpoint["datamodule_hyper_parameters"]
    if settings.get("clip_rewards"):
        log.warnings.append("The run clipped its rewards, so all values are in clipped units.")
    return log


def _steps(storages: Sequence[StepStorage]) -> Iterator[Steps]:
    for storage in storages:
        left = len(storage.stored_rows) * storage.num_envs
        for steps in storage.steps(storage.stored_rows, 1024, lanes=1):
            left -= len(steps.reward)
            steps.truncated[-1] |= (not left) & ~steps.terminated[-1]
            yield steps._replace(explored=None)
