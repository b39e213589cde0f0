"""The limits on counts, which docs/limits.md states. Each is far above what a real run needs."""

from lightning_rl.errors import require_count

LIMITS = {
    "total_env_steps": 10**15,
    "updates_per_collect": 1_000_000,
    "num_envs": 65_536,
    "batch_size": 10_000_000,
    "n_step": 100_000,
    "discrete_values": 2**24,  # Up to here a float32 holds an index exactly.
    "joint_actions": 65_536,
    "env_workers": 1_024,
    "episodes": 1_000_000,
    "replayed_steps": 1_000_000,
    "clip_steps": 100_000,
    "outputs_per_action": 10_000,
    "threads": 4_096,
    "devices": 4_096,
    "jobs": 4_096,
    "trials": 100_000,
}


def require_size(name: str, value: object, limit: str | None = None, *, minimum: int = 1) -> int:
    """`value` as a count within the limit of its `name`, or within another that is named."""
    return require_count(name, value, minimum=minimum, maximum=LIMITS[limit or name])
