"""Independent random streams from one seed."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
import torch


class Stream(IntEnum):
    """What a stream is for. The numbers decide the course of every run, so they never change."""

    ENV = 0
    POLICY = 1
    REPLAY = 2
    VALIDATION = 3
    TEST = 4
    RANK = 5
    SAMPLES = 6
    GLOBAL = 7
    RECORDING = 8
    VERDICT = 9


def derive_seed(seed: int, stream: Stream, *place: int) -> int:
    """A seed for one stream at one place (rank, env, episode), small enough for any env."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), *place))
    return int(sequence.generate_state(1)[0] >> 1)


class GlobalChance(NamedTuple):
    """The state of the global generators, from which a user's env or callback may draw."""

    python: Any
    numpy: Any
    cpu: torch.Tensor

    @classmethod
    def now(cls) -> Self:
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state())

    def as_plain_data(self) -> dict[str, Any]:
        words = {name: np.asarray(each).tolist() for name, each in self.numpy["state"].items()}
        return self._replace(numpy={**self.numpy, "state": words})._asdict()

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)


def device_chance(device: torch.device) -> dict[str, torch.Tensor]:
    """The state of an accelerator's own generator, under the name of its kind."""
    if device.type == "cpu":
        return {}
    return {device.type: torch.get_device_module(device).get_rng_state(device)}


def restore_device_chance(device: torch.device, saved: Mapping[str, Any]) -> None:
    if device.type != "cpu" and device.type in saved:
        torch.get_device_module(device).set_rng_state(saved[device.type], device)


def seed_device(device: torch.device, seed: int) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def chance_of_its_own(seed: int) -> Iterator[None]:
    """Inside, the global generators follow `seed`. Afterwards they go on where they were."""
    before = GlobalChance.now()
    seed_global_generators(seed)
    try:
        yield
    finally:
        before.restore()
