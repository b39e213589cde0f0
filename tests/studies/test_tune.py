"""`tune`, in real processes."""

import signal
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest
from PIL import Image

from lightning_rl import DQN
from lightning_rl.cli import main
from lightning_rl.tuning.outcome import Finalist, winner
from tests.helpers import ROOT
from tests.jobs import Job

SMALL = ["--data.env=tests.test_verdict.Pays", "--data.total_env_steps=80", "--out=out"]
SMALL += ["--data.updates_per_collect=1", "--seeds=2", "--finalists=1"]


def space(text):
    Path("space.yaml").write_text(text)
    return "--space=space.yaml"


def test_it_finds_what_matters_survives_a_failed_trial_and_writes_a_config(capsys):
    choices = "data.env_kwargs.wage: [3, oops]\nmodel.gamma: {low: 0.1, high: 0.9}"
    main(["tune", *SMALL, "--trials=4", space(choices)])
    said = capsys.readouterr().out
    assert "failed (TypeError" in said
    assert "the given settings\n    5 in each of 2 runs" in said
    assert "15 in each of 2 runs\nTrial" in said
    assert Image.open("out/settings.png").format == "PNG"
    main(["fit", "--config=out/best.yaml", "--run_folder=run"])
    assert "best.ckpt scores 15" in capsys.readouterr().out
    assert 0.1 <= DQN.load_from_checkpoint("run/best.ckpt").gamma <= 0.9
    with pytest.raises(SystemExit):
        main(["tune", *SMALL, "--trials=4", space("model.gamma: [0.5]")])
    assert "another space" in capsys.readouterr().err


def test_a_flag_is_not_searched_however_it_is_spelt(monkeypatch):
    monkeypatch.setattr("lightning_rl.cli.tune.Search", lambda *given: sys.exit(" ".join(given[2])))
    with pytest.raises(SystemExit, match=r"^model\.optimizer\.lr data\.n_step epsilon\.end"):
        main(["tune", *SMALL, "--model.init_args.gamma=0.9"])


@pytest.mark.slow
def test_where_no_setting_matters_it_reports_no_gain(capsys):
    main(["tune", *SMALL[:-2], "--data.env_kwargs.noise=1", "--trials=8"])
    assert "show no gain over the given settings" in capsys.readouterr().out
    assert "gamma: auto" in Path("out/best.yaml").read_text()


def test_chance_alone_seldom_makes_a_winner():
    draws = np.random.default_rng(0).normal(size=(200, 3, 5))
    finals = [
        [Finalist(number, {}, scores) for number, scores in enumerate(each)] for each in draws
    ]
    assert sum(winner(given, others).number > 0 for given, *others in finals) <= 14
    assert winner(finals[0][0], [Finalist(7, {}, draws[0, 1] + 5)]).number == 7


def tune(*flags):
    main(["tune", *SMALL, "--trials=6", "--jobs=1", "--storage=sqlite:///db", *flags])


@pytest.mark.slow
def test_a_killed_search_goes_on_and_two_processes_share_it():
    flags = [space("model.gamma: {low: 0.1, high: 0.9}")]
    job = Job(1, *flags, work=tune, variables={"PYTHONPATH": ROOT}).wait_for(
        "out/trials/2/trial.json"
    )
    job.ranks[0].kill()
    assert job.finish()[0] == [-signal.SIGKILL]
    before = optuna.load_study(study_name="tune", storage="sqlite:///db").trials
    logs = [Path(f"out/trials/{number}/log.txt").read_bytes() for number in (0, 1)]
    jobs = [Job(1, *flags, f"--out={out}", work=tune) for out in ("out", "elsewhere")]
    assert "no gain" in "".join(job.output() for job in jobs)
    after = optuna.load_study(study_name="tune", storage="sqlite:///db").trials
    assert [trial.value for trial in after] == [5] * 6
    assert (after[:2], after[2].params) == (before[:2], before[2].params)
    assert logs == [Path(f"out/trials/{number}/log.txt").read_bytes() for number in (0, 1)]
    assert sorted(path.name for path in Path().glob("*/trials/*")) == [*"012345"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("model.gama: [0.5]", "Did you mean 'gamma'"), ("model.gamma: 0.5", "a list of values")],
)
def test_a_mistake_in_the_space_is_found_before_any_trial(text, message, capsys):
    with pytest.raises(SystemExit):
        main(["tune", *SMALL, space(text)])
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
