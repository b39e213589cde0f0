"""Telling the user what the counts of a recipe come to on several ranks."""

from collections.abc import Mapping
from typing import Any, Literal

from lightning.pytorch import Trainer

from lightning_rl._lightning.metrics import announce
from lightning_rl.errors import warn

Counts = Literal["total", "per_rank"]


def say_totals(
    trainer: Trainer, given: Mapping[str, Any], on_a_rank: Mapping[str, int], unit: str
) -> None:
    """`given` are the datamodule's hyperparameters."""
    totals = {name: count * trainer.world_size for name, count in on_a_rank.items()}
    is_shared = given["counts"] == "total"
    listed = ", ".join(
        f"{name} {total:,}"
        + (f" (rounded from {given[name]:,})" if is_shared and total != given[name] else "")
        for name, total in totals.items()
    )
    announce(
        trainer,
        f"Totals over {trainer.world_size} ranks: {listed}. They share the budget of "
        f"{given[f'total_{unit}']:,} {unit.replace('_', ' ')}.",
    )


def warn_of_lost_updates(trainer: Trainer, updates: int, alone: int) -> None:
    if trainer.is_global_zero and updates < alone:
        warn(
            f"The data's counts are per rank, so {trainer.world_size} ranks make {updates:,} "
            f"updates where one makes {alone:,}, which loses {alone - updates:,}. Set "
            "counts='total' to keep the recipe, or counts='per_rank' if you mean this."
        )
