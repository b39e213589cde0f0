"""The datamodule that learns from its latest steps alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_rl._utils import protocols
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.data.acting import ActingDataModule
from lightning_rl.data.defaults import BUDGET
from lightning_rl.data.evaluation.evaluator import Evaluator
from lightning_rl.data.pace import Pace
from lightning_rl.data.stream import Counts
from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.reading import ActionForm, Reading
from lightning_rl.envs.source import EnvSource, Wrapper
from lightning_rl.steps import Steps
from lightning_rl.types import Agent, Auto, Rollout, State, Targets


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
        val_episodes: Episodes in each validation, over all ranks. By default as many as fit in a
            share of the budget, and a validation that does not fit is left out.
        test_episodes: Episodes in a test, over all ranks. By default 100, or more short ones.
        max_eval_episode_steps: Env steps after which an evaluation episode is stopped.
        observations: `structured` keeps each leaf of a Dict or Tuple, and `flat` joins them.
        action_masks: `any` obeys a mask in `info`, in a Dict observation or from the env's
            `action_masks()`. `none` obeys none.
        info_keys: Numbers to log from the `info` of each episode's last step.
        env_workers: Processes that share the envs. By default they run in the training process.
        counts: With `total` the ranks share `num_envs`, and with `per_rank` each has so many.
        native_vector: Whether to train on the vector version that the env's id has registered.
        eval_epsilon: How often a validation or a test acts at random.
        actions: `joint` makes discrete dimensions one choice among their combinations, and
            `factored` gives each its own Q-values. By default up to 1,024 combinations are joint.
        eval_env: The env of validations, tests and `play`, if it is not `env`.
        eval_env_kwargs: Laid over `env_kwargs` for that env.
    """

    _store: "LatestRollout"
    _fixed_on_resume = (
        *("env", "env_kwargs", "wrappers", "atari", "clip_rewards", "num_envs"),
        *("rollout_steps", "minibatches", "epochs", "observations", "action_masks"),
        "native_vector",
    )

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        total_env_steps: int = BUDGET,
        num_envs: int = 32,
        rollout_steps: int = 32,
        minibatches: int = 4,
        epochs: int = 4,
        seed: int | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[Wrapper] = (),
        atari: AtariOptions | None = None,
        clip_rewards: bool | None = None,
        val_episodes: int | Auto = "auto",
        test_episodes: int | Auto = "auto",
        max_eval_episode_steps: int = 27_000,
        observations: Literal["flat", "structured"] = "structured",
        action_masks: Literal["any", "none"] = "any",
        info_keys: Sequence[str] = (),
        env_workers: int = 0,
        counts: Counts = "total",
        native_vector: bool = False,
        eval_epsilon: float = 0.0,
        actions: ActionForm = "auto",
        eval_env: str | Callable[..., Any] | None = None,
        eval_env_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(total_env_steps, seed, counts)
        self.rollout_steps = require_size("rollout_steps", rollout_steps, "total_env_steps")
        self.minibatches = require_size("minibatches", minibatches, "updates_per_collect")
        self.epochs = require_size("epochs", epochs, "updates_per_collect")
        self.updates_per_collect = require_size(
            "minibatches × epochs", self.minibatches * self.epochs, "updates_per_collect"
        )
        read = {"observations": observations, "action_masks": action_masks, "actions": actions}
        reading = Reading.of({**read, "info_keys": info_keys})
        source = EnvSource(env, env_kwargs, wrappers, atari, reading)
        self._use_envs(source, clip_rewards)
        self._use_count_of_envs(num_envs, env_workers)
        self.spaces, _ = source.layout(self.num_envs)
        if native_vector:
            source.use_native_vector()
        episodes = val_episodes, test_episodes, max_eval_episode_steps
        of_evaluation = self._use_eval_env(eval_env, eval_env_kwargs)
        self._evaluator = Evaluator(
            self._eval_env, self.clip_rewards, *episodes, epsilon=eval_epsilon
        )
        names = ("num_envs", "rollout_steps", "minibatches", "epochs", "clip_rewards")
        self._record_hyperparameters(
            env=source.name,
            **{name: getattr(self, name) for name in names},
            **source.settings,
            **read | self._form_of_actions,
            **of_evaluation,
            info_keys=list(reading.info_keys),
            native_vector=bool(native_vector),
            eval_epsilon=self._evaluator.epsilon,
            **self._evaluator.counts,
        )

    def _next_batch(self) -> Targets:
        for policy, rows in self._collections_due():
            steps = self._collect(policy, rows)
            self._store.add(steps.for_learning(clip_rewards=self.clip_rewards))
        return self._store.sample()

    def _choose_policies(self) -> None:
        agent = protocols.require(self.trainer.lightning_module, Agent, "Acting")
        self._policy = agent.behaviour_policy

    def _start_run(self) -> None:
        fix = "Use a PQN, or for a DQN an OnlineDataModule."
        module = protocols.require(
            self.trainer.lightning_module, LearnsFromRollouts, "RolloutDataModule", fix
        )
        envs, ranks, updates = (
            self._envs_on_this_rank(),
            self._sharing_ranks,
            self.updates_per_collect,
        )
        self._start_collecting(Pace(envs, self.rollout_steps * envs * ranks, updates, ranks))
        rng = np.random.default_rng(derive_seed(self.rank_seed(), Stream.REPLAY))
        self._store = LatestRollout(module, self.minibatches, rng, updates)

    def _counts_on_a_rank(self) -> dict[str, int]:
        return {"num_envs": self.pace.num_envs}


class LearnsFromRollouts(Protocol):
    @property
    def device(self) -> Any: ...

    def learning_targets(self, rollout: Rollout) -> Tensor:
        """One for each step. Every rank calls this once a rollout, before its first update."""


@dataclass
class LatestRollout:
    """Each rollout serves a few epochs, and is then dropped."""

    module: LearnsFromRollouts
    minibatches: int
    rng: np.random.Generator
    updates: int
    _pieces: list[Steps] = field(default_factory=list)
    _samples: Targets | None = None
    _to_come: list[Tensor] = field(default_factory=list)
    """The indices of each of the round's remaining batches."""
    is_empty: bool = True
    """Whether a resumed round could lack its samples."""

    def add(self, steps: Steps) -> None:
        self.is_empty = False
        self._pieces.append(steps)

    def interrupt(self) -> None:
        if self._pieces:
            truncated = self._pieces[-1].truncated.copy()
            truncated[-1] = True
            self._pieces[-1] = self._pieces[-1]._replace(truncated=truncated)

    def sample(self) -> Targets:
        if self._pieces:
            self._samples = self._with_targets(Steps.join(self._pieces))
            self._pieces, self._to_come = [], self._shuffled(len(self._samples.action))
        assert self._samples is not None
        index = self._to_come.pop().to(self.module.device)
        return Targets._make(c if c is None else c.to(index.device)[index] for c in self._samples)

    def _with_targets(self, steps: Steps) -> Targets:
        """A sample is one step, or with memory the whole sequence of one env."""
        if getattr(self.module, "dtype", None) != torch.float64:  # Apple's GPU has none.
            steps = steps._replace(reward=steps.reward.astype(np.float32))
        columns, device = (getattr(steps, name) for name in Rollout._fields), self.module.device
        rollout = Rollout._make(c if c is None else torch.from_numpy(c).to(device) for c in columns)
        kept = rollout.observation, rollout.action, self.module.learning_targets(rollout)
        if rollout.memory is None:
            return Targets(*(column.flatten(0, 1) for column in kept))
        return Targets(*(column.transpose(0, 1) for column in (*kept, rollout.memory)))

    def _shuffled(self, samples: int) -> list[Tensor]:
        size = max(samples, self.minibatches)  # With too few samples, some come twice an epoch.
        epochs = self.updates // self.minibatches
        orders = (np.resize(self.rng.permutation(samples), size) for _ in range(epochs))
        return [b for order in orders for b in torch.tensor(order).tensor_split(self.minibatches)]

    def state_dict(self) -> State:
        return {
            "rollout": {
                "pieces": [piece.as_tensors() for piece in self._pieces],
                "samples": [*self._samples] if self._samples and self._to_come else None,
                "to_come": [*self._to_come],
                "rng": self.rng.bit_generator.state,
            }
        }

    def restore(self, states: Sequence[State], rank: int, ranks: int) -> None:
        if len(states) != ranks:
            return
        state, self.is_empty = states[rank]["rollout"], False
        self._pieces = [Steps.from_tensors(piece) for piece in state["pieces"]]
        if state["samples"] is not None:
            self._samples = Targets._make(c if c is None else c.clone() for c in state["samples"])
        self._to_come = [index.clone() for index in state["to_come"]]
        self.rng.bit_generator.state = state["rng"]
