import numpy as np
import pytest
from gymnasium import spaces

from lightning_rl.envs import describe_spaces
from lightning_rl.envs.reading import Reading
from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces import Spaces


def translator(space):
    return Spaces(describe_spaces(space, spaces.Discrete(2), Reading(keeps_structure=False)))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-5, 5, (3,), np.int64),
        spaces.Box(-1, 1, (), np.float64),
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-1, 0]]),
        spaces.MultiBinary(5),
        spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2, 2))]),
        spaces.Dict(b=spaces.Tuple([spaces.Discrete(2)]), a=spaces.MultiBinary(2)),
    ],
    ids=str,
)
def test_encoding_agrees_with_gymnasium_flatten(space):
    space.seed(0)
    for observation in (space.sample() for _ in range(10)):
        encoded = translator(space).encode(observation)
        assert (encoded.shape, encoded.dtype) == (translator(space).observation_shape, np.float32)
        np.testing.assert_allclose(encoded, spaces.flatten(space, observation), rtol=1e-6)
        assert np.array_equal(translator(space).encode(translator(space).decode(encoded)), encoded)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((210, 160, 3), (3, 210, 160)), ((4, 84, 84), (4, 84, 84)), ((7, 7, 20), (20, 7, 7))],
)
def test_images_get_their_channels_first(shape, expected):
    image = translator(spaces.Box(0, 255, shape, np.uint8)).encode(np.zeros(shape))
    assert (image.shape, image.dtype) == (expected, np.uint8)


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (spaces.Box(0, 1, (3,)), [0.0, 1.0]),
        (spaces.Discrete(3), -1),
        (spaces.Dict(a=spaces.Discrete(2)), {}),
    ],
)
def test_an_observation_outside_its_space_is_refused(space, observation):
    with pytest.raises(ConfigurationError, match="does not fit the observation space"):
        translator(space).encode(observation)
