"""Edge cases of the input, with known results."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import generators, losses, rules
from support.datasets import (
    LOSSES,
    RULES,
    add_missing_values,
    get_test_id,
    is_supported,
    make_dataset,
    run_batch,
    snapshot_state,
)

NAN = np.nan
CONSTANT_RULE_NAMES = ("mean", "median")
parametrize_rules = pytest.mark.parametrize("rule", RULES, ids=get_test_id)
parametrize_convex_rules = pytest.mark.parametrize(
    "rule", [r for r in RULES if r.name != "ridge"], ids=get_test_id
)
SELF_TUNED_RULES = [
    r for r in RULES if not (getattr(r, "eta", None) or getattr(r, "penalty", None))
]


def make_bayes_aggregator(loss="log", **options):
    return qs.Aggregator(loss, rule=rules.AA(1), **options)


def make_binary_forecasts(probabilities):
    """Return two-class forecasts with `probabilities` for class 0."""
    return np.stack([probabilities, np.subtract(1, probabilities)], axis=-1)


@parametrize_rules
def test_predict_returns_common_forecast_in_first_round(rule):
    assert qs.Aggregator("square", rule=rule).predict([10, 10, 10]) == pytest.approx(10, rel=1e-15)


@parametrize_convex_rules
@pytest.mark.parametrize("outlier", [300, 1e6])
def test_weights_do_not_underflow_with_large_losses(rule, outlier):
    x, y, _ = make_dataset(losses.Square(), 50, 4)
    y[10] = outlier / 200
    run = qs.Aggregator("square", rule=rule).run(200 * x, 200 * y, keep_weights=True)
    assert_allclose(run.weights.sum(axis=1), 1)
    assert (run.predictions >= 200 * x.min(axis=1)).all()
    assert (run.predictions <= 200 * x.max(axis=1)).all()


@pytest.mark.parametrize("rule", SELF_TUNED_RULES, ids=get_test_id)
@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("expert_count", [4, 19])
def test_self_tuned_weights_are_scale_invariant(rule, unit, expert_count):
    for loss in (losses.Square(), losses.Absolute(), losses.Pinball(0.2), losses.Percentage()):
        for generator in ("sum", generators.Power(2)):
            x, y, awake = add_missing_values(make_dataset(loss, 60, expert_count))
            actual = [
                qs.Aggregator(loss, generator=generator, rule=rule)
                .run(x * scale, y * scale, awake=awake, keep_weights=True)
                .weights
                for scale in (1, unit)
                if is_supported(loss, generator, rule)
            ]
            assert_allclose(actual[:1], actual[1:], atol=1e-8, err_msg=f"{loss} {generator}")


@parametrize_convex_rules
def test_run_returns_forecast_of_single_or_identical_experts(rule):
    for loss in (loss for loss in LOSSES if is_supported(loss, "sum", rule)):
        if rule.name == "auto" and loss.kind == "class":
            continue  # It recalibrates probabilities.
        (x, y, _), aggregator = make_dataset(loss, 20, 1), qs.Aggregator(loss, rule=rule)
        assert_allclose(qs.Aggregator(loss, rule=rule).run(x, y).predictions, x[:, 0], atol=1e-10)
        assert_allclose(aggregator.run(np.repeat(x, 3, axis=1), y).predictions, x[:, 0], atol=1e-10)
        assert_allclose(aggregator.weights, 1 / 3, err_msg=str(loss))


@parametrize_rules
def test_perfect_expert_gets_max_weight(rule):
    for loss in (losses.Square(), losses.Absolute(), losses.Log(), losses.Brier()):
        for generator in ("sum", generators.Power(0.5), generators.Power(2)):
            x, y, _ = make_dataset(loss, 200, 3)
            x[:, 1] = np.eye(3)[y.astype(int)] if loss.kind == "class" else y
            if is_supported(loss, generator, rule):
                aggregator = qs.Aggregator(loss, generator=generator, rule=rule)
                assert np.isfinite(aggregator.run(x, y).losses).all()
                assert rule.name in CONSTANT_RULE_NAMES or aggregator.weights.argmax() == 1, (
                    loss,
                    generator,
                )


@parametrize_rules
def test_outcome_affects_predictions_only_after_delay(rule):
    x, y, _ = make_dataset(losses.Square(), 10, 3)
    actual = [
        qs.Aggregator("square", rule=rule).run(x, outcomes, delay=2).predictions
        for outcomes in (y, np.where(np.arange(10) < 5, y, 3 - y))
    ]
    assert_array_equal(actual[0][:8], actual[1][:8])
    assert rule.name in CONSTANT_RULE_NAMES or (actual[0][8:] != actual[1][8:]).any()


@pytest.mark.parametrize(
    "rule", [r for r in RULES if r.name not in ("aa", "median", "ridge")], ids=get_test_id
)
def test_run_renormalizes_prior_over_awake_experts(rule):
    aggregator = qs.Aggregator("square", rule=rule, prior=[0.5, 0.3, 0.2])
    run = aggregator.run([[10, NAN, 20], [1, 2, 3]], [12, 2])
    assert run.predictions[0] == pytest.approx(90 / 7)
    assert 1 <= run.predictions[1] <= 3


def test_missing_forecast_is_not_penalized():
    aggregator = make_bayes_aggregator()
    aggregator.run(make_binary_forecasts([[0.8, 0.4], [NAN, 0.5], [0.8, 0.4]]), [0, 0, 0])
    assert_allclose(aggregator.weights, [0.8, 0.2])


@parametrize_rules
def test_state_is_unchanged_by_all_asleep_round_and_empty_batch(rule):
    aggregator = qs.Aggregator("square", rule=rule)
    run_batch(aggregator, make_dataset(aggregator.loss, 5, 3))
    initial_state, run = snapshot_state(aggregator), aggregator.run([[NAN] * 3], [1])
    assert np.isnan(
        [*run.predictions, *run.losses, aggregator.predict([1, 2, 3], awake=[0, 0, 0])]
    ).all()
    assert (run.summary().nobody_awake, run.summary().scored) == (1, 0)
    run = aggregator.run(np.empty((0, 3)), [], keep_weights=True)
    assert (run.predictions.shape, run.losses.shape, run.weights.shape) == ((0,), (0,), (0, 3))
    assert run.summary().rounds == 0
    assert snapshot_state(aggregator) == initial_state


@parametrize_convex_rules
@pytest.mark.parametrize("by_name", [False, True])
def test_late_expert_enters_at_prior_weight(rule, by_name):
    x, y, _ = make_dataset(losses.Square(), 501, 4)
    aggregator = qs.Aggregator("square", rule=rule)
    if by_name:
        aggregator.run(x[:500, :3], y[:500])
        aggregator.add_expert("new")
    else:
        aggregator.run(np.where(np.arange(4) < 3, x[:500], NAN), y[:500])
    assert aggregator.run(x[500:], y[500:], keep_weights=True).weights[0, 3] == pytest.approx(
        0.25, abs=0.05
    )


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_predict_normalizes_rounded_probabilities(dtype):
    assert_allclose(
        make_bayes_aggregator().predict(np.full((2, 3), 0.33, dtype)), 1 / 3, rtol=1e-14
    )


@pytest.mark.parametrize("row", [(0.1, 0.3), (60, 40), (1.1, -0.1), (np.inf, 0), (0, 0)])
@pytest.mark.parametrize("loss", ["log", "brier", "spherical", "linear"])
def test_invalid_probabilities_error_reports_round_and_expert(loss, row):
    aggregator = qs.Aggregator(loss)
    with pytest.raises(ValueError, match="round 1, expert 0"):
        aggregator.run([[(0.5, 0.5)] * 2, [row, (0.5, 0.5)]], [0, 0])
    # A failed first call does not fix the expert count or the class count.
    aggregator.update([(0.2, 0.3, 0.5)], 2)
    with pytest.raises(ValueError, match="round 1, expert 0"):
        aggregator.update(np.array([(*row, 0)]), 0)
    assert aggregator.rounds == 1


@parametrize_convex_rules
def test_predictions_are_valid_distributions(rule):
    rng = np.random.default_rng(0)
    x, y = rng.dirichlet([0.03] * 4, (100, 7)), rng.integers(0, 4, 100)
    for loss in ("log", "brier", "spherical", "linear") if rule.name != "median" else ():
        p = qs.Aggregator(loss, rule=rule).run(x, y).predictions
        assert ((p >= 0) & (p <= 1)).all()
        assert_allclose(p.sum(axis=1), 1, rtol=1e-12)
    cdf = qs.Aggregator(losses.CRPS(range(4)), rule=rule).run(x.cumsum(axis=2), y).predictions
    assert (np.diff(cdf, prepend=0, append=1) >= 0).all()
    for loss in (losses.Pinball([0.1, 0.4, 0.5, 0.9], shared) for shared in (False, True)):
        if is_supported(loss, "sum", rule):
            assert (np.diff(qs.Aggregator(loss, rule=rule).run(x, y).predictions) >= 0).all()


def test_losses_match_known_values():
    assert_allclose([losses.Brier()([0.8, 0.2], 0), losses.Brier()([0.8, 0.2, 0], 0)], 0.08)
    run = make_bayes_aggregator(classes=("z", "a")).run([[[0.7, 0.3]]], ["z"])
    assert run.losses[0] == pytest.approx(0.356675, abs=1e-6)
    run = qs.Aggregator("log_density").run([[-800 - np.log(2 * np.pi) / 2]])
    assert run.losses[0] == pytest.approx(800.918939, abs=1e-6)


def test_weights_are_unchanged_when_all_losses_are_infinite():
    aggregator = make_bayes_aggregator(losses.Log(floor=0))
    run = aggregator.run(make_binary_forecasts([[0.6, 0.2], [0, 0]]), [0, 0])
    assert run.losses[1] == np.inf
    assert_allclose(aggregator.weights, [0.75, 0.25])
    assert run.summary().infinite == 1


@parametrize_convex_rules
def test_zero_prior_weight_stays_zero(rule):
    loss = "log_density" if is_supported("log_density", "sum", rule) else "square"
    aggregator = qs.Aggregator(loss, rule=rule, prior=[1, 0])
    assert_allclose(aggregator.run([[-900, 0]] * 3, [0] * 3).predictions, -900)
    assert_array_equal(aggregator.weights, [1, 0])


def test_run_accepts_any_array_layout():
    x = np.array([[1, 3], [10, 30], [5, 7]])
    for forecasts in (
        x,
        x.tolist(),
        np.asfortranarray(x),
        x.astype(">f8"),
        np.ma.masked_less(x, 0),
    ):
        run = qs.Aggregator("square", rule="mean").run(forecasts, [0, 0, 0])
        assert_array_equal(run.predictions, [2, 20, 6])


@parametrize_rules
def test_copies_and_results_share_no_memory(rule):
    dataset = make_dataset(losses.Square(), 4, 3)
    aggregator = qs.Aggregator("square", rule=rule, prior=[1, 2, 3])
    copies = [pickle.loads(pickle.dumps(aggregator)), copy.deepcopy(aggregator)]
    expected = run_batch(aggregator, dataset).predictions
    for duplicate in copies:
        assert_array_equal(run_batch(duplicate, dataset).predictions, expected)
    aggregator.weights[:], aggregator.certificate().experts[:] = 0, 0
    assert snapshot_state(aggregator) == snapshot_state(copies[0])


@pytest.mark.parametrize(
    ("options", "error", "message_pattern"),
    [
        ({"forecasts": [1, 2]}, ValueError, "forecasts"),
        ({"forecasts": [[1, 2, 3]] * 2}, ValueError, r"\b3\b"),
        ({"forecasts": [[1, 2], [3]]}, ValueError, "forecasts"),
        ({"forecasts": [["1", "2"]] * 2}, TypeError, "forecasts"),
        ({"forecasts": [[1j, 2]] * 2}, TypeError, "forecasts"),
        ({"forecasts": [[1, 2], [3, np.inf]]}, ValueError, "round 1, expert 1"),
        ({"outcomes": [1]}, ValueError, "outcomes"),
        ({"outcomes": [[1, 2]] * 2}, ValueError, "outcomes"),
        ({"outcomes": [1, np.inf]}, ValueError, "round 1"),
        ({"outcomes": None}, TypeError, "outcomes"),
        ({"delay": -1}, ValueError, "delay"),
        ({"delay": 0.5}, ValueError, "delay"),
        ({"delay": [1, 2, 3]}, ValueError, "delay"),
        ({"awake": [[1, 1], [1, 2]]}, ValueError, "round 1, expert 1"),
        ({"awake": [[1, 1], [-1, 1]]}, ValueError, "round 1, expert 0"),
        ({"awake": [[1, 1, 1]] * 2}, ValueError, "awake"),
        ({"progress": True}, TypeError, "progress"),
    ],
)
def test_run_error_names_cause_and_preserves_state(options, error, message_pattern):
    aggregator = qs.Aggregator("square")
    aggregator.update([1, 2], 2)
    initial_state = snapshot_state(aggregator)
    with pytest.raises(error, match=message_pattern):
        aggregator.run(**{"forecasts": [[1, 2], [3, 4]], "outcomes": [1, 2], **options})
    assert snapshot_state(aggregator) == initial_state


@pytest.mark.parametrize("prediction", [[0.5], [0.2, 0.2], [NAN, NAN], 0.5, "a"])
def test_update_rejects_invalid_prediction(prediction):
    aggregator, x = qs.Aggregator("log"), make_binary_forecasts([0.2, 0.7])
    aggregator.update(x, 0)
    initial_state = snapshot_state(aggregator)
    with pytest.raises((ValueError, TypeError), match="prediction"):
        aggregator.update(x, 0, prediction)
    assert snapshot_state(aggregator) == initial_state
