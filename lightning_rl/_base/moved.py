"""The paths that modules had in a release. Programs, configs and checkpoints may name them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

_NEW_FOLDERS = {
    "_base": "checkpoints clips config_files memory seeds spaces specs data.steps",
    "_lightning": "metrics",
    "data.evaluation": "data.episodes data.policy_values",
    "data.replay": "data.frames data.priorities data.storage",
    "data.sources": "data.collector data.fixed_policies",
    "envs.exact": "envs.processes envs.solvable envs.tabular",
}
NEW_PATHS = {
    f"lightning_rl.{old}": f"lightning_rl.{folder}.{old.rpartition('.')[2]}"
    for folder, modules in _NEW_FOLDERS.items()
    for old in modules.split()
}


class _OldPaths:
    """A finder and a loader. Their base classes would import much, even from the working folder."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, cast(Any, self)) if name in NEW_PATHS else None

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(NEW_PATHS[module.__name__])


def keep_importable() -> None:
    sys.meta_path.append(_OldPaths())
