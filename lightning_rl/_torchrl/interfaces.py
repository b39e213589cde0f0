"""What TorchRL asks of a collector, a storage, a sampler and a writer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector
from torchrl.data import RandomSampler, Storage, Writer

from lightning_rl._torchrl import layout
from lightning_rl.checkpoints import storing
from lightning_rl.errors import ConfigurationError
from lightning_rl.steps import Steps


class CollectorInterface(BaseCollector):  # type: ignore[misc]
    """Makes a collector of a class whose `collect` steps `envs` with a policy that is no copy."""

    total_frames = -1

    def __init__(self, frames_per_batch: int) -> None:
        super().__init__()
        self.frames_per_batch = self.requested_frames_per_batch = frames_per_batch

    @property
    def collector(self) -> Self:
        return self

    def iterator(self) -> Iterator[TensorDictBase]:
        while True:
            yield layout.from_steps(self.collect(-(-self.frames_per_batch // self.envs.num_envs)))

    def update_policy_weights_(self, *weights: Any, **more: Any) -> None:
        """There is nothing to update, as the policy is never copied."""
        if any(given is not None for given in (*weights, *more.values())):
            raise ConfigurationError(
                f"{type(self).__name__} acts with the module's own network. Load the weights there."
            )


def samples_plainly(buffer: Any) -> bool:
    """Whether it gives uniform `Transition`s, as they are stored."""
    is_ours = isinstance(buffer._storage, StorageInterface) and buffer._storage.lay_out is None
    return is_ours and type(buffer._sampler) is RandomSampler and not buffer._transform.transforms


class DumpsItsState:
    """`dumps` and `loads`, as one file that holds the `state_dict`."""

    _file_name: ClassVar[str]

    def dumps(self: Any, path: str | Path) -> None:
        storing.write_file(self.state_dict(), Path(path) / self._file_name)

    def loads(self: Any, path: str | Path) -> None:
        self.load_state_dict(storing.read_file(Path(path) / self._file_name))


class StorageInterface(DumpsItsState, Storage):  # type: ignore[misc]
    """A storage that is only ever appended to."""

    _file_name = "steps.pt"

    def __init__(self, max_size: int) -> None:
        super().__init__(max_size, compilable=True)  # Otherwise it takes inter-process locks.

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise TypeError("Transitions share frames, so none can be set alone. Use StepWriter.")

    def contains(self, item: Any) -> bool:
        return isinstance(item, int) and 0 <= item < len(self)


class StepWriter(Writer):  # type: ignore[misc]
    """Appends a collector's batches to a `StepStorage`, which holds all the state there is."""

    def extend(self, data: Steps | TensorDictBase) -> Tensor:
        steps = data if isinstance(data, Steps) else layout.to_steps(data)
        return torch.from_numpy(self._storage.append(steps))

    def add(self, data: Any) -> int:
        raise TypeError("A StepStorage takes batches shaped (envs, steps). Use extend.")

    @property
    def _write_count(self) -> int:
        return int(self._storage.transitions_written)

    def _empty(self, empty_write_count: bool = True) -> None:
        pass

    def dumps(self, path: Any) -> None:
        pass

    def loads(self, path: Any) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
