"""`Median` and `RelativeLoss`. The contract suite compares both with their references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import losses, rules

SAMPLERS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "ties": lambda rng, shape: rng.integers(3, size=shape).astype(float),
    "skewed": lambda rng, shape: np.exp(40 * rng.normal(size=shape)),
}


@pytest.mark.parametrize("expert_count", [1, 2, 7, 8, 32, 33, 200, 1001])
@pytest.mark.parametrize("sample", SAMPLERS.values(), ids=SAMPLERS)
def test_median_matches_numpy(expert_count, sample, simd_level):
    rng = np.random.default_rng(0)
    x = sample(rng, (30, expert_count))
    x[15:, 1:][rng.random(x[15:, 1:].shape) < 0.3] = np.nan
    run = qs.Aggregator("absolute", rule="median").run(x, np.zeros(30))
    assert_array_equal(run.predictions, np.nanmedian(x, axis=1))


@pytest.mark.parametrize("expert_count", [6, 50])
def test_median_weights_equal_repetitions(expert_count):
    rng = np.random.default_rng(1)
    x, prior = rng.normal(size=(40, expert_count)), np.arange(expert_count) % 4
    repetitions = rng.integers(1, 5, x.shape)
    aggregator = qs.Aggregator("square", rule="median", prior=prior)
    expected = [np.median(np.repeat(*pair)) for pair in zip(x, repetitions * prior, strict=True)]
    assert_array_equal(aggregator.run(x, np.zeros(40), awake=repetitions / 4).predictions, expected)


@pytest.mark.parametrize("shared", [False, True])
def test_median_of_quantiles_is_taken_by_level(shared):
    x = np.sort(np.random.default_rng(2).normal(size=(10, 12, 5)))
    loss = losses.Pinball([0.1, 0.3, 0.5, 0.7, 0.9], shared=shared)
    run = qs.Aggregator(loss, rule="median").run(x, np.zeros(10))
    assert_array_equal(run.predictions, np.median(x, axis=1))


@pytest.mark.parametrize("rule", [rules.Median(), rules.RelativeLoss(), rules.Auto()], ids=repr)
def test_panel_with_weights_by_series_matches_aggregators(rule):
    pandas = pytest.importorskip("pandas")
    rng = np.random.default_rng(3)
    y = rng.normal(size=(11, 20))
    x = y[..., None] + rng.normal(size=(11, 20, 4)) * [1, 1, 2, 3]
    x[rng.random(x.shape) < 0.05] *= 1000
    frame = pandas.DataFrame(x.reshape(-1, 4), columns=list("abcd")).assign(
        unique_id=np.repeat(np.arange(11), 20), ds=np.tile(np.arange(20), 11), y=y.ravel()
    )
    panel = qs.Panel("square", rule=rule, cutoff_col=None, by=["unique_id"])
    expected = [
        qs.Aggregator("square", rule=rule).run(*pair).predictions for pair in zip(x, y, strict=True)
    ]
    assert_allclose(panel.backtest(frame)["combined"], np.ravel(expected), rtol=1e-10)


def test_relative_loss_starts_new_expert_at_ratio_one():
    aggregator = qs.Aggregator("absolute", rule=rules.RelativeLoss(exponent=1))
    aggregator.update([1.0, 2.0, 5.0], 0.0)
    aggregator.add_expert("new")
    # The median's loss is 2, so the ratios are (1 + 1)/3, 1, (5 + 1)/3 and 1.
    assert_allclose(aggregator.weights, np.array([1.5, 1, 0.5, 1]) / 4)


def test_relative_loss_selects_exact_experts_if_median_has_no_loss():
    aggregator = qs.Aggregator("square", rule="relative_loss")
    aggregator.run([[0.0, 0.0, 7.0]] * 3, [0.0] * 3)
    assert_allclose(aggregator.weights, [0.5, 0.5, 0], atol=1e-15)
