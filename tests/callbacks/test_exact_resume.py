"""A resume is exact, or says that it is not."""

import re
import signal
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.cli import ReduceLROnPlateau
from torch.utils.data import DataLoader

from lightning_rl import (
    DQN,
    EpisodeLimit,
    RunCheckpoints,
    TargetUpdate,
    Transition,
)
from tests import drawn_setups
from tests.helpers import AfterUpdate, fit, lean_data, make_trainer
from tests.toy_envs import Counter

PLAIN = {
    **{kind: next(iter(choices)) for kind, choices in drawn_setups.CHOICES.items()},
    **{"counts": {"seed": 0, "warmup_env_steps": 20}, "validates_every": 6, "trap": ("SIGTERM", 8)},
}
pytestmark = pytest.mark.filterwarnings("ignore:Evaluation stopped an episode")


def test_a_drawn_setup(drawn_seed, record_property):
    outcome = drawn_setups.outcome(drawn_setups.draw(drawn_seed), ".")
    record_property("outcome", outcome)
    assert outcome in ("identical", "announced")


@pytest.mark.parametrize("trap", [("SIGTERM", 8), ("SIGTERM", 12), ("env raises", 75)], ids=str)
def test_a_plateau_scheduler_loses_no_step(trap):
    assert drawn_setups.outcome(PLAIN | {"scheduler": "plateau", "trap": trap}, ".") == "identical"


@pytest.mark.parametrize(
    "change",
    [
        {"callback": "global chance"},
        {"callback": "mindful"},
        {"replay": "centred"},
        {"trainer": "accumulating", "trap": ("NaN reward", 57)},
        {"trainer": "epochs", "trap": ("env raises", 75)},
        {"trainer": "max_steps", "trap": ("SIGTERM", 13)},
    ],
    ids=str,
)
def test_what_can_be_saved_is(change):
    assert drawn_setups.outcome(PLAIN | change, ".") == "identical"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"wrapper": "global noise!"}, "CartPoleEnv paid other rewards"),
        ({"replay": "stock collector!"}, r"data\.collector did not keep"),
    ],
    ids=lambda value: "".join(value.values()) if isinstance(value, dict) else "",
)
def test_what_cannot_be_saved_is_named(change, named, capsys, monkeypatch):
    monkeypatch.setattr(drawn_setups.Trap, "kind", "SIGTERM")
    monkeypatch.setattr(drawn_setups.Trap, "count", 8)
    with pytest.raises(SystemExit):
        drawn_setups.run(PLAIN | change, "run")
    drawn_setups.run(PLAIN | change, "run", "run/last.ckpt")
    assert re.search(f"The resume is not exact.*{named}", capsys.readouterr().out)


def updates_after(*callbacks, **options):
    data = lean_data(Counter, total_env_steps=400, warmup_env_steps=40, seed=0)
    model = fit(data, *callbacks, RunCheckpoints("run"), val_check_interval=2, **options)
    return model.trainer.global_step


def patient(patience, **options):
    """Every validation scores 3, so the first is never beaten."""
    return EarlyStopping("val/return", mode="max", patience=patience, **options)


def test_early_stopping_on_the_update_of_a_sigterm_holds(capsys):
    def signal_at_6(trainer, *_):
        if trainer.global_step == 6:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        updates_after(patient(2), AfterUpdate(signal_at_6))
    assert updates_after(patient(2), ckpt_path="run/last.ckpt") == 6
    assert "stays stopped, by EarlyStopping: Monitored metric val/return" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("limit", "stopped_at", "raised", "then", "named"),
    [
        (lambda: ([patient(2)], {}), 6, lambda: ([patient(4)], {}), 10, "EarlyStopping"),
        (
            lambda: ([patient(9, stopping_threshold=2)], {}),
            2,
            lambda: ([patient(9, stopping_threshold=5)], {}),
            22,
            "threshold reached",
        ),
        (lambda: ([patient(2)], {}), 6, lambda: ([], {}), 45, "EarlyStopping"),
        (lambda: ([EpisodeLimit(20)], {}), 3, lambda: ([EpisodeLimit(24)], {}), 4, "21 episodes"),
        (lambda: ([], {"max_steps": 5}), 5, lambda: ([], {"max_steps": 9}), 9, "its max_steps"),
    ],
    ids=["patience", "threshold", "removed", "episodes", "max_steps"],
)
def test_a_stopped_run_stays_stopped_until_its_limit_is_raised(
    limit, stopped_at, raised, then, named, capsys
):
    def resumed(settings, ckpt_path="run/last.ckpt"):
        callbacks, options = settings()
        return updates_after(*callbacks, ckpt_path=ckpt_path, **options)

    assert resumed(limit, None) == stopped_at
    capsys.readouterr()
    assert resumed(limit) == resumed(limit) == stopped_at
    assert named in capsys.readouterr().out
    assert resumed(raised) == then


def test_a_resume_from_a_plain_loader_says_what_it_lacks(capsys):
    one = Transition(
        torch.zeros(1), torch.tensor(0), torch.tensor(1.0), torch.ones(1), torch.tensor(True)
    )
    for epochs, ckpt_path in [(1, None), (2, "run/last.ckpt")]:
        trainer = make_trainer(TargetUpdate(2), RunCheckpoints("run"), max_epochs=epochs)
        model = DQN((1,), 2, optimizer=partial(torch.optim.SGD, lr=1e-3))
        trainer.fit(model, DataLoader([one] * 8, batch_size=2), ckpt_path=ckpt_path)
    assert trainer.global_step == 8
    assert "place of your own DataLoader" in capsys.readouterr().out


def test_a_plateau_scheduler_watches_its_own_monitor_also_after_a_resume():
    plateau = partial(ReduceLROnPlateau, monitor="val/return", mode="max", patience=0, factor=0.5)
    for updates, ckpt_path in [(4, None), (9, "run/last.ckpt")]:
        model = DQN((1,), 2, optimizer=partial(torch.optim.SGD, lr=0.01), lr_scheduler=plateau)
        updates_after(model=model, max_steps=updates, ckpt_path=ckpt_path)
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == 0.01 / 2**3  # Four equal scores


def test_mode_min_holds_without_a_monitor():
    class Wanes(Counter):
        pay = 0

        def step(self, action):
            self.pay -= 1
            return self._observation, self.pay, True, False, {}

    saver = RunCheckpoints("run", mode="min")
    fit(
        lean_data(Wanes, total_env_steps=40, warmup_env_steps=4, val_episodes=1),
        saver,
        val_check_interval=1,
    )
    assert saver.best["score"] == -5
