import math
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import quasisum as qs
from quasisum.density import LinearPool, compare, expected_risk, mix

WEIGHTS = [0.40, 0.35, 0.25]
FORECASTS = np.array([[0.5, 0.3, 0.2], [0.3, 0.4, 0.3], [0.2, 0.5, 0.3]])
HALF_LOG_2PI = math.log(2 * math.pi) / 2


def approximate(value):
    return pytest.approx(value, abs=1e-5)


def test_compare_matches_closed_form_for_one_observation():
    log_densities = np.log([0.10, 0.40, 0.24])
    result = compare(log_densities, WEIGHTS)
    assert math.exp(mix(log_densities, WEIGHTS)) == approximate(0.24)
    assert result.pool == approximate(1.42712)
    assert result.components == approximate([2.302585, 0.916291, 1.427116])
    assert result.weighted_average == approximate(1.59852)
    assert result.gap == approximate(1.59852 - 1.42712)


def test_compare_matches_empirical_risks_of_discrete_forecasts():
    outcomes = np.repeat([0, 1, 2], [8, 7, 5])
    result = compare(np.log(FORECASTS.T[outcomes]), WEIGHTS)
    assert result.components == approximate([1.10101, 1.10328, 1.18737])
    assert result.weighted_average == approximate(1.12339)
    assert result.pool == approximate(1.08510)
    pool = LinearPool(FORECASTS, WEIGHTS)
    assert pool.pmf([0, 1, 2]) == approximate([0.355, 0.385, 0.260])
    assert expected_risk(pool, [0.40, 0.35, 0.25]) == approximate(1.08510)


def test_compare_returns_negative_loss_for_density_above_one():
    components = [stats.norm(0, 0.2), stats.norm(0, 1)]
    result = compare([q.logpdf(0) for q in components], [0.25, 0.75])
    assert LinearPool(components, [0.25, 0.75]).pdf(0) == approximate(0.797885)
    assert result.components == approximate([-0.69050, 0.91894])
    assert result.pool == approximate(0.22579)
    assert result.weighted_average == approximate(0.51658)


def test_pool_risk_can_exceed_best_component_risk():
    truth, other = stats.norm(), stats.norm(3)
    pooled = expected_risk(LinearPool([truth, other], [0.5, 0.5]), truth)
    best, worst = expected_risk(truth, truth), expected_risk(other, truth)
    assert best + 0.4 < pooled < (best + worst) / 2
    y = truth.rvs(20_000, random_state=0)
    result = compare(np.c_[truth.logpdf(y), other.logpdf(y)], [0.5, 0.5])
    assert result.components.min() < result.pool < result.weighted_average
    assert result.pool == pytest.approx(pooled, abs=0.02)


def test_zero_weight_component_has_no_effect():
    assert mix([-900, 0], [1, 0]) == -900
    for entry in (-np.inf, np.inf, np.nan):
        result = compare([[-1.0, entry]], [1, 0])
        assert (result.pool, result.weighted_average, result.gap) == (1, 1, 0)
    pool = LinearPool([stats.uniform(), stats.cauchy()], [1, 0])
    assert (pool.mean(), pool.support()) == (0.5, (0, 1))


def test_log_density_does_not_underflow_in_far_tail():
    assert -LinearPool([stats.norm()] * 2, [0.3, 0.7]).logpdf(40) == approximate(800.918939)
    assert compare([stats.norm.logpdf(40)], [1]).pool == approximate(800.918939)


@pytest.mark.parametrize("shift", [0, -1e4])
def test_compare_matches_convex_oracle_loss(shift):
    log_densities = np.log([[0.8, 0.2], [0.8, 0.2], [0.2, 0.8]]) + shift
    best = qs.oracles.convex(log_densities, None, "log_density")
    assert best.weights == approximate([7 / 9, 2 / 9])
    assert compare(log_densities, [7 / 9, 2 / 9]).pool == approximate(best.mean_loss)


def test_compare_handles_zero_and_infinite_densities():
    one_zero = compare([-np.inf, 0.0], [0.5, 0.5])
    assert (one_zero.pool, one_zero.gap) == (approximate(math.log(2)), np.inf)
    all_zero = compare([-np.inf, -np.inf], [0.5, 0.5])
    assert (all_zero.pool, all_zero.weighted_average, all_zero.gap) == (np.inf, np.inf, 0)
    assert mix([np.inf, 0.0], [0.5, 0.5]) == np.inf


@pytest.mark.parametrize(
    "layout",
    [
        np.asarray,
        np.asfortranarray,
        lambda a: a.astype(np.float32),
        lambda a: a.astype(">f8"),
        lambda a: a.astype(int),
        lambda a: a[::-2],
        lambda a: a[:0],
        lambda a: a.reshape(2, 3, -1, 11),
    ],
)
def test_mix_matches_logsumexp(layout):
    rng = np.random.default_rng(0)
    values, weights = layout(rng.normal(0, 300, (42, 11))), rng.dirichlet(np.ones(11))
    expected = special.logsumexp(values.astype(float), axis=-1, b=weights)
    np.testing.assert_allclose(mix(values, weights), expected, rtol=1e-12, strict=True)


def test_compare_accepts_weights_per_observation():
    rng = np.random.default_rng(1)
    values, weights = rng.normal(0, 3, (50, 4)), rng.dirichlet(np.ones(4), 50)
    weights[0] = [1, 0, 0, 0]
    result = compare(values, weights)
    pool, average = -np.log((weights * np.exp(values)).sum(1)), -(weights * values).sum(1)
    np.testing.assert_allclose(result.pointwise_pool, pool, atol=1e-12)
    np.testing.assert_allclose(result.pointwise_weighted_average, average, atol=1e-12)
    np.testing.assert_allclose(result.pointwise_gap, average - pool, atol=1e-12)
    assert result.gap == pytest.approx(result.weighted_average - result.pool)


@pytest.mark.parametrize("function", [mix, compare])
def test_pandas_arguments_must_have_equal_labels(function):
    values = pd.DataFrame({"a": [-1.0, -2.0], "b": [-3.0, -5.0]}, index=["mon", "tue"])
    weights = pd.DataFrame({"a": [0.9, 0.2], "b": [0.1, 0.8]}, index=values.index)
    for aligned in (weights, weights.iloc[0]):
        actual, expected = function(values, aligned), function(values.values, aligned.values)
        assert repr(actual) == repr(expected)
    for misaligned in (weights[::-1], weights[["b", "a"]], weights.iloc[0, ::-1]):
        with pytest.raises(ValueError, match="same index"):
            function(values, misaligned)


def test_mix_normalizes_rounded_weights():
    assert mix([-2.0, -2.0, -2.0], [0.33, 0.33, 0.33]) == pytest.approx(-2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mix([0, 0], [0.1, 0.3]), ValueError, "sum to 1"),
        (lambda: mix([0, 0], [1.5, -0.5]), ValueError, "non-negative"),
        (lambda: mix([0, 0], [np.nan, 1]), ValueError, "non-negative"),
        (lambda: mix([0, 0, 0], [0.5, 0.5]), ValueError, "last axis"),
        (lambda: mix([[0, 0], [0, np.nan]], [0.5, 0.5]), ValueError, "row 1 for expert 1"),
        (lambda: mix(["a", "b"], [0.5, 0.5]), TypeError, "log_densities"),
        (lambda: compare(np.empty((0, 2)), [0.5, 0.5]), ValueError, "no observations"),
        (lambda: LinearPool([stats.norm()], [0.5, 0.5]), ValueError, "1 components"),
        (lambda: LinearPool([stats.norm(), 3.0], [0.5, 0.5]), TypeError, "component 1"),
        (lambda: LinearPool([stats.norm(0, -1)], [1]), ValueError, "component 0"),
        (lambda: LinearPool([stats.norm(), stats.poisson(1)], [0.5, 0.5]), ValueError, "discrete"),
        (lambda: LinearPool([stats.norm()], [1]).pmf(0), TypeError, "use pdf"),
        (lambda: LinearPool([stats.norm()], [1]).interval(95), ValueError, "confidence"),
        (lambda: LinearPool([stats.norm([0, 1])], [1]).rvs(1), ValueError, "size"),
        (lambda: expected_risk(stats.norm(), stats.poisson(1)), ValueError, "both"),
        (lambda: expected_risk(stats.norm([0, 1]), stats.norm()), ValueError, "batches"),
    ],
)
def test_density_functions_raise_on_invalid_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "components",
    [
        [stats.norm(-1, 0.5), stats.uniform(0, 2), stats.norm(3, 2)],
        [stats.Normal(mu=-1, sigma=0.5), stats.Uniform(a=0, b=2), stats.norm(3, 2)],
    ],
)
def test_continuous_pool_matches_scipy_mixture(components):
    distributions = [
        stats.Normal(mu=-1, sigma=0.5),
        stats.Uniform(a=0, b=2),
        stats.Normal(mu=3, sigma=2),
    ]
    pool, mixture = LinearPool(components, WEIGHTS), stats.Mixture(distributions, weights=WEIGHTS)
    x, q = np.linspace(-4, 12, 24).reshape(4, 6), np.array([1e-12, 0.1, 0.5, 0.9])
    names = {"pdf": "pdf", "logpdf": "logpdf", "cdf": "cdf", "sf": "ccdf", "logsf": "logccdf"}
    for pool_method, scipy_method in names.items():
        np.testing.assert_allclose(
            getattr(pool, pool_method)(x), getattr(mixture, scipy_method)(x), rtol=1e-9
        )
    np.testing.assert_allclose(np.exp(pool.logcdf(x)), mixture.cdf(x))
    np.testing.assert_allclose(pool.ppf(q), mixture.icdf(q), rtol=1e-9)
    np.testing.assert_allclose(pool.isf(q), mixture.iccdf(q), rtol=1e-9)
    np.testing.assert_allclose(pool.interval(0.8), mixture.icdf([0.1, 0.9]))
    np.testing.assert_allclose(
        [pool.mean(), pool.std(), pool.moment(3), pool.median()],
        [mixture.mean(), mixture.standard_deviation(), mixture.moment(3), mixture.median()],
    )
    samples = pool.rvs(5000, random_state=0)
    assert stats.kstest(samples, mixture.cdf).pvalue > 0.01
    np.testing.assert_array_equal(samples, pool.rvs(5000, random_state=0))


DISCRETE_DISTRIBUTIONS = [
    stats.binom(12, 0.3),
    stats.hypergeom(20, 7, 12),
    stats.poisson(2, loc=-5),
    stats.Binomial(n=12, p=0.3),
    stats.make_distribution(stats.poisson)(mu=3.0),
]


@pytest.mark.parametrize("first", DISCRETE_DISTRIBUTIONS)
def test_discrete_pool_matches_probability_table(first):
    pool, k = LinearPool([first, stats.poisson(9)], [0.6, 0.4]), np.arange(-6, 70)
    masses = 0.6 * first.pmf(k) + 0.4 * stats.poisson(9).pmf(k)
    np.testing.assert_allclose(pool.pmf(k), masses)
    np.testing.assert_allclose(pool.cdf(k + 0.5), masses.cumsum())
    q = np.linspace(0.001, 0.999, 200)
    np.testing.assert_array_equal(pool.ppf(q), k[np.searchsorted(masses.cumsum(), q)])
    np.testing.assert_array_equal(pool.isf(1 - q), pool.ppf(q))
    np.testing.assert_array_equal(pool.ppf(pool.cdf(np.arange(1, 15))), np.arange(1, 15))
    assert pool.var() == pytest.approx(masses @ k**2 - (masses @ k) ** 2)
    counts = np.bincount(pool.rvs(20_000, random_state=0) + 6, minlength=len(k))
    np.testing.assert_allclose(counts / 20_000, masses, atol=0.01)


def test_pool_quantiles_handle_bounds_and_disconnected_support():
    pool = LinearPool([stats.uniform(0, 1), stats.uniform(5, 1)], [0.5, 0.5])
    levels = [-0.1, 0, 0.25, 0.5, 0.75, 1, 1.1, np.nan]
    np.testing.assert_allclose(pool.ppf(levels), [np.nan, 0, 0.5, 1, 5.5, 6, np.nan, np.nan])
    assert (pool.isf(0), pool.isf(1), pool.cdf(np.inf)) == (6, 0, 1)
    assert np.isnan(pool.pdf(np.nan))


def test_pool_variance_handles_large_mean_and_infinite_moments():
    assert LinearPool([stats.norm(1e9), stats.norm(1e9 + 2)], [0.5, 0.5]).var() == approximate(2)
    assert LinearPool([stats.norm(), stats.pareto(0.5)], [0.5, 0.5]).var() == np.inf


def test_pool_broadcasts_array_parameters():
    centers = np.array([-3.0, 0.0, 8.0])
    batch = LinearPool([stats.Normal(mu=centers), stats.t(5, centers + 1), stats.norm()], WEIGHTS)
    samples = batch.rvs((3000, 3), random_state=0)
    for n, center in enumerate(centers):
        single_pool = LinearPool(
            [stats.norm(center), stats.t(5, center + 1), stats.norm()], WEIGHTS
        )
        assert [batch.logpdf(1)[n], batch.ppf(0.3)[n], batch.var()[n]] == pytest.approx(
            [single_pool.logpdf(1), single_pool.ppf(0.3), single_pool.var()]
        )
        assert stats.kstest(samples[:, n], single_pool.cdf).pvalue > 0.01


@pytest.mark.parametrize("x", [0.3, [0.1, 0.9], np.linspace(0.05, 0.95, 6).reshape(2, 3)])
def test_pool_preserves_parameters_within_family(x):
    class Shifted(type(stats.norm)):
        def _cdf(self, x):
            return stats.norm.cdf(x - 1)

    histograms = [stats.rv_histogram(([1, n], [0, 0.5, 1]), density=False)(0) for n in (1, 3)]
    distributions = [
        *(stats.norm(0, 2), stats.gamma(2, scale=3), stats.norm(loc=1), stats.norm(), *histograms),
        *(stats.norm(5, 1), stats.gamma(0.5, scale=1), stats.norm(scale=4), stats.norm(loc=-1)),
        *(Shifted(name="norm")(0, 2), stats.norm()),
    ]
    weights = np.arange(1, 13) / 78
    pool = LinearPool(distributions, weights)
    for method in ("pdf", "cdf"):
        expected = sum(
            w * getattr(distribution, method)(x)
            for w, distribution in zip(weights, distributions, strict=True)
        )
        np.testing.assert_allclose(getattr(pool, method)(x), expected, rtol=1e-13, strict=True)


def test_pool_preserves_settings_and_precision_within_family():
    first, second = stats.levy_stable(1.5, 0.5), stats.levy_stable(1.5, 0.5)
    second.parameterization = "S0"
    single, double = stats.gamma(np.float32(2.1)), stats.gamma(2.3)
    for a, b in [(first, second), (single, double)]:
        expected = (a.pdf(0.3) + b.pdf(0.3)) / 2
        assert LinearPool([a, b], [0.5, 0.5]).pdf(0.3) == pytest.approx(expected, rel=1e-13)


def test_nested_pool_survives_pickling():
    a, b, c = stats.norm(), stats.laplace(2), stats.expon()
    nested = LinearPool([LinearPool([a, b], [0.5, 0.5]), c], [0.8, 0.2])
    expected = 0.4 * a.pdf(1) + 0.4 * b.pdf(1) + 0.2 * c.pdf(1)
    assert pickle.loads(pickle.dumps(nested)).pdf(1) == pytest.approx(expected)


@pytest.mark.parametrize(
    "truth",
    [
        stats.norm(1e6, 1e-3),
        stats.Normal(mu=3, sigma=1e8),
        stats.cauchy(),
        stats.laplace(),
        stats.uniform(2, 3),
        stats.triang(0.2),
        stats.beta(0.5, 0.5),
        stats.beta(2, 0.3),
        stats.gamma(0.02),
        stats.lognorm(3),
        stats.pareto(0.5),
        stats.poisson(3),
        stats.binom(9, 0.2),
        stats.geom(1e-3),
        stats.rv_discrete(values=([0.5, 2.25, 40], WEIGHTS)),
    ],
)
def test_expected_risk_of_truth_equals_entropy(truth):
    assert expected_risk(truth, truth) == pytest.approx(truth.entropy(), abs=1e-6)


@pytest.mark.parametrize(
    ("forecast", "truth", "risk"),
    [
        (stats.norm(50, 0.1), stats.norm(), HALF_LOG_2PI + math.log(0.1) + 2501 / 0.02),
        (stats.norm(), stats.t(3), HALF_LOG_2PI + 3 / 2),
        (stats.norm(), stats.t(2.01), HALF_LOG_2PI + 201 / 2),
        (stats.laplace(), stats.pareto(1.5), math.log(2) + 3),
        (stats.expon(), stats.uniform(), 0.5),
        (stats.geom(0.5), stats.zipf(3), math.log(2) * special.zeta(2) / special.zeta(3)),
        (stats.norm(), LinearPool([stats.norm(-99), stats.norm(99)], [0.5, 0.5]), 4901.9189385),
        ([0.5, 0.5, 0.0], [1.0, 0.0, 0.0], math.log(2)),
    ],
)
def test_expected_risk_matches_closed_form(forecast, truth, risk):
    assert expected_risk(forecast, truth) == pytest.approx(risk, rel=1e-7)


def test_expected_risk_resolves_narrow_component():
    pool = LinearPool([stats.norm(), stats.norm(0.37, 1e-4)], [0.5, 0.5])

    def compute_log_ratio(x):
        return stats.norm.pdf(x) * np.log1p(stats.norm.pdf(x, 0.37, 1e-4) / stats.norm.pdf(x))

    expected = (
        stats.norm.entropy() + math.log(2) - integrate.quad(compute_log_ratio, 0.369, 0.371)[0]
    )
    assert expected_risk(pool, stats.norm()) == pytest.approx(expected, abs=1e-9)


def test_expected_risk_of_histogram_equals_entropy():
    counts = np.r_[0, np.random.default_rng(0).integers(1, 50, 40), 0]
    histogram = stats.rv_histogram((counts, np.arange(43) / 7), density=False)
    expected = stats.entropy(counts) - math.log(7)
    assert expected_risk(histogram, histogram) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("forecast", "truth", "reason"),
    [
        (stats.norm(), stats.cauchy(), "diverges"),
        (stats.norm(), stats.t(2), "diverges"),
        (stats.norm(), stats.pareto(2), "upper tail"),
        (stats.laplace(), stats.cauchy(), "diverges"),
        (stats.invgamma(2), stats.expon(), "lower tail"),
        (stats.geom(0.5), stats.zipf(2), "diverges"),
        (stats.expon(), stats.norm(), "density is 0"),
        (stats.uniform(-50, 100), stats.norm(), "density is 0"),
        (LinearPool([stats.uniform(), stats.uniform(1.001)], [0.5, 0.5]), stats.uniform(0, 2), "0"),
        (stats.binom(500, 0.01), stats.poisson(5), "0 at 501"),
        ([0.5, 0.0, 0.5], [0.4, 0.2, 0.4], "0 at 1"),
    ],
)
def test_expected_risk_raises_if_not_integrable(forecast, truth, reason):
    with pytest.raises(ValueError, match=f"not integrable.*{reason}"):
        expected_risk(forecast, truth)


def test_aggregator_pool_has_bayes_weights_under_aa():
    components = [stats.norm(0, 0.05), stats.norm(0.02, 0.1), stats.t(3, 0, 0.1)]
    y = stats.norm(0, 0.07).rvs(30, random_state=0)
    log_densities = np.column_stack([q.logpdf(y) for q in components])
    agg = qs.Aggregator("log_density", rule=qs.rules.AA(eta=1))
    run = agg.run(log_densities, keep_weights=True)

    evidence = log_densities.sum(0)
    assert run.losses.sum() == pytest.approx(math.log(3) - special.logsumexp(evidence))
    assert run.losses.sum() < 0
    np.testing.assert_allclose(mix(log_densities, run.weights), run.predictions)
    pool = agg.pool(components)
    np.testing.assert_allclose(pool.weights, special.softmax(evidence))
    assert pool.logpdf(0.1) == pytest.approx(agg.predict([q.logpdf(0.1) for q in components]))


def test_auto_pool_risk_is_close_to_entropy():
    components = [stats.norm(-2), stats.norm(2)]
    truth = LinearPool(components, [0.7, 0.3])
    y = truth.rvs(3000, random_state=0)
    agg = qs.Aggregator("log_density")
    agg.run(np.column_stack([q.logpdf(y) for q in components]))
    assert expected_risk(agg.pool(components), truth) < expected_risk(truth, truth) + 0.02


def test_aggregator_raises_on_negative_loss_under_nonlinear_generator():
    with pytest.raises(ValueError, match="sum"):
        qs.Aggregator("log_density", generator=qs.generators.Power(2)).run([[0.7, -0.9]])
