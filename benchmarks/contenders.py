"""Four ways to do a workload. Each returns env steps a second, set-up and warm-up left out."""

import copy
import dataclasses
import json
import subprocess
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from stable_baselines3 import DQN as SB3DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from torch.nn import functional as F

from benchmarks.workloads import PLAIN_DQN, Workload
from lightning_rl import DQN, EnvStepProgressBar, EpsilonDecay, OnlineDataModule, TargetUpdate
from lightning_rl.envs import AtariOptions
from lightning_rl.envs.source import EnvSource
from lightning_rl.networks import MLP, ConvNet


class Stopwatch(L.Callback):
    """Times whole rounds, from the end of the first that reaches `from_env_step`."""

    def __init__(self, from_env_step: int) -> None:
        self._from_env_step = from_env_step
        self._start: tuple[float, int] | None = None

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        data = trainer.datamodule
        is_due = self._start is None and data.env_steps >= self._from_env_step
        if is_due and trainer.global_step % data.updates_per_collect == 0:
            self._start = time.perf_counter(), data.env_steps

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        assert self._start is not None
        seconds = time.perf_counter() - self._start[0]
        self.env_steps_per_second = (trainer.datamodule.env_steps - self._start[1]) / seconds


def _network(work: Workload) -> Any:
    if work.hidden_sizes is None:
        return ConvNet
    return partial(MLP, hidden_sizes=work.hidden_sizes, layer_norm=False)


def lightning_rl(
    work: Workload, folder: Path, compiled: bool = False, **trainer_options: Any
) -> float:
    data = OnlineDataModule(
        work.env,
        total_env_steps=work.total_env_steps * trainer_options.get("devices", 1),
        num_envs=work.num_envs,
        batch_size=work.batch_size,
        buffer_size=work.buffer_size,
        warmup_env_steps=work.warmup_env_steps,
        warmup_hold=1,
        env_steps_per_collect=work.env_steps_per_collect,
        updates_per_collect=work.updates_per_collect,
        n_step=1,
        cut_at_exploration=False,
        sampler=None,
        atari=AtariOptions() if work.is_atari else None,
        counts="per_rank",
    )
    model = DQN(
        data.observation_shape,
        data.num_actions,
        network=_network(work),
        optimizer=partial(torch.optim.Adam, lr=work.step_size),
        compile_update=compiled,
        **PLAIN_DQN,
    )
    stopwatch = Stopwatch(work.untimed_env_steps * trainer_options.get("devices", 1))
    L.Trainer(
        accelerator=work.device,
        default_root_dir=folder,
        callbacks=[
            TargetUpdate(work.updates_per_refresh),
            EpsilonDecay(work.epsilon, work.epsilon),
            EnvStepProgressBar(),
            stopwatch,
        ],
        gradient_clip_val=work.max_gradient_norm,
        limit_val_batches=0,
        enable_checkpointing=False,
        enable_model_summary=False,
        **{"devices": 1, **trainer_options},
    ).fit(model, data)
    return stopwatch.env_steps_per_second


def stable_baselines3(work: Workload, folder: Path) -> float:
    env = VecFrameStack(make_atari_env(work.env, seed=0), 4) if work.is_atari else work.env
    env = make_vec_env(work.env, work.num_envs) if work.num_envs > 1 else env
    model = SB3DQN(
        "CnnPolicy" if work.is_atari else "MlpPolicy",
        env,
        policy_kwargs=None if work.is_atari else {"net_arch": list(work.hidden_sizes or ())},
        learning_rate=work.step_size,
        batch_size=work.batch_size,
        buffer_size=work.buffer_size,
        learning_starts=work.warmup_env_steps,
        train_freq=work.env_steps_per_collect // work.num_envs,
        gradient_steps=work.updates_per_collect,
        target_update_interval=work.env_steps_per_refresh,
        exploration_initial_eps=work.epsilon,
        exploration_final_eps=work.epsilon,
        max_grad_norm=work.max_gradient_norm,
        tensorboard_log=str(folder),
        device=work.device,
        seed=0,
    )
    model.learn(work.untimed_env_steps)
    start, before = time.perf_counter(), model.num_timesteps
    model.learn(work.timed_env_steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


def bare_loop(work: Workload, folder: Path) -> float:
    """Our env and network in a hand-written loop: no Trainer, no TorchRL, no logging, no checks."""
    with closing(EnvSource(work.env).make(1)) as envs:
        envs.reset({0: 0})
        actions, rng = envs.spaces.num_actions or 0, np.random.default_rng(0)
        online = _network(work)(envs.spaces.observation_shape, actions)
        frozen = copy.deepcopy(online)
        optimizer = torch.optim.Adam(online.parameters(), work.step_size, fused=True)
        size = work.total_env_steps
        observations = np.empty((2, size, *envs.observation.shape[1:]), envs.observation.dtype)
        taken, reward, discount = np.empty(size, np.int64), *np.empty((2, size), np.float32)
        for step in range(size):
            if step == work.untimed_env_steps:
                start = time.perf_counter()
            if step < work.warmup_env_steps or rng.random() < work.epsilon:
                taken[step] = rng.integers(actions)
            else:
                with torch.no_grad():
                    taken[step] = online(torch.from_numpy(envs.observation)).argmax()
            observations[0, step] = envs.observation[0]
            outcome = envs.step(taken[step : step + 1])
            observations[1, step], reward[step] = outcome.next_observation[0], outcome.reward[0]
            discount[step] = 0.0 if outcome.terminated[0] else 0.99
            if step % work.env_steps_per_refresh == 0:
                frozen.load_state_dict(online.state_dict())
            if step < work.warmup_env_steps or (step + 1) % work.env_steps_per_collect:
                continue
            for rows in rng.integers(step + 1, size=(work.updates_per_collect, work.batch_size)):
                columns = (*observations[:, rows], taken[rows, None], reward[rows], discount[rows])
                before, after, action, gain, weight = map(torch.from_numpy, columns)
                with torch.no_grad():
                    target = gain + weight * frozen(after).amax(1)
                loss = F.huber_loss(online(before).gather(1, action).squeeze(1), target)
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(online.parameters(), work.max_gradient_norm)
                optimizer.step()
        return work.timed_env_steps / (time.perf_counter() - start)


class Rejax:
    """DQN in JAX, with the env compiled too. `make benchmark-rejax` builds its venv."""

    _python = Path(__file__).parent.with_name(".venv-rejax") / "bin" / "python"
    seconds_to_compile = 0.0

    def takes(self, work: Workload) -> bool:
        return self._python.exists() and not work.is_atari

    def __call__(self, work: Workload, folder: Path) -> float:
        script, settings = Path(__file__).with_name("rejax_dqn.py"), dataclasses.asdict(work)
        command = [str(self._python), str(script), json.dumps(settings)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        speed, self.seconds_to_compile = map(float, output.split()[-2:])
        return speed
