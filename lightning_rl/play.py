"""Watching a trained policy play."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from lightning.pytorch import LightningDataModule

from lightning_rl._utils import files
from lightning_rl._utils.clips import as_gif
from lightning_rl._utils.files import output_path
from lightning_rl._utils.seeds import Stream, chance_of_its_own, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints import storing
from lightning_rl.checkpoints.trust import require_no_code_beside, users_modules
from lightning_rl.data.defaults import EPISODE_CAP
from lightning_rl.data.evaluation.episodes import film_episode, play_episodes
from lightning_rl.envs.saved import for_evaluation, saved_source
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError, require_count
from lightning_rl.modules import DQN, PQN, NeuralTD, load_any_module
from lightning_rl.types import Episodes

__all__ = ["play"]


def play(
    ckpt_path: str,
    *,
    output: str | None = None,
    episodes: int = 3,
    seed: int = 0,
    env: str | None = None,
    max_episode_steps: int | None = None,
    max_clip_steps: int = 500,
    overwrite: bool = False,
    trust: bool = False,
) -> Episodes:
    """Let a checkpoint play as in a test, print the scores, and film the first episode.

    Args:
        ckpt_path: A policy's checkpoint, such as best.ckpt.
        output: The GIF to write. By default play.gif, if the env renders.
        episodes: Episodes to play.
        seed: Seeds the episodes.
        env: An id or a factory's path, in place of the saved env and its wrappers.
        max_episode_steps: Env steps that end an episode. By default as in the run's tests.
        max_clip_steps: Env steps in the GIF.
        overwrite: Replace the output if it exists.
        trust: Allow imports from the checkpoint's own folder.
    """
    require_size("--episodes", episodes, "episodes")
    require_size("--max_clip_steps", max_clip_steps, "clip_steps")
    require_count("--seed", seed, minimum=0)
    path = output_path(output, default="play.gif", overwrite=overwrite)
    if path.suffix.lower() != ".gif":
        raise ConfigurationError(f"--output must end in .gif, but is {output}.")
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")  # Else pygame looks for a screen, and complains.
    with saved_policy(ckpt_path, trust=trust) as (model, data):
        source = saved_env(ckpt_path, for_evaluation(data), env)
        if max_episode_steps is None:
            max_episode_steps = data.get("max_eval_episode_steps", EPISODE_CAP)
        cap = require_size("--max_episode_steps", max_episode_steps, "total_env_steps")
        policy, epsilon = model.greedy_policy, data.get("eval_epsilon", 0.0)
        seeds = [derive_seed(seed, Stream.TEST, episode) for episode in range(episodes)]
        with chance_of_its_own(seeds[0]), closing(source.make(1)) as envs:
            model.set_spaces(envs.spaces.description)
            played = play_episodes(
                envs, policy, seeds, max_steps=cap, epsilon=epsilon, warn_if_cut=False
            ).episodes
        for number, (score, length) in enumerate(zip(played.score, played.length, strict=True), 1):
            cut = " (--max_episode_steps)" if length == cap else ""
            print(f"Episode {number}: score {score:g} in {int(length):,} env steps{cut}")
        print(f"Mean score: {played.score.mean():g}")

        try:
            frames = film_episode(
                source, policy, seeds[0], max_steps=max_clip_steps, epsilon=epsilon
            )
        except ConfigurationError as error:
            if output is not None:
                raise
            print(f"No GIF is written. {error}", file=sys.stderr)
        else:
            files.write_whole(lambda file: file.write(as_gif(frames)), path)
            print(f"Wrote {len(frames):,} env steps of episode 1 to {path}")
    return played


@contextmanager
def saved_policy(ckpt_path: str, *, trust: bool) -> Iterator[tuple[DQN | PQN, dict[str, Any]]]:
    """The module and its datamodule's settings. Inside, the user's own modules can be imported."""
    with users_modules([ckpt_path], trusted=trust):
        model = load_any_module(ckpt_path)
        if isinstance(model, NeuralTD):
            raise ConfigurationError(f"{ckpt_path} holds values and no policy. Use `predict`.")
        checkpoint = storing.read_file(ckpt_path)
        yield model, checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {})


def saved_env(ckpt_path: str, data: dict[str, Any], env: str | None) -> EnvSource:
    """The env that `data` describes, unless the user names another."""
    if env is None:
        require_no_code_beside(ckpt_path, data)
    with storing.reading_entries():
        return saved_source(data, env)
