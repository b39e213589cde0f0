"""The datamodule that learns by acting."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import Sampler

from lightning_rl.data.collector import LeanCollector
from lightning_rl.data.episodes import film_episode
from lightning_rl.data.evaluation import Evaluator
from lightning_rl.data.experience import Experience, Recipe
from lightning_rl.data.fixed_policies import fixed_policy
from lightning_rl.data.pace import Pace
from lightning_rl.data.policy_values import horizon
from lightning_rl.data.priorities import PrioritySampler
from lightning_rl.data.stream import OneBatch, StreamDataModule
from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.source import EnvSource, Wrapper
from lightning_rl.errors import ConfigurationError, require_between, require_count
from lightning_rl.metrics import announce
from lightning_rl.policies import Uniform
from lightning_rl.seeds import Stream, derive_seed
from lightning_rl.specs import plain_or_named
from lightning_rl.theory.truth import Solution
from lightning_rl.types import Agent, Array, Episodes, KnownValues, Policy, Transition

_MOST_ENVS = 65_536


class OnlineDataModule(StreamDataModule):
    """A TorchRL collector feeding a TorchRL replay buffer, until a budget of env steps is spent.

    The budget is global. Every other count is per rank.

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
            By default the faster `LeanCollector`.
        sampler: A TorchRL sampler, such as `lightning_rl.data.PrioritySampler`. By default uniform.
        replay_buffer: A buffer of your own, in place of the one that the `buffer_` options size.
        buffer_dir: A folder in which to keep the buffer's frames memory-mapped, not in RAM.
        buffer_on_device: Whether to keep the buffer's frames on the training device.
        val_episodes: Episodes in each validation, over all ranks.
        test_episodes: Episodes in a test, over all ranks.
        max_eval_episode_steps: Env steps after which an evaluation episode is stopped.
        probe_states: With `policy`, the states of those episodes that get a Monte Carlo value.
        rollouts_per_probe: The rollouts whose mean return is such a value.
    """

    _fixed_on_resume = (
        *("env", "env_kwargs", "wrappers", "atari", "clip_rewards", "policy", "policy_epsilon"),
        *("num_envs", "n_step", "warmup_env_steps", "sampler", "replay_buffer"),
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
        collector: type[BaseCollector] | None = None,
        sampler: Sampler | None = None,
        replay_buffer: ReplayBuffer | None = None,
        buffer_dir: str | Path | None = None,
        buffer_on_device: bool = False,
        val_episodes: int = 10,
        test_episodes: int = 20,
        max_eval_episode_steps: int = 27_000,
        probe_states: int = 50,
        rollouts_per_probe: int = 10,
    ) -> None:
        super().__init__(total_env_steps, seed)
        self.num_envs = require_count("num_envs", num_envs)
        if self.num_envs > min(_MOST_ENVS, self.total_env_steps):
            raise ConfigurationError(
                f"num_envs={num_envs} is above {_MOST_ENVS:,} or above total_env_steps. Lower it."
            )
        self.env_steps_per_collect = require_count("env_steps_per_collect", env_steps_per_collect)
        self.updates_per_collect = require_count("updates_per_collect", updates_per_collect)
        self.batch_size = None if batch_size is None else require_count("batch_size", batch_size)
        self.buffer_size = require_count(
            "buffer_size", env_steps_per_collect if buffer_size is None else buffer_size
        )
        if warmup_env_steps is not None:
            warmup_env_steps = require_count("warmup_env_steps", warmup_env_steps, minimum=0)
        self._warmup_env_steps = warmup_env_steps
        self.n_step = require_count("n_step", n_step)
        self._policy = policy
        self._policy_epsilon = require_between("policy_epsilon", policy_epsilon, 0, 1)
        if policy is None and policy_epsilon:
            raise ConfigurationError("policy_epsilon needs a policy. For a DQN, use EpsilonDecay.")
        self._source = EnvSource(env, env_kwargs, wrappers, atari)
        self.clip_rewards = self._source.is_atari if clip_rewards is None else clip_rewards
        self.spaces, frame_stack = self._source.layout(self.num_envs)
        if self.spaces.num_actions is None and policy is None:
            raise ConfigurationError(
                f"{self._source.name} has {self.spaces.description['action']['type']} actions, "
                "and Q-learning needs a Discrete space, not a continuous or compound one. Add the "
                "wrapper gymnasium.wrappers.DiscretizeAction, or choose another env."
            )
        self._recipe = Recipe(
            self._source,
            self.spaces,
            frame_stack,
            num_envs=self.num_envs,
            batch_size=self.batch_size,
            buffer_size=self.buffer_size,
            n_step=self.n_step,
            clip_rewards=self.clip_rewards,
            collector=collector or LeanCollector,
            sampler=sampler,
            replay_buffer=replay_buffer,
            buffer_dir=None if buffer_dir is None else Path(buffer_dir).expanduser(),
            buffer_on_device=buffer_on_device,
        )
        self._evaluator = Evaluator(
            self._source,
            val_episodes=val_episodes,
            test_episodes=test_episodes,
            max_eval_episode_steps=max_eval_episode_steps,
            probe_states=probe_states,
            rollouts_per_probe=rollouts_per_probe,
        )
        self._record_hyperparameters(
            env=self._source.name,
            num_envs=self.num_envs,
            batch_size=self.batch_size,
            buffer_size=self.buffer_size,
            warmup_env_steps=warmup_env_steps,
            env_steps_per_collect=self.env_steps_per_collect,
            updates_per_collect=self.updates_per_collect,
            n_step=self.n_step,
            clip_rewards=self.clip_rewards,
            policy=plain_or_named(str(policy) if isinstance(policy, Path) else policy),
            policy_epsilon=self._policy_epsilon,
            sampler=sampler.settings
            if isinstance(sampler, PrioritySampler)
            else plain_or_named(sampler),
            replay_buffer=None if replay_buffer is None else type(replay_buffer).__name__,
            **self._source.settings,
        )

    @property
    def observation_shape(self) -> tuple[int, ...]:
        """The shape of one encoded observation."""
        return self.spaces.observation_shape

    @property
    def num_actions(self) -> int:
        return self.spaces.num_actions  # type: ignore[return-value]

    @property
    def replay_buffer(self) -> ReplayBuffer:
        """The buffer of the latest fit."""
        return self._experience.replay.buffer

    @property
    def collector(self) -> BaseCollector:
        """The collector of the latest fit."""
        collection = self._experience.collection
        return getattr(collection, "collector", collection)

    @property
    def policy_starts_at(self) -> int:
        return self.env_steps + self._pace.warmup_steps_left * self._env_steps_per_row

    @property
    def episode_scores(self) -> list[float]:
        """The score of each training episode that this rank has finished."""
        return self._experience.scoreboard.scores

    def solution(self) -> Solution | None:
        """The env's exact Q* under the module's γ, if the env has a transition table."""
        return self._source.solution(self._gamma)

    def realised_returns(self, count: int = 256) -> Transition | None:
        """Recent steps whose `reward` is the whole discounted return that followed, if any."""
        steps = horizon(self._gamma, self._evaluator.max_eval_episode_steps)
        return self._experience.replay.storage.realised_returns(steps, count)

    def film(self, policy: Policy, max_env_steps: int) -> list[Array]:
        """A picture for each step of the first validation episode."""
        seed = derive_seed(self.seed, Stream.VALIDATION, 0)
        return film_episode(self._source, policy, seed, max_steps=max_env_steps)

    # Setting up

    def setup(self, stage: str) -> None:
        module: Any = self.trainer.lightning_module
        if not (isinstance(module, Agent) if self._policy is None else hasattr(module, "gamma")):
            raise ConfigurationError(
                f"{type(module).__name__} cannot act. To evaluate a policy, give the datamodule "
                "policy=; to learn one, give the module gamma, behaviour_policy and greedy_policy."
            )
        self._gamma: float = module.gamma
        if self._policy is None:
            self._behaviour: Policy = module.behaviour_policy
            self._warmup_policy: Policy = Uniform(self.num_actions)
        else:
            self._behaviour = self._warmup_policy = fixed_policy(
                self._policy, self._policy_epsilon, self._source, self.spaces, self._gamma
            )
        if hasattr(module, "set_spaces"):
            module.set_spaces(self.spaces.description)
        super().setup(stage)

    def _start_run(self) -> None:
        self._env_steps_per_row = self.num_envs * self.trainer.world_size
        warmup = self._warmup_env_steps
        if warmup is None:
            warmup = min(1000, self.total_env_steps // (10 * self.trainer.world_size))
        self._pace = Pace(self.num_envs, self.env_steps_per_collect, self.updates_per_collect)
        self._pace.lead_in(warmup, self.n_step)
        if self._batches_left() == 0:
            raise ConfigurationError(
                f"total_env_steps={self.total_env_steps} leaves nothing to learn from after "
                f"warmup_env_steps={warmup} on each of {self.trainer.world_size} rank(s) and "
                f"n_step={self.n_step}. Raise the budget or shorten the warm-up."
            )
        policies = [self._behaviour, self._warmup_policy]
        self._experience = Experience(
            self._recipe, self.trainer, policies, self._gamma, self._rank_seed()
        )

    def _close(self) -> None:
        if hasattr(self, "_experience"):
            self._experience.close()
        self._evaluator.close()

    # Training

    def _rows_left(self) -> int:
        """The vector steps that the budget still allows."""
        return max(0, -((self.env_steps - self.total_env_steps) // self._env_steps_per_row))

    def _batches_left(self) -> int:
        return self._pace.updates_left(self._rows_left())

    def _next_batch(self) -> Transition:
        pace, experience = self._pace, self._experience
        experience.settle_priorities()
        if experience.collection is None:
            experience.open(self._rank_seed(), pace, self._rows_left())
        if pace.warmup_steps_left or pace.fill_steps_left:
            self._collect(pace.warmup_steps_left, warming_up=True)
            self._collect(pace.fill_steps_left)
            pace.warmup_steps_left = pace.fill_steps_left = 0
        if pace.updates_left_in_round == 0:
            self._collect(pace.start_round(self._rows_left()))
        batch = experience.next_batch(
            pace.updates_left_in_round, progress=self.env_steps / self.total_env_steps
        )
        pace.updates_left_in_round -= 1
        return batch

    def _collect(self, rows: int, *, warming_up: bool = False) -> None:
        self.env_steps += self._experience.collect(
            rows, env_steps_before=self.env_steps, warming_up=warming_up
        )

    def _scalars(self) -> dict[str, float]:
        return self._experience.scalars()

    # Evaluating

    def val_dataloader(self) -> Any:
        return OneBatch(self._evaluate)

    test_dataloader = val_dataloader

    def _evaluate(self) -> Episodes | KnownValues:
        if isinstance(module := self.trainer.lightning_module, Agent):
            return self._evaluator.play(self.trainer, module.greedy_policy, self.seed)
        return self._evaluator.values(
            self.trainer,
            self._behaviour,
            self.seed,
            gamma=self._gamma,
            clip_rewards=self.clip_rewards,
        )

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if hasattr(self, "_pace"):
            state["pace"] = dataclasses.asdict(self._pace)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._is_resuming():
            # The buffer is empty unless `load_rank_states` follows.
            self._pace.resume_empty(state_dict["pace"], self.n_step, self._rows_left())

    def train_dataloader(self) -> Any:
        if self._batches and self._pace.fill_steps_left and self._batches_left():
            announce(
                self.trainer,
                "The checkpoint holds no replay and no env state, so the policy first refills the "
                "buffer. For an exact resume, use the last.ckpt of the RunCheckpoints callback.",
            )
        return super().train_dataloader()

    def rank_state(self) -> dict[str, Any]:
        return self._experience.state_dict()

    def load_rank_states(self, states: Sequence[dict[str, Any]]) -> None:
        self._experience.restore(states, self._pace)
