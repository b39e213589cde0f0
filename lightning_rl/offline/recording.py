"""Playing a policy's episodes, to keep them as a log."""

import itertools
from collections.abc import Iterator

import numpy as np

from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl.data.evaluation.episodes import play
from lightning_rl.envs.vector import Envs
from lightning_rl.policies import Actor
from lightning_rl.steps import Steps
from lightning_rl.types import Array, Policy


def record_episodes(
    envs: Envs, policy: Policy, seed: int, *, env_steps: int, max_episode_steps: int
) -> Iterator[tuple[Steps, Array | None]]:
    """Each episode of the first env with its first action mask, until `env_steps` are taken."""
    for number in itertools.count():
        episode_seed = derive_seed(seed, Stream.RECORDING, number)
        envs.reset(dict.fromkeys(range(envs.num_envs), episode_seed))
        actor = Actor(policy, np.random.default_rng([episode_seed, Stream.POLICY]))
        rows, first_mask = [], envs.action_mask
        for observation, action, outcome in play(envs, actor, min(max_episode_steps, env_steps)):
            rows.append((observation, action, *outcome))
            if outcome.terminated[0] or outcome.truncated[0]:
                break
        steps = Steps._make(None if each is None else each[:, :1] for each in Steps.stack(rows))
        steps.truncated[-1] |= ~steps.terminated[-1]
        yield steps, None if first_mask is None else first_mask[0]
        if not (env_steps := env_steps - len(rows)):
            return
