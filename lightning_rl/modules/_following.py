"""Keeping up with a network that the user replaces, whole or a layer at a time."""

import copy
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_rl.checkpoints import specs
from lightning_rl.networks.inference import first_weight


class FollowsNetwork(LightningModule):
    """A module with a `network`, and a copy of it that is never trained and stays in eval mode."""

    network: nn.Module
    _copy_name: ClassVar[str]
    _copied_layers: list[nn.Module] | None = None

    def _adopt_network(self) -> None:
        """Make anew all that derives from `network`."""
        frozen = copy.deepcopy(self.network).requires_grad_(False).eval()
        setattr(self, self._copy_name, frozen)
        if first_weight(self.network).dtype == torch.float64:
            self.double()

    def _on_new_copy(self) -> None:
        """Called once the copy is replaced, by `_adopt_network` or by the user."""

    def _forget_factory(self) -> None:
        """Have loading ask for the network, which the saved arguments no longer rebuild."""
        self.hparams["network"] = specs.describe(self.network, nn.Module)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == self._copy_name:
            self._copied_layers = list(self.network.modules())
            self._on_new_copy()
        elif name == "network" and self._copied_layers and value is not self._copied_layers[0]:
            self._adopt_network()
            self._forget_factory()

    def _follow_layers(self) -> None:
        if self._copied_layers != list(self.network.modules()):
            is_alike = repr(self.network) == repr(getattr(self, self._copy_name))
            self._adopt_network()
            if not is_alike:
                self._forget_factory()

    def setup(self, stage: str) -> None:
        self._follow_layers()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._follow_layers()
        return super().load_state_dict(*args, **kwargs)

    def on_fit_start(self) -> None:
        # Lightning warns of submodules in eval mode, just before `on_train_start`.
        getattr(self, self._copy_name).train()

    def on_train_start(self) -> None:
        getattr(self, self._copy_name).eval()

    def train(self, mode: bool = True) -> Self:
        """Switch all but the copy, whose Dropout and BatchNorm stay frozen."""
        super().train(mode)
        getattr(self, self._copy_name).eval()
        return self
