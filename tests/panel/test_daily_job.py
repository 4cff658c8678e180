import copy
import pickle
from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum.panel import Observed
from support.tables import KINDS, MODELS, make_forecast_table, run_daily_jobs, snapshot_state


def make_row(cutoff, **columns):
    values = {"unique_id": "s", "cutoff": cutoff, "ds": cutoff + 1, "a": 4.0, "b": 6.0}
    return pd.DataFrame([values | columns])


def make_outcomes(ds, *values):
    return pd.DataFrame({"unique_id": "s", "ds": ds, "y": values})


def make_file_reloader(path):
    def reload(panel):
        panel.save(path)
        return qs.load(path)

    return reload


@pytest.mark.parametrize("rule", ["auto", "boa", "adahedge", "ridge"])
@pytest.mark.parametrize(("by", "lag"), [(None, 0), (["horizon"], 2), ([], 0)])
def test_daily_jobs_match_backtest(rule, by, lag):
    frame = make_forecast_table()
    frame.loc[frame["ds"] == 5, "y"] = np.nan
    if rule != "ridge":
        frame.loc[::4, "a"] = np.nan
        frame.loc[3, MODELS] = np.nan
    reference = qs.Panel("square", rule=rule, by=by, lag=lag)
    panel, issued = run_daily_jobs(reference.fresh(), frame)
    assert_allclose(issued["combined"], reference.backtest(frame)["combined"], rtol=1e-10)
    pd.testing.assert_frame_equal(panel.weights(), reference.weights(), rtol=1e-10)
    pd.testing.assert_frame_equal(panel.summary(), reference.summary(), rtol=1e-10)


def test_daily_jobs_resume_after_backtest():
    frame, panel = make_forecast_table(), qs.Panel("square", lag=1)
    expected = panel.fresh().backtest(frame)["combined"]
    panel.backtest(frame[frame["cutoff"] < 6])
    _, issued = run_daily_jobs(panel, frame[frame["cutoff"] >= 6])
    assert_allclose(issued["combined"], expected[issued.index], rtol=1e-10)
    with pytest.raises(ValueError, match="would discard"):
        panel.backtest(frame)


@pytest.mark.parametrize("by", [None, []])
@pytest.mark.filterwarnings("ignore:.* joined the models")
def test_daily_jobs_match_backtest_with_changing_series_and_models(by):
    frame = make_forecast_table(series=4).query(
        "(unique_id != 's0' or cutoff > 4) and (unique_id != 's2' or cutoff < 7)"
    )
    frame.loc[frame["cutoff"] < 5, "a"] = np.nan
    frame.loc[frame["cutoff"] == 8, "b"] = np.nan
    panel = qs.Panel("square", by=by)
    expected = panel.fresh().backtest(frame)["combined"]
    for cutoff, today in frame.groupby("cutoff"):
        submitted = today.dropna(axis=1, how="all").sample(frac=1, axis=1, random_state=cutoff)
        native = list(KINDS.values())[cutoff % 3](submitted.astype({"unique_id": "category"}))
        assert_allclose(panel.issue(native)["combined"], expected[today.index], rtol=1e-10)
        panel.observe(native)


def test_repeated_job_leaves_state_unchanged():
    frame, panel = make_forecast_table(), qs.Panel("square")
    for cutoff, today in frame.groupby("cutoff"):
        known = frame[frame["ds"] <= cutoff + 1]
        first = panel.issue(today)
        panel.observe(known)
        before = snapshot_state(panel)
        pd.testing.assert_frame_equal(panel.issue(today), first)
        assert panel.observe(known) == Observed(repeated=3 * (cutoff + 1))
        assert snapshot_state(panel) == before


def test_issue_returns_nan_for_rows_before_checkpoint():
    frame = make_forecast_table()
    panel, issued = run_daily_jobs(qs.Panel("square"), frame)
    before = snapshot_state(panel)
    with pytest.warns(UserWarning, match="older than their weights"):
        again = panel.issue(frame)["combined"]
    is_retained = frame["cutoff"] >= frame["cutoff"].max() - 8
    is_retained |= frame["ds"] > frame["cutoff"].max() - 8
    assert_array_equal(again, issued["combined"].where(is_retained))
    assert snapshot_state(panel) == before


def test_issue_accepts_unordered_cutoffs():
    frame = make_forecast_table(horizons=(3,))
    panel = qs.Panel("square")
    for cutoff in (2, 0, 1):
        assert panel.issue(frame[frame["cutoff"] == cutoff])["combined"].notna().all()
    panel.observe(frame)
    _, issued = run_daily_jobs(panel, frame[frame["cutoff"] > 2])
    expected = panel.fresh().backtest(frame)["combined"]
    assert_allclose(issued["combined"], expected[issued.index], rtol=1e-10)


def test_observe_validates_outcomes_before_first_issue():
    panel = qs.Panel("square")
    assert panel.observe(make_outcomes(1, 4.0, 4.0)) == Observed(early=1)
    with pytest.raises(ValueError, match="unique_id='s', ds=1"):
        panel.observe(make_outcomes(1, 4.0, 6.0))


def test_issue_ignores_target_column():
    panel = qs.Panel("square")
    panel.issue(make_row(0, y=4.0))
    assert panel.pending == 1
    assert panel.issue(make_row(1))["combined"].item() == pytest.approx(5)


def test_revision_is_rejected_after_learning_with_zero_window():
    revised, direct = (qs.Panel("square", revision_window=0) for _ in range(2))
    for panel in revised, direct:
        panel.issue(make_row(0))
    assert revised.observe(make_outcomes(1, 4.0)) == Observed(new=1)
    assert revised.observe(make_outcomes(1, 6.0)) == Observed(revised=1)
    direct.observe(make_outcomes(1, 6.0))
    for panel in revised, direct:
        assert panel.issue(make_row(1))["combined"].item() > 5
    assert revised.observe(make_outcomes(1, 0.0)) == Observed(too_late=1)
    assert snapshot_state(revised) == snapshot_state(direct)


def test_late_outcome_is_learned_unless_expired():
    for expire, learned in [(None, True), (2, True), (1, False)]:
        panel = qs.Panel("square", expire=expire)
        for cutoff in range(4):
            panel.issue(make_row(cutoff))
        assert panel.observe(make_outcomes(1, 6.0)).new == learned
        assert (panel.issue(make_row(4))["combined"].item() > 5.001) == learned


def test_state_size_is_bounded():
    frame = make_forecast_table(
        cutoffs=100, calendar=pd.date_range("2024-01-01", periods=110, freq="B")
    )
    frame.loc[frame["unique_id"] == "s1", "y"] = np.nan
    frame.loc[frame["unique_id"] == "s2", MODELS] = np.nan
    shapes = []

    def record_shapes(panel):
        shapes.append({name: shape for name, (shape, _) in snapshot_state(panel)[1].items()})
        return panel

    run_daily_jobs(qs.Panel("square", expire=pd.Timedelta(days=7)), frame, record_shapes)
    # The pools store the 64 cutoffs up to the checkpoint.
    assert shapes[79] == shapes[99]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "cutoff",
    [
        date(2024, 1, 1),
        datetime(2024, 1, 1),
        "2024-01-01",
        np.datetime64("2024-01-01"),
        pd.Timestamp("2024-01-01"),
    ],
)
def test_issue_accepts_cutoff_argument(kind, cutoff):
    frame = KINDS[kind](
        make_forecast_table(cutoffs=1, calendar=pd.date_range("2024-01-01", periods=4))
    )
    with_column, with_argument = qs.Panel("square"), qs.Panel("square")
    with_column.issue(frame)
    with_argument.issue(
        frame.drop(columns="cutoff") if kind == "pandas" else frame.drop("cutoff"), cutoff=cutoff
    )
    assert snapshot_state(with_argument) == snapshot_state(with_column)


@pytest.mark.parametrize(
    ("call", "frame", "error", "message"),
    [
        ("observe", make_outcomes(1, 4.0, 6.0), ValueError, "4.0 and 6.0 for unique_id='s', ds=1"),
        ("observe", make_outcomes(1, np.inf), ValueError, "'y' at unique_id='s', ds=1"),
        ("observe", make_outcomes("2024-01-01", 1.0), TypeError, "'ds' holds dates"),
        ("observe", make_outcomes(1, 1.0).assign(unique_id=7), TypeError, "holds numbers here"),
        ("issue", make_row(0, b=7.0), ValueError, "'b' for unique_id='s', ds=1, cutoff=0"),
        ("issue", make_row(1, new=np.inf), ValueError, "'new' at unique_id='s'"),
        ("issue", make_row(1, b="6"), TypeError, "'b' must hold numbers"),
        ("issue", make_row(1).drop(columns="cutoff"), ValueError, "had a cutoff"),
        ("issue", make_row(1).drop(columns="unique_id"), ValueError, "had a series id"),
    ],
)
def test_panel_state_is_unchanged_after_error(call, frame, error, message):
    panel = qs.Panel("square")
    panel.issue(make_row(0))
    before = snapshot_state(panel)
    with pytest.raises(error, match=message):
        getattr(panel, call)(frame)
    assert snapshot_state(panel) == before


def test_empty_frames_leave_state_unchanged():
    panel = qs.Panel("square")
    panel.issue(make_row(0))
    before = snapshot_state(panel)
    assert panel.issue(make_row(1)[:0])["combined"].empty
    assert panel.observe(make_outcomes(1, 1.0)[:0]) == Observed()
    assert snapshot_state(panel) == before


@pytest.mark.parametrize("method", ["file", "pickle", "deepcopy"])
def test_copies_resume_bit_identically(method, tmp_path):
    reload = {
        "file": make_file_reloader(tmp_path / "panel.npz"),
        "pickle": lambda panel: pickle.loads(pickle.dumps(panel)),
        "deepcopy": copy.deepcopy,
    }[method]
    frame = make_forecast_table(calendar=pd.date_range("2024-01-01", periods=15, freq="MS"))
    template = qs.Panel("square", lag=pd.Timedelta(days=1), prior={"c": 0.5, "a": 0.3, "b": 0.2})
    uninterrupted, expected = run_daily_jobs(template.fresh(), frame)
    resumed, issued = run_daily_jobs(reload(template), frame, reload)
    assert_array_equal(issued["combined"], expected["combined"])
    assert snapshot_state(resumed) == snapshot_state(uninterrupted)
    assert template.experts == ()


def test_panel_state_is_independent_of_input_frame():
    frame, panel = make_row(0), qs.Panel("square")
    result = panel.issue(frame)
    before = snapshot_state(panel)
    frame.loc[0, ["a", "ds"]] = 9
    result.loc[0, "combined"] = 9
    assert snapshot_state(panel) == before


def test_save_rejects_concurrent_update(tmp_path):
    path = tmp_path / "panel.npz"
    qs.Panel("square").save(path)
    first, second = qs.load(path), qs.load(path)
    first.issue(make_row(0))
    first.save(path)
    first.save(path)
    second.issue(make_row(0, unique_id="other"))
    for late in second, copy.deepcopy(second):
        with pytest.raises(RuntimeError, match="another job"):
            late.save(path)
    with pytest.raises(RuntimeError):
        qs.Panel("square").save(path, overwrite=False)
    assert snapshot_state(qs.load(path)) == snapshot_state(first)
    second.save(tmp_path / "elsewhere.npz")
    assert snapshot_state(qs.load(tmp_path / "elsewhere.npz")) == snapshot_state(second)
