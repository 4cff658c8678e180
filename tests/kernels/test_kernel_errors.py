"""Each kernel reports the first invalid value by round and expert, and preserves the state."""

import numpy as np
import pytest

from support.datasets import get_test_id, remove_forecasts, run_batch, snapshot_state
from support.kernels import (
    BOUNDED_SQUARE,
    BRIER,
    LOG,
    NARROW_SHAPE,
    WIDE_SHAPE,
    list_selections,
    make_aa,
    make_shaped_dataset,
    parametrize_aa_variants,
    parametrize_kernel_cases,
    use_kernel,
)

INVALID_FORECASTS = [(0.1, 0.3, 0), (20, 30, 50), (1.2, -0.2, 0), (np.inf, 0, 0)]


def assert_run_raises(aggregator, dataset, message_pattern, delays=(0,)):
    initial_state = snapshot_state(aggregator, include_issued=True)
    for delay in delays:
        with pytest.raises(ValueError, match=message_pattern):
            run_batch(aggregator, dataset, delay=delay)
        assert snapshot_state(aggregator, include_issued=True) == initial_state


@parametrize_kernel_cases
def test_forced_kernel_error_reports_first_invalid_value(case, simd_level):
    with use_kernel(case.kernel):
        aggregator = case.make_aggregator()
        with case.expect_kernel():
            run_batch(aggregator, case.make_dataset((90, 19, 3)))
        for t, n in [(0, 0), (7, 18), (8, 8), (53, 11), (89, 17)]:
            for forecast in INVALID_FORECASTS:
                dataset = case.make_dataset((90, 19, 3))
                dataset.forecasts[[t, t, -1], [n, -1, -1]] = forecast
                assert_run_raises(aggregator, dataset, rf"round {t}, expert {n}\b", case.delays)
            dataset = case.make_dataset((90, 19, 3))
            dataset.outcomes[[t, -1]] = 3
            assert_run_raises(aggregator, dataset, rf"round {t}\b.*outcome", case.delays)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("shape", [(20_000, 5, 3), (200, 700, 3)], ids=str)
@parametrize_aa_variants
def test_large_run_error_reports_first_invalid_forecast(
    make_aggregator, shape, thread_count, simd_level
):
    dataset, aggregator = make_shaped_dataset(LOG, shape), make_aggregator(threads=thread_count)
    t, n = shape[0] // 2 + 3, shape[1] - 3
    # A delayed run that continues a delayed run starts from pending rounds.
    run_batch(aggregator, dataset[:20], delay=2)
    for forecast in INVALID_FORECASTS:
        dataset.forecasts[[t, t, t + 1, -1], [n, n + 2, 0, 0]] = forecast
        assert_run_raises(aggregator, dataset, rf"round {t}, expert {n}\b", delays=(0, 2))


@pytest.mark.parametrize("shape", [NARROW_SHAPE, WIDE_SHAPE], ids=str)
@pytest.mark.parametrize(
    ("loss", "outcome"),
    [(LOG, 4), (LOG, -1), (BRIER, 0.5), (LOG, np.inf), (BOUNDED_SQUARE, 2.001)],
    ids=get_test_id,
)
def test_run_error_reports_first_invalid_outcome(loss, outcome, shape):
    dataset = make_shaped_dataset(loss, shape)
    for t in (shape[0] - 1, 101):
        dataset.outcomes[t] = outcome
        for selection in list_selections(make_aa(loss), dataset):
            with use_kernel(*selection):
                aggregator = make_aa(loss)
                run_batch(aggregator, dataset[:20])
                assert_run_raises(aggregator, dataset, rf"round {t}\b.*outcome", delays=(0, 4))


@pytest.mark.parametrize(
    ("forecast", "activation"),
    [
        ((np.nan, 0.5, 0.5), 1),
        ((0.2, 0.2, 0.2), 1),
        ((0.2, 0.3, 0.5), 1.5),
        ((0.2, 0.3, 0.5), np.nan),
    ],
)
@parametrize_aa_variants
def test_masked_run_error_reports_round_and_expert(make_aggregator, forecast, activation):
    dataset = remove_forecasts(make_shaped_dataset(LOG, (300, 5, 3)))
    dataset = dataset._replace(awake=np.ones((300, 5)))
    dataset.forecasts[211, 3], dataset.awake[211, 3] = forecast, activation
    for selection in list_selections(make_aggregator(), dataset):
        with use_kernel(*selection):
            aggregator = make_aggregator()
            run_batch(aggregator, dataset[:20])
            assert_run_raises(aggregator, dataset, r"round 211, expert 3\b")
