"""How much of what an env offers is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lightning_rl.errors import require_choice

MASK_KEY, MASK_METHOD, SUCCESS_KEY = "action_mask", "action_masks", "is_success"


@dataclass(frozen=True)
class Reading:
    """The defaults read what `describe_spaces` always has."""

    keeps_structure: bool = False
    """Trees stay trees, every kind of picture stays bytes, and a leaf such as text is left out."""
    finds_masks: bool = False
    """Masks also come from a Dict observation or a method of the env, and not only from `info`."""
    joins_actions: bool = False
    info_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From the arguments of an `OnlineDataModule`."""
        observations = settings.get("observations", "flat")
        masks, keys = settings.get("action_masks", "info"), settings.get("info_keys") or ()
        return cls(
            require_choice("observations", observations, ("flat", "structured")) == "structured",
            require_choice("action_masks", masks, ("info", "any")) == "any",
            joins_actions=settings.get("policy") is None,
            info_keys=(keys,) if isinstance(keys, str) else tuple(keys),
        )

    @property
    def final_keys(self) -> tuple[str, ...]:
        """What is read from the `info` of an episode's last step."""
        return (SUCCESS_KEY, *(key for key in self.info_keys if key != SUCCESS_KEY))
