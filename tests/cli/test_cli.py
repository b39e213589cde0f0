import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from lightning_rl import DQN
from lightning_rl._utils.config_files import find_config, read_config, shipped_configs
from lightning_rl.cli import main
from tests.helpers import ROOT, assert_same, read_scalars, run_python

BRIEF = ["--config", "dqn/cartpole", "--data.total_env_steps=260", "--data.warmup_env_steps=100"]
BRIEF += ["--data.num_envs=1", "--data.env_steps_per_collect=8", "--data.val_episodes=2"]
RUN = Path("runs/cartpole-0")


def weights(folder):
    return torch.load(Path(folder, "last.ckpt"), weights_only=True)["state_dict"]


@pytest.mark.filterwarnings("ignore:Evaluation stopped an episode")
@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith("dqn/")])
@pytest.mark.slow
def test_every_shipped_dqn_config_runs(name):
    small = {"total_env_steps": 160, "warmup_env_steps": 96, "buffer_size": 1000}
    small |= {"max_eval_episode_steps": 5, "val_episodes": 1, "updates_per_collect": 1}
    small |= {"num_envs": 2, "env_steps_per_collect": 16}
    small |= {"batch_size": 8} if name == "dqn/atari_btr" else {}
    small |= {"env": "CartPole-v1"} if name == "dqn/default" else {}
    main(
        [
            "fit",
            "-c",
            name,
            "-c",
            json.dumps({"data": {"init_args": small}}),
            "--trainer.val_check_interval=1.0",
            "--target_update.every_n_updates=1",
        ]
    )
    (run,) = Path("runs").iterdir()
    scalars = read_scalars(run)
    assert scalars["train/loss"][-1][0] == scalars["val/return"][-1][0] == 160
    assert DQN.load_from_checkpoint(run / "best.ckpt").spaces is not None


@pytest.mark.slow
def test_a_run_is_quiet_and_says_where_its_files_are():
    result = run_python(ROOT / "train.py", "fit", *BRIEF)
    assert result.stderr == ""
    assert "260/260" in result.stdout
    assert "train/return=" in result.stdout
    assert len(read_scalars(RUN)["val/return"]) == 20
    before_the_verdict, _ = result.stdout.split("On new episodes")
    best, where = before_the_verdict.splitlines()[-2:]
    assert best.startswith("Best val/return: ")
    assert where.endswith(str(RUN))
    assert {"config.yaml", "best.ckpt", "last.ckpt"} < {path.name for path in RUN.iterdir()}


def test_the_saved_config_repeats_the_run_in_a_new_folder():
    main(["fit", *BRIEF, "--seed_everything=3"])
    main(["fit", "--config", str(RUN / "config.yaml")])
    main(["fit", *BRIEF, "--seed_everything=4"])
    assert_same(weights(RUN), weights("runs/cartpole-0-0"))
    with pytest.raises(AssertionError):
        assert_same(weights(RUN), weights("runs/cartpole-1"))


def test_flags_and_stacked_configs_reach_the_callbacks():
    Path("more.yaml").write_text(
        "epsilon: {start: 0.3}\ntrainer: {callbacks: [{class_path: LearningRateMonitor}]}"
    )
    main(
        [
            "fit",
            *BRIEF,
            "--config=more.yaml",
            "--epsilon.end=0.3",
            "--target_update.every_n_updates=20",
        ]
    )
    scalars, state = read_scalars(RUN), weights(RUN)
    assert scalars["train/epsilon"] == [(260, pytest.approx(0.3))]
    assert "lr-Adam" in scalars
    assert torch.equal(state["network.layers.0.weight"], state["target_network.layers.0.weight"])


def test_torchrl_parts_are_chosen_in_a_config():
    Path("stock.yaml").write_text("""
data:
  init_args:
    env: torchrl.envs.GymEnv
    env_kwargs: {env_name: CartPole-v1}
    val_episodes: 1
    collector: torchrl.collectors.Collector
    replay_buffer:
      class_path: torchrl.data.ReplayBuffer
      init_args:
        storage: {class_path: torchrl.data.LazyTensorStorage, init_args: {max_size: 512}}
""")
    main(["fit", *BRIEF, "--config=stock.yaml"])
    assert read_scalars(RUN)["train/buffer_fill"] == [(260, 0.5)]


def test_validate_test_and_predict_need_only_the_checkpoint():
    main(["fit", *BRIEF])
    best, observations = RUN / "best.ckpt", np.random.default_rng(0).normal(size=(300, 4))
    np.save("seen.npy", observations)
    main(["validate", f"--ckpt_path={best}"])
    main(["test", f"--ckpt_path={best}", "--data.test_episodes=3"])
    main(["predict", f"--ckpt_path={best}", "--observations=seen.npy", "--output=out/q.npz"])

    (validated,) = read_scalars("runs/cartpole-0-validate-0")["val/return"]
    assert validated == max(read_scalars(RUN)["val/return"], key=lambda point: point[::-1])
    assert read_scalars("runs/cartpole-0-test-0")["test/return"][0][1] >= 8
    model, written = DQN.load_from_checkpoint(best), np.load("out/q.npz")
    np.testing.assert_allclose(
        written["q_values"], model(torch.tensor(observations)).detach(), atol=1e-5
    )
    assert written["actions"].tolist() == [model.act(row) for row in observations]


def test_fast_dev_run_leaves_nothing_behind():
    main(["fit", *BRIEF, "--trainer.fast_dev_run=true"])
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data.env=CartPol-v1"], "Did you mean 'CartPole-v1'?"),
        (["--data.env=Pendulum-v1", "--model.cql_alpha=1"], "needs one discrete choice"),
        (["--model.gamma=2"], "gamma must be a number in [0, 1], but is 2"),
        (["--model.gama=0.9"], "Did you mean 'gamma'?"),
        (["--model.target_rule=duble"], "duble"),
        (["--config={data: {init_args: {batchsize: 3}}}"], "Did you mean 'batch_size'?"),
        (["--config={epsilom: {end: 0.1}}"], "Did you mean 'epsilon'?"),
        (["--config={epsilon: {env_step: 5}}"], "Did you mean 'env_steps'?"),
        (["--trainer.max_step=3"], "Did you mean 'max_steps'?"),
        (["--epsilon.end=3"], "The end of ε must be"),
        (["--model.optimizer.lr=-1"], "Invalid learning rate"),
        (["--model.network=torch.nn.Identity"], "Give its last layer 2 outputs"),
        (["--data.num_envs=1e9"], "above the limit of 65,536"),
        (["--data.batch_size=1e12"], "above the limit of 10,000,000"),
        (["--data.val_episodes=1e9"], "above the limit of 1,000,000"),
        (["--model.network.hidden_sizes=[1000000, 1000000]"], "Out of memory"),
        (["--config=dqn/cartpol"], "Did you mean 'dqn/cartpole'?"),
        (["--ckpt_path=nothing.ckpt"], "There is no file at nothing.ckpt"),
    ],
)
def test_bad_input_gets_one_short_message(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["fit", *BRIEF, *arguments])
    error = capsys.readouterr().err
    assert exit.value.code == 2
    assert message in error
    assert error.count("\n") == 1
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_reads_the_same_however_it_was_saved(encoding):
    clean = find_config("dqn/cartpole")
    text = "# café\n" + clean.read_text().replace("50_000", "5e4").replace("2.0e-3", "2e-3")
    Path("é a.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert repr(read_config(Path("é a.yaml"))) == repr(yaml.safe_load(clean.read_text()))


def test_a_key_given_twice_is_refused(capsys):
    Path("twice.yaml").write_text("threads: 1\nthreads: 2\n")
    with pytest.raises(SystemExit):
        main(["fit", "--config=twice.yaml"])
    assert "'threads' is given twice, again on line 2" in capsys.readouterr().err
