"""Time columns, their spellings, and the options that say when forecasts were made."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from support.shell import (
    ONE_STEP,
    compute_combined,
    make_cross_validation,
    make_series,
    read_output,
    run_expecting_error,
    run_expecting_success,
    save_table,
)

MONTHS = pd.period_range("2023-01", periods=30, freq="M")
QUARTERS = pd.period_range("2020Q1", periods=30, freq="Q")
HOURS = pd.date_range("2024-10-26 12:00", periods=30, freq="h", tz="Europe/Paris")
CALENDAR_PARTS = [
    {"year": 2000 + np.arange(30) // 12, "month": 1 + np.arange(30) % 12},
    {"year": MONTHS.year, "month": MONTHS.strftime("%b")},
    {"month": MONTHS.strftime("%Y%m")},
    {"time": np.arange(30) / 4},
    {"season": [f"{1990 + n}/{1991 + n}" for n in range(30)]},
]


def compute_expected(table, delay=0):
    return qs.Aggregator("square").run(table[["a", "b"]], table["y"], delay=delay).predictions


def replace_times(**columns):
    return make_series().drop(columns="date").assign(**columns)


@pytest.mark.parametrize(
    "times", [{"date": make_series()["date"]}, {"t": range(30)}, *CALENDAR_PARTS]
)
def test_run_raises_without_stated_timing(times):
    message = run_expecting_error(f"run {save_table(replace_times(**times))} --target y")
    assert "--steps-ahead" in message
    assert "--lag" not in message


def test_timing_error_suggests_other_date_column():
    path = save_table(make_series().assign(made="2023-12-01"))
    assert "--cutoff (perhaps 'made')" in run_expecting_error(f"run {path} --target y")


@pytest.mark.parametrize(
    ("option", "delay"),
    [
        ("--cutoff none", 0),
        ("--lag 0", 0),
        ("--delay 0", 0),
        ("--delay 3", 3),
        ("--steps-ahead 4", 3),
    ],
)
def test_timing_option_counts_rows_on_business_days(option, delay):
    table = make_series().assign(date=pd.bdate_range("2024-01-01", periods=30))
    assert_allclose(compute_combined(table, f"--target y {option}"), compute_expected(table, delay))


@pytest.mark.parametrize(
    ("times", "lag", "delay"),
    [
        (MONTHS.to_timestamp(), "2mo", 2),
        (MONTHS, "2mo", 2),
        (QUARTERS, "3mo", 1),
        (pd.date_range("2024-01-07", periods=30, freq="W"), "2w", 2),
        (pd.date_range("2024-03-15", periods=30, tz="Europe/Paris"), "1d", 1),
        (pd.date_range("2024-10-15", periods=30, tz="Europe/Paris"), "1d", 1),
    ],
)
def test_lag_is_calendar_duration(times, lag, delay):
    table = replace_times(date=times)
    assert_allclose(
        compute_combined(table, f"--target y --lag {lag}"), compute_expected(table, delay)
    )


def test_steps_ahead_raises_with_cutoff():
    path = save_table(make_cross_validation())
    assert "'cutoff' gives one" in run_expecting_error(f"run {path} --target y --steps-ahead 2")


def test_horizon_column_needs_cutoff_or_steps_ahead():
    table = make_series().assign(horizon=3)
    assert "not one step ahead" in run_expecting_error(f"run {save_table(table)} --target y")
    assert_allclose(compute_combined(table, "--target y --delay 2"), compute_expected(table, 2))
    assert "--steps-ahead" in run_expecting_error("run in.csv --target y --lag 1d")
    assert "too short" in run_expecting_success("run in.csv --target y --delay 1").stderr


@pytest.mark.parametrize(
    "times",
    [
        {"year": range(1990, 2020)},
        {"t": range(30)},
        {"timestamp": 1_700_000_000_000_000_000 + np.arange(30)},
        {"ts": HOURS},
        {"Datum": [f"{day}. März 2024" for day in range(1, 31)]},
        {"fecha": [f"{day} de enero de 2024" for day in range(1, 31)]},
        {"MESS_DATUM": 20240101 + np.arange(30)},
        *(
            {"when": pd.date_range("2024-01-13", periods=30, freq="h").strftime(f)}
            for f in ("%Y-%m-%d %H", "%m/%d/%Y %I %p", "%a %b %d %H:%M:%S %Y")
        ),
        {"ts": HOURS.strftime("%d %b %Y %I:%M %p %z")},
        {"quarter": QUARTERS},
        {"when": QUARTERS.strftime("Q%q %Y")},
        {"when": pd.period_range("2023-10-02", periods=30, freq="W")},
        {"week": pd.date_range("2023-10-02", periods=30, freq="7D").strftime("%G-W%V")},
        *({"when": MONTHS.strftime(f)} for f in ("%Y-%m", "%m/%Y", "%b %Y", "%b-%y", "%YM%m")),
    ],
    ids=lambda times: str(next(iter(times.values()))[0]),
)
def test_run_sorts_newest_first_table(times):
    table = replace_times(**times)
    assert_allclose(compute_combined(table[::-1])[::-1], compute_expected(table))


@pytest.mark.parametrize(
    "date_format",
    [
        *(
            "%d/%m/%Y",
            "%m/%d/%Y",
            "%d.%m.%Y",
            "%d-%m-%y",
            "%m/%d/%y",
            "%Y/%m/%d",
            "%Y%m%d",
            "%d%m%Y",
        ),
        *("%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y", "%d%b%Y", "%d/%m/%Y %H:%M"),
        *("%m/%d/%Y %I:%M:%S %p", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y%m%dT%H%M%S", "%Y年%m月%d日"),
    ],
)
def test_run_reads_unambiguous_date_spelling(date_format):
    table = make_series().assign(date=pd.date_range("2023-12-20", periods=30))
    actual = compute_combined(table[::-1], "--target y --lag 2d", date_format=date_format)
    assert_allclose(actual[::-1], compute_expected(table, 2))


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y"])
def test_ambiguous_dates_need_date_format(date_format):
    table = make_series(12)[::-1]
    path = save_table(table, date_format=date_format)
    message = run_expecting_error(f"run {path} {ONE_STEP}")
    assert all(part in message for part in ("line 2", "2024-01-12", "2024-12-01", "--date-format"))
    actual = read_output(f"run {path} --target y --lag 1d --date-format {date_format}")["combined"]
    assert_allclose(actual[::-1], compute_expected(table[::-1], 1))


def test_cutoff_column_disambiguates_time_column():
    table = make_cross_validation()  # Only the cutoffs have a day above 12.
    actual = compute_combined(table, "--target y", date_format="%d/%m/%Y")
    assert actual == compute_combined(table, "--target y")


@pytest.mark.parametrize(
    ("dates", "cause"),
    [
        (["13/01/2024", "01/14/2024"], "line 3: '01/14/2024' has day and month in another order"),
        (["2024-01-01", "2024-02-31"], "line 3: '2024-02-31' is not a date"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], "UTC offset"),
        (["31/12/68", "31/12/69"], "century"),
        (["Jan-05", "Jan-12"], "a year or a day"),
    ],
)
def test_inconsistent_dates_error_names_cause(dates, cause):
    path = save_table(make_series(2).assign(date=dates))
    assert cause in run_expecting_error(f"run {path} {ONE_STEP} --time date")


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_periods_work_with_cutoffs(name):
    table = replace_times(ds=QUARTERS, cutoff=QUARTERS - 2)
    assert_allclose(compute_combined(table, "--target y", name=name), compute_expected(table, 1))


@pytest.mark.parametrize(
    "frequency", ["Y", "Y-JUN", "Q", "Q-MAR", "M", "W", "W-WED", "D", "h", "min"]
)
def test_parquet_periods_start_as_in_pandas(frequency):
    periods = pd.period_range("1969-11-20", periods=30, freq=frequency)
    path = save_table(replace_times(date=periods), "in.parquet")
    run_expecting_success(f"run {path} {ONE_STEP} --out out.parquet")
    assert pd.read_parquet("out.parquet")["date"].to_list() == periods.to_list()
    actual = read_output(f"run {path} {ONE_STEP}")["date"]
    starts = [pd.Period(label.partition("/")[0]).start_time for label in actual]
    assert starts == periods.start_time.to_list()


def test_parquet_duration_is_valid_horizon():
    table = make_cross_validation()
    with_horizon = table.assign(horizon=table["ds"] - table["cutoff"])
    actual = compute_combined(with_horizon, "--target y --rule boa", name="in.parquet")
    assert actual == compute_combined(table, "--target y --rule boa")


@pytest.mark.parametrize("times", CALENDAR_PARTS)
def test_table_order_raises_on_reversed_calendar(times):
    table = replace_times(**times)
    assert_allclose(compute_combined(table), compute_expected(table))
    assert "goes back in time" in run_expecting_error(f"run {save_table(table[::-1])} {ONE_STEP}")


@pytest.mark.parametrize("name", ["date", "played"])
@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d/%m/%Y"])
def test_time_none_raises_on_newest_first_table(name, date_format):
    table = make_series(10).rename(columns={"date": name})[::-1]
    command = f"run {save_table(table, date_format=date_format)} --target y --time none"
    assert "goes back in time at line 3" in run_expecting_error(command)
    assert_allclose(read_output(f"{command} --exclude {name}")["combined"], compute_expected(table))


def test_advice_for_repeated_dates_has_no_look_ahead():
    table = make_series(12).assign(date=lambda t: t["date"][t.index // 2 * 2].to_numpy())
    table = table.assign(home=list("ABCDEFGHIJKL"))[::-1]
    message = run_expecting_error(f"run {save_table(table)} {ONE_STEP}")
    assert "--by none" in message
    assert "--time none" not in message
    options = f"{ONE_STEP} --id home --by none"
    changed = table.assign(y=table["y"] + (table["date"] >= "2024-01-07"))
    assert compute_combined(changed, options)[4:] == compute_combined(table, options)[4:]
    assert compute_combined(changed, options)[:4] != compute_combined(table, options)[:4]


@pytest.mark.parametrize(
    "times",
    [
        {"when": ["2024-01-02 10:00 CET", "2024-01-01 10:00 CET"]},
        {"when": ["5 marca 2024", "4 marca 2024"]},
        {"week": ["2024-45", "2024-44"]},
        {"date": ["day two", "day one"]},
    ],
)
def test_unsupported_time_spelling_is_error(times):
    path = save_table(make_series(2).drop(columns="date").assign(**times))
    assert "--date-format" in run_expecting_error(f"run {path} {ONE_STEP}")


def test_cyclic_weeks_keep_table_order():
    table = replace_times(week=(np.arange(30) + 40) % 52)
    assert_allclose(compute_combined(table), compute_expected(table))


@pytest.mark.parametrize("date_format", ["%d%m%y", "%m%d%y", "%y/%m/%d"])
def test_ambiguous_two_digit_years_work_with_the_advised_format(date_format):
    table = make_series(60).assign(date=pd.date_range("2023-12-10", periods=60))
    table = table[22:50] if date_format == "%y/%m/%d" else table
    expected = compute_combined(table)
    table = table.assign(date=table["date"].dt.strftime(date_format))
    path = save_table(table)
    assert date_format in run_expecting_error(f"run {path} {ONE_STEP}")
    actual = compute_combined(table[::-1], f"{ONE_STEP} --date-format {date_format}")[::-1]
    assert actual == expected


def test_two_digit_years_do_not_match_a_format_with_four():
    table = make_series(5).assign(date=lambda table: table["date"].dt.strftime("%d/%m/%y"))
    arguments = f"run {save_table(table)} {ONE_STEP} --date-format %d/%m/%Y"
    assert "does not match --date-format" in run_expecting_error(arguments)


@pytest.mark.parametrize("date_format", ["%Y_%m_%d", "%d.%m.%Y %H.%M", "%d.%m.%Y %H.%M.%S"])
def test_underscores_and_clocks_with_periods_are_parsed(date_format):
    table = make_series()
    exported = table.assign(date=table["date"].dt.strftime(date_format))
    assert compute_combined(exported[::-1])[::-1] == compute_combined(table)


def test_table_order_is_rejected_if_the_only_date_column_is_shuffled():
    path = save_table(
        make_series().rename(columns={"date": "Datum"}).sample(frac=1, random_state=0)
    )
    assert "'Datum' goes back in time" in run_expecting_error(f"run {path} {ONE_STEP} --time none")
