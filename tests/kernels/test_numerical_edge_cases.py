"""Inputs on which a direct evaluation of the formulas loses precision."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import generators, losses, rules
from support.datasets import GENERATORS, Dataset, get_test_id, make_dataset, run_stream

EXTENDED_GENERATORS = [*GENERATORS, generators.Power(0.5), generators.Power(10)]


def run_batch_and_stream(make_aggregator, forecasts, outcomes):
    """Return the predictions of `run` and of a stream."""
    dataset = Dataset(np.array(forecasts, float), np.array(outcomes, float))
    return [
        make_aggregator().run(dataset.forecasts, dataset.outcomes).predictions,
        run_stream(make_aggregator(), dataset),
    ]


@pytest.mark.parametrize("method", ["ratio", "difference"])
@pytest.mark.parametrize("generator", EXTENDED_GENERATORS, ids=get_test_id)
@pytest.mark.parametrize("loss", [losses.Log(0), "brier", "spherical", "linear"], ids=get_test_id)
def test_aa_returns_forecast_of_single_expert(loss, generator, method, simd_level):
    def make_aggregator():
        return qs.Aggregator(loss, generator=generator, rule=rules.AA(0.5, method))

    for forecast in [
        (1, 1e-30),
        (1e-300, 1),
        (1, 1e-9, 1e-200),
        (0.2, 0.3, 0.5),
        (0.5, 0.5, 1e-40),
        (*[1e-30] * 12, 1, *[1e-200] * 14),
    ]:
        forecast = np.divide(forecast, sum(forecast))
        for actual in run_batch_and_stream(
            make_aggregator, [[forecast]] * 9, [np.argmax(forecast)] * 9
        ):
            # Only log loss distinguishes 1e-300 from 0.
            atol = 0 if loss == losses.Log(0) else 1e-12
            assert_allclose(actual, [forecast] * 9, rtol=1e-7, atol=atol)


def compute_exact_psi(forecasts, prior, p, eta):
    with mpmath.workdps(700):
        costs = [[(-mpmath.log(mpmath.mpf(v) / mpmath.fsum(x))) ** p for v in x] for x in forecasts]
        sums = [
            mpmath.fdot(prior, [mpmath.exp(-eta * cost) for cost in column]) / mpmath.fsum(prior)
            for column in zip(*costs, strict=True)
        ]
        return [float((-mpmath.log(total) / eta) ** (1 / mpmath.mpf(p))) for total in sums]


@pytest.mark.parametrize(
    ("forecasts", "prior", "p", "eta"),
    [
        pytest.param([[0.9, 0.1], [0.95, 0.05]], [1, 1], 10, 0.001, id="small"),
        pytest.param([[0.6, 0.4], [0.3, 0.7]], [1, 2], 1, 1e-14, id="small eta"),
        pytest.param([[1, 1e-100], [1, 1e-200]], [1, 1], 2, 1, id="large"),
        pytest.param([[1, 1e-30], [1, 1e-20]], [1, 1], 0.5, 2, id="near certain"),
        pytest.param([[1, 1e-30], [1, 1e-20]], [3, 1], 10, 0.001, id="near certain and small"),
        pytest.param([[1, 1e-250], [0.5, 0.5]], [1, 1e-200], 2, 0.5, id="weight near underflow"),
    ],
)
@pytest.mark.parametrize("copy_count", [1, 150])
@pytest.mark.parametrize("rare_class_count", [0, 25])
def test_pseudo_prediction_matches_high_precision_reference(
    forecasts, prior, p, eta, copy_count, rare_class_count, simd_level
):
    loss, generator = losses.Log(0), generators.Power(p)
    forecasts = [[*forecast, *[1e-280] * rare_class_count] for forecast in forecasts]

    def make_aggregator():
        return qs.Aggregator(
            loss, generator=generator, rule=rules.AA(eta), prior=prior * copy_count
        )

    psi = compute_exact_psi(forecasts, prior, p, eta)
    assert_allclose(make_aggregator().pseudo_prediction(forecasts * copy_count), psi, rtol=1e-10)
    expected, _ = qs.substitute(psi, loss=loss, generator=generator)
    for actual in run_batch_and_stream(make_aggregator, [forecasts * copy_count] * 8, [0] * 8):
        assert_allclose(actual[0], expected, rtol=1e-8)


def test_losses_keep_relative_accuracy_near_vertex(simd_level):
    forecast = [1, 1e-30]
    assert losses.Log(0)(forecast, 0) == pytest.approx(1e-30, rel=1e-12, abs=0)
    assert losses.Brier()(forecast, 0) == pytest.approx(2e-60, rel=1e-12, abs=0)
    assert losses.Spherical()(forecast, 0) == pytest.approx(5e-61, rel=1e-12, abs=0)
    assert losses.Linear()(forecast, 0) == pytest.approx(1e-30, rel=1e-12, abs=0)


@pytest.mark.parametrize("rule", ["aa", "auto"])
@pytest.mark.parametrize("bound_index", [0, 1])
@pytest.mark.parametrize("bounds", [(0, 1), (1, 2), (1000, 1001)])
def test_c_is_unaffected_by_rounding_at_bound(bounds, bound_index, rule):
    aggregator = qs.Aggregator(losses.Square(bounds), rule=rule)
    aggregator.run(np.tile(bounds, (60, 1)), np.full(60, bounds[bound_index]))
    assert aggregator.certificate().c == pytest.approx(1, abs=1e-9)
    assert aggregator.certificate().learner <= aggregator.certificate().bound


@pytest.mark.parametrize("generator", EXTENDED_GENERATORS, ids=get_test_id)
def test_log_floor_keeps_weights_positive(generator, simd_level):
    aggregator = qs.Aggregator("log", generator=generator, rule=rules.AA(1))
    # Under x¹⁰ each cost is about 4e15. Only a sum of two is exact, and so cancels in any order.
    run = aggregator.run([[[1, 0, 0], [0, 1, 0]]] * 20, [0, 0, 2, 1, 1] * 4)
    assert np.isfinite(run.losses).all()
    assert_allclose(aggregator.weights, 0.5, rtol=1e-6)
    assert aggregator.certificate().learner <= aggregator.certificate().bound < np.inf


def test_zero_probability_eliminates_expert_without_floor(simd_level):
    aggregator = qs.Aggregator(losses.Log(0), rule=rules.AA(1))
    run = aggregator.run([[[0, 1], [0.5, 0.5]]] + [[[1, 0], [0.5, 0.5]]] * 20, [0] * 21)
    assert_array_equal(aggregator.weights, [0, 1])
    assert_allclose(run.losses, np.log([4] + [2] * 20))
    assert aggregator.certificate().experts[0] == np.inf


def test_negative_losses_require_sum_generator():
    x = np.log([[3, 0.5], [2, 4]])
    run = qs.Aggregator("log_density", rule="aa").run(x)
    assert run.losses.sum() == pytest.approx(-np.log((3 * 2 + 0.5 * 4) / 2))
    with pytest.raises(ValueError, match=r"round 0, expert 0.*negative"):
        qs.Aggregator("log_density", generator=generators.Power(2)).run(x)
    with pytest.raises(ValueError, match="negative"):
        generators.Power(2)(-1)


@pytest.mark.parametrize(("loss", "shape"), [("square", (3, 8)), ("log", (3, 8, 2))])
def test_run_error_suggests_stacking_for_transposed_input(loss, shape):
    with pytest.raises(ValueError, match=r"np\.stack\(forecasts, axis=1\)"):
        qs.Aggregator(loss).run(list(np.full(shape, 0.5)), np.zeros(8))


@pytest.mark.parametrize("rule", ["auto", "adahedge", "boa", "mlpol", "mlprod", "normalhedge"])
@pytest.mark.parametrize(
    ("loss", "class_count"),
    [
        (losses.Log(), 5),
        (losses.Brier(), 5),
        (losses.Log(), 32),
        (losses.Brier(), 32),
        (losses.Pinball([0.2, 0.5, 0.6], shared=True), None),
        (losses.CRPS([1.1, 1.3, 1.4, 1.9]), None),
        (losses.Square((1, 2)), None),
    ],
    ids=str,
)
def test_equal_forecasts_accumulate_no_regret_from_rounding(loss, class_count, rule, simd_level):
    forecasts, outcomes, _ = make_dataset(loss, 40, 3, class_count=class_count)
    forecasts[:, 1] = forecasts[:, 0]
    for awake in ([0.1, 0, 0], [1, 0.7, 0]):
        for x, y in zip(forecasts, outcomes, strict=True):
            aggregator = qs.Aggregator(loss, rule=rule, prior=[1, 2, 4])
            aggregator.update(x, y, awake=np.array(awake))
            assert_allclose(aggregator.weights, np.array([1, 2, 4]) / 7, rtol=1e-9)
