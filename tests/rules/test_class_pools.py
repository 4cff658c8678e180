"""`LogLinear`, the default for class probabilities, and `explain_pools`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import generators, losses, rules
from support.datasets import add_missing_values, make_dataset, run_batch
from support.reference import run_reference

LOG, SUM = losses.Log(), generators.Sum()
WITH_SLOPES = rules.LogLinear(linear_terms=True)
parametrize_rules = pytest.mark.parametrize(
    "rule", [rules.LogLinear(), WITH_SLOPES, rules.Auto()], ids=["exponents", "slopes", "auto"]
)


def compute_softmax(logits):
    values = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return values / values.sum(axis=-1, keepdims=True)


def simulate_independent_experts(round_count, expert_count, class_count=4):
    """Return calibrated forecasts whose product is the true posterior, and the outcomes."""
    rng = np.random.default_rng(0)
    outcomes = rng.integers(class_count, size=round_count)
    noise = rng.normal(size=(round_count, expert_count, class_count))
    return compute_softmax(np.eye(class_count)[outcomes, None] + noise), outcomes


def run_log_loss(rule, forecasts, outcomes, **options):
    return qs.Aggregator("log", rule=rule).run(forecasts, outcomes, **options)


@parametrize_rules
@pytest.mark.parametrize(
    ("expert_count", "class_count"), [(1, 2), (3, 23), (3, 24), (9, 41), (32, 2), (33, 2), (40, 25)]
)
def test_run_matches_reference_in_both_layouts_and_forms(rule, expert_count, class_count):
    dataset = add_missing_values(make_dataset(LOG, 12, expert_count, class_count=class_count))
    prior = np.arange(1.0, expert_count + 1)
    expected, _ = run_reference(
        LOG,
        SUM,
        rule,
        dataset.forecasts,
        dataset.outcomes,
        prior=prior,
        awake=dataset.awake,
        delay=1,
    )
    for level in qs.simd.available():
        with qs.simd.forced(level):
            run = run_batch(qs.Aggregator("log", rule=rule, prior=prior), dataset, delay=1)
        assert_allclose(run.predictions, expected, rtol=0, atol=1e-9)


def test_exponents_converge_to_those_of_true_posterior():
    forecasts, outcomes = simulate_independent_experts(20_000, 3)
    forecasts[:, 2] = compute_softmax(4 * np.log(forecasts[:, 2]))
    aggregator = qs.Aggregator("log", rule=rules.LogLinear(smoothing=0))
    aggregator.run(forecasts, outcomes)
    assert_allclose(aggregator.explain_pools().exponents, [1, 1, 0.25], rtol=0.05)


def test_explained_coefficients_reproduce_prediction_and_weights():
    forecasts, outcomes = simulate_independent_experts(200, 3)
    aggregator = qs.Aggregator("log", rule=WITH_SLOPES)
    aggregator.run(forecasts, outcomes)
    pools, x = aggregator.explain_pools(), forecasts[0]
    logits = pools.exponents @ np.log(0.99 * x + 0.0025) + pools.slopes @ x
    assert_allclose(aggregator.predict(x), compute_softmax(logits), rtol=1e-10)
    influences = pools.exponents * np.log(0.9925 / 0.0025) + pools.slopes
    assert_allclose(aggregator.weights, influences / influences.sum(), rtol=1e-12)
    assert pools.shares == {"linear": 0, "tempered": 0, "logarithmic": 1}
    assert pools.tempering_exponent is None


@pytest.mark.parametrize("loss", ["log", "linear"])
def test_shares_start_at_documented_priors(loss):
    shares = qs.Aggregator(loss, experts=["a", "b"]).explain_pools().shares
    assert list(shares) == ["linear", "tempered", "logarithmic"]
    assert_allclose(list(shares.values()), [19 / 64, 15 / 64, 30 / 64])


def test_explain_pools_has_no_exponents_for_weighted_mean():
    pools = qs.Aggregator("log", rule="boa", experts=["a", "b"]).explain_pools()
    assert (pools.shares["linear"], pools.exponents, pools.slopes) == (1, None, None)


@pytest.mark.parametrize(
    ("build", "error", "message_pattern"),
    [
        (lambda: rules.LogLinear(1), ValueError, "smoothing"),
        (lambda: rules.LogLinear(-0.1), ValueError, "smoothing"),
        (lambda: rules.LogLinear(linear_terms="yes"), TypeError, "linear_terms"),
        (lambda: qs.Aggregator("square").explain_pools(), ValueError, "loss='square'"),
        (lambda: qs.Aggregator("log").explain_pools(), ValueError, "experts are not known"),
    ],
)
def test_invalid_arguments_are_rejected(build, error, message_pattern):
    with pytest.raises(error, match=message_pattern):
        build()


@pytest.mark.parametrize("loss", ["log", "brier", "spherical", "linear"])
def test_auto_is_sharper_than_any_weighted_mean(loss):
    forecasts, outcomes = simulate_independent_experts(2000, 3)
    actual = qs.Aggregator(loss).run(forecasts, outcomes).losses.mean()
    assert actual < 0.85 * qs.Aggregator(loss, rule="boa").run(forecasts, outcomes).losses.mean()


def test_auto_tempers_one_cautious_expert_among_many():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(2000, 60, 3))
    outcomes = (2 * logits[:, 0] + rng.gumbel(size=(2000, 3))).argmax(axis=1)
    aggregator = qs.Aggregator("log")
    aggregator.run(compute_softmax(logits), outcomes)
    pools = aggregator.explain_pools()
    assert pools.shares["tempered"] > 0.8
    assert 1.7 < pools.tempering_exponent < 2.5
    assert aggregator.weights.argmax() == 0


def test_auto_stays_close_to_calibrated_expert_and_within_bound():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(2000, 5, 3))
    outcomes = (logits[:, 0] + rng.gumbel(size=(2000, 3))).argmax(axis=1)
    aggregator = qs.Aggregator("log")
    aggregator.run(compute_softmax(logits), outcomes)
    certificate = aggregator.certificate()
    assert certificate.learner <= certificate.bound
    assert certificate.bound == pytest.approx(certificate.experts[0] + np.log(16 * 5))


@pytest.mark.parametrize("expert_index", [0, 3])
def test_auto_is_robust_to_expert_that_is_sometimes_certain_and_wrong(expert_index):
    forecasts, outcomes = simulate_independent_experts(4000, 4)
    forecasts[:, 0] = compute_softmax(3 * np.log(forecasts[:, 0]))
    clean_loss = run_log_loss("auto", forecasts, outcomes).losses.mean()
    forecasts[::200, expert_index] = np.eye(4)[(outcomes[::200] + 1) % 4]
    assert run_log_loss("auto", forecasts, outcomes).losses.mean() < 1.1 * clean_loss


@pytest.mark.parametrize(
    ("generator", "max_loss"),
    # A concave generator accepts large losses by design. A probability of zero has a loss of 36.04.
    [
        (SUM, 10),
        (generators.Power(2), 10),
        (generators.Exponential(1), 10),
        (generators.Power(0.5), 36),
    ],
)
def test_auto_does_not_copy_probability_of_zero(generator, max_loss):
    rng = np.random.default_rng(0)
    outcomes = rng.integers(2, size=1000)
    is_correct = rng.random((1000, 3)) < [0.99, 0.9, 0.8]
    labels = np.where(is_correct, outcomes[:, None], 1 - outcomes[:, None])
    confidences = np.array([[1.0], [0.9], [0.8]])
    forecasts = np.where(np.eye(2)[labels] == 1, confidences, 1 - confidences)
    run = qs.Aggregator("log", generator=generator).run(forecasts, outcomes, keep_weights=True)
    assert run.weights.min() > 0
    assert run.losses.max() < max_loss


@pytest.mark.parametrize("floor", [0, 2**-52, 0.01])
def test_prediction_is_not_below_floor(floor):
    forecasts = np.tile([1.0, 0, 0], (300, 2, 1))
    aggregator = qs.Aggregator(losses.Log(floor), rule=rules.LogLinear(smoothing=0))
    predictions = aggregator.run(forecasts, np.zeros(300)).predictions
    assert predictions.min() >= 0.97 * max(floor, 2**-52)
    assert_allclose(predictions.sum(axis=1), 1, rtol=1e-15)


@parametrize_rules
@pytest.mark.parametrize("expert_count", [6, 40])
def test_predictions_do_not_depend_on_column_order(rule, expert_count):
    forecasts, outcomes = simulate_independent_experts(300, expert_count)
    rng = np.random.default_rng(1)
    forecasts[:, 0] = forecasts[:, 1:].mean(axis=1)
    forecasts[1:][rng.random((299, expert_count)) < 0.1] = np.nan
    forecasts[:50, 2:4] = np.nan
    expert_order, class_order = rng.permutation(expert_count), rng.permutation(4)
    expected = run_log_loss(rule, forecasts, outcomes).predictions[:, class_order]
    reordered = forecasts[:, expert_order][:, :, class_order]
    actual = run_log_loss(rule, reordered, np.argsort(class_order)[outcomes]).predictions
    assert_allclose(actual, expected, rtol=0, atol=1e-8)


def test_delay_does_not_change_coefficients():
    forecasts, outcomes = simulate_independent_experts(100, 3)
    prompt, delayed = (qs.Aggregator("log", rule=WITH_SLOPES) for _ in range(2))
    prompt.run(forecasts, outcomes)
    issued = [delayed.predict(x) for x in forecasts]
    for x, y, prediction in zip(forecasts, outcomes, issued, strict=True):
        delayed.update(x, y, prediction)
    assert_array_equal(delayed.explain_pools().exponents, prompt.explain_pools().exponents)


def test_new_expert_takes_its_prior_share_of_coefficients():
    forecasts, outcomes = simulate_independent_experts(101, 4)
    aggregator = qs.Aggregator("log", rule=WITH_SLOPES, experts=["a", "b", "c"])
    aggregator.run(forecasts[:100, :3], outcomes[:100])
    pools, x = aggregator.explain_pools(), forecasts[100]
    exponents, slopes = (
        np.append(0.75 * values, 0.25 * values.sum()) for values in (pools.exponents, pools.slopes)
    )
    aggregator.add_expert("d")
    expected = compute_softmax(exponents @ np.log(0.99 * x + 0.0025) + slopes @ x)
    assert_allclose(aggregator.predict(x), expected, rtol=1e-10)


@pytest.mark.parametrize(("first_count", "final_count"), [(3, 9), (5, 40), (31, 34)])
def test_added_experts_match_columns_that_were_missing(first_count, final_count, tmp_path):
    forecasts, outcomes = simulate_independent_experts(60, final_count)
    forecasts[:30, first_count:] = np.nan
    expected = run_log_loss("auto", forecasts[:, ::-1], outcomes).predictions
    aggregator = qs.Aggregator("log")
    aggregator.run(forecasts[:30, :first_count], outcomes[:30])
    aggregator.save(tmp_path / "state")
    aggregator = qs.load(tmp_path / "state")
    for name in range(first_count, final_count):
        aggregator.add_expert(name)
    actual = aggregator.run(forecasts[30:], outcomes[30:]).predictions
    assert_allclose(actual, expected[30:], rtol=0, atol=1e-10)


def test_expert_with_zero_prior_has_no_influence():
    forecasts, outcomes = simulate_independent_experts(50, 3)
    aggregator = qs.Aggregator("log", rule=WITH_SLOPES, prior=[1, 1, 0])
    expected = run_log_loss(WITH_SLOPES, forecasts[:, :2], outcomes).predictions
    assert_allclose(aggregator.run(forecasts, outcomes).predictions, expected, rtol=1e-12)
    assert aggregator.weights[2] == 0


@pytest.mark.parametrize(("expert_count", "class_count"), [(3, 50_000), (1000, 2)])
def test_auto_predicts_valid_probabilities_at_large_sizes(expert_count, class_count):
    dataset = make_dataset(LOG, 5, expert_count, class_count=class_count)
    predictions = run_batch(qs.Aggregator("log"), dataset).predictions
    assert predictions.min() > 0
    assert_allclose(predictions.sum(axis=1), 1, rtol=1e-12)
