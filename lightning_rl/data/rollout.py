"""The datamodule that learns from its latest steps alone."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from lightning_rl._utils import seams
from lightning_rl._utils.memory import RAM
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.data.acting import ActingDataModule
from lightning_rl.data.collecting import Collecting
from lightning_rl.data.counts import Counts
from lightning_rl.data.evaluation.evaluator import Evaluator
from lightning_rl.data.experience import Experience, Policies
from lightning_rl.data.latest_rollout import LatestRollout, LearnsFromRollouts
from lightning_rl.data.pace import Pace
from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.source import EnvSource, Wrapper
from lightning_rl.types import Agent

# Each step's two observations, in pieces and joined, and the rollout before.
_COPIES_OF_AN_OBSERVATION = 5


class RolloutDataModule(ActingDataModule):
    """Steps many envs for a short rollout, and yields it in mini-batches for a few epochs.

    Args:
        env: A Gymnasium id, `module:id`, or a class or function (or its dotted path) that returns
            a new Gymnasium or TorchRL env.
        total_env_steps: The budget in env steps, over all envs and ranks.
        num_envs: Envs stepped side by side.
        rollout_steps: Steps of each env in a rollout. With memory, a gradient reaches back so far.
        minibatches: Updates in each epoch. With memory they share out the envs, else the steps.
        epochs: Passes over each rollout.
        seed: Seeds the envs, exploration and shuffling. By default PyTorch's global seed.
        env_kwargs: Keyword arguments for the env.
        wrappers: Applied to each env, innermost first: callables, dotted paths, or
            `{class_path, init_args}`.
        atari: The preprocessing of an Atari id.
        clip_rewards: Whether the learner sees each reward clipped to [-1, 1]; scores never are.
            By default only for an Atari id.
        val_episodes: Episodes in each validation, over all ranks.
        test_episodes: Episodes in a test, over all ranks.
        max_eval_episode_steps: Env steps after which an evaluation episode is stopped.
        observations: `structured` keeps each leaf of a Dict or Tuple, and `flat` joins them.
        action_masks: `any` obeys a mask in `info`, in a Dict observation or from the env's
            `action_masks()`. `info` obeys only the first.
        info_keys: Numbers to log from the `info` of each episode's last step.
        env_workers: Processes that share the envs. By default they run in the training process.
        counts: With `total` the ranks share `num_envs`, and with `per_rank` each has so many.
        native_vector: Whether to train on the vector version that the env's id has registered.
        eval_epsilon: How often a validation or a test acts at random.
    """

    _fixed_on_resume = (
        *("env", "env_kwargs", "wrappers", "atari", "clip_rewards", "num_envs"),
        *("rollout_steps", "minibatches", "epochs", "observations", "action_masks"),
        "native_vector",
    )

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        total_env_steps: int,
        num_envs: int = 32,
        rollout_steps: int = 32,
        minibatches: int = 4,
        epochs: int = 4,
        seed: int | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[Wrapper] = (),
        atari: AtariOptions | None = None,
        clip_rewards: bool | None = None,
        val_episodes: int = 10,
        test_episodes: int = 20,
        max_eval_episode_steps: int = 27_000,
        observations: Literal["flat", "structured"] = "structured",
        action_masks: Literal["info", "any"] = "any",
        info_keys: Sequence[str] = (),
        env_workers: int = 0,
        counts: Counts = "total",
        native_vector: bool = False,
        eval_epsilon: float = 0.0,
    ) -> None:
        super().__init__(total_env_steps, seed, counts, num_envs)
        self.rollout_steps = require_size("rollout_steps", rollout_steps, "total_env_steps")
        self.minibatches = require_size("minibatches", minibatches, "updates_per_collect")
        self.epochs = require_size("epochs", epochs, "updates_per_collect")
        self.updates_per_collect = require_size(
            "minibatches × epochs", self.minibatches * self.epochs, "updates_per_collect"
        )
        read = {"observations": observations, "action_masks": action_masks}
        reading = Reading.of({**read, "info_keys": info_keys})
        source = EnvSource(env, env_kwargs, wrappers, atari, reading)
        self._use_envs(source, env_workers, False, clip_rewards)
        if native_vector:
            source.use_native_vector()
        self.spaces.require_discrete_actions()
        episodes = val_episodes, test_episodes, max_eval_episode_steps
        self._evaluator = Evaluator(source, self.clip_rewards, *episodes, epsilon=eval_epsilon)
        names = ("num_envs", "rollout_steps", "minibatches", "epochs", "clip_rewards")
        self._record_hyperparameters(
            env=source.name,
            **{name: getattr(self, name) for name in names},
            **source.settings,
            **read,
            info_keys=list(reading.info_keys),
            native_vector=bool(native_vector),
            eval_epsilon=self._evaluator.epsilon,
        )

    def _choose_policies(self) -> Policies:
        policy = seams.require(self.trainer.lightning_module, Agent, "Acting").behaviour_policy
        return Policies(policy, policy)

    def _start_run(self) -> None:
        mend = "Use a PQN, or for a DQN an OnlineDataModule."
        module = seams.require(
            self.trainer.lightning_module, LearnsFromRollouts, "RolloutDataModule", mend
        )
        ranks = self._sharing_ranks
        recipe = Collecting(self._env, self.spaces, self.num_envs).shared_among(ranks)
        self._require_room(recipe.num_envs)
        rows, updates = self.rollout_steps, self.updates_per_collect
        pace = Pace(recipe.num_envs, rows * recipe.num_envs * ranks, updates, ranks)
        rng = np.random.default_rng(derive_seed(self.rank_seed(), Stream.REPLAY))
        feed = LatestRollout(module, self.minibatches, self.clip_rewards, rng, updates)
        self._run = Experience(self, recipe, pace, self._policies, feed)

    def _require_room(self, num_envs: int) -> None:
        steps = min(self.rollout_steps * num_envs * self.trainer.num_devices, self.total_env_steps)
        needed = steps * self.spaces.observation_bytes * _COPIES_OF_AN_OBSERVATION
        setting = f"num_envs={self.num_envs}, rollout_steps={self.rollout_steps}"
        RAM.require_room(needed, "A rollout", setting, "Lower either.")

    def _counts_on_a_rank(self) -> dict[str, int]:
        return {"num_envs": self._experience.recipe.num_envs}
