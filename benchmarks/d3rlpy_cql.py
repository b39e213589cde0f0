"""d3rlpy's CQL on a log's arrays. It runs in `.venv-d3rlpy`, which has none of our packages.

Usage: python d3rlpy_cql.py FOLDER SEED
Reads log.npz and writes policy.pt in that folder, and prints the updates a second.
"""

import sys
import time
from pathlib import Path

import d3rlpy
import numpy as np
import torch

UPDATES = 6000


def measure(folder: Path, seed: int) -> float:
    """All is as in `offline/cql` but the penalty's weight, which is d3rlpy's default."""
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    log = dict(np.load(folder / "log.npz"))
    reward_size = float(np.sqrt(np.mean(log["rewards"] ** 2)))
    cql = d3rlpy.algos.DiscreteCQLConfig(
        encoder_factory=d3rlpy.models.VectorEncoderFactory([128, 128], use_layer_norm=True),
        batch_size=256,
        learning_rate=5e-4,
        target_update_interval=25,
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        reward_scaler=d3rlpy.preprocessing.MultiplyRewardScaler(1 / reward_size),
    ).create()
    times: list[float] = []
    cql.fit(
        d3rlpy.dataset.MDPDataset(**log),
        n_steps=UPDATES,
        n_steps_per_epoch=UPDATES,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=lambda *_: times.append(time.perf_counter()),
    )
    cql.save_policy(str(folder / "policy.pt"))
    return (len(times) - 1) / (times[-1] - times[0])


if __name__ == "__main__":
    print(measure(Path(sys.argv[1]), int(sys.argv[2])))
