"""The scikit-learn estimators."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification, make_regression
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

import quasisum as qs
from quasisum.sklearn import AggregatingClassifier, AggregatingRegressor

BAYES = qs.rules.AA(eta=1)


@parametrize_with_checks(
    [
        AggregatingClassifier([GaussianNB(), DecisionTreeClassifier(max_depth=3, random_state=0)]),
        AggregatingRegressor(
            [("line", LinearRegression()), ("tree", DecisionTreeRegressor(random_state=0))]
        ),
    ]
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def fit_prior_classifier(labels):
    return DummyClassifier().fit([[0]] * len(labels), list(labels))


def test_classes_are_matched_by_label():
    model = AggregatingClassifier(
        [fit_prior_classifier("aaabb"), fit_prior_classifier("bcccc")], rule="mean"
    )
    model.partial_fit([[0]], ["b"], classes=["z"])
    assert model.classes_.tolist() == ["a", "b", "c", "z"]
    assert_allclose(model.predict_proba([[0]]), [[0.3, 0.3, 0.4, 0]], atol=1e-12)
    assert model.predict([[0]]).tolist() == ["c"]


def test_weights_equal_bayes_posterior_and_are_unchanged_after_error():
    model = AggregatingClassifier(
        {"A": fit_prior_classifier("aaab"), "B": fit_prior_classifier("abbb")}, rule=BAYES
    )
    model.partial_fit([[0]], ["a"]).partial_fit([[0]], ["a"])
    with pytest.raises(ValueError, match="'q' is not among the classes"):
        model.partial_fit([[0], [0]], ["a", "q"])
    with pytest.raises(ValueError, match="inconsistent"):
        model.fit([[0, 0]], ["a", "b"])
    assert model.n_features_in_ == 1
    assert_allclose(model.weights_, [0.9, 0.1])
    assert_allclose(model.fit([[0]], ["b"]).weights_, [0.25, 0.75])


def test_partial_fit_by_row_matches_run():
    x, y = make_regression(90, 3, noise=20, random_state=0)
    members = [m.fit(x[:50], y[:50]) for m in (LinearRegression(), DecisionTreeRegressor())]
    forecasts = np.column_stack([m.predict(x[50:]) for m in members])
    model = AggregatingRegressor(members).partial_fit(x[50:51], y[50:51])
    predictions = []
    for t in range(51, 90):
        predictions.append(model.predict(x[t:])[0])
        model.partial_fit(x[t : t + 1], y[t : t + 1])
    assert_allclose(predictions, qs.Aggregator("square").run(forecasts, y[50:]).predictions[1:])
    assert_array_equal(members[0].predict(x[50:]), forecasts[:, 0])


def test_fit_scores_members_on_held_out_rows():
    x, y = make_classification(400, flip_y=0.3, random_state=0)
    members = [DecisionTreeClassifier(random_state=0), LogisticRegression()]
    model = AggregatingClassifier(members, rule=BAYES).fit(x, y)
    assert model.weights_[1] > 0.999
    assert not hasattr(members[1], "coef_")
    assert_array_equal(model.estimators_[1].coef_, LogisticRegression().fit(x, y).coef_)


def test_fit_passes_frames_to_members():
    frame, y = pd.DataFrame({"town": list("abab") * 3}), [1.0, 5.0] * 6
    by_town = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["town"])), LinearRegression()
    )
    model = AggregatingRegressor([by_town]).fit(frame, y)
    assert_allclose(model.predict(frame), y)
    assert model.feature_names_in_.tolist() == ["town"]


def test_grid_search_keeps_frozen_members_fitted():
    members = [
        FrozenEstimator(fit_prior_classifier("aaab")),
        FrozenEstimator(fit_prior_classifier("abbb")),
    ]
    search = GridSearchCV(
        AggregatingClassifier(members), {"rule": ["mean", BAYES]}, scoring="neg_log_loss", cv=2
    )
    assert search.fit(np.zeros((40, 1)), list("aaab") * 10).best_params_ == {"rule": BAYES}


def test_fit_raises_on_undeclared_label():
    model = AggregatingClassifier([fit_prior_classifier([0, 1]), fit_prior_classifier([0, 1, 1])])
    with pytest.raises(ValueError, match="no estimator knows the label 2"):
        model.fit([[0], [0]], [1, 2])
    assert model.partial_fit([[0], [0]], [1, 2], classes=[2]).classes_.tolist() == [0, 1, 2]


CONTAINERS = pytest.mark.parametrize(
    "make_members",
    [
        lambda: [Ridge(), Lasso()],
        lambda: [("ridge", Ridge()), ("lasso", Lasso())],
        lambda: {"ridge": Ridge(), "lasso": Lasso()},
    ],
    ids=["list", "named list", "dict"],
)


@CONTAINERS
def test_get_params_has_nested_keys_of_voting_regressor(make_members):
    model = AggregatingRegressor(make_members())
    voting = VotingRegressor([("ridge", Ridge()), ("lasso", Lasso())])
    expected = voting.get_params().keys() - voting.get_params(deep=False).keys()
    assert model.get_params().keys() - model.get_params(deep=False).keys() == expected


@CONTAINERS
def test_set_params_replaces_member_before_nested_parameters(make_members):
    members = make_members()
    model = AggregatingRegressor(members)
    model.set_params(lasso__max_depth=2, lasso=DecisionTreeRegressor(), ridge__alpha=7, rule="boa")
    fitted = clone(model).fit(*make_regression(20, 2, random_state=0))
    assert (fitted.named_estimators_.ridge.alpha, fitted.estimators_[1].max_depth) == (7, 2)
    assert fitted.aggregator_.rule == qs.rules.BOA()
    assert "Lasso" in repr(members)
    with pytest.raises(ValueError, match="Invalid parameter 'other'"):
        model.set_params(other__alpha=1)


@CONTAINERS
def test_grid_search_tunes_and_drops_members(make_members):
    grid = {"ridge__alpha": [1e6, 1e-6], "lasso": [Lasso(1e6), "drop"]}
    search = GridSearchCV(AggregatingRegressor(make_members(), rule="mean"), grid, cv=2)
    search.fit(*make_regression(40, 2, random_state=0))
    assert search.best_params_ == {"ridge__alpha": 1e-6, "lasso": "drop"}


@pytest.mark.parametrize("prior", [[1, 4, 3], {"a": 1, "b": 4, "c": 3}])
def test_dropped_member_is_removed_from_prior(prior):
    model = AggregatingRegressor(
        {"a": Ridge(), "b": "drop", "c": Lasso()}, rule="mean", prior=prior
    )
    assert_allclose(model.fit(*make_regression(20, 2, random_state=0)).weights_, [0.25, 0.75])


def test_default_names_match_make_pipeline():
    members = [Ridge(1), Lasso(), Ridge(2)]
    params = AggregatingRegressor(members).get_params()
    assert [params[name] for name in make_pipeline(*members).named_steps] == members


def test_member_name_does_not_shadow_constructor_parameter():
    model = AggregatingRegressor({"loss": Ridge(), "a__b": Lasso()}).set_params(loss="absolute")
    assert model.get_params()["loss"] == "absolute"
    assert model.fit(*make_regression(20, 2, random_state=0)).aggregator_.experts == (
        "loss",
        "a__b",
    )


def test_fit_raises_on_invalid_parameters():
    with pytest.raises(ValueError, match="square is not a loss for class forecasts"):
        AggregatingClassifier([fit_prior_classifier("ab")], loss="square").fit([[0]], ["a"])
    with pytest.raises(ValueError, match="estimators is empty"):
        AggregatingRegressor([]).fit([[0]], [1])
