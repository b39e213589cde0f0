"""The arguments of `OnlineDataModule`: those that the user gave checked, and the rest derived."""

import math
from collections.abc import Mapping
from typing import Any

from lightning_rl._utils.sizes import require_size
from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError, require_between
from lightning_rl.networks.encoders import has_screens
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.actions import FEW_DIMENSIONS

BUDGET = 100_000
EPISODE_CAP = 27_000
ATARI_SCREENS = AtariOptions(
    screen_size=42,
    max_noop_frames=0,
    fire_on_reset=False,
    terminal_on_life_loss=True,
    serve_after_steps=100,
)
ATARI_BUDGET = 250_000
_ON_ATARI = {
    "batch_size": 64,
    "env_steps_per_collect": 32,
    "updates_per_collect": 4,
    "n_step": 5,
    "cut_at_exploration": False,
    "warmup_hold": 1,
    "max_val_episode_steps": EPISODE_CAP,
    "eval_epsilon": 0.001,
}
# No two screens are alike, so a network that sees each often learns the noise in its target.
_ON_SCREENS = {"batch_size": 32, "updates_per_collect": 1, "n_step": 1}
_ENVS, _ATARI_ENVS = 8, 16
_ENV_STEPS_PER_COLLECT = 8
_N_STEP, _BUDGET_FOR_EACH_STEP = 8, 50_000
_LEAST_UPDATES = 6_000
_MOST_TRANSITIONS, _MOST_BUFFER_BYTES = 1_000_000, 2 * 10**9
_HOLD = 32
_ROWS_IN_A_TINY_RUN = 4
_LIMITS = {name: name for name in ("batch_size", "updates_per_collect", "n_step")} | dict.fromkeys(
    (
        *("num_envs", "buffer_size", "env_steps_per_collect", "warmup_env_steps", "warmup_hold"),
        *("max_eval_episode_steps", "max_val_episode_steps"),
    ),
    "total_env_steps",
)


def sorted_out(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The arguments that the user gave, and the names of those left at `auto`."""
    left_open = [
        name for name, each in arguments.items() if isinstance(each, str) and each == "auto"
    ]
    given = {name: each for name, each in arguments.items() if name not in left_open}
    for name, limit in _LIMITS.items():
        if name in given and (given[name] is not None or name not in ("batch_size", "buffer_size")):
            given[name] = require_size(
                name, given[name], limit, minimum=int(name != "warmup_env_steps")
            )
    given["policy_epsilon"] = require_between("policy_epsilon", given["policy_epsilon"], 0, 1)
    _require_agreeing(given)
    return given, left_open


def _require_agreeing(given: Mapping[str, Any]) -> None:
    has_policy, has_collector = given["policy"] is not None, given["collector"] is not None
    places = given["replay_buffer"] is not None, given["buffer_dir"], given["buffer_on_device"]
    needs_ours = given["env_workers"] or given["single_instance"] or given["native_vector"]
    clashes = {
        "warmup_hold needs the default collector and no fixed policy. Set it to 1.": (
            given.get("warmup_hold", 1) > 1 and (has_policy or has_collector)
        ),
        "policy_epsilon needs a policy. For a DQN, use EpsilonDecay.": (
            given["policy_epsilon"] and not has_policy
        ),
        "A fixed policy has no exploration to cut at. Remove either.": (
            given.get("cut_at_exploration") and has_policy
        ),
        "env_workers, single_instance and native_vector need the default collector. Remove "
        "collector.": needs_ours and has_collector,
        "demonstrations need the default buffer and no fixed policy. Remove one of them.": (
            given["demonstrations"] is not None and (has_policy or places[0])
        ),
        "demonstrations mark the batches of our own DQN. Remove as_tensordict.": (
            given["demonstrations"] is not None and given["as_tensordict"]
        ),
        "single_instance allows one env. Set num_envs to 1.": (
            given["single_instance"] and given.get("num_envs", 1) > 1
        ),
        "replay_buffer, buffer_dir and buffer_on_device each place the buffer. Keep one.": (
            sum(map(bool, places)) > 1
        ),
    }
    for message, holds in clashes.items():
        if holds:
            raise ConfigurationError(message)


def _num_envs(given: Mapping[str, Any], env: EnvSource, *, is_alone: bool) -> int:
    """Several, as acting is cheaper in a batch, but no more than a collection or a tiny run has."""
    if env.is_batch or is_alone:
        return env.batch_size
    count = _ATARI_ENVS if env.is_atari else _ENVS
    count = math.gcd(count, given.get("env_steps_per_collect", count))
    most = given["total_env_steps"] // (_ROWS_IN_A_TINY_RUN * given.get("n_step", 1))
    return max(1, min(count, most), given["env_workers"])


def for_online(
    given: Mapping[str, Any], env: EnvSource, spaces: Spaces, frame_stack: int, *, is_alone: bool
) -> dict[str, Any]:
    """All the settings. `given` has the budget, and `is_alone` asks for one env."""
    num_envs = given.get("num_envs") or _num_envs(given, env, is_alone=is_alone)
    budget, is_fixed = given["total_env_steps"], given["policy"] is not None
    warmup = min(max(budget // 40, 1_000), budget // 5, 50_000)
    step_bytes = spaces.observation_bytes // frame_stack
    per_collect = given.get("env_steps_per_collect", _ENV_STEPS_PER_COLLECT)
    rounds = max(1, (budget - warmup) // per_collect)
    cuts = given.get("cut_at_exploration", not is_fixed)
    holds = not is_fixed and given["collector"] is None
    derived = {
        "batch_size": 128,
        "buffer_size": max(1, min(budget, _MOST_TRANSITIONS, _MOST_BUFFER_BYTES // step_bytes)),
        "warmup_env_steps": warmup,
        "warmup_hold": _HOLD if holds else 1,
        "env_steps_per_collect": per_collect,
        "updates_per_collect": min(max(1, round(_LEAST_UPDATES / rounds)), per_collect),
        # A longer return that is not cut would value the exploring policy.
        "n_step": _N_STEP if cuts or is_fixed else 1,
        "cut_at_exploration": cuts,
        **dict.fromkeys(("val_episodes", "test_episodes"), "auto"),
        "max_val_episode_steps": min(max(budget // 20, 1_000), EPISODE_CAP),
        "eval_epsilon": 0.0,
    }
    if spaces.factors and not is_fixed:
        derived["warmup_env_steps"] = max(warmup, min(budget // 10, 10_000))
        dimensions = len(spaces.factors.is_box)
        if dimensions > FEW_DIMENSIONS:
            # Long returns blur what one dimension did, and few would get past all their exploring.
            derived |= {"n_step": 12 // dimensions, "cut_at_exploration": False}
        # Only tasks that take long runs need long returns.
        derived["n_step"] = min(derived["n_step"], budget // _BUDGET_FOR_EACH_STEP)
        # Many held forces throw a body over, and it then learns to move on its back.
        derived["warmup_hold"] = max(1, _HOLD // dimensions**2) if holds else 1
    if env.is_atari:
        derived |= _ON_ATARI | {"warmup_env_steps": min(6_400, budget // 5)}
        derived["buffer_size"] = min(budget, _MOST_TRANSITIONS)
        if "env_steps_per_collect" in given:
            derived["updates_per_collect"] = max(1, per_collect // _ENV_STEPS_PER_COLLECT)
    elif has_screens(spaces.network_shape):
        derived |= _ON_SCREENS
    if given["demonstrations"] is not None:
        derived["warmup_env_steps"] = 0
    rows = budget // num_envs
    derived["n_step"] = max(1, min(derived["n_step"], rows // _ROWS_IN_A_TINY_RUN))
    if "max_eval_episode_steps" in given:
        derived["max_val_episode_steps"] = given["max_eval_episode_steps"]
    return derived | {"num_envs": num_envs, "max_eval_episode_steps": EPISODE_CAP, **given}
