"""Extreme inputs yield a valid result or a ValueError, never an unreported NaN."""

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import quasisum as qs
from quasisum import generators, losses, rules
from support.datasets import (
    GENERATORS,
    LOSSES,
    RULES,
    Dataset,
    get_test_id,
    is_supported,
    run_batch,
    run_stream,
    snapshot_state,
)

SMALL_VALUES = [0, 5e-324, 1e-310, 1e-300, 1e-160, 1e-30, 1e-16, 1e-8]
LARGE_VALUES = [1e8, 1e30, 1e100, 1e150, 1e160, 1e300, 1.7e308]
NUMBERS = [*SMALL_VALUES, *LARGE_VALUES, 0.3, 1, 1 + 2**-52, 1.5, 2]
EXTREME_GENERATORS = [
    *GENERATORS,
    *map(generators.Power, (0.01, 0.5, 10, 1000)),
    *map(generators.Focal, (1e-9, 100)),
    *map(generators.Exponential, (1e-100, 30, 1e100)),
]
RATES = [1e-300, 1e-20, 1e-3, 1, 1e3, 1e20, 1e300]
EXTREME_RULES = st.one_of(
    st.sampled_from(RULES),
    st.just(rules.Auto()),
    st.builds(
        rules.AA,
        st.sampled_from([None, *RATES]),
        st.sampled_from(qs.substitution.SUBSTITUTIONS),
        st.sampled_from([0, 0, 0, 1e-300, 0.5, 1]),
    ),
    st.builds(
        rules.FixedShare,
        st.sampled_from([None, *RATES]),
        st.sampled_from([None, 0, 1e-300, 1]),
        gradient=st.booleans(),
        forget=st.sampled_from([0, 1e-300, 1 - 1e-16]),
    ),
)
property_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)


def make_extreme_dataset(loss, rng, class_count):
    """Return a dataset and a prior. It uses four values only, so that many runs are valid."""
    shape = rng.choice([1, 3, 17]), rng.choice([1, 2, 3, 9])
    values = rng.choice(NUMBERS, 4) * rng.choice([1, 1, -1], 4)
    outcomes = rng.choice(
        [1, 1 + 2**-52, 1.5, 2] if getattr(loss, "bounds", None) else values, shape[0]
    )
    if loss.kind == "class":
        forecasts = rng.choice([*rng.choice(SMALL_VALUES, 3), 0.5], (*shape, class_count))
        np.put_along_axis(forecasts, rng.integers(0, class_count, (*shape, 1)), 1, axis=2)
        forecasts /= forecasts.sum(axis=2, keepdims=True)
        outcomes = rng.integers(0, class_count, shape[0]) * 1.0
    elif loss.kind == "cdf":
        forecasts = np.sort(
            rng.choice([*SMALL_VALUES, 0.5, 1 - 1e-16, 1, 1], (*shape, len(loss.grid)))
        )
    elif loss.kind == "density":
        forecasts = rng.choice(
            [*(values if rng.random() < 0.3 else -abs(values)), -np.inf][: rng.integers(4, 6)],
            shape,
        )
    else:
        forecasts = rng.choice(values, (*shape, len(loss.levels)) if loss.has_axis else shape)
    if rng.random() < 0.3:
        forecasts[rng.random(shape) < 0.2], outcomes[rng.random(shape[0]) < 0.1] = np.nan, np.nan
    awake = rng.choice([0, 5e-324, 1e-300, 1e-20, 0.5, 1, 1], shape) if rng.random() < 0.2 else None
    prior = rng.permutation([1, *rng.choice([0, 1e-320, 1e-200, 1, 1e200], shape[1] - 1)])
    return Dataset(forecasts, outcomes, awake), prior if rng.random() < 0.3 else None


def assert_valid_run(loss, generator, rule, seed, class_count):
    rng = np.random.default_rng(seed)
    (dataset, prior), delay = make_extreme_dataset(loss, rng, class_count), rng.choice([0, 0, 2])
    aggregator = qs.Aggregator(loss, generator=generator, rule=rule, prior=prior)
    initial_state, error_message = snapshot_state(aggregator), None
    try:
        run = run_batch(aggregator, dataset, delay=delay, keep_weights=True)
    except ValueError as error:
        error_message = str(error)
    if error_message is not None:
        assert error_message.startswith("round "), "the error names no round"
        assert snapshot_state(aggregator) == initial_state, "an error changed the state"
        return
    x = dataset.forecasts.reshape(*dataset.forecasts.shape[:2], -1)
    awake = ~np.isnan(x).any(axis=2) & (True if dataset.awake is None else dataset.awake > 0)
    any_awake, predictions = awake.any(axis=1), run.predictions.reshape(len(x), -1)
    assert (np.isnan(predictions).any(axis=1) == ~any_awake).all(), "NaN prediction"
    assert (np.isnan(run.losses) == (~any_awake | np.isnan(dataset.outcomes))).all(), "NaN loss"
    assert np.isfinite([*aggregator.weights.flat, *run.weights[any_awake].flat]).all(), "NaN weight"
    if rule.name != "ridge":
        assert (aggregator.weights >= 0).all(), "negative weight"
        assert np.allclose(run.weights[any_awake].sum(axis=1), 1), "weights do not sum to one"
    if loss.kind == "class":
        assert np.allclose(predictions[any_awake].sum(axis=1), 1), "not probabilities"
    certificate = aggregator.certificate()
    assert not np.isnan([certificate.learner, *certificate.experts]).any(), "NaN total"
    assert certificate.bound is None or certificate.learner <= certificate.bound, "bound violated"
    assert run.summary().scored == aggregator.rounds
    if not delay:
        streamed = qs.Aggregator(loss, generator=generator, rule=rule, prior=prior)
        issued = run_stream(streamed, dataset)
        assert (np.isnan(issued) == np.isnan(run.predictions)).all(), "NaN in the stream"
        certificate = streamed.certificate()
        assert certificate.bound is None or certificate.learner <= certificate.bound, (
            "bound violated in the stream"
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", [*LOSSES, losses.Log(0), losses.Log(1e-300)], ids=get_test_id)
@property_settings
@given(st.sampled_from(EXTREME_GENERATORS) | st.just("sum"), EXTREME_RULES, st.integers(0, 2**32))
def test_run_returns_valid_result_or_raises(loss, generator, rule, seed):
    assume(is_supported(loss, generator, rule))
    for class_count in (3, 27) if loss.kind == "class" else (None,):
        assert_valid_run(loss, generator, rule, seed, class_count)


@pytest.mark.parametrize("loss", ["log", "brier", "spherical", "linear"])
@property_settings
@given(
    st.sampled_from(EXTREME_GENERATORS),
    st.sampled_from(["ratio", "difference"]),
    st.lists(st.sampled_from([*NUMBERS, np.inf]) | st.floats(min_value=0), min_size=2, max_size=10),
)
def test_substitute_returns_valid_distribution(loss, generator, method, psi):
    prediction, c = qs.substitute(psi, loss=loss, generator=generator, method=method)
    assert (prediction >= 0).all()
    assert prediction.sum() == pytest.approx(1)
    assert c >= 0
    assert prediction[np.argmin(psi)] == pytest.approx(prediction.max())


@property_settings
@given(st.sampled_from(EXTREME_GENERATORS), st.lists(st.floats(min_value=0), min_size=1))
def test_generators_are_nondecreasing(generator, x):
    for function in (generator, generator.inverse):
        values = function(np.sort(x))
        assert (values >= 0).all()
        assert (values[1:] >= values[:-1] * (1 - 1e-9)).all()


@pytest.mark.parametrize("rule", RULES, ids=get_test_id)
@settings(property_settings, max_examples=25)
@given(st.lists(st.tuples(st.floats(), st.floats(), st.floats()), min_size=1, max_size=6))
def test_stream_remains_usable_after_arbitrary_floats(rule, rows):
    aggregator = qs.Aggregator("square", rule=rule, experts=["a", "b"])
    aggregator.update([1, 2], 3)
    for *forecasts, outcome in rows:
        initial_state = snapshot_state(aggregator)
        try:
            aggregator.update(np.array(forecasts), outcome)
        except ValueError:
            assert snapshot_state(aggregator) == initial_state
    assert np.isfinite(aggregator.predict([1, 2]))


@pytest.mark.parametrize(
    ("loss", "generator", "forecasts"),
    [
        (losses.Log(0), generators.Exponential(30), [[0, 0, 1]]),
        (losses.Log(0), generators.Power(0.01), [[5e-324, 1, 5e-324]]),
        (losses.LogDensity(), generators.Power(0.01), [-1e30, -5e-324]),
    ],
)
@pytest.mark.parametrize("rule", ["auto", "mlpol", "normalhedge"])
def test_weights_stay_normalized_when_gradient_overflows(rule, loss, generator, forecasts):
    aggregator = qs.Aggregator(loss, generator=generator, rule=rule)
    aggregator.run([forecasts] * 2, [1, 1])
    assert aggregator.weights.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("loss", "rule", "prior", "forecasts", "outcomes"),
    [
        ("absolute", rules.AA(0.7), [1, 1, 1e200], [[1, -1e150, 1e100]], [1e100]),
        ("linear", rules.AA(1e-20, share=0.5), [1e-200, 1], [[[0, 1], [0.7, 0.3]]], [1]),
        (losses.Log(0), "aa", None, [[[0.5, 0.5], [1, 1e-310]], [[1, 1e-310], [0, 1]]], [1, 1]),
    ],
)
def test_bound_holds_despite_rounding(loss, rule, prior, forecasts, outcomes):
    aggregator = qs.Aggregator(loss, rule=rule, prior=prior)
    aggregator.run(forecasts, outcomes)
    assert aggregator.certificate().learner <= aggregator.certificate().bound


@pytest.mark.parametrize("rule", ["aa", "auto"])
def test_bound_counts_round_with_only_zero_prior_expert_awake(rule):
    aggregator = qs.Aggregator("log", rule=rule, prior=[0, 1])
    aggregator.run([[[0.999, 0.001], [np.nan, np.nan]], [[0.5, 0.5], [0.5, 0.5]]], [1, 1])
    assert aggregator.certificate().learner <= aggregator.certificate().bound
