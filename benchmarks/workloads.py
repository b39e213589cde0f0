"""The work that every contender does: the same env, network, batch and replay ratio."""

from dataclasses import dataclass
from typing import Any

PLAIN_DQN: dict[str, Any] = {
    "gamma": 0.99,
    "target_rule": "max",
    "loss": "huber",
    "lr_scheduler": None,
    "dueling": False,
    "distribution": None,
    "augmentation": None,
    "scale_observations": False,
    "scale_rewards": False,
}
"""The arguments that make our `DQN` Stable-Baselines3's, on any env."""


@dataclass(frozen=True)
class Workload:
    env: str
    hidden_sizes: tuple[int, ...] | None
    """`None` is the three-convolution Atari network."""
    batch_size: int
    env_steps_per_collect: int
    updates_per_collect: int
    env_steps_per_refresh: int
    step_size: float
    timed_env_steps: int
    warmup_env_steps: int = 1024
    buffer_size: int = 10_000
    epsilon: float = 0.05
    max_gradient_norm: float = 10.0
    """Stable-Baselines3 always clips, so all do."""
    device: str = "cpu"
    num_envs: int = 1

    @property
    def is_atari(self) -> bool:
        return self.hidden_sizes is None

    @property
    def untimed_env_steps(self) -> int:
        """The warm-up and the first updates, which pay for lazy set-up."""
        return self.warmup_env_steps + max(self.env_steps_per_collect, 40)

    @property
    def total_env_steps(self) -> int:
        return self.untimed_env_steps + self.timed_env_steps

    @property
    def updates_per_refresh(self) -> int:
        return self.env_steps_per_refresh * self.updates_per_collect // self.env_steps_per_collect


WORKLOADS = {
    "cartpole-small": Workload("CartPole-v1", (120, 84), 128, 10, 1, 500, 2.5e-4, 10_000, 1000),
    "cartpole-ten": Workload(
        "CartPole-v1", (120, 84), 128, 10, 1, 500, 2.5e-4, 10_000, 1000, num_envs=10
    ),
    "cartpole-wide": Workload("CartPole-v1", (256, 256), 64, 256, 128, 256, 2.3e-3, 3072),
    "pong": Workload("PongNoFrameskip-v4", None, 32, 4, 1, 1000, 1e-4, 800, 512),
}
