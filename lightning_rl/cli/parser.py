"""Lightning's argument parser, with shipped configs and short error messages."""

import contextlib
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from jsonargparse import ActionConfigFile
from lightning.pytorch import Trainer

import lightning_rl
from lightning_rl import data, distributions, envs, networks, q_learning, schedules
from lightning_rl._lightning.cli import setting_names
from lightning_rl._utils import yaml_text
from lightning_rl._utils.config_files import find_config, read_config
from lightning_rl.cli.values import FaithfulParser
from lightning_rl.errors import ConfigurationError, suggestion

_OFTEN_MEANT = {"env": "data.env", "seed": "seed_everything", "run_folder": "ckpt_path"}
_UNKNOWN_KEY = re.compile(
    r"(?:Option|does not accept option|Unrecognized arguments?:) '?(?:--)?([\w.]+)", re.IGNORECASE
)


class ConfigAction(ActionConfigFile):
    """`--config`: a path, the name of a shipped config, or settings in braces."""

    def __call__(
        self, parser: Any, cfg: Any, values: Any, option_string: str | None = None
    ) -> None:
        if values.lstrip().startswith("{"):
            self.apply_config(parser, cfg, self.dest, values)
            return
        path = find_config(values)
        settings = yaml_text.dump(read_config(path, yaml_text.load))
        with contextlib.chdir(path.parent):  # A config names other configs relative to itself.
            self.apply_config(parser, cfg, self.dest, settings)


class Parser(FaithfulParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        if unknown := _UNKNOWN_KEY.search(message):
            known, words = set(self._known_words()), unknown[1].split(".")
            word = next((word for word in words if word not in known), words[-1])
            mend = suggestion(word, known - {word}) or " See --help."
            if word in known:
                mend = (
                    " Check its place, and that the class chosen there has it. Name the class, or "
                    "a --config that does, before its settings."
                )
            if meant := _OFTEN_MEANT.get(unknown[1]):
                mend = f" Did you mean --{meant}?"
                mend += " It must come after any --config." if meant == "data.env" else ""
            raise ConfigurationError(f"There is no setting {unknown[1]!r}.{mend}") from None
        if re.search(r"required.*\benv\b|\benv\b.*required", message):
            raise ConfigurationError(
                "There is no env. Name one, such as --data.env CartPole-v1, or pass a config, such "
                "as --config dqn/cartpole."
            ) from None
        if missing := re.search(r"No module named '[\w.]+'", message):
            mend = "Check the spelling, and install its package or add its folder to PYTHONPATH."
            raise ConfigurationError(
                f"A setting cannot be imported: {missing[0]}. {mend}"
            ) from None
        raise ConfigurationError(_without_union_noise(message)) from None

    def _known_words(self) -> Iterator[str]:
        yield from ("class_path", "init_args", "dict_kwargs")
        yield from (word for name in setting_names(self) for word in name.split("."))
        modules = (lightning_rl, data, distributions, envs, networks)
        parts = [getattr(module, name) for module in modules for name in module.__all__]
        parts += [schedules.LinearDecay, q_learning.Augmentation, q_learning.Munchausen]
        for part in (*parts, Trainer, torch.optim.Adam, torch.optim.SGD):
            yield from inspect.signature(part).parameters


def _without_union_noise(message: str) -> str:
    """Drop the lines in which jsonargparse explains why a value is not `None` either."""
    noise = ("Subtypes:", "Errors:", "Given value type:", "- Expected a <class 'NoneType'>")
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    kept = [line for line in lines if not line.startswith(noise) and "Union sub" not in line]
    return " ".join(dict.fromkeys(kept))


def with_plain_counts(args: list[str]) -> list[str]:
    """The arguments, with a count such as `1e5` spelt out in `dict_kwargs`, which have no types."""

    def spelt_out(before: str, argument: str) -> str:
        flag, equals, value = argument.rpartition("=")
        is_untyped = re.fullmatch(r"--[^=]*\.dict_kwargs\.[^=]*", flag or before)
        number = yaml_text.scientific_number(value)
        return f"{flag}{equals}{number}" if is_untyped and isinstance(number, int) else argument

    return [spelt_out(*pair) for pair in itertools.pairwise(["", *args])]
