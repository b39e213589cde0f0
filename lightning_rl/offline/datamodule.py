"""The datamodule for a log of past decisions."""

import dataclasses
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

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
from lightning_rl.offline.estimates import UPDATES, Estimate, estimate_on
from lightning_rl.offline.judge import Judge
from lightning_rl.offline.sources import read_log, require_alike
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.spaces import Spaces
from lightning_rl.types import Agent, Episodes, HeldOut

_BATCHES_PER_DRAW = 32
_MOST_HELD_OUT_STEPS = 200_000
_SPLIT, _BATCHES = range(2)


class OfflineDataModule(StreamDataModule):
    """Batches of a log's steps. Without an env, held-out episodes validate the policy.

    It takes no env steps, so its clock, and the axis of all that is logged, counts updates.

    Args:
        source: A CSV or Parquet file, a Minari dataset's id or folder, or the folder of a run.
        table: How to read a table whose columns do not have the usual names.
        total_updates: The budget.
        batch_size: Steps in each update, over all ranks.
        held_out: The share of the episodes that only a validation sees, if there is no env.
        estimate_updates: Updates of the network that values the policy in each validation.
        env: If given, a Gymnasium id or a callable, whose scores then validate and test.
        env_kwargs: Keywords for that env.
        wrappers: Its wrappers, as for `OnlineDataModule`.
        observations: Whether its Dict and Tuple observations stay `structured`, or are made `flat`.
        val_episodes: Episodes played in a validation.
        test_episodes: Episodes played in a test.
        max_eval_episode_steps: Env steps after which such an episode is stopped.
        seed: Seeds the batches and the choice of episodes. By default PyTorch's global seed.
    """

    kind = "log"
    clock_unit = "updates"
    _fixed_on_resume = ("held_out", "env")

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        table: TableOptions | None = None,
        total_updates: int = 6_000,
        batch_size: int = 256,
        held_out: float = 0.2,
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
        super().__init__(
            require_size("total_updates", total_updates, "total_env_steps"), seed, "total"
        )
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
            source=os.fspath(source),
            table=dataclasses.asdict(table),
            batch_size=self.batch_size,
            held_out=self.held_out,
            estimate_updates=self.estimate_updates,
            **of_env,
        )

    def estimate(self, model: Any, *, updates: int = UPDATES) -> Estimate:
        """What the greedy policy of `model` is worth, judged on the whole log."""
        is_alike = model.spaces and model.spaces.description == self.spaces.description
        like = model.spaces or Spaces.of_floats(model.observation_shape, model.num_actions)
        log = self.log if is_alike or not model.spaces else read_log(self.source, self._table, like)
        require_alike(log, like, self.source)
        return estimate_on(log, model, self.seed, require_count("updates", updates))

    # Setting up

    def setup(self, stage: str) -> None:
        self.log.storage.gamma = self._meet_module(self.spaces.description)
        super().setup(stage)
        if stage != "fit":
            self._split()
        if not self._is_summarised and self.trainer.is_global_zero:
            announce(self.trainer, self.log.summary(self.source))
            for warning in self.log.warnings:
                warn(warning)
        self._is_summarised = True

    def _split(self) -> None:
        log, rng = self.log, np.random.default_rng(derive_seed(self.seed, Stream.SAMPLES, _SPLIT))
        share = min(self.held_out, _MOST_HELD_OUT_STEPS / len(log))
        count = max(2, round(share * log.episodes)) if share and not self._evaluator else 0
        if count >= log.episodes:
            raise ConfigurationError(
                f"The log has {log.episodes} episode(s), too few to hold some out. Split a long "
                "record into more episodes, or set data.held_out to 0 and use last.ckpt."
            )
        held, kept = map(np.sort, np.split(rng.permutation(log.episodes), [count]))
        self.training_steps = log.steps_of(kept)
        self._judge = None
        if count:
            self._judge = Judge(log, held, log.storage.gamma, self.seed, self.estimate_updates)

    def _start_run(self) -> None:
        self._split()
        self._drawn: deque[Any] = deque()

    def _close(self) -> None:
        if self._evaluator is not None:
            self._evaluator.close()

    # Training

    @property
    def _share(self) -> int:
        return -(-self.batch_size // self.trainer.world_size)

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
            place = _BATCHES, self.trainer.global_rank, draw
            rng = np.random.default_rng(derive_seed(self.seed, Stream.SAMPLES, *place))
            batch: Any = self.log.batch(rng.choice(self.training_steps, batches * self._share))
            parts = [[None] * batches if c is None else c.split(self._share) for c in batch]
            self._drawn.extend(list(map(batch._make, zip(*parts, strict=True)))[used:])
        self.env_steps += 1
        return self._drawn.popleft()

    # Evaluating

    def val_dataloader(self) -> Any:
        return super().val_dataloader() if self._evaluator or self._judge else []

    test_dataloader = val_dataloader

    def evaluation_extras(self, score: float, episodes: float) -> dict[str, float]:
        assert self._evaluator is not None
        return self._evaluator.extras(self.trainer, score, episodes)

    def _evaluation_batch(self) -> Episodes | HeldOut:
        module = protocols.require(self.trainer.lightning_module, Agent, "OfflineDataModule")
        greedy = as_policy(module.greedy_policy, self.spaces, explores=False)
        if self._evaluator is not None:
            return self._evaluator.play(self.trainer, greedy, self.seed)
        assert self._judge is not None
        found = self._judge(greedy)
        return HeldOut(self._judge.cautious_value(found), found.margin, found.risk)

    # Resuming

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """One with the saved run's data and counts. Keywords replace saved arguments."""
        return load_datamodule(cls, rebuilt_arguments, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "fingerprint": self.log.fingerprint}

    def _restart_streams(self, saved: Mapping[str, Any]) -> None:
        if saved["fingerprint"] != self.log.fingerprint:
            raise CheckpointError(
                f"{self.source} no longer holds the steps that the saved run learnt from. Put "
                "those back, or start a new run from the saved weights with --initial_weights."
            )
        self._start_run()
