"""Minari's datasets, read and written through Minari itself."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import Space, spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import concatenate, create_empty_array
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

from lightning_rl.envs.reading import MASK_KEY, Reading, describe_spaces
from lightning_rl.errors import ConfigurationError, LightningRLError, NonFiniteError
from lightning_rl.offline.log import Log
from lightning_rl.spaces import Description, Spaces
from lightning_rl.steps import Steps


def read_dataset(name: str, path: Path, like: Spaces | None) -> Log:
    """From the folder `path`, or else from the local dataset with the id `name`."""
    folder = path if path.is_dir() else get_dataset_path(name)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not folder.is_dir():
        raise ConfigurationError(
            f"There is no Minari dataset {name} in {get_dataset_path()}. Check the id, or fetch it "
            f"with `minari download {name}`."
        )
    try:
        if not MinariStorage.read_raw_metadata(folder).keys() >= {
            "observation_space",
            "action_space",
        }:
            raise ValueError("it does not state its spaces, and Minari would run its env for them")
        dataset = minari.MinariDataset(folder)
        if like is None or like.description["observation"].get("is_row"):
            like = Spaces(
                describe_spaces(dataset.observation_space, dataset.action_space, Reading.of({}))
            )
        like.require_discrete_actions()
        if not dataset.total_steps:
            raise ValueError("it has no steps")
        masks: list[Any] = []
        log = Log.of(like, _steps(dataset, like, masks), dataset.total_steps)
    except LightningRLError:
        raise
    except (ValueError, LookupError, OSError, AssertionError, ImportError) as error:
        raise ConfigurationError(f"The Minari dataset {name} cannot be read: {error}") from error
    if masks and all(each is not None for each in masks):
        log.action_masks = np.concatenate(masks)
    return log


def _steps(dataset: minari.MinariDataset, like: Spaces, masks: list[Any]) -> Iterator[Steps]:
    """It adds each episode's action masks to `masks`."""
    actions = like.action_rows(np.arange(like.require_discrete_actions()))
    indices = {tuple(np.ravel(action).tolist()): index for index, action in enumerate(actions)}
    for episode in dataset.iterate_episodes():
        if not (count := len(episode)):
            continue
        rows = like.rows_of(episode.observations)
        if len(rows) != count + 1:
            raise ValueError(
                f"episode {episode.id} has {len(rows)} observations for {count} steps, and needs "
                "one more: that which its last step led to."
            )
        seen = np.stack([like.encode(row) for row in rows])
        if not (np.isfinite(seen).all() and np.isfinite(episode.rewards).all()):
            raise NonFiniteError(f"Episode {episode.id} holds NaN or an infinite value. Fix it.")
        given = [row[like.mask_key] for row in rows] if like.mask_key else None
        given = (episode.infos or {}).get(MASK_KEY, given)
        legal = None
        if given is not None and len(given) == count + 1:
            legal = np.array([like.mask(each, MASK_KEY) for each in given], bool)
        masks.append(None if legal is None else legal[:-1])
        taken: Any = episode.actions
        taken = like.dimensions.rows_of(taken, count) if like.dimensions else taken
        taken = np.reshape(taken, (count, -1)).tolist()
        terminated, truncated = np.array([episode.terminations, episode.truncations], bool)
        truncated[-1] |= not terminated[-1]
        action = np.array([indices[tuple(each)] for each in taken])
        fields = (
            seen[:-1],
            action,
            seen[1:],
            np.asarray(episode.rewards, float),
            terminated,
            truncated,
        )
        steps = Steps(*(field[:, None] for field in fields))
        yield steps if legal is None else steps._replace(next_action_mask=legal[1:, None])


def write_dataset(
    episodes: Iterable[tuple[Steps, Any]], like: Spaces, name: str, env_spec: EnvSpec | None
) -> Path:
    """`name` is an id, or the path of a new folder. Each episode comes with its first mask."""
    is_path = name.startswith((".", "~")) or Path(name).is_absolute()
    folder = Path(name).expanduser().absolute() if is_path else get_dataset_path(name)
    if folder.exists():
        raise ConfigurationError(f"{folder} exists already. Name another dataset, or delete it.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder.parent))
    space = like.nest((_space(leaf.description) for leaf in like.leaves), _joined)
    action_space = _space(like.description["action"])
    try:
        (draft / "new").mkdir()  # With the usual permissions, which a temporary folder lacks.
        storage = MinariStorage.new(
            draft / "new" / "data",
            observation_space=space,
            action_space=action_space,
            env_spec=env_spec,
            jpeg_encoding=False,
        )
        identity = {"dataset_id": folder.name if is_path else name}
        storage.update_metadata({**identity, "minari_version": minari.__version__})
        storage.update_episodes(_buffer(*each, like, space) for each in episodes)
        (draft / "new").rename(folder)
    finally:
        shutil.rmtree(draft)
    return folder


def _buffer(steps: Steps, first_mask: Any, like: Spaces, space: Space[Any]) -> EpisodeBuffer:
    seen = [like.decode(code) for code in (*steps.observation[:, 0], steps.next_observation[-1, 0])]
    blank: Any = create_empty_array(space, len(seen))
    infos = None
    if first_mask is not None and steps.next_action_mask is not None:
        infos = {MASK_KEY: np.vstack([first_mask, steps.next_action_mask[:, 0]]).astype(np.int8)}
    columns: Any = {
        "observations": concatenate(space, seen, blank),
        "actions": like.env_actions(steps.action[:, 0]),
        "rewards": steps.reward[:, 0],
        "terminations": steps.terminated[:, 0],
        "truncations": steps.truncated[:, 0],
    }
    return EpisodeBuffer(**columns, infos=infos)


def _joined(kind: str, parts: dict[Any, Space[Any]]) -> Space[Any]:
    return spaces.Dict(list(parts.items())) if kind == "Dict" else spaces.Tuple(parts.values())


def _space(space: Description) -> Space[Any]:
    if "parts" in space:
        return _joined(space["type"], {key: _space(part) for key, part in space["parts"]})
    if space["type"] == "Discrete":
        return spaces.Discrete(space["n"], start=space["start"])
    if space["type"] == "Box":
        shape, dtype = tuple(space["shape"]), space.get("stored_as") or space["dtype"]
        ends = space.get("low", -np.inf), space.get("high", np.inf)
        low, high = (np.resize(end, shape).astype(dtype) for end in ends)
        return spaces.Box(low, high, shape, dtype)
    shape = space.get("env_shape", space.get("shape"))
    if space["type"] == "MultiBinary":
        return spaces.MultiBinary(shape)
    sizes, starts = space.get("sizes") or space["n"], space.get("starts", space.get("start"))
    return spaces.MultiDiscrete(np.reshape(sizes, shape), start=np.reshape(starts, shape))
