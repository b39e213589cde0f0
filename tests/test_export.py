from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from lightning_rl import DQN, NeuralTD, OnlineDataModule
from lightning_rl.cli import main
from lightning_rl.distributions import Categorical, ImplicitQuantiles
from lightning_rl.envs import describe_spaces
from lightning_rl.envs.reading import Reading
from lightning_rl.export import export
from lightning_rl.networks import ConvNet, Impala, UnitBall
from lightning_rl.spaces import Spaces
from tests.helpers import fit, run_python

WITHOUT_THIS_PACKAGE = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession("policy.onnx")
numpy.save("actions.npy", session.run(["actions"], {"observation": numpy.load("seen.npy")})[0])
assert not {"lightning_rl", "torch"} & set(sys.modules)
"""
SMALL_CONV = partial(
    ConvNet,
    channels=[4],
    kernel_sizes=[8],
    strides=[4],
    hidden_sizes=[16],
    layer_norm=True,
    pixel_offset=87,
    pixel_scale=32,
    crop_rows=(7, 39),
)
RAINBOW = {"network": SMALL_CONV, "dueling": True, "noisy_std": 0.5, "distribution": Categorical}


@pytest.mark.parametrize(("env", "options"), [("CartPole-v1", {}), ("ALE/Pong-v5", RAINBOW)])
def test_onnx_chooses_the_modules_actions_without_this_package(env, options, tmp_path):
    data = OnlineDataModule(
        env,
        total_env_steps=1000,
        warmup_env_steps=960,
        num_envs=1,
        n_step=1,
        batch_size=8,
        updates_per_collect=1,
    )
    model = fit(data, model=DQN(data.observation_shape, data.num_actions, **options))
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.zero_()  # Or a network this young takes one action everywhere.
    model.trainer.save_checkpoint("model.ckpt")
    main(["export", "--ckpt_path=model.ckpt", "--output=policy.onnx"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.ckpt", "policy.onnx"]

    np.save("seen.npy", seen := data.replay_buffer[:].observation.numpy())
    run_python("-c", WITHOUT_THIS_PACKAGE)
    expected = [model.act(observation) for observation in seen]
    assert len(expected) == 1000
    assert len(set(expected)) > 1
    assert np.load("actions.npy").tolist() == expected


@pytest.mark.parametrize(
    "parts",
    [
        {"network": partial(ConvNet, hidden_sizes=[8], frame_differences=True)},
        {
            "network": partial(Impala, channels=[4], blocks=1, spectral_norm=True, pooled_size=2),
            "distribution": ImplicitQuantiles,
        },
    ],
)
@pytest.mark.slow
def test_the_atari_parts_give_their_q_values_for_any_batch(parts):
    model, space = DQN((4, 36, 36), 3, **parts).eval(), spaces.Box(0, 255, (4, 36, 36), np.uint8)
    model.set_spaces(describe_spaces(space, spaces.Discrete(3)))
    export(model, "policy.onnx")
    seen = torch.randint(256, (5, *space.shape), dtype=torch.uint8)
    _, q = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": seen.numpy()})
    np.testing.assert_allclose(q, model(seen).detach(), atol=1e-5)


def test_compound_observations_masks_and_the_action_offset_in_both_formats():
    parts = {
        "a": spaces.Box(0, 3, (5, 5, 2), np.uint8),
        "b": spaces.Box(-9, 9, ()),
        "c": spaces.Discrete(3, start=5),
        "d": spaces.MultiDiscrete([[2], [3]], start=[[-1], [0]]),
    }
    space, model = spaces.Dict(parts, seed=0), DQN((59,), 3)
    model.set_spaces(
        describe_spaces(space, spaces.Discrete(3, start=-1), Reading(keeps_structure=False))
    )
    seen = [space.sample() for _ in range(50)]
    masks = ~np.eye(3, dtype=bool)[np.arange(50) % 3]
    expected = [model.act(one, action_mask=mask) for one, mask in zip(seen, masks, strict=True)]
    inputs = {f"observation.{key}": np.stack([one[key] for one in seen]) for key in parts}
    inputs["action_mask"] = masks

    assert export(model, "policy.pt2", action_mask=True) == list(inputs)
    actions, _ = torch.export.load("policy.pt2").module()(*map(torch.tensor, inputs.values()))
    assert actions.tolist() == expected
    export(model, "policy.onnx", action_mask=True)
    assert onnxruntime.InferenceSession("policy.onnx").run(None, inputs)[0].tolist() == expected


def test_a_model_that_learnt_under_masks_always_takes_one():
    fit(OnlineDataModule("Taxi-v4", total_env_steps=32)).trainer.save_checkpoint("model.ckpt")
    main(["export", "--ckpt_path=model.ckpt", "--output=policy.pt2"])
    only_one = torch.eye(6, dtype=torch.bool)
    actions, _ = torch.export.load("policy.pt2").module()(torch.arange(6), only_one)
    assert actions.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_value_function_keeps_its_feature_map():
    env, model = gym.make("MountainCar-v0"), NeuralTD((2,), width=8, features=UnitBall)
    model.set_spaces(describe_spaces(env.observation_space, env.action_space))
    model.averaged_network.weight.normal_()
    export(model, "values.onnx")
    state = np.array([[-0.3, 0.02]], np.float32)
    (values,) = onnxruntime.InferenceSession("values.onnx").run(["values"], {"observation": state})
    assert values.tolist() == pytest.approx([model.value(state[0])], abs=1e-6)


def test_onnx_is_in_float32_and_takes_a_mask_as_booleans():
    box = gym.spaces.Box(0, 1, (8, 8, 3))
    space = gym.spaces.Dict(screen=box, action_mask=gym.spaces.MultiBinary(3))
    description = describe_spaces(space, gym.spaces.Discrete(3))
    model = DQN(Spaces(description).network_shape, 3).double()
    model.set_spaces(description)
    export(model, "policy.onnx")
    inputs = {"screen": np.ones((3, 8, 8, 3), np.float32), "action_mask": np.eye(3, dtype=bool)}
    session = onnxruntime.InferenceSession("policy.onnx")
    actions, q = session.run(None, {f"observation.{k}": v for k, v in inputs.items()})
    assert (actions.tolist(), q.dtype) == ([0, 1, 2], np.float32)
