"""The default rule's learning across series and horizons."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from support.reference_pools import compute_pooled_predictions
from support.tables import MODELS, make_forecast_table, run_daily_jobs, snapshot_state

BY_VALUES = [None, [], ["horizon"], ["unique_id"]]
WEIGHT_COLUMNS = [f"combined_weight_{model}" for model in MODELS]


def make_ragged_table(seed, cutoffs=24):
    """A table with missing rows, forecasts and outcomes, whose series start and end apart."""
    rng = np.random.default_rng(seed)
    frame = make_forecast_table(series=4, cutoffs=cutoffs, seed=seed).sample(
        frac=0.9, random_state=seed
    )
    frame = frame.query("(unique_id != 's0' or cutoff > 4) and (unique_id != 's2' or cutoff < 7)")
    frame.loc[rng.random(len(frame)) < 0.2, "b"] = np.nan
    frame.loc[frame["cutoff"] < 5, "c"] = np.nan
    frame.loc[frame["ds"] == 9, "y"] = np.nan
    return frame.reset_index(drop=True)


def make_ranked_table(series=20, cutoffs=30, errors=(0.1, 1.0, 1.0), seed=0):
    """One-step forecasts whose standard errors are the same in every series."""
    frame = make_forecast_table(series, cutoffs, horizons=(1,), seed=seed)
    noise = np.random.default_rng(seed).normal(size=(len(frame), 3)) * errors
    frame[MODELS] = frame[["y"]].to_numpy() + noise
    return frame


def run_backtest(frame, loss="square", **options):
    return qs.Panel(loss, experts=MODELS, **options).backtest(frame)["combined"]


def reload_panel(panel):
    return pickle.loads(pickle.dumps(panel))


@pytest.mark.parametrize(("loss", "power"), [("absolute", 1), ("square", 2)])
@pytest.mark.parametrize("seed", range(2))
def test_backtest_matches_reference(loss, power, seed):
    frame = make_ragged_table(seed, cutoffs=14)
    # Evenly spaced forecasts are never clipped, and stay far from the limits on outcomes.
    frame["b"] = frame["b"] * 0 + frame["a"] + 1 + np.random.default_rng(seed).random(len(frame))
    frame["c"] = frame["c"] * 0 + frame["a"] - 1.5
    frame = frame.dropna(subset=["b", "c"], how="all")
    local = run_backtest(frame, loss, by=["unique_id", "horizon"]).to_numpy()
    expected = compute_pooled_predictions(frame, MODELS, power, local)
    assert_allclose(run_backtest(frame, loss), expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("by", BY_VALUES)
@pytest.mark.parametrize("seed", range(2))
def test_result_is_invariant_to_units_order_and_names(by, seed):
    frame, loss = make_ragged_table(seed), ["absolute", "square"][seed]
    frame["mean"] = frame[MODELS].mean(axis=1)
    models = [*MODELS, "mean"]
    expected = qs.Panel(loss, by=by).backtest(frame)["combined"]
    units = frame["unique_id"].map({"s0": 1e-9, "s1": 3.0, "s2": 1e7, "s3": 0.1})
    changed = frame.assign(unique_id=frame["unique_id"].map({"s0": 7, "s1": 2, "s2": 9, "s3": 0}))
    changed[[*models, "y"]] = frame[[*models, "y"]].mul(units, axis=0)
    changed = changed.sample(frac=1, random_state=seed).iloc[:, ::-1]
    result = qs.Panel(loss, by=by, experts=models[::-1]).backtest(changed)["combined"]
    assert_allclose(result.sort_index() / units, expected, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("by", BY_VALUES)
def test_later_rows_and_outcomes_change_no_earlier_bit(by):
    frame = make_ragged_table(0)
    expected = run_backtest(frame, by=by)
    for cutoff in (3, 12, 20):
        is_early = frame["cutoff"] <= cutoff
        changed = frame.assign(y=frame["y"].where(frame["ds"] <= cutoff, 1e6))
        assert_array_equal(run_backtest(changed, by=by)[is_early], expected[is_early])
        assert_array_equal(run_backtest(changed[is_early], by=by), expected[is_early])


def test_thread_count_and_row_order_change_no_bit():
    frame = make_forecast_table(series=300, cutoffs=40)
    shuffled = run_backtest(frame.sample(frac=1, random_state=1), threads=3)
    assert_array_equal(shuffled.sort_index(), run_backtest(frame, threads=1))


@pytest.mark.parametrize(
    ("by", "cutoffs", "window"),
    [(None, 80, 2), ([], 24, 0), (["horizon"], 24, 8), (["unique_id"], 24, 1)],
)
@pytest.mark.filterwarnings("ignore:.* joined the models")
def test_daily_jobs_match_backtest_with_new_series_and_models(by, cutoffs, window):
    frame = make_ragged_table(1, cutoffs)
    reference = qs.Panel("absolute", by=by, revision_window=window)
    panel, expected = reference.fresh(), reference.backtest(frame)["combined"]
    for cutoff, today in frame.groupby("cutoff"):
        issued = panel.issue(today.drop(columns=["y", *["c"] * (cutoff < 5)]))
        assert_allclose(issued["combined"], expected[today.index], rtol=1e-9, atol=1e-10)
        panel.observe(frame[frame["ds"] == cutoff + 1])
        panel = reload_panel(panel)
    panel.observe(frame)
    pd.testing.assert_frame_equal(panel.summary(), reference.summary(), rtol=1e-9)
    pd.testing.assert_frame_equal(panel.weights(), reference.weights(), rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("by", [None, []])
def test_outcome_revised_before_it_is_due_leaves_no_trace(by):
    frame, panel = make_ragged_table(2), qs.Panel("square", experts=MODELS, by=by, lag=2)
    expected = panel.fresh().backtest(frame)["combined"]
    for cutoff, today in frame.groupby("cutoff"):
        panel.observe(frame[frame["ds"] == cutoff].assign(y=lambda rows: rows["y"] + 50))
        panel.observe(frame[frame["ds"] == cutoff - 2])
        assert_allclose(panel.issue(today)["combined"], expected[today.index], rtol=1e-9)


def test_revised_and_late_outcomes_do_not_depend_on_checkpoint():
    frame, results = make_forecast_table(cutoffs=20), []
    for window in (4, 100):
        panel, issued = qs.Panel("square", revision_window=window), []
        for cutoff, today in frame.groupby("cutoff"):
            is_late = frame["unique_id"] == "s1"
            preliminary = frame[(frame["ds"] == cutoff) & ~is_late]
            panel.observe(preliminary.assign(y=preliminary["y"] + 1))
            panel.observe(frame[frame["ds"] == cutoff - 3])
            issued.append(panel.issue(today)["combined"])
        results.append(pd.concat(issued))
    assert_allclose(*results, rtol=1e-9)


def test_revision_replaces_outcome_in_pools():
    frame = make_ranked_table(cutoffs=2)
    first, second = (rows for _, rows in frame.groupby("cutoff"))
    panel = qs.Panel("square")
    panel.issue(first)
    panel.observe(first.assign(y=first["b"]))
    assert panel.weights()["b"].min() > 0.5
    panel.observe(first)
    assert_allclose(panel.issue(second)["combined"], run_backtest(frame)[second.index], rtol=1e-10)


def test_state_size_does_not_grow_with_history():
    def count_bytes(cutoffs):
        panel = qs.Panel("square")
        panel.backtest(make_forecast_table(cutoffs=cutoffs))
        return sum(len(data) for _, data in snapshot_state(panel)[1].values())

    assert count_bytes(200) == count_bytes(400)


def test_first_cutoff_gets_median():
    frame = make_forecast_table()
    is_first = frame["cutoff"] == 0
    assert_array_equal(run_backtest(frame)[is_first], frame[is_first][MODELS].median(axis=1))


def test_new_series_starts_from_weights_of_table():
    panel = qs.Panel("square")
    panel.backtest(make_ranked_table())
    row = pd.DataFrame({"unique_id": ["new"], "cutoff": 30, "ds": 31, "a": 1e3, "b": 2e3, "c": 3e3})
    assert panel.issue(row)["combined"].item() == pytest.approx(1e3, rel=0.1)


@pytest.mark.parametrize("by", [None, []])
@pytest.mark.parametrize("delay", [20, 90])
def test_series_behind_others_gets_predictions_without_look_ahead(by, delay):
    frame = make_ranked_table(series=4, cutoffs=delay + 12)
    is_behind = frame["unique_id"] == "s0"
    others, behind, results = frame[~is_behind], frame[is_behind & (frame["cutoff"] < 6)], []
    for outcomes in (others["y"], others["y"].where(others["ds"] < 6, others["b"]), others["b"]):
        panel = qs.Panel("square", by=by, experts=MODELS)
        panel.backtest(others.assign(y=outcomes))
        results.append(run_daily_jobs(panel, behind, reload_panel)[1]["combined"])
    assert results[0].notna().all()
    assert_array_equal(results[0], results[1])
    # It learns from the others' earlier outcomes only while the pool stores their cutoffs.
    assert results[0].equals(results[2]) == (delay == 90)


def test_by_groups_are_independent_and_share_weights_at_each_cutoff():
    frame = make_forecast_table(series=6).assign(region=lambda rows: rows["unique_id"] < "s3")
    panel = qs.Panel("square", by=["region"])
    result = panel.backtest(frame, keep_weights=True)
    assert panel.weights()["region"].tolist() == [False, True]
    assert len(panel.summary(per_group=True)) == 2 * (2 + len(MODELS))
    alone = panel.fresh().backtest(frame[frame["region"]])["combined"]
    assert_array_equal(alone, result["combined"][alone.index])
    weights = result.groupby(["region", "cutoff"])[WEIGHT_COLUMNS]
    assert (weights.nunique() == 1).all(axis=None)


def test_shared_weights_ignore_size_of_series():
    frame = make_ranked_table(errors=(1.0, 0.1, 1.0))
    is_large = frame["unique_id"] == "s0"
    frame.loc[is_large, ["y", "a", "b", "c"]] = (
        1e4 * frame[is_large][["y", "b", "a", "c"]].to_numpy()
    )
    panel = qs.Panel("square", by=["horizon"])
    panel.backtest(frame)
    assert panel.weights()["b"].item() > 0.9


@pytest.mark.parametrize(
    ("by", "series"), [(["unique_id", "horizon"], 3), (["unique_id"], 3), ([], 1), (None, 1)]
)
def test_pool_of_one_series_and_horizon_equals_aggregator(by, series):
    frame = make_forecast_table(series, horizons=(1,)).sort_values("ds")
    result = run_backtest(frame, by=by)
    for _, rows in frame.groupby("unique_id"):
        run = qs.Aggregator("square").run(rows[MODELS].to_numpy(), rows["y"].to_numpy())
        assert_array_equal(result[rows.index], run.predictions)


@pytest.mark.parametrize("by", [None, []])
@pytest.mark.parametrize("prior", [None, {"a": 3, "b": 1, "c": 0}])
def test_reports_describe_issued_predictions(by, prior):
    frame = make_ragged_table(3).assign(y=lambda rows: rows["y"].fillna(0))
    panel = qs.Panel("square", by=by, prior=prior)
    result = panel.backtest(frame, keep_weights=True, keep_losses=True)
    weights, losses = result[WEIGHT_COLUMNS].to_numpy(), result["combined_loss"]
    assert_allclose(weights.sum(axis=1), 1)
    assert_allclose(np.nansum(weights * frame[MODELS], axis=1), result["combined"], atol=1e-9)
    assert_allclose(panel.weights()[MODELS].sum(axis=1), 1)
    assert prior is None or not weights[:, 2].any()
    summary = panel.summary().set_index("model")
    assert summary["mean_loss"]["combined"] == pytest.approx(losses.mean())
    assert summary["combined_loss"]["b"] == pytest.approx(losses[frame["b"].notna()].mean())
    assert panel.certificate().learner == pytest.approx(losses.sum())


@pytest.mark.parametrize("by", BY_VALUES)
def test_mixable_game_keeps_certificate(by):
    panel = qs.Panel(qs.losses.Square(bounds=(-20, 20)), by=by)
    losses = panel.backtest(make_forecast_table(horizons=(1,)), keep_losses=True)["combined_loss"]
    assert losses.sum() == pytest.approx(panel.certificate().learner)
    assert panel.certificate().learner <= panel.certificate().bound < np.inf


@pytest.mark.parametrize("loss", ["square", "absolute", "percentage", qs.losses.Pinball(0.8)])
@pytest.mark.parametrize(
    "generator",
    ["sum", qs.generators.Power(0.5), qs.generators.Power(3), qs.generators.Exponential(0.1)],
)
def test_accurate_model_wins_under_every_loss_and_generator(loss, generator):
    frame = make_ranked_table(errors=(0.01, 1.0, 1.0))
    frame[["y", *MODELS]] += 100
    errors = run_backtest(frame, loss, generator=generator) - frame["y"]
    assert errors[frame["cutoff"] > 5].abs().mean() < 0.02


@pytest.mark.parametrize("loss", ["square", "absolute"])
@pytest.mark.parametrize("column", ["a", "y"])
def test_outliers_barely_change_other_rows(loss, column):
    frame = make_ranked_table(cutoffs=100, errors=(0.8, 1.0, 1.2))
    is_outlier = frame.index % 200 == 0
    faulty = frame.assign(**{column: frame[column].mask(is_outlier, 1e6)})
    clean, changed = ((run_backtest(rows, loss) - frame["y"]) ** 2 for rows in (frame, faulty))
    assert changed.mean() < 1.05 * clean.mean()


@pytest.mark.parametrize("by", [None, []])
@pytest.mark.parametrize("shift_time", [0, 15])
def test_level_shift_that_one_model_predicts_is_followed(by, shift_time):
    frame = make_ranked_table(errors=(1.0, 1.0, 1.0))
    frame.loc[frame["ds"] >= shift_time, ["y", "a"]] += 200
    recent = frame.assign(combined=run_backtest(frame, by=by)).query("cutoff >= 20")
    losses = recent[["combined", "a"]].sub(recent["y"], axis=0).pow(2).mean()
    assert losses["combined"] < 2.5 * losses["a"]


def test_outlying_outcomes_of_all_series_barely_change_later_rows():
    frame = make_ranked_table(errors=(0.5, 1.0, 2.0))
    faulty = frame.assign(y=frame["y"].mask(frame["ds"] == 5, 1e6))
    clean, changed = ((run_backtest(rows) - frame["y"]) ** 2 for rows in (frame, faulty))
    assert changed.mean() < 1.05 * clean.mean()


def test_many_sleeping_models_are_ranked():
    rng, frame = np.random.default_rng(0), make_ranked_table().drop(columns=MODELS)
    forecasts = frame[["y"]].to_numpy() + rng.normal(size=(len(frame), 90)) * np.r_[0.01, [1] * 89]
    forecasts[:, 1:][rng.random((len(frame), 89)) < 0.8] = np.nan
    panel = qs.Panel("absolute")
    panel.backtest(frame.join(pd.DataFrame(forecasts).add_prefix("model")))
    assert panel.weights()["model0"].min() > 0.8


def test_identical_and_missing_forecasts_are_combined():
    frame = make_forecast_table().assign(a=2.0, b=2.0, c=2.0, y=2.0)
    frame.loc[::5, MODELS] = np.nan
    assert_array_equal(run_backtest(frame), frame["a"])


@pytest.mark.parametrize("by", [None, []])
def test_model_in_another_unit_is_reported_without_weight(by):
    frame = make_ranked_table(errors=(1.0, 1.0, 1.0)).assign(c=lambda rows: 1e6 + rows["c"])
    panel = qs.Panel("square", by=by, experts=MODELS)
    panel.backtest(frame)
    assert not panel.weights()["c"].any()
    assert panel.summary()["clipped_forecasts"].tolist() == [len(frame), 0, 0, 0, 0]


def test_pools_resume_after_all_rows_expire():
    frame = make_ranked_table(cutoffs=12)
    panel = qs.Panel("square", expire=0, revision_window=0)
    panel.backtest(frame[frame["cutoff"] < 10])
    for cutoff in (10, 11):
        assert panel.issue(frame[frame["cutoff"] == cutoff])["combined"].notna().all()
        panel = reload_panel(panel)
    assert panel.weights()["a"].min() > 0.5
