"""The default rule on tables of quantile forecasts."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import quasisum as qs
from quasisum.losses import Pinball
from support.reference_quantiles import (
    compute_linear_pool,
    compute_pinball,
    compute_table_predictions,
)
from support.tables import make_forecast_table

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
DECILES = np.arange(1, 10) / 10
MODELS = ["a", "b", "c", "d"]
LOSSES = [Pinball(LEVELS), Pinball(LEVELS, shared=True), Pinball(LEVELS, pool="linear")]


def list_columns(models, levels=LEVELS):
    return [f"{model}_{level}" for model in models for level in levels]


def make_quantile_table(errors=(0.5, 1, 2, 4), widths=1.0, levels=LEVELS, **shape):
    """Normal forecasts with these errors and standard deviations. Model d starts late."""
    frame = make_forecast_table(**{"series": 3, "horizons": (1, 2)} | shape)
    frame = frame.drop(columns=["a", "b", "c"])
    noise = np.random.default_rng(1).normal(size=(len(frame), len(MODELS))) * errors
    spreads = np.reshape(widths, (-1, 1)) * stats.norm.ppf(levels)
    forecasts = (frame[["y"]].to_numpy() + noise)[..., None] + spreads
    forecasts[frame["cutoff"] < 3, -1] = np.nan
    frame[list_columns(MODELS, levels)] = forecasts.reshape(len(frame), -1)
    return frame


def get_forecasts(frame, levels=LEVELS):
    return frame[list_columns(MODELS, levels)].to_numpy().reshape(len(frame), len(MODELS), -1)


def run_backtest(frame, loss=LOSSES[0], **options):
    result = qs.Panel(loss, **options).backtest(frame)
    return result[list_columns(["combined"], loss.levels)].to_numpy()


def compute_losses(frame, predictions):
    return compute_pinball(predictions, frame[["y"]].to_numpy(), LEVELS).mean(axis=1)


@pytest.mark.parametrize("levels", [LEVELS, DECILES])
def test_backtest_matches_reference(levels):
    frame = make_quantile_table(levels=levels, series=2, cutoffs=7)
    frame.loc[(frame["ds"] == 4) & (frame["unique_id"] == "s0"), "y"] = 1e6
    frame.loc[frame["ds"] == 3, "y"] = np.nan
    keys = (frame[name].to_numpy() for name in ("y", "unique_id", "cutoff", "ds"))
    expected = compute_table_predictions(get_forecasts(frame, levels), *keys, levels)
    assert_allclose(run_backtest(frame, Pinball(levels)), expected, atol=1e-8)


@pytest.mark.parametrize("loss", LOSSES, ids=["levels", "shared", "linear"])
def test_result_is_invariant_to_units_offsets_order_and_names(loss):
    frame, columns = make_quantile_table(), [*list_columns(MODELS), "y"]
    units = frame["unique_id"].map({"s0": 1e-9, "s1": 3.0, "s2": 1e7})
    changed = frame.assign(unique_id=frame["unique_id"].map({"s0": 7, "s1": 2, "s2": 9}))
    changed[columns] = (frame[columns] + 5).mul(units, axis=0)
    actual = run_backtest(changed.iloc[::-1], loss, experts=MODELS[::-1])[::-1]
    assert_allclose(actual / units.to_numpy()[:, None] - 5, run_backtest(frame, loss), atol=1e-8)


def test_later_rows_and_outcomes_change_no_earlier_bit():
    frame = make_quantile_table()
    is_early, expected = frame["cutoff"] <= 6, run_backtest(frame)
    changed = frame.assign(y=frame["y"].where(frame["ds"] <= 6, 1e6))
    assert_array_equal(run_backtest(changed)[is_early], expected[is_early])
    assert_array_equal(run_backtest(changed[is_early]), expected[is_early])


@pytest.mark.parametrize(
    ("loss", "by", "window", "cutoffs"),
    [(LOSSES[0], None, 2, 70), (LOSSES[1], ["horizon"], 0, 12), (LOSSES[2], ["unique_id"], 8, 12)],
)
@pytest.mark.filterwarnings("ignore:.* joined the models")
def test_daily_jobs_match_backtest_with_new_series_and_models(loss, by, window, cutoffs):
    frame = make_quantile_table(cutoffs=cutoffs).query("unique_id != 's0' or cutoff > 4")
    reference = qs.Panel(loss, by=by, revision_window=window)
    panel, expected = reference.fresh(), reference.backtest(frame)[list_columns(["combined"])]
    for cutoff, today in frame.groupby("cutoff"):
        issued = panel.issue(today.drop(columns="y").dropna(axis=1))
        assert_allclose(issued[expected.columns], expected.loc[today.index], atol=1e-9)
        panel.observe(frame[frame["ds"] == cutoff + 1])
        panel = pickle.loads(pickle.dumps(panel))
    panel.observe(frame)
    pd.testing.assert_frame_equal(panel.summary(), reference.summary(), rtol=1e-9)
    pd.testing.assert_frame_equal(panel.weights(), reference.weights(), rtol=1e-7, atol=1e-9)


def test_dask_backtest_matches_pandas():
    dask_dataframe, frame = pytest.importorskip("dask.dataframe"), make_quantile_table(series=5)
    lazy = qs.Panel(LOSSES[0]).backtest(dask_dataframe.from_pandas(frame, npartitions=3))
    actual = lazy.compute(scheduler="synchronous").sort_index()[list_columns(["combined"])]
    assert_allclose(actual, run_backtest(frame), atol=1e-9)


def test_lone_accurate_model_wins_against_overconfident_majority():
    frame = make_quantile_table(errors=0.1, widths=0.1, series=10, cutoffs=20)
    frame[list_columns(MODELS[1:])] += 50
    predictions, is_late = run_backtest(frame, experts=MODELS), frame["cutoff"] > 5
    best_loss = compute_losses(frame, get_forecasts(frame)[:, 0])[is_late].mean()
    assert compute_losses(frame, predictions)[is_late].mean() < 1.05 * best_loss


@pytest.mark.parametrize(
    ("columns", "count_name"),
    [(list_columns("a"), "clipped_forecasts"), (["y"], "clipped_outcomes")],
)
def test_outliers_are_counted_and_barely_change_loss(columns, count_name):
    frame = make_quantile_table(errors=(0.4, 0.5, 0.5, 0.6), series=10, cutoffs=50)
    faulty, panel = frame.copy(), qs.Panel(LOSSES[0])
    is_outlier = (frame["unique_id"] == "s1") & frame["ds"].isin([5, 20, 35])
    faulty.loc[is_outlier, columns] += 1e9
    predictions = panel.backtest(faulty)[list_columns(["combined"])].to_numpy()
    clean_loss = compute_losses(frame, run_backtest(frame)).mean()
    assert compute_losses(frame, predictions).mean() < 1.05 * clean_loss
    assert panel.summary()[count_name][0] == is_outlier.sum()


def test_counts_with_ties_at_zero_stay_within_range_of_models():
    frame, columns = make_quantile_table(cutoffs=30), [*list_columns(MODELS), "y"]
    frame[columns] = frame[columns].round().clip(lower=0)
    frame.loc[frame["unique_id"] == "s0", columns] *= 0
    predictions, forecasts = run_backtest(frame), get_forecasts(frame)
    assert (np.nanmin(forecasts, axis=1) <= predictions).all()
    assert (predictions <= np.nanmax(forecasts, axis=1)).all()


def test_linear_pool_uses_reported_weights():
    frame = make_quantile_table(errors=(0.2, 0.3, 0.4, 0.5), cutoffs=5)
    result = qs.Panel(LOSSES[2]).backtest(frame, keep_weights=True)
    weights = result[[f"combined_weight_{model}" for model in MODELS]].to_numpy()
    rows = zip(get_forecasts(frame), weights, strict=True)
    expected = [compute_linear_pool(*row, LEVELS) for row in rows]
    assert_allclose(result[list_columns(["combined"])], expected, atol=1e-9)


def test_missing_forecasts_and_zero_prior_are_left_out():
    frame = make_quantile_table()
    frame.loc[0, list_columns(MODELS)] = np.nan
    frame.loc[1, list_columns("bcd")] = np.nan
    predictions = run_backtest(frame)
    assert np.isnan(predictions[0]).all()
    assert_array_equal(predictions[1], get_forecasts(frame)[1, 0])
    assert np.isfinite(predictions[1:]).all()
    actual = run_backtest(frame, experts=MODELS, prior=[1, 1, 1, 0])
    assert_allclose(actual, run_backtest(frame, experts=MODELS[:3]), atol=1e-9)


def test_row_with_only_models_of_zero_prior_is_left_to_its_learner():
    frame = make_quantile_table()
    frame.loc[0, list_columns("bcd")] = np.nan
    result = qs.Panel(LOSSES[1], experts=MODELS, prior=[0, 1, 1, 1]).backtest(
        frame, keep_weights=True
    )
    assert_allclose(result.loc[0, list_columns(["combined"])].tolist(), get_forecasts(frame)[0, 0])
    assert result.loc[0, "combined_weight_a"] == pytest.approx(1)
