"""Losses and scores against other libraries and against their definitions."""

import numpy as np
import pandas as pd
import pytest
import scoringrules
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats
from sklearn import metrics

from quasisum import generators, losses, scoring
from support.datasets import LOSSES, get_test_id, make_dataset
from support.reference_formulas import build_cost


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("loss", LOSSES, ids=get_test_id)
def test_loss_and_gradient_match_reference(loss, simd_level):
    (x, y, _), formula = (
        make_dataset(loss, 11, 3, class_count=9),
        build_cost(loss, generators.Sum()),
    )
    pairs = [(np.atleast_1d(f).tolist(), float(y[t])) for t in range(11) for f in x[t]]
    assert_allclose(
        loss(x, y[:, None]).ravel(), [formula.compute_loss(*p) for p in pairs], rtol=1e-12
    )
    slopes = [[-1] if loss.kind == "density" else formula.compute_gradient(*p) for p in pairs]
    assert_allclose(loss.gradient(x, y[:, None]), np.reshape(slopes, x.shape), atol=1e-12)
    x[2, 1] = np.nan
    assert_array_equal(np.argwhere(np.isnan(loss(x, y[:, None]))), [[2, 1]])


@pytest.mark.parametrize("outcome", [-3, 0, 0.4, 1, 2.9, 7])
def test_grid_crps_matches_ensemble_crps(outcome):
    actual = losses.CRPS([0, 1, 3])([0.25, 0.75, 1], outcome)
    assert actual == pytest.approx(
        scoringrules.crps_ensemble(outcome, np.array([0.0, 1, 1, 3]), estimator="nrg")
    )


@pytest.mark.parametrize("class_count", [2, 3, 10, 37])
def test_class_scores_match_scikit_learn(class_count, rng, simd_level):
    p, y, labels = (
        rng.dirichlet([1] * class_count, 203),
        rng.integers(0, class_count, 203),
        range(class_count),
    )
    assert scoring.log_loss(p, y).mean() == pytest.approx(metrics.log_loss(y, p, labels=labels))
    brier = metrics.brier_score_loss(y, p, labels=labels, scale_by_half=False)
    assert scoring.brier(p, y).mean() == pytest.approx(brier)
    assert_allclose(scoring.spherical(p, y), 1 - p[range(203), y] / np.linalg.norm(p, axis=1))


def test_pinball_matches_scikit_learn(rng, simd_level):
    q, y, levels = rng.normal(size=(203, 3)), rng.normal(size=203), [0.1, 0.5, 0.7]
    level_losses = [
        metrics.mean_pinball_loss(y, x, alpha=tau) for x, tau in zip(q.T, levels, strict=True)
    ]
    assert scoring.pinball(q[:, 0], y, 0.1).mean() == pytest.approx(level_losses[0])
    assert scoring.pinball(q[:, :1], y, [0.1]).mean() == pytest.approx(level_losses[0])
    assert scoring.pinball(q, y, levels).mean() == pytest.approx(np.mean(level_losses))


@pytest.mark.parametrize("member_count", [1, 2, 7, 8, 9, 16, 33, 51, 100, 257, 1500])
def test_crps_ensemble_matches_scoringrules(member_count, rng, simd_level):
    x, y = rng.normal(size=(19, member_count)).round(1), rng.normal(size=19)
    expected = [
        scoringrules.crps_ensemble(*pair, estimator="nrg") for pair in zip(y, x, strict=True)
    ]
    assert_allclose(scoring.crps_ensemble(x, y), expected, rtol=1e-11)
    assert_allclose(scoring.crps_ensemble(np.asfortranarray(x + 1e6), y + 1e6), expected, atol=1e-9)
    x[3, -1], y[5] = np.nan, np.nan
    assert_array_equal(np.flatnonzero(np.isnan(scoring.crps_ensemble(x, y))), [3, 5])


def test_crps_normal_matches_scoringrules_and_quadrature(rng, simd_level):
    mu, sigma, y = rng.normal(size=(3, 1)), np.geomspace(1e-3, 100, 301), rng.normal(size=301)
    expected = scoringrules.crps_normal(y, mu, sigma)
    assert_allclose(scoring.crps_normal(mu, sigma, y), expected, rtol=1e-12)
    area = sum(integrate.quad(lambda z: stats.norm.cdf(z) ** 2, -40, end)[0] for end in (1, -1))
    assert scoring.crps_normal(0, 1, 1) == pytest.approx(area)
    assert_allclose(scoring.crps_normal([1, 1, 0], [0, 0, 1e-300], [3, 1, 1e100]), [2, 0, 1e100])


def test_interval_score_matches_scoringrules(rng, simd_level):
    (low, high), y = np.sort(rng.normal(size=(2, 203)), axis=0), rng.normal(size=203)
    expected = scoringrules.interval_score(y, low, high, 0.2)
    assert_allclose(scoring.interval_score(low, high, y, 0.2), expected)
    assert np.isnan(
        scoring.interval_score([np.nan, 0, 0], [1, np.nan, 1], [0, 0, np.nan], 0.2)
    ).all()


def test_scores_are_bit_identical_for_any_thread_count(rng):
    p, y = rng.dirichlet([1] * 3, 200_001), rng.integers(0, 3, 200_001)
    for score in (scoring.log_loss, scoring.brier, scoring.crps_ensemble):
        assert_array_equal(score(p, y, threads=1), score(p, y, threads=3))


@pytest.mark.parametrize(
    "score",
    [
        scoring.log_loss,
        scoring.crps_ensemble,
        lambda x, y: losses.Square().gradient(x[0], y),
        lambda x, y: scoring.pinball(x, y, [0.1, 0.9]),
        lambda x, y: scoring.crps_normal(x[0], x[1], y),
        lambda x, y: scoring.interval_score(x[0], x[1], y, 0.1),
        lambda x, y: scoring.regret(y, x),
    ],
)
def test_scores_raise_on_shifted_pandas_index(score):
    forecasts = pd.DataFrame([[0.25, 0.75]] * 3, index=[1, 2, 3])
    assert np.isfinite(score(forecasts, pd.Series([0, 1, 0], index=[1, 2, 3]))).all()
    with pytest.raises(ValueError, match="same index"):
        score(forecasts, pd.Series([0, 1, 0], index=[2, 3, 4]))


def test_regret_compares_only_shared_rounds():
    learner_losses, expert_losses = [1, 2, np.nan, 1], [[0, np.nan], [3, 1], [0, 0], [0.5, 0]]
    assert_allclose(scoring.regret(learner_losses, expert_losses), [1, 1, 1, 2])
    assert_allclose(
        scoring.regret(learner_losses, expert_losses, generator=generators.Power(2)), [1, 3, 3, 4]
    )
    # An expert is not compared before its first forecast.
    assert_allclose(scoring.regret([1, 1], [[3, np.nan], [3, 2]]), [-2, -1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scoring.log_loss([[0.5, 0.5], [0.1, 0.3]], [0, 0]), "1.*probabilities"),
        (lambda: scoring.brier([[0.5, 0.5]], [2]), "outcome"),
        (lambda: scoring.brier([[0.5, 0.5]] * 2, [0] * 3), "do not match"),
        (lambda: scoring.brier(0.5, 0), "vector"),
        (lambda: scoring.pinball([1, 2, 3], 0, [0.1, 0.9]), "forecast"),
        (lambda: scoring.crps_normal(0, -1, 0), "sigma"),
        (lambda: scoring.crps_ensemble([], 0), "members"),
        (lambda: scoring.interval_score(1, 0, 0, 0.1), "lower"),
        (lambda: scoring.interval_score(0, 1, 0, 1.5), "alpha"),
        (lambda: scoring.regret([1], [1]), "rounds"),
        (lambda: losses.Percentage()(1, 0), "outcome"),
    ],
)
def test_scores_raise_on_invalid_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
