"""`Pinball(levels, pool="linear")`: the quantiles of the mixture of the experts' distributions."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import quasisum as qs
from quasisum import rules
from quasisum.losses import Loss, Pinball
from support.reference_quantiles import compute_linear_pool

LEVELS = np.array([0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975])
HUB_LEVELS = np.array([0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99])
RULES = [
    rules.Auto(),
    rules.AA(substitution="mean"),
    rules.BOA(),
    rules.FixedShare(),
    rules.MLpol(),
    rules.MLpol(gradient=False),
    rules.MLprod(),
    rules.OGD(),
    rules.RelativeLoss(),
]


def pool_forecasts(forecasts, weights, levels=LEVELS):
    aggregator = qs.Aggregator(Pinball(levels, pool="linear"), rule="mean", prior=weights)
    return aggregator.predict(np.asarray(forecasts, float))


def create_mixture_rounds(round_count, offsets=(-2, 2, 7)):
    """Return three normal experts, and outcomes from the mixture 0.3 : 0.7 of the first two."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=(round_count, 1)) + offsets
    outcomes = np.where(rng.random(round_count) < 0.3, means[:, 0], means[:, 1])
    return means[..., None] + stats.norm.ppf(LEVELS), outcomes + rng.normal(size=round_count)


@pytest.mark.parametrize("levels", [[0.2, 0.7], LEVELS, HUB_LEVELS, [1e-9, 0.5, 0.999]])
def test_normal_experts_give_quantiles_of_normal_mixture(levels):
    means, sigmas, weights = np.array([[-1, 0.5, 4], [1, 0.1, 3], [0.2, 0.5, 0.3]])

    def compute_residual(x, level):
        return weights @ stats.norm.cdf(x, means, sigmas) - level

    expected = [optimize.brentq(compute_residual, -50, 50, (p,), xtol=1e-14) for p in levels]
    forecasts = stats.norm.ppf(levels, means[:, None], sigmas[:, None])
    assert_allclose(pool_forecasts(forecasts, weights, levels), expected, rtol=1e-10)


@pytest.mark.parametrize("levels", [[0.3, 0.6], LEVELS, HUB_LEVELS])
@pytest.mark.parametrize("expert_count", [2, 5, 19])
@pytest.mark.parametrize("has_ties", [False, True])
def test_pool_matches_root_search(levels, expert_count, has_ties):
    rng = np.random.default_rng(expert_count)
    for _ in range(3):
        # The quantiles are unsorted, so they cross.
        forecasts = rng.lognormal(
            rng.normal(size=(expert_count, 1)), 1, (expert_count, len(levels))
        )
        forecasts = np.floor(forecasts) if has_ties else forecasts
        weights = rng.dirichlet(np.ones(expert_count))
        expected = compute_linear_pool(forecasts, weights, levels)
        assert_allclose(pool_forecasts(forecasts, weights, levels), expected, atol=1e-9)


def test_point_masses_give_exact_weighted_quantiles():
    forecasts = np.repeat([[7.0], [0.0], [0.3]], len(LEVELS), axis=1)
    assert_array_equal(pool_forecasts(forecasts, [0.2, 0.2, 0.6]), [0, 0, 0.3, 0.3, 0.3, 7, 7])


def test_level_between_two_point_masses_gives_their_midpoint():
    forecasts = np.repeat([[0.0], [10.0]], len(LEVELS), axis=1)
    assert_array_equal(pool_forecasts(forecasts, [0.5, 0.5]), [0, 0, 0, 5, 10, 10, 10])


def test_pool_stays_within_range_of_experts_at_each_level():
    forecasts = np.array([[0, 0.1, 1, 5, 20, 50, 90], [0, 0, 0, 0, 1, 2, 3], [0, 3, 4, 5, 6, 7, 8]])
    prediction = pool_forecasts(forecasts, [0.4, 0.3, 0.3])
    assert prediction[0] == 0
    assert (forecasts.min(axis=0) <= prediction).all()
    assert (prediction <= forecasts.max(axis=0)).all()


def test_equal_experts_and_one_awake_expert_are_unchanged():
    forecast = np.array([0, 0, 0.1, 1 / 3, 2, 2, 9])
    assert_array_equal(pool_forecasts([forecast] * 3, [0.2, 0.3, 0.5]), forecast)
    assert_array_equal(pool_forecasts([forecast * np.nan, forecast], [0.9, 0.1]), forecast)


@pytest.mark.parametrize(("unit", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e6)])
def test_pool_is_equivariant_under_unit_and_offset(unit, offset):
    forecasts, weights = create_mixture_rounds(1)[0][0], [0.3, 0.3, 0.4]
    actual = (pool_forecasts(forecasts * unit + offset, weights) - offset) / unit
    assert_allclose(actual, pool_forecasts(forecasts, weights), atol=1e-8)


def test_distant_expert_only_shifts_lower_levels():
    forecasts = stats.norm.ppf(LEVELS, [[0], [1e100]], [[1], [1e99]])
    actual = pool_forecasts(forecasts, [0.95, 0.05])
    assert_allclose(actual[:-1], stats.norm.ppf(LEVELS[:-1] / 0.95), rtol=1e-10)
    assert_allclose(actual[-1], 1e100, rtol=1e-10)


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_prediction_is_pool_under_reported_weights(rule):
    # The experts are too close to each other to be clipped.
    forecasts, outcomes = create_mixture_rounds(31, offsets=(-1, 1, 2))
    aggregator = qs.Aggregator(Pinball(LEVELS, pool="linear"), rule=rule)
    aggregator.run(forecasts[:-1], outcomes[:-1])
    expected = compute_linear_pool(forecasts[-1], aggregator.weights, LEVELS)
    assert_allclose(aggregator.predict(forecasts[-1]), expected, atol=1e-9)


@pytest.mark.parametrize("rule", ["boa", "mlpol"])
@pytest.mark.parametrize("delay", [0, 3])
def test_gradient_rules_learn_true_mixture(rule, delay):
    forecasts, outcomes = create_mixture_rounds(3000)
    linear = qs.Aggregator(Pinball(LEVELS, pool="linear"), rule=rule)
    run = linear.run(forecasts, outcomes, delay=delay)
    assert_allclose(linear.weights, [0.3, 0.7, 0], atol=0.07)
    average = qs.Aggregator(Pinball(LEVELS, shared=True), rule=rule).run(forecasts, outcomes)
    assert run.losses.mean() < average.losses.mean()


def test_default_rule_beats_mean_of_quantiles_on_two_modes():
    forecasts, outcomes = create_mixture_rounds(1000)
    linear, average = (
        qs.Aggregator(Pinball(LEVELS, True, pool=pool)).run(forecasts, outcomes).losses.mean()
        for pool in ("linear", "quantile")
    )
    assert linear < average


@pytest.mark.parametrize("rule", ["median", "ridge", "aa"])
def test_rule_without_mixture_weights_raises(rule):
    with pytest.raises(ValueError, match=f"(?i){rule}"):
        qs.Aggregator(Pinball(LEVELS, pool="linear"), rule=rule)


def test_saved_state_keeps_pool(tmp_path):
    forecasts, outcomes = create_mixture_rounds(20)
    aggregator = qs.Aggregator(Pinball(LEVELS, pool="linear"))
    aggregator.run(forecasts, outcomes)
    aggregator.save(tmp_path / "state")
    assert_array_equal(
        qs.load(tmp_path / "state").predict(forecasts[0]), aggregator.predict(forecasts[0])
    )


def test_loss_without_pool_field_averages_quantiles():
    loss = Pinball(LEVELS)
    del vars(loss)["pool"]
    assert pickle.loads(pickle.dumps(loss)) == Pinball(LEVELS, pool="quantile")
    saved = {"name": "pinball", "levels": LEVELS.tolist(), "shared": False}
    assert Loss.from_json(saved) == Pinball(LEVELS, pool="quantile")


def test_invalid_pool_raises():
    with pytest.raises(ValueError, match="pool must be 'quantile' or 'linear', got 'log'"):
        Pinball(LEVELS, pool="log")
    with pytest.raises(TypeError, match="pool must be"):
        Pinball(LEVELS, pool=1)
    with pytest.raises(ValueError, match="at least 2 levels"):
        Pinball(0.5, pool="linear")


@pytest.mark.parametrize("oracle", [qs.oracles.convex, qs.oracles.linear])
def test_oracles_of_level_by_level_means_reject_linear_pool(oracle):
    with pytest.raises(ValueError, match="pool='linear'"):
        oracle(*create_mixture_rounds(5), Pinball(LEVELS, pool="linear"))
