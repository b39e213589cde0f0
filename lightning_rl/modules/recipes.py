"""What the modules do where the user has not said, for each kind of data.

An entry is an argument of the module, or the arguments of a callback that it supplies.
"""

from typing import Any

Recipe = dict[str, Any]


def _part(class_path: str, **init_args: Any) -> dict[str, Any]:
    return {"class_path": class_path, "init_args": init_args}


_DQN: Recipe = {
    "network": _part("lightning_rl.networks.Encoders"),
    "gamma": 0.99,
    "target_rule": "double",
    "loss": "squared",
    "dueling": True,
    "distribution": None,
    "augmentation": None,
    "scale_observations": True,
    "scale_rewards": True,
    "cql_alpha": 0.0,
    "folds": 0,
    "optimizer": _part("torch.optim.Adam", lr=1e-3),
    "lr_scheduler": _part("lightning_rl.schedules.LinearDecay"),
    "target_update": {"every_n_updates": 50},
    "epsilon": {},
}
_DQN_ON_ATARI: Recipe = {
    **_DQN,
    "network": _part(
        "lightning_rl.networks.ConvNet",
        channels=(32, 32),
        kernel_sizes=(6, 3),
        strides=(3, 2),
        hidden_sizes=(256,),
        layer_norm=True,
        pixel_scale=32.0,
        frame_differences=True,
    ),
    "gamma": 0.97,
    "target_rule": "max",
    "distribution": _part(
        "lightning_rl.distributions.Categorical", low=-10.0, high=10.0, num_atoms=41
    ),
    "augmentation": {"shift": 2, "intensity": 0.0},
    "scale_observations": False,
    "scale_rewards": False,
    "optimizer": _part("torch.optim.Adam", lr=1e-3, eps=1e-5),
    "lr_scheduler": _part("lightning_rl.schedules.LinearDecay", end_factor=0.05),
    "target_update": {"every_n_updates": 100},
    "epsilon": {"end": 0.01, "budget_share": 0.2, "curve": "geometric"},
}
_DQN_WIDE: Recipe = {
    **_DQN,
    "network": _part("lightning_rl.networks.Encoders", hidden_sizes=(256, 256)),
    "epsilon": {"end": 0.1},  # A dimension's values are told apart only where it varies alone.
}
_CQL: Recipe = {
    **_DQN,
    "dueling": False,
    "cql_alpha": 1.0,
    # At 1e-3, noise in the values swamps the penalty.
    "optimizer": _part("torch.optim.Adam", lr=5e-4),
    "target_update": {"every_n_updates": 25},
    "epsilon": None,
}
_DQN_ON_A_LOG: Recipe = {
    **_CQL,
    "network": _part("lightning_rl.networks.MLP", hidden_sizes=(64, 64), layer_norm=False),
    "cql_alpha": 0.0,
    "folds": 5,
    "optimizer": _part("torch.optim.Adam", lr=2e-3),
}
_PQN: Recipe = {
    "network": _part("lightning_rl.networks.Encoders"),
    "scale_observations": True,
    "scale_rewards": True,
    "optimizer": _part("torch.optim.Adam", lr=2e-3),
    "lr_scheduler": _part("lightning_rl.schedules.LinearDecay"),
    "epsilon": {"budget_share": 0.2},
}
_TD_AS_IN_THE_PAPER: Recipe = {"network": None, "features": None, "step_size": 0.5}
_TD_ON_RAW_OBSERVATIONS: Recipe = {
    "network": None,
    "features": _part("lightning_rl.networks.UnitBall", from_data=True),
    "step_size": 3.0,  # In the unit ball the steps are stable up to 4.
}

RECIPES: dict[str, dict[str, Recipe]] = {
    "DQN": {
        "env": _DQN,
        "many_dimensions": _DQN_WIDE,
        "atari": _DQN_ON_ATARI,
        "log": _DQN_ON_A_LOG,
        "log_without_folds": _CQL,
    },
    "PQN": dict.fromkeys(("env", "many_dimensions", "atari"), _PQN),
    "NeuralTD": {
        "process": _TD_AS_IN_THE_PAPER,
        **dict.fromkeys(("env", "atari", "log", "log_without_folds"), _TD_ON_RAW_OBSERVATIONS),
    },
}
"""By the module's name, and then by the `kind` of the datamodule, or of its actions."""
