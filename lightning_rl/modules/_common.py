"""What both modules do alike: take batches in, watch the loss, save and load."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_rl import checkpoints, lightning_internals
from lightning_rl.errors import (
    CheckpointError,
    NonFiniteError,
    require_count,
)
from lightning_rl.metrics import sum_over_ranks
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array

_BROKE = "became NaN or infinite"
ModuleT = TypeVar("ModuleT", bound=LightningModule)


def require_shape(observation_shape: Sequence[int] | int) -> tuple[int, ...]:
    sizes = np.atleast_1d(observation_shape).tolist()
    return tuple(require_count("Each size in observation_shape", size) for size in sizes)


def encode(spaces: Spaces | None, observation: Any, shape: Sequence[int]) -> Array:
    """One raw observation as a batch of one. Without `spaces` it is taken as already encoded."""
    if isinstance(observation, Tensor):
        observation = observation.detach().cpu().numpy()
    if spaces is None:
        box = {"type": "Box", "shape": list(shape), "stored_as": "float32"}
        spaces = Spaces({"observation": box, "action": {}})
    return np.array(spaces.encode(observation)[None])


class LossWatch:
    """Keeps the losses on their device between logging steps, so that no update waits for one."""

    def __init__(self, mend: str) -> None:
        self._mend = mend
        self._losses: list[Tensor] = []
        self._resumed: list[float] = []

    def add(self, loss: Tensor) -> None:
        self._losses.append(loss.detach())

    def take_mean(self, module: LightningModule, *, latest_update: int) -> float:
        """The mean loss over all ranks since the last call; raises if it is not finite."""
        losses, self._losses, self._resumed = self._unlogged(), [], []
        (total,) = sum_over_ranks(module.trainer, [losses.mean().item()])
        if not math.isfinite(total):
            self.stop(
                f"The loss {_BROKE}", module, latest_update - _updates_since_first_bad(losses)
            )
        return total / module.trainer.world_size

    def _unlogged(self) -> Tensor:
        recent = torch.stack(self._losses).tolist() if self._losses else []
        return torch.tensor(self._resumed + recent, dtype=torch.float64)

    def save(self, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Keep the losses since the last logging step, so that a resumed run logs the same mean."""
        self.check(module)
        checkpoint[checkpoints.SECTION]["unlogged_losses"] = self._unlogged()

    def load(self, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if lightning_internals.is_fitting(module):
            self._losses, self._resumed = (
                [],
                checkpoint[checkpoints.SECTION]["unlogged_losses"].tolist(),
            )

    def check(self, module: LightningModule) -> None:
        update = module.trainer.global_step
        if not (losses := self._unlogged()).isfinite().all():
            self.stop(f"The loss {_BROKE}", module, update - _updates_since_first_bad(losses))
        if not all(weight.isfinite().all() for weight in module.parameters()):
            self.stop(f"A weight {_BROKE}", module, update)

    def stop(self, what: str, module: LightningModule, update: int) -> None:
        env_steps = getattr(datamodule_of(module), "env_steps", None)
        clock = "" if env_steps is None else f" (by env step {env_steps:,})"
        raise NonFiniteError(
            f"{what} at update {update:,}{clock}. The run is stopped and "
            f"its checkpoints are intact. {self._mend}"
        )


def _updates_since_first_bad(losses: Tensor) -> int:
    bad = losses.isfinite().logical_not().nonzero()
    return len(losses) - 1 - int(bad[0]) if len(bad) else 0


def datamodule_of(module: LightningModule) -> Any:
    return getattr(module.trainer, "datamodule", None)


def record_hyperparameters(module: LightningModule, **plain_values: Any) -> None:
    """Make these the module's hyperparameters, in place of the objects it was given."""
    lightning_internals.record_hyperparameters(module, plain_values)


def carry_spaces_with_weights(module: LightningModule) -> None:
    """Put the spaces in the metadata of `state_dict`, which is all that `ddp_spawn` sends back."""
    module.register_state_dict_post_hook(_note_spaces)
    module.register_load_state_dict_pre_hook(_adopt_spaces)


def _note_spaces(module: Any, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata["spaces"] = module.spaces and module.spaces.description


def _adopt_spaces(module: Any, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if module.spaces is None and metadata.get("spaces"):
        module.spaces = Spaces(metadata["spaces"])


def stamp(checkpoint: dict[str, Any], module: LightningModule, spaces: Spaces | None) -> None:
    checkpoint[checkpoints.SECTION] = {
        "format_version": checkpoints.FORMAT_VERSION,
        "module": f"{type(module).__module__}.{type(module).__qualname__}",
        "spaces": None if spaces is None else spaces.description,
    }


def saved_spaces(checkpoint: dict[str, Any], module: LightningModule) -> Spaces | None:
    """The spaces that the checkpoint was trained on; raises unless its weights fit `module`."""
    description = checkpoints.check_format(checkpoint)["spaces"]
    for name, saved in checkpoint.get(module.CHECKPOINT_HYPER_PARAMS_KEY, {}).items():
        if (now := module.hparams.get(name)) == saved:
            continue
        if name in ("observation_shape", "num_actions"):
            raise CheckpointError(
                f"The checkpoint was trained with {name}={saved}, but this run has {now}. Use the "
                "env that it was trained on."
            )
        if lightning_internals.is_fitting(module):
            raise CheckpointError(
                f"model.{name} is {now!r}, but the saved run has {saved!r}. Set it back, or start "
                "a new run from the saved weights."
            )
    if lightning_internals.is_fitting(module) and module.trainer.precision == "64-true":
        module.double()  # Lightning would round the saved weights to float32 on their way in.
    if module.strict_loading:
        checkpoints.require_fitting_weights(module, checkpoint)
    return None if description is None else Spaces(description)


def load_module(
    cls: type[ModuleT],
    /,
    checkpoint_path: Any,
    map_location: Any = None,
    *,
    strict: bool | None = None,
    weights_only: bool | None = True,
    **overrides: Any,
) -> ModuleT:
    """Pickled objects are never loaded, whatever `weights_only` says."""
    checkpoint = checkpoints.read_file(checkpoint_path)
    written_by = checkpoints.check_format(checkpoint)["module"]
    family = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]
    if written_by.startswith("lightning_rl.") and written_by not in family:
        name = written_by.rpartition(".")[2]
        raise CheckpointError(
            f"{checkpoint_path} holds a {name}. Load it with {name}.load_from_checkpoint."
        )
    module = cls(**{**checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY], **overrides})
    module.strict_loading = strict is not False
    weights = checkpoint["state_dict"].values()
    if any(getattr(weight, "dtype", None) == torch.float64 for weight in weights):
        module.double()
    checkpoints.load_weights(module, checkpoint)
    return module.to(map_location or "cpu")
