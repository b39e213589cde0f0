"""`report.html`: what a run has learnt from a log, and how far that can be trusted."""

import copy
import importlib.util
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lightning_rl._lightning.metrics import announce, datamodule_of
from lightning_rl._utils import files
from lightning_rl.checkpoints import storing
from lightning_rl.checkpoints.callback import RunCheckpoints
from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.estimates import appraise
from lightning_rl.policies import EpsilonGreedy
from lightning_rl.spaces.table_terms import listed

_UPDATES_OF_A_VALIDATIONS = 5


class Report(Callback):
    """Writes the page beside `best.ckpt` as a fit ends, and prints its verdict."""

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        saving = (each for each in trainer.checkpoint_callbacks if isinstance(each, RunCheckpoints))
        if not (trainer.is_global_zero and (run := next(saving, None)) and run.best):
            return
        if importlib.util.find_spec("sklearn") is None:
            announce(
                trainer, "For a report, pip install 'lightning-rl[offline]' and run this again."
            )
            return
        from lightning_rl.offline.report.explanation import explain
        from lightning_rl.offline.report.page import page_of

        data, model = datamodule_of(trainer), _as_saved(pl_module, Path(run.best_model_path))
        try:
            found = appraise(data.log, model, 0, _UPDATES_OF_A_VALIDATIONS * data.estimate_updates)
        except ConfigurationError as error:
            announce(trainer, f"There is no report. {error}")
            return
        explanation = explain(model.greedy_policy, data.log)
        files.write_text(
            page_of(data.log, found, explanation, model.gamma), run.folder / "report.html"
        )
        announce(trainer, f"{found.verdict} See report.html.")
        if drivers := listed(f"{name} ({share:.0%})" for name, share in explanation.drivers):
            announce(
                trainer,
                f"These columns drive it, by the share of its decisions: {drivers}. If one was "
                "filled in after the decision, put it in data.table.ignore and train again.",
            )


def _as_saved(module: Any, path: Path) -> Any:
    """As much of a module as an estimate needs, on the CPU and with the weights of a checkpoint."""
    storing.check_format(checkpoint := torch.load(path, "cpu", weights_only=True))
    weights = checkpoint["state_dict"]
    network = copy.deepcopy(module.network).cpu()
    network.load_state_dict({name: weights[f"network.{name}"] for name in network.state_dict()})
    return SimpleNamespace(
        network=network,
        greedy_policy=EpsilonGreedy(network, module.num_actions),
        gamma=module.gamma,
        seen_episodes=module.seen_episodes,
    )
