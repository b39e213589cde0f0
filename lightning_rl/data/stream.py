"""What the datamodules share: a run is a stream of batches, measured in env steps."""

import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import index
from textwrap import fill
from typing import Any, Literal, Protocol, get_args

import torch
from lightning.pytorch import LightningDataModule, Trainer

from lightning_rl._lightning import defaults, launchers, metrics, ranks
from lightning_rl._lightning.internals import is_fitting, record_hyperparameters
from lightning_rl._lightning.limits import Limits
from lightning_rl._lightning.metrics import announce, is_logging_update, log_scalars
from lightning_rl._utils import protocols
from lightning_rl._utils.seeds import Stream, derive_seed, seed_device, seed_global_generators
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints import specs, storing, upgrade
from lightning_rl.checkpoints.supervision import Supervisor
from lightning_rl.errors import CheckpointError, ConfigurationError, require_choice, require_count
from lightning_rl.modules.base import ValueModule
from lightning_rl.spaces import Description

Counts = Literal["total", "per_rank"]
_SECONDS_TO_CLOSE = 2


class Discounts(Protocol):
    gamma: float


class StreamDataModule(LightningDataModule):
    """Yields training batches until a budget of env steps is spent, and then stops the trainer."""

    kind: str
    """Chooses the module's recipe."""
    clock_unit = "env_steps"
    """What `env_steps` counts. The budget's argument is `total_` and this."""
    _fixed_on_resume: Sequence[str] = ()
    """The hyperparameters on which the saved state depends."""

    _derived: Collection[str] = ()
    """The hyperparameters that the user left open. A resume takes them from the saved run."""

    def __init__(self, total_env_steps: int, seed: int | None, counts: Counts = "total") -> None:
        super().__init__()
        self.counts = require_choice("counts", counts, get_args(Counts))
        self.total_env_steps = require_size("total_env_steps", total_env_steps)
        self.first_budget = self.total_env_steps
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

    def _take_settings(self) -> None:
        """Follow `hparams`, which a resume has changed."""
        self.total_env_steps, self.counts = self.hparams[self.budget_name], self.hparams["counts"]

    def _scalars(self) -> dict[str, float]:
        """What to log. Every rank calls this at the same update."""
        return {}

    def _close(self) -> None:
        """Let go of envs and processes."""

    def _record_hyperparameters(self, **plain_values: Any) -> None:
        plain_values |= {self.budget_name: self.total_env_steps, "seed": self.seed}
        record_hyperparameters(self, **plain_values | {"counts": self.counts})

    @property
    def budget_name(self) -> str:
        return f"total_{self.clock_unit}"

    @property
    def _sharing_ranks(self) -> int:
        return self.trainer.world_size if self.counts == "total" else 1

    def _meet_module(self, spaces: Description) -> float:
        """Tell the module the spaces, and return its γ."""
        module = self.trainer.lightning_module
        if isinstance(module, ValueModule):
            module.use_recipe(self.kind)
        if set_spaces := getattr(module, "set_spaces", None):
            set_spaces(spaces)
        return protocols.require(module, Discounts, type(self).__name__).gamma

    def rank_seed(self, env_steps: int | None = None) -> int:
        """This rank's seed from now on: a stream that was not restored must not repeat itself."""
        moment = self.env_steps if env_steps is None else env_steps
        return derive_seed(self.seed, Stream.RANK, self.trainer.global_rank, moment)

    # For `RunCheckpoints`

    @property
    def budget_is_spent(self) -> bool:
        return self._batches_left() == 0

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
        defaults.require_sound_settings(self.trainer)
        self.seed = self.trainer.strategy.broadcast(self.seed)
        metrics.log_against_env_steps(self.trainer)
        if stage == "fit":
            launchers.require_all_ranks(self.trainer)
            defaults.require_fresh_scores(self.trainer)
            self._validates_by_default = defaults.validate_now_and_then(self.trainer)
            self.first_budget = self.total_env_steps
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
            seed_device(self.trainer.strategy.root_device, seed)

    def train_dataloader(self) -> Any:
        if self.trainer.current_epoch > 0 and self._batches == 0:
            raise ConfigurationError(
                "This Trainer has finished a fit, and would make no update. Use a new Trainer; to "
                "extend a run, pass it the run's ckpt_path and a larger budget."
            )
        loader = Loader(self._training_batches, self._batches + self._batches_left())
        self._limits.fit_to(len(loader))
        self._limits.warn_if_out_of_reach(len(loader))
        if not self._has_told_counts:
            self._has_told_counts = True
            self._tell_settings()
        return loader

    def _tell_settings(self) -> None:
        trainer, given = self.trainer, self.hparams
        if self._derived:
            chosen = ", ".join(f"{name}={given[name]}" for name in (*self._derived, "seed"))
            announce(trainer, fill(f"{type(self).__name__} has chosen {chosen}.", 100))
        if trainer.world_size > 1:
            ranks.stop_needless_broadcasts(trainer)
            totals = {name: n * trainer.world_size for name, n in self._counts_on_a_rank().items()}
            is_shared = self.counts == "total"
            listed = ", ".join(
                f"{name} {total:,}"
                + (f" (rounded from {given[name]:,})" if is_shared and total != given[name] else "")
                for name, total in totals.items()
            )
            budget = f"{self.total_env_steps:,} {self.clock_unit.replace('_', ' ')}"
            shared = f"They share the budget of {budget}."
            announce(trainer, f"Totals over {trainer.world_size} ranks: {listed}. {shared}")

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
        metrics.restore_loggers(self.trainer)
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
        clocks = {"env_steps": self.env_steps, "batches": self._batches}
        return {**clocks, "first_budget": self.first_budget, "settings": {**self.hparams}}

    @storing.reading_entries()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        upgrade.data_state(state_dict)
        self.env_steps, self._batches = (index(state_dict[k]) for k in ("env_steps", "batches"))
        if is_fitting(self.trainer):
            self.first_budget = state_dict["first_budget"]
            self._adopt(state_dict["settings"])
            self._compare_settings(state_dict["settings"])
            self._part_global_chance()
            self._restart_streams(state_dict)
            self.place_loop(in_validation=False)

    def _adopt(self, saved: Mapping[str, Any]) -> None:
        """What was derived stays as it was, even under a larger budget. So does `counts`."""
        kept = {name: saved[name] for name in (*self._derived, "counts") if name in saved}
        if all(self.hparams[name] == value for name, value in kept.items()):
            return
        if saved["counts"] != self.counts and self.trainer.world_size > 1:
            announce(self.trainer, f"data.counts stays {saved['counts']!r}, as in the saved run.")
        record_hyperparameters(self, **kept)
        self._take_settings()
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
