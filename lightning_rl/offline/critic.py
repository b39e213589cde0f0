"""Fresh members for a log, to judge a policy that brings none of its own."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_rl._utils.seeds import Stream, chance_of_its_own, derive_seed
from lightning_rl.data.stream import Loader
from lightning_rl.modules import DQN
from lightning_rl.networks.folds import Folds
from lightning_rl.offline.cross_fitting import CrossFitting
from lightning_rl.offline.log import Log
from lightning_rl.offline.split import Split
from lightning_rl.types import Array, Transition

_FOLDS, _FEWEST_FOLDS, _ROWS_OF_A_FOLD = 5, 3, 50


def split_of(log: Log, seed: int, known: Array | None = None, count: int | None = None) -> Split:
    count = count or int(np.clip(log.episodes, _FEWEST_FOLDS, _FOLDS))
    return Split.drawn(log, count, np.random.default_rng(seed), known)


def fit_critic(split: Split, gamma: float, seed: int, updates: int) -> Folds:
    """With the split's `next_actions`, its `best` Q-values are those of that policy: this is fitted
    Q evaluation (Le et al. 2019), as Q-learning in which no other action is legal."""
    log, count = split.log, split.count
    rng = np.random.default_rng(seed := derive_seed(seed, Stream.VALIDATION))

    def batches() -> Iterator[Transition]:
        for _ in range(updates):
            yield split.batch(split.draw(rng, 1, count * _ROWS_OF_A_FOLD))

    with chance_of_its_own(seed), _quiet(), torch.inference_mode(False), torch.enable_grad():
        model = DQN(
            log.spaces.network_shape,
            log.spaces.require_discrete_actions(),
            gamma=gamma,
            folds=count,
        )
        model.use_recipe("log")
        model.spaces = log.spaces
        trainer = Trainer(
            accelerator="cpu",
            devices=1,
            plugins=LightningEnvironment(),  # It is no rank of a job around it.
            max_epochs=1,
            barebones=True,
            callbacks=[CrossFitting(split)],
        )
        trainer.fit(model, Loader(batches, updates))
    assert isinstance(model.network, Folds)
    return model.network


@contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.INFO + (before := logging.root.manager.disable))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
