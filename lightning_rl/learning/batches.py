"""Any loader's batch, as the `Transition` that the learning rules expect."""

from typing import Any

import torch

from lightning_rl._torchrl import layout
from lightning_rl.types import Transition


def as_transition(batch: Any, dtype: torch.dtype, gamma: float) -> Transition:
    """From a tuple or a mapping of a transition's fields, or a TensorDict in TorchRL's layout."""
    if not isinstance(batch, tuple | list):
        is_ours = "next_observation" in batch
        batch = Transition(**batch) if is_ours else layout.to_transition(batch, gamma)
    elif not isinstance(batch, Transition):
        batch = Transition(*batch)
    dtype = torch.float64 if dtype == torch.float64 else torch.float32
    expected = {"reward": dtype, "terminated": torch.bool, "discount": dtype, "weight": dtype}
    mended = {
        name: column.reshape(-1).to(wanted)
        for name, wanted in expected.items()
        if (column := getattr(batch, name)) is not None
        and (column.dtype != wanted or column.ndim != 1)
    }
    return batch._replace(**mended) if mended else batch
