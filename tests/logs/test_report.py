import base64
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl

from lightning_rl.cli import main


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_explains_the_policy_and_keeps_the_tables_text_as_text(capsys):
    rng, column, label = np.random.default_rng(0), "<script>age</script>", "<i>$打针$</i>"
    age, noise, is_treated = *rng.uniform(20, 80, (2, 1000)), rng.random(1000) < 0.5
    reward = rng.normal(is_treated * np.where(age > 50, 3, -3))
    columns = {column: age, "noise": noise, "action": np.where(is_treated, label, "wait")}
    pl.DataFrame(columns | {"reward": reward}).write_csv("log.csv")
    main(
        [
            "fit",
            "--data.source=log.csv",
            "--data.total_updates=150",
            "--run_folder=run",
            "--seed_everything=0",
        ]
    )
    assert f"its decisions: {column} (" in capsys.readouterr().out

    page = Page("run/report.html")
    assert page.tags.isdisjoint(("script", "i", "link"))
    gain, low, high = map(
        float, re.search(r"gains (\S+) an .* from (\S+) to (\S+)\.", page.text).groups()
    )
    assert low < gain < high
    assert low < 1.5 < high
    limit = re.search(rf"If {column} > ([\d.]+):\s*{re.escape(label)}", page.text)[1]
    assert 47 < float(limit) < 53
    assert len(page.sources) == 2
    for source in page.sources:
        picture = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        assert label in "".join(ElementTree.fromstring(picture).itertext())
