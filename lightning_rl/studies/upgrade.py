"""All that is known of the trials that version 0.1 recorded."""

import re
from pathlib import Path
from typing import Any

from lightning_rl._utils.config_files import shipped_configs
from lightning_rl.studies.plan import Study

_CLASS = re.compile(r"class_path|[.'][A-Z]\w*'")
_DIVERGED = re.compile(rb"(at|after) update \d.*The run is stopped")


def from_format_1(record: dict[str, Any], folder: Path, study: Study) -> dict[str, Any]:
    """The record of a trial that ran under the defaults of version 0.1.

    A shipped config has since gained keys that state those defaults, so it still means the same.
    A user's config does not, nor does a setting that names a class: such a trial is reported, but
    `is_outdated` keeps new trials from being run beside it.
    """
    settings = dict(record["recipe"])
    configs = settings.pop("config", None)
    are_shipped = [path in shipped_configs().values() for path in study.configs]
    if isinstance(configs, list) and len(configs) == len(study.configs):
        configs = [
            now if is_shipped and _is_part_of(then, now) else then
            for then, now, is_shipped in zip(
                configs, study.config_contents, are_shipped, strict=True
            )
        ]
    error = folder / "error.txt"
    return record | {
        "recipe": {"config": configs} | settings,
        "is_outdated": not all(are_shipped) or bool(_CLASS.search(repr([*settings.values()]))),
        "is_diverged": error.is_file() and bool(_DIVERGED.search(error.read_bytes())),
    }


def _is_part_of(then: Any, now: Any) -> bool:
    if not (isinstance(then, dict) and isinstance(now, dict)):
        return then == now
    compared = then.keys() - {"accelerator", "counts"}  # Neither changes a trial on one device.
    return all(_is_part_of(then[key], now.get(key)) for key in compared)
