"""The `Feed` of `OnlineDataModule`: steps are kept, and sampled again and again."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer

from lightning_rl._utils.seams import State
from lightning_rl.data.recipe import Recipe
from lightning_rl.data.sources.exploration import with_exploration
from lightning_rl.steps import Steps
from lightning_rl.types import Policy


class ReplayFeed:
    """`greedy` tells which actions explored, if returns are cut at those."""

    def __init__(
        self, trainer: Trainer, recipe: Recipe, gamma: float, seed: int, greedy: Policy | None
    ) -> None:
        self._trainer, self._recipe, self._greedy = trainer, recipe, greedy
        self.replay = recipe.new_replay(trainer, gamma, seed)
        self.rows_for_a_batch = recipe.n_step
        self._anneal = recipe.annealing(trainer)

    @property
    def is_empty(self) -> bool:
        return len(self.replay.buffer) == 0

    def settle(self) -> None:
        errors = getattr(self._trainer.lightning_module, "latest_priorities", None)
        self.replay.settle_priorities(errors)

    def add(self, steps: Steps, *, is_random: bool) -> None:
        storage = self.replay.storage
        if self._recipe.cut_at_exploration:
            greedy = None if is_random else self._greedy
            steps = with_exploration(steps, greedy, storage.steps.latest_masks())
        storage.add(steps.for_learning(clip_rewards=self._recipe.clip_rewards))

    def interrupt(self) -> None:
        self.replay.storage.steps.interrupt()

    def next_batch(self, batches_left_in_round: int, progress: float) -> Any:
        self._anneal(progress)
        return self.replay.next_batch(batches_left_in_round=batches_left_in_round)

    def scalars(self) -> dict[str, float]:
        buffer = self.replay.buffer
        return {"train/buffer_fill": len(buffer) / buffer.storage.max_size}

    def state_dict(self) -> State:
        self.settle()
        transforms = self._recipe.parts.transforms_state()
        return {"replay": self.replay.state_dict(), "transforms": transforms}

    def restore(self, states: Sequence[State], rank: int, ranks: int) -> None:
        if len(states) == ranks:
            self.replay.load_state_dict(states[rank]["replay"])
        else:
            for state in states:
                self.replay.storage.take_share(state["replay"], rank, ranks)
        self._recipe.parts.restore_transforms(states[rank % len(states)].get("transforms", {}))
