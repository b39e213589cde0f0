"""Evaluation over the course of a fit: what it may cost, and the verdict at its end."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_rl._lightning.metrics import announce, log_scalars
from lightning_rl.checkpoints import storing
from lightning_rl.checkpoints.callback import RunCheckpoints
from lightning_rl.data.evaluation.curve import Curve
from lightning_rl.data.evaluation.episodes import Played
from lightning_rl.data.evaluation.evaluator import Evaluator
from lightning_rl.data.evaluation.spending import SHARE_OF_VALIDATIONS, Allowance
from lightning_rl.data.evaluation.verdict import Score, in_words
from lightning_rl.types import Policy

CURVE_NAME = "learning_curve.png"
_SHARE_OF_THE_RESULT, _SHARE_OF_RANDOM = 0.06, 0.03
_MOST_STEPS = 100_000  # Other ranks wait meanwhile.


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

    def can_afford(self, training_steps: int) -> bool:
        """Whether one more validation would keep to their share."""
        return self.env_steps + self.latest_cost <= SHARE_OF_VALIDATIONS * training_steps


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
        savers = self.trainer.checkpoint_callbacks
        best = next((s.best_model_path for s in savers if isinstance(s, RunCheckpoints)), "")
        with _weights_of(best, self.trainer):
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
        if (played := self.evaluator.latest) is None:  # The test had a loader of its own.
            return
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
        allowance = Allowance(min(steps, _MOST_STEPS))
        return self.evaluator.play_alone(policy, self.seed, allowance, self.cap)


@contextmanager
def _weights_of(path: str, trainer: Trainer) -> Iterator[None]:
    """On the run's device, from which Lightning has already moved the module."""
    module = trainer.lightning_module
    final, device = copy.deepcopy(module.state_dict()), module.device
    try:
        if path:
            module.load_state_dict(storing.read_file(path)["state_dict"], strict=False)
        module.to(trainer.strategy.root_device)
        yield
    finally:
        module.to(device).load_state_dict(final)
