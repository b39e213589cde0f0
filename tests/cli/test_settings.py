"""A setting reaches its class as it was written, and again from the run's saved config."""

import copy
from pathlib import Path

import gymnasium as gym
import pytest

from lightning_rl import DQN
from lightning_rl._utils.config_files import dump, load_yaml, read_config, read_value
from lightning_rl.cli import main

CONFIG = """
model: {class_path: lightning_rl.DQN}
target_update: {every_n_updates: 5}
trainer: {limit_val_batches: 0, enable_progress_bar: false}
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: tests.cli.test_settings.noting_env
    total_env_steps: 16
    batch_size: 2
"""
TEXTS = [
    "010",
    "09",
    "1.10",
    "off",
    "1e5",
    "null",
    "#f00",
    "[1]",
    "a: b",
    "",
    "a Infinity, b",
    "c\t",
]
SEEN = {}


def noting_env(**kwargs):
    SEEN["env"] = copy.deepcopy(kwargs)
    return gym.make("CartPole-v1")


class Noting(gym.Wrapper):
    def __init__(self, env, **kwargs):
        super().__init__(env)
        SEEN["wrapper"] = copy.deepcopy(kwargs)


def seen_twice(*flags, **data):
    """What the env and the wrapper got, which the saved config must give again."""
    lines = "".join(f"    {key}: {text}\n" for key, text in data.items())
    Path("a.yaml").write_text(CONFIG + lines)
    SEEN.clear()
    main(["fit", "--config=a.yaml", *flags])
    first = dict(SEEN)
    SEEN.clear()
    main(["fit", "--config=runs/a-0/config.yaml"])
    assert repr(SEEN) == repr(first)
    return first


def printed(capsys, *flags):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *flags, "--print_config"])
    return load_yaml(capsys.readouterr().out)


def test_a_flag_changes_one_leaf_of_a_dict_at_any_depth():
    seen = seen_twice(
        "--data.env_kwargs.road.width=2",
        *("--data.init_args.env_kwargs.road.lane.left.length", "1e3"),
        "--data.env_kwargs.road.lane.sign={text: null, far: .inf, code: '010'}",
        "--data.env_kwargs.tolls.2=7",
        "--data.env_kwargs.driver=null",
        "--data.env_kwargs.plate='010'",
        "--data.env_kwargs.colour=#f00",
        "--data.env_kwargs.country=no",
        "--data.wrappers.init_args.size.x=4",
        env_kwargs="{road: {width: 3, limit: 50, lane: {left: {open: true}}}, tolls: {1: 5}}",
        wrappers=f"[{{class_path: {__name__}.Noting, init_args: {{size: {{x: 1, y: 2}}}}}}]",
    )
    sign = {"text": None, "far": float("inf"), "code": "010"}
    lane = {"left": {"open": True, "length": 1000}, "sign": sign}
    env = {"road": {"width": 2, "limit": 50, "lane": lane}, "tolls": {1: 5, 2: 7}}
    assert repr(seen["env"]) == repr(
        env | {"driver": None, "plate": "010", "colour": "#f00", "country": "no"}
    )
    assert seen["wrapper"] == {"size": {"x": 4, "y": 2}}


def test_a_value_keeps_its_type():
    texts = {f"text{place}": text for place, text in enumerate(TEXTS)}
    written = ", ".join(f'{key}: "{text}"' for key, text in texts.items())
    written += ", tolls: {1: 5}, gap: .nan, day: 2024-01-02T03:04:05, big: !!float 1e17, on: 1"
    values = texts | {"tolls": {1: 5}, "gap": float("nan"), "day": "2024-01-02T03:04:05"}
    values |= {"big": 1e17, "on": 1}
    seen = seen_twice(
        env_kwargs=f"{{{written}, inner: {{{written}}}}}",
        wrappers=f"[{{class_path: {__name__}.Noting, init_args: {{{written}}}}}]",
    )
    assert repr(seen["env"]) == repr(values | {"inner": values})
    assert repr(seen["wrapper"]) == repr(values)
    assert {type(seen[part][key]) for part in seen for key in texts} == {str}
    DQN.load_from_checkpoint("runs/a-0/last.ckpt")


@pytest.mark.parametrize("value", [*TEXTS, "no", None, 1e-5, 1e17, 7, [1, None], {"a": {"b": "1"}}])
def test_a_value_comes_back_from_the_text_of_a_flag(value):
    assert repr(read_value(dump(value, inline=True))) == repr(value)


def test_tabs_and_no_break_spaces_are_blanks_outside_quotes():
    text = "a:\t1\t# one\n\t\n\t# two\nb:\xa0\n\xa0\xa0c:\xa0[1,\t'x\t\xa0']\t\nd: e\t"
    Path("a.yaml").write_bytes(text.replace("\n", "\r\n").encode("cp1252"))
    assert read_config(Path("a.yaml")) == {"a": 1, "b": {"c": [1, "x\t\xa0"]}, "d": "e"}


def test_1e3_is_a_count_only_where_a_count_is_wanted(capsys):
    flags = ["--config=dqn/cartpole", "--trainer.default_root_dir", "1e3", "--data.buffer_dir=2e3"]
    flags += ["--trainer.max_steps", "1e3", "--data.n_step=1e1", "--epsilon.env_steps=1e3"]
    flags += ["--model.network.hidden_sizes+=1e1"]
    settings = printed(capsys, *flags, "--trainer.val_check_interval=0.5")
    trainer, data = settings["trainer"], settings["data"]["init_args"]
    assert trainer["val_check_interval"] == 0.5
    assert (trainer["default_root_dir"], data["buffer_dir"]) == ("1e3", "2e3")
    assert (trainer["max_steps"], data["n_step"]) == (1000, 10)
    model = settings["model"]["init_args"]
    assert model["network"]["init_args"]["hidden_sizes"] == [128, 128, 10]


def test_a_typed_setting_still_reads_a_value_in_quotes(capsys):
    Path("a.yaml").write_text('trainer: {devices: "[0]", max_steps: "5"}\nthreads: "null"')
    settings = printed(capsys, "--config=a.yaml")
    assert (settings["trainer"]["devices"], settings["trainer"]["max_steps"]) == ([0], 5)


def test_no_file_poses_as_a_shipped_config(capsys, tmp_path):
    Path("dqn").mkdir()
    for name in ("dqn/cartpole", "dqn/cartpole.yaml"):
        Path(name).write_text("threads: 7")
    assert printed(capsys, "--config=dqn/cartpole")["threads"] == 1
    for name in ("./dqn/cartpole", "dqn/cartpole.yaml", f"file://{tmp_path}/dqn/cartpole"):
        assert printed(capsys, f"--config={name}")["threads"] == 7


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf"])
def test_an_empty_config_is_read_in_silence(content, capsys, caplog):
    Path("a.yaml").write_bytes(content)
    assert printed(capsys, "--config=a.yaml")["threads"] is None
    assert not caplog.records


@pytest.mark.parametrize(
    ("text", "flag", "message"),
    [
        ("", "--config=memory://a.yaml", "must be on this machine's file system"),
        ("    env_kwargs: {a: [1]}", "--data.env_kwargs.a.0=2", "Give the whole list"),
        ("    env_kwargs: {a: {1.1: 1, 1.10: 2}}", "--threads=1", "the key 1.1 is given twice"),
        ("    env_kwargs: &a {a: *a}", "--threads=1", "Circular reference"),
        ("\tn_step: 2", "--threads=1", "cannot start any token at line 11"),
        ("5: 1", "--threads=1", "Key must be a string, got: 5"),
    ],
)
def test_what_cannot_be_kept_is_refused(text, flag, message, capsys):
    Path("a.yaml").write_text(CONFIG + text)
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "--config=a.yaml", flag])
    assert message in capsys.readouterr().err
