"""How collecting and updating take turns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass
class Pace:
    """A run is a lead-in without updates, then rounds of one collection and its updates.

    It is the same on all ranks. `budget` arguments are the vector steps that may still be taken.
    """

    num_envs: int
    env_steps_per_collect: int
    updates_per_collect: int
    sharing_ranks: int = 1
    """The ranks that take a collection's or the warm-up's env steps between them."""
    warmup_steps_left: int = 0
    """Vector steps still to be taken at random before the first round."""
    fill_steps_left: int = 0
    """Vector steps still to be taken by the policy before there is anything to sample."""
    updates_left_in_round: int = 0
    env_steps_ahead: int = 0
    """Rounding up to whole vector steps is taken off the next collection, to keep the ratio."""
    steps_stored: int = 0
    """Vector steps of the collection under way that are stored already, and not yet counted."""

    @property
    def width(self) -> int:
        """The env steps that one vector step counts for."""
        return self.num_envs * self.sharing_ranks

    def lead_in(self, warmup_env_steps: int, n_step: int) -> None:
        self.warmup_steps_left = math.ceil(warmup_env_steps / self.width)
        self.fill_steps_left = max(0, n_step - 1 - self.warmup_steps_left)

    def resume_empty(self, saved: dict[str, int], n_step: int, budget: int) -> None:
        """Go on with an empty buffer, which the policy refills for as long as a warm-up takes."""
        self.fill_steps_left = max(n_step, min(self.warmup_steps_left, budget - 1))
        self.warmup_steps_left = 0
        self.updates_left_in_round = saved["updates_left_in_round"]
        self.env_steps_ahead = saved["env_steps_ahead"]

    def resume_full(self, saved: Mapping[str, int], *, refill_steps: int) -> None:
        """Go on with the saved buffer. `refill_steps` are for a rank that got none of it."""
        self.warmup_steps_left = saved["warmup_steps_left"]
        self.updates_left_in_round = saved["updates_left_in_round"]
        self.steps_stored = saved["steps_stored"]
        self.fill_steps_left = saved["fill_steps_left"]
        if refill_steps:
            self.fill_steps_left = max(self.fill_steps_left, refill_steps + self.steps_stored)

    def drop_round(self) -> None:
        """For a rollout that is lost, and cannot be refilled with other steps."""
        self.updates_left_in_round = self.steps_stored = 0

    def steps_due(self, budget: int) -> int:
        """The vector steps to take before the next update: the lead-in, and a round's."""
        lead_in = self.warmup_steps_left + self.fill_steps_left
        if self.updates_left_in_round:
            return lead_in
        owed = self.env_steps_per_collect - self.env_steps_ahead
        return lead_in + max(0, min(budget - lead_in, math.ceil(owed / self.width)))

    def count_stored_steps(self) -> int:
        """Once all that were due are stored. Returns their number."""
        stored = self.steps_stored
        if not self.updates_left_in_round:
            in_round = stored - self.warmup_steps_left - self.fill_steps_left
            owed = self.env_steps_per_collect - self.env_steps_ahead
            self.env_steps_ahead = max(0, in_round * self.width - owed)
            self.updates_left_in_round = self.updates_per_collect
        self.warmup_steps_left = self.fill_steps_left = self.steps_stored = 0
        return stored

    def updates_left(self, budget: int) -> int:
        for_rounds = max(0, budget - self.warmup_steps_left - self.fill_steps_left)
        env_steps = for_rounds * self.width + self.env_steps_ahead
        rounds = -(-env_steps // self.env_steps_per_collect)
        return self.updates_left_in_round + rounds * self.updates_per_collect
