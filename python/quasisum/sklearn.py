"""scikit-learn estimators that learn online how to combine other estimators."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from quasisum import generators, losses, rules
from quasisum._utils.imports import import_optional
from quasisum._utils.validation import FloatArray
from quasisum.aggregator import Aggregator

import_optional("sklearn", extra="sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone  # noqa: E402
from sklearn.exceptions import NotFittedError  # noqa: E402
from sklearn.utils import Bunch, _safe_indexing, get_tags, indexable  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets, unique_labels  # noqa: E402
from sklearn.utils.validation import (  # noqa: E402
    check_array,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

__all__ = ["AggregatingClassifier", "AggregatingRegressor"]


class _BaseAggregatingEstimator(BaseEstimator):  # type: ignore[misc]
    """The member estimators and their aggregator."""

    _kind: ClassVar[str]
    aggregator_: Aggregator
    estimators_: list[Any]
    named_estimators_: Mapping[str, Any]

    def __init__(self, estimators: Any, loss: Any, generator: Any, rule: Any, prior: Any) -> None:
        self.estimators = estimators
        self.loss = loss
        self.generator = generator
        self.rule = rule
        self.prior = prior

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; with `deep`, also each member and `<member>__<parameter>`."""
        params: dict[str, Any] = super().get_params(deep=deep)
        for name, index in self._index_members().items() if deep else ():
            params[name] = member = _split_members(self.estimators)[1][index]
            if hasattr(member, "get_params") and not isinstance(member, type):
                params |= {f"{name}__{key}": value for key, value in member.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set `estimators`, then replace members by name, then set the other parameters."""
        self.estimators = params.pop("estimators", self.estimators)
        indices = self._index_members()
        if replaced_names := indices.keys() & params.keys():
            names, members = _split_members(self.estimators)
            for name in replaced_names:
                members[indices[name]] = params.pop(name)
            pairs = list(zip(names or indices, members, strict=True))
            if isinstance(self.estimators, Mapping):
                self.estimators = dict(pairs)
            else:
                # A default name depends on the member's class, so the current names are stored.
                self.estimators = pairs
        super().set_params(**params)
        return self

    def _index_members(self) -> dict[str, int]:
        """Return the index of each member whose name is valid as a parameter name."""
        try:
            names, members = _split_members(self.estimators)
        except TypeError, ValueError:
            # scikit-learn accepts any parameter value until `fit`.
            return {}
        reserved_names = self._get_param_names()
        return {
            name: index
            for index, name in enumerate(map(str, names or _build_default_names(members)))
            if name not in reserved_names and "__" not in name
        }

    @property
    def weights_(self) -> FloatArray:
        """The current weights, in the order of `estimators_`. See `Aggregator.weights`."""
        check_is_fitted(self)
        return self.aggregator_.weights

    def fit(self, X: Any, y: Any) -> Self:
        """Reset the weights to the prior, and learn them from the rows in order.

        Args:
            X, y: The features, in any form that the members accept, and the outcomes.
        """
        return self._fit_atomically(X, y, None)

    def _fit_atomically(self, X: Any, y: Any, classes: Any) -> Self:
        # Fit a copy, so that a failure leaves this estimator unchanged.
        fitted = copy.copy(self)
        fitted._fit_from_prior(X, y, classes)
        self.__dict__ = fitted.__dict__
        return self

    def _fit_from_prior(self, X: Any, y: Any, classes: Any) -> None:
        if (loss := losses.resolve(self.loss)).kind != self._kind:
            raise ValueError(
                f"loss={loss.name!r}: {loss.name} is not a loss for {self._kind} forecasts"
            )
        names, members, prior = self._select_members()
        X, y = self._validate_inputs(X, y, reset=True)
        self._set_classes(y, classes, members)
        self.aggregator_ = Aggregator(
            loss, generator=self.generator, rule=self.rule, prior=prior, experts=names
        )

        def fit_members(X: Any, y: Any) -> list[Any]:
            return [member if _is_fitted(member) else clone(member).fit(X, y) for member in members]

        if all(map(_is_fitted, members)):
            self.estimators_ = members
            self._update_weights(X, y)
        else:
            # On its own training rows, the member that overfits most would get the most weight.
            is_training = self._get_training_mask(y)
            if not is_training.all():
                self.estimators_ = fit_members(_safe_indexing(X, is_training), y[is_training])
                self._update_weights(_safe_indexing(X, ~is_training), y[~is_training])
            self.estimators_ = fit_members(X, y)
        keys = map(str, names or _build_default_names(members))
        self.named_estimators_ = Bunch(**dict(zip(keys, self.estimators_, strict=True)))

    def _select_members(self) -> tuple[list[Any] | None, list[Any], Any]:
        """Return the names, the estimators and the prior of the members that are not dropped."""
        names, members = _split_members(self.estimators)
        indices = [index for index, member in enumerate(members) if not _is_dropped(member)]
        if not indices:
            raise ValueError("estimators is empty or every member is 'drop'; pass an estimator")
        prior = self.prior
        if prior is not None and len(indices) < len(members):
            if hasattr(prior, "keys") and names:
                prior = {names[i]: prior[names[i]] for i in indices if names[i] in prior}
            elif len(prior) == len(members):
                prior = np.asarray(prior)[indices]
        return names and [names[i] for i in indices], [members[i] for i in indices], prior

    def _fit_incrementally(self, X: Any, y: Any, classes: Any) -> Self:
        if not _is_fitted(self):
            return self._fit_atomically(X, y, classes)
        self._update_weights(*self._validate_inputs(X, y, reset=False))
        return self

    def _update_weights(self, X: Any, y: NDArray[Any]) -> None:
        self.aggregator_.run(self._collect_forecasts(X), self._encode_outcomes(y))

    def _predict_combined(self, X: Any) -> FloatArray:
        check_is_fitted(self)
        forecasts = self._collect_forecasts(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        outcomes = np.full(len(forecasts), np.nan)
        return np.asarray(copy.deepcopy(self.aggregator_).run(forecasts, outcomes).predictions)

    def _validate_inputs(self, X: Any, y: Any, *, reset: bool) -> tuple[Any, NDArray[Any]]:
        # X is not converted, because a member may require a frame or text.
        validate_data(self, X, y, reset=reset, skip_check_array=True)
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        return indexable(X, y)[0], y

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        members = _split_members(self.estimators)[1]
        member_tags = [get_tags(member).input_tags for member in members if not _is_dropped(member)]
        tags.input_tags.allow_nan = all(input_tags.allow_nan for input_tags in member_tags)
        tags.input_tags.sparse = all(input_tags.sparse for input_tags in member_tags)
        return tags


class AggregatingClassifier(ClassifierMixin, _BaseAggregatingEstimator):  # type: ignore[misc]
    """Combines classifiers' probabilities, with weights that `partial_fit` updates.

    Fitted estimators are used unchanged. Others are cloned and trained by `fit` or the first
    `partial_fit`: on the first half of each class while the weights learn from the second half,
    then on all those rows. Classes are matched by label, and an estimator gives probability 0 to a
    class that it has not seen. The default rule also recalibrates the probabilities, so they are
    not a weighted mean; `aggregator_.explain_pools()` returns what it has learned.

    Args:
        estimators: A list of classifiers, a list of (name, classifier) or a dict. As in
            `VotingClassifier`, `set_params` takes `<name>` and `<name>__<parameter>`, and a member
            may be "drop". The default names are those of `make_pipeline`.
        loss, generator, rule, prior: As for `Aggregator`, which is kept as `aggregator_`.

    >>> from sklearn.dummy import DummyClassifier
    >>> from quasisum.rules import AA
    >>> dry = DummyClassifier().fit([[0]] * 4, ["sun", "sun", "sun", "rain"])
    >>> wet = DummyClassifier().fit([[0]] * 4, ["sun", "rain", "rain", "rain"])
    >>> model = AggregatingClassifier([dry, wet], rule=AA(eta=1)).partial_fit([[0]], ["sun"])
    >>> model.weights_, model.predict_proba([[0]])
    (array([0.75, 0.25]), array([[0.375, 0.625]]))
    """

    _kind = "class"

    def __init__(
        self,
        estimators: Any,
        *,
        loss: losses.Loss | str = "log",
        generator: generators.Generator | str = "sum",
        rule: rules.Rule | str = "auto",
        prior: Any = None,
    ) -> None:
        super().__init__(estimators, loss, generator, rule, prior)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Update the weights on more rows.

        Args:
            X, y: The features and the labels.
            classes: On the first call, labels that may occur only in later calls.
        """
        if classes is not None and _is_fitted(self):
            self._encode_outcomes(np.asarray(classes))
        return self._fit_incrementally(X, y, classes)

    def predict_proba(self, X: Any) -> FloatArray:
        """Return the probabilities of `classes_` for each row of `X`, under the current weights."""
        return self._predict_combined(X)

    def predict(self, X: Any) -> Any:
        """Return the most probable class for each row of `X`."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _set_classes(self, y: NDArray[Any], classes: Any, members: list[Any]) -> None:
        check_classification_targets(y)
        member_classes = [member.classes_ for member in members if _is_fitted(member)]
        declared_classes = [*member_classes, *([] if classes is None else [classes])]
        self.classes_ = unique_labels(y, *declared_classes)
        if len(member_classes) == len(members):
            expected = unique_labels(*declared_classes)
            if unknown_labels := np.setdiff1d(y, expected).tolist():
                raise ValueError(
                    f"no estimator knows the label {unknown_labels[0]!r}, only "
                    f"{expected.tolist()}; if it is a new class, pass it in partial_fit(classes=)"
                )
        if len(self.classes_) < 2:
            raise ValueError(f"at least two classes are required, got one class: {self.classes_}")

    def _collect_forecasts(self, X: Any) -> FloatArray:
        member_probabilities = [estimator.predict_proba(X) for estimator in self.estimators_]
        forecasts = np.zeros(
            (len(member_probabilities[0]), len(member_probabilities), len(self.classes_))
        )
        for index, (estimator, probabilities) in enumerate(
            zip(self.estimators_, member_probabilities, strict=True)
        ):
            forecasts[:, index, self._encode_outcomes(estimator.classes_)] = probabilities
        return forecasts

    def _encode_outcomes(self, y: NDArray[Any]) -> NDArray[np.intp]:
        if unknown_labels := y[~np.isin(y, self.classes_)].tolist():
            raise ValueError(
                f"{unknown_labels[0]!r} is not among the classes {self.classes_.tolist()}; "
                "name every class in the first call to partial_fit"
            )
        return np.searchsorted(self.classes_, y)

    def _get_training_mask(self, y: NDArray[Any]) -> NDArray[np.bool_]:
        is_training = np.zeros(len(y), dtype=bool)
        for label in self.classes_:
            is_training[np.array_split(np.flatnonzero(y == label), 2)[0]] = True
        return is_training


class AggregatingRegressor(RegressorMixin, _BaseAggregatingEstimator):  # type: ignore[misc]
    """Combines regressors' predictions, with weights that `partial_fit` updates.

    Fitted estimators are used unchanged. Others are cloned and trained by `fit` or the first
    `partial_fit`: on the first half of the rows while the weights learn from the second half, then
    on all those rows.

    Args:
        estimators: The regressors, in any form that `AggregatingClassifier` accepts.
        loss, generator, rule, prior: As for `Aggregator`, which is kept as `aggregator_`.
    """

    _kind = "point"

    def __init__(
        self,
        estimators: Any,
        *,
        loss: losses.Loss | str = "square",
        generator: generators.Generator | str = "sum",
        rule: rules.Rule | str = "auto",
        prior: Any = None,
    ) -> None:
        super().__init__(estimators, loss, generator, rule, prior)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Update the weights on more rows, with the features `X` and the outcomes `y`."""
        return self._fit_incrementally(X, y, None)

    def predict(self, X: Any) -> FloatArray:
        """Return the combined prediction for each row of `X`, under the current weights."""
        return self._predict_combined(X)

    def _set_classes(self, y: NDArray[Any], classes: Any, members: list[Any]) -> None:
        """Do nothing, because a regressor has no classes."""

    def _collect_forecasts(self, X: Any) -> FloatArray:
        return np.column_stack([column_or_1d(member.predict(X)) for member in self.estimators_])

    def _encode_outcomes(self, y: NDArray[Any]) -> FloatArray:
        return y.astype(float)

    def _get_training_mask(self, y: NDArray[Any]) -> NDArray[np.bool_]:
        return np.arange(len(y)) < len(y) / 2


def _split_members(estimators: Any) -> tuple[list[Any] | None, list[Any]]:
    """Return the names, or None if the members have none, and the members, as new lists."""
    entries = list(estimators.items() if isinstance(estimators, Mapping) else estimators)
    if all(isinstance(entry, tuple | list) for entry in entries):
        return [name for name, _ in entries], [member for _, member in entries]
    return None, entries


def _build_default_names(members: list[Any]) -> list[str]:
    """Return the lowercase class names, numbered from 1 if repeated, as `make_pipeline` does."""
    names = [type(member).__name__.lower() for member in members]
    counts = Counter(names)
    return [
        f"{name}-{names[: index + 1].count(name)}" if counts[name] > 1 else name
        for index, name in enumerate(names)
    ]


def _is_dropped(member: object) -> bool:
    return isinstance(member, str) and member == "drop"


def _is_fitted(estimator: Any) -> bool:
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True
