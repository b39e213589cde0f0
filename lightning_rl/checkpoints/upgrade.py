"""All that is known of older files. Each function runs as a file is read, and works in place.

Checkpoints before version 0.2 have the format version 1, and their side files 1 or 2. A setting
that such a file lacks or leaves open had the default of its day, which is written in here.
"""

import contextlib
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_rl._utils.seeds import GlobalChance
from lightning_rl.types import State

FORMAT_VERSION = 3
"""That of checkpoints, side files and a run's config."""

_DQN = {
    "dueling": False,
    "distribution": None,
    "scale_observations": False,
    "scale_rewards": False,
    "cql_alpha": 0.0,
    "augmentation": None,
    "folds": 0,
}
_ONLINE: State = {
    "transform": None,
    "as_tensordict": False,
    "cut_at_exploration": False,
    "observations": "flat",
    "info_keys": [],
    "single_instance": False,
    "warmup_hold": 1,
    "native_vector": False,
    "eval_epsilon": 0.0,
}
_PUBLIC_PATHS = {
    r"(networks|data|envs|callbacks)(\.\w+)+": r"\1",
    r"learning\.(distributions|schedules)": r"\1",
    r"learning\.(augmentation|munchausen)": "q_learning",
    r"learning\.(losses|targets)": "functional",
}
_PARTS_OF_WRAPPERS = {"scale": "reward_scale", "scales": "observation_scales"}
_FIELDS_OF_STEPS = (
    *("observation", "action", "next_observation", "reward", "terminated", "truncated"),
    *("life_lost", "next_action_mask", "final_info", "explored", "memory"),
)


def checkpoint(content: State, section: State) -> None:
    """`section` is the checkpoint's own."""
    section.update({"is_compiled": False, "starts_warm": False} | section)
    if section["format_version"] >= FORMAT_VERSION:
        return
    section.update(format_version=FORMAT_VERSION, needs_mask=False, seen_episodes=None)
    if best := section.get("best"):
        best.setdefault("mode", "min" if best["monitor"].endswith(("error", "loss")) else "max")
    section["is_cut"] = section.pop("has_gap", False) or section.get("is_cut", False)
    arguments = content.get("hyper_parameters", {})
    arguments.update(_with_public_parts(arguments))
    if "target_rule" in arguments:
        arguments.update(_DQN | arguments)
    if "module" in section and "num_actions" in arguments:
        weights = content["state_dict"]
        names = section["renamed"] = {name: _weight_name(name, arguments) for name in weights}
        content["state_dict"] = OrderedDict((names[name], each) for name, each in weights.items())
        _scales(content["state_dict"])
    if settings := content.get("datamodule_hyper_parameters"):
        _data_settings(settings)
        if "source" in settings:  # Only its name tells the log that it learnt from.
            section["seen_episodes"] = {"source": re.split(r"[/\\]", settings["source"])[-1]}


def data_state(state: State) -> None:
    """A datamodule's own entry, which Lightning hands over alone, under any module."""
    if "first_budget" not in state:
        _data_settings(settings := state["settings"])
        state["first_budget"] = settings.get("total_env_steps") or settings["total_updates"]
    if "pace" in state:
        state["pace"].setdefault("steps_stored", 0)
        state.setdefault("ledger", {"curve": {}})


def _data_settings(settings: State) -> None:
    settings.update(_with_public_parts(settings))
    settings["counts"] = settings.get("counts") or "per_rank"
    if settings.get("table"):
        settings["table"].setdefault("propensity", "")
    if settings.get("atari"):
        settings["atari"].setdefault("serve_after_steps", None)
    if "n_step" in settings:
        settings.update(_ONLINE | {"action_masks": "any"} | settings)
        if settings["warmup_env_steps"] is None:
            settings["warmup_env_steps"] = min(1000, settings["total_env_steps"] // 10)
    if "n_step" in settings or "rollout_steps" in settings:
        settings["actions"] = "joint"
    if settings.get("action_masks") == "info":
        settings["action_masks"] = "any"


def config(settings: State, folder: Path) -> State:
    """A `config.yaml` that a run saved in `folder`, with each argument of its day spelt out."""
    settings = _with_public_parts(settings)
    model, data = ((settings.get(key) or {}).get("init_args", {}) for key in ("model", "data"))
    trainer = settings.setdefault("trainer", {})
    if "target_rule" in model:
        model.update(_DQN | model)
    if "q_lambda" in model:
        trainer["gradient_clip_val"] = trainer.get("gradient_clip_val") or 0
    if "optimizer" in model and model["optimizer"] is None and model["lr_scheduler"] is None:
        model["lr_scheduler"] = {"class_path": "lightning_rl.schedules.LinearDecay"}
    has_epsilon = ("target_rule" in model or "q_lambda" in model) and not model.get("noisy_std")
    callbacks = str(trainer.get("callbacks"))
    if "source" in data:
        table = data["table"] = {"propensity": "", "categories": []} | (data.get("table") or {})
        table["features"] = table.get("features") or _columns(folder / "last.ckpt")
        if not settings.get("penalty_decay") and "PenaltyDecay" not in callbacks:
            settings["penalty_decay"] = {"end_factor": 1.0}
        if "FeatureSelection" not in callbacks:
            none = {"class_path": "lightning_rl.FeatureSelection", "init_args": {"strength": 0.0}}
            trainer["callbacks"] = [*(trainer.get("callbacks") or ()), none]
    elif data:
        _data_settings(data)
        if data.get("atari") is None and re.match(r"ALE/|.*NoFrameskip", str(data.get("env"))):
            data["atari"] = {"screen_size": 84}
        if has_epsilon and not settings.get("epsilon") and "Epsilon" not in callbacks:
            settings["epsilon"] = {"start": 0.05, "end": 0.05}
    saving = settings.get("checkpoints") or {}
    if saving.get("mode") == "max" and saving.get("monitor") in (None, "val/error"):
        del saving["mode"]
    return {"format_version": FORMAT_VERSION, **settings}


def _columns(path: Path) -> list[str] | None:
    """Those that a run chose by the rules of its day. A damaged file is refused elsewhere."""
    with contextlib.suppress(Exception):
        spaces = torch.load(path, "cpu", weights_only=True)["lightning_rl"]["spaces"]
        if spaces["observation"].get("is_row"):
            return [name for name, _ in spaces["table"]["columns"]]
    return None


def _with_public_parts(value: Any) -> Any:
    """With public paths, and with the range that a `Categorical` had by default."""
    if type(value) in (list, tuple):
        return type(value)(map(_with_public_parts, value))
    if isinstance(value, str):
        for old, new in _PUBLIC_PATHS.items():
            value = re.sub(rf"^lightning_rl\.{old}(?=\.\w+$)", f"lightning_rl.{new}", value)
    if not isinstance(value, dict):
        return value
    value = {key: _with_public_parts(entry) for key, entry in value.items()}
    if value.get("class_path") == "lightning_rl.distributions.Categorical":
        value["init_args"] = {"low": -10.0, "high": 10.0, **value.get("init_args", {})}
    return value


def _weight_name(old: str, arguments: Mapping[str, Any]) -> str:
    """Each part was a wrapper, with what it wrapped under the name `network`."""
    owner, _, name = old.replace("_orig_mod.", "").partition(".")
    if owner not in ("network", "target_network"):
        return old
    has_unit, is_tree = arguments["scale_rewards"], isinstance(arguments["observation_shape"], dict)
    heads = arguments.get("distribution") is not None, arguments.get("dueling", False)
    if arguments.get("memory_size"):
        if not name.startswith("torso."):
            name = name.replace("head.scale.", "reward_scale.").replace("head.network.", "head.")
            return f"{owner}.{name}"
        owner, name, has_unit = f"{owner}.torso", name.removeprefix("torso."), False
    levels = sum(map(bool, [has_unit, *heads, is_tree, arguments["scale_observations"]]))
    body, iqn = "body." if levels else "", "network." * (has_unit + 1)
    if "ImplicitQuantiles" in str(arguments.get("distribution")) and name.startswith(iqn):
        if not (name := name.removeprefix(iqn)).startswith("torso."):
            return f"{owner}.body.{name}"
        body, name = "body.torso.", name.removeprefix("torso.")
        levels = is_tree + arguments["scale_observations"]
    for _ in range(levels):
        part, _, name = name.partition(".")
        if part != "network":
            return f"{owner}.{_PARTS_OF_WRAPPERS.get(part, part)}.{name}"
    return f"{owner}.{body}{name}"


def _scales(weights: State) -> None:
    """They divided by a spread, and squashed nothing."""
    for name in [name for name in weights if name.endswith(".has_spread")]:
        if (scale := name.removesuffix("has_spread")).endswith(".reward_scale."):
            del weights[f"{scale}center"], weights[f"{scale}has_center"]
            weights[f"{scale}recent"] = weights[f"{scale}spread"].new_zeros(64)
        elif ".observation_scales." in scale:
            gain, _ = 1 / weights.pop(f"{scale}spread"), weights.pop(name)
            new = {"gain": gain, "sightings": torch.zeros_like(gain), "knee": gain.new_tensor(1e38)}
            weights.update({scale + key: each for key, each in new.items()})


def side_file(content: State, renamed: Mapping[str, str]) -> None:
    """`renamed` gives the new names of the weights, as the checkpoint's section has them."""
    if content["format_version"] >= FORMAT_VERSION:
        return
    content["format_version"] = FORMAT_VERSION
    content.setdefault("metrics", {})
    content["random"] = GlobalChance.now().as_plain_data() | content["random"]
    for key in ("gradients", "buffers"):
        content[key] = {renamed.get(k, k): each for k, each in content.get(key, {}).items()}
    if not (data := content["data"]) or "scoreboard" not in data:
        return
    data.update({"has_envs": True, "final_info": {}} | data)
    data["scoreboard"]["longest"] = 0
    if collector := data["collector"]:
        _envs(collector["envs"])
        if "waiting" in collector:
            collector["waiting"] = [*map(_named_steps, collector["waiting"])]
    if "rollout" in data:
        data["rollout"]["pieces"] = [*map(_named_steps, data["rollout"]["pieces"])]
    else:
        _replay(data["replay"])


def _named_steps(columns: list[Any]) -> State:
    pairs = zip(_FIELDS_OF_STEPS, columns, strict=True)
    return {name: column for name, column in pairs if column is not None}


def _envs(state: State) -> None:
    actions, seeded_at = state["actions"], state["seeded_at"]
    state.setdefault("step", 0 if actions is None else min(seeded_at) + len(actions))
    if actions is not None and "rewards" not in state:  # NaN matches any reward.
        state["rewards"] = torch.full((len(actions), len(seeded_at)), torch.nan).double()


def _replay(replay: State) -> None:
    storage = replay["storage"]
    if "one_hots" not in storage:  # The codes stay as they were stored, in full.
        storage["one_hots"] = None
        if frames := storage["frames"]:
            frames["openings"] = [frames["openings"]]
    if frames := storage["frames"]:
        frames.setdefault("room_for_openings", 2 * storage["layout"]["num_envs"])
    if "capacity" in replay:
        replay.setdefault("episodes", [0] * storage["layout"]["num_envs"])
    if "reward" in (flat := replay.get("transitions", {})):
        replay["transitions"] = _under_torchrl_keys(flat)


def _under_torchrl_keys(flat: State) -> State:
    """A user's buffer held the fields of a `Transition`. Each row counts as an episode."""
    terminated, rows = flat["terminated"][:, None], len(flat["reward"])
    masks = {"next.action_mask": flat["next_action_mask"]} if "next_action_mask" in flat else {}
    return {
        "observation": flat["observation"],
        "action": flat["action"],
        "next.observation": flat["next_observation"],
        "next.reward": flat["reward"][:, None],
        "next.terminated": terminated,
        "next.truncated": torch.zeros_like(terminated),
        "next.done": terminated,
        "gamma": flat["discount"][:, None],
        "steps_to_next_obs": torch.ones(rows, 1, dtype=torch.int64),
        "collector.traj_ids": -1 - torch.arange(rows),
        **masks,
    }
