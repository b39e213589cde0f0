import csv
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml

from lightning_rl._utils.config_files import shipped_configs
from lightning_rl.cli import main
from lightning_rl.cli.trainer_cli import parse_fit_arguments
from lightning_rl.studies.plan import read_study
from tests.helpers import assert_same, read_scalars

STUDY = {
    "config": "dqn/cartpole",
    "settings": {
        "data.total_env_steps": 1700,
        "data.val_episodes": 1,
        "data.test_episodes": 2,
        "trainer.val_check_interval": 0.25,
        "checkpoints.every_n_updates": 20,
    },
    "grid": {"model.gamma": [0.5, 0.9]},
    "seeds": 2,
    "curves": "val/return",
    "measure": {"loss": {"scalar": "train/loss", "reduce": "mean"}, "score": "test/return"},
}
STUDIES = [name for name in shipped_configs() if name.startswith("studies/")]
ON_ATARI = [name for name in STUDIES if re.match("studies/(atari|pong|breakout)_(?!seeds)", name)]


def study(*flags, out="out", **changes):
    Path("study.yaml").write_text(yaml.safe_dump(STUDY | changes))
    main(["study", "study.yaml", "--out", out, *flags])


def refusal(capsys, *flags, **changes):
    with pytest.raises(SystemExit, match="2"):
        study(*flags, **changes)
    return capsys.readouterr().err


def rows(path="out/results.csv"):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.slow
def test_a_killed_study_and_a_sharded_one_end_with_the_same_tables():
    study("--shard=1/2", out="shards")
    assert [row["status"] for row in rows("shards/results.csv")].count("unfinished") == 4
    study("--shard=0/2", out="shards")

    command = ["study", "study.yaml", "--out=out", "--jobs=1"]
    process = subprocess.Popen([sys.executable, "-m", "lightning_rl", *command])
    while not Path("out/trials/gamma=0.9/seed=0/cartpole-0/last.ckpt").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.wait()
    first = Path("out/trials/gamma=0.5/seed=0/trial.json")
    finished_at = first.stat().st_mtime_ns
    main(command)
    assert first.stat().st_mtime_ns == finished_at
    assert "Stopped and saved" in Path("out/trials/gamma=0.9/seed=0/log.txt").read_text()
    for name in ("results.csv", "curves.csv", "summary.csv", "summary.md", "figure.pdf"):
        assert Path("out", name).read_bytes() == Path("shards", name).read_bytes()

    run = first.with_name("cartpole-0")
    main(["fit", "--config", str(run / "config.yaml"), "--trainer.default_root_dir=alone"])
    (alone,) = Path("alone").iterdir()
    assert_same(*(torch.load(folder / "last.ckpt")["state_dict"] for folder in (run, alone)))
    losses = [value for _, value in read_scalars(alone)["train/loss"]]
    assert float(rows()[0]["value"]) == pytest.approx(sum(losses) / len(losses))


@pytest.mark.slow
def test_a_failed_trial_is_counted_and_a_changed_study_is_noticed(capsys):
    small = {"seeds": 1, "grid": {"model.gamma": [0.5, 2]}, "measure": {"score": "val/return"}}
    assert "1 of 2 trials failed" in refusal(capsys, **small)
    assert [(row["status"], row["value"] == "") for row in rows()] == [
        ("finished", False),
        ("failed", True),
    ]
    summary = Path("out/summary.md").read_text()
    assert "| 2 | 0 of 1 | none | none |" in summary
    assert "gamma=2, seed 0: error: gamma must be a number in [0, 1]" in summary

    small["grid"] = {"model.gamma": [0.5]}
    assert "varies model.gamma" in refusal(capsys, "--set=model.gamma=0.9", **small)
    changed = refusal(capsys, "--set=data.n_step=2", **small)
    assert "data.n_step was unset and is 2" in changed
    assert "base config differs" in refusal(capsys, config="dqn/acrobot", **small)
    assert "Did you mean 'val/return'?" in refusal(capsys, curves="val/retrun", **small)
    study("--set=data.total_env_steps=17e2", **small | {"measure": {"score": "test/return"}})
    assert float(rows()[0]["value"]) >= 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 3}, "Did you mean 'seeds'?"),
        ({"grid": {"model.gama": [0.5]}}, "Did you mean 'gamma'?"),
        ({"variants": {"a": None, "b": {"data.nstep": 2}}}, "Did you mean 'n_step'?"),
        ({"grid": {"model.gamma": 0.5}}, "needs a list of values"),
        ({"grid": {"model.gamma": [0.5, 0.5]}}, "gamma=0.5 twice"),
        ({"grid": {"seed_everything": [1, 2]}}, "The study sets seed_everything"),
        ({"measure": {"a": {"scalar": "b", "reduce": "meen"}}}, "Did you mean 'mean'?"),
        ({"config": ["dqn/cartpole", "trainer/ddp"]}, "a trial runs on one device"),
        ({"settings": {"data.seed": 1}}, "takes its seed from `seeds`"),
        ({"settings": {"trainer": {"logger": False}}}, "Remove trainer.logger"),
        ({"seeds": 10**12}, "Keep it to 100,000"),
        ({"seeds": [2**32]}, "above the limit"),
        ({"grid": {f"a{n}": [0, 1] for n in range(40)}}, "Keep it to 100,000"),
        ({"grid": {"variant": {"a": None}}, "variants": {"b": None}}, "Rename the axis"),
        ({"grid": {"trainer.devices": [1, 2]}}, "a trial runs on one device"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(changes, message, capsys):
    assert message in refusal(capsys, **changes)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--jobs=1e12", "--jobs is 1000000000000, above the limit"),
        ("--seeds=1e12", "Keep it to 100,000"),
        ("--out=memory://out", "--out is the URL"),
        ("--out=study.yaml/out", "--out must be a folder"),
        ("--set=data.n_step", "must be KEY=VALUE"),
    ],
)
def test_a_bad_flag_is_refused_before_any_trial(flag, message, capsys):
    assert message in refusal(capsys, flag)
    assert [path.name for path in Path().iterdir()] == ["study.yaml"]


@pytest.mark.slow
def test_a_mended_typo_runs_and_the_base_may_be_a_saved_config(capsys):
    Path("config.yaml").write_text(shipped_configs()["dqn/cartpole"].read_text())
    small = {"config": "config.yaml", "seeds": 1, "grid": {}}
    assert "1 of 1 trials failed" in refusal(capsys, "--set=data.env=CartPol-v1", **small)
    study(**small)
    assert {row["status"] for row in rows()} == {"finished"}


def test_a_diverged_trial_counts_against_its_variant(capsys):
    error = {"scalar": "val/error"}
    given = {"config": "td/ring", "settings": {"data.total_env_steps": 200}, "curves": "val/error"}
    given |= {"grid": {"model.step_size": [0.01, 1e6]}, "seeds": 1}
    given["measure"] = {"error": error, "share": error | {"at_most": 100}}
    assert "1 of 2 trials failed or diverged" in refusal(capsys, **given)
    sound, wild = (Path("out/trials", f"step_size={n}") for n in (0.01, 1e6))
    for seed in range(1, 5):  # The other seeds of both points end as the sound trial did.
        for point, step_size in {sound: 0.01, wild: 1e6}.items():
            record = json.loads((sound / "seed=0/trial.json").read_text())
            record["recipe"]["model.step_size"] = step_size
            record["scalars"]["val/error"] = [[200, seed]]
            (point / f"seed={seed}").mkdir()
            (point / f"seed={seed}/trial.json").write_text(json.dumps(record))
    study("--shard=0/2", **given | {"seeds": 5})
    assert [(row["status"], row["value"]) for row in rows()[10:12]] == [
        ("diverged", ""),
        ("diverged", "0.0"),
    ]
    _, error, all_converged, converged = rows("out/summary.csv")
    assert [error[key] for key in ("trials", "mean", "iqm", "diverged")] == ["5", "inf", "3.0", "1"]
    assert (all_converged["mean"], converged["mean"]) == ("1.0", "0.8")
    assert "| 5 of 5 | diverged | 3 | 1 |" in capsys.readouterr().out


@pytest.mark.slow
def test_every_shipped_study_names_real_settings():
    studies = [read_study(name) for name in STUDIES]
    parse_fit_arguments([each.arguments(each.points[-1]) for each in studies])
    assert all(len(each.points) * len(each.seeds) >= 3 for each in studies)


@pytest.mark.parametrize("name", ON_ATARI)
@pytest.mark.slow
def test_the_atari_studies_run_at_a_tiny_budget(name):
    tiny = {"total_env_steps": 48, "warmup_env_steps": 32, "env_steps_per_collect": 8}
    tiny |= {"num_envs": 1, "val_episodes": 1, "test_episodes": 1, "max_eval_episode_steps": 3}
    flags = [f"--set=data.{key}={value}" for key, value in tiny.items()]
    flags += ["--set=data.atari.max_game_frames=100"]  # So that a training game ends.
    main(["study", name, "--out=out", "--seeds=1", *flags, "--set=trainer.val_check_interval=1"])
    assert {row["status"] for row in rows()} == {"finished"}
    assert all(row["value"] for row in rows())


@pytest.mark.slow
def test_trials_are_pooled_across_an_axis(capsys):
    settings = {"data.total_env_steps": 812, "data.val_episodes": 1, "data.test_episodes": 1}
    given = {"settings": settings | {"trainer.val_check_interval": 1.0}, "seeds": 1}
    assert "across" in refusal(capsys, **given, across="game")
    given |= {"across": "model.gamma", "variants": {"one": {"data.n_step": 1}, "three": {}}}
    study("--jobs=1", "--shard=0/4", **given)
    assert "A pool is empty because 0.9 has no value" in capsys.readouterr().out
    study("--jobs=1", **given)
    for pooled in rows("out/across.csv")[-2:]:
        own = [row for row in rows() if row["variant"] == pooled["variant"]]
        scores = [float(row["value"]) for row in own if row["measure"] == "score"]
        assert (pooled["trials"], float(pooled["iqm"])) == ("2", sum(scores) / 2)
    assert "Across model.gamma" in capsys.readouterr().out
