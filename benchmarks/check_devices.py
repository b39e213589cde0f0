"""Checks this machine's devices, and prints a table to paste into a bug report.

Usage: python -m benchmarks.check_devices
"""

import contextlib
import copy
import dataclasses
import importlib.metadata
import io
import logging
import platform
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import lightning as L
import torch

from benchmarks import contenders
from benchmarks.workloads import PLAIN_DQN, WORKLOADS
from examples.maintenance import MAINTENANCE
from lightning_rl import DQN, OfflineDataModule, Transition
from lightning_rl._lightning import launchers
from lightning_rl.cli import main as command
from lightning_rl.networks import ConvNet

_CARTPOLE = ["--config=dqn/cartpole", "--data.total_env_steps=16000", "--epsilon.env_steps=4000"]
_GOOD_SCORE = 150  # Acting at random scores 22.
_SECONDS_FOR_A_RUN = 300
_OUTPUT = Path("output.txt")


class Machine(NamedTuple):
    kind: str
    ranks: int
    name: str

    @classmethod
    def find(cls) -> "Machine":
        if count := torch.cuda.device_count():
            return cls("cuda", count, f"{count} × {torch.cuda.get_device_name()}")
        if torch.backends.mps.is_available():
            return cls("mps", 1, "Apple's GPU")
        return cls("cpu", 2, "No GPU was found, so the same code runs on two CPU ranks")

    def flags(self, folder: str, ranks: int = 1) -> list[str]:
        placed = [f"--trainer.accelerator={self.kind}", f"--trainer.devices={ranks}"]
        alike = ["--seed_everything=0", "--trainer.enable_progress_bar=false"]
        return [*placed, *alike, f"--run_folder={folder}"]

    def start(self, folder: str, *flags: str) -> subprocess.Popen[str]:
        """A fit on all the devices. DDP needs a process of its own, which it starts again."""
        fit = [sys.executable, "-m", "lightning_rl", "fit", *flags, *self.flags(folder, self.ranks)]
        with _OUTPUT.open("w") as output:
            return subprocess.Popen(fit, stdout=output, stderr=subprocess.STDOUT, text=True)


def _finish(process: subprocess.Popen[str], status: int = 0) -> None:
    try:
        process.wait(_SECONDS_FOR_A_RUN)
    finally:
        process.kill()
    if process.returncode != status:
        output = _OUTPUT.read_text(errors="replace")
        raise RuntimeError(f"{output}\nThe run ended with status {process.returncode}.")


def _saved(folder: str, name: str = "last") -> Any:
    return torch.load(f"{folder}/{name}.ckpt", map_location="cpu")


def _has_learnt(folder: str) -> tuple[bool, str]:
    score = _saved(folder, "best")["lightning_rl"]["best"]["score"]
    return score >= _GOOD_SCORE, f"CartPole scores {score:.0f}, and needs {_GOOD_SCORE}"


def _have_same_weights(*folders: str) -> tuple[bool, str]:
    first, second = (_saved(folder)["state_dict"] for folder in folders)
    gap = max(float((first[name].double() - second[name].double()).abs().max()) for name in first)
    return gap == 0, f"the weights differ by {gap:.2g}"


def learning(machine: Machine) -> tuple[bool, str]:
    _finish(machine.start("straight", *_CARTPOLE, "--trainer.deterministic=true"))
    passes, figure = _has_learnt("straight")
    return passes, f"On {machine.ranks} rank(s), {figure}"


def resume(machine: Machine) -> tuple[bool, str]:
    flags = [*_CARTPOLE, "--trainer.deterministic=true"]
    process, best = machine.start("stopped", *flags), Path("stopped/best.ckpt")
    deadline = time.monotonic() + _SECONDS_FOR_A_RUN
    while process.poll() is None and not best.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    process.terminate()
    _finish(process, 143)
    updates = _saved("stopped")["global_step"]
    _finish(machine.start("stopped", *flags))
    passes, figure = _have_same_weights("straight", "stopped")
    return passes, f"After SIGTERM at update {updates:,} on {machine.ranks} rank(s), {figure}"


def agreement_with_the_cpu(machine: Machine) -> tuple[bool, str]:
    screens = torch.randint(256, (2, 32, 4, 84, 84), dtype=torch.uint8)
    batch = Transition(
        screens[0], torch.randint(6, (32,)), torch.randn(32), screens[1], torch.rand(32) < 0.1
    )
    original = DQN((4, 84, 84), 6, network=ConvNet, **PLAIN_DQN | {"dueling": True})

    def gradient(model: DQN) -> torch.Tensor:
        moved = model.transfer_batch_to_device(batch, model.device, 0)
        values = model(moved.observation).gather(1, moved.action[:, None])[:, 0]
        loss = (values - model.targets(moved)).square().mean()
        parts = torch.autograd.grad(loss, list(model.network.parameters()))
        return torch.cat([part.cpu().double().flatten() for part in parts])

    truth = gradient(copy.deepcopy(original).double())
    error = float((gradient(original.to(machine.kind)) - truth).norm() / truth.norm())
    # CUDA's convolutions keep only ten bits of each factor by default.
    return error < 0.03, f"An Atari batch's gradient is within {error:.1e} of the CPU's in float64"


def mixed_precision(machine: Machine) -> tuple[bool, str]:
    is_old = machine.kind == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    precision = "16-mixed" if is_old else "bf16-mixed"
    command(["fit", *_CARTPOLE, f"--trainer.precision={precision}", *machine.flags("mixed")])
    passes, figure = _has_learnt("mixed")
    return passes, f"With {precision}, {figure}"


def buffer_on_the_device(machine: Machine) -> tuple[bool, str]:
    pong = ["fit", "--config=dqn/pong", "--data.total_env_steps=500", "--data.warmup_env_steps=400"]
    pong += ["--data.sampler=lightning_rl.data.PrioritySampler", "--data.buffer_size=1000"]
    pong += ["--trainer.limit_val_batches=0", "--trainer.deterministic=true"]
    for is_there in ("true", "false"):
        command([*pong, f"--data.buffer_on_device={is_there}", *machine.flags(is_there)])
    passes, figure = _have_same_weights("true", "false")
    return passes, f"Against Pong with priorities from RAM, {figure}"


def pqn_with_memory(machine: Machine) -> tuple[bool, str]:
    flags = ["--config=pqn/memory", "--data.env=CartPole-v1", "--data.total_env_steps=60000"]
    _finish(machine.start("pqn", *flags))
    passes, figure = _has_learnt("pqn")
    return passes, f"On {machine.ranks} rank(s), {figure}"


def learning_from_a_log(machine: Machine) -> tuple[bool, str]:
    MAINTENANCE.write("log.csv", episodes=1000)
    _finish(machine.start("log", "--data.source=log.csv", "--data.total_updates=2000"))
    model = DQN.load_from_checkpoint("log/best.ckpt", map_location=machine.kind)
    value, logged = MAINTENANCE.value_of(model), MAINTENANCE.value(MAINTENANCE.habits)
    gain = (value - logged) / (MAINTENANCE.best_value() - logged)
    error = OfflineDataModule("log.csv").estimate(model, updates=500).value / value - 1
    figure = f"On {machine.ranks} rank(s), {gain:.0%} of the gain, estimated {error:+.0%} off"
    return gain > 0.8 and abs(error) < 0.2, figure


def speed(machine: Machine) -> tuple[bool, str]:
    torch.use_deterministic_algorithms(False)
    entrants, ratios = (contenders.lightning_rl, contenders.stable_baselines3), {}
    for name, env_steps in (("cartpole-small", 3000), ("pong", 200)):
        work = dataclasses.replace(WORKLOADS[name], timed_env_steps=env_steps, device=machine.kind)
        turns = ([entrant(work, Path(name)) for entrant in entrants] for _ in range(3))
        ratios[name] = median(ours / theirs for ours, theirs in turns)
    listed = ", ".join(f"{ratio:.2f} × on {name}" for name, ratio in ratios.items())
    return min(ratios.values()) >= 1, f"Against Stable-Baselines3, {listed}"


_CHECKS = (learning, resume, agreement_with_the_cpu, mixed_precision, buffer_on_the_device)
_CHECKS += (pqn_with_memory, learning_from_a_log, speed)


def _outcome(check: Callable[[Machine], tuple[bool, str]], machine: Machine) -> tuple[bool, str]:
    """A check that raises must not keep the others from running."""
    with contextlib.redirect_stdout(io.StringIO()):
        L.seed_everything(0, verbose=False)
        try:
            return check(machine)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            return False, repr(error)[-200:]


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    launchers.act_alone()  # Lightning then starts the ranks itself.
    machine, packages = Machine.find(), ("lightning-rl", "torch", "lightning", "torchrl")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{machine.name}. {platform.platform()}, Python {platform.python_version()}, {versions}")
    print("\n| Check | Result | Seconds | What was measured |\n| --- | --- | --- | --- |")
    failures = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for check in _CHECKS:
            began = time.monotonic()
            passes, figure = _outcome(check, machine)
            failures += not passes
            name, seconds = check.__name__.replace("_", " "), time.monotonic() - began
            result = "passed" if passes else "FAILED"
            print(f"| {name} | {result} | {seconds:.0f} | {figure} |", flush=True)
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()
