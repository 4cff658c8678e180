"""Under `by=`, a named rule learns the rows that a cutoff brings as one round."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from quasisum import rules
from support.datasets import get_test_id

MODELS = ["a", "b", "c"]
CUTOFF_COUNT, SERIES_COUNT = 25, 6
parametrize_rules = pytest.mark.parametrize(
    "rule",
    [
        rules.BOA(forget=0.1),
        rules.MLpol(forget=0.1, gradient=False),
        rules.FixedShare(gradient=False),
        rules.OGD(),
        rules.AA(),
        rules.RelativeLoss(),
    ],
    ids=get_test_id,
)


def make_table(horizons=(1, 2), missing_fraction=0.1):
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product(
        [range(SERIES_COUNT), range(CUTOFF_COUNT), horizons], names=["unique_id", "cutoff", "ds"]
    )
    table = index.to_frame(index=False).assign(ds=lambda rows: rows["cutoff"] + rows["ds"])
    outcomes = rng.normal(size=(SERIES_COUNT, CUTOFF_COUNT + max(horizons)))
    table["y"] = outcomes[table["unique_id"], table["ds"]]
    errors = rng.normal(size=(len(table), 3)) * [0.5, 1, 1.5]
    errors[:, 1:][rng.random((len(table), 2)) < missing_fraction] = np.nan
    table[MODELS] = table[["y"]].to_numpy() + errors
    return table


def run_backtest(table, rule, by=()):
    return qs.Panel("square", rule=rule, by=list(by)).backtest(table)["combined"].to_numpy()


def test_ewa_discounts_summed_losses_once_per_cutoff():
    table = make_table(horizons=(1,), missing_fraction=0)
    forecasts = table[MODELS].to_numpy().reshape(SERIES_COUNT, CUTOFF_COUNT, 3)
    losses = (forecasts - table["y"].to_numpy().reshape(SERIES_COUNT, CUTOFF_COUNT, 1)) ** 2
    expected, totals = np.empty((SERIES_COUNT, CUTOFF_COUNT)), np.zeros(3)
    for cutoff in range(CUTOFF_COUNT):
        weights = np.exp(-0.02 * totals)
        expected[:, cutoff] = forecasts[:, cutoff] @ weights / weights.sum()
        totals = 0.9 * (totals + losses[:, cutoff].sum(axis=0))
    actual = run_backtest(table, rules.EWA(0.02, gradient=False, forget=0.1))
    assert_allclose(actual, expected.ravel(), rtol=1e-9)


@parametrize_rules
@pytest.mark.parametrize("by", [(), ("horizon",)])
def test_predictions_do_not_depend_on_series_names(rule, by):
    table = make_table()
    renamed = table.assign(unique_id=-table["unique_id"])
    assert_allclose(run_backtest(renamed, rule, by), run_backtest(table, rule, by), atol=1e-9)


@pytest.mark.parametrize(
    ("rule", "by"), [(rules.BOA(forget=0.1), ()), (rules.RelativeLoss(), ("unique_id",))]
)
def test_daily_job_matches_backtest(rule, by):
    table, panel = make_table(), qs.Panel("square", rule=rule, by=list(by))
    outcomes, issued = table[["unique_id", "ds", "y"]].drop_duplicates(), []
    for cutoff, rows in table.groupby("cutoff"):
        issued.append(panel.issue(rows.drop(columns="y"))["combined"])
        panel.observe(outcomes[outcomes["ds"] == cutoff + 1])
    assert_allclose(pd.concat(issued).sort_index(), run_backtest(table, rule, by), atol=1e-9)


@pytest.mark.parametrize("model_count", [3, 40])
def test_default_for_classes_does_not_depend_on_series_names(model_count):
    table, rng = make_table().drop(columns=MODELS), np.random.default_rng(1)
    scores = table[["y"]].to_numpy() + rng.normal(size=(len(table), model_count))
    probabilities = pd.DataFrame(1 / (1 + np.exp(-scores))).add_prefix("m")
    table = pd.concat(
        [table, probabilities.add_suffix("_yes"), (1 - probabilities).add_suffix("_no")], axis=1
    ).assign(y=np.where(table["y"] > 0, "yes", "no"))
    actual, expected = (
        qs.Panel("log", by=[]).backtest(table.assign(unique_id=sign * table["unique_id"]))
        for sign in (-1, 1)
    )
    assert_allclose(actual["combined_yes"], expected["combined_yes"], atol=1e-9)
    is_yes, mean = table["y"] == "yes", probabilities.mean(axis=1)
    combined = np.where(is_yes, expected["combined_yes"], expected["combined_no"])
    assert np.log(combined).mean() > np.log(np.where(is_yes, mean, 1 - mean)).mean()


@pytest.mark.parametrize("rule", ["auto", "boa"])
def test_first_rows_of_coarser_series_do_not_use_later_outcomes(rule):
    rng, weekly_times = np.random.default_rng(0), [40, 47, 54, 61]
    table = pd.DataFrame({"unique_id": [0] * 70 + [1] * 4, "ds": [*range(70), *weekly_times]})
    table["y"] = rng.normal(size=len(table))
    table[MODELS] = table[["y"]].to_numpy() + rng.normal(size=(len(table), 3)) * [0.5, 1, 1.5]

    def predict_weekly_rows(last_unchanged_time):
        changed = table.assign(y=table["y"] + (table["ds"] > last_unchanged_time))
        panel = qs.Panel("square", rule=rule, steps_ahead=2, by=None if rule == "auto" else [])
        return panel.backtest(changed)["combined"].to_numpy()[70:]

    expected = predict_weekly_rows(70)
    for index, time in enumerate(weekly_times):
        assert predict_weekly_rows(time - 14)[index] == expected[index]
        assert predict_weekly_rows(time - 15)[index] != expected[index]


@pytest.mark.parametrize("frequency", ["B", "MS"])
def test_default_daily_job_matches_backtest_with_dates_and_missing_rows(frequency):
    table = make_table(horizons=(1, 2, 3)).query("unique_id == 0").sample(frac=0.8, random_state=0)
    dates = pd.date_range("2024-01-01", periods=CUTOFF_COUNT + 3, freq=frequency)
    table = table.assign(ds=dates[table["ds"]], cutoff=dates[table["cutoff"]])
    outcomes, issued = table[["unique_id", "ds", "y"]].drop_duplicates(), []
    panel = qs.Panel("square", revision_window=3)
    for cutoff, rows in table.groupby("cutoff"):
        panel.observe(outcomes[outcomes["ds"] <= cutoff])
        issued.append(panel.issue(rows.drop(columns="y"))["combined"])
    expected = qs.Panel("square").backtest(table)["combined"]
    assert_allclose(pd.concat(issued).sort_index(), expected.sort_index(), atol=1e-9)
