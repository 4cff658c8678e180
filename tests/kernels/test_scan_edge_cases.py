"""Inputs that stress the pruning, scaling and masking of the fixed-rate scan kernels."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from quasisum import generators, losses
from support.datasets import Dataset, get_test_id, remove_forecasts, run_batch, run_stream
from support.kernels import (
    BOUNDED_SQUARE,
    BRIER,
    LOG,
    assert_kept_weights_match_sequential,
    assert_kernels_match_stream,
    assert_summaries_match_sequential,
    list_selections,
    make_aa,
    make_bayes,
    make_shaped_dataset,
    parametrize_aa_variants,
    use_kernel,
)


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("share", [0, 1e-30])
@pytest.mark.parametrize("copy_count", [1, 100])
def test_large_common_cost_preserves_weights_with_zero_prior_expert(copy_count, share, delay):
    forecasts = np.tile([[0.7, 0.3], [0.4, 0.6], [0.5, 0.5]], (40, copy_count, 1))
    forecasts[20, 0::3] = forecasts[20, 1::3] = (1e-9, 1 - 1e-9)
    dataset = Dataset(forecasts, np.where(np.arange(40) % 20, np.nan, 0))
    make_aggregator = partial(
        make_aa, "log", generators.Power(20), 1, share=share, prior=[1, 1, 0] * copy_count
    )
    expected_odds = np.exp(np.log(0.4) ** 20 - np.log(0.7) ** 20)
    for selection in list_selections(make_aggregator(), dataset):
        with use_kernel(*selection):
            aggregator = make_aggregator()
            run_batch(aggregator, dataset, delay=delay)
            odds = aggregator.weights[0] / aggregator.weights[1]
            assert odds == pytest.approx(expected_odds, rel=1e-10)


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("complement", [0, 1e-13, 1e-7])
def test_bayes_keeps_relative_accuracy_of_nearly_perfect_expert(complement, delay):
    dataset = make_shaped_dataset(LOG, (500, 11, 2))
    dataset.forecasts[:, 9] = np.abs(np.eye(2)[dataset.outcomes.astype(int)] - complement)
    expected = -500 * np.log1p(-max(complement, 2**-52))
    for selection in list_selections(make_bayes(), dataset):
        with use_kernel(*selection):
            aggregator = make_bayes()
            run_batch(aggregator, dataset, delay=delay)
            assert aggregator.certificate().experts[9] == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("complement", [1e-13, 1e-7])
def test_masked_bayes_keeps_relative_accuracy_of_nearly_perfect_expert(complement):
    dataset = remove_forecasts(make_shaped_dataset(LOG, (500, 70, 2)))
    is_awake = ~np.isnan(dataset.forecasts[:, 9, 0])
    nearly_perfect = np.abs(np.eye(2)[dataset.outcomes.astype(int)] - complement)
    dataset.forecasts[is_awake, 9] = nearly_perfect[is_awake]
    for selection in list_selections(make_bayes(), dataset):
        with use_kernel(*selection):
            actual = run_batch(make_bayes(), dataset).summary().expert_losses[9]
            assert actual == pytest.approx(-np.log1p(-complement), rel=1e-12, abs=0)


@pytest.mark.parametrize("floor", [2**-52, 1e-16, 1e-200])
@pytest.mark.parametrize("shape", [(700, 3, 2), (300, 21, 7)], ids=str)
def test_bayes_matches_stream_on_random_one_hot_forecasts(shape, floor):
    rng = np.random.default_rng(4)
    forecasts = np.eye(shape[2])[rng.integers(shape[2], size=shape[:2])]
    dataset = Dataset(forecasts, rng.integers(shape[2], size=shape[0]).astype(float))
    make_aggregator = partial(make_aa, losses.Log(floor), "sum", 1)
    expected = run_stream(make_aggregator(), dataset)
    for selection in list_selections(make_aggregator(), dataset):
        with use_kernel(*selection):
            assert_allclose(run_batch(make_aggregator(), dataset).predictions, expected, rtol=1e-9)


@pytest.mark.parametrize("shape", [(30_011, 3, 2), (1500, 300, 3)], ids=str)
@pytest.mark.parametrize(("generator", "eta"), [("sum", 1), (generators.Power(2), 5)], ids=str)
def test_scan_matches_stream_when_underflowed_weight_recovers(generator, eta, shape):
    forecasts, outcomes, _ = dataset = make_shaped_dataset(LOG, shape)
    one_hot, middle = np.eye(shape[2])[outcomes.astype(int)], shape[0] // 2
    forecasts[:middle, 0] = 0.2 * forecasts[:middle, 0] + 0.8 * one_hot[:middle]
    forecasts[middle:, -1] = 0.01 * forecasts[middle:, -1] + 0.99 * one_hot[middle:]
    assert_kernels_match_stream(partial(make_aa, "log", generator, eta), dataset)


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("eta", [0.01, 30, 3000])
@pytest.mark.parametrize("loss", [LOG, BRIER, BOUNDED_SQUARE], ids=get_test_id)
def test_scan_matches_stream_with_any_fraction_of_significant_experts(loss, eta, delay):
    dataset, prior = make_shaped_dataset(loss, (90, 333, 3)), np.ones(333)
    prior[80:200] = 0  # Covers a full block of experts.
    dataset.outcomes[[17, 50]] = np.nan
    for method in ("ratio", "mean"):
        make_aggregator = partial(make_aa, loss, eta=eta, method=method, prior=prior)
        assert_kernels_match_stream(make_aggregator, dataset, delay)
    assert_kept_weights_match_sequential(make_aggregator, dataset, delay)


def test_scan_matches_stream_when_all_experts_exclude_one_class():
    dataset = make_shaped_dataset(LOG, (40, 300, 3))
    dataset.forecasts[[3, 12, 13], :] = [0.5, 0.5, 0]
    dataset.outcomes[[3, 12, 13]] = 0
    assert_kernels_match_stream(partial(make_aa, eta=1), dataset)


@parametrize_aa_variants
def test_scan_matches_stream_with_intermittent_missing_forecasts(make_aggregator):
    dataset = make_shaped_dataset(LOG, (11_000, 3, 3))
    dataset.forecasts[50:90, 1] = dataset.forecasts[9000:9003, 0] = np.nan
    assert_kernels_match_stream(make_aggregator, dataset)


def make_dataset_with_leaders(shape, margin):
    """Return a masked dataset in which the last three experts are ranked above the others.

    Each gains about `margin` nats per round on the next.
    """
    forecasts, outcomes, _ = make_shaped_dataset(LOG, shape)
    one_hot = np.eye(shape[2])[outcomes.astype(int)][:, None]
    likelihood_scale = np.exp(-margin * np.minimum(np.arange(shape[1])[::-1], 3))[:, None]
    forecasts = forecasts * (1 - one_hot * (1 - likelihood_scale))
    return remove_forecasts(Dataset(forecasts / forecasts.sum(-1, keepdims=True), outcomes), 0.3)


@pytest.mark.parametrize("margin", [0, 1, 10])
@pytest.mark.parametrize(
    "shape", [(301, 65, 2), (90, 1031, 3), (150, 17, 60), (37, 90, 6)], ids=str
)
def test_bayes_matches_stream_when_best_experts_sleep(shape, margin):
    dataset, prior = make_dataset_with_leaders(shape, margin), np.arange(shape[1])
    dataset.outcomes[5::11] = np.nan
    dataset.forecasts[30, 1:] = dataset.forecasts[33] = dataset.forecasts[:25, 4] = np.nan
    binary_activations = np.random.default_rng(1).random(shape[:2]) < 0.9
    partial_activations = np.where(np.arange(shape[0])[:, None] % 20, binary_activations, 0.5)
    for activations in (None, binary_activations.astype(float), partial_activations):
        masked = dataset._replace(awake=activations)
        assert_kernels_match_stream(partial(make_bayes, prior=prior), masked)
        assert_summaries_match_sequential(make_bayes, masked)
    assert_kept_weights_match_sequential(make_bayes, masked)


@pytest.mark.parametrize("margin", [0, 10])
def test_masked_bayes_scan_has_no_look_ahead_when_best_experts_sleep(margin, simd_level):
    dataset = make_dataset_with_leaders((200, 70, 3), margin)
    expected = run_batch(make_bayes(), dataset).predictions
    for t in range(9, 190, 3):
        forecasts, outcomes = dataset.forecasts.copy(), dataset.outcomes.copy()
        forecasts[t + 1], outcomes[t:] = np.nan, 0
        actual = make_bayes().run(forecasts, outcomes).predictions
        assert_array_equal(actual[: t + 1], expected[: t + 1])


@pytest.mark.parametrize("join_round", [15, 16, 17, 18, 19])
@pytest.mark.parametrize("expert_count", [5, 20, 80])
def test_scan_matches_stream_when_expert_joins_at_end_of_warmup(expert_count, join_round):
    dataset = remove_forecasts(make_shaped_dataset(LOG, (100, expert_count, 3)))
    dataset.forecasts[:join_round, 2], dataset.forecasts[join_round, 2] = np.nan, (0.2, 0.3, 0.5)
    dataset.outcomes[3:5] = np.nan
    for make_aggregator in (make_aa, make_bayes):
        for delay in (0, 3):
            assert_kernels_match_stream(make_aggregator, dataset, delay)
