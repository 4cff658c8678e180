"""The theorems: Bayes' updating, the identities of the quasi-sum, and the certificate."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, roots_jacobi, softmax

import quasisum as qs
from quasisum import generators, losses, rules
from support.datasets import (
    GENERATORS,
    LOSSES,
    RULES,
    add_missing_values,
    get_test_id,
    is_supported,
    make_dataset,
    run_batch,
)

CLASS_LOSSES = [loss for loss in LOSSES if loss.kind == "class"]
SUBSTITUTION_LOSSES = [*CLASS_LOSSES, losses.Square((1, 2)), losses.Absolute((1, 2))]
EXTENDED_GENERATORS = [*GENERATORS, generators.Power(0.5), generators.Power(10)]
PRIOR = np.array([0.5, 0.3, 0.15, 0.05])


@pytest.mark.parametrize("method", qs.substitution.SUBSTITUTIONS)
def test_aa_equals_bayes_updating_under_log_loss(method, simd_level):
    x, y, _ = make_dataset(losses.Log(), 200, 4)
    aggregator = qs.Aggregator("log", rule=rules.AA(1, method), prior=PRIOR)
    run = aggregator.run(x, y, keep_weights=True)
    log_evidence = np.cumsum([np.log(PRIOR), *np.log(x[np.arange(200), :, y.astype(int)])], axis=0)
    posterior = softmax(log_evidence, axis=1)
    assert_allclose([*run.weights, aggregator.weights], posterior, rtol=1e-11)
    assert_allclose(run.predictions, np.einsum("tn,tnk->tk", posterior[:-1], x), rtol=1e-11)
    assert run.losses.sum() == pytest.approx(-logsumexp(log_evidence[-1]), rel=1e-12)
    assert_allclose(run.c, 1, rtol=1e-12)


@pytest.mark.parametrize("prior_count", [1, 0.5], ids=["Laplace", "Krichevsky-Trofimov"])
def test_aa_matches_closed_form_estimator_by_quadrature(prior_count):
    nodes, prior = roots_jacobi(60, prior_count - 1, prior_count - 1)
    x, y = np.stack([1 - nodes, 1 + nodes], -1) / 2, np.random.default_rng(0).random(100) < 0.7
    run = qs.Aggregator("log", rule="aa", prior=prior).run(np.broadcast_to(x, (100, 60, 2)), y)
    expected = (np.cumsum(y) - y + prior_count) / (np.arange(100) + 2 * prior_count)
    assert_allclose(run.predictions[:, 1], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("generator", EXTENDED_GENERATORS, ids=get_test_id)
@pytest.mark.parametrize("loss", CLASS_LOSSES, ids=get_test_id)
def test_pseudo_predictions_sum_to_mixture_of_totals(loss, generator):
    """Lemma 5.3 of the paper."""
    (x, y, _), eta, pseudo_losses = make_dataset(loss, 40, 4), 0.7, []
    aggregator = qs.Aggregator(loss, generator=generator, rule=rules.AA(eta), prior=PRIOR)
    for forecasts, outcome in zip(x, y.astype(int), strict=True):
        pseudo_losses.append(aggregator.pseudo_prediction(forecasts)[outcome])
        aggregator.update(forecasts, outcome)
    totals = generator(loss(x, y[:, None])).sum(axis=0)
    expected = generator.inverse(-logsumexp(-eta * totals, b=PRIOR) / eta)
    assert generator.aggregate(pseudo_losses) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("method", qs.substitution.SUBSTITUTIONS)
@pytest.mark.parametrize("p", [0.5, 1, 2])
def test_aa_depends_only_on_generator_composed_with_loss(p, method):
    """Corollary 5.11: u∘loss is all that matters, and |x − y|²ᵖ has two such factorizations."""
    dataset, rule = make_dataset(losses.Square(), 100, 4), rules.AA(1.5, method)
    absolute = qs.Aggregator(losses.Absolute((1, 2)), generator=generators.Power(2 * p), rule=rule)
    square = qs.Aggregator(losses.Square((1, 2)), generator=generators.Power(p), rule=rule)
    assert_allclose(
        run_batch(absolute, dataset).predictions, run_batch(square, dataset).predictions, rtol=1e-11
    )
    assert absolute.certificate().bound ** 2 == pytest.approx(square.certificate().bound)


@pytest.mark.parametrize(
    "rule", [r for r in RULES if r.name not in ("ridge", "auto")], ids=get_test_id
)
def test_rules_depend_only_on_generator_composed_with_loss(rule):
    dataset = make_dataset(losses.Square(), 60, 4)
    distorted = qs.Aggregator("absolute", generator=generators.Power(2), rule=rule)
    expected = run_batch(qs.Aggregator("square", rule=rule), dataset).predictions
    assert_allclose(run_batch(distorted, dataset).predictions, expected, rtol=1e-9)


def run_adversary(aggregator, round_count=40, *, sleep_probability=0.0, join_round=0, seed=0):
    """Update on the outcome that minimizes the slack of the bound in each round.

    Checks the certificate after each round, and returns the learner's and the experts' costs.
    """
    loss, u, rng = aggregator.loss, aggregator.generator, np.random.default_rng(seed)
    x, outcomes = make_dataset(loss, round_count, 4, seed=seed).forecasts, np.linspace(1, 2, 7)
    if loss.kind == "class":
        x, outcomes = rng.dirichlet([0.3] * 3, (round_count, 4)), np.arange(3)
    elif loss.kind == "point":
        x[:, :2] = 1, 2
    x[:join_round, 3], x[:, :3][rng.random((round_count, 3)) < sleep_probability] = np.nan, np.nan
    x[np.isnan(x).reshape(round_count, -1).all(axis=1), 0] = make_dataset(loss, 1, 1).forecasts[
        0, 0
    ]
    learner_cost, expert_costs = [], []

    def compute_slack(forecasts, outcome):
        trial = copy.copy(aggregator)
        trial.update(forecasts, outcome)
        certificate = trial.certificate()
        assert certificate.learner <= certificate.bound < np.inf
        return u(certificate.bound) - u(certificate.learner)

    for forecasts in x:
        prediction = aggregator.predict(forecasts)
        outcome = min(outcomes, key=lambda y, forecasts=forecasts: compute_slack(forecasts, y))
        aggregator.update(forecasts, outcome, prediction)
        learner_cost.append(u(loss(prediction, outcome)))
        expert_costs.append(np.nan_to_num(u(loss(forecasts, outcome)), nan=learner_cost[-1]))
    learner_cost = np.sum(learner_cost)
    expert_costs = np.sum(expert_costs, axis=0)
    certificate = aggregator.certificate()
    assert u(certificate.learner) == pytest.approx(learner_cost, rel=1e-7)
    assert_allclose(u(certificate.experts), expert_costs, rtol=1e-7)
    assert certificate.best_expert == np.argmin(expert_costs)
    return learner_cost, expert_costs


@pytest.mark.parametrize("generator", EXTENDED_GENERATORS, ids=get_test_id)
@pytest.mark.parametrize("loss", SUBSTITUTION_LOSSES, ids=get_test_id)
def test_aa_bound_matches_theorem_and_holds_against_adversary(loss, generator):
    for method, eta, sleep_probability in zip(
        qs.substitution.SUBSTITUTIONS, (1, 4, 0.3), (0, 0.2, 0), strict=True
    ):
        aggregator = qs.Aggregator(
            loss, generator=generator, rule=rules.AA(eta, method), prior=PRIOR
        )
        learner_cost, expert_costs = run_adversary(
            aggregator, 12, sleep_probability=sleep_probability
        )
        certificate = aggregator.certificate()
        bound = certificate.c * np.min(expert_costs - np.log(PRIOR) / eta)
        assert learner_cost <= bound * (1 + 1e-9)
        assert generator(certificate.bound) == pytest.approx(bound, rel=1e-7)


@pytest.mark.parametrize(
    ("rule", "adversary_options"),
    [
        (rules.AA(1, share=0.05), {"sleep_probability": 0.2}),
        (rules.AA(share=0.05), {}),
        (rules.AA(), {"sleep_probability": 0.3}),
        (rules.AA(), {"join_round": 20}),
        (rules.AA(3), {"join_round": 20, "sleep_probability": 0.2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("generator", ["sum", generators.Power(2)], ids=get_test_id)
@pytest.mark.parametrize("loss", [*SUBSTITUTION_LOSSES, losses.Square()], ids=get_test_id)
def test_certificate_holds_with_share_tuning_and_missing_forecasts(
    loss, generator, rule, adversary_options
):
    run_adversary(
        qs.Aggregator(loss, generator=generator, rule=rule, prior=PRIOR), 30, **adversary_options
    )


@pytest.mark.parametrize("rule", ["aa", "auto"])
@pytest.mark.parametrize(
    ("loss", "eta"),
    [
        (losses.Log(), 1),
        (losses.Brier(), 1),
        (losses.Square((1, 2)), 2),
        (losses.CRPS([1, 1.2, 1.7, 2]), 2),
        (losses.LogDensity(), 1),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_regret_is_constant_in_mixable_game(loss, eta, rule):
    max_regret = np.log(4 * (1 if rule == "aa" else 64)) / eta + 1e-9
    aggregator = qs.Aggregator(loss, rule=rule)
    learner_cost, expert_costs = run_adversary(aggregator, 100)
    assert aggregator.certificate().c == pytest.approx(1, abs=1e-9)
    assert (
        learner_cost
        <= aggregator.certificate().bound * (1 + 1e-12)
        <= expert_costs.min() + max_regret
    )
    run_adversary(qs.Aggregator(loss, rule=rule), sleep_probability=0.2, join_round=20)


def test_certificate_c_covers_interior_outcome():
    loss, x = losses.Absolute((0, 1)), [0.1, 0.6]
    aggregator = qs.Aggregator(loss, rule=rules.AA(1), prior=[0.9, 0.1])
    _, endpoint_c = qs.substitute(aggregator.pseudo_prediction(x), loss=loss)
    required_c = abs(aggregator.predict(x) - 0.1) / -np.log(0.9 + 0.1 * np.exp(-0.5))
    aggregator.update(x, 0.1)
    assert required_c > endpoint_c > 1
    assert aggregator.certificate().c == pytest.approx(required_c)


def test_certificate_has_no_bound_without_theorem():
    dataset = make_dataset(losses.Log(), 30, 4)
    for rule, delay in [("boa", 0), ("mean", 0), (rules.AA(1), 2), ("auto", 2)]:
        aggregator = qs.Aggregator("log", rule=rule)
        run_batch(aggregator, dataset, delay=delay)
        assert aggregator.certificate().bound is None


@pytest.mark.parametrize(
    ("loss", "rule"),
    [(a, b) for a in LOSSES for b in RULES if is_supported(a, "sum", b)],
    ids=get_test_id,
)
def test_run_is_invariant_to_expert_order(loss, rule):
    for seed, delay in [(0, 0), (1, 0), (2, 3), (3, 3)]:
        x, y, awake = add_missing_values(make_dataset(loss, 12, 19, seed=seed))
        actual = [
            qs.Aggregator(loss, rule=rule).run(x[:, order], y, awake=awake[:, order], delay=delay)
            for order in (np.s_[:], np.s_[::-1])
        ]
        assert_allclose(actual[0].predictions, actual[1].predictions, rtol=0, atol=1e-9)
