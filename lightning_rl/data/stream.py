"""What the datamodules share: a run is a stream of batches, measured in env steps."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import index
from typing import Any, Protocol, get_args

import torch
from lightning.pytorch import LightningDataModule, Trainer

from lightning_rl._lightning import log_axis, pitfalls, ranks
from lightning_rl._lightning.internals import is_fitting, record_hyperparameters
from lightning_rl._lightning.limits import Limits
from lightning_rl._lightning.metrics import announce, is_logging_update, log_scalars
from lightning_rl._utils import seams
from lightning_rl._utils.seeds import Stream, derive_seed, seed_global_generators
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints import specs, storing
from lightning_rl.checkpoints.supervision import Supervisor
from lightning_rl.data.counts import Counts, say_totals, warn_of_lost_updates
from lightning_rl.errors import CheckpointError, ConfigurationError, require_choice, require_count
from lightning_rl.spaces import Description

_SECONDS_TO_CLOSE = 2


class TakesSpaces(Protocol):
    """A module that wants to know how observations and actions are encoded."""

    def set_spaces(self, description: Description) -> None: ...


class Discounts(Protocol):
    gamma: float


class StreamDataModule(LightningDataModule):
    """Yields training batches until a budget of env steps is spent, and then stops the trainer."""

    clock_unit = "env_steps"
    """What `env_steps` counts. The budget's argument is `total_` and this."""
    _fixed_on_resume: Sequence[str] = ()
    """The hyperparameters on which the saved state depends."""

    def __init__(
        self, total_env_steps: int, seed: int | None, counts: Counts | None = None
    ) -> None:
        super().__init__()
        self.counts = require_choice("counts", counts or "per_rank", get_args(Counts))
        self._counts_are_chosen = counts is not None
        self.total_env_steps = require_size("total_env_steps", total_env_steps)
        self._seed_is_chosen = seed is not None
        self.seed = torch.initial_seed() if seed is None else require_count("seed", seed, minimum=0)
        self.env_steps = 0
        self._batches = 0
        self._teamwork: ranks.Teamwork | None = None
        self.supervisor = Supervisor()
        """`RunCheckpoints` puts its own here for the length of a fit."""

    def __str__(self) -> str:
        # Lightning's version iterates the loaders, which would spend the budget.
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.hparams.items())})"

    # For subclasses

    def _start_run(self) -> None:
        """Forget any earlier run, and get ready for a new one."""
        raise NotImplementedError

    def _restart_streams(self, saved: Mapping[str, Any]) -> None:
        """Go on from the saved clocks alone. `load_rank_states` may follow with all the rest."""
        raise NotImplementedError

    def _batches_left(self) -> int:
        raise NotImplementedError

    def _next_batch(self) -> Any:
        raise NotImplementedError

    def _evaluation_batch(self) -> Any:
        raise NotImplementedError

    def _counts_on_a_rank(self) -> dict[str, int]:
        raise NotImplementedError

    def _batches_in_a_run(self, world_size: int) -> int:
        """With counts that are per rank."""
        raise NotImplementedError

    def _scalars(self) -> dict[str, float]:
        """What to log. Every rank calls this at the same update."""
        return {}

    def _close(self) -> None:
        """Let go of envs and processes."""

    def _record_hyperparameters(self, **plain_values: Any) -> None:
        plain_values |= {self.budget_name: self.total_env_steps, "seed": self.seed}
        record_hyperparameters(self, **plain_values, counts=self.counts)

    @property
    def budget_name(self) -> str:
        return f"total_{self.clock_unit}"

    @property
    def _sharing_ranks(self) -> int:
        return self.trainer.world_size if self.counts == "total" else 1

    def _meet_module(self, spaces: Description) -> float:
        """Tell the module the spaces, and return its γ."""
        module = self.trainer.lightning_module
        if seams.fits(module, TakesSpaces):
            module.set_spaces(spaces)
        return seams.require(module, Discounts, type(self).__name__).gamma

    def rank_seed(self, env_steps: int | None = None) -> int:
        """This rank's seed from now on: a stream that was not restored must not repeat itself."""
        moment = self.env_steps if env_steps is None else env_steps
        return derive_seed(self.seed, Stream.RANK, self.trainer.global_rank, moment)

    # For `RunCheckpoints`

    @property
    def budget_is_spent(self) -> bool:
        return self._batches_left() == 0

    def users_parts(self) -> dict[str, object]:
        return {}

    def place_loop(self, *, in_validation: bool) -> None:
        batches = self._batches + self._batches_left()
        self._limits.resume_after(self._batches, batches, in_validation=in_validation)

    # Lightning's hooks

    @property
    def trainer(self) -> Trainer:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer) -> None:
        if is_fitting(trainer):
            self._limits = Limits(trainer)
        self._trainer = trainer

    def setup(self, stage: str) -> None:
        # Lightning trips this deprecation in PyTorch whenever it looks at a loader.
        warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")
        pitfalls.require_sound_settings(self.trainer)
        self.seed = self.trainer.strategy.broadcast(self.seed)
        log_axis.log_against_env_steps(self.trainer)
        if stage == "fit":
            pitfalls.warn_of_stale_scores(self.trainer)
            self.env_steps = self._batches = 0
            self._start_run()
            self._limits.fit_to(self._batches_left())
            self._part_global_chance()
            self._has_told_counts = False
            if self.trainer.world_size > 1 and self._teamwork is None:
                self._teamwork = ranks.Teamwork(self.trainer)

    def _part_global_chance(self) -> None:
        """DDP seeds all ranks alike, and an env or a dropout layer may draw from those seeds."""
        if self.trainer.global_rank:
            seed_global_generators(seed := derive_seed(self.rank_seed(), Stream.GLOBAL))
            torch.cuda.manual_seed(seed)

    def train_dataloader(self) -> Any:
        if self.trainer.current_epoch > 0 and self._batches == 0:
            raise ConfigurationError(
                "This Trainer has finished a fit, and would make no update. Use a new Trainer; to "
                "extend a run, pass it the run's ckpt_path and a larger budget."
            )
        loader = Loader(self._training_batches, self._batches + self._batches_left())
        self._limits.fit_to(len(loader))
        self._limits.warn_if_out_of_reach(len(loader))
        if self.trainer.world_size > 1 and not self._has_told_counts:
            ranks.stop_needless_broadcasts(self.trainer)
            self._tell_counts()
        return loader

    def _tell_counts(self) -> None:
        trainer, self._has_told_counts = self.trainer, True
        say_totals(trainer, self.hparams, self._counts_on_a_rank(), self.clock_unit)
        if not self._counts_are_chosen and self.counts == "per_rank":
            warn_of_lost_updates(trainer, *map(self._batches_in_a_run, (trainer.world_size, 1)))

    def _training_batches(self) -> Iterator[Any]:
        trainer, then, env_steps_then = self.trainer, time.perf_counter(), self.env_steps
        for batches_after_this in reversed(range(self._batches_left())):
            self.supervisor.between_updates()
            batch = self._next_batch()
            self._batches += 1
            if batches_after_this == 0:
                self._limits.stop_after_this_batch()
            if is_logging_update(trainer):
                now, scalars = time.perf_counter(), self._scalars()
                if self.env_steps > env_steps_then:
                    speed = (self.env_steps - env_steps_then) / (now - then)
                    scalars[f"train/{self.clock_unit}_per_second"] = speed
                    then, env_steps_then = now, self.env_steps
                log_scalars(trainer, {**scalars, "train/updates": trainer.global_step + 1})
                trainer.progress_bar_metrics["env_steps"] = self.env_steps
            yield batch

    def val_dataloader(self) -> Any:
        return Loader(self._evaluation_batches, 1)

    def _evaluation_batches(self) -> Iterator[Any]:
        if is_fitting(self.trainer):
            ranks.take_the_saved_buffers(self.trainer)
        yield self.supervisor.attempt(self._evaluation_batch)

    test_dataloader = val_dataloader

    def teardown(self, stage: str) -> None:
        log_axis.restore_loggers(self.trainer)
        if is_fitting(self.trainer):
            self._limits.restore()
        if self._teamwork is not None:
            self._teamwork.end()
            self._teamwork = None
        supervisor, self.supervisor = self.supervisor, Supervisor()
        if supervisor.has_cut_work_short:  # An env that hung in a step may hang again.
            (closing := threading.Thread(target=self._close, daemon=True)).start()
            closing.join(_SECONDS_TO_CLOSE)
        else:
            self._close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")

    def state_dict(self) -> dict[str, Any]:
        """The clocks, which are equal on all ranks. Replay and envs are in `rank_state`."""
        return {"env_steps": self.env_steps, "batches": self._batches, "settings": {**self.hparams}}

    @storing.reading_entries()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.env_steps, self._batches = (index(state_dict[k]) for k in ("env_steps", "batches"))
        if is_fitting(self.trainer):
            self._keep_counts(state_dict["settings"].get("counts", "per_rank"))
            self._compare_settings(state_dict["settings"])
            self._part_global_chance()
            self._restart_streams(state_dict)
            self.place_loop(in_validation=False)

    def _keep_counts(self, saved: str) -> None:
        """A shipped config may have gained the option since the run was saved."""
        if saved == self.counts:
            return
        self.counts = self.hparams["counts"] = require_choice("counts", saved, get_args(Counts))
        if self.trainer.world_size > 1:
            announce(self.trainer, f"data.counts stays {saved!r}, as in the saved run.")
            spent, self.env_steps = self.env_steps, 0
            self._start_run()
            self.env_steps = spent

    def _compare_settings(self, saved: Mapping[str, Any]) -> None:
        if not self._seed_is_chosen:
            self.seed = self.hparams["seed"] = saved["seed"]
        if self.total_env_steps < min(self.env_steps, saved[self.budget_name]):
            raise CheckpointError(
                f"data.{self.budget_name} is {self.total_env_steps:,}, but the saved run has "
                f"already taken {self.env_steps:,}. Raise it."
            )
        for name, value in self.hparams.items():
            if specs.alike(value, saved.get(name, value)):
                continue
            change = f"data.{name} is {value!r}, but the saved run has {saved[name]!r}."
            if name in (*self._fixed_on_resume, "seed"):
                raise CheckpointError(f"{change} Set it back, or start a new run.")
            follows = " Schedules tied to it are recomputed." if name == self.budget_name else ""
            announce(self.trainer, f"{change} The new value holds from here.{follows}")


class Loader:
    """Makes batches as they are asked for.

    It has a length, or Lightning would fetch a batch early and skip one on resuming.
    """

    def __init__(self, batches: Callable[[], Iterator[Any]], length: int) -> None:
        self._batches, self._length = batches, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    # Tells Lightning that resuming within the epoch is safe; the datamodule holds the state.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
