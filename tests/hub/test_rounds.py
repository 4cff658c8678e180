from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import quasisum as qs
from quasisum import hub
from support.hubs import (
    MODELS,
    ROUND_DATES,
    compute_unweighted_mean,
    make_model_output,
    make_target_data,
    run_backtest,
    select_rows,
)
from support.tables import KINDS

DAY = pd.Timedelta(days=1)


@pytest.mark.parametrize("by", [None, []])
def test_round_does_not_know_date_that_it_forecasts(by):
    """The round is on a Wednesday, and horizon 1 is the Sunday before it."""
    output = make_model_output(horizons=(0, 1, 2))
    output["horizon"] += 1
    output["target_end_date"] += DAY
    output.insert(1, "origin_date", output.pop("reference_date") + 4 * DAY)
    target_data, date = make_target_data(output), ROUND_DATES[3] + DAY
    changed = target_data.copy()
    changed.loc[changed["target_end_date"] == date, "observation"] += 5
    expected, actual = (run_backtest(output, data, by=by) for data in (target_data, changed))
    is_early = expected["origin_date"] <= date + 3 * DAY
    assert_array_equal(actual["value"][is_early], expected["value"][is_early])
    assert (actual["value"] != expected["value"])[~is_early].any()


@pytest.mark.parametrize("has_horizon", [True, False])
def test_forecast_dates_of_one_round_are_merged(has_horizon):
    output = make_model_output().rename(columns={"reference_date": "forecast_date"})
    output["forecast_date"] -= 5 * DAY
    output = output if has_horizon else output.drop(columns="horizon")
    target_data = make_target_data(output)
    expected = run_backtest(output, target_data)
    is_first = output["model_id"] == MODELS[0]
    output.loc[is_first, "forecast_date"] -= DAY
    superseded = select_rows(output, model_id=MODELS[1]).assign(value=99.0)
    superseded["forecast_date"] -= DAY
    assert_frame_equal(run_backtest(pd.concat([output, superseded]), target_data), expected)


def test_panel_warns_if_forecast_dates_cannot_be_merged():
    output = make_model_output().drop(columns="target_end_date")
    output = output.rename(columns={"reference_date": "forecast_date"})
    output.loc[output["model_id"] == MODELS[0], "forecast_date"] -= DAY
    with pytest.warns(UserWarning, match="forecast_date 2024-01-05 and 2024-01-06"):
        hub.panel(output, horizon_unit="week")


def test_daily_rounds_for_one_target_date_stay_separate():
    monday = make_model_output(seed=1)
    output = pd.concat([monday, monday.assign(reference_date=monday["reference_date"] - DAY)])
    result = run_backtest(output, make_target_data(output))
    assert result["reference_date"].nunique() == 2 * len(ROUND_DATES)


def test_submission_columns_do_not_split_tasks():
    output = make_model_output()
    target_data = make_target_data(output)
    expected = run_backtest(output, target_data)
    offsets = output["model_id"].map(MODELS.index) + 3
    output["forecast_date"] = output["reference_date"] - offsets * DAY
    output["round_id"] = output["reference_date"].astype(str)
    actual = run_backtest(output, target_data)
    assert_frame_equal(actual[expected.columns], expected)
    assert (actual["forecast_date"] == actual["reference_date"] - 3 * DAY).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("unit", "step"), [("week", 1), ("days", 7), (timedelta(hours=12), 14)])
def test_horizon_unit_replaces_target_date(tmp_path, kind, unit, step):
    output = make_model_output()
    target_data = make_target_data(output)
    expected = run_backtest(output, target_data)
    output = output.drop(columns="target_end_date").assign(horizon=output["horizon"] * step)
    native = KINDS[kind](output.astype({"reference_date": str}))
    hub.panel(native, horizon_unit=unit).save(tmp_path / "state.npz")
    actual = hub.backtest(qs.load(tmp_path / "state.npz"), native, KINDS[kind](target_data))
    assert actual.shape == (len(expected), output.shape[1])
    assert_array_equal(actual["value"], expected["value"])


@pytest.mark.parametrize(
    ("dates", "unit"),
    [
        (pd.date_range("2024-01-01", periods=8, freq="MS"), "month"),
        (pd.date_range("2024-01-01", periods=8, freq="ME"), "month"),
        (np.arange(8), 1),
    ],
)
def test_horizon_unit_follows_calendar(dates, unit):
    output = make_model_output()
    indices = ROUND_DATES.get_indexer(output["reference_date"])
    output["reference_date"] = dates[indices]
    output["target_end_date"] = dates[indices + output["horizon"].to_numpy()]
    target_data = make_target_data(output)
    actual = run_backtest(output.drop(columns="target_end_date"), target_data, horizon_unit=unit)
    assert_array_equal(actual["value"], run_backtest(output, target_data)["value"])


def test_panel_without_horizon_unit_issues_but_raises_on_outcomes():
    output = make_model_output()
    target_data, output = make_target_data(output), output.drop(columns="target_end_date")
    panel = hub.panel(output, rule="boa")
    assert_allclose(hub.issue(panel, output)["value"], compute_unweighted_mean(output))
    with pytest.raises(ValueError, match="horizon_unit="):
        hub.observe(panel, target_data)
    with pytest.raises(ValueError, match="horizon_unit="):
        hub.backtest(panel, output, target_data)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("null", [None, "NA"])
def test_season_target_without_dates_has_prior_weights(kind, null):
    weekly = make_model_output()
    target_data = make_target_data(weekly)
    peak = make_model_output(target="peak", horizons=(0,), seed=2)
    dtypes = {"horizon": str, "target_end_date": str}
    output = pd.concat([weekly.astype(dtypes), peak.assign(horizon=null, target_end_date=null)])
    native = KINDS[kind](output.reset_index(drop=True))
    panel = hub.panel(native, rule="boa")
    result = hub.backtest(panel, native, KINDS[kind](target_data))
    values, is_peak = np.asarray(result["value"]), np.asarray(result["target"]) == "peak"
    assert_allclose(values[is_peak], compute_unweighted_mean(peak))
    assert_array_equal(values[~is_peak], run_backtest(weekly, target_data, rule="boa")["value"])
    assert panel.pending == 0
