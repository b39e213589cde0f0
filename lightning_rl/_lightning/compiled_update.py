"""`compile_update`: one graph in place of Lightning's update, or as much of it as skips nothing."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_rl._lightning.metrics import announce
from lightning_rl._lightning.update_graph import AdamUpdate, Learn, compile_afresh, compilers_errors
from lightning_rl._lightning.update_obstacles import Obstacles


def learn(trainer: Trainer, learner: Learn, *inputs: Any) -> Any:
    """`learner(*inputs)`, by the route chosen for this update. It may step the optimiser too."""
    update = trainer.fit_loop.epoch_loop.automatic_optimization.run
    return (update.route if isinstance(update, CompiledUpdate) else _call)(learner, *inputs)


def _call(learner: Learn, *inputs: Any) -> Any:
    return learner(*inputs)


class CompiledUpdate:
    """Stands where the Trainer's loop makes an update, for as long as `module` is being fitted.

    Args:
        training_step: The function that is known to return the loss of `learn` as it is.
    """

    def __init__(self, module: LightningModule, training_step: Callable[..., Any]) -> None:
        self._module, self._trainer = module, module.trainer
        loop: Any = self._trainer.fit_loop.epoch_loop.automatic_optimization
        self._loop, loop.run = loop, self
        self._obstacles = Obstacles(module, training_step)
        self._whole = AdamUpdate(self._trainer)
        self._compiled_loss = compile_afresh(_call)
        self._said: set[str] = set()
        self.route: Learn = _call

    def __call__(self, optimizer: Any, batch_idx: int, step_arguments: Any) -> Any:
        try:
            self.route = self._choose_route(optimizer)
            if self.route is self._whole:
                try:
                    return self._update(optimizer, step_arguments)
                except compilers_errors() as error:
                    self._obstacles.rule_out_the_whole_update(_summary(error))
                    self.route = self._choose_route(optimizer)
            return type(self._loop).run(self._loop, optimizer, batch_idx, step_arguments)
        finally:
            self.route = _call  # A callback may call `training_step` just to see the loss.

    def _choose_route(self, optimizer: Any) -> Learn:
        if self._trainer.lightning_module is not self._module or not self._module.compile_update:
            return _call
        if reason := self._obstacles.to_any_graph():
            self._say(f"compile_update compiles nothing, as {reason}.")
            return _call
        if reason := self._obstacles.to_the_whole_update(optimizer):
            self._say(f"compile_update compiles only the loss and its gradient, as {reason}.")
            return self._loss_alone
        return self._whole

    def _update(self, optimizer: Any, step_arguments: Any) -> dict[str, Any]:
        loss = self._module.training_step(*step_arguments.values())
        optimizer._opt_called = True  # A scheduler warns if it finds no step before its own.
        progress = self._loop.optim_progress.optimizer
        progress.zero_grad.increment_ready()
        progress.zero_grad.increment_started()
        progress.zero_grad.increment_completed()
        progress.step.increment_ready()
        progress.step.increment_completed()
        return {"loss": loss}

    def _loss_alone(self, learner: Learn, *inputs: Any) -> Any:
        try:
            return self._compiled_loss(learner, *inputs)
        except compilers_errors() as error:
            self._obstacles.rule_out_any_graph(_summary(error))
            return learner(*inputs)

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            announce(self._trainer, line)


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"torch.compile failed ({first_line})"
