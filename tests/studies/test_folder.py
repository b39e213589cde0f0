"""A study's folder: who owns it, what it may run, and what a failed write leaves."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch

from examples.maintenance import MAINTENANCE
from lightning_rl._utils import files
from lightning_rl._utils.config_files import find_config, read_config
from lightning_rl.cli import main
from tests.helpers import ROOT

STUDY = """
config: base.yaml
settings:
  data.env_kwargs.road.code: "010"
  data.env_kwargs.road.lanes: [[1, "1e3"], [null, "off"]]
grid: {data.env_kwargs.road.width: [2]}
seeds: 1
measure: {score: test/return}
"""
BASE = f"""
model: {{class_path: lightning_rl.DQN}}
target_update: {{every_n_updates: 5}}
trainer: {{val_check_interval: 1.0, accelerator: cpu}}
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: {__name__}.noting_env
    env_kwargs: {{road: {{width: 3, limit: 50}}}}
    total_env_steps: 16
    batch_size: 2
    val_episodes: 1
    test_episodes: 1
"""
ON_RELEASED = ["study", "study.yaml", "--out=study"]


def noting_env(road):
    print("The road is", json.dumps(road))
    with contextlib.suppress(ImportError):  # As many libraries do.
        import optional_extra  # noqa: F401
    return gym.make("CartPole-v1")


@pytest.fixture
def released():
    for name in ("study.yaml", "base.yaml"):
        shutil.copy(ROOT / "tests/formats/1" / name, ".")
    shutil.copytree(ROOT / "tests/formats/1/study", "study")


def refusal(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    return capsys.readouterr().err


@pytest.mark.slow
def test_a_trial_goes_on_under_the_studys_own_settings(tmp_path, monkeypatch):
    Path("study.yaml").write_text(STUDY)
    Path("base.yaml").write_text(BASE)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    command = ["study", "~/study.yaml", f"--out=file://{tmp_path}/out"]
    main(command)
    trial = tmp_path / "out/trials/width=2/seed=0"
    first = Path("out/results.csv").read_text()

    record = json.loads((trial / "trial.json").read_text())
    (trial / "trial.json").write_text(json.dumps({"format_version": 2, "recipe": record["recipe"]}))
    config = trial / "base-0/config.yaml"
    config.write_text(BASE.replace(f"{__name__}.noting_env", "optional_extra.make"))
    Path("out/optional_extra.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (trial / "log.txt").unlink()
    (trial / "log.txt").symlink_to(tmp_path / "base.yaml")
    monkeypatch.chdir("out")
    main(command)
    assert not (tmp_path / "ran").exists()
    assert (tmp_path / "base.yaml").read_text() == BASE
    assert Path("results.csv").read_text() == first
    road = {"width": 2, "limit": 50, "code": "010", "lanes": [[1, "1e3"], [None, "off"]]}
    lines = (trial / "log.txt").read_text().splitlines()
    assert {line for line in lines if "The road" in line} == {f"The road is {json.dumps(road)}"}


@pytest.mark.usefixtures("released")
def test_only_shards_of_one_split_share_a_folder(capsys):
    lock = files.claim(Path("study"))
    for shard in ("0/1", "0/2"):
        assert "Another process" in refusal(capsys, [*ON_RELEASED, f"--shard={shard}"])
    lock.close()
    lock = files.claim(Path("study/.shards/1-of-2"))
    for shard in ("0/1", "1/2", "0/3"):
        assert "Another process" in refusal(capsys, [*ON_RELEASED, f"--shard={shard}"])
    main([*ON_RELEASED, "--shard=0/2"])
    lock.close()


@pytest.mark.usefixtures("released")
def test_a_full_disk_leaves_the_figure_whole(capsys):
    resource = pytest.importorskip("resource")
    Path("study/figure.png").write_bytes(b"The old figure")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000, limits[1]))
    try:
        error = refusal(capsys, ON_RELEASED)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Cannot write {os.path.abspath('study/figure.png')}" in error
    assert Path("study/figure.png").read_bytes() == b"The old figure"


@pytest.mark.usefixtures("released")
def test_a_record_that_holds_no_numbers_is_refused(capsys):
    path = Path("study/trials/width=2/seed=0/trial.json")
    record = json.loads(path.read_text()) | {"scalars": {"val/error": [[20, "=1+1"]]}}
    path.write_text(json.dumps(record))
    assert "is damaged" in refusal(capsys, ON_RELEASED)


@pytest.mark.usefixtures("released")
def test_no_trial_is_added_to_those_that_ran_under_other_defaults(capsys):
    assert "2 trial(s) were not run" in refusal(capsys, [*ON_RELEASED, "--seeds=2"])
    assert Path("study/results.csv").read_text().count(",finished,") == 2
    assert not list(Path("study").rglob("seed=1"))


def test_an_older_trial_is_still_one_of_a_shipped_config_that_gained_keys(capsys):
    then = read_config(find_config("td/ring"))
    del then["model"]["init_args"]["gamma"]
    folder, settings = Path("study/trials/base/seed=0"), {"data.total_env_steps": 20}
    folder.mkdir(parents=True)
    record = {"format_version": 1, "recipe": {"config": [then]} | settings}
    (folder / "trial.json").write_text(json.dumps(record | {"scalars": {"val/error": [[20, 7]]}}))
    file = {"config": "td/sphere", "settings": settings, "seeds": 2, "measure": {"e": "val/error"}}
    Path("study.yaml").write_text(json.dumps(file))
    assert "its base config differs" in refusal(capsys, ON_RELEASED)
    Path("study.yaml").write_text(json.dumps(file | {"config": "td/ring"}))
    main(ON_RELEASED)
    assert "0,finished,e,7.0\n1,finished,e," in Path("study/results.csv").read_text()


def test_more_seeds_on_a_changed_log_are_refused(capsys):
    MAINTENANCE.write("log.csv", episodes=20)
    settings = "{data.source: log.csv, data.total_updates: 2, data.held_out: 0}"
    study = f"config: offline/cql\nsettings: {settings}\nseeds: 1\nmeasure: {{loss: train/loss}}"
    Path("log.yaml").write_text(study)
    main(["study", "log.yaml", "--out=out"])
    MAINTENANCE.write("log.csv", episodes=20, seed=1)
    with pytest.raises(SystemExit, match="2"):
        main(["study", "log.yaml", "--out=out", "--seeds=2"])
    assert "the contents of log.csv differ" in capsys.readouterr().err
