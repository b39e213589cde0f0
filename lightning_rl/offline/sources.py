"""From what the user wrote for `source` to a `Log`."""

import os
import re

from lightning_rl._utils import files
from lightning_rl.errors import ConfigurationError, require_extra
from lightning_rl.offline.log import Log
from lightning_rl.offline.replays import read_replay
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.spaces import Spaces

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".parquet", ".pq")
MINARI_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


def read_log(
    source: files.PathLike, options: TableOptions | None = None, like: Spaces | None = None
) -> Log:
    """`like` are the spaces of an env or of a model, which the log must fit."""
    if not isinstance(source, str | os.PathLike):
        raise ConfigurationError(
            f"source is a {type(source).__name__}. Save the table as CSV or Parquet, and give its "
            "path."
        )
    path = files.local_path(source, "source")
    is_run = path.suffix == ".ckpt" or (path / "last.ckpt").is_file()
    if not is_run and (path.is_file() or any(path.glob("*.parquet"))):
        require_extra("offline", "polars", "Reading a table")
        from lightning_rl.offline.tables.reading import read_table

        return read_table(path, options or TableOptions(), like)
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
    log.spaces.require_discrete_actions()
    if like is not None:
        require_alike(log, like, source)
    return log


def require_alike(log: Log, like: Spaces, source: object) -> None:
    given, needed = ((each.network_shape, each.num_actions) for each in (log.spaces, like))
    if given != needed:
        raise ConfigurationError(
            f"{source} has observations shaped {given[0]} and {given[1]} actions, where "
            f"{needed[0]} and {needed[1]} are needed. Use a log of the same env."
        )
