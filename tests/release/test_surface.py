"""What a release offered, every later one offers. A file here describes one release."""

import importlib
import json
import pkgutil
from pathlib import Path

import pytest

from lightning_rl._base.moved import NEW_PATHS
from tests.release import surface


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_every_public_name_takes_its_released_arguments_with_their_defaults(released):
    for name, signature in released["names"].items():
        part = pkgutil.resolve_name(name)
        if signature is None:
            continue
        (positional, by_name), now = signature, surface.signature(part)
        assert now[0][: len(positional)] == positional, name
        assert set(by_name) <= set(now[1]), name
        added = {*now[0], *now[1]} - {*positional, *by_name}
        assert all("=" in parameter or "*" in parameter for parameter in added), name


def test_every_public_name_is_still_exported(released):
    exported = {name for name in released["names"] if "." not in name.partition(":")[2]}
    assert exported <= surface.names().keys()


def test_every_flag_and_config_key_keeps_its_default(released):
    flags = surface.flags()
    assert {flag: flags.get(flag) for flag in released["flags"]} == released["flags"]


def test_every_shipped_config_keeps_its_model_and_env(released):
    configs = surface.configs()
    assert {name: configs.get(name) for name in released["configs"]} == released["configs"]


@pytest.mark.parametrize(("old", "new"), NEW_PATHS.items())
def test_a_moved_module_is_the_same_under_its_old_path(old, new):
    assert importlib.import_module(old) is importlib.import_module(new)
