"""Describes what a program may rely on: public names, signatures, flags and shipped configs.

`python -m tests.release.surface FILE` writes the description of the installed package. Do that once
for each release, into a new file of this folder.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import sys
from pathlib import Path
from unittest import mock

import yaml

import lightning_rl
from lightning_rl.cli import main
from lightning_rl.cli.parser import Parser

PUBLIC_MODULES = (
    *("callbacks", "data", "distributions", "envs", "errors", "export", "functional", "modules"),
    *("networks", "policies", "q_learning", "schedules", "theory", "types"),
)
OWN_COMMANDS = ("bounds", "export", "play", "study")


def signature(function):
    """The parameters that may be given by position, in order, and the others."""
    positional, by_name = [], []
    for parameter in inspect.signature(function).parameters.values():
        is_positional = parameter.kind < parameter.VAR_POSITIONAL
        text = str(parameter.replace(annotation=parameter.empty))
        (positional if is_positional else by_name).append(text)
    return [positional, by_name]


def members(cls):
    """The public methods and properties that this package defines on `cls`."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("lightning_rl"):
            for name, member in vars(base).items():
                if not name.startswith("_") or name == "__call__":
                    is_method = inspect.isfunction(member) or isinstance(member, classmethod)
                    found[name] = signature(getattr(cls, name)) if is_method else None
    return found


def names():
    found = {}
    for path in ("lightning_rl", *(f"lightning_rl.{name}" for name in PUBLIC_MODULES)):
        module = importlib.import_module(path)
        for name in module.__all__:
            part, key = getattr(module, name), f"{path}:{name}"
            found[key] = None
            if inspect.isfunction(part):
                found[key] = signature(part)
            elif inspect.isclass(part):
                if not (issubclass(part, Exception) or getattr(part, "_is_protocol", False)):
                    found[key] = signature(part)
                found |= {f"{key}.{member}": value for member, value in members(part).items()}
    return found


def parser_of(command):
    """The parser that a command builds, caught as it is about to parse."""
    with (
        mock.patch.object(Parser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        contextlib.suppress(SystemExit),
    ):
        main([command])
    return parse.call_args.args[0]


def flags_of(parser, command):
    found = {}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                found |= flags_of(subparser, f"{command} {name}".strip())
        else:
            default = None if action.default == argparse.SUPPRESS else action.default
            for flag in action.option_strings or [action.dest]:
                found[f"{command} {flag}".strip()] = repr(default)
    return found


def flags():
    found = flags_of(parser_of("fit"), "")
    for command in OWN_COMMANDS:
        found |= flags_of(parser_of(command), command)
    return found


def configs():
    """Of each shipped config, what a saved run must find unchanged to resume under it."""
    found, root = {}, Path(lightning_rl.__file__).parent.parent / "configs"
    for path in sorted(root.rglob("*.yaml")):
        settings = yaml.safe_load(path.read_text(encoding="utf-8"))
        data = settings.get("data", {}).get("init_args", {})
        kept = ("env", "env_kwargs", "wrappers", "atari", "process", "n_step", "sampler")
        found[path.relative_to(root).with_suffix("").as_posix()] = {
            "model": settings.get("model"),
            "data": {key: data[key] for key in kept if key in data},
        }
    return found


if __name__ == "__main__":
    surface = {"names": names(), "flags": flags(), "configs": configs()}
    lines = (
        f'"{kind}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
        + "\n}"
        for kind, rows in surface.items()
    )
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
