import numpy as np
import pytest
from torchrl.collectors import Collector

from lightning_rl import DQN, OnlineDataModule
from lightning_rl.data import LeanCollector, StepStorage
from lightning_rl.envs import AtariOptions
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks import MLP
from lightning_rl.policies import Uniform
from tests.helpers import fit, run_python

COUNT_FRAMES = """
import numpy as np
from lightning_rl.envs.source import EnvSource

for env_id in ("ALE/Pong-v5", "PongNoFrameskip-v4"):
    envs = EnvSource(env_id).make(1)
    envs.reset({0: 0})
    frames = [envs._emulators.step(np.zeros(1, int))[4]["frame_number"][0] for _ in range(11)]
    print(frames[-1] - frames[0])
"""


@pytest.mark.slow
def test_ten_steps_are_forty_frames_in_a_fresh_process():
    assert run_python("-c", COUNT_FRAMES).stdout.split() == ["40", "40"]


def random_play(game, steps, num_envs=1, **options):
    envs = EnvSource(game, atari=AtariOptions(**options)).make(num_envs)
    return LeanCollector(
        envs, Uniform(envs.spaces.num_actions), frames_per_batch=1, seed=0
    ).collect(steps)


@pytest.mark.parametrize("collector", [None, Collector])
def test_lives_end_episodes_for_the_learner_and_the_log_shows_true_games(collector):
    """Space Invaders has three lives and pays 5 to 30 a hit."""
    data = OnlineDataModule(
        "ALE/SpaceInvaders-v5",
        atari=AtariOptions(terminal_on_life_loss=True, screen_size=16),
        total_env_steps=1000,
        warmup_env_steps=990,
        warmup_hold=1,
        num_envs=1,
        buffer_size=1000,
        env_steps_per_collect=10,
        n_step=1,
        seed=0,
        collector=collector,
    )
    metrics = fit(data, model=DQN((4, 16, 16), 6, network=MLP)).trainer.callback_metrics
    stored = data.replay_buffer[:]
    game_length = int(metrics["train/episode_length"])
    assert stored.terminated[:game_length].sum() == 3
    assert stored.terminated[game_length - 1]
    assert set(stored.reward.tolist()) == {0, 1}
    assert metrics["train/return"] >= 5 * stored.reward[:game_length].sum() > 0


def test_sampled_stacks_are_what_the_policy_saw():
    steps = random_play("ALE/Breakout-v5", 300, 2, terminal_on_life_loss=True)
    assert steps.terminated.any()
    storage = StepStorage(400, num_envs=2, frame_stack=4)
    storage.append(steps.for_learning(clip_rewards=True))
    batch = storage.get(np.arange(200, 600) % 400)
    for name in ("observation", "next_observation"):
        seen = getattr(steps, name)[100:].reshape(400, 4, 84, 84)
        assert np.array_equal(getattr(batch, name).numpy(), seen)


def test_the_game_cap_counts_emulator_frames_and_truncates():
    steps = random_play("ALE/Pong-v5", 30, max_game_frames=100, max_noop_frames=0)
    assert steps.truncated[:, 0].argmax() == 24
    assert not steps.terminated.any()


def test_sticky_actions_follow_the_id_unless_chosen():
    v5, v4 = (random_play(game, 60).observation for game in ("ALE/Pong-v5", "PongNoFrameskip-v4"))
    chosen = random_play("ALE/Pong-v5", 60, sticky_action_probability=0.0).observation
    assert np.array_equal(chosen, v4)
    assert not np.array_equal(v5, v4)


@pytest.mark.slow
def test_a_missing_extra_is_named():
    script = """
import sys
sys.modules["ale_py"] = None
from lightning_rl.envs.source import EnvSource
try:
    EnvSource("ALE/Pong-v5")
except ValueError as error:
    print(error)
"""
    assert "atari extra" in run_python("-c", script).stdout


def test_atari_options_need_an_atari_id():
    with pytest.raises(ConfigurationError, match="not an Atari id"):
        EnvSource("CartPole-v1", atari=AtariOptions())
