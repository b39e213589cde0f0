"""Returns over trajectories."""

import numpy as np

from lightning_rl.types import Array


def n_step_return(rewards: Array, ended: Array, gamma: float) -> tuple[Array, Array]:
    """The discounted sum of each column of `rewards` `(n, B)`, and the number of its terms.

    A sum stops with the first step that `ended` an episode (Sutton and Barto 2018, eq. 7.1).
    """
    counts = np.ones(rewards.shape, bool)
    np.logical_and.accumulate(~ended[:-1], out=counts[1:])
    # Not a matrix product: BLAS would make the sum's last bit depend on the batch.
    terms = np.where(counts, rewards, 0) * gamma ** np.arange(float(len(rewards)))[:, None]
    return terms.sum(axis=0).astype(np.float32), counts.sum(axis=0)
