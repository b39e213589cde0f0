import csv
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from examples.maintenance import MAINTENANCE
from lightning_rl import DQN, OfflineDataModule
from lightning_rl.cli import main
from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.commands import predict_table
from tests.helpers import fit
from tests.logs.conftest import BRIEF


def predict(run, text, **dialect):
    Path("today.csv").write_text(text, encoding="utf-8")
    main(["predict", f"--ckpt_path={run}/best.ckpt", "--observations=today.csv"])
    with open("predictions.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def test_a_model_acts_in_the_tables_words(trained):
    model = DQN.load_from_checkpoint(trained / "run/best.ckpt")
    assert model.act({"Vibration": 1.5, "load": "heavy", "note": "new"}) == "boost"
    assert model.act({"vibration": 7.1, "load": "light"}) == "service"
    assert model.act({"vibration": 1.5, "load": "heavy", "Legal_BOOST": False}) == "run"
    with pytest.raises(ConfigurationError, match="not seen 'medium' in the column 'load'"):
        model.act({"vibration": 1.5, "load": "medium"})
    with pytest.raises(ConfigurationError, match="no value for the column 'load'"):
        model.act({"vibration": 1.5})


def test_predictions_stand_beside_each_row_in_its_dialect_and_in_the_logs_units(trained):
    text = "name;load;vibration;legal_boost\n007;heavy;1,5;yes\n=A1;heavy;1,5;no\n"
    free, barred = predict(trained / "run", text, delimiter=";")
    assert (free["name"], free["vibration"], free["best_action"]) == ("007", "1,5", "boost")
    assert (barred["name"], barred["best_action"], barred["q_boost"]) == ("'=A1", "run", "")
    assert 0.5 < float(free["q_boost"].replace(",", ".")) / MAINTENANCE.best_value() < 1.5


@pytest.mark.parametrize(("labels", "cell"), [(("=1+1", "+x"), "'=1+1"), ((19.5, 29), "19.5")])
def test_a_label_comes_back_as_it_was_and_is_no_formula(labels, cell):
    rows = [f"{n},{n % 3},{labels[n % 2]},{1 - n % 2},1" for n in range(60)]
    Path("log.csv").write_text("\n".join(["episode,x,action,reward,terminated", *rows]))
    counts = "--data.total_updates=40", "--trainer.val_check_interval=1.0"
    main(["fit", "--data.source=log.csv", *BRIEF[2:], *counts, "--run_folder=run"])
    assert DQN.load_from_checkpoint("run/best.ckpt").act({"x": 1}) == labels[0]
    assert predict("run", "x\n1\n")[0]["best_action"] == cell


def test_an_export_takes_the_columns(trained):
    main(["export", f"--ckpt_path={trained}/run/best.ckpt", "--output=policy.pt2"])
    actions, _ = torch.export.load("policy.pt2").module()(
        torch.tensor([1.5, 7.1]), torch.tensor([0, 1])
    )
    assert actions.tolist() == [0, 2]  # Labels count in sorted order.


def test_the_steps_before_a_deadline_are_counted_only_in_whole_episodes():
    rng, (episode, month) = np.random.default_rng(0), np.divmod(np.arange(120), 3)
    columns = {"episode": episode, "date": [f"2024-0{n + 1}-01" for n in month], "done": month == 2}
    table = pl.DataFrame(
        columns | {name: rng.integers(2, size=120) for name in ("x", "action", "reward")}
    )
    data = OfflineDataModule(table, total_updates=20)
    model = fit(data, model=DQN(data.observation_shape, data.num_actions))

    def values(rows):
        return pl.read_csv(predict_table(model, rows, overwrite=True))["q_0"].to_list()

    assert values(table.reverse()) == pytest.approx(
        values(table.with_columns(steps_taken=month))[::-1]
    )
    with pytest.raises(ConfigurationError, match="Add a column 'steps_taken'"):
        values(late := table.filter(month > 0))
    with pytest.raises(ConfigurationError, match="Add a column 'steps_taken'"):
        OfflineDataModule(late).estimate(model)
