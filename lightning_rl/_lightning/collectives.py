"""What the ranks exchange beside their gradients."""

from collections.abc import Sequence

import torch
from lightning.pytorch import Trainer


def sum_over_ranks(trainer: Trainer, values: Sequence[float]) -> list[float]:
    """Add up each value over all ranks. Every rank must call this at the same update."""
    if trainer.world_size == 1:
        return list(values)
    local = torch.tensor(values, dtype=torch.float64, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(local)  # The strategy's `reduce` adds a barrier.
    return list(local.tolist())


def gather_rows(trainer: Trainer, batches: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Each batch with the rows of all ranks, by one exchange. The ranks' shapes must be equal."""
    if trainer.world_size == 1 or not batches:
        return batches
    mine = torch.cat([batch.flatten() for batch in batches])
    everyones = [torch.empty_like(mine) for _ in range(trainer.world_size)]
    torch.distributed.all_gather(everyones, mine)
    parts = torch.stack(everyones).split([batch.numel() for batch in batches], dim=1)
    return [part.reshape(-1, *batch.shape[1:]) for part, batch in zip(parts, batches, strict=True)]
