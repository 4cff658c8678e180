from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from panel.statsforecast_output import SAVED_OUTPUT_PATH, run_cross_validation
from support.tables import KEY, KINDS, MODELS, compute_expected, make_forecast_table

EWA = qs.rules.EWA(eta=0.3, gradient=False)


def run_backtest(frame, loss="square", **options):
    return np.asarray(qs.Panel(loss, **options).backtest(frame)["combined"])


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("by", [None, ["horizon"], ["unique_id"], ["region", "horizon"], []])
def test_backtest_matches_reference_on_outcomes_known_at_cutoff(by, lag):
    frame = make_forecast_table().assign(region=lambda f: f["unique_id"] == "s1")
    frame.loc[frame["ds"] == 4, "y"] = np.nan
    expected = compute_expected(frame, ["unique_id", "horizon"] if by is None else by, lag)
    assert_allclose(run_backtest(frame, rule=EWA, by=by, lag=lag), expected, rtol=1e-10)


def test_backtest_group_matches_delayed_aggregator():
    frame = make_forecast_table(cutoffs=30).sort_values(KEY)
    frame.loc[frame.index[::7], "b"] = np.nan
    panel = qs.Panel("square", by=["unique_id", "horizon"])
    result = panel.backtest(frame, keep_weights=True, keep_losses=True)
    for (_, horizon), rows in result.groupby(["unique_id", result["ds"] - result["cutoff"]]):
        run = qs.Aggregator("square").run(
            rows[MODELS].to_numpy(), rows["y"].to_numpy(), delay=horizon - 1, keep_weights=True
        )
        assert_allclose(rows["combined"], run.predictions, rtol=1e-10)
        assert_allclose(rows["combined_loss"], (rows["combined"] - rows["y"]) ** 2, rtol=1e-10)
        assert_allclose(rows[[f"combined_weight_{m}" for m in MODELS]], run.weights, atol=1e-10)


@pytest.mark.parametrize("by", [None, []])
@pytest.mark.parametrize(("rule", "reduce"), [("boa", np.all), ("auto", np.any)])
def test_backtest_is_bit_identical_when_later_outcomes_change(by, rule, reduce):
    frame = make_forecast_table()
    changed = frame.assign(y=frame["y"] + 50 * (frame["ds"] >= 6))
    before, after = (run_backtest(table, by=by, lag=1, rule=rule) for table in (frame, changed))
    assert_array_equal(before[frame["cutoff"] < 7], after[frame["cutoff"] < 7])
    # Auto may have all its weight on one expert both times, which BOA never does.
    assert reduce((before != after)[frame["cutoff"] == 7])


def test_backtest_withholds_nowcast_outcome_from_own_cutoff():
    frame = make_forecast_table(horizons=(0,))
    changed = frame.assign(y=frame["y"] + 50 * (frame["ds"] == 5))
    early = frame["cutoff"] <= 5
    assert_array_equal(run_backtest(frame, by=[])[early], run_backtest(changed, by=[])[early])


@pytest.mark.parametrize("by", [None, []])
def test_backtest_is_bit_identical_for_any_row_order(by):
    frame = make_forecast_table()
    assert_array_equal(run_backtest(frame, by=by), run_backtest(frame[::-1], by=by)[::-1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ids", ["str", "category", "int8", "uint64", "float64", "datetime64[s]"])
def test_backtest_returns_input_frame_type(kind, ids):
    frame = make_forecast_table(calendar=pd.date_range("2024-01-01", periods=15))
    expected = run_backtest(frame)
    numbered = frame.assign(unique_id=frame["unique_id"].str[1].astype(int).astype(ids))
    native = KINDS[kind](numbered)
    panel = qs.Panel("square")
    result = panel.backtest(native)
    assert type(result) is type(panel.weights()) is type(panel.summary()) is type(native)
    assert_array_equal(result["combined"], expected)
    assert_array_equal(result["y"], frame["y"])


def test_backtest_preserves_index_columns_and_input():
    frame = make_forecast_table().assign(note="x")
    frame.index = pd.Index(np.arange(len(frame))[::-1] // 2, name="repeated")
    original = frame.copy()
    result = qs.Panel("square", rule=EWA).backtest(frame)
    pd.testing.assert_frame_equal(frame, original)
    pd.testing.assert_frame_equal(result.drop(columns="combined"), original)
    assert_allclose(result["combined"], compute_expected(frame))


def test_backtest_returns_lazy_frame_for_lazy_input():
    frame = pl.from_pandas(make_forecast_table())
    result = qs.Panel("square").backtest(frame.lazy()).collect()
    assert_array_equal(result["combined"], run_backtest(frame))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["float32", "Float64", "Int32", "double[pyarrow]", "object"])
def test_backtest_reads_numeric_dtypes_with_nulls(kind, dtype):
    frame = make_forecast_table().round()
    frame.loc[::5, "a"] = np.nan
    typed = KINDS[kind](frame.astype({"a": dtype, "y": dtype}))
    assert_allclose(run_backtest(typed), run_backtest(frame), rtol=1e-12)


def test_backtest_distinguishes_large_unsigned_ids():
    frame = make_forecast_table()
    hashes = np.array([0, 2**64 - 2, 2**64 - 1], np.uint64)[frame["unique_id"].str[1].astype(int)]
    assert_array_equal(run_backtest(frame.assign(unique_id=hashes)), run_backtest(frame))


def test_progress_ends_at_row_count():
    frame, done = make_forecast_table(), []
    qs.Panel("square", threads=1).backtest(frame, progress=done.append)
    assert done[-1] == len(frame)


def test_backtest_reads_integer_column_names():
    frame = make_forecast_table()
    assert_array_equal(
        run_backtest(frame.rename(columns={"a": 0, "b": 1, "c": 2})), run_backtest(frame)
    )


def test_backtest_with_explicit_lag_assumes_one_step_ahead():
    frame = make_forecast_table(horizons=(1,))
    for lag in (0, 2):
        result = run_backtest(frame.drop(columns="cutoff"), rule=EWA, lag=lag)
        assert_allclose(result, compute_expected(frame, lag=lag))


def test_backtest_runs_without_id_or_time_column():
    frame = make_forecast_table(series=1, horizons=(1,)).sort_values("ds")
    assert_allclose(
        run_backtest(frame[["ds", "y", *MODELS]], rule=EWA, steps_ahead=1), compute_expected(frame)
    )
    frame = make_forecast_table(horizons=(1,)).sort_values("ds")
    untimed = frame.drop(columns=["ds", "cutoff"])
    assert_allclose(
        run_backtest(untimed, rule=EWA, time_col=None, lag=1), compute_expected(frame, lag=1)
    )


def test_backtest_reads_custom_names_and_multiple_id_columns():
    frame = make_forecast_table(series=4)
    number = frame["unique_id"].str[1].astype(int)
    renamed = frame.drop(columns="unique_id").assign(shop=number // 2, item=number % 2)
    renamed = renamed.rename(columns={"ds": "day", "cutoff": "made", "y": "sold"})
    panel = qs.Panel(
        "square",
        id_col=["shop", "item"],
        time_col="day",
        cutoff_col="made",
        target_col="sold",
        output_col="blend",
    )
    assert_array_equal(panel.backtest(renamed)["blend"], run_backtest(frame))


def test_backtest_matches_separate_outcome_table():
    frame = make_forecast_table()
    outcomes = frame[["unique_id", "ds", "y"]].drop_duplicates()
    result = qs.Panel("square").backtest(frame.drop(columns="y"), pl.from_pandas(outcomes))
    assert_array_equal(result["combined"], run_backtest(frame))


def test_backtest_counts_repeated_row_once():
    frame = make_forecast_table()
    expected = run_backtest(frame)
    assert_array_equal(run_backtest(pd.concat([frame, frame[:20]])), np.r_[expected, expected[:20]])


def test_backtest_restarts_from_prior():
    panel, frame = qs.Panel("square"), make_forecast_table()
    pd.testing.assert_frame_equal(panel.backtest(frame), panel.backtest(frame))


@pytest.mark.parametrize("kind", KINDS)
def test_backtest_accepts_empty_frame(kind):
    panel = qs.Panel("square")
    assert len(panel.backtest(KINDS[kind](make_forecast_table()[:0]))["combined"]) == 0


def test_backtest_applies_experts_prior_and_generator():
    frame = make_forecast_table()
    assert_allclose(run_backtest(frame, experts=["b"]), frame["b"])
    first = frame["cutoff"] == 0
    weighted = run_backtest(frame, prior={"c": 0.75, "a": 0.25}, rule=EWA)
    assert_allclose(weighted[first], (0.75 * frame["c"] + 0.25 * frame["a"])[first])
    assert not np.allclose(
        run_backtest(frame, generator=qs.generators.Power(2)), run_backtest(frame)
    )


def test_backtest_skips_missing_forecasts():
    frame = pd.DataFrame({"ds": [1, 2], "y": 1.0, "a": [10, None], "b": np.nan, "c": [20, None]})
    result = run_backtest(frame, prior={"a": 0.5, "b": 0.3, "c": 0.2}, rule=EWA, steps_ahead=1)
    assert_allclose(result, [90 / 7, np.nan])


def test_weights_differ_by_horizon():
    frame = make_forecast_table(series=1, cutoffs=40, horizons=(1, 2)).drop(columns="c")
    is_one_step = frame["ds"] - frame["cutoff"] == 1
    panel = qs.Panel("square")
    panel.backtest(frame.assign(a=frame["y"] + 3 * ~is_one_step, b=frame["y"] + 3 * is_one_step))
    weights = panel.weights().set_index("horizon")
    assert weights.loc[1, "a"] > 0.9
    assert weights.loc[2, "b"] > 0.9


def test_weights_are_sorted_by_key():
    panel = qs.Panel("square")
    panel.issue(make_forecast_table(series=2, cutoffs=1, horizons=(2,)))
    panel.issue(make_forecast_table(series=2, cutoffs=1, horizons=(1,)))
    keys = panel.weights()[["unique_id", "horizon"]].to_numpy().tolist()
    assert keys == [["s0", 1], ["s0", 2], ["s1", 1], ["s1", 2]]


def test_weights_include_every_outcome():
    frame, panel = make_forecast_table(), qs.Panel("square", rule=EWA, by="unique_id")
    panel.backtest(frame)
    totals = (frame[MODELS].sub(frame["y"], axis=0) ** 2).groupby(frame["unique_id"]).sum()
    expected = np.exp(-0.3 * totals)
    weights = panel.weights(backend="polars")
    assert weights["unique_id"].to_list() == ["s0", "s1", "s2"]
    assert_allclose(weights.select(MODELS), expected.div(expected.sum(axis=1), axis=0), atol=1e-12)


def test_summary_computes_means_through_generator():
    frame, panel = make_forecast_table(), qs.Panel("absolute", generator=qs.generators.Power(2))
    panel.backtest(frame)
    errors = frame[MODELS].sub(frame["y"], axis=0)
    assert_allclose(panel.summary()["mean_loss"][2:], np.sqrt((errors**2).mean()))


def test_summary_compares_on_shared_rounds():
    frame, panel = make_forecast_table(), qs.Panel("absolute")
    frame.loc[::3, "a"] = np.nan
    result = panel.backtest(frame).assign(mean=frame[MODELS].mean(axis=1))
    losses = result[["combined", "mean", *MODELS]].sub(frame["y"], axis=0).abs()
    summary = panel.summary().set_index("model")
    assert_array_equal(summary["rounds"], losses.count())
    assert_allclose(summary["mean_loss"], losses.mean())
    assert_allclose(summary.loc["a", "combined_loss"], losses.dropna()["combined"].mean())
    groups = panel.summary(per_group=True).query("model == 'b'")
    expected = losses["b"].groupby([frame["unique_id"], frame["ds"] - frame["cutoff"]]).mean()
    assert_allclose(
        groups.set_index(["unique_id", "horizon"])["mean_loss"][expected.index], expected
    )


@pytest.fixture(params=["saved", "live"])
def statsforecast_output(request):
    if request.param == "saved":
        return pd.read_parquet(SAVED_OUTPUT_PATH)
    pytest.importorskip("statsforecast")
    return run_cross_validation()


def test_backtest_reads_statsforecast_points(statsforecast_output):
    panel = qs.Panel("square")
    panel.backtest(statsforecast_output)
    assert panel.experts == ("Naive", "SeasonalNaive", "HistoricAverage")
    weights = panel.weights().set_index(["unique_id", "horizon"])
    assert weights.loc["seasonal"].idxmax(axis=1).to_dict() == dict.fromkeys(
        [1, 2, 3], "SeasonalNaive"
    )
    assert weights.loc["walk", 1].idxmax() == "Naive"


def test_backtest_reads_statsforecast_intervals_as_quantiles(statsforecast_output):
    frame = statsforecast_output
    result = qs.Panel(qs.losses.Pinball([0.1, 0.5, 0.9]), rule="mean").backtest(frame)
    assert_allclose(result["combined_0.1"], frame.filter(like="-lo-80").mean(axis=1))
    assert_allclose(result["combined"], frame.filter(regex="(Naive|Average)$").mean(axis=1))
    upper = run_backtest(frame, qs.losses.Pinball(0.9), rule="mean")
    assert_allclose(upper, frame.filter(like="-hi-80").mean(axis=1))


def make_edited_table(column, value):
    frame = make_forecast_table().sort_values(KEY, ignore_index=True)
    return frame.assign(**{column: frame[column].where(frame.index != 3, value)})


@pytest.mark.parametrize(
    ("frame", "options", "error", "message"),
    [
        (
            make_edited_table("y", 99),
            {},
            ValueError,
            "conflicting outcomes .* unique_id='s0', ds=2",
        ),
        (make_edited_table("b", np.inf), {}, ValueError, "'b' at unique_id='s0', ds=2, cutoff=1"),
        (make_forecast_table().assign(y=np.inf), {}, ValueError, "'y' at unique_id="),
        (make_edited_table("unique_id", None), {}, ValueError, "'unique_id' .* row 3 has no value"),
        (make_edited_table("ds", 2.5), {}, TypeError, "'ds' must hold dates.* got 2.5"),
        (make_forecast_table().assign(ds="01/02/2024"), {}, TypeError, "'01/02/2024'"),
        (make_forecast_table().assign(cutoff="2024-01-01"), {}, TypeError, "'cutoff' holds dates"),
        (make_forecast_table().assign(y="x"), {}, TypeError, "'y' must hold numbers"),
        (make_forecast_table().drop(columns="cutoff"), {"lag": 0}, ValueError, "cutoff missing"),
        (
            make_forecast_table().drop(columns="cutoff").assign(horizon=2),
            {},
            ValueError,
            "not one step",
        ),
        (make_forecast_table().drop(columns="y"), {}, ValueError, r"no column 'y' \(target_col\)"),
        (
            make_forecast_table().drop(columns=MODELS),
            {},
            ValueError,
            "numeric column for each model",
        ),
        (make_forecast_table().assign(combined=1.0), {}, ValueError, "already has 'combined'"),
        (make_forecast_table(), {"cutoff_col": "origin"}, ValueError, "no column 'origin'"),
        (make_forecast_table(), {"id_col": "shop"}, ValueError, "no column 'shop'"),
        (make_forecast_table(), {"by": "region"}, ValueError, r"no column 'region' \(by\)"),
        (make_forecast_table(), {"by": "ds"}, ValueError, "by cannot hold 'ds'"),
        (make_forecast_table(), {"experts": ["a", "z"]}, ValueError, "no forecasts of 'z'"),
        (make_forecast_table(), {"experts": ["a", "y"]}, ValueError, "cannot be an expert"),
        (make_forecast_table(), {"lag": -1}, ValueError, "lag must be in the range"),
        (make_forecast_table(), {"lag": timedelta(1)}, TypeError, "lag must be an integer"),
        (make_forecast_table(), {"prior": [0.5, 0.5]}, TypeError, "prior must map"),
        (np.zeros((3, 3)), {}, TypeError, "numpy.ndarray"),
    ],
)
def test_backtest_error_names_cause(frame, options, error, message):
    with pytest.raises(error, match=message):
        run_backtest(frame, **options)
