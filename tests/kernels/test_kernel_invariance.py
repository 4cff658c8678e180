"""No kernel's result depends on later rounds, the thread count, the memory layout or the dtype."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import losses, rules
from support.corruptions import add_certain_rounds, add_missing_forecasts, add_rounding_errors
from support.datasets import (
    Dataset,
    get_test_id,
    remove_forecasts,
    run_batch,
    run_stream,
    snapshot_state,
)
from support.kernels import (
    BOUNDED_SQUARE,
    LOG,
    MULTI_KERNEL_SIMD_LEVELS,
    RATES,
    list_selections,
    make_aa,
    make_shaped_dataset,
    parametrize_aa_variants,
    parametrize_kernel_cases,
    use_kernel,
)


@pytest.mark.parametrize("is_forced", [False, True], ids=["default", "forced"])
@parametrize_kernel_cases
def test_kernel_has_no_look_ahead(case, is_forced, simd_level):
    shape = (120, 11, 3) if is_forced else case.shape
    dataset, other = case.make_dataset(shape), case.make_dataset(shape, seed=1)
    with use_kernel(case.kernel if is_forced else None):
        for delay in case.delays:
            with case.expect_kernel():
                expected = run_batch(case.make_aggregator(), dataset, delay=delay).predictions
            for t in (3, 70, 101, shape[0] - 9):
                end = t + 1 + delay
                changed_forecasts = np.concatenate([dataset.forecasts[:end], other.forecasts[end:]])
                for forecasts, later_outcome in [
                    (dataset.forecasts, 1),
                    (dataset.forecasts, np.nan),
                    (changed_forecasts, 0),
                ]:
                    outcomes = np.where(np.arange(shape[0]) < t, dataset.outcomes, later_outcome)
                    run = case.make_aggregator().run(forecasts, outcomes, delay=delay)
                    assert_array_equal(run.predictions[:end], expected[:end])


@pytest.mark.parametrize("eta", RATES)
def test_masked_scan_has_no_look_ahead_in_missing_forecasts(eta, simd_level):
    dataset, other = (
        remove_forecasts(make_shaped_dataset(LOG, (400, 5, 4), seed)) for seed in (0, 1)
    )
    expected = run_batch(make_aa(eta=eta), dataset).predictions
    for t in range(30, 380, 23):
        forecasts = np.concatenate([dataset.forecasts[: t + 1], other.forecasts[:t:-1]])
        outcomes = np.concatenate([dataset.outcomes[:t], other.outcomes[t:]])
        actual = make_aa(eta=eta).run(forecasts, outcomes).predictions
        assert_array_equal(actual[: t + 1], expected[: t + 1])


@pytest.mark.parametrize("shape", [(531, 9, 4), (203, 37, 5)], ids=str)
@pytest.mark.parametrize("loss", [LOG, BOUNDED_SQUARE], ids=get_test_id)
def test_delayed_masked_scan_has_no_look_ahead(loss, shape, simd_level):
    dataset = remove_forecasts(make_shaped_dataset(loss, shape))
    dataset.outcomes[4::9] = np.nan
    truncated = dataset._replace(
        outcomes=np.where(np.arange(shape[0]) < 100, dataset.outcomes, np.nan)
    )
    for eta in RATES:
        for delay in (1, 7, 32, 45, 1000):
            expected, actual = (
                run_batch(make_aa(loss, eta=eta), rounds, delay=delay).predictions[: 101 + delay]
                for rounds in (dataset, truncated)
            )
            assert_array_equal(actual, expected, err_msg=f"{eta=} {delay=}")


def assert_independent_of_threads(make_aggregator, dataset, delay):
    """Also assert that `keep_weights` changes no bit."""
    results = []
    for thread_count in (1, 2, 5):
        aggregator = make_aggregator(threads=thread_count)
        run = run_batch(aggregator, dataset, delay=delay, keep_weights=thread_count == 2)
        arrays = [a.tobytes() for a in (run.predictions, run.losses, run.c) if a is not None]
        results.append((arrays, snapshot_state(aggregator)[1], str(run.summary())))
    # A Boolean keeps pytest from computing a diff of megabytes.
    is_identical = [result == results[0] for result in results]
    assert all(is_identical)


@parametrize_kernel_cases
def test_kernel_is_bit_identical_for_any_thread_count(case, simd_level):
    dataset = case.make_dataset()
    for delay in case.delays:
        with use_kernel(case.kernel), case.expect_kernel():
            assert_independent_of_threads(case.make_aggregator, dataset, delay)
            weights = [
                run_batch(
                    case.make_aggregator(threads=n), dataset, delay=delay, keep_weights=True
                ).weights
                for n in (1, 3)
            ]
            assert_array_equal(*weights)


@pytest.mark.parametrize("shape", [(40_003, 5, 3), (700, 200, 4), (131, 3001, 2)], ids=str)
@pytest.mark.parametrize(
    "corrupt", [add_rounding_errors, add_missing_forecasts, add_certain_rounds]
)
@parametrize_aa_variants
def test_large_scan_is_bit_identical_for_any_thread_count(make_aggregator, corrupt, shape):
    dataset = make_shaped_dataset(LOG, shape)
    corrupt(dataset.forecasts, dataset.outcomes, np.random.default_rng(3))
    for simd_level in MULTI_KERNEL_SIMD_LEVELS:
        for delay in (0, 11):
            with use_kernel(None, simd_level):
                assert_independent_of_threads(make_aggregator, dataset, delay)


def copy_unaligned(array):
    unaligned = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    unaligned[...] = array
    return unaligned


def copy_into_packed_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def copy_expert_major(array):
    expert_axis = min(array.ndim - 1, 1)
    return np.ascontiguousarray(array.swapaxes(0, expert_axis)).swapaxes(0, expert_axis)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "expert-major": copy_expert_major,
    "strided last axis": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "strided rounds": lambda a: np.repeat(a, 2, axis=0)[::2],
    "negative strides": lambda a: np.flip(np.flip(a).copy()),
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "unaligned": copy_unaligned,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "packed records": copy_into_packed_records,
}


def assert_independent_of_layout(make_aggregator, x, y):
    """Return the predictions for contiguous float64 input."""

    def run_predictions(x, y):
        return make_aggregator().run(x, y).predictions

    expected = run_predictions(x.astype("f8"), y.astype("f8"))
    assert expected.dtype == np.float64
    for name, convert in LAYOUTS.items():
        assert_allclose(run_predictions(convert(x), convert(y)), expected, rtol=1e-12, err_msg=name)
    for repeated in (np.broadcast_to(x[:1], x.shape), np.broadcast_to(x[:, :1], x.shape)):
        assert_allclose(
            run_predictions(repeated, y), run_predictions(repeated.copy(), y), rtol=1e-12
        )
    return expected


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@parametrize_kernel_cases
def test_forced_kernel_is_independent_of_layout(case, dtype):
    x, y, _ = case.make_dataset((70, 19, 3))
    for simd_level in MULTI_KERNEL_SIMD_LEVELS:
        with use_kernel(case.kernel, simd_level):
            assert_independent_of_layout(case.make_aggregator, x.astype(dtype), y.astype(dtype))


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("shape", [(301, 5, 4), (37, 9, 11), (21, 301, 3), (40, 16, 2)], ids=str)
@pytest.mark.parametrize("loss", [LOG, BOUNDED_SQUARE], ids=get_test_id)
@pytest.mark.parametrize("rule", [rules.AA(1), rules.BOA()], ids=get_test_id)
def test_run_and_stream_are_independent_of_layout(rule, loss, shape, dtype, simd_level, tmp_path):
    x, y = (array.astype(dtype) for array in tuple(make_shaped_dataset(loss, shape))[:2])

    def make_aggregator():
        return qs.Aggregator(loss, rule=rule)

    expected = assert_independent_of_layout(make_aggregator, x, y)
    np.save(tmp_path / "x.npy", x)
    memory_mapped = np.load(tmp_path / "x.npy", "r")
    assert_allclose(make_aggregator().run(memory_mapped, y).predictions, expected, rtol=1e-12)
    for name, convert in LAYOUTS.items():
        issued = run_stream(make_aggregator(), Dataset(convert(x)[:3], y[:3]))
        assert_allclose(issued, expected[:3], rtol=1e-10, err_msg=name)


@pytest.mark.parametrize("delay", [0, 5, 3000])
@pytest.mark.parametrize("shape", [(4003, 9, 3), (45, 2100, 2)], ids=str)
@pytest.mark.parametrize(
    "loss", [losses.Square(), LOG, losses.Pinball([0.2, 0.5, 0.6])], ids=get_test_id
)
def test_long_run_is_bit_identical_in_column_major_order(loss, shape, delay, simd_level):
    x, y, _ = make_shaped_dataset(loss, shape)
    x[np.random.default_rng(5).random(shape[:2]) < 0.01] = np.nan
    row_major, column_major = (
        qs.Aggregator(loss, rule="boa").run(np.asarray(x, order=order), y, delay=delay)
        for order in "CF"
    )
    assert_array_equal(column_major.predictions, row_major.predictions)
    assert_array_equal(column_major.losses, row_major.losses)


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "u4", "i8", "u8", "f2", "g", "?"])
def test_run_is_bit_identical_for_any_real_dtype(dtype):
    rng = np.random.default_rng(0)
    x, y = np.eye(2)[rng.integers(0, 2, (50, 3))], rng.integers(0, 2, 50)
    actual = make_aa("brier").run(x.astype(dtype), y.astype(dtype))
    assert_array_equal(actual.predictions, make_aa("brier").run(x, y).predictions)


@parametrize_aa_variants
def test_run_is_bit_identical_for_any_activation_dtype(make_aggregator):
    x, y, _ = make_shaped_dataset(LOG, (200, 11, 3))
    awake = np.random.default_rng(0).random((200, 11)) < 0.8
    for selection in list_selections(make_aggregator(), Dataset(x, y, awake)):
        with use_kernel(*selection):
            expected = make_aggregator().run(x, y, awake=awake.astype(float)).predictions
            for converted in (awake, np.asfortranarray(awake), *map(awake.astype, ("u1", "f4"))):
                actual = make_aggregator().run(x, y, awake=converted).predictions
                assert_array_equal(actual, expected)
