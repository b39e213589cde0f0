"""What the ranks exchange beside their gradients, and what they need not wait for."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

_SECONDS_BETWEEN_PINGS = 2.0
_SECONDS_OF_GRACE = 5.0


def sum_over_ranks(trainer: Trainer, values: Sequence[float]) -> list[float]:
    """Add up each value over all ranks. Every rank must call this at the same update."""
    if trainer.world_size == 1:
        return list(values)
    local = torch.tensor(values, dtype=torch.float64, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(local)  # The strategy's `reduce` adds a barrier.
    return list(local.tolist())


def gather_rows(trainer: Trainer, batches: Sequence[Tensor]) -> list[Tensor]:
    """Each batch with the rows of all ranks, on the CPU. The ranks' numbers of rows may differ."""
    mine = [batch.cpu() for batch in batches]
    if trainer.world_size == 1:
        return mine
    everyones: list[Any] = [None] * trainer.world_size
    distributed.all_gather_object(everyones, [batch.clone() for batch in mine])
    return [torch.cat(parts) for parts in zip(*everyones, strict=True)]


class Teamwork:
    """Lasts for one fit on several ranks."""

    def __init__(self, trainer: Any) -> None:
        self._loop, self._has_ended = trainer.fit_loop.epoch_loop, threading.Event()
        # Lightning broadcasts, and reads back, whether rank 0 has had SIGTERM. Its handler of that
        # signal joins in from wherever it interrupts, so it has to lose its broadcast too.
        self._loop._broadcast_sigterm_tensor = lambda: None
        self._signals = trainer._signal_connector
        self._signals._sigterm_notifier_fn = partial(_note_sigterm, trainer)
        if trainer.global_rank:
            store = distributed.distributed_c10d._get_default_store()
            threading.Thread(target=self._leave_with_rank_0, args=(store,), daemon=True).start()

    def _leave_with_rank_0(self, store: Any) -> None:
        """NCCL does not notice a dead peer, and would hold the GPU until its time-out."""
        try:
            while not self._has_ended.wait(_SECONDS_BETWEEN_PINGS):
                store.check(["alive"])
        except RuntimeError:
            if not self._has_ended.wait(_SECONDS_OF_GRACE):
                print("error: Rank 0 is gone. Resume from last.ckpt.", file=sys.stderr, flush=True)
                os._exit(1)

    def end(self) -> None:
        self._has_ended.set()
        del self._loop._broadcast_sigterm_tensor, self._signals._sigterm_notifier_fn


def _note_sigterm(trainer: Any, number: int, frame: object) -> None:
    if not trainer.received_sigterm and trainer.strategy.launcher is not None:
        trainer.strategy.launcher.kill(number)
    trainer._signal_connector.received_sigterm = True


def _drifting_buffers(module: nn.Module) -> Iterator[Tensor]:
    """The buffers that may differ among the ranks, such as BatchNorm's. The library's never do."""
    for part in module.modules():
        if not type(part).__module__.startswith("lightning_rl."):
            yield from part.buffers(recurse=False)


def stop_needless_broadcasts(trainer: Trainer) -> None:
    """DDP sends the buffers of rank 0 to all ranks before each update."""
    wrapper = trainer.strategy.model
    if isinstance(wrapper, DistributedDataParallel) and not [*_drifting_buffers(wrapper)]:
        wrapper.broadcast_buffers = False


@torch.no_grad()
def take_the_saved_buffers(trainer: Trainer) -> None:
    """A checkpoint has those of rank 0, so a score must be of those too."""
    if trainer.world_size > 1:
        for buffer in _drifting_buffers(trainer.lightning_module):
            distributed.broadcast(buffer, src=0)
