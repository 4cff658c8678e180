"""The river models, and how they pair late outcomes with predictions."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from river import (
    base,
    checks,
    compose,
    datasets,
    dummy,
    evaluate,
    linear_model,
    metrics,
    naive_bayes,
    preprocessing,
    stats,
)

import quasisum as qs
from quasisum.river import AggregatingClassifier, AggregatingRegressor


class ConstantClassifier(base.Classifier):
    def __init__(self, probabilities):
        self.probabilities = probabilities

    def learn_one(self, x, y):
        pass

    def predict_proba_one(self, x):
        return self.probabilities


def make_regressors():
    return [dummy.StatisticRegressor(s) for s in (stats.EWMean(0.9), stats.Mean())]


def collect_predictions(model, y, delay, make_features=lambda t: {"t": t}):
    stream = [(make_features(t), value) for t, value in enumerate(y)]
    steps = evaluate.iter_progressive_val_score(
        stream, model, metrics.MAE(), delay=delay, yield_predictions=True
    )
    return [step["Prediction"] for step in steps]


@pytest.mark.parametrize("delay", [None, 7])
def test_progressive_validation_matches_delayed_run(delay):
    y = 5 + np.sin(np.arange(150) / 3)
    forecasts = np.column_stack(
        [collect_predictions(model, y, delay) for model in make_regressors()]
    )
    # river reveals an outcome just before the round `delay` later.
    run = qs.Aggregator("square").run(forecasts, y, delay=(delay or 1) - 1)
    assert_allclose(
        collect_predictions(AggregatingRegressor(make_regressors()), y, delay), run.predictions
    )


@pytest.mark.parametrize("delay", [None, 5])
def test_classifier_loss_is_below_unweighted_mean(delay):
    def compute_log_loss(rule):
        accurate_model = preprocessing.StandardScaler() | linear_model.LogisticRegression()
        model = AggregatingClassifier([accurate_model, dummy.PriorClassifier()], rule=rule)
        stream = datasets.Phishing().take(400)
        return evaluate.progressive_val_score(stream, model, metrics.LogLoss(), delay=delay).get()

    assert compute_log_loss("auto") < compute_log_loss("mean")


def test_classifier_matches_labels_and_skips_empty_forecasts():
    models = [
        ConstantClassifier({"b": 0.4, "a": 0.6}),
        ConstantClassifier({}),
        ConstantClassifier({"b": 0.2, "c": 0.8}),
    ]
    model = AggregatingClassifier(models, classes=("c", "a", "b"), rule="mean")
    assert model.predict_proba_one({}) == pytest.approx({"a": 0.3, "b": 0.3, "c": 0.4})
    assert model.predict_one({}) == "c"
    with pytest.raises(ValueError, match="'d' is not among"):
        model.learn_one({}, "d")
    assert AggregatingClassifier([naive_bayes.GaussianNB()]).predict_one({"a": 1}) is None


def test_memory_bounds_outstanding_predictions():
    model = AggregatingRegressor(make_regressors(), memory=3)
    sizes = []
    for t in range(100, 120):
        model.predict_one({"t": t})
        sizes.append(len(pickle.dumps(model)))
    # From index 12 on, every outstanding round number has two digits.
    assert sizes[-1] == sizes[12] > sizes[0]


def test_clone_is_untrained():
    model = AggregatingRegressor(make_regressors(), rule=qs.rules.BOA())
    y = np.arange(10.0)
    assert collect_predictions(model, y, None) == collect_predictions(model.clone(), y, None)


@pytest.mark.parametrize("model_class", [AggregatingRegressor, AggregatingClassifier])
def test_model_passes_river_checks(model_class):
    model = model_class(**next(model_class._unit_test_params()))
    assert not model._unit_test_skips()
    checks.check_estimator(model)


OUTCOMES = 5 + np.sin(np.arange(400) / 3)
NOISE = np.random.default_rng(0).normal(size=(len(OUTCOMES), 3))
FEATURES = {
    "time": lambda t: {"t": t},
    "constant": lambda t: {"a": 1},
    "periodic": lambda t: {"hour": t % 6},
    "flag": lambda t: {"flag": t // 40 % 2},
    "noise": lambda t: {"a": NOISE[t, 0]},
    "three": lambda t: dict(zip("abc", NOISE[t], strict=True)),
}


@pytest.mark.parametrize("delay", [None, 7])
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("scaler", [None, preprocessing.StandardScaler, preprocessing.MaxAbsScaler])
def test_pairing_is_independent_of_features_and_pipeline(scaler, features, delay):
    expected = collect_predictions(AggregatingRegressor(make_regressors()), OUTCOMES, delay)
    model = AggregatingRegressor(make_regressors())
    model = scaler() | model if scaler else model
    assert collect_predictions(model, OUTCOMES, delay, FEATURES[features]) == expected


def train_model(model, rounds, *, predicts=True):
    for t in rounds:
        if predicts:
            model.predict_one(FEATURES["three"](t))
        model.learn_one(FEATURES["three"](t), OUTCOMES[t])


@pytest.mark.parametrize(("is_pipeline", "predicts"), [(False, False), (False, True), (True, True)])
def test_predictions_without_outcomes_do_not_change_weights(is_pipeline, predicts):
    actual, expected = (
        AggregatingRegressor(make_regressors()),
        AggregatingRegressor(make_regressors()),
    )
    model = preprocessing.StandardScaler() | actual if is_pipeline else actual
    train_model(expected, range(300))
    train_model(model, range(250), predicts=predicts)
    for t in range(350, 400):
        model.predict_one(FEATURES["three"](t))
    train_model(model, range(250, 300), predicts=predicts)
    assert_allclose(actual.aggregator.weights, expected.aggregator.weights)


def test_stateless_pipeline_pairs_reordered_outcomes_by_features():
    def get_delay(x, y):
        return 1 + x["t"] % 5

    expected = collect_predictions(AggregatingRegressor(make_regressors()), OUTCOMES, get_delay)
    model = compose.Select("t") | AggregatingRegressor(make_regressors())
    assert collect_predictions(model, OUTCOMES, get_delay) == expected


def test_pipeline_prediction_after_learning_does_not_change_weights():
    actual, expected = (
        AggregatingRegressor(make_regressors()),
        AggregatingRegressor(make_regressors()),
    )
    model = preprocessing.StandardScaler() | actual
    train_model(expected, range(30))
    for t in range(30):
        train_model(model, [t], predicts=False)
        model.predict_one(FEATURES["three"](t))
    assert_allclose(actual.aggregator.weights, expected.aggregator.weights)


def test_label_and_probabilities_of_one_input_are_one_round():
    members = [dummy.PriorClassifier(), ConstantClassifier({False: 0.5, True: 0.5})]
    actual = AggregatingClassifier(members)
    expected = actual.clone()
    for y in OUTCOMES[:30] > 5:
        actual.predict_one({})
        assert actual.predict_proba_one({}) == expected.predict_proba_one({})
        actual.learn_one({}, y)
        expected.learn_one({}, y)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_round_id_pairs_reordered_outcomes_in_pipeline(is_pickled):
    actual, expected = (
        AggregatingRegressor(make_regressors()),
        AggregatingRegressor(make_regressors()),
    )
    model = preprocessing.StandardScaler() | actual
    for t in range(20):
        model.predict_one({"a": t % 2}, round_id=t)
        model = pickle.loads(pickle.dumps(model)) if is_pickled else model
        assert model.predict_one({"a": t % 2}, round_id=t) == expected.predict_one({"t": t})
        for due in (s for s in range(t) if s + (6 if s % 3 else 1) == t):
            model.learn_one({"a": due % 2}, OUTCOMES[due], round_id=due)
            expected.learn_one({"t": due}, OUTCOMES[due])
    with pytest.raises(ValueError, match="round_id=0 has no outstanding prediction"):
        model.learn_one({"a": 0}, 1.0, round_id=0)


@pytest.mark.parametrize("features", ["time", "constant"])
@pytest.mark.parametrize("is_pipeline", [False, True])
def test_learn_one_raises_if_delay_exceeds_memory(is_pipeline, features):
    model = AggregatingRegressor(make_regressors(), memory=3)
    model = preprocessing.StandardScaler() | model if is_pipeline else model
    with pytest.raises(ValueError, match=r"evicted.*memory=3"):
        collect_predictions(model, OUTCOMES, 20, FEATURES[features])


def test_learn_one_warns_if_prediction_may_have_been_evicted():
    model = AggregatingRegressor(make_regressors(), memory=2)
    for t in range(10):
        model.predict_one({"t": t})
    with pytest.warns(RuntimeWarning, match="memory=2"):
        model.learn_one({"t": 5}, 1.0)


def test_unpickling_restores_predictions_issued_by_0_1_1():
    model = AggregatingClassifier([dummy.PriorClassifier()] * 2, rule=qs.rules.AA(eta=1))
    state = {key: value for key, value in vars(model).items() if not key.startswith("_")}
    record = np.array([[0.2, 0.8], [0.8, 0.2]]), np.array([0.5, 0.5])
    state |= {"_positions": {False: 0, True: 1}, "_issued": {frozenset({"('t', 1)"}): record}}
    restored = AggregatingClassifier.__new__(AggregatingClassifier)
    restored.__setstate__(state)
    restored.learn_one({"t": 1}, True)
    assert_allclose(restored.aggregator.weights, [0.8, 0.2])


def test_zero_memory_scores_current_forecasts():
    actual, expected = (AggregatingRegressor(make_regressors(), memory=size) for size in (0, 10))
    collect_predictions(actual, OUTCOMES[:30], 7)
    train_model(expected, range(30))
    assert_allclose(actual.aggregator.weights, expected.aggregator.weights)


def test_constructor_raises_on_invalid_parameters():
    with pytest.raises(ValueError, match="log is not a loss for point forecasts"):
        AggregatingRegressor(make_regressors(), loss="log")
    with pytest.raises(ValueError, match="models is empty"):
        AggregatingRegressor([])
    with pytest.raises(ValueError, match="different labels"):
        AggregatingClassifier([ConstantClassifier({})], classes=(1, 1))
