"""Open names for the private steps of `LightningCLI` and of its parser."""

import argparse
from collections.abc import Iterator
from typing import Any

from lightning.pytorch.cli import LightningCLI


class OpenCLI(LightningCLI):
    def after_parsing(self) -> None:
        """Runs in place of the step that lets a checkpoint's saved arguments beat the flags."""

    def add_arguments_of(self, subcommand: str, parser: Any) -> None:
        """Add the arguments that only this subcommand has."""

    def parser_of(self, subcommand: str | None) -> Any:
        return self._parser(subcommand)

    def _parse_ckpt_path(self) -> None:
        self.after_parsing()

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> Any:
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        self.add_arguments_of(subcommand, parser)
        return parser


def setting_names(parser: argparse.ArgumentParser) -> Iterator[str]:
    """The dotted name of each setting, those of the subcommands included."""
    for action in parser._actions:
        yield action.dest
        for subparser in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from setting_names(subparser)
