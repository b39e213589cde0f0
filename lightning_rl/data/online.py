"""The datamodule that learns by acting."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import Sampler

from lightning_rl._lightning.internals import arguments_of, is_fitting
from lightning_rl._lightning.metrics import announce
from lightning_rl._torchrl.actors import as_policy
from lightning_rl._torchrl.parts import TorchRLParts
from lightning_rl._utils import protocols
from lightning_rl._utils.files import is_url, local_folder
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints.specs import plain_or_named
from lightning_rl.data import defaults
from lightning_rl.data.acting import ActingDataModule
from lightning_rl.data.collector import LeanCollector
from lightning_rl.data.demonstrations import Demonstrations
from lightning_rl.data.evaluation.evaluator import Evaluator
from lightning_rl.data.evaluation.policy_values import horizon
from lightning_rl.data.fixed_policies import fixed_policy, gives_own_actions, uniform_policy
from lightning_rl.data.pace import Pace
from lightning_rl.data.replay.frames import OneHots
from lightning_rl.data.replay.priorities import GivesPriorities, PrioritySampler
from lightning_rl.data.replay.replay import Replay
from lightning_rl.data.replay.storage import StepStorage
from lightning_rl.data.stream import Counts
from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.reading import ActionForm, Reading
from lightning_rl.envs.source import EnvSource, Wrapper
from lightning_rl.errors import ConfigurationError, NotYetError
from lightning_rl.policies import EpsilonGreedy
from lightning_rl.steps import Steps
from lightning_rl.types import Agent, Auto, Frame, NumActions, Policy, State, Transition

# One `sample` call serves several updates, but no more than stays in the processor's cache.
_BYTES_PER_DRAW = 4_000_000
# With a buffer of the user's own, steps only pass through our storage, to become transitions.
_ROWS_IN_PASSING = 64
_OF_THE_EVALUATOR = (
    *("val_episodes", "test_episodes", "max_eval_episode_steps"),
    *("probe_states", "rollouts_per_probe", "single_instance"),
)


class OnlineDataModule(ActingDataModule):
    """A TorchRL collector feeding a TorchRL replay buffer, until a budget of env steps is spent.

    An argument that is left at `auto` is derived from the env and the budget, and a fit prints it.

    Args:
        env: A Gymnasium id, `module:id`, or a class or function (or its dotted path) that returns
            a new Gymnasium or TorchRL env.
        total_env_steps: The budget in env steps, over all envs and ranks, warm-up included. By
            default 100,000, or 250,000 on Atari.
        num_envs: Envs stepped side by side.
        batch_size: Transitions in each update; `None` takes the whole buffer.
        buffer_size: Transitions that the buffer holds; `None` holds only the latest collection.
        warmup_env_steps: Env steps taken uniformly at random before the first collection.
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
        atari: The preprocessing of an Atari id. By default that of `dqn/atari_fast`.
        clip_rewards: Whether the learner sees each reward clipped to [-1, 1]; scores never are.
            By default only for an Atari id.
        collector: `torchrl.collectors.Collector`, or `MultiSyncCollector` for a process per env.
            By default the faster `LeanCollector`. An instance brings its own envs and policy.
        sampler: A TorchRL sampler, such as `SliceSampler` or `lightning_rl.data.PrioritySampler`.
            `None` is uniform, which is the default except on Atari.
        transform: A TorchRL transform, applied to each sampled batch under TorchRL's keys.
            In a config, `{class_path, init_args}` or the dotted path of a function.
        as_tensordict: Whether batches, and what `replay_buffer` receives, are TensorDicts in
            TorchRL's layout.
        replay_buffer: A buffer of your own, in place of the one that the `buffer_` options size.
        buffer_dir: A folder in which to keep the buffer's frames memory-mapped, not in RAM.
        buffer_on_device: Whether to keep the buffer's frames on the training device.
        val_episodes: Episodes in each validation, over all ranks. By default as many as fit in a
            share of the budget, and a validation that does not fit is left out.
        test_episodes: Episodes in a test, over all ranks. By default 100, or more short ones.
        max_eval_episode_steps: Env steps after which an evaluation episode is stopped.
        max_val_episode_steps: The same for the validations within a fit, which would spend long on
            an env that never ends. It rises to twice the longest training episode.
        probe_states: With `policy`, the states of those episodes that get a Monte Carlo value.
        rollouts_per_probe: The rollouts whose mean return is such a value.
        cut_at_exploration: Whether an n-step return ends before a later action that was not the
            greedy one (Watkins's rule), so that it values the greedy policy.
        observations: `flat` joins a Dict or Tuple into one vector. `structured` keeps each leaf's
            shape, and images as bytes, and leaves out those with no fixed shape, such as text.
            That is the default, except with `policy`.
        action_masks: `any` obeys a mask in `info`, in a Dict observation or from the env's
            `action_masks()`. `none` obeys none.
        info_keys: Numbers to log from the `info` of each episode's last step.
        env_workers: Processes that share the envs. By default they run in the training process.
        single_instance: Whether only one env may exist at a time. Each evaluation then ends the
            training episode.
        counts: With `total`, the ranks share `num_envs`, `batch_size`, `buffer_size`, the warm-up
            and each collection, so a recipe makes the same updates on any number of them. With
            `per_rank` each has them whole.
        warmup_hold: Env steps for which each random action of the warm-up is repeated. Held
            actions reach states that dithering does not.
        native_vector: Whether to train on the vector version that the env's id has registered.
        eval_epsilon: How often a validation or a test acts at random.
        actions: `joint` makes discrete dimensions one choice among their combinations, and
            `factored` gives each its own Q-values. By default up to 1,024 combinations are joint.
        eval_env: The env of validations, tests and `play`, if it is not `env`.
        eval_env_kwargs: Laid over `env_kwargs` for that env.
        demonstrations: A log, as `OfflineDataModule` takes one. Its steps go into the replay, and
            a `DQN` learns from them and imitates them before it acts.
    """

    _store: Replay
    _fixed_on_resume = (
        *("env", "env_kwargs", "wrappers", "atari", "clip_rewards", "policy", "policy_epsilon"),
        *("num_envs", "n_step", "warmup_env_steps", "sampler", "replay_buffer", "as_tensordict"),
        *("cut_at_exploration", "observations", "action_masks", "single_instance", "warmup_hold"),
        *("native_vector", "demonstrations"),
    )

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        total_env_steps: int | Auto = "auto",
        num_envs: int | Auto = "auto",
        batch_size: int | Auto | None = "auto",
        buffer_size: int | Auto | None = "auto",
        warmup_env_steps: int | Auto = "auto",
        env_steps_per_collect: int | Auto = "auto",
        updates_per_collect: int | Auto = "auto",
        n_step: int | Auto = "auto",
        seed: int | None = None,
        policy: str | Path | Callable[..., Any] | None = None,
        policy_epsilon: float = 0.0,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[Wrapper] = (),
        atari: AtariOptions | None = None,
        clip_rewards: bool | None = None,
        collector: type[BaseCollector] | BaseCollector | None = None,
        sampler: Auto | Sampler | None = "auto",
        transform: Callable[[Any], Any] | dict[str, Any] | None = None,
        as_tensordict: bool = False,
        replay_buffer: ReplayBuffer | None = None,
        buffer_dir: str | Path | None = None,
        buffer_on_device: bool = False,
        val_episodes: int | Auto = "auto",
        test_episodes: int | Auto = "auto",
        max_eval_episode_steps: int | Auto = "auto",
        probe_states: int = 50,
        rollouts_per_probe: int = 10,
        cut_at_exploration: bool | Auto = "auto",
        observations: Literal["auto", "flat", "structured"] = "auto",
        action_masks: Literal["any", "none"] = "any",
        info_keys: Sequence[str] = (),
        env_workers: int = 0,
        single_instance: bool = False,
        counts: Counts = "total",
        warmup_hold: int | Auto = "auto",
        native_vector: bool = False,
        eval_epsilon: float | Auto = "auto",
        max_val_episode_steps: int | Auto = "auto",
        actions: ActionForm = "auto",
        eval_env: str | Callable[..., Any] | None = None,
        eval_env_kwargs: dict[str, Any] | None = None,
        demonstrations: str | Path | Frame | None = None,
    ) -> None:
        given, left_open = defaults.sorted_out(arguments_of(locals()))
        if observations == "auto":  # NeuralTD takes one array.
            given["observations"] = "structured" if policy is None else "flat"
        given["actions"] = "factored" if gives_own_actions(policy) else actions
        source = EnvSource(env, env_kwargs, wrappers, atari, Reading.of(given))
        if source.is_atari and atari is None:
            source = EnvSource(env, atari=defaults.ATARI_SCREENS, reading=source.reading)
        budget = given.get(
            "total_env_steps", defaults.ATARI_BUDGET if source.is_atari else defaults.BUDGET
        )
        super().__init__(budget, seed, counts)
        self._use_envs(source, clip_rewards)
        if sampler == "auto":
            is_free = replay_buffer is None and batch_size is not None and policy is None
            sampler = PrioritySampler() if source.is_atari and is_free else None
        self._parts = TorchRLParts(
            collector, sampler, replay_buffer, transform, bool(as_tensordict)
        )
        self._parts.check(has_batches=batch_size is not None)
        self._fixed_policy, self.has_built_collector = policy, self._parts.has_built_collector
        self.acts_with_module = policy is None and not self.has_built_collector
        self._buffer_dir = None if buffer_dir is None else local_folder(buffer_dir, "buffer_dir")

        source.use_workers(
            min(1, require_size("env_workers", env_workers, minimum=0)), one_env_each=True
        )
        self.spaces, self._frame_stack = source.layout(given.get("num_envs"))
        if native_vector:
            source.use_native_vector()
        given["total_env_steps"] = self.total_env_steps
        is_alone = single_instance or self._parts.suit_one_env
        settings = defaults.for_online(
            given, source, self.spaces, self._frame_stack, is_alone=is_alone
        )
        self._derived = [name for name in left_open if name not in ("sampler", "actions")]
        # Where the work is done is no part of a run: a resume may change it without a word.
        self._env_workers, self._buffer_on_device = env_workers, buffer_on_device
        places: tuple[str, ...] = "collector", "env_workers", "buffer_dir", "buffer_on_device"
        places += ("demonstrations",)
        plain = {
            name: plain_or_named(each) for name, each in settings.items() if name not in places
        }
        plain |= {"env": source.name, **source.settings, **self._parts.settings}
        plain |= {"info_keys": list(source.reading.info_keys), "clip_rewards": self.clip_rewards}
        plain["policy"] = str(policy) if isinstance(policy, Path) else plain["policy"]
        plain |= self._use_eval_env(eval_env, eval_env_kwargs) | self._form_of_actions
        self._demonstrations = Demonstrations(demonstrations, self.spaces)
        self._record_hyperparameters(**plain | {"demonstrations": self._demonstrations.name})
        self._take_settings()

    # The way of the data

    def _next_batch(self) -> Any:
        replay = self._store
        replay.update_priorities(getattr(self.trainer.lightning_module, "latest_priorities", None))
        for policy, rows in self._collections_due():
            steps = self._collect(policy, rows)
            replay.add(steps.for_learning(clip_rewards=self.clip_rewards))
        progress = self.env_steps / self.total_env_steps
        batch = replay.sample(self.pace.updates_left_in_round + 1, progress)
        return self._demonstrations.marked(
            batch, replay.storage, self.env_steps / self.first_budget
        )

    def _collect(self, policy: Policy, rows: int) -> Steps:
        """With the steps that explored marked, if returns are cut at those."""
        if not self.cut_at_exploration or self.n_step == 1:
            return super()._collect(policy, rows)
        greedy: Any = self._greedy_policy if policy is self._policy else None
        acting: Any = policy
        is_plain = rows == 1 and type(policy) is type(greedy) is EpsilonGreedy
        if is_plain := is_plain and acting.network is greedy.network and not acting.noisy:
            acting.latest_greedy = None
        steps = super()._collect(policy, rows)
        # A single step's greedy actions were found while acting, which saves a forward pass.
        if is_plain and type(self._collector) is LeanCollector and acting.latest_greedy is not None:
            return steps.compared_with(acting.latest_greedy)
        return steps.with_exploration(greedy, self._store.storage.latest("next_action_mask"))

    def _scalars(self) -> dict[str, float]:
        buffer = self._store.buffer
        return {"train/buffer_fill": len(buffer) / buffer.storage.max_size, **super()._scalars()}

    def _is_worth_validating(self) -> bool:
        """What the demonstrations alone have taught."""
        return not self.env_steps and not self.pace.updates_left_in_round

    @property
    def has_demonstrations(self) -> bool:
        return self._demonstrations.name is not None

    def _episode_cap(self) -> int | None:
        if not is_fitting(self.trainer):
            return None
        cap = max(self.max_val_episode_steps, 2 * self._scoreboard.longest)
        return min(cap, self._evaluator.max_eval_episode_steps)

    # What a user or a callback may read

    @property
    def num_actions(self) -> NumActions:
        """The number of actions, or for factored actions the values in each dimension.

        For a fixed policy it is `None`, unless the actions are one choice.
        """
        return super().num_actions if self._fixed_policy is None else self.spaces.num_actions  # type: ignore[return-value]

    @property
    def replay_buffer(self) -> ReplayBuffer:
        """The buffer of the latest fit."""
        given = self._parts.replay_buffer
        return self._store.buffer if given is None and self.pace else given

    @property
    def collector(self) -> BaseCollector:
        """The collector of the latest fit."""
        if self.has_built_collector:
            return self._parts.collector
        if self.pace and self._collector is None:
            raise NotYetError("The collector is made for the first batch. Read it after that.")
        return self._collector.collector

    def realised_returns(self, count: int = 256) -> Transition | None:
        """Recent steps whose `reward` is the whole discounted return that followed, if any."""
        steps = horizon(self._gamma, self._evaluator.max_eval_episode_steps)
        return self._store.storage.realised_returns(steps, count)

    # Setting up

    def _take_settings(self) -> None:
        super()._take_settings()
        settings: Any = self.hparams
        self._use_count_of_envs(settings.num_envs, self._env_workers)
        self.batch_size, self.buffer_size = settings.batch_size, settings.buffer_size
        self.env_steps_per_collect = settings.env_steps_per_collect
        self.updates_per_collect = settings.updates_per_collect
        self.n_step, self.cut_at_exploration = settings.n_step, settings.cut_at_exploration
        self.warmup_env_steps, self.warmup_hold = settings.warmup_env_steps, settings.warmup_hold
        self.max_val_episode_steps = settings.max_val_episode_steps
        self._rows_for_a_batch = self.n_step
        counts = {name: settings[name] for name in _OF_THE_EVALUATOR}
        self._evaluator = Evaluator(
            self._eval_env, self.clip_rewards, **counts, epsilon=settings.eval_epsilon
        )

    def _choose_policies(self) -> None:
        spaces = self.spaces
        if self._fixed_policy is None:
            fix = "To evaluate a fixed policy, give the datamodule policy=."
            agent = protocols.require(self.trainer.lightning_module, Agent, "Acting", fix)
            policy = as_policy(agent.behaviour_policy, spaces, explores=True)
            self._warmup_policy = uniform_policy(spaces) if self.warmup_env_steps else policy
            self._greedy_policy = as_policy(agent.greedy_policy, spaces, explores=False)
        else:
            epsilon = self.hparams["policy_epsilon"]
            policy = fixed_policy(self._fixed_policy, epsilon, self._env, spaces, self._gamma)
            self._warmup_policy = policy
        self._policy = protocols.require(policy, Policy, "Acting")

    def _start_run(self) -> None:
        sharing = self._sharing_ranks
        envs = self.num_envs if self.has_built_collector else self._envs_on_this_rank()
        pace = Pace(envs, self.env_steps_per_collect, self.updates_per_collect, sharing)
        pace.lead_in(self.warmup_env_steps, self.n_step)
        self._start_collecting(pace)
        self._batch_share = self.batch_size and -(-self.batch_size // sharing)
        one_collection = -(-self.env_steps_per_collect // pace.width) * envs
        self._buffer_share = -(-self.buffer_size // sharing) if self.buffer_size else one_collection
        self._buffer_share += self._demonstrations.share(self.trainer, envs, self.n_step)
        self._store = self._new_replay()
        self._earlier_rows = len(self._store.buffer)
        if self.has_demonstrations:
            self._demonstrations.fill(self._store, self.clip_rewards, self.cut_at_exploration)
            pace.updates_left_in_round = self._demonstrations.updates(self.first_budget)
            pace.fill_steps_left = 0
        if self._batches_left() == 0:
            copies = self.trainer.world_size // sharing
            each = f" on each of {copies} ranks" if copies > 1 else ""
            raise ConfigurationError(
                f"total_env_steps={self.total_env_steps} leaves nothing to learn from after "
                f"warmup_env_steps={self.warmup_env_steps}{each} and n_step={self.n_step}. Raise "
                "the budget or shorten the warm-up."
            )

    def _new_replay(self) -> Replay:
        trainer, parts, spaces, envs = self.trainer, self._parts, self.spaces, self.pace.num_envs
        device, codes = trainer.strategy.root_device, spaces.one_hots()
        storage = StepStorage(
            self._buffer_share if parts.replay_buffer is None else _ROWS_IN_PASSING * envs,
            num_envs=envs,
            n_step=self.n_step,
            gamma=self._gamma,
            frame_stack=self._frame_stack,
            directory=self._buffer_dir,
            device=device if self._buffer_on_device else "cpu",
            one_hots=OneHots(spaces.observation_shape[0], codes) if codes else None,
        )
        if self._buffer_on_device and not is_url(root := trainer.default_root_dir):
            storage.staging = Path(root)
        storage.require_room(spaces.observation_bytes, trainer.num_devices)
        if isinstance(parts.sampler_in_use, PrioritySampler):
            fix = "Set it to None in __init__, and to each sample's error in training_step."
            protocols.require(trainer.lightning_module, GivesPriorities, "PrioritySampler", fix)
        size, seed = self._batch_share, derive_seed(self.rank_seed(), Stream.REPLAY)
        pins = device.type == "cuda"
        if parts.need_tensordicts:
            return parts.replay(storage, size, seed, spaces=spaces, pins=pins)
        fitting = _BYTES_PER_DRAW // max(1, 2 * spaces.observation_bytes * (size or 0))
        per_draw = max(1, fitting) if parts.sampler is None else 1
        return Replay(storage, size, seed, parts.sampler, batches_per_draw=per_draw, pins=pins)

    def _new_collector(self, seed: int, kind: type[LeanCollector] = LeanCollector) -> Any:
        given = kind if self._parts.collector is None else self._parts.collector
        if isinstance(given, type) and issubclass(given, kind):
            return super()._new_collector(seed, given)
        policies, rows = [self._policy, self._warmup_policy], self._rows_left()
        return self._parts.collection(self._env, self.spaces, policies, seed, self.pace, rows)

    def _counts_on_a_rank(self) -> dict[str, int]:
        counts = {"batch_size": self._batch_share, "buffer_size": self._buffer_share}
        return {"num_envs": self.pace.num_envs} | {
            k: v for k, v in counts.items() if self.hparams[k]
        }

    def train_dataloader(self) -> Any:
        self._store.storage.gamma = self._gamma  # A resumed module takes the saved run's.
        if self._earlier_rows and not self.trainer.ckpt_path:
            announce(
                self.trainer,
                f"The replay_buffer already holds {self._earlier_rows:,} transitions, and this fit "
                "trains on them too. To start afresh, call its empty() first.",
            )
        self._earlier_rows = 0
        return super().train_dataloader()

    def rank_state(self) -> State:
        self._store.update_priorities(
            getattr(self.trainer.lightning_module, "latest_priorities", None)
        )
        return super().rank_state()
