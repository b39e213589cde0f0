"""Open names for the private steps in which jsonargparse gives a setting its value."""

import argparse
from typing import Any, NamedTuple

from jsonargparse import Namespace
from jsonargparse._typehints import accepts_any_value
from lightning.pytorch.cli import LightningArgumentParser


class Setting(NamedTuple):
    name: str
    hint: Any
    default: Any


class OpenParser(LightningArgumentParser):
    """jsonargparse parses the arguments of each class with a new parser of this same class."""

    def read_flag(self, text: str) -> str:
        """Sees the text of a flag before jsonargparse does."""
        return text

    def prepare_value(self, setting: Setting, value: Any) -> Any:
        """Sees a value that is not a flag's own, before its type is checked."""
        return value

    def setting_of(self, flag: str) -> tuple[Setting | None, str]:
        """The typed setting that a flag names or reaches into, and the dotted path inside it."""
        option = flag
        while option and option not in self._option_string_actions:
            option = option.rpartition(".")[0]
        return _setting(self._option_string_actions.get(option)), flag[len(option) + 1 :]

    def apply_flag(self, flag: str, settings: Namespace) -> Namespace:
        """Check this flag alone: no defaults are added, and nothing is required."""
        return self.parse_args([flag], settings, defaults=False, _skip_validation=True)

    def _get_value(self, action: argparse.Action, arg_string: str) -> Any:
        text = self.read_flag(arg_string) if _setting(action) else arg_string
        return super()._get_value(action, text)

    def _check_value_key(self, action: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if setting := _setting(action):
            value = self.prepare_value(setting, value)
        return super()._check_value_key(action, value, *args, **kwargs)


def _setting(action: Any) -> Setting | None:
    if (hint := getattr(action, "_typehint", None)) is None:
        return None
    return Setting(action.dest, Any if accepts_any_value(hint) else hint, action.default)
