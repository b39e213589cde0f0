"""How much of what an env offers is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lightning_rl.errors import require_choice

MASK_KEY, MASK_METHOD, SUCCESS_KEY = "action_mask", "action_masks", "is_success"


@dataclass(frozen=True)
class Reading:
    """The defaults are those of an `OnlineDataModule`."""

    keeps_structure: bool = True
    """Trees stay trees, every kind of picture stays bytes, and a leaf such as text is left out."""
    obeys_masks: bool = True
    """A mask comes from `info`, else from a Dict observation, else from a method of the env."""
    joins_actions: bool = True
    info_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From the arguments of an `OnlineDataModule`."""
        observations = settings.get("observations", "structured")
        masks, keys = settings.get("action_masks", "any"), settings.get("info_keys") or ()
        return cls(
            require_choice("observations", observations, ("flat", "structured")) == "structured",
            masks != "none",
            joins_actions=settings.get("policy") is None,
            info_keys=(keys,) if isinstance(keys, str) else tuple(keys),
        )

    @property
    def final_keys(self) -> tuple[str, ...]:
        """What is read from the `info` of an episode's last step."""
        return (SUCCESS_KEY, *(key for key in self.info_keys if key != SUCCESS_KEY))
