"""Every Python block and command of the README and the manual, run as it is shown."""

import contextlib
import functools
import inspect
import pkgutil
import re
import runpy
import shlex
import shutil
import sys
import types
from pathlib import Path

import lightning as L
import pytest

from examples.maintenance import MAINTENANCE
from lightning_rl.cli import main
from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_RUN = ("pip", "make", "source", "srun", "tensorboard", "python -m benchmarks")
STARTS_PROCESSES = re.compile(r"--(trainer\.devices|data\.env_workers) ")
# The run that the page on training makes first, and that other pages use.
FIRST_COMMAND, FIRST_RUN = "lightning-rl fit --config dqn/cartpole", "runs/cartpole-0"

# Each function in `SPENDERS` gets at most this much of any of these arguments that it has.
CEILINGS = {
    "total_env_steps": 256,
    "warmup_env_steps": 128,
    "buffer_size": 256,
    "batch_size": 16,
    "rollout_steps": 4,
    "n_step": 2,
    "updates_per_collect": 1,
    "total_updates": 10,
    "estimate_updates": 2,
    "updates": 5,
    "val_episodes": 1,
    "test_episodes": 1,
    "max_eval_episode_steps": 20,
    "probe_states": 2,
    "rollouts_per_probe": 1,
    "episodes": 2,
    "env_steps": 100,
    "seeds": 1,
}
SPENDERS = (
    "lightning_rl:OnlineDataModule.__init__",
    "lightning_rl:RolloutDataModule.__init__",
    "lightning_rl:ProcessDataModule.__init__",
    "lightning_rl:OfflineDataModule.__init__",
    "lightning_rl:OfflineDataModule.estimate",
    "lightning_rl.cli.commands:estimate",
    "lightning_rl.cli.commands:record",
    "lightning_rl.cli.study:study",
)


def under_ceilings(function):
    parameters = inspect.signature(function).parameters

    @functools.wraps(function)
    def call(*args, **kwargs):
        for name in parameters.keys() & CEILINGS.keys():
            value = kwargs.get(name, parameters[name].default)
            kwargs[name] = min(value, CEILINGS[name]) if type(value) is int else CEILINGS[name]
        if "num_envs" in parameters and "ALE/" in str((args[1:], kwargs.get("env"))):
            kwargs["num_envs"] = 1  # An emulator is slow to start.
        return function(*args, **kwargs)

    return call


def run_trials_here(trials, command, *_):
    for trial in trials:
        trial.folder.mkdir(parents=True, exist_ok=True)
        trial.run(command, [])


@contextlib.contextmanager
def small_budgets():
    """Inside, every run is short, takes place in this process, and must make an update."""
    fit = L.Trainer.fit

    @functools.wraps(fit)
    def checked_fit(trainer, *args, **kwargs):
        fit(trainer, *args, **kwargs)
        assert trainer.global_step > 0

    with pytest.MonkeyPatch.context() as patch:
        for name in SPENDERS:
            patch.setattr(name.replace(":", "."), under_ceilings(pkgutil.resolve_name(name)))
        patch.setattr("lightning_rl.studies.runner.run_trials", run_trials_here)
        patch.setattr(L.Trainer, "fit", checked_fit)
        yield


def steps_of(page):
    """Each as ("python", code), ("bash", one command) or (a file's name, its text)."""
    blocks = re.findall(r"(.*?)^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    for before, language, text in blocks:
        if saved := re.search(r"Save\sthis\s(?:\w+\s)?as\s`([\w.]+)`", before):
            yield saved[1], text
        elif language == "python":
            yield language, text
        elif language == "bash":
            for line in text.replace("\\\n", " ").splitlines():
                command = shlex.join(shlex.split(line, comments=True))
                if command and not command.startswith(NOT_RUN):
                    yield language, command


def run_command(command):
    match shlex.split(command):
        case ["lightning-rl", *args] if any(arg.endswith("help") for arg in args):
            with pytest.raises(SystemExit, match="0"):
                main(args)
        case ["lightning-rl", "tune", *args]:  # Its trials are processes, which have no ceilings.
            small = ["--data.total_env_steps=256", "--data.updates_per_collect=1", "--seeds=2"]
            main(["tune", *args, *small, "--trials=2", "--finalists=1"])
        case ["lightning-rl", *args]:
            main(args)
        case ["python", "-c", code]:
            exec(code, {})
        case ["python", script, *args]:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys, "argv", [script, *args])
                runpy.run_path(str(ROOT / script), run_name="__main__")
        case _:
            pytest.fail(f"Neither run nor listed in NOT_RUN: {command}")


def write_the_readers_files():
    """Those that the manual takes its reader to have."""
    Path("my_pkg.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as MyEnv")
    MAINTENANCE.write("decisions.csv", episodes=40)
    rows = Path("decisions.csv").read_text().partition("\n")[2]
    Path("offers.csv").write_text(f"Customer,Month,Spend,Usage,Offer,Margin,Churned\n{rows}")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("first")), small_budgets():
        run_command(FIRST_COMMAND)
    return folder / FIRST_RUN


def as_case(page):
    """The pages that start Atari games or studies take a minute each."""
    marks = [pytest.mark.slow] * (page.stem in ("claims", "atari", "papers", "studies", "tuning"))
    return pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if any(steps_of(page))])
def test_a_page_runs_from_top_to_bottom(page, request, monkeypatch, tmp_path):
    steps, script = list(steps_of(page)), types.ModuleType("readers_script")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    write_the_readers_files()
    if any(FIRST_RUN in text for _, text in steps) and ("bash", FIRST_COMMAND) not in steps:
        shutil.copytree(request.getfixturevalue("first_run"), FIRST_RUN)
    with small_budgets():
        for kind, text in steps:
            print(text)  # The report of a failure then ends with its step.
            if kind == "python":
                exec(compile(text, page.name, "exec"), vars(script))
            elif kind != "bash":
                Path(kind).write_text(text, encoding="utf-8")
            elif not STARTS_PROCESSES.search(text):
                run_command(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [text for p in PAGES for _, text in steps_of(p) if STARTS_PROCESSES.search(text)]
)
def test_a_command_that_starts_processes(command):
    run_python("-m", "lightning_rl", *shlex.split(command)[1:])
    assert any(Path("runs").glob("*/best.ckpt"))
