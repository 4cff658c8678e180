"""Selection and observation of the engine's kernels, and the table of kernels under test."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from quasisum import _native, generators, losses, rules
from support.datasets import make_dataset, remove_forecasts, run_batch, run_stream

# Only "expert_lanes" is compiled for this level.
BASELINE_SIMD_LEVEL = "sse2"
MULTI_KERNEL_SIMD_LEVELS = [
    level for level in qs.simd.available() if level != BASELINE_SIMD_LEVEL
] or [BASELINE_SIMD_LEVEL]


@contextlib.contextmanager
def use_kernel(kernel, simd_level=None):
    """Force `kernel` on the engines created in the block. None keeps the default selection."""
    simd_level = simd_level or qs.simd.current()
    _native.force_kernel(kernel)
    try:
        with qs.simd.forced(simd_level):
            yield
    except BaseException as error:
        error.add_note(f"forced kernel: {kernel}, SIMD level: {simd_level}")
        raise
    finally:
        _native.force_kernel(None)


@contextlib.contextmanager
def expect_kernel(kernel, min_fraction=0.5):
    """Assert that `kernel` processes more than `min_fraction` of the rounds in the block.

    "expert_lanes" must process all of them, and is expected at `BASELINE_SIMD_LEVEL`.
    """
    _native.take_kernel_counts()
    yield
    counts = {name: count for name, count in _native.take_kernel_counts().items() if count}
    if kernel == "expert_lanes" or qs.simd.current() == BASELINE_SIMD_LEVEL:
        assert set(counts) == {"expert_lanes"}, counts
    else:
        assert counts.get(kernel, 0) > min_fraction * sum(counts.values()), (kernel, counts)


SCAN_LOSSES = [
    LOG := losses.Log(),
    BRIER := losses.Brier(),
    losses.Spherical(),
    losses.Linear(),
    BOUNDED_SQUARE := losses.Square((1, 2)),
    losses.Absolute((1, 2)),
]
# All experts have significant weight at the first rate, and only the best one at the last.
RATES = [0.01, 0.5, 40]
# A shape is (round_count, expert_count, class_count).
NARROW_SHAPE, WIDE_SHAPE = (3001, 5, 4), (150, 301, 3)


def make_shaped_dataset(loss, shape, seed=0):
    return make_dataset(loss, *shape[:2], class_count=shape[2], seed=seed)


def make_aa(loss="log", generator=None, eta=0.5, method="ratio", share=0, **options):
    """Return fixed-rate AA. The default generator makes the substitution a search."""
    generator = generator or generators.Power(2)
    return qs.Aggregator(loss, generator=generator, rule=rules.AA(eta, method, share), **options)


def make_bayes(**options):
    return make_aa("log", "sum", 1, **options)


def make_fixed_share_aa(**options):
    return make_aa(share=0.02, **options)


def make_fixed_share_bayes(**options):
    return make_bayes(share=0.02, **options)


def make_boa(**options):
    return qs.Aggregator("log", rule="boa", **options)


parametrize_aa_variants = pytest.mark.parametrize(
    "make_aggregator", [make_aa, make_bayes, make_fixed_share_aa, make_fixed_share_bayes]
)


class KernelCase(NamedTuple):
    """An input under log loss for which `kernel` is selected by default."""

    kernel: str
    make_aggregator: Callable
    shape: tuple[int, int, int]
    missing_fraction: float = 0
    delays: tuple[int, ...] = (0, 5)

    def make_dataset(self, shape=None, seed=0):
        dataset = make_shaped_dataset(LOG, shape or self.shape, seed)
        return remove_forecasts(dataset, self.missing_fraction)

    def expect_kernel(self):
        # The fixed-point scan hands over to the sequential kernel if it converges slowly.
        return expect_kernel(self.kernel, 0 if self.kernel == "scan_fixed_point" else 0.5)


# "learner_lanes" takes other inputs; see `test_learner_lanes.py`.
KERNEL_CASES = [
    KernelCase("expert_lanes", make_boa, (300, 5, 4)),
    KernelCase("expert_lanes", make_fixed_share_bayes, WIDE_SHAPE),
    KernelCase("scan_round_lanes", make_aa, NARROW_SHAPE),
    KernelCase("scan_round_lanes", make_aa, WIDE_SHAPE),
    KernelCase("scan_round_lanes", make_fixed_share_aa, NARROW_SHAPE),
    KernelCase("scan_round_lanes", make_fixed_share_aa, WIDE_SHAPE),
    KernelCase("scan_round_lanes", make_fixed_share_bayes, NARROW_SHAPE),
    KernelCase("scan_expert_lanes", make_aa, (123, 401, 3)),
    KernelCase("scan_bayes_round_lanes", make_bayes, NARROW_SHAPE),
    KernelCase("scan_bayes_expert_lanes", make_bayes, WIDE_SHAPE),
    KernelCase("scan_bayes_expert_lanes", make_bayes, (200, 70, 3), 0.3, delays=(0,)),
    KernelCase("scan_fixed_point", make_aa, (400, 5, 4), 0.15),
    KernelCase("scan_fixed_point", make_aa, (203, 37, 5), 0.15),
    KernelCase("scan_fixed_point", make_bayes, (400, 5, 4), 0.15),
]
parametrize_kernel_cases = pytest.mark.parametrize(
    "case",
    KERNEL_CASES,
    ids=lambda case: f"{case.kernel}-{case.make_aggregator.__name__[5:]}-{case.shape}",
)


def list_scan_kernels(aggregator, dataset):
    """Return the scan kernels that may process rounds of `dataset` for fixed-rate AA."""
    rule = aggregator.rule
    if rule.share:
        return ["scan_round_lanes"]
    is_bayes = aggregator.loss.name == "log" and aggregator.generator.is_sum and rule.eta == 1
    is_masked = dataset.awake is not None or np.isnan(dataset.forecasts).any()
    is_applicable = {
        "scan_round_lanes": dataset.awake is None,
        "scan_expert_lanes": dataset.awake is None,
        "scan_bayes_round_lanes": is_bayes and dataset.awake is None,
        "scan_bayes_expert_lanes": is_bayes,
        "scan_fixed_point": is_masked,
    }
    return [kernel for kernel, applies in is_applicable.items() if applies]


def list_selections(aggregator, dataset):
    """Return the arguments of `use_kernel`: the default at each level, and each scan forced."""
    kernels = list_scan_kernels(aggregator, dataset) if aggregator.rule.name == "aa" else []
    return [
        *((None, level) for level in qs.simd.available()),
        *((kernel, level) for kernel in kernels for level in MULTI_KERNEL_SIMD_LEVELS),
    ]


def run_sequential(aggregator, dataset, delay=0, **options):
    """Run one round at a time. No block or scan kernel supports a per-round delay."""
    return run_batch(aggregator, dataset, delay=np.full(len(dataset.outcomes), delay), **options)


def assert_kernels_match_stream(make_aggregator, dataset, delay=0):
    """Compare `run` of fixed-rate AA under each of `list_selections` with one stream."""
    streamed = make_aggregator()
    issued = run_stream(streamed, dataset, delay)
    # The floor of log loss applies to the experts' forecasts, not to the predictions.
    score = qs.scoring.log_loss if streamed.loss.name == "log" else streamed.loss
    expected_losses, expected = score(issued, dataset.outcomes), streamed.certificate()
    for selection in list_selections(streamed, dataset):
        with use_kernel(*selection):
            batch = make_aggregator()
            run = run_batch(batch, dataset, delay=delay)
            assert_allclose(run.predictions, issued, rtol=0, atol=1e-10)
            assert_allclose(run.losses, expected_losses, rtol=1e-8, atol=1e-10)
            assert_allclose(batch.weights, streamed.weights, rtol=1e-8, atol=1e-200)
            assert batch.rounds == streamed.rounds
            actual = batch.certificate()
            assert_allclose(actual.experts, expected.experts, rtol=1e-10)
            assert actual.learner == pytest.approx(expected.learner, rel=1e-9)
            if delay:
                assert actual.bound is None or actual.learner <= actual.bound
                continue
            assert (actual.c, actual.bound) == pytest.approx((expected.c, expected.bound), rel=1e-8)
            assert actual.learner <= actual.bound
            assert actual.c == pytest.approx(run.c[~np.isnan(run.losses)].max(initial=1), rel=1e-9)


def assert_summaries_match_sequential(make_aggregator, dataset):
    expected = run_sequential(make_aggregator(), dataset).summary()
    for selection in list_selections(make_aggregator(), dataset):
        with use_kernel(*selection):
            actual = run_batch(make_aggregator(), dataset).summary()
            for name in (
                "scored",
                "plain_mean",
                "expert_rounds",
                "expert_losses",
                "learner_losses",
            ):
                assert_allclose(
                    getattr(actual, name), getattr(expected, name), rtol=1e-10, err_msg=name
                )


def assert_kept_weights_match_sequential(make_aggregator, dataset, delay=0):
    expected = run_sequential(make_aggregator(), dataset, delay, keep_weights=True).weights
    for selection in list_selections(make_aggregator(), dataset):
        with use_kernel(*selection):
            actual = run_batch(make_aggregator(), dataset, delay=delay, keep_weights=True).weights
            assert_allclose(actual, expected, rtol=1e-8, atol=1e-100)
