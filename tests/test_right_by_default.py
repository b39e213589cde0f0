"""With nothing set, the classes give the right value. Each truth is worked out by hand."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymEnv

from benchmarks.problems import ColourAndFlag, cartpole_in_other_units
from lightning_rl import (
    DQN,
    PQN,
    EpsilonDecay,
    NeuralTD,
    OnlineDataModule,
    RolloutDataModule,
    RunCheckpoints,
    TargetUpdate,
)
from lightning_rl._utils.config_files import find_config, read_config
from lightning_rl.data import as_actor
from lightning_rl.distributions import Categorical, Quantiles
from lightning_rl.errors import ConfigurationError, NonFiniteError
from lightning_rl.networks import MLP, ConvNet, StateActionNetwork
from tests.helpers import AfterUpdate, assert_same


def fit(data, *callbacks, model=None, ckpt_path=None, **options):
    model = model or DQN(data.observation_shape, data.num_actions)
    trainer = L.Trainer(
        callbacks=list(callbacks), accelerator="cpu", enable_progress_bar=False, **options
    )
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return model


def brief(env="CartPole-v1", total_env_steps=400, **options):
    options = {"updates_per_collect": 1, "val_episodes": 1, "test_episodes": 1, **options}
    return OnlineDataModule(env, total_env_steps=total_env_steps, **options)


class Small(gym.Env):
    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.steps = 0
        return 0, {}


class Gamble(Small):
    """Action 1 pays 1, but −100 one time in 20."""

    def step(self, action):
        return 0, action * (-100 if self.np_random.random() < 0.05 else 1), True, False, {}


class Ledge(Small):
    """Take 5 now, or cross two cells to 10. A wrong action on a cell costs 200."""

    def step(self, action):
        if action == 0:
            return self.state, -200 if self.state else 5, True, False, {}
        if self.state == 2:
            return 2, 10, True, False, {}
        self.state += 1
        return self.state, 0, False, False, {}


class Long(Small):
    def step(self, action):
        self.steps += 1
        return 0, 1.0, self.steps == 2000, False, {}


class Masked(Small):
    """The action that pays most is illegal in every other state."""

    action_space = spaces.Discrete(3)

    def action_masks(self):
        return [True, True, self.state == 0]

    def step(self, action):
        assert self.action_masks()[action]
        self.state, self.steps = 1 - self.state, self.steps + 1
        return self.state, float(action), self.steps == 6, False, {}


class MaskedInDict(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Masked())
        self.observation_space = spaces.Dict(
            state=spaces.Discrete(3), action_mask=spaces.MultiBinary(3)
        )

    def observation(self, state):
        return {"state": state, "action_mask": np.array(self.env.action_masks(), np.int8)}


class Breaks(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 30:
            raise RuntimeError("The simulator broke.")
        return super().step(action)


def q_of(model, observation):
    return model(torch.from_numpy(model.encode(observation)))[0].tolist()


# The right values


@pytest.mark.slow
def test_three_lines_solve_cartpole_in_other_units():
    data = OnlineDataModule(cartpole_in_other_units, total_env_steps=60_000)
    trainer = fit(data).trainer
    assert trainer.test(datamodule=data, ckpt_path="best")[0]["test/return"] > 490 * 1000


def test_a_gamble_is_valued_by_its_mean_and_declined():
    # In batches of 128, the noise of the last updates alone would be 0.4.
    model = fit(data := brief(Gamble, 6000, batch_size=1024), limit_val_batches=0)
    steps = data.replay_buffer[:]
    mean = steps.reward[steps.action == 1].mean().item()
    assert mean == pytest.approx(-4.05, abs=1.5)  # The standard error of these draws is 0.85.
    assert q_of(model, 0) == pytest.approx([0, mean], abs=0.5)
    assert model.act(0) == 0


def test_exploration_does_not_spoil_the_value_of_a_ledge():
    model = fit(brief(Ledge, 6000), limit_val_batches=0)
    assert q_of(model, 0) == pytest.approx([5, 10 * 0.99**2], abs=0.1)


def test_a_mask_from_a_method_is_obeyed_and_then_required():
    fit(brief(Masked)).trainer.save_checkpoint("masked.ckpt")
    model = DQN.load_from_checkpoint("masked.ckpt")
    assert model.act(1, action_mask=[True, False, False]) == 0
    with pytest.raises(ConfigurationError, match="action_mask"):
        model.act(1)
    assert model.predict_step(torch.eye(3)).keys() == {"q_values"}


def test_a_mask_in_a_dict_is_obeyed_with_nothing_more():
    model = fit(brief(MaskedInDict))
    assert model.act({"state": 0, "action_mask": np.array([0, 1, 0], np.int8)}) == 1
    for action in range(3):
        seen = {"state": 0, "action_mask": np.eye(3, dtype=np.int8)[action]}
        assert model.act(seen, action_mask=[1, 1, 1]) == action


@pytest.mark.parametrize("env", [ColourAndFlag, "MiniGrid-Empty-5x5-v0"])
def test_an_image_in_a_dict_gets_convolutions(env):
    model = fit(brief(env, 100), limit_val_batches=0)
    assert any(isinstance(layer, nn.Conv2d) for layer in model.network.modules())


def test_a_failing_env_leaves_a_checkpoint():
    with pytest.raises(RuntimeError, match="simulator broke"):
        fit(brief(Breaks), limit_val_batches=0)
    assert torch.load("lightning_logs/version_0/last.ckpt")["global_step"] == 19


def test_a_long_episode_is_scored_whole():
    model = fit(
        data := brief(Long, 2500, num_envs=1, env_steps_per_collect=500, warmup_env_steps=2000)
    )
    assert model.trainer.checkpoint_callback.best_model_score == 2000
    assert model.trainer.test(model, data)[0]["test/return"] == 2000


@pytest.mark.slow
def test_a_default_categorical_reaches_the_values_of_cartpole():
    data = OnlineDataModule("CartPole-v1", total_env_steps=50_000)
    model = fit(data, model=DQN((4,), 2, distribution=Categorical()))
    assert max(q_of(model, [0, 0, 0, 0])) == pytest.approx(100, abs=10)


def test_a_default_categorical_holds_any_sum_of_rewards():
    model = DQN((3,), 2, gamma=0.95, distribution=Categorical())
    fit(brief(Long, 3000), TargetUpdate(10), model=model, limit_val_batches=0)
    assert q_of(model, 0) == pytest.approx([20, 20], abs=1)


@pytest.mark.slow
def test_neural_td_explains_the_values_of_cartpole():
    data = brief(policy="uniform", total_env_steps=8000, val_episodes=10)
    model = fit(data, model=NeuralTD(data.observation_shape), val_check_interval=1.0)
    assert model.trainer.callback_metrics["val/explained_variance"] > 0.25


def test_the_learning_rate_falls_under_an_optimiser_of_your_own():
    rates = AfterUpdate(lambda trainer, *_: trainer.optimizers[0].param_groups[0]["lr"])
    model = DQN((4,), 2, optimizer=partial(torch.optim.RMSprop, lr=0.004))
    fit(brief(), rates, model=model, limit_val_batches=0)
    assert rates.seen == pytest.approx(np.linspace(0.004, 0, 41)[1:])


def test_an_atari_id_gets_the_atari_recipe():
    config = read_config(find_config("dqn/atari_fast"))
    data = OnlineDataModule("ALE/Breakout-v5")
    model = DQN(data.observation_shape, data.num_actions)
    model.use_recipe(data.kind)

    def assert_within(stated, found):
        if isinstance(stated, str):  # A class has several paths.
            assert stated.rpartition(".")[2] == found.rpartition(".")[2]
        elif not isinstance(stated, dict):
            assert stated == (list(found) if isinstance(found, tuple) else found)
        for key, value in stated.items() if isinstance(stated, dict) else ():
            assert_within(value, found[key])

    stated = config["data"]["init_args"]
    del stated["env"], stated["observations"], stated["atari"]["sticky_action_probability"]
    del stated["val_episodes"], stated["test_episodes"]  # By default they follow the budget.
    assert stated.pop("sampler")["class_path"].endswith("PrioritySampler")
    assert data.hparams.sampler["alpha"] == 0.5
    assert_within(stated, data.hparams)
    assert_within(config["model"]["init_args"], model.hparams)
    assert_within(config["target_update"], model.recipe["target_update"])
    # A start that is left open is 1 for weights that have not learnt.
    assert config["epsilon"] == {"start": 1} | model.recipe["epsilon"]


# What the module supplies


def test_a_bare_trainer_validates_decays_epsilon_and_keeps_the_best(capsys):
    class Counts(L.Callback):
        validations = 0

        def on_validation_end(self, trainer, module):
            self.validations += not trainer.sanity_checking

    epsilons, counts = AfterUpdate(lambda _, model, __: model.epsilon), Counts()
    model = fit(brief(total_env_steps=1000), epsilons, counts)
    assert counts.validations == 10
    # 300 env steps of decay, of which the warm-up and the first collection take 200.
    assert epsilons.seen[0] == pytest.approx(1 - 0.95 * 200 / 300)
    assert epsilons.seen[-1] == 0.05
    assert_same(model.network.state_dict(), model.target_network.state_dict())
    best = Path(model.trainer.checkpoint_callback.best_model_path)
    assert best.name == "best.ckpt"
    assert (best.parent / "last.ckpt").exists()
    assert "Best val/return" in capsys.readouterr().out
    fit(brief(), counts := Counts(), val_check_interval=1.0)
    assert counts.validations == 1


def test_the_users_own_callbacks_win():
    own = TargetUpdate(7), EpsilonDecay(0.3, 0.3), ModelCheckpoint("mine")
    callbacks = fit(brief(), *own).trainer.callbacks
    kinds = TargetUpdate, EpsilonDecay, ModelCheckpoint
    assert [each for each in callbacks if isinstance(each, kinds)] == list(own)


def test_checkpoints_can_be_turned_off_and_epsilon_set():
    model = DQN((4,), 2)
    model.epsilon = 0.2
    fit(brief(), model=model, enable_checkpointing=False)
    assert model.epsilon == 0.2
    assert not list(Path().rglob("*.ckpt"))


def test_pqn_gets_its_recipe():
    data = RolloutDataModule("CartPole-v1", total_env_steps=2048, epochs=1, val_episodes=1)
    trainer = fit(data, model=PQN((4,), 2)).trainer
    assert trainer.gradient_clip_val == 10
    assert {EpsilonDecay, RunCheckpoints} <= set(map(type, trainer.callbacks))


def test_a_resume_keeps_what_was_derived_from_the_first_budget():
    last = fit(brief(total_env_steps=1000), max_steps=5).trainer.checkpoint_callback.last_model_path
    epsilons = AfterUpdate(lambda _, model, __: model.epsilon)
    fit(data := brief(total_env_steps=50_000), epsilons, ckpt_path=last, max_steps=6)
    assert (data.buffer_size, data.warmup_env_steps) == (1000, 200)
    assert epsilons.seen == [pytest.approx(1 - 0.95 * 240 / 300)]


# A derived default gives way


@pytest.mark.parametrize(
    "arguments",
    [
        {"network": nn.Linear(4, 2)},
        {"network": lambda shape, outputs: nn.Linear(4, 2)},
        {"network": StateActionNetwork},
        {"distribution": Quantiles},
        {"target_rule": lambda batch, *_: batch.reward},
    ],
)
def test_no_default_clashes_with_an_argument_of_the_module(arguments):
    model = fit(brief(total_env_steps=100), model=DQN((4,), 2, **arguments), limit_val_batches=0)
    assert model.trainer.global_step == 10


def test_what_has_its_own_units_is_not_rescaled():
    assert not DQN((4,), 2, distribution=Categorical(low=0, high=1)).hparams.scale_rewards
    assert not DQN((4, 84, 84), 2, network=ConvNet).hparams.scale_observations
    ready = nn.Linear(4, 2)
    assert DQN((4,), 2, network=ready).network is ready
    assert DQN((4,), 2, network=MLP).hparams.scale_observations


@pytest.mark.parametrize(
    "arguments",
    [
        {"total_env_steps": 5},
        {"total_env_steps": 60, "n_step": 20},
        {"single_instance": True},
        {"env_steps_per_collect": 3},
        {"env": lambda: gym.make_vec("CartPole-v1", 3, "sync")},
    ],
)
def test_no_default_clashes_with_an_argument_of_the_data(arguments):
    data = brief(**{"total_env_steps": 60, **arguments})
    fit(data, limit_val_batches=0)
    assert data.env_steps >= data.total_env_steps


def test_a_changed_network_is_kept_whatever_the_data():
    model = DQN((4,), 2)
    nn.init.zeros_(model.network.layers[-1].weight)
    network = model.network
    model.use_recipe("log")
    assert model.network is network
    assert (model.cql_alpha, model.hparams.folds) == (1, 0)


# Refused, or stopped


def test_diverging_values_stop_the_run_and_keep_its_best():
    class Inflates(L.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            if trainer.global_step == 21:
                nn.init.constant_(model.network.layers[-1].bias, 1e5)

    with pytest.raises(NonFiniteError, match="Q-values diverged"):
        fit(brief(), Inflates(), log_every_n_steps=2)
    best = DQN.load_from_checkpoint("lightning_logs/version_0/best.ckpt")
    assert max(q_of(best, [0, 0, 0, 0])) < 100


def test_an_epsilon_that_cannot_reach_its_collector_is_refused():
    model = DQN((4,), 2)
    collector = Collector(GymEnv("CartPole-v1"), as_actor(model), frames_per_batch=8)
    with pytest.raises(ConfigurationError, match="EGreedyModule"):
        fit(brief(collector=collector), EpsilonDecay(), model=model)
    assert fit(brief(collector=collector), model=model, max_steps=1).trainer.global_step == 1
    collector.shutdown()


def test_a_checkpoint_under_a_stale_score_is_refused():
    with pytest.raises(ConfigurationError, match="every_n_train_steps"):
        fit(brief(), ModelCheckpoint(monitor="val/return", every_n_train_steps=3))
