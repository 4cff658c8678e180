"""Each kernel of `Aggregator.run` is selected where expected, and matches a stream."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from quasisum import generators, losses
from support.corruptions import CORRUPTIONS
from support.datasets import (
    GENERATORS,
    RULES,
    add_missing_values,
    get_test_id,
    is_supported,
    make_dataset,
    remove_forecasts,
    run_batch,
    run_stream,
    snapshot_state,
)
from support.kernels import (
    BOUNDED_SQUARE,
    LOG,
    RATES,
    SCAN_LOSSES,
    WIDE_SHAPE,
    assert_kept_weights_match_sequential,
    assert_kernels_match_stream,
    assert_summaries_match_sequential,
    expect_kernel,
    list_selections,
    make_aa,
    make_bayes,
    make_fixed_share_aa,
    make_fixed_share_bayes,
    make_shaped_dataset,
    parametrize_aa_variants,
    parametrize_kernel_cases,
    run_sequential,
    use_kernel,
)
from support.reference import run_reference

# Shapes on each side of the vector, chunk and block sizes, and of the selection thresholds.
BOUNDARY_SHAPES = [
    (7, 2, 2),
    (8, 1, 2),
    (9, 3, 3),
    (1031, 9, 4),
    (131, 17, 5),
    (67, 8, 200),
    (41, 255, 7),
    (43, 256, 2),
    (531, 257, 3),
    (23, 1025, 10),
    (17, 3001, 9),
]
parametrize_scan_losses = pytest.mark.parametrize("loss", SCAN_LOSSES, ids=get_test_id)
parametrize_class_and_point_loss = pytest.mark.parametrize(
    "loss", [LOG, BOUNDED_SQUARE], ids=get_test_id
)


@parametrize_kernel_cases
def test_kernel_is_selected_by_default(case, simd_level):
    for delay in case.delays:
        for keep_weights in (False, True):
            with case.expect_kernel():
                run_batch(
                    case.make_aggregator(),
                    case.make_dataset(),
                    delay=delay,
                    keep_weights=keep_weights,
                )


@pytest.mark.parametrize("shape", [(45, 4, 3), (70, 13, 5), (50, 270, 2)], ids=str)
@parametrize_kernel_cases
def test_forced_kernel_matches_stream_in_predictions_and_weights(case, shape, simd_level):
    dataset = case.make_dataset(shape)
    is_awake = ~np.isnan(dataset.forecasts[..., 0])
    for delay in case.delays:
        streamed, weights = case.make_aggregator(prior=np.ones(shape[1])), []
        issued = run_stream(
            streamed,
            dataset,
            delay,
            before_predict=lambda s=streamed, weights=weights: weights.append(s.weights),
        )
        with use_kernel(case.kernel), case.expect_kernel():
            run = run_batch(case.make_aggregator(), dataset, delay=delay, keep_weights=True)
        assert_allclose(run.predictions, issued, rtol=0, atol=1e-10)
        awake_weights = (weights * is_awake)[is_awake.any(axis=1)]
        expected = awake_weights / awake_weights.sum(axis=1, keepdims=True)
        assert_allclose(run.weights[is_awake.any(axis=1)], expected, rtol=1e-8, atol=1e-100)


@parametrize_kernel_cases
def test_forcing_expert_lanes_disables_other_kernels(case):
    dataset = case.make_dataset()
    with use_kernel("expert_lanes"), expect_kernel("expert_lanes"):
        actual = run_batch(case.make_aggregator(), dataset).predictions
    expected = run_batch(case.make_aggregator(), dataset).predictions
    assert_allclose(actual, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("shape", BOUNDARY_SHAPES, ids=str)
@parametrize_scan_losses
def test_scan_matches_stream_on_boundary_shapes(loss, shape):
    prior = np.random.default_rng(1).uniform(0.1, 1, shape[1])
    dataset = make_shaped_dataset(loss, shape)
    assert_kernels_match_stream(partial(make_aa, loss, prior=prior), dataset)
    if loss == LOG:
        assert_kernels_match_stream(partial(make_bayes, prior=prior), dataset)
        for make_aggregator in (make_aa, make_bayes):
            assert_kept_weights_match_sequential(partial(make_aggregator, prior=prior), dataset)


@pytest.mark.parametrize("shape", [(9, 3, 3), (1031, 9, 4), (131, 17, 5), (41, 255, 7)], ids=str)
@parametrize_scan_losses
def test_scan_matches_stream_with_fixed_share(loss, shape):
    dataset, prior = make_shaped_dataset(loss, shape), np.arange(shape[1])
    for share in (1e-12, 0.05, 1):
        assert_kernels_match_stream(partial(make_aa, loss, share=share, prior=prior), dataset)


@pytest.mark.parametrize(
    "generator", [*GENERATORS, generators.Power(0.5), generators.Power(10)], ids=get_test_id
)
@parametrize_scan_losses
def test_scan_matches_stream_for_each_generator_and_substitution(loss, generator):
    eta = 0.001 if generator == generators.Power(10) else 1
    for method in qs.substitution.SUBSTITUTIONS:
        for shape in [(45, 5, 3), (19, 261, 4)]:
            dataset = make_shaped_dataset(loss, shape)
            assert_kernels_match_stream(partial(make_aa, loss, generator, eta, method), dataset)
        if generator in GENERATORS:
            masked = remove_forecasts(make_shaped_dataset(loss, (150, 5, 3)))
            assert_kernels_match_stream(partial(make_aa, loss, generator, 3, method), masked)


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("shape", [(1100, 5, 4), WIDE_SHAPE], ids=str)
@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_scan_matches_stream_across_fallback_rounds(corrupt, shape, delay):
    dataset = make_shaped_dataset(LOG, shape)
    corrupt(dataset.forecasts, dataset.outcomes, np.random.default_rng(2))
    for make_aggregator in (make_aa, make_bayes, make_fixed_share_aa, make_fixed_share_bayes):
        assert_kernels_match_stream(make_aggregator, dataset, delay)
        assert_kept_weights_match_sequential(make_aggregator, dataset, delay)
    assert_kernels_match_stream(partial(make_aa, "brier", generators.Power(0.5)), dataset, delay)


@pytest.mark.parametrize("delay", [1, 7, 8, 9, 149, 150, 1200])
@pytest.mark.parametrize("shape", [(1300, 5, 4), WIDE_SHAPE], ids=str)
@parametrize_class_and_point_loss
def test_delayed_scan_matches_stream_and_chunked_run(loss, shape, delay):
    dataset = make_shaped_dataset(loss, shape)
    assert_kernels_match_stream(partial(make_aa, loss), dataset, delay)
    for selection in list_selections(make_aa(loss), dataset):
        with use_kernel(*selection):
            single_run, chunked = make_aa(loss), make_aa(loss)
            actual = [
                run_batch(chunked, chunk, delay=delay).predictions
                for chunk in (dataset[:61], dataset[61:])
            ]
            expected = run_batch(single_run, dataset, delay=delay).predictions
            assert_allclose(np.concatenate(actual), expected, rtol=0, atol=1e-10)
            assert_allclose(
                chunked.certificate().experts, single_run.certificate().experts, rtol=1e-10
            )


@pytest.mark.parametrize("eta", RATES)
@parametrize_scan_losses
def test_masked_scan_matches_reference(loss, eta):
    template = make_aa(loss, eta=eta)
    dataset = add_missing_values(make_shaped_dataset(loss, (100, 4, 3)))
    predictions, expected_losses = run_reference(
        loss,
        template.generator,
        template.rule,
        dataset.forecasts,
        dataset.outcomes,
        awake=dataset.awake,
    )
    for selection in list_selections(template, dataset):
        with use_kernel(*selection):
            run = run_batch(make_aa(loss, eta=eta), dataset)
            assert_allclose(run.predictions, predictions, rtol=0, atol=1e-9)
            assert_allclose(run.losses, expected_losses, rtol=0, atol=1e-8)


@pytest.mark.parametrize("shape", [(700, 2, 2), (531, 9, 4), (203, 37, 5), (131, 5, 27)], ids=str)
@parametrize_scan_losses
def test_scan_matches_stream_with_missing_forecasts_and_activations(loss, shape):
    prior = np.random.default_rng(1).uniform(0.1, 1, shape[1])
    prior[0] *= shape[1] == 2
    clean = make_shaped_dataset(loss, shape)
    for dataset in (remove_forecasts(clean), add_missing_values(clean)):
        for eta in RATES:
            assert_kernels_match_stream(partial(make_aa, loss, eta=eta, prior=prior), dataset)
        if loss == LOG:
            assert_kernels_match_stream(partial(make_bayes, prior=prior), dataset)
            for make_aggregator in (make_aa, make_bayes):
                assert_kept_weights_match_sequential(partial(make_aggregator, prior=prior), dataset)


@pytest.mark.parametrize("delay", [1, 7, 32, 45, 1000])
@pytest.mark.parametrize("shape", [(531, 9, 4), (203, 37, 5)], ids=str)
@parametrize_class_and_point_loss
def test_delayed_scan_matches_stream_with_missing_values(loss, shape, delay):
    dataset = remove_forecasts(make_shaped_dataset(loss, shape))
    dataset.outcomes[4::9] = np.nan
    for eta in RATES:
        assert_kernels_match_stream(partial(make_aa, loss, eta=eta), dataset, delay)


@parametrize_aa_variants
def test_scan_summary_counts_sleeping_experts(make_aggregator):
    dataset = add_missing_values(make_shaped_dataset(LOG, (900, 6, 3)))
    assert_summaries_match_sequential(make_aggregator, dataset)


@pytest.mark.parametrize("rule", RULES, ids=get_test_id)
def test_point_run_matches_stream(rule, simd_level):
    point_losses = [losses.Square(), losses.Absolute(), losses.Percentage(), losses.Pinball(0.8)]
    supported_losses = [loss for loss in point_losses if is_supported(loss, "sum", rule)]
    assert supported_losses
    for loss in supported_losses:
        for shape in [(150, 8), (150, 13), (30, 301)]:
            dataset = make_dataset(loss, *shape)
            dataset.forecasts[20, 1], dataset.outcomes[25] = np.nan, np.nan
            batch, streamed = (qs.Aggregator(loss, rule=rule) for _ in range(2))
            actual, expected = run_batch(batch, dataset).predictions, run_stream(streamed, dataset)
            assert_allclose(actual, expected, rtol=0, atol=1e-10, err_msg=f"{loss} {shape}")
            assert_allclose(batch.certificate().experts, streamed.certificate().experts)


@pytest.mark.parametrize("expert_count", [5, 13, 43, 72])
@pytest.mark.parametrize(
    ("loss", "dtype", "has_activations", "rule"),
    [
        (loss, dtype, has_activations, rule)
        for loss, dtype, has_activations in [
            (losses.Square(), "f8", False),
            (losses.Pinball(0.8), "f4", False),
            (losses.Absolute(), "f8", True),
        ]
        for rule in RULES
        if is_supported(loss, "sum", rule)
    ],
    ids=get_test_id,
)
def test_point_run_is_bit_identical_in_blocks_and_single_rounds(
    loss, dtype, has_activations, rule, expert_count
):
    rng = np.random.default_rng(4)
    activations = rng.choice([0, 0.3, 1], (120, expert_count), p=[0.05, 0.05, 0.9])
    dataset = make_dataset(loss, 120, expert_count)
    dataset.forecasts[40:80][rng.random((40, expert_count)) < 0.1] = np.nan
    dataset.forecasts[60], dataset.outcomes[[25, 70]] = np.nan, np.nan
    dataset = dataset._replace(
        forecasts=dataset.forecasts.astype(dtype), awake=activations if has_activations else None
    )
    for simd_level in qs.simd.available():
        for delay in (0, 4):
            with use_kernel(None, simd_level):
                aggregators = [qs.Aggregator(loss, rule=rule) for _ in range(3)]
                runs = [
                    run_batch(aggregators[0], dataset, delay=delay),
                    run_batch(aggregators[1], dataset, delay=delay, keep_weights=True),
                    run_sequential(aggregators[2], dataset, delay),
                ]
                assert len({(run.predictions.tobytes(), run.losses.tobytes()) for run in runs}) == 1
                assert snapshot_state(aggregators[0]) == snapshot_state(aggregators[1])
