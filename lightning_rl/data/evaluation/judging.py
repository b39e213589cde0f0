"""Evaluation over the course of a fit: what it may cost, and the verdict at its end."""

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_rl._lightning.metrics import announce, log_scalars
from lightning_rl.checkpoints import storing
from lightning_rl.checkpoints.callback import RunCheckpoints
from lightning_rl.data.evaluation.episodes import Played
from lightning_rl.data.evaluation.evaluator import Evaluator
from lightning_rl.data.evaluation.spending import SHARE_OF_VALIDATIONS, Allowance
from lightning_rl.data.evaluation.verdict import Curve, Score, in_words
from lightning_rl.types import Policy

CURVE_NAME = "learning_curve.png"
_SHARE_OF_THE_RESULT, _SHARE_OF_RANDOM = 0.06, 0.03


@dataclass
class Ledger:
    """What a run's validations have cost and found. It is equal on all ranks."""

    env_steps: int = 0
    latest_cost: int = 0
    curve: Curve = field(default_factory=Curve)

    def add(self, played: Played, at_env_step: int) -> None:
        self.latest_cost = round(played.env_steps.sum())
        self.env_steps += self.latest_cost
        self.curve.validation.append([at_env_step, float(played.score.mean())])

    def interval(self, usual: float, training_steps: int) -> float:
        """The batches between validations: as usual, or none while one cannot be afforded."""
        can_afford = self.env_steps + self.latest_cost <= SHARE_OF_VALIDATIONS * training_steps
        return usual if can_afford else sys.maxsize


@dataclass
class Judging:
    """It plays on the first rank alone."""

    trainer: Trainer
    evaluator: Evaluator
    seed: int
    random: Policy
    cap: int | None

    def after_fit(
        self, policy: Policy, ledger: Ledger, env_steps: int, training_scores: Sequence[float]
    ) -> None:
        saver = self.trainer.checkpoint_callback
        best = saver.best_model_path if isinstance(saver, RunCheckpoints) else ""
        with _weights_of(best, self.trainer.lightning_module):
            played = self._play(policy, _SHARE_OF_THE_RESULT * env_steps)
        baseline = self._play(self.random, _SHARE_OF_RANDOM * env_steps)
        score, random = Score(played.score), Score(baseline.score)
        log_scalars(self.trainer, {"best/return": score.mean, "random/return": random.mean})
        cost = ledger.env_steps + round(played.env_steps.sum() + baseline.env_steps.sum())
        name = "On new episodes, " + ("best.ckpt" if best else "the final policy")
        words = in_words(name, score, random, training_scores)
        announce(
            self.trainer,
            f"{words}\nEvaluation took {cost:,} env steps, and training {env_steps:,}.",
        )
        if best:
            ledger.curve.draw(Path(best).with_name(CURVE_NAME), score, random, env_steps)

    def after_test(self) -> None:
        played = self.evaluator.latest
        steps, count = played.env_steps.sum(), len(played.score)
        wanted = (
            Allowance(0, max(count, 40), steps) if self.evaluator.test_episodes == "auto" else count
        )
        baseline = self.evaluator.play_alone(self.random, self.seed, wanted, self.cap)
        words = in_words("The policy", Score(played.score), Score(baseline.score))
        announce(
            self.trainer,
            f"{words}\nThe test took {steps + baseline.env_steps.sum():,.0f} env steps.",
        )

    def _play(self, policy: Policy, steps: float) -> Played:
        return self.evaluator.play_alone(policy, self.seed, Allowance(steps), self.cap)


@contextmanager
def _weights_of(path: str, module: Any) -> Iterator[None]:
    final = copy.deepcopy(module.state_dict())
    try:
        if path:
            module.load_state_dict(storing.read_file(path)["state_dict"], strict=False)
        yield
    finally:
        module.load_state_dict(final)
