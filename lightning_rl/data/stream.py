"""What the datamodules share: a run is one epoch, measured in env steps."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_rl import lightning_internals
from lightning_rl.errors import CheckpointError, ConfigurationError, require_count
from lightning_rl.metrics import announce, is_logging_update, log_scalars
from lightning_rl.seeds import Stream, derive_seed
from lightning_rl.types import Transition


class StreamDataModule(LightningDataModule):
    """Yields training batches until a budget of env steps is spent, and then stops the trainer."""

    _fixed_on_resume: Sequence[str] = ()
    """The hyperparameters on which the saved state depends."""

    def __init__(self, total_env_steps: int, seed: int | None) -> None:
        super().__init__()
        self.total_env_steps = require_count("total_env_steps", total_env_steps)
        self._seed_is_chosen = seed is not None
        self.seed = torch.initial_seed() if seed is None else require_count("seed", seed, minimum=0)
        self.env_steps = 0
        self._batches = 0

    def __str__(self) -> str:
        # Lightning's version iterates the loaders, which would spend the budget.
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.hparams.items())})"

    # For subclasses

    def _start_run(self) -> None:
        """Forget any earlier run, and get ready for a new one."""
        raise NotImplementedError

    def _batches_left(self) -> int:
        raise NotImplementedError

    def _next_batch(self) -> Transition:
        raise NotImplementedError

    def _scalars(self) -> dict[str, float]:
        """What to log. Every rank calls this at the same update."""
        return {}

    def _close(self) -> None:
        """Let go of envs and processes."""

    def _record_hyperparameters(self, **plain_values: Any) -> None:
        plain_values |= {"total_env_steps": self.total_env_steps, "seed": self.seed}
        lightning_internals.record_hyperparameters(self, plain_values)

    def _rank_seed(self) -> int:
        """This rank's seed from now on: a stream that was not restored must not repeat itself."""
        return derive_seed(self.seed, Stream.RANK, self.trainer.global_rank, self.env_steps)

    # Lightning's hooks

    @property
    def trainer(self) -> Trainer:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer) -> None:
        # Lightning warns of an unset `max_epochs` after attaching the data and before any hook.
        if trainer is not None and trainer.state.fn == TrainerFn.FITTING:
            trainer.fit_loop.max_epochs = 1
        self._trainer = trainer

    def setup(self, stage: str) -> None:
        # Lightning trips this deprecation in PyTorch whenever it looks at a loader.
        warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")
        self.seed = self.trainer.strategy.broadcast(self.seed)
        for logger in self.trainer.loggers:
            vars(logger).pop("log_metrics", None)
            logger.log_metrics = _AgainstEnvSteps(logger.log_metrics, self)  # type: ignore[method-assign]
        if stage == "fit":
            self.env_steps = self._batches = 0
            self._start_run()
            if (ranks := self.trainer.world_size) > 1:
                totals = ", ".join(
                    f"{name} {self.hparams[name] * ranks:,}"
                    for name in ("num_envs", "batch_size", "buffer_size")
                    if self.hparams.get(name)
                )
                budget = f"They share the budget of {self.total_env_steps:,} env steps."
                announce(self.trainer, f"Totals over {ranks} ranks: {totals}. {budget}")

    def train_dataloader(self) -> Any:
        if self.trainer.current_epoch > 0:
            raise ConfigurationError(
                "This Trainer has finished a fit, and would make no update. Use a new Trainer; to "
                "extend a run, pass it the run's ckpt_path and a larger budget."
            )
        return _TrainingBatches(self)

    def teardown(self, stage: str) -> None:
        for logger in self.trainer.loggers:
            vars(logger).pop("log_metrics", None)
        self._close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")

    def state_dict(self) -> dict[str, Any]:
        """The clocks, which are equal on all ranks. Replay and envs are in `rank_state`."""
        return {"env_steps": self.env_steps, "batches": self._batches, "settings": {**self.hparams}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.env_steps, self._batches = state_dict["env_steps"], state_dict["batches"]
        if self._is_resuming():
            self._compare_settings(state_dict["settings"])
            checkpoint = lightning_internals.checkpoint_being_loaded(self.trainer)
            lightning_internals.reopen_epoch(checkpoint, self._batches)

    def _is_resuming(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == TrainerFn.FITTING

    def _compare_settings(self, saved: Mapping[str, Any]) -> None:
        if not self._seed_is_chosen:
            self.seed = self.hparams["seed"] = saved["seed"]
        for name, value in self.hparams.items():
            if value == saved.get(name, value):
                continue
            change = f"data.{name} is {value!r}, but the saved run has {saved[name]!r}."
            if name in (*self._fixed_on_resume, "seed"):
                raise CheckpointError(f"{change} Set it back, or start a new run.")
            follows = " Schedules tied to it are recomputed." if name == "total_env_steps" else ""
            announce(self.trainer, f"{change} The new value holds from here.{follows}")
        if self.total_env_steps < min(self.env_steps, saved["total_env_steps"]):
            raise CheckpointError(
                f"data.total_env_steps is {self.total_env_steps:,}, but the saved run has already "
                f"taken {self.env_steps:,}. Raise it."
            )

    # What `RunCheckpoints` keeps in side files

    def rank_state(self) -> dict[str, Any]:
        """All that this rank needs, beyond `state_dict`, to go on exactly."""
        raise NotImplementedError

    def load_rank_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Go on from the `rank_state` of every saved rank. Call it after `load_state_dict`."""
        raise NotImplementedError


class _TrainingBatches:
    """Has a length, or Lightning would fetch a batch early and skip one on resuming."""

    def __init__(self, data: StreamDataModule) -> None:
        self._data = data

    def __len__(self) -> int:
        return self._data._batches + self._data._batches_left()

    def __iter__(self) -> Iterator[Transition]:
        data, trainer = self._data, self._data.trainer
        then, env_steps_then = time.perf_counter(), data.env_steps
        for batches_after_this in reversed(range(data._batches_left())):
            batch = data._next_batch()
            data._batches += 1
            if batches_after_this == 0:
                trainer.should_stop = True  # Has the final weights validated and logged.
            if is_logging_update(trainer):
                now, scalars = time.perf_counter(), data._scalars()
                if data.env_steps > env_steps_then:
                    speed = (data.env_steps - env_steps_then) / (now - then)
                    scalars["train/env_steps_per_second"] = speed
                    then, env_steps_then = now, data.env_steps
                log_scalars(trainer, {**scalars, "train/updates": trainer.global_step + 1})
                trainer.progress_bar_metrics["env_steps"] = data.env_steps
            yield batch

    # Tells Lightning that resuming within the epoch is safe; the datamodule holds the state.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class OneBatch:
    """An evaluation loader whose only batch is made when it is asked for."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        yield self._make()


class _AgainstEnvSteps:
    """A logger's `log_metrics` with env steps on the x-axis, whoever calls it."""

    def __init__(self, log_metrics: Callable[..., None], data: StreamDataModule) -> None:
        self._log_metrics, self._data = log_metrics, data

    def __call__(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        scalars = {name: value for name, value in metrics.items() if name != "epoch"}
        self._log_metrics(scalars, self._data.env_steps)
