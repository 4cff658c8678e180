"""Quantile, class and CDF forecasts are matched to their columns by name."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from support.tables import KINDS

ROUND_COUNT = 30


def make_panel(loss, **options):
    return qs.Panel(loss, steps_ahead=1, **options)


def make_wide_table(forecasts, models, labels, outcomes, separator="_"):
    """Return a single series with its forecast columns shuffled."""
    names = [f"{model}{separator}{label}" for model in models for label in labels]
    frame = pd.DataFrame(forecasts.reshape(len(forecasts), -1), columns=names)
    return frame.sample(frac=1, axis=1, random_state=1).assign(ds=range(len(forecasts)), y=outcomes)


def make_one_row_table(outcome, **columns):
    return pd.DataFrame({"ds": [1], "y": [outcome], **columns})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("classes", [["fall", "large_fall", "rise"], [0, 1, 2]])
def test_backtest_matches_classes_by_name(kind, classes):
    rng = np.random.default_rng(0)
    forecasts, outcomes = (
        rng.dirichlet([1, 1, 1], (ROUND_COUNT, 2)),
        rng.integers(3, size=ROUND_COUNT),
    )
    forecasts[4] = np.nan
    frame = make_wide_table(forecasts, ["tree_1", "net"], classes, np.array(classes)[outcomes])
    result = make_panel("log").backtest(KINDS[kind](frame.assign(wind_speed=3.0)))
    expected = qs.Aggregator("log").run(forecasts, outcomes).predictions
    actual = np.column_stack([result[f"combined_{label}"] for label in classes])
    assert_allclose(actual, expected, rtol=1e-9)
    argmax = pd.Series(np.asarray(result["combined"]))
    assert argmax.isna().to_numpy().nonzero()[0].tolist() == [4]
    assert argmax[5:].tolist() == [classes[k] for k in expected[5:].argmax(axis=1)]


def test_labels_keep_order_of_classes_argument():
    panel = make_panel("log", rule="mean", classes=("z", "a"))
    result = panel.backtest(make_one_row_table("z", m_a=0.3, m_z=0.7), keep_losses=True)
    assert_allclose(result["combined_loss"], 0.356675, atol=1e-6)
    assert panel.labels == ("z", "a")


def test_panel_uses_union_of_class_sets():
    frame = make_one_row_table("b", p_a=0.6, p_b=0.4, q_b=0.2, q_c=0.8)
    for method in ("backtest", "issue"):
        result = getattr(make_panel("log", rule="mean"), method)(frame)
        assert_allclose(result[["combined_a", "combined_b", "combined_c"]], [[0.3, 0.3, 0.4]])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [([0, 1], None), ([0.0, 1.0], None), ([False, True], None), (["dry", "wet"], ["dry", "wet"])],
)
@pytest.mark.parametrize("models", [["a", "b"], ["model_0", "model_1"], ["rf_1", "rf_2"]])
def test_single_column_is_probability_of_second_class(labels, classes, models):
    rng = np.random.default_rng(0)
    probabilities, outcomes = rng.random((ROUND_COUNT, 2)), rng.integers(2, size=ROUND_COUNT)
    frame = pd.DataFrame(probabilities, columns=models).assign(
        ds=range(ROUND_COUNT), y=np.array(labels)[outcomes]
    )
    run = qs.Aggregator("brier").run(
        np.stack([1 - probabilities, probabilities], axis=-1), outcomes
    )
    result = make_panel("brier", classes=classes).backtest(frame)
    assert_allclose(result["combined"], run.predictions[:, 1], rtol=1e-10)


@pytest.mark.parametrize(
    ("separator", "spellings"),
    [
        ("_", ["0.1", "0.50", "0.9"]),
        ("_q", ["0.1", "0.5", "0.9"]),
        ("_q", ["10", "50", "90"]),
        ("-q-", ["10", "50", "90"]),
        ("-", ["lo-80.0", "median", "hi-80.0"]),
    ],
)
def test_backtest_matches_quantiles_by_name(separator, spellings):
    rng = np.random.default_rng(0)
    forecasts, outcomes = (
        np.sort(rng.normal(size=(ROUND_COUNT, 2, 3))),
        rng.normal(size=ROUND_COUNT),
    )
    loss = qs.losses.Pinball([0.1, 0.5, 0.9])
    panel, aggregator = make_panel(loss), qs.Aggregator(loss)
    result = panel.backtest(
        make_wide_table(forecasts, ["ets_2", "gam"], spellings, outcomes, separator)
    )
    expected = aggregator.run(forecasts, outcomes).predictions
    assert_allclose(result[["combined_0.1", "combined", "combined_0.9"]], expected, rtol=1e-9)
    assert panel.weights()["quantile"].tolist() == [0.1, 0.5, 0.9]
    assert_allclose(panel.weights()[["ets_2", "gam"]].T, aggregator.weights, atol=1e-9)


def test_backtest_matches_cdf_columns_by_grid_point():
    rng = np.random.default_rng(0)
    forecasts, outcomes = np.sort(rng.random((ROUND_COUNT, 2, 3))), rng.uniform(-1, 1, ROUND_COUNT)
    loss = qs.losses.CRPS([-1, 0, 1.5])
    result = make_panel(loss).backtest(
        make_wide_table(forecasts, ["a", "b"], [-1, 0, 1.5], outcomes)
    )
    expected = qs.Aggregator(loss).run(forecasts, outcomes).predictions
    assert_allclose(result[["combined_-1", "combined_0", "combined_1.5"]], expected, rtol=1e-9)


def test_backtest_of_log_densities_needs_no_target():
    densities = np.random.default_rng(0).normal(size=(ROUND_COUNT, 2))
    frame = pd.DataFrame(densities, columns=["a", "b"]).assign(ds=range(ROUND_COUNT))
    expected = qs.Aggregator("log_density").run(densities).predictions
    assert_allclose(make_panel("log_density").backtest(frame)["combined"], expected, rtol=1e-10)


def test_daily_job_with_classes_matches_backtest():
    rng = np.random.default_rng(0)
    outcomes = rng.choice(["x", "y", "z"], ROUND_COUNT)
    frame = make_wide_table(rng.dirichlet([1, 1, 1], (ROUND_COUNT, 2)), ["a", "b"], "xyz", outcomes)
    panel, issued = make_panel("log"), []
    for _, today in frame.groupby("ds"):
        issued.append(panel.issue(today.drop(columns="y")))
        panel.observe(today)
    expected = make_panel("log").backtest(frame)
    assert_allclose(pd.concat(issued)["combined_z"], expected["combined_z"], rtol=1e-10)
    assert_array_equal(pd.concat(issued)["combined"], expected["combined"])


@pytest.mark.parametrize(
    ("loss", "frame", "message"),
    [
        ("log", make_one_row_table("a", m_a=0.1, m_b=0.3), "'m' at ds=1"),
        ("log", make_one_row_table(1, a=0.5, b=70.0), "'b' at ds=1"),
        ("log", make_one_row_table("snow", a=0.5, b=0.5), "a column for each model and class"),
        (
            qs.losses.Pinball([0.1, 0.9]),
            make_one_row_table(1, **{"m_0.1": 0.0}),
            "no column for '0.9'",
        ),
        (qs.losses.Pinball([0.1, 0.9]), make_one_row_table(1, m=0.0), "such as 'model_0.1'"),
        (
            qs.losses.Pinball([0.1, 0.9]),
            make_one_row_table(1, **{"m_0.1": 0, "m_q10": 0}),
            "both give",
        ),
    ],
)
def test_backtest_error_reports_invalid_layout(loss, frame, message):
    with pytest.raises(ValueError, match=message):
        make_panel(loss).backtest(frame)


def test_backtest_raises_on_unknown_class():
    with pytest.raises(ValueError, match="holds 'c', but the classes are 'a', 'b'"):
        make_panel("log", classes=["a", "b"]).backtest(make_one_row_table("c", m_a=0.5, m_b=0.5))
