import gzip
import random
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from lightning_rl import OfflineDataModule
from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables.writing import write_table

CLEAN = """episode,step,heat,site,action,reward,terminated
1,0,20.5,Köln,wait,-1.5,0
1,1,21.25,Köln,cool,2,0
1,2,19,Ålesund,wait,1000.5,1
2,0,18,Ålesund,cool,0.5,0
2,1,17.5,Köln,wait,3,0
2,2,16,Köln,wait,4,0
"""
HEADER, *ROWS = CLEAN.splitlines()
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def load(text, encoding="utf-8", **table):
    Path("log.csv").write_bytes(text.encode(encoding))
    return OfflineDataModule("log.csv", table=table)


def steps(data):
    """Each as (observation, action, reward, next observation or None), in the table's terms."""
    log, terms = data.log, data.spaces.table
    batch = log.transitions(np.arange(len(log)))
    before, after = (
        zip(*(v.tolist() for v in terms.values(each.numpy()).values()), strict=True)
        for each in (batch.observation, batch.next_observation)
    )
    actions = [terms.actions.labels[index] for index in batch.action]
    after = [None if ends else each for each, ends in zip(after, batch.terminated, strict=True)]
    return list(zip(before, actions, batch.reward.tolist(), after, strict=True))


STEPS = [
    ((20.5, "Köln"), "wait", -1.5, (21.25, "Köln")),
    ((21.25, "Köln"), "cool", 2, (19, "Ålesund")),
    ((19, "Ålesund"), "wait", 1000.5, None),
    ((18, "Ålesund"), "cool", 0.5, (17.5, "Köln")),
    ((17.5, "Köln"), "wait", 3, (16, "Köln")),
]


def with_column(name, cells, text=CLEAN):
    lines = zip(text.splitlines(), [name, *cells], strict=True)
    return "".join(f"{line},{cell}\n" for line, cell in lines)


SAVED = {
    "clean": (CLEAN,),
    "a byte-order mark": (CLEAN, "utf-8-sig"),
    "Excel's CSV": (CLEAN.replace("\n", "\r\n"), "cp1252"),
    "Excel's Unicode text": (CLEAN.replace(",", "\t"), "utf-16"),
    "semicolons and decimal commas": (EUROPEAN,),
    "thousands": (EUROPEAN.replace("1000,5", "1.000,5"),),
    "thousands, with tabs": (EUROPEAN.replace(";", "\t").replace("1000,5", "1.000,5"),),
    "quoted thousands": (CLEAN.replace("1000.5", '"1,000.5"'),),
    "a loss in brackets": (CLEAN.replace("-1.5", "(€1.50)"),),
    "an accent in two encodings": (CLEAN.replace("ö", "o\u0308", 1),),
    "blank rows": (CLEAN.replace("\n2,0", "\n\n,,,,,,\n2,0") + "\n\n",),
    "a title": ("Plant log, 2024\n\n" + CLEAN,),
    "words for flags": (CLEAN.replace(",0\n", ",no\n").replace(",1\n", ",TRUE\n"),),
    "shuffled": ("\n".join([HEADER, *random.Random(0).sample(ROWS, 6)]),),
    "capitals and units": ("\n".join([HEADER.upper().replace("REWARD", "Reward (EUR)"), *ROWS]),),
    "bars": (CLEAN.replace(",", "|"),),
    "spaces between the cells": (CLEAN.replace(",", " "),),
    "a title with the columns' words": ("Each episode step action and reward by date\n" + CLEAN,),
    "spaces": (CLEAN.replace(",", ", "),),
    "a date": (with_column("seen", [f"2024-01-0{n}" for n in range(1, 7)]),),
    "an identifier": (with_column("ticket_id", range(6)),),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_table_gives_the_same_steps_however_it_was_saved(saved):
    data = load(*saved)
    assert steps(data) == STEPS
    assert data.log.is_cut.tolist() == [False, True]


def test_parquet_gives_the_same_steps():
    pl.read_csv(CLEAN.encode()).write_parquet("log.parquet")
    assert steps(OfflineDataModule("log.parquet")) == STEPS


def test_a_folder_of_parquet_parts_is_read_in_their_order():
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    frame = pl.read_csv(CLEAN.encode()).drop("step")
    frame[:2].write_parquet("parts/part-2.parquet")
    frame[2:].write_parquet("parts/part-10.parquet")
    assert steps(OfflineDataModule("parts")) == STEPS


def test_a_compressed_table_is_read_and_written():
    write_table(pl.read_csv(CLEAN.encode()), path := Path("log.csv.gz"))
    assert gzip.decompress(path.read_bytes()).decode("utf-8-sig").startswith(HEADER)
    assert steps(OfflineDataModule(path)) == STEPS
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ConfigurationError, match="not a whole gzip file"):
        OfflineDataModule(path)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("labels", [["£", "¥"], ["°C ± ½", "µm²"], ["naïve", "€"]])
def test_odd_letters_do_not_sway_the_encoding(labels, encoding):
    text = "episode,x,action,reward\n1,1,{},0\n1,2,{},0\n".format(*labels)
    assert load(text, encoding).spaces.table.actions.labels == labels


def test_labels_that_a_float_would_merge_stay_apart_or_are_refused():
    ids = [1234567890123456789, 1234567890123456790]
    text = "episode,x,action,reward\n1,1,{},0\n1,2,{},0\n1,3,,\n"
    assert [step[1] for step in steps(load(text.format(*ids)))] == ids
    with pytest.raises(ConfigurationError, match=r"row 3, .*'1.10' is written '1.1' elsewhere"):
        load(text.format("1.1", "1.10"))


def test_a_quotation_mark_that_swallows_rows_is_refused():
    notes = ["ok", '"worn', "ok", "ok", 'pipe 12"', "ok"]
    with pytest.raises(ConfigurationError, match="row 3, column 'note': a quotation mark"):
        load(with_column("note", notes))
    notes = ["ok", '"worn, old,\nand loose"', "ok", "ok", "ok", "ok"]
    assert steps(load(with_column("note", notes), ignore="note")) == STEPS


def test_a_written_number_stays_one_and_a_formula_becomes_text():
    write_table(pl.DataFrame({"x": ["-3,000.00", "-5%", "-1+2", "=1"]}), Path("out.csv"), ";")
    assert Path("out.csv").read_text().split() == ["x", "-3,000.00", "-5%", "'-1+2", "'=1"]


def test_options_name_the_columns_and_dates_order_the_rows():
    rows = [re.sub(r"^(\d),(\d)", r"\1,1\2.01.2024", row) for row in reversed(ROWS)]
    text = "\n".join(["machine,day,heat,site,choice,profit,scrapped", *rows])
    names = {"episode": "machine", "action": "choice", "reward": "profit", "step": "day"}
    assert (
        steps(
            load(
                text.replace(",10.", ",09.").replace(",12.", ",13."), terminated="scrapped", **names
            )
        )
        == STEPS
    )


def test_columns_may_give_the_next_observation():
    text = "episode,x,next_x,action,reward\n1,1,2,a,0\n1,5,6,b,1\n2,3,4,a,2\n"
    assert steps(load(text)) == [((1,), "a", 0, (2,)), ((5,), "b", 1, (6,)), ((3,), "a", 2, (4,))]


def test_a_last_row_without_a_decision_is_a_final_state():
    text = "episode,x,action,reward\n1,1,a,0\n1,2,b,1\n1,3,,\n"
    assert steps(load(text)) == [((1,), "a", 0, (2,)), ((2,), "b", 1, (3,))]


def test_episodes_that_stop_terminate_only_if_the_user_says_so():
    assert steps(load(CLEAN, stops_terminate=True)) == [*STEPS, ((16, "Köln"), "wait", 4, None)]


def test_legal_columns_are_the_masks_before_and_after_each_step():
    log = load(with_column("legal_cool", [0, 1, 0, 1, 1, 0])).log
    batch = log.batch(np.arange(5))
    assert batch.action_mask[:, 0].tolist() == [0, 1, 0, 1, 1]
    assert batch.next_action_mask[[0, 1, 3, 4], 0].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("17.5", "hot", "row 6, column 'heat': 'hot' is not a finite number"),
        ("cool,2", "cool,inf", "row 3, column 'reward'"),
        ("cool,2", ",2", "row 3, column 'action': the value is missing"),
        ("wait,3", "Wait,3", "row 6, column 'action': 'Wait' is written 'wait' elsewhere"),
        ("wait,3", "wait.,3", "row 6, column 'action': 'wait.' is written 'wait' elsewhere"),
        ("wait,3", "#N/A,3", "row 6, column 'action': '#N/A' looks like a missing value"),
        ("2,1,17", "2,0,17", "row 6, column 'step': row 5 of the same episode"),
        ("cool,2,0", "cool,2,1", "row 3, column 'terminated': the episode ends here"),
        ("cool,2,0", "cool,2,maybe", "row 3, column 'terminated': 'maybe' is neither"),
        ("cool,2,0", "cool,2,0,7", "row 3 has more cells"),
        ("reward", "profit", "no column for the reward"),
        ("site", "heat", "two columns are 'heat'"),
    ],
)
def test_a_fault_is_named_with_its_row_and_column(old, new, message):
    with pytest.raises(ConfigurationError, match=message):
        load(CLEAN.replace(old, new))


def test_a_mark_that_may_set_off_thousands_is_asked_about():
    text = "episode;x;action;reward\n1;1,250;a;0\n1;2,500;b;1\n"
    with pytest.raises(ConfigurationError, match=r"row 2, column 'x'.*table.decimal"):
        load(text)
    assert steps(load(text, decimal="comma")) == [((1.25,), "a", 0, (2.5,))]
    assert steps(load(text, decimal="point")) == [((1250,), "a", 0, (2500,))]


def test_the_summary_says_what_was_read_and_left_out():
    summary = load(*SAVED["a date"]).log.summary("log.csv")
    for fact in ("5 steps in 2 episodes", "cool (40.0%)", "Numbers: heat.", "'seen' is left out"):
        assert fact in summary


@pytest.mark.parametrize("leak", ["cents", "total", "to_come", None])
def test_a_column_that_gives_away_the_reward_is_never_a_feature(leak):
    rng = np.random.default_rng(0)
    reward = rng.normal(size=(20, 10))
    leaks = {"cents": 100 * reward, "total": reward.cumsum(1)}
    leaks["to_come"] = reward[:, ::-1].cumsum(1)[:, ::-1]
    columns = {"episode": np.arange(200) // 10, "action": rng.integers(2, size=200)}
    columns |= {"so_far": (reward.cumsum(1) - reward).ravel(), "reward": reward.ravel()}
    columns |= {leak: leaks[leak].ravel()} if leak else {}
    pl.DataFrame(columns).write_csv("log.csv")
    if leak in ("cents", "to_come"):
        with pytest.raises(ConfigurationError, match=f"'{leak}' gives away the reward"):
            OfflineDataModule("log.csv")
    for options in [{}] if leak in (None, "total") else [{"ignore": leak}, {"features": "so_far"}]:
        assert list(OfflineDataModule("log.csv", table=options).spaces.table.columns) == ["so_far"]


def test_another_column_tells_that_a_point_sets_off_thousands():
    text = "episode\tx\taction\treward\n1\t2,5\ta\t1.360\n1\t3\tb\t740\n"
    assert steps(load(text)) == [((2.5,), "a", 1360, (3,))]


def test_columns_that_only_look_like_they_have_a_role():
    header = "episode,T,sex,legal_fees,next_T,action,reward"
    data = load(f"{header}\n1,9.5,F,300,0,a,0\n1,2.5,N,20,0,b,0\n")
    assert steps(data) == [((9.5, "F", 300), "a", 0, (2.5, "N", 20))]
    assert re.findall("'(\\w+)' is left out", data.log.summary("")) == ["next_T"]
    assert data.spaces.table.columns["sex"].find("no") is None


def test_an_end_flag_under_another_name_is_asked_about():
    rows = [f"{n // 3},{n % 7},{n % 2},1,{('no', 'yes')[n % 6 == 2]}" for n in range(60)]
    text = "\n".join(["episode,visits to date,action,reward,churned", *rows])
    with pytest.raises(ConfigurationError, match=r"'churned'.*table\.terminated"):
        load(text)
    data = load(text, terminated="churned")
    assert (data.log.is_cut.sum(), list(data.spaces.table.columns)) == (10, ["visits to date"])


@pytest.mark.parametrize(
    "months",
    [
        ("01/2023", "12/2022"),
        ("01.2023", "12.2022"),
        ("Jan 2023", "Dec 2022"),
        ("1/13/2023", "12/31/2022"),
        ("13 Jan 2023", "31 Dec 2022"),
        ("2023-01-13 08:30", "2022-12-31 18:30"),
    ],
)
def test_months_that_run_backwards_order_the_rows(months):
    text = f"episode,month,x,action,reward\n1,{months[0]},2,a,0\n1,{months[1]},1,b,5\n"
    assert steps(load(text)) == steps(load(text, step="month")) == [((1,), "b", 5, (2,))]


def test_two_currencies_are_refused():
    with pytest.raises(ConfigurationError, match=r"row 6, column 'reward': other rows are in \$"):
        load(CLEAN.replace("cool,2", "cool,$2").replace("wait,3", "wait,¥3"))
