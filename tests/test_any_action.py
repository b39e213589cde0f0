"""Box, wide MultiDiscrete and MultiBinary actions, and Tuples and Dicts of them."""

import itertools
import os
import signal
from functools import partial

import gymnasium as gym
import lightning as L
import minari
import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import iterate
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper

import lightning_rl
from lightning_rl import DQN, PQN, NeuralTD, OnlineDataModule, RolloutDataModule, Transition
from lightning_rl import functional as F
from lightning_rl.callbacks import EpsilonDecay
from lightning_rl.cli import main
from lightning_rl.data import PrioritySampler, as_actor
from lightning_rl.distributions import Quantiles
from lightning_rl.envs import describe_spaces
from lightning_rl.errors import ConfigurationError
from lightning_rl.export import export
from lightning_rl.policies import EpsilonGreedy
from lightning_rl.q_learning import Munchausen
from tests.helpers import AfterUpdate, Table, assert_same, fit, lean_data, lean_dqn, make_trainer
from tests.jobs import Job

BOX = spaces.Box(np.array([[0.1, -300]]), np.array([[0.7, 5]]), dtype=np.float64)
WIDE = spaces.MultiDiscrete([5, 5, 33, 2, 7], start=[0, -2, 10, 0, 0])
MIXED = spaces.Dict(gear=spaces.Discrete(3, start=1), pedals=spaces.Box(0, 1, (2,)))
SIZES = [
    (BOX, (33, 33)),
    (spaces.Box(-1, 1, ()), (33,)),
    (spaces.Box(np.array([0, 0, 4]), np.array([9, 1000, 4]), dtype=np.int32), (10, 33, 1)),
    (WIDE, (5, 5, 33, 2, 7)),
    (spaces.MultiBinary(40), (2,) * 40),
    (MIXED, (3, 33, 33)),
    (spaces.Tuple([spaces.MultiBinary(2), MIXED]), (2, 2, 3, 33, 33)),
    (spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([3, 2])]), 12),
]


class Takes(gym.Env):
    """Refuses an action outside its space. It observes noise, and pays for small numbers."""

    observation_space = spaces.Box(-1, 1, (3,))

    def __init__(self, actions=MIXED, log=None):
        self.action_space, self.log = actions, [] if log is None else log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.seen(), self.info()

    def seen(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)

    def info(self):
        return {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.log.append(action)
        self.age += 1
        reward = -np.abs(spaces.flatten(self.action_space, action)).mean()
        return self.seen(), reward, self.age == 7, False, self.info()


class Restricts(Takes):
    """Each step allows two of the three gears."""

    def info(self):
        self.legal = np.arange(3) != self.np_random.integers(3)
        return {"action_mask": {"gear": self.legal, "pedals": None}}

    def step(self, action):
        assert self.legal[action["gear"] - 1]
        return super().step(action)


def trained(env, module=DQN, *callbacks, ckpt_path=None, data=(), **options):
    L.seed_everything(0, verbose=False)
    if module is DQN:
        data = OnlineDataModule(env, total_env_steps=96, updates_per_collect=1, **dict(data))
    else:
        data = RolloutDataModule(env, total_env_steps=96, num_envs=4, rollout_steps=8, epochs=1)
    model = module(data.observation_shape, data.num_actions, **options)
    make_trainer(*callbacks).fit(model, data, ckpt_path=ckpt_path)
    return model


def test_the_worked_values():
    q, sizes = torch.tensor([[1.0, 4, 6, 2]]), (2, 2)
    best = F.greedy_action(q, sizes=sizes)
    assert (best.tolist(), F.action_value(q, best, sizes).item()) == ([[1, 0]], 5)
    model = lean_dqn((1,), sizes, network=Table(q.tolist()), gamma=0.5, loss="squared")
    assert model.act([0]).tolist() == [1, 0]
    seen, action, goes_on = torch.zeros(1, 1), torch.tensor([[0, 1]]), torch.tensor([False])
    update = model.loss(Transition(seen, action, torch.ones(1), seen, goes_on))
    # The error is that of the means, 1.5 − (1 + 5 / 2), and no mean of errors.
    assert (update.q.item(), update.loss.item()) == (1.5, 2)


def test_the_target_is_that_of_the_best_legal_combination():
    sizes, (selector, evaluator) = (2, 3, 3, 1), torch.randn(2, 20, 9)
    mask = (torch.rand(20, 9) < 0.5).index_fill(1, torch.tensor([0, 3, 7, 8]), True)
    targets = F.td_target(torch.ones(20), torch.full((20,), 0.9), selector, evaluator, mask, sizes)
    combinations = [*map(list, itertools.product([0, 1], [2, 3, 4], [5, 6, 7], [8]))]
    for row, target in enumerate(targets):
        legal = [each for each in combinations if mask[row, each].all()]
        best = max(legal, key=lambda each: selector[row, each].mean())
        assert target.item() == pytest.approx(
            1 + 0.9 * evaluator[row, best].mean().item(), abs=1e-6
        )


def test_each_dimension_explores_by_itself():
    policy = EpsilonGreedy(Table([[1, 4, 6, 2]]), (2, 2), epsilon=0.4)
    differs = policy(np.zeros((20_000, 1), np.float32), np.random.default_rng(0)) != [1, 0]
    assert [*differs.mean(0), differs.all(1).mean()] == pytest.approx([0.2, 0.2, 0.04], abs=0.01)


@pytest.mark.parametrize(("actions", "num_actions"), SIZES, ids=range(len(SIZES)))
def test_the_env_the_checkpoint_and_the_export_have_the_envs_own_actions(actions, num_actions):
    trained(partial(Takes, actions)).trainer.save_checkpoint("model.ckpt")
    model = DQN.load_from_checkpoint("model.ckpt")
    assert model.num_actions == num_actions
    seen = np.random.default_rng(0).normal(0, 2, (100, 3)).astype(np.float32)
    chosen = [model.act(each) for each in seen]
    assert all(map(actions.contains, chosen))
    batch, batched = model.act_batch(seen), gym.vector.utils.batch_space(actions, 100)
    assert batched.contains(batch)
    flat = [spaces.flatten(actions, each) for each in chosen]
    assert np.array_equal([spaces.flatten(actions, a) for a in iterate(batched, batch)], flat)
    export(model, "policy.pt2")
    *parts, _ = torch.export.load("policy.pt2").module()(torch.tensor(seen))
    assert data_equivalence(
        [p.numpy() for p in parts], torch.utils._pytree.tree_leaves(batch), True
    )


def test_a_large_value_rounds_no_neighbouring_bins_into_a_tie():
    model = trained(partial(Takes, BOX))
    model.network.layers[-1].bias.data[0] = 1e4
    export(model, "policy.onnx")
    seen = np.random.default_rng(0).normal(0, 2, (300, 3)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(["actions"], {"observation": seen})
    assert np.array_equal(actions, [model.act(each) for each in seen])
    assert len(np.unique(actions)) > 5


def test_only_a_box_is_learnt_as_a_curve():
    assert trained(partial(Takes, WIDE)).hparams["ordered"] is None
    assert [*trained(Takes).hparams["ordered"]] == [False, True, True]


def test_a_stored_action_counts_for_its_nearest_value():
    model, rows = DQN((3,), (33, 33)), [[[0.1, 5]], [[0.41, -290]], [[9, -1e3]]]
    model.set_spaces(describe_spaces(Takes.observation_space, BOX))
    assert model.action_indices(torch.tensor(rows)).tolist() == [[0, 32], [17, 1], [32, 0]]


@pytest.mark.parametrize(("module", "options"), [(DQN, {}), (PQN, {}), (PQN, {"memory_size": 8})])
def test_masks_hold_in_each_dimension_and_a_resume_is_exact(module, options):
    def stop(trainer, *_):
        if trainer.global_step == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    run = partial(trained, Restricts, module, data={"sampler": PrioritySampler()}, **options)
    with pytest.raises(SystemExit):
        run(AfterUpdate(stop), lightning_rl.RunCheckpoints("run"))
    model = run(lightning_rl.RunCheckpoints("run"), ckpt_path="run/last.ckpt")
    assert_same(model.state_dict(), run().state_dict())
    export(model, "policy.pt2")
    memory = [torch.zeros(3, 8 + 69)] if options else []
    inputs = torch.zeros(3, 3), torch.eye(3, dtype=torch.bool), *memory
    gears, pedals, *_ = torch.export.load("policy.pt2").module()(*inputs)
    assert gears.tolist() == [1, 2, 3]
    act = (lambda *a, **k: model.act_with_memory(*a, **k)[0]) if options else model.act
    action = act(np.zeros(3), action_mask=[0, 0, 1])
    assert (action["gear"], action["pedals"].tolist()) == (3, pedals[2].tolist())


def test_a_mask_has_the_layout_of_sb3_contrib():
    model, legal = trained(partial(Takes, WIDE)), np.zeros(52, bool)
    legal[[4, 5 + 0, 10 + 20, 43 + 1, 45 + 3]] = True
    assert model.act(np.zeros(3), action_mask=legal).tolist() == [4, -2, 30, 1, 3]
    legal[4] = False
    with pytest.raises(ConfigurationError, match="allows no action"):
        model.act(np.zeros(3), action_mask=legal)


@pytest.mark.parametrize(
    "route",
    [
        lambda env: (lambda: gym.vector.SyncVectorEnv([env] * 8), {}),
        lambda env: (env, {"collector": Collector, "warmup_hold": 1}),
        lambda env: (env, {"as_tensordict": True, "eval_epsilon": 0.5}),
    ],
)
def test_every_route_stores_what_the_env_took(route):
    env, options = route(partial(Takes, MIXED, log := []))
    stored = trained(env, data=options | {"n_step": 1}).trainer.datamodule.replay_buffer[:]
    rows = stored["action"] if options.get("as_tensordict") else stored.action
    assert rows.tolist() == [[each["gear"], *each["pedals"]] for each in log]


@pytest.mark.parametrize("actions", [BOX, WIDE, MIXED], ids=["box", "wide", "dict"])
def test_as_actor_gives_a_torchrl_env_the_actions_of_act(actions):
    model, log = trained(partial(Takes, actions)), []
    env = GymWrapper(Takes(actions, log), categorical_action_encoding=True)
    log.clear()
    rollout = env.rollout(5, as_actor(model))
    expected = [model.act(each) for each in rollout["observation"]]
    assert np.array_equal(*([spaces.flatten(actions, a) for a in each] for each in (log, expected)))


def test_play_record_and_neural_td_take_a_checkpoint(capsys):
    flags = ["--data.env=tests.test_any_action.Takes", "--data.total_env_steps=64"]
    main(["fit", *flags, "--data.updates_per_collect=1", "--run_folder=run"])
    main(["play", "--ckpt_path=run/best.ckpt"])
    assert "Mean score: -" in capsys.readouterr().out
    for output in ("log.csv", "./log-v0"):
        main(["record", "--ckpt_path=run/best.ckpt", f"--output={output}", "--episodes=1"])
    model, table = DQN.load_from_checkpoint("run/best.ckpt"), pl.read_csv("log.csv")
    (episode,) = minari.MinariDataset("log-v0/data").iterate_episodes()
    expected = model.act_batch(episode.observations[:-1])
    assert data_equivalence(episode.actions, expected, exact=True)
    assert table["action.gear"].to_list() == expected["gear"].tolist()
    assert table["action.pedals_1"].to_list() == expected["pedals"][:, 1].tolist()

    for policy in ("run/best.ckpt", model.act):
        data = lean_data(Takes, total_env_steps=40, n_step=1, policy=policy)
        make_trainer().fit(NeuralTD(data.observation_shape), data)
        stored = data.replay_buffer[:]
        assert (
            stored.action[:, 1:].tolist() == model.act_batch(stored.observation)["pedals"].tolist()
        )
    with pytest.raises(ConfigurationError, match="from a log needs one discrete choice"):
        lightning_rl.OfflineDataModule("run")


def test_a_function_can_be_evaluated_with_few_combinations_and_so_can_a_dqn():
    env = partial(Takes, spaces.MultiDiscrete([2, 3]), log := [])
    for policy in (model := trained(env), model.act):
        log.clear()
        data = lean_data(env, total_env_steps=20, n_step=1, policy=policy)
        make_trainer().fit(NeuralTD((3,)), data)
        assert np.array_equal(log, model.act_batch(data.replay_buffer[:].observation))


@pytest.mark.parametrize(
    ("dimensions", "n_step", "is_cut", "hold", "width", "epsilon"),
    [(1, 8, True, 32, 128, 0.05), (3, 8, True, 3, 128, 0.05), (4, 3, False, 2, 256, 0.1)],
)
def test_the_recipe_is_that_of_the_manual(dimensions, n_step, is_cut, hold, width, epsilon):
    env = partial(Takes, spaces.Box(-1, 1, (dimensions,)))
    data = OnlineDataModule(env, total_env_steps=500_000)
    model = DQN(data.observation_shape, data.num_actions)
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, data)
    (decay,) = (each for each in trainer.callbacks if isinstance(each, EpsilonDecay))
    assert (data.n_step, data.cut_at_exploration, data.warmup_hold) == (n_step, is_cut, hold)
    assert (model.network.layers[0].out_features, decay.end) == (width, epsilon)


@pytest.mark.parametrize(("num_actions", "unit"), [(4, 16), ((33, 33), 2)])
def test_a_rare_fall_counts_for_an_eighth_in_the_unit_of_factored_actions(num_actions, unit):
    scale = DQN((3,), num_actions).network.reward_scale
    for rewards in [[0.125] * 100] + [[0.125] * 99 + [-160]] * 4:  # Their root mean square is 16.
        scale.spread.mul_(scale.learn(torch.tensor(rewards)))
    assert scale.spread == unit


def test_the_form_can_be_chosen():
    for actions, form, count in (
        (WIDE, "joint", 11_550),
        (spaces.MultiBinary(2), "factored", (2, 2)),
    ):
        assert OnlineDataModule(partial(Takes, actions), actions=form).num_actions == count


@pytest.mark.parametrize(
    ("actions", "options", "message"),
    [
        (spaces.Box(0, np.inf, (2,)), {}, "not bounded.*TransformAction"),
        (spaces.Box(1e9, 1e9 + 1, dtype=np.float64), {}, "float32 cannot tell apart"),
        (spaces.Text(3), {}, "has Text actions"),
        (BOX, {"distribution": Quantiles}, "distribution needs one discrete choice"),
        (BOX, {"munchausen": Munchausen()}, "munchausen needs one"),
        (BOX, {"cql_alpha": 1}, "cql_alpha needs one"),
        (BOX, {"target_rule": F.double_target}, "target_rule of your own needs one"),
        (BOX, {"ordered": [True]}, "one flag for each dimension"),
    ],
)
def test_what_cannot_work_is_refused_by_name(actions, options, message):
    with pytest.raises(ConfigurationError, match=message):
        trained(partial(Takes, actions), **options)


def on_two_ranks():
    data = OnlineDataModule(Restricts, total_env_steps=200, updates_per_collect=1)
    model = DQN(data.observation_shape, data.num_actions)
    fit(data, model=model, strategy="ddp", devices=2, val_check_interval=0.5)
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    assert torch.equal(*model.all_gather(weights))


@pytest.mark.slow
def test_two_ranks_keep_the_same_weights():
    Job(2, work=on_two_ranks).output()
