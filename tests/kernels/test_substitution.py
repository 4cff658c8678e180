"""`substitute` against general-purpose optimizers."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import softmax

import quasisum as qs
from quasisum import generators, losses, rules
from support.datasets import GENERATORS, get_test_id

CLASS_LOSSES = [losses.Log(0), losses.Brier(), losses.Spherical(), losses.Linear()]
EXTENDED_GENERATORS = [*GENERATORS, generators.Power(0.5)]


def make_pseudo_predictions(loss, generator, class_count, problem_count):
    rng = np.random.default_rng(0)
    aggregator = qs.Aggregator(loss, generator=generator, rule=rules.AA(2))
    return np.array(
        [
            aggregator.pseudo_prediction(x)
            for x in rng.dirichlet([1] * class_count, (problem_count, 3))
        ]
    )


def compute_excess(method, costs, budgets):
    return costs / budgets if method == "ratio" else costs - budgets


@pytest.mark.parametrize("method", ["ratio", "difference"])
@pytest.mark.parametrize("generator", EXTENDED_GENERATORS, ids=get_test_id)
@pytest.mark.parametrize("loss", CLASS_LOSSES, ids=lambda loss: loss.name)
def test_substitute_matches_slsqp(loss, generator, method):
    psi, outcomes = make_pseudo_predictions(loss, generator, 4, 2), np.arange(4)
    predictions, c = qs.substitute(psi, loss=loss, generator=generator, method=method)
    costs = generator(loss(predictions[:, None], outcomes))
    assert_allclose(c, (costs / generator(psi)).max(axis=1), rtol=1e-8)
    for cost, budgets in zip(costs, generator(psi), strict=True):

        def compute_excesses(z, budgets=budgets):
            return compute_excess(method, generator(loss(z[:4] / z[:4].sum(), outcomes)), budgets)

        baseline = minimize(
            lambda z: z[4],
            [0.25] * 4 + [compute_excesses(np.ones(4)).max()],
            bounds=[(1e-12, 1)] * 4 + [(None, None)],
            constraints=[
                {
                    "type": "ineq",
                    "fun": lambda z, compute_excesses=compute_excesses: z[4] - compute_excesses(z),
                },
                {"type": "eq", "fun": lambda z: z[:4].sum() - 1},
            ],
            method="SLSQP",
            tol=1e-10,
        )
        assert (
            -1e-8
            <= compute_excesses(baseline.x).max() - compute_excess(method, cost, budgets).max()
            <= 1e-5
        )


@pytest.mark.parametrize("method", ["ratio", "difference"])
@pytest.mark.parametrize("generator", EXTENDED_GENERATORS, ids=get_test_id)
@pytest.mark.parametrize("loss", CLASS_LOSSES, ids=lambda loss: loss.name)
def test_substitute_is_no_worse_than_grid_search(loss, generator, method, simd_level):
    psi = 10 ** np.random.default_rng(1).uniform(-3, 1, (40, 3))
    grid = np.array([(i, j, 60 - i - j) for i in range(61) for j in range(61 - i)]) / 60
    predictions, _ = qs.substitute(psi, loss=loss, generator=generator, method=method)
    actual_costs, grid_costs = (
        generator(loss(x[:, None], np.arange(3))) for x in (predictions, grid)
    )
    min_grid_excess = (
        compute_excess(method, grid_costs[:, None], generator(psi)).max(axis=2).min(axis=0)
    )
    assert (
        compute_excess(method, actual_costs, generator(psi)).max(axis=1)
        <= min_grid_excess + 1e-8 * (1 + abs(min_grid_excess))
    ).all()


@pytest.mark.parametrize("generator", EXTENDED_GENERATORS, ids=get_test_id)
@pytest.mark.parametrize("loss", [losses.Square((-1, 2)), losses.Absolute((-1, 2))], ids=str)
def test_substitute_equalizes_ratios_at_interval_bounds(loss, generator):
    psi = np.random.default_rng(2).uniform(0.1, 3, (30, 2))
    prediction, c = qs.substitute(psi, loss=loss, generator=generator)
    ratios = generator(loss(prediction[:, None], [-1, 2])) / generator(psi)
    assert_allclose(ratios, np.stack([c, c], axis=1), rtol=1e-7)
    assert (abs(prediction - 0.5) <= 1.5).all()


@pytest.mark.parametrize("class_count", [2, 9, 257, 50_000])
def test_substitute_recovers_forecast_for_any_class_count(class_count, simd_level):
    forecast = np.random.default_rng(3).dirichlet([3] * class_count)
    for loss, psi in [
        ("log", -np.log(forecast)),
        ("brier", forecast @ forecast + 1 - 2 * forecast),
        ("spherical", 1 - forecast / np.linalg.norm(forecast)),
        ("linear", 1 - forecast),
    ]:
        prediction, c = qs.substitute(psi * 1.5, loss=loss, generator=generators.Power(2))
        assert_allclose(prediction, forecast, rtol=1e-6)
        assert c == pytest.approx(1 / 1.5**2)


@pytest.mark.parametrize("row_count", [1, 40])
def test_substitute_finds_root_near_nonsmooth_point(row_count, simd_level):
    # The budgets are (1 + 1e-8)·psi, at which the last four probabilities are exactly 0.
    psi = np.array([0.4 / (1 + 1e-8), 0.6 / (1 + 1e-8), *[1 - 5e-9] * 4])
    prediction, c = qs.substitute(np.tile(psi, (row_count, 1)), loss="linear")
    assert_allclose(prediction[-1], [0.6, 0.4, 0, 0, 0, 0], rtol=0, atol=1e-14)
    assert_allclose(c, 1 + 1e-8, rtol=1e-14)


@pytest.mark.parametrize("complement", [1e-5, 1e-7, 1e-8, 1e-10])
@pytest.mark.parametrize("loss", [losses.Brier(), losses.Spherical()], ids=get_test_id)
def test_substitute_recovers_nearly_certain_forecast(loss, complement, simd_level):
    # A proper loss has no other prediction that does as well in every class.
    forecast = np.array([1 - complement, 0.6 * complement, 0.3 * complement, 0.1 * complement, 0])
    for scale in (1 + complement / 3, 1 + 1e-8, 1 - 1e-8):
        psi = loss(np.tile(forecast, (5, 1)), np.arange(5)) / scale
        prediction, c = qs.substitute(psi, loss=loss)
        assert_allclose(prediction, forecast, rtol=0, atol=1e-13)
        assert c == pytest.approx(scale, rel=1e-13, abs=0)


@pytest.mark.parametrize("method", ["ratio", "difference"])
@pytest.mark.parametrize("power", [0.3, 0.5, 2])
@pytest.mark.parametrize("loss", [losses.Brier(), losses.Spherical()], ids=get_test_id)
def test_substitute_is_stable_under_rounding_near_vertex(loss, power, method, simd_level):
    rng, problem_count = np.random.default_rng(0), 5000
    forecasts = rng.dirichlet([0.4] * 3, problem_count) * 10 ** rng.uniform(
        -18, -2, (problem_count, 1)
    )
    forecasts[:, 0] += 1 - forecasts.sum(axis=1)
    psi = loss(forecasts[:, None], np.arange(3)) * (
        1 + rng.integers(-8, 9, (problem_count, 3)) * 2.0**-53
    )
    actual, _ = qs.substitute(psi, loss=loss, generator=generators.Power(power), method=method)
    assert_allclose(actual, forecasts, rtol=0, atol=1e-12)


def test_substitute_batches_leading_axes_for_any_thread_count(simd_level):
    psi = np.random.default_rng(4).uniform(0.1, 5, (3, 20_001, 5))
    actual = [qs.substitute(psi, loss="log", method="difference", threads=n) for n in (1, 3)]
    assert_allclose(actual[0][0], softmax(-psi, axis=-1), rtol=1e-12)
    assert actual[0][1].shape == (3, 20_001)
    assert_array_equal(actual[0][0], actual[1][0])
    assert qs.substitute(np.empty((0, 4)), loss="log")[0].shape == (0, 4)


@pytest.mark.parametrize(
    ("loss", "method"), list(itertools.product(CLASS_LOSSES, ["ratio", "difference"]))
)
def test_substitute_handles_zero_and_infinite_psi(loss, method):
    assert_array_equal(qs.substitute([0, np.inf], loss=loss, method=method)[0], [1, 0])
    actual, _ = qs.substitute([0.4, np.inf, 0.4], loss=loss, method=method)
    assert_allclose(actual, [0.5, 0, 0.5], atol=1e-12)


@pytest.mark.parametrize("method", ["ratio", "difference"])
@pytest.mark.parametrize("generator", EXTENDED_GENERATORS, ids=get_test_id)
def test_substitute_preserves_certainty_under_rounding(generator, method, simd_level):
    psi = np.stack([1 + np.arange(-8, 9) * 2.0**-53, np.zeros(17)], axis=1)
    for loss, max_loss, expected in [
        ("brier", 2, [0, 1]),
        ("spherical", 1, [0, 1]),
        ("linear", 1, [0, 1]),
        (losses.Square((1, 2)), 1, 2),
        (losses.Absolute((1, 2)), 1, 2),
    ]:
        actual, _ = qs.substitute(max_loss * psi, loss=loss, generator=generator, method=method)
        assert_allclose(actual, [expected] * 17, atol=1e-7, err_msg=str(loss))


@pytest.mark.parametrize(
    ("psi", "options", "message_pattern"),
    [
        ([1, -1], {"loss": "log"}, "psi"),
        ([1, np.nan], {"loss": "log"}, "psi"),
        (1, {"loss": "log"}, "psi"),
        ([1, 1], {"loss": "square"}, "bounds"),
        ([1, 1, 1], {"loss": losses.Square((0, 1))}, "psi"),
        ([1, 1], {"loss": "log", "method": "mean"}, "method"),
    ],
)
def test_substitute_rejects_invalid_arguments(psi, options, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        qs.substitute(psi, **options)
