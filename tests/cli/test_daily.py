"""The daily job from the shell."""

from pathlib import Path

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
    read_summary,
    run_expecting_error,
    run_expecting_success,
    save_table,
)

JOB = "--state job.npz"


def save_day(table, number, name="new.csv"):
    return save_table(table[number : number + 1].drop(columns="y"), name)


@pytest.mark.parametrize("as_of", [False, True])
def test_daily_jobs_equal_backtest(as_of):
    table = make_cross_validation(8)
    expected = qs.Panel("square", rule="boa").backtest(table)["combined"]
    for number, (today, rows) in enumerate(table.groupby("cutoff")):
        kind = ["csv", "parquet"][number % 2]
        if number:
            outcomes = table[table["ds"] == today][["unique_id", "ds", "y"]]
            run_expecting_success(f"observe {save_table(outcomes, f'outcomes.{kind}')} {JOB}")
        new = save_table(rows.drop(columns=["y", "cutoff"] if as_of else "y"), f"new.{kind}")
        options = f"--target y --rule boa {f'--as-of {today.date()}' * as_of}"
        result = read_output(f"issue {new} {JOB} {options}")
        assert_allclose(result["combined"], expected[rows.index], 1e-10)


def test_job_resumes_from_run_and_is_idempotent():
    table = make_series()
    expected = read_output(f"run {save_table(table)} {ONE_STEP}")["combined"]
    run_expecting_success(
        f"run {save_table(table[:28].assign(price=2.5))} {ONE_STEP} --exclude price {JOB}"
    )
    for _ in range(2):
        issued = read_summary(f"issue {save_day(table.assign(price=2.5), 28)} {JOB}")
        assert issued["forecasts"] == [
            {"date": "2024-01-29", "combined": pytest.approx(expected[28])}
        ]
    outcomes = save_table(table[28:29][["date", "y"]])
    assert [read_summary(f"observe {outcomes} {JOB}")["new"] for _ in range(2)] == [1, 0]
    assert read_output(f"issue {save_day(table, 29)} {JOB}")["combined"][0] == pytest.approx(
        expected[29]
    )
    status = read_summary(f"status {JOB}")
    assert (status["scored"], status["pending"], status["experts"]) == (29, 1, ["a", "b"])


def test_issue_resumes_state_saved_in_python():
    table = make_series().rename(columns={"date": "ds"}).assign(unique_id=7)
    expected = qs.Panel("square", steps_ahead=1).backtest(table)["combined"][29]
    panel = qs.Panel("square", steps_ahead=1)
    panel.backtest(table[:29])
    panel.save("job.npz")
    assert read_output(f"issue {save_day(table, 29)} {JOB}")["combined"][0] == pytest.approx(
        expected
    )


def test_issue_warns_on_new_and_absent_models():
    table = make_series()
    run_expecting_success(f"run {save_table(table[:20])} {ONE_STEP} {JOB}")
    table = table.rename(columns={"b": "c"})
    warnings = run_expecting_success(f"issue {save_day(table, 20)} {JOB}").stderr
    assert "no column for 'b'" in warnings
    assert "'c': not among this job's experts" in warnings
    assert read_summary(f"issue {save_day(table, 21)} {JOB} --join")["experts"] == ["a", "b", "c"]


def test_class_job_learns_and_expires_forecasts():
    def save_forecasts(t):
        return save_table(
            pd.DataFrame({"t": [t], "a_dry": 0.8, "a_wet": 0.2, "b_dry": 0.2, "b_wet": 0.8})
        )

    command = f"{JOB} --target sky --loss log --rule aa --expire 2"
    run_expecting_success(f"issue {save_forecasts(1)} {command}")
    run_expecting_success(f"observe {save_table(pd.DataFrame({'t': [1], 'sky': 'dry'}))} {JOB}")
    assert read_output(f"issue {save_forecasts(2)} {command}")["combined_dry"][0] == pytest.approx(
        0.68
    )
    run_expecting_success(f"issue {save_forecasts(9)} {command}")
    # The forecast for t=2 has expired; those for 9 and 10 are pending.
    assert read_summary(f"issue {save_forecasts(10)} {command}")["pending"] == 2


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"run in.csv {ONE_STEP}", "exists"),
        ("issue new.csv --rule boa", "another --rule"),
        ("issue new.csv --target z --lag 1d", "another --lag and --target"),
        ("issue new.csv --steps-ahead 2", "another --steps-ahead"),
        ("issue new.csv --revision-window 3", "another --revision-window"),
        ("issue new.csv --as-of 2024-01-20", "without cutoffs"),
        ("issue new.csv --out job.npz", "would overwrite"),
        ("issue changed.csv", "conflicting values of 'a' for date=2024-01-21"),
        ("issue typo.csv", "'5O' is not a number"),
        ("observe twice.csv", "conflicting outcomes"),
        ("observe new.csv", "no column 'y'"),
    ],
)
def test_state_is_unchanged_after_error(command, cause):
    table = make_series()
    run_expecting_success(f"run {save_table(table[:20])} {ONE_STEP} {JOB}")
    run_expecting_success(f"issue {save_day(table, 20)} {JOB}")
    save_day(table.assign(a=1.5), 20, "changed.csv")
    save_day(table.assign(a="5O"), 21, "typo.csv")
    save_table(pd.DataFrame({"date": "2024-01-21", "y": [4, 6]}), "twice.csv")
    before = Path("job.npz").read_bytes()
    assert cause in run_expecting_error(f"{command} {JOB}")
    assert Path("job.npz").read_bytes() == before


def test_issue_raises_on_absent_or_foreign_state():
    new = save_day(make_series(), 0)
    assert "no state file" in run_expecting_error(f"issue {new} {JOB}")
    Path("job.npz").write_text("user data")
    assert "not a quasisum state file" in run_expecting_error(f"issue {new} {JOB} --target y")
    assert Path("job.npz").read_text() == "user data"


def interrupt_first_save(monkeypatch, command):
    """Run another job to completion just before the next save."""
    save_state = qs.Panel.save

    def save_after_command(*arguments, **options):
        monkeypatch.setattr(qs.Panel, "save", save_state)
        run_expecting_success(command)
        save_state(*arguments, **options)

    monkeypatch.setattr(qs.Panel, "save", save_after_command)


@pytest.mark.parametrize("has_state", [False, True])
def test_concurrent_jobs_both_update_state(monkeypatch, has_state):
    def build_command(name):
        path = save_day(make_series().assign(unique_id=name), 0, f"{name}.csv")
        return f"issue {path} {JOB} --target y"

    if has_state:
        run_expecting_success(build_command("first"))
    interrupt_first_save(monkeypatch, build_command("north"))
    run_expecting_success(build_command("south"))
    assert qs.load("job.npz").pending == 2 + has_state


def test_run_keeps_state_created_concurrently(monkeypatch):
    interrupt_first_save(monkeypatch, f"issue {save_day(make_series(), 0)} {JOB} --target y")
    assert "another job" in run_expecting_error(f"run {save_table(make_series())} {ONE_STEP} {JOB}")
    assert qs.load("job.npz").pending == 1


def test_issue_keeps_output_on_stale_retry():
    table = make_series()
    run_expecting_success(f"run {save_table(table[:20])} {ONE_STEP} {JOB} --revision-window 0")
    retry = f"issue {save_day(table, 20, 'old.csv')} {JOB} --out out.csv"
    run_expecting_success(retry)
    run_expecting_success(f"observe {save_table(table[20:21])} {JOB}")
    run_expecting_success(f"issue {save_day(table, 21)} {JOB}")
    before = Path("out.csv").read_bytes(), Path("job.npz").read_bytes()
    assert "no row could be combined" in run_expecting_error(retry)
    assert (Path("out.csv").read_bytes(), Path("job.npz").read_bytes()) == before
    message = run_expecting_error(f"issue {save_day(table.assign(c=1.5), 21)} {JOB} --join")
    assert "--replace" in message


def test_job_keeps_listed_expert_with_key_name():
    table = make_series().assign(season=50, combined_loss=49.5)
    assert read_summary(f"run {save_table(table)} {ONE_STEP}")["experts"] == ["a", "b"]
    run_expecting_success(f"run {save_table(table[:20])} {ONE_STEP} --experts a,season {JOB}")
    assert read_summary(f"issue {save_day(table, 20)} {JOB}")["experts"] == ["a", "season"]


def test_run_replaces_state_with_overwrite():
    run_expecting_success(f"run {save_table(make_series(20))} {ONE_STEP} {JOB}")
    run_expecting_success(f"run {save_table(make_series(10))} {ONE_STEP} {JOB} --overwrite")
    assert read_summary(f"status {JOB}")["scored"] == 10


def test_daily_jobs_equal_backtest_with_steps_ahead():
    table = make_series(10).assign(date=pd.bdate_range("2024-01-01", periods=10))
    expected = compute_combined(table, "--target y --steps-ahead 3")
    run_expecting_success(f"run {save_table(table[:5])} --target y --delay 2 {JOB}")
    for index in range(5, 10):
        result = read_output(f"issue {save_day(table, index)} {JOB} --steps-ahead 3")
        assert result["combined"][0] == pytest.approx(expected[index])
        run_expecting_success(f"observe {save_table(table[index : index + 1])} {JOB}")


def test_issue_replaces_row_on_request():
    table = make_series()
    corrected = table.assign(a=table["a"].where(table.index != 20, 47.5))
    expected = compute_combined(corrected)
    run_expecting_success(f"run {save_table(table[:20])} {ONE_STEP} {JOB}")
    run_expecting_success(f"issue {save_day(table, 20)} {JOB}")
    command = f"issue {save_day(corrected, 20)} {JOB}"
    assert "--replace" in run_expecting_error(command)
    assert read_output(f"{command} --replace")["combined"][0] == pytest.approx(expected[20])


@pytest.mark.parametrize(("window", "count"), [(8, "revised"), (1, "too_late")])
def test_observe_applies_revision_within_window(window, count):
    table = make_series()
    revised = table.assign(y=table["y"].where(table.index != 15, 44.5))
    # Under this rule the weights do not depend on the predictions that were issued.
    options = f"{ONE_STEP} --rule ewa:0.01,gradient=false"
    expected = compute_combined(revised if count == "revised" else table, options)
    options += f" {JOB} --revision-window {window}"
    run_expecting_success(f"run {save_table(table[:20])} {options}")
    assert read_summary(f"observe {save_table(revised[15:16])} {JOB}")[count] == 1
    result = read_output(f"issue {save_day(table, 20)} {JOB}")
    assert result["combined"][0] == pytest.approx(expected[20])


def test_observe_stores_outcome_before_forecast():
    table = make_series()
    expected = compute_combined(table)
    run_expecting_success(f"run {save_table(table[:20])} {ONE_STEP} {JOB}")
    assert "1 stored" in run_expecting_success(f"observe {save_table(table[20:21])} {JOB}").stdout
    for index in (20, 21):
        result = read_output(f"issue {save_day(table, index)} {JOB}")
        assert result["combined"][0] == pytest.approx(expected[index])


def test_observe_accepts_table_without_rows():
    run_expecting_success(f"run {save_table(make_series())} {ONE_STEP} {JOB}")
    assert read_summary(f"observe {save_table(make_series()[:0])} {JOB}")["new"] == 0


def test_job_reuses_date_order_and_decimal_mark():
    table = make_series(35).round({"y": 2, "a": 3, "b": 3})
    expected = compute_combined(table)
    style = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y"}
    run_expecting_success(f"run {save_table(table[:32], **style)} {ONE_STEP} {JOB}")
    for index in (32, 33, 34):
        path = save_table(table[index : index + 1].drop(columns="y"), float_format="%.3f", **style)
        assert read_output(f"issue {path} {JOB}")["combined"][0] == pytest.approx(expected[index])
        path = save_table(table[index : index + 1][["date", "y"]], **style)
        assert read_summary(f"observe {path} {JOB}")["new"] == 1


def test_job_ignores_decimal_mark_of_other_separator():
    table = make_series()
    run_expecting_success(f"run {save_table(table[:20], sep=';', decimal=',')} {ONE_STEP} {JOB}")
    path = save_day(table.assign(a=50.125, b=50.125), 20)
    assert read_output(f"issue {path} {JOB}")["combined"][0] == pytest.approx(50.125)


def test_job_discards_date_order_after_conflicting_file():
    table = make_series(35)
    run_expecting_success(f"run {save_table(table[:20], date_format='%d/%m/%Y')} {ONE_STEP} {JOB}")
    run_expecting_success(f"issue {save_table(table[20:21], date_format='%m/%d/%Y')} {JOB}")
    path = save_table(table[33:34], date_format="%m/%d/%Y")
    assert "--date-format" in run_expecting_error(f"issue {path} {JOB}")


@pytest.mark.parametrize(("first_id", "later_id"), [("7", "7.0"), ("S\u00fcd", "Su\u0308d")])
def test_observe_matches_id_by_value(first_id, later_id):
    table = make_series()
    path = save_day(table.assign(unique_id=first_id), 0)
    run_expecting_success(f"issue {path} {JOB} --target y")
    path = save_table(table[:1].assign(unique_id=later_id))
    assert read_summary(f"observe {path} {JOB}")["new"] == 1


def test_job_reuses_order_of_date_format():
    table = make_series(12)
    path = save_table(table[:10], date_format="%d/%m/%Y")
    run_expecting_success(f"run {path} {ONE_STEP} {JOB} --date-format %d/%m/%Y")
    run_expecting_success(f"issue {save_table(table[10:11], date_format='%d/%m/%Y')} {JOB}")
    assert read_summary(f"observe {save_table(table[10:11])} {JOB}")["new"] == 1
