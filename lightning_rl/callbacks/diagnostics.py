"""The quantities of Zhang et al.'s analysis, measured at the end of each outer loop."""

import copy
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl._lightning.metrics import datamodule_of, log_scalars
from lightning_rl._torchrl.layout import as_transition
from lightning_rl._utils import protocols
from lightning_rl.callbacks._measure import OnlineData, errors_of
from lightning_rl.callbacks.target_update import require_target_update
from lightning_rl.errors import ConfigurationError
from lightning_rl.functional import action_value
from lightning_rl.networks.inference import infer
from lightning_rl.types import HasTargetNetwork


class OuterLoopDiagnostics(Callback):
    """Logs under `outer_loop/` how the frozen weights changed, and how far they are from Q*.

    On any env:

    - `weight_movement`: How far the weights moved in this outer loop.
    - `action_churn`: The share of a batch's greedy actions that changed in it.
    - `predicted_q`, `realised_return`: The mean Q(s, a) of recent steps, and the discounted return
        that followed them.

    Where the env has a transition table:

    - `q_error`, `contraction`: sup|Q − Q*|, and its ratio to the value before.
    - `suboptimal_share`: C_t, the share of states whose greedy action is not optimal.
    - `weight_error`: e_t, the distance to W*, on `Teacher-v0`.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if getattr(pl_module, "sizes", None):
            raise ConfigurationError(
                "OuterLoopDiagnostics needs one discrete choice at each step, and these actions "
                "are factored. Remove it."
            )
        self._clock = require_target_update(trainer)
        self._outer_loop = self._clock.outer_loops(trainer)
        self._previous = copy.deepcopy(cast(HasTargetNetwork, pl_module).target_network)
        self._data = data if protocols.fits(data := datamodule_of(trainer), OnlineData) else None
        self._solution = None if self._data is None else self._data.solution()
        if self._solution is not None and trainer.global_step == 0:
            _log(trainer, errors_of(self._previous, self._solution))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._clock.outer_loops(trainer) == self._outer_loop:
            return
        self._outer_loop = self._clock.outer_loops(trainer)
        network, previous = cast(HasTargetNetwork, pl_module).network, self._previous
        pairs = zip(network.parameters(), previous.parameters(), strict=True)
        moves = torch.stack([(new.detach() - old).norm() for new, old in pairs])
        seen = as_transition(batch, torch.float32, 1.0).observation
        now, before = (infer(each, seen).argmax(dim=1) for each in (network, previous))
        scalars = {
            "index": self._outer_loop,
            "weight_movement": moves.norm().item(),
            "action_churn": (now != before).float().mean().item(),
            **self._against_returns(pl_module),
        }
        if self._solution is not None:
            scalars |= errors_of(network, self._solution)
            if error_before := errors_of(previous, self._solution)["q_error"]:
                scalars["contraction"] = scalars["q_error"] / error_before
        _log(trainer, scalars)
        previous.load_state_dict(network.state_dict())

    def _against_returns(self, pl_module: LightningModule) -> dict[str, float]:
        if self._data is None or (steps := self._data.realised_returns()) is None:
            return {}
        network = cast(HasTargetNetwork, pl_module).network
        q = infer(network, steps.observation.to(pl_module.device))
        predicted = action_value(q, steps.action.to(pl_module.device))
        realised = steps.reward.mean().item()
        return {"predicted_q": predicted.mean().item(), "realised_return": realised}


def _log(trainer: Trainer, scalars: dict[str, float]) -> None:
    log_scalars(trainer, {f"outer_loop/{name}": value for name, value in scalars.items()})
