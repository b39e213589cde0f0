import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_rl.errors import ConfigurationError
from lightning_rl.networks import MLP, ConvNet
from lightning_rl.networks.numpy_route import Preferences
from tests.helpers import lean_dqn


def test_the_default_image_network_is_the_three_convolution_one():
    network = lean_dqn((4, 84, 84), 6).network
    assert sum(weight.numel() for weight in network.parameters()) == 1_687_206


@pytest.mark.parametrize("shape", [(), (7,), (3, 5), (2, 3, 3), (4, 10, 10), (1, 40, 50)])
def test_every_observation_shape_has_a_default_network(shape):
    shape = shape or (1,)
    assert lean_dqn(shape, 3)(torch.zeros(2, *shape, dtype=torch.uint8)).shape == (2, 3)


def test_convnet_equals_a_literal_one_and_leaves_its_input_alone():
    network = ConvNet(
        (2, 9, 11), 3, channels=[5], kernel_sizes=[3], strides=[2], hidden_sizes=[],
        pixel_offset=87, pixel_scale=64,
    )  # fmt: skip
    pixels = torch.randint(256, (4, 2, 9, 11)).float()
    before = pixels.clone()
    convolution = network.convolutions[0]
    features = F.conv2d((pixels - 87) / 64, convolution.weight, convolution.bias, 2).relu()
    expected = network.head(features.movedim(1, -1).reshape(4, -1))
    torch.testing.assert_close(network(pixels), expected)
    torch.testing.assert_close(network(pixels.byte()), expected)
    assert torch.equal(pixels, before)


def test_acting_uses_eval_mode_and_restores_train_mode():
    network = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.9))
    q = Preferences()(network, np.ones((1, 2), np.float32))
    np.testing.assert_allclose(q, 1, atol=1e-4)
    assert network[0].num_batches_tracked == 0
    assert all(part.training for part in network.modules())


def test_the_head_stays_float32_under_mixed_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert MLP((4,), 2)(torch.zeros(1, 4)).dtype == torch.float32


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ConvNet((4,), 2), "Use lightning_rl.networks.MLP"),
        (lambda: ConvNet((4, 10, 10), 2), "too small"),
        (lambda: ConvNet((4, 84, 84), 2, channels=[8]), "one entry for each"),
        (lambda: MLP((4,), 2, hidden_sizes=[0]), "hidden_sizes"),
    ],
)
def test_impossible_networks_are_refused(build, message):
    with pytest.raises(ConfigurationError, match=message):
        build()


@pytest.mark.parametrize("batch_size", [1, 8])
def test_the_atari_network_and_its_gradients_are_the_textbook_ones(batch_size):
    network = ConvNet((4, 84, 84), 6, pixel_offset=87).double()
    pixels, conv2d = torch.randint(256, (batch_size, 4, 84, 84), dtype=torch.uint8), torch.conv2d
    weights = w1, b1, w2, b2, w3, b3, w4, b4, w5, b5 = list(network.parameters())
    x = conv2d((pixels.double() - 87) / 255, w1, b1, 4).relu()
    x = conv2d(conv2d(x, w2, b2, 2).relu(), w3, b3).relu().permute(0, 2, 3, 1).flatten(1)
    expected, q = (x @ w4.T + b4).relu() @ w5.T + b5, network(pixels)
    torch.testing.assert_close(q, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), weights) for y in (q, expected))
    )
