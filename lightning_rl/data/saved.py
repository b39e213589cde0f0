"""A datamodule's arguments, read back from a checkpoint that must run no other code."""

from typing import Any

from lightning_rl.data.fixed_policies import require_harmless
from lightning_rl.data.replay.priorities import PrioritySampler
from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.saved import require_only_envs
from lightning_rl.errors import CheckpointError


def rebuilt_arguments(saved: dict[str, Any]) -> dict[str, Any]:
    for name, value in saved.items():
        if "'<" in repr([value]) or (name == "replay_buffer" and value):
            raise CheckpointError(
                f"The checkpoint holds only the name of its {name}. Pass it again: "
                f"load_from_checkpoint(path, {name}=...)."
            )
    require_only_envs(saved.get("env", ""), saved.get("wrappers") or ())
    require_only_envs(saved.get("eval_env") or "")
    require_harmless(saved.get("policy") or "uniform")
    parts = {"atari": AtariOptions, "sampler": PrioritySampler}
    return saved | {name: part(**saved[name]) for name, part in parts.items() if saved.get(name)}
