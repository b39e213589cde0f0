"""What must be known before a command line is parsed: the run, and the classes that it implies."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from jsonargparse import ActionConfigFile

from lightning_rl._utils import files
from lightning_rl._utils.config_files import dump, find_config, leaves, read_config, read_value
from lightning_rl.checkpoints import upgrade
from lightning_rl.checkpoints.upgrade import FORMAT_VERSION
from lightning_rl.data.defaults import ATARI_SCREENS
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.modules.recipes import RECIPES

CONFIG_NAME = "config.yaml"
DERIVED_SAMPLER = "lightning_rl.data.PrioritySampler"
UNSET = (None, "auto")
SCHEDULES = ("target_update", "epsilon", "penalty_decay")
_PARTS = (
    *SCHEDULES,
    *("model.network", "model.optimizer", "model.lr_scheduler", "model.distribution"),
    *("model.augmentation", "model.features", "data.atari", "data.sampler"),
)
_OTHER_LENGTHS = ("epsilon.env_steps", "epsilon.outer_loops")


def is_saved(settings: dict[str, Any]) -> bool:
    """Whether a run wrote them. Before the format had a version, it wrote `ckpt_path`."""
    return "format_version" in settings or "ckpt_path" in settings


def read_settings(path: Path) -> dict[str, Any]:
    """A config file, in today's format."""
    settings = read_config(path)
    if is_saved(settings) and "format_version" not in settings:
        settings = upgrade.config(settings, path.parent)
    if (version := settings.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ConfigurationError(
            f"{path} has format_version {version!r}, and this release reads {FORMAT_VERSION}. "
            "Upgrade lightning_rl."
        )
    if settings.get("ckpt_path") is None:  # Else it would undo an earlier --ckpt_path.
        settings.pop("ckpt_path", None)
    return settings


class ConfigAction(ActionConfigFile):
    """`--config`: a path, the name of a shipped config, or settings in braces."""

    def __call__(self, parser: Any, cfg: Any, values: Any, option_string: Any = None) -> None:
        if values.lstrip().startswith("{"):
            self.apply_config(parser, cfg, self.dest, values)
            return
        path = find_config(values)
        settings = dump(read_settings(path))
        with contextlib.chdir(path.parent):  # A config names other configs relative to itself.
            self.apply_config(parser, cfg, self.dest, settings)


class Setting(NamedTuple):
    key: str
    """As a short flag spells it: `model.optimizer` for the class, and `model.optimizer.lr`."""
    value: Any
    place: int
    """That of its flag or its `--config` among the arguments."""
    is_saved: bool = False


class CommandLine:
    def __init__(self, command: str, args: list[str]) -> None:
        self.command, self.args = command, args
        self._read()
        self.found_config = self._config_beside_checkpoint()
        """The run's own config, if the user named none. Nobody has vouched for it."""
        if self.found_config is not None:
            self.args = [f"--config={self.found_config.absolute()}", *args]
            self._read()

    def _read(self) -> None:
        self.flags: dict[str, str] = {}
        self.configs: list[Path] = []
        self.settings: list[Setting] = []
        for place, (word, after) in enumerate(itertools.pairwise([*self.args, ""])):
            if not word.startswith("-"):
                continue
            flag, equals, text = word.partition("=")
            key, text = "config" if flag == "-c" else flag[2:], text if equals else after
            self.flags[key] = text
            if key != "config" or text.lstrip().startswith("{"):
                given = read_value(text) if key == "config" else {key: read_value(text)}
            else:
                self.configs.append(path := find_config(text))
                # A pipe can be read only once, so it is taken to name its classes.
                given = read_settings(path) if path.is_file() else {"model": "", "data": ""}
            by_a_run = key == "config" and isinstance(given, dict) and is_saved(given)
            self.settings += [Setting(*leaf, place, by_a_run) for leaf in leaves(given)]

    def value(self, key: str) -> Any:
        return next((each.value for each in reversed(self.settings) if each.key == key), None)

    def chooses(self, key: str) -> bool:
        """Whether the user has set it, and not only a saved config."""
        return any(each.key == key and not each.is_saved for each in self.settings)

    @property
    def ckpt_path(self) -> str | None:
        """A `--run_folder` that holds a run stands for that run's `last.ckpt`."""
        if "ckpt_path" in self.flags or "run_folder" not in self.flags:
            return self.flags.get("ckpt_path") if self.value("ckpt_path") is not None else None
        last = files.local_path(self.flags["run_folder"], "run_folder") / "last.ckpt"
        return str(last) if last.exists() else None

    @property
    def checkpoints(self) -> list[str]:
        return [path for path in (self.ckpt_path, self.flags.get("initial_weights")) if path]

    @property
    def is_trusted(self) -> bool:
        """By `--trust`, or by naming the config that lies beside each checkpoint."""
        named = set() if self.found_config else {str(path.resolve()) for path in self.configs}
        beside = {files.beside(path, CONFIG_NAME) for path in self.checkpoints}
        return "trust" in self.flags or bool(beside and beside <= named)

    @property
    def typed(self) -> list[str]:
        """The values that the user gave, but for files, whose names a stranger may have chosen."""
        paths = ("config", "ckpt_path", "run_folder", "initial_weights")
        return [text for key, text in self.flags.items() if key not in paths]

    def _config_beside_checkpoint(self) -> Path | None:
        told = ["model", "data"]
        if "run_folder" in self.flags:  # The command that started the run is given again.
            told += ["data.env", "data.source"]
        is_told = "config" in self.flags or any(map(self.chooses, told))
        path = self.ckpt_path
        if path is None or is_told or files.is_url(path) or self.command == "predict":
            return None
        if not (checkpoint := files.local_path(path, "ckpt_path")).exists():
            raise CheckpointError(f"There is no file at {path}. Check the path.")
        saved = checkpoint.parent / CONFIG_NAME
        if self.command == "fit" and saved.is_file() and not is_saved(read_config(saved)):
            raise CheckpointError(
                f"{saved} is cut short, or no run wrote it. Copy it again, or to use it as it is, "
                f"name it: --config {saved}"
            )
        if not saved.is_file() and not any(each.key[:5] == "data." for each in self.settings):
            raise CheckpointError(
                f"{saved} is missing, so the run's settings are not known. Copy the run's folder "
                "whole, or give them as flags or as --config."
            )
        return saved if saved.is_file() else None

    @property
    def run_name(self) -> str:
        """The stem of the first config, or for a saved run the name of its folder."""
        if self.command == "fit" and not self._names("model"):
            return "cql" if self.value("data.source") is not None else "default"
        if not self.configs:
            return "run"
        first = self.configs[0]
        return first.parent.name if first.name == CONFIG_NAME else first.stem

    def completed(self) -> list[str]:
        """The arguments, with a config for each class or part that they use and do not name."""
        added: dict[int, dict[str, Any]] = {0: self._implied_classes()}
        for place, key, part in self._parts_reached_into():
            owner, _, name = key.rpartition(".")
            config = added.setdefault(place, {})
            if owner:
                config = config.setdefault(owner, {}).setdefault("init_args", {})
            config[name] = part
        args = list(self.args)
        for place in sorted(filter(added.get, added), reverse=True):
            args.insert(place, f"--config={dump(added[place], inline=True)}")
        return args

    def _names(self, key: str) -> bool:
        return self.value(key) is not None or self.value("config") is not None

    @property
    def _model_name(self) -> str:
        return str(self.value("model") or "DQN").rpartition(".")[2]

    @property
    def _data_name(self) -> str:
        """The datamodule that the settings call for."""
        if self.value("data.source") is not None:
            return "OfflineDataModule"
        if any(each.key.startswith("data.process") for each in self.settings):
            return "ProcessDataModule"
        return "RolloutDataModule" if self._model_name == "PQN" else "OnlineDataModule"

    def _implied_classes(self) -> dict[str, Any]:
        has_data = any(each.key.startswith("data.") for each in self.settings)
        if not has_data and ("print_config" in self.flags or self.command != "fit"):
            return {}
        classes = {"model": "DQN"} if self.command == "fit" else {}
        classes["data"] = self._data_name
        if self.value("data.source") is not None and self.chooses("data.total_env_steps"):
            raise ConfigurationError(
                "--data.source learns from a log alone, and --data.total_env_steps is the budget "
                "of a run in an env. Use --data.total_updates, or to start a run in an env from "
                "the log, give it as --data.demonstrations."
            )
        return {
            key: {"class_path": f"lightning_rl.{name}"}
            for key, name in classes.items()
            if not self._names(key)
        }

    def _parts_reached_into(self) -> Iterator[tuple[int, str, Any]]:
        """Where a setting such as `model.optimizer.lr` first changes a part that is unset."""
        for key in _PARTS:
            is_set = False
            related = (each for each in self.settings if f"{each.key}.".startswith(f"{key}."))
            for place, group in itertools.groupby(related, lambda each: each.place):
                named = {each.key for each in self.settings if each.place == place}
                # A config that names the model is whole: its parts have their classes' defaults.
                if not (is_set or named & {key, "model"}) and (part := self._recipe().get(key)):
                    yield place, key, part
                is_set = any(each.key != key or each.value not in UNSET for each in group)

    def _recipe(self) -> dict[str, Any]:
        """The parts that the classes would choose themselves, by their keys."""
        env = self.value("data.env")
        kind = "atari" if isinstance(env, str) and EnvSource(env).is_atari else "env"
        kind = {"OfflineDataModule": "log", "ProcessDataModule": "process"}.get(
            self._data_name, kind
        )
        recipe = RECIPES.get(self._model_name, {}).get(kind, {})
        parts = {name if name in SCHEDULES else f"model.{name}": recipe[name] for name in recipe}
        if kind == "atari" and self._data_name == "OnlineDataModule":
            parts["data.atari"] = asdict(ATARI_SCREENS)
            parts["data.sampler"] = {"class_path": DERIVED_SAMPLER}
        if parts.get("epsilon") and any(map(self.chooses, _OTHER_LENGTHS)):
            parts["epsilon"] = {**parts["epsilon"], "budget_share": None}
        return parts
