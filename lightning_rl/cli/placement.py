"""Where a command runs, which need not be where its config or its checkpoint was made."""

import json
import os
from pathlib import Path

import torch
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only

from lightning_rl._utils.config_files import read_config
from lightning_rl._utils.sizes import require_size
from lightning_rl.cli.arguments import CONFIG_FLAGS, values_of
from lightning_rl.cli.run_folder import is_saved_config
from lightning_rl.errors import ConfigurationError


def is_first_process() -> bool:
    """Before the ranks have met. Lightning takes the first process of any node for rank 0."""
    return rank_zero_only.rank == 0 and os.environ.get("NODE_RANK", "0") == "0"  # type: ignore[attr-defined]


def with_saved_one_lifted(args: list[str]) -> list[str]:
    """A saved run is scored on one device of this machine, unless a later flag says otherwise."""
    for index in range(1, len(args) + 1):
        for path in map(Path, values_of(CONFIG_FLAGS, args[:index])):
            if is_saved_config(path):
                saved = read_config(path).get("trainer")
                return [*args[:index], _on_one_device(saved), *args[index:]]
    return args


def _on_one_device(saved: object) -> str:
    is_on_cpu = isinstance(saved, dict) and saved.get("accelerator") == "cpu"
    alone = {"devices": 1, "num_nodes": 1, "strategy": "auto", "sync_batchnorm": False}
    alone["accelerator"] = "cpu" if is_on_cpu else "auto"
    return f"--config={json.dumps({'trainer': alone})}"


def settle(settings: Namespace) -> None:
    """Check the counts of threads and devices, and put them into effect."""
    trainer = settings.trainer
    if settings.threads is not None:
        torch.set_num_threads(require_size("threads", settings.threads))
        os.environ["OMP_NUM_THREADS"] = str(settings.threads)  # Else DDP's launcher sets its own.
    for name in ("devices", "num_nodes"):
        if str(count := trainer[name]).isdecimal():
            require_size(f"trainer.{name}", int(count), "devices")
    if trainer.accelerator != "cpu":
        return
    devices = str(trainer.devices)
    picks_gpus = not (devices.isdecimal() or devices == "auto")  # Such as [0, 2] or -1
    if picks_gpus:
        trainer.accelerator = "auto"
    elif devices not in ("1", "auto") and is_first_process() and torch.cuda.device_count():
        print("These ranks run on the CPU. For the GPUs, add --trainer.accelerator gpu.")


def require_other_nodes(trainer: Trainer) -> None:
    """Without a launcher, the one node that is there would wait for half an hour."""
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    is_launched = "MASTER_PORT" in os.environ or not isinstance(cluster, LightningEnvironment)
    if trainer.num_nodes > 1 and not is_launched:
        raise ConfigurationError(
            f"trainer.num_nodes is {trainer.num_nodes}, but nothing has started the other nodes. "
            "Run this under srun or torchrun, or add --trainer.num_nodes 1."
        )
