"""Agreement with external results: 60-digit arithmetic, opera and published experiments."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import quasisum as qs
from quasisum import generators, losses, rules

PUBLISHED_RESULTS = [
    (generators.Power(0.5), 2, 0.914),
    (generators.Sum(), 1, 0.854),
    (generators.Power(2), 0.5, 0.862),
    (generators.Power(10), 0.001, 0.933),
    (generators.Focal(2), 1, 0.863),
]


@pytest.fixture(scope="module")
def exact_cases(shared):
    cases = json.loads(shared("reference/aa_qs.json").read_text())
    assert len(cases) == 70
    return cases


def make_aggregator(case):
    name, parameter = case["generator"]["name"], case["generator"].get("parameter")
    generator = name if name == "sum" else getattr(generators, name.title())(parameter)
    loss = losses.Log(case["floor"]) if case["loss"] == "log" else case["loss"]
    rule = rules.AA(case["eta"], case["substitution"])
    return qs.Aggregator(loss, generator=generator, rule=rule, prior=case["prior"])


def assert_matches_case(case, aggregator, predictions):
    expected, name, certificate = case["expected"], case["id"], aggregator.certificate()
    assert_allclose(predictions, expected["predictions"], rtol=0, atol=1e-9, err_msg=name)
    if case["loss"] == "log":
        assert_allclose(predictions, expected["predictions"], rtol=1e-6, err_msg=name)
    assert_allclose(
        aggregator.weights, expected["final_weights"], rtol=1e-6, atol=1e-300, err_msg=name
    )
    assert_allclose(certificate.learner, expected["learner"], rtol=1e-6, err_msg=name)
    assert_allclose(certificate.experts, expected["experts"], rtol=1e-6, err_msg=name)
    assert_allclose(certificate.c, max(1, *expected["c"]), rtol=1e-6, err_msg=name)
    assert certificate.learner <= certificate.bound, name


def test_run_matches_high_precision_reference(exact_cases, simd_level):
    for case in exact_cases:
        aggregator = make_aggregator(case)
        run = aggregator.run(case["forecasts"], case["outcomes"])
        assert_allclose(run.c, case["expected"]["c"], rtol=1e-6, err_msg=case["id"])
        assert_matches_case(case, aggregator, run.predictions)


def test_stream_matches_high_precision_reference(exact_cases, simd_level):
    for case in exact_cases:
        aggregator, predictions, expected = make_aggregator(case), [], case["expected"]
        for t, (x, y) in enumerate(zip(case["forecasts"], case["outcomes"], strict=True)):
            psi = aggregator.pseudo_prediction(x)
            assert_allclose(psi, expected["pseudo_predictions"][t], rtol=1e-6, err_msg=case["id"])
            predictions.append(aggregator.predict(x))
            aggregator.update(x, y, predictions[-1])
        assert_matches_case(case, aggregator, predictions)
        prediction, c = qs.substitute(
            expected["pseudo_predictions"],
            loss=aggregator.loss,
            generator=aggregator.generator,
            method=case["substitution"],
        )
        assert_allclose(prediction, expected["predictions"], rtol=0, atol=1e-9, err_msg=case["id"])
        assert_allclose(c, expected["c"], rtol=1e-6, err_msg=case["id"])


@pytest.mark.parametrize(("generator", "eta", "mean_loss"), PUBLISHED_RESULTS)
def test_aa_reproduces_published_zugspitze_losses(shared, generator, eta, mean_loss):
    dataset = np.load(shared("data/weather/zugspitze_experts.npz"))
    aggregator = qs.Aggregator("log", generator=generator, rule=rules.AA(eta))
    run = aggregator.run(dataset["forecasts"], dataset["outcomes"])
    assert run.losses.mean() == pytest.approx(mean_loss, abs=5e-4)
    assert aggregator.certificate().learner <= aggregator.certificate().bound < np.inf


def test_aa_reproduces_vovk_zhdanov_tennis_result(shared):
    table = np.loadtxt(shared("data/tennis.tsv"))
    aggregator = qs.Aggregator("brier", rule=rules.AA(1, "difference"))
    forecasts, outcomes = table[:, 3:].reshape(-1, 4, 2), table[:, 1:3].argmax(axis=1)
    run = aggregator.run(forecasts, outcomes)
    assert run.losses.sum() == pytest.approx(3944.6768, abs=5e-5)
    regret = qs.scoring.regret(run.losses, qs.scoring.brier(forecasts, outcomes[:, None]))
    assert regret.max() == pytest.approx(1.20213, abs=5e-6)


def test_rules_match_opera(shared, simd_level):
    reference = json.loads(shared("reference/opera.json").read_text())
    table = np.loadtxt(
        shared("data/electric_load.csv"), delimiter=",", skiprows=1, usecols=range(1, 7)
    )
    assert len(reference["runs"]) == 62
    for case in reference["runs"]:
        settings, model = case["parameters"] or {}, case["model"]
        if model == "Ridge":
            rule = rules.Ridge(settings["lambda"])
        else:
            rule = getattr(rules, "FixedShare" if model == "FS" else model)(
                **settings, gradient=case["gradient"]
            )
        loss = losses.Pinball(case["tau"]) if case["loss"] == "pinball" else case["loss"]
        aggregator = qs.Aggregator(loss, rule=rule, prior=case["prior"])
        run = aggregator.run(table[:, 1:], table[:, 0], awake=reference["awake"].get(case["awake"]))
        # opera's MLprod adds 1 to its variance, so it is scale-dependent, unlike `rules.MLprod`.
        tolerance = 1e-5 if model == "MLprod" else 1e-8
        assert_allclose(run.predictions, case["predictions"], rtol=tolerance, err_msg=case["id"])
        if model != "MLprod":
            assert_allclose(
                aggregator.weights, case["final_weights"], atol=1e-7, err_msg=case["id"]
            )
