"""The datamodule that learns by acting."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, cast

from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import Sampler

from lightning_rl._lightning.metrics import announce
from lightning_rl._torchrl.actors import as_policy
from lightning_rl._torchrl.parts import TorchRLParts
from lightning_rl._utils import seams
from lightning_rl._utils.files import local_folder
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints.specs import plain_or_named
from lightning_rl.data.acting import ActingDataModule
from lightning_rl.data.counts import Counts
from lightning_rl.data.evaluation.evaluator import Evaluator
from lightning_rl.data.evaluation.policy_values import horizon
from lightning_rl.data.experience import Experience, Policies
from lightning_rl.data.pace import Pace
from lightning_rl.data.recipe import Recipe
from lightning_rl.data.replay.batches import Replay
from lightning_rl.data.replay_feed import ReplayFeed
from lightning_rl.data.sources.fixed_policies import fixed_policy, uniform_policy
from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.source import EnvSource, Wrapper
from lightning_rl.errors import (
    ConfigurationError,
    NotYetError,
    optional_count,
    require_between,
    require_count,
)
from lightning_rl.types import Agent, Policy, Transition


class OnlineDataModule(ActingDataModule):
    """A TorchRL collector feeding a TorchRL replay buffer, until a budget of env steps is spent.

    Args:
        env: A Gymnasium id, `module:id`, or a class or function (or its dotted path) that returns
            a new Gymnasium or TorchRL env.
        total_env_steps: The budget in env steps, over all envs and ranks, warm-up included.
        num_envs: Envs stepped side by side.
        batch_size: Transitions in each update; `None` takes the whole buffer.
        buffer_size: Transitions that the buffer holds; `None` holds only the latest collection.
        warmup_env_steps: Env steps taken uniformly at random before the first collection. By
            default 1,000, or a tenth of the budget if that is less.
        env_steps_per_collect: Env steps in each collection.
        updates_per_collect: Updates after each collection.
        n_step: Env steps whose rewards a transition sums before it bootstraps.
        seed: Seeds the envs, exploration and sampling. By default PyTorch's global seed.
        policy: A fixed policy to evaluate, in place of the module's own: `uniform`, `optimal` (on
            an env with a transition table), a DQN or the path of its checkpoint, or a function (or
            its dotted path) from the env's observation to the env's action.
        policy_epsilon: How often a DQN or `optimal` given as `policy` acts at random instead.
        env_kwargs: Keyword arguments for the env.
        wrappers: Applied to each env, innermost first: callables, dotted paths, or
            `{class_path, init_args}`.
        atari: The preprocessing of an Atari id.
        clip_rewards: Whether the learner sees each reward clipped to [-1, 1]; scores never are.
            By default only for an Atari id.
        collector: `torchrl.collectors.Collector`, or `MultiSyncCollector` for a process per env.
            By default the faster `LeanCollector`. An instance brings its own envs and policy.
        sampler: A TorchRL sampler, such as `SliceSampler` or `lightning_rl.data.PrioritySampler`.
            By default uniform.
        transform: A TorchRL transform, applied to each sampled batch under TorchRL's keys.
            In a config, `{class_path, init_args}` or the dotted path of a function.
        as_tensordict: Whether batches, and what `replay_buffer` receives, are TensorDicts in
            TorchRL's layout.
        replay_buffer: A buffer of your own, in place of the one that the `buffer_` options size.
        buffer_dir: A folder in which to keep the buffer's frames memory-mapped, not in RAM.
        buffer_on_device: Whether to keep the buffer's frames on the training device.
        val_episodes: Episodes in each validation, over all ranks.
        test_episodes: Episodes in a test, over all ranks.
        max_eval_episode_steps: Env steps after which an evaluation episode is stopped.
        probe_states: With `policy`, the states of those episodes that get a Monte Carlo value.
        rollouts_per_probe: The rollouts whose mean return is such a value.
        cut_at_exploration: Whether an n-step return ends before a later action that was not the
            greedy one (Watkins's rule), so that it values the greedy policy.
        observations: `flat` joins a Dict or Tuple into one vector. `structured` keeps each leaf's
            shape, and pictures as bytes, and leaves out those with no fixed shape, such as text.
        action_masks: `info` obeys `info["action_mask"]`. `any` also looks for `action_mask` in a
            Dict observation, and for a method `action_masks()` of the env.
        info_keys: Numbers to log from the `info` of each episode's last step.
        env_workers: Processes that share the envs. By default they run in the training process.
        single_instance: Whether only one env may exist at a time. Each evaluation then ends the
            training episode.
        counts: With `total`, the ranks share `num_envs`, `batch_size`, `buffer_size`, the warm-up
            and each collection, so a recipe makes the same updates on any number of them. With
            `per_rank` each has them whole. That is the default, which warns of the lost updates.
        warmup_hold: Env steps for which each random action of the warm-up is repeated. Held
            actions reach states that dithering does not.
        native_vector: Whether to train on the vector version that the env's id has registered.
        eval_epsilon: How often a validation or a test acts at random.
    """

    _fixed_on_resume = (
        *("env", "env_kwargs", "wrappers", "atari", "clip_rewards", "policy", "policy_epsilon"),
        *("num_envs", "n_step", "warmup_env_steps", "sampler", "replay_buffer", "as_tensordict"),
        *("cut_at_exploration", "observations", "action_masks", "single_instance", "warmup_hold"),
        "native_vector",
    )

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        total_env_steps: int,
        num_envs: int = 1,
        batch_size: int | None = 128,
        buffer_size: int | None = 100_000,
        warmup_env_steps: int | None = None,
        env_steps_per_collect: int = 8,
        updates_per_collect: int = 1,
        n_step: int = 3,
        seed: int | None = None,
        policy: str | Path | Callable[..., Any] | None = None,
        policy_epsilon: float = 0.0,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[Wrapper] = (),
        atari: AtariOptions | None = None,
        clip_rewards: bool | None = None,
        collector: type[BaseCollector] | BaseCollector | None = None,
        sampler: Sampler | None = None,
        transform: Callable[[Any], Any] | dict[str, Any] | None = None,
        as_tensordict: bool = False,
        replay_buffer: ReplayBuffer | None = None,
        buffer_dir: str | Path | None = None,
        buffer_on_device: bool = False,
        val_episodes: int = 10,
        test_episodes: int = 20,
        max_eval_episode_steps: int = 27_000,
        probe_states: int = 50,
        rollouts_per_probe: int = 10,
        cut_at_exploration: bool = False,
        observations: Literal["flat", "structured"] = "flat",
        action_masks: Literal["info", "any"] = "info",
        info_keys: Sequence[str] = (),
        env_workers: int = 0,
        single_instance: bool = False,
        counts: Counts | None = None,
        warmup_hold: int = 1,
        native_vector: bool = False,
        eval_epsilon: float = 0.0,
    ) -> None:
        super().__init__(total_env_steps, seed, counts, num_envs)
        self.env_steps_per_collect = require_size(
            "env_steps_per_collect", env_steps_per_collect, "total_env_steps"
        )
        self.updates_per_collect = require_size("updates_per_collect", updates_per_collect)
        self.batch_size = optional_count("batch_size", batch_size)
        self._holds_one_collection = buffer_size is None
        if buffer_size is None:  # A collection is a whole number of vector steps.
            buffer_size = -(-self.env_steps_per_collect // self.num_envs) * self.num_envs
        self.buffer_size = require_size("buffer_size", buffer_size, "total_env_steps")
        self._warmup = optional_count("warmup_env_steps", warmup_env_steps, minimum=0)
        self.warmup_hold = require_count("warmup_hold", warmup_hold)
        if warmup_hold > 1 and (policy is not None or collector is not None):
            raise ConfigurationError(
                "warmup_hold needs the default collector and no fixed policy. Set it to 1."
            )
        self.n_step = require_size("n_step", n_step)
        self._policy = policy
        self._policy_epsilon = require_between("policy_epsilon", policy_epsilon, 0, 1)
        if policy is None and policy_epsilon:
            raise ConfigurationError("policy_epsilon needs a policy. For a DQN, use EpsilonDecay.")
        self.cut_at_exploration = bool(cut_at_exploration)
        if cut_at_exploration and policy is not None:
            raise ConfigurationError("A fixed policy has no exploration to cut at. Remove either.")
        read = {"observations": observations, "action_masks": action_masks}
        reading = Reading.of({**read, "info_keys": info_keys, "policy": policy})
        if (env_workers or single_instance or native_vector) and collector is not None:
            raise ConfigurationError(
                "env_workers, single_instance and native_vector need the default collector. "
                "Remove collector."
            )
        source = EnvSource(env, env_kwargs, wrappers, atari, reading)
        self._use_envs(source, env_workers, single_instance, clip_rewards)
        if native_vector:
            source.use_native_vector()
        if policy is None and self.spaces.description["action"]["type"] != "Box":
            self.spaces.require_discrete_actions()
        names = (
            "num_envs",
            "batch_size",
            "buffer_size",
            "n_step",
            "clip_rewards",
            "cut_at_exploration",
            "warmup_hold",
        )
        sizes: dict[str, Any] = {name: getattr(self, name) for name in names}
        self._recipe = Recipe(
            self._env,
            self.spaces,
            frame_stack=self._frame_stack,
            **sizes,
            parts=TorchRLParts(collector, sampler, replay_buffer, transform, bool(as_tensordict)),
            buffer_dir=None if buffer_dir is None else local_folder(buffer_dir, "buffer_dir"),
            buffer_on_device=buffer_on_device,
        )
        self._evaluator = Evaluator(
            self._env,
            self.clip_rewards,
            val_episodes=val_episodes,
            test_episodes=test_episodes,
            max_eval_episode_steps=max_eval_episode_steps,
            probe_states=probe_states,
            rollouts_per_probe=rollouts_per_probe,
            single_instance=bool(single_instance),
            epsilon=eval_epsilon,
        )
        if eval_epsilon:
            self.spaces.require_discrete_actions()
        self._record_hyperparameters(
            env=self._env.name,
            **sizes,
            warmup_env_steps=self._warmup,
            env_steps_per_collect=self.env_steps_per_collect,
            updates_per_collect=self.updates_per_collect,
            policy=plain_or_named(str(policy) if isinstance(policy, Path) else policy),
            policy_epsilon=self._policy_epsilon,
            eval_epsilon=self._evaluator.epsilon,
            **self._recipe.parts.settings,
            **self._env.settings,
            **read,
            info_keys=list(reading.info_keys),
            single_instance=bool(single_instance),
            native_vector=bool(native_vector),
        )

    @property
    def num_actions(self) -> int:
        """The number of discrete actions. For a fixed policy with other actions it is `None`."""
        if self._policy is None:
            self.spaces.require_discrete_actions()
        return self.spaces.num_actions  # type: ignore[return-value]

    @property
    def _replay(self) -> Replay:
        return cast(ReplayFeed, self._experience.feed).replay

    @property
    def replay_buffer(self) -> ReplayBuffer:
        """The buffer of the latest fit."""
        given = self._recipe.parts.replay_buffer
        return self._replay.buffer if given is None else given

    @property
    def collector(self) -> BaseCollector:
        """The collector of the latest fit."""
        if isinstance(given := self._recipe.parts.collector, BaseCollector):
            return given
        if self._experience.source is None:
            raise NotYetError("The collector is made for the first batch. Read it after that.")
        return self._experience.source.collector

    def realised_returns(self, count: int = 256) -> Transition | None:
        """Recent steps whose `reward` is the whole discounted return that followed, if any."""
        steps = horizon(self._gamma, self._evaluator.max_eval_episode_steps)
        return self._replay.storage.steps.realised_returns(steps, count)

    # Setting up

    def _choose_policies(self) -> Policies:
        spaces, greedy = self.spaces, None
        if self._policy is None:
            mend = "To evaluate a fixed policy, give the datamodule policy=."
            agent = seams.require(self.trainer.lightning_module, Agent, "Acting", mend)
            usual = as_policy(agent.behaviour_policy, spaces, explores=True)
            warmup = usual if self._warmup == 0 else uniform_policy(spaces)
            if self.cut_at_exploration:
                spaces.require_discrete_actions()
                greedy = as_policy(agent.greedy_policy, spaces, explores=False)
        else:
            epsilon = self._policy_epsilon
            usual = warmup = fixed_policy(self._policy, epsilon, self._env, spaces, self._gamma)
        usual = seams.require(usual, Policy, "Acting")
        return Policies(usual, warmup, greedy, are_fixed=self._policy is not None)

    def _start_run(self) -> None:
        budget, sharing = self.total_env_steps, self._sharing_ranks
        copies, recipe = self.trainer.world_size // sharing, self._recipe.shared_among(sharing)
        pace = self._new_pace(recipe.num_envs, sharing, copies)
        if self._holds_one_collection:
            rows = -(-self.env_steps_per_collect // pace.width)
            recipe = dataclasses.replace(recipe, buffer_size=rows * recipe.num_envs)
        seed = derive_seed(self.rank_seed(), Stream.REPLAY)
        feed = ReplayFeed(self.trainer, recipe, self._gamma, seed, self._policies.greedy)
        self._run = Experience(self, recipe, pace, self._policies, feed)
        self._earlier_rows = len(self.replay_buffer)
        if self._batches_left() == 0:
            each = f" on each of {copies} ranks" if copies > 1 else ""
            raise ConfigurationError(
                f"total_env_steps={budget} leaves nothing to learn from after "
                f"warmup_env_steps={self._warmup_steps(copies)}{each} and "
                f"n_step={self.n_step}. Raise the budget or shorten the warm-up."
            )

    def _warmup_steps(self, copies: int) -> int:
        """`copies` is the number of ranks that each take them all."""
        usual = min(1000, self.total_env_steps // (10 * copies))
        return usual if self._warmup is None else self._warmup

    def _new_pace(self, num_envs: int, sharing: int, copies: int) -> Pace:
        pace = Pace(num_envs, self.env_steps_per_collect, self.updates_per_collect, sharing)
        pace.lead_in(self._warmup_steps(copies), self.n_step)
        return pace

    def _batches_in_a_run(self, world_size: int) -> int:
        rows = -(-self.total_env_steps // (self.num_envs * world_size))
        return self._new_pace(self.num_envs, 1, world_size).updates_left(rows)

    def _counts_on_a_rank(self) -> dict[str, int]:
        names, recipe = ("num_envs", "batch_size", "buffer_size"), self._experience.recipe
        return {name: count for name in names if (count := getattr(recipe, name))}

    def train_dataloader(self) -> Any:
        if self._earlier_rows and not self.trainer.ckpt_path:
            announce(
                self.trainer,
                f"The replay_buffer already holds {self._earlier_rows:,} transitions, and this fit "
                "trains on them too. To start afresh, call its empty() first.",
            )
        self._earlier_rows = 0
        return super().train_dataloader()

    def users_parts(self) -> dict[str, object]:
        policy = {"policy": self._policy} if callable(self._policy) else {}
        return {**self._recipe.parts.with_state, **policy}
