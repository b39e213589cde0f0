"""Public logs, and the truth about them where it is known. None of them is part of the project."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lightning_rl import DQN
from lightning_rl.envs.exact.tabular import TabularMDP

GAMMA = 0.99
_IHDP = {"action": "column_1", "reward": "column_2", "ignore": ["column_3", "column_4", "column_5"]}
_LATER = ["treat", "offtrt", "cd496", "r", "cd820", "cens", "days"]
_OPEN_BANDIT = {"action": "item_id", "reward": "click", "propensity": "propensity_score"}
TABLES: dict[str, tuple[str, dict[str, Any]]] = {
    "hillstrom": (
        "hillstrom.csv",
        {"action": "segment", "reward": "visit", "ignore": ["conversion", "spend"]},
    ),
    "actg175": ("ACTG175.txt", {"action": "arms", "reward": "cd420", "ignore": _LATER}),
    "ihdp1": ("ihdp_npci_1.csv", _IHDP),
    "ihdp2": ("ihdp_npci_2.csv", _IHDP),
    "obd-random": ("obd_random_men.csv", _OPEN_BANDIT),
    "obd-bts": ("obd_bts_men.csv", _OPEN_BANDIT),
}
"""Each file's name, and its table options."""


def ihdp_truth(path: Path) -> tuple[Callable[[DQN], float], float, float]:
    """A model's exact value, and those of the log and of the best policy."""
    table = np.loadtxt(path, delimiter=",")
    rows = [{f"column_{n + 1}": cell for n, cell in enumerate(row)} for row in table]

    def value(actions: Any) -> float:
        return float(table[np.arange(len(table)), 3 + actions.astype(int)].mean())

    best = value(table[:, 3:5].argmax(1))
    return lambda model: value(model.act_batch(rows)), value(table[:, 0]), best


class Sepsis:
    """ICU-Sepsis (Choudhary et al. 2024), from the files of the package `icu-sepsis`."""

    def __init__(self) -> None:
        spec = importlib.util.find_spec("icu_sepsis")
        if spec is None or spec.origin is None:
            raise SystemExit("First run: pip install --no-deps icu-sepsis")
        files = np.load(Path(spec.origin).parent / "envs/assets/dynamics.npz")
        self._moves, self._rewards, alive = files["tx_mat"], files["r_mat"], slice(713)
        self._habits, self._features = files["expert_policy"][alive], files["state_cluster_centers"]
        rewards = (self._moves * self._rewards).sum(2)[alive]
        self._mdp = TabularMDP(self._moves[alive, :, alive], rewards, files["d_0"][alive], None)
        self._names = [f"x{n}" for n in range(self._features.shape[1])]
        self.logged = self._value(self._habits)
        self.best = float(self._mdp.start @ self._mdp.optimal_q(GAMMA).max(1))

    def _value(self, probabilities: Any) -> float:
        return float(self._mdp.start @ self._mdp.values(probabilities, GAMMA))

    def value_of(self, model: DQN) -> float:
        rows = [dict(zip(self._names, row, strict=True)) for row in self._features[:713]]
        return self._value(np.eye(25)[model.act_batch(rows)])

    def log(self, patients: int, seed: int) -> pl.DataFrame:
        rng, parts = np.random.default_rng(seed), []

        def draw(probabilities: Any) -> Any:
            return (probabilities.cumsum(1) > rng.random((len(probabilities), 1))).argmax(1)

        patient, state = np.arange(patients), draw(np.tile(self._mdp.start, (patients, 1)))
        while len(patient):
            later = draw(self._moves[state, action := draw(self._habits[state])])
            columns = {"episode": patient, "step": len(parts), "action": action}
            columns |= {"reward": self._rewards[state, action, later], "terminated": later >= 713}
            parts.append(
                pl.DataFrame(columns | dict(zip(self._names, self._features[state].T, strict=True)))
            )
            patient, state = patient[later < 713], later[later < 713]
        return pl.concat(parts).sort("episode", "step")
