"""SciPy's transformed random variables, compared with equivalent classic distributions."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from quasisum.density import LinearPool, expected_risk

NORMAL = stats.Normal()
SHIFTED_NORMAL = stats.Normal(mu=1, sigma=2)
GAMMA = stats.make_distribution(stats.gamma)(a=5.0)
EQUIVALENT_PAIRS = {
    "truncated": (stats.truncate(SHIFTED_NORMAL, -1, 4), stats.truncnorm(-1, 1.5, 1, 2)),
    "exp": (stats.exp(NORMAL), stats.lognorm(1)),
    "log": (stats.log(GAMMA), stats.loggamma(5)),
    "reciprocal": (1 / GAMMA, stats.invgamma(5)),
    "square": (NORMAL**2, stats.chi2(1)),
    "folded": (abs(SHIFTED_NORMAL), stats.foldnorm(0.5, scale=2)),
    "order_statistic": (
        stats.order_statistic(stats.Uniform(a=0, b=3), r=2, n=5),
        stats.beta(2, 4, scale=3),
    ),
    "shifted_exp": (2 * stats.exp(NORMAL) + 1, stats.lognorm(1, 1, 2)),
    "mixture": (stats.Mixture([stats.exp(NORMAL), stats.exp(-NORMAL)]), stats.lognorm(1)),
}
parametrize_pairs = pytest.mark.parametrize(
    ("variable", "classic"), EQUIVALENT_PAIRS.values(), ids=list(EQUIVALENT_PAIRS)
)


@parametrize_pairs
def test_pool_of_transformed_variable_matches_classic_distribution(variable, classic):
    other = stats.norm(1)
    pool = LinearPool([variable, other], [0.7, 0.3])
    # 0 and 1 are bounds of the support of some variables.
    x = np.array([-3, 0, 0.3, 1, 2, 9])
    for method in ("pdf", "cdf", "sf"):
        expected = 0.7 * getattr(classic, method)(x) + 0.3 * getattr(other, method)(x)
        assert_allclose(getattr(pool, method)(x), expected, rtol=1e-8)
    assert not pool.discrete
    assert pool.mean() == pytest.approx(0.7 * classic.mean() + 0.3)
    assert_allclose(pool.cdf(pool.interval(0.8)), [0.1, 0.9])
    assert stats.kstest(pool.rvs(200, random_state=0), pool.cdf).pvalue > 0.001


@parametrize_pairs
def test_expected_risk_of_transformed_variable_equals_entropy(variable, classic):
    assert expected_risk(variable, variable) == pytest.approx(classic.entropy(), abs=1e-6)


def test_pool_broadcasts_batch_of_truncated_variables():
    means = np.array([0.0, 1.0])
    pool = LinearPool([stats.truncate(stats.Normal(mu=means), lb=0)], [1])
    classic = stats.truncnorm(-means, np.inf, means)
    assert_allclose([pool.pdf(1), pool.ppf(0.3)], [classic.pdf(1), classic.ppf(0.3)])
    assert pool.rvs((4, 2), random_state=0).shape == (4, 2)


def test_pool_is_continuous_if_density_is_infinite_at_median():
    assert not LinearPool([NORMAL**3], [1]).discrete


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pool: pickle.loads(pickle.dumps(pool))])
def test_cloned_pool_keeps_the_parameters_of_normal_variables(clone):
    pool = LinearPool([SHIFTED_NORMAL, 2 * SHIFTED_NORMAL + 1, NORMAL], [0.5, 0.3, 0.2])
    x = np.linspace(-3, 6, 7)
    expected = [0.5, 0.3, 0.2] @ stats.norm.cdf(x, [[1], [3], [0]], [[2], [4], [1]])
    assert_allclose(clone(pool).cdf(x), expected)
