"""river models that learn online how to combine other river models."""

import traceback
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from quasisum import generators, losses, rules
from quasisum._engine.pairing import OutstandingRounds
from quasisum._utils.imports import import_optional
from quasisum._utils.validation import FloatArray
from quasisum.aggregator import Aggregator

import_optional("river", extra="river")

from river import base, compose, dummy, linear_model, stats  # noqa: E402

__all__ = ["AggregatingClassifier", "AggregatingRegressor"]

type Features = dict[Any, Any]
type Prior = ArrayLike | None


class _IssuedRecord(NamedTuple):
    forecasts: FloatArray
    # Set only in a pickle from 0.1.1, whose aggregator has no `round_id` for the record.
    prediction: Any = None


class _BaseAggregatingModel(base.Estimator):  # type: ignore[misc]
    """The member models, their aggregator, and the predictions that have no outcome yet."""

    _kind: ClassVar[str]

    def __init__(
        self,
        models: Sequence[Any],
        loss: losses.Loss | str,
        generator: generators.Generator | str,
        rule: rules.Rule | str,
        prior: Prior,
        memory: int,
    ) -> None:
        if (resolved_loss := losses.resolve(loss)).kind != self._kind:
            raise ValueError(
                f"loss={resolved_loss.name!r}: {resolved_loss.name} is not a loss for "
                f"{self._kind} forecasts"
            )
        if not models:
            raise ValueError("models is empty; pass at least one river model")
        if memory < 0:
            raise ValueError(f"memory must be non-negative, got {memory}")
        self.models = models
        self.loss = loss
        self.generator = generator
        self.rule = rule
        self.prior = prior
        self.memory = memory
        self.aggregator = Aggregator(loss, generator=generator, rule=rule, prior=prior)
        self._outstanding = OutstandingRounds(memory)
        # By round number, for each round in `_outstanding`.
        self._records: dict[int, _IssuedRecord] = {}

    def learn_one(self, x: Features, y: Any, round_id: Hashable = None) -> None:
        """Update the weights on the forecasts that were issued for `y`, then train each model.

        Args:
            x, y: The features and the outcome.
            round_id: The `round_id` that was passed with the prediction, if any.
        """
        outcome = self._encode_outcome(y)
        number = self._outstanding.find_round(x, round_id, is_transformed=_is_called_by_pipeline)
        is_predicted = number is not None
        if number is None:
            number = self._outstanding.allocate_number()
            self._issue_record(number, x)
        try:
            self._learn_record(number, outcome)
        finally:
            if not is_predicted and number in self._records:
                self._discard_record(number)
        self._outstanding.complete_round(number, x, round_id)
        for model in self.models:
            model.learn_one(x, y)

    def clone(self, new_params: Any = None, include_attributes: bool = False) -> Self:
        """Return an untrained copy with untrained models. The parameters are those of river."""
        # river's `clone` deep-copies a list of models with their trained state.
        models = [model.clone(include_attributes=include_attributes) for model in self.models]
        clone: Self = super().clone({"models": models, **(new_params or {})}, include_attributes)
        return clone

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        # A pickle from 0.1.1 has one record for each key of `x`.
        if (issued := state.pop("_issued", None)) is not None:
            self._outstanding = OutstandingRounds.from_keys(state["memory"], issued)
            self._records = dict(enumerate(map(_IssuedRecord._make, issued.values())))
            if "_positions" in state:
                state["_class_indices"] = state.pop("_positions")
        super().__setstate__(state)

    def _predict_round(self, x: Features, round_id: Hashable, method: str) -> Any:
        number = self._outstanding.allocate_number()
        prediction = self._issue_record(number, x)
        for removed_number in self._outstanding.add_round(number, x, round_id, method):
            self._discard_record(removed_number)
        return prediction

    def _issue_record(self, number: int, x: Features) -> Any:
        forecasts = self._collect_forecasts(x)
        prediction = self.aggregator.predict(forecasts, round_id=number)
        self._records[number] = _IssuedRecord(forecasts)
        return prediction

    def _learn_record(self, number: int, outcome: Any) -> None:
        record = self._records[number]
        round_id = number if record.prediction is None else None
        self.aggregator.update(record.forecasts, outcome, record.prediction, round_id=round_id)
        del self._records[number]

    def _discard_record(self, number: int) -> None:
        if self._records.pop(number).prediction is None:
            self.aggregator.discard(number)

    def _collect_forecasts(self, x: Features) -> FloatArray:
        raise NotImplementedError

    def _encode_outcome(self, y: Any) -> Any:
        return y


class AggregatingRegressor(_BaseAggregatingModel, base.Regressor):  # type: ignore[misc]
    """Combines river regressors and trains them. A model that predicts None sleeps.

    A late outcome scores the forecasts that were issued for it. It is paired by `round_id` if one
    is given, and otherwise with the oldest outstanding prediction for an equal `x`. Inside a
    pipeline, whose transformers change `x`, the fallback is the oldest outstanding prediction.

    Args:
        models: The river regressors.
        loss, generator, rule, prior: As for `Aggregator`, which is kept as `aggregator`.
        memory: The maximum number of outstanding predictions. With 0 none is kept, and each
            outcome scores the models' current forecasts.
    """

    _kind = "point"

    def __init__(
        self,
        models: Sequence[Any],
        loss: losses.Loss | str = "square",
        generator: generators.Generator | str = "sum",
        rule: rules.Rule | str = "auto",
        prior: Prior = None,
        memory: int = 10_000,
    ) -> None:
        super().__init__(models, loss, generator, rule, prior, memory)

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {
            "models": [
                dummy.StatisticRegressor(stats.Mean()),
                dummy.StatisticRegressor(stats.EWMean()),
            ]
        }

    def predict_one(self, x: Features, round_id: Hashable = None) -> float | None:
        """Return the combined prediction, or None if no model has one.

        Args:
            x: The features.
            round_id: A key to pass to `learn_one` with the outcome. Predicting again with the same
                key replaces the earlier prediction.
        """
        prediction = float(self._predict_round(x, round_id, "predict_one"))
        return None if np.isnan(prediction) else prediction

    def _collect_forecasts(self, x: Features) -> FloatArray:
        return np.array([model.predict_one(x) for model in self.models], dtype=float)


class AggregatingClassifier(_BaseAggregatingModel, base.Classifier):  # type: ignore[misc]
    """Combines river classifiers and trains them. A model that returns no probabilities sleeps.

    Args:
        models: The river classifiers.
        classes: Every label that can occur.
        loss, generator, rule, prior, memory: As for `AggregatingRegressor`.
    """

    _kind = "class"

    def __init__(
        self,
        models: Sequence[Any],
        classes: Sequence[Hashable] = (False, True),
        loss: losses.Loss | str = "log",
        generator: generators.Generator | str = "sum",
        rule: rules.Rule | str = "auto",
        prior: Prior = None,
        memory: int = 10_000,
    ) -> None:
        super().__init__(models, loss, generator, rule, prior, memory)
        self.classes = classes
        self._class_indices: dict[Hashable, int] = {
            label: index for index, label in enumerate(classes)
        }
        if len(classes) < 2 or len(self._class_indices) < len(classes):
            raise ValueError(f"classes must be two or more different labels, got {classes!r}")

    @property
    def _multiclass(self) -> bool:
        return len(self.classes) > 2

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {"models": [dummy.PriorClassifier(), linear_model.LogisticRegression()]}

    def _unit_test_skips(self) -> set[str]:
        # river's multiclass models may return no probabilities before they have learned.
        is_binary = any(not getattr(model, "_multiclass", False) for model in self.models)
        return set() if is_binary else {"check_predict_proba_one_binary"}

    def predict_proba_one(self, x: Features, round_id: Hashable = None) -> dict[Any, float]:
        """Return the probability of each class, or an empty dict if every model sleeps.

        Args:
            x, round_id: As for `AggregatingRegressor.predict_one`.
        """
        return self._predict_probabilities(x, round_id, "predict_proba_one")

    def predict_one(self, x: Features, round_id: Hashable = None) -> Any:
        """Return the most probable class, or None if every model sleeps.

        Args:
            x, round_id: As for `AggregatingRegressor.predict_one`.
        """
        probabilities = self._predict_probabilities(x, round_id, "predict_one")
        return max(probabilities, key=probabilities.__getitem__, default=None)

    def _predict_probabilities(
        self, x: Features, round_id: Hashable, method: str
    ) -> dict[Any, float]:
        prediction = self._predict_round(x, round_id, method)
        if np.isnan(prediction).any():
            return {}
        return dict(zip(self.classes, prediction.tolist(), strict=True))

    def _collect_forecasts(self, x: Features) -> FloatArray:
        forecasts = np.zeros((len(self.models), len(self.classes)))
        for row, model in zip(forecasts, self.models, strict=True):
            for label, probability in model.predict_proba_one(x).items():
                row[self._encode_outcome(label)] = probability
        forecasts[~forecasts.any(axis=1)] = np.nan
        return forecasts

    def _encode_outcome(self, y: Any) -> int:
        if y not in self._class_indices:
            raise ValueError(
                f"label {y!r} is not among {self.classes!r}; pass every label in classes"
            )
        return self._class_indices[y]


def _is_called_by_pipeline() -> bool:
    """Return whether a `Pipeline` is on the call stack.

    A river step has no reference to its pipeline, and `x` does not identify one: a transformed
    `x` and an `x` that was never predicted both match no outstanding prediction.
    """
    module_names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return compose.Pipeline.__module__ in module_names
