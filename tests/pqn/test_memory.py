from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch

from benchmarks.problems import Cue
from lightning_rl import PQN, EpsilonDecay, RolloutDataModule
from lightning_rl.cli import main
from lightning_rl.errors import ConfigurationError
from lightning_rl.export import export
from tests.helpers import make_trainer, motionless
from tests.pqn.test_rollouts import UNSCALED, batches, in_one_batch
from tests.toy_envs import Counter

FIVE_STEPS = {"rewards": (1, 2, 3, 4, 5), "ending": "truncated"}


def q_values_of_an_episode(network, actions):
    """A literal loop over `Counter`, up to its final observation."""
    memory, rows = torch.zeros(1, network.size + 2), []
    for step, action in enumerate([*actions, 0]):
        q, hidden = network(torch.tensor([[float(step)]]), memory)
        memory = torch.cat([hidden, torch.eye(2)[[action]]], 1)
        rows.append(q[0])
    return torch.stack(rows)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_sequences_that_start_within_an_episode_are_learnt_as_whole_episodes_would_be(mode):
    model = PQN((1,), 2, memory_size=8, optimizer=motionless, gamma=0.5, q_lambda=0, **UNSCALED)
    model.epsilon = 0.5
    env = partial(Counter, **FIVE_STEPS) if mode is None else in_one_batch(mode, **FIVE_STEPS)
    counts = {"num_envs": 1} if mode is None else {}
    seen = batches(env, model, steps=30, rollout_steps=3, minibatches=1, epochs=1, **counts)
    unrolled = [model.network.unroll(batch.observation, batch.memory)[0] for batch in seen]

    # The lanes are shuffled anew in each batch, so each is found again by its memory.
    histories, checked = {}, 0
    for batch, all_q in zip(seen, unrolled, strict=True):
        for steps, actions, targets, memories, q in zip(*batch, all_q, strict=True):
            taken = histories[key(memories[0])] if steps[0] else []
            for step, action, target, values in zip(steps, actions, targets, q, strict=True):
                taken = [*taken[: int(step)], int(action)]
                truth = q_values_of_an_episode(model.network, taken)
                torch.testing.assert_close(values, truth[-2])
                torch.testing.assert_close(target, len(taken) + 0.5 * truth[-1].max())
                checked += 1
            _, hidden = model.network(steps[-1:], memories[-1:])
            histories[key(model.network.memory_after(hidden, actions[-1:])[0])] = taken
    assert checked == 30


def test_an_evaluation_remembers_the_random_action_that_it_took():
    model, log, remembered = PQN((1,), 2, memory_size=8), [], []
    data = RolloutDataModule(
        partial(Counter, rewards=(0,) * 20, log=log),
        total_env_steps=10**4,
        eval_epsilon=1,
        test_episodes=1,
    )
    model.network.register_forward_pre_hook(lambda _, seen: remembered.append(seen[1]))
    make_trainer().test(model, data, verbose=False)
    taken = [action for _, action in log[-20:-1]]
    assert [memory[0, 8:].argmax() for memory in remembered[-19:]] == taken
    assert set(taken) == {0, 1}


def key(memory):
    return tuple(memory.mul(100).round().tolist())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    counts = {"num_envs": 16, "rollout_steps": 8, "minibatches": 2, "epochs": 4}
    data = RolloutDataModule(Cue, env_kwargs={"delay": 3}, total_env_steps=4000, **counts)
    trainer = make_trainer(EpsilonDecay(budget_share=0.5))
    trainer.fit(PQN(data.observation_shape, data.num_actions, memory_size=32), data)
    trainer.save_checkpoint(path := tmp_path_factory.mktemp("run") / "cue.ckpt")
    return path


def test_a_cue_is_remembered_in_acting_testing_and_playing(checkpoint, capsys):
    model = PQN.load_from_checkpoint(checkpoint)
    for cue in (0, 1):
        memory = None
        for observation in (cue, 2, 2, 3):
            action, memory = model.act_with_memory(observation, memory)
        assert action == cue
    data = RolloutDataModule.load_from_checkpoint(checkpoint, test_episodes=40)
    assert make_trainer().test(model, data, verbose=False)[0]["test/return"] == 1
    main(["play", f"--ckpt_path={checkpoint}", "--episodes=8", "--trust"])
    assert capsys.readouterr().out.count("score 1 in 4 env steps") == 8


def test_acting_without_the_memory_is_refused(checkpoint):
    model = PQN.load_from_checkpoint(checkpoint)
    with pytest.raises(ConfigurationError, match="act_with_memory"):
        model.act(0)
    with pytest.raises(ConfigurationError, match="what the call before returned"):
        model.act_with_memory(0, np.zeros(3))


@pytest.mark.parametrize("name", ["policy.pt2", "policy.onnx"])
def test_an_exported_policy_carries_its_memory(checkpoint, name):
    assert export(PQN.load_from_checkpoint(checkpoint), name) == ["observation", "memory"]
    memory = np.zeros((2, 34), np.float32)
    for seen in map(np.array, ([0, 1], [2, 2], [2, 2], [3, 3])):
        if name.endswith("onnx"):
            inputs = {"observation": seen, "memory": memory}
            actions, _, memory = onnxruntime.InferenceSession(name).run(None, inputs)
        else:
            actions, _, memory = torch.export.load(name).module()(
                *map(torch.as_tensor, (seen, memory))
            )
    assert actions.tolist() == [0, 1]


def test_losing_or_spoiling_the_memory_is_not_silent():
    model = PQN((4,), 2, memory_size=8)
    for wrong in (model.act_with_memory([0.0] * 4), np.full(10, np.nan)):
        with pytest.raises(ConfigurationError, match="10 finite numbers"):
            model.act_with_memory([0.0] * 4, wrong)
    with pytest.warns(UserWarning, match="has no memory"):
        model.network = torch.nn.Linear(4, 2)
