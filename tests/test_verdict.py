"""What evaluation costs, where it plays, and what it says at the end."""

import re
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from scipy import stats

from lightning_rl import DQN, PQN, OnlineDataModule, RolloutDataModule, RunCheckpoints
from lightning_rl.cli import main
from lightning_rl.data.evaluation.verdict import Score, is_higher, is_still_rising
from lightning_rl.errors import ConfigurationError
from tests.helpers import AfterUpdate, make_trainer, read_scalars


class Pays(gym.Env):
    """Each step pays `wage`, `bonus` more for action 1, and noise. `steps` counts by the wage."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length=5, wage=1.0, bonus=0.0, noise=0.0, steps=None):
        self.length, self.wage, self.bonus, self.noise = length, wage, bonus, noise
        self.steps = [] if steps is None else steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        self.steps.append(self.wage)
        reward = self.wage + self.bonus * action + self.noise * self.np_random.exponential()
        return np.float32([self.age / self.length]), reward, self.age == self.length, False, {}


def fitted(budget, *callbacks, data=(), trainer=(), ckpt_path=None, **env):
    """With few updates, and the default evaluation."""
    options = {"env_steps_per_collect": budget // 50, "updates_per_collect": 1, "num_envs": 2}
    data = OnlineDataModule(partial(Pays, **env), total_env_steps=budget, **options | dict(data))
    model = DQN(data.observation_shape, data.num_actions)
    make_trainer(*callbacks, limit_val_batches=1.0, **dict(trainer)).fit(
        model, data, ckpt_path=ckpt_path
    )
    return model


@pytest.mark.parametrize(
    ("length", "noise", "most"), [(1000, 0, 4000), (5, 1, 1100), (70, 1, 1100)]
)
def test_evaluation_keeps_to_its_share_and_says_what_it_took(length, noise, most, capsys):
    fitted(4000, length=length, noise=noise, steps=(steps := []))
    assert 2 * length <= len(steps) - 4000 <= most
    assert f"Evaluation took {len(steps) - 4000:,} env steps" in capsys.readouterr().out


def test_the_users_counts_win():
    counts = {"data": {"val_episodes": 3, "eval_env_kwargs": {"wage": 2}}, "length": 100}
    model = fitted(400, trainer={"val_check_interval": 0.25}, **counts, steps=(steps := []))
    assert len(model.trainer.datamodule.state_dict()["ledger"]["curve"]["validation"]) == 4
    assert steps.count(2) == 4 * 3 * 100 + 2 * 100


def test_a_resume_makes_the_validations_of_an_unbroken_run():
    def fail(trainer, *_):
        if trainer.global_step == 23:
            raise KeyError

    options = {"length": 70, "noise": 1, "data": {"seed": 0}}
    with pytest.raises(KeyError):
        fitted(4000, AfterUpdate(fail), RunCheckpoints("run", every_n_updates=11), **options)
    resumed = fitted(4000, RunCheckpoints("run"), ckpt_path="run/last.ckpt", **options)
    ledgers = [
        m.trainer.datamodule.state_dict()["ledger"] for m in (resumed, fitted(4000, **options))
    ]
    assert ledgers[0] == ledgers[1]
    assert 2 < len(ledgers[0]["curve"]["validation"]) < 10


def test_a_fit_and_a_test_end_with_the_score_beside_a_random_policys(capsys):
    model = fitted(4000, RunCheckpoints("run"), bonus=1, noise=0.1)
    said = capsys.readouterr().out
    best, random = map(float, re.findall(r"scores ([\d.]+) \(95%", said))
    assert (best, random) == pytest.approx((10.5, 8), abs=0.5)
    assert "It beats a random policy" in said
    assert Image.open("run/learning_curve.png").size == (640, 400)
    data = OnlineDataModule(partial(Pays, noise=1), test_episodes=50)
    L.Trainer(logger=False).test(model, data)
    said = capsys.readouterr().out
    assert "not been shown to do better than random" in said
    assert "The test took 500 env steps" in said


def test_scores_from_an_earlier_evaluation_env_do_not_keep_best_ckpt():
    fitted(200, RunCheckpoints("run"), data={"eval_env_kwargs": {"wage": 100}})
    later = {"eval_env_kwargs": {"wage": 2}, "env_steps_per_collect": 4}
    fitted(400, saver := RunCheckpoints("run"), data=later, ckpt_path="run/last.ckpt")
    assert (saver.best["score"], saver.best["env_steps"]) == (10, 400)


def test_a_test_on_a_loader_repeats_no_verdict(capsys):
    model = fitted(400)
    capsys.readouterr()
    model.trainer.test(model, iter([model.trainer.datamodule.replay_buffer[:4]]))
    assert "scores" not in capsys.readouterr().out


def test_the_verdict_is_of_the_best_weights_and_leaves_the_last(capsys):
    def spoil(trainer, model, _):
        model.network.layers[-1].bias.data[2] = 99 if trainer.global_step < 20 else -99

    savers = ModelCheckpoint("others", save_last=True), RunCheckpoints("run")
    model = fitted(2000, AfterUpdate(spoil), *savers, bonus=1)
    assert "best.ckpt scores 10 in each" in capsys.readouterr().out
    assert model.act([0]) == 0


@pytest.mark.parametrize("counts", [(1, 45), (3, 8), (30, 15)])
def test_equal_policies_are_seldom_told_apart_however_skewed_the_scores(counts):
    rng = np.random.default_rng(0)
    claims = [is_higher(*(rng.lognormal(0, 2, count) for count in counts)) for _ in range(100)]
    assert sum(claims) <= 6


def test_few_episodes_decide_only_by_a_wide_gap():
    random = np.array([20.0, 25, 14, 31, 19])
    assert [is_higher(np.array([score]), random) for score in (500, 40)] == [True, None]
    assert is_higher(np.ones(30), np.ones(30)) is False


def test_the_interval_is_students():
    score = Score(scores := np.array([1.0, 4, 2, 8]))
    assert score.mean + score.margin == pytest.approx(
        stats.ttest_1samp(scores, 0).confidence_interval().high
    )


def test_only_a_rise_at_the_end_counts():
    noise, line = np.random.default_rng(0).normal(0, 1, 500), np.linspace(0, 10, 500)
    assert is_still_rising([*line + noise], 10)
    assert not is_still_rising([*line.clip(max=5) + noise], 5)


@pytest.mark.parametrize("flags", [[], ["--model=PQN", "--data.num_envs=2"]])
def test_validation_test_and_play_use_the_eval_env(flags, capsys):
    env = ["--data.env=tests.test_verdict.Pays", "--data.env_kwargs={length: 4, wage: 1}"]
    env += ["--data.eval_env_kwargs.wage=-2", "--data.total_env_steps=64"]
    main(["fit", *flags, *env, "--run_folder=run"])
    scalars = read_scalars(Path("run"))
    assert [{y for _, y in scalars[f"{s}/return"]} for s in ("train", "val", "best")] == [
        {4},
        {-8},
        {-8},
    ]
    main(["play", "--ckpt_path=run/best.ckpt"])
    main(["test", "--ckpt_path=run/best.ckpt"])
    assert re.search("Mean score: -8.*The policy scores -8", capsys.readouterr().out, re.S)


def test_an_eval_env_must_have_the_same_spaces():
    data = RolloutDataModule("CartPole-v1", eval_env="CartPole-v0")
    assert (data.hparams.eval_env, PQN(data.observation_shape, 2).num_actions) == ("CartPole-v0", 2)
    with pytest.raises(ConfigurationError, match=r"eval_env has observations shaped \(6,\)"):
        OnlineDataModule("CartPole-v1", eval_env="Acrobot-v1")
