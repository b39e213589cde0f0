"""`play`: lets a checkpoint play greedily, prints the scores, and films the first episode."""

import os
import sys
from contextlib import closing
from pathlib import Path

from lightning.pytorch import LightningDataModule

from lightning_rl._utils import files
from lightning_rl._utils.clips import as_gif
from lightning_rl._utils.seeds import Stream, chance_of_its_own, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints import storing
from lightning_rl.cli.parser import Parser
from lightning_rl.data.evaluation.episodes import film_episode, play_episodes
from lightning_rl.envs.saved import saved_source
from lightning_rl.errors import ConfigurationError, require_count
from lightning_rl.modules import NeuralTD, load_any_module

_LIMITS = {
    "episodes": "episodes",
    "max_episode_steps": "total_env_steps",
    "max_clip_steps": "clip_steps",
}


def run(args: list[str]) -> None:
    parser = Parser(prog="lightning-rl play", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--ckpt_path", required=True, help="A policy's checkpoint, such as best.ckpt."
    )
    parser.add_argument(
        "--output", help="The GIF to write. By default play.gif, if the env renders."
    )
    parser.add_argument("--episodes", type=int, default=3, help="Episodes to play.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the episodes.")
    parser.add_argument("--env", help="An id or a factory's path, for the saved env and wrappers.")
    parser.add_argument(
        "--max_episode_steps", type=int, default=27_000, help="Env steps that end an episode."
    )
    parser.add_argument("--max_clip_steps", type=int, default=500, help="Env steps in the GIF.")
    parser.add_argument(
        "--trust", action="store_true", help="Allow imports from the checkpoint's own folder."
    )
    options = parser.parse_args(args)
    for name, limit in _LIMITS.items():
        require_size(f"--{name}", options[name], limit)
    path = files.local_path(options.output or "play.gif", "--output")
    seed = require_count("--seed", options.seed, minimum=0)
    if options.output and Path(options.output).suffix.lower() != ".gif":
        raise ConfigurationError(f"--output must end in .gif, but is {options.output}.")

    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")  # Else pygame looks for a screen, and complains.
    model, checkpoint = load_any_module(options.ckpt_path), storing.read_file(options.ckpt_path)
    if isinstance(model, NeuralTD):
        raise ConfigurationError(f"{options.ckpt_path} holds values and no policy. Use `predict`.")
    settings = checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {})
    with storing.reading_entries():
        source = saved_source(settings, options.env)
    seeds = [derive_seed(seed, Stream.TEST, episode) for episode in range(options.episodes)]
    policy, most_steps = model.greedy_policy, options.max_episode_steps
    with chance_of_its_own(seeds[0]), closing(source.make(1)) as envs:
        model.set_spaces(envs.spaces.description)
        played = play_episodes(envs, policy, seeds, max_steps=most_steps, warn_if_cut=False)
    for number, (score, length) in enumerate(zip(*played, strict=True), 1):
        cut = " (--max_episode_steps)" if length == most_steps else ""
        print(f"Episode {number}: score {score:g} in {int(length):,} env steps{cut}")
    print(f"Mean score: {played.score.mean():g}")

    try:
        frames = film_episode(source, policy, seeds[0], max_steps=options.max_clip_steps)
    except ConfigurationError as error:
        if options.output:
            raise
        print(f"No GIF is written. {error}", file=sys.stderr)
        return
    files.write_whole(lambda file: file.write(as_gif(frames)), path)
    print(f"Wrote {len(frames):,} env steps of episode 1 to {path}")
