"""The datamodule for Markov reward processes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from lightning_rl._lightning.metrics import announce
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl.data.stream import Counts, StreamDataModule
from lightning_rl.envs.exact.processes import Process
from lightning_rl.errors import ConfigurationError, require_choice, require_count
from lightning_rl.spaces import Spaces
from lightning_rl.types import KnownValues, Transition


class ProcessDataModule(StreamDataModule):
    """Fresh samples of a process whose values are known, each used once.

    Args:
        process: `Sphere`, `Ring`, `RandomWalk`, a `FiniteProcess`, or a `Process` of your own.
        total_env_steps: The budget in samples, over all ranks.
        batch_size: Samples in each batch.
        sampling: `iid` draws each state from the stationary law; `markov` follows one trajectory.
        seed: Seeds the samples. By default PyTorch's global seed.
        counts: Whether `batch_size` is the `total` of all ranks, or `per_rank`.
    """

    kind = "process"
    _fixed_on_resume = ("process", "sampling")

    def __init__(
        self,
        process: Process,
        *,
        total_env_steps: int,
        batch_size: int = 1,
        sampling: Literal["iid", "markov"] = "iid",
        seed: int | None = None,
        counts: Counts = "total",
    ) -> None:
        super().__init__(total_env_steps, seed, counts)
        if not isinstance(process, Process):
            raise ConfigurationError(f"process must be a Process, such as Ring(), not {process!r}.")
        self.process = process
        self.batch_size = require_count("batch_size", batch_size)
        self.sampling = require_choice("sampling", sampling, ("iid", "markov"))
        example = process.features(process.draw_states(1, np.random.default_rng(0)))
        self.observation_shape: tuple[int, ...] = example.shape[1:]
        self._record_hyperparameters(
            process=type(process).__name__, batch_size=self.batch_size, sampling=sampling
        )

    def setup(self, stage: str) -> None:
        self._gamma = self._meet_module(Spaces.of_floats(self.observation_shape).description)
        states, values, shares = self.process.solution(self._gamma)
        self._known = KnownValues.from_arrays(self.process.features(states), values, shares)
        super().setup(stage)

    def _start_run(self) -> None:
        self._rng = np.random.default_rng(derive_seed(self.rank_seed(), Stream.SAMPLES))
        self._state = self.process.draw_states(1, self._rng)[0]

    def _samples_left(self) -> int:
        return max(0, -((self.env_steps - self.total_env_steps) // self.trainer.world_size))

    def _batches_left(self) -> int:
        return -(-self._samples_left() // self._share)

    @property
    def _share(self) -> int:
        return -(-self.batch_size // self._sharing_ranks)

    def _counts_on_a_rank(self) -> dict[str, int]:
        return {"batch_size": self._share}

    def _next_batch(self) -> Transition:
        process, count = self.process, min(self._share, self._samples_left())
        if self.sampling == "markov":
            states, successors, self._state = process.walk(self._state, count, self._rng)
        else:
            states = process.draw_states(count, self._rng)
            successors = process.step(states, self._rng)
        self.env_steps += count * self.trainer.world_size
        return Transition(
            torch.tensor(process.features(states), dtype=torch.float32),
            torch.zeros(count, dtype=torch.int64),
            torch.tensor(process.rewards(states, successors, self._gamma), dtype=torch.float32),
            torch.tensor(process.features(successors), dtype=torch.float32),
            torch.from_numpy(process.is_terminal(successors)),
        )

    def _evaluation_batch(self) -> KnownValues:
        return self._known

    def _restart_streams(self, saved: Mapping[str, Any]) -> None:
        self._start_run()  # New samples, not the run's first again.

    def rank_state(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state, "state": np.asarray(self._state).tolist()}

    def load_rank_states(self, states: Sequence[dict[str, Any]]) -> None:
        if len(states) != (ranks := self.trainer.world_size):
            change = f"the run was saved on {len(states)} rank(s) and resumes on {ranks}"
            announce(self.trainer, f"The resume is not exact: {change}. The random streams differ.")
            return
        self._rng.bit_generator.state = states[self.trainer.global_rank]["rng"]
        self._state = np.array(states[self.trainer.global_rank]["state"])
