"""Resuming under another learning rate."""

from typing import Any

from lightning_rl.checkpoints.storing import check_format, reading_entries


@reading_entries()
def change_learning_rate(checkpoint: dict[str, Any], optimizer: Any) -> float | None:
    """Make it a checkpoint of a run that began with the rate in the spec `optimizer`.

    Any schedule goes on from where it was, scaled. Returns the rate, if it differs.
    """
    check_format(checkpoint)
    specs = checkpoint["hyper_parameters"].get("optimizer"), optimizer
    saved, given = ((spec or {}).get("init_args", {}) for spec in specs)
    if not saved.get("lr") or given.get("lr") in (None, saved["lr"]):
        return None
    factor, saved["lr"] = given["lr"] / saved["lr"], given["lr"]
    for group in (
        each for state in checkpoint["optimizer_states"] for each in state["param_groups"]
    ):
        group.update({key: factor * group[key] for key in group.keys() & {"lr", "initial_lr"}})
    for state in checkpoint["lr_schedulers"]:
        for key in state.keys() & {"base_lrs", "_last_lr"}:
            state[key] = [factor * rate for rate in state[key]]
    return given["lr"]
