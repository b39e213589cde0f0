"""When each member of `Folds` stops learning, and which policy it then takes."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lightning_rl._lightning.metrics import announce, datamodule_of
from lightning_rl.modules.fold_losses import STOPPING, fold_loss, lesson_of
from lightning_rl.networks.folds import CANDIDATES, PARTS, Folds
from lightning_rl.networks.rescaling import learn_scales
from lightning_rl.offline.findings import judge_of
from lightning_rl.offline.log import pieces
from lightning_rl.offline.split import Split
from lightning_rl.types import Array

_EARLY_CHECKS = set(itertools.accumulate(range(17), lambda n, _: math.ceil(n * 1.25), initial=5))
_UPDATES_BETWEEN_CHECKS, _STEPS_PER_UPDATE = 400, 500
_PATIENCE, _LEAST_UPDATES, _STANDARD_ERRORS = 3, 200, 2.5
_STEPS_IN_A_CHOICE = 50_000


class CrossFitting(Callback):
    """Keeps each member's weights where its held-out loss is lowest. Once two thirds of the updates
    have brought no clear fall, it ends the run, and each member chooses among its candidates.

    `split` is by default the datamodule's.
    """

    def __init__(self, split: Split | None = None) -> None:
        self._given = split

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._updates = trainer.global_step
        if not isinstance(network := pl_module.network, Folds):
            return
        self._split: Split = self._given or datamodule_of(trainer).split
        self._last = trainer.estimated_stepping_batches
        network.looks_ahead = self._split.log.looks_ahead
        if not trainer.global_step:
            if not network.has_units:
                _learn_units(network, self._split, pl_module.gamma, pl_module.hparams.scale_rewards)
                pl_module.target_network.load_state_dict(network.state_dict())
            network.kept_at.zero_()
        checks = (n for n in range(trainer.global_step, 0, -1) if self._is_check(n))
        network.learning = _still_learning(network, next(checks, 0), len(self._split.log))
        trainer.should_stop |= not network.learning

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        updates, network = trainer.global_step, pl_module.network
        if updates == self._updates or not isinstance(network, Folds):
            return
        self._updates, is_last = updates, updates >= self._last
        if not (is_last or self._is_check(updates)):
            return
        self._keep_the_better(trainer, pl_module, network)
        if (
            learning := _still_learning(network, updates, len(self._split.log))
        ) != network.learning:
            network.learning = learning  # Any new object would have a compiled update made anew.
        if not network.learning:
            trainer.should_stop = True
        if self._given or (network.learning and not is_last):
            return
        if not is_last:
            announce(trainer, f"\nThe held-out losses have stopped falling, at update {updates:,}.")
        if trainer.is_global_zero:
            _choose(network, self._split, pl_module.gamma)
        for buffer in network.choice, network.effects:
            buffer.copy_(trainer.strategy.broadcast(buffer.cpu()))

    def _is_check(self, updates: int) -> bool:
        """A small log is learnt by heart within a few hundred updates, so those are watched."""
        is_early = updates in _EARLY_CHECKS and updates * _STEPS_PER_UPDATE > len(self._split.log)
        return is_early or updates % _UPDATES_BETWEEN_CHECKS == 0

    @torch.no_grad()
    def _keep_the_better(self, trainer: Trainer, module: Any, network: Folds) -> None:
        """Both sets of weights are held to the same targets, as those move."""
        gains: dict[str, list[Tensor]] = {part: [] for part in network.learning}
        for batch in self._split.stopping_batches:
            batch = module.transitions(batch.to(module.device))
            lesson = lesson_of(network, module.target_network, batch, module.gamma, [STOPPING])
            for part in gains:
                loss = partial(fold_loss, part=part, lesson=lesson, td_loss=module.td_loss)
                gains[part].append((loss(network.kept) - loss(network.body)).cpu())
        for part, pieces_of_gain in gains.items():
            gain = torch.cat(pieces_of_gain, 1)
            is_better = gain.sum(1) > 0
            is_clear = gain[is_better].sum() > _STANDARD_ERRORS * gain[is_better].norm()
            is_better, is_clear = trainer.strategy.broadcast((is_better, bool(is_clear)))
            is_better = is_better.to(module.device)
            pairs = zip(
                *(w.get_submodule(part).parameters() for w in (network.kept, network.body)),
                strict=True,
            )
            for kept, learnt in pairs:
                kept.copy_(torch.where(is_better[:, None, None], learnt, kept))
            if is_clear:
                network.kept_at[PARTS.index(part)] = trainer.global_step


def _still_learning(network: Folds, updates: int, steps: int) -> list[str]:
    parts = zip(PARTS[: 2 + network.looks_ahead], network.kept_at.tolist(), strict=False)
    # Rare rewards and long episodes take a few passes through the log to show at all.
    least = max(_LEAST_UPDATES * (1 + 3 * network.looks_ahead), min(2000, steps // 50))
    return [part for part, at in parts if updates < max(_PATIENCE * at, least)]


def _learn_units(network: Folds, split: Split, gamma: float, scales_rewards: bool) -> None:
    log, device = split.log, network.unit.device
    network.has_units.fill_(True)
    count = next(pieces(len(log), log.spaces)).stop
    sample = log.transitions(np.linspace(0, len(log) - 1, count, dtype=int)).to(device)
    learn_scales(network, sample.observation, sample.reward, waits=False, gather=_on_cpu)
    counts = np.bincount(log.column("action"), minlength=network.num_actions) + 0.01
    network.start_from(torch.tensor(counts / counts.sum()))
    if scales_rewards:
        returns, rewards = log.whole_returns(gamma), log.column("reward").astype(float)
        network.center.fill_(returns.mean())
        # Values differ by as much as returns, and an action's effect may be as small as a reward.
        network.unit.fill_(math.sqrt(returns.std() * rewards.std()) or abs(rewards.mean()) or 1)


def _on_cpu(batches: Any) -> list[torch.Tensor]:
    return [batch.cpu() for batch in batches]


def _choose(network: Folds, split: Split, gamma: float) -> None:
    for member in range(network.count):
        judge = judge_of(split, network, gamma, member, _STEPS_IN_A_CHOICE)
        opinion = judge.learnt.before.opinion
        network.effects[member, 0] = (opinion.logged_q - opinion.logged_value).mean(0)
        steps = judge.steps(split.episodes(member, [STOPPING], _STEPS_IN_A_CHOICE))
        count = len(CANDIDATES) - (not network.looks_ahead)
        scores = np.array([judge.scores(judge.candidate(n), steps).fitted for n in range(count)])
        network.choice[member] = _best_of(scores)


def _best_of(scores: Array) -> int:
    """`scores` has a row for each candidate and a column for each episode. One step of improvement
    is the steadiest, so another candidate must beat it by more than a standard error."""
    leads = scores - scores[steadiest := CANDIDATES.index("one_step")]
    sure = leads.mean(1) - leads.std(1) / math.sqrt(leads.shape[1])
    return int(sure.argmax()) if sure.max() > 0 else steadiest
