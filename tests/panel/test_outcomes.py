"""Early, late, revised and versioned outcomes; replaced, misdated and expired forecasts."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from quasisum.panel import Observed
from support.tables import (
    KEY,
    MODELS,
    compute_expected,
    decode_counts,
    make_counting_panel,
    make_counting_table,
    make_forecast_table,
    run_daily_jobs,
    snapshot_state,
)

EWA = qs.rules.EWA(eta=0.3, gradient=False)


def reload(panel):
    return pickle.loads(pickle.dumps(panel))


def make_rows(cutoff, unique_id="s", horizon=1, **columns):
    table = make_counting_table(
        unique_id=np.atleast_1d(unique_id), cutoff=cutoff, ds=cutoff + horizon
    )
    return table.assign(**columns)


def run_jobs(panel, cutoffs, unique_id="s"):
    """Observe the outcome of each cutoff's own time, then issue. Return the last result."""
    for cutoff in cutoffs:
        panel.observe(make_rows(cutoff - 1, unique_id))
        result = panel.issue(make_rows(cutoff, unique_id))
    return result


@pytest.mark.parametrize(
    ("by", "split"),
    [(None, "cutoff"), (None, "all"), ([], "cutoff"), ([], "all"), (["horizon"], "horizon")],
)
def test_outcomes_before_first_issue_match_backtest(by, split):
    table, panel = make_forecast_table(cutoffs=14), qs.Panel("square", by=by, lag=1)
    reference = panel.fresh()
    expected = reference.backtest(table)["combined"]
    assert panel.observe(table) == Observed(early=48)
    assert panel.observe(table) == Observed(repeated=48)
    panel = reload(panel)
    batches = {
        "cutoff": table["cutoff"],
        "horizon": table["ds"] - table["cutoff"],
        "all": table["y"] * 0,
    }
    for _, rows in table.groupby(batches[split]):
        assert_allclose(panel.issue(rows)["combined"], expected[rows.index], rtol=1e-10)
    assert panel.pending == 0
    pd.testing.assert_frame_equal(panel.summary(), reference.summary(), rtol=1e-10)


def test_outcomes_wait_while_forecast_job_is_down():
    panel = make_counting_panel(expire=3)
    run_jobs(panel, range(3))
    panel.observe(make_rows(2))
    for cutoff in range(3, 80):
        assert panel.observe(make_rows(cutoff, y=9.0)) == Observed(early=1)
    table = make_counting_table(unique_id="s", cutoff=range(3, 80), ds=range(4, 81))
    assert panel.observe(table) == Observed(revised=77)
    assert decode_counts(reload(panel).issue(table)) == list(range(3, 80))


def test_backtest_keeps_later_outcomes_for_issue():
    table, panel = make_counting_table(cutoff=range(6), ds=range(1, 7)), make_counting_panel()
    panel.backtest(table[:3].drop(columns="y"), table)
    assert decode_counts(panel.issue(table[3:])) == [3, 4, 5]


def test_class_outcomes_before_first_issue_are_matched_by_label():
    table = pd.DataFrame({"cutoff": [0, 1, 2], "ds": [1, 2, 3], "y": ["sun", "sun", "rain"]})
    table = table.assign(a_rain=0.2, a_sun=0.8, b_rain=0.7, b_sun=0.3)
    panel = qs.Panel("log")
    panel.observe(table[:2])
    expected = panel.fresh().backtest(table)
    pd.testing.assert_frame_equal(reload(panel).issue(table), expected)


@pytest.mark.parametrize(("expire", "job_count"), [(None, 70), (3, 12)])
def test_outcomes_of_unknown_series_are_bounded(expire, job_count):
    panel, sizes = make_counting_panel(expire=expire), []
    for cutoff in range(job_count + 3):
        panel.issue(make_rows(cutoff))
        panel.observe(make_rows(cutoff, ["s", "never forecast"]))
        if cutoff >= job_count:
            sizes.append([shape for shape, _ in snapshot_state(panel)[1].values()])
    assert sizes[0] == sizes[-1]


@pytest.mark.parametrize("by", [None, []])
@pytest.mark.parametrize("start", ["backtest", "jobs"])
def test_revision_within_window_corrects_later_predictions(by, start):
    table = make_forecast_table(cutoffs=16).sort_values(KEY, ignore_index=True)
    mistyped = table.assign(y=table["y"] + 100 * (table["ds"] == 7))[table["cutoff"] < 12]
    panel = qs.Panel("square", rule=EWA, by=by)
    if start == "backtest":
        panel.backtest(mistyped)
    else:
        run_daily_jobs(panel, mistyped)
    panel = reload(panel)
    assert panel.observe(table[table["ds"] == 7]) == Observed(revised=3)
    _, issued = run_daily_jobs(panel, table[table["cutoff"] >= 12])
    expected = compute_expected(table, ["unique_id", "horizon"] if by is None else by)
    assert_allclose(issued["combined"], expected[issued.index], rtol=1e-9)


def test_summary_scores_issued_predictions_after_revision():
    table, panel = make_forecast_table(series=1), qs.Panel("square")
    issued = panel.backtest(table.assign(y=table["y"] + 100 * (table["ds"] == 7)))
    panel.observe(table)
    losses = issued[["combined", *MODELS]].sub(table["y"], axis=0) ** 2
    assert_allclose(panel.summary()["mean_loss"].drop(1), losses.mean())


@pytest.mark.parametrize("window", [0, 1, 3])
def test_observe_distinguishes_old_revision_from_repeat(window):
    panel = make_counting_panel(revision_window=window)
    run_jobs(panel, range(30))
    history = make_counting_table(unique_id="s", ds=range(1, 30))
    weights, panel = panel.weights(), reload(panel)
    assert panel.observe(history) == Observed(repeated=29)
    assert panel.observe(history[:5].assign(y=1.0)) == Observed(too_late=5)
    pd.testing.assert_frame_equal(panel.weights(), weights)
    assert panel.observe(history.assign(y=1.0)) == Observed(revised=window, too_late=29 - window)
    assert panel.observe(make_rows(-9)) == Observed(ignored=1)


def test_late_outcome_has_full_revision_window():
    panel = make_counting_panel(revision_window=2)
    for cutoff in range(10):
        panel.issue(make_rows(cutoff))
    assert panel.observe(make_rows(0, y=5.0)) == Observed(new=1)
    for cutoff in (10, 11):
        panel.issue(make_rows(cutoff))
    assert panel.observe(make_rows(0)) == Observed(revised=1)
    assert decode_counts(panel.issue(make_rows(12))) == [1]
    assert panel.observe(make_rows(0, y=5.0)) == Observed(too_late=1)


@pytest.mark.parametrize(
    "options", [{}, {"expire": 3}, {"lag": 2}, {"lag": 2, "expire": 3, "by": []}]
)
@pytest.mark.parametrize("columns", [{"cutoff": 7000, "ds": 7001}, {"ds": 7001}])
def test_misdated_row_leaves_other_rows_unchanged(options, columns):
    clean, misdated = (make_counting_panel(**options) for _ in range(2))
    for panel in clean, misdated:
        run_jobs(panel, range(6), ["s", "t"])
    misdated.issue(make_rows(5).assign(**columns))
    for cutoff in range(6, 18):
        actual, expected = (run_jobs(panel, [cutoff], ["s", "t"]) for panel in (misdated, clean))
        pd.testing.assert_frame_equal(actual, expected)
    assert misdated.pending == clean.pending + 1


def test_misdated_cutoff_does_not_withhold_time_from_other_rows():
    panel = make_counting_panel(lag=1)
    run_jobs(panel, range(6), ["s", "t"])
    panel.issue(make_rows(5).assign(cutoff=7000))
    assert decode_counts(run_jobs(panel, range(6, 9), ["s", "t"])) == [7, 7]


def test_first_issue_raises_on_initial_outcomes_without_id():
    panel = qs.Panel("square")
    panel.observe(make_rows(0).drop(columns="unique_id"))
    with pytest.raises(ValueError, match=r"(?s)no column 'unique_id'.*fresh\(\)"):
        panel.issue(make_rows(0, ["s", "t"]))
    panel.issue(make_rows(0))
    assert panel.pending == 0


def test_expire_drops_discontinued_series_in_job_and_backtest():
    table = pd.concat(
        [make_rows(0, "discontinued", y=np.nan), *map(make_rows, range(10))], ignore_index=True
    )
    for cutoff_count, pending_count in [(5, 1), (6, 0)]:
        panel, rows = make_counting_panel(expire=3), table[table["cutoff"] < cutoff_count]
        assert run_daily_jobs(panel.fresh(), rows)[0].pending == pending_count
        panel.backtest(rows)
        assert panel.pending == pending_count


def test_expire_keeps_series_with_older_cutoffs():
    panel = make_counting_panel(expire=2)
    for cutoff in range(12):
        run_jobs(panel, [cutoff + 100], "ahead")
        assert decode_counts(run_jobs(panel, [cutoff], "behind")) == [cutoff]


@pytest.mark.parametrize("steps_ahead", [None, 3])
def test_issue_with_replace_matches_correct_history(steps_ahead):
    table = make_forecast_table(horizons=(3,)).sort_values(KEY)
    is_wrong = table["cutoff"] == 9
    table = table.drop(columns="cutoff") if steps_ahead else table
    panel, reference = (qs.Panel("square", steps_ahead=steps_ahead) for _ in range(2))
    expected = reference.backtest(table)
    panel.backtest(table.assign(a=table["a"] + 50 * is_wrong))
    with pytest.raises(ValueError, match="replace=True"):
        panel.issue(table[is_wrong])
    for _ in range(2):
        pd.testing.assert_frame_equal(
            panel.issue(table[is_wrong], replace=True), expected[is_wrong]
        )
    pd.testing.assert_frame_equal(panel.summary(), reference.summary())
    pd.testing.assert_frame_equal(panel.weights(), reference.weights())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (make_rows(3, a=0.5), "outcome has been learned"),
        (pd.concat([make_rows(4, a=0.5), make_rows(4, a=0.6)]), "conflicting values of 'a'"),
    ],
)
def test_issue_with_replace_raises_on_invalid_row(rows, message):
    panel = make_counting_panel(revision_window=2)
    run_jobs(panel, range(5))
    before = snapshot_state(panel)
    with pytest.raises(ValueError, match=message):
        panel.issue(rows, replace=True)
    assert snapshot_state(panel) == before


def test_issue_with_replace_warns_and_uses_oldest_weights_before_checkpoint():
    panel = make_counting_panel(revision_window=2)
    panel.issue(make_rows(-2, a=7.0))
    run_jobs(panel, range(6))
    with pytest.warns(UserWarning, match="revision_window=2.*oldest weights"):
        assert decode_counts(panel.issue(make_rows(-2), replace=True)) == [3]
    assert panel.observe(make_rows(-2)) == Observed(new=1)
    assert panel.summary().set_index("model").loc["a", "mean_loss"] == 0


def test_state_size_is_independent_of_longest_id():
    sizes = []
    for first_id in ("x", "x" * 1000):
        panel = qs.Panel("square")
        panel.issue(make_rows(0, [first_id, *(f"s{index}" for index in range(200))]))
        sizes.append(len(pickle.dumps(panel)))
    assert sizes[1] < sizes[0] + 5000


def test_backtest_and_observe_warn_about_series_without_outcomes():
    table = pd.concat([make_rows(0, ["01", "10"]), make_rows(1, ["01", "10"])])
    outcomes, panel = table.replace({"01": "1"}), qs.Panel("square")
    with pytest.warns(UserWarning, match="1 of 2 series.*'01'.*'1'"):
        panel.fresh().backtest(table.drop(columns="y"), outcomes)
    panel.issue(table)
    with pytest.warns(UserWarning, match="1 of 2 series.*'01'.*'1'"):
        panel.observe(outcomes)


def test_partial_outcomes_and_new_series_cause_no_warning():
    table, panel = pd.concat([make_rows(0), make_rows(1, ["s", "new"])]), qs.Panel("square")
    with warnings.catch_warnings(action="error"):
        panel.backtest(table.drop(columns="y"), make_rows(0))
        panel.observe(make_rows(1))
    assert panel.pending == 1


@pytest.mark.parametrize("by", [None, []])
def test_backtest_learns_versions_known_at_each_cutoff(by):
    table = make_forecast_table(cutoffs=10)
    final = table[["unique_id", "ds", "y"]].drop_duplicates()
    first = final.assign(as_of=final["ds"] + final["ds"] % 2, y=final["y"] + 1)
    versions = pd.concat(
        [final.assign(as_of=final["ds"] + 3), first, first.assign(as_of=first["ds"] + 2)]
    )
    panel = qs.Panel("square", rule=EWA, by=by, as_of_col="as_of")
    result = panel.backtest(table.drop(columns="y"), versions, keep_losses=True, keep_weights=True)
    job = panel.fresh()
    for cutoff, rows in table.groupby("cutoff"):
        is_unpublished = table["ds"] + table["ds"] % 2 > cutoff
        known = table.assign(y=(table["y"] + (table["ds"] + 3 > cutoff)).mask(is_unpublished))
        expected = compute_expected(known, ["unique_id", "horizon"] if by is None else by)[
            rows.index
        ]
        assert_allclose(result.loc[rows.index, "combined"], expected, rtol=1e-9)
        job.observe(versions[versions["as_of"] <= cutoff])
        assert_allclose(job.issue(rows)["combined"], expected, rtol=1e-9)
    job.observe(versions)
    pd.testing.assert_frame_equal(job.summary(), panel.summary())
    assert_allclose(result["combined_loss"], (result["combined"] - table["y"]) ** 2)


@pytest.mark.parametrize("is_early", [False, True])
def test_optional_keys_match_every_value_when_absent_or_null(is_early):
    table = pd.concat(make_rows(2 - h, ["A", "B"], h).assign(horizon=h) for h in (1, 2))
    outcomes = pd.DataFrame({"ds": 2, "horizon": [1, None], "y": [0.0, 1.0]})
    panel = qs.Panel("square", rule="mean")
    panel._configure_outcome_keys(optional_id_cols=["unique_id"], match_horizon=True)
    for call, frame in [("issue", table), ("observe", outcomes)][:: -1 if is_early else 1]:
        getattr(panel, call)(frame)
        panel = reload(panel)
    assert panel.summary(per_group=True).query("model == 'a'")["mean_loss"].tolist() == [0, 1, 0, 1]


def test_observe_raises_without_id_of_multiple_series():
    panel = qs.Panel("square")
    panel.issue(make_rows(0, ["s", "t"]))
    with pytest.raises(ValueError, match="no column 'unique_id'"):
        panel.observe(make_rows(0).drop(columns="unique_id"))
