"""A module's arguments, and the network that they build or that the user puts in its place."""

import copy
import zlib
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl._lightning.internals import record_hyperparameters
from lightning_rl._lightning.torch_internals import compile_in_place, forward_hooks, is_batch_norm
from lightning_rl._lightning.update import LowOverheadModule
from lightning_rl.checkpoints import specs
from lightning_rl.distributions import ReturnDistribution
from lightning_rl.modules.recipes import Recipe
from lightning_rl.networks.inference import first_weight

# The arguments that may be factories or functions, and what each must give.
_PARTS: dict[str, type] = {
    **dict.fromkeys(("network", "features"), nn.Module),
    **dict.fromkeys(("target_rule", "loss"), Tensor),
    "distribution": ReturnDistribution,
    "optimizer": Optimizer,
    "lr_scheduler": LRScheduler,
}
_WHOLE = {"dueling": False, "noisy_std": None, "distribution": None, "memory_size": 0, "folds": 0}
_WHOLE |= {"scale_observations": False, "scale_rewards": False, "ordered": None}


class NetworkOwner(LowOverheadModule):
    """Each argument is the user's, or else the recipe's for the kind of data that the module meets.

    The kind is known only once a Trainer brings the two together. A network that is still as it was
    built is then built anew if its recipe differs, from the same random numbers.
    """

    network: nn.Module
    _recipes: ClassVar[Mapping[str, Recipe]]
    """By the kind of data. The first holds until the module has met any."""
    _of_the_weights: ClassVar[tuple[str, ...]]
    """The arguments that the weights depend on."""
    _copy_name: ClassVar[str | None] = None
    """That of a copy of `network` which is never trained, and stays in eval mode."""
    _known_layers: list[object] | None = None

    # For subclasses

    def _giving_way(self, recipe: Recipe, given: Mapping[str, Any]) -> Recipe:
        """The recipe without what would clash with the user's arguments."""
        return recipe

    def _build_network(self, settings: SimpleNamespace) -> None:
        raise NotImplementedError

    def _use_settings(self, settings: SimpleNamespace) -> None:
        """Take up the arguments that the weights do not depend on."""

    def _on_new_network(self) -> None:
        """Called once the network or its copy is replaced, by the module or by the user."""

    # Arguments

    def _take_arguments(self, arguments: Mapping[str, Any]) -> None:
        self._kind, self._settings = next(iter(self._recipes)), dict(arguments)
        self._open = {name for name, value in arguments.items() if _is_open(name, value)}
        self._chance = torch.get_rng_state()
        self._settle(must_build=True)

    @property
    def recipe(self) -> Recipe:
        return self._recipes[self._kind]

    def use_recipe(self, kind: str | None) -> None:
        """Take the arguments that were left open from the recipe for this kind of data."""
        if kind is not None and kind in self._recipes and kind != self._kind:
            self._kind = kind
            self._settle()

    def _adopt(self, saved: Mapping[str, Any]) -> None:
        """Take the arguments that were left open from a checkpoint, for good."""
        self._keep_a_changed_network()
        if names := self._open & saved.keys():
            self._open -= names
            self._settle({name: saved[name] for name in names})

    def _settle(self, saved: Mapping[str, Any] = {}, *, must_build: bool = False) -> None:
        if not must_build:
            self._keep_a_changed_network()
        given = {name: value for name, value in self._settings.items() if name not in self._open}
        recipe = self._giving_way(self.recipe, given | dict(saved))
        derived = {name: _as_factory(name, recipe[name]) for name in self._open}
        changed = {
            name: value
            for name, value in (given | derived if must_build else {**derived, **saved}).items()
            if must_build or not specs.alike(_plain(name, value), self.hparams.get(name))
        }
        self._settings |= changed
        settings = SimpleNamespace(**{k: _as_factory(k, v) for k, v in self._settings.items()})
        if must_build:
            self._build(settings)
        elif changed.keys() & self._of_the_weights:
            weight = first_weight(self.network)
            # If nothing was drawn since, the run goes on as if it had been built this way at once.
            has_drawn = not torch.equal(torch.get_rng_state(), self._chance_after)
            with torch.random.fork_rng(devices=[], enabled=has_drawn):
                torch.set_rng_state(self._chance)
                self._build(settings)
            self.to(weight.device, weight.dtype)
        self._use_settings(settings)
        record_hyperparameters(self, **{name: _plain(name, each) for name, each in changed.items()})

    def _build(self, settings: SimpleNamespace) -> None:
        self._known_layers = None
        self._build_network(settings)
        self._adopt_network()
        self._as_built, self._chance_after = _checksum(self.network), torch.get_rng_state()

    def _keep_a_changed_network(self) -> None:
        has_hooks = any(forward_hooks(*self.network.modules()))
        if has_hooks or _checksum(self.network) != self._as_built:
            self._open -= set(self._of_the_weights)

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves behind the lambdas that have built its network, as none can be pickled."""
        state = super().__getstate__()
        spent = {n: self.hparams[n] for n in self._of_the_weights if _is_local(self._settings[n])}
        if spent:
            state["_settings"] = self._settings | spent
            state["_open"] = self._open.difference(self._of_the_weights)
        return state

    # A network that the user replaces, whole or a layer at a time

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self._known_layers is None:
            return
        if name == "network":
            compile_in_place(self)
        if name == "network" and self.network is not self._known_layers[0]:
            self._adopt_network()
            self._forget_factory()
        elif name == self._copy_name:
            self._known_layers = _layers_of(self.network)
            self._on_new_network()

    def _adopt_network(self) -> None:
        """Make anew all that derives from `network`."""
        self._known_layers = None
        compile_in_place(self)
        if self._copy_name:
            setattr(self, self._copy_name, copy.deepcopy(self.network).requires_grad_(False).eval())
        if first_weight(self.network).dtype == torch.float64:
            self.double()
        self._known_layers, self._known_form = _layers_of(self.network), repr(self.network)
        self._on_new_network()

    def _follow_layers(self) -> None:
        compile_in_place(self)
        if self._known_layers != _layers_of(self.network):
            is_alike = repr(self.network) == self._known_form
            self._adopt_network()
            if not is_alike:
                self._forget_factory()

    def _forget_factory(self) -> None:
        """Have loading ask for the network, whole, as the saved arguments no longer rebuild it."""
        self._open -= set(self._of_the_weights)
        whole = {name: value for name, value in _WHOLE.items() if name in self._settings}
        self._settings |= {"network": self.network, **whole}
        self.hparams.update(network=specs.describe(self.network, nn.Module), **whole)
        self._settle()

    def setup(self, stage: str) -> None:
        self._follow_layers()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._follow_layers()
        return super().load_state_dict(*args, **kwargs)

    def on_fit_start(self) -> None:
        self._set_mode_of_copy(True)  # Lightning warns of submodules in eval mode.

    def on_train_start(self) -> None:
        self._set_mode_of_copy(False)

    def train(self, mode: bool = True) -> Self:
        """Switch all but the copy, whose Dropout and BatchNorm stay frozen."""
        super().train(mode)
        self._set_mode_of_copy(False)
        return self

    def _set_mode_of_copy(self, mode: bool) -> None:
        if self._copy_name:
            self.get_submodule(self._copy_name).train(mode)


def _layers_of(network: nn.Module) -> list[object]:
    """Of a BatchNorm only its size, as `sync_batchnorm` swaps each for the length of a run."""
    return [part.num_features if is_batch_norm(part) else part for part in network.modules()]


def _is_open(name: str, value: object) -> bool:
    if value is None:
        return name in ("network", "optimizer", "loss")
    return isinstance(value, str) and value == "auto"


def _is_local(value: object) -> bool:
    return "<" in getattr(getattr(value, "func", value), "__qualname__", "")


def _as_factory(name: str, value: Any) -> Any:
    return specs.factory_of(value, _PARTS[name], name) if name in _PARTS else value


def _plain(name: str, value: object) -> Any:
    return specs.describe(value, _PARTS[name]) if name in _PARTS else specs.plain_or_named(value)


def _checksum(network: nn.Module) -> list[int]:
    weights = (each.detach() for each in network.parameters() if not each.is_meta)
    return [zlib.crc32(weight.cpu().float().contiguous().numpy().data) for weight in weights]
