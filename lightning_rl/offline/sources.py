"""From what the user wrote for `source` to a `Log`."""

import os
import re
from typing import Any

from lightning_rl._utils import files
from lightning_rl.errors import ConfigurationError, require_extra
from lightning_rl.offline.log import Log
from lightning_rl.offline.replays import read_replay
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.spaces import Spaces

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".parquet", ".pq")
"""Those that are written. A workbook is only read."""
MINARI_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


def is_table(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return type(source).__name__ == "DataFrame"
    path = files.local_path(source, "source")
    if path.is_dir():
        return not (path / "last.ckpt").is_file() and any(path.glob("*.parquet"))
    return path.is_file() and path.suffix not in (".ckpt", ".npy", ".npz")


def name_of(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "<DataFrame>"


def as_table(source: Any) -> Any:
    """The path or the data frame that the reader takes."""
    require_extra("offline", "polars", "Reading a table")
    return files.local_path(source, "source") if isinstance(source, str | os.PathLike) else source


def read_log(
    source: Any,
    options: TableOptions | None = None,
    like: Spaces | None = None,
    proposed: str | None = None,
) -> Log:
    """`like` are the spaces of an env or of a model, which the log must fit. `proposed` names a
    table's column of other actions."""
    if is_table(source):
        table = as_table(source)
        from lightning_rl.offline.tables.reading import read_table

        log = read_table(table, options or TableOptions(), like, proposed)
        log.name = os.path.basename(name_of(source))
        return log
    if not isinstance(source, str | os.PathLike):
        raise ConfigurationError(
            f"source is a {type(source).__name__}. Give a path, or a pandas or polars DataFrame."
        )
    path = files.local_path(source, "source")
    if path.is_file() or (path / "last.ckpt").is_file():
        log = read_replay(path if path.is_file() else path / "last.ckpt")
    elif (
        any(path.glob("data/metadata.json"))
        or any(path.glob("metadata.json"))
        or MINARI_ID.fullmatch(str(source))
    ):
        require_extra("minari", "minari", "Reading a Minari dataset")
        from lightning_rl.offline.minari_datasets import read_dataset

        log = read_dataset(str(source), path, like)
    else:
        found = "is a folder without a last.ckpt" if path.is_dir() else "does not exist"
        raise ConfigurationError(
            f"The source {path} {found}. Name a CSV or Parquet file, a folder of Parquet parts, a "
            "Minari dataset's id or folder, or a run's folder."
        )
    log.name = path.name
    log.spaces.require_discrete_actions()
    if like is not None:
        require_alike(log, like, source)
    return log


def require_alike(log: Log, like: Spaces, source: object) -> None:
    given, needed = ((each.network_shape, each.num_actions) for each in (log.spaces, like))
    if given != needed:
        raise ConfigurationError(
            f"{name_of(source)} has observations shaped {given[0]} and {given[1]} actions, where "
            f"{needed[0]} and {needed[1]} are needed. Use a log of the same env."
        )
