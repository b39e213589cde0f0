"""Independent random streams from one seed."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """What a stream is for. The numbers decide the course of every run, so they never change."""

    ENV = 0
    POLICY = 1
    REPLAY = 2
    VALIDATION = 3
    TEST = 4
    RANK = 5
    SAMPLES = 6


def derive_seed(seed: int, stream: Stream, *place: int) -> int:
    """A seed for one stream at one place (rank, env, episode), small enough for any env."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), *place))
    return int(sequence.generate_state(1)[0] >> 1)
