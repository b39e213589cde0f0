"""A mistake that the user can mend gets one message and status 2, and loses nothing."""

import os
import resource
import shlex
import shutil
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

from lightning_rl import DQN
from lightning_rl.cli import main
from tests.helpers import assert_same

FIT = ["fit", "-c", "dqn/cartpole", "--data.total_env_steps=824", "--data.val_episodes=1"]
PREDICT = ["predict", "--ckpt_path=run/best.ckpt", "--observations=rows.npy"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    main([*FIT, f"--trainer.default_root_dir={root}"])
    return root / "cartpole-0"


@pytest.fixture
def run(trained, capsys):
    return shutil.copytree(trained, Path("run"))


@pytest.fixture
def message(capsys):
    def of(*arguments):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        said = capsys.readouterr().err
        assert said.count("error: ") == 1
        return said

    return of


@contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--seed_everything=-1", "seed_everything must be"),
        ("--trainer.accelerator=gpuu", "gpuu"),
        ("--trainer.strategy=dpp", "dpp"),
        ("--trainer.accumulate_grad_batches=0", "accumulate_grad_batches must be"),
        ("--trainer.check_val_every_n_epoch=0", "check_val_every_n_epoch must be"),
        ("--trainer.val_check_interval=0", "val_check_interval"),
        ("--trainer.val_check_interval=5000", "val_check_interval"),
        ("--trainer.max_time=soon", "soon"),
        ("--checkpoints.monitor=val/retrun", "Did you mean 'val/return'"),
        ("--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor=val/retrun", "val/retrun"),
        ("--data.env=FrozenLake-v1 --data.env_kwargs.map_name=9x9", "Fix data.env_kwargs"),
        ("--data.env_kwargs.gravity=3", "Fix data.env_kwargs"),
        ("--data.buffer_dir=a_file", "buffer_dir must be a folder"),
        ("--data.buffer_dir=memory://frames", "buffer_dir is the URL"),
        ("--trainer.default_root_dir=a_file/runs", "default_root_dir must be a folder"),
        ("--trainer.default_root_dir=memory://runs", "default_root_dir is the URL"),
    ],
)
def test_a_bad_setting(flags, named, message):
    Path("a_file").touch()
    assert named in message(*FIT, *shlex.split(flags))
    assert not list(Path().glob("memory*"))


def test_a_mistyped_checkpoint_is_named(message):
    assert "no file at lost.ckpt" in message("fit", "--ckpt_path=lost.ckpt", "--data.n_step=2")


def test_a_disk_that_is_full_from_the_start(message):
    with full_disk():
        said = message(*FIT)
    assert "File too large" in said
    assert not list(Path("runs").iterdir())


@pytest.mark.parametrize(
    "entry",
    [
        "state_dict",
        "global_step",
        "lr_schedulers",
        "optimizer_states.0.param_groups",
        "loops.fit_loop",
        "loops.fit_loop.epoch_loop~automatic_optimization~optim_progress",
        "lightning_rl.format_version",
        "lightning_rl.spaces",
        "lightning_rl.side_files.ranks",
        "OnlineDataModule",
        "OnlineDataModule.env_steps",
        "OnlineDataModule.pace",
    ],
)
@pytest.mark.parametrize("fault", ["missing", "mistyped"])
@pytest.mark.slow
def test_a_damaged_checkpoint(entry, fault, run, message):
    checkpoint = torch.load(run / "last.ckpt")
    *parents, key = (
        int(key) if key.isdigit() else key.replace("~", ".") for key in entry.split(".")
    )
    holder = reduce(lambda part, key: part[key], parents, checkpoint)
    holder.pop(key) if fault == "missing" else holder.update({key: "text"})
    torch.save(checkpoint, run / "last.ckpt")
    before = (run / "last.ckpt").read_bytes()
    assert "damaged" in message("fit", "--ckpt_path=run/last.ckpt", "--data.total_env_steps=836")
    assert (run / "last.ckpt").read_bytes() == before


def test_predict_names_a_bad_row_in_any_kind_of_file(run, message):
    rows = np.zeros((300, 4))
    rows[280, 1] = np.nan
    np.save("rows.npy", rows)
    assert "Row 280 of rows.npy" in message(*PREDICT)
    np.savetxt("rows.csv", rows, delimiter=",")
    assert "rows.csv, row 281" in message(*PREDICT, "--observations=rows.csv")
    np.savetxt("rows.dat", rows, delimiter=",")
    assert "rows.dat, row 281" in message(*PREDICT, "--observations=rows.dat")


@pytest.mark.parametrize("kind", ["<f2", ">f8", "<i8", "fortran", "nested"])
def test_predict_reads_an_array_however_it_was_saved(kind, run):
    rows = np.arange(-6, 6).reshape(3, 4)
    special = {"fortran": np.asfortranarray(rows), "nested": rows[:, None]}
    np.save("rows.npy", special[kind] if kind in special else rows.astype(kind))
    main(PREDICT)
    expected = DQN.load_from_checkpoint(run / "best.ckpt")(torch.tensor(rows)).detach()
    assert np.load("predictions.npz")["q_values"] == pytest.approx(expected.numpy())


def test_predict_on_a_full_disk_keeps_the_old_file(run, message):
    np.save("rows.npy", np.zeros((3, 4)))
    Path("predictions.npz").write_text("old")
    with full_disk():
        message(*PREDICT, "--overwrite")
    assert Path("predictions.npz").read_text() == "old"


@pytest.mark.parametrize(
    ("command", "name", "has_default"),
    [
        ("predict --observations=rows.npy", "predictions.npz", True),
        ("predict --observations=rows.csv", "predictions.csv", True),
        ("play --episodes=1 --max_clip_steps=2", "play.gif", True),
        ("record --episodes=1", "log.csv", False),
        ("export", "policy.pt2", False),
    ],
)
def test_no_command_replaces_a_file_unasked(command, name, has_default, run, message):
    np.save("rows.npy", np.zeros((3, 4)))
    main(["record", "--ckpt_path=run/best.ckpt", "--episodes=1", "--output=rows.csv"])
    command, mine = [*command.split(), "--ckpt_path=run/best.ckpt"], Path(name)
    mine.write_bytes(b"mine")
    assert f"{name} exists already" in message(*command, f"--output={name}")
    if has_default:
        main(command)
        assert mine.with_stem(f"{mine.stem}-1").stat().st_size > 4
    assert mine.read_bytes() == b"mine"
    main([*command, "--overwrite", f"--output={name}"])
    assert mine.stat().st_size > 4


def test_a_tilde_is_the_home_folder(run, monkeypatch, capsys):
    monkeypatch.setenv("HOME", os.getcwd())
    main(["test", "--ckpt_path=~/run/best.ckpt", "--trainer.default_root_dir=~/tests"])
    main(["fit", "--ckpt_path=~/run/last.ckpt", "--data.total_env_steps=836"])
    assert torch.load(run / "last.ckpt")["global_step"] == 6
    assert sorted(os.listdir()) == ["run", "tests"]


def test_a_run_resumes_and_plays_from_a_url(run, tmp_path, capsys):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put("run/", url, recursive=True)
    main(["play", f"--ckpt_path={url}/best.ckpt", "--max_clip_steps=1"])
    main(
        [
            "test",
            "-c",
            "run/config.yaml",
            f"--ckpt_path={url}/best.ckpt",
            "--trainer.default_root_dir=tests",
        ]
    )
    longer = ["--data.total_env_steps=836", "--trainer.default_root_dir=runs"]
    main(["fit", "-c", "run/config.yaml", f"--ckpt_path={url}/last.ckpt", *longer])
    main(["fit", "--ckpt_path=run/last.ckpt", *longer])
    (fetched,) = Path("runs").glob("*/last.ckpt")
    assert_same(*(torch.load(path)["state_dict"] for path in (fetched, run / "last.ckpt")))
