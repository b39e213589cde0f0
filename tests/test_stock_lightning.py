"""Hooks, loggers and limits mean what they mean in any Lightning project."""

import contextlib
from collections import Counter as Tally
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import Precision
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from lightning_rl import DQN, OnlineDataModule, RunCheckpoints, TargetUpdate
from lightning_rl._lightning import update as shortcuts
from lightning_rl._lightning.update import LowOverheadModule
from tests.helpers import (
    AfterUpdate,
    assert_same,
    fit,
    lean_data,
    lean_dqn,
    make_trainer,
    read_scalars,
)


def cartpole(updates=20, **options):
    steps = 40 + 8 * updates
    return lean_data("CartPole-v1", total_env_steps=steps, warmup_env_steps=40, seed=0, **options)


HOOKS = (
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *("optimizer_zero_grad", "backward", "on_before_optimizer_step", "optimizer_step"),
    *("configure_gradient_clipping", "clip_gradients", "lr_scheduler_step"),
)


def counting(base, names, calls):
    def counted(name):
        def hook(self, *args, **kwargs):
            calls[name] += 1
            return getattr(base, name)(self, *args, **kwargs)

        return hook

    return type(base.__name__, (base,), {name: counted(name) for name in names})


def test_every_override_and_optimiser_hook_runs_at_every_update():
    calls = Tally()
    model = counting(DQN, HOOKS, calls)(
        (4,), 2, optimizer=counting(torch.optim.Adam, ["zero_grad"], calls),
        lr_scheduler=torch.optim.lr_scheduler.ConstantLR,
    )  # fmt: skip
    precision = counting(Precision, ["clip_grad_by_norm"], calls)()
    with register_optimizer_step_post_hook(lambda *_: calls.update(["global hook"])):
        fit(cartpole(7), model=model, gradient_clip_val=1e6, plugins=[precision])
    assert calls == dict.fromkeys([*HOOKS, "zero_grad", "clip_grad_by_norm", "global hook"], 7)


def test_a_datamodules_transfer_and_a_global_hook_reach_the_default_adam():
    calls = Tally()
    data = counting(OnlineDataModule, ["transfer_batch_to_device"], calls)
    with register_optimizer_step_post_hook(lambda *_: calls.update(["global hook"])):
        model = fit(data("CartPole-v1", total_env_steps=72, updates_per_collect=1))
    assert calls == {"transfer_batch_to_device": 7, "global hook": 7}
    (optimizer,) = model.trainer.optimizers
    assert (type(optimizer), optimizer.param_groups[0]["fused"]) == (torch.optim.Adam, True)


@pytest.mark.parametrize(
    "clipping",
    [{"gradient_clip_val": limit} for limit in (0.01, 3.0, 1e6)]
    + [{"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}],
    ids=str,
)
def test_the_shortcuts_change_no_bit(clipping, monkeypatch):
    def weights():
        torch.manual_seed(0)
        return fit(cartpole(70), **clipping).state_dict()

    with_shortcuts = weights()
    for name in ("__setattr__", "clip_gradients"):
        monkeypatch.delattr(LowOverheadModule, name)
    monkeypatch.setattr(shortcuts, "_step", torch.optim.Adam.step)
    assert_same(with_shortcuts, weights())


def test_denormal_moments_are_flushed_and_no_weight_feels_it():
    def run(step):
        torch.manual_seed(0)
        model = lean_dqn((4,), 2, optimizer=partial(torch.optim.Adam, betas=(0.05, 0.999)))
        optimizer = model.configure_optimizers()
        for update in range(32):
            for weight in model.network.parameters():
                weight.grad = torch.full_like(weight, float(update == 0))
            step(optimizer)
        return model.state_dict(), optimizer.state[weight]["exp_avg"].max().item()

    weights, moment = run(lambda optimizer: optimizer.step())
    stock_weights, stock_moment = run(torch.optim.Adam.step)
    assert moment == 0 < stock_moment < 1e-38
    assert_same(weights, stock_weights)


def test_a_step_that_the_user_set_on_an_adam_is_kept():
    steps = []

    def watched(parameters):
        optimizer = torch.optim.Adam(parameters)
        optimizer.step = lambda closure: steps.append(torch.optim.Adam.step(optimizer, closure))
        return optimizer

    fit(cartpole(3), model=lean_dqn((4,), 2, optimizer=watched))
    assert len(steps) == 3


def test_pytorchs_profiler_sees_every_step_of_adam():
    with torch.profiler.profile() as profile:
        fit(cartpole(3))
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["Optimizer.step#Adam.step"] == counts["Optimizer.zero_grad#Adam.zero_grad"] == 3


def test_a_step_of_the_users_is_kept_and_all_else_is_logged_against_env_steps(tmp_path):
    def log(trainer, model, batch):
        if trainer.global_step == 8:  # Lightning's own count is 7 now.
            trainer.logger.log_metrics({"chosen": 1}, step=7)
            trainer.logger.log_metrics({"unstated": 1})
        model.log("logged", 1.0)

    logger = TensorBoardLogger(tmp_path, name="", version="")
    fit(cartpole(), AfterUpdate(log), LearningRateMonitor(), logger=logger, log_every_n_steps=10)
    logger.log_metrics({"afterwards": 1})
    logger.finalize("success")
    steps = {tag: [step for step, _ in points] for tag, points in read_scalars(tmp_path).items()}
    assert (steps["chosen"], steps["unstated"], steps["afterwards"]) == ([7], [104], [0])
    assert steps["logged"] == steps["lr-Adam"] == steps["train/loss"] == [120, 200]


def test_a_logged_step_is_the_step(tmp_path):
    log = AfterUpdate(lambda trainer, model, _: model.log_dict({"step": 3.0, "x": 1.0}))
    fit(cartpole(), log, logger=TensorBoardLogger(tmp_path, name="", version=""))
    assert read_scalars(tmp_path)["x"] == [(3, 1)]


def test_a_csv_is_written_during_the_run():
    watch = AfterUpdate(lambda *_: [path.read_text().count("\n") for path in Path().rglob("*.csv")])
    fit(cartpole(), watch, logger=CSVLogger("logs"), log_every_n_steps=5)
    assert [watch.seen[update] for update in (3, 4, 9)] == [[], [3], [5]]


class Stock(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def stop_at(update):
    return AfterUpdate(
        lambda trainer, *_: trainer.global_step == update and setattr(trainer, "should_stop", True)
    )


@pytest.mark.parametrize(
    "limits",
    [
        {"max_epochs": 0},
        {"max_steps": 0},
        {"max_steps": 3},
        {"max_epochs": 1},
        {"max_epochs": 1, "min_epochs": 1},
        {"max_epochs": 1, "min_steps": 12},
        {"max_epochs": 1, "limit_train_batches": 0.25},
        {"limit_train_batches": 0},
        {"limit_train_batches": 2, "max_epochs": 3},
        {"limit_train_batches": 2, "max_steps": 5},
        {"limit_train_batches": 4, "min_epochs": 3},
        {"limit_train_batches": 4, "min_steps": 11},
        {"max_time": "00:00:00:00"},
        {"max_time": "00:00:00:00", "min_steps": 6, "limit_train_batches": 4},
    ],
    ids=str,
)
def test_a_limit_gives_as_many_updates_as_in_stock_lightning(limits):
    stock = make_trainer(stop_at(9), **limits)
    stock.fit(Stock(), DataLoader(range(20)))
    assert fit(cartpole(20), stop_at(9), **limits).global_step == stock.global_step


@pytest.mark.parametrize(
    ("limits", "warning"),
    [
        ({"max_epochs": -1}, None),
        ({"max_epochs": 5}, None),
        ({"max_steps": 1000}, None),
        ({"min_steps": 5}, None),
        ({"min_steps": 1000}, "min_steps is 1,000, but the budget ends the run after 20"),
        ({"min_epochs": 3, "max_epochs": -1}, "min_epochs is 3"),
    ],
)
def test_the_budget_ends_the_run_with_a_validation_and_a_finished_schedule(limits, warning):
    validations = EarlyStopping("val/return", patience=99, min_delta=1e9, mode="max")
    with pytest.warns(match=warning) if warning else contextlib.nullcontext():
        trainer = fit(cartpole(20), validations, val_check_interval=13, **limits).trainer
    assert (trainer.global_step, validations.wait_count) == (20, 1)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0
    assert {name: getattr(trainer, name) for name in limits} == limits


@pytest.mark.parametrize("stop", [6, 8])
def test_a_run_cut_into_epochs_resumes_exactly(stop):
    def run(folder, *callbacks, last=None):
        torch.manual_seed(0)
        callbacks = (*callbacks, TargetUpdate(3), RunCheckpoints(folder))
        model = fit(cartpole(), *callbacks, limit_train_batches=4, max_epochs=3, ckpt_path=last)
        return model.global_step, model.state_dict()

    run("stopped", stop_at(stop))
    assert_same(run("stopped", last="stopped/last.ckpt"), run("straight"))
