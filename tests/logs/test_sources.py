import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from lightning_rl import OfflineDataModule, OnlineDataModule, RunCheckpoints
from lightning_rl.cli import main
from lightning_rl.errors import ConfigurationError
from tests.helpers import fit


@pytest.fixture(autouse=True)
def own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def everything(source):
    log = OfflineDataModule(source).log
    return log.batch(np.arange(len(log)))


def assert_holds(batch, episodes):
    def joined(column):
        return np.concatenate([np.asarray(column(each)) for each in episodes])

    np.testing.assert_array_equal(batch.observation, joined(lambda e: e.observations[:-1]))
    np.testing.assert_array_equal(batch.action, joined(lambda e: e.actions))
    np.testing.assert_array_equal(batch.reward, joined(lambda e: e.rewards))
    np.testing.assert_array_equal(batch.terminated, ends := joined(lambda e: e.terminations))
    after = joined(lambda e: e.observations[1:])
    np.testing.assert_array_equal(batch.next_observation[~ends], after[~ends])


def saved_run(env, folder="run", **options):
    data = OnlineDataModule(env, total_env_steps=120, warmup_env_steps=100, **options)
    fit(data, RunCheckpoints(folder))
    return f"--ckpt_path={folder}/last.ckpt"


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_dataset_that_minari_wrote_is_read_by_its_id_or_its_folder():
    env, episodes = gym.make("CartPole-v1", max_episode_steps=15), []
    for seed in range(6):
        env.action_space.seed(seed)
        seen, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            observation, *outcome, _ = env.step(action := env.action_space.sample())
            seen.append(observation), steps.append((action, *outcome))
        names = "actions", "rewards", "terminations", "truncations"
        episodes.append(
            EpisodeBuffer(
                observations=seen,
                **dict(zip(names, map(list, zip(*steps, strict=True)), strict=True)),
            )
        )
    assert {each.terminations[-1] for each in episodes} == {True, False}
    minari.create_dataset_from_buffers("pole/random-v0", episodes, env=env)
    for source in ("pole/random-v0", "datasets/pole/random-v0"):
        assert_holds(everything(source), episodes)


def saved_dataset(space, *episodes):
    """Each episode is its observations and its rewards."""
    buffers = [
        EpisodeBuffer(
            observations=seen,
            actions=[0] * len(rewards),
            rewards=rewards,
            terminations=[False] * (len(rewards) - 1) + [True],
            truncations=[False] * len(rewards),
        )
        for seen, rewards in episodes
    ]
    spaces = {"observation_space": space, "action_space": gym.spaces.Discrete(2)}
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("mine-v0", buffers, **spaces)
    return "mine-v0"


def test_whole_rewards_in_the_first_episode_do_not_round_the_later_ones():
    name = saved_dataset(gym.spaces.Discrete(3), ([0, 1], [0]), ([0, 1, 2], [0.0, 0.955]))
    assert everything(name).reward.tolist() == pytest.approx([0, 0, 0.955])


def test_an_episode_without_its_last_observation_is_named():
    name = saved_dataset(gym.spaces.Discrete(3), ([0, 1], [0.0]), ([0, 1], [0.0, 1.0]))
    with pytest.raises(ConfigurationError, match="episode 1 has 2 observations for 2 steps"):
        OfflineDataModule(name)


@pytest.mark.parametrize("env", ["Blackjack-v1", "benchmarks.problems.ColourAndFlag"])
def test_a_model_from_a_dataset_of_tuples_or_dicts_plays_and_records(env, capsys):
    main(["record", saved_run(env), "--output=log-v0", "--episodes=4", "--epsilon=1"])
    brief = ["--data.total_updates=2", "--data.held_out=0", "--data.batch_size=4"]
    main(["fit", "--data.source=log-v0", *brief, "--run_folder=learnt"])
    flags = ["--ckpt_path=learnt/last.ckpt", f"--env={env}", "--episodes=2"]
    main(["play", *flags])
    main(["record", *flags, "--output=again-v0"])
    assert "Mean score" in capsys.readouterr().out
    assert minari.load_dataset("again-v0").total_episodes == 2


def test_minari_reads_what_is_recorded_and_the_tables_hold_the_same():
    checkpoint = saved_run("CartPole-v1")
    for output in ("pole-v0", "log.csv", "log.parquet"):
        main(["record", checkpoint, f"--output={output}", "--env_steps=90", "--epsilon=0.5"])
    dataset = minari.load_dataset("pole-v0")
    assert dataset.total_steps == 90
    episodes, env = list(dataset.iterate_episodes()), dataset.recover_environment()
    env.reset(seed=0)
    env.unwrapped.state = episodes[0].observations[0]
    assert env.step(episodes[0].actions[0])[0] == pytest.approx(episodes[0].observations[1])
    for source in ("pole-v0", "log.csv", "log.parquet"):
        assert_holds(everything(source), episodes)


@pytest.mark.parametrize("output", ["taxi-v0", "log.csv"])
def test_masks_are_recorded_and_the_recorded_policy_is_judged_in_its_own_terms(output, capsys):
    checkpoint = saved_run("Taxi-v4", action_masks="any")
    main(["record", checkpoint, f"--output={output}", "--env_steps=420", "--epsilon=1"])
    log, taxi = OfflineDataModule(output, env="Taxi-v4").log, gym.make("Taxi-v4").unwrapped
    batch = log.batch(np.arange(420))
    legal = [taxi.action_mask(state) for state in batch.observation.argmax(1).tolist()]
    np.testing.assert_array_equal(batch.action_mask, legal)
    legal = [taxi.action_mask(state) for state in batch.next_observation.argmax(1).tolist()]
    np.testing.assert_array_equal(batch.next_action_mask, legal)
    main(["estimate", checkpoint, f"--source={output}", "--updates=8"])
    assert "under the policy:    unknown" in capsys.readouterr().out


def test_the_replay_of_a_run_is_read_env_by_env():
    saved_run("tests.toy_envs.Counter", num_envs=2, env_steps_per_collect=4, n_step=3)
    batch = everything("run")
    assert batch.observation[:, 0].tolist() == [0, 1, 2] * 40
    assert batch.next_observation[~batch.terminated, 0].tolist() == [1, 2] * 40
    assert batch.reward.tolist() == [1] * 120  # Single steps, whatever the run's n_step.


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.csv", "does not exist"),
        (".", "without a last.ckpt"),
        ("no-v0", "no Minari dataset"),
    ],
)
def test_a_source_that_is_none_is_named(source, message):
    with pytest.raises(ConfigurationError, match=message):
        OfflineDataModule(source)
