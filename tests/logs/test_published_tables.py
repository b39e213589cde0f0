"""Tables as they are published: each column gets its true role, and no value is lost on the way."""

import datetime as dt
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch

from lightning_rl import DQN, OfflineDataModule
from lightning_rl.cli import main
from lightning_rl.errors import ConfigurationError
from lightning_rl.export import export
from lightning_rl.offline.commands import predict_table
from tests.logs.test_tables import CLEAN, STEPS, load, steps, with_column


def walks(episodes=20, length=4):
    """Episodes that merely stop. `x` is never the same twice, and `later` is its next value."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(episodes, length + 1)).round(3)
    return pl.DataFrame(
        {
            "episode": np.arange(episodes).repeat(length),
            "step": np.tile(np.arange(length), episodes),
            "x": x[:, :-1].ravel(),
            "later": x[:, 1:].ravel(),
            "action": rng.integers(3, size=episodes * length),
            "reward": rng.normal(size=episodes * length).round(3),
        }
    )


PLAIN = walks().drop("later")
IS_LAST = pl.col("step") == 3


def read(frame, **table):
    frame.write_csv("log.csv")
    return OfflineDataModule("log.csv", table=table)


def features(data):
    return list(data.spaces.table.columns)


def untrained(data):
    model = DQN(data.observation_shape, data.num_actions)
    model.set_spaces(data.spaces.description)
    return model.eval()


# Roles


@pytest.mark.parametrize(
    "names",
    [("state", "new_state"), ("s", "s_prime"), ("current_state", "next_state"), ("u", "v")],
)
def test_the_next_state_is_found_from_its_values(names):
    data = read(walks().rename(dict(zip(("x", "later"), names, strict=True))))
    assert features(data) == [names[0]]
    assert [after for *_, (after,) in steps(data)] == pytest.approx(walks()["later"].to_list())


def test_a_lagged_column_is_asked_about_and_a_lagged_action_is_a_feature():
    lagged = walks().rename({"x": "prev_price", "later": "price"})
    with pytest.raises(ConfigurationError, match=r"'price' holds what 'prev_price'.*features"):
        read(lagged)
    assert features(read(lagged, features=["prev_price", "price"])) == ["prev_price", "price"]
    earlier = pl.col("action").shift(1, fill_value=0).over("episode")
    assert features(read(PLAIN.with_columns(prev_action=earlier))) == ["x", "prev_action"]


def test_the_successor_of_an_ignored_column_is_no_feature():
    assert features(read(walks().with_columns(y=pl.col("x") ** 2), ignore="x")) == ["y"]


@pytest.mark.parametrize(
    "telling",
    [
        pl.col("action").replace_strict({0: "wait", 1: "call", 2: "mail"}),
        pl.col("action") > 0,
        pl.col("action") * 2 + pl.col("step") % 2,
    ],
    ids=["its name", "a part of it", "a finer code"],
)
def test_a_column_that_gives_away_the_action_is_refused_until_it_is_listed(telling):
    frame = PLAIN.with_columns(note=telling)
    with pytest.raises(ConfigurationError, match=r"'note' gives away the action.*table.ignore"):
        read(frame)
    assert features(read(frame, ignore="note")) == ["x"]
    assert features(read(frame, features=["x", "note"])) == ["x", "note"]


def crashes():
    """Every other episode crashes after two steps, and the others reach the limit of four."""
    is_short = pl.col("episode") % 2 == 0
    frame = PLAIN.filter(~is_short | (pl.col("step") < 2))
    return frame, is_short & (pl.col("step") == 1), IS_LAST


def test_end_columns_are_checked_against_each_other():
    frame, crash, limit = crashes()
    with pytest.raises(ConfigurationError, match=r"'terminal' and 'done'.*disagree"):
        read(swapped := frame.with_columns(done=crash, terminal=limit))
    with pytest.raises(ConfigurationError, match="disagree"):
        read(frame.with_columns(done=crash | limit, terminal=limit))
    for data in (
        read(swapped, terminated="done", truncated="terminal"),
        read(frame.with_columns(done=crash | limit, terminal=crash)),
        read(frame.with_columns(limit.alias("TimeLimit.truncated"), done=crash | limit)),
    ):
        assert (data.log.is_cut.tolist(), features(data)) == ([False, True] * 10, ["x"])
    with pytest.raises(ConfigurationError, match=r"'timed_out' is true only.*table.truncated"):
        read(frame.with_columns(done=crash | limit, timed_out=limit))


@pytest.mark.parametrize("name", ["__index_level_0__", "level_0", "Unnamed: 0.1"])
def test_a_row_number_is_left_out(name):
    assert steps(load(with_column(name, [5, 3, 9, 5, 3, 9]))) == STEPS


def test_a_list_of_legal_actions_is_a_mask_and_a_mistyped_one_is_refused():
    masks = (np.arange(3) != (PLAIN["action"].to_numpy()[:, None] + 1) % 3).tolist()
    data = OfflineDataModule(PLAIN.with_columns(action_mask=pl.Series(masks)))
    assert features(data) == ["x"]
    assert data.log.action_masks.tolist() == [m for row, m in enumerate(masks) if row % 4 < 3]
    assert untrained(data).act({"x": 0, "action_mask": [0, 0, 1]}) == 2
    with pytest.raises(ConfigurationError, match=r"'legal_coool'.*none of the actions cool, wait"):
        load(with_column("legal_coool", [1] * 6))


def test_dates_order_the_rows_or_are_asked_about():
    day = pl.date(2024, 1, 1) + pl.duration(days=pl.col("step"))
    frame = PLAIN.with_columns(seen_on=day).drop("step")
    assert steps(read(frame.reverse())) == steps(read(PLAIN))
    with pytest.raises(ConfigurationError, match=r"'seen_on' are not in the order.*table.step"):
        read(frame.sample(fraction=1, shuffle=True, seed=0))


def test_no_step_is_made_across_a_gap():
    whole = steps(read(frame := walks(2, 6).drop("later")))
    assert steps(read(frame.filter(pl.int_range(12) != 2))) == whole[:1] + whole[3:]


@pytest.mark.parametrize(("dropped", "name"), [([], "step"), (["step"], "steps_taken")])
def test_before_a_deadline_the_step_is_a_feature(dropped, name):
    data = read(PLAIN.with_columns(terminated=IS_LAST).drop(dropped))
    assert features(data) == ["x", name]
    assert [before[1] for before, *_ in steps(data)] == [0, 1, 2, 3] * 20
    assert data.estimate(untrained(data), updates=2).high < np.inf


def test_a_few_whole_numbers_are_amounts_and_codes():
    frame = PLAIN.with_columns(square=pl.Series(np.random.default_rng(1).choice([3, 7, 9], 80)))
    model = untrained(read(frame))
    assert model.encode({"x": 0.5, "square": 7}).tolist() == [[0.5, 7, 0, 1, 0]]
    assert model.encode({"x": 0.5, "square": 8}).tolist() == [[0.5, 8, 0, 0, 0]]
    assert read(frame, categories=[]).observation_shape == (2,)


# Values


VECTORS = np.arange(160.0).reshape(80, 2) / 8 % 3.7


@pytest.mark.parametrize(
    "cells",
    [
        pl.Series(VECTORS),
        pl.Series(VECTORS.tolist()),
        pl.Series(VECTORS[:, None].tolist()),
        pl.Series([{"near": a, "far": b} for a, b in VECTORS]),
        pl.Series([json.dumps(each) for each in VECTORS.tolist()]),
        pl.Series([str(each) for each in VECTORS]),
    ],
    ids=["array", "list", "list of lists", "struct", "JSON", "as NumPy prints it"],
)
def test_a_vector_is_a_vector_however_it_was_saved(cells):
    PLAIN.with_columns(x=cells).write_parquet("log.parquet")
    data = OfflineDataModule("log.parquet", table={"stops_terminate": True, "features": "x"})
    np.testing.assert_allclose([before for before, *_ in steps(data)], VECTORS, atol=1e-6)
    predict_table(untrained(data), "log.parquet", "out.parquet")
    assert pl.read_parquet("out.parquet")["x"].equals(cells)
    predict_table(untrained(data), "log.parquet", "out.csv")
    assert len(pl.read_csv("out.csv")["x"].drop_nulls()) == 80


def test_a_null_among_lists_is_a_blank():
    data = OfflineDataModule(PLAIN.with_columns(x=pl.Series([None, *VECTORS[1:].tolist()])))
    assert np.isnan(steps(data)[0][0]).tolist() == [True, True]


def test_episode_names_that_are_near_twins_are_refused():
    with pytest.raises(ConfigurationError, match="row 2, column 'episode': 'a1' is written 'A1'"):
        load(CLEAN.replace("\n1,", "\na1,").replace("\n2,", "\nA1,"))


def test_local_times_across_the_clock_change_are_refused():
    def table(zones):
        times = zip(["01:40", "02:20", "02:50", "02:10", "02:40"], zones, strict=True)
        rows = [f"1,2024-10-27 {time}{zone},{n},a,0" for n, (time, zone) in enumerate(times)]
        return "\n".join(["episode,timestamp,x,action,reward", *rows])

    with pytest.raises(ConfigurationError, match="row 5, column 'timestamp': the clocks"):
        load(table([""] * 5))
    data = load(table(["+02:00"] * 3 + ["+01:00"] * 2))
    assert [before for (before,), *_ in steps(data)] == [0, 1, 2, 3]


def test_a_market_is_no_month_and_a_stray_percentage_is_refused():
    data = load(CLEAN.replace("Köln", "Market 1").replace("Ålesund", "Market 2"))
    assert data.spaces.table.columns["site"].labels == ["Market 1", "Market 2"]
    with pytest.raises(ConfigurationError, match="row 6, column 'heat': percentages stand among"):
        load(CLEAN.replace("17.5", "5%"))


def test_an_export_carries_its_labels_and_takes_blanks_and_codes():
    rng, ids = np.random.default_rng(0), list(range(100, 117))
    columns = {"x": [None, *rng.integers(3, size=99).tolist()], "site": ["a", "b"] * 50}
    columns |= {"action": rng.permutation(ids * 6)[:100], "reward": rng.normal(size=100)}
    model = untrained(OfflineDataModule(pl.DataFrame(columns)))
    export(model, "policy.pt2"), export(model, "policy.onnx")
    session, notes = onnxruntime.InferenceSession("policy.onnx"), {"labels": ""}
    torch.export.load("policy.pt2", extra_files=notes)
    assert notes == {"labels": session.get_modelmeta().custom_metadata_map["labels"]}
    assert json.loads(notes["labels"]) == {"actions": ids, "columns": {"site": ["a", "b"]}}
    given = {"observation.x": np.float32([np.nan, 2]), "observation.site": np.array([0, 1])}
    rows = [{"x": None, "site": "a"}, {"x": 2, "site": "b"}]
    expected = model(torch.tensor(np.vstack([model.encode(row) for row in rows]))).detach()
    np.testing.assert_allclose(session.run(["q_values"], given)[0], expected, atol=1e-5)


# Ordinary logs


def test_without_episodes_each_row_is_a_decision_unless_there_is_a_sign_of_them():
    data = read(PLAIN.drop("episode", "step"))
    assert (len(data.log), data.log.episodes, data.log.is_cut.any()) == (80, 80, False)
    assert "each row is a one-off decision" in data.log.summary("")
    with pytest.raises(ConfigurationError, match=r"'patient_id' recur.*table.episode"):
        read(patients := PLAIN.rename({"episode": "patient_id"}))
    assert read(patients, episode="").log.episodes == 80
    assert steps(read(PLAIN.drop("episode").with_columns(timeout=IS_LAST))) == steps(read(PLAIN))


@pytest.mark.parametrize("blank", ["", "NA"])
def test_a_blank_is_a_fact_of_its_own(blank):
    data = load(CLEAN.replace("17.5", blank).replace("18,Ålesund", f"18,{blank}"))
    model = untrained(data)
    assert data.spaces.table.columns["site"].labels == ["Köln", "Ålesund", "(missing)"]
    # The median of the others stands in, beside a flag.
    assert model.encode({"heat": None, "site": None}).tolist() == [[19, 1, 0, 0, 1]]
    stored = data.log.transitions(np.arange(3, 5)).observation
    assert stored.tolist() == [[18, 0, 0, 0, 1], [19, 1, 1, 0, 0]]


def test_predict_decides_for_every_row_and_marks_those_unlike_the_training():
    Path("new.csv").write_text("heat,site\n20,Köln\n,Köln\n20,Oslo\n90,\n", encoding="utf-8")
    predict_table(untrained(load(CLEAN)), "new.csv", "out.csv")
    decided = pl.read_csv("out.csv")
    assert decided["unlike_training"].to_list() == [None, "heat", "site", "heat site"]
    assert decided["best_action"].is_in(["cool", "wait"]).all()


def test_all_bad_columns_are_listed_at_once():
    text = with_column("dose", [1, 2, "lots", 4, 5, 6], CLEAN.replace("17.5", "hot"))
    with pytest.raises(ConfigurationError, match=r"'heat': 'hot'.*\n.*'dose': 'lots'"):
        load(text)


def test_a_workbook_and_data_frames_give_the_same_steps():
    frame = pl.read_csv(CLEAN.encode())
    frame.write_excel("log.xlsx")
    indexed = pd.DataFrame(frame.to_dict(as_series=False)).set_index("episode")
    for source in ("log.xlsx", frame, indexed):
        assert steps(OfflineDataModule(source)) == STEPS
    Path("log.xlsx").write_text("no workbook")
    with pytest.raises(ConfigurationError, match="cannot be read as a table"):
        OfflineDataModule("log.xlsx")


@pytest.mark.parametrize("name", ["bare.csv", "spaces.txt", "log.csv.gz", "log.xlsx", "parts"])
def test_every_command_reads_every_format(name):
    frame, flags = PLAIN, []
    if name == "bare.csv":
        frame.write_csv(name, include_header=False)
        flags = [f"--data.table.{role}" for role in ("episode=1", "action=4", "reward=5")]
        flags.append("--data.table.ignore=[2]")
    elif name == "parts":
        Path(name).mkdir(), frame.write_parquet("parts/0.parquet")
    elif name == "log.xlsx":
        frame.write_excel(name)
    else:
        compression = "gzip" if name.endswith("gz") else "uncompressed"
        frame.write_csv(name, separator=" " if "txt" in name else ",", compression=compression)
    brief = ["--data.total_updates=2", "--data.held_out=0", "--run_folder=run"]
    main(["fit", f"--data.source={name}", *flags, *brief])
    main(["estimate", "--ckpt_path=run/last.ckpt", f"--source={name}", "--updates=2"])
    main(["predict", "--ckpt_path=run/last.ckpt", f"--source={name}", "--output=out.parquet"])
    assert len(pl.read_parquet("out.parquet")["best_action"]) == 80


def test_odd_flags_durations_binary_names_and_long_cells_are_read():
    assert steps(load(CLEAN.replace(",0\n", ",0e0\n").replace(",1\n", ",1.000e+00\n"))) == STEPS
    assert steps(load(with_column("note", ["x" * 300_000] * 6), ignore="note")) == STEPS
    frame = pl.read_csv(CLEAN.encode()).with_columns(
        episode=pl.Series([b"\xff\x01"] * 3 + [b"\xff\x02"] * 3),
        heat=pl.Series([dt.timedelta(seconds=s) for s in (20.5, 21.25, 19, 18, 17.5, 16)]),
    )
    frame.write_parquet("log.parquet")
    assert steps(OfflineDataModule("log.parquet")) == STEPS


def test_a_flag_may_name_a_column_that_has_no_name(capsys):
    Path("log.csv").write_text(CLEAN.removeprefix("episode"), encoding="utf-8")
    brief = ["--data.total_updates=1", "--data.held_out=0"]
    main(["fit", "--data.source=log.csv", "--data.table.episode", "Unnamed: 0", *brief])
    assert "episode is 'Unnamed: 0'" in capsys.readouterr().out
