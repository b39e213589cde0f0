"""The datamodule for a log of past decisions."""

import dataclasses
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from lightning.pytorch import Callback

from lightning_rl._lightning.metrics import announce
from lightning_rl._torchrl.actors import as_policy
from lightning_rl._utils import protocols
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints.loading import load_datamodule
from lightning_rl.data.evaluation.evaluator import Evaluator
from lightning_rl.data.saved import rebuilt_arguments
from lightning_rl.data.stream import StreamDataModule
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.source import EnvSource, Wrapper
from lightning_rl.errors import (
    CheckpointError,
    ConfigurationError,
    require_between,
    require_count,
    warn,
)
from lightning_rl.networks.encoders import convolutions_for
from lightning_rl.networks.folds import Folds
from lightning_rl.offline import seen
from lightning_rl.offline.critic import fit_critic
from lightning_rl.offline.cross_fitting import CrossFitting
from lightning_rl.offline.estimates import UPDATES, Estimate, actions_of, appraise, following
from lightning_rl.offline.findings import Limits, cautious_value, findings
from lightning_rl.offline.judge import Judge
from lightning_rl.offline.report import Report
from lightning_rl.offline.sources import name_of, read_log, require_alike
from lightning_rl.offline.split import Split
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.spaces import Spaces
from lightning_rl.types import Agent, Array, Auto, Episodes, Frame, HeldOut, State

_BATCHES_PER_DRAW = 32
_FEWEST_UPDATES, _MOST_UPDATES = 1000, 6000
_MOST_HELD_OUT_STEPS = 200_000
_HELD_OUT, _FEWEST_EPISODES = 0.2, 10
_CRITICS_FOLDS = 5
_STEPS_IN_A_VALIDATION = 15_000
_SPLIT, _BATCHES = range(2)


class _Roles(NamedTuple):
    steps: Array
    """Those that are learnt from."""
    choosing: Array
    """The episodes that pick `best.ckpt`."""
    untouched: Array
    """The episodes that are left for an estimate."""


class OfflineDataModule(StreamDataModule):
    """Batches of a log's steps. Without an env, held-out episodes validate the policy.

    It takes no env steps, so its clock, and the axis of all that is logged, counts updates.

    Args:
        source: A table or data frame, a Minari dataset's id or folder, or a run's folder.
        table: How to read a table whose columns do not have the usual names.
        total_updates: The budget; 6,000, or with folds from 1,000 up to that, by the log's
            length. A network with folds also stops once it learns no more.
        batch_size: Steps in each update, over all ranks.
        held_out: The share of the episodes that a single network does not learn from, if there is
            no env. Any other share than a fifth also gives up the folds of the default recipe.
        estimate_updates: Updates of the networks by which validations value a single network.
        env: If given, a Gymnasium id or a callable, whose scores then validate and test.
        env_kwargs: Keywords for that env.
        wrappers: Its wrappers, as for `OnlineDataModule`.
        observations: Whether its Dict and Tuple observations stay `structured`, or are made `flat`.
        val_episodes: Episodes played in a validation.
        test_episodes: Episodes played in a test.
        max_eval_episode_steps: Env steps after which such an episode is stopped.
        seed: Seeds the batches and the choice of episodes. By default PyTorch's global seed.
    """

    clock_unit = "updates"
    _fixed_on_resume = ("held_out", "env")

    def __init__(
        self,
        source: str | os.PathLike[str] | Frame,
        *,
        table: TableOptions | None = None,
        total_updates: int | Auto = "auto",
        batch_size: int = 256,
        held_out: float = _HELD_OUT,
        estimate_updates: int = 300,
        env: str | Callable[..., Any] | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[Wrapper] = (),
        observations: Literal["flat", "structured"] = "structured",
        val_episodes: int = 20,
        test_episodes: int = 100,
        max_eval_episode_steps: int = 27_000,
        seed: int | None = None,
    ) -> None:
        self._derived = ("total_updates",) if total_updates == "auto" else ()
        budget = _MOST_UPDATES if total_updates == "auto" else total_updates
        super().__init__(require_size("total_updates", budget, "total_env_steps"), seed, "total")
        table = TableOptions.of(table) if isinstance(table, Mapping) else table or TableOptions()
        self.batch_size = require_size("batch_size", batch_size)
        self.held_out = require_between("held_out", held_out, 0, 1, ends="[)")
        self.estimate_updates = require_count("estimate_updates", estimate_updates)
        reading = {"observations": observations, "action_masks": "any"}
        self._evaluator, like = None, None
        of_env: dict[str, Any] = {"env": None}
        if env is not None:
            envs = EnvSource(env, env_kwargs, wrappers, None, Reading.of(reading))
            counts = val_episodes, test_episodes, max_eval_episode_steps
            self._evaluator, like = Evaluator(envs, False, *counts), envs.layout(1)[0]
            of_env = {"env": envs.name, **envs.settings, **reading, **self._evaluator.counts}
        self.source, self.log = source, read_log(source, table, like)
        self.spaces, self._table, self._is_summarised = self.log.spaces, table, False
        self.observation_shape: Any = self.spaces.network_shape
        self.num_actions: int = self.spaces.require_discrete_actions()
        self._record_hyperparameters(
            source=name_of(source),
            table=dataclasses.asdict(table),
            batch_size=self.batch_size,
            held_out=self.held_out,
            estimate_updates=self.estimate_updates,
            **of_env,
        )

    def estimate(self, model: Any, *, updates: int = UPDATES) -> Estimate:
        """What the greedy policy of `model` is worth, by episodes that had no part in making it."""
        is_alike = model.spaces and model.spaces.description == self.spaces.description
        like = model.spaces or Spaces.of_floats(model.observation_shape, model.num_actions)
        log = self.log if is_alike or not model.spaces else read_log(self.source, self._table, like)
        require_alike(log, like, self.source)
        return appraise(log, model, self.seed, require_count("updates", updates)).estimate(log)

    # Setting up

    @property
    def kind(self) -> str:  # type: ignore[override]
        shape = self.observation_shape
        has_pictures = any(
            map(convolutions_for, shape.values() if isinstance(shape, dict) else [shape])
        )
        suits_folds = self.held_out == _HELD_OUT and self.log.episodes >= _FEWEST_EPISODES
        return "log" if suits_folds and not has_pictures else "log_without_folds"

    def supplied_callbacks(self) -> dict[type, Callback]:
        """For a `DQN` to add to the Trainer."""
        return {CrossFitting: CrossFitting(), Report: Report()}

    def setup(self, stage: str) -> None:
        self._meet_module(self.spaces.description)
        if self._derived:
            fewer = int(
                np.clip(round(10 * len(self.log) ** 0.5, -2), _FEWEST_UPDATES, _MOST_UPDATES)
            )
            self.total_env_steps = fewer if self._folds else _MOST_UPDATES
            self._record_hyperparameters()
        super().setup(stage)
        self._start_run()
        if not self._is_summarised and self.trainer.is_global_zero:
            announce(self.trainer, self.log.summary(name_of(self.source)))
            for warning in self.log.warnings:
                warn(warning)
        self._is_summarised = True

    def _start_run(self) -> None:
        self._drawn: deque[Any] = deque()
        for name in ("split", "_roles", "_critic"):  # They wait for a checkpoint to be loaded.
            vars(self).pop(name, None)

    @property
    def _folds(self) -> Folds | None:
        network = getattr(self.trainer.lightning_module, "network", None)
        return network if isinstance(network, Folds) else None

    def _rng(self, *place: int) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, Stream.SAMPLES, *place))

    @property
    def _record(self) -> State | None:
        return getattr(self.trainer.lightning_module, "seen_episodes", None)

    @cached_property
    def split(self) -> Split:
        """For a network with folds. An episode that it has met before stays in its fold."""
        network = self._folds
        assert network is not None
        if self.held_out != _HELD_OUT:
            raise ConfigurationError(
                "With model.folds each fold is held out in turn. Leave data.held_out as it is, or "
                "set model.folds to 0."
            )
        known = seen.folds_in(self._record, self.log)
        return Split.drawn(self.log, network.count, self._rng(_SPLIT), known)

    @cached_property
    def _roles(self) -> "_Roles":
        """For a single network."""
        log = self.log
        share = min(self.held_out, _MOST_HELD_OUT_STEPS / len(log))
        count = max(2, round(share * log.episodes)) if share and not self._evaluator else 0
        if count >= log.episodes:
            raise ConfigurationError(
                f"The log has {log.episodes} episode(s), too few to hold some out. Split a long "
                "record into more episodes, or set data.held_out to 0 and use last.ckpt."
            )
        cuts = [max(min(count, 2), count // 2), count]
        choosing, untouched, learnt = np.split(self._rng(_SPLIT).permutation(log.episodes), cuts)
        return _Roles(log.steps_of(np.sort(learnt)), choosing, untouched)

    def train_dataloader(self) -> Any:
        if self._folds:
            folds = self.split.folds
        else:
            folds = np.full(self.log.episodes, seen.USED)
            folds[self._roles.untouched] = 0
            if self._record and "episodes" in self._record:
                folds[seen.surely_used(self._record, seen.folds_in(self._record, self.log))] = (
                    seen.USED
                )
        module: Any = self.trainer.lightning_module
        module.seen_episodes = seen.record_of(self.log, folds, self._record)
        return super().train_dataloader()

    def _close(self) -> None:
        if self._evaluator is not None:
            self._evaluator.close()

    # Training

    @property
    def _share(self) -> int:
        folds = self._folds.count if self._folds else 1
        return folds * -(-self.batch_size // (folds * self.trainer.world_size))

    def _counts_on_a_rank(self) -> dict[str, int]:
        return {"batch_size": self._share}

    def _batches_left(self) -> int:
        return max(0, self.total_env_steps - self.env_steps)

    def _next_batch(self) -> Any:
        """Each draw has a seed of its own, so that a resume needs nothing but the clock."""
        if not self._drawn:
            is_large = self._share * self.spaces.observation_bytes > 100_000
            batches = 1 if is_large else _BATCHES_PER_DRAW
            draw, used = divmod(self.env_steps, batches)
            rng = self._rng(_BATCHES, self.trainer.global_rank, draw)
            if self._folds:
                steps = self.split.draw(rng, batches, self._share)
            else:
                steps = rng.choice(self._roles.steps, batches * self._share)
            batch: Any = self.log.batch(steps)
            parts = [[None] * batches if c is None else c.split(self._share) for c in batch]
            self._drawn.extend(list(map(batch._make, zip(*parts, strict=True)))[used:])
        self.env_steps += 1
        return self._drawn.popleft()

    # Evaluating

    def val_dataloader(self) -> Any:
        return super().val_dataloader() if self._evaluator or self.held_out else []

    test_dataloader = val_dataloader

    def evaluation_extras(self, score: float, episodes: float) -> dict[str, float]:
        assert self._evaluator is not None
        return self._evaluator.extras(self.trainer, score, episodes)

    def _evaluation_batch(self) -> Episodes | HeldOut:
        module = protocols.require(self.trainer.lightning_module, Agent, "OfflineDataModule")
        greedy = as_policy(module.greedy_policy, self.spaces, explores=False)
        if self._evaluator is not None:
            return self._evaluator.play(self.trainer, greedy, self.seed)
        if network := self._folds:
            own = [Judge.own_choice]
            (found,) = findings(
                self.split, network, module.gamma, own, most_steps=_STEPS_IN_A_VALIDATION
            )
            return HeldOut(found.value.mean, found.value.margin, found.risk)
        log, choosing = self.log, self._roles.choosing
        policy = following(actions_of(greedy, log))
        among = np.isin(np.arange(log.episodes), choosing)
        (found,) = findings(*self._critic, module.gamma, [policy], among=among)
        value = cautious_value(found, Limits.of(log, module.gamma))
        return HeldOut(value, found.value.margin, found.risk)

    @cached_property
    def _critic(self) -> tuple[Split, Folds]:
        known = np.full(self.log.episodes, seen.USED)  # The untouched episodes stay so.
        order = self._rng(_SPLIT).permutation(len(known))
        order = order[~np.isin(order, self._roles.untouched)]
        known[order] = np.arange(len(order)) % (count := min(len(order), _CRITICS_FOLDS))
        split, gamma = Split(self.log, known, count), self.trainer.lightning_module.gamma
        return split, fit_critic(split, gamma, self.seed, self.estimate_updates)  # type: ignore[arg-type]

    # Resuming

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """One with the saved run's data and counts. Keywords replace saved arguments."""
        return load_datamodule(cls, rebuilt_arguments, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "fingerprint": self.log.fingerprint}

    def _compare_settings(self, saved: Mapping[str, Any]) -> None:
        """What matters of the file's name and reading shows in the fingerprint."""
        super()._compare_settings({k: v for k, v in saved.items() if k not in ("source", "table")})

    def _restart_streams(self, saved: Mapping[str, Any]) -> None:
        if saved["fingerprint"] != self.log.fingerprint:
            raise CheckpointError(
                f"{name_of(self.source)} does not hold the steps that the saved run learnt from. "
                "Put those back, or start a new run from the saved weights with --initial_weights."
            )
        self._start_run()
