"""Every module's whole life on a device that is not the CPU."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch

from benchmarks.problems import ColourAndFlag
from examples.maintenance import MAINTENANCE
from lightning_rl import (
    DQN,
    PQN,
    NeuralTD,
    OfflineDataModule,
    OnlineDataModule,
    ProcessDataModule,
    RolloutDataModule,
    RunCheckpoints,
)
from lightning_rl.data import PrioritySampler
from lightning_rl.data.replay import frames
from lightning_rl.distributions import Categorical, ImplicitQuantiles
from lightning_rl.envs import Ring
from lightning_rl.export import export
from lightning_rl.q_learning import Munchausen
from tests import second_device
from tests.helpers import assert_same, make_trainer
from tests.jobs import Job
from tests.second_device import KIND, placement, with_the_device

BRIEF = {"total_env_steps": 128, "val_episodes": 1, "max_eval_episode_steps": 10}
online = partial(OnlineDataModule, updates_per_collect=1, batch_size=8, **BRIEF)
rollouts = partial(RolloutDataModule, "CartPole-v1", num_envs=4, rollout_steps=8, epochs=1, **BRIEF)
ring = partial(ProcessDataModule, Ring(), total_env_steps=48, batch_size=4)


def log():
    MAINTENANCE.write("log.csv", episodes=30)
    return OfflineDataModule("log.csv", total_updates=12, batch_size=8, estimate_updates=2)


CASES = {
    "default": (partial(online, "CartPole-v1"), DQN),
    "tree": (partial(online, ColourAndFlag, buffer_on_device=True), DQN),
    "rainbow": (
        lambda: online("Taxi-v4", sampler=PrioritySampler(), buffer_on_device=True),
        partial(DQN, noisy_std=0.5, distribution=Categorical),
    ),
    "iqn": (
        partial(online, "CartPole-v1"),
        partial(DQN, distribution=ImplicitQuantiles, munchausen=Munchausen()),
    ),
    "factored": (partial(online, "Pendulum-v1"), DQN),
    "log": (log, DQN),
    "pqn": (rollouts, PQN),
    "memory": (rollouts, partial(PQN, memory_size=8)),
    "td": (partial(online, "FrozenLake-v1", policy="uniform"), NeuralTD),
    "projected td": (ring, partial(NeuralTD, sequential=True, projection="ball", radius=0.1)),
}


class Leaves(L.Callback):
    """Asks for the run to be saved and stopped, as a signal does."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5:
            trainer.checkpoint_callback._run.signals.received = 15


def fitted(case, folder, *callbacks, ckpt_path=None, **where):
    L.seed_everything(0, verbose=False)
    make_data, make_model = CASES[case]
    data = make_data()
    sizes = [data.observation_shape] + ([] if "td" in case else [data.num_actions])
    trainer = make_trainer(RunCheckpoints(folder), *callbacks, val_check_interval=0.5, **where)
    trainer.fit(model := make_model(*sizes), data, ckpt_path=ckpt_path)
    return model, data


def whole_life(case):
    model, data = fitted(case, "straight", **placement())
    with pytest.raises(SystemExit):
        fitted(case, "stopped", Leaves(), **placement())
    resumed, _ = fitted(case, "stopped", ckpt_path="stopped/last.ckpt", **placement())
    assert_same(resumed.state_dict(), model.state_dict())
    if case not in ("rainbow", "iqn"):  # These draw from the device's generator.
        on_the_cpu, _ = fitted(case, "cpu")
        torch.testing.assert_close(model.state_dict(), on_the_cpu.state_dict(), atol=2e-3, rtol=0)

    validate = partial(make_trainer, limit_val_batches=1.0)
    there, here = (validate(**each).validate(model, data)[0] for each in (placement(), {}))
    assert there == pytest.approx(here, rel=1e-4)
    if case == "log":
        here = data.estimate(model, updates=2).value
        assert data.estimate(model.to(KIND), updates=2).value == pytest.approx(here)
    model.to(KIND)
    assert model.device.type == KIND
    with second_device.paused():
        names = export(model, "model.pt2")
    assert names[0].startswith("observation")
    assert_same(model.cpu().state_dict(), resumed.state_dict())


VARIANTS = "tree", "rainbow", "iqn", "factored", "memory", "projected td"


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in VARIANTS)) for case in CASES]
)
def test_a_module_trains_resumes_validates_and_exports(case):
    Job(1, whole_life, case, work=with_the_device).output()


def strictness():
    far = torch.ones(2).to(KIND)
    for refused in (far.double, far.numpy, lambda: far + torch.ones(2), lambda: np.asarray(far)):
        with pytest.raises((TypeError, RuntimeError)):
            refused()
    before = torch.get_rng_state()
    assert torch.rand(1, device=KIND).item() != torch.rand(1, device=KIND).item()
    assert torch.equal(torch.get_rng_state(), before)


def saving_in_pieces():
    frames._BYTES_PER_COPY = 160
    data = online("CartPole-v1", buffer_on_device=True)
    make_trainer(**placement()).fit(DQN((4,), 2), data)
    second_device.largest_copy_to_the_host[0] = 0
    saved = data.replay_buffer.storage.state_dict()["frames"]["frames"]
    assert second_device.largest_copy_to_the_host == [160]
    assert torch.equal(saved, data.replay_buffer.storage.frames._frames[:128].cpu())


@pytest.mark.parametrize("work", [strictness, saving_in_pieces])
def test_the_device(work):
    Job(1, work, work=with_the_device).output()
