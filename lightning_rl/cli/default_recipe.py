"""The settings that `dqn/default` derives from the env and the budget."""

import warnings
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from jsonargparse import Namespace

from lightning_rl._utils.config_files import find_config, read_config
from lightning_rl._utils.yaml_text import read_value
from lightning_rl.cli.arguments import CONFIG_FLAGS, values_of
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.users_vector import UsersVectorEnv
from lightning_rl.errors import ConfigurationError, require_count
from lightning_rl.networks.encoders import convolutions_for
from lightning_rl.spaces import Spaces

NAME = "dqn/default"
_ENVS = 8
_LEAST_UPDATES = 6_000
_MOST_BUFFER_BYTES = 2 * 10**9
_VALIDATIONS = 10
_HOLD = 32
# No two screens are alike, so a network that sees each often learns the noise in its target.
_FOR_SCREENS = {"batch_size": 32, "updates_per_collect": 1, "n_step": 1}


def with_default_config(args: list[str]) -> list[str]:
    """A `fit` that is told of no model gets this recipe, or that for a log, under its flags."""
    if args[:1] != ["fit"] or any(
        arg.startswith(("--model=", "--model.class_path", "--model.help", "--data.help"))
        or arg in ("--model", "--help", "-h")
        for arg in args
    ):
        return args
    configs = []
    for name in values_of(CONFIG_FLAGS, args):
        is_inline = name.lstrip().startswith("{")
        if not is_inline and not find_config(name).is_file():
            return args
        configs.append(read_value(name) if is_inline else read_config(find_config(name)))
        if _names_a_model(configs[-1]):
            return args
    has_data = any(arg.startswith("--data") for arg in args) or any("data" in c for c in configs)
    if not has_data and any(arg.startswith("--print_config") for arg in args):
        return args
    name = "offline/cql" if values_of(("--data.source",), args) else NAME
    return ["fit", f"--config={name}", *args[1:]]


def _names_a_model(config: Any) -> bool:
    model = config.get("model", {}) if isinstance(config, dict) else None
    return not isinstance(model, dict) or "class_path" in model or "config" in config


def place_after_default(args: list[str]) -> int | None:
    """Where the derived settings go among the arguments, so that the user's own override them."""
    for index in range(1, len(args) + 1):
        named = values_of(CONFIG_FLAGS, args[:index])[-1:]
        if (
            named
            and not named[0].lstrip().startswith("{")
            and find_config(named[0]) == find_config(NAME)
        ):
            return index
    return None


class _Env(NamedTuple):
    spaces: Spaces
    frame_stack: int
    placing: dict[str, Any]


def derive(settings: Namespace) -> dict[str, Any]:
    """As a config. `settings` are those of the recipe with the user's on top."""
    data = settings.data.init_args
    if "env" not in data:
        raise ConfigurationError(f"{NAME} needs an env. Add --data.env, or name another config.")
    for name in ("total_env_steps", "env_steps_per_collect"):
        require_count(name, data[name])
    env, budget = _look_at(data), data.total_env_steps
    warmup = min(max(budget // 40, 1_000), budget // 5, 50_000)
    step_bytes = env.spaces.observation_bytes // env.frame_stack
    rounds = max(1, (budget - warmup) // data.env_steps_per_collect)
    updates_per_collect = min(max(1, round(_LEAST_UPDATES / rounds)), data.env_steps_per_collect)
    has_screens = _has_screens(env.spaces.network_shape)
    derived = {
        **env.placing,
        "warmup_env_steps": warmup,
        "buffer_size": max(1, min(budget, 1_000_000, _MOST_BUFFER_BYTES // step_bytes)),
        "updates_per_collect": updates_per_collect,
        "val_episodes": min(max(budget // 2_000, 10), 50),
        "max_eval_episode_steps": min(max(budget // 20, 1_000), 27_000),
        "warmup_hold": _HOLD if data.collector is None else 1,
        **(_FOR_SCREENS if has_screens else {}),
    }
    return {
        "data": {"init_args": derived},
        "epsilon": {"env_steps": max(1, budget * 3 // 10)},
        "trainer": {
            "val_check_interval": 1 / _VALIDATIONS,
            "accelerator": "auto" if has_screens else "cpu",
        },
    }


def _has_screens(shape: Any) -> bool:
    """Any smaller network is quicker on the CPU."""
    shapes = shape.values() if isinstance(shape, dict) else [shape]
    return any(len(convolutions_for(each)) > 1 for each in shapes)


def _look_at(data: Namespace) -> _Env:
    source = EnvSource(data.env, data.env_kwargs, data.wrappers, None, Reading.of(data.as_dict()))
    workers = max(0, data.env_workers)
    source.use_workers(workers, one_env_each=True)
    with warnings.catch_warnings(action="ignore"):
        with closing(source.make(1)) as envs:
            spaces, frame_stack = envs.spaces, envs.frame_stack
            if envs.num_envs > 1 or isinstance(envs, UsersVectorEnv):
                return _Env(spaces, frame_stack, {"num_envs": envs.num_envs})
        placing: dict[str, Any] = {"num_envs": min(max(_ENVS, workers), data.total_env_steps)}
        if data.single_instance or not _allows_two(source):
            placing = {"num_envs": 1, "single_instance": True}
        elif workers:
            source.use_workers(1, one_env_each=False)
            placing = placing if _allows_two(source) else {"num_envs": workers}
    return _Env(spaces, frame_stack, placing)


def _allows_two(source: EnvSource) -> bool:
    """Whether a second env can be built and reset while the first runs."""
    with ExitStack() as opened:
        if not source.workers:
            opened.enter_context(closing(source.make(1))).reset({0: 0})
        count = 2 if source.workers else 1
        try:
            opened.enter_context(closing(source.make(count))).reset(dict.fromkeys(range(count), 0))
        except Exception:
            return False
    return not source.repeats_an_env


def summary(settings: Namespace, observation_shape: Any) -> str:
    """What the run will use, whoever chose it."""
    data, epsilon = settings.data.init_args, settings.get("epsilon")
    shapes = (
        observation_shape
        if isinstance(observation_shape, dict)
        else {"observation": observation_shape}
    )
    encoders = ", ".join(
        f"{name} {shape} through {len(layers)} convolution(s)"
        if (layers := convolutions_for(shape))
        else f"{name} {shape} through a dense layer"
        for name, shape in shapes.items()
    )
    names = (
        "total_env_steps",
        "num_envs",
        "warmup_env_steps",
        "warmup_hold",
        "buffer_size",
        "batch_size",
        "n_step",
        "env_steps_per_collect",
        "updates_per_collect",
        "val_episodes",
        "max_eval_episode_steps",
    )
    chosen = {f"data.{name}": data[name] for name in names}
    chosen["epsilon.env_steps"] = epsilon and epsilon.get("init_args", epsilon).get("env_steps")
    chosen["trainer.val_check_interval"] = settings.trainer.val_check_interval
    chosen["trainer.accelerator"] = settings.trainer.accelerator
    lines = [f"{NAME} has chosen these settings. A flag of the same name overrides each."]
    lines += [f"  {name}: {value}" for name, value in chosen.items()]
    if data.single_instance:
        lines.append("  data.single_instance: true, as only one env can exist at a time")
    if str(settings.model.init_args.get("network.class_path")).endswith(".Encoders"):
        lines.append(f"  The network takes {encoders}.")
    return "\n".join(lines)
