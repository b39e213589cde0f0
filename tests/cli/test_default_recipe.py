"""`fit --data.env`, with nothing else."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch

from lightning_rl import DQN, PQN, OfflineDataModule, OnlineDataModule, RolloutDataModule
from lightning_rl._utils.config_files import dump, load_yaml, read_config
from lightning_rl.cli import main
from lightning_rl.distributions import Quantiles
from lightning_rl.errors import ConfigurationError
from tests.helpers import assert_same, fit, read_scalars
from tests.toy_envs import Counter

RUN = Path("runs/default-0")
BRIEF = ["fit", "--data.env=tests.toy_envs.Counter", "--data.total_env_steps=80"]
BRIEF += ["--data.updates_per_collect=1"]


class Graded(Counter):
    """Every other episode succeeds, and says so only then."""

    def reset(self, *, seed=None, options=None):
        self.episodes = 0 if seed is not None else self.episodes + 1
        return super().reset(seed=seed)

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": 10 * result[0][0]} | (
            {} if self.episodes % 2 else {"is_success": True}
        )


class Glimpse(gym.Env):
    """Pays for the action that says which half of the image is lit."""

    observation_space = gym.spaces.Box(0, 255, (20, 20, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half, self.image = self.np_random.integers(2), np.zeros((20, 20, 3), np.uint8)
        self.image[10 * self.half :][:10] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.half), True, False, {}


def weights(run):
    return torch.load(Path(run, "last.ckpt"))["state_dict"]


def saved(run):
    return read_config(Path(run, "config.yaml"))


def printed(capsys, *flags):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *flags, "--print_config"])
    return load_yaml(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("module", "datamodule", "arguments", "run"),
    [
        (DQN, OnlineDataModule, {"env": "CartPole-v1", "total_env_steps": 100}, "default-0"),
        (
            DQN,
            OnlineDataModule,
            {"env": f"{__name__}.Glimpse", "total_env_steps": 100},
            "default-0",
        ),
        (DQN, OfflineDataModule, {"source": "log.csv", "total_updates": 20}, "cql-0"),
        (PQN, RolloutDataModule, {"env": "CartPole-v1", "total_env_steps": 2100}, "run-0"),
    ],
    ids=["vector", "image", "log", "PQN"],
)
def test_the_command_its_saved_config_and_the_program_give_one_agent(
    module, datamodule, arguments, run
):
    rows = (f"{n // 5},{n % 5},{n % 3},{n % 3 * n % 2},{n % 5 == 4}" for n in range(200))
    Path("log.csv").write_text("\n".join(["episode,wear,action,reward,terminated", *rows]))
    arguments = arguments | ({"estimate_updates": 2} if "source" in arguments else {})
    flags = [f"--data.{name}={value}" for name, value in arguments.items()]
    main(["fit", *flags, *["--model=PQN"] * (module is PQN), "--seed_everything=7"])
    main(["fit", f"--config=runs/{run}/config.yaml"])

    L.seed_everything(7)
    data = datamodule(**arguments)
    model = module(data.observation_shape, data.num_actions)
    L.Trainer(accelerator="cpu").fit(model, data)
    assert_same(weights(f"runs/{run}"), model.state_dict())
    assert_same(weights(f"runs/{run}-0"), model.state_dict())
    config = saved(f"runs/{run}")
    assert config["format_version"] == 3
    arguments = config["model"]["init_args"] | config["data"]["init_args"]
    decided_during_the_run = {"compile_update", "val_episodes", "test_episodes"}
    assert {name for name, value in arguments.items() if value == "auto"} <= decided_during_the_run
    assert config["model"]["init_args"]["optimizer"]["init_args"]["lr"] > 0


def test_an_atari_id_gets_its_recipe_and_saves_it():
    small = ["--data.total_env_steps=64", "--data.num_envs=2", "--data.batch_size=4"]
    small += ["--data.warmup_env_steps=32", "--trainer.limit_val_batches=0"]
    main(["fit", "--data.env=ALE/Breakout-v5", *small])
    main(["fit", f"--config={RUN}/config.yaml"])
    config = saved(RUN)
    assert config["model"]["init_args"]["gamma"] == 0.97
    assert config["data"]["init_args"]["atari"]["screen_size"] == 42
    assert config["target_update"]["every_n_updates"] == 100
    assert_same(weights(RUN), weights(f"{RUN}-0"))


def test_a_fixed_policy_is_valued_with_no_config():
    flags = ["--model=NeuralTD", "--data.env=FrozenLake-v1", "--data.policy=uniform"]
    main(["fit", *flags, "--data.total_env_steps=100", "--data.updates_per_collect=1"])
    main(["fit", "--config=runs/run-0/config.yaml"])
    assert_same(weights("runs/run-0"), weights("runs/run-0-0"))


def test_a_flag_changes_one_entry_of_the_recipes_part(capsys):
    flags = ["--model.optimizer.lr", "3e-4", "--model.network.hidden_sizes", "[64]"]
    flags += ["--epsilon.end", "0.1", "--target_update.tau", "0.5", "--data.atari.screen_size=64"]
    flags += ["--model.lr_scheduler.end_factor=0.5", "--model.distribution.num_atoms=11"]
    flags += ["--model.augmentation.shift=4", "--data.sampler.alpha=0.25"]
    config = printed(capsys, *flags, "--data.env=ALE/Pong-v5")
    parts = config | config["model"]["init_args"] | config["data"]["init_args"]
    for name, expected in {
        "optimizer": {"lr": 3e-4, "eps": 1e-5},
        "network": {"hidden_sizes": [64], "channels": [32, 32]},
        "epsilon": {"end": 0.1, "curve": "geometric", "budget_share": 0.2},
        "target_update": {"tau": 0.5, "every_n_updates": 100},
        "atari": {"screen_size": 64, "serve_after_steps": 100},
        "lr_scheduler": {"end_factor": 0.5},
        "distribution": {"num_atoms": 11, "high": 10},
        "augmentation": {"shift": 4, "intensity": 0},
        "sampler": {"alpha": 0.25},
    }.items():
        assert expected.items() <= parts[name].get("init_args", parts[name]).items(), name


def test_the_recipe_follows_the_data_and_gives_way(capsys):
    config = printed(capsys, "--data.source=log.csv", "--config={target_update: {tau: 0.5}}")
    assert config["target_update"]["init_args"]["every_n_updates"] == 25
    config = printed(capsys, "--data.env=ALE/Pong-v5", "--epsilon.env_steps=500")
    assert config["epsilon"]["init_args"]["budget_share"] is None
    named = ["--model.optimizer=torch.optim.Adam", "--model.optimizer.lr=0.5"]
    config = printed(capsys, "--data.env=ALE/Pong-v5", *named)
    assert config["model"]["init_args"]["optimizer"]["init_args"]["eps"] == 1e-8
    Path("all.yaml").write_text(dump(printed(capsys, "--data.env=CartPole-v1")))
    config = printed(capsys, "--config=all.yaml", "--model.lr_scheduler.end_factor=0.5")
    assert config["model"]["init_args"]["lr_scheduler"]["class_path"].endswith("LinearDecay")


def test_a_distribution_needs_no_other_flag():
    main([*BRIEF, "--model.distribution", "Quantiles"])
    main(["fit", f"--config={RUN}/config.yaml"])
    assert isinstance(DQN.load_from_checkpoint(RUN / "last.ckpt").distribution, Quantiles)
    assert_same(weights(RUN), weights(f"{RUN}-0"))


def test_with_no_seed_each_run_draws_its_own_and_keeps_it(capsys):
    main(BRIEF)
    main(BRIEF)
    seed = saved(RUN)["seed_everything"]
    assert seed != saved("runs/default-1")["seed_everything"]
    assert f"--seed_everything {seed}" in capsys.readouterr().out
    main([*BRIEF, f"--run_folder={RUN}", "--data.total_env_steps=120"])
    main(["test", "-c", "dqn/default", BRIEF[1], f"--ckpt_path={RUN}/best.ckpt"])
    assert saved(RUN)["seed_everything"] == saved("runs/default-test-0")["seed_everything"] == seed
    assert "The seed is" not in capsys.readouterr().out


@pytest.mark.parametrize("again", [[], ["--config=dqn/default", *BRIEF[1:]]])
def test_a_resume_keeps_what_was_derived(again):
    main([*BRIEF, "--data.total_env_steps=200"])
    main(["fit", *again, f"--ckpt_path={RUN}/last.ckpt", "--data.total_env_steps=280"])
    data = saved(RUN)["data"]["init_args"]
    assert (data["total_env_steps"], data["buffer_size"], data["warmup_env_steps"]) == (
        280,
        200,
        40,
    )


def test_a_config_of_a_later_format_is_refused(capsys):
    Path("config.yaml").write_text("format_version: 4")
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "--config=config.yaml"])
    assert "Upgrade lightning_rl" in capsys.readouterr().err


def test_success_chosen_keys_and_the_final_score_are_logged():
    brief = [
        "--data.total_env_steps=240",
        "--data.updates_per_collect=1",
        "--data.info_keys=[cost]",
    ]
    main(["fit", f"--data.env={__name__}.Graded", *brief])
    latest = {name: points[-1][1] for name, points in read_scalars(RUN).items()}
    assert (latest["train/success_rate"], latest["val/success_rate"]) == (0.5, 1)
    assert (latest["train/info/cost"], latest["val/info/cost"], latest["hp_metric"]) == (30, 30, 3)


@pytest.mark.parametrize(
    ("word", "status", "said"),
    [
        ("--help", 0, "fit --data.env"),
        ("--version", 0, "lightning-rl 0."),
        ("fti", 2, "Did you mean 'fit'"),
    ],
)
def test_help_and_a_mistyped_command_import_no_torch(word, status, said):
    command = [sys.executable, "-X", "importtime", "-m", "lightning_rl", word]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, said in result.stdout + result.stderr) == (status, True)
    assert "torch" not in result.stderr


def test_a_fit_of_nothing_says_what_to_give(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit"])
    assert "--data.env CartPole-v1" in capsys.readouterr().err


def test_a_count_is_checked_before_anything_is_derived_from_it(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "--data.env=CartPole-v1", "--data.env_steps_per_collect=0"])
    assert "env_steps_per_collect must" in capsys.readouterr().err


class GradedByTask(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"is_success": {"reach": True, "grasp": False}}


def test_a_success_that_is_no_number_is_refused_only_if_it_is_asked_for():
    model = fit(OnlineDataModule(GradedByTask, total_env_steps=100))
    assert "train/return" in model.trainer.callback_metrics
    assert "train/success_rate" not in model.trainer.callback_metrics
    with pytest.raises(ConfigurationError, match="is_success"):
        fit(OnlineDataModule(GradedByTask, total_env_steps=100, info_keys=["is_success"]))
