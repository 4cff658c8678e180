"""Interactions between delays, activations, priors, new experts and cached predictions."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import rules
from support.datasets import POINT_RULE_NAMES


def make_point_forecasts(round_count, expert_count, offset=0.0):
    rng = np.random.default_rng(0)
    y = offset + rng.normal(size=round_count)
    return y[:, None] + rng.normal(size=(round_count, expert_count)) * np.linspace(
        0.1, 3, expert_count
    ), y


@pytest.mark.parametrize("expert_count", [3, 8])
def test_delayed_stream_matches_run_across_add_expert(expert_count):
    x, y = make_point_forecasts(40, expert_count + 1)
    x[:20, -1] = np.nan
    expected = qs.Aggregator("square").run(x, y, delay=5).predictions
    aggregator, issued = qs.Aggregator("square"), []
    for t in range(40):
        active_count = expert_count + (t >= 20)
        if t == 20:
            aggregator.add_expert("new")
        if t > 5:
            aggregator.update(x[t - 6, :active_count], y[t - 6], issued[t - 6])
        issued.append(aggregator.predict(x[t, :active_count]))
    assert_allclose(issued, expected, atol=1e-10)


def test_run_reports_per_round_c_before_new_expert_is_initialized():
    rng = np.random.default_rng(0)
    x, y = rng.dirichlet([1, 1, 1], (24, 3)), rng.integers(3, size=24).astype(float)
    x[:20, 2], y[20:] = np.nan, np.nan
    aggregator = qs.Aggregator("brier", rule=rules.AA(3))
    c = aggregator.run(x, y).c[20:]
    assert_allclose(
        c, [qs.substitute(aggregator.pseudo_prediction(f), loss="brier")[1] for f in x[20:]]
    )


@pytest.mark.parametrize("rule", POINT_RULE_NAMES)
@pytest.mark.parametrize("outlier", [1e3, 1e20])
def test_zero_prior_expert_does_not_affect_predictions(rule, outlier):
    x, y = make_point_forecasts(100, 3)
    expected = qs.Aggregator("square", rule=rule).run(x, y)
    actual = qs.Aggregator("square", rule=rule, prior=[1, 1, 1, 0]).run(
        np.c_[x, 0 * y + outlier], y
    )
    assert_allclose(actual.predictions, expected.predictions, atol=1e-9)


def test_bound_is_equal_for_dense_and_masked_input():
    x, y = make_point_forecasts(200, 3, offset=1e7)
    dense, masked = (qs.Aggregator("square", rule=rules.AA(0.5)) for _ in range(2))
    dense.run(x, y)
    masked.run(x, y, awake=np.ones_like(x))
    assert dense.certificate().bound == masked.certificate().bound


def test_bayes_bound_covers_rounded_prediction():
    aggregator, x = qs.Aggregator("log", rule="aa"), np.array([[0.6, 0.4], [0.4, 0.6]])
    for _ in range(2000):
        aggregator.update(x, 0, aggregator.predict(x) * [1 - 5e-11, 1])
    assert aggregator.certificate().learner <= aggregator.certificate().bound


def test_run_without_outcomes_preserves_pending_delays():
    x, y = make_point_forecasts(40, 3)
    aggregator = qs.Aggregator("square")
    aggregator.run(x[:20], y[:20], delay=5)
    aggregator.run(x[20:21], [np.nan])
    single_run = qs.Aggregator("square").run(x, y, delay=5)
    assert_array_equal(
        aggregator.run(x[20:], y[20:], delay=5).predictions, single_run.predictions[20:]
    )


def test_pseudo_prediction_requires_aa():
    with pytest.raises(ValueError, match="AA"):
        qs.Aggregator("log").pseudo_prediction([[0.5, 0.5]])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(3,), (70,), (3, 2), (9, 4), (2, 30)], ids=str)
@pytest.mark.parametrize("rule", ["auto", "ewa"])
def test_update_uses_current_contents_of_reused_buffer(rule, shape, order):
    loss, rng = "log" if len(shape) == 2 else "square", np.random.default_rng(0)
    x = rng.dirichlet([5] * shape[1], shape[0]) if loss == "log" else rng.random(shape)
    for index in np.ndindex(shape):
        queried, unqueried = (
            qs.Aggregator(loss, rule=rule, prior=[1] * shape[0]) for _ in range(2)
        )
        buffer, awake = np.array(x, order=order), np.ones(shape[0])
        queried.predict(buffer, awake=awake)
        buffer[index] += 0.01
        for aggregator in (queried, unqueried):
            aggregator.update(buffer, 1, awake=awake)
        queried.predict(buffer, awake=awake)
        awake[index[0]] = 0.5
        for aggregator in (queried, unqueried):
            aggregator.update(buffer, 0, awake=awake)
        assert queried.certificate().experts.tolist() == unqueried.certificate().experts.tolist()
        assert queried.weights.tolist() == unqueried.weights.tolist()


def test_predict_distinguishes_binary_inputs():
    aggregator, x = qs.Aggregator("square", rule="mean"), 2.0 ** np.arange(6)
    weighted = qs.Aggregator("square", rule="mean", prior=x)
    masks = np.array([*itertools.product([0.0, 1.0], repeat=6)][1:])
    for first, second in itertools.permutations(masks, 2):
        aggregator.predict(x, awake=first)
        assert aggregator.predict(x, awake=second) == pytest.approx(x @ second / second.sum())
        weighted.predict(first)
        assert weighted.predict(second) == pytest.approx(x @ second / x.sum())


def test_all_zero_awake_differs_from_default_awake():
    aggregator = qs.Aggregator("log", rule="aa")
    x = np.array([[0.8, 0.2], [0.2, 0.8]])
    all_asleep = np.zeros(2)
    aggregator.predict(x)
    assert np.isnan(aggregator.predict(x, awake=all_asleep)).all()
    aggregator.predict(x)
    aggregator.update(x, 0, awake=all_asleep)
    assert aggregator.rounds == 0
