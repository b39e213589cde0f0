"""What the modules do alike: take observations in, evaluate, save and load."""

from collections.abc import Mapping
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from lightning_rl._lightning import internals, pitfalls
from lightning_rl._lightning.metrics import show_beside_hyperparameters
from lightning_rl._lightning.update import LowOverheadModule
from lightning_rl.checkpoints import specs, storing
from lightning_rl.checkpoints.loading import load_module
from lightning_rl.errors import CheckpointError, ConfigurationError, require_between, require_count
from lightning_rl.learning.batches import as_transition
from lightning_rl.modules._loss_watch import LossWatch
from lightning_rl.networks.trees import tell_tree
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.inputs import require_finite_rows
from lightning_rl.types import Array, Transition


class ValueModule(LowOverheadModule):
    """The base of all the modules. `if_diverged` is the advice for a loss that blows up."""

    def __init__(self, observation_shape: Any, gamma: float, if_diverged: str) -> None:
        super().__init__()
        self.observation_shape = _plain_shape(observation_shape)
        self.gamma = require_between("gamma", gamma, 0, 1)
        self._spaces: Spaces | None = None
        self._loss_watch = LossWatch(if_diverged)
        # The metadata of `state_dict` is all that `ddp_spawn` sends back.
        self.register_state_dict_post_hook(_note_spaces)
        self.register_load_state_dict_pre_hook(_adopt_spaces)

    @property
    def spaces(self) -> Spaces | None:
        """Those of the env, once the module has met it."""
        return self._spaces

    @spaces.setter
    def spaces(self, spaces: Spaces | None) -> None:
        self._spaces = spaces
        tell_tree(self, spaces.tree if spaces else None)

    def _require_same_terms(self, other: Spaces) -> None:
        """Two tables can give the same shapes, and mean other things by them."""
        own = self.spaces.table if self.spaces else None
        if own and other.table and (difference := own.difference(other.table)):
            raise ConfigurationError(
                f"The weights were learnt from a table with other {difference}. Train anew on "
                "this table, or judge the policy on it with `estimate`."
            )

    def encode(self, observation: Any) -> Array:
        """One observation, as the env returned it, as a batch of one for the network."""
        if isinstance(observation, Tensor):
            observation = observation.detach().cpu().numpy()
        spaces = self.spaces or Spaces.of_floats(self.observation_shape)
        return require_finite_rows(np.array(spaces.encode(observation)[None]))

    def _transitions(self, batch: Any) -> tuple[Transition, torch.dtype]:
        """Any loader's batch as the learning rules take it, and the dtype of the weights."""
        dtype = cast(torch.dtype, self.dtype)
        return as_transition(batch, dtype, self.gamma), dtype

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if internals.has_trainer(self):
            pitfalls.require_sound_settings(self.trainer)

    @property
    def unlogged_losses(self) -> Tensor:
        """This rank's losses since the last logged mean."""
        return self._loss_watch.unlogged()

    @unlogged_losses.setter
    def unlogged_losses(self, losses: Tensor) -> None:
        self._loss_watch = LossWatch(self._loss_watch.mend, losses.tolist())

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("val", batch)

    def on_validation_end(self) -> None:
        if not self.trainer.sanity_checking:
            show_beside_hyperparameters(self.trainer, "val")

    def on_test_end(self) -> None:
        show_beside_hyperparameters(self.trainer, "test")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("test", batch)

    def _evaluate(self, stage: str, batch: Any) -> None:
        raise NotImplementedError

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._loss_watch.check(self)
        checkpoint[storing.SECTION] = {
            "format_version": storing.FORMAT_VERSION,
            "module": f"{type(self).__module__}.{type(self).__qualname__}",
            "spaces": self.spaces and self.spaces.description,
            "unlogged_losses": self.unlogged_losses,
        }

    @storing.reading_entries()
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuses a checkpoint that does not fit."""
        is_fitting = internals.is_fitting(self)
        description = storing.check_format(checkpoint)["spaces"]
        for name, saved in checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).items():
            if specs.alike(now := self.hparams.get(name), saved):
                continue
            if name in ("observation_shape", "num_actions"):
                raise CheckpointError(
                    f"The checkpoint was trained with {name}={saved}, but this run has {now}. "
                    "Use the env that it was trained on."
                )
            if is_fitting:
                raise CheckpointError(
                    f"model.{name} is {now!r}, but the saved run has {saved!r}. Set it back, or "
                    "start a new run from the saved weights."
                )
        if is_fitting and self.trainer.precision == "64-true":
            self.double()  # Lightning would round the saved weights to float32 on their way in.
        if self.strict_loading:
            storing.require_fitting_weights(self, checkpoint)
        if description is not None:
            self._require_same_terms(saved_spaces := Spaces(description))
            self.spaces = self.spaces or saved_spaces
        if is_fitting:
            self.unlogged_losses = checkpoint[storing.SECTION]["unlogged_losses"]

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Rebuild the module, on the CPU by default. Keywords replace saved arguments."""
        return load_module(cls, *args, **kwargs)


def _plain_shape(shape: Any) -> Any:
    if isinstance(shape, Mapping):
        return {name: _plain_shape(leaf) for name, leaf in shape.items()}
    sizes = np.atleast_1d(shape).tolist()
    return tuple(require_count("Each size in observation_shape", size) for size in sizes)


def _note_spaces(module: Any, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata["spaces"] = module.spaces and module.spaces.description


def _adopt_spaces(module: Any, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if module.spaces is None and metadata.get("spaces"):
        module.spaces = Spaces(metadata["spaces"])
