from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from support.tables import make_forecast_table, run_daily_jobs


def make_dates(freq, start="2024-01-01", **options):
    return pd.date_range(start, periods=40, freq=freq, **options)


REGULAR = {
    "tens": np.arange(40) * 10,
    "minutes": make_dates("15min"),
    "hours": make_dates("h", "2024-03-30 12:00", tz="Europe/Berlin"),
    "days": make_dates("D"),
    "days in nanoseconds": make_dates("D", unit="ns"),
    "days before 1970": make_dates("D", "1969-12-20"),
    "days as text": make_dates("D").strftime("%Y-%m-%d"),
    "days across daylight saving": make_dates("D", "2024-03-20", tz="Europe/Berlin"),
    "business days": make_dates("B"),
    "weeks": make_dates("W"),
    "month starts": make_dates("MS"),
    "month ends": make_dates("ME"),
    "quarters": make_dates("QE"),
    "years": make_dates("YS"),
}
IRREGULAR = {
    "trading days": make_dates("B").delete([6, 17, 18]),
    "last business days": make_dates("BME"),
    "half months": make_dates("SMS"),
    "months as numbers": make_dates("MS").strftime("%Y%m").astype(int),
    "any times": np.random.default_rng(0).integers(1, 1000, 40).cumsum(),
}
CALENDARS = REGULAR | IRREGULAR


def compare_with_integer_times(calendar, select_rows=slice(None), **shape):
    """Compare a backtest and a daily job with explicit horizons, and return the horizons."""
    numbered = make_forecast_table(cutoffs=20, **shape)
    numbered = numbered.assign(horizon=numbered["ds"] - numbered["cutoff"]).loc[select_rows]
    panel = qs.Panel("square", by=["unique_id", "horizon"])
    expected = panel.fresh().backtest(numbered)["combined"]
    frame = make_forecast_table(cutoffs=20, calendar=calendar, **shape).loc[select_rows]
    assert_array_equal(panel.backtest(frame)["combined"], expected)
    job, issued = run_daily_jobs(panel.fresh(), frame)
    assert_allclose(issued["combined"], expected, rtol=1e-10)
    pd.testing.assert_frame_equal(job.weights(), panel.weights(), rtol=1e-10)
    return sorted(set(panel.weights()["horizon"]))


@pytest.mark.parametrize("name", CALENDARS)
def test_horizons_count_calendar_steps(name):
    actual = compare_with_integer_times(CALENDARS[name], series=1, horizons=range(1, 7))
    assert actual == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("name", REGULAR)
def test_horizons_are_unchanged_by_missing_rows(name):
    def select_rows(frame):
        first = frame["cutoff"] == frame["cutoff"].min()
        return first | (np.random.default_rng(1).random(len(frame)) < 0.6)

    actual = compare_with_integer_times(REGULAR[name], select_rows, series=1)
    assert actual == [1, 2, 3]


@pytest.mark.parametrize("name", ["days", "business days", "month ends"])
@pytest.mark.parametrize("horizons", [(3,), (1, 7)])
def test_horizons_keep_step_counts_when_sparse(name, horizons):
    actual = compare_with_integer_times(REGULAR[name], horizons=horizons)
    assert actual == list(horizons)


def test_horizons_match_backtest_when_issued_separately():
    frame, panel = make_forecast_table(), qs.Panel("square")
    expected = qs.Panel("square").backtest(frame)["combined"]
    for _, rows in frame.groupby(["cutoff", "ds"]):
        assert_allclose(panel.issue(rows)["combined"], expected[rows.index], rtol=1e-10)
        panel.observe(rows)


def test_horizon_column_overrides_calendar():
    frame = make_forecast_table()
    # At a fixed rate, a cutoff's rows give the same weights one by one as in a minibatch.
    rule = qs.rules.EWA(eta=0.1)
    result = qs.Panel("square", rule=rule, horizon_col="range").backtest(
        frame.assign(range="short")
    )
    expected = qs.Panel("square", rule=rule, by="unique_id").backtest(frame)
    assert_allclose(result["combined"], expected["combined"], rtol=0, atol=1e-12)


@pytest.mark.parametrize("lag", [timedelta(days=2), np.timedelta64(2, "D"), pd.Timedelta("36h")])
def test_lag_on_dates_matches_integer_lag(lag):
    expected = qs.Panel("square", lag=2).backtest(make_forecast_table())["combined"]
    frame = pl.from_pandas(make_forecast_table(calendar=make_dates("D"))).cast({"ds": pl.Date})
    assert_array_equal(qs.Panel("square", lag=lag).backtest(frame)["combined"], expected)


def test_lag_rejects_integer_for_dates():
    with pytest.raises(TypeError, match="lag must be a timedelta"):
        qs.Panel("square", lag=2).backtest(make_forecast_table(calendar=make_dates("D")))


@pytest.mark.parametrize("name", CALENDARS)
def test_daily_job_finds_backtest_horizons_with_missing_rows(name):
    frame = make_forecast_table(series=1, cutoffs=14, calendar=CALENDARS[name])
    frame = frame.sample(frac=0.7, random_state=1)
    panel = qs.Panel("square", rule="boa")
    expected = panel.backtest(frame)["combined"]
    job, issued = run_daily_jobs(panel.fresh(), frame)
    assert_allclose(issued["combined"], expected, rtol=1e-10)
    pd.testing.assert_frame_equal(job.weights(), panel.weights(), rtol=1e-10)


def test_horizons_survive_holiday_when_first_cutoffs_lack_short_horizons():
    calendar = make_dates("B").delete([12, 13])

    def select_rows(frame):
        return frame["ds"] >= np.unique(frame["cutoff"])[3]

    actual = compare_with_integer_times(calendar, select_rows, series=1)
    assert actual == [1, 2, 3]
