"""The default rule's protection from outlying forecasts and outcomes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import generators, losses, rules
from support.datasets import Dataset, run_stream
from support.reference import run_reference

LEVELS, NORMAL_SCORES = [0.1, 0.3, 0.5, 0.7, 0.9], np.array([-1.28, -0.52, 0, 0.52, 1.28])
LOSSES = {
    "square": losses.Square(),
    "absolute": losses.Absolute(),
    "levels": losses.Pinball(LEVELS),
    "shared levels": losses.Pinball(LEVELS, shared=True),
}
parametrize_losses = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def simulate_series(loss, round_count, deviations=(1, 1.5, 3, 6, 10), seed=0):
    rng = np.random.default_rng(seed)
    y = 100 + 10 * np.sin(np.arange(round_count) / 20) + rng.normal(size=round_count)
    x = y[:, None] + rng.normal(size=(round_count, len(deviations))) * deviations
    return (x[..., None] + np.outer(deviations, NORMAL_SCORES) if loss.has_axis else x), y


def simulate_faulty_series(loss, expert_count=5):
    x, y = simulate_series(loss, 40, np.linspace(1, 4, expert_count))
    x[[0, 7, 8, 9, 30], 0] *= 1000
    x[[9, 20], 2] -= [[70], [9999]] if loss.has_axis else [70, 9999]
    x[12, 2:] = x[14, 1] = np.nan
    y[[15, 25]] *= [1e6, -3]
    return x, y


@parametrize_losses
@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("expert_count", [5, 12, 41])
def test_faulty_series_matches_reference_and_stream(loss, delay, expert_count):
    x, y = simulate_faulty_series(loss, expert_count)
    expected, expected_losses = run_reference(
        loss, generators.Sum(), rules.Auto(), x, y, delay=delay
    )
    run = qs.Aggregator(loss).run(x, y, delay=delay)
    assert_allclose(run.predictions, expected, rtol=1e-9)
    assert_allclose(run.losses, expected_losses, rtol=1e-7)
    assert_allclose(run_stream(qs.Aggregator(loss), Dataset(x, y), delay), expected, rtol=1e-9)


@parametrize_losses
@pytest.mark.parametrize("unit", [1e-9, 0.3, 1e12])
def test_clipping_does_not_depend_on_unit(loss, unit):
    x, y = simulate_faulty_series(loss)
    expected = qs.Aggregator(loss).run(x, y).predictions
    assert_allclose(qs.Aggregator(loss).run(x * unit, y * unit).predictions / unit, expected, 1e-9)


@parametrize_losses
@pytest.mark.parametrize("expert", [0, 4])
def test_rare_scaled_forecasts_add_less_than_five_percent(loss, expert):
    x, y = simulate_series(loss, 4000, (1, 1.2, 1.5, 2, 3))
    clean_loss = qs.Aggregator(loss).run(x, y).losses.mean()
    x[100::200, expert] *= 1000
    assert qs.Aggregator(loss).run(x, y).losses.mean() < 1.05 * clean_loss


@pytest.mark.parametrize("seed", range(5))
def test_one_outlying_outcome_has_little_lasting_effect(seed):
    x, y = simulate_series(losses.Square(), 2000, seed=seed)
    clean_loss = qs.Aggregator("square").run(x, y).losses[500:].mean()
    y[200] *= 1e6
    assert qs.Aggregator("square").run(x, y).losses[500:].mean() < 1.5 * clean_loss


@parametrize_losses
def test_lone_expert_that_follows_level_shift_wins(loss):
    x, y = simulate_series(loss, 400, (1, 1, 1, 1, 1))
    x[200:, 0] += 1e6
    y[200:] += 1e6
    predictions = qs.Aggregator(loss).run(x, y).predictions
    errors = np.abs(predictions.reshape(400, -1).mean(axis=1) - y)
    assert errors[220:].mean() < 0.01e6


def test_level_shift_that_all_experts_follow_late_is_not_clipped():
    x, y = simulate_series(losses.Square(), 400)
    y[200:] += 1e4
    x[201:] += 1e4
    run = qs.Aggregator("square").run(x, y)
    assert run.losses[201:].max() < 100
    assert run.summary().clipped_outcomes == 1


def test_summary_counts_clipped_values_and_reports_raw_losses():
    x, y = simulate_series(losses.Square(), 300, (1, 1, 1, 1, 1))
    aggregator = qs.Aggregator("square")
    aggregator.run(x[:100], y[:100])
    x[[120, 150, 180], [0, 1, 1]] = -9999
    y[170] = 1e8
    run = aggregator.run(x[100:200], y[100:200], delay=2)
    summary = run.summary()
    assert (summary.clipped_forecasts, summary.clipped_outcomes) == (3, 1)
    assert "clipped as outliers: 3 forecasts, 1 outcomes" in summary
    assert_allclose(run.losses, (run.predictions - y[100:200]) ** 2)
    assert_allclose(summary.expert_losses, ((x - y[:, None])[100:200] ** 2).mean(axis=0))
    assert "clipped" not in aggregator.run(x[200:], y[200:], delay=2).summary()


def test_named_rule_does_not_clip():
    run = qs.Aggregator("square", rule="boa").run([[1.0, 2.0, 3.0, 9994.0]], [2.0])
    assert (run.predictions[0], run.summary().clipped_forecasts) == (2500, 0)


def test_persistent_outlier_is_reported_with_zero_weight():
    x, y = simulate_series(losses.Square(), 100)
    x[50:, 0] *= 1000
    aggregator = qs.Aggregator("square")
    aggregator.run(x, y)
    assert aggregator.weights[0] == 0
    assert aggregator.weights.sum() == pytest.approx(1)


def test_expert_with_zero_prior_does_not_affect_clipping():
    x, y = simulate_faulty_series(losses.Square())
    expected = qs.Aggregator("square").run(x, y).predictions
    actual = qs.Aggregator("square", prior=[1] * 5 + [0] * 2).run(np.c_[x, y, y], y).predictions
    assert_allclose(actual, expected, rtol=1e-9)


@parametrize_losses
@pytest.mark.parametrize("value", [0.0, 0.1])
@pytest.mark.parametrize("expert_count", [1, 2, 3, 40])
def test_constant_data_are_reproduced_and_then_learning_starts(loss, value, expert_count):
    x, y = simulate_series(loss, 300, np.linspace(1, 9, expert_count))
    x[:100] = y[:100] = value
    aggregator = qs.Aggregator(loss)
    constant_run = aggregator.run(x[:100], y[:100])
    assert_array_equal(constant_run.predictions, value)
    assert "clipped" not in constant_run.summary()
    mean_loss = qs.Aggregator(loss, rule="mean").run(x[200:], y[200:]).losses.mean()
    assert aggregator.run(x[100:], y[100:]).losses[100:].mean() < 1.5 * mean_loss


def test_two_experts_are_not_clipped():
    assert qs.Aggregator("square").predict([1.0, 9999.0]) == 5000


def test_certificate_holds_against_clipped_expert():
    x, y = simulate_series(losses.Square(), 300)
    y[100::20] += 500
    x[:, 0] = y
    aggregator = qs.Aggregator(losses.Square((0, 1000)))
    assert aggregator.run(x, y).summary().clipped_forecasts > 0
    certificate = aggregator.certificate()
    # The mixable rate is 2/1000², and expert 0 has no loss.
    assert certificate.learner <= certificate.bound <= 1.000001 * np.log(5 * 16) * 1000**2 / 2


def test_update_without_record_learns_from_clipped_forecasts():
    x, y = simulate_series(losses.Square(), 200)
    x[::10, 4] *= 1000
    aggregator = qs.Aggregator("square")
    for forecasts, outcome in zip(x, y, strict=True):
        aggregator.update(forecasts - 200, outcome - 200, np.median(forecasts) - 199.9)
    assert aggregator.weights.argmax() == 0


@pytest.mark.parametrize(
    "generator",
    [generators.Power(0.5), generators.Power(4), generators.Focal(), generators.Exponential(1e-3)],
    ids=repr,
)
def test_clipping_protects_under_every_generator(generator):
    x, y = simulate_series(losses.Absolute(), 300)
    x[::7, 0] *= 1000
    assert qs.Aggregator("absolute", generator=generator).run(x, y).losses.max() < 20
