"""Which outcomes each row has learned: steps_ahead, lag, periods and nowcasts."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dateutil.relativedelta import relativedelta
from numpy.testing import assert_allclose

import quasisum as qs
from support.tables import (
    KINDS,
    decode_counts,
    make_counting_panel,
    make_counting_table,
    make_forecast_table,
)

CALENDARS = {
    "business days": pd.bdate_range("2024-01-03", periods=16),
    "months": pd.date_range("2024-01-01", periods=16, freq="MS"),
    "YYYYWW": [*range(202345, 202353), *range(202401, 202409)],
    "irregular": np.arange(16) ** 3,
}


def count_learned(times, cutoffs=None, kind="pandas", **options):
    keys = {"ds": times} if cutoffs is None else {"ds": times, "cutoff": cutoffs}
    table = KINDS[kind](make_counting_table(**keys))
    return decode_counts(make_counting_panel(**options).backtest(table))


def list_expected_counts(row_count, steps_ahead):
    return [max(0, index - steps_ahead + 1) for index in range(row_count)]


def issue_by_time(panel, table):
    """Observe each outcome right after its forecast, so only the timing can withhold it."""
    results = []
    for _, rows in table.groupby("ds"):
        results.append(panel.issue(rows.drop(columns="y")))
        pd.testing.assert_frame_equal(panel.issue(rows.drop(columns="y")), results[-1])
        panel.observe(rows)
    return pd.concat(results).loc[table.index]


@pytest.mark.parametrize("name", CALENDARS)
@pytest.mark.parametrize("steps_ahead", [1, 3, 11])
def test_steps_ahead_withholds_rows_on_any_calendar(name, steps_ahead):
    table, expected = make_counting_table(ds=CALENDARS[name]), list_expected_counts(16, steps_ahead)
    panel = make_counting_panel(steps_ahead=steps_ahead, revision_window=2)
    assert decode_counts(issue_by_time(panel.fresh(), table)) == expected
    assert decode_counts(panel.backtest(table[::-1]))[::-1] == expected
    assert panel.weights()["horizon"].tolist() == [steps_ahead]


@pytest.mark.parametrize("by", [None, []])
@pytest.mark.parametrize("lag", [None, 2])
def test_steps_ahead_counts_rows_of_own_series(by, lag):
    times = {"full": range(14), "gaps": [0, 1, 4, 5, 7, 11, 12], "late": range(6, 14)}
    table = pd.concat(
        [make_counting_table(unique_id=name, ds=list(ds)) for name, ds in times.items()],
        ignore_index=True,
    )
    # Before the first row of a series, the steps continue through the table's times.
    cutoffs = np.concatenate([[ds[0] - 2, ds[0] - 1, *ds[:-2]] for ds in times.values()])
    is_known = table["ds"].to_numpy() + (lag or 0) <= cutoffs[:, None]
    if by is None:
        is_known &= np.equal.outer(*[table["unique_id"].to_numpy()] * 2)
    panel = make_counting_panel(steps_ahead=2, by=by, lag=lag)
    assert decode_counts(issue_by_time(panel.fresh(), table)) == is_known.sum(axis=1).tolist()
    assert decode_counts(panel.backtest(table)) == is_known.sum(axis=1).tolist()


def test_steps_ahead_combines_series_that_returns_after_checkpoint():
    panel = make_counting_panel(steps_ahead=1, by=[], revision_window=1)
    panel.issue(make_counting_table(unique_id="rare", ds=[0]))
    issue_by_time(panel, make_counting_table(unique_id="daily", ds=range(6)))
    assert decode_counts(panel.issue(make_counting_table(unique_id="rare", ds=[6]))) == [6]


def test_steps_ahead_uses_table_order_without_time_column():
    table = make_counting_table(unique_id=["a", "b"] * 5)
    result = make_counting_panel(time_col=None, steps_ahead=3).backtest(table)
    assert decode_counts(result) == np.repeat(list_expected_counts(5, 3), 2).tolist()


def test_steps_ahead_on_dask_matches_pandas():
    dask_dataframe = pytest.importorskip("dask.dataframe")
    table = (
        make_forecast_table(horizons=(1,)).drop(columns="cutoff").sample(frac=0.8, random_state=0)
    )
    panel = qs.Panel("square", steps_ahead=3)
    result = panel.backtest(dask_dataframe.from_pandas(table, npartitions=2)).compute()
    assert_allclose(result.loc[table.index, "combined"], panel.backtest(table)["combined"])
    with pytest.raises(ValueError, match="steps_ahead=h"):
        qs.Panel("square").backtest(dask_dataframe.from_pandas(table, npartitions=2))


@pytest.mark.parametrize("columns", [{}, {"step": 14}, {"h": 14}, {"horizon": 14}])
def test_backtest_raises_on_unstated_timing(columns):
    table = make_counting_table(ds=range(4), **columns)
    with pytest.raises(ValueError, match="steps_ahead=h") as error:
        make_counting_panel().backtest(table)
    assert "lag=" not in str(error.value)
    assert "cutoff_col=None" not in str(error.value)
    assert decode_counts(make_counting_panel(steps_ahead=14).backtest(table)) == [0] * 4


@pytest.mark.parametrize("options", [{"lag": 0}, {"cutoff_col": None}, {"steps_ahead": 1}])
def test_backtest_accepts_stated_one_step_timing(options):
    assert count_learned(CALENDARS["months"], **options) == list(range(16))


def test_issue_with_unstated_timing_learns_nothing_within_call():
    table, panel = make_counting_table(ds=range(5)), make_counting_panel()
    panel.observe(table[:4])
    assert decode_counts(panel.issue(table[:4])) == [0] * 4
    assert decode_counts(panel.issue(table[4:])) == [4]


def test_steps_ahead_raises_with_cutoff():
    table, panel = make_counting_table(ds=[1], cutoff=0), qs.Panel("square", steps_ahead=2)
    with pytest.raises(ValueError, match="has the column 'cutoff'"):
        panel.backtest(table)
    with pytest.raises(ValueError, match="cutoff= was given"):
        panel.issue(table.drop(columns="cutoff"), cutoff=0)
    with pytest.raises(ValueError, match="cutoff_col='origin'"):
        qs.Panel("square", steps_ahead=2, cutoff_col="origin")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"steps_ahead": 0}, ValueError),
        ({"steps_ahead": 1.5}, TypeError),
        ({"revision_window": -1}, ValueError),
        ({"revision_window": True}, TypeError),
        ({"lag": "1m"}, ValueError),
        ({"lag": 1.5}, TypeError),
        ({"lag": timedelta(days=-1)}, ValueError),
        ({"lag": np.timedelta64("NaT", "D")}, TypeError),
        ({"expire": pd.DateOffset(day=5)}, TypeError),
        ({"expire": pd.offsets.CustomBusinessDay(holidays=["2024-01-01"])}, TypeError),
    ],
)
def test_panel_rejects_invalid_timing_argument(options, error):
    with pytest.raises(error, match=f"{next(iter(options))} must"):
        qs.Panel("square", **options)


@pytest.mark.parametrize("frequency", ["MS", "ME"])
@pytest.mark.parametrize(
    "lag",
    [
        "2mo",
        pd.DateOffset(months=2),
        pd.offsets.MonthEnd(2),
        relativedelta(months=2),
        np.timedelta64(2, "M"),
    ],
)
def test_lag_in_months_follows_calendar(frequency, lag):
    times = pd.date_range("2023-11-01", periods=14, freq=frequency, tz="America/New_York")
    assert count_learned(times, lag=lag) == list_expected_counts(14, 3)


@pytest.mark.parametrize("lag", ["2bd", pd.offsets.BDay(2)])
def test_lag_in_business_days_skips_weekends(lag):
    assert count_learned(CALENDARS["business days"], lag=lag) == list_expected_counts(16, 3)


@pytest.mark.parametrize("start", ["2024-03-28", "2024-10-24"])
@pytest.mark.parametrize("kind", [*KINDS, "text"])
def test_lag_in_days_follows_local_clock(start, kind):
    times = pd.date_range(start, periods=9, tz="Europe/Berlin")
    if kind == "text":
        times, kind = times.astype(str), "pandas"
    expected, lag = list_expected_counts(8, 2), timedelta(days=1)
    assert count_learned(times[1:], kind=kind, lag=lag) == expected
    assert count_learned(times[1:], times[:-1], kind, lag=lag) == expected
    table = make_counting_table(ds=times[1:], cutoff=times[:-1])
    assert decode_counts(issue_by_time(make_counting_panel(lag=lag), table)) == expected


def test_lag_in_hours_is_elapsed_time():
    times = pd.date_range("2024-10-26", periods=4, tz="Europe/Berlin")
    # October 27 has 25 hours.
    assert count_learned(times, lag="24h") == [0, 0, 2, 2]


@pytest.mark.parametrize(
    "times",
    [
        *(
            pd.period_range("2023-11-01", periods=4, freq=f)
            for f in ["h", "D", "W", "M", "Q-JUN", "Y"]
        ),
        pd.period_range("2023-12-20", periods=4, freq="W").astype(str),
        ["2023Q3", "2023Q4", "2024Q1", "2024-Q2"],
        ["Q3 2023", "Q4 2023", "Q1 2024", "Q2 2024"],
        ["2020-W52", "2020-W53", "2021-W01", "2021-W02"],
        [
            "2024-10-26T23:30:00Z",
            "2024-10-27 02:30+02:00",
            "2024-10-27 02:00+0100",
            "2024-10-26 21:00-05",
        ],
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_periods_and_labels_are_valid_times(times, kind):
    assert count_learned(times[:0:-1], times[-2::-1], kind) == [2, 1, 0]


@pytest.mark.parametrize(
    "times", [["2024-05", "2024Q1"], ["2024-01-01T00:00Z", "2024-01-02T00:00"]]
)
def test_time_text_raises_on_mixed_formats(times):
    with pytest.raises(TypeError, match=f"one format.*got '{times[1]}'"):
        count_learned(times, steps_ahead=1)


@pytest.mark.parametrize("form", ["period", "label", "interval"])
def test_period_is_known_only_after_end(form):
    months = pd.period_range("2024-01", periods=4, freq="M")
    forms = {
        "period": months,
        "label": months.astype(str),
        "interval": months.strftime("%Y-%m-01/%Y-%m-%d"),
    }
    cutoffs = pd.to_datetime(["2023-12-31", "2024-01-30", "2024-02-29", "2024-03-01"])
    assert count_learned(forms[form], cutoffs, by=[]) == [0, 0, 2, 2]


def test_date_is_unknown_during_own_day():
    days = pl.date_range(date(2024, 1, 2), date(2024, 1, 5), eager=True)
    table = pl.DataFrame({"ds": days, "y": 0.0, "a": 0.0, "b": 1.0})
    table = table.with_columns(cutoff=pl.col("ds").cast(pl.Datetime) - timedelta(hours=15))
    assert decode_counts(make_counting_panel().backtest(table)) == [0, 0, 1, 2]


def test_daily_job_may_mix_dates_and_datetimes():
    days, panel = pd.date_range("2024-01-01", periods=4), make_counting_panel()
    table = make_counting_table(ds=days[1:], cutoff=days[:-1])
    panel.backtest(pl.from_pandas(table[:1]).cast({"ds": pl.Date, "cutoff": pl.Date}))
    assert decode_counts(issue_by_time(panel, table[1:])) == [1, 2]


def test_issue_accepts_period_as_cutoff():
    quarters, panel = pd.period_range("2024Q1", periods=3, freq="Q"), make_counting_panel()
    table = make_counting_table(ds=quarters[1:])
    panel.issue(table[:1], cutoff=quarters[0])
    panel.observe(table[:1])
    assert decode_counts(panel.issue(table[1:], cutoff=quarters[1])) == [1]


@pytest.mark.parametrize("by", [None, ["unique_id"], []])
def test_cutoff_never_knows_time_that_is_still_forecast(by):
    cutoffs, horizons = (grid.ravel() for grid in np.meshgrid(range(0, 84, 7), [-3, 4, 11]))
    table = make_counting_table(unique_id="s", cutoff=cutoffs, ds=cutoffs + horizons)
    is_known = table["ds"].to_numpy() < cutoffs[:, None] - 3
    if by is None:
        is_known &= np.equal.outer(horizons, horizons)
    panel, expected = make_counting_panel(lag=1, by=by), is_known.sum(axis=1).tolist()
    job = panel.fresh()
    job.observe(table)
    issued = pd.concat(job.issue(rows) for _, rows in table.groupby("cutoff")).sort_index()
    assert decode_counts(issued) == expected
    assert decode_counts(panel.backtest(table)) == expected


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize(
    ("frequency", "lead", "steps_ahead"),
    [
        ("D", pd.DateOffset(hours=15), 2),
        ("D", pd.DateOffset(days=1), 1),
        ("MS", pd.DateOffset(days=15), 2),
        ("MS", pd.DateOffset(days=1), 1),
        ("MS", pd.DateOffset(months=1), 1),
        ("QS", pd.DateOffset(days=45), 2),
        ("QS-FEB", pd.DateOffset(days=45), 2),
        ("3MS", pd.DateOffset(months=1), 1),
        ("h", pd.DateOffset(minutes=30), 1),
    ],
)
def test_datetimes_at_period_starts_are_known_after_the_period(frequency, lead, steps_ahead, zone):
    times = pd.date_range("2024-10-01", periods=30, freq=frequency, tz=zone)
    expected = list_expected_counts(len(times), steps_ahead)
    assert count_learned(times, times - lead) == expected
    assert count_learned(times, times - lead, lag=0) == list_expected_counts(len(times), 1)
    table = make_counting_table(ds=times, cutoff=times - lead)
    assert decode_counts(issue_by_time(make_counting_panel(), table)) == expected


@pytest.mark.parametrize("times", [pd.date_range("2024-01-01", periods=3), range(3)])
def test_table_order_is_rejected_if_times_go_back_within_a_series(times):
    table = make_counting_table(unique_id=list("aaabbb"), ds=[*times, *times])
    panel = make_counting_panel(time_col=None, experts=["a", "b"])
    assert decode_counts(panel.backtest(table)) == [0, 1, 2, 0, 1, 2]
    with pytest.raises(ValueError, match="'ds' goes back in time at row 1"):
        panel.backtest(table[::-1])
