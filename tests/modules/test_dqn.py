import copy
import warnings
from functools import partial

import gymnasium as gym
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_rl import DQN, EpsilonDecay, TargetUpdate, Transition
from lightning_rl.errors import ConfigurationError, NonFiniteError
from lightning_rl.networks import MLP
from tests.helpers import AfterUpdate, fit, lean_data, lean_dqn, make_trainer, read_scalars


def cartpole(total_env_steps=900, **options):
    return lean_data(
        "CartPole-v1", total_env_steps=total_env_steps, warmup_env_steps=100, **options
    )


@pytest.mark.slow
def test_the_defaults_learn_cartpole_on_a_stock_trainer():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        data = lean_data("CartPole-v1", total_env_steps=40_000)
        model = lean_dqn(data.observation_shape, data.num_actions)
        trainer = L.Trainer(
            callbacks=[TargetUpdate(every_n_updates=50), EpsilonDecay(end=0.05, env_steps=10_000)]
        )
        trainer.fit(model, data)
        trainer.save_checkpoint("dqn.ckpt")
    assert [
        str(w.message) for w in caught if issubclass(w.category, UserWarning | FutureWarning)
    ] == []
    assert data.env_steps == 40_000

    loaded, env, scores = DQN.load_from_checkpoint("dqn.ckpt"), gym.make("CartPole-v1"), []
    for seed in range(5):
        observation, _ = env.reset(seed=seed)
        for score in range(1, 501):  # noqa: B007
            observation, _, terminated, _, _ = env.step(loaded.act(observation))
            if terminated:
                break
        scores.append(score)
    assert sum(scores) / 5 > 200  # Acting at random scores 22.


def random_transitions(count):
    return [
        Transition(torch.randn(3), i % 2, float(i), torch.randn(3), i % 3 == 0)
        for i in range(count)
    ]


@pytest.mark.parametrize("clip", [None, 0.05, 1000.0])
def test_a_plain_dataloader_trains_as_a_literal_loop_does(clip):
    model = lean_dqn(
        (3,), 2, gamma=0.9, target_rule="max", optimizer=partial(torch.optim.Adam, lr=0.01)
    )
    online, frozen = copy.deepcopy(model.network), copy.deepcopy(model.network)
    optimizer = torch.optim.Adam(online.parameters(), lr=0.01)
    loader = DataLoader(random_transitions(24), batch_size=4)
    for update, (x, action, reward, next_x, terminated, *_) in enumerate(loader, 1):
        target = reward.float() + 0.9 * ~terminated * frozen(next_x).max(1).values.detach()
        optimizer.zero_grad()
        F.smooth_l1_loss(online(x)[range(4), action], target).backward()
        nn.utils.clip_grad_norm_(online.parameters(), clip or torch.inf)
        optimizer.step()
        if update % 2 == 0:
            frozen.load_state_dict(online.state_dict())

    make_trainer(TargetUpdate(2), max_epochs=1, gradient_clip_val=clip).fit(model, loader)
    torch.testing.assert_close(model.network.state_dict(), online.state_dict(), atol=1e-4, rtol=0)


def test_the_default_step_size_falls_to_zero_and_a_chosen_one_stays():
    def step_sizes(**options):
        watch = AfterUpdate(lambda trainer, *_: trainer.optimizers[0].param_groups[0]["lr"])
        fit(cartpole(132), watch, model=lean_dqn((4,), 2, **options))
        return watch.seen

    assert step_sizes() == pytest.approx([1.5e-3, 1e-3, 0.5e-3, 0])
    sgd = partial(torch.optim.SGD, lr=0.01)
    assert step_sizes(optimizer=sgd) == [0.01] * 4
    halving = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    assert step_sizes(optimizer=sgd, lr_scheduler=halving) == [0.005, 0.0025, 0.00125, 0.000625]


def test_stock_callbacks_and_loggers_work_against_env_steps(tmp_path):
    checkpoint = ModelCheckpoint(monitor="val/return", mode="max")
    loggers = [TensorBoardLogger(tmp_path, name="", version=""), CSVLogger(tmp_path, name="csv")]
    fit(cartpole(), checkpoint, LearningRateMonitor(), logger=loggers, val_check_interval=50)
    scalars = read_scalars(tmp_path)
    names = (
        "return",
        "episode_length",
        "loss",
        "q",
        "epsilon",
        "buffer_fill",
        "env_steps_per_second",
    )
    for tag in ("lr-Adam", "val/return", *(f"train/{name}" for name in names)):
        assert [step for step, _ in scalars[tag]] == [500, 900], tag
    assert checkpoint.best_model_score == max(value for _, value in scalars["val/return"])
    assert DQN.load_from_checkpoint(checkpoint.best_model_path).act([0, 0, 0, 0]) in (0, 1)
    assert "train/return" in (tmp_path / "csv/version_0/metrics.csv").read_text()
    assert "CartPole-v1" in (tmp_path / "hparams.yaml").read_text()


def test_early_stopping_ends_the_run():
    data = cartpole()
    fit(data, EarlyStopping("val/return", mode="max", stopping_threshold=1), val_check_interval=10)
    assert data.env_steps == 180


def test_mixed_precision_keeps_targets_in_float32():
    def precise(trainer, model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model.targets(batch).dtype, model(batch.observation).dtype

    watch = AfterUpdate(precise)
    model = lean_dqn((4,), 2, network=nn.Linear(4, 2))
    fit(cartpole(140), watch, model=model, precision="bf16-mixed", gradient_clip_val=1.0)
    assert set(watch.seen) == {(torch.float32, torch.float32)}


def test_fast_dev_run_takes_one_update():
    assert fit(cartpole(), fast_dev_run=True).trainer.global_step == 1


@pytest.mark.parametrize("save_every", [2, 1000])
def test_a_nan_loss_is_dated_and_never_saved(save_every, tmp_path):
    def poison(trainer, model, batch):
        if trainer.global_step == 6:
            model.network.register_forward_hook(lambda _, __, q: q * torch.nan)

    saver = ModelCheckpoint(every_n_train_steps=save_every)
    with pytest.raises(NonFiniteError, match="The loss became NaN or infinite at update 7 "):
        fit(cartpole(), AfterUpdate(poison), saver)
    saved = [torch.load(path)["global_step"] for path in tmp_path.rglob("*.ckpt")]
    assert saved == ([6] if save_every == 2 else [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": MLP((4,), 3)}, "Give its last layer 2 outputs"),
        ({"network": nn.Linear(5, 2)}, "Change its input size"),
        ({"gamma": 1.1}, r"gamma must be a number in \[0, 1\]"),
        ({"target_rule": True}, "one of 'max', 'double'"),
        ({"loss": "hubert"}, "Did you mean 'huber'"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        lean_dqn((4,), 2, **options)


def test_a_ready_float64_network_trains():
    model = fit(cartpole(120), model=lean_dqn((4,), 2, network=torch.nn.Linear(4, 2).double()))
    assert (model.trainer.global_step, model.network.weight.dtype) == (3, torch.float64)


def test_a_trainer_that_has_finished_is_refused():
    model = fit(cartpole(120))
    with pytest.raises(ConfigurationError, match="Use a new Trainer"):
        model.trainer.fit(model, cartpole(240))


def log_cosh(value, target):
    return (value - target).cosh().log()


def test_a_loss_of_ones_own_is_used_and_saved():
    model = fit(cartpole(120), model=lean_dqn((4,), 2, loss=log_cosh))
    model.trainer.save_checkpoint("dqn.ckpt")
    loaded, loader = (
        DQN.load_from_checkpoint("dqn.ckpt"),
        [model.trainer.datamodule.replay_buffer[:]],
    )
    (batch,) = loader
    q = model(batch.observation).gather(1, batch.action[:, None])[:, 0]
    (result,) = make_trainer(limit_val_batches=1.0).validate(loaded, iter(loader))
    assert result["val/loss"] == pytest.approx(log_cosh(q, model.targets(batch)).mean().item())


def test_a_loss_that_reduces_by_itself_is_refused():
    with pytest.raises(ConfigurationError, match="reduction='none'"):
        fit(cartpole(120), model=lean_dqn((4,), 2, loss=F.mse_loss))
