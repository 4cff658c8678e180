"""Generators against 60-digit arithmetic, and `Custom` against the built-in generators."""

import math
import pickle

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import losses, rules
from quasisum.generators import Custom, Exponential, Focal, Power, Sum
from support.datasets import GENERATORS, get_test_id, make_dataset, run_batch

REFERENCE_FORMULAS = [
    (Sum(), lambda x: x),
    *((Power(p), lambda x, p=p: x**p) for p in (0.01, 0.5, 1.5, 2, 3, 10, 17.3)),
    *((Focal(g), lambda x, g=g: (-mpmath.expm1(-x)) ** g * x) for g in (0, 0.5, 1, 2, 7.5)),
    *((Exponential(a), lambda x, a=a: mpmath.expm1(a * x) / a) for a in (1e-9, 0.3, 2)),
]


@pytest.mark.parametrize(
    ("generator", "u"), REFERENCE_FORMULAS, ids=[str(g) for g, _ in REFERENCE_FORMULAS]
)
def test_generator_matches_high_precision_reference(generator, u, simd_level):
    x = np.concatenate([np.geomspace(1e-15, 300, 41), 1 + np.array([-1e-9, 0, 1e-9])])
    with mpmath.workdps(60):
        values = [float(u(mpmath.mpf(v))) for v in x]
        slopes = [float(mpmath.diff(u, mpmath.mpf(v), h=v * 1e-20)) for v in x]
    assert_allclose(generator(x), values, rtol=2e-13)
    assert_allclose(generator.slope(x), slopes, rtol=2e-13)
    assert_allclose(generator.inverse(values), x, rtol=2e-13)
    assert_allclose(
        generator.profile(x, 0.5), np.exp(-0.5 * np.array(values)), rtol=1e-10, atol=1e-300
    )


@pytest.mark.parametrize("generator", [*GENERATORS, Power(0.5), Power(2.5)], ids=get_test_id)
def test_generator_handles_boundary_values_and_axes(generator, simd_level):
    for function in (generator, generator.inverse):
        assert_array_equal(function([0, np.inf, np.nan]), [0, np.inf, np.nan])
        assert isinstance(function(1), float)
    x = np.random.default_rng(0).uniform(0, 2, (3, 4))
    assert_allclose(generator(generator.aggregate(x, axis=0)), generator(x).sum(axis=0), rtol=1e-9)
    assert generator.aggregate([]) == 0
    assert generator.aggregate([0, 1.5]) == pytest.approx(1.5, rel=1e-9)


def test_aggregate_is_finite_when_terms_overflow():
    assert Power(10).aggregate([1e200, 1e200]) == pytest.approx(2**0.1 * 1e200)
    assert Power(2).aggregate([3e-200, 4e-200]) == pytest.approx(5e-200, abs=0)
    assert Exponential(1).aggregate([1000, 3]) == 1000


CUSTOM_EQUIVALENTS = {
    "identity": (Sum(), lambda: Custom(lambda x: x)),
    "square with inverse": (Power(2), lambda: Custom(np.square, np.sqrt)),
    "scalar root": (Power(0.5), lambda: Custom(math.sqrt)),
    "tenth power": (Power(10), lambda: Custom(lambda x: x**10)),
    "naive focal": (Focal(2), lambda: Custom(lambda x: (1 - np.exp(-x)) ** 2 * x)),
    "naive scalar exp": (Exponential(1), lambda: Custom(lambda x: math.exp(x) - 1)),
    "gaussian profile": (Power(2), lambda: Custom.from_profile(lambda x: np.exp(-x * x / 2), 0.5)),
    "scalar profile": (Sum(), lambda: Custom.from_profile(lambda x: math.exp(-x))),
}


@pytest.mark.parametrize("name", CUSTOM_EQUIVALENTS)
def test_custom_predictions_match_builtin(name):
    builtin, custom = CUSTOM_EQUIVALENTS[name][0], CUSTOM_EQUIVALENTS[name][1]()
    assert pickle.loads(pickle.dumps(custom)) == custom
    eta = 0.001 if builtin == Power(10) else 0.5
    for loss in (losses.Log(), losses.Brier(), losses.Square((1, 2))):
        data = make_dataset(loss, 300, 6, class_count=4)
        if loss.kind == "class":
            data.forecasts[::7, :3] = [[1, 0, 0, 0], [0.5, 0.5, 0, 0], [1 - 1e-9, 0, 1e-9, 0]]
            data.forecasts[5::31] = [1 - 3e-7, 1e-7, 1e-7, 1e-7]
        for rule in (rules.AA(eta), rules.AA(eta, "difference"), rules.BOA()):
            expected, actual = (
                run_batch(qs.Aggregator(loss, generator=g, rule=rule), data).predictions
                for g in (builtin, custom)
            )
            assert_allclose(actual, expected, rtol=0, atol=1e-7, err_msg=f"{loss} {rule}")


@pytest.mark.parametrize(
    "u",
    [
        lambda x: x * x / 2 if x < 1.3 else 1.3 * (x - 0.65),
        lambda x: max(x, 5 * x - 2.8),
        lambda x: min(x, 0.01 * x + 0.693),
        math.log1p,
        lambda x: math.log(1 + x),
        lambda x: math.log(math.cosh(x)),
        lambda x: x + math.sin(x) / 2,
        lambda x: 1e-9 * x,
        lambda x: 1e9 * x**3,
    ],
    ids=[
        "huber",
        "convex",
        "concave",
        "log1p",
        "log",
        "log cosh",
        "oscillating",
        "small scale",
        "large scale",
    ],
)
def test_custom_approximates_piecewise_and_scaled_functions(u):
    generator, x = Custom(u), np.geomspace(1e-2, 50, 2001)
    exact, is_smooth = (
        np.array([u(v) for v in x]),
        (abs(x / 0.7 - 1) > 0.04) & (abs(x / 1.3 - 1) > 0.04),
    )
    assert_allclose(generator(x)[is_smooth], exact[is_smooth], rtol=1e-8)
    assert_allclose(generator(x), exact, rtol=0.03)
    assert (np.diff(generator(x)) > 0).all()
    # The inverse is tabulated by value, so the distance to a breakpoint is measured in u.
    is_smooth = (abs(exact / u(0.7) - 1) > 0.03) & (abs(exact / u(1.3) - 1) > 0.03)
    assert_allclose(generator(generator.inverse(exact[is_smooth])), exact[is_smooth], rtol=1e-7)
    assert_allclose(generator(generator.inverse(exact)), exact, rtol=0.03)
    aggregator = qs.Aggregator("log", generator=generator, rule="aa")
    run_batch(aggregator, make_dataset(aggregator.loss, 100, 4))
    assert aggregator.certificate().learner <= aggregator.certificate().bound < np.inf


@pytest.mark.parametrize(
    ("u", "message"),
    [
        (lambda x: x + 1, r"u\(0\) = 1"),
        (lambda x: -x, "increasing"),
        (lambda x: 0 * x, "increasing"),
        (lambda x: x * (2 - x), r"increasing.*u\(1"),
        (lambda x: np.minimum(x, 3), r"unbounded.*u\(3"),
        (lambda x: np.maximum(x - 1, 0), "increasing"),
        (np.tanh, "unbounded"),
        (np.arctan, "unbounded"),
        (lambda x: x / (1 + x), "unbounded"),
        (lambda x: np.where(x < 4, x, np.nan), r"NaN near x = [34]"),
        (lambda x: -np.log1p(-x), r"near x = (0\.9|1)"),
        (lambda x: x + (x > 2), r"continuous.*2"),
        (lambda x: x + (x > 0), "continuous"),
    ],
)
def test_custom_error_reports_constraint_and_location(u, message):
    with pytest.raises(ValueError, match=message):
        Custom(u)


def test_custom_raises_on_invalid_inverse_function_or_profile():
    with pytest.raises(ValueError, match="inverse must satisfy"):
        Custom(np.square, np.cbrt)
    with pytest.raises(TypeError, match="function"):
        Custom(2)
    with pytest.raises(ValueError, match="zero at zero"):
        Custom.from_profile(lambda x: np.exp(-x) / 2)
