import gc
import os
import sys

import lightning as L
import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Test processes share the cores, and so do the processes they start.
os.environ["OMP_NUM_THREADS"] = "1"
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test starts seeded, on one thread, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(os.path.dirname(__file__)))
    torch.set_num_threads(1)
    L.seed_everything(0, verbose=False)
    monkeypatch.delenv("PL_GLOBAL_SEED")
    yield
    os.environ.pop("PL_GLOBAL_SEED", None)


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=4, help="Cases of each test that draws a set-up.")
    parser.addoption("--slow", action="store_true", help="Also run the tests marked slow.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("needs --slow")


def pytest_collection_finish():
    gc.freeze()  # Else each full collection of garbage searches all the imported libraries.


def pytest_generate_tests(metafunc):
    if "drawn_seed" in metafunc.fixturenames:
        metafunc.parametrize("drawn_seed", range(metafunc.config.getoption("draws")))
