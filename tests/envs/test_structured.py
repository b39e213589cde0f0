"""Trees of observations, joint actions, and masks from wherever an env puts them."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

from lightning_rl import DQN, OnlineDataModule, RunCheckpoints
from lightning_rl.cli import main
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError, NonFiniteError
from lightning_rl.export import export
from tests.helpers import batches_of, fit
from tests.toy_envs import Counter

TREE = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(-9, 9, (3,), np.float64), spaces.Discrete(4, start=2)]),
    grid=spaces.Box(0, 255, (5, 7, 3), np.uint8),
    note=spaces.Text(5),
    switches=spaces.MultiDiscrete([2, 3]),
)
pytestmark = pytest.mark.filterwarnings("ignore:The observation's 'note' is left out")


class Shows(gym.Env):
    """Observes samples of a space, and notes what it shows and what it is told."""

    def __init__(self, space=TREE, actions=None, log=None):
        self.observation_space, self.action_space = space, actions or spaces.Discrete(3)
        self.log = [] if log is None else log

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        self.steps, self.shown = 0, self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.log.append((self.shown, action))
        self.steps, self.shown = self.steps + 1, self.observation_space.sample()
        return self.shown, 1.0, self.steps == 6, False, {}


def short(env, **options):
    usual = {"total_env_steps": 48, "warmup_env_steps": 16, "n_step": 1, "batch_size": 8}
    usual |= {"num_envs": 1, "warmup_hold": 1}
    return OnlineDataModule(env, **usual | options)


def test_a_network_of_ones_own_gets_each_leaf_as_the_env_showed_it():
    class Listens(nn.Linear):
        def forward(self, leaves):
            self.heard = leaves
            return super().forward(leaves["arm.0"])

    with pytest.warns(UserWarning, match="'note' is left out"):
        data = short(partial(Shows, log=(log := [])))
    assert data.observation_shape == {
        "arm.0": (3,),
        "arm.1": (4,),
        "grid": (3, 5, 7),
        "switches": (5,),
    }
    model = fit(
        data, model=DQN(data.observation_shape, 3, network=Listens(3, 3), scale_observations=False)
    )
    stored = data.replay_buffer[:].observation
    assert stored[0].nbytes == 3 * 4 + 4 + 108 + 2 * 4  # The grid's 105 bytes are rounded up.
    model(stored)
    for row, (shown, _) in enumerate(log):
        heard = {name: leaf[row].numpy() for name, leaf in model.network.body.heard.items()}
        assert heard["arm.0"] == pytest.approx(shown["arm"][0])
        assert heard["arm.1"].tolist() == np.eye(4)[shown["arm"][1] - 2].tolist()
        assert np.array_equal(heard["grid"].transpose(1, 2, 0), shown["grid"])
        assert np.flatnonzero(heard["switches"]).tolist() == (shown["switches"] + [0, 2]).tolist()
    with pytest.raises(NonFiniteError, match=r"'arm\.0' holds NaN"):
        model.act({**shown, "arm": ([np.nan] * 3, 2)})


def test_tensordict_batches_hold_the_tree():
    batch = batches_of(short(Shows, as_tensordict=True))[0]
    grid = batch["next", "observation", "grid"]
    assert (grid.shape, grid.dtype) == ((8, 3, 5, 7), torch.uint8)


@pytest.mark.parametrize(
    ("shape", "channels"),
    [((70, 66, 3), 3), ((3, 33, 40), 3), ((4, 17, 17, 3), 12), ((2, 3, 9, 9), 6), ((6, 6), 1)],
)
def test_every_kind_of_picture_gets_convolutions_and_is_stored_as_bytes(shape, channels):
    data = short(partial(Shows, spaces.Box(0, 255, shape, np.uint8)))
    model = fit(data, model=DQN(data.observation_shape, 3, scale_observations=True))
    first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    assert (first.in_channels, data.replay_buffer[0].observation.dtype) == (channels, torch.uint8)


@pytest.mark.filterwarnings("error")
def test_flat_observations_are_one_vector():
    data = short(partial(Shows, spaces.Dict(grid=TREE["grid"])), observations="flat")
    assert data.observation_shape == (105,)


@pytest.mark.parametrize(
    "actions", [spaces.MultiDiscrete([[2, 3]], start=[[-1, 1]]), spaces.MultiBinary(3)], ids=str
)
def test_every_combination_is_played_and_act_gives_the_envs_own_array(actions):
    data = short(
        partial(Shows, actions=actions, log=(log := [])), total_env_steps=104, warmup_env_steps=96
    )
    model = fit(data)
    played = {tuple(action.ravel()) for _, action in log}
    assert len(played) == data.num_actions == (6 if actions.shape == (1, 2) else 8)
    seen = [shown for shown, _ in log[:9]]
    singly = np.array([model.act(each) for each in seen])
    assert all(map(actions.contains, singly))
    assert np.array_equal(model.act_batch(seen), singly)
    batch = gym.vector.utils.concatenate(TREE, seen, gym.vector.utils.create_empty_array(TREE, 9))
    assert np.array_equal(model.act_batch(batch), singly)


def test_too_many_combinations_are_refused():
    with pytest.raises(ConfigurationError, match="131,072 combinations"):
        short(partial(Shows, actions=spaces.MultiBinary(17)), actions="joint")


@pytest.mark.parametrize(
    ("mask", "legal"),
    [
        ([0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
        ((np.array([1, 1]), np.array([0, 1, 0])), {(0, 1), (1, 1)}),
        (np.array([[1, 0, 0], [0, 0, 1]]), {(0, 0), (1, 2)}),
    ],
    ids=["side by side", "tuple", "combinations"],
)
def test_joint_actions_obey_each_form_of_mask(mask, legal):
    class Limited(Shows):
        def action_masks(self):
            return mask

    env = partial(Limited, actions=spaces.MultiDiscrete([2, 3]), log=(log := []))
    model = fit(short(env))
    assert {tuple(action) for _, action in log} == legal
    assert tuple(model.act(log[0][0], action_mask=mask)) in legal


class Alternates(Counter):
    """Only the action that equals the step count is legal."""

    def __init__(self, where):
        super().__init__(rewards=(1,) * 4, actions=5)
        self.where = where
        if where == "observation":
            self.observation_space = spaces.Dict(
                count=Counter.observation_space, action_mask=spaces.MultiBinary(5)
            )
        if where == "method":
            self.action_masks = self._legal

    def _legal(self):
        return np.arange(5) == self._observation[0]

    def _with_mask(self, count, *rest):
        if self.where == "observation":
            return {"count": count, "action_mask": self._legal()}, *rest
        return count, *rest[:-1], {"action_mask": self._legal()} if self.where == "info" else {}

    def reset(self, **options):
        return self._with_mask(*super().reset(**options))

    def step(self, action):
        assert self._legal()[action]
        return self._with_mask(*super().step(action))


@pytest.mark.parametrize("where", ["info", "observation", "method"])
def test_the_default_recipe_obeys_a_mask_wherever_it_is(where, capsys):
    env = [f"--data.env={__name__}.Alternates", f"--data.env_kwargs.where={where}"]
    main(["fit", *env, "--data.total_env_steps=80", "--data.updates_per_collect=1"])
    main(["play", "--ckpt_path=runs/default-0/best.ckpt"])
    assert "Mean score: 4" in capsys.readouterr().out


@pytest.mark.parametrize("where", ["info", "observation", "method", "nowhere"])
@pytest.mark.parametrize("settings", [{}, {"action_masks": "none"}], ids=["default", "none"])
def test_a_mask_is_found_unless_none_is_wanted(where, settings):
    source = EnvSource(partial(Alternates, where), reading=Reading.of(settings))
    source.layout(1)
    (envs := source.make(1)).reset({0: 0})
    is_masked = where != "nowhere" and not settings
    assert (envs.step(np.array([0])).next_action_mask is not None) == is_masked


def test_a_mask_in_the_observation_binds_act_predict_and_export():
    fit(short(partial(Alternates, "observation")), RunCheckpoints("run"))
    model = DQN.load_from_checkpoint("run/last.ckpt")
    batch = {"action_mask": np.eye(5, dtype=np.float32), "count": np.zeros((5, 1), np.float32)}
    assert model.act_batch(batch).tolist() == [0, 1, 2, 3, 4]
    np.savez("seen.npz", **batch)
    main(["predict", "--ckpt_path=run/last.ckpt", "--observations=seen.npz"])
    assert np.load("predictions.npz")["actions"].tolist() == [0, 1, 2, 3, 4]
    names = export(model, "policy.pt2")
    batch["action_mask"] = batch["action_mask"].astype(bool)
    inputs = (torch.tensor(batch[name.partition(".")[2]]) for name in names)
    assert torch.export.load("policy.pt2").module()(*inputs)[0].tolist() == [0, 1, 2, 3, 4]


def test_an_export_takes_the_envs_observation_and_keeps_the_scales():
    data = short(partial(Shows, actions=spaces.MultiDiscrete([2, 3]), log=(log := [])))
    scaled = DQN(data.observation_shape, 6, scale_observations=True, scale_rewards=True)
    model, seen = fit(data, model=scaled), [shown for shown, _ in log[:7]]
    export(model, "policy.onnx")
    inputs = {
        "observation.arm.0": np.array([each["arm"][0] for each in seen], np.float32),
        "observation.arm.1": np.array([each["arm"][1] for each in seen]),
        **{
            f"observation.{key}": np.array([each[key] for each in seen])
            for key in ("grid", "switches")
        },
    }
    actions, q = onnxruntime.InferenceSession("policy.onnx").run(None, inputs)
    assert np.array_equal(actions, model.act_batch(seen))
    assert q == pytest.approx(model(data.replay_buffer[:7].observation).detach().numpy(), abs=1e-4)
