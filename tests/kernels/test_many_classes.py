"""The forecast layout with classes in the SIMD lanes, used from 24 classes."""

import copy
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import generators, losses, rules
from support.datasets import (
    ALL_RULES,
    GENERATORS,
    LOSSES,
    Dataset,
    add_missing_values,
    get_test_id,
    is_supported,
    make_dataset,
    run_batch,
    run_stream,
    snapshot_state,
)
from support.reference import run_reference
from support.reference_formulas import build_cost

CLASS_LOSSES = [loss for loss in LOSSES if loss.kind == "class"]
# (expert_count, class_count): full and partial vectors, one or more forecast groups and tiles.
SHAPES = [(1, 24), (3, 25), (8, 31), (9, 32), (2, 47), (19, 33)]
CONFIGS = [
    (*config, shape)
    for config, shape in zip(
        (s for s in itertools.product(CLASS_LOSSES, GENERATORS, ALL_RULES) if is_supported(*s)),
        itertools.cycle([*SHAPES, (5, 27)]),
    )
]


def add_dominant_classes(dataset):
    """Give one class a probability above 0.5, where the loss formulas branch, in half the rows."""
    rng, forecasts = np.random.default_rng(2), dataset.forecasts.copy()
    for t, n in np.argwhere(rng.random(forecasts.shape[:2]) < 0.5):
        forecasts[t, n] *= 0.3
        forecasts[t, n, int(dataset.outcomes[t - n % 2])] += 0.7
    return dataset._replace(forecasts=forecasts)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda s: "-".join(map(get_test_id, s)))
def test_run_and_stream_match_reference(config):
    loss, generator, rule, (expert_count, class_count) = config
    tolerance = 1e-7 if isinstance(generator, generators.Custom) else 1e-9
    clean = add_dominant_classes(make_dataset(loss, 6, expert_count, class_count=class_count))
    for dataset, delay in [(clean, 0), (add_missing_values(clean), 1)]:
        batch = qs.Aggregator(loss, generator=generator, rule=rule)
        streamed = copy.copy(batch)
        run = run_batch(batch, dataset, delay=delay)
        predictions, expected_losses = run_reference(
            *config[:3], *tuple(dataset)[:2], awake=dataset.awake, delay=delay
        )
        assert_allclose(run.predictions, predictions, rtol=0, atol=tolerance)
        assert_allclose(run.losses, expected_losses, rtol=0, atol=100 * tolerance)
        assert_allclose(run_stream(streamed, dataset, delay), run.predictions, rtol=0, atol=1e-10)
        certificate = batch.certificate()
        assert certificate.bound is None or certificate.learner <= certificate.bound


@pytest.mark.parametrize("rule", ["boa", rules.AA(0.7), rules.AA(0.7, "mean")], ids=str)
def test_zero_probability_classes_do_not_affect_predictions(rule, simd_level):
    narrow = add_missing_values(make_dataset(losses.Log(), 30, 11, class_count=4))
    class_indices = [0, 7, 8, 28]
    wide = np.zeros((30, 11, 29)) * narrow.forecasts[..., :1]
    wide[..., class_indices] = narrow.forecasts
    outcomes = np.interp(narrow.outcomes, range(4), class_indices)
    actual = run_batch(
        qs.Aggregator(losses.Log(0), rule=rule), Dataset(wide, outcomes, narrow.awake)
    )
    expected = run_batch(qs.Aggregator(losses.Log(0), rule=rule), narrow)
    assert_allclose(actual.predictions[:, class_indices], expected.predictions, rtol=0, atol=1e-10)
    assert_allclose(actual.losses, expected.losses, rtol=0, atol=1e-9)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("loss", CLASS_LOSSES, ids=get_test_id)
def test_losses_match_formula(loss, shape, simd_level):
    x, y, _ = add_dominant_classes(make_dataset(loss, shape[0] + 9, 1, class_count=shape[1]))
    formula = build_cost(loss, generators.Sum())
    x[3], y[5] = np.nan, np.nan
    expected = [np.nan if t in (3, 5) else formula(x[t, 0], y[t]) for t in range(len(y))]
    assert_allclose(loss(x[:, 0], y), expected, rtol=1e-12)


@pytest.mark.parametrize("rule", ["auto", "aa", rules.AA(0.5, share=0.1)], ids=str)
def test_run_is_bit_identical_for_any_layout_and_dtype(rule, simd_level):
    x, y, _ = make_dataset(losses.Log(), 20, 3, class_count=70)
    x = x.astype(np.float32)
    negative_strides = x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1]
    expected = qs.Aggregator("log", rule=rule).run(x.astype(float), y).predictions
    for forecasts in (x, np.asfortranarray(x), negative_strides, x.astype(">f8")):
        assert_array_equal(qs.Aggregator("log", rule=rule).run(forecasts, y).predictions, expected)


@pytest.mark.parametrize("index", [0, 8, 24])
@pytest.mark.parametrize("value", [np.nan, -0.001, 0.5, np.inf])
def test_run_error_reports_round_and_expert_and_preserves_state(index, value, simd_level):
    x, y, _ = make_dataset(losses.Log(), 4, 10, class_count=25)
    aggregator = qs.Aggregator("log")
    aggregator.update(x[0], 0)
    initial_state, x[2, 9, index] = snapshot_state(aggregator), value
    with pytest.raises(ValueError, match="round 2, expert 9"):
        aggregator.run(x, y)
    assert snapshot_state(aggregator) == initial_state


def test_predict_raises_zeros_to_floor(simd_level):
    floor, certain = 1e-4, np.eye(27)[[26]]
    expected = np.maximum(certain[0], floor) / (1 + 26 * floor)
    assert_allclose(
        qs.Aggregator(losses.Log(floor), rule="boa").predict(certain), expected, rtol=1e-14
    )


def test_late_update_finds_record_after_add_expert_and_simd_level_change(simd_level):
    x, y, _ = make_dataset(losses.Log(), 8, 8, class_count=27)
    x *= np.random.default_rng(0).uniform(0.99, 1.01, (8, 8, 1))
    with qs.simd.forced(qs.simd.available()[0]):
        original = qs.Aggregator("log", experts=range(8))
        original.run(x[:4], y[:4])
        issued = [original.predict(forecasts) for forecasts in x[4:]]
    extended = copy.copy(original)
    extended.add_expert(8)
    for forecasts, outcome, prediction in zip(x[4:], y[4:], issued, strict=True):
        original.update(forecasts, outcome, prediction)
        extended.update(np.vstack([forecasts, np.full(27, np.nan)]), outcome, prediction)
    actual = extended.predict(np.vstack([x[0], np.full(27, np.nan)]))
    assert_allclose(actual, original.predict(x[0]), rtol=0, atol=1e-12)
