"""The HTML page."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support.shell import (
    make_cross_validation,
    make_series,
    read_summary,
    save_table,
)


class Page(HTMLParser):
    def __init__(self, table, options=""):
        super().__init__()
        options += "" if "cutoff" in table else " --steps-ahead 1"
        self.tags, self.links, self.texts = [], [], {}
        self.summary = read_summary(f"run {save_table(table)} --target y --report r.html {options}")
        self.feed(Path("r.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.setdefault(self.lasttag, []).append(data)


def test_report_escapes_names_and_has_no_external_links():
    names = ["<script>alert(1)</script>", "$x^2$ & <b>", "_hidden", "模型"]
    table = make_series()
    page = Page(table.assign(**{name: table["a"] + n for n, name in enumerate(names)}))
    assert not {"script", "b", "link", "img"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 3
    assert set(names) <= set(page.texts["td"]) & set(page.texts["text"])
    assert f"{page.summary['mean_loss']:.6g}" in page.texts["td"]


def test_report_collapses_long_expert_list():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(10, 301))).add_prefix("m").rename(columns={"m0": "y"})
    page = Page(table)
    assert "288 more experts" in page.texts["summary"]
    assert "292 others" in page.texts["text"]
    assert set(table.columns[1:]) <= set(page.texts["td"])


def test_report_bound_covers_all_series_without_duplicates():
    table = make_cross_validation()
    table = table[(table["ds"] - table["cutoff"]).dt.days == 1]
    page = Page(pd.concat([table, table[:3]]), "--loss square:0,100 --rule aa")
    best = min(((table[name] - table["y"]) ** 2).sum() for name in "ab")
    allowed = page.summary["certificate"]["bound"] - best
    assert f"bound on the final regret, {allowed:.4g}" in page.texts["text"]


@pytest.mark.parametrize(
    ("columns", "options", "figure_count"),
    [
        ({"a_0.1": 45, "a_0.9": 55, "b_0.1": 40, "b_0.9": 60}, "--loss pinball", 3),
        ({"y": 1, "a": 0.0, "b": 0.0}, "--loss log:0 --rule aa", 3),
        ({"y": np.nan}, "", 1),
    ],
)
def test_report_supports_each_loss_and_adds_no_columns(columns, options, figure_count):
    page = Page(make_series().assign(**columns), f"{options} --out out.csv")
    assert page.tags.count("svg") == figure_count
    assert not pd.read_csv("out.csv").columns.str.contains("weight|loss").any()
