import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_rl import DQN, NeuralTD, ProcessDataModule, Transition
from lightning_rl.envs import Ring, Sphere
from lightning_rl.errors import CheckpointError, ConfigurationError, NonFiniteError
from lightning_rl.networks import TwoLayerReLU, UnitBall
from tests.helpers import make_trainer


def train(model, samples, batch_size=1):
    transitions = [
        Transition(torch.tensor(x).double(), 0, float(r), torch.tensor(next_x).double(), bool(end))
        for x, r, next_x, end in samples
    ]
    trainer = make_trainer(max_epochs=1, precision="64-true")
    trainer.fit(model, DataLoader(transitions, batch_size))
    return trainer


def random_samples(count, dim=3):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, count, dim))
    x /= np.linalg.norm(x, axis=2, keepdims=True)
    return list(zip(x[0], rng.normal(size=count), x[1], rng.random(count) < 0.2, strict=True))


def algorithm_1(start, signs, batches, gamma, alpha, projection=None, radius=None):
    """The paper's loop, written out. Returns the last weights and the mean of all."""
    m, weights, iterates = len(signs), start.copy(), [start.copy()]

    def q(x):
        return sum(signs[i] * max(0, weights[i] @ x) for i in range(m)) / np.sqrt(m)

    for batch in batches:
        step = np.zeros_like(weights)
        for x, r, next_x, terminated in batch:
            error = r + gamma * (not terminated) * q(next_x) - q(x)
            for i in range(m):
                step[i] += error * signs[i] * (weights[i] @ x >= 0) * x / np.sqrt(m)
        moved = weights + alpha * step / len(batch) - start
        if projection == "ball":
            moved *= min(1, radius / np.linalg.norm(moved))
        if projection == "per_unit":
            for row in moved:
                row *= min(1, radius / (np.sqrt(m) * np.linalg.norm(row) + 1e-300))
        weights = start + moved
        iterates.append(weights)
    return weights, np.mean(iterates, axis=0)


@pytest.mark.parametrize("projection", [None, "ball", "per_unit"])
@pytest.mark.parametrize(
    ("sequential", "batch_size"), [(False, 1), (True, 1), (True, 7), (False, 4)]
)
def test_matches_a_literal_loop_weight_for_weight(sequential, batch_size, projection):
    options = {"projection": projection, "radius": projection and 0.4}
    model = NeuralTD((3,), width=8, gamma=0.9, step_size=0.3, sequential=sequential, **options)
    start, signs = model.network.weight.detach().double().numpy(), model.network.signs.numpy()
    samples, size = random_samples(40), 1 if sequential else batch_size
    batches = [samples[first : first + size] for first in range(0, 40, size)]
    last, mean = algorithm_1(start, signs, batches, 0.9, 0.3, **options)

    train(model, samples, batch_size)
    np.testing.assert_allclose(model.network.weight.detach(), last, atol=1e-12)
    np.testing.assert_allclose(model.averaged_network.weight, mean, atol=1e-12)
    assert model.drift() == pytest.approx(np.sqrt(8) * np.linalg.norm(last - start, axis=1).max())


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize(
    ("alpha", "current", "output"), [(0.25, 0.46875, 23 / 96), (1.0, None, 0.756311)]
)
def test_worked_values(sequential, alpha, current, output):
    network, x = TwoLayerReLU((2,), width=2), [0.6, 0.8]
    network.load_state_dict(
        {"weight": torch.tensor([[1.0, 0], [1, 0]]), "signs": torch.tensor([1, -1])}
    )
    model = NeuralTD((2,), network=network, gamma=0.5, step_size=alpha, sequential=sequential)
    train(model, [(x, 1, x, False)] * 2)
    assert model.value(x) == pytest.approx(output, abs=1e-6)
    if current is not None:
        assert network(torch.tensor([x]).double()).item() == pytest.approx(current)


def test_it_starts_at_zero_everywhere():
    model = NeuralTD((5,), width=64)
    assert model(torch.randn(100, 5)).abs().max() < 1e-6
    assert model.network.weight.std().item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("process", "sampling", "threshold"),
    [
        (Sphere, "iid", 0.025),
        (Sphere, "markov", 0.025),
        (Ring, "iid", 0.02),
        (Ring, "markov", 0.028),
    ],
)
def test_error_and_drift_on_the_exact_problems(process, sampling, threshold, seed):
    torch.manual_seed(seed)
    data = ProcessDataModule(process(), total_env_steps=3999, batch_size=1000, sampling=sampling)
    model = NeuralTD(data.observation_shape, width=256, gamma=0.5, step_size=0.5, sequential=True)
    trainer = make_trainer(val_check_interval=1.0)
    trainer.fit(model, data)
    assert model.steps_taken == 3999
    assert trainer.callback_metrics["val/error"] < threshold
    assert 2.5 < trainer.callback_metrics["train/drift"] < 7


def test_a_linear_network_of_ones_own_is_linear_td():
    network = nn.Linear(3, 1, bias=False)
    weights, samples = network.weight.detach().double().numpy()[0], random_samples(30)
    iterates = [weights]
    for x, r, next_x, terminated in samples:
        weights = weights + 0.1 * (r + 0.9 * (not terminated) * weights @ next_x - weights @ x) * x
        iterates.append(weights)
    model = NeuralTD((3,), network=network, gamma=0.9, step_size=0.1)
    train(model, samples)
    np.testing.assert_allclose(model(torch.eye(3)), np.mean(iterates, axis=0), atol=1e-12)


def test_the_checkpoint_holds_the_average_and_the_feature_map():
    model, probe = NeuralTD((3,), width=8, features=UnitBall), 100 * torch.randn(5, 3).double()
    model.features.scale.fill_(7)
    train(model, random_samples(10)).save_checkpoint("td.ckpt")
    loaded = NeuralTD.load_from_checkpoint("td.ckpt")
    assert torch.equal(loaded(probe), model(probe))
    assert (loaded.steps_taken, loaded.drift()) == (10, model.drift())
    with pytest.raises(CheckpointError, match="holds a NeuralTD"):
        DQN.load_from_checkpoint("td.ckpt")


def test_the_feature_map_lands_in_the_unit_ball():
    observations = torch.tensor([[1.0, 2], [4, 10], [1e30, -1e30]])
    features = UnitBall((2,), center=[1, 2], scale=[1, 2])(observations)
    expected = torch.tensor([[0, 0], [3 / 26**0.5, 4 / 26**0.5], [2 / 5**0.5, -1 / 5**0.5]])
    torch.testing.assert_close(features[:, :2], expected * 3**0.5 / 2)
    assert features[:, 2].tolist() == [0.5] * 3


def test_features_outside_the_ball_get_one_warning():
    samples = [([3.0, 4.0], 0, [3.0, 4.0], False)] * 120
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(NeuralTD((2,), step_size=1e-3), samples)
        train(NeuralTD((2,), step_size=1e-3, features=UnitBall), samples)
    assert [str(w.message)[:28] for w in caught if "unit ball" in str(w.message)] == [
        "A feature vector has norm 5,"
    ]


@pytest.mark.parametrize("sequential", [False, True])
def test_divergence_points_to_the_step_size(sequential):
    data = ProcessDataModule(Ring(), total_env_steps=4000, batch_size=10)
    with pytest.raises(NonFiniteError, match="lower step_size from 500"):
        make_trainer().fit(NeuralTD((3,), step_size=500, sequential=sequential), data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 7}, "must be even"),
        ({"gamma": 1.01}, "gamma must be"),
        ({"step_size": 0}, "step_size must be"),
        ({"projection": "ball"}, "Give both or neither"),
        ({"network": nn.Linear(3, 2)}, "Give it one output"),
        ({"network": nn.Linear(3, 1), "sequential": True}, "for the paper's network"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        NeuralTD((3,), **options)
