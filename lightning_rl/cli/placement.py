"""Where a command runs, which need not be where its config or its checkpoint was made."""

import os
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only

from lightning_rl._lightning import launchers
from lightning_rl._utils.sizes import require_size
from lightning_rl.cli.command_line import CommandLine
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks.encoders import has_screens

_ONE_DEVICE = {"devices": 1, "num_nodes": 1, "strategy": "auto", "sync_batchnorm": False}


def is_first_process() -> bool:
    """Before the ranks have met. Lightning takes the first process of any node for rank 0."""
    return rank_zero_only.rank == 0 and os.environ.get("NODE_RANK", "0") == "0"  # type: ignore[attr-defined]


def settle(settings: Namespace, line: CommandLine) -> None:
    """Check the counts of threads and devices, and put them into effect."""
    trainer = settings.trainer
    if line.command != "fit":  # A saved run is scored on one device of this machine.
        alone = {**_ONE_DEVICE, "accelerator": "cpu" if trainer.accelerator == "cpu" else "auto"}
        for name, value in alone.items():
            if not line.chooses(f"trainer.{name}"):
                trainer[name] = value
    ranks, nodes = launchers.launched()
    if ranks > 1 and line.command != "predict":
        launchers.join_the_tasks(per_node := -(-ranks // nodes))
        trainer.num_nodes = nodes
        if not _picks_gpus(trainer.devices):
            trainer.devices = per_node
    if settings.threads is not None:
        torch.set_num_threads(require_size("threads", settings.threads))
        os.environ["OMP_NUM_THREADS"] = str(settings.threads)  # Else DDP's launcher sets its own.
    for name in ("devices", "num_nodes"):
        if str(count := trainer[name]).isdecimal():
            require_size(f"trainer.{name}", int(count), "devices")


def _picks_gpus(devices: object) -> bool:
    """As [0, 2] and -1 do."""
    return not (str(devices).isdecimal() or devices == "auto")


def choose_accelerator(trainer: Namespace, line: CommandLine, observation_shape: Any) -> None:
    """The default network is quicker on the CPU, unless it sees large images."""
    is_open = line.value("trainer.accelerator") is None and line.value("model.network") is None
    if is_open and observation_shape and not has_screens(observation_shape):
        trainer.accelerator = "cpu"
    if trainer.accelerator != "cpu":
        return
    if _picks_gpus(devices := str(trainer.devices)):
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


def seed_of_rank_zero(trainer: Trainer, mine: int, *, is_inherited: bool) -> int:
    """Ranks that a cluster starts have each drawn a seed, so they meet before the fit does it."""
    strategy = trainer.strategy
    cluster = getattr(strategy, "cluster_environment", None)
    # The ranks that Lightning starts on a single node inherit the seed, as their environment shows.
    is_apart = cluster and cluster.creates_processes_externally and not is_inherited
    if not (is_apart or trainer.num_nodes > 1):
        return mine

    def meet() -> int:
        strategy.setup_environment()
        return strategy.broadcast(mine)

    return strategy.launcher.launch(meet, trainer=trainer) if strategy.launcher else meet()
