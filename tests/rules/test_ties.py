"""Rounding, and so the unit and the order of the experts, must not decide a prediction."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from quasisum import losses, rules

RULES = [
    rules.Auto(),
    rules.Median(),
    rules.RelativeLoss(),
    *(
        rule(gradient=gradient)
        for rule in (
            rules.BOA,
            rules.MLpol,
            rules.MLewa,
            rules.EWA,
            rules.FixedShare,
            rules.AdaHedge,
            rules.NormalHedge,
        )
        for gradient in (True, False)
    ),
]


def simulate_ties(kind, seed):
    rng = np.random.default_rng(seed)
    y = 20 + 3 * rng.normal(size=30)
    x = y[:, None] + rng.normal(size=(30, 5)) * np.linspace(1, 3, 5)
    if kind == "integers":
        return x.round(), y.round()
    if kind == "mean column":
        return np.c_[x, x.mean(axis=1)], y
    x[rng.random(x.shape) < 0.3] = np.nan
    x[:20, 0] = np.nan
    return x, y


def assert_invariant(loss, rule, x, y):
    expected = qs.Aggregator(loss, rule=rule).run(x, y).predictions
    actual = qs.Aggregator(loss, rule=rule).run(0.7 * x[:, ::-1], 0.7 * y).predictions / 0.7
    assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("loss", ["square", "absolute", losses.Pinball(0.8)], ids=str)
@pytest.mark.parametrize("kind", ["integers", "mean column", "missing"])
def test_point_predictions_ignore_unit_and_expert_order(rule, loss, kind):
    for seed in range(20):
        assert_invariant(loss, rule, *simulate_ties(kind, seed))


@pytest.mark.parametrize("rule", ["auto", "boa", "mlpol"])
@pytest.mark.parametrize("kind", ["integers", "mean column", "missing"])
def test_shared_quantiles_ignore_unit_and_expert_order(rule, kind):
    for seed in range(20):
        x, y = simulate_ties(kind, seed)
        assert_invariant(
            losses.Pinball([0.1, 0.5, 0.9], shared=True), rule, x[..., None] + [-2, 0, 2], y
        )


@pytest.mark.parametrize("rule", ["boa", "mlewa", "mlprod"])
def test_mean_column_has_no_first_regret(rule):
    x = np.array([0.1, 0.7, 1.3, 2.9])
    weights = []
    for mean in x.mean() * np.array([1 - 4e-16, 1, 1 + 4e-16]):
        aggregator = qs.Aggregator("square", rule=rule)
        aggregator.update(np.r_[x, mean], 0.4)
        weights.append(aggregator.weights)
    assert_allclose(weights, [weights[1]] * 3, rtol=1e-12)


def test_rounded_mean_column_does_not_dominate_default():
    x = np.array([10.111, 12.72, 13.3, 19.9])
    aggregator = qs.Aggregator("square")
    aggregator.update(np.r_[x, x.mean().round(2)], 10.4)
    assert aggregator.weights.argmax() == 0
