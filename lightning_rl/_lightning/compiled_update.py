"""`compile_update`: one graph in place of Lightning's update, or as much of it as skips nothing."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from lightning.pytorch import LightningModule

from lightning_rl._lightning import obstacles
from lightning_rl._lightning.metrics import announce
from lightning_rl._lightning.update_graph import UpdateGraph

_MOST_GRAPHS = 8


class CompiledUpdate:
    """Stands where the Trainer's loop makes an update, for one fit of `module`.

    Args:
        is_asked_for: If not, it is all or nothing, and any change ends it, as it might not repay.
    """

    def __init__(self, module: LightningModule, *, is_asked_for: bool) -> None:
        self._module, self._trainer, self._is_asked_for = module, module.trainer, is_asked_for
        loop: Any = self._trainer.fit_loop.epoch_loop.automatic_optimization
        self._loop, loop.run = loop, self._run
        self._snapshot: obstacles.Snapshot | None = None
        self._graphs: dict[Any, UpdateGraph] = {}
        self._graphs_made = 0
        self._route: Callable[[Any], Any] | None = None
        self._is_updating = False
        self.is_on = True

    def _remove(self) -> None:
        vars(self._loop).pop("run", None)

    def loss(self, batch: Any) -> Any:
        """The module's `loss`. Within an update, it may set the gradients too."""
        # A callback may call `training_step` just to see the loss.
        route = self._route if self._is_updating else None
        return (route or self._module.loss)(batch)  # type: ignore[operator]

    def _run(self, optimizer: Any, batch_idx: int, step_arguments: Any) -> Any:
        if getattr(self._trainer.lightning_module, "_compiled", None) is not self:  # A later fit
            self._route = None
            self._remove()
        elif self._snapshot is None or not self._snapshot.holds:
            self._choose_route(optimizer)
        self._is_updating = True
        try:
            if self._route == self._whole_update:
                try:
                    return self._without_lightning(optimizer, step_arguments)
                except _NoGraph as reason:
                    self._step_aside(str(reason))
            return type(self._loop).run(self._loop, optimizer, batch_idx, step_arguments)
        finally:
            self._is_updating = False

    def _choose_route(self, optimizer: Any) -> None:
        has_changed, self._graphs = self._snapshot is not None, {}
        self._snapshot = obstacles.Snapshot(self._module, optimizer)
        to_any = obstacles.to_any_graph(self._module)
        reason = to_any or obstacles.to_the_whole_update(self._module, optimizer)
        if to_any or (not self._is_asked_for and (reason or has_changed)):
            self._step_aside(reason or "the model or the Trainer has changed during the run")
        elif reason is None:
            optimizer.zero_grad()  # A graph sets only the gradients of the weights that learn.
            self._route = self._whole_update
        elif self._route != self._loss_alone:
            announce(self._trainer, f"compile_update compiles only the loss, as {reason}.")
            # PyTorch keeps eight graphs for a function's code, so each fit compiles a copy of it.
            copy = FunctionType(_call.__code__.replace(), _call.__globals__)
            self._guarded = torch.compile(copy, dynamic=False, options={"fallback_random": True})
            self._route = self._loss_alone

    def _step_aside(self, reason: str) -> None:
        announce(self._trainer, f"compile_update steps aside, as {reason}.")
        self._route, self.is_on = None, False
        self._remove()

    def _without_lightning(self, optimizer: Any, step_arguments: Any) -> dict[str, Any]:
        loss = self._module.training_step(*step_arguments.values())
        optimizer.step()
        progress = self._loop.optim_progress.optimizer
        progress.zero_grad.increment_ready()
        progress.zero_grad.increment_started()
        progress.zero_grad.increment_completed()
        progress.step.increment_ready()
        progress.step.increment_completed()
        return {"loss": loss}

    def _whole_update(self, batch: Any) -> Any:
        form = tuple([None if column is None else (column.shape, column.dtype) for column in batch])
        if (graph := self._graphs.get(form)) is None:
            graph = self._graphs[form] = self._new_graph(batch)
        return graph(batch)

    def _new_graph(self, batch: Any) -> UpdateGraph:
        if self._graphs_made == _MOST_GRAPHS:
            raise _NoGraph("the batches or the model keep changing")
        if not self._graphs_made:
            announce(self._trainer, "Compiling the update. A later run finds it in the cache.")
        self._graphs_made += 1
        try:
            graph = UpdateGraph(self._module, batch)
        except Exception as error:  # If the fault is the loss's own, the plain update raises it.
            raise _NoGraph(_summary(error)) from error
        self._snapshot = obstacles.Snapshot(self._module, self._trainer.optimizers[0])
        return graph

    def _loss_alone(self, batch: Any) -> Any:
        errors = torch._dynamo.exc
        try:
            return self._guarded(self._module.loss, batch)
        except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
            self._step_aside(_summary(error))
            return self.loss(batch)


class _NoGraph(Exception):
    pass


def _call(loss: Callable[[Any], Any], batch: Any) -> Any:
    return loss(batch)


def _summary(error: Exception) -> str:
    return f"compiling failed ({str(error).strip().partition(chr(10))[0]})"
