"""The GPU path. What can be checked without a GPU is checked on the `meta` device and the CPU."""

import copy
from functools import partial

import pytest
import torch

from lightning_rl import (
    NeuralTD,
    ProcessDataModule,
    RunCheckpoints,
    Transition,
)
from lightning_rl.data import LeanCollector, PrioritySampler, StepStorage
from lightning_rl.data.replay.replay import Replay
from lightning_rl.distributions import Categorical, ImplicitQuantiles
from lightning_rl.envs import Ring
from lightning_rl.envs.source import EnvSource
from lightning_rl.networks import ConvNet, Impala
from lightning_rl.policies import Uniform
from tests.helpers import AfterUpdate, fit, lean_data, lean_dqn, make_trainer, run_python

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"dueling": True, "noisy_std": 0.5, "distribution": Categorical},
        {"network": partial(ConvNet, frame_differences=True), "augmentation": {}},
        {
            "network": partial(Impala, spectral_norm=True, pooled_size=6),
            "distribution": ImplicitQuantiles,
        },
    ],
)
def test_an_update_stays_on_its_device_and_reads_nothing_back(parts):
    """A meta tensor has no data, so any synchronisation with the host would raise."""
    model = lean_dqn((4, 84, 84), 6, **parts).to("meta")
    model.trainer = make_trainer()
    frames, flags = torch.zeros(8, 4, 84, 84, dtype=torch.uint8), torch.zeros(8, dtype=torch.bool)
    batch = Transition(
        frames, flags.long(), flags.float(), frames, flags, None, torch.ones(8, 6).bool()
    )
    batch = model.transfer_batch_to_device(batch, model.device, 0)
    assert (batch.observation.device.type, batch.observation.dtype) == ("meta", torch.uint8)

    optimizer = model.configure_optimizers()["optimizer"]
    model.training_step(batch, 0).backward()
    optimizer.step()
    assert all(weight.grad.is_meta for weight in model.network.parameters())


def test_replay_on_a_device_hands_out_uint8_there():
    storage, envs = StepStorage(40, frame_stack=4, device="meta"), EnvSource("ALE/Pong-v5").make(1)
    storage.append(LeanCollector(envs, Uniform(6), frames_per_batch=1, seed=0).collect(30))
    batch = storage.get(torch.arange(8))
    assert all(column.is_meta for column in batch if column is not None)
    assert (batch.observation.shape, batch.observation.dtype) == ((8, 4, 84, 84), torch.uint8)


def test_priority_weights_join_their_batch_on_the_device():
    storage, envs = StepStorage(40, device="meta"), EnvSource("CartPole-v1").make(1)
    replay = Replay(storage, sampler=PrioritySampler(), batch_size=8, seed=0)
    replay.add(LeanCollector(envs, Uniform(2), frames_per_batch=1, seed=0).collect(30))
    assert replay.sample().weight.is_meta


def trained(model, **options):
    data = lean_data("CartPole-v1", total_env_steps=120, warmup_env_steps=96, seed=0)
    return fit(data, model=model, **options).cpu().state_dict()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


@needs_gpu
def test_a_cuda_graph_gives_the_weights_of_the_plain_update(capsys):
    plain = lean_dqn((4,), 2, optimizer=partial(torch.optim.Adam, eps=1e-4))
    compiled, gpu = copy.deepcopy(plain), {"accelerator": "cuda", "devices": 1}
    compiled.compile_update = True
    torch.testing.assert_close(
        trained(compiled, **gpu), trained(plain, **gpu), atol=1e-4, rtol=1e-3
    )
    assert "compile_update" not in capsys.readouterr().out


@needs_gpu
def test_the_gpu_learns_what_the_cpu_does():
    model = lean_dqn((4,), 2, optimizer=sgd)
    on_gpu = trained(copy.deepcopy(model), accelerator="cuda", devices=1)
    torch.testing.assert_close(on_gpu, trained(model), atol=1e-4, rtol=1e-3)


@needs_gpu
@pytest.mark.parametrize("buffer_on_device", [False, True])
def test_atari_trains_and_resumes_on_the_gpu(buffer_on_device):
    watch = AfterUpdate(
        lambda _, __, batch: (batch.observation.device.type, batch.observation.dtype)
    )
    for budget, last in [(200, None), (240, "run/last.ckpt")]:
        data = lean_data(
            "ALE/Pong-v5",
            total_env_steps=budget,
            buffer_size=500,
            buffer_on_device=buffer_on_device,
        )
        fit(
            data,
            watch,
            RunCheckpoints("run"),
            accelerator="cuda",
            devices=1,
            precision="bf16-mixed",
            ckpt_path=last,
        )
    assert set(watch.seen) == {("cuda", torch.uint8)}
    assert len(data.replay_buffer) == 241 - data.n_step


@needs_gpu
@pytest.mark.parametrize("sequential", [False, True])
def test_neural_td_runs_on_the_gpu(sequential):
    trainer = make_trainer(accelerator="cuda", devices=1, val_check_interval=1.0)
    data = ProcessDataModule(Ring(), total_env_steps=8000, batch_size=4)
    trainer.fit(NeuralTD((3,), gamma=0.5, sequential=sequential), data)
    assert trainer.callback_metrics["val/error"] < 0.05


@needs_two_gpus
def test_two_gpus_train_together():
    flags = ["--data.total_env_steps=2000", "--trainer.devices=2", "--trainer.accelerator=cuda"]
    result = run_python("-m", "lightning_rl", "fit", "--config=dqn/cartpole", *flags)
    assert "Best val/return" in result.stdout
