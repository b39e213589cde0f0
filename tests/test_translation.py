"""The translation of settings and its page, beside Stable-Baselines3."""

import inspect
import math
import re

import numpy as np
import pytest
import yaml
from stable_baselines3 import DQN as SB3DQN
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from benchmarks.rl_zoo import RECIPES, run_ours, run_sb3
from examples.translate_sb3 import from_the_zoo, translate
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")

PAGE = (ROOT / "docs" / "translation.md").read_text(encoding="utf-8")
SMALL = {"net_arch": [16], "batch_size": 16}
ROUNDS_OF_EIGHT = {
    **SMALL,
    "env": "CartPole-v1",
    "total_timesteps": 250,
    "learning_starts": 0,
    "train_freq": 8,
    "gradient_steps": 4,
    "learning_rate": 1e-2,
    "buffer_size": 100,
    "exploration_fraction": 0.5,
}


def table_under(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return [row.split(" | ") for row in re.findall(r"^\| (.*) \|$", section, re.MULTILINE)[2:]]


def shares(run):
    return [move.share for move in run.moves]


def run_both(recipe):
    """Both runs, once all that holds for every recipe is checked."""
    theirs, ours = run_sb3(recipe, seed=0), run_ours(translate(**recipe), seed=0)
    assert ours.updates == theirs.updates > 0
    assert ours.buffer_size == theirs.buffer_size
    assert list(ours.epsilons) == list(theirs.epsilons)  # The env steps at which each trains
    # The ε with which SB3 ends one collection is ours for the whole of the next.
    assert [*ours.epsilons.values()][1:] == pytest.approx([*theirs.epsilons.values()][:-1])
    assert len(set(ours.epsilons.values())) > 2
    return theirs, ours


def test_the_pages_settings_are_the_zoos():
    shown = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert from_the_zoo(**shown) == translate(**RECIPES["CartPole-v1"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"policy": "CnnPolicy"}, "only an MlpPolicy"), ({"policy_kwargs": "dict()"}, "a mapping")],
)
def test_what_is_not_translated_is_named(setting, message):
    with pytest.raises(ValueError, match=message):
        from_the_zoo(env="CartPole-v1", n_timesteps=100, **setting)


def test_the_defaults_are_those_of_sb3():
    ours, theirs = inspect.signature(translate).parameters, inspect.signature(SB3DQN).parameters
    for name in ours.keys() - {"env", "total_timesteps", "n_envs", "net_arch"}:
        assert ours[name].default == theirs[name].default, name
    model = SB3DQN("MlpPolicy", "CartPole-v1", buffer_size=1, device="cpu")
    assert list(ours["net_arch"].default) == model.policy.net_arch


def test_the_table_names_the_settings_that_each_keyword_changes():
    def flat(config, prefix=""):
        for key, value in config.items():
            if isinstance(value, dict):
                yield from flat(value, prefix if key == "init_args" else f"{prefix}{key}.")
            else:
                yield prefix + key, value

    named = {}
    for theirs, _, ours in table_under("The settings"):
        if theirs.startswith("`"):
            keys = re.findall(r"`([\w.]+)`", ours)
            named |= zip(re.findall(r"(\w+)`", theirs), keys, strict=False)
    defaults = {
        name: each.default for name, each in inspect.signature(translate).parameters.items()
    }
    recipe = defaults | {"env": "CartPole-v1", "total_timesteps": 1000}
    usual = dict(flat(translate(**recipe)))
    for name in recipe.keys() - {"env"}:
        changed = dict(flat(translate(**{**recipe, name: recipe[name] * 2})))
        assert changed[named[name]] != usual[named[name]], name


@pytest.mark.slow
def test_zoo_cartpole_moves_the_target_once_a_round():
    short = {"total_timesteps": 1700, "exploration_fraction": 0.8}
    theirs, ours = run_both(RECIPES["CartPole-v1"] | SMALL | short)
    assert ours.moved_after == theirs.moved_after
    assert shares(ours) == shares(theirs) == [1] * (len(theirs.epsilons) - 1)


@pytest.mark.parametrize(("env", "budget"), [("Acrobot-v1", 800), ("MountainCar-v0", 2900)])
@pytest.mark.slow
def test_zoo_recipes_with_a_long_interval_move_the_target_as_often(env, budget):
    short = {"total_timesteps": budget, "exploration_fraction": 0.8}
    theirs, ours = run_both(RECIPES[env] | SMALL | short)
    assert len(ours.moves) == len(theirs.moves) >= 3
    assert shares(ours) == shares(theirs)
    # These intervals end in mid-round every other time, so two of SB3's gaps give its mean.
    interval = (theirs.moved_after[2] - theirs.moved_after[0]) / 2
    assert set(np.diff([0, *ours.moved_after])) == {interval}
    assert np.abs(np.subtract(ours.moved_after, theirs.moved_after)).max() <= interval


@pytest.mark.parametrize(
    ("n_envs", "interval", "tau", "every_n_updates", "our_tau", "their_moves"),
    [
        (1, 3, 1, 4, 1, [4, 8, 12, 16]),
        (1, 8, 1, 4, 1, [4, 8, 12, 16]),
        (1, 24, 0.1, 12, 0.1, [8, 20, 32, 44]),
        (1, 20, 1, 10, 1, [8, 16, 28, 36]),
        (3, 50, 1, 8, 1, [4, 12, 20, 28]),
        (3, 14, 0.1, 4, 0.19, [4, 8, 12, 16]),
    ],
)
@pytest.mark.slow
def test_when_the_target_moves(n_envs, interval, tau, every_n_updates, our_tau, their_moves):
    recipe = ROUNDS_OF_EIGHT | {"n_envs": n_envs, "target_update_interval": interval, "tau": tau}
    theirs, ours = run_both(recipe)
    assert translate(**recipe)["target_update"]["every_n_updates"] == every_n_updates
    assert theirs.moved_after[:4] == their_moves
    assert ours.moved_after[:4] == [every_n_updates * n for n in (1, 2, 3, 4)]
    for run in (theirs, ours):
        assert shares(run) == pytest.approx([our_tau] * len(run.moves), rel=1e-3)
    assert abs(len(ours.moves) - len(theirs.moves)) <= 1


def test_all_the_steps_of_many_envs_are_trained_on_and_tau_holds_on_average():
    settings = {"n_envs": 3, "gradient_steps": -1, "learning_starts": 48, "tau": 0.1}
    theirs, ours = run_both(ROUNDS_OF_EIGHT | settings | {"target_update_interval": 9})
    assert ours.moved_after == theirs.moved_after
    # A round holds 8 / 3 intervals, so three rounds hold a whole number.
    kept = [math.prod(1 - share for share in shares(run)[:3]) for run in (theirs, ours)]
    assert kept == pytest.approx([0.9**8] * 2, rel=1e-3)


def test_waiting_for_the_first_n_step_return_costs_no_updates():
    recipe = ROUNDS_OF_EIGHT | {"total_timesteps": 20, "n_envs": 2, "train_freq": 1, "n_steps": 4}
    assert run_ours(translate(**recipe), seed=0).updates == run_sb3(recipe, seed=0).updates


class NormalisedFeatures(FlattenExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.flatten = nn.BatchNorm1d(self.features_dim)


class Normalised(nn.Sequential):
    def __init__(self, observation_shape, num_actions):
        super().__init__(nn.BatchNorm1d(*observation_shape), nn.Linear(4, num_actions))


def test_batch_norm_statistics_are_copied_while_the_weights_move_by_tau():
    recipe = ROUNDS_OF_EIGHT | {"total_timesteps": 40, "target_update_interval": 2, "tau": 0.1}
    config = translate(**recipe)
    config["model"]["init_args"]["network"] = {"class_path": f"{__name__}.Normalised"}
    theirs = run_sb3(recipe, seed=0, features_extractor_class=NormalisedFeatures)
    ours = run_ours(config, seed=0)
    assert ours.moved_after == theirs.moved_after != []
    assert shares(ours) == pytest.approx(shares(theirs), rel=1e-3)
    assert max(shares(theirs)) < 0.5
    assert all(move.copied_statistics for move in theirs.moves + ours.moves)
