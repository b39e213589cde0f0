"""`fit --data.env`, with nothing else."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lightning_rl import OnlineDataModule
from lightning_rl.cli import main
from lightning_rl.errors import ConfigurationError
from tests.helpers import fit, read_scalars
from tests.toy_envs import Counter

RUN = Path("runs/default-0")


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


def derived(capsys, *flags):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--data.env=CartPole-v1", *flags, "--print_config"])
    config = yaml.safe_load(capsys.readouterr().out)
    data = config["data"]["init_args"]
    names = ("warmup_env_steps", "buffer_size", "updates_per_collect")
    return [*(data[name] for name in names), config["epsilon"]["init_args"]["env_steps"]]


def test_settings_follow_the_budget_and_yield_to_flags(capsys):
    assert derived(capsys) == [2500, 100_000, 1, 30_000]
    assert derived(capsys, "--data.total_env_steps=5000") == [1000, 5000, 8, 1500]
    assert derived(capsys, "--data.total_env_steps=5e6") == [50_000, 1_000_000, 1, 1_500_000]
    assert derived(capsys, "--data.buffer_size=77", "--epsilon.env_steps=5") == [2500, 77, 1, 5]


@pytest.mark.parametrize(
    "again",
    [
        [],
        [
            "--config=dqn/default",
            "--data.env=tests.toy_envs.Counter",
            "--data.updates_per_collect=1",
        ],
    ],
)
def test_a_resume_keeps_what_was_derived(again, capsys):
    main(
        [
            "fit",
            "--data.env=tests.toy_envs.Counter",
            "--data.total_env_steps=200",
            "--data.updates_per_collect=1",
        ]
    )
    assert "data.warmup_env_steps: 40" in capsys.readouterr().out
    main(["fit", *again, f"--ckpt_path={RUN}/last.ckpt", "--data.total_env_steps=280"])
    config = yaml.safe_load((RUN / "config.yaml").read_text())
    assert (
        config["data"]["init_args"]["buffer_size"],
        config["epsilon"]["init_args"]["env_steps"],
    ) == (200, 60)
    assert torch.load(RUN / "last.ckpt")["global_step"] == (280 - 56) / 8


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
    ("word", "status", "said"), [("--help", 0, "fit --data.env"), ("fti", 2, "Did you mean 'fit'")]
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


def printed_data(capsys, *flags):
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "fit",
                *flags,
                "--data.env=CartPole-v1",
                "--data.total_env_steps=999",
                "--print_config",
            ]
        )
    return yaml.safe_load(capsys.readouterr().out)["data"]["init_args"]


def test_only_a_command_that_names_no_model_gets_the_recipe(capsys):
    named = ["--model.class_path=lightning_rl.DQN", "--data.class_path=OnlineDataModule"]
    assert printed_data(capsys, *named)["n_step"] == 3
    sampler = "{data: {init_args: {sampler: {class_path: lightning_rl.data.PrioritySampler}}}}"
    assert printed_data(capsys, f"--config={sampler}")["n_step"] == 8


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
