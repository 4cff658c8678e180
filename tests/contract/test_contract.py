"""Properties of every supported combination of loss, generator and rule."""

import copy
import functools
import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import generators, losses, rules
from support.datasets import (
    ALL_RULES,
    GENERATORS,
    LOSSES,
    RULES,
    add_missing_values,
    get_test_id,
    is_supported,
    make_dataset,
    run_batch,
    run_stream,
    snapshot_state,
)
from support.reference import run_reference

ROUND_COUNT, PRIOR = 14, np.array([4.0, 3, 1, 2, 2])
PER_ROUND_DELAYS = np.array([0, 1, 2, 0, 1, 2, 3, 4, 1, 2, 0, 1, 2, 3])
IRREGULAR_DELAYS = np.array([0, 3, 0, 0, 4, 1, 0, 2, 6, 0, 1, 0, 3, 0])
COMBINATIONS = list(itertools.product(LOSSES, GENERATORS, ALL_RULES))
SUPPORTED_COMBINATIONS = [combination for combination in COMBINATIONS if is_supported(*combination)]
# Scheduling and serialization do not depend on the generator, so cycle through the generators.
ONE_GENERATOR_EACH = [
    combinations[i % len(combinations)]
    for i, (loss, rule) in enumerate(itertools.product(LOSSES, ALL_RULES))
    if (combinations := [c for c in SUPPORTED_COMBINATIONS if c[0] is loss and c[2] is rule])
]


def parametrize_configs(combinations):
    return pytest.mark.parametrize(
        "config", combinations, ids=lambda c: "-".join(map(get_test_id, c))
    )


def make_aggregator(config):
    loss, generator, rule = config
    return qs.Aggregator(loss, generator=generator, rule=rule, prior=PRIOR)


@functools.cache
def make_datasets(loss):
    clean = make_dataset(loss, ROUND_COUNT, len(PRIOR))
    return clean, add_missing_values(clean)


def make_scenarios(loss):
    clean, masked = make_datasets(loss)
    with_missing_forecasts = clean._replace(forecasts=clean.forecasts.copy())
    with_missing_forecasts.forecasts[[1, 6, 7], [4, 0, 2]] = np.nan
    return {
        "clean": (clean, 0),
        "masked": (masked, 0),
        "delayed": (masked, PER_ROUND_DELAYS),
        "missing forecasts": (with_missing_forecasts, 2),
    }.items()


@parametrize_configs(SUPPORTED_COMBINATIONS)
def test_run_matches_reference_and_stream(config):
    # A custom generator is tabulated, with a documented accuracy of 1e-7.
    tolerance = 1e-7 if isinstance(config[1], generators.Custom) else 1e-9
    for scenario, (dataset, delay) in make_scenarios(config[0]):
        batch, streamed = make_aggregator(config), make_aggregator(config)
        run = run_batch(batch, dataset, delay=delay)
        predictions, expected_losses = run_reference(
            *config,
            dataset.forecasts,
            dataset.outcomes,
            prior=PRIOR,
            awake=dataset.awake,
            delay=delay,
        )
        assert_allclose(run.predictions, predictions, rtol=0, atol=tolerance, err_msg=scenario)
        assert_allclose(run.losses, expected_losses, rtol=0, atol=10 * tolerance, err_msg=scenario)

        issued = run_stream(streamed, dataset, delay)
        assert_allclose(issued, run.predictions, rtol=0, atol=1e-10, err_msg=scenario)
        assert_allclose(streamed.weights, batch.weights, rtol=0, atol=1e-10, err_msg=scenario)
        assert streamed.rounds == batch.rounds == np.isfinite(expected_losses).sum()

        learner_loss = config[1].aggregate(expected_losses[np.isfinite(expected_losses)])
        for certificate in (batch.certificate(), streamed.certificate()):
            assert certificate.learner == pytest.approx(learner_loss, rel=1e-6), scenario
            assert certificate.bound is None or certificate.learner <= certificate.bound, scenario


@parametrize_configs(ONE_GENERATOR_EACH)
def test_predict_does_not_affect_later_results(config):
    clean, masked = make_datasets(config[0])
    queried = make_aggregator(config)
    unqueried = make_aggregator(config)
    for x, y, awake, other in zip(*masked, clean.forecasts[::-1], strict=True):
        first = queried.predict(x, awake=awake)
        queried.predict(other)
        assert_array_equal(queried.predict(x, awake=awake), first)
        queried.predict(other)
        for aggregator in (queried, unqueried):
            aggregator.update(x, y, first, awake=awake)
    assert_array_equal(queried.weights, unqueried.weights)
    assert_array_equal(
        run_batch(queried, clean).predictions, run_batch(unqueried, clean).predictions
    )


@parametrize_configs(ONE_GENERATOR_EACH)
def test_copies_resume_bit_identically(config, tmp_path):
    (clean, masked), original = make_datasets(config[0]), make_aggregator(config)
    run_batch(original, masked, delay=2)
    original.save(tmp_path / "state")
    initial_state = snapshot_state(original)
    copies = [
        copy.copy(original),
        copy.deepcopy(original),
        pickle.loads(pickle.dumps(original)),
        qs.load(tmp_path / "state"),
    ]

    def resume_and_collect(aggregator):
        return [
            run_batch(aggregator, clean, delay=2).predictions,
            run_stream(aggregator, clean[:3]),
            aggregator.weights,
        ]

    resumed = [resume_and_collect(aggregator) for aggregator in copies]
    assert snapshot_state(original) == initial_state
    expected = resume_and_collect(original)
    for aggregator, arrays in zip(copies, resumed, strict=True):
        assert [a.tobytes() for a in arrays] == [a.tobytes() for a in expected]
        assert aggregator.certificate().bound == original.certificate().bound


@parametrize_configs(ONE_GENERATOR_EACH)
def test_run_has_no_look_ahead(config):
    other = make_dataset(config[0], ROUND_COUNT, len(PRIOR), seed=1)
    for dataset, delay in itertools.product(make_datasets(config[0]), (0, 3, IRREGULAR_DELAYS)):
        expected = run_batch(make_aggregator(config), dataset, delay=delay).predictions
        for t in (5, 8, 12):
            visible_count = max(t - np.broadcast_to(delay, ROUND_COUNT)[t], 0)
            forecasts = np.concatenate([dataset.forecasts[: t + 1], other.forecasts[t + 1 :]])
            outcomes = np.concatenate(
                [dataset.outcomes[:visible_count], other.outcomes[visible_count:]]
            )
            if config[0].kind == "density":
                # A log density depends on its outcome, so the rounds not yet due must change too.
                forecasts[visible_count:t] -= 0.3 * np.arange(len(PRIOR))
            changed = dataset._replace(forecasts=forecasts, outcomes=outcomes)
            compared_rounds = slice(t, t + 1) if config[0].kind == "density" else slice(t + 1)
            predictions = run_batch(make_aggregator(config), changed, delay=delay).predictions
            assert predictions[compared_rounds].tobytes() == expected[compared_rounds].tobytes()


@parametrize_configs(ONE_GENERATOR_EACH)
def test_delayed_run_in_chunks_matches_single_run(config):
    chunks = [slice(0, 2), slice(2, 3), slice(3, 3), slice(3, 9), slice(9, None)]
    for dataset, delay in zip(
        make_datasets(config[0]), (np.full(ROUND_COUNT, 3), PER_ROUND_DELAYS), strict=True
    ):
        single_run, chunked = make_aggregator(config), make_aggregator(config)
        expected = run_batch(single_run, dataset, delay=delay).predictions
        actual = [
            run_batch(chunked, dataset[chunk], delay=delay[chunk]).predictions for chunk in chunks
        ]
        assert_allclose(np.concatenate(actual), expected, rtol=0, atol=1e-10)
        assert_allclose(chunked.weights, single_run.weights, rtol=0, atol=1e-10)
        assert_allclose(chunked.certificate().experts, single_run.certificate().experts, rtol=1e-10)
        assert chunked.rounds == single_run.rounds


@parametrize_configs(ONE_GENERATOR_EACH)
def test_simd_levels_match_reference_with_padding_lanes(config):
    loss, generator, rule = config
    dataset, actual = add_missing_values(make_dataset(loss, 10, 19, class_count=9)), []
    for level in qs.simd.available():
        with qs.simd.forced(level):
            actual.append(
                run_batch(qs.Aggregator(loss, generator=generator, rule=rule), dataset).predictions
            )
    expected, _ = run_reference(*config, dataset.forecasts, dataset.outcomes, awake=dataset.awake)
    assert_allclose(actual, [expected] * len(actual), rtol=0, atol=1e-7)


def test_aggregator_rejects_only_unsupported_combinations():
    for loss, generator, rule in COMBINATIONS:
        has_substitution = loss.name not in ("percentage", "pinball", "crps")
        has_substitution |= loss.name == "crps" and generator.is_sum
        if rule.name == "ridge" and not (loss.name == "square" and generator.is_sum):
            reason = "(?i)ridge.*square"
        elif rule.name == "log_linear" and loss.kind != "class":
            reason = "LogLinear requires a loss on class probabilities"
        elif rule.name == "median" and loss.kind in ("class", "density"):
            reason = "Median requires"
        elif rule.name == "relative_loss" and loss.kind == "density" and generator.is_sum:
            reason = "RelativeLoss requires"
        elif rule.name == "aa" and rule.substitution != "mean" and not has_substitution:
            reason = "substitution"
        else:
            assert is_supported(loss, generator, rule), (loss, generator, rule)
            continue
        with pytest.raises(ValueError, match=reason):
            qs.Aggregator(loss, generator=generator, rule=rule)


@pytest.mark.parametrize(
    ("build", "error", "message_pattern"),
    [
        (lambda: rules.AA(0), ValueError, "eta"),
        (lambda: rules.AA(np.nan), ValueError, "eta"),
        (lambda: rules.AA("1"), TypeError, "eta"),
        (lambda: rules.AA(substitution="median"), ValueError, "substitution"),
        (lambda: rules.AA(share=1.5), ValueError, "share"),
        (lambda: rules.FixedShare(alpha=-0.1), ValueError, "alpha"),
        (lambda: rules.BOA(forget=1), ValueError, "forget"),
        (lambda: rules.BOA(gradient="yes"), TypeError, "gradient"),
        (lambda: rules.OGD(gradient=False), ValueError, "gradient"),
        (lambda: rules.Ridge(0), ValueError, "penalty"),
        (lambda: rules.RelativeLoss(-1), ValueError, "exponent"),
        (lambda: rules.RelativeLoss(forget=1), ValueError, "forget"),
        (lambda: losses.Log(floor=-1), ValueError, "floor"),
        (lambda: losses.Square((1, 1)), ValueError, "bounds"),
        (lambda: losses.Pinball([0.5, 0.2]), ValueError, "levels"),
        (lambda: losses.Pinball(1), ValueError, "levels"),
        (lambda: losses.CRPS([0]), ValueError, "grid"),
        (lambda: generators.Power(0), ValueError, r"\bp\b"),
        (lambda: generators.Exponential(-1), ValueError, r"^a\b"),
        (lambda: qs.Aggregator("hinge"), ValueError, "hinge"),
        (lambda: qs.Aggregator("pinball"), ValueError, "(?i)pinball"),
        (lambda: qs.Aggregator("log", rule=rules.BOA), TypeError, "BOA"),
        (lambda: qs.Aggregator("log", prior=[1, -1]), ValueError, "prior"),
        (lambda: qs.Aggregator("log", prior=[0, 0]), ValueError, "prior"),
        (lambda: qs.Aggregator("log", experts=["a", "a"]), ValueError, "experts.*'a'|'a'.*experts"),
        (lambda: qs.Aggregator("square", classes=["a", "b"]), ValueError, "classes"),
        (lambda: qs.Aggregator("log", threads=0), ValueError, "threads"),
    ],
)
def test_constructors_name_invalid_parameter(build, error, message_pattern):
    with pytest.raises(error, match=message_pattern):
        build()


@pytest.mark.parametrize("rule", RULES, ids=get_test_id)
def test_each_rule_parameter_affects_predictions(rule):
    alternatives = {"gradient": not getattr(rule, "gradient", True), "substitution": "difference"}
    dataset = make_dataset(losses.Square(), 30, 4)
    baseline = run_batch(qs.Aggregator("square", rule=rule), dataset).predictions
    for option, value in vars(rule).items():
        changed = {**vars(rule), option: alternatives.get(option, 0.37)}
        if changed[option] != value and rule.name != "ogd":
            actual = run_batch(
                qs.Aggregator("square", rule=type(rule)(**changed)), dataset
            ).predictions
            assert np.abs(actual - baseline).max() > 1e-6, option


@pytest.mark.parametrize("rule", RULES, ids=get_test_id)
def test_delayed_stream_matches_run_with_repeated_forecasts(rule):
    dataset = make_dataset(losses.Square(), 30, 3)
    dataset = dataset._replace(forecasts=np.repeat(dataset.forecasts[:10], 3, axis=0))
    for delay in (2, np.arange(30) % 6):
        expected = run_batch(qs.Aggregator("square", rule=rule), dataset, delay=delay).predictions
        issued = run_stream(qs.Aggregator("square", rule=rule), dataset, delay)
        assert_allclose(issued, expected, rtol=0, atol=1e-10)
