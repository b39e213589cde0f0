"""A study's names stay text, in its folders, its tables and its figure."""

import csv
import html
import json
import re
import shutil
from pathlib import Path

import markdown
import numpy as np
import pytest
from matplotlib.figure import Figure

from lightning_rl.cli import main
from lightning_rl.studies.plan import read_study
from lightning_rl.studies.report import Results, write_tables
from lightning_rl.studies.trials import trials_of
from tests.helpers import ROOT

RELEASED = ROOT / "tests/formats/1"
RECORD = json.loads((RELEASED / "study/trials/width=2/seed=0/trial.json").read_text())
UNQUOTED = ["off", "0", "010", "1.1", "1.10", "null"]
QUOTED = ["=1+1", "<b>*x*", "_base_", "<5", ">5", "$x^$", "[a](b)|", "a", "A", "-1", "长" * 90]


def write_study(variants, measure="error"):
    """Each variant has the width that is given for it."""
    lines = [f"  {name}: {{model.width: {width}}}" for name, width in variants.items()]
    lines = ["config: base.yaml", "seeds: 1", "curves: val/error", "variants:", *lines]
    lines += [f"measure: {{{measure}: val/error}}", "title: 1.10"]
    Path("study.yaml").write_text("\n".join(lines), "utf-8")
    shutil.copy(RELEASED / "base.yaml", ".")


def finish(folder, width):
    """A trial as the first release wrote it, whose error is its width."""
    folder.mkdir(parents=True)
    changes = {"recipe": RECORD["recipe"] | {"model.width": width}}
    changes["scalars"] = {"val/error": [[20, width]]}
    (folder / "trial.json").write_text(json.dumps(RECORD | changes))


def folders():
    return [trial.folder for trial in trials_of(read_study("study.yaml"), Path("out"))]


def rows(name):
    return list(csv.DictReader(Path("out", name).read_text("utf-8").splitlines()))


def test_each_name_is_kept_as_text(monkeypatch, capsys):
    names, figures, save = [*UNQUOTED, *QUOTED], [], Figure.savefig
    typed = [*UNQUOTED, *(f"'{name}'" for name in QUOTED)]
    write_study({name: width for width, name in enumerate(typed)}, measure="'@*e*'")
    places = folders()
    assert len({str(folder).casefold() for folder in places}) == len(names)
    assert [folder.parent.name for folder in places[:6]] == [f"variant={n}" for n in UNQUOTED]
    for width, folder in enumerate(places):
        finish(folder, width)
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    main(["study", "study.yaml", "--out=out"])

    cells = ["'=1+1" if name == "=1+1" else name for name in names]
    for table in ("results.csv", "curves.csv", "summary.csv"):
        assert [row["variant"] for row in rows(table)] == cells
    assert [(row["measure"], row["value"]) for row in rows("results.csv")] == [
        ("'@*e*", f"{width}.0") for width in range(len(names))
    ]
    page = markdown.markdown(Path("out/summary.md").read_text("utf-8"), extensions=["tables"])
    assert [html.unescape(cell) for cell in re.findall(r"<tr>\n<td>([^<]*)</td>", page)] == names
    assert page.startswith("<h1>1.10</h1>")
    assert "<h2>@*e*</h2>" in page
    curves, measure = figures[0].axes
    assert [text.get_text() for text in curves.get_legend().get_texts()] == names
    assert [text.get_text() for text in measure.get_xticklabels()] == names
    assert "| <b>*x* |" in capsys.readouterr().out


def test_a_point_keeps_its_folder_when_a_like_one_is_added():
    write_study({"<5": 1})
    finish(first := folders()[0], 1)
    write_study({"'>5'": 2, "<5": 1})
    added, kept = folders()
    assert kept == first != added


def test_the_folders_of_the_first_release_are_found():
    for name, width in {"False": 1, "8": 2, "1.1": 4, "fixed_0": 5}.items():
        finish(Path(f"out/trials/variant={name}/seed=0"), width)
    write_study({"off": 1, "010": 2, "1.10": 4, "fixed 0": 5})
    names = [folder.parent.name.removeprefix("variant=") for folder in folders()]
    assert names == ["False", "8", "1.1", "fixed_0"]


@pytest.mark.parametrize(
    ("axis", "texts", "numbers"),
    [
        ("{1_000: , 010: , 1e-3: }", ["1000", "010", "1e-3"], [1000, 10, 0.001]),
        ('[1, [2, 3], null, "a\\nb"]', ["1", "[2, 3]", "null", "a\\nb"], None),
    ],
)
def test_the_labels_of_a_grid(axis, texts, numbers):
    Path("study.yaml").write_text(
        f"config: td/ring\nseeds: 1\nmeasure: {{a: b}}\ngrid:\n  x: {axis}"
    )
    study = read_study("study.yaml")
    results = Results(study, trials_of(study, Path("out")))
    write_tables(results, Path("out"))
    assert [row["x"] for row in rows("results.csv")] == texts
    np.testing.assert_array_equal(results.x(), numbers)
