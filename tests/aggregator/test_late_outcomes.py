"""Pairing of late outcomes in a stream with the predictions that were issued for them."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import generators, losses, rules
from support.datasets import RULES, Dataset, get_test_id, make_dataset, run_batch, snapshot_state
from support.reference import build_learner, compute_mixable_rate, expand_rule
from support.reference_formulas import build_cost

SQUARE, LOG = losses.Square(), losses.Log()
ROUND_COUNT, DELAY = 40, 6
KEY_FORMATS = {
    "int": lambda t: t,
    "large and negative int": lambda t: (-1) ** t * (2**62 + t),
    "numpy int": np.int64,
    "str": lambda t: f"2027-01-{t} é" if t else "",
    "int and str with equal text": lambda t: str(t // 2) if t % 2 else t // 2,
}
parametrize_rules = pytest.mark.parametrize("rule", RULES, ids=get_test_id)


@pytest.fixture(params=["save", "pickle", "copy"])
def reload_aggregator(request, tmp_path):
    def save_and_load(aggregator):
        aggregator.save(tmp_path / "state.npz")
        return qs.load(tmp_path / "state.npz")

    return {
        "save": save_and_load,
        "pickle": lambda aggregator: pickle.loads(pickle.dumps(aggregator)),
        "copy": copy.copy,
    }[request.param]


def make_events(delays):
    """Return ("predict" or "update", round) pairs. Outcome t follows prediction t + delays[t]."""
    delays = np.broadcast_to(delays, ROUND_COUNT)
    events = [(t, "predict", t) for t in range(ROUND_COUNT)]
    events += [(t + delays[t], "update", t) for t in range(ROUND_COUNT)]
    return [(action, t) for _, action, t in sorted(events)]


IN_ORDER_EVENTS = make_events(DELAY)
OUT_OF_ORDER_EVENTS = make_events(np.random.default_rng(0).integers(0, 12, ROUND_COUNT))


def run_events(
    aggregator,
    dataset,
    events,
    *,
    format_key=None,
    passes_prediction=False,
    stored_forecasts=None,
    reload_aggregator=lambda aggregator: aggregator,
):
    """Return the last aggregator and the predictions. `update` receives `stored_forecasts`."""
    stored_forecasts = dataset.forecasts if stored_forecasts is None else stored_forecasts
    issued = []
    for action, t in events:
        options = {} if format_key is None else {"round_id": format_key(t)}
        if action == "predict":
            issued.append(aggregator.predict(dataset.forecasts[t], **options))
        else:
            prediction = issued[t] if passes_prediction else None
            aggregator.update(stored_forecasts[t], dataset.outcomes[t], prediction, **options)
        aggregator = reload_aggregator(aggregator)
    return aggregator, np.array(issued)


def run_reference_events(loss, rule, dataset, events):
    """Return the predictions of the reference learner, which receives each record explicitly."""
    expert_count = dataset.forecasts.shape[1]
    x, awake = dataset.forecasts.reshape(ROUND_COUNT, expert_count, -1), [1.0] * expert_count
    rate = compute_mixable_rate(loss, generators.Sum(), x.shape[2])
    prior = [1 / expert_count] * expert_count
    cost = build_cost(loss, generators.Sum())
    learner, results = (
        build_learner(expand_rule(rule, cost, x.shape[2], rate), cost, prior, rate),
        [],
    )
    for action, t in events:
        if action == "predict":
            results.append(learner.predict_round(x[t].tolist(), awake))
        else:
            learner.update_state(x[t].tolist(), awake, dataset.outcomes[t], *results[t])
    return np.reshape([prediction for prediction, _ in results], dataset.forecasts[:, 0].shape)


def assert_scored_on_issued(aggregator, issued, outcomes):
    certificate = aggregator.certificate()
    assert aggregator.rounds == len(outcomes)
    assert certificate.learner == pytest.approx(aggregator.loss(issued, outcomes).sum(), rel=1e-10)
    assert certificate.bound is None or certificate.learner <= certificate.bound


def repeat_forecasts(dataset):
    return dataset._replace(forecasts=np.repeat(dataset.forecasts[::4], 4, axis=0))


@pytest.mark.parametrize(
    ("loss", "rule"),
    [*((SQUARE, rule) for rule in RULES), (LOG, rules.Auto()), (LOG, rules.AA())],
    ids=get_test_id,
)
def test_round_id_pairs_outcomes_in_any_order(loss, rule):
    # With repeated forecasts, only the key identifies a round.
    dataset = repeat_forecasts(make_dataset(loss, ROUND_COUNT, 3))
    aggregator, issued = run_events(
        qs.Aggregator(loss, rule=rule), dataset, OUT_OF_ORDER_EVENTS, format_key=int
    )
    expected = run_reference_events(loss, rule, dataset, OUT_OF_ORDER_EVENTS)
    assert_allclose(issued, expected, rtol=0, atol=1e-9)
    assert_scored_on_issued(aggregator, issued, dataset.outcomes)


@pytest.mark.parametrize("format_key", KEY_FORMATS.values(), ids=KEY_FORMATS)
def test_round_id_survives_serialization(format_key, reload_aggregator):
    arguments = repeat_forecasts(make_dataset(SQUARE, ROUND_COUNT, 3)), OUT_OF_ORDER_EVENTS
    uninterrupted, expected = run_events(qs.Aggregator(SQUARE), *arguments, format_key=int)
    reloaded, actual = run_events(
        qs.Aggregator(SQUARE),
        *arguments,
        format_key=format_key,
        reload_aggregator=reload_aggregator,
    )
    assert_array_equal(actual, expected)
    assert_array_equal(reloaded.weights, uninterrupted.weights)


def test_round_id_works_with_named_forecasts_and_new_expert():
    x, y, _ = make_dataset(SQUARE, ROUND_COUNT, 3)
    x[:20, 2] = np.nan
    named = [{name: f for name, f in zip("abc", row, strict=True) if f == f} for row in x]
    _, issued = run_events(
        qs.Aggregator(SQUARE), Dataset(named, y), IN_ORDER_EVENTS, format_key=str
    )
    expected = qs.Aggregator(SQUARE).run(x, y, delay=DELAY).predictions
    assert_allclose(issued, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("last_round_of_d", [20, ROUND_COUNT])
def test_update_finds_record_when_two_experts_join_within_delay(last_round_of_d):
    x, y, _ = make_dataset(SQUARE, ROUND_COUNT, 4)
    x[:21, 2] = x[:20, 3] = x[last_round_of_d + 1 :, 3] = np.nan
    named = [{name: f for name, f in zip("abcd", row, strict=True) if f == f} for row in x]
    aggregator, issued = run_events(
        qs.Aggregator(SQUARE, rule="boa"), Dataset(named, y), IN_ORDER_EVENTS
    )
    expected = qs.Aggregator(SQUARE, rule="boa").run(x, y, delay=DELAY).predictions
    assert_allclose(issued, expected, rtol=0, atol=1e-10)
    assert_scored_on_issued(aggregator, issued, y)


@pytest.mark.parametrize("rule", ["auto", "boa"])
@pytest.mark.parametrize("key", ["unknown", "updated", "discarded", "7"])
def test_unknown_round_id_raises_and_preserves_state(key, rule):
    aggregator = qs.Aggregator(SQUARE, rule=rule)
    for issued_key in ("updated", "discarded", 7):
        aggregator.predict([1, 2], round_id=issued_key)
    aggregator.update([1, 2], 1, round_id="updated")
    aggregator.discard("discarded")
    initial_state = snapshot_state(aggregator, include_issued=True)
    with pytest.raises(ValueError, match=key):
        aggregator.update([1, 2], 1, round_id=key)
    with pytest.raises(ValueError, match=key):
        aggregator.discard(key)
    assert snapshot_state(aggregator, include_issued=True) == initial_state


@pytest.mark.parametrize("key", [1.5, (1, 2), b"key"], ids=repr)
def test_round_id_of_other_type_raises(key):
    aggregator = qs.Aggregator(SQUARE)
    aggregator.predict([1, 2], round_id=0)
    with pytest.raises(TypeError, match="round_id"):
        aggregator.predict([1, 2], round_id=key)


def test_discard_removes_only_its_record():
    x, y, _ = make_dataset(SQUARE, 3, 3)
    actual, expected = qs.Aggregator(SQUARE), qs.Aggregator(SQUARE)
    for t in range(3):
        actual.predict(x[t], round_id=t)
    actual.discard(1)
    for t in (0, 2):
        expected.predict(x[t], round_id=t)
    for aggregator in (actual, expected):
        aggregator.update(x[2], y[2], round_id=2)
        aggregator.update(x[0], y[0], round_id=0)
    assert snapshot_state(actual, include_issued=True) == snapshot_state(
        expected, include_issued=True
    )


@pytest.mark.parametrize("options", [{}, {"round_id": "key"}], ids=["no key", "key"])
def test_failed_update_keeps_record(options):
    x, y, _ = make_dataset(SQUARE, 2, 3)
    aggregator = qs.Aggregator(SQUARE)
    issued = [aggregator.predict(x[0], **options), aggregator.predict(x[1])]
    aggregator.update(x[1], y[1])
    with pytest.raises(ValueError, match="outcome"):
        aggregator.update(x[0], np.inf, **options)
    aggregator.update(x[0], y[0], **options)
    assert_scored_on_issued(aggregator, issued, y)


@parametrize_rules
def test_update_without_key_uses_oldest_record_with_equal_forecasts(rule):
    dataset = repeat_forecasts(make_dataset(SQUARE, ROUND_COUNT, 3))
    aggregator, issued = run_events(qs.Aggregator(SQUARE, rule=rule), dataset, IN_ORDER_EVENTS)
    expected = run_batch(qs.Aggregator(SQUARE, rule=rule), dataset, delay=DELAY).predictions
    assert_allclose(issued, expected, rtol=0, atol=1e-10)
    assert_scored_on_issued(aggregator, issued, dataset.outcomes)


@pytest.mark.parametrize("passes_prediction", [False, True])
@pytest.mark.parametrize("loss", [SQUARE, LOG], ids=get_test_id)
def test_update_without_key_pairs_distinct_forecasts_in_any_order(loss, passes_prediction):
    dataset = make_dataset(loss, ROUND_COUNT, 3)
    aggregator, issued = run_events(
        qs.Aggregator(loss), dataset, OUT_OF_ORDER_EVENTS, passes_prediction=passes_prediction
    )
    expected = run_reference_events(loss, rules.Auto(), dataset, OUT_OF_ORDER_EVENTS)
    assert_allclose(issued, expected, rtol=0, atol=1e-9)
    assert_scored_on_issued(aggregator, issued, dataset.outcomes)


@pytest.mark.parametrize(
    "options",
    [{}, {"passes_prediction": True}, {"format_key": int}],
    ids=["forecasts only", "prediction", "key"],
)
@pytest.mark.parametrize(
    "round_forecasts", [lambda x: x.round(6), np.float32], ids=["6 decimals", "float32"]
)
@pytest.mark.parametrize("events", [IN_ORDER_EVENTS, OUT_OF_ORDER_EVENTS], ids=["fifo", "shuffled"])
@pytest.mark.parametrize("loss", [SQUARE, LOG], ids=get_test_id)
def test_update_finds_record_for_rounded_forecasts(loss, events, round_forecasts, options):
    dataset = make_dataset(loss, ROUND_COUNT, 3)
    aggregator, issued = run_events(
        qs.Aggregator(loss),
        dataset,
        events,
        stored_forecasts=round_forecasts(dataset.forecasts),
        **options,
    )
    # The rounding of 5e-7 enters the experts' losses. A lost record causes errors above 1e-3.
    expected = run_reference_events(loss, rules.Auto(), dataset, events)
    assert_allclose(issued, expected, rtol=0, atol=5e-5)
    assert_scored_on_issued(aggregator, issued, dataset.outcomes)


STORAGE_FORMATS = {
    "decimals in float32": (1, lambda x: np.float32(x.round(4))),
    "6 decimals": (1, lambda x: x.round(6)),
    "6 significant digits": (1e8, lambda x: np.char.mod("%g", x).astype(float)),
    "float16": (1, np.float16),
}


@pytest.mark.parametrize("awake", [None, np.array([0.37, 0.71, 1])], ids=["awake", "fractional"])
@pytest.mark.parametrize(("scale", "store"), STORAGE_FORMATS.values(), ids=STORAGE_FORMATS)
def test_update_scores_issued_prediction_for_stored_forecasts(scale, store, awake):
    x, y, _ = make_dataset(SQUARE, ROUND_COUNT, 3)
    x, y = scale * x, scale * y
    aggregator, issued = qs.Aggregator(SQUARE), []
    for action, t in OUT_OF_ORDER_EVENTS:
        if action == "predict":
            issued.append(aggregator.predict(x[t], awake=awake))
        else:
            aggregator.update(store(x[t]), y[t], awake=awake)
    assert_scored_on_issued(aggregator, issued, y)


def test_update_keeps_record_of_nearby_integer_forecasts():
    aggregator = qs.Aggregator(SQUARE)
    aggregator.predict([1001, 1010, 1013], round_id="other round")
    aggregator.update([1000, 1010, 1013], 1005)
    aggregator.discard("other round")


@pytest.mark.parametrize("passes_prediction", [False, True])
@pytest.mark.parametrize("rule", ["auto", "boa"])
def test_outstanding_predictions_are_always_saved(rule, passes_prediction, reload_aggregator):
    arguments = make_dataset(SQUARE, ROUND_COUNT, 3), IN_ORDER_EVENTS
    _, expected = run_events(qs.Aggregator(SQUARE, rule=rule), *arguments, passes_prediction=True)
    _, actual = run_events(
        qs.Aggregator(SQUARE, rule=rule),
        *arguments,
        passes_prediction=passes_prediction,
        reload_aggregator=reload_aggregator,
    )
    assert_array_equal(actual, expected)


def test_predict_changes_only_issued_arrays():
    x, y, _ = make_dataset(SQUARE, 5, 3)
    aggregator = qs.Aggregator(SQUARE)
    aggregator.run(x, y)
    initial_state = snapshot_state(aggregator)
    initial_full_state = snapshot_state(aggregator, include_issued=True)
    aggregator.predict(x[0])
    assert snapshot_state(aggregator) == initial_state
    assert snapshot_state(aggregator, include_issued=True) != initial_full_state


@pytest.mark.parametrize("rule", ["auto", "aa"])
def test_certificate_covers_issued_predictions_when_best_expert_alternates(rule):
    # The best expert changes every DELAY + 1 rounds, so current weights would hide the delay.
    outcomes = np.arange(ROUND_COUNT) // (DELAY + 1) % 2
    probabilities = np.random.default_rng(0).uniform([0.94, 0.04], [0.96, 0.06], (ROUND_COUNT, 2))
    dataset = Dataset(np.stack([probabilities, 1 - probabilities], axis=2), outcomes)
    aggregator, issued = run_events(qs.Aggregator(LOG, rule=rule), dataset, IN_ORDER_EVENTS)
    assert_scored_on_issued(aggregator, issued, outcomes)


def test_delayed_stream_matches_run_with_very_wide_forecasts():
    rng = np.random.default_rng(0)
    forecasts = rng.random((ROUND_COUNT, 2, 50_000), np.float32) ** 4
    forecasts /= forecasts.sum(axis=2, keepdims=True)
    dataset = Dataset(forecasts, rng.integers(50_000, size=ROUND_COUNT))
    _, issued = run_events(qs.Aggregator(LOG), dataset, make_events(33), passes_prediction=True)
    assert_allclose(issued, run_batch(qs.Aggregator(LOG), dataset, delay=33).predictions, rtol=1e-9)


def issue_two_rounds(**options):
    """Return an aggregator in which round 0 is outstanding and round 1 is updated."""
    dataset, aggregator = make_dataset(SQUARE, 2, 3), qs.Aggregator(SQUARE)
    x, y, _ = dataset
    issued = [aggregator.predict(x[0], **options), aggregator.predict(x[1])]
    aggregator.update(x[1], y[1])
    return aggregator, dataset, issued


def issue_unrelated_predictions(aggregator):
    for forecasts in np.random.default_rng(1).normal(size=(20_000, 3)):
        aggregator.predict(forecasts)


def test_round_id_record_outlives_predictions_without_outcomes():
    expected, (x, y, _), _ = issue_two_rounds(round_id="key")
    actual = copy.copy(expected)
    issue_unrelated_predictions(actual)
    for aggregator in (actual, expected):
        aggregator.update(x[0], y[0], round_id="key")
    assert snapshot_state(actual) == snapshot_state(expected)


@pytest.mark.parametrize("passes_prediction", [False, True])
def test_update_after_many_predictions_raises_or_scores_issued(passes_prediction):
    aggregator, (x, y, _), issued = issue_two_rounds()
    issue_unrelated_predictions(aggregator)
    initial_state = snapshot_state(aggregator)
    try:
        aggregator.update(x[0], y[0], issued[0] if passes_prediction else None)
    except ValueError:
        assert snapshot_state(aggregator) == initial_state
    else:
        assert_scored_on_issued(aggregator, issued, y)


@pytest.mark.parametrize("rule", ["auto", "aa", "boa"])
def test_update_without_record_raises_or_scores_given_prediction(rule):
    x, y, _ = make_dataset(LOG, 2, 3)
    issued = [qs.Aggregator(LOG, rule=rule).predict(forecasts) for forecasts in x]
    aggregator = qs.Aggregator(LOG, rule=rule)
    aggregator.update(x[0], y[0], issued[0])
    initial_state = snapshot_state(aggregator)
    try:
        aggregator.update(x[1], y[1], issued[1])
    except ValueError:
        assert snapshot_state(aggregator) == initial_state
    else:
        assert_scored_on_issued(aggregator, issued, y)
