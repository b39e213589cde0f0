"""What the modules do alike: supply callbacks, take observations in, save and load."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import torch
from lightning.pytorch.callbacks import Callback, Checkpoint
from torch import Tensor, nn

from lightning_rl._lightning import defaults, internals
from lightning_rl._lightning.defaults import OneThread
from lightning_rl._lightning.metrics import datamodule_of, show_beside_hyperparameters
from lightning_rl._torchrl.layout import as_transition
from lightning_rl.checkpoints import specs, storing
from lightning_rl.checkpoints.callback import RunCheckpoints
from lightning_rl.checkpoints.loading import load_module
from lightning_rl.errors import CheckpointError, ConfigurationError, require_count
from lightning_rl.modules.network_owner import NetworkOwner
from lightning_rl.modules.watch import Watch
from lightning_rl.networks.q_network import tell_tree
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.inputs import require_finite_rows
from lightning_rl.types import Array, State, Transition

_MANY_WEIGHTS = 1_000_000


class ValueModule(NetworkOwner):
    """The base of all the modules. `if_diverged` is the advice for a loss that blows up."""

    gamma: float
    score_modes: ClassVar[dict[str, Literal["max", "min"]]]
    """The logged names that may pick `best.ckpt`, the preferred first, and which way is better."""

    def __init__(self, observation_shape: Any, if_diverged: str = "") -> None:
        super().__init__()
        self.observation_shape = _plain_shape(observation_shape)
        self.needs_mask = False
        """Whether it has learnt under action masks that are not part of the observation."""
        self.seen_episodes: State | None = None
        """Checksums of a log's episodes that it has learnt from, so that none judges it."""
        self._spaces: Spaces | None = None
        self._watch = Watch(if_diverged)
        # The metadata of `state_dict` is all that `ddp_spawn` sends back.
        self.register_state_dict_post_hook(ValueModule._note_data)
        self.register_load_state_dict_pre_hook(ValueModule._adopt_data)

    def configure_callbacks(self) -> list[Callback]:
        """Whichever of the recipe's callbacks the Trainer lacks."""
        trainer, data = self.trainer, datamodule_of(self.trainer)
        self.use_recipe(getattr(data, "kind", None))
        if not internals.is_fitting(trainer):
            return []
        wanted = self._recipe_callbacks(data)
        if self._suits_one_thread():
            wanted[OneThread] = OneThread()
        if hasattr(data, "supervisor") and defaults.drop_stock_checkpoints(trainer):
            wanted[Checkpoint] = RunCheckpoints.by_default()
        present = trainer.callbacks  # type: ignore[attr-defined]
        return [
            new for kind, new in wanted.items() if not any(isinstance(c, kind) for c in present)
        ]

    def _recipe_callbacks(self, data: object) -> dict[type, Callback]:
        """Each under the class of those that take its place."""
        return {}

    def _suits_one_thread(self) -> bool:
        is_small = sum(weight.numel() for weight in self.network.parameters()) < _MANY_WEIGHTS
        convolves = any(isinstance(part, nn.Conv2d) for part in self.network.modules())
        default = self.recipe.get("network")
        return is_small and (not convolves or specs.alike(self.hparams.get("network"), default))

    @property
    def spaces(self) -> Spaces | None:
        """Those of the env, once the module has met it."""
        return self._spaces

    @spaces.setter
    def spaces(self, spaces: Spaces | None) -> None:
        self._spaces = spaces
        self._on_new_spaces()

    def _on_new_spaces(self) -> None:
        tell_tree(self, self.spaces.tree if self.spaces else None)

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

    def transitions(self, batch: Any) -> Transition:
        """Any loader's batch as the learning rules take it."""
        return as_transition(batch, cast(torch.dtype, self.dtype), self.gamma)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if internals.has_trainer(self):
            defaults.require_sound_settings(self.trainer)

    @property
    def unlogged_losses(self) -> Tensor:
        """This rank's losses since the last logged mean."""
        return self._watch.unlogged

    @unlogged_losses.setter
    def unlogged_losses(self, losses: Tensor) -> None:
        self._watch.unlogged = losses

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
        self._watch.require_finite(self)
        checkpoint[storing.SECTION] = {
            "format_version": storing.FORMAT_VERSION,
            "module": f"{type(self).__module__}.{type(self).__qualname__}",
            "spaces": self.spaces and self.spaces.description,
            "needs_mask": self.needs_mask,
            "seen_episodes": self.seen_episodes,
            "unlogged_losses": self.unlogged_losses,
        }

    @storing.reading_entries()
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuses a checkpoint that does not fit."""
        is_fitting = internals.is_fitting(self)
        if internals.has_trainer(self):
            storing.require_whole(self.trainer.ckpt_path)
        section = storing.check_format(checkpoint)
        arguments = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        self._adopt({k: v for k, v in arguments.items() if is_fitting or k in self._of_the_weights})
        for name, saved in arguments.items():
            if specs.alike(now := self.hparams.get(name), saved):
                continue
            if name in ("observation_shape", "num_actions"):
                raise CheckpointError(
                    f"The checkpoint was trained with {name}={saved}, but this run has {now}. "
                    "Use the env and data.observations, or the columns, that it was trained on; "
                    "for joint actions, data.actions='joint'; or start a new run in another folder."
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
        self.needs_mask |= section["needs_mask"]
        self.seen_episodes = section["seen_episodes"]
        if (description := section["spaces"]) is not None:
            self._require_same_terms(saved_spaces := Spaces(description))
            self.spaces = self.spaces or saved_spaces
        if is_fitting:
            self.unlogged_losses = section["unlogged_losses"]

    def _note_data(self, state: object, prefix: str, metadata: dict[str, Any]) -> None:
        description = self.spaces and self.spaces.description
        metadata.update(spaces=description, kind=self._kind, needs_mask=self.needs_mask)
        metadata["seen_episodes"] = self.seen_episodes

    def _adopt_data(self, state: object, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
        self.needs_mask |= metadata.get("needs_mask", False)
        self.seen_episodes = metadata.get("seen_episodes") or self.seen_episodes
        if self.spaces is None and metadata.get("spaces"):
            self.use_recipe(metadata.get("kind"))
            self.spaces = Spaces(metadata["spaces"])

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Rebuild the module, on the CPU by default. Keywords replace saved arguments."""
        return load_module(cls, *args, **kwargs)


def _plain_shape(shape: Any) -> Any:
    if isinstance(shape, Mapping):
        return {name: _plain_shape(leaf) for name, leaf in shape.items()}
    sizes = np.atleast_1d(shape).tolist()
    return tuple(require_count("Each size in observation_shape", size) for size in sizes)
