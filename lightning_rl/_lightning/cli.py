"""The private parts of jsonargparse that the command line needs: its settings and their types."""

from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any


def setting_types(parser: ArgumentParser) -> dict[str, Any]:
    """The type hint, if any, of each setting by its dotted name."""
    return {action.dest: vars(action).get("_typehint") for action in parser._actions}


def change_types(parser: ArgumentParser, change: Callable[[Any], Any]) -> None:
    for settings in map(vars, parser._actions):
        if "_typehint" in settings:
            settings["_typehint"] = change(settings["_typehint"])
