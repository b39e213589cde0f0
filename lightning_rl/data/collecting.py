"""From the arguments that say how steps are gathered to the source that gathers them."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from torchrl.collectors import BaseCollector

from lightning_rl._torchrl.parts import TorchRLParts
from lightning_rl.data.pace import Pace
from lightning_rl.data.sources.collector import LeanCollector
from lightning_rl.data.sources.late_restarts import LateRestartCollector
from lightning_rl.envs.source import EnvSource
from lightning_rl.spaces import Spaces
from lightning_rl.types import Policy


@dataclass(frozen=True)
class Collecting:
    env: EnvSource
    spaces: Spaces
    num_envs: int
    warmup_hold: int = 1
    parts: TorchRLParts = field(default_factory=TorchRLParts)

    def shared_among(self, ranks: int) -> Self:
        """One rank's share of each count, rounded up. Envs that come as a batch stay whole."""
        envs_are_given = self.env.is_batch or isinstance(self.parts.collector, BaseCollector)
        return self if envs_are_given else replace(self, num_envs=-(-self.num_envs // ranks))

    def new_source(self, policies: list[Policy], seed: int, pace: Pace, rows_left: int) -> Any:
        collector = LeanCollector if self.parts.collector is None else self.parts.collector
        if isinstance(collector, type) and issubclass(collector, LeanCollector):
            envs = self.env.make_for_training(self.num_envs)
            steps = -(-pace.env_steps_per_collect // pace.sharing_ranks)
            collector = LateRestartCollector if envs.restarts_late else collector
            return collector(envs, policies[0], frames_per_batch=steps, seed=seed)
        return self.parts.source(self.env, self.spaces, policies, seed, pace, rows_left)
