"""IQN, the IMPALA torso, augmentation and frame differences."""

import math
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close
from torch.utils.data import DataLoader

from benchmarks.problems import ColourAndFlag
from lightning_rl import DQN, RunCheckpoints, TargetUpdate, Transition
from lightning_rl.distributions import ImplicitQuantiles
from lightning_rl.envs import AtariOptions
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks import ConvNet, Expectation, Impala
from lightning_rl.networks.heads import QuantileFunction
from lightning_rl.networks.noisy import NoisyLinear
from lightning_rl.policies import EpsilonGreedy
from lightning_rl.q_learning import Augmentation, Munchausen, shift_images
from tests.helpers import assert_same, fit, lean_data, lean_dqn, make_trainer


def test_an_embedding_of_each_fraction_multiplies_the_features():
    network = QuantileFunction(nn.Identity(), 2, nn.Identity(), 2).requires_grad_(False)
    network.embedding.weight.zero_()[[0, 1], [0, 1]] = 1  # cos(πτ) and cos(2πτ)
    network.embedding.bias.fill_(0.25)
    outputs = network(tensor([[4.0, 8.0]]), tensor([[1 / 3, 1.0]])).view(2, 4)
    assert_close(outputs, tensor([[3, 0, 1 / 3, 1], [0, 10, 1 / 3, 1]]), atol=1e-5, rtol=0)


def test_the_implicit_target_and_loss_on_worked_values():
    iqn = ImplicitQuantiles(num_fractions=2, kappa=2)
    next_outputs = tensor([[[9.0, 9, 0.5, 0.5], [-4, 6, 0.3, 0.6]]])
    target = iqn.target(tensor([1.0]), tensor([0.5]), next_outputs, tensor([[0.0, 1]]))
    assert target.tolist() == [[-1, 4]]
    # At τ = .1 the errors are (−1, 4), and at τ = .8 they are (−3, 2).
    expected = (0.9 * 0.25 + 0.1 * 3) / 2 + (0.2 * 2 + 0.8 * 1) / 2
    assert iqn.loss(tensor([[0, 2, 0.1, 0.8]]), target).item() == pytest.approx(expected)


def test_iqn_learns_the_quantiles_of_a_uniform_reward_and_acts_without_chance():
    iqn = ImplicitQuantiles(feature_size=32, hidden_size=32, kappa=0)
    model, zeros = lean_dqn((1,), 2, distribution=iqn, dueling=True), torch.zeros(64, 1)
    steps = (zeros, torch.arange(64) % 2), (zeros, torch.ones(64, dtype=torch.bool))
    batches = [Transition(*steps[0], torch.rand(64) + steps[0][1], *steps[1]) for _ in range(300)]
    make_trainer(TargetUpdate(10), max_epochs=1).fit(model, DataLoader(batches, batch_size=None))
    fractions = tensor([[0.1, 0.5, 0.9]])
    learnt = model.network.body(zeros[:1], fractions).view(2, 6)[:, :3]
    assert_close(learnt, fractions + tensor([[0], [1]]), atol=0.08, rtol=0)
    assert torch.equal(model(zeros), model(zeros))
    assert_close(model(zeros[:1]), tensor([[0.5, 1.5]]), atol=0.05, rtol=0)


def test_iqn_explores_with_one_draw_of_noise_for_each_env():
    model = lean_dqn((4,), 5, distribution=ImplicitQuantiles(feature_size=8), noisy_std=2.0)
    layers = [part for part in model.network.modules() if isinstance(part, NoisyLinear)]
    drawn = []
    layers[-1].register_forward_hook(
        lambda layer, seen, _: drawn.append(layer.draw[-1](seen[0], 2).view(3, 8, 2))
    )
    EpsilonGreedy(model.network, 5, noisy=True)(np.ones((3, 4), "f"), np.random.default_rng(0))
    assert [len(draws.unique(dim=0)) for draws in drawn[-1]] == [1, 1, 1]
    assert len(drawn[-1].unique(dim=0)) == 3


def test_a_head_that_cannot_give_fractions_refuses_iqn():
    with pytest.raises(ConfigurationError, match=r"DQN\(distribution"):
        Expectation(nn.Linear(4, 32), ImplicitQuantiles())


def test_impala_has_the_published_size():
    network = Impala((4, 84, 84), 2304, channels=(32, 64, 64), pooled_size=6, hidden_sizes=None)
    stages = [(4, 32), (32, 64), (64, 64)]
    weights = sum((9 * before + 1) * now + 4 * (9 * now + 1) * now for before, now in stages)
    assert sum(map(torch.numel, network.parameters())) == weights
    assert network(torch.zeros(1, 4, 84, 84, dtype=torch.uint8)).shape == (1, 2304)


def test_the_spectral_norm_follows_its_weights_as_pytorchs_does_and_can_be_pickled():
    network = Impala((1, 9, 9), 2, channels=[4], blocks=1, spectral_norm=True)
    ours, theirs = (
        pickle.loads(pickle.dumps(network)).convolutions[2].first,
        nn.Conv2d(4, 4, 3, 1, 1),
    )
    theirs.weight.data, theirs.bias.data = ours.weight.data.normal_(), ours.bias.data
    maps = torch.randn(2, 4, 5, 5)
    assert torch.equal(ours.eval()(maps), ours(maps))
    for layer in (ours.train(), nn.utils.parametrizations.spectral_norm(theirs)):
        for _ in range(300):
            outputs = layer(maps)
        outputs.square().sum().backward()
    assert_close(ours(maps), theirs(maps))
    assert_close(ours.weight.grad, theirs.parametrizations.weight.original.grad, atol=1e-4, rtol=0)


def test_the_spectral_norm_is_right_before_any_update():
    layer = Impala((1, 9, 9), 2, channels=[4], blocks=1, spectral_norm=True).convolutions[2].first
    maps, norm = torch.randn(2, 4, 5, 5), torch.linalg.matrix_norm(layer.weight.flatten(1), 2)
    assert_close(layer.eval()(maps), torch.conv2d(maps, layer.weight / norm, layer.bias, padding=1))


def test_pixels_that_would_be_scaled_twice_are_refused():
    data = lean_data(ColourAndFlag, total_env_steps=20, wrappers=[only_the_image])
    model = lean_dqn(
        data.observation_shape, data.num_actions, network=Impala, scale_observations=True
    )
    with pytest.raises(ConfigurationError, match="Impala would divide them by 255"):
        fit(data, model=model)


def only_the_image(env):
    key, space = next((k, s) for k, s in env.observation_space.items() if len(s.shape) == 3)
    return gym.wrappers.TransformObservation(env, lambda seen: seen[key], space)


@pytest.mark.parametrize("side", [1, 3, 6, 12])
def test_the_last_pool_is_pytorchs_adaptive_one(side):
    pool, maps = Impala((1, 9, 9), 2, pooled_size=side).convolutions[-1], torch.randn(2, 3, 11, 8)
    assert torch.equal(pool(maps), nn.AdaptiveMaxPool2d(side)(maps))


def test_a_shift_repeats_the_edge():
    images = torch.arange(9, dtype=torch.uint8).view(1, 1, 3, 3).repeat(2, 1, 1, 1)
    shifted = shift_images(images, tensor([[1, 0], [-1, 2]]), 2)
    assert shifted[0, 0].tolist() == [[3, 4, 5], [6, 7, 8], [6, 7, 8]]
    assert shifted[1, 0].tolist() == [[2, 2, 2], [2, 2, 2], [5, 5, 5]]


def test_each_image_gets_one_of_all_shifts_and_one_clipped_brightness():
    dots = torch.zeros(2000, 2, 7, 7, dtype=torch.uint8)
    dots[..., 3, 3] = 100
    changed = Augmentation(shift=2, intensity=0.05)(dots)
    assert torch.equal(changed[:, 0], changed[:, 1])
    brightness, place = changed[:, 0].flatten(1).max(1)
    assert set(place.tolist()) == {7 * row + n for row in range(1, 6) for n in range(1, 6)}
    assert (brightness.min(), brightness.max()) == pytest.approx((90, 110))
    assert (brightness > 109.99).float().mean() == pytest.approx(math.erfc(2**0.5) / 2, abs=0.01)


def test_an_update_sees_both_observations_augmented():
    seen, images = [], torch.ones(8, 1, 5, 5)
    model = lean_dqn((1, 5, 5), 2, target_rule="max", augmentation=Augmentation(shift=0))
    for network in (model.network, model.target_network):
        network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 0, 0, 0]))
    batch = Transition(images, torch.zeros(8).long(), torch.ones(8), images, torch.zeros(8).bool())
    make_trainer(TargetUpdate(10), max_epochs=1).fit(model, DataLoader([batch], batch_size=None))
    after, before = seen[-2:]
    assert before.std() > 0 < after.std()
    assert not torch.equal(before, after)


class Flip(Augmentation):
    def __call__(self, images):
        return images.flip(-1)


@pytest.mark.parametrize(
    ("shape", "kind", "mend"),
    [
        ((4,), Augmentation, "Reshape"),
        ((1, 4, 9), Augmentation, "Lower"),
        ((1, 9, 9), Flip, "transform"),
    ],
)
def test_an_augmentation_that_cannot_be_applied_or_saved_is_refused(shape, kind, mend):
    with pytest.raises(ConfigurationError, match=mend):
        lean_dqn(shape, 2, augmentation=kind())


def test_frame_differences_show_what_moved_on_any_background():
    sizes = {"channels": [1], "kernel_sizes": [1], "strides": [1], "pixel_scale": 2}
    network, seen = ConvNet((2, 1, 2), 2, **sizes, frame_differences=True), []
    network.convolutions.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    frames = tensor([[[8, 0]], [[0, 8]]], dtype=torch.uint8)
    network(torch.stack([frames, frames + 87]))
    assert [each.tolist() for each in seen] == [[[[-4, 4]], [[-1, 1]]]] * 2


def test_all_parts_together_resume_to_the_bit_and_load_again():
    def run(folder, **options):
        torch.manual_seed(0)
        atari = AtariOptions(screen_size=12, serve_after_steps=2)
        counts = {"total_env_steps": 100, "warmup_env_steps": 20, "batch_size": 4}
        data = lean_data("ALE/Breakout-v5", atari=atari, **counts, seed=0)
        model = lean_dqn(
            data.observation_shape,
            data.num_actions,
            network=partial(Impala, channels=[4], spectral_norm=True, hidden_sizes=[8]),
            distribution=ImplicitQuantiles(feature_size=8, hidden_size=8),
            augmentation=Augmentation(),
            munchausen=Munchausen(),
            optimizer=torch.optim.Adam,
            dueling=True,
            noisy_std=0.5,
        )
        return fit(data, RunCheckpoints(folder), model=model, **options)

    whole, _ = run("whole"), run("parts", max_steps=4)
    assert_same(run("parts", ckpt_path="parts/last.ckpt").state_dict(), whole.state_dict())
    frames = torch.from_numpy(np.full((1, 4, 12, 12), 90, np.uint8))
    assert torch.equal(
        DQN.load_from_checkpoint("whole/last.ckpt").eval()(frames), whole.eval()(frames)
    )
