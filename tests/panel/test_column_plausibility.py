"""Inferred models that are not forecasts raise an error, and bad forecasts do not."""

import pickle

import numpy as np
import pandas as pd
import pytest

import quasisum as qs
from quasisum.panel._columns.diagnostics import ColumnError, Problem

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def make_table(kind, series_count=6, row_count=60):
    """Return a table with the models "a" and "b", and a random generator."""
    rng, shape = np.random.default_rng(0), (series_count, row_count)
    mean, noise = {
        "level": (100 + rng.normal(size=shape).cumsum(axis=1), 2.0),
        "seasonal": (100 + 40 * np.sin(np.arange(row_count)) + np.zeros(shape), 10.0),
        "negative": (-100 + rng.normal(size=shape).cumsum(axis=1), 2.0),
        "centered": (rng.normal(size=shape), 0.1),
        "scales": (np.geomspace(60, 1e6, series_count)[:, None] * rng.uniform(1, 2, shape), 5.0),
        "intermittent": (rng.uniform(0.1, 0.5, (series_count, 1)) + np.zeros(shape), 0.03),
    }[kind]
    y = rng.poisson(mean) if kind == "intermittent" else rng.normal(mean, noise)
    series, times = np.indices(shape).reshape(2, -1)
    table = pd.DataFrame({"unique_id": series, "ds": times + 1, "cutoff": times, "y": y.ravel()})
    return table.assign(**{name: rng.normal(mean, noise).ravel() for name in "ab"}), rng


def get_rejected_columns(table, loss="square", method="backtest", **options):
    try:
        getattr(qs.Panel(loss, rule="mean", **options), method)(table)
    except ColumnError as error:
        return set(error.columns)
    return set()


@pytest.mark.parametrize("kind", ["level", "seasonal", "negative", "scales"])
@pytest.mark.parametrize("models", [["a"], ["a", "b"]])
def test_backtest_names_each_unrelated_column(kind, models):
    table, rng = make_table(kind)
    table = table[["unique_id", "ds", "cutoff", "y", *models]]
    columns = {
        "price": rng.uniform(5, 10, len(table)),
        "promotion": rng.integers(2, size=len(table)),
        "holiday": rng.random(len(table)) < 0.05,
        "days_ahead": table["ds"] % 7 + 1,
        "revenue": 12 * table["y"],
    }
    columns = {name: values * 1 for name, values in columns.items()}
    for name, values in columns.items():
        assert get_rejected_columns(table.assign(**{name: values})) == {name}
    assert get_rejected_columns(table.assign(**columns)) == set(columns)
    assert get_rejected_columns(table.assign(**columns), experts=["a", "price"]) == set()


@pytest.mark.parametrize("kind", ["centered", "intermittent"])
def test_backtest_names_unrelated_columns_beside_small_target(kind):
    table, _ = make_table(kind)
    assert get_rejected_columns(table.assign(price=19.99)) == {"price"}
    assert get_rejected_columns(table.assign(revenue=19.99 * table["y"])) == {"revenue"}


def test_backtest_names_column_many_deviations_from_narrow_target():
    table, _ = make_table("level")
    table[["y", "a", "b"]] += 900
    assert get_rejected_columns(table.assign(altitude=400.5)) == {"altitude"}


@pytest.mark.parametrize("kind", ["level", "seasonal", "centered", "scales", "intermittent"])
def test_backtest_keeps_bad_models(kind):
    table, rng = make_table(kind)
    by_series, is_outlier = table.groupby("unique_id")["y"], rng.random(len(table)) < 0.4
    models = {
        "zero": 0.0,
        "naive": by_series.shift(),
        "historic_mean": by_series.transform("mean"),
        "triple": 3 * table["a"],
        "third": table["a"] / 3,
        "biased": table["a"] + 4 * by_series.transform("std"),
        "noisy": rng.normal(table["a"], 5 * by_series.transform("std")),
        "outliers": np.where(is_outlier, 1e9, table["a"]),
        "failed": np.where(rng.random(len(table)) < 0.8, 0, table["a"]),
    }
    for name, values in models.items():
        assert get_rejected_columns(table.assign(**{name: values})) == set()
    assert get_rejected_columns(table.assign(**models).drop(columns="y"), method="issue") == set()


def test_backtest_keeps_models_that_are_far_from_target_together():
    table, _ = make_table("level")
    assert get_rejected_columns(table.assign(y=1000 * table["y"], flag=1)) == {"flag"}


@pytest.mark.parametrize("kind", ["level", "centered", "intermittent"])
def test_backtest_names_copy_of_target(kind):
    table, _ = make_table(kind)
    copies = {"actual": table["y"].astype("float32"), "partial": table["y"][::2]}
    assert get_rejected_columns(table.assign(**copies)) == set(copies)
    assert get_rejected_columns(table.assign(**copies)[:19]) == set()


def test_backtest_checks_large_table():
    table, _ = make_table("level", series_count=100, row_count=50)
    assert get_rejected_columns(table) == set()
    for values in (table["y"], table["y"][::40], 4.99):
        assert get_rejected_columns(table.assign(extra=values)) == {"extra"}


def test_backtest_checks_against_separate_outcomes():
    table, _ = make_table("level")
    with pytest.raises(ValueError, match=r"'actual'.*equal to the target.*experts=") as caught:
        qs.Panel("square").backtest(table.rename(columns={"y": "actual"}), table)
    restored = pickle.loads(pickle.dumps(caught.value))
    assert (restored.problem, str(restored)) == (Problem.EQUALS_TARGET, str(caught.value))


def test_backtest_keeps_naive_forecast_of_step_function():
    table, _ = make_table("level", series_count=1, row_count=20_000)
    table["y"] = 100.0 + table["ds"] // 5000
    assert get_rejected_columns(table.assign(a=table["y"].shift(), b=101.5)) == set()
    assert get_rejected_columns(table.assign(y=5.0, a=5.0, b=0.0)) == set()


def test_backtest_decision_is_independent_of_row_order():
    table, rng = make_table("level", series_count=100, row_count=100)
    # The fractions of outlier rows straddle the threshold, so the result depends on the sample.
    for index, fraction in enumerate(np.linspace(0.58, 0.62, 20)):
        is_outlier = rng.random(len(table)) < fraction
        table[f"outliers{index}"] = np.where(is_outlier, 10.0 ** (4 + index), table["a"])
    expected = get_rejected_columns(table)
    assert 0 < len(expected) < 20
    assert get_rejected_columns(table.sample(frac=1, random_state=0)) == expected


def test_backtest_names_quantile_model_in_other_unit():
    table, _ = make_table("level")
    centers = {"a": table["a"], "b": table["b"], "cents": 100 * table["a"]}
    quantiles = {f"{m}_q{q}": x + 10 * q - 5 for m, x in centers.items() for q in (0.1, 0.9)}
    table = table.drop(columns=["a", "b"]).assign(**quantiles)
    for levels in ([0.1, 0.9], 0.1, 0.9):
        assert get_rejected_columns(table, qs.losses.Pinball(levels)) == {"cents"}


def test_backtest_names_non_probability_and_copy_under_class_loss():
    table, rng = make_table("level")
    table = table.assign(y=rng.integers(2, size=len(table)), a=0.4, b=rng.integers(2, size=360))
    assert get_rejected_columns(table, "brier") == set()
    assert get_rejected_columns(table.assign(won=table["y"]), "brier") == {"won"}
    with pytest.raises(ValueError, match=r"'cycle' at .*: 2018 is not a probability.*experts="):
        qs.Panel("brier").backtest(table[:3].assign(cycle=2018))


def test_issue_names_unrelated_columns_without_target():
    table, rng = make_table("level")
    table = table.drop(columns="y")
    columns = {"price": 4.99, "promotion": rng.integers(2, size=len(table))}
    assert get_rejected_columns(table.assign(**columns), method="issue") == set(columns)
    panel = qs.Panel("square")
    panel.issue(table[table["ds"] <= 30])
    with pytest.raises(ValueError, match="'price'"):
        panel.issue(table[table["ds"] > 30].assign(price=4.99))
    assert panel.experts == ("a", "b")
